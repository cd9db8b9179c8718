"""Read delimited text files into DataFrames of strings. Type inference is left to the `data` package."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat, tee
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.io.layout import (
    CHUNK_ROW_COUNT,
    HEADER_SAMPLE_ROW_COUNT,
    ReadContext,
    extract_tables,
    find_header,
    validate_column_count,
)
from voting_mlflow.io.streams import BLOCK_BYTES, UTF_8, detect_encoding, is_compressed, open_binary, open_text
from voting_mlflow.runtime.csv import build_field_count_error, create_csv_reader
from voting_mlflow.runtime.parsing import MAX_FIELD_LENGTH

_QUOTE_BYTE = ord('"')
_DELIMITERS = "\t;|,"  # a tie selects the first, because commas next to another delimiter are decimal separators
_MAX_ADJACENT_FOOTNOTE_COUNT = 5
_ARFF_HEADER = re.compile(r"(?:\s*+%.*+)*+\s*+@relation\s", re.IGNORECASE)
_UNQUOTED_TAB = re.compile(r'\t(?=(?:[^"]*+"[^"]*+")*+[^"]*+$)')
_QUOTED_FIELD = re.compile(rf'(?<![^{_DELIMITERS}\r\n])"(?:[^"]++|"")*+"(?![^{_DELIMITERS}\r\n])')
_SPACE_SEPARATED_NUMBERS = re.compile(r"\d {2,}[-+.]?\d|\d\.\d+ -?\d|\d -?\d+\.\d|(?:^|\t) *(?:-?\d\d? ){2}-?\d")
_SAMPLE_CHARACTER_COUNT = 4 * MAX_FIELD_LENGTH
_TEXT_DTYPE = pd.StringDtype("pyarrow", na_value=float("nan"))


@dataclass(frozen=True)
class _FileLayout:
    path: Path
    encoding: str
    delimiter: str
    has_padding: bool  # as in `a, "b"` or in space-aligned columns, which only the csv module can parse
    skipped_line_count: int
    column_count: int
    header: list[str] | None

    @cached_property
    def is_quoting_valid(self) -> bool:
        return _has_valid_quoting(self.path, self.encoding, self.delimiter)


def read_delimited(path: Path, context: ReadContext, load_all: bool) -> Iterator[pd.DataFrame]:
    """Detect the encoding, delimiter and header, and return an iterator of chunks with named columns."""
    encoding = detect_encoding(path, context)
    head_lines = _read_head_lines(path, encoding)
    delimiter = _detect_delimiter(head_lines, context)
    sample, line_offsets = _parse_head_rows(head_lines, delimiter)
    for line_offset, row in zip(line_offsets, sample, strict=False):
        _validate_field_lengths(line_offset + 1, row)
    validate_column_count(max(map(len, sample), default=0))
    context.is_text_source = True
    context.delimiter = delimiter
    header, first_row_index = find_header(sample, context)
    field_counts = Counter(len(row) for row in sample[first_row_index:] if any(row))
    column_count = max(field_counts, key=lambda field_count: (field_counts[field_count], field_count), default=0)
    if header:
        named_column_count = max((index for index, field in enumerate(header, 1) if field.strip()), default=0)
        if column_count == len(header) + 1 and all(
            row[-1] for row in sample[first_row_index:] if len(row) == column_count
        ):
            header = _add_row_name_column(header, sample[first_row_index:])
        column_count = max(column_count, named_column_count)
    has_padding = delimiter == " " or _has_padded_quotes(head_lines, delimiter)
    layout = _FileLayout(path, encoding, delimiter, has_padding, line_offsets[first_row_index], column_count, header)
    return extract_tables(_read_raw_chunks(layout, load_all, context), header, context)


def _read_head_lines(path: Path, encoding: str) -> list[str]:
    with open_text(path, encoding) as file:
        text = file.read(_SAMPLE_CHARACTER_COUNT)
    if "\0" in text:
        raise InputError("The file contains NUL bytes, or is not text. Save it as CSV in UTF-8, or pass --encoding.")
    if _ARFF_HEADER.match(text):
        raise InputError("The ARFF format is not supported. Convert the file to CSV or Parquet.")
    lines = list(islice(io.StringIO(text, newline=""), 20 * HEADER_SAMPLE_ROW_COUNT))
    return lines[:-1] if len(text) == _SAMPLE_CHARACTER_COUNT and len(lines) > 2 else lines  # may be truncated


def _detect_delimiter(head_lines: list[str], context: ReadContext) -> str:
    # Quoted fields are emptied, because each line of a multiline field would count as a row for another delimiter.
    head_lines = list(io.StringIO(_QUOTED_FIELD.sub('""', "".join(head_lines)), newline=""))
    scores = {
        delimiter: _count_consistent_rows(_parse_head_rows(head_lines, delimiter)[0]) for delimiter in _DELIMITERS + " "
    }
    lines = [line.strip() for line in head_lines[:HEADER_SAMPLE_ROW_COUNT] if line.strip()]
    if _are_tabs_padding(lines):
        scores["\t"] = 0
    best_delimiter = max(_DELIMITERS, key=scores.__getitem__)
    # Values and titles contain spaces too, so a space is the delimiter only if nearly all lines agree.
    has_other_delimiter = scores[best_delimiter] > len(lines) / 2 and (
        best_delimiter != "," or re.search(r"\D,|,\D", "\n".join(lines))
    )
    is_one_column = bool(lines) and lines[0].casefold() in map(str.casefold, context.expected_names)
    is_aligned = scores[" "] > max(scores[best_delimiter], 0.9 * len(lines) - 1, 1)
    return " " if is_aligned and not has_other_delimiter and not is_one_column else best_delimiter


def _are_tabs_padding(lines: list[str]) -> bool:
    """Return whether the lines with tabs also have space-separated numbers, and all have the same field count."""
    tabbed_lines = [line for line in lines if "\t" in line]
    match_count = sum(bool(_SPACE_SEPARATED_NUMBERS.search(line)) for line in tabbed_lines)
    return match_count >= len(tabbed_lines) / 2 and len({len(row) for row in _create_reader(tabbed_lines, " ")}) == 1


def _create_reader(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    stripped_lines = (_UNQUOTED_TAB.sub(" ", line.strip()) + "\n" for line in lines) if delimiter == " " else lines
    return create_csv_reader(stripped_lines, delimiter, strict=strict)


def _has_padded_quotes(head_lines: list[str], delimiter: str) -> bool:
    rows = islice(csv.reader(head_lines, delimiter=delimiter), 20 * HEADER_SAMPLE_ROW_COUNT)
    return f'{delimiter} "' in "".join(head_lines) and any(
        field.startswith(" ") and field.lstrip(" ").startswith('"') for row in rows for field in row
    )


def _validate_field_lengths(line_number: int, row: list[str]) -> None:
    if max(map(len, row), default=0) > MAX_FIELD_LENGTH:
        raise _build_field_length_error(line_number)


def _build_field_length_error(line_number: int) -> InputError:
    return InputError(
        f"Line {line_number} has a field above the limit of {MAX_FIELD_LENGTH:,} characters, or a quote that is "
        "never closed. Shorten the field or close the quote."
    )


def _add_row_name_column(header: list[str], rows: list[list[str]]) -> list[str]:
    """Return `header` with an empty first name, because R's `write.table` omits that of the row names."""
    if len({row[0] for row in rows if row}) < sum(map(bool, rows)):
        raise InputError(
            f"The header has {len(header)} names, but the rows have one more field. Add the missing column name."
        )
    return ["", *header]


