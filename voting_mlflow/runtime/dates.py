"""Parsing of date and time strings. Parsers raise `ValueError`, to which `Column` adds its name and the row."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo

from dateutil import parser as date_parser

# The wall-clock time in seconds since 1970, and the UTC offset in seconds or None.
ParsedTime = tuple[float, float | None]

POSIX_FIRST_YEAR = 1969
EPOCH_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # ticks per second
MAX_EPOCH_SECONDS = 4.2e9  # the year 2103
# Values of `Column.timezone` other than "UTC", a fixed offset or an IANA name.
LOCAL_TIME = "local"  # every time is read as written
MIXED_OFFSETS = "mixed"  # likewise, but a time in UTC is rejected, because its local time is unknown

NUMERIC_DATE = re.compile(r"(\d{4}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?:[T,\s]+(.+))?")
SERIAL_DATE = re.compile(r"[1-7]\d{4}(?:[.,]\d+)?")  # a spreadsheet's count of days, from 1927 to 2119
_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r"|\.(?P<dotted_minute>\d\d)\.(?P<dotted_second>\d\d))"
    r"\s*(?:(?P<meridiem>[ap])\.?m\.?)?\s*(?P<utc>z|utc|gmt)?"
    r"(?:(?P<offset_sign>[-+])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?",
    re.IGNORECASE,
)
_YEAR_AND_MONTH = re.compile(r"((?:19|20)\d\d)[-/](0[1-9]|1[0-2])")
_COMPACT_DATE = re.compile(r"(?:19|20)\d{6}")
_COMPACT_DATETIME = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d")
_EPOCH_MILLISECONDS = re.compile(r"-?[1-9]\d{11,12}")
_BARE_NUMBER = re.compile(r"-?\d{1,19}(?:[.,]\d+)?(?:e\+1\d)?")
_MONTH_NAME = re.compile(r"(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.IGNORECASE)
_EPOCH = datetime(1970, 1, 1)
_EPOCH_SERIAL_DATE = 25_569
_MAX_FIRST_YEAR_NEAR_EPOCH = 1950  # the training dates are centered before 2000


def parse_time_text(text: str, date_order: str | None, first_year: int, number_format: str | None) -> ParsedTime:
    """Return the wall-clock time in `text` and its UTC offset. A time without a date is placed on 1970-01-01.

    `date_order` ("dmy", "mdy" or "ymd") resolves dates such as 01/02/03, and "hms" parses 18.00.00 as a time. A
    two-digit year is in the 100 years from `first_year`. `number_format` is a key of `EPOCH_UNITS` or a `strptime`
    format.
    """
    if _BARE_NUMBER.fullmatch(text):
        return _parse_numeric_time(text.replace(",", "."), first_year, number_format)
    if (match := NUMERIC_DATE.fullmatch(text)) and (date_order != "hms" or len(match[1]) == 4):
        midnight = _parse_date_fields(match[1], match[3], match[4], date_order, first_year)
        seconds_since_midnight, offset = _parse_time_of_day(match[5]) if match[5] else (0, None)
        return midnight + seconds_since_midnight, offset
    if match := _YEAR_AND_MONTH.fullmatch(text):
        return _parse_date_fields(match[1], match[2], "1", None, first_year), None
    if _MONTH_NAME.search(text):
        return _parse_date_with_month_name(text, first_year)
    return _parse_time_of_day(text)


def to_local_seconds(wall_clock_seconds: float, offset: float | None, timezone: str) -> float:
    """Convert the result of `parse_time_text` to wall-clock seconds since 1970 in `timezone`."""
    if timezone == "UTC":
        return wall_clock_seconds - (offset or 0)
    if offset != 0 or timezone == LOCAL_TIME:
        return wall_clock_seconds
    if timezone == MIXED_OFFSETS:
        raise ValueError(
            "is in UTC, but the column was trained on local times with several offsets; include its UTC offset"
        )
    return split_datetime(
        (_EPOCH.replace(tzinfo=UTC) + timedelta(seconds=wall_clock_seconds)).astimezone(get_zone(timezone))
    )[0]


@cache
def get_zone(timezone: str) -> tzinfo | None:
    """Return the zone of a fixed offset such as +09:00 or of an IANA name, and None for any other `timezone`."""
    if timezone in (LOCAL_TIME, MIXED_OFFSETS):
        return None
    return datetime.strptime(timezone, "%z").tzinfo if timezone[0] in "+-" else ZoneInfo(timezone)


def parse_digits(text: str, number_format: str) -> datetime | None:
    """Return `text` parsed with a `strptime` format that has no separators, or None if it does not match."""
    padded = text.zfill(len(_EPOCH.strftime(number_format)))  # a numeric column drops leading zeros
    try:
        parsed = datetime.strptime(padded, number_format)
    except ValueError:
        return None
    return parsed if 1900 <= parsed.year < 2100 and parsed.strftime(number_format) == padded else None


def _parse_numeric_time(text: str, first_year: int, number_format: str | None) -> ParsedTime:
    number = float(text)
    if number_format and number_format not in EPOCH_UNITS and (parsed := parse_digits(text, number_format)):
        return split_datetime(parsed)
    if _EPOCH_MILLISECONDS.fullmatch(text):  # as pandas writes dates to JSON
        if number_format != "ms" and _COMPACT_DATETIME.fullmatch(text) and number % 86_400_000:
            raise ValueError("could be a date and time, or milliseconds since 1970; write it as YYYY-MM-DD HH:MM")
        return number / 1000, 0
    if (
        number_format in EPOCH_UNITS
        and abs(epoch_seconds := number / EPOCH_UNITS[number_format]) < 10 * MAX_EPOCH_SECONDS
    ):
        return epoch_seconds, 0
    if SERIAL_DATE.fullmatch(text):
        return float(round((number - _EPOCH_SERIAL_DATE) * 86_400)), None
    if _COMPACT_DATE.fullmatch(text):
        return _parse_date_fields(text[:4], text[4:6], text[6:], None, first_year), None
    # Within 48 days of 1970, milliseconds are also plausible as seconds, so the training dates must be near 1970.
    is_near_epoch = first_year <= _MAX_FIRST_YEAR_NEAR_EPOCH and number % 1000 == 0
    if abs(number) < 1e11 and (abs(number) >= MAX_EPOCH_SECONDS or is_near_epoch):
        return number / 1000, 0
    raise ValueError("is not a date in a known unit; write it as YYYY-MM-DD")


def split_datetime(value: datetime) -> ParsedTime:
    """Return the wall-clock seconds since 1970 of `value`, and its UTC offset in seconds or None."""
    offset = value.utcoffset()
    epoch_seconds = (datetime.combine(value.date(), value.time()) - _EPOCH).total_seconds()
    return epoch_seconds, None if offset is None else offset.total_seconds()


def _parse_date_fields(first: str, second: str, third: str, date_order: str | None, first_year: int) -> float:
    if len(first) == 4:
        date_order = "ymd"
    elif date_order is None or (date_order == "ymd" and len(third) == 4):
        if len(third) != 4 or (first.zfill(2) != second.zfill(2) and max(int(first), int(second)) <= 12):
            raise ValueError("could be day first or month first; write it as YYYY-MM-DD")
        date_order = "dmy" if int(first) > 12 else "mdy"
    fields = dict(zip(date_order, (first, second, third), strict=True))
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year = add_century(year, first_year)
    elif len(fields["y"]) != 4:
        raise ValueError("is not a date")
    try:
        return split_datetime(datetime(year, int(fields["m"]), int(fields["d"])))[0]
    except ValueError:
        raise ValueError(f"is not a date in the order {date_order}") from None


def add_century(year: int, first_year: int) -> int:
    """Return the year with the same last two digits in the 100 years from `first_year`."""
    return first_year + (year - first_year) % 100


class _ParserInfo(date_parser.parserinfo):
    def __init__(self, first_year: int) -> None:
        super().__init__()
        self.first_year = first_year

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Return a four-digit year. dateutil's default depends on the current date, which predictions must not."""
        return year if year >= 100 or century_specified else add_century(year, self.first_year)


