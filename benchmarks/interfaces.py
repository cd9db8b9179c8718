"""Print the milliseconds to predict one row and a batch through each interface, as Markdown, and the cost of reasons.

    python -m benchmarks.interfaces TABLE.parquet TARGET [--rows 100000] [--columns 2000]

The model is a uniform vote of LightGBM, a linear model and a network, so that it does not depend on a timed search.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import mlflow.pyfunc
import numpy as np
import pandas as pd
import requests
from processes import ROOT, run_command, start_model_server
from samples import QUICK_OPTIONS

import voting_mlflow as vm
from benchmarks.measuring import measure_median_seconds
from benchmarks.serving import build_request_body, post_request
from voting_mlflow.export.ensemble import build_onnx_model
from voting_mlflow.export.verification import build_feeds, create_session
from voting_mlflow.flavor.bundle import LOADER_MODULE
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.explanations import compute_shapley_values

INPUT_SCHEMAS = ("any", "typed", "none")
MODEL_LABELS = {name: f"`input_schema={name}`" for name in INPUT_SCHEMAS} | {"checked": "if MLflow checks each value"}
MAX_TRAINING_ROW_COUNT = 3000
EXPLAINED_ROW_COUNT = 20
INFORMATIVE_COLUMN_COUNT = 40
Interface = tuple[str, Callable[[Any], Any], Callable[[pd.DataFrame], Any]]  # name, predict, prepare its input


def save_models(ensemble: Ensemble) -> None:
    """Save a model for each input schema, and a copy whose other loader name makes MLflow check each value."""
    for name in INPUT_SCHEMAS:
        vm.save_model(ensemble, name, input_schema=name)
    path = Path(shutil.copytree("any", "checked"), "MLmodel")
    path.write_text(path.read_text().replace(LOADER_MODULE, "voting_mlflow.flavor"))


def send_request(session: requests.Session, url: str, body: str) -> None:
    post_request(session, url, body).raise_for_status()


def write_csv(rows: pd.DataFrame) -> str:
    rows.to_csv("rows.csv", index=False)
    return "rows.csv"


def iterate_interfaces(ensemble: Ensemble, stack: ExitStack) -> Iterator[Interface]:
    """Yield each interface once it is ready, so that no server starts during another's measurement."""
    yield "`vm.load_model`", vm.load_model("any").predict, pd.DataFrame.copy
    for name, label in MODEL_LABELS.items():
        yield f"pyfunc, {label}", mlflow.pyfunc.load_model(name).predict, pd.DataFrame.copy
    for name, label in MODEL_LABELS.items():
        server = stack.enter_context(start_model_server(name, PYTHONPATH=str(ROOT)))
        predict = partial(send_request, stack.enter_context(requests.Session()), server.url)
        yield f"REST, {label}", predict, build_request_body
    command = (sys.executable, "-m", "voting_mlflow", "predict", "any", "--out", "out.csv")
    yield "`predict`, from a directory", partial(run_command, *command, PYTHONPATH=str(ROOT)), write_csv
    session = create_session(build_onnx_model(ensemble, "benchmark").SerializeToString())
    schema = ensemble.schema
    yield "onnxruntime", partial(session.run, None), lambda rows: build_feeds(schema, schema.parse_rows(rows))


def print_interface_table(table: pd.DataFrame, target: str, row_count: int) -> None:
    training_rows = table.sample(min(len(table), MAX_TRAINING_ROW_COUNT), random_state=0)
    is_regression = vm.inspect(training_rows, target).task == "regression"
    estimator_class = vm.TunedVotingRegressor if is_regression else vm.TunedVotingClassifier
    estimator = estimator_class(["lightgbm", "linear", "mlp"], weights="uniform", random_state=0, **QUICK_OPTIONS)
    ensemble = estimator.fit(training_rows.drop(columns=target), training_rows[target]).ensemble_
    save_models(ensemble)
    rows = table.drop(columns=target).sample(row_count, replace=True, random_state=0, ignore_index=True)
    print(f"| Interface | 1 row | {row_count:,} rows |\n|---|---|---|")
    with ExitStack() as stack:
        for name, predict, prepare_input in iterate_interfaces(ensemble, stack):
            predict(prepare_input(rows[:200]))
            timings = [
                1000 * measure_median_seconds(partial(predict, prepare_input(batch)), duration_seconds)
                for batch, duration_seconds in ((rows[:1], 0.5), (rows, 1.5))
            ]
            print(f"| {name} | {' | '.join(f'{float(f"{timing:.2g}"):,g}' for timing in timings)} |", flush=True)


def print_reason_cost(column_count: int) -> None:
    """Explain a regression with many informative columns, an interaction and a threshold."""
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(1000 + EXPLAINED_ROW_COUNT, column_count))
    y = matrix[:, -INFORMATIVE_COLUMN_COUNT:] @ rng.normal(size=INFORMATIVE_COLUMN_COUNT)
    y += 2 * matrix[:, 0] * matrix[:, 1] + 4 * (matrix[:, 2] > 1.7) + rng.normal(size=len(y))
    estimator = vm.TunedVotingRegressor(["lightgbm", "linear"], weights="uniform", random_state=0, **QUICK_OPTIONS)
    ensemble = estimator.fit(matrix[EXPLAINED_ROW_COUNT:], y[EXPLAINED_ROW_COUNT:]).ensemble_
    rows = ensemble.schema.parse_rows(matrix[:EXPLAINED_ROW_COUNT])
    start_time = time.perf_counter()
    ensemble.predict_rows(rows.take(slice(1)), "reasons")
    first_seconds = time.perf_counter() - start_time
    seconds = measure_median_seconds(partial(ensemble.predict_rows, rows, "reasons")) / len(rows)
    start_time = time.perf_counter()
    output_indices = np.zeros(len(rows), dtype=int)
    expected = compute_shapley_values(ensemble.predict_scores, ensemble.require_background(), rows, output_indices)
    exact_seconds = (time.perf_counter() - start_time) / len(rows)
    top_names = np.array(ensemble.schema.names)[np.abs(expected[:, :-1]).argmax(axis=1)]
    match_count = (ensemble.predict_rows(rows, "reasons")["reason_1"] == top_names).sum()
    print(
        f"\nOn {column_count:,} columns, reasons take {seconds:.2g} s a row ({first_seconds:.2g} s for the first), "
        f"against {exact_seconds:.2g} s with every step. The top column agrees on {match_count} of {len(rows)} rows."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("target")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--columns", type=int, default=2000)
    arguments = parser.parse_args()
    table = pd.read_parquet(arguments.data)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
        print_interface_table(table, arguments.target, arguments.rows)
    print_reason_cost(arguments.columns)


if __name__ == "__main__":
    main()
