"""Read a Parquet file or a partitioned Parquet directory."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from voting_mlflow.errors import InputError
from voting_mlflow.io.layout import CHUNK_ROW_COUNT
from voting_mlflow.io.streams import MIN_CHECKED_BYTES
from voting_mlflow.runtime.schema import convert_arrow_table

_MAX_COMPRESSION_RATIO = 1000
_MAX_BATCH_BYTES = 2**25
_BUFFER_BYTES = 2**16  # per column; without a buffer, Arrow reads a whole row group at once
_DECIMAL_OBJECT_BYTES = 112
DELTA_LOG = "_delta_log"
_LOG_PATTERNS = {
    "Delta": DELTA_LOG,
    "Iceberg": "metadata/*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-*",
    "Spark streaming": "_spark_metadata",
}


def scan_fragments(fragments: Iterable[Any], schema: pa.Schema) -> pa.RecordBatchReader:
    """Return the rows of a dataset's `fragments` in order. Arrow's own scan reads ahead of a slow consumer."""
    from pyarrow.dataset import ParquetFragmentScanOptions

    scan_options = ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True, buffer_size=_BUFFER_BYTES)
    batches = (
        batch
        for fragment in fragments
        for row_group in fragment.split_by_row_group(schema=schema)
        for batch in row_group.to_batches(
            schema,
            batch_size=_get_batch_row_count(row_group.metadata),
            batch_readahead=0,
            fragment_scan_options=scan_options,
        )
    )
    return pa.RecordBatchReader.from_batches(schema, batches)


def _get_batch_row_count(metadata: pyarrow.parquet.FileMetaData) -> int:
    """Return `CHUNK_ROW_COUNT`, or fewer for a file with wide rows."""
    row_bytes = 8 * metadata.num_columns
    if metadata.num_row_groups:
        row_bytes = max(row_bytes, metadata.row_group(0).total_byte_size // max(metadata.row_group(0).num_rows, 1))
    return min(CHUNK_ROW_COUNT, 1 + _MAX_BATCH_BYTES // max(row_bytes, 1))


def convert_batches(reader: pa.RecordBatchReader, max_table_bytes: int) -> Iterator[pd.DataFrame]:
    """Yield one DataFrame if all batches take at most `max_table_bytes`, and otherwise one for each batch."""
    decimal_column_count = sum(map(pa.types.is_decimal, reader.schema.types))
    batches = filter(len, reader)
    pending_batches: deque[pa.RecordBatch] = deque()
    byte_count = 0
    for batch in batches:
        pending_batches.append(batch)
        byte_count += batch.nbytes + _DECIMAL_OBJECT_BYTES * decimal_column_count * len(batch)
        if byte_count > max_table_bytes:
            break
    else:
        pending_batches = deque([pa.Table.from_batches(pending_batches, reader.schema)])
    while pending_batches:
        yield convert_arrow_table(pending_batches.popleft())
    yield from map(convert_arrow_table, batches)


def _validate_no_transaction_log(directory: Path) -> None:
    """Reject a directory that is, contains or is a partition of a table whose files may include deleted rows."""
    roots = [directory.resolve()]
    while "=" in roots[-1].name or roots[-1].name == "data":  # Iceberg stores its partitions under data/
        roots.append(roots[-1].parent)
    for root in [*roots, *(Path(name) for name, _, _ in os.walk(directory))]:
        for table_format, pattern in _LOG_PATTERNS.items():
            if any(root.glob(pattern)):
                remedy = "Pass that directory" if pattern == DELTA_LOG else "Export its current rows to Parquet"
                raise InputError(
                    f"{root} is a table in the {table_format} format, so its Parquet files may contain deleted or "
                    f"uncommitted rows. {remedy}."
                )


def read_parquet(path: Path, max_table_bytes: int) -> Iterator[pd.DataFrame]:
    """Yield the rows of a Parquet file or directory: in one DataFrame up to `max_table_bytes`, otherwise in chunks."""
    if path.is_dir():
        _validate_no_transaction_log(path)
        yield from convert_batches(_scan_directory(path), max_table_bytes)
        return
    _validate_decompressed_size([path])
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
        range_indexes = _get_named_range_indexes(file)
        offset = 0
        batches = file.iter_batches(_get_batch_row_count(file.metadata))
        for frame in convert_batches(pa.RecordBatchReader.from_batches(file.schema_arrow, batches), max_table_bytes):
            for name, values in range_indexes.items():
                frame.insert(0, name, values[offset : offset + len(frame)])
            offset += len(frame)
            yield frame


def _get_named_range_indexes(file: pyarrow.parquet.ParquetFile) -> dict[str, range]:
    """Return the named `RangeIndex` levels, which pandas stores in the file's metadata and not as columns."""
    return {
        str(index["name"]): values
        for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *file.schema_arrow.names)
        if len(values := range(index["start"], index["stop"], index["step"])) == file.metadata.num_rows
    }


