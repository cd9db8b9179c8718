"""Locate the table among a file's raw rows: find the header, and skip titles, units, empty rows and totals."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.errors import InputError, format_values
from voting_mlflow.runtime.parsing import MISSING_VALUE_TOKENS, parse_level, parse_number, parse_timestamp
from voting_mlflow.runtime.schema import UNNAMED_PREFIX, deduplicate_names

HEADER_SAMPLE_ROW_COUNT = 200
CHUNK_ROW_COUNT = 100_000
MAX_COLUMN_COUNT = 20_000
MEMORY_FACTOR = 4  # the text, the parsed values and the features are in memory at once, in addition to the workers
_MAX_EXTRA_HEADER_ROW_COUNT = 3
_QUALTRICS_PREFIX = '{"ImportId":'  # starts each value of the last header row in a Qualtrics export
_TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt)\b\W*(?P<rest>.{0,20})", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How to sample a source that has more than `max_row_count` rows or, if that is None, does not fit in memory."""

    max_row_count: int | None = None
    max_bytes: int | None = None  # a lower limit than the memory's, which applies to a file of any format
    target: str | None = None
    group_column: str | None = None
    task: str | None = None
    seed: int = 0


@dataclass
class ReadContext:
    """The options for reading one file, followed by the properties and notes that the reader records."""

    header: bool | None = None
    sheet: str | None = None
    expected_names: Sequence[str] = ()  # names that the header should contain
    allows_missing_header: bool = False  # the model itself was trained on a file with no header
    encoding: str | None = None
    training_encoding: str | None = None  # of the model's training file, unless that was Unicode
    keep_empty_rows: bool = False  # so that predictions align with the input rows
    redact_values: bool = False  # the notes will be stored, so they must not quote values
    is_missing_token: Callable[[str], bool] = lambda value: False  # the trained model's missing-value tokens
    query: str | None = None
    table_version: int | None = None  # the reader of a Delta table replaces None with the latest version
    sampling: SamplingOptions | None = None  # without it, a table that does not fit in memory is rejected
    max_table_bytes: int = 0  # an Arrow source up to this size is read as one chunk
    max_sample_row_count: int | None = None  # set if the source was sampled; as `max_row_count` it repeats the sample
    source_row_count: int | None = None  # set if the source was sampled
    sample_indices: np.ndarray | None = None  # each sampled row's index in the source
    source_digest: str | None = None  # of all rows of a query that was sampled
    notes: list[str] = field(default_factory=list)
    is_text_source: bool = False
    delimiter: str | None = None
    code_page: str | None = None  # the encoding in which the file was read, unless that is Unicode
    index_names: tuple[str, ...] = ()  # the columns that were levels of a pandas index
    original_names: dict[str, str] = field(
        default_factory=dict
    )  # the raw form of each name whose whitespace was normalized
    duplicate_names: set[str] = field(default_factory=set)  # names that more than one column has

    def add_note(self, text: str) -> None:
        """Append `text` to the notes, unless it is a duplicate."""
        if text not in self.notes:
            self.notes.append(text)

    def format_values(self, values: Iterable[Any]) -> str:
        """Return `values` in parentheses for a note, or "" if redacted: a skipped row may contain personal data."""
        return "" if self.redact_values else f" ({format_values(values, 4)})"


def validate_column_count(column_count: int) -> None:
    if column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"The table has {column_count:,} columns, above the limit of {MAX_COLUMN_COUNT:,}. Remove unused columns."
        )


