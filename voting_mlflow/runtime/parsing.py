"""Parsers for one raw value: a number, boolean, duration, time or category level.

Parsers raise `ValueError` for an invalid value, to which `Column` adds its name and the row.
"""

import math
import re
import unicodedata
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.runtime.dates import POSIX_FIRST_YEAR, ParsedTime, parse_time_text, split_datetime, to_local_seconds

MAX_FIELD_LENGTH = 1_000_000
MISSING_VALUE_TOKENS = frozenset(
    {"", "?", "-", "--", "–", "—", ".", "na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "\\n"}
    | {"<na>", "#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
TRUE_TOKENS = frozenset({"true", "wahr", "vrai", "verdadero"})
FALSE_TOKENS = frozenset({"false", "falsch", "faux", "falso"})
BOOLEAN_TOKENS = dict.fromkeys(TRUE_TOKENS | {"yes", "y", "t", "1"}, 1.0) | dict.fromkeys(
    FALSE_TOKENS | {"no", "n", "f", "0"}, 0.0
)

_CURRENCY = r"(?:[$€£¥₹₩₽₺]|[A-Z]{1,2}\$|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|kr\.?|zł)"
_SIGN = r"[-+−–]"


def _compile_number_pattern(decimal_separator: str, thousands_separator: str) -> re.Pattern[str]:
    separator = rf"[{thousands_separator}\s'’]"
    integer_part = rf"[1-9]\d{{0,2}}(?:(?:{separator}\d{{3}})+|(?:{separator}\d\d)+{separator}\d{{3}})|\d*"
    return re.compile(
        rf"(?P<open>\()?(?P<sign>{_SIGN})?\s*(?:{_CURRENCY}\s*(?P<sign_after_currency>{_SIGN})?)?"
        rf"(?P<integer>{integer_part})(?:[{decimal_separator}](?P<fraction>\d*))?(?P<exponent>[eE][-+]?\d{{1,4}})?"
        rf"\s*(?:(?P<percent>%)|{_CURRENCY})?(?P<trailing_minus>-)?(?(open)\))"
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}
_FULL_WIDTH_TO_ASCII = {code_point: code_point - 0xFEE0 for code_point in range(0xFF01, 0xFF5F)}
_MAX_PARSED_LENGTH = 400
_INTEGER_AS_FLOAT = re.compile(r"(-?\d+)\.0+")

CENSORED_VALUE_PATTERN = re.compile(
    r"(?P<operator><=|>=|[<>≤≥])\s*(?P<number>.*\d.*)"
)  # a censored measurement, such as <15
MINUTES_AND_SECONDS = re.compile(r"(?P<sign>-)?(?P<minutes>\d+):(?P<seconds>[0-5]\d(?P<fraction>[.,]\d+)?)")
_ROUNDED_CODE = re.compile(r"\d[.,]\d{2,}[eE]\+(?:1[1-9]|[2-9]\d)")  # as a spreadsheet saves 12 digits or more
_MAX_EXACT_FLOAT = 2.0**53
_LONG_DECIMAL = re.compile(r"-?\d+\.\d+(?:e-\d+)?")

_SECONDS = r"(?P<seconds>\d+(?:\.\d+)?)"
_DURATION_PATTERNS = (
    re.compile(  # as pandas and Python print them: the days have a separate sign
        r"(?:(?P<days>-?\d+) days?,? ?)?"
        rf"(?:(?P<sign>[-+])?(?P<hours>\d+):(?P<minutes>[0-5]\d)(?::{_SECONDS})?)?"
    ),
    re.compile(  # ISO 8601, without months and years, whose lengths vary
        r"(?P<overall_sign>-)?P(?=.*\d)(?:(?P<days>-?\d+)D)?"
        rf"(?:T(?:(?P<hours>\d+)H)?(?:(?P<minutes>\d+)M)?(?:{_SECONDS}S)?)?"
    ),
)


def is_missing(raw_value: Any) -> bool:
    """Return whether `raw_value` is None, NA, NaN or NaT."""
    return (
        raw_value is None
        or raw_value is pd.NA
        or (isinstance(raw_value, float | np.generic | datetime) and raw_value != raw_value)
    )


def parse_number(raw_value: Any, decimal_separator: str = ".", is_percentage: bool = False) -> float:
    """Return `raw_value` as a float, or NaN if it is missing. With `is_percentage`, 12% is parsed as 12."""
    if not isinstance(raw_value, str):
        if isinstance(raw_value, Real | Decimal | np.bool_):
            return float(raw_value)
        if is_missing(raw_value):
            return math.nan
        raise ValueError("is not a number")
    text = raw_value.strip() if raw_value.isascii() else raw_value.strip().translate(_FULL_WIDTH_TO_ASCII)
    if text.lower() in MISSING_VALUE_TOKENS:
        return math.nan
    match = _NUMBER_PATTERNS[decimal_separator].fullmatch(text) if len(text) <= _MAX_PARSED_LENGTH else None
    if match and (match["integer"] or match["fraction"]):
        if match["percent"] and not is_percentage:
            raise ValueError("has a percent sign, but the column was trained without one")
        value = float(
            f"{''.join(filter(str.isdecimal, match['integer']))}.{match['fraction'] or 0}{match['exponent'] or ''}"
        )
        sign = match["sign"] or match["sign_after_currency"] or "+"
        return -value if sign != "+" or match["open"] or match["trailing_minus"] else value
    try:
        return float(text.replace("_", "?"))  # infinities, and a decimal point that cannot be a thousands separator
    except ValueError:
        separator_name = "comma" if decimal_separator == "," else "point"
        raise ValueError(f"is not a number (the column is parsed with a decimal {separator_name})") from None


def parse_duration(raw_value: Any, minutes_first: bool = False) -> float:
    """Return `raw_value` in seconds, with microsecond precision, or NaN if it is missing.

    With `minutes_first`, 43:25 is minutes and seconds rather than hours and minutes.
    """
    if is_missing(raw_value):
        return math.nan
    if isinstance(raw_value, timedelta | np.timedelta64):
        return timedelta.total_seconds(pd.Timedelta(raw_value).to_pytimedelta())
    text = parse_level(raw_value) or ""
    if text.lower() in MISSING_VALUE_TOKENS:
        return math.nan
    if (match := MINUTES_AND_SECONDS.fullmatch(text)) and (minutes_first or match["fraction"]):
        duration_seconds = 60 * int(match["minutes"]) + float(match["seconds"].replace(",", "."))
        return -duration_seconds if match["sign"] else duration_seconds
    for pattern in _DURATION_PATTERNS if len(text) <= _MAX_PARSED_LENGTH else ():
        if match := pattern.fullmatch(text):
            groups = match.groupdict()
            time_part = timedelta(**{unit: float(groups[unit] or 0) for unit in ("hours", "minutes", "seconds")})
            duration = timedelta(int(groups["days"] or 0)) + (-time_part if groups.get("sign") == "-" else time_part)
            return (-duration if groups.get("overall_sign") else duration).total_seconds()
    raise ValueError("is not a duration with its unit, such as 0 days 00:10:00 or PT10M")


def parse_boolean(raw_value: Any) -> float:
    """Return 1.0 for a true value, 0.0 for a false value and NaN for a missing value."""
    token = (parse_level(raw_value) or "").lower()
    if token in MISSING_VALUE_TOKENS:
        return math.nan
    if token not in BOOLEAN_TOKENS:
        raise ValueError("is neither true nor false")
    return BOOLEAN_TOKENS[token]


def parse_level(raw_value: Any) -> str | None:
    """Return the canonical string of `raw_value`, or None if it is missing: 7, 7.0 and " 7" are all "7"."""
    if not isinstance(raw_value, str):
        if is_missing(raw_value):
            return None
        if isinstance(raw_value, list | dict | set | tuple | np.ndarray):
            raise ValueError("is a collection, but a scalar is expected")
        raw_value = str(raw_value)
    if len(raw_value) > MAX_FIELD_LENGTH:
        raise ValueError(f"is longer than the limit of {MAX_FIELD_LENGTH:,} characters")
    text = raw_value.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).replace("\xa0", " ")
    if text.endswith("0") and (match := _INTEGER_AS_FLOAT.fullmatch(text)):
        return match[1]
    if "\r" in text:
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return text or None


def parse_category(raw_value: Any) -> str | None:
    """Return `parse_level(raw_value)` without float32 rounding error: 1.100000023841858 is "1.1"."""
    level = parse_level(float(raw_value) + 0.0 if isinstance(raw_value, float | np.floating) else raw_value)
    if level and 10 < len(level) < 30 and _LONG_DECIMAL.fullmatch(level):
        float32_value = np.float32(number := float(level))
        if abs(float(float32_value) - number) <= 5e-11:  # pandas writes ten decimals to JSON
            return repr(float(str(float32_value)))
    return level


def parse_time(
    raw_value: Any, date_order: str | None = None, first_year: int = POSIX_FIRST_YEAR, number_format: str | None = None
) -> ParsedTime:
    """Return the wall-clock time and its UTC offset. `parse_time_text` describes the parameters."""
    if is_missing(raw_value):
        return math.nan, None
    if isinstance(raw_value, np.datetime64):
        raw_value = pd.Timestamp(raw_value)
    if isinstance(raw_value, datetime):
        return split_datetime(raw_value)
    text = raw_value.isoformat() if isinstance(raw_value, date | time) else parse_level(raw_value) or ""
    if text.lower() in MISSING_VALUE_TOKENS:
        return math.nan, None
    if len(text) > _MAX_PARSED_LENGTH:
        raise ValueError("is not a date or time")
    return parse_time_text(text, date_order, first_year, number_format)


def parse_timestamp(raw_value: Any, date_order: str | None = None) -> float:
    """Return the seconds since 1970, in UTC if `raw_value` has an offset."""
    return to_local_seconds(*parse_time(raw_value, date_order), "UTC")


def has_lost_digits(raw_value: Any) -> bool:
    """Return whether `raw_value` is a long integer that was rounded to a float or to scientific notation."""
    if isinstance(raw_value, str):
        return "+" in raw_value and _ROUNDED_CODE.fullmatch(raw_value.strip()) is not None
    return isinstance(raw_value, float | np.floating) and _MAX_EXACT_FLOAT <= abs(float(raw_value)) < math.inf


class Percentage(float):
    """A fraction that a spreadsheet displays in percent: the value 0.125 with the number format `0.0%`."""


def shift_decimal_point(number: float, exponent: int) -> float:
    """Return `number * 10**exponent` as its decimal text would be parsed: 0.07 becomes 7, not 7.000000000000001."""
    return float(Decimal(repr(float(number))).scaleb(exponent))
