"""Align a new table with a trained model: its column names, its number and date formats, and its delayed labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import ColumnRoles, Dataset, apply_column_roles
from voting_mlflow.data.schema_inference import infer_parse_options
from voting_mlflow.data.separators import OTHER_SEPARATOR, SEPARATOR_NAMES, SeparatorCounts
from voting_mlflow.data.target import encode_target
from voting_mlflow.data.type_inference import (
    AmbiguousFormatError,
    ParseOptions,
    can_parse,
    infer_column_type,
    sample_values,
)
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import find_column
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.parsing import Percentage
from voting_mlflow.runtime.schema import Schema

_MIN_UNAMBIGUOUS_VALUE_COUNT = 3
_MIN_UNAMBIGUOUS_DATE_FRACTION = 0.25  # of dates spread over a month, 60% are valid in one order only


class FormatDetector:
    """Detects the number and date formats of one file, consistently across its chunks.

    A file may use other formats than the training file did, but a single outlier value must not change them.
    """

    def __init__(self, options: CommandOptions, context: ReadContext) -> None:
        self._options = options
        self._context = context
        self._separator_counts: dict[str, SeparatorCounts] = {}
        self._applied_separators: dict[str, str] = {}  # the separator with which ambiguous values were parsed
        self._date_columns_by_name: dict[str, Column] | None = None

    def adapt_columns(self, columns: list[Column], table: pd.DataFrame) -> list[Column]:
        """Return `columns` with the decimal separators and date orders of the chunk `table`."""
        text_columns = [column for column in columns if column.name in table and table[column.name].dtype.kind == "O"]
        number_columns = [
            column for column in text_columns if column.column_type == "number" and not column.is_duration
        ]
        is_first_chunk = self._date_columns_by_name is None
        if self._date_columns_by_name is None:
            self._date_columns_by_name = self._adapt_date_columns(
                [column for column in text_columns if column.column_type == "date"], table
            )
        adapted_columns = self._adapt_number_columns(number_columns, table)
        for column in adapted_columns.values() if is_first_chunk else ():
            _validate_percent_scale(column, table[column.name])
        return [
            adapted_columns.get(column.name) or self._date_columns_by_name.get(column.name) or column
            for column in columns
        ]

    def _adapt_number_columns(self, columns: list[Column], table: pd.DataFrame) -> dict[str, Column]:
        chunk_counts = SeparatorCounts.from_columns(
            [_select_separator_sample(table[column.name]) for column in columns]
        )
        for column, counts in zip(columns, chunk_counts, strict=True):
            self._separator_counts[column.name] = self._separator_counts.get(column.name, SeparatorCounts()) + counts
        detected_separators = {column: self._detect_separator(column) for column in columns}
        adapted_columns = {}
        for column, separator in detected_separators.items():
            counts = self._separator_counts[column.name]
            separator = separator or (
                self._get_default_separator(column, detected_separators)
                if counts.ambiguous_counts
                else column.decimal_separator
            )
            if counts.ambiguous_counts and self._applied_separators.setdefault(column.name, separator) != separator:
                raise _build_mixed_separator_error(column, counts, separator)
            if separator != column.decimal_separator:
                self._context.add_note(
                    f"Read with a {SEPARATOR_NAMES[separator]}, unlike in training: {quote_value(column.name)}."
                )
            adapted_columns[column.name] = replace(column, decimal_separator=separator)
        return adapted_columns

    def _detect_separator(self, column: Column) -> str | None:
        counts = self._separator_counts[column.name]
        other_separator = OTHER_SEPARATOR[column.decimal_separator]
        if not counts.unambiguous_counts[other_separator]:
            return column.decimal_separator if counts.unambiguous_counts else None
        if counts.unambiguous_counts[column.decimal_separator]:
            if column.decimal_separator == "," and not counts.ambiguous_counts:  # such a column also parses 1.5
                return ","
            raise _build_mixed_separator_error(
                column, counts, min(counts.unambiguous_counts, key=counts.unambiguous_counts.__getitem__)
            )
        is_conclusive = counts.is_dominant(other_separator) and counts.unambiguous_counts[other_separator] >= min(
            _MIN_UNAMBIGUOUS_VALUE_COUNT, counts.ambiguous_counts.total()
        )
        if is_conclusive or self._options.decimal == other_separator:
            return other_separator
        raise _build_mixed_separator_error(column, counts, other_separator)

    def _get_default_separator(self, column: Column, detected_separators: dict[Column, str | None]) -> str:
        """Return the training separator, unless the other columns or the delimiter indicate another locale."""
        if self._options.decimal:
            return self._options.decimal
        counts = self._separator_counts[column.name]
        delimiter = self._context.delimiter
        peer_separators = {
            separator
            for peer, separator in detected_separators.items()
            if peer.decimal_separator == column.decimal_separator and separator
        }
        is_consistent_with_delimiter = (
            delimiter != ","
            if column.decimal_separator == ","
            else delimiter in (None, ",") or not counts.ambiguous_counts[","]
        )
        if peer_separators == {column.decimal_separator} or (not peer_separators and is_consistent_with_delimiter):
            return column.decimal_separator
        raise AmbiguousFormatError.from_ambiguous_number(column.name, counts.examples["ambiguous"])

    def _adapt_date_columns(self, columns: list[Column], table: pd.DataFrame) -> dict[str, Column]:
        requested_order = self._options.date_order
        orders = {
            column: self._detect_date_order(column, table[column.name], requested_order or column.date_order)
            for column in columns
        }
        changed_orders = {column.date_order for column, order in orders.items() if order != column.date_order} - {None}
        for column, order in orders.items():
            if order == column.date_order and order in changed_orders:  # so this order must be verified too
                orders[column] = order = self._detect_date_order(column, table[column.name], requested_order)
            if order != column.date_order:
                self._context.add_note(f"Read in the order {order}, unlike in training: {quote_value(column.name)}.")
        return {column.name: replace(column, date_order=order) for column, order in orders.items()}

    def _detect_date_order(self, column: Column, raw_values: pd.Series, preferred_order: str | None) -> str | None:
        texts = raw_values.dropna().astype("str").str.extract(r"^\s*(\d\d?[-/.] ?\d\d?[-/.] ?\d+)", expand=False)
        counts = texts.value_counts()
        if counts.empty:
            return column.date_order
        parse = replace(column, date_order=preferred_order).parse_value
        unparsed_counts = counts[[not can_parse(parse, text) for text in counts.index]]
        if preferred_order and unparsed_counts.empty:
            return preferred_order
        order = infer_column_type(column.name, counts.index.to_series(), ParseOptions(), "date").date_order
        if order is None or preferred_order in (None, order):
            return order or preferred_order
        if unparsed_counts.sum() < max(_MIN_UNAMBIGUOUS_DATE_FRACTION * counts.sum(), min(2, counts.sum())):
            raise AmbiguousFormatError(
                f"Column {quote_value(column.name)}: {quote_value(unparsed_counts.index[0])} is not a date in the "
                f"order {preferred_order}, unlike most values. "
                f"Correct it, or pass --date-order {order} if all have that order."
            )
        return order


def _select_separator_sample(raw_values: pd.Series) -> pd.Series:
    """Return all values if any contains a comma. Otherwise a sample suffices."""
    return raw_values if raw_values.astype("str").str.contains(",", regex=False).any() else sample_values(raw_values)


def _build_mixed_separator_error(
    column: Column, counts: SeparatorCounts, outlier_separator: str
) -> AmbiguousFormatError:
    typical_value = counts.examples.get(OTHER_SEPARATOR[outlier_separator]) or counts.examples["ambiguous"]
    return AmbiguousFormatError.from_mixed_separators(
        column.name,
        outlier_value=counts.examples.get(outlier_separator, typical_value),
        typical_value=typical_value,
        separator=outlier_separator,
    )


def _validate_percent_scale(column: Column, raw_values: pd.Series) -> None:
    if not column.is_percentage or raw_values.astype("str").str.contains("%", regex=False).any():
        return
    has_percent_format = any(isinstance(raw_value, Percentage) for raw_value in raw_values)
    if not has_percent_format and 0 < np.abs(np.nan_to_num(column.parse_numeric(raw_values))).max(initial=0) <= 1:
        raise AmbiguousFormatError(
            f"Column {quote_value(column.name)} was trained on percentages such as 12%, but contains only fractions, "
            "as in a spreadsheet. Write the values with a percent sign."
        )


def build_read_context(schema: Schema, options: CommandOptions) -> ReadContext:
    """Return the context for reading a file that a model with `schema` will score."""
    columns_with_tokens = [column for column in schema.numeric_columns if column.has_missing_tokens]
    return ReadContext(
        header=options.header,
        sheet=options.sheet,
        expected_names=schema.names,
        allows_missing_header=all(map(str.isdigit, schema.all_names)),
        encoding=options.encoding,
        training_encoding=schema.encoding,
        redact_values=not options.store_rows,
        is_missing_token=lambda raw_value: (
            raw_value in options.missing or any(column.is_missing_token(raw_value) for column in columns_with_tokens)
        ),
    )


def adapt_schema_to_table(
    schema: Schema,
    table: pd.DataFrame,
    options: CommandOptions,
    context: ReadContext,
    format_detector: FormatDetector | None = None,
) -> Schema:
    """Return `schema` with the column names and the number and date formats of `table`.

    The chunks of one file must share a `format_detector`.
    """
    detector = format_detector or FormatDetector(options, context)
    return replace(schema, columns=tuple(detector.adapt_columns(_match_column_names(schema, table, context), table)))


def build_aligned_dataset(
    schema: Schema, target: Target, table: pd.DataFrame, options: CommandOptions, context: ReadContext
) -> Dataset:
    """Return the labeled rows of `table`, parsed with a trained model's `schema` and `target`."""
    time_column = (
        options.time_column if (options.time_column or "").casefold() in map(str.casefold, table.columns) else None
    )
    role_options = replace(
        options,
        target=options.target or target.column.name,
        time_column=time_column,
        exposure_column=None,
        fold_column=None,
    )
    roles = replace(ColumnRoles.from_options(table, role_options, context), detects_time_column=False)
    column_type = "category" if target.classes else target.column.column_type
    target_column = replace(target.column, name=str(roles.target), column_type=column_type)
    *columns, target_column = FormatDetector(options, context).adapt_columns(
        [*_match_column_names(schema, table, context), target_column], table
    )
    y = encode_target(replace(target, column=target_column), table[roles.target])
    rows = replace(schema, columns=tuple(columns)).parse_rows(table)
    dataset = Dataset(schema, rows, target, y, notes=tuple(context.notes), source_indices=np.arange(len(y)))
    return apply_column_roles(dataset, table, roles, infer_parse_options(table, options, context)).drop_unusable_rows()


