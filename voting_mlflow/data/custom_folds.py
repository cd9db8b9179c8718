"""Folds that the user defines: a column of fold labels, a scikit-learn splitter, or pairs of row indices."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import find_duplicate_groups
from voting_mlflow.data.splits import IndexSplit, TrainTestSplit
from voting_mlflow.errors import InputError, format_one_line, quote_value

_MIN_FOLD_COUNT = 2
_MAX_FOLD_COUNT = 100


def split_fold_holdout(dataset: Dataset, fraction: float) -> TrainTestSplit:
    """Hold out the last folds of `dataset.fold_codes`, with about `fraction` of the rows.

    The folds may separate sites or customers, so a holdout of rows from every fold could overstate the score.
    """
    assert dataset.fold_codes is not None
    codes, sizes = np.unique(dataset.fold_codes, return_counts=True)
    if fraction == 0:
        return TrainTestSplit(dataset, None, "none")
    if len(codes) <= _MIN_FOLD_COUNT:
        note = f"There is no holdout: it consists of entire folds, and fold_column defines only {len(codes)}."
        return TrainTestSplit(replace(dataset, notes=(*dataset.notes, note)), None, "none")
    holdout_sizes = sizes[_MIN_FOLD_COUNT:][::-1].cumsum()
    holdout_fold_count = 1 + int(np.abs(holdout_sizes - fraction * len(dataset)).argmin())
    is_train = dataset.fold_codes < codes[-holdout_fold_count]
    is_holdout = ~is_train
    if (duplicate_codes := find_duplicate_groups(dataset.rows)) is not None:
        is_holdout &= ~np.isin(duplicate_codes, duplicate_codes[is_train])
    if not is_holdout.any():
        raise InputError("Every row of the last fold duplicates a row of another. Correct fold_column.")
    indices = IndexSplit(np.flatnonzero(is_train), np.flatnonzero(is_holdout))
    method = f"the last {holdout_fold_count} of the {len(codes)} folds of fold_column"
    note = f"The holdout is {method}. To cross-validate on all of them, pass --holdout 0."
    train = replace(dataset.take(indices.train), notes=(*dataset.notes, note))
    return TrainTestSplit(train, dataset.take(indices.valid), method, dataset, indices)


def build_labeled_folds(dataset: Dataset) -> list[IndexSplit]:
    """Return one fold for each of `dataset.fold_codes`, which validates on the rows with that code."""
    assert dataset.fold_codes is not None
    codes = np.unique(dataset.fold_codes)
    if not _MIN_FOLD_COUNT <= len(codes) <= _MAX_FOLD_COUNT:
        raise InputError(
            f"fold_column must have {_MIN_FOLD_COUNT} to {_MAX_FOLD_COUNT} distinct values in the training rows, but "
            f"it has {len(codes):,}. To keep the rows of many groups together, use group_column."
        )
    return [
        IndexSplit(np.flatnonzero(dataset.fold_codes != code), np.flatnonzero(dataset.fold_codes == code))
        for code in codes
    ]


def build_cv_folds(cv: Any, dataset: Dataset, table: pd.DataFrame, groups: Any) -> list[IndexSplit]:
    """Return the folds of `cv`, whose indices refer to `table`, as indices into `dataset`, which may lack some rows."""
    assert dataset.source_indices is not None
    if isinstance(cv, str | Integral) or not (hasattr(cv, "split") or hasattr(cv, "__iter__")):
        raise InputError(
            f"cv must be an integer, a scikit-learn splitter or a list of (train, test) indices, not {quote_value(cv)}."
        )
    dataset_indices = np.full(len(table), -1)
    dataset_indices[dataset.source_indices] = np.arange(len(dataset))
    y = np.resize(dataset.y, len(table))  # a dropped row gets an arbitrary valid target
    y[dataset.source_indices] = dataset.y
    try:
        pairs = cv.split(table, y, groups) if hasattr(cv, "split") else cv
        subsets = [(dataset_indices[np.asarray(train)], dataset_indices[np.asarray(valid)]) for train, valid in pairs]
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"cv does not split the {len(table):,} rows of X: {format_one_line(error)}") from None
    folds = [IndexSplit(np.unique(train[train >= 0]), np.unique(valid[valid >= 0])) for train, valid in subsets]
    if not folds:
        raise InputError("cv has no folds. A generator can be used only once, so pass a list.")
    for number, fold in enumerate(folds, 1):
        if len(fold.train) < 2 or not len(fold.valid):
            raise InputError(f"Fold {number} of cv needs at least 2 labeled training rows and 1 labeled test row.")
        if shared_count := len(np.intersect1d(fold.train, fold.valid)):
            raise InputError(f"Fold {number} of cv has {shared_count:,} rows in both its training and its test set.")
    return folds