def _parse_head_rows(head_lines: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    """Return the first rows, and the number of lines before each row."""
    reader = _create_reader(head_lines, delimiter)
    rows = []
    line_offsets = [0]
    for row in islice(reader, HEADER_SAMPLE_ROW_COUNT):
        rows.append(row)
        line_offsets.append(reader.line_num)
    return rows, line_offsets


def _count_consistent_rows(rows: list[list[str]]) -> int:
    """Return the number of rows with the most frequent field count above 1."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _read_raw_chunks(layout: _FileLayout, load_all: bool, context: ReadContext) -> Iterator[pd.DataFrame]:
    """Yield chunks from Arrow, which is ten times as fast, and fall back to `csv`, which can locate a malformed row."""
    yielded_row_count = 0
    has_blank_rows = layout.column_count == 1 and context.keep_empty_rows  # Arrow skips blank lines
    if layout.column_count and not layout.has_padding and not has_blank_rows:
        try:
            for chunk in _read_arrow_chunks(layout, load_all):
                yielded_row_count += len(chunk)
                yield chunk
            return
        except pa.ArrowInvalid, UnicodeError:
            pass
    rows = islice(_read_validated_rows(layout, context), yielded_row_count, None)
    while chunk_rows := list(islice(rows, CHUNK_ROW_COUNT)):
        yield pd.DataFrame(chunk_rows, dtype=_TEXT_DTYPE)


def _read_arrow_chunks(layout: _FileLayout, load_all: bool) -> Iterator[pd.DataFrame]:
    names = [str(index) for index in range(layout.column_count)]
    encoding = "utf8" if layout.encoding == UTF_8 else layout.encoding  # Arrow skips the byte order mark
    # Each column of each block has a fixed cost, so a wide table uses larger blocks.
    block_size = int(np.clip(32_000 * layout.column_count, 4 * MAX_FIELD_LENGTH, 64 * MAX_FIELD_LENGTH))
    options = {
        "read_options": pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=layout.skipped_line_count, encoding=encoding, block_size=block_size
        ),
        "parse_options": pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        "convert_options": pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        "memory_pool": pa.system_memory_pool(),  # the default pool's huge pages cost more than the parsing
    }
    with open_binary(layout.path) as file:
        for batch in (
            [pyarrow.csv.read_csv(pa.memory_map(str(layout.path)), **options)]  # only read_csv uses every core
            if load_all and not is_compressed(layout.path)
            else map(pa.table, pyarrow.csv.open_csv(file, **options))
        ):
            for fields in batch.columns:
                _validate_arrow_column(fields, layout)
            yield batch.to_pandas(types_mapper=lambda _: _TEXT_DTYPE)


def _validate_arrow_column(fields: pa.ChunkedArray, layout: _FileLayout) -> None:
    """Raise `ArrowInvalid` if the column must be parsed again by the `csv` module."""
    buffers = [np.frombuffer(array.buffers()[2] or b"", np.uint8) for array in fields.chunks]
    if (
        max(map(len, buffers), default=0) > MAX_FIELD_LENGTH
        and pc.max(pc.binary_length(fields)).as_py() > MAX_FIELD_LENGTH
    ):
        raise pa.ArrowInvalid("a field may exceed MAX_FIELD_LENGTH")
    for array, buffer in zip(fields.chunks, buffers, strict=True):
        if (buffer == ord("\n")).any() or (buffer == ord("\r")).any():
            if not layout.is_quoting_valid:
                raise pa.ArrowInvalid("an unbalanced quote may have merged rows")
            multiline_fields = array.filter(pc.match_substring(array, "\n"))[:HEADER_SAMPLE_ROW_COUNT].to_pylist()
            if multiline_fields and _has_embedded_rows(multiline_fields, layout.delimiter, layout.column_count):
                raise InputError(
                    f"The quoted field {quote_value(multiline_fields[0])} spans lines that have the delimiters of "
                    "complete rows. If they are rows, remove the quotes. Otherwise, save the table as Parquet."
                )
            return


def _read_numbered_rows(layout: _FileLayout) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's last line, and the row."""
    with open_text(layout.path, layout.encoding) as file:
        lines, raw_lines = tee(islice(file, layout.skipped_line_count, None))
        reader = _create_reader(lines, layout.delimiter)
        line_number = layout.skipped_line_count
        try:
            for row in reader:
                row_lines = list(islice(raw_lines, layout.skipped_line_count + reader.line_num - line_number))
                if len(row_lines) > 1 and _has_unbalanced_quote(row_lines, layout):
                    raise InputError(
                        f"Line {line_number + 1} opens a quote that is never closed in its row. Close or remove it."
                    )
                _validate_field_lengths(line_number + 1, row)
                line_number += len(row_lines)
                yield line_number, row
        except csv.Error:
            raise _build_field_length_error(line_number + 1) from None


def _read_validated_rows(layout: _FileLayout, context: ReadContext) -> Iterator[list[str]]:
    single_field_rows: list[tuple[int, list[str]]] = []
    follows_blank_line = False
    empty_row_count = 0  # deferred, because empty rows above a title or footnote are not rows of the table
    blank_line_count = 0
    for line_number, row in _read_numbered_rows(layout):
        nonempty_fields = [field for field in row if field.strip()]
        follows_blank_line = (
            follows_blank_line if single_field_rows or (len(row) == 1 and nonempty_fields) else not nonempty_fields
        )
        if not nonempty_fields:
            is_row = len(row) > 1 or len(row) == layout.column_count
            empty_row_count += is_row and not single_field_rows
            blank_line_count += not is_row and layout.column_count == 1  # a missing value, unless at the end
        elif len(row) == 1 < layout.column_count:
            # A single field is a title or a footnote, unless more rows of the same table follow.
            single_field_rows.append((line_number, row))
            empty_row_count = 0
        elif len(row) < layout.column_count or any(map(str.strip, row[layout.column_count :])):
            raise build_field_count_error(line_number, row, layout.column_count, layout.delimiter)
        else:
            if single_field_rows and nonempty_fields != [field for field in layout.header or () if field.strip()]:
                raise build_field_count_error(*single_field_rows[0], layout.column_count, layout.delimiter)
            single_field_rows = []
            yield from repeat([""] * layout.column_count, empty_row_count + blank_line_count)
            empty_row_count = 0
            blank_line_count = 0
            yield row[: layout.column_count]
    yield from repeat([""] * layout.column_count, empty_row_count)
    if single_field_rows:
        _validate_footnotes(single_field_rows, follows_blank_line, layout)
        context.add_note(
            f"Footnotes were skipped: {len(single_field_rows)}, from line {single_field_rows[0][0]}"
            f"{context.format_values(single_field_rows[0][1])} on."
        )


def _validate_footnotes(
    numbered_rows: list[tuple[int, list[str]]], follows_blank_line: bool, layout: _FileLayout
) -> None:
    """Raise `InputError` if the trailing single-field rows may be truncated rows, or rows with another delimiter."""
    for line_number, row in numbered_rows:
        if any(
            row[0].count(delimiter) == layout.column_count - 1
            for delimiter in _DELIMITERS
            if delimiter != layout.delimiter
        ):
            raise build_field_count_error(line_number, row, layout.column_count, layout.delimiter)
    if not any(map(str.isalpha, numbered_rows[0][1][0])) or (
        len(numbered_rows) > _MAX_ADJACENT_FOOTNOTE_COUNT and not follows_blank_line
    ):
        raise build_field_count_error(*numbered_rows[0], layout.column_count, layout.delimiter)


def _has_unbalanced_quote(lines: list[str], layout: _FileLayout) -> bool:
    try:
        next(_create_reader(lines, layout.delimiter, strict=True))
    except csv.Error:
        return True
    return False


def _has_valid_quoting(path: Path, encoding: str, delimiter: str) -> bool:
    """Return whether every quote opens a field, closes one, or is an escaped quote inside one.

    Arrow continues after an unbalanced quote, and merges the following rows into one field.
    """
    is_boundary = np.zeros(256, dtype=bool)
    is_boundary[list(f'{delimiter}"\r\n'.encode())] = True
    quote_parity = 0
    for block in _read_line_blocks(path, encoding):
        block_bytes = np.frombuffer(b"\n%b\n" % block, np.uint8)
        quote_offsets = np.flatnonzero(block_bytes == _QUOTE_BYTE)
        if not (
            is_boundary[block_bytes[quote_offsets[quote_parity::2] - 1]].all()
            and is_boundary[block_bytes[quote_offsets[1 - quote_parity :: 2] + 1]].all()
        ):
            return False
        quote_parity = (quote_parity + len(quote_offsets)) % 2
    return not quote_parity


def _has_embedded_rows(fields: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether each multiline field contains exactly the delimiters of as many rows as it has line breaks."""
    return column_count > 2 and all(
        field.count(delimiter) == field.count("\n") * (column_count - 1) for field in fields
    )


def _read_line_blocks(path: Path, encoding: str) -> Iterator[bytes]:
    with open_binary(path) if encoding == UTF_8 else open_text(path, encoding) as file:
        while block := file.read(BLOCK_BYTES) + file.readline():
            yield block.removeprefix(b"\xef\xbb\xbf") if isinstance(block, bytes) else block.encode()
