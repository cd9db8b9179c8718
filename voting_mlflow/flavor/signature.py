"""The model's MLflow signature, whose order is also the order of a Spark UDF's positional arguments."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from voting_mlflow.errors import InputError, build_unknown_name_error, format_values
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import DEFAULT_COVERAGE, DEFAULT_REASON_COUNT, Ensemble
from voting_mlflow.runtime.features.categorical import canonicalize_level
from voting_mlflow.runtime.quantiles import normalize_quantile_levels

# Spark passes every column of the signature to a positional call, so this optional one identifies such a call.
POSITIONAL_CALL_COLUMN = "(by position)"
_INPUT_SCHEMAS = ("any", "typed", "none")


def build_signature(
    ensemble: Ensemble, output: str, input_schema: str | bool, quantiles: Sequence[float]
) -> ModelSignature:
    """Return the signature, with `output` and `quantiles` as the defaults of those parameters."""
    if isinstance(input_schema, bool):
        input_schema = "any" if input_schema else "none"
    if input_schema not in _INPUT_SCHEMAS:
        raise build_unknown_name_error("input_schema", str(input_schema), _INPUT_SCHEMAS)
    levels = normalize_quantile_levels(quantiles)
    schema = ensemble.schema
    # A signature with column names rejects arrays, and DataFrames with non-string column labels.
    has_named_inputs = (
        input_schema != "none"
        and all(map(schema.original_names.get, schema.original_names.keys() & schema.names))
        and not all(map(str.isdigit, schema.all_names))
    )
    params = [ParamSpec("output", "string", output), ParamSpec("top", "long", DEFAULT_REASON_COUNT)]
    if ensemble.intervals is not None:
        params.append(ParamSpec("coverage", "double", DEFAULT_COVERAGE))
        params.append(ParamSpec("quantiles", "double", levels, (-1,)))
    return ModelSignature(
        _build_input_schema(ensemble, is_typed=input_schema == "typed") if has_named_inputs else None,
        _build_output_schema(ensemble, output, levels),
        ParamSchema(params),
    )


def validate_positional_columns(frame: pd.DataFrame, ensemble: Ensemble) -> None:
    """Raise `InputError` if a positional Spark call has too few arguments, or the target among the features."""
    positional_names = _get_positional_names(ensemble)
    target_name = ensemble.target.column.name
    expected_names = [name for name in positional_names if name != target_name]
    has_too_few_arguments = expected_names[-1] in frame and frame[expected_names[-1]].isna().all()
    if has_too_few_arguments or (target_name in positional_names and frame[POSITIONAL_CALL_COLUMN].notna().any()):
        raise InputError(
            f"Columns that are passed by position must be {format_values(expected_names)}, "
            "but the arguments may differ. Pass them by name, as in udf(struct(*df.columns))."
        )


def _get_positional_names(ensemble: Ensemble) -> list[str]:
    """Return the training table's column names up to the last one that the model reads. Spark drops the rest."""
    names = list(ensemble.schema.training_table_names or ensemble.schema.all_names)
    return names[: max(map(names.index, ensemble.schema.names)) + 1]


def _select_column_type(column: Column | None) -> Any:
    """Return the most specific type to which MLflow converts no request's value incorrectly. None is an ignored column.

    The scoring server casts 2.7 to the `long` 2, "false" to the `boolean` true, and a number to a `datetime` in
    nanoseconds, before the model sees the request. Those types are therefore never used.
    """
    if column is None or column.column_type != "number":
        return "string"
    if column.decimal_separator == ",":  # a cast in either direction would confuse 1.234 with "1.234", which is 1234
        return AnyType()
    return "string" if column.tokens or column.is_duration or column.is_percentage else "double"


def _build_input_schema(ensemble: Ensemble, *, is_typed: bool) -> Schema:
    """Return the input columns. Unless `is_typed`, they are untyped where possible, so that MLflow rejects no value."""
    schema = ensemble.schema
    positional_names = _get_positional_names(ensemble)
    string_only_names = _find_string_only_columns(ensemble)
    columns = {column.name: column for column in schema.columns}
    used_names = set(columns)
    original_names = {name: schema.original_names[name] for name in schema.names if name in schema.original_names}

    def build_column_spec(name: str, label: str) -> ColSpec:
        column_type: Any = "string" if name in string_only_names else AnyType()
        if is_typed:
            column_type = _select_column_type(columns.get(name))
        # MLflow does not look for a required column in a DataFrame's index.
        is_required = name in used_names and name not in original_names and name not in schema.index_names
        return ColSpec(column_type, label, required=is_required)

    inputs: list[Any] = [
        build_column_spec(name, name)
        for name in positional_names
        if name in used_names or name != ensemble.target.column.name
    ]
    if original_names or len(positional_names) > len(used_names):
        inputs += [
            build_column_spec(POSITIONAL_CALL_COLUMN, POSITIONAL_CALL_COLUMN),
            *(build_column_spec(name, label) for name, label in original_names.items()),
        ]
    return Schema(inputs)


def _find_string_only_columns(ensemble: Ensemble) -> set[str]:
    """Return the columns with levels such as 007 and 07, which a CSV parser merges unless they are strings."""
    return {
        ensemble.encoder_schema.categorical_columns[encoder.column_index].name
        for encoder in ensemble.encoder.category_encoders
        if any(
            count > 1 and (key or "").replace(".", "").isdigit()
            for key, count in Counter(map(canonicalize_level, encoder.levels)).items()
        )
    }


def _build_output_schema(ensemble: Ensemble, output: str, quantiles: Sequence[float]) -> Schema:
    """Return columns, also for an array: `spark_udf` infers an array type from a tensor, and none for strings."""
    predictions = ensemble.predict(ensemble.example, output, quantiles=quantiles)
    frame = predictions if isinstance(predictions, pd.DataFrame) else pd.DataFrame({"prediction": predictions})
    column_types = {"f": "double", "i": "long", "b": "boolean"}
    return Schema([ColSpec(column_types.get(frame[name].dtype.kind, "string"), name) for name in frame])
