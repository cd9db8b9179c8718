"""The `linear` family: logistic, ridge and Tweedie regression."""

from typing import Any

import numpy as np

from voting_mlflow.families.base import (
    DEFERRED_PRIORITY,
    DatasetMetadata,
    FitContext,
    FitOutput,
    ModelFamily,
    ParamRange,
    Params,
    ParamSpace,
)
from voting_mlflow.families.neural.optimization import NetworkObjective
from voting_mlflow.features.transforms import MONOTONE_PREFIX
from voting_mlflow.metrics.losses import TWEEDIE_POWERS
from voting_mlflow.runtime.features.transforms import IS_MISSING
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.predictors.network import NetworkPredictor


class LinearFamily(ModelFamily):
    """A generalized linear model. With the `ramps` transform it is additive and piecewise linear in each feature."""

    libraries = ("sklearn.linear_model",)
    supported_losses = frozenset(TWEEDIE_POWERS)
    supports_monotone = True
    time_fraction = 0.5
    max_row_count = 300_000  # more rows increase the memory use, but barely change so few coefficients
    export_tolerance = 1e-3

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        # Large coefficients on a date's ramps and calendar features can cancel in training, but not on later dates.
        return {
            "C": ParamRange(1e-4, 0.3 if metadata.is_time_ordered else 1e3),
            "inputs": ["standard", "squashed", "ranks", "ramps"],
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        # Fewer rows per feature require stronger regularization.
        c_factor = min(1.0, metadata.row_count / metadata.transform_feature_counts["standard"] / 20) ** 1.5
        linear_entry = (6, {"C": max(round(3 * c_factor, 4), 1e-4), "inputs": "standard"})
        additive_params = {"C": max(round(0.05 * c_factor**0.5, 4), 1e-4), "inputs": "ramps"}
        # On time-ordered data, additive effects are often more stable than the interactions that other families fit.
        return (
            [(1.5, additive_params), linear_entry]
            if metadata.is_time_ordered
            else [linear_entry, (DEFERRED_PRIORITY, additive_params)]
        )

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        feature_count = metadata.transform_feature_counts[params["inputs"]]
        if not metadata.class_count:
            return (
                0.005 + metadata.row_count * feature_count * (10 + min(feature_count, metadata.row_count) / 30) * 1e-9
            )
        return (
            0.01
            + metadata.row_count
            * (feature_count * (0.5 + 0.1 * metadata.output_count) + 25 * metadata.output_count)
            * 1e-7
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        transform_name = params["inputs"]
        if context.metadata.monotone:
            return FitOutput(
                _fit_monotone_model(context, MONOTONE_PREFIX + transform_name, params["C"]), None, "logits"
            )
        matrix = context.train.get_matrix(transform_name)
        matrix = matrix if context.metadata.class_count else matrix.astype(np.float64)
        model = _build_estimator(context, params["C"]).fit(matrix, context.train.y, sample_weight=context.train.weights)

        def predict_reference(batch: EncodedBatch) -> np.ndarray:
            if context.metadata.class_count:
                return model.decision_function(batch.get_matrix(transform_name))
            predictions = model.predict(batch.get_matrix(transform_name).astype(np.float64))
            return np.log(predictions) if context.loss.has_log_link else predictions

        coefficients = np.ascontiguousarray(model.coef_.reshape(1, context.metadata.output_count, -1), dtype=np.float32)
        return FitOutput(
            NetworkPredictor(
                (), (), coefficients, np.zeros(context.metadata.output_count) + model.intercept_, transform_name
            ),
            predict_reference,
            "logits",
        )


def _build_estimator(context: FitContext, inverse_penalty: float) -> Any:
    from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor

    if context.metadata.class_count:
        return LogisticRegression(alpha=1 / inverse_penalty, max_iter=150, tol=3e-4)
    if context.loss.has_log_link:  # TweedieRegressor penalizes the mean loss, and the others the sum of the losses
        penalty = 1 / (inverse_penalty * context.train.weights.sum())
        return TweedieRegressor(power=context.loss.power, link="log", alpha=penalty, max_iter=150)
    return Ridge(alpha=1 / inverse_penalty)


def _fit_monotone_model(context: FitContext, transform_name: str, inverse_penalty: float) -> NetworkPredictor:
    """Fit the same model with bounds on the signs of the constrained coefficients, which scikit-learn cannot set."""
    from scipy.optimize import Bounds, minimize

    steps = context.train.full_batch.transforms[transform_name].steps
    directions = np.array([context.metadata.monotone.get(source_index, 0) for source_index in steps["source"].tolist()])
    signs = np.append(directions * (steps["operation"] != IS_MISSING), 0)
    matrix = np.column_stack([context.train.get_matrix(transform_name), np.ones(len(context.train))])
    targets = context.train.encode_targets(context.metadata.class_count)
    objective = NetworkObjective(context.loss, context.metadata.class_count)
    weights = context.train.weights / context.train.weights.sum()
    penalties = np.append(np.full(len(steps), 1 / (inverse_penalty * context.train.weights.sum())), 0)
    loss_factor = 0.5 if context.loss.name == "squared" else 1.0

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        scores = matrix @ coefficients[:, None]
        loss = loss_factor * weights @ objective.compute_row_losses(scores, targets)
        gradient = (weights * objective.compute_gradient(scores, targets)[:, 0]) @ matrix
        return loss + penalties @ coefficients**2 / 2, gradient + penalties * coefficients

    bounds = Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
    coefficients = minimize(
        compute_loss_and_gradient, np.zeros(len(signs)), jac=True, bounds=bounds, options={"maxiter": 200}
    ).x
    return NetworkPredictor((), (), coefficients[None, None, :-1].astype(np.float32), coefficients[-1:], transform_name)
