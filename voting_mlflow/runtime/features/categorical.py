"""Encoders for categorical columns: level codes, and crosses of several columns' codes."""

import math
import re
import unicodedata
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.base import BlockInputShape, FeatureBlock, SourceColumns, merge_source_columns
from voting_mlflow.runtime.parsing import BOOLEAN_TOKENS, MISSING_VALUE_TOKENS
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema

MAX_CROSS_COLUMN_COUNT = 4
UNUSED_COLUMN = -1  # pads a cross to `MAX_CROSS_COLUMN_COUNT` columns
MAX_HASHED_CODE = 2.0**24  # replaces NaN and any larger code
COMBINATION_HASH_FACTOR = 0x2545F4914F6CDD1D
LEVEL_HASH_FACTOR = 0x9E3779B1


def normalize_level(level: str) -> str:
    """Return `level` NFKC-normalized and case-folded, with white space collapsed and no trailing period."""
    return " ".join(unicodedata.normalize("NFKC", level).casefold().removesuffix(".").split())


def find_level_variants(counts: dict[str, int]) -> dict[str, str]:
    """Map each variant of a more frequent level to that level, such as `RED` and `red.` to `red`.

    Levels of up to two characters, such as `a` and `A`, may be distinct, so they are merged only if the variant is
    rare.
    """
    primary_by_normalized: dict[str, str] = {}
    variants = {}
    for level in sorted(counts, key=lambda level: (-counts[level], level)):
        primary = primary_by_normalized.setdefault(normalize_level(level), level)
        if primary != level and (len(primary) > 2 or 10 * counts[level] < counts[primary]):
            variants[level] = primary
    return variants


def canonicalize_level(level: str | None) -> str | None:
    """Return a form of `level` that survives a CSV parser or a spreadsheet: `007` is `7`, and `NA` is None."""
    if level is None or level.lower() in MISSING_VALUE_TOKENS:
        return None
    if level.isascii() and level.isdigit():
        return level.lstrip("0") or "0"
    normalized = normalize_level(level)
    if len(normalized) > 1 and normalized in BOOLEAN_TOKENS:
        return str(bool(BOOLEAN_TOKENS[normalized]))
    return normalized.rstrip("0") if re.fullmatch(r"-?\d+\.\d+", normalized) else normalized


def hash_level(level: str | None) -> int:
    """Return a 32-bit hash of the canonical level. The multiplication disperses levels that differ in one character."""
    return zlib.crc32((canonicalize_level(level) or "").encode("utf-8", "replace")) * LEVEL_HASH_FACTOR & 0xFFFFFFFF


@serializable
@dataclass(frozen=True)
class CategoryEncoder:
    """One column's levels, most frequent first. Other levels may be hashed into buckets, whose codes follow."""

    column_index: int
    levels: tuple[str | None, ...]
    bucket_edges: tuple[int, ...] = ()  # the lowest hash of each bucket, ascending from 0

    @property
    def code_count(self) -> int:
        return len(self.levels) + len(self.bucket_edges)

    @cached_property
    def _codes_by_level(self) -> dict[str | None, float]:
        return {level: float(code) for code, level in enumerate(self.levels)}

    @cached_property
    def _codes_by_canonical_level(self) -> dict[str | None, float]:
        canonical_levels = [canonicalize_level(level) for level in self.levels]
        counts = Counter(canonical_levels)
        return {level: float(code) for code, level in enumerate(canonical_levels) if counts[level] == 1}

    def encode_levels(self, levels: list[str | None]) -> list[float]:
        """Return the code of each level, or NaN for an unknown level."""
        codes = self._codes_by_level
        return [
            codes[level] if level in codes else self._codes_by_canonical_level.get(canonicalize_level(level), math.nan)
            for level in levels
        ]

    def encode_levels_with_buckets(self, levels: list[str | None]) -> list[float]:
        """Return the code of each level. An unknown level gets its bucket's code, or NaN if there are no buckets."""
        codes = self.encode_levels(levels)
        if not self.bucket_edges:
            return codes
        return [
            len(self.levels) + bisect_right(self.bucket_edges, hash_level(level)) - 1 if math.isnan(code) else code
            for code, level in zip(codes, levels, strict=True)
        ]


@serializable
@dataclass(frozen=True)
class CategoricalBlock(FeatureBlock):
    """One feature per categorical column: the code of the row's level."""

    name = "categories"

    encoders: tuple[CategoryEncoder, ...]

    @property
    def feature_count(self) -> int:
        return len(self.encoders)

    @cached_property
    def _column_indices(self) -> np.ndarray:
        return np.array([encoder.column_index for encoder in self.encoders], dtype=np.intp)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        features[:, start : start + self.feature_count] = self.look_up_codes(
            rows, CategoryEncoder.encode_levels_with_buckets
        )

    def look_up_codes(
        self, rows: ParsedRows, encode_levels: Callable[[CategoryEncoder, list[str | None]], list[float]]
    ) -> np.ndarray:
        """Return (row_count, feature_count) codes, in one lookup since NumPy's call overhead dominates for one row."""
        code_table: list[float] = []
        offsets = []
        for encoder in self.encoders:
            offsets.append(len(code_table))
            code_table += encode_levels(encoder, rows.levels[encoder.column_index])
        return np.array(code_table, dtype=np.float32)[rows.codes[:, self._column_indices] + np.array(offsets, np.int32)]

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.categorical_columns[column_index].name,) for column_index in self._column_indices]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_index_bounds(self._column_indices, input_shape.categorical_count, "category column indices")
        check_format(all(encoder.bucket_edges[:1] in ((), (0,)) for encoder in self.encoders), "category buckets")


