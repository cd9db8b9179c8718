"""Write a stream of DataFrames to one file, atomically."""

import csv
import gzip
import json
import math
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from voting_mlflow.errors import InputError

# A spreadsheet evaluates text with one of these prefixes. Signed numbers and labels such as "-" need no escaping.
_FORMULA_PATTERN = r"\s*[-+=@]"
_LITERAL_PATTERN = r"\s*(?:[-+][0-9 .,]*(?:[0-9][eE][-+]?[0-9]+)?%?|[-+]+|[=@])"


def validate_output_path(path: Path) -> None:
    """Raise `InputError` unless `path` is writable and has the extension of a supported format."""
    if _get_format_extension(path) not in (".csv", ".tsv", ".jsonl", ".parquet"):
        raise InputError(f"The output {path.name!r} must end in .csv, .tsv, .jsonl or .parquet.")
    if not path.resolve().parent.is_dir() or path.is_dir():
        raise InputError(f"{path} cannot be written: its parent directory does not exist, or it is a directory.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Write to another file.")


def write_table(chunks: Iterator[pd.DataFrame], path: Path, notes: list[str]) -> int:
    """Write `chunks` in the format of the path's extension, append to `notes`, and return the row count."""
    extension = _get_format_extension(path)
    row_counts: list[int] = []

    def count_rows(chunk: pd.DataFrame) -> pd.DataFrame:
        row_counts.append(len(chunk))
        return chunk

    chunks = map(count_rows, chunks)

    with _open_atomically(path.resolve()) as raw_file:
        file: Any = gzip.GzipFile("", "wb", fileobj=raw_file) if path.suffix.lower() == ".gz" else raw_file
        with file:
            if extension == ".parquet":
                _write_parquet(chunks, file)
            elif extension == ".jsonl":
                for chunk in chunks:
                    is_valid = chunk.notna() & ~chunk.isin([math.inf, -math.inf])  # JSON has no infinity
                    records = chunk.astype(object).where(is_valid, None).to_dict("records")
                    file.write("".join(json.dumps(record, default=str) + "\n" for record in records).encode())
            else:
                for chunk_index, chunk in enumerate(chunks):
                    escaped_chunk = _escape_formulas(chunk, notes)
                    escaped_chunk.to_csv(
                        file,
                        sep="," if extension == ".csv" else "\t",
                        header=not chunk_index,
                        index=False,
                        quoting=_select_quoting(escaped_chunk),
                    )
    return sum(row_counts)


def _get_format_extension(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() == ".gz" else path).suffix.lower()


@contextmanager
def _open_atomically(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success, preserving its mode, owner and hard links."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    previous_stat = path.stat() if path.exists() else None
    try:
        temporary_path.touch(0o600 if previous_stat else 0o666, exist_ok=False)
        with temporary_path.open("wb") as file:
            yield file
        if previous_stat and (previous_stat.st_nlink > 1 or not stat.S_ISREG(previous_stat.st_mode)):
            with temporary_path.open("rb") as source, path.open("wb") as destination:
                shutil.copyfileobj(source, destination)
            return
        if previous_stat:
            for owner in ((-1, previous_stat.st_gid), (previous_stat.st_uid, -1)):
                with suppress(PermissionError, AttributeError):  # needs privileges, and is missing on Windows
                    os.chown(temporary_path, *owner)
            temporary_path.chmod(stat.S_IMODE(previous_stat.st_mode))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_parquet(chunks: Iterator[pd.DataFrame], file: IO[bytes]) -> None:
    def convert_to_arrow(chunk: pd.DataFrame) -> pa.Table:
        object_columns = [name for name in chunk if chunk[name].dtype == object]
        return pa.Table.from_pandas(chunk.astype(dict.fromkeys(object_columns, "string")), preserve_index=False)

    first_table = convert_to_arrow(next(chunks))
    with pyarrow.parquet.ParquetWriter(file, first_table.schema) as writer:
        for table in chain([first_table], map(convert_to_arrow, chunks)):
            writer.write_table(table.cast(first_table.schema))


def _escape_formulas(chunk: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    note = "Text that a spreadsheet would run as a formula is prefixed with '. Parquet and JSON Lines are not escaped."
    names = pd.Series(chunk.columns, dtype="string")
    has_formula = _is_formula(names).any()
    for name in chunk:
        if chunk[name].dtype.kind == "O":
            texts = chunk[name].astype("string")
            if (is_formula := _is_formula(texts)).any():
                chunk[name] = texts.mask(is_formula, "'" + texts)
                has_formula = True
    if has_formula and note not in notes:
        notes.append(note)
    return chunk.set_axis(names.mask(_is_formula(names), "'" + names).tolist(), axis=1)


def _select_quoting(chunk: pd.DataFrame) -> Any:
    """Return the quoting mode. By default `csv` leaves a carriage return unquoted, and readers end the row there."""
    texts = (values.astype("string") for _, values in chunk.items() if values.dtype.kind == "O")
    return (
        csv.QUOTE_NONNUMERIC
        if any(values.str.contains("\r", regex=False).any() for values in texts)
        else csv.QUOTE_MINIMAL
    )


def _is_formula(texts: pd.Series) -> pd.Series:
    return texts.str.match(_FORMULA_PATTERN, na=False) & ~texts.str.fullmatch(_LITERAL_PATTERN, na=False)
