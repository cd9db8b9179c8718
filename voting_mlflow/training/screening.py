"""Drop the uninformative numeric columns of a wide table before the features are fitted.

Only rows that are never scored are used. Otherwise, the columns that correlate with the target by chance would bias
the out-of-fold scores upward.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.splits import IndexSplit, TrainTestSplit
from voting_mlflow.families.trees import train_auxiliary_booster
from voting_mlflow.features.base import build_target_matrix

MAX_SCREENED_FOLD_COUNT = 2  # the other splits provide the rows for screening
_MIN_COLUMN_COUNT = 300
_MIN_ROW_COUNT = 2000  # that are never scored; fewer would miss too many informative columns
_MAX_VALUE_COUNT = 25_000_000
_MIN_VARYING_ROW_COUNT = 200  # a sparser column cannot be tested, and is kept
_FALSE_DISCOVERY_RATE = 0.3
_BOOSTED_COLUMN_COUNT = 60
_MAX_TARGET_COLUMN_COUNT = 32
_MAX_KEPT_FRACTION = 0.6  # above it, the signal is dense, and screening would save little time


def is_wide_dataset(data: Dataset) -> bool:
    """Return whether `data` has enough rows and numeric columns to be screened."""
    return len(data) >= 2 * _MIN_ROW_COUNT and len(_list_candidate_indices(data)) > _MIN_COLUMN_COUNT


def screen_columns(split: TrainTestSplit, folds: list[IndexSplit], *, seed: int) -> TrainTestSplit:
    """Return `split` without the columns that neither a correlation test nor a small booster selects, with a note."""
    data = split.train
    row_indices = np.setdiff1d(np.arange(len(data)), np.concatenate([fold.valid for fold in folds]))
    if len(row_indices) < _MIN_ROW_COUNT:
        return split
    column_indices = _list_candidate_indices(data)
    max_row_count = max(_MIN_ROW_COUNT, _MAX_VALUE_COUNT // len(column_indices))
    sample = data.take(np.random.default_rng([seed, 6]).permutation(row_indices)[:max_row_count])
    values = np.empty((len(sample), len(column_indices)), dtype=np.float32, order="F")
    is_selected = np.zeros(len(column_indices), dtype=bool)
    for index, column_index in enumerate(column_indices):
        values[:, index], is_selected[index] = _standardize_column(sample.rows.numbers[:, column_index])
    is_selected |= _find_correlated_columns(values, sample)
    if is_selected.mean() <= _MAX_KEPT_FRACTION:
        is_selected[_find_boosted_columns(values, sample)] = True
    if is_selected.mean() > _MAX_KEPT_FRACTION:
        return split
    dropped_names = {data.schema.numeric_columns[index].name for index in column_indices[~is_selected]}
    note = (
        f"Ignored {len(dropped_names):,} of the {len(data.schema.columns):,} columns, which show no relation to the "
        f"target in {len(sample):,} training rows. To keep every column, pass --folds 5."
    )
    return replace(
        split,
        train=replace(_drop_numeric_columns(data, dropped_names), notes=(*data.notes, note)),
        holdout=split.holdout and _drop_numeric_columns(split.holdout, dropped_names),
        full_dataset=split.full_dataset and _drop_numeric_columns(split.full_dataset, dropped_names),
    )


def _list_candidate_indices(data: Dataset) -> np.ndarray:
    required_names = {data.time_column, data.target.exposure_column, *data.target.monotone}
    return np.flatnonzero(
        [column.column_type != "date" and column.name not in required_names for column in data.schema.numeric_columns]
    )


def _standardize_column(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return robust z-scores, with NaN for missing values, and whether the column is too sparse to be tested."""
    is_finite = np.isfinite(values)
    deviations = np.where(is_finite, values, np.nan) - (np.median(values[is_finite][:501]) if is_finite.any() else 0)
    if np.count_nonzero(deviations[is_finite]) < _MIN_VARYING_ROW_COUNT:
        return np.zeros(len(values)), True
    return deviations / np.abs(deviations[is_finite]).mean(), False


def _find_correlated_columns(values: np.ndarray, sample: Dataset) -> np.ndarray:
    """Return a mask of the columns that correlate with the target, by the Benjamini-Hochberg procedure.

    It keeps more columns as more of them have a weak effect, which a linear model can use and a booster would miss.
    """
    targets = build_target_matrix(sample, max_column_count=_MAX_TARGET_COLUMN_COUNT)
    clipped = np.clip(values, -5, 5)
    clipped[np.isnan(clipped)] = 0
    clipped -= clipped.mean(axis=0)
    norms = np.sqrt(np.einsum("rc,rc->c", clipped, clipped)) + 1e-9
    p_values = 2 * ndtr(-np.abs(targets.T @ clipped).max(axis=0) / norms) * targets.shape[1]
    sorted_p_values = np.sort(p_values)
    is_significant = sorted_p_values <= _FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / len(p_values)
    return p_values <= sorted_p_values[is_significant].max(initial=0)


def _find_boosted_columns(values: np.ndarray, sample: Dataset) -> np.ndarray:
    """Return the indices of the columns with the largest split gain, which includes interactions and missingness."""
    params = {
        "learning_rate": 0.25,
        "num_leaves": 16,
        "min_child_samples": 50,
        "max_bin": 15,
        "bin_construct_sample_cnt": 1000,
        "enable_bundle": False,
        "num_threads": 1,
        "force_col_wise": True,
        "deterministic": True,
        "verbosity": -1,
    }
    # Up to three classes are boosted separately, and further classes share those boosters.
    targets = build_target_matrix(sample, max_column_count=_MAX_TARGET_COLUMN_COUNT if sample.target.classes else 1)
    gains = sum(
        train_auxiliary_booster(
            params, values, targets[:, index::3].sum(axis=1), sample.row_weights
        ).feature_importance("gain")
        for index in range(min(3, targets.shape[1]))
    )
    return np.argsort(-np.asarray(gains), kind="stable")[:_BOOSTED_COLUMN_COUNT]


def _drop_numeric_columns(data: Dataset, names: set[str]) -> Dataset:
    keep_mask = [column.name not in names for column in data.schema.numeric_columns]
    return replace(
        data,
        schema=replace(
            data.schema, columns=tuple(column for column in data.schema.columns if column.name not in names)
        ),
        rows=replace(data.rows, numbers=data.rows.numbers[:, keep_mask]),
    )
