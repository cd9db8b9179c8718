"""A model's input columns, and the parsing of any tabular input by them, in training and in serving."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from voting_mlflow.errors import InputError, format_one_line, format_values
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.records import serializable

_NULLABLE_INTEGER_DTYPES = {  # otherwise a null converts integer codes to floats
    pa.type_for_alias(f"{prefix}{bits}".lower()): pd.api.types.pandas_dtype(f"{prefix}{bits}")
    for prefix in ("Int", "UInt")
    for bits in (8, 16, 32, 64)
}
# Up to this size, converting all values to Python objects is faster than pandas' per-column overhead.
_MAX_SCALAR_PARSING_ROW_COUNT = 128
UNNAMED_PREFIX = "Unnamed: "  # followed by the column index, as in pandas
_NUMBER_TYPES = frozenset({float, int, np.float64, np.int64})
_SCALAR_TYPES = _NUMBER_TYPES | {str, bool, type(None)}  # a fast path before `_is_scalar`


@dataclass(frozen=True)
class ParsedRows:
    """Parsed input rows as NumPy arrays, in the column order of a `Schema`."""

    numbers: np.ndarray  # (row_count, numeric_column_count) float64; NaN is missing
    codes: np.ndarray  # (row_count, categorical_column_count) int32 indices into `levels`
    levels: list[list[str | None]]  # for each categorical column; None is missing

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, index: np.ndarray | slice) -> ParsedRows:
        """Return the rows at `index`, with the same levels."""
        return ParsedRows(self.numbers[index], self.codes[index], self.levels)

    def drop_unused_levels(self) -> ParsedRows:
        """Return these rows, recoded to only the levels that occur in them."""
        codes = np.empty_like(self.codes)
        levels = []
        for column_index, column_levels in enumerate(self.levels):
            codes[:, column_index], used_codes = pd.factorize(self.codes[:, column_index])
            levels.append([column_levels[code] for code in used_codes])
        return ParsedRows(self.numbers, codes, levels)


@serializable
@dataclass(frozen=True)
class Schema:
    """The columns that a model reads, and their layout in the training table."""

    columns: tuple[Column, ...]
    all_names: tuple[str, ...]  # including ignored columns, in the order expected of unnamed columns
    # The training table's label of each column whose name was normalized, or "" if the label was not a string.
    original_names: dict[str, str] = field(default_factory=dict)
    training_table_names: tuple[str, ...] = ()  # all columns of the training table, including any target
    encoding: str | None = None  # of the training file, unless that was Unicode
    index_names: tuple[str, ...] = ()  # the columns that were levels of the training DataFrame's index

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def numeric_columns(self) -> list[Column]:
        return [column for column in self.columns if column.is_numeric]

    @cached_property
    def categorical_columns(self) -> list[Column]:
        return [column for column in self.columns if not column.is_numeric]

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        return {
            column.name: column_index
            for group in (self.numeric_columns, self.categorical_columns)
            for column_index, column in enumerate(group)
        }

    def get_column_index(self, column: Column) -> int:
        """Return the index of `column` in `ParsedRows.numbers` or `ParsedRows.codes`."""
        return self._column_indices[column.name]

    def parse_rows(self, data: Any, first_row: int = 0) -> ParsedRows:
        """Parse a table of any library, records, a mapping of columns, one row as a mapping, or a 2-D array.

        Small inputs are parsed value by value and large inputs column by column, with identical results. Errors number
        the rows from `first_row`.
        """
        if isinstance(data, pd.Series):
            data = data.to_dict()
        if isinstance(data, Mapping):
            if all(type(raw_value) in _SCALAR_TYPES or _is_scalar(raw_value) for raw_value in data.values()):
                return self._parse_lists([list(data.values())], self._match_columns(list(data)), first_row)
            data = convert_column_mapping(data)
        if isinstance(data, pd.DataFrame) or isinstance(data := convert_to_pandas(data), pd.DataFrame):
            data = add_index_columns(data, self._column_indices)
            return self._parse_frame(data, self._match_columns(data.columns.tolist()), first_row)
        array = data if isinstance(data, np.ndarray) else np.asarray(data, dtype=object)
        if array.ndim != 2:
            raise InputError(f"Expected a table of rows, but got {array.ndim} dimensions. Reshape your data.")
        positions = self._match_columns(list(range(array.shape[1])))
        if (
            array.dtype.kind in "iufb"
            and not self.categorical_columns
            and all(
                is_passthrough and not column.missing_tokens for _, column, is_passthrough in self._indexed_columns[0]
            )
        ):
            numbers = array if positions == list(range(array.shape[1])) else array[:, positions]
            return ParsedRows(np.asarray(numbers, dtype=np.float64), np.empty((len(array), 0), dtype=np.int32), [])
        # `tolist` would convert datetimes and timedeltas to integers.
        if len(array) <= _MAX_SCALAR_PARSING_ROW_COUNT and array.dtype.kind not in "mM":
            return self._parse_lists(array.tolist(), positions, first_row)
        return self._parse_frame(pd.DataFrame(array, copy=False), positions, first_row)

    def to_frame(self, rows: ParsedRows, *, durations_as_seconds: bool = False) -> pd.DataFrame:
        """Return `rows` as a DataFrame with the schema's column names and standard pandas dtypes."""
        columns: dict[str, Any] = {}
        for column in self.columns:
            column_index = self.get_column_index(column)
            if not column.is_numeric:
                levels = np.array(
                    [np.nan if level is None else level for level in rows.levels[column_index]], dtype=object
                )
                columns[column.name] = pd.Series(levels[rows.codes[:, column_index]], dtype=object)
            elif column.column_type == "date":
                columns[column.name] = column.to_datetimes(
                    rows.numbers[:, column_index], with_zone=not durations_as_seconds
                )
            elif column.tokens and not durations_as_seconds:
                values = [column.get_token(number) or number for number in rows.numbers[:, column_index].tolist()]
                columns[column.name] = pd.Series(values, dtype=object)
            elif column.is_duration and not durations_as_seconds:
                columns[column.name] = np.round(rows.numbers[:, column_index] * 1e6).astype("timedelta64[us]")
            else:
                columns[column.name] = rows.numbers[:, column_index]
        return pd.DataFrame(columns)

    def _match_columns(self, input_names: list[Any]) -> list[int]:
        """Return the position of each schema column in `input_names`, which are names or the integers from 0."""
        if input_names == self.names:
            return list(range(len(input_names)))
        names = deduplicate_names(
            str(name).strip() or f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(input_names)
        )
        is_positional = len(input_names) == len(self.all_names) and set(names) != set(self.all_names)
        if input_names == list(range(len(input_names))) and (is_positional or not set(self.names) <= set(names)):
            if len(input_names) not in (len(self.all_names), len(self.names)):
                raise InputError(
                    f"The input has {len(input_names)} unnamed columns, but the model expects {len(self.all_names)}: "
                    f"{format_values(self.all_names)}."
                )
            names = list(self.all_names) if len(input_names) == len(self.all_names) else self.names
        positions = {name: position for position, name in enumerate(names)}
        if missing_names := [name for name in self.names if name not in positions]:
            unknown_names = [
                name for name in names if name not in self.all_names and name not in self.training_table_names
            ]
            hint = f" Unknown columns: {format_values(unknown_names)}." if unknown_names else ""
            raise InputError(
                f"The input is missing the columns {format_values(missing_names)}. "
                f"Add them; their values may be empty.{hint}"
            )
        return [positions[name] for name in self.names]

    def _parse_frame(self, frame: pd.DataFrame, positions: list[int], first_row: int) -> ParsedRows:
        # pandas converts each string column separately, so `iloc` is faster. But it casts an all-numeric
        # row to one dtype, which could round a long integer code.
        if len(frame) == 1 and len(self.categorical_columns) > 2 and (row := frame.iloc[0]).dtype == object:
            return self._parse_lists([row.tolist()], positions, first_row)
        if len(frame) <= _MAX_SCALAR_PARSING_ROW_COUNT:
            return self._parse_lists(frame.to_numpy(dtype=object).tolist(), positions, first_row)
        numbers = np.empty((len(frame), len(self.numeric_columns)), order="F")
        codes = np.empty((len(frame), len(self.categorical_columns)), dtype=np.int32, order="F")
        levels = []
        for column, position in zip(self.columns, positions, strict=True):
            raw_values = frame.iloc[:, position]
            if column.is_numeric:
                numbers[:, self.get_column_index(column)] = column.parse_numeric(raw_values, first_row)
            else:
                codes[:, self.get_column_index(column)], column_levels = column.parse_categorical(raw_values, first_row)
                levels.append(column_levels)
        return ParsedRows(numbers, codes, levels)

    def _parse_lists(self, raw_rows: list[list[Any]], positions: list[int], first_row: int) -> ParsedRows:
        numeric_columns, categorical_columns = self._indexed_columns
        numbers = [
            raw_value
            if type(raw_value := raw_row[positions[index]]) in _NUMBER_TYPES
            and is_passthrough
            and -1e300 < raw_value < 1e300
            and raw_value not in column.missing_numbers
            else column.parse_value_in_row(raw_value, row_index)
            for row_index, raw_row in enumerate(raw_rows, first_row)
            for index, column, is_passthrough in numeric_columns
        ]
        level_codes: list[dict[str | None, int]] = [{} for _ in categorical_columns]
        codes = [
            levels.setdefault(column.parse_value_in_row(raw_row[positions[index]], row_index), len(levels))
            for row_index, raw_row in enumerate(raw_rows, first_row)
            for (index, column), levels in zip(categorical_columns, level_codes, strict=True)
        ]
        return ParsedRows(
            np.array(numbers, dtype=np.float64).reshape(len(raw_rows), len(numeric_columns)),
            np.array(codes, dtype=np.int32).reshape(len(raw_rows), len(categorical_columns)),
            list(map(list, level_codes)),
        )

    @cached_property
    def _indexed_columns(self) -> tuple[list[tuple[int, Column, bool]], list[tuple[int, Column]]]:
        """The numeric and the categorical columns, each with its index in `columns`.

        A numeric column also has a flag for whether a number in it needs no parsing, unless it is a missing token.
        """
        numeric_columns = [
            (index, column, column.column_type == "number" and not column.is_duration)
            for index, column in enumerate(self.columns)
            if column.is_numeric
        ]
        return numeric_columns, [(index, column) for index, column in enumerate(self.columns) if not column.is_numeric]