def _scan_directory(directory: Path) -> pa.RecordBatchReader:
    from pyarrow.dataset import dataset as open_dataset

    dataset = open_dataset(directory, format="parquet", partitioning="hive")
    if not dataset.files:
        raise InputError("The directory contains no Parquet file. Pass the path of a table.")
    _validate_decompressed_size([Path(name) for name in dataset.files])
    # By default Arrow uses only the first file's schema, and parses the partition value 007 as 7.
    file_schema = pa.unify_schemas(
        [fragment.physical_schema for fragment in dataset.get_fragments()], promote_options="permissive"
    )
    zero_padded_keys = {key for name in dataset.files for key in re.findall(r"([^/]+)=0\d", name)}
    partition_fields = [
        field.with_type(pa.string()) if field.name in zero_padded_keys else field
        for field in dataset.schema
        if field.name not in file_schema.names
    ]
    dataset = open_dataset(directory, pa.schema([*file_schema, *partition_fields]), "parquet", partitioning="hive")
    return scan_fragments(dataset.get_fragments(), dataset.schema)


def _validate_decompressed_size(paths: list[Path]) -> None:
    max_bytes = max(MIN_CHECKED_BYTES, _MAX_COMPRESSION_RATIO * sum(path.stat().st_size for path in paths))
    byte_count = 0
    for path in paths:
        with pyarrow.parquet.ParquetFile(path) as file:
            byte_count += _estimate_memory_bytes(file, max_bytes - byte_count)
        if byte_count > max_bytes:
            raise InputError(
                f"{path.name} exceeds the limit of {_MAX_COMPRESSION_RATIO:,} times its size when decompressed. "
                "If it is a valid table, save it again with use_dictionary=False and no compression."
            )


def _estimate_memory_bytes(file: pyarrow.parquet.ParquetFile, max_bytes: int) -> int:
    """Return an estimate of the decoded size, which exceeds `max_bytes` if the actual size does.

    Dictionary encoding stores a repeated string once, so string columns that could exceed the limit are decoded.
    """
    metadata = file.metadata
    column_chunks = [
        metadata.row_group(group).column(index)
        for group in range(metadata.num_row_groups)
        for index in range(metadata.num_columns)
    ]
    string_chunks = [chunk for chunk in column_chunks if chunk.physical_type == "BYTE_ARRAY"]
    byte_count = sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in column_chunks)
    if (
        byte_count > max_bytes
        or byte_count + sum(chunk.num_values * chunk.total_uncompressed_size for chunk in string_chunks) <= max_bytes
    ):
        return byte_count
    max_row_bytes = sum(chunk.total_uncompressed_size for chunk in string_chunks) // metadata.num_row_groups
    columns = list({chunk.path_in_schema: None for chunk in string_chunks})
    decoded_bytes = 0
    for batch in file.iter_batches(max(1, min(CHUNK_ROW_COUNT, max_bytes // max_row_bytes)), columns=columns):
        if (decoded_bytes := decoded_bytes + batch.nbytes) > max_bytes:
            break
    return max(byte_count, decoded_bytes)
