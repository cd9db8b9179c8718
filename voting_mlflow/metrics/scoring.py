"""Score predictions, and calibrate probabilities by minimizing their log loss.

The metrics equal scikit-learn's, which are too slow to call for every threshold, weight and bootstrap resample.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.metrics.losses import get_pointwise_loss
from voting_mlflow.runtime.ensemble import Ensemble, Target
from voting_mlflow.runtime.schema import ParsedRows
from voting_mlflow.runtime.voting import Link, Vote, compute_log_probabilities, convert_to_logits, softmax

# Maps row weights to a score, so that a bootstrap resample only needs new weights.
Scorer = Callable[[np.ndarray], float]

_MAX_CALIBRATION_VALUE_COUNT = 60_000  # rows times classes
_BIAS_PENALTY = 4.0  # the L2 penalty on each class's bias, as an equivalent number of rows
_SCALE_PENALTY = 0.5
_MIN_SCALE = 0.02
_FOLD_COUNT = 3
_VALIDATION_ROWS_PER_FITTED_ROW = 4


@dataclass(frozen=True)
class Predictions:
    """A model's scores, and the classes or values that it predicts from them."""

    scores: np.ndarray  # (row_count, output_count): probabilities or values
    point_predictions: np.ndarray  # (row_count,): class indices or values

    @classmethod
    def from_member_scores(cls, vote: Vote, member_scores: np.ndarray, features: np.ndarray) -> Predictions:
        """Aggregate `member_scores`, of shape (member_count, row_count, output_count), with `vote`."""
        return cls(*vote.aggregate_votes(member_scores, features))

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, rows: ParsedRows) -> Predictions:
        """Predict parsed `rows` with `ensemble`, including its calibration and cutoffs."""
        batch = ensemble.encode_rows(rows)
        return cls.from_member_scores(ensemble.vote, ensemble.predict_members(batch), batch.features)

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> Predictions:
        """Return predictions without cutoffs: the most probable class, or the value of a regression."""
        return cls(scores, scores[:, 0] if scores.shape[1] == 1 else scores.argmax(axis=1))

    def take(self, index: np.ndarray) -> Predictions:
        return Predictions(self.scores[index], self.point_predictions[index])


@dataclass(frozen=True)
class Metric:
    """A named metric. `build_scorer(y, predictions, target)` does the work that is independent of row weights."""

    name: str
    higher_is_better: bool
    prediction_type: Literal["probabilities", "labels", "values"]
    build_scorer: Callable[[np.ndarray, Predictions, Target], Scorer]
    # Its scorers raise an exception where those of `build_scorer` return NaN.
    build_strict_scorer: Callable[[np.ndarray, Predictions, Target], Scorer] | None = None

    def to_strict(self) -> Metric:
        """Return a copy that propagates a custom metric's `ValueError` instead of scoring NaN."""
        return replace(self, build_scorer=self.build_strict_scorer or self.build_scorer)

    def to_loss(self, score: Any) -> Any:
        """Return `score` with the sign for which lower is better. It also converts a loss back to a score."""
        return -score if self.higher_is_better else score

    def fit_constant(self, ground_truth: GroundTruth) -> float:
        """Return the best constant prediction for a regression under this metric."""
        return get_pointwise_loss(self.name, ground_truth.target.quantile).fit_constant(
            ground_truth.y, ground_truth.weights
        )


@dataclass(frozen=True)
class GroundTruth:
    """The targets and row weights that predictions are scored against, each of shape (row_count,)."""

    target: Target
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> GroundTruth:
        """Return the targets of `dataset`, with row weights normalized to a mean of 1."""
        return cls(dataset.target, dataset.y, dataset.row_weights)

    @classmethod
    def from_exposure_rates(cls, dataset: Dataset) -> GroundTruth:
        """Return the members' training targets: with an exposure column, y / exposure, weighted by the exposure."""
        if (exposures := dataset.exposures) is None:
            return cls.from_dataset(dataset)
        weights = dataset.row_weights * exposures
        return cls(dataset.target, dataset.y / exposures, weights / weights.mean())

    def apply_class_weights(self, class_weights: np.ndarray | None) -> GroundTruth:
        """Return a copy whose row weights are multiplied by `class_weights`, of shape (class_count,), if any."""
        return self if class_weights is None else replace(self, weights=self.weights * class_weights[self.y])

    def take(self, index: np.ndarray | slice) -> GroundTruth:
        return GroundTruth(self.target, self.y[index], self.weights[index])

    def compute_score(self, metric: Metric, predictions: Predictions) -> float:
        """Return the metric's value, or NaN where it is undefined, such as ROC AUC on a single class."""
        with np.errstate(all="ignore"):
            return float(metric.build_scorer(self.y, predictions, self.target)(self.weights))

    def compute_loss(self, metric: Metric, predictions: Predictions) -> float:
        """Return the metric's value with the sign for which lower is better."""
        return metric.to_loss(self.compute_score(metric, predictions))


