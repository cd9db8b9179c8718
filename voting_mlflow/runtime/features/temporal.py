"""Encoders for time-ordered data: the level and seasonality of each series, and holiday effects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from dateutil.easter import easter

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.base import BlockInputShape, FeatureBlock, SourceColumns, merge_source_columns
from voting_mlflow.runtime.features.categorical import CombinationIndex
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY, extract_calendar_parts
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema

# The statistics of a series. The recent level is seasonally adjusted.
MEAN_INDEX, STD_INDEX, RECENT_LEVEL_INDEX = SERIES_STATISTICS = range(3)
FEATURES_PER_OUTPUT = 2


@serializable
@dataclass(frozen=True)
class SeasonalBlock(FeatureBlock):
    """Two features per output: a forecast from the series' recent level and seasonality, and the series' mean."""

    name = "seasons"

    time_column_index: int
    key_feature_indices: np.ndarray  # the previous features that identify a series
    cycles: np.ndarray  # (cycle_count, 2): the period in seconds, and the number of bins
    # Over the keys followed by the bins. The first cross identifies the series, and the others are seasonal.
    combinations: CombinationIndex
    series_statistics: np.ndarray  # (1 + series_count, output_count, len(SERIES_STATISTICS)) float32
    effects: np.ndarray  # (combination_count, output_count) float32, in standard deviations of the series

    @property
    def feature_count(self) -> int:
        return FEATURES_PER_OUTPUT * int(self.effects.shape[1])

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        combination_ids = self.combinations.find_combinations(
            compute_season_codes(
                features[:, self.key_feature_indices],
                rows.numbers[:, self.time_column_index : self.time_column_index + 1],
                self.cycles,
            )
        )
        features[:, start : start + self.feature_count] = compute_forecasts(
            combination_ids, self.series_statistics, self.effects
        )

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        series_sources = merge_source_columns([previous_sources[key] for key in self.key_feature_indices])
        forecast_sources = (
            (*series_sources, schema.numeric_columns[self.time_column_index].name)
            if len(self.cycles)
            else series_sources
        )
        return [forecast_sources, series_sources] * int(self.effects.shape[1])

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_array_format(self.key_feature_indices, np.int32, (None,), "series keys")
        check_index_bounds(self.key_feature_indices, input_shape.feature_count, "series keys")
        check_array_format(self.cycles, np.float64, (None, 2), "seasons")
        check_format(
            not len(self.cycles) or 0 <= self.time_column_index < input_shape.numeric_count, "time column index"
        )
        self.combinations.validate_fields(len(self.key_feature_indices) + len(self.cycles))
        check_array_format(self.effects, np.float32, (self.combinations.combination_count, None), "seasonal effects")
        shape = (1 + int(self.combinations.offsets[1]), self.effects.shape[1], len(SERIES_STATISTICS))
        check_array_format(self.series_statistics, np.float32, shape, "series statistics")


def compute_season_codes(keys: np.ndarray, times: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """Return (row_count, key_count + cycle_count) float32: `keys`, then each time's bin in each cycle."""
    codes = np.empty((len(keys), keys.shape[1] + len(cycles)), dtype=np.float32)
    codes[:, : keys.shape[1]] = keys
    if len(cycles):
        phases = times.reshape(-1, 1) / cycles[:, 0]
        # The epsilon keeps a time on a bin edge, such as midnight, from being rounded into the previous bin.
        codes[:, keys.shape[1] :] = np.floor((phases - np.floor(phases)) * cycles[:, 1] + 1e-6)
    return codes