def find_header(sample: list[list[Any]], context: ReadContext) -> tuple[list[Any] | None, int]:
    """Return the header row (None if there is none) and the index of the first data row in `sample`."""
    rows = [[parse_level(value) for value in row] for row in sample]
    value_counts = [sum(value is not None for value in row) for row in rows]
    if not any(value_counts):
        raise InputError("The file is empty.")
    header_index = _find_row_with_names(context.expected_names, rows) if context.header is not False else None
    has_expected_names = header_index is not None
    if header_index is None:
        median_count = np.median([count for count in value_counts[-HEADER_SAMPLE_ROW_COUNT // 2 :] if count])
        header_index = next(index for index, count in enumerate(value_counts) if count > median_count / 2)
        while context.header is not False and (next_index := _find_wider_header(rows, value_counts, header_index)):
            header_index = next_index
    if any(value_counts[:header_index]):
        context.add_note(f"Title rows above the table were skipped: {sum(map(bool, value_counts[:header_index]))}.")
    first_row_index = (
        header_index if any(value_counts[:header_index]) else 0
    )  # leading empty rows are data if there is no header
    if context.header is False:
        return None, first_row_index
    if context.header is None and not has_expected_names and _is_data_row(rows[header_index], rows[header_index + 1 :]):
        if context.allows_missing_header:
            return None, first_row_index
        raise InputError(
            f"Detected no header: the file's first row is {format_values(sample[header_index], 5)}. "
            "Pass --no-header (header=false) and name columns by position from 0, or --header true if these are names."
        )
    if extra_row_count := _count_extra_header_rows(rows[header_index + 1 :], context.is_missing_token):
        context.add_note(
            f"Rows under the header{context.format_values(filter(None, rows[header_index + 1]))} were skipped "
            f"as units or descriptions: {extra_row_count}."
        )
    return sample[header_index], header_index + 1 + extra_row_count


def extract_tables(
    chunks: Iterator[pd.DataFrame], header: list[Any] | None, context: ReadContext
) -> Iterator[pd.DataFrame]:
    """Yield `chunks` with named columns, and without empty rows, repeated headers and a final row of totals."""
    pending_chunk = None
    for chunk in chunks:
        chunk.columns = (
            build_column_names(header, chunk.shape[1], context) if header else [str(index) for index in chunk.columns]
        )
        chunk = _drop_non_data_rows(chunk, header, context)
        if pending_chunk is not None and len(chunk):
            yield pending_chunk
        if pending_chunk is None or len(chunk):
            pending_chunk = chunk
    if pending_chunk is None:
        raise InputError("The file has a header but no rows.")
    yield _drop_totals_row(pending_chunk, context)


def build_column_names(header: Sequence[Any], column_count: int, context: ReadContext) -> list[str]:
    """Return `column_count` unique, nonempty names, and record the changed ones in `context`."""
    values = [*header[:column_count], *[None] * (column_count - len(header))]
    texts = [value if isinstance(value, str) else parse_level(value) or "" for value in values]
    base_names = [deduplicate_names([text])[0] or f"{UNNAMED_PREFIX}{index}" for index, text in enumerate(texts)]
    names = deduplicate_names(base_names)
    context.original_names = {
        name: text
        for name, base_name, text in zip(names, base_names, texts, strict=True)
        if text.strip() and text != name == base_name
    }
    if renamed_duplicates := [name for name, base_name in zip(names, base_names, strict=True) if name != base_name]:
        context.duplicate_names = {
            base_name for name, base_name in zip(names, base_names, strict=True) if name != base_name
        }
        context.add_note(
            f"Some column names occur more than once. Duplicates are read as {format_values(renamed_duplicates, 6)}."
        )
    return names


def is_blank(values: pd.Series) -> np.ndarray:
    """Return a mask of the values that are null or contain only whitespace."""
    if isinstance(values.dtype, pd.StringDtype):
        return (values.isna() | (values == "") | values.str.isspace()).to_numpy(dtype=bool, na_value=True)
    if values.dtype == object:
        return values.isna().to_numpy() | np.array(
            [isinstance(value, str) and not value.strip() for value in values], bool
        )
    return values.isna().to_numpy()


def _find_row_with_names(expected_names: Sequence[str], rows: list[list[str | None]]) -> int | None:
    """Return the index of the only row that contains most of `expected_names`, ignoring numeric names, or None."""
    folded_names = {name.casefold() for name in expected_names if not _is_number_or_date(name)}
    folded_rows = [{" ".join(value.casefold().split()) for value in row if value} for row in rows[:30]]
    matching_indices = [
        index
        for index, row in enumerate(folded_rows)
        if folded_names and len(folded_names & row) > len(folded_names) / 2 and len(row) > 1
    ]
    return matching_indices[0] if len(matching_indices) == 1 else None


def _find_wider_header(rows: list[list[str | None]], value_counts: list[int], header_index: int) -> int | None:
    """Return the index of a following row that has more values than the header candidate, all of them text."""
    for row_index in range(header_index + 1, min(header_index + 8, len(rows))):
        if value_counts[row_index] > value_counts[header_index] + (rows[header_index][0] is None) and not any(
            map(_is_number_or_date, rows[row_index])
        ):
            return row_index
    return None


def _is_data_row(candidate_row: list[str | None], rows: list[list[str | None]]) -> bool:
    if [value for value in candidate_row if value][:3] == ["0", "1", "2"][: len(candidate_row)]:
        return False
    matches_column = False
    for column_index, value in enumerate(candidate_row):
        column_values = [row[column_index] for row in rows if column_index < len(row) and row[column_index]]
        if value is None or not column_values:
            continue
        if sum(map(_is_number_or_date, column_values)) > 0.9 * len(column_values):
            if not _is_number_or_date(value):
                return False
            matches_column = True
        elif value not in column_values and len(set(column_values)) < len(column_values) / 10:
            return False
        else:
            matches_column = matches_column or column_values.count(value) > max(1, len(column_values) / 10)
    return matches_column


def _count_extra_header_rows(rows: list[list[str | None]], is_missing_token: Callable[[str], bool]) -> int:
    """Return the number of leading `rows` that describe the columns, as units or a survey's questions do."""
    for header_row_count in range(min(_MAX_EXTRA_HEADER_ROW_COUNT, len(rows)), 0, -1):
        if any((value or "").startswith(_QUALTRICS_PREFIX) for value in rows[header_row_count - 1]):
            return header_row_count
    for header_row_count in range(1, _MAX_EXTRA_HEADER_ROW_COUNT + 1):
        header_rows = rows[:header_row_count]
        if header_row_count > 1 and any(_is_number_or_date(value) for row in header_rows for value in row):
            break
        if header_rows and all(_is_unit_row([row, *rows[header_row_count:]], is_missing_token) for row in header_rows):
            return header_row_count
    return 0


def _is_unit_row(rows: list[list[str | None]], is_missing_token: Callable[[str], bool]) -> bool:
    """Return whether the first row has words, or no value, in every column where the other rows are numeric."""
    if len(rows) < 5:
        return False
    if set(rows[0]) - {None} == {"-"}:  # a dash denotes "no unit"
        return True
    for column_index, value in enumerate(rows[0]):
        is_word = value and value.lower() not in MISSING_VALUE_TOKENS and not _is_number_or_date(value)
        if is_word and any(row[column_index : column_index + 1] == [value] for row in rows[1:]):
            return False  # a value that recurs is a category, not a unit
    numeric_column_labels = [
        value or ""
        for column_index, value in enumerate(rows[0])
        if any(column_values := [row[column_index] for row in rows[1:30] if column_index < len(row)])
        and all(map(_is_number_or_date, filter(None, column_values)))
    ]
    words = [value for value in numeric_column_labels if value.lower() not in MISSING_VALUE_TOKENS]
    return not any(map(_is_number_or_date, words)) and sum(not is_missing_token(word) for word in words) >= min(
        2, len(numeric_column_labels) or 1
    )


def _parse_number_or_date(value: str | None) -> float | None:
    for parse in (
        lambda: parse_number(value, ".", True),
        lambda: parse_number(value, ",", True),
        lambda: parse_timestamp(value, "dmy"),
        lambda: parse_timestamp(value, "mdy"),
    ):
        with suppress(ValueError, OverflowError):
            return parse()
    return None


def _is_number_or_date(value: str | None) -> bool:
    return value is not None and _parse_number_or_date(value) is not None


def _drop_non_data_rows(chunk: pd.DataFrame, header: list[Any] | None, context: ReadContext) -> pd.DataFrame:
    # Each column narrows the candidate rows, so for a typical table only one or two columns are scanned.
    def find_matching_rows(predicate: Callable[[pd.Series, int], Any], column_indices: range) -> np.ndarray:
        row_indices = None
        for index in column_indices:
            match_indices = np.flatnonzero(
                predicate(chunk.iloc[:, index] if row_indices is None else chunk.iloc[row_indices, index], index)
            )
            row_indices = match_indices if row_indices is None else row_indices[match_indices]
            if not len(row_indices):
                break
        return np.empty(0, dtype=np.intp) if row_indices is None else row_indices

    empty_indices = find_matching_rows(lambda values, _: is_blank(values), range(chunk.shape[1]))
    dropped_indices = empty_indices[:0] if context.keep_empty_rows else empty_indices
    if len(dropped_indices) and dropped_indices[0] < len(chunk) - len(dropped_indices):
        context.add_note("Empty rows inside the table were skipped, so row numbers exclude them.")
    if len(empty_indices) > len(dropped_indices):
        context.add_note("Rows with no values were scored too, so that the output aligns with the input.")
    if header:
        names = [str(value).strip() for value in header[: chunk.shape[1]]]
        header_indices = find_matching_rows(
            lambda values, index: values.astype("str").str.strip() == names[index], range(len(names))
        )
        if len(header_indices := np.setdiff1d(header_indices, empty_indices)):
            context.add_note("The header is repeated in the file. The tables were concatenated.")
            title_indices = find_matching_rows(lambda values, _: is_blank(values), range(1, chunk.shape[1]))
            dropped_indices = np.concatenate(
                [dropped_indices, header_indices, np.intersect1d(header_indices - 1, title_indices)]
            )
    return chunk.drop(index=chunk.index[dropped_indices]).reset_index(drop=True) if len(dropped_indices) else chunk


def _drop_totals_row(chunk: pd.DataFrame, context: ReadContext) -> pd.DataFrame:
    if len(chunk) < 3:
        return chunk
    column_index, label = next(
        (index, value)
        for index, value in enumerate(map(parse_level, chunk.iloc[-1]))
        if value or index + 1 == chunk.shape[1]
    )
    label_match = _TOTAL_LABEL.fullmatch(label or "")
    if label_match and (chunk.iloc[:, column_index] == chunk.iloc[-1, column_index]).sum() == 1:
        value_columns = chunk.iloc[-HEADER_SAMPLE_ROW_COUNT:, column_index + 1 :]
        is_numeric_row = all(
            value is None or _is_number_or_date(value) for value in map(parse_level, value_columns.iloc[-1])
        )
        # A longer label may be a name, such as Total Recall.
        if is_numeric_row and (
            not label_match["rest"] or any(_ends_with_sum(values) for _, values in value_columns.items())
        ):
            context.add_note(f"The last row{context.format_values([label])} contains totals and was skipped.")
            return chunk.iloc[:-1]
    return chunk


def _ends_with_sum(values: pd.Series) -> bool:
    """Return whether the last value is a total. It may exceed the sum, because `values` is only the column's tail."""
    *addends, total = np.nan_to_num([_parse_number_or_date(parse_level(value)) or 0.0 for value in values])
    return total >= 0.99 * sum(addends) > max(addends)
