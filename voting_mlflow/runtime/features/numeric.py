"""Encoders of numeric values: numbers and dates, token indicators, pairs of features, and quantities in levels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.base import BlockInputShape, FeatureBlock, SourceColumns, merge_source_columns
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema

CALENDAR_PARTS = ("month", "day", "weekday", "day of year", "hour")
SECONDS_PER_DAY = 86400.0
SECONDS_PER_YEAR = 365.2425 * 86400
_CHUNK_ROW_COUNT = 8192


def extract_calendar_parts(timestamps: np.ndarray) -> np.ndarray:
    """Return the `CALENDAR_PARTS` of (row_count, date_count) Unix `timestamps`, as (row_count, 5 * date_count)."""
    is_finite = np.isfinite(timestamps)
    days, seconds_of_day = np.divmod(np.where(is_finite, timestamps, 0.0), SECONDS_PER_DAY)
    day = days.astype(np.int64).view("datetime64[D]")
    month = day.astype("datetime64[M]")
    year = day.astype("datetime64[Y]")
    parts = np.empty((*timestamps.shape, len(CALENDAR_PARTS)))
    for part_index, values in enumerate((month - year, day - month, (days + 3) % 7, day - year, seconds_of_day / 3600)):
        parts[..., part_index] = values
    parts[~is_finite] = np.nan
    return parts.reshape(len(timestamps), timestamps.shape[1] * len(CALENDAR_PARTS))


def append_calendar_parts(numbers: np.ndarray, date_indices: np.ndarray) -> np.ndarray:
    """Return `numbers` followed by the calendar parts of its columns at `date_indices`."""
    return np.hstack([numbers, extract_calendar_parts(numbers[:, date_indices])]) if len(date_indices) else numbers


@serializable
@dataclass(frozen=True)
class NumericBlock(FeatureBlock):
    """Numbers, booleans, dates and calendar parts, each clipped, imputed and rescaled."""

    name = "numbers"

    date_indices: np.ndarray  # indices of the date columns in `ParsedRows.numbers`
    selected_indices: np.ndarray  # indices into the numeric columns followed by the calendar parts
    bounds: np.ndarray  # (feature_count, 5): minimum, maximum, fill value, and a center and scale that suit float32

    @property
    def feature_count(self) -> int:
        return len(self.selected_indices)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        for chunk_start in range(
            0, len(rows), _CHUNK_ROW_COUNT
        ):  # the kernel gets one memory layout; chunks fit in the cache
            chunk = slice(chunk_start, chunk_start + _CHUNK_ROW_COUNT)
            numbers = np.require(append_calendar_parts(rows.numbers[chunk], self.date_indices), requirements=["C", "W"])
            _write_numeric_features(numbers, self.selected_indices, self.bounds, features[chunk], start)

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        column_indices = np.append(
            np.arange(len(schema.numeric_columns)), np.repeat(self.date_indices, len(CALENDAR_PARTS))
        )
        return [(schema.numeric_columns[column_index].name,) for column_index in column_indices[self.selected_indices]]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_array_format(self.date_indices, np.int32, (None,), "date column indices")
        check_index_bounds(self.date_indices, input_shape.numeric_count, "date column indices")
        check_array_format(self.selected_indices, np.int32, (None,), "numeric column indices")
        check_index_bounds(
            self.selected_indices,
            input_shape.numeric_count + len(CALENDAR_PARTS) * len(self.date_indices),
            "numeric column indices",
        )
        check_array_format(self.bounds, np.float64, (len(self.selected_indices), 5), "number bounds")


@serializable
@dataclass(frozen=True)
class TokenIndicatorBlock(FeatureBlock):
    """One feature per token of a numeric column: 1 where the column has the token's value, and otherwise 0."""

    name = "indicators"

    column_indices: np.ndarray  # (token_count,) indices into `ParsedRows.numbers`
    values: np.ndarray  # (token_count,)

    @property
    def feature_count(self) -> int:
        return len(self.column_indices)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        features[:, start : start + self.feature_count] = rows.numbers[:, self.column_indices] == self.values

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.numeric_columns[column_index].name,) for column_index in self.column_indices]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_array_format(self.column_indices, np.int32, (None,), "indicator column indices")
        check_index_bounds(self.column_indices, input_shape.numeric_count, "indicator column indices")
        check_array_format(self.values, np.float64, (len(self.column_indices),), "indicator values")


