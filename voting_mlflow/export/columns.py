"""The graph's input for each column, and its conversion to the value that `Column.parse_value` returns."""

from contextlib import suppress
from datetime import tzinfo

import numpy as np
import pandas as pd

from voting_mlflow.export.graph import Tensor, search_sorted
from voting_mlflow.export.strings import build_alternation
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.dates import get_zone
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY
from voting_mlflow.runtime.parsing import CENSORED_VALUE_PATTERN, MISSING_VALUE_TOKENS, parse_number
from voting_mlflow.runtime.schema import Schema

OUTPUT_NAMES = ("prediction", "proba")
_NUMBER_PATTERN = r"\s*(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|NaN)\s*"
_OFFSET_TABLE_DATES = ("1900-01-01", "2200-01-01")  # outside them, the nearest UTC offset applies


def get_input_names(schema: Schema) -> dict[str, str]:
    """Return each column's input name: its own, with underscores appended if an output has that name."""
    input_names = {}
    for column_name in schema.names:
        input_name = column_name
        while input_name in OUTPUT_NAMES or (input_name != column_name and input_name in schema.names):
            input_name += "_"
        input_names[column_name] = input_name
    return input_names


def has_string_input(column: Column) -> bool:
    """Return whether the input is a string: a category, or a number among tokens such as `unknown`."""
    return not column.is_numeric or bool(column.tokens)


def get_input_zone(column: Column) -> tzinfo | None:
    """Return the zone to which the graph converts a date input from UTC, if there is one."""
    return get_zone(column.timezone) if column.column_type == "date" else None


def describe_column_type(column: Column) -> str:
    """Return the column's type as the graph's metadata names it."""
    if column.tokens:
        return "number_or_token"
    return "duration" if column.is_duration else column.column_type


def convert_column(column: Column, values: Tensor) -> Tensor:
    """Return the (row_count, 1) float64 values or strings that feature blocks read."""
    if column.tokens:
        values = _parse_numbers_and_tokens(column, values)
    if zone := get_input_zone(column):
        values = _convert_to_local_seconds(values, zone)
    return mask_missing_values(column, values)


def mask_missing_values(column: Column, values: Tensor) -> Tensor:
    """Replace the column's own missing-value tokens by NaN or by the empty string."""
    if not column.is_numeric:
        integer_tokens = [f"{token}.0" for token in column.missing_tokens if token.removeprefix("-").isdecimal()]
        tokens = [*column.missing_tokens, *integer_tokens]
        return values.where(~values.matches(build_alternation(tokens)), "") if tokens else values
    for number in get_missing_numbers(column):
        values = values.where(~values.equals(number), np.nan)
    return values


def get_missing_numbers(column: Column) -> list[float]:
    """Return the numbers that denote a missing value in `column`."""
    numbers = []
    if column.column_type == "number" and not column.is_duration:
        for token in column.missing_tokens:
            with suppress(ValueError):  # a token that is not a number cannot occur in a double input
                numbers.append(parse_number(token, column.decimal_separator, column.is_percentage))
    return numbers


def _parse_numbers_and_tokens(column: Column, strings: Tensor) -> Tensor:
    """Return float64 values. A string that is neither a decimal number nor a token makes the runtime raise an error."""
    is_missing = strings.matches(f"(?i){build_alternation([*MISSING_VALUE_TOKENS, *column.missing_tokens])}")
    strings = strings.where(~is_missing, "NaN")
    for token, token_value in zip(column.tokens, column.token_values, strict=True):
        bound = CENSORED_VALUE_PATTERN.fullmatch(token)
        words = [bound["operator"], bound["number"]] if bound else token.split()
        is_token = strings.matches("(?i)" + "".join(build_alternation([word]) for word in words))
        strings = strings.where(~is_token, repr(float(token_value)))
    for operator in ("<=", ">=", "<", ">", "≤", "≥") if column.accepts_bounds else ():
        is_bound = strings.matches(f"{build_alternation([operator])}{_NUMBER_PATTERN}")
        suffixes = strings.graph.add_node("StringSplit", [strings], [object, np.int64], delimiter=operator)[0]
        strings = suffixes.take(-1, axis=2).where(is_bound, strings)
    # `Cast` would silently read the prefix of a string such as "1,200".
    return strings.where(strings.matches(_NUMBER_PATTERN), "invalid").cast(np.float64)


def _convert_to_local_seconds(utc_seconds: Tensor, zone: tzinfo) -> Tensor:
    """Add the UTC offset of `zone`, from a table of its transitions."""

    def compute_offsets(epoch_seconds: np.ndarray) -> np.ndarray:
        local_times = pd.to_datetime(epoch_seconds, unit="s", utc=True).tz_convert(zone).tz_localize(None)
        return local_times.as_unit("s").to_numpy().astype(np.int64) - epoch_seconds

    days = np.arange(*_OFFSET_TABLE_DATES, dtype="datetime64[D]").astype(np.int64) * int(SECONDS_PER_DAY)
    has_transition = np.diff(compute_offsets(days)) != 0
    lower_bounds = days[:-1][has_transition]
    upper_bounds = days[1:][has_transition]
    while (upper_bounds - lower_bounds > 1).any():  # bisect to the second
        middle = (lower_bounds + upper_bounds) // 2
        is_unchanged = compute_offsets(middle) == compute_offsets(lower_bounds)
        lower_bounds = np.where(is_unchanged, middle, lower_bounds)
        upper_bounds = np.where(is_unchanged, upper_bounds, middle)
    transitions = np.append(days[0], upper_bounds)
    indices = search_sorted(transitions, utc_seconds.where(utc_seconds.is_finite(), 0).floor().cast(np.int64))
    return utc_seconds + indices.index_into(compute_offsets(transitions), np.float64)
