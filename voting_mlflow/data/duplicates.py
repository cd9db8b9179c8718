"""Hash rows, to find duplicates within a table and training rows in a later table."""

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.runtime.features.categorical import canonicalize_level
from voting_mlflow.runtime.parsing import parse_level
from voting_mlflow.runtime.schema import ParsedRows, Schema

# For each training table: its schema, its distinct row hashes, and a mask of the hashes that are common by chance.
TrainingRowHashes = tuple[tuple[Schema, np.ndarray, np.ndarray], ...]
_MIN_COMMON_ROW_COUNT = 10

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_rows(rows: ParsedRows, salt: int = 0) -> np.ndarray:
    """Return a uint64 hash of each row's values. Runs store these hashes, so the algorithm must not change."""
    row_hashes = np.full(len(rows), salt, dtype=np.uint64)
    for column in rows.numbers.T:
        # Non-integers are hashed as float32, because saving a file again may change their last digits.
        with np.errstate(over="ignore"):
            rounded = np.where(column == np.floor(column), column, column.astype(np.float32))
        row_hashes = _mix_bits(row_hashes ^ np.where(np.isnan(column), -1.5e308, rounded + 0.0).view(np.uint64))
    for codes, levels in zip(rows.codes.T, rows.levels, strict=True):
        encoded_levels = np.array(
            [(canonicalize_level(level) or "").encode("utf-8", "replace") for level in levels], dtype=object
        )
        row_hashes = _mix_bits(row_hashes ^ pd.util.hash_array(encoded_levels, categorize=False)[codes])
    return row_hashes


def hash_training_rows(dataset: Dataset) -> TrainingRowHashes:
    """Return the hashes with which `find_training_rows` recognizes the rows of `dataset`."""
    codes, row_hashes = pd.factorize(hash_rows(dataset.rows))
    is_common = np.zeros(len(row_hashes), dtype=bool)
    is_common[codes[_find_chance_duplicates(dataset.rows, codes, _MIN_COMMON_ROW_COUNT)]] = True
    return ((dataset.schema, row_hashes, is_common),)


def find_training_rows(training_row_hashes: TrainingRowHashes, dataset: Dataset) -> np.ndarray:
    """Return a mask of shape (row_count,) of the rows that occurred in training.

    Rows that are common by chance are excluded: with only a few categories, every new row equals a training row.
    """
    is_training_row = np.zeros(len(dataset), dtype=bool)
    for schema, row_hashes, is_common in training_row_hashes:
        is_training_row |= (
            pd.Series(hash_rows(convert_rows_to_schema(schema, dataset))).isin(row_hashes[~is_common]).to_numpy()
        )
    return is_training_row


def convert_rows_to_schema(schema: Schema, dataset: Dataset) -> ParsedRows:
    """Return the rows of `dataset` as `schema` parses them."""
    return (
        dataset.rows
        if schema.columns == dataset.schema.columns
        else schema.parse_rows(dataset.schema.to_frame(dataset.rows))
    )


def compute_row_keys(row_hashes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return a unique key for each row, from its feature hash and its rank among the rows with that hash."""
    return _mix_bits(row_hashes) + ranks.astype(np.uint64)


def rank_duplicates(row_hashes: np.ndarray, *sort_keys: np.ndarray) -> np.ndarray:
    """Return each row's rank among the rows with the same hash: by `sort_keys`, first key first, then by index."""
    order = np.lexsort(sort_keys[::-1]) if sort_keys else np.arange(len(row_hashes))
    ranks = np.empty(len(row_hashes), dtype=np.intp)
    ranks[order] = pd.Series(order).groupby(row_hashes[order], sort=False).cumcount().to_numpy()
    return ranks


def compute_labeled_row_keys(*datasets: Dataset, salt: int = 0) -> np.ndarray:
    """Return the row keys of formats 1 and 2, from features, target and occurrence count. They are never stored now."""
    keys = np.concatenate(
        [_mix_bits(hash_rows(dataset.rows, salt)) ^ hash_rows(_convert_target_to_rows(dataset)) for dataset in datasets]
    )
    return compute_row_keys(keys, rank_duplicates(keys))


def _convert_target_to_rows(dataset: Dataset) -> ParsedRows:
    if dataset.target.classes:
        return ParsedRows(
            np.empty((len(dataset), 0)), dataset.y[:, None], [[parse_level(label) for label in dataset.target.classes]]
        )
    return ParsedRows(dataset.y[:, None], np.empty((len(dataset), 0), dtype=np.int32), [])


def _mix_bits(values: np.ndarray) -> np.ndarray:
    values = (values ^ (values >> np.uint64(31))) * _HASH_MULTIPLIER + np.uint64(1)
    return values ^ (values >> np.uint64(29))


def find_duplicate_groups(rows: ParsedRows) -> np.ndarray | None:
    """Return a group code for each row, shared by its duplicates, or None if there are no duplicates.

    Rows that are equal by chance, as in a table of a few categories, are not duplicates. New rows will equal them too,
    so excluding them from training would make the score pessimistic.
    """
    codes, distinct_hashes = pd.factorize(hash_rows(rows))
    chance_indices = _find_chance_duplicates(rows, codes, 2)
    codes[chance_indices] = len(distinct_hashes) + np.arange(len(chance_indices))
    return codes if np.bincount(codes).max() > 1 else None


def _find_chance_duplicates(rows: ParsedRows, codes: np.ndarray, min_count: int) -> np.ndarray:
    """Return the indices of rows that occur at least `min_count` times, about as often as with independent columns."""
    counts = np.bincount(codes)[codes]
    repeated_indices = np.flatnonzero(counts >= min_count)
    expected_counts = np.full(len(repeated_indices), float(len(rows)))
    for column in (*rows.numbers.T, *rows.codes.T) if len(repeated_indices) else ():
        value_codes = pd.factorize(column, use_na_sentinel=False)[0]
        expected_counts *= np.bincount(value_codes)[value_codes[repeated_indices]] / len(rows)
    return repeated_indices[expected_counts > 0.25 * counts[repeated_indices]]