def _match_column_names(schema: Schema, table: pd.DataFrame, context: ReadContext) -> list[Column]:
    table_names = list(table.columns)
    if context.allows_missing_header and table_names == [str(index) for index in range(len(schema.all_names))]:
        new_names = dict(zip(schema.all_names, table_names, strict=True))  # no header and no target, so positions shift
    else:
        names_by_casefold = {name.casefold(): name for name in table_names if name not in schema.all_names}
        new_names = {
            name: names_by_casefold.get(name.casefold(), name) for name in schema.names if name not in table_names
        }
    return [replace(column, name=new_names.get(column.name, column.name)) for column in schema.columns]


JoinKey = tuple[str | float | None, ...]


@dataclass(frozen=True)
class LabelJoinResult:
    """A table with its joined labels, and notes on unmatched and shared labels."""

    table: pd.DataFrame
    notes: list[str]


def join_delayed_labels(
    table: pd.DataFrame, labels: pd.DataFrame, *, on: Sequence[str], target: str, feature_names: Collection[str]
) -> LabelJoinResult:
    """Left-join the target column of `labels` to `table` by the key columns `on`, preserving the row order.

    Other columns of `labels` are joined too, unless they are in `table` or `feature_names`.
    """
    target_name = find_column(target, list(labels.columns), "target column among the labels")
    table_keys, label_keys = _build_join_keys(table, labels, on)
    label_indices = _index_labels_by_key(label_keys, _parse_levels(labels[target_name]))
    row_indices = np.array([label_indices.get(key, -1) for key in table_keys], dtype=np.intp)
    if not (row_indices >= 0).any():
        examples = [
            format_values(key[0] if len(key) == 1 else key for key in keys[:2]) for keys in (table_keys, label_keys)
        ]
        raise InputError(
            f"No row has a label under the key {format_values(on)}. The data's keys begin with {examples[0]}, and the "
            f"labels' with {examples[1]}. Check the option on, and that both tables use the same key format."
        )
    replaced_names = [name for name in table.columns if name.casefold() == target_name.casefold()]
    added_names = [
        name
        for name in labels.columns
        if name == target_name or (name not in table.columns and name not in feature_names)
    ]
    # Use the object dtype, because pandas would convert integers to floats to represent the missing labels.
    joined_columns = (
        labels[added_names].astype(object).reset_index(drop=True).reindex(row_indices).set_axis(table.index)
    )
    matched_indices = row_indices[row_indices >= 0]
    unused_count = len(label_indices.keys() - set(table_keys))
    shared_count = len(matched_indices) - len(set(matched_indices))
    notes = {
        f"The labels replace the data's column {quote_value(target_name)}.": replaced_names,
        f"{unused_count:,} labels belong to no row of the data.": unused_count,
        f"{shared_count:,} rows repeat another's key, and share its label.": shared_count,
    }
    return LabelJoinResult(
        pd.concat([table.drop(columns=replaced_names), joined_columns], axis=1), [note for note in notes if notes[note]]
    )


