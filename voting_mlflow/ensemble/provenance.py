"""Record which rows a model was trained on, and look up its stored out-of-sample predictions for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import (
    TrainingRowHashes,
    compute_labeled_row_keys,
    compute_row_keys,
    convert_rows_to_schema,
    find_training_rows,
    hash_rows,
    hash_training_rows,
    rank_duplicates,
)
from voting_mlflow.metrics.scoring import Predictions
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.records import serializable

_RECORDED_OPTIONS = ("metric", "group_column", "weight_column", "threshold", "select_top")


def _create_empty_hashes() -> np.ndarray:
    return np.empty(0, dtype=np.uint64)


@serializable
@dataclass(frozen=True, kw_only=True)
class TrainingRowIndex:
    """The hashes of one run's rows. No hash depends on the target, except in formats 1 and 2."""

    training_row_hashes: TrainingRowHashes  # of all rows that its models, including nested ones, were trained on
    keys: np.ndarray  # the rows with out-of-fold predictions, then the holdout, then the rest
    oof_row_count: int  # the number of rows with out-of-fold predictions
    trial_count: int  # the number of trials that the model was selected from
    options: dict[str, Any]  # the training options that also apply in a comparison
    keys_include_target: bool = True  # True in formats 1 and 2: see `compute_labeled_row_keys`
    salt: int = 0  # of the keys of format 2
    row_hashes: np.ndarray = field(default_factory=_create_empty_hashes)  # of each key's feature values
    group_hashes: np.ndarray = field(default_factory=_create_empty_hashes)  # of the groups that were trained on
    time_column: str | None = None  # set if every stored prediction was made from earlier rows only
    max_timestamp: float | None = None  # of the latest training row
    # Members whose rows are not in `training_row_hashes`. None in formats 1 and 2, whose lineage lists them.
    unrecorded_members: tuple[str, ...] | None = None

    def sort_by_key(self, prediction_count: int) -> tuple[TrainingRowIndex, np.ndarray]:
        """Return a copy without the table's row order, which may follow the target, and the predictions' new order."""
        sections = np.searchsorted([self.oof_row_count, prediction_count], np.arange(len(self.keys)), side="right")
        order = np.lexsort((self.keys, sections))
        sorted_hashes = tuple(
            (schema, np.sort(hashes), mask[np.argsort(hashes)]) for schema, hashes, mask in self.training_row_hashes
        )
        sorted_index = replace(
            self, training_row_hashes=sorted_hashes, keys=self.keys[order], row_hashes=self.row_hashes[order]
        )
        return sorted_index, order[:prediction_count]


