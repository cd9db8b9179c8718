"""Read a file, a query or an in-memory table as DataFrames with unique string column names."""

import csv
import hashlib
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import python_calamine

from voting_mlflow.errors import InputError, build_unknown_name_error, format_one_line, format_values, quote_value
from voting_mlflow.io.csv import read_delimited
from voting_mlflow.io.delta import is_delta_table, read_delta_table
from voting_mlflow.io.excel import is_workbook, read_workbook
from voting_mlflow.io.layout import (
    CHUNK_ROW_COUNT,
    MEMORY_FACTOR,
    ReadContext,
    SamplingOptions,
    build_column_names,
    is_blank,
    validate_column_count,
)
from voting_mlflow.io.parquet import read_parquet
from voting_mlflow.io.sampling import RowSampler
from voting_mlflow.io.streams import (
    detect_encoding,
    measure_decompressed_bytes,
    open_binary,
    open_text,
    read_magic_bytes,
)
from voting_mlflow.resources import check_available_memory, get_available_memory_bytes
from voting_mlflow.runtime.schema import UNNAMED_PREFIX, add_index_columns, convert_to_pandas, deduplicate_names
from voting_mlflow.uris import is_database_url, is_uri

_RESERVED_BYTES = 10**9  # for the libraries of the workers, the models and the report
_MIN_TABLE_BYTES = 25 * 10**6  # a smaller table is never sampled
_MIN_SAMPLED_GROUP_COUNT = 20
_READ_ERRORS = (
    OSError,
    EOFError,
    lzma.LZMAError,
    ElementTree.ParseError,
    RecursionError,
    csv.Error,
    json.JSONDecodeError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
    python_calamine.CalamineError,
)


def read_table(source: Any, context: ReadContext) -> pd.DataFrame:
    """Return the rows of `source`, without its empty unnamed columns. They are a sample if `context` allows that."""
    pa.allocate_buffer(1)  # the first allocation reserves 1 GB of address space, which RLIMIT_AS and RLIMIT_DATA count
    available_bytes = get_available_memory_bytes()
    usable_bytes = max(available_bytes - _RESERVED_BYTES, available_bytes / 4)
    context.max_table_bytes = max(_MIN_TABLE_BYTES, int(usable_bytes / MEMORY_FACTOR))
    sampling = context.sampling
    if sampling and sampling.max_bytes:
        context.max_table_bytes = min(context.max_table_bytes, sampling.max_bytes)
    if sampling and (sampling.max_row_count or sampling.max_bytes or _is_typed_source(source, context)):
        chunks = _read_sample(source, context, sampling)
    else:
        chunks = _read_all_chunks(source, context)
    table = concatenate_chunks(chunks)
    del chunks
    pa.default_memory_pool().release_unused()
    if table.empty:
        raise InputError("The table has no rows." if table.shape[1] else "The table has no columns.")
    return table.drop(
        columns=[name for name in table if name.startswith(UNNAMED_PREFIX) and is_blank(table[name]).all()]
    )


def _read_all_chunks(source: Any, context: ReadContext) -> list[pd.DataFrame]:
    chunks = []
    byte_count = 0
    for chunk in read_chunks(source, context, load_all=True):
        chunks.append(chunk)
        byte_count += chunk.memory_usage(index=False).sum()
        check_available_memory((MEMORY_FACTOR - 1) * byte_count, "The table")
    return chunks


def concatenate_chunks(chunks: list[pd.DataFrame]) -> pd.DataFrame:
    """Return the chunks of one source as a table with a default index."""
    if len(chunks) == 1:
        return chunks[0].reset_index(drop=True)
    # A query's column has no dtype in a chunk where it is all null, which would convert the other chunks to objects.
    typed_chunks = [
        chunk.drop(
            columns=[name for name, dtype in chunk.dtypes.items() if dtype == np.object_ and chunk[name].isna().all()]
        )
        for chunk in chunks
    ]
    return pd.concat(typed_chunks, ignore_index=True).reindex(columns=chunks[0].columns)


def _is_typed_source(source: Any, context: ReadContext) -> bool:
    """Return whether `source` is a query, a Delta table or Parquet."""
    return context.query is not None or (isinstance(source, str | Path) and _is_parquet(Path(source).expanduser()))


