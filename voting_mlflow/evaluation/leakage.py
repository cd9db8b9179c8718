"""Detect target leakage in single columns, and temporal leakage from shuffling rows that have dates."""

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.errors import quote_value
from voting_mlflow.families.trees import train_auxiliary_booster
from voting_mlflow.formatting import format_number
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Metric, Predictions

_MAX_TARGET_SAMPLE_ROW_COUNT = 4000
_MAX_DISAGREEMENT_RATIO = 0.02  # of the disagreement in random order; a column below it is reported
_MIN_TEMPORAL_ROW_COUNT = 300
_MAX_TEMPORAL_SAMPLE_ROW_COUNT = 6000
_MAX_VALUE_COUNT = 200_000
_MAX_DATE_COLUMN_COUNT = 2
_MAX_CLASS_COUNT = 10
_MIN_LOSS_RATIO = 1.15  # of the forward to the shuffled split; the difference must also exceed 3 standard errors


def detect_target_leakage(dataset: Dataset) -> list[str]:
    """Return a note for each column, up to 10, that alone predicts the target almost perfectly.

    Such a column is detected by sorting the rows by it: adjacent rows then have nearly the same target.
    """
    if len(dataset) < 30:
        return []
    sample = dataset.take(
        np.random.default_rng(0).choice(len(dataset), min(len(dataset), _MAX_TARGET_SAMPLE_ROW_COUNT), replace=False)
    )

    def compute_disagreement(y: np.ndarray) -> float:
        if not dataset.target.classes:
            return float(np.square(np.diff(y)).mean())
        return (np.count_nonzero(np.diff(y)) - len(np.unique(y)) + 1) / len(y)

    random_disagreement = compute_disagreement(sample.y)
    columns = [*zip(dataset.schema.numeric_columns, sample.rows.numbers.T, strict=True)]
    if dataset.schema.categorical_columns:
        columns += zip(dataset.schema.categorical_columns, sample.rows.codes.T, strict=True)
    notes = []
    for column, values in columns:
        if not column.is_numeric:
            if len(np.unique(values)) > len(values) / 3:  # near-unique codes only reflect the row order
                continue
            values = (np.bincount(values, sample.y) / np.maximum(np.bincount(values), 1))[values]
        if (
            random_disagreement > 0
            and compute_disagreement(sample.y[np.argsort(values, kind="stable")])
            < _MAX_DISAGREEMENT_RATIO * random_disagreement
        ):
            notes.append(
                f"The column {quote_value(column.name)} alone predicts the target almost perfectly. If it is "
                "unavailable at prediction time, it is a leak: exclude it with --drop."
            )
    return notes[:10]


def detect_temporal_leakage(dataset: Dataset, features: np.ndarray, metric: Metric) -> tuple[str, ...]:
    """Return a warning for each date column along which a forward split scores much worse than a shuffled one."""
    if (
        dataset.times is not None
        or len(dataset) < _MIN_TEMPORAL_ROW_COUNT
        or len(dataset.target.classes) > _MAX_CLASS_COUNT
    ):
        return ()
    sample_indices = np.random.default_rng(0).permutation(len(dataset))[
        : int(np.clip(_MAX_VALUE_COUNT // features.shape[1], 1000, _MAX_TEMPORAL_SAMPLE_ROW_COUNT))
    ]
    date_columns = [
        (column_index, column)
        for column_index, column in enumerate(dataset.schema.numeric_columns)
        if column.column_type == "date" and column.date_order != "hms"
    ]
    warnings = []
    for column_index, column in date_columns[:_MAX_DATE_COLUMN_COUNT]:
        if scores := _compare_split_scores(
            dataset.rows.numbers[sample_indices, column_index],
            features[sample_indices],
            GroundTruth.from_dataset(dataset).take(sample_indices),
            metric,
        ):
            warnings.append(
                f"Rows from later dates may score worse. Along {quote_value(column.name)}, a small model scores "
                f"{metric.name} {format_number(scores[0])} from shuffled training rows, and "
                f"{format_number(scores[1])} from earlier ones only. "
                "If this column is the time order, pass it as time_column."
            )
    return tuple(warnings)


def _compare_split_scores(
    times: np.ndarray, features: np.ndarray, ground_truth: GroundTruth, metric: Metric
) -> tuple[float, float] | None:
    """Return the scores of a shuffled and a forward split if the latter is significantly worse, otherwise None.

    The rows must be in random order. The test set is half of the latest quarter, and both training sets have the same
    size.
    """
    if np.count_nonzero(np.isfinite(times)) < _MIN_TEMPORAL_ROW_COUNT:
        return None
    is_late = times > np.nanquantile(times, 0.75)
    test_indices = np.flatnonzero(is_late)[::2]
    earlier_indices = np.flatnonzero(~is_late)
    if len(test_indices) < _MIN_TEMPORAL_ROW_COUNT / 10:
        return None
    shuffled_indices = np.setdiff1d(np.arange(len(times)), test_indices)[: len(earlier_indices)]
    test_truth = ground_truth.take(test_indices)
    shuffled_predictions, forward_predictions = (
        _fit_and_predict(features[train_indices], ground_truth.take(train_indices), features[test_indices])
        for train_indices in (shuffled_indices, earlier_indices)
    )
    smooth_metric = METRICS["log_loss" if ground_truth.target.classes else "mae"]
    block_weights = [
        test_truth.weights * (np.arange(len(test_indices)) % 10 == block_index) for block_index in range(10)
    ]
    shuffled_losses, forward_losses = (
        np.array(
            [
                smooth_metric.build_scorer(test_truth.y, predictions, test_truth.target)(weights)
                for weights in block_weights
            ]
        )
        for predictions in (shuffled_predictions, forward_predictions)
    )
    if (
        forward_losses.mean() < _MIN_LOSS_RATIO * shuffled_losses.mean()
        or (forward_losses - shuffled_losses).mean() <= (forward_losses - shuffled_losses).std()
    ):
        return None
    return test_truth.compute_score(metric, shuffled_predictions), test_truth.compute_score(metric, forward_predictions)


def _fit_and_predict(features: np.ndarray, ground_truth: GroundTruth, test_features: np.ndarray) -> Predictions:
    """Fit a small booster, and return its predictions for `test_features`."""
    class_count = len(ground_truth.target.classes)
    params: dict[str, object] = {
        **(
            {"objective": "multiclass", "num_class": class_count, "max_delta_step": 2}
            if class_count
            else {"objective": "l2"}
        ),
        "learning_rate": 0.2,
        "num_leaves": 15,
        "max_bin": 63,
        "num_threads": 1,
        "force_col_wise": True,
        "verbosity": -1,
    }
    booster = train_auxiliary_booster(params, features, ground_truth.y, ground_truth.weights)
    return Predictions.from_scores(np.reshape(booster.predict(test_features, num_threads=1), (len(test_features), -1)))