@kernel
def compute_forecasts(combination_ids: np.ndarray, series_statistics: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """Return (row_count, 2 * output_count) float32: the forecast and the series' mean for each output."""
    out = np.empty((len(combination_ids), FEATURES_PER_OUTPUT * effects.shape[1]), dtype=np.float32)
    for row in range(len(combination_ids)):
        for output in range(effects.shape[1]):
            statistics = series_statistics[combination_ids[row, 0], output]
            seasonal_effect = np.float32(0)
            for combination_id in combination_ids[row, 1:]:
                seasonal_effect += effects[combination_id, output]
            out[row, FEATURES_PER_OUTPUT * output] = (
                statistics[RECENT_LEVEL_INDEX] + statistics[STD_INDEX] * seasonal_effect
            )
            out[row, FEATURES_PER_OUTPUT * output + 1] = statistics[MEAN_INDEX]
    return out


_YEARS = range(1900, 2200)
_FIRST_DAY, _END_DAY = (np.datetime64(f"{year}-01-01").astype(int) for year in (_YEARS.start, _YEARS.stop))
_MAX_DAYS_BEFORE_EASTER = 52  # Carnival
_MAX_DAYS_AFTER_EASTER = 60  # Corpus Christi
# A rule is a date, the nth or last weekday of a month, or an offset from Easter. Rule 0 matches no day.
_DATE_RULE_OFFSET, _NTH_WEEKDAY_RULE_OFFSET, _LAST_WEEKDAY_RULE_OFFSET, _EASTER_RULE_OFFSET, HOLIDAY_RULE_COUNT = (
    np.cumsum([1, 12 * 31, 12 * 7 * 5, 12 * 7, _MAX_DAYS_BEFORE_EASTER + 1 + _MAX_DAYS_AFTER_EASTER])
)


@serializable
@dataclass(frozen=True)
class HolidayBlock(FeatureBlock):
    """The effect of annually recurring days. It is learned from the data, without any country's calendar."""

    name = "holidays"

    time_column_index: int
    effects: np.ndarray  # (HOLIDAY_RULE_COUNT,) float32; a day's effect is the sum over its rules

    @property
    def feature_count(self) -> int:
        return 1

    @cached_property
    def _effects_by_day(self) -> np.ndarray:
        return self.effects[build_holiday_rule_table()].sum(axis=1)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        features[:, start] = self._effects_by_day[compute_day_indices(rows.numbers[:, self.time_column_index])]

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.numeric_columns[self.time_column_index].name,)]

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_format(0 <= self.time_column_index < input_shape.numeric_count, "time column index")
        check_array_format(self.effects, np.float32, (HOLIDAY_RULE_COUNT,), "holiday effects")


def compute_day_indices(timestamps: np.ndarray) -> np.ndarray:
    """Return row indices into `build_holiday_rule_table()`. A missing or out-of-range time gets the last row."""
    days = np.floor(timestamps / SECONDS_PER_DAY)
    return (np.where((days >= _FIRST_DAY) & (days < _END_DAY), days, _END_DAY) - _FIRST_DAY).astype(np.intp)


@cache
def build_holiday_rule_table() -> np.ndarray:
    """Return (day_count + 1, 4) int16: for each day, the matching rule of each type, or 0."""
    days = np.arange(_FIRST_DAY, _END_DAY)
    month, day, weekday = extract_calendar_parts(SECONDS_PER_DAY * days[:, None]).T[:3].astype(np.intp)
    easter_days = np.array([easter(year) for year in _YEARS], dtype="datetime64[D]").astype(int)
    days_after_easter = (
        days - easter_days[np.searchsorted(easter_days - _MAX_DAYS_BEFORE_EASTER, days, side="right") - 1]
    )
    rules = [
        _DATE_RULE_OFFSET + 31 * month + day,
        _NTH_WEEKDAY_RULE_OFFSET + 5 * (7 * month + weekday) + day // 7,
        np.where(np.roll(month, -7) != month, _LAST_WEEKDAY_RULE_OFFSET + 7 * month + weekday, 0),
        np.where(
            (days_after_easter >= -_MAX_DAYS_BEFORE_EASTER) & (days_after_easter <= _MAX_DAYS_AFTER_EASTER),
            _EASTER_RULE_OFFSET + _MAX_DAYS_BEFORE_EASTER + days_after_easter,
            0,
        ),
    ]
    return np.pad(np.column_stack(rules), ((0, 1), (0, 0))).astype(np.int16)