def _is_parquet(path: Path) -> bool:
    return (
        path.is_dir()
        or path.suffix.lower() == ".parquet"
        or (os.access(path, os.R_OK) and read_magic_bytes(path).startswith(b"PAR1"))
    )


def _read_sample(source: Any, context: ReadContext, sampling: SamplingOptions) -> list[pd.DataFrame]:
    """Return the chunks of a sample, or all chunks if they are within the limit, and record the sample in `context`."""
    if not isinstance(source, str | Path):
        raise InputError("max_rows applies to files and queries, but data is a table in memory. Pass a sample of it.")
    frames = read_chunks(source, context)
    first_frame = next(frames)
    names = list(first_frame.columns)
    target = sampling.target and find_column(sampling.target, names, "target column")
    group_column = None
    with suppress(InputError):  # the caller reports a missing group column, or does without it
        group_column = sampling.group_column and find_column(sampling.group_column, names, "group column")
    frames = chain(iter([first_frame]), frames)  # the list iterator releases the frame when it is exhausted
    del first_frame
    digest = hashlib.sha256()

    def index_and_hash_frame(frame: pd.DataFrame) -> pd.DataFrame:
        if context.query:
            object_columns = [name for name, dtype in frame.dtypes.items() if dtype == np.object_]  # JSON is unhashable
            digest.update(pd.util.hash_pandas_object(frame.astype(dict.fromkeys(object_columns, "str"))).to_numpy())
        return frame.set_axis(pd.RangeIndex(sampler.source_row_count, sampler.source_row_count + len(frame)))

    sampler = RowSampler(
        target=target,
        group_column=group_column,
        task=sampling.task,
        seed=sampling.seed,
        max_row_count=sampling.max_row_count,
        max_bytes=None if sampling.max_row_count else context.max_table_bytes,
    )
    chunks = sampler.sample_chunks(map(index_and_hash_frame, frames))
    if (row_count := sum(map(len, chunks))) == sampler.source_row_count:
        return chunks
    if group_column and pd.concat(chunk[group_column] for chunk in chunks).nunique() < _MIN_SAMPLED_GROUP_COUNT:
        del chunks
        context.add_note(f"The groups of {quote_value(group_column)} are too large to be sampled whole.")
        return _read_sample(source, context, replace(sampling, group_column=None))
    context.max_sample_row_count = sampler.max_row_count
    context.sample_indices = np.concatenate([chunk.index for chunk in chunks])
    context.source_row_count = sampler.source_row_count
    context.source_digest = digest.hexdigest()[:32] if context.query else None
    reason = (
        f"max_rows is {sampling.max_row_count:,}"
        if sampling.max_row_count
        else f"more would exceed the memory limit of {context.max_table_bytes / 1e6:,.0f} MB for the table"
    )
    unit = f"whole groups of {quote_value(group_column)}" if group_column else "rows"
    context.add_note(
        f"A sample of {row_count:,} of the {sampler.source_row_count:,} rows is used, because {reason}. It consists of "
        f"{unit} from the entire table, in their original order."
    )
    return chunks


def read_chunks(source: Any, context: ReadContext, load_all: bool = False) -> Iterator[pd.DataFrame]:
    """Yield the rows of `source` in chunks, and record the detected format and the notes in `context`.

    Set `load_all` if every chunk will be kept, so that a file too large for memory is rejected before it is read.
    """
    validate_query(source, context.query)
    is_path = isinstance(source, str | Path) and context.query is None
    if context.table_version is not None and not (is_path and is_delta_table(Path(source).expanduser())):
        raise InputError("table_version is set, but data is not the directory of a Delta table. Omit it.")
    if context.query is not None:
        from voting_mlflow.io.sql import read_query

        yield from (normalize_column_names(frame, context) for frame in read_query(source, context.query))
        return
    if not isinstance(source, str | Path):
        if not isinstance(frame := convert_to_pandas(source), pd.DataFrame):
            raise InputError(f"data must be a path or a table with named columns, not {type(source).__name__}.")
        table = normalize_column_names(add_index_columns(frame), context)
        context.index_names = tuple(table.columns[: table.shape[1] - frame.shape[1]])
        yield table
        return
    path = Path(source).expanduser()
    try:
        yield from _read_path(path, context, load_all)
    except UnicodeError as error:
        raise InputError(
            f"The file cannot be decoded with a single encoding ({format_one_line(error, 200)}). Pass --encoding."
        ) from None
    except _READ_ERRORS as error:
        raise InputError(
            f"The file cannot be read ({format_one_line(error, 200)}). Save it again, as CSV in UTF-8 or Parquet."
        ) from None


