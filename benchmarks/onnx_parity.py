"""Compare exported ONNX graphs with their models on every table of the given suite directories.

    python -m benchmarks.onnx_parity SUITE_DIRECTORY...

Each model is a uniform vote of all default families, so every converter contributes. It is compared on held-out rows,
in which a tenth of the values is replaced by missing ones, and a tenth of the categories by new ones. Free text
cannot be exported, so a table that has such a column is trained again with the column type `category` for it.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import voting_mlflow as vm
from voting_mlflow.export.ensemble import build_onnx_model
from voting_mlflow.export.verification import TOLERANCE, build_feeds, create_session, verify_export
from voting_mlflow.runtime.schema import Schema

MAX_TRAINING_ROW_COUNT = 2000
MAX_TEST_ROW_COUNT = 500
REPLACED_FRACTION = 0.1


def select_rows(table: pd.DataFrame, time_column: str | None, row_count: int) -> pd.DataFrame:
    """Return a random sample or, in time order, the latest rows of enough series to span the table's period."""
    if time_column is None:
        return table.sample(min(row_count, len(table)), random_state=0)
    for name in table.select_dtypes(exclude=["number", "datetime", "datetimetz", "bool"]):
        counts = table[name].value_counts().sample(frac=1, random_state=0)
        sample = table[table[name].isin(counts.index[counts.cumsum() - counts < row_count])]
        table = sample if sample[time_column].nunique() == table[time_column].nunique() else table
    return table.sort_values(time_column, kind="stable").tail(row_count)


def perturb_rows(table: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    """Return `table` with missing values, respelled categories and new categories."""
    rng = np.random.default_rng(0)
    table = table.copy()
    for column in schema.columns:
        values = table[column.name]
        draws = rng.random(len(table)) / REPLACED_FRACTION
        if not column.is_numeric:
            texts = values.astype(str)
            values = values.astype(object).mask(draws < 3, texts.str.upper()).mask(draws < 2, "new " + texts + " 12")
        table[column.name] = values.mask(draws < 1)
    return table


def measure_parity(directory: Path, entry: dict[str, Any]) -> dict[str, Any]:
    """Train on one table, and return the largest difference in probability or in target standard deviations."""
    time_column = entry.get("time_column")
    table = pd.read_parquet(directory / entry["file"])
    table = select_rows(table, time_column, MAX_TRAINING_ROW_COUNT + MAX_TEST_ROW_COUNT)
    target = table.pop(entry["target"])
    training_row_count = len(table) - min(MAX_TEST_ROW_COUNT, len(table) // 5)
    estimator_class = vm.TunedVotingRegressor if entry["task"] == "regression" else vm.TunedVotingClassifier
    estimator = estimator_class(
        max_trials=1, folds=2, weights="uniform", n_jobs=1, time_column=time_column, random_state=0
    )
    ensemble = estimator.fit(table[:training_row_count], target[:training_row_count]).ensemble_
    column_types = {column.name: "category" for column in ensemble.schema.columns if column.column_type == "text"}
    if column_types:
        estimator.set_params(kinds=column_types)
        ensemble = estimator.fit(table[:training_row_count], target[:training_row_count]).ensemble_
    serialized_model = build_onnx_model(ensemble, entry["name"]).SerializeToString()
    rows = ensemble.schema.parse_rows(perturb_rows(table[training_row_count:], ensemble.schema))
    expected = ensemble.predict_scores(rows)
    actual = create_session(serialized_model).run(None, build_feeds(ensemble.schema, rows))[-1]
    scale = 1.0 if ensemble.classes else target.std()
    result = {
        "table": entry["name"],
        "difference": float(np.abs(actual.reshape(expected.shape) - expected).max() / scale),
        "size_bytes": len(serialized_model),
        "text_as_category": list(column_types),
        "members": list(ensemble.weights),
        "blocks": sorted({block.name for block, _ in ensemble.encoder.block_offsets}),
    }
    try:
        return result | {"synthetic_difference": verify_export(ensemble, serialized_model)}
    except vm.TrainingError as error:
        return result | {"error": str(error)}


def main() -> int:
    """Print one JSON line per table, and return 1 if any exceeds the tolerance or fails to export."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, help="each contains a manifest.json")
    parser.add_argument("--tables", nargs="+", help="only the tables with these names")
    arguments = parser.parse_args()
    has_failed = False
    for directory in arguments.directories:
        for entry in json.loads((directory / "manifest.json").read_text()):
            if arguments.tables is None or entry["name"] in arguments.tables:
                result = measure_parity(directory, entry)
                print(json.dumps(result), flush=True)
                has_failed |= "error" in result or not result["difference"] <= TOLERANCE
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
