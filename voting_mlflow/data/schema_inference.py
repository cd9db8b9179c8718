"""Infer a table's schema, parse its columns, and describe each inference in a note."""

import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import pandas as pd

from voting_mlflow.data.date_formats import compute_first_year, get_years, infer_timezone, resolve_centuries
from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.data.sentinels import NO_SENTINELS, find_sentinels, format_sentinel
from voting_mlflow.data.type_inference import (
    ParseOptions,
    can_parse,
    detect_decimal_separator,
    infer_column_type,
    sample_values,
)
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.columns import Column, hash_token
from voting_mlflow.runtime.compute import count_usable_cores
from voting_mlflow.runtime.features.categorical import find_level_variants, normalize_level
from voting_mlflow.runtime.parsing import parse_level, parse_number
from voting_mlflow.runtime.schema import UNNAMED_PREFIX, ParsedRows, Schema

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|row\W?(names?|num(ber)?)?)|.*[a-z](Id|ID)")
_MIN_IDENTIFIER_ROW_COUNT = 20


class IgnoreReason(StrEnum):
    """Why a column is not a feature. The value completes the phrase "is ignored" in notes and errors."""

    REQUESTED = "as requested"
    NESTED = "for containing lists or objects"
    EMPTY = "for being empty"
    CONSTANT = "for being constant"
    IDENTIFIER = "as an identifier"


@dataclass(frozen=True)
class ParsedColumn:
    """A column's inferred type and format, with its parsed values."""

    column: Column
    values: np.ndarray  # shape (row_count,): numbers, or indices into `levels`
    levels: list[str | None]
    ignore_reason: IgnoreReason | None = None

    @property
    def is_missing(self) -> np.ndarray:
        if self.column.is_numeric:
            return np.isnan(self.values)
        return self.values == (self.levels.index(None) if None in self.levels else -1)


def infer_parse_options(table: pd.DataFrame, options: CommandOptions, context: ReadContext) -> ParseOptions:
    """Return the table's parse options. By default, unambiguous columns set the decimal separator for the others."""
    decimal_separator = (
        options.decimal or _detect_table_decimal_separator(table) or ("." if context.delimiter in (None, ",") else None)
    )
    return ParseOptions(
        decimal_separator,
        options.date_order,
        options.missing,
        redact_values=not options.store_rows,
        time_column=options.time_column,
    )


def _detect_table_decimal_separator(table: pd.DataFrame) -> str | None:
    separators = {detect_decimal_separator(sample_values(table[name])) for name in table.columns[:200]} - {None}
    return separators.pop() if len(separators) == 1 else None


def parse_column(
    name: str, raw_values: pd.Series, parse_options: ParseOptions, column_type: str | None = None
) -> ParsedColumn:
    """Parse a column with the type inferred from a sample or, if that fails, from all values."""
    try:
        parsed_column = _parse_values(
            infer_column_type(name, sample_values(raw_values), parse_options, column_type), raw_values, parse_options
        )
        if not parsed_column.is_missing.all():
            return parsed_column
    except InputError:
        pass
    column = infer_column_type(name, raw_values, parse_options, column_type)
    try:
        return _parse_values(column, raw_values, parse_options)
    except InputError as error:
        if column_type or not column.is_numeric:
            raise
        raise InputError(f"{error} To read it as a category, pass --kinds {quote_value(name + '=category')}.") from None


def parse_features(
    table: pd.DataFrame,
    parse_options: ParseOptions,
    column_types: Mapping[str, str],
    required_columns: Collection[str] | None = None,
    labeled_rows: np.ndarray | slice = slice(None),
) -> list[ParsedColumn]:
    """Parse every column of `table`, and mark those to ignore, based on `labeled_rows` only.

    If `required_columns` is not None there are custom members, which receive those columns and constant ones too.
    """

    def parse_feature(name: str, raw_values: pd.Series) -> ParsedColumn:
        column_type = column_types.get(name)
        is_nested = raw_values.dtype == object and any(
            isinstance(raw_value, list | dict | np.ndarray) for raw_value in sample_values(raw_values)
        )
        if column_type == "ignored" or (is_nested and column_type is None):
            reason = IgnoreReason.REQUESTED if column_type else IgnoreReason.NESTED
            return ParsedColumn(Column(name, "number"), np.where(raw_values.isna(), np.nan, 0.0), [], reason)
        if (
            parse_options.member_timezones is not None and not column_type
        ):  # a member of another library expects the raw numbers
            parsed_column = parse_column(name, raw_values, replace(parse_options, time_column=None))
        else:
            parsed_column = parse_column(name, raw_values, replace(parse_options, is_feature=True), column_type)
            parsed_column = parsed_column if column_type else _mask_sentinels(parsed_column)
        if column_type or name in (required_columns or ()):
            return parsed_column
        is_first_column = (
            name == table.columns[0] and table.shape[1] > 3 and not name.isdigit() and required_columns is None
        )
        return replace(
            parsed_column,
            ignore_reason=get_ignore_reason(
                replace(parsed_column, values=parsed_column.values[labeled_rows]),
                required_columns is not None,
                is_first_column,
            ),
        )

    # Arrow parses long columns, and releases the GIL while it does.
    with ThreadPoolExecutor(count_usable_cores() if len(table) > 50_000 else 1) as executor:
        return list(executor.map(parse_feature, table.columns, [table[name] for name in table]))


