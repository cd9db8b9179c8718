"""Stream the result of a SQL query through SQLAlchemy."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import sqlalchemy

from voting_mlflow.errors import InputError, format_one_line, require_extra
from voting_mlflow.io.layout import CHUNK_ROW_COUNT
from voting_mlflow.runtime.schema import convert_arrow_table
from voting_mlflow.uris import split_database_url

_MAX_FETCHED_VALUE_COUNT = 500_000  # per chunk; the driver returns each value as a Python object
_CONNECT_TIMEOUT_SECONDS = 15  # psycopg's default is 130
# The results of `infer_dtype` that Arrow stores exactly. Decimals remain Python objects, as they do from Parquet.
_ARROW_VALUE_TYPES = {
    *("string", "integer", "floating", "mixed-integer-float", "boolean"),
    *("datetime", "date", "timedelta"),
}


def read_query(database_url: str, query: str) -> Iterator[pd.DataFrame]:
    """Yield the rows of `query` in chunks. Its transaction is rolled back, and no error contains the password."""
    url = _parse_url(database_url)
    engine = _create_engine(url)
    failure = "The connection to the database failed ({}). Check the URL, the password and that the server is running."
    try:
        with engine.connect() as connection:
            failure = "The query failed ({}). Correct the option query."
            if engine.name == "sqlite":  # its driver commits DDL statements at once
                connection.exec_driver_sql("PRAGMA query_only = ON")
            # With `no_parameters`, the driver does not interpret % or :name in the query.
            options = {"stream_results": True, "no_parameters": True}
            with connection.exec_driver_sql(query, execution_options=options) as result:
                yield from _fetch_chunks(result)
    except sqlalchemy.exc.SQLAlchemyError as error:
        if getattr(error, "connection_invalidated", False):
            failure = "The connection to the database was lost ({}). The incomplete result was discarded: try again."
        raise InputError(failure.format(_format_driver_error(getattr(error, "orig", error), url))) from None
    finally:
        engine.dispose()


def _parse_url(database_url: str) -> sqlalchemy.URL:
    public_url, password = split_database_url(database_url)
    try:
        url = sqlalchemy.make_url(public_url)
    except ValueError, sqlalchemy.exc.ArgumentError:
        raise InputError(
            "The database URL is invalid. Write it as postgresql://USER:PASSWORD@HOST:PORT/DATABASE or sqlite:///FILE."
        ) from None
    return url.set(drivername="postgresql" if url.drivername == "postgres" else None, password=password)


def _create_engine(url: sqlalchemy.URL) -> sqlalchemy.Engine:
    if url.get_backend_name() == "sqlite" and "uri" not in url.query:
        if not (path := Path(url.database or "").expanduser().absolute()).is_file():  # connecting would create it
            raise InputError(f"The SQLite file {path} does not exist. An absolute path needs four slashes in the URL.")
        url = url.set(database=str(path))
    if url.drivername in ("postgresql", "postgresql+psycopg"):
        require_extra("psycopg", "postgres")
        url = url.set(query={"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), **url.query})
    try:
        return sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    except (ImportError, ValueError, sqlalchemy.exc.ArgumentError) as error:
        raise InputError(
            f"SQLAlchemy cannot open this {url.drivername} URL ({_format_driver_error(error, url)}). "
            "Check the URL, and install the database's dialect and driver."
        ) from None


def _format_driver_error(error: Exception, url: sqlalchemy.URL) -> str:
    diagnostics = getattr(error, "diag", None)  # psycopg's full message quotes the statement that declares its cursor
    message = getattr(diagnostics, "message_primary", None) or str(error)
    for password in filter(None, (url.password, *url.normalized_query.get("password", ()))):
        message = message.replace(password, "***")
    return format_one_line(message, 300)


def _fetch_chunks(result: sqlalchemy.CursorResult) -> Iterator[pd.DataFrame]:
    names = list(result.keys())
    chunk_row_count = min(CHUNK_ROW_COUNT, 1 + _MAX_FETCHED_VALUE_COUNT // max(len(names), 1))
    if not (names and (rows := result.fetchmany(chunk_row_count))):
        raise InputError("The query returned no rows. Check its conditions.")
    while rows:
        yield pd.concat(map(_convert_column, zip(*rows, strict=True)), axis=1).set_axis(names, axis=1)
        rows = result.fetchmany(chunk_row_count)


def _convert_column(values: Sequence[Any]) -> pd.Series:
    """Return `values` with the dtype that they would have from Parquet, or as objects if Arrow would change them."""
    if isinstance(next((value for value in values if value is not None), None), UUID):
        values = [value and str(value) for value in values]
    objects = np.fromiter(values, object, len(values))
    if pd.api.types.infer_dtype(objects[[value is not None for value in values]], skipna=False) in _ARROW_VALUE_TYPES:
        with suppress(pa.ArrowException, OverflowError):
            return convert_arrow_table(pa.table({"values": pa.array(values)}))["values"]
    return pd.Series(objects, dtype=object)