@serializable
@dataclass(frozen=True)
class CombinationIndex:
    """Maps the combinations of codes in each cross to ids. Known combinations count from 1, and 0 is unknown."""

    crosses: np.ndarray  # (cross_count, MAX_CROSS_COLUMN_COUNT) int32 column indices, padded with UNUSED_COLUMN
    offsets: np.ndarray  # (cross_count + 1,) int64 offsets into `keys`
    keys: np.ndarray  # int64, sorted within each cross

    @property
    def combination_count(self) -> int:
        return 1 + len(self.keys)

    def get_cross_columns(self, cross_index: int) -> list[int]:
        """Return the column indices of one cross, without padding."""
        return [column for column in self.crosses[cross_index].tolist() if column != UNUSED_COLUMN]

    def find_combinations(self, codes: np.ndarray) -> np.ndarray:
        """Return (row_count, cross_count) int32 combination ids for the float32 matrix `codes`."""
        return _search_combinations(hash_combinations(codes, self.crosses), self.offsets, self.keys)

    def validate_fields(self, column_count: int) -> None:
        check_array_format(self.crosses, np.int32, (None, MAX_CROSS_COLUMN_COUNT), "crosses")
        check_index_bounds(self.crosses[self.crosses != UNUSED_COLUMN], column_count, "crosses")
        check_array_format(self.offsets, np.int64, (len(self.crosses) + 1,), "combination offsets")
        check_format(self.offsets[0] == 0 and (np.diff(self.offsets) >= 0).all(), "combination offsets")
        check_array_format(self.keys, np.int64, (int(self.offsets[-1]),), "combination keys")


@kernel
def hash_combinations(codes: np.ndarray, crosses: np.ndarray) -> np.ndarray:
    """Return (cross_count, row_count) 64-bit hashes. A missing code is hashed as a level of its own."""
    keys = np.zeros((len(crosses), len(codes)), dtype=np.int64)
    for row in range(len(codes)):
        for cross in range(len(crosses)):
            for column in crosses[cross]:
                if column != UNUSED_COLUMN:
                    code = codes[row, column]
                    integer_code = np.int64(code if abs(code) < MAX_HASHED_CODE else MAX_HASHED_CODE)
                    keys[cross, row] = (keys[cross, row] + integer_code) * COMBINATION_HASH_FACTOR
    return keys


@kernel
def _search_combinations(query_keys: np.ndarray, offsets: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the (row_count, cross_count) ids of `query_keys`, by a branchless binary search in `keys`."""
    combination_ids = np.zeros((query_keys.shape[1], len(query_keys)), dtype=np.int32)
    for cross in range(len(query_keys)):
        for row in range(query_keys.shape[1]):
            index = offsets[cross]
            remaining_count = offsets[cross + 1] - offsets[cross]
            while remaining_count > 1:
                half = remaining_count // 2
                index += half * (keys[index + half] <= query_keys[cross, row])
                remaining_count -= half
            if remaining_count and keys[index] == query_keys[cross, row]:
                combination_ids[row, cross] = index + 1
    return combination_ids


@serializable
@dataclass(frozen=True)
class FeatureCrossBlock(FeatureBlock):
    """The scores of a linear model on a row's combinations, then their log counts in the leading crosses."""

    name = "crosses"

    combinations: CombinationIndex  # over the features of previous blocks
    coefficients: np.ndarray  # (combination_count, score_count) float32
    log_counts: np.ndarray  # (combination_count,) float32: the rounded logarithm of the training row count
    counted_cross_count: int  # the number of leading crosses that have a log-count feature

    @property
    def feature_count(self) -> int:
        return int(self.coefficients.shape[1] + self.counted_cross_count)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        combination_ids = self.combinations.find_combinations(features)
        count_start = start + self.coefficients.shape[1]
        features[:, start:count_start] = sum_combination_values(combination_ids, self.coefficients)
        features[:, count_start : count_start + self.counted_cross_count] = self.log_counts[
            combination_ids[:, : self.counted_cross_count]
        ]

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        cross_sources = [
            merge_source_columns([previous_sources[index] for index in self.combinations.get_cross_columns(cross)])
            for cross in range(len(self.combinations.crosses))
        ]
        return [merge_source_columns(cross_sources)] * int(self.coefficients.shape[1]) + cross_sources[
            : self.counted_cross_count
        ]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        self.combinations.validate_fields(input_shape.feature_count)
        check_array_format(
            self.coefficients, np.float32, (self.combinations.combination_count, None), "cross coefficients"
        )
        check_array_format(self.log_counts, np.float32, (self.combinations.combination_count,), "combination counts")
        check_format(0 <= self.counted_cross_count <= len(self.combinations.crosses), "combination counts")


@kernel
def sum_combination_values(combination_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (row_count, output_count): the sum of `values` over each row's combination ids."""
    sums = np.zeros((len(combination_ids), values.shape[1]), dtype=np.float32)
    for row in range(len(combination_ids)):
        for combination_id in combination_ids[row]:
            for output in range(values.shape[1]):
                sums[row, output] += values[combination_id, output]
    return sums
