"""A user's scikit-learn estimator as a family. It is trained on the original columns and class labels."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from typing import Any

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.families.base import (
    DatasetMetadata,
    FitContext,
    FitOutput,
    ModelFamily,
    Params,
    ParamSpace,
    resolve_class_weights,
)
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.features.pipeline import PreprocessingResult
from voting_mlflow.metrics.scoring import GroundTruth
from voting_mlflow.runtime.predictors.estimator import (
    EstimatorAdapter,
    EstimatorPredictor,
    InputAdapter,
    get_library_name,
)
from voting_mlflow.runtime.records import ExternalObject
from voting_mlflow.runtime.schema import deduplicate_names

_TRAINING_ROW_ATTRIBUTES = ("_fit_X", "support_vectors_", "X_train_", "X_fit_")


@dataclass(frozen=True)
class CustomFamily(ModelFamily):
    """Fits clones of `estimator`. Its search space comes from the member's `MemberSpec`."""

    estimator: Any
    # The original columns and, for an estimator that rejects strings or missing values, encoded columns as a fallback.
    input_adapters: tuple[InputAdapter, ...]
    labels: np.ndarray | None  # (classes,), or None for a regression
    row_weights: np.ndarray | None  # the user's unnormalized weights, for all rows of the dataset
    is_hard_voting: bool
    tolerates_fold_failure: bool  # True if the voting weights are explicit and the served model is refitted on all rows

    scales_target = False
    is_custom = True

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {}

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        return [(0, {})]

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        return 0.01  # unknown until it is measured; this value is too small to cause subsampling

    def compute_class_weights(self, params: Params, y: np.ndarray, class_count: int) -> np.ndarray | None:
        prefix, final_step = get_final_step(self.estimator)
        step_params = {name.removeprefix(prefix): value for name, value in params.items()}
        return resolve_class_weights(
            getattr(final_step, "get_params", dict)() | step_params, y, class_count, self.labels
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        if not (self.tolerates_fold_failure and context.valid):
            return self._fit_with_encoding_fallback(context, params)
        try:
            output = self._fit_with_encoding_fallback(context, params)
            output.predictor.predict(context.valid.to_batch())
            return output
        except ValueError:  # the training rows of a fold may lack a rare level or class
            from sklearn.dummy import DummyClassifier, DummyRegressor

            baseline = replace(self, estimator=DummyRegressor() if self.labels is None else DummyClassifier())
            return replace(
                baseline._fit_estimator(context, {}, self.input_adapters[0]),
                link_type=get_link_type(get_response_method(self.estimator), self.is_hard_voting),
                notes=("failed on a fold, so a constant baseline replaces its out-of-fold predictions for that fold",),
            )

    def _fit_with_encoding_fallback(self, context: FitContext, params: Params) -> FitOutput:
        if len(self.input_adapters) == 1:
            return self._fit_estimator(context, params, self.input_adapters[0])
        try:
            output = self._fit_estimator(context, params, self.input_adapters[0])
            # This fold may contain none of the dataset's missing values, but the served model must accept them.
            probe_batch = context.train.full_batch.take(context.train.row_indices[:1])
            probe_batch.rows.numbers[:] = np.nan
            output.predictor.predict(probe_batch)
            return output
        except (ValueError, TypeError) as original_error:
            try:
                return self._fit_estimator(context, params, self.input_adapters[1])
            except Exception as fallback_error:
                raise ValueError(
                    f"{original_error}; the retry on encoded columns also failed: {fallback_error}"
                ) from None

    def _fit_estimator(self, context: FitContext, params: Params, adapter: InputAdapter) -> FitOutput:
        model = clone_with_seed(self.estimator, context.seed, params)
        final_step = get_final_step(model)[1]
        notes = (
            ["does not accept strings or missing values, so it was trained on encoded columns"]
            if adapter.input_format == "encoded"
            else []
        )
        y = context.train.y
        class_indices = np.unique(y)
        if self.labels is not None:
            # XGBoost accepts only consecutive indices, and scikit-learn treats fractional labels as continuous.
            requires_indices = get_library_name(final_step) == "xgboost" or (
                self.labels.dtype.kind == "f" and (self.labels % 1).any()
            )
            y = np.searchsorted(class_indices, y) if requires_indices else self.labels[y]
        if get_library_name(final_step) == "catboost":  # it accepts unknown levels, but not NaN as their replacement
            adapter = replace(adapter, categorical_levels=dict.fromkeys(adapter.categorical_levels, ()))
        X = adapter.build_input(context.train.to_batch())
        with _limit_lightgbm_threads(final_step):
            if self.row_weights is None:
                model.fit(X, y)
            elif not _try_weighted_fit(model, X, y, self.row_weights[context.train.row_indices]):
                model.fit(X, y)
                notes.append("takes no row weights (sample_weight), so it was trained unweighted")
        adapter = _pin_xgboost_levels(adapter, model, X)
        if not context.metadata.privacy.store_rows and any(
            hasattr(final_step, name) for name in _TRAINING_ROW_ATTRIBUTES
        ):
            notes.append("stores training rows in its fitted attributes, so the saved model contains them")
        if self.labels is None:
            regressor = EstimatorAdapter(ExternalObject(model), adapter, "predict", ())
            return FitOutput(
                EstimatorPredictor((regressor,), 1, adapter.transform_name), None, "plain", notes=tuple(notes)
            )
        method = get_response_method(model)
        if method == "decision_function" and not self.is_hard_voting:
            notes.append("has no predict_proba, so its decision_function was calibrated on out-of-fold scores")
        classifier = EstimatorAdapter(
            ExternalObject(model), adapter, method, tuple(class_indices.tolist()), self.is_hard_voting
        )
        return FitOutput(
            EstimatorPredictor((classifier,), len(self.labels), adapter.transform_name),
            None,
            get_link_type(method, self.is_hard_voting),
            notes=tuple(notes),
        )


def clone_with_seed(estimator: Any, seed: int, params: Params | None = None) -> Any:
    """Return an unfitted copy of `estimator` with `params`, and with `seed` as each `random_state` that is None."""
    from sklearn.base import clone

    model = clone(estimator).set_params(**params or {})
    model.set_params(
        **{name: seed for name, value in model.get_params().items() if name.endswith("random_state") and value is None}
    )
    return model


def _pin_xgboost_levels(adapter: InputAdapter, model: Any, X: Any) -> InputAdapter:
    """Return `adapter` with the levels of the training data `X` for XGBoost, which raises on any other level.

    An adapter otherwise omits the levels of a column that has rare ones. XGBoost stores those itself.
    """
    final_step = get_final_step(model)[1]
    names = list(adapter.categorical_levels) if adapter.input_format == "frame" else []
    if get_library_name(final_step) == "xgboost":  # a pipeline may have dropped or prefixed some columns
        booster = final_step.get_booster()
        features = zip(booster.feature_names or (), booster.feature_types or (), strict=False)
        native_names = [name for name, feature_type in features if feature_type == "c"]
        names = [name for name in names if any(native_name.endswith(name) for native_name in native_names)]
    elif all(get_library_name(value) != "xgboost" for value in model.get_params().values()):
        return adapter
    return replace(
        adapter, categorical_levels=adapter.categorical_levels | {name: tuple(X[name].cat.categories) for name in names}
    )


def _try_weighted_fit(model: Any, X: Any, y: np.ndarray, weights: np.ndarray) -> bool:
    """Fit `model` with `weights`, or return False if it does not support `sample_weight`.

    For a meta-estimator that forwards `**kwargs`, support can be determined only by calling `fit`.
    """
    prefix, final_step = get_final_step(model)
    parameters = signature(final_step.fit).parameters
    if "sample_weight" not in parameters and all(
        parameter.kind != Parameter.VAR_KEYWORD for parameter in parameters.values()
    ):
        return False
    try:
        model.fit(X, y, **{f"{prefix}sample_weight": weights})
    except TypeError, ValueError:
        if "sample_weight" in parameters:
            raise
        return False
    return True


@contextmanager
def _limit_lightgbm_threads(estimator: Any) -> Iterator[None]:
    """Set `n_jobs=1` temporarily: a worker has one core, and LightGBM's wrapper ignores OMP_NUM_THREADS."""
    if uses_all_cores := get_library_name(estimator) == "lightgbm" and estimator.n_jobs is None:
        estimator.set_params(n_jobs=1)
    yield
    if uses_all_cores:
        estimator.set_params(n_jobs=None)


def get_final_step(model: Any) -> tuple[str, Any]:
    """Return the parameter prefix and the final estimator of `model`, which may be a nested pipeline."""
    prefix = ""
    while hasattr(model, "steps"):
        name, model = model.steps[-1]
        prefix += f"{name}__"
    return prefix, model


def get_response_method(model: Any) -> str:
    """Return the first of "predict_proba", "decision_function" and "predict" that the classifier implements."""
    return next((name for name in ("predict_proba", "decision_function") if hasattr(model, name)), "predict")


def get_link_type(response_method: str, is_hard_voting: bool) -> str:
    """Return the type of `Link` that converts the output of `response_method` to probabilities."""
    if response_method == "decision_function":
        return "logits"
    return "shares" if response_method == "predict" and not is_hard_voting else "probabilities"


def build_custom_family(
    spec: MemberSpec,
    dataset: Dataset,
    preprocessing: PreprocessingResult,
    *,
    is_hard_voting: bool,
    tolerates_fold_failure: bool,
) -> CustomFamily:
    """Return the family for `spec.estimator`. Raise `InputError` if it does not match the task or the columns."""
    from sklearn import clone, get_config
    from sklearn.base import is_classifier, is_regressor

    estimator = clone(spec.estimator)
    target = dataset.target
    if hasattr(estimator, "__sklearn_tags__") and (is_regressor if target.classes else is_classifier)(estimator):
        raise InputError(
            f"The member {quote_value(spec.name)} is a {'regressor' if target.classes else 'classifier'}, "
            f"but the task is {target.task}. Use an estimator for that task, or change the task."
        )
    # Monotone constraints cannot be enforced in user code, and the exposure is applied outside the estimator.
    names = [name for name in dataset.schema.names if name not in target.monotone and name != target.exposure_column]
    if _selects_by_position(estimator) and list(dataset.schema.all_names[: len(names)]) != names:
        raise InputError(
            f"The member {quote_value(spec.name)} selects columns by position, but the positions change when "
            f"{format_values(name for name in dataset.schema.all_names if name not in names)} are excluded. "
            "Select columns by name, or remove the excluded columns from the data."
        )
    # Workers and servers do not share this process's scikit-learn configuration.
    if get_config()["transform_output"] != "default" and hasattr(estimator, "set_output"):
        estimator.set_output(transform=get_config()["transform_output"])
    adapters = [replace(build_input_adapter(dataset, preprocessing.example), columns=tuple(names))]
    if len(adapters[0].fill_values) < len(dataset.schema.columns) or any(
        column.column_type not in ("number", "boolean") for column in dataset.schema.columns
    ):
        adapters.append(
            InputAdapter(
                "encoded",
                _sanitize_column_names(preprocessing.get_column_names("standard"), estimator),
                {},
                {},
                "standard",
            )
        )
    return CustomFamily(
        estimator,
        tuple(adapters),
        labels=target.labels if target.classes else None,
        row_weights=dataset.weights if dataset.exposures is None else GroundTruth.from_exposure_rates(dataset).weights,
        is_hard_voting=is_hard_voting,
        tolerates_fold_failure=tolerates_fold_failure,
    )


def _sanitize_column_names(names: list[str], estimator: Any) -> tuple[str, ...]:
    """Replace punctuation in `names` for LightGBM and XGBoost, which reject it."""
    rejects_punctuation = get_library_name(get_final_step(estimator)[1]) in ("lightgbm", "xgboost")
    return tuple(deduplicate_names(re.sub(r"\W", "_", name) for name in names) if rejects_punctuation else names)


def _selects_by_position(estimator: Any) -> bool:
    """Return whether a `ColumnTransformer` in `estimator` selects columns by index, slice or mask."""
    selectors = [
        entry[2] for name, value in estimator.get_params().items() if name.endswith("transformers") for entry in value
    ]
    return any(isinstance(selector, slice) or np.asarray(selector).dtype.kind in "iub" for selector in selectors)


def build_input_adapter(dataset: Dataset, example: dict[str, Any]) -> InputAdapter:
    """Return the adapter that passes the original columns to an estimator.

    A column without missing values in `dataset` has a fill value: its median or, if categorical, that of `example`.
    """
    rows = dataset.rows
    fill_values: dict[str, Any] = {}
    categorical_levels = {}
    for column in dataset.schema.columns:
        column_index = dataset.schema.get_column_index(column)
        if column.is_numeric and np.isfinite(rows.numbers[:, column_index]).all():
            fill_values[column.name] = float(np.median(rows.numbers[:, column_index]))
        elif not column.is_numeric:
            codes, level_sizes = np.unique(rows.codes[:, column_index], return_counts=True)
            levels = [rows.levels[column_index][code] for code in codes]
            if None not in levels:
                fill_values[column.name] = example[column.name]
            if column.is_pandas_categorical:
                # Fixed levels would store the rare ones in the saved model. Without them, each batch defines its own.
                categorical_levels[column.name] = (
                    () if level_sizes.min() < MIN_GROUP_SIZE else tuple(sorted(level for level in levels if level))
                )
    return InputAdapter(
        "array" if dataset.is_from_array else "frame", tuple(dataset.schema.names), fill_values, categorical_levels
    )
