"""Read one sheet of an Excel or OpenDocument workbook."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import pandas as pd
import python_calamine

from voting_mlflow.errors import InputError, build_unknown_name_error, format_values, quote_value
from voting_mlflow.io.layout import (
    HEADER_SAMPLE_ROW_COUNT,
    ReadContext,
    extract_tables,
    find_header,
    validate_column_count,
)
from voting_mlflow.io.streams import ZIP_MAGIC, read_magic_bytes, validate_decompressed_size
from voting_mlflow.runtime.parsing import Percentage

_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_NONEMPTY_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d+)"[^>/]*>\s*<(?:\w+:)?(?:v|is|f)\b')
_FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]')  # a % in a literal does not scale the value
_BUILT_IN_PERCENT_FORMATS = {"9": "0%", "10": "0.00%"}
_MAX_EMPTY_CELL_COUNT = 5_000_000
_MAX_SCANNED_SHEET_BYTES = 2**24


def is_workbook(path: Path) -> bool:
    """Return whether the file's content is that of an .xls, .xlsx or .ods workbook."""
    if not read_magic_bytes(path).startswith(ZIP_MAGIC):
        return read_magic_bytes(path).startswith(_XLS_MAGIC)
    with zipfile.ZipFile(path) as archive:
        return not {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist())


def read_workbook(path: Path, context: ReadContext) -> Iterator[pd.DataFrame]:
    """Read `context.sheet`, or by default the sheet whose first rows contain the most expected column names."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            validate_decompressed_size(sum(entry.file_size for entry in archive.infolist()), path)
            for name, entry in _get_sheet_entries(archive).items():
                if context.sheet in (None, name) and entry.file_size < _MAX_SCANNED_SHEET_BYTES:
                    _validate_sheet_extent(name, archive.read(entry))
    with python_calamine.CalamineWorkbook.from_path(path) as workbook:
        sheet_names = workbook.sheet_names
        if not sheet_names:
            raise InputError("The workbook has no sheet. Save it again.")
        if context.sheet is not None and context.sheet not in sheet_names:
            raise build_unknown_name_error("sheet", context.sheet, sheet_names)
        expected_names = {name.casefold() for name in context.expected_names}

        def score_sheet(name: str) -> tuple[int, bool]:
            head_rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=10)
            return len(expected_names & {str(cell).strip().casefold() for row in head_rows for cell in row}), bool(
                head_rows
            )

        sheet_name = context.sheet or sheet_names[0]
        if context.sheet is None and len(sheet_names) > 1:
            sheet_name = max(sheet_names, key=score_sheet)
            context.add_note(
                f"Read the sheet {quote_value(sheet_name)}. Pass --sheet to choose among {format_values(sheet_names)}."
            )
        try:
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
            merged_ranges = sheet.merged_cell_ranges
        except python_calamine.MergedCellsNotSupported:  # OpenDocument
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
            merged_ranges = []
        rows: list[list[Any]] = sheet.to_python()
    row_offset, column_offset = sheet.start or (0, 0)
    for row_index, column_index in _find_percent_cells(path, sheet_name):
        is_in_range = 0 <= row_index - row_offset < len(rows) and 0 <= column_index - column_offset < sheet.width
        if is_in_range and type(value := rows[row_index - row_offset][column_index - column_offset]) in (int, float):
            rows[row_index - row_offset][column_index - column_offset] = Percentage(value)
    validate_column_count(len(rows[0]) if rows else 0)
    context.is_text_source = True
    header, first_row_index = find_header(rows[:HEADER_SAMPLE_ROW_COUNT], context)
    # A vertically merged cell, such as the outer level of a pandas index, stores its value in its first row only.
    for (start_row, column_index), (end_row, _) in merged_ranges:
        if first_row_index <= start_row - row_offset < len(rows) and 0 <= column_index - column_offset < sheet.width:
            for row in rows[start_row - row_offset + 1 : end_row - row_offset + 1]:
                row[column_index - column_offset] = rows[start_row - row_offset][column_index - column_offset]
    return extract_tables(
        iter([pd.DataFrame(rows[first_row_index:], dtype=object)] if rows[first_row_index:] else []), header, context
    )


def _find_percent_cells(path: Path, sheet_name: str) -> Iterator[tuple[int, int]]:
    """Yield the row and column index of each number in a percent format, which calamine does not report."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        entry = _get_sheet_entries(archive).get(sheet_name)
        if entry is None or "xl/styles.xml" not in archive.namelist():
            return
        styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
        format_codes = _BUILT_IN_PERCENT_FORMATS | {
            element.get("numFmtId", ""): element.get("formatCode", "") for element in styles.iterfind("{*}numFmts/*")
        }
        style_ids = [
            b"%d" % index
            for index, style in enumerate(styles.iterfind("{*}cellXfs/*"))
            if "%" in _FORMAT_LITERAL.sub("", format_codes.get(style.get("numFmtId", ""), ""))
        ]
        if style_ids:
            pattern = rb'<(?:\w+:)?c (?=[^>]*\bs="(?:%b)")[^>]*\br="([A-Z]+)(\d+)"[^>/]*>' % b"|".join(style_ids)
            for letters, row_number in re.findall(pattern, archive.read(entry)):
                yield int(row_number) - 1, _parse_column_letters(letters) - 1


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _get_sheet_entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the archive entry of each sheet by name, or an empty dict if the file is not .xlsx."""
    part_names = ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
    if not set(part_names) <= set(archive.namelist()):
        return {}
    workbook, relationships = (ElementTree.fromstring(archive.read(part_name)) for part_name in part_names)
    entries = {f"/{entry.filename}": entry for entry in archive.infolist()}
    entries_by_id = {
        relationship.get("Id"): entries.get(str(PurePosixPath("/xl", relationship.get("Target", ""))))
        for relationship in relationships
    }
    return {
        sheet.get("name", ""): entry
        for sheet in workbook.iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id") and (entry := entries_by_id.get(value))
    }


def _validate_sheet_extent(sheet_name: str, xml: bytes) -> None:
    """Reject a large sparse sheet, because calamine allocates every cell up to the last row and column."""
    if not (cells := _NONEMPTY_CELL.findall(xml)):
        return
    rightmost_cell = max(cells, key=lambda cell: (len(cell[0]), cell[0]))
    if _parse_column_letters(rightmost_cell[0]) * int(cells[-1][1]) - len(cells) > _MAX_EMPTY_CELL_COUNT:
        cell_references = format_values({b"".join(cell).decode(): None for cell in (cells[-1], rightmost_cell)})
        raise InputError(
            f"The sheet {quote_value(sheet_name)} is almost empty, but extends to {cell_references}. "
            "Delete the cells outside the table, or choose another sheet."
        )