def get_subsample_slice(row_count: int, values_per_row: int, max_value_count: int) -> slice:
    """Return a strided slice that selects about `max_value_count` values. Fewer than 2,000 rows are all selected."""
    return slice(None, None, 1 + row_count // max(max_value_count // values_per_row, 2000))


def _build_mean_scorer(losses: np.ndarray) -> Scorer:
    return lambda weights: losses @ weights / weights.sum()


def _build_log_loss_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
    return _build_mean_scorer(-compute_log_probabilities(predictions.scores[np.arange(len(y)), y].astype(np.float64)))


def _build_brier_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
    squared_errors = np.square(predictions.scores).sum(axis=1) - 2 * predictions.scores[np.arange(len(y)), y] + 1
    return _build_mean_scorer(squared_errors / 2 if target.output_count == 2 else squared_errors)


def _build_pointwise_metric(name: str, *, root: bool = False) -> Metric:
    def build_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
        compute_mean = _build_mean_scorer(
            get_pointwise_loss(name, target.quantile).compute_losses(y, predictions.point_predictions)
        )
        return (lambda weights: np.sqrt(compute_mean(weights))) if root else compute_mean

    return Metric(name, False, "values", build_scorer)


def _build_r2_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
    squared_errors = np.square(predictions.point_predictions - y)
    return lambda weights: (
        1 - squared_errors @ weights / (np.square(y - y @ weights / weights.sum()) @ weights or np.nan)
    )


def build_rank_counter(scores: np.ndarray, is_positive: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from row weights to the total weight of negatives and of positives at each score.

    Its result has shape (2, unique_score_count), highest score first. The scores are sorted only once.
    """
    unique_scores, ranks = np.unique(-scores, return_inverse=True)
    bin_indices = ranks + len(unique_scores) * is_positive
    return lambda weights: np.bincount(bin_indices, weights, 2 * len(unique_scores)).reshape(2, -1)


def _create_ranking_factory(
    compute_area: Callable[[np.ndarray, np.ndarray], float],
) -> Callable[[np.ndarray, Predictions, Target], Scorer]:
    """Return a scorer factory for an area under a curve. A multiclass score is the one-vs-rest macro average."""

    def build_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
        classes = [target.positive_index] if target.output_count == 2 else np.unique(y)
        counters = [build_rank_counter(predictions.scores[:, code], y == code) for code in classes]

        def compute_score(weights: np.ndarray) -> float:
            areas = [
                compute_area(negatives, positives)
                for negatives, positives in (counter(weights) for counter in counters)
                if negatives.any() and positives.any()
            ]
            return float(np.mean(areas)) if areas else np.nan

        return compute_score

    return build_scorer


def _compute_roc_auc(negatives: np.ndarray, positives: np.ndarray) -> float:
    return negatives @ (positives.cumsum() - positives / 2) / (negatives.sum() * positives.sum())


def _compute_average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    true_positives = positives.cumsum()
    return positives @ (true_positives / np.maximum(true_positives + negatives.cumsum(), 1e-300)) / true_positives[-1]


def _create_count_factory(
    compute_score: Callable[[np.ndarray, np.ndarray, np.ndarray, int], float],
) -> Callable[..., Scorer]:
    """Return a scorer factory for a function of the weighted counts per class and of the positive class index."""

    def build_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
        is_correct = y == predictions.point_predictions
        return lambda weights: compute_score(
            np.bincount(y, weights * is_correct, target.output_count),
            np.bincount(y, weights, target.output_count),
            np.bincount(predictions.point_predictions, weights, target.output_count),
            target.positive_index,
        )

    return build_scorer


def _compute_accuracy(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, positive_index: int
) -> float:
    return correct_counts.sum() / true_counts.sum()


def _compute_balanced_accuracy(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, positive_index: int
) -> float:
    return (correct_counts[true_counts > 0] / true_counts[true_counts > 0]).mean()


def _compute_f1(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, positive_index: int
) -> float:
    return (
        2 * correct_counts[positive_index] / (true_counts[positive_index] + predicted_counts[positive_index])
        if correct_counts[positive_index]
        else 0.0
    )


def _compute_f1_macro(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, positive_index: int
) -> float:
    is_present = true_counts + predicted_counts > 0
    return (2 * correct_counts[is_present] / (true_counts + predicted_counts)[is_present]).mean()


def _compute_mcc(
    correct_counts: np.ndarray, true_counts: np.ndarray, predicted_counts: np.ndarray, positive_index: int
) -> float:
    if np.count_nonzero(true_counts) < 2 or np.count_nonzero(predicted_counts) < 2:
        return 0.0
    total = true_counts.sum()
    return (correct_counts.sum() * total - true_counts @ predicted_counts) / np.sqrt(
        (total**2 - predicted_counts @ predicted_counts) * (total**2 - true_counts @ true_counts)
    )


# These are valid for some targets only, so they are computed only if selected as the metric.
OPT_IN_METRICS = ("poisson", "tweedie", "gamma", "mape", "rmsle", "pinball")
NON_SQUARED_ERROR_METRICS = ("mae", *OPT_IN_METRICS)  # least squares does not optimize these
METRICS = {
    metric.name: metric
    for metric in (
        Metric("roc_auc", True, "probabilities", _create_ranking_factory(_compute_roc_auc)),
        Metric("log_loss", False, "probabilities", _build_log_loss_scorer),
        Metric("average_precision", True, "probabilities", _create_ranking_factory(_compute_average_precision)),
        Metric("brier", False, "probabilities", _build_brier_scorer),
        Metric("accuracy", True, "labels", _create_count_factory(_compute_accuracy)),
        Metric("balanced_accuracy", True, "labels", _create_count_factory(_compute_balanced_accuracy)),
        Metric("f1", True, "labels", _create_count_factory(_compute_f1)),
        Metric("f1_macro", True, "labels", _create_count_factory(_compute_f1_macro)),
        Metric("mcc", True, "labels", _create_count_factory(_compute_mcc)),
        *(_build_pointwise_metric(name, root=name.startswith("rms")) for name in ("rmse", "mae", *OPT_IN_METRICS)),
        Metric("r2", True, "values", _build_r2_scorer),
    )
}
DEFAULT_METRICS = {"binary": "roc_auc", "multiclass": "log_loss", "regression": "rmse"}


def get_task_metrics(task: str, *, include_opt_in: bool = False) -> dict[str, Metric]:
    """Return the built-in metrics that apply to `task`, by name."""
    return {
        name: metric
        for name, metric in METRICS.items()
        if (metric.prediction_type == "values") == (task == "regression")
        and (name != "f1" or task == "binary")
        and (include_opt_in or name not in OPT_IN_METRICS)
    }


def fit_calibrated_link(
    link_type: str, scores: np.ndarray, ground_truth: GroundTruth, preserve_argmax: bool = False
) -> Link:
    """Return the link from `scores`, of shape (row_count, class_count), to calibrated probabilities.

    Probabilities are left unchanged. With `preserve_argmax`, no bias is fitted, so the predicted classes do not change.
    """
    class_count = ground_truth.target.output_count
    if link_type == "probabilities":
        return Link(link_type, 1.0, np.zeros(class_count))
    probability_floor = 0.01 / class_count if link_type == "shares" else 0.0
    # This runs after every fit, and the two parameters of a binary task overfit too little to need validation.
    fit_calibration = fit_temperature if class_count == 2 else fit_validated_temperature
    scale, bias = fit_calibration(
        convert_to_logits(scores, link_type, probability_floor), ground_truth, fit_bias=not preserve_argmax
    )
    return Link(link_type, scale, bias, probability_floor)


def fit_validated_temperature(
    logits: np.ndarray, ground_truth: GroundTruth, fit_bias: bool = True
) -> tuple[float, np.ndarray]:
    """Return `fit_temperature`'s scale and bias, its scale alone, or (1, zeros): the best on held-out rows.

    A bias for each of many classes can add more variance than it removes miscalibration.
    """
    row_count, class_count = logits.shape
    bias_options = (False, True) if fit_bias else (False,)
    step = get_subsample_slice(row_count, class_count, _MAX_CALIBRATION_VALUE_COUNT).step
    fold_count = _FOLD_COUNT if step == 1 else step
    folds = np.random.default_rng(0).permutation(row_count) % fold_count
    if step == 1:
        splits = [(folds != fold, folds == fold) for fold in range(fold_count)]
    else:  # the fit is subsampled anyway, so the remaining rows validate it without a refit
        splits = [(folds == 0, (folds > 0) & (folds <= _VALIDATION_ROWS_PER_FITTED_ROW))]
    losses = np.zeros(1 + len(bias_options))
    calibrations = [(1.0, np.zeros(class_count))]
    for train_mask, validation_mask in splits:
        if ground_truth.weights[train_mask].any():
            calibrations[1:] = [
                fit_temperature(logits[train_mask], ground_truth.take(train_mask), has_bias)
                for has_bias in bias_options
            ]
            losses += [
                _sum_log_loss(scale * logits[validation_mask] + bias, ground_truth.take(validation_mask))
                for scale, bias in calibrations
            ]
    best_index = int(losses.argmin())
    return (
        fit_temperature(logits, ground_truth, bias_options[best_index - 1])
        if best_index and step == 1
        else calibrations[best_index]
    )


def _sum_log_loss(logits: np.ndarray, ground_truth: GroundTruth) -> float:
    return -compute_log_probabilities(softmax(logits)[np.arange(len(logits)), ground_truth.y]) @ ground_truth.weights


def fit_temperature(logits: np.ndarray, ground_truth: GroundTruth, fit_bias: bool = True) -> tuple[float, np.ndarray]:
    """Return the scale and bias that minimize the log loss of softmax(scale * logits + bias), by Newton's method."""
    row_slice = get_subsample_slice(len(logits), logits.shape[1], _MAX_CALIBRATION_VALUE_COUNT)
    ground_truth = ground_truth.take(row_slice)
    logits = logits[row_slice] - logits[row_slice].mean(axis=1, keepdims=True)
    row_indices = np.arange(len(logits))
    class_count = logits.shape[1]
    weights = ground_truth.weights / ground_truth.weights.mean()
    true_logit_sum = logits[row_indices, ground_truth.y] @ weights
    true_counts = np.bincount(ground_truth.y, weights, class_count)
    # Low-variance scores, such as an SVM's, need a large scale, so their penalty is reduced.
    penalties = np.array(
        [_SCALE_PENALTY * min(1.0, logits.var()) + 1e-9, *[_BIAS_PENALTY if fit_bias else 1e12] * class_count]
    )
    initial_params = np.array([1.0, *np.zeros(class_count)])

    def compute_loss(params: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = softmax(params[0] * logits + params[1:])
        return (
            -np.log(probabilities[row_indices, ground_truth.y] + 1e-300) @ weights
            + penalties @ np.square(params - initial_params) / 2,
            probabilities,
        )

    params = initial_params
    loss, probabilities = compute_loss(params)
    for _ in range(20):
        weighted_probabilities = probabilities * weights[:, None]
        expected_logits = np.einsum("ij,ij->i", probabilities, logits)
        centered_logits = logits - expected_logits[:, None]
        hessian = np.diag(penalties)
        hessian[0, 0] += np.vdot(weighted_probabilities * centered_logits, centered_logits)
        hessian[0, 1:] = hessian[1:, 0] = np.einsum("ij,ij->j", weighted_probabilities, centered_logits)
        predicted_counts = weights @ probabilities
        hessian[1:, 1:] += np.diag(predicted_counts) - weighted_probabilities.T @ probabilities
        gradient = np.array(
            [expected_logits @ weights - true_logit_sum, *(predicted_counts - true_counts)]
        ) + penalties * (params - initial_params)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < 1e-5 * len(logits) * min(1.0, loss / len(logits)):
            break
        for step_size in 0.3 ** np.arange(10):
            new_params = params - step_size * step
            new_params[0] = max(new_params[0], _MIN_SCALE)
            new_loss, new_probabilities = compute_loss(new_params)
            if new_loss < loss:
                params = new_params
                loss = new_loss
                probabilities = new_probabilities
                break
        else:
            break
    return float(params[0]), params[1:] if fit_bias else np.zeros(class_count)