def build_schema_and_rows(features: list[ParsedColumn], context: ReadContext) -> tuple[Schema, ParsedRows]:
    """Return the schema and the values of the features that are not ignored."""
    used_columns = [parsed_column for parsed_column in features if not parsed_column.ignore_reason]
    if not used_columns:
        reasons = "; ".join(
            f"{quote_value(parsed_column.column.name)} is ignored {parsed_column.ignore_reason}"
            for parsed_column in features[:5]
        )
        raise InputError(f"No feature column remains{': ' if reasons else ''}{reasons}. Add one, or set kinds.")
    schema = Schema(
        tuple(parsed_column.column for parsed_column in used_columns),
        tuple(parsed_column.column.name for parsed_column in features),
        context.original_names,
        encoding=context.code_page,
        index_names=context.index_names,
    )
    row_count = len(used_columns[0].values)
    numeric_values = [parsed_column.values for parsed_column in used_columns if parsed_column.column.is_numeric]
    categorical_columns = [parsed_column for parsed_column in used_columns if not parsed_column.column.is_numeric]
    return schema, ParsedRows(
        np.array(numeric_values, dtype=np.float64).reshape(len(numeric_values), row_count).T,
        np.array([parsed_column.values for parsed_column in categorical_columns], dtype=np.int32)
        .reshape(len(categorical_columns), row_count)
        .T,
        [parsed_column.levels for parsed_column in categorical_columns],
    )


def build_parsing_notes(features: Iterable[ParsedColumn], parse_options: ParseOptions) -> list[str]:
    """Return one note for each inference, listing the columns to which it applies."""
    names_by_description: dict[str, list[str]] = {}
    for parsed_column in features:
        for description in _describe_column(parsed_column, parse_options):
            names_by_description.setdefault(description, []).append(parsed_column.column.name)
    return [f"{description}: {format_values(names, 8)}." for description, names in names_by_description.items()]


def _describe_column(parsed_column: ParsedColumn, parse_options: ParseOptions) -> Iterable[str]:
    column = parsed_column.column
    if parsed_column.ignore_reason:
        yield f"Ignored {parsed_column.ignore_reason}" + (
            "" if parsed_column.ignore_reason is IgnoreReason.REQUESTED else " (--kinds COLUMN=KIND keeps one)"
        )
        return
    if column.column_type == "date":
        yield "Read as dates or times" + (
            f" in the order {column.date_order}" if column.date_order not in (None, "hms") else ""
        )
    if column.minutes_first:
        yield "Read a duration such as 43:25 as minutes and seconds in"
    if column.tokens:
        yield f"Read as numbers, with an indicator for {format_values(column.tokens)}"
    if column.column_type == "text":
        yield "Read as free text"
    if column.is_duration:
        yield "Read as durations"
    if column.column_type == "category":
        yield from _describe_levels(parsed_column, parse_options)
    if column.decimal_separator == "," and (np.floor(parsed_column.values) < parsed_column.values).any():
        yield "Read with a decimal comma"
    if column.is_percentage:
        yield "Read in percent, so that 12% is 12"
    tokens = column.missing_tokens[len(parse_options.missing_tokens) :]
    if words := [token for token in tokens if not can_parse(parse_number, token.replace(",", "."))]:
        yield f"Read {format_values(words)} as missing in"
    if sentinels := [token for token in tokens if token not in words]:
        yield f"Read the sentinel {format_values(sentinels)} as missing (--kinds COLUMN=number keeps it as a value) in"
    if column.missing_token_hashes:
        yield "Read rare words as missing (inspect names them) in"
    if column.column_type == "number" and np.isinf(parsed_column.values).any():
        yield "Read infinities as missing in"


def _describe_levels(parsed_column: ParsedColumn, parse_options: ParseOptions) -> Iterable[str]:
    levels = [level for level in parsed_column.levels[:10_000] if level]
    if sum(level.replace(".", "").isdigit() for level in levels[:100]) > len(levels[:100]) / 2:
        yield "Read as codes, not as numbers"
    if len(set(map(normalize_level, levels))) < len(levels):
        level_counts = np.bincount(parsed_column.values, minlength=len(parsed_column.levels))
        counts = {
            level: count for level, count in zip(parsed_column.levels, level_counts.tolist(), strict=True) if level
        }
        for level, canonical_level in list(find_level_variants(counts).items())[:1]:
            is_rare = parse_options.redact_values and counts[level] < MIN_GROUP_SIZE
            description = (
                "that differ in letter case"
                if is_rare
                else f"such as {quote_value(level)} and {quote_value(canonical_level)}"
            )
            yield f"Read variants {description} as one category in"


