"""`inspect`: report how a table is parsed, without training."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.commands.inputs import load_table, prefix_errors_with_path
from voting_mlflow.data.dataset import ColumnRoles, build_dataset, resolve_column_types
from voting_mlflow.data.schema_inference import (
    ParsedColumn,
    build_parsing_notes,
    infer_parse_options,
    parse_column,
    parse_features,
)
from voting_mlflow.data.type_inference import ParseOptions
from voting_mlflow.evaluation.leakage import detect_target_leakage
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.options import CommandOptions, document_options, resolve_options


@dataclass(frozen=True)
class InspectionResult:
    """The result of `inspect`.

    Attributes
    ----------
    rows : int
        The number of rows.
    columns : list of dict
        Each column's ``name``, its type as ``kind``, and its number of ``missing`` values.
    target, task : str or None
        The target column and the inferred task, if a target was specified.
    notes : list of str
        A note for each inference that training would make.
    """

    rows: int
    columns: list[dict[str, Any]]
    target: str | None
    task: str | None
    notes: list[str]


@document_options("inspect")
def inspect(data: Any = None, target: str | None = None, **options: Any) -> InspectionResult:
    """Report how a table is parsed, without training.

    Returns
    -------
    InspectionResult
        Each column's type and number of missing values, the task, and a note for each inference that training makes.
    """
    # Nothing is stored, so the notes may quote rare values.
    resolved_options = replace(resolve_options("inspect", {"data": data, "target": target, **options}), store_rows=True)
    table, context = load_table(resolved_options)
    with prefix_errors_with_path(resolved_options.data):
        return _inspect_table(table, resolved_options, context)


def _inspect_table(table: pd.DataFrame, options: CommandOptions, context: ReadContext) -> InspectionResult:
    if (target := ColumnRoles.from_options(table, options, context).target) is None:
        parse_options = infer_parse_options(table, options, context)
        parsed_columns = parse_features(table, parse_options, resolve_column_types(table, options))
        notes = [*context.notes, *build_parsing_notes(parsed_columns, parse_options)]
        return InspectionResult(len(table), list(map(_describe_column, parsed_columns)), None, None, notes)
    dataset, parsed_columns = build_dataset(table, options, context)
    features = {parsed_column.column.name: parsed_column for parsed_column in parsed_columns}
    parse_options = ParseOptions(dataset.target.column.decimal_separator, options.date_order, options.missing)
    return InspectionResult(
        rows=len(table),
        columns=[
            _describe_column(features.get(name) or parse_column(name, table[name], parse_options)) for name in table
        ],
        target=target,
        task=dataset.target.task,
        notes=[*dataset.notes, *detect_target_leakage(dataset)],
    )


def _describe_column(parsed_column: ParsedColumn) -> dict[str, Any]:
    return {
        "name": parsed_column.column.name,
        "kind": "ignored" if parsed_column.ignore_reason else parsed_column.column.column_type,
        "missing": int(np.count_nonzero(parsed_column.is_missing)),
    }
