"""The interface of a block fitter: its inputs, its result, and the cross-fitting plan that prevents target leakage."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.privacy import PrivacyPolicy
from voting_mlflow.runtime.features.base import FeatureBlock
from voting_mlflow.runtime.features.preprocessor import Preprocessor

FoldIndices = Sequence[tuple[np.ndarray, np.ndarray]]
FULL_FIT_INDEX = 0  # the fit on all rows
QUANTILE_SAMPLE_ROW_COUNT = 20_000  # sufficient to estimate a median or a quantile
CHUNK_ROW_COUNT = 8192  # rows scored at a time, which limits the memory for the scores of all fits

_PARTITION_COUNT = 5
# With time-ordered rows, a block is refitted at each of these quantiles of time.
_REFIT_TIME_QUANTILES = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9])
_TARGET_THRESHOLD_QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
_MIN_TARGET_CORRELATION = 0.1
_BUDGET_FRACTION = 0.06
_MIN_BLOCK_SECONDS = 0.4
_MAX_BLOCK_SECONDS = 8.0


@dataclass(frozen=True)
class CrossFitPlan:
    """The row subsets on which a supervised block is fitted, so that each row is scored by a fit that excludes it.

    Within a fold, no fit includes a validation row. With time-ordered rows, a row's fit includes only earlier rows.
    """

    data: Dataset
    folds: FoldIndices
    seed: int

    @property
    def training_masks(self) -> np.ndarray:
        """(row_count, fit_count) boolean: whether the fit is trained on the row."""
        return self._masks_and_fit_indices[0]

    @property
    def fit_indices(self) -> np.ndarray:
        """(1 + fold_count, row_count): the fit that scores each row, for training on all rows and then in each fold."""
        return self._masks_and_fit_indices[1]

    def select_scores(self, scores: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """Return (1 + fold_count, row_count, output_count) scores of `rows`, each from the fit in `fit_indices`.

        `scores` is (row_count, fit_count * output_count).
        """
        return scores.reshape(len(scores), self.training_masks.shape[1], -1)[
            np.arange(len(scores)), self.fit_indices[:, rows]
        ]

    @cached_property
    def _masks_and_fit_indices(self) -> tuple[np.ndarray, np.ndarray]:
        row_count = len(self.data)
        all_rows_mask = np.ones(row_count, dtype=bool)
        index_by_mask = {
            all_rows_mask.tobytes(): FULL_FIT_INDEX
        }  # deduplicates the subsets, many of which recur in several folds
        fit_indices = np.empty((1 + len(self.folds), row_count), dtype=np.int32)
        train_masks = [all_rows_mask, *(np.bincount(train, minlength=row_count) > 0 for train, _ in self.folds)]
        for fold_fit_indices, train in zip(fit_indices, train_masks, strict=True):
            fold_fit_indices[:] = index_by_mask.setdefault(train.tobytes(), len(index_by_mask))
            for scored_mask, source_mask in self._iterate_partition_masks():
                if (scored_mask & train).any():
                    fold_fit_indices[scored_mask & train] = index_by_mask.setdefault(
                        (source_mask & train).tobytes(), len(index_by_mask)
                    )
        return np.stack([np.frombuffer(mask, dtype=bool) for mask in index_by_mask], axis=1), fit_indices

    def _iterate_partition_masks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for partition in np.unique(self.partitions):
            is_source = self.partitions != partition if self.data.times is None else self.partitions < partition
            yield self.partitions == partition, is_source

    @cached_property
    def partitions(self) -> np.ndarray:
        """Each row's time period or, without times, a random partition that keeps each group together."""
        data = self.data
        if data.times is not None:
            return np.searchsorted(
                np.quantile(data.times, _REFIT_TIME_QUANTILES, method="lower"), data.times, side="right"
            )
        groups = data.group_codes
        shuffled_groups = np.random.default_rng([self.seed, 3]).permutation(groups.max() + 1)[groups]
        if len(self.folds) > _PARTITION_COUNT or any(
            abs(len(valid) * _PARTITION_COUNT / len(data) - 1) > 0.2 for _, valid in self.folds
        ):
            return shuffled_groups % _PARTITION_COUNT
        # Partitions that equal the validation folds need fewer than half as many fits.
        partitions = len(self.folds) + shuffled_groups % max(_PARTITION_COUNT - len(self.folds), 1)
        for fold, (_, valid) in enumerate(self.folds):
            partitions[valid] = fold
        return partitions


