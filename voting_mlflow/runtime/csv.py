"""The CSV tokenizer and field count check that files and REST requests share."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.runtime.parsing import MAX_FIELD_LENGTH


def create_csv_reader(lines: Iterable[str], delimiter: str = ",", *, strict: bool = False) -> Any:
    """Return a `csv.reader` that skips spaces after a delimiter.

    Its field size limit exceeds `MAX_FIELD_LENGTH`, so that callers can report the location of an oversized field.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_FIELD_LENGTH))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def build_field_count_error(line_number: int, row: Sequence[str], column_count: int, delimiter: str) -> InputError:
    """Return the error for a `row` that does not have `column_count` fields."""
    return InputError(
        f"Line {line_number} has {len(row)} fields, but the table has {column_count} columns: "
        f"{quote_value(delimiter.join(row))}. Correct that line; a field that contains {delimiter!r} must be quoted."
    )


def parse_csv_text(text: str) -> pd.DataFrame:
    """Return comma-separated `text` as a DataFrame of strings. The first non-blank line is the header."""
    lines = list(io.StringIO(text.removeprefix("\ufeff"), newline=""))
    reader = create_csv_reader(lines)
    try:
        (_, header), *numbered_rows = ((reader.line_num, row) for row in reader if lines[reader.line_num - 1].strip())
    except csv.Error as error:
        raise InputError(f"Cannot parse line {reader.line_num} of the CSV: {error}.") from None
    for line_number, row in numbered_rows:
        if len(row) != len(header):
            raise build_field_count_error(line_number, row, len(header), ",")
    return pd.DataFrame([row for _, row in numbered_rows], columns=header, dtype="str")
