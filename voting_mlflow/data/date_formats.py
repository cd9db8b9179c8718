"""Infer the format of a date or duration column from all its values: the unit, century and time zone."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import date, timedelta, timezone
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.runtime.columns import Column, get_series_zone
from voting_mlflow.runtime.dates import (
    EPOCH_UNITS,
    LOCAL_TIME,
    MAX_EPOCH_SECONDS,
    MIXED_OFFSETS,
    add_century,
    parse_digits,
)
from voting_mlflow.runtime.parsing import MINUTES_AND_SECONDS, parse_duration, parse_time

SERIAL_FORMAT = "serial"
_DIGIT_FORMATS = {
    "ymd": ("%Y%m%d", "%Y%m", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    "dmy": ("%d%m%Y",),
    "mdy": ("%m%d%Y",),
}
# These patterns match the result of `_split_words`.
_DATE_NAME = re.compile(
    r"(?<!to )\b(date|datum|fecha)\b|(birth|start|end|order|due)date\b|\b(datetime|timestamp|dob|birthday|born)\b"
    r"|ed (at|on)$|^(day|week|month|period|dt|ds)$"
)
_TIME_NAME = re.compile(r"time\b|\b(ts|dt|epoch|unix|created|updated|modified|day|month|yearmonth|period|hour|at)\b")
_BIRTH_NAME = re.compile(r"birth|\b(born|dob|bday)\b|geburt|naissance|nacimiento")
_FUTURE_NAME = re.compile(r"expir|matur|\b(due|until|end|deadline)\b")
_MIN_RECENT_SECONDS = 6.3e8  # the year 1990
_MIN_DISTANT_SECONDS = 1e8  # three years from 1970
_NEAR_FUTURE_YEARS = 15
_FAR_FUTURE_YEARS = 50
_MAX_SECONDS_IN_MINUTES = 3 * 3600


def _split_words(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def has_time_name(name: str) -> bool:
    """Return whether a column name suggests a date or a time."""
    words = _split_words(name)
    return bool(_DATE_NAME.search(words) or _TIME_NAME.search(words))


def infer_number_format(
    name: str, numbers: np.ndarray, date_order: str | None, *, is_date: bool, is_time_column: bool
) -> str | None:
    """Return the format in which all `numbers` are dates, or None.

    Unless the user declared the column (`is_date`) or its name denotes a date, only recent dates are accepted.
    """
    is_date = is_date or bool(_DATE_NAME.search(_split_words(name)))
    if not len(numbers):
        return None
    if (numbers == np.round(numbers)).all():
        formats = {
            order: number_format
            for order, number_formats in _DIGIT_FORMATS.items()
            for number_format in number_formats
            if (is_date or order == "ymd") and all(parse_digits(f"{number:.0f}", number_format) for number in numbers)
        }
        if "ymd" in formats or len(formats) == 1:
            return next(iter(formats.values()))
        if date_order in formats:
            return formats[date_order]
        if formats:
            raise InputError(
                f"Column {quote_value(name)}: dates such as {numbers[0]:.0f} could be day first or month first. "
                "Pass --date-order with dmy or mdy."
            )
    if (is_date or is_time_column) and numbers.min() >= (10_000 if is_date else 20_000) and numbers.max() < 80_000:
        return SERIAL_FORMAT
    for unit, ticks_per_second in EPOCH_UNITS.items():
        epoch_seconds = numbers / ticks_per_second
        is_plausible = (
            np.abs(epoch_seconds).max() >= _MIN_DISTANT_SECONDS
            if is_date
            else epoch_seconds.min() >= _MIN_RECENT_SECONDS
        )
        if is_plausible and np.abs(epoch_seconds).max() < MAX_EPOCH_SECONDS:
            return unit
    return None


def infer_timezone(column: Column, raw_values: pd.Series) -> str:
    """Return the `Column.timezone` under which the training times keep their local time."""
    zone = get_series_zone(raw_values)
    if isinstance(zone, ZoneInfo) and zone.key:
        return zone.key
    offsets = set()
    for raw_value in raw_values.tolist():
        with suppress(ValueError, OverflowError):
            offsets.add(parse_time(raw_value, column.date_order, number_format=column.number_format)[1])
    known_offsets = {offset for offset in offsets if offset is not None}
    if known_offsets == {0}:
        return "UTC"
    if not known_offsets or 0 in known_offsets:
        return LOCAL_TIME
    if len(known_offsets) > 1 or abs(offset := known_offsets.pop()) >= 86_400:
        return MIXED_OFFSETS
    return str(timezone(timedelta(seconds=offset))).removeprefix("UTC")


def get_years(epoch_seconds: np.ndarray) -> list[int]:
    """Return the distinct years of the finite `epoch_seconds`, in ascending order."""
    datetimes = epoch_seconds[np.isfinite(epoch_seconds)].astype(np.int64).astype("datetime64[s]")
    return (np.unique(datetimes.astype("datetime64[Y]").astype(np.int64)) + 1970).tolist()


def resolve_centuries(name: str, years: list[int]) -> list[int]:
    """Return the full years of a column, of which only the last two digits of `years` are known.

    They are in the past, unless they continue from the present into the near future.
    """
    current_year = date.today().year
    words = _split_words(name)
    years_ahead = np.unique([0, 100, *((year - current_year) % 100 for year in years)])
    future_offsets = years_ahead[1 : np.diff(years_ahead).argmax() + 1]  # those before the longest gap
    last_year = current_year
    if len(future_offsets) and future_offsets[-1] <= _FAR_FUTURE_YEARS and not _BIRTH_NAME.search(words):
        if future_offsets[-1] <= _NEAR_FUTURE_YEARS or _FUTURE_NAME.search(words):
            last_year += int(future_offsets[-1])
        elif future_offsets[0] <= _NEAR_FUTURE_YEARS:
            year = current_year + int(future_offsets[-1])
            raise InputError(
                f"Column {quote_value(name)}: the two-digit year {year % 100:02} could be {year - 100} or {year}. "
                f"Write the years with four digits, or pass --drop {quote_value(name)}."
            )
    return [add_century(year, last_year - 99) for year in years]


def compute_first_year(years: list[int]) -> int:
    """Return the first of the 100 years that are centered on `years`."""
    return (min(years) + max(years) + 1) // 2 - 50


def infer_minutes_first(raw_values: Collection[Any]) -> bool:
    """Return whether a duration such as 43:25 is minutes and seconds in a column with these distinct values."""
    leading_fields = []
    other_seconds = []
    for raw_value in raw_values:
        if isinstance(raw_value, str) and (match := MINUTES_AND_SECONDS.fullmatch(raw_value)) and not match["fraction"]:
            leading_fields.append(int(match["minutes"]))
        else:
            with suppress(ValueError, OverflowError):
                other_seconds.append(abs(parse_duration(raw_value)))
    if not other_seconds:
        return max(leading_fields, default=0) < 60
    if not leading_fields:
        return bool(np.median(other_seconds) < _MAX_SECONDS_IN_MINUTES)
    # The threshold is the geometric mean of the two interpretations.
    return bool(np.median(other_seconds) < np.median(leading_fields) * 60 * 60**0.5)