def _build_join_keys(
    table: pd.DataFrame, labels: pd.DataFrame, on: Sequence[str]
) -> tuple[list[JoinKey], list[JoinKey]]:
    """Return the keys of both tables: timestamps if either column has a date dtype, otherwise normalized strings.

    Thus 7 equals 7.0, but not 007.
    """
    table_keys = []
    label_keys = []
    for name in on:
        table_values = table[find_column(name, list(table.columns), "key column in the data")]
        label_values = labels[find_column(name, list(labels.columns), "key column among the labels")]
        parse = _parse_timestamps if "M" in (table_values.dtype.kind, label_values.dtype.kind) else _parse_levels
        table_keys.append(parse(table_values))
        label_keys.append(parse(label_values))
    return list(zip(*table_keys, strict=True)), list(zip(*label_keys, strict=True))


def _parse_levels(raw_values: pd.Series) -> Sequence[str | float | None]:
    codes, levels = Column(str(raw_values.name), "category", rejects_rounded_codes=True).parse_categorical(raw_values)
    return [levels[code] for code in codes.tolist()]


def _parse_timestamps(raw_values: pd.Series) -> Sequence[str | float | None]:
    return [
        None if np.isnan(timestamp) else timestamp
        for timestamp in Column(str(raw_values.name), "date").parse_numeric(raw_values).tolist()
    ]


def _index_labels_by_key(keys: list[JoinKey], labels: Sequence[str | float | None]) -> dict[JoinKey, int]:
    """Return the row index of each key's label, skipping keys that have a missing value."""
    label_indices: dict[JoinKey, int] = {}
    for row_index, (key, label) in enumerate(zip(keys, labels, strict=True)):
        if None not in key and label is not None and labels[label_indices.setdefault(key, row_index)] != label:
            raise InputError(
                f"The labels contain both {quote_value(labels[label_indices[key]])} and {quote_value(label)} for the "
                f"key {format_values(key)}. Keep one, or add a column such as the date to the option on."
            )
    return label_indices
