"""Fit the user's transformer, and build the dataset that members are trained on from its output."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.schema_inference import ParsedColumn, build_schema_and_rows, get_ignore_reason, parse_column
from voting_mlflow.data.splits import IndexSplit
from voting_mlflow.data.type_inference import ParseOptions, infer_column_type, sample_values
from voting_mlflow.errors import InputError, format_values
from voting_mlflow.families.custom import build_input_adapter, clone_with_seed
from voting_mlflow.families.specs import find_required_columns
from voting_mlflow.features.background import build_background, build_input_example
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.custom_preprocessor import (
    CustomPreprocessor,
    append_bypassed_columns,
    build_preprocessor_error,
    build_transformer_input,
    convert_transformer_output,
)
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.records import ExternalObject
from voting_mlflow.runtime.schema import Schema, deduplicate_names
from voting_mlflow.training.settings import TrainingSettings


@dataclass(frozen=True)
class TransformedDataset:
    """A dataset before and after the option `preprocessor`. Without that option, the two are the same."""

    input_data: Dataset
    output_data: Dataset
    preprocessor: CustomPreprocessor | None = None

    def attach_preprocessor(self, ensemble: Ensemble) -> Ensemble:
        """Return `ensemble`, which was built from `output_data`, as a model that takes the input columns."""
        if self.preprocessor is None:
            return ensemble
        schema = self.input_data.schema
        rows = self.input_data.rows
        example = build_input_example(schema, rows)
        try:
            self.preprocessor.transform_rows(schema, schema.parse_rows(example))
        except InputError as error:
            raise InputError(f"{error} A served preprocessor must accept a single row, with any category.") from error
        return replace(
            ensemble,
            schema=schema,
            preprocessor=self.preprocessor,
            example=example,
            background=build_background(schema, rows),
        )


def transform_dataset(data: Dataset, settings: TrainingSettings, fold: IndexSplit | None = None) -> TransformedDataset:
    """Fit a clone of `settings.preprocessor` on `data`, or on the training rows of `fold`, and apply it.

    With `fold`, the result has its training rows followed by its validation rows. As in a scikit-learn pipeline, the
    former pass through `fit_transform`, which a target encoder cross-fits, and the latter through `transform`.
    """
    if settings.preprocessor is None:
        return TransformedDataset(data, data)
    train = data if fold is None else data.take(fold.train)
    all_data = data if fold is None else data.take(np.concatenate([fold.train, fold.valid]))
    # User code cannot be constrained, and the exposure is applied outside the members.
    bypassed_names = {
        name for name in data.schema.names if name in (*data.target.monotone, data.target.exposure_column)
    }
    adapter = replace(
        build_input_adapter(train, build_input_example(train.schema, train.rows)),
        columns=tuple(name for name in data.schema.names if name not in bypassed_names),
    )
    transformer = clone_with_seed(settings.preprocessor, settings.seed)
    y = pd.Series(train.target.labels[train.y] if train.target.classes else train.y, name=train.target.column.name)
    try:
        output = _fit_transform(transformer, build_transformer_input(adapter, train.schema, train.rows), y)
        names = () if hasattr(output, "columns") else _get_output_names(transformer)
        frame = convert_transformer_output(output, len(train), names)
        names = tuple(frame.columns)
        if len(set(names)) < len(names):
            raise ValueError(
                f"it returned duplicate column names: {format_values(frame.columns[frame.columns.duplicated()])}"
            )
        if fold is not None:
            output = transformer.transform(build_transformer_input(adapter, data.schema, data.rows.take(fold.valid)))
            valid_frame = convert_transformer_output(output, len(fold.valid), names)[list(names)]
            frame = pd.concat([frame, valid_frame], ignore_index=True)
    except Exception as error:  # user code may raise any type
        hint = f" It does not receive {format_values(sorted(bypassed_names))} (monotone or exposure_column)."
        message = build_preprocessor_error(transformer, "training", error)
        raise InputError(f"{message}{hint if bypassed_names else ''}") from error
    frame = append_bypassed_columns(frame.infer_objects(), adapter, data.schema, all_data.rows)
    output_data = _build_output_dataset(frame, all_data, bypassed_names, find_required_columns(settings.members))
    return TransformedDataset(
        all_data, output_data, CustomPreprocessor(ExternalObject(transformer), adapter, names, output_data.schema)
    )


def _fit_transform(transformer: Any, X: Any, y: pd.Series) -> Any:
    if hasattr(transformer, "fit_transform"):
        return transformer.fit_transform(X, y)
    transformer.fit(X.copy(), y)
    return transformer.transform(X)


def _get_output_names(transformer: Any) -> tuple[str, ...]:
    """Return the names of an array's columns, or () if `transformer` does not report them."""
    with suppress(AttributeError, TypeError, ValueError):
        return tuple(deduplicate_names(map(str, transformer.get_feature_names_out())))
    return ()


def _build_output_dataset(
    frame: pd.DataFrame, data: Dataset, bypassed_names: set[str], required_names: set[str] | None
) -> Dataset:
    """Return `data` with the columns of `frame` as its features, except for empty or constant ones and identifiers."""
    parsed_columns = []
    for name in frame:
        parsed_column = _parse_output_column(name, frame[name], data.schema)
        if name not in bypassed_names and name not in (required_names or ()):
            reason = get_ignore_reason(parsed_column, required_names is not None, False)
            parsed_column = replace(parsed_column, ignore_reason=reason)
        parsed_columns.append(parsed_column)
    if all(parsed_column.ignore_reason for parsed_column in parsed_columns):
        raise InputError("The preprocessor returns no usable column: each is empty, constant or an identifier.")
    schema, rows = build_schema_and_rows(parsed_columns, ReadContext())
    # Trends and seasons are fitted on `times` and predicted from the time column, so the two must still be equal.
    has_time_column = any(
        column.name == data.time_column and np.array_equal(rows.numbers[:, index], data.times)  # type: ignore[arg-type]
        for index, column in enumerate(schema.numeric_columns)
    )
    return replace(
        data, schema=schema, rows=rows, is_from_array=False, time_column=data.time_column if has_time_column else None
    )


def _parse_output_column(name: str, values: pd.Series, input_schema: Schema) -> ParsedColumn:
    """Parse a column by its dtype, so that no value that the transformer returns for a later row is invalid."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return parse_column(name, values, ParseOptions(), "category")
    if values.dtype.kind in "biuf":
        column = Column(name, "number")
        return ParsedColumn(column, column.parse_numeric(values), [])
    if values.dtype.kind in "mM":
        return parse_column(name, values, ParseOptions())
    column_type = next((column.column_type for column in input_schema.categorical_columns if column.name == name), None)
    if column_type is None:
        with suppress(InputError):  # an ambiguous number or date
            column_type = infer_column_type(name, sample_values(values), ParseOptions(), None).column_type
    return parse_column(name, values, ParseOptions(), "text" if column_type == "text" else "category")
