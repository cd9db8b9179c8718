"""Reduce a stream of chunks to a sample that fits in memory, in the order of the source.

Each row has a key in [0, 1), and the sample consists of the rows with the smallest keys. It therefore depends only on
the source, the seed and the maximum row count, and not on the chunk size or on when memory ran short.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples modulo 1 are evenly spread over any range of rows
_MAX_STRATUM_COUNT = 1000  # the limit on classes; further target values share one stratum
_MAX_NUMERIC_CLASS_COUNT = 20  # with more values, a numeric target is inferred to be a regression
_MIN_CLASS_ROW_COUNT = 20
_COMPACTION_THRESHOLD = 1.5  # the buffer may exceed the sample by this factor, which amortizes the copying


@dataclass(frozen=True)
class _KeyedChunk:
    frame: pd.DataFrame
    keys: np.ndarray
    strata: np.ndarray


class RowSampler:
    """Selects whole groups of `group_column`, or else the same fraction of each class of `target`.

    A rare class keeps at least 20 rows. The sample has at most `max_row_count` other rows, which is reduced until
    they take at most `max_bytes`.
    """

    def __init__(
        self,
        *,
        seed: int,
        target: str | None = None,
        group_column: str | None = None,
        task: str | None = None,
        max_row_count: int | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.max_row_count = max_row_count
        self.source_row_count = 0
        self._target = target
        self._group_column = group_column
        self._task = task
        self._salt = np.random.default_rng(seed).integers(2**63, dtype=np.uint64)
        self._max_bytes = max_bytes
        self._source_bytes = 0
        self._max_key = 1.0  # exclusive
        self._stratum_hashes = pd.Index([], dtype=np.uint64)
        self._stratum_row_counts = np.zeros(_MAX_STRATUM_COUNT + 1, dtype=np.int64)
        self._has_text_target = False
        self._chunks: list[_KeyedChunk] = []

    def sample_chunks(self, frames: Iterable[pd.DataFrame]) -> list[pd.DataFrame]:
        """Return the selected rows of each frame, with their index."""
        for frame in frames:
            self._chunks.append(self._assign_keys(frame))
            self.source_row_count += len(frame)
            if self._max_bytes:
                self._limit_row_count(frame, self._max_bytes)
            self._compact_chunks(_COMPACTION_THRESHOLD)
        self._compact_chunks(1.0)
        sample = [chunk.frame for chunk in self._chunks]
        self._chunks = []
        return sample

    def _limit_row_count(self, frame: pd.DataFrame, max_bytes: int) -> None:
        self._source_bytes += measure_frame_bytes(frame)
        if self._source_bytes > max_bytes:
            row_count = max(1, max_bytes * self.source_row_count // self._source_bytes)
            self.max_row_count = min(row_count, self.max_row_count or row_count)

    def _assign_keys(self, frame: pd.DataFrame) -> _KeyedChunk:
        strata = self._assign_strata(frame[self._target]) if self._target else np.zeros(len(frame), dtype=np.int16)
        if self._group_column:
            return _KeyedChunk(frame, self._convert_to_keys(_hash_values(frame[self._group_column])), strata)
        ranks = self._stratum_row_counts[strata] + pd.Series(strata).groupby(strata).cumcount().to_numpy()
        self._stratum_row_counts += np.bincount(strata, minlength=_MAX_STRATUM_COUNT + 1)
        return _KeyedChunk(frame, (self._convert_to_keys(strata.astype(np.uint64)) + _GOLDEN_RATIO * ranks) % 1, strata)

    def _convert_to_keys(self, hashes: np.ndarray) -> np.ndarray:
        return (pd.util.hash_array(hashes ^ self._salt) >> np.uint64(11)) / 2**53

    def _assign_strata(self, labels: pd.Series) -> np.ndarray:
        """Return the index of each label, in order of first occurrence in the source."""
        self._has_text_target |= isinstance(labels.dtype, pd.StringDtype | pd.CategoricalDtype)
        hashes = _hash_values(labels)
        if len(self._stratum_hashes) < _MAX_STRATUM_COUNT:
            self._stratum_hashes = self._stratum_hashes.append(pd.Index(hashes)).unique()[:_MAX_STRATUM_COUNT]
        return (self._stratum_hashes.get_indexer(hashes) % (_MAX_STRATUM_COUNT + 1)).astype(np.int16)

    def _has_classes(self) -> bool:
        is_categorical = self._has_text_target or self._task is not None
        max_class_count = _MAX_STRATUM_COUNT - 1 if is_categorical else _MAX_NUMERIC_CLASS_COUNT
        return self._task != "regression" and 0 < len(self._stratum_hashes) <= max_class_count

    def _compact_chunks(self, threshold: float) -> None:
        """Drop the rows that cannot be in the sample, if there are more than `threshold` times `max_row_count`."""
        if not self.max_row_count or sum(len(chunk.keys) for chunk in self._chunks) <= threshold * self.max_row_count:
            return
        keys = np.concatenate([chunk.keys for chunk in self._chunks])
        self._max_key = min(self._max_key, np.partition(keys, self.max_row_count)[self.max_row_count])
        keep_mask = keys < self._max_key
        if self._has_classes():
            strata = np.concatenate([chunk.strata for chunk in self._chunks])
            is_rare = np.bincount(strata[keep_mask], minlength=_MAX_STRATUM_COUNT + 1) < _MIN_CLASS_ROW_COUNT
            indices = np.flatnonzero(is_rare[strata])
            ranks = pd.Series(keys[indices]).groupby(strata[indices]).rank(method="first").to_numpy()
            keep_mask[indices[ranks <= _MIN_CLASS_ROW_COUNT]] = True
        offset = 0
        for index, chunk in enumerate(self._chunks):  # in place, so that only one chunk is duplicated at a time
            mask = keep_mask[offset : offset + len(chunk.keys)]
            offset += len(mask)
            if not mask.all():
                self._chunks[index] = _KeyedChunk(chunk.frame[mask], chunk.keys[mask], chunk.strata[mask])


def measure_frame_bytes(frame: pd.DataFrame) -> int:
    """Return the size of `frame`, counting at least 8 bytes per value, since numbers are parsed to float64."""
    return int(np.maximum(frame.memory_usage(index=False, deep=True).to_numpy(), 8 * len(frame)).sum())


def _hash_values(values: pd.Series) -> np.ndarray:
    """Return a uint64 hash of each value that does not depend on the dtype of its chunk."""
    codes, unique_values = pd.factorize(values)
    if values.dtype.kind in "iuf":
        hashes = pd.util.hash_array(unique_values.to_numpy(dtype=np.float64))
    else:
        hashes = pd.util.hash_array(unique_values.astype("str").str.strip().to_numpy(dtype=object), categorize=False)
    return np.append(hashes, np.uint64(0))[codes]  # the code of a missing value is -1