def validate_query(source: Any, query: str | None) -> None:
    """Raise `InputError` unless `query` is set exactly if `source` is a database URL. The message quotes neither."""
    if query is None and is_database_url(source):
        raise InputError(
            "A database URL needs the option query, such as --query 'SELECT * FROM customers', "
            "and only the option data accepts one."
        )
    if query is not None and not (is_database_url(source) or (isinstance(source, str) and is_uri(source))):
        raise InputError("query is set, so data must be a database URL, such as postgresql://USER@HOST/DATABASE.")


def _read_path(path: Path, context: ReadContext, load_all: bool) -> Iterator[pd.DataFrame]:
    if is_delta_table(path):
        return (normalize_column_names(frame, context) for frame in read_delta_table(path, context))
    if _is_parquet(path):
        return (normalize_column_names(frame, context) for frame in read_parquet(path, context.max_table_bytes))
    if is_workbook(path):
        return read_workbook(path, context)
    byte_count = measure_decompressed_bytes(path)
    if load_all:
        check_available_memory(MEMORY_FACTOR * byte_count, "The file")
    with open_binary(path) as file:
        is_json = file.read(2) == b'{"'
    if is_json or {suffix.lower() for suffix in path.suffixes[-2:]} & {".jsonl", ".ndjson", ".json"}:
        return _read_json(path, context)
    return read_delimited(path, context, load_all)


def normalize_column_names(frame: pd.DataFrame, context: ReadContext) -> pd.DataFrame:
    """Return `frame` with unique, nonempty string column names and a default index."""
    validate_column_count(frame.shape[1])
    names = build_column_names([str(name) for name in frame.columns], frame.shape[1], context)
    generated_names = [
        name for name, label in zip(names, frame.columns, strict=True) if not (isinstance(label, str) and label.strip())
    ]
    context.original_names |= dict.fromkeys(generated_names, "")
    return frame.set_axis(names, axis=1).reset_index(drop=True)


def _read_json(path: Path, context: ReadContext) -> Iterator[pd.DataFrame]:
    """Yield chunks that all have the same columns. A record may omit keys, so a long file is scanned for them first."""
    encoding = detect_encoding(path, context)
    records = _read_json_records(path, encoding)
    if not (chunk := list(islice(records, CHUNK_ROW_COUNT))):
        raise InputError("The file has no rows.")
    scanned_records = chunk if len(chunk) < CHUNK_ROW_COUNT else _read_json_records(path, encoding)
    names = list(dict.fromkeys(name for record in scanned_records for name in record))
    validate_column_count(len(names))
    while chunk:
        yield normalize_column_names(pd.DataFrame(chunk, columns=names, dtype=object), context)
        chunk = list(islice(records, CHUNK_ROW_COUNT))


def _read_json_records(path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    with open_text(path, encoding) as file:
        is_array = file.read(256).lstrip().startswith("[")
    with open_text(path, encoding) as file:
        line_records = (_parse_json(text, line_number) for line_number, text in enumerate(file, 1) if text.strip())
        for record in _parse_json(file.read(), 1) if is_array else line_records:
            if not isinstance(record, dict):
                raise InputError('The file must contain one object for each row, such as {"age": 30}.')
            yield record


def _parse_json(text: str, line_number: int) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(
            f"Line {line_number} is not valid JSON ({error}). JSON Lines has one object on each line."
        ) from None


def find_column(name: str, names: list[str], role: str) -> str:
    """Return the one of `names` that matches `name`, ignoring case and whitespace. Errors refer to it as `role`."""
    normalized_name = deduplicate_names([name])[0]
    matches = (
        [normalized_name]
        if normalized_name in names
        else [candidate for candidate in names if candidate.casefold() == normalized_name.casefold()]
    )
    if len(matches) > 1:
        raise InputError(f"The {role} {quote_value(name)} matches {format_values(matches)}. Pass the exact name.")
    if not matches:
        raise build_unknown_name_error(role, name, names)
    return matches[0]
