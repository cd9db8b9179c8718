"""Split a dataset into a holdout and folds, keeping groups and duplicates together and validating on later rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import compute_row_keys, find_duplicate_groups, hash_rows, rank_duplicates
from voting_mlflow.errors import InputError

MIN_TRAINING_ROW_COUNT = 3


@dataclass(frozen=True)
class IndexSplit:
    """The row indices of a training subset and a validation subset."""

    train: np.ndarray
    valid: np.ndarray


@dataclass(frozen=True)
class TrainTestSplit:
    """The training data and the holdout, with a description of how they were split."""

    train: Dataset
    holdout: Dataset | None
    method: str
    full_dataset: Dataset | None = None  # the source of both subsets; None with separate test data
    indices: IndexSplit | None = None  # into `full_dataset`
    test_digest: str | None = None  # of all test data, including the rows that are not scored


def group_duplicate_rows(dataset: Dataset) -> Dataset:
    """Return `dataset` with its groups merged so that duplicate rows are in the same group."""
    if dataset.fold_codes is not None:  # the user's folds are used as they are
        return dataset
    # In a time series, a later row that equals an earlier one is a new event.
    duplicate_codes = find_duplicate_groups(dataset.rows) if dataset.times is None else None
    if duplicate_codes is None:
        return dataset
    note = f"{len(dataset) - len(np.unique(duplicate_codes)):,} duplicate rows share a split with their originals."
    if dataset.groups is not None:
        groups = dataset.group_codes
        node_count = groups.max() + duplicate_codes.max() + 2
        adjacency = coo_array(
            (np.ones(len(dataset), dtype=bool), (groups, groups.max() + 1 + duplicate_codes)),
            shape=(node_count, node_count),
        )
        duplicate_codes = connected_components(adjacency, directed=False)[1][groups]
    if len(np.unique(duplicate_codes)) < 10:  # too few groups would remain to make folds
        note = "Duplicate rows link nearly all groups, so duplicates of training rows are excluded from every score."
        return dataset if dataset.groups is None else replace(dataset, notes=(*dataset.notes, note))
    return replace(dataset, groups=duplicate_codes, notes=(*dataset.notes, note))


def split_holdout(dataset: Dataset, fraction: float, seed: int) -> TrainTestSplit:
    """Split `fraction` of the rows off as a holdout, or none if it is 0."""
    if fraction == 0:
        return TrainTestSplit(dataset, None, "none")
    split, method = compute_holdout_indices(dataset, fraction, seed)
    return TrainTestSplit(dataset.take(split.train), dataset.take(split.valid), method, dataset, split)


def compute_holdout_indices(dataset: Dataset, fraction: float, seed: int) -> tuple[IndexSplit, str]:
    """Return the training and holdout indices, and a description of the method."""
    if dataset.times is not None:
        split = _split_by_time(dataset, 1 - fraction, 1.0)
        method = "the latest rows" + ("" if dataset.groups is None else ", by group")
    else:
        groups, is_holdout = _select_holdout_by_hash(dataset, fraction, seed)
        if dataset.target.classes:
            # A class of one or two rows is more useful in training than in a holdout score.
            train_counts, total_counts = (
                np.bincount(y, minlength=dataset.target.output_count) for y in (dataset.y[~is_holdout], dataset.y)
            )
            is_holdout &= ~np.isin(groups, groups[((train_counts == 0) | (total_counts <= 2))[dataset.y]])
        split = IndexSplit(
            np.flatnonzero(~is_holdout), np.flatnonzero(is_holdout & ~_find_training_duplicates(~is_holdout, dataset))
        )
        method = "by fingerprint, stratified" + ("" if dataset.groups is None else ", by group")
    if not len(split.valid) or len(split.train) < MIN_TRAINING_ROW_COUNT:
        raise InputError(
            f"Cannot split {len(dataset)} rows with holdout={fraction:g}: too few rows, groups or timestamps. "
            "Add rows, or pass --holdout 0."
        )
    return split, method


def _select_holdout_by_hash(dataset: Dataset, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group code and a holdout mask, which selects the groups with the lowest keys in each class.

    A group's key depends only on its first row's features, so appending rows moves only the groups near the threshold.
    A key that included the target would reveal it, because the provenance stores which rows were held out.
    """
    groups = dataset.group_codes
    _, first_row_indices, group_sizes = np.unique(groups, return_index=True, return_counts=True)
    row_hashes = hash_rows(dataset.rows)
    keys = pd.util.hash_array(
        compute_row_keys(row_hashes, rank_duplicates(row_hashes))[first_row_indices] + np.uint64(seed)
    )
    strata = dataset.y[first_row_indices] if dataset.target.classes else np.zeros(len(first_row_indices), dtype=np.intp)
    order = np.lexsort((keys, strata))
    # Rounding the cumulative count, not each class's count, keeps the total accurate with many small classes.
    ends = np.bincount(strata, group_sizes).cumsum()
    starts = np.append(0, ends[:-1])
    quotas = np.floor(ends * fraction + 0.5) - np.floor(starts * fraction + 0.5)
    midpoints = group_sizes[order].cumsum() - group_sizes[order] / 2 - starts[strata[order]]
    is_holdout = np.zeros(len(first_row_indices), dtype=bool)
    is_holdout[order] = midpoints < quotas[strata[order]]
    is_holdout[order[0]] |= not is_holdout.any()
    return groups, is_holdout[groups]