def extract_recorded_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the training options that are stored with a model, because they also apply in a comparison."""
    return {name: options.get(name) for name in _RECORDED_OPTIONS}


def build_training_row_index(
    train: Dataset,
    holdout: Dataset | None,
    *,
    validation_indices: np.ndarray,
    trained_dataset: Dataset,
    trial_count: int,
    training_options: dict[str, Any],
    member_row_indexes: Sequence[TrainingRowIndex] = (),
    unrecorded_members: tuple[str, ...] = (),
) -> TrainingRowIndex:
    """Return the index of a run's rows, merged with those of its pretrained members.

    `validation_indices` are the rows of `train` with out-of-fold predictions, and `trained_data` has all rows that the
    served model was trained on. `unrecorded_members` names the pretrained members whose training rows are unknown.
    """
    subsets = [train, holdout] if holdout else [train]
    options = extract_recorded_options(training_options)
    row_hashes = np.concatenate([hash_rows(subset.rows) for subset in subsets])
    # Rows with equal features are ranked by target, so they can be matched in any row order. The ranks are 0 to n - 1
    # for any targets, and ties are broken at random so that the holdout's ranks do not show where a class ends.
    tie_breakers = np.random.default_rng(0).permutation(len(row_hashes))
    ranks = rank_duplicates(row_hashes, np.concatenate([subset.y for subset in subsets]), tie_breakers)
    order = np.concatenate(
        [
            validation_indices,
            np.arange(len(train), len(row_hashes)),
            np.setdiff1d(np.arange(len(train)), validation_indices),
        ]
    )
    groups = [] if trained_dataset.group_hashes is None else [trained_dataset.group_hashes]
    groups += [
        member.group_hashes
        for member in member_row_indexes
        if member.options["group_column"] == options["group_column"]
    ]
    timestamps = [] if trained_dataset.times is None else [float(trained_dataset.times.max())]
    timestamps += [member.max_timestamp for member in member_row_indexes if member.max_timestamp is not None]
    has_same_time_column = all(member.time_column == train.time_column for member in member_row_indexes)
    return TrainingRowIndex(
        training_row_hashes=hash_training_rows(trained_dataset)
        + tuple(hashes for member in member_row_indexes for hashes in member.training_row_hashes),
        keys=compute_row_keys(row_hashes, ranks)[order],
        keys_include_target=False,
        oof_row_count=len(validation_indices),
        trial_count=trial_count + sum(member.trial_count for member in member_row_indexes),
        options=options,
        row_hashes=row_hashes[order],
        group_hashes=np.unique(np.concatenate([_create_empty_hashes(), *groups])),
        time_column=train.time_column if has_same_time_column else None,
        max_timestamp=max(timestamps, default=None) if has_same_time_column else None,
        unrecorded_members=unrecorded_members,
    )


@dataclass(frozen=True, kw_only=True)
class PredictionAvailability:
    """For each row of a table, whether a model has an out-of-sample prediction, and how it may be biased.

    Every array has shape (row_count,).
    """

    stored_indices: np.ndarray  # into the stored predictions, or -1
    is_in_training: np.ndarray  # the row or its group was trained on, so a new prediction is in sample
    is_used_in_selection: np.ndarray  # the prediction is out of fold, and was used for model selection
    has_lookahead: np.ndarray  # the predicting model was trained on rows of the same or a later time

    @classmethod
    def from_unseen_rows(cls, row_count: int) -> PredictionAvailability:
        """Return the availability of `row_count` rows that the model was not trained on."""
        all_false = np.zeros(row_count, dtype=bool)
        return cls(
            stored_indices=np.full(row_count, -1),
            is_in_training=all_false,
            is_used_in_selection=all_false,
            has_lookahead=all_false,
        )

    @property
    def is_stored(self) -> np.ndarray:
        """Mask of the rows that have a stored prediction."""
        return self.stored_indices >= 0

    @property
    def is_usable(self) -> np.ndarray:
        """Mask of the rows that have an out-of-sample prediction, either stored or new."""
        return self.is_stored | ~self.is_in_training

    @property
    def is_independent(self) -> np.ndarray:
        """Mask of the rows whose predictions are as unbiased as those of a holdout."""
        return self.is_usable & ~self.is_used_in_selection & ~self.has_lookahead


@dataclass(frozen=True)
class Provenance:
    """A model's training row index and its stored out-of-sample predictions."""

    row_index: TrainingRowIndex
    predictions: Predictions  # for the leading entries of `row_index.keys`

    def is_complete_for(self, ensemble: Ensemble) -> bool:
        """Return whether `row_index` contains the training rows of every member that votes in `ensemble`."""
        return ensemble.weights.keys().isdisjoint(self.row_index.unrecorded_members or ())

    def get_availability(self, dataset: Dataset, *, group_column: str | None) -> PredictionAvailability:
        """Return which rows of `dataset` have out-of-sample predictions.

        A prediction is out of sample only if its split respected `group_column` and `dataset.time_column`.
        """
        row_index = self.row_index
        is_in_training = find_training_rows(row_index.training_row_hashes, dataset)
        stored_indices = self._find_stored_indices(
            replace(dataset, rows=convert_rows_to_schema(row_index.training_row_hashes[0][0], dataset)), is_in_training
        )
        has_same_time_column = row_index.time_column == dataset.time_column
        is_within_period = _is_within_training_period(
            dataset, is_in_training, row_index.max_timestamp if has_same_time_column else None
        )
        has_same_group_column = (
            not group_column or group_column.casefold() == (row_index.options["group_column"] or "").casefold()
        )
        if dataset.group_hashes is not None:
            training_groups = np.concatenate(
                [
                    dataset.group_hashes[is_in_training],
                    row_index.group_hashes if has_same_group_column else _create_empty_hashes(),
                ]
            )
            is_in_training = np.isin(dataset.group_hashes, training_groups)
        if not has_same_group_column:  # the stored predictions come from fits on other rows of the same group
            stored_indices = np.full(len(dataset), -1)
        is_stored = stored_indices >= 0
        return PredictionAvailability(
            stored_indices=stored_indices,
            is_in_training=is_in_training,
            is_used_in_selection=is_stored & (stored_indices < row_index.oof_row_count),
            has_lookahead=np.where(
                is_stored, dataset.time_column is not None and not has_same_time_column, is_within_period
            ),
        )

    def _find_stored_indices(self, dataset: Dataset, is_in_training: np.ndarray) -> np.ndarray:
        """Return the index of each row's stored prediction, or -1. A duplicate of a unique row gets its index."""
        row_index = self.row_index
        row_hashes = hash_rows(dataset.rows)
        stored_indices = (
            pd.Index(row_index.keys).get_indexer(pd.Index(compute_labeled_row_keys(dataset, salt=row_index.salt)))
            if row_index.keys_include_target
            else _match_keys(row_index, row_hashes, dataset.y, is_in_training)
        )
        # Duplicate rows are indistinguishable, and one's prediction may come from a fit on another.
        unique_indices = np.flatnonzero(~pd.Index(row_index.row_hashes).duplicated(keep=False))
        hash_matches = pd.Index(row_index.row_hashes[unique_indices]).get_indexer(pd.Index(row_hashes))
        stored_indices = np.where(stored_indices >= 0, stored_indices, np.append(unique_indices, -1)[hash_matches])
        return np.where(stored_indices < len(self.predictions.scores), stored_indices, -1)