def add_index_columns(frame: pd.DataFrame, names: Collection[str] | None = None) -> pd.DataFrame:
    """Return `frame` with its named index levels as leading columns, or only the levels in `names`.

    A column takes precedence over a level of the same name.
    """
    levels = [
        level
        for level, name in enumerate(frame.index.names)
        if name is not None and (names is None or str(name).strip() in names) and name not in frame.columns
    ]
    if not levels:
        return frame
    index_columns = frame.index.to_frame(index=False, allow_duplicates=True).iloc[:, levels]
    return pd.concat([index_columns, frame.reset_index(drop=True)], axis=1)


def convert_to_pandas(data: Any) -> Any:
    """Return a table of any library as a DataFrame. Series, mappings and unnamed arrays are returned unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series | Mapping):
        return data
    if isinstance(data, np.ndarray):
        return pd.DataFrame(data) if data.dtype.names else data
    if isinstance(data, list | tuple):
        return _convert_records(data) if data and _convert_record(data[0]) is not None else data
    if hasattr(data, "__arrow_c_stream__"):
        try:
            return convert_arrow_table(pa.table(data))
        except pa.ArrowException as error:
            raise InputError(
                f"Cannot convert the {type(data).__name__} to a table: {format_one_line(error)}."
            ) from None
    for method in ("to_pandas", "toPandas", "collect"):  # `collect` is for lazy frames
        if hasattr(type(data), method):
            return convert_to_pandas(getattr(data, method)())
    if hasattr(data, "columns"):
        type_name = f"{type(data).__module__.partition('.')[0]} {type(data).__name__}"
        raise InputError(f"The input type {type_name} is not supported. Convert it to a pandas, Polars or Arrow table.")
    return data


def convert_arrow_table(table: pa.Table | pa.RecordBatch) -> pd.DataFrame:
    """Return `table` as a DataFrame, ignoring pandas metadata so that a named index becomes a column."""
    column_indices = [index for index, name in enumerate(table.schema.names) if not name.startswith("__index_level_")]
    return table.select(column_indices).to_pandas(
        ignore_metadata=True, date_as_object=False, types_mapper=_NULLABLE_INTEGER_DTYPES.get
    )


def convert_column_mapping(columns: Mapping[Any, Any]) -> pd.DataFrame:
    """Return a mapping of columns as a DataFrame. Values in lists keep their Python types, as in records."""
    arrays = {
        name: np.fromiter(raw_values, object) if isinstance(raw_values, list | tuple) else raw_values
        for name, raw_values in columns.items()
    }
    try:
        return pd.DataFrame(arrays)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"Cannot convert the columns to a table ({format_one_line(error)}). Pass one value per row in each column."
        ) from None


def _convert_records(records: Any) -> pd.DataFrame:
    rows = [_convert_record(record) for record in records]
    if None in rows:
        raise InputError(f"Row {rows.index(None) + 1} has no field names, unlike row 1. Pass every row as a mapping.")
    return pd.DataFrame(rows, dtype=object)


def _convert_record(record: Any) -> Mapping[Any, Any] | None:
    """Return `record` as a mapping from field name to value, or None if it has no field names."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, pd.Series):
        return record.to_dict()
    fields = getattr(record, "_fields", None) or getattr(record, "__fields__", None)  # a named tuple, or Spark's Row
    return dict(zip(fields, record, strict=True)) if fields and isinstance(record, tuple) else None


def _is_scalar(raw_value: Any) -> bool:
    return isinstance(raw_value, str | bytes) or not hasattr(raw_value, "__len__") or getattr(raw_value, "ndim", 1) == 0


def deduplicate_names(names: Iterable[Any]) -> list[str]:
    """Return `names` as unique strings with normalized whitespace. A second `age` becomes `age.1`."""
    texts = [" ".join(unicodedata.normalize("NFC", str(name)).split()) for name in names]
    reserved_names = set(texts)
    unique_names: dict[str, None] = {}  # an ordered set
    for text in texts:
        name = text
        suffix = 0
        while name in unique_names or (suffix and name in reserved_names):
            suffix += 1
            name = f"{text}.{suffix}"
        unique_names[name] = None
    return list(unique_names)