@dataclass(frozen=True)
class BlockFitContext:
    """The input of a `BlockFitter`."""

    data: Dataset
    cross_fitting: CrossFitPlan
    privacy: PrivacyPolicy
    monotone: Mapping[str, int]  # no feature may be derived from these columns
    seed: int
    run_budget_seconds: float  # determines the amount of work; no fitter reads a clock
    thread_count: int
    preprocessor: Preprocessor  # the previous blocks
    features: np.ndarray  # (row_count, feature_count) of the previous blocks

    @property
    def date_column_index(self) -> int | None:
        """The time column's index among the numeric columns, or None unless it is an unconstrained date column."""
        name = None if self.data.time_column in self.monotone else self.data.time_column
        columns = enumerate(self.data.schema.numeric_columns)
        return next((index for index, column in columns if column.name == name and column.column_type == "date"), None)

    @property
    def time_budget_seconds(self) -> float:
        """The estimated cost that one expensive type of block may plan for."""
        return min(max(_BUDGET_FRACTION * self.run_budget_seconds, _MIN_BLOCK_SECONDS), _MAX_BLOCK_SECONDS)


@dataclass(frozen=True)
class FittedBlock:
    """A fitted block and, if it is supervised, its cross-fitted training features."""

    block: FeatureBlock
    # For a supervised block: (row_count, feature_count), each row computed without its own target.
    features: np.ndarray | None = None
    # (fold_count, row_count, n): the first n features, computed without each fold's validation targets.
    fold_features: np.ndarray | None = None

    @classmethod
    def from_cross_fit(cls, block: FeatureBlock, scores: np.ndarray, *unsupervised_features: np.ndarray) -> FittedBlock:
        """Return the result for `scores` of shape (1 + fold_count, row_count, n), as from `select_scores`."""
        return cls(block, np.hstack([scores[0], *unsupervised_features]), scores[1:].copy())

    def is_predictive(self, targets: np.ndarray) -> bool:
        """Return whether a leading feature correlates with its standardized target. Weaker features only add noise."""
        assert self.features is not None
        scores = self.features[:, : targets.shape[1]] - self.features[:, : targets.shape[1]].mean(axis=0)
        return bool(((scores * targets).mean(axis=0) > _MIN_TARGET_CORRELATION * scores.std(axis=0)).any())


BlockFitter = Callable[[BlockFitContext], Iterable[FittedBlock]]


def build_target_matrix(data: Dataset, *, max_column_count: int) -> np.ndarray:
    """Return the standardized float32 targets of supervised blocks, (row_count, at most `max_column_count`).

    The columns are indicators of the most frequent classes or, for regression, the value and threshold indicators.
    """
    if len(data.target.classes) > 2:
        columns = data.y[:, None] == np.argsort(-np.bincount(data.y), kind="stable")[:max_column_count]
    elif data.target.classes:
        columns = data.y[:, None] == 1
    else:
        thresholds = np.unique(np.quantile(data.y, _TARGET_THRESHOLD_QUANTILES, method="lower"))
        thresholds = thresholds[thresholds > data.y.min()]
        low, high = np.quantile(data.y, [0.002, 0.998])  # an outlier would dominate every sum that includes it
        values = np.clip(data.y, low, high) if low < high else data.y
        columns = np.column_stack([values, data.y[:, None] >= thresholds[:: 1 + (len(thresholds) > 3)]])[
            :, :max_column_count
        ]
    stds = columns.std(axis=0)
    return ((columns - columns.mean(axis=0)) / np.where(stds > 0, stds, 1)).astype(np.float32)