def _match_keys(
    row_index: TrainingRowIndex, row_hashes: np.ndarray, y: np.ndarray, is_in_training: np.ndarray
) -> np.ndarray:
    """Return each row's index in `row_index.keys`, or -1. Duplicates beyond the stored count get -1, in row order."""
    stored_counts = pd.Series(row_index.row_hashes).value_counts().reindex(row_hashes, fill_value=0).to_numpy()
    indices = np.flatnonzero(rank_duplicates(row_hashes) < stored_counts)
    hashes = row_hashes[indices]
    hash_codes = pd.factorize(hashes)[0]
    present_fractions = np.bincount(hash_codes)[hash_codes] / stored_counts[indices]
    # If duplicates are missing, the same quantile of the target is the closest match. That is accurate enough only
    # for rows that are too frequent to be memorized, which `is_in_training` excludes.
    ranks = (rank_duplicates(hashes, y[indices]) + 0.5) / present_fractions
    matches = pd.Index(row_index.keys).get_indexer(pd.Index(compute_row_keys(hashes, ranks)))
    stored_indices = np.full(len(row_hashes), -1)
    stored_indices[indices] = np.where((present_fractions == 1) | ~is_in_training[indices], matches, -1)
    return stored_indices


def _is_within_training_period(dataset: Dataset, is_in_training: np.ndarray, max_timestamp: float | None) -> np.ndarray:
    if dataset.times is None:
        return np.zeros(len(dataset), dtype=bool)
    return dataset.times <= np.fmax.reduce(
        dataset.times[is_in_training], initial=-np.inf if max_timestamp is None else max_timestamp
    )
