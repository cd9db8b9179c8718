"""Read one version of a Delta table, in a reproducible row order."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
import pyarrow.fs

from voting_mlflow.errors import InputError, format_one_line, require_extra
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.parquet import DELTA_LOG, convert_batches, scan_fragments


def is_delta_table(path: Path) -> bool:
    """Return whether `path` is a directory with a Delta transaction log."""
    return (path / DELTA_LOG).is_dir()


def read_delta_table(path: Path, context: ReadContext) -> Iterator[pd.DataFrame]:
    """Yield the rows of `context.table_version`. If that is None, set it to the latest version."""
    require_extra("deltalake", "delta")
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    try:
        table = DeltaTable(path)
        if context.table_version is None:
            context.table_version = table.version()
        elif context.table_version > table.version():
            raise InputError(
                f"table_version is {context.table_version}, but the latest version of the table is {table.version()}."
            )
        else:
            table.load_as_version(context.table_version)
        yield from convert_batches(_scan_table(table, path), context.max_table_bytes)
    except (DeltaError, OSError, pa.ArrowException) as error:
        subject = "The Delta table" if context.table_version is None else f"Version {context.table_version}"
        raise InputError(
            f"{subject} cannot be read ({format_one_line(error, 200)}). If VACUUM or log cleanup has removed its "
            "files, pass a later table_version. Otherwise export it to Parquet."
        ) from None


def _scan_table(table: Any, path: Path) -> pa.RecordBatchReader:
    """Return the rows of the oldest file first, so that the order does not depend on the log's checkpoints."""
    from deltalake.exceptions import DeltaProtocolError

    try:
        filesystem = pyarrow.fs.SubTreeFileSystem(str(path.resolve()), pyarrow.fs.LocalFileSystem())
        dataset = table.to_pyarrow_dataset(filesystem=filesystem)
    except DeltaProtocolError:
        # Only a scan supports deletion vectors and column mapping. With one partition, it follows the log's order.
        scan = table.scan(session_config={"datafusion.execution.target_partitions": 1})
        return pa.RecordBatchReader.from_stream(scan)
    files = pa.table(table.get_add_actions()).select(["path", "modification_time"]).sort_by("path").to_pylist()
    write_times = {PurePosixPath(unquote(file["path"])).name: file["modification_time"] for file in files}
    fragments = sorted(
        dataset.get_fragments(),
        key=lambda fragment: (write_times.get(PurePosixPath(fragment.path).name, 0), fragment.path),
    )
    return scan_fragments(fragments, dataset.schema)