@kernel
def _write_numeric_features(
    numbers: np.ndarray, selected_indices: np.ndarray, bounds: np.ndarray, features: np.ndarray, start: int
) -> None:
    for row in range(features.shape[0]):
        for index in range(len(selected_indices)):
            value = numbers[row, selected_indices[index]]
            value = min(max(value, bounds[index, 0]), bounds[index, 1]) if np.isfinite(value) else bounds[index, 2]
            features[row, start + index] = (value - bounds[index, 3]) / bounds[index, 4]


# The feature is first / max(second, floor) if floor > 0, and otherwise first + factor * second.
PAIR_DTYPE = np.dtype([("first", "<i4"), ("second", "<i4"), ("factor", "<f4"), ("floor", "<f4")])


@serializable
@dataclass(frozen=True)
class PairwiseBlock(FeatureBlock):
    """Ratios, differences and sums of two previous features."""

    name = "pairs"

    pairs: np.ndarray

    @property
    def feature_count(self) -> int:
        return len(self.pairs)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        _write_pair_features(self.pairs, features, start)

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [
            merge_source_columns([previous_sources[pair["first"]], previous_sources[pair["second"]]])
            for pair in self.pairs
        ]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_array_format(self.pairs, PAIR_DTYPE, (None,), "pairs")
        check_index_bounds(np.append(self.pairs["first"], self.pairs["second"]), input_shape.feature_count, "pairs")


@kernel
def _write_pair_features(pairs: np.ndarray, features: np.ndarray, start: int) -> None:
    for row in range(features.shape[0]):
        for index in range(len(pairs)):
            pair = pairs[index]
            first = features[row, pair.first]
            second = features[row, pair.second]
            combined = (
                first / (pair.floor if second < pair.floor else second)
                if pair.floor > 0
                else first + pair.factor * second
            )
            features[row, start + index] = combined


NUMBER_PATTERN = re.compile(r"([1-9][0-9]{0,2}(?:[,.' ][0-9]{3})+(?![0-9])|[0-9]+)(?:[.,]([0-9]+))?")


def _parse_quantity_range(level: str | None) -> tuple[float, float]:
    """Return the first and last number in `level`, or NaN.

    A separator before exactly three digits is a thousands separator, and any other is a decimal separator.
    """
    numbers = [
        float(f"{''.join(filter(str.isdigit, integer_part))}.{fractional_part}")
        for integer_part, fractional_part in NUMBER_PATTERN.findall(level or "")
    ]
    return (numbers[0], numbers[-1]) if numbers else (math.nan, math.nan)


def extract_quantities(rows: ParsedRows, column_index: int) -> np.ndarray:
    """Return (row_count, 2): the first and the last number in each row's level."""
    return np.array([_parse_quantity_range(level) for level in rows.levels[column_index]]).reshape(-1, 2)[
        rows.codes[:, column_index]
    ]


@serializable
@dataclass(frozen=True)
class QuantityBlock(FeatureBlock):
    """The numbers in levels such as `5-7 years` or `over 40 kg`, which define an order for those levels."""

    name = "quantities"

    column_index: int
    numeric_block: NumericBlock  # over the two columns that `extract_quantities` returns

    @property
    def feature_count(self) -> int:
        return self.numeric_block.feature_count

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        self.numeric_block.write_features(
            ParsedRows(extract_quantities(rows, self.column_index), rows.codes, []), features, start
        )

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.categorical_columns[self.column_index].name,)] * self.feature_count

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_format(0 <= self.column_index < input_shape.categorical_count, "quantity column index")
        self.numeric_block.validate_fields(BlockInputShape(numeric_count=2, categorical_count=0, feature_count=0))