def get_sentinels(parsed_column: ParsedColumn) -> list[float]:
    """Return the numbers of a column that appear to encode missing values, and that the user has not declared."""
    column = parsed_column.column
    if column.column_type != "number" or column.is_duration or NO_SENTINELS in map(str.lower, column.missing_tokens):
        return []
    return find_sentinels(
        parsed_column.values[~np.isin(parsed_column.values, column.token_values)]
        if column.tokens
        else parsed_column.values
    )


def _mask_sentinels(parsed_column: ParsedColumn) -> ParsedColumn:
    if not (sentinels := get_sentinels(parsed_column)):
        return parsed_column
    tokens = [format_sentinel(sentinel, parsed_column.column.decimal_separator) for sentinel in sentinels]
    column = replace(parsed_column.column, missing_tokens=(*parsed_column.column.missing_tokens, *tokens))
    return ParsedColumn(column, np.where(np.isin(parsed_column.values, sentinels), np.nan, parsed_column.values), [])


def _parse_dates(column: Column, raw_values: pd.Series, parse_options: ParseOptions) -> ParsedColumn:
    """Return the dates in local time, with the century of two-digit years chosen from the whole column."""
    sample = sample_values(raw_values)
    timezone = (parse_options.member_timezones or {}).get(column.name) or infer_timezone(column, sample)
    column = replace(column, timezone=timezone)
    values = column.parse_numeric(raw_values)
    if not (years := get_years(values)):
        return ParsedColumn(column, values, [])
    # The calendar repeats every 400 years, so a shift changes two-digit years only, and invalidates no date.
    shifted_column = replace(column, first_year=column.first_year + 400)
    if np.array_equal(column.parse_numeric(sample), shifted_column.parse_numeric(sample), equal_nan=True):
        return ParsedColumn(replace(column, first_year=compute_first_year(years)), values, [])
    years = resolve_centuries(column.name, get_years(values[values != shifted_column.parse_numeric(raw_values)]))
    column = replace(column, first_year=compute_first_year(years))
    return ParsedColumn(column, column.parse_numeric(raw_values), [])


def _parse_values(column: Column, raw_values: pd.Series, parse_options: ParseOptions) -> ParsedColumn:
    words = column.missing_tokens[len(parse_options.missing_tokens) :] if parse_options.redact_values else ()
    if rare_words := [word for word in words if (raw_values == word).sum() < MIN_GROUP_SIZE]:
        frequent_tokens = tuple(token for token in column.missing_tokens if token not in rare_words)
        column = replace(
            column,
            missing_tokens=frequent_tokens,
            missing_token_hashes=tuple(hash_token(parse_level(word) or "") for word in rare_words),
        )
    if column.column_type == "date":
        return _parse_dates(column, raw_values, parse_options)
    return (
        ParsedColumn(column, column.parse_numeric(raw_values), [])
        if column.is_numeric
        else ParsedColumn(column, *column.parse_categorical(raw_values))
    )


def get_ignore_reason(parsed_column: ParsedColumn, keep_constants: bool, is_first_column: bool) -> IgnoreReason | None:
    """Return why a column is useless as a feature, or None if it is usable."""
    column = parsed_column.column
    values = parsed_column.values
    if parsed_column.is_missing.all():
        return IgnoreReason.EMPTY
    if not keep_constants and (values == values[0]).all():
        return IgnoreReason.CONSTANT
    if column.column_type == "category":
        is_identifier = len(parsed_column.levels) > 0.95 * len(values) >= 0.95 * _MIN_IDENTIFIER_ROW_COUNT
    else:
        is_identifier = (
            column.column_type == "number"
            and not column.is_duration
            and not parsed_column.is_missing.any()
            and _is_numeric_identifier(column.name, values, is_first_column)
        )
    return IgnoreReason.IDENTIFIER if is_identifier else None


def _is_numeric_identifier(name: str, values: np.ndarray, is_first_column: bool) -> bool:
    """Return whether `values` are IDs or row numbers. Exports often put row numbers in the first column."""
    if name.startswith(UNNAMED_PREFIX) or _ID_NAME.fullmatch(name):
        return bool((values == np.round(values)).all()) and len(pd.unique(values)) > 0.95 * len(values)
    is_row_counter = (
        len(values) >= _MIN_IDENTIFIER_ROW_COUNT and values[0] in (0, 1) and bool((np.diff(values) == 1).all())
    )
    return is_row_counter and (is_first_column or name.lower().endswith("id"))
