"""Infer one column's type and value format from its raw values."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, time, timedelta
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.date_formats import has_time_name, infer_minutes_first, infer_number_format
from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.data.separators import SEPARATOR_NAMES, SeparatorCounts
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.runtime.columns import Column, normalize_token
from voting_mlflow.runtime.dates import NUMERIC_DATE, SERIAL_DATE
from voting_mlflow.runtime.features.ngrams import has_unspaced_script, tokenize_text
from voting_mlflow.runtime.parsing import (
    CENSORED_VALUE_PATTERN,
    FALSE_TOKENS,
    MINUTES_AND_SECONDS,
    MISSING_VALUE_TOKENS,
    TRUE_TOKENS,
    Percentage,
    is_missing,
    parse_duration,
    parse_number,
    parse_timestamp,
)

SAMPLE_VALUE_COUNT = 400
_MAX_COPIED_VALUE_COUNT = 50_000  # Arrow copies a whole column to index it; above this, slicing is faster
_DIGIT_CODE = re.compile(r"0\d{2,}|\d{16,}")  # 01 is a month or an hour, but 007 is a code
_ALPHANUMERIC_CODE = re.compile(r"[A-Z]{1,3}[-.]?\d[\dA-Z.-]*|\d+[A-Z]\d+[A-Z]?")  # V57 or 12A4, but not 12kg or 5K
_DECIMAL_NUMBER_LINES = re.compile(r"(?:(?:-?[0-9]{1,20}+(?:\.[0-9]{1,20}+)?+(?:[eE][-+]?[0-9]{1,3})?+)?+\n)*+")
_COLUMN_TYPE_BY_DTYPE_KIND = {"b": "boolean", "i": "number", "u": "number", "f": "number", "m": "number", "M": "date"}
_MIN_PARSED_FRACTION = 0.9
_MIN_LONG_CODE = 10**15  # 16 digits, as in `_DIGIT_CODE`
_MAX_LEVEL_COUNT = 10  # up to this many distinct numbers beside words may be the levels of a category
_MAX_WORD_COUNT = 5
_HOURS_MINUTES_SECONDS = re.compile(r"\d+:\d\d:\d\d(?:\.\d+)?")


class AmbiguousFormatError(InputError):
    """A column can be parsed in two formats that yield different values."""

    @classmethod
    def from_ambiguous_number(cls, name: str, raw_value: str) -> AmbiguousFormatError:
        return cls(
            f"Column {quote_value(name)}: {quote_value(raw_value)} could have a decimal or a thousands separator. "
            "Pass the decimal separator, with --decimal . or --decimal ,"
        )

    @classmethod
    def from_mixed_separators(
        cls, name: str, *, outlier_value: str, typical_value: str, separator: str
    ) -> AmbiguousFormatError:
        return cls(
            f"Column {quote_value(name)}: {quote_value(outlier_value)} has a {SEPARATOR_NAMES[separator]}, unlike "
            f"values such as {quote_value(typical_value)}. Correct it, or pass --decimal {separator} if that is the "
            "decimal separator of every value."
        )


@dataclass(frozen=True)
class ParseOptions:
    """The value formats that the user specified, or that the other columns of the file indicate."""

    decimal_separator: str | None = None
    date_order: str | None = None
    missing_tokens: tuple[str, ...] = ()
    redact_values: bool = True  # omit rare values from the schema and the notes
    time_column: str | None = None
    is_feature: bool = False  # only a feature may have tokens, or be a date by its name
    # Set when the table is read for trained members: the `Column.timezone` of each date column on which they agree.
    member_timezones: Mapping[str, str] | None = None


def sample_values(raw_values: pd.Series) -> pd.Series:
    """Return up to `SAMPLE_VALUE_COUNT` values from all parts of the column, deterministically."""
    if len(raw_values) <= SAMPLE_VALUE_COUNT:
        return raw_values
    slice_length = SAMPLE_VALUE_COUNT // 10  # ten evenly spaced slices
    starts = np.linspace(0, len(raw_values) - slice_length, 10).astype(int)
    if len(raw_values) < _MAX_COPIED_VALUE_COUNT:
        return raw_values.iloc[(starts[:, None] + np.arange(slice_length)).ravel()]
    return pd.concat([raw_values.iloc[start : start + slice_length] for start in starts])


def infer_column_type(
    name: str, raw_values: pd.Series, parse_options: ParseOptions, column_type: str | None = None
) -> Column:
    """Return the column type and format that fit `raw_values`. `column_type` is the type that the user requested."""
    column = Column(name, column_type or "category", missing_tokens=parse_options.missing_tokens, is_duration=False)
    column = _infer_column_type(column, raw_values, parse_options, column_type)
    return replace(column, rejects_rounded_codes=column.column_type == "category")


def _infer_column_type(
    column: Column, raw_values: pd.Series, parse_options: ParseOptions, column_type: str | None
) -> Column:
    if isinstance(raw_values.dtype, pd.CategoricalDtype) and column_type in (None, "category"):
        return replace(column, is_pandas_categorical=True)
    if column_type in ("category", "text", "boolean"):
        return column
    if column_type != "number" and (
        date_column := _infer_numeric_date(column, raw_values, parse_options, is_date=column_type == "date")
    ):
        return date_column
    if raw_values.dtype.kind == "m" and column_type != "date":
        return replace(
            column,
            column_type="number",
            is_duration=True,
            minutes_first=infer_minutes_first(raw_values.dropna().tolist()),
        )
    if (
        column_type is None
        and parse_options.is_feature
        and raw_values.dtype.kind in "iu"
        and (raw_values >= _MIN_LONG_CODE).any()
    ):
        return column
    if raw_values.dtype.kind in _COLUMN_TYPE_BY_DTYPE_KIND:
        return replace(column, column_type=column_type or _COLUMN_TYPE_BY_DTYPE_KIND[raw_values.dtype.kind])
    if (
        column_type != "date"
        and parse_options.decimal_separator == "."
        and not parse_options.missing_tokens
        and _are_simple_decimals(raw_values)
    ):
        return replace(column, column_type="number")
    counts = _count_present_values(raw_values, parse_options)
    if (
        column_type is None
        and counts
        and all(str(raw_value).lower() in TRUE_TOKENS | FALSE_TOKENS for raw_value in counts)
    ):
        return replace(column, column_type="boolean")
    texts = Counter({raw_value: count for raw_value, count in counts.items() if isinstance(raw_value, str)})
    if column_type is None and any(map(_DIGIT_CODE.fullmatch, texts)) and all(map(str.isalnum, texts)):
        return column
    if column_type is None and _has_alphanumeric_codes(texts):
        return column
    inferred_column = _infer_with_tokens(column, counts, parse_options, column_type) or _infer_numeric_type(
        column, counts, parse_options, column_type
    )
    return inferred_column or (
        replace(column, column_type="text") if column_type is None and _is_free_text(counts) else column
    )


def _infer_numeric_type(
    column: Column, counts: Counter[Any], parse_options: ParseOptions, column_type: str | None
) -> Column | None:
    if column_type == "date" or (column_type is None and _has_serials_among_dates(counts)):
        return _infer_date_column(column, counts, parse_options)
    inferred_column = _infer_number_column(column, counts, parse_options)
    are_serials = all(SERIAL_DATE.fullmatch(str(raw_value)) for raw_value in counts if _has_digit(raw_value))
    if not inferred_column and column_type is None and not are_serials and not _are_elapsed_times(counts):
        inferred_column = _infer_date_column(column, counts, parse_options)
    return inferred_column or _infer_duration_column(column, counts)


def _infer_numeric_date(
    column: Column, raw_values: pd.Series, parse_options: ParseOptions, *, is_date: bool
) -> Column | None:
    """Return a date column if the values are numbers such as 45322 or 1709303400, and the name or role matches."""
    is_time_column = column.name.casefold() == (parse_options.time_column or "").casefold()
    may_be_date = is_date or is_time_column or (parse_options.is_feature and has_time_name(column.name))
    if not may_be_date or raw_values.dtype.kind in "bmM":
        return None
    candidate_column = replace(column, column_type="number", decimal_separator=parse_options.decimal_separator or ".")
    try:
        numbers = pd.unique(candidate_column.parse_numeric(raw_values))
    except InputError:
        return None
    number_format = infer_number_format(
        column.name,
        numbers[~np.isnan(numbers)],
        parse_options.date_order,
        is_date=is_date,
        is_time_column=is_time_column,
    )
    date_column = replace(column, column_type="date", number_format=number_format)
    # A number with a currency symbol or a thousands separator is an amount.
    is_readable = number_format and all(
        can_parse(date_column.parse_value, raw_value) for raw_value in sample_values(raw_values).tolist()
    )
    return date_column if is_readable else None


def _infer_with_tokens(
    column: Column, counts: Counter[Any], parse_options: ParseOptions, column_type: str | None
) -> Column | None:
    """Return a numeric column if the values are numeric apart from bounds such as `<15` and a few frequent words."""
    texts = [raw_value for raw_value in counts if isinstance(raw_value, str)] if parse_options.is_feature else []
    words = [text for text in texts if not _has_digit(text)]
    bounds = {text: bound for text in texts if (bound := CENSORED_VALUE_PATTERN.fullmatch(text))}
    are_words_frequent = sum(counts[word] for word in words) > (1 - _MIN_PARSED_FRACTION) * counts.total()
    if not (bounds or are_words_frequent) or len(set(map(normalize_token, words))) > _MAX_WORD_COUNT:
        return None
    value_counts = Counter(
        {raw_value: count for raw_value, count in counts.items() if raw_value not in bounds and raw_value not in words}
    )
    if len(value_counts) <= _MAX_LEVEL_COUNT or not (
        inferred_column := _infer_numeric_type(column, value_counts, parse_options, column_type)
    ):
        return None
    if inferred_column.column_type == "date" or inferred_column.is_duration:
        return replace(inferred_column, missing_tokens=(*inferred_column.missing_tokens, *sorted(words)))
    if not all(can_parse(inferred_column.parse_value, bound["number"]) for bound in bounds.values()):
        return None
    token_counts: Counter[str] = Counter()
    for text in [*bounds, *(words if are_words_frequent else ())]:
        token_counts[normalize_token(text)] += counts[text]
    tokens = sorted(token for token, count in token_counts.items() if count >= MIN_GROUP_SIZE)
    return replace(
        inferred_column,
        missing_tokens=(
            *inferred_column.missing_tokens,
            *sorted(word for word in words if normalize_token(word) not in tokens),
        ),
        accepts_bounds=bool(bounds),
        tokens=tuple(tokens),
        token_values=_compute_token_values(inferred_column, tokens, value_counts),
    )


def _compute_token_values(column: Column, tokens: list[str], value_counts: Counter[Any]) -> tuple[float, ...]:
    """Return a unique number for each token: just beyond its bound, or next to the column's center for a word."""
    numbers = []
    for raw_value in value_counts:
        with suppress(ValueError, OverflowError):
            numbers.append(column.parse_value(raw_value))
    sorted_numbers = np.sort(np.nan_to_num(numbers))
    central_numbers = sorted_numbers[len(sorted_numbers) // 4 : -(len(sorted_numbers) // 4)]
    # The factor is irrational, so that no number in a file equals a token's value.
    step = float(np.ptp(central_numbers) or 1) * np.pi * 1e-4
    token_values = []
    for index, token in enumerate(tokens, 1):
        bound = CENSORED_VALUE_PATTERN.fullmatch(token)
        base = column.parse_value(bound["number"].upper()) if bound else float(central_numbers.mean())
        token_values.append(base + index * (-step if token[0] in "<≤" else step))
    return tuple(token_values)


def _are_elapsed_times(counts: Counter[Any]) -> bool:
    """Return whether values such as 23:25 and 1:02:10 are durations, although most could be times of day."""
    texts = [raw_value for raw_value in counts if isinstance(raw_value, str)]
    matches = [match for text in texts if (match := MINUTES_AND_SECONDS.fullmatch(text))]
    if sum(int(match["minutes"]) > 24 or bool(match["fraction"]) for match in matches) > 1:
        return True
    return bool(matches) and any(map(_HOURS_MINUTES_SECONDS.fullmatch, texts)) and infer_minutes_first(texts)


def _are_simple_decimals(raw_values: pd.Series) -> bool:
    """Return whether the values are numbers such as -1.5, as a fast path. A column of integers may contain codes."""
    if not isinstance(raw_values.dtype, pd.StringDtype):
        return False
    text = "\n".join(raw_values.fillna("").tolist()) + "\n"
    return "." in text and text.count("\n") == len(raw_values) and _DECIMAL_NUMBER_LINES.fullmatch(text) is not None


def _has_digit(raw_value: Any) -> bool:
    return any(map(str.isdigit, str(raw_value)))


def _has_alphanumeric_codes(texts: Counter[str]) -> bool:
    """Return whether several values are codes. A single code among numbers is a typo, which parsing rejects."""
    code_counts = [
        count for text, count in texts.items() if _ALPHANUMERIC_CODE.fullmatch(text) and not _is_parsable_value(text)
    ]
    return len(code_counts) > 1 or sum(code_counts) > 2


def _is_parsable_value(text: str) -> bool:
    """Return whether `text` is a number, duration or date that resembles a code, such as EUR12, 1E5 or P3D."""
    return can_parse(parse_number, text) or can_parse(parse_duration, text) or can_parse(parse_timestamp, text)


def _has_serials_among_dates(counts: Counter[Any]) -> bool:
    non_serial_values = [raw_value for raw_value in counts if not SERIAL_DATE.fullmatch(str(raw_value))]
    return 0 < len(non_serial_values) < len(counts) and all(
        isinstance(raw_value, date) or NUMERIC_DATE.fullmatch(str(raw_value)) for raw_value in non_serial_values
    )


def _is_free_text(counts: Counter[Any]) -> bool:
    if len(counts) <= max(counts.total() / 2, 10):
        return False

    def compute_mean(measure: Callable[[str], int]) -> float:
        return sum(measure(str(raw_value)) * count for raw_value, count in counts.items()) / counts.total()

    mean_word_count = compute_mean(lambda text: len(tokenize_text(text)))
    # In a script without spaces each character is a token, and a name or a city has up to five.
    return (
        mean_word_count >= 6
        if compute_mean(has_unspaced_script) > 0.5
        else mean_word_count >= 3 and compute_mean(lambda text: " " in text) > 0.5
    )


def detect_decimal_separator(raw_values: pd.Series) -> str | None:
    """Return the decimal separator if `raw_values` determine it unambiguously, otherwise None."""
    if raw_values.dtype.kind in _COLUMN_TYPE_BY_DTYPE_KIND:
        return None
    texts = [raw_value for raw_value in _count_present_values(raw_values, ParseOptions()) if isinstance(raw_value, str)]
    valid_separators = [
        separator for separator in ".," if all(map(partial(can_parse, _build_strict_number_parser(separator)), texts))
    ]
    return (
        valid_separators[0]
        if len(valid_separators) == 1 and SeparatorCounts.from_column(raw_values).is_dominant(valid_separators[0])
        else None
    )


def _count_present_values(raw_values: pd.Series, parse_options: ParseOptions) -> Counter[Any]:
    counts: Counter[Any] = Counter()
    is_text = isinstance(raw_values.dtype, pd.StringDtype)
    for raw_value, count in Counter(raw_values.tolist()).items() if is_text else zip(raw_values.tolist(), repeat(1)):
        if isinstance(raw_value, list | dict | set | tuple | np.ndarray):
            raw_value = str(raw_value)
        if isinstance(raw_value, str):
            raw_value = raw_value.strip()
            if raw_value.lower() in MISSING_VALUE_TOKENS or raw_value in parse_options.missing_tokens:
                continue
        if not is_missing(raw_value):
            counts[raw_value] += count
    return counts


def _build_strict_number_parser(separator: str) -> Callable[[Any], Any]:
    """Return a parser that rejects 1.5 if `separator` is a comma. Requests may mix the two, but inference must not."""
    column = Column("", "number", decimal_separator=separator, is_percentage=True)
    return lambda raw_value: column.parse_value(
        "x"
        if separator == ","
        and re.search(r"\.(?!\d{3}(\D|$))|^-?0\.|\d{4}\.", str(raw_value))
        and isinstance(raw_value, str)
        else raw_value
    )


def can_parse(parse: Callable[[Any], Any], raw_value: Any) -> bool:
    """Return whether `parse` accepts `raw_value`."""
    try:
        parse(raw_value)
    except ValueError, OverflowError:
        return False
    return True


def _find_unparsed_values(parse: Callable[[Any], Any], counts: Counter[Any]) -> list[Any] | None:
    """Return the values that `parse` rejects, or None as soon as they are too frequent for the column's type."""
    error_budget = (1 - _MIN_PARSED_FRACTION) * counts.total()
    unparsed_values = []
    for raw_value, count in counts.items():
        if not can_parse(parse, raw_value):
            unparsed_values.append(raw_value)
            if (error_budget := error_budget - count) < 0:
                return None
    return unparsed_values


def _infer_number_column(column: Column, counts: Counter[Any], parse_options: ParseOptions) -> Column | None:
    has_comma = any(isinstance(raw_value, str) and "," in raw_value for raw_value in counts)
    separators = ".," if has_comma or parse_options.decimal_separator != "." else "."
    unparsed_values = {
        separator: values
        for separator in separators
        if (values := _find_unparsed_values(_build_strict_number_parser(separator), counts)) is not None
    }
    if not unparsed_values:
        return None
    min_error_count = min(map(len, unparsed_values.values()))
    best_separators = [separator for separator in unparsed_values if len(unparsed_values[separator]) == min_error_count]
    if len(best_separators) == 2 and parse_options.decimal_separator is None:
        for raw_value in counts:
            if isinstance(raw_value, str) and raw_value not in unparsed_values["."] and re.search(r"[.,]\d", raw_value):
                raise AmbiguousFormatError.from_ambiguous_number(column.name, raw_value)
    separator = next(
        (candidate for candidate in best_separators if candidate == parse_options.decimal_separator), best_separators[0]
    )
    if len(unparsed_values) == 2 and len(best_separators) == 1 and separator != parse_options.decimal_separator:
        separator_counts = SeparatorCounts.from_column(pd.Series(list(counts.elements()), dtype=object))
        if (
            separator_counts.ambiguous_counts
            and separator_counts.unambiguous_counts[separator]
            and not separator_counts.is_dominant(separator)
        ):
            raise AmbiguousFormatError.from_mixed_separators(
                column.name,
                outlier_value=separator_counts.examples[separator],
                typical_value=separator_counts.examples["ambiguous"],
                separator=separator,
            )
    has_percent_sign = any(isinstance(raw_value, str) and raw_value.endswith("%") for raw_value in counts)
    is_fraction = not has_percent_sign and any(isinstance(raw_value, Percentage) for raw_value in counts)
    column = replace(
        column, column_type="number", decimal_separator=separator, is_percentage=has_percent_sign, fraction=is_fraction
    )
    return _add_missing_tokens(column, unparsed_values[separator], counts)


def _infer_date_column(column: Column, counts: Counter[Any], parse_options: ParseOptions) -> Column | None:
    matches = [
        match for raw_value in counts if isinstance(raw_value, str) and (match := NUMERIC_DATE.fullmatch(raw_value))
    ]
    ambiguous_dates = [match for match in matches if len(match[1]) < 4]
    if any(match[2] == "." and len(match[4]) == 1 for match in ambiguous_dates):  # version numbers
        return None
    # In order of preference: 24/01/31 has the year first only if neither the day nor the month can be first.
    orders: list[str | None] = ["dmy", "mdy", "ymd", "hms"] if ambiguous_dates else [None]
    columns_by_order = {order: replace(column, column_type="date", date_order=order) for order in orders}
    unparsed_values = {
        order: values
        for order in orders
        if (values := _find_unparsed_values(columns_by_order[order].parse_value, counts)) is not None
    }
    if not unparsed_values:
        return None
    min_error_count = min(map(len, unparsed_values.values()))
    best_orders = [order for order in unparsed_values if len(unparsed_values[order]) == min_error_count]
    if parse_options.date_order in unparsed_values:  # it parses nearly all values, so an outlier does not override it
        best_orders = [parse_options.date_order]
    elif (
        is_year_ambiguous := "ymd" in best_orders
        and len(best_orders) > 1
        and _count_distinct_fields(ambiguous_dates, 4) > 2 * _count_distinct_fields(ambiguous_dates, 1)
    ) or {"dmy", "mdy"} <= set(best_orders):
        raise AmbiguousFormatError(
            f"Column {quote_value(column.name)}: dates such as {quote_value(ambiguous_dates[0][0])} could "
            f"{'have the year first or last' if is_year_ambiguous else 'be day first or month first'}. "
            f"Pass --date-order with one of {format_values(best_orders)}."
        )
    are_date_objects = all(isinstance(raw_value, date | time | np.datetime64) for raw_value in counts)
    return (
        columns_by_order[best_orders[0]]
        if are_date_objects
        else _add_missing_tokens(columns_by_order[best_orders[0]], unparsed_values[best_orders[0]], counts)
    )


def _infer_duration_column(column: Column, counts: Counter[Any]) -> Column | None:
    """Return a duration column, or None. A few distinct values such as `30 days` are treated as a category."""
    if len(counts) <= 10 and not any(
        isinstance(raw_value, timedelta) or re.search("[:T]", str(raw_value)) for raw_value in counts
    ):
        return None
    candidate_column = replace(
        column, column_type="number", is_duration=True, minutes_first=infer_minutes_first(counts)
    )
    unparsed_values = _find_unparsed_values(candidate_column.parse_value, counts)
    return None if unparsed_values is None else _add_missing_tokens(candidate_column, unparsed_values, counts)


def _count_distinct_fields(dates: list[re.Match[str]], group_index: int) -> int:
    return len({match[group_index] for match in dates})


def _add_missing_tokens(column: Column, unparsed_values: list[Any], counts: Counter[Any]) -> Column | None:
    """Return `column` with the unparsed words, such as `unknown`, as missing-value tokens, or None if it is a category.

    Any other unparsed value is rejected later, with its row number.
    """
    if unparsed_values and len(counts) - len(unparsed_values) <= _MAX_LEVEL_COUNT:
        return None
    words = [raw_value for raw_value in unparsed_values if isinstance(raw_value, str) and not _has_digit(raw_value)]
    return (
        replace(column, missing_tokens=(*column.missing_tokens, *sorted(words)))
        if len(words) <= _MAX_WORD_COUNT
        else None
    )
