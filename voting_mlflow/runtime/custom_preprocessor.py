"""The user's fitted transformer, which maps a model's input columns to the columns that its members read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.errors import InputError, format_one_line
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.predictors.estimator import InputAdapter
from voting_mlflow.runtime.records import ExternalObject, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema, convert_to_pandas


@serializable
@dataclass(frozen=True)
class CustomPreprocessor:
    """A fitted scikit-learn transformer, with the conversions of its input and its output."""

    transformer: ExternalObject
    input_adapter: InputAdapter
    output_names: tuple[str, ...]  # of all columns that the transformer returns
    output_schema: Schema  # the returned columns that are used, and the input columns that bypass the transformer

    @property
    def name(self) -> str:
        """The transformer's class name."""
        return type(self.transformer.value).__name__

    def transform_rows(self, schema: Schema, rows: ParsedRows) -> ParsedRows:
        """Return `rows`, which are parsed by `schema`, transformed and parsed by `output_schema`."""
        if not len(rows):
            return self.output_schema.parse_rows(pd.DataFrame(columns=self.output_schema.names))
        try:
            output = self.transformer.value.transform(build_transformer_input(self.input_adapter, schema, rows))
            frame = convert_transformer_output(output, len(rows), self.output_names)
            return self.output_schema.parse_rows(append_bypassed_columns(frame, self.input_adapter, schema, rows))
        except Exception as error:  # user code may raise any type
            raise build_preprocessor_error(self.transformer.value, "transform", error) from error


def build_transformer_input(adapter: InputAdapter, schema: Schema, rows: ParsedRows) -> Any:
    """Return `rows` in the form that custom members receive too."""
    return adapter.build_input(EncodedBatch(schema, rows, np.empty((len(rows), 0), dtype=np.float32), {}))


def convert_transformer_output(output: Any, row_count: int, names: tuple[str, ...] = ()) -> pd.DataFrame:
    """Return a table, array or sparse matrix as a DataFrame in the input's row order. `names` label an array."""
    output = output.toarray() if hasattr(output, "toarray") else convert_to_pandas(output)
    frame = pd.DataFrame(output)
    if len(frame) != row_count:
        raise ValueError(f"it returned {len(frame):,} rows for {row_count:,}, and must return one row for each")
    if not frame.index.is_monotonic_increasing and frame.index.sort_values().equals(pd.RangeIndex(row_count)):
        frame = frame.sort_index()
    is_unnamed = not hasattr(output, "columns") and len(names) == frame.shape[1]
    return frame.set_axis(names if is_unnamed else list(map(str, frame.columns)), axis=1).reset_index(drop=True)


def append_bypassed_columns(
    frame: pd.DataFrame, adapter: InputAdapter, schema: Schema, rows: ParsedRows
) -> pd.DataFrame:
    """Return `frame` with the input columns that the transformer does not receive, all of which are numeric."""
    if len(adapter.columns) == len(schema.columns):
        return frame
    return frame.assign(
        **{
            column.name: rows.numbers[:, index]
            for index, column in enumerate(schema.numeric_columns)
            if column.name not in adapter.columns
        }
    )


def build_preprocessor_error(transformer: Any, method_name: str, error: Exception) -> InputError:
    """Return the error for an exception that a method of `transformer` raised, or for its invalid result."""
    return InputError(
        f"The preprocessor {type(transformer).__name__} failed in {method_name}: "
        f"{format_one_line(f'{type(error).__name__}: {error}')}"
    )
