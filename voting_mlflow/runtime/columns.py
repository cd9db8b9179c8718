"""A column's type and format, and the parsing of its raw values, singly or vectorized."""

import hashlib
import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta, tzinfo
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.runtime.dates import POSIX_FIRST_YEAR, get_zone, to_local_seconds
from voting_mlflow.runtime.parsing import (
    CENSORED_VALUE_PATTERN,
    Percentage,
    has_lost_digits,
    is_missing,
    parse_boolean,
    parse_category,
    parse_duration,
    parse_level,
    parse_number,
    parse_time,
    shift_decimal_point,
)
from voting_mlflow.runtime.records import check_format, serializable

NUMERIC_TYPES = ("number", "boolean", "date")
CATEGORICAL_TYPES = ("category", "text")
_SIMPLE_NUMBER_PATTERN = r"^ *-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)? *$"
_MIN_DATETIME_SECONDS = -62_135_596_800  # 0001-01-01
_HOMOGENEOUS_INFERRED_TYPES = ("string", "integer", "floating", "boolean", "date", "empty")
_ISO_DATETIME_PATTERN = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9]{2}:[0-9]{2}(?::[0-9]{2})?)?$"


@serializable
@dataclass(frozen=True)
class Column:
    """The name, type and format of one input column, which determine how its raw values are parsed."""

    name: str
    column_type: str
    decimal_separator: str = "."
    is_percentage: bool = False
    date_order: str | None = None
    missing_tokens: tuple[str, ...] = ()  # user-specified, such as -200
    is_pandas_categorical: bool = False  # if so, custom members receive it as a pandas categorical
    is_duration: bool | None = None  # whether the values are durations in seconds; None if not recorded
    missing_token_hashes: tuple[str, ...] = ()  # of tokens that are too rare to store in plain text
    # The defaults of the following fields are the behavior of formats 1 and 2.
    first_year: int = POSIX_FIRST_YEAR  # of the 100-year window for two-digit years
    number_format: str | None = None  # of a date that is written as a number; see `parse_time_text`
    timezone: str = "UTC"  # in which dates are expressed; see `to_local_seconds`
    minutes_first: bool = False  # whether the duration 43:25 is minutes and seconds
    rejects_rounded_codes: bool = False
    accepts_bounds: bool = False  # whether <15 is read as 15 if it is not among `tokens`
    tokens: tuple[str, ...] = ()  # frequent non-numeric values among numbers, such as `unknown` and `<15`
    token_values: tuple[float, ...] = ()  # the unique number that represents each token
    fraction: bool = False  # trained on a spreadsheet's percent cells, so that the text 12% is 0.12

    def __post_init__(self) -> None:
        check_format(self.column_type in NUMERIC_TYPES + CATEGORICAL_TYPES, f"column type {self.column_type!r}")
        check_format(len(self.tokens) == len(self.token_values), "column tokens")

    @cached_property
    def is_numeric(self) -> bool:
        return self.column_type in NUMERIC_TYPES

    @property
    def has_missing_tokens(self) -> bool:
        return bool(self.missing_tokens or self.missing_token_hashes)

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The numbers among `missing_tokens`."""
        numbers = []
        for token in self.missing_tokens:
            with suppress(ValueError):
                numbers.append(parse_number(token, self.decimal_separator, self.is_percentage))
        return numbers

    def parse_value(self, raw_value: Any) -> Any:
        """Return a float for a numeric column, and otherwise a level or None. Raise `ValueError` if invalid."""
        if isinstance(raw_value, np.ndarray) and raw_value.ndim == 0:  # how MLflow delivers some encodings
            raw_value = raw_value[()]
        if self.missing_tokens and parse_level(raw_value) in self.missing_tokens:
            return math.nan if self.is_numeric else None
        if not self.is_numeric:
            if self.rejects_rounded_codes and has_lost_digits(raw_value):
                raise ValueError("is a code that has lost digits; write long codes as strings")
            return parse_category(raw_value)
        try:
            return self._parse_number(raw_value)
        except ValueError:
            if self.is_missing_token(raw_value):
                return math.nan
            if isinstance(raw_value, str) and (token := normalize_token(raw_value)) in self.tokens:
                return self.token_values[self.tokens.index(token)]
            if (
                self.accepts_bounds
                and isinstance(raw_value, str)
                and (bound := CENSORED_VALUE_PATTERN.fullmatch(raw_value.strip()))
            ):
                return self._parse_number(bound["number"])
            raise

    def get_token(self, number: float) -> str | None:
        """Return the token that `number` represents, if any."""
        return self.tokens[self.token_values.index(number)] if number in self.token_values else None

    def is_missing_token(self, raw_value: Any) -> bool:
        """Return whether `raw_value` is a string among this column's missing-value tokens."""
        token = parse_level(raw_value) if isinstance(raw_value, str) else None
        return token is not None and (token in self.missing_tokens or hash_token(token) in self.missing_token_hashes)

    def to_raw_value(self, number: float) -> float | str:
        """Return a parsed `number` in the form that a request must use: a string for a duration."""
        return str(pd.Timedelta(seconds=number)) if self.is_duration else number

    def _parse_number(self, raw_value: Any) -> float:
        if self.column_type == "boolean":
            return parse_boolean(raw_value)
        if self.column_type == "date":
            return to_local_seconds(
                *parse_time(raw_value, self.date_order, self.first_year, self.number_format), self.timezone
            )
        if self.is_duration or (isinstance(raw_value, timedelta | np.timedelta64) and not is_missing(raw_value)):
            if self.is_duration is False:
                raise ValueError("is a duration, but the column was trained on numbers of an unknown unit")
            return parse_duration(raw_value, self.minutes_first)
        number = parse_number(
            None if isinstance(raw_value, np.timedelta64) else raw_value,
            self.decimal_separator,
            self.is_percentage or self.fraction,
        )
        if self.is_percentage and isinstance(raw_value, Percentage):
            number = shift_decimal_point(number, 2)
        elif self.fraction and isinstance(raw_value, str) and "%" in raw_value:
            number = shift_decimal_point(number, -2)
        return math.nan if self.missing_tokens and number in self.missing_numbers else number

    def parse_value_in_row(self, raw_value: Any, row_index: int) -> Any:
        """Return `parse_value(raw_value)`, or raise `InputError` that names the column and the row."""
        try:
            return self.parse_value(raw_value)
        except (ValueError, OverflowError) as error:
            raise self._build_parse_error(raw_value, row_index, error) from None

    def parse_numeric(self, raw_values: pd.Series, first_row: int = 0) -> np.ndarray:
        """Return `raw_values` as float64, shape (row_count,). Errors number the rows from `first_row`.

        Values that the vectorized parsers do not accept fall back to `parse_value`.
        """
        values, unparsed_mask = self._parse_vectorized(raw_values)
        if unparsed_mask.any():
            row_indices = np.flatnonzero(unparsed_mask)
            codes, unique_values = self._parse_unique_values(raw_values.iloc[row_indices], first_row + row_indices)
            values[row_indices] = np.array(unique_values, dtype=np.float64)[codes]
        return values

    def parse_categorical(self, raw_values: pd.Series, first_row: int = 0) -> tuple[np.ndarray, list[str | None]]:
        """Return int32 codes of shape (row_count,), and the unique levels that they index."""
        codes, unique_values = self._parse_unique_values(raw_values, range(first_row, first_row + len(raw_values)))
        levels: dict[str | None, int] = {}
        level_codes = np.array([levels.setdefault(level, len(levels)) for level in unique_values], dtype=np.int32)
        return level_codes[codes], list(levels)

    def _parse_unique_values(
        self, raw_values: pd.Series, row_indices: np.ndarray | range
    ) -> tuple[np.ndarray, list[Any]]:
        """Return codes and the parsed values that they index, parsing each unique raw value once."""
        codes, unique_values = _factorize_values(raw_values)
        values = []
        for code, raw_value in enumerate(unique_values):
            try:
                values.append(self.parse_value(raw_value))
            except (ValueError, OverflowError) as error:
                raise self._build_parse_error(raw_value, row_indices[int(np.argmax(codes == code))], error) from None
        return codes, values

    def _parse_vectorized(self, raw_values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the values that a vectorized parser accepts, and a mask of those that remain unparsed."""
        unparsed_mask = np.zeros(len(raw_values), dtype=bool)
        is_arrow_string = isinstance(raw_values.dtype, pd.StringDtype) and raw_values.dtype.storage == "pyarrow"
        if self.is_duration:
            if raw_values.dtype.kind != "m":
                return np.empty(len(raw_values)), ~unparsed_mask
            return _to_seconds(pd.to_timedelta(raw_values).to_numpy(dtype="timedelta64[us]")), unparsed_mask
        if self.column_type == "number" and raw_values.dtype.kind in "iufb":
            values = raw_values.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
        elif self.column_type == "number" and is_arrow_string:
            values, unparsed_mask = self._parse_simple_numbers(raw_values)
        elif self.column_type == "date" and raw_values.dtype.kind == "M":
            return self._convert_datetimes(raw_values)
        elif self.column_type == "date" and is_arrow_string and not self.missing_tokens:
            values = _parse_iso_seconds(raw_values)
            return values, np.isnan(values)
        else:
            return np.empty(len(raw_values)), ~unparsed_mask
        if self.missing_tokens:
            values[np.isin(values, self.missing_numbers)] = np.nan
        return values, unparsed_mask

    def _convert_datetimes(self, raw_values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the wall-clock seconds, and a mask of the UTC times that `parse_value` must convert."""
        utc_seconds = _to_epoch_seconds(raw_values)
        if self.timezone == "UTC" or (zone := get_series_zone(raw_values)) is None:
            return utc_seconds, np.zeros(len(raw_values), dtype=bool)
        local_seconds = _to_epoch_seconds(pd.to_datetime(raw_values, utc=True).dt.tz_convert(zone).dt.tz_localize(None))
        return local_seconds, local_seconds == utc_seconds

    def to_datetimes(self, epoch_seconds: np.ndarray, *, with_zone: bool) -> pd.DatetimeIndex:
        """Return parsed `epoch_seconds` as datetimes. A column with another `timezone` needs them `with_zone`."""
        datetimes = pd.DatetimeIndex(np.round(epoch_seconds * 1e6).astype("datetime64[us]"))
        zone = get_zone(self.timezone) if with_zone else None
        return datetimes.tz_localize(
            zone, ambiguous=np.ones(len(epoch_seconds), dtype=bool), nonexistent="shift_forward"
        )

    def _parse_simple_numbers(self, raw_values: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        texts, non_empty_mask = _select_non_empty(raw_values)
        if self.decimal_separator == ",":  # a point may be a thousands separator, so leave those values unparsed
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
        try:
            values = texts.cast(pa.float64())
        except pa.ArrowInvalid:
            simple_texts = pc.if_else(pc.match_substring_regex(texts, _SIMPLE_NUMBER_PATTERN), texts, None)
            values = pc.ascii_trim_whitespace(simple_texts).cast(pa.float64())
        numbers = np.full(len(raw_values), np.nan)
        numbers[non_empty_mask] = values.to_numpy()
        return numbers, np.isnan(numbers) & non_empty_mask

    def _build_parse_error(self, raw_value: Any, row_index: int, error: Exception) -> InputError:
        reason = "is too large" if isinstance(error, OverflowError) else error
        raw_value = raw_value.item() if isinstance(raw_value, np.generic) else raw_value
        # `repr` exceeds the recursion limit on a deeply nested value.
        formatted_value = reprlib.repr(raw_value) if isinstance(raw_value, list | dict) else quote_value(raw_value)
        return InputError(
            f"Column {quote_value(self.name)}, row {row_index + 1}: {formatted_value} {reason}. "
            "Correct the value or leave it empty."
        )


def get_series_zone(raw_values: pd.Series) -> tzinfo | None:
    """Return the time zone of a NumPy-backed or Arrow-backed series of datetimes, and None for any other series."""
    return (
        getattr(raw_values.iloc[raw_values.notna().argmax()], "tzinfo", None)
        if raw_values.dtype.kind == "M" and len(raw_values)
        else None
    )


def normalize_token(text: str) -> str:
    """Return `text` in lower case, with single spaces, and with no space after a comparison operator."""
    text = " ".join(text.casefold().split())
    return bound["operator"] + bound["number"] if (bound := CENSORED_VALUE_PATTERN.fullmatch(text)) else text


def hash_token(token: str) -> str:
    """Return a 24-bit hash of `token`. Collisions are so frequent that it does not identify the token."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()[:6]


def _factorize_values(raw_values: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return codes and unique values. Mixed types are not deduplicated: True equals 1 but is another level."""
    if raw_values.dtype != object or pd.api.types.infer_dtype(raw_values) in _HOMOGENEOUS_INFERRED_TYPES:
        with suppress(TypeError, NotImplementedError):  # Arrow lists, or float16
            codes, uniques = pd.factorize(raw_values, use_na_sentinel=False)
            return codes, uniques.tolist()
    return np.arange(len(raw_values)), raw_values.tolist()


def _select_non_empty(raw_values: pd.Series) -> tuple[pa.ChunkedArray, np.ndarray]:
    """Return the non-empty strings, and their mask."""
    texts = pa.table({"text": raw_values.array})["text"]
    non_empty_mask = pc.greater(pc.binary_length(texts), 0).fill_null(False)
    return texts if pc.all(non_empty_mask).as_py() else texts.filter(non_empty_mask), non_empty_mask.to_numpy()


def _parse_iso_seconds(raw_values: pd.Series) -> np.ndarray:
    """Return seconds since 1970, with NaN for values that are not ISO 8601 dates or naive datetimes."""
    texts, non_empty_mask = _select_non_empty(raw_values)
    # Arrow also accepts an hour without minutes, and the year 0, which `parse_time` rejects.
    if set(pc.unique(pc.binary_length(texts)).to_pylist()) <= {10, 16, 19}:
        with suppress(pa.ArrowInvalid):
            epoch_seconds = np.full(len(raw_values), np.nan)
            epoch_seconds[non_empty_mask] = texts.cast(pa.timestamp("s")).cast(pa.int64()).to_numpy()
            return np.where(epoch_seconds < _MIN_DATETIME_SECONDS, np.nan, epoch_seconds)
    iso_texts = raw_values.where(raw_values.str.contains(_ISO_DATETIME_PATTERN, na=False))
    return _to_epoch_seconds(pd.to_datetime(iso_texts, format="ISO8601", errors="coerce"))


def _to_epoch_seconds(raw_values: pd.Series) -> np.ndarray:
    return _to_seconds(pd.to_datetime(raw_values, utc=True).dt.tz_localize(None).to_numpy(dtype="datetime64[us]"))


def _to_seconds(microseconds: np.ndarray) -> np.ndarray:
    return np.where(np.isnat(microseconds), np.nan, microseconds.view(np.int64) / 1e6)