@cache
def _get_parser(first_year: int) -> date_parser.parser:
    return date_parser.parser(_ParserInfo(first_year))


def _parse_date_with_month_name(text: str, first_year: int) -> ParsedTime:
    text = re.sub(r"(?i)\b(?:gmt|utc)(?=[-+]\d)", "", text)  # dateutil inverts the sign of GMT+1
    with suppress(ValueError, ArithmeticError):
        # Two different defaults show whether the text contains a year.
        # Time zone names are ignored, because dateutil resolves them by the machine's local time zone.
        first, second = (
            _get_parser(first_year).parse(text, default=datetime(year, 1, 1), tzinfos=lambda name, offset: offset)
            for year in (2000, 2004)
        )
        if first == second:
            return split_datetime(first)
    raise ValueError("is not a date")


def _parse_time_of_day(text: str) -> ParsedTime:
    match = _TIME_OF_DAY.fullmatch(text)
    if match is None:
        raise ValueError("is not a date or time")
    hour = int(match["hour"])
    minute = int(match["minute"] or match["dotted_minute"])
    second = float((match["second"] or match["dotted_second"] or "0").replace(",", "."))
    if hour > 24 or minute > 59 or second >= 61:
        raise ValueError("is not a date or time")
    if match["meridiem"]:
        hour = hour % 12 + 12 * (match["meridiem"].lower() == "p")
    seconds_since_midnight = 3600 * hour + 60 * minute + second
    if not match["offset_sign"]:
        return seconds_since_midnight, 0 if match["utc"] else None
    offset = 3600 * int(match["offset_hours"]) + 60 * int(match["offset_minutes"] or 0)
    return seconds_since_midnight, -offset if match["offset_sign"] == "-" else offset