def _find_training_duplicates(is_train: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Return a mask of the duplicates of training rows, for those that `group_duplicate_rows` could not group."""
    duplicate_codes = None if dataset.groups is None else find_duplicate_groups(dataset.rows)
    return (
        np.zeros(len(dataset), dtype=bool)
        if duplicate_codes is None
        else np.isin(duplicate_codes, duplicate_codes[is_train])
    )


def make_folds(dataset: Dataset, split_count: int, fold_count: int, seed: int) -> list[IndexSplit]:
    """Partition the rows into `split_count` subsets, and return folds that validate on `fold_count` of them."""
    if dataset.times is not None:
        # The earliest rows are never validated. A fold trained on under a third of the rows would mislead the search.
        edges = np.linspace(max(1 / 3, 1 / (split_count + 1)), 1, split_count + 1)[-fold_count - 1 :]
        folds = [_split_by_time(dataset, edges[index], edges[index + 1]) for index in reversed(range(fold_count))]
    else:
        fold_indices = _rank_groups(dataset, np.random.default_rng([seed, 2])) % split_count
        train_masks = (fold_indices != fold for fold in range(fold_count))
        folds = [
            IndexSplit(
                np.flatnonzero(is_train), np.flatnonzero(~is_train & ~_find_training_duplicates(is_train, dataset))
            )
            for is_train in train_masks
        ]
    folds = [fold for fold in folds if len(fold.train) > 1 and len(fold.valid)]
    if not folds:
        raise InputError(
            f"Cannot split {len(dataset)} samples into folds: at least {MIN_TRAINING_ROW_COUNT} rows are required, "
            "with at least two groups or two distinct timestamps."
        )
    return folds


def _rank_groups(dataset: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Return the rank of each row's group by stratum and size, so that round-robin assignment balances the folds."""
    groups = dataset.group_codes
    group_sizes = np.bincount(groups)
    if dataset.target.classes:
        strata = np.empty(len(group_sizes), dtype=np.intp)
        strata[groups] = dataset.y
    else:
        means = np.bincount(groups, dataset.y) / group_sizes
        strata = np.searchsorted(
            np.quantile(means, np.linspace(0, 1, min(10, len(group_sizes) // 10) + 1)[1:-1]), means
        )
    permutation = rng.permutation(len(group_sizes))
    size_buckets = np.log2(group_sizes).astype(np.intp)
    order = permutation[np.argsort((strata * 64 - size_buckets)[permutation], kind="stable")]
    ranks = np.empty(len(group_sizes), dtype=np.intp)
    ranks[order] = np.arange(len(group_sizes))
    return ranks[groups]


def _split_by_time(dataset: Dataset, start_fraction: float, end_fraction: float) -> IndexSplit:
    """Return a split that validates on the rows between two time quantiles, and trains on the earlier rows."""
    assert dataset.times is not None
    sorted_times = np.sort(dataset.times)
    later_times = sorted_times[np.searchsorted(sorted_times, sorted_times[0], side="right") :]

    def get_time_quantile(fraction: float) -> float:
        return (
            np.inf
            if fraction >= 1 or not len(later_times)
            else max(sorted_times[int(fraction * len(sorted_times))], later_times[0])
        )

    is_train = dataset.times < get_time_quantile(start_fraction)
    is_valid = (dataset.times >= get_time_quantile(start_fraction)) & (dataset.times < get_time_quantile(end_fraction))
    if dataset.groups is not None and is_valid.any():
        # A validated group has no training rows. Select those with the fewest, up to 25% of the training rows.
        groups = dataset.group_codes
        train_counts = np.bincount(groups, is_train)
        candidate_groups = np.unique(groups[is_valid])
        candidate_groups = candidate_groups[np.argsort(train_counts[candidate_groups], kind="stable")]
        is_selected = np.isin(
            groups,
            candidate_groups[: max(1, np.count_nonzero(train_counts[candidate_groups].cumsum() <= is_train.sum() / 4))],
        )
        is_train &= ~is_selected
        is_valid &= is_selected
    return IndexSplit(np.flatnonzero(is_train), np.flatnonzero(is_valid))
