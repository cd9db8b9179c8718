"""Measure the milliseconds to predict 1, 100 and 100,000 rows through each interface, with load time and memory."""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
import requests
from processes import ROOT, start_model_server

import voting_mlflow as vm
from benchmarks.baseline import build_equivalent_ensembles, save_baseline_model
from benchmarks.measuring import (
    Workload,
    measure_command,
    measure_interleaved_medians,
    measure_median_seconds,
    measure_process_tree_mb,
)
from voting_mlflow.formatting import Table

BATCH_SIZES = (1, 100, 100_000)
BASELINES = (("  libraries", "libraries"), ("  nothing", "nothing"))


def build_request_body(rows: pd.DataFrame) -> str:
    return f'{{"dataframe_split": {rows.to_json(orient="split", index=False, date_format="iso", double_precision=15)}}}'


def post_request(session: requests.Session, url: str, body: str) -> requests.Response:
    return session.post(f"{url}/invocations", body, headers={"Content-Type": "application/json"})


@dataclass
class Interface:
    name: str
    predict: Callable[[Any], Any]
    inputs: dict[int, Any]  # by batch size
    load_seconds: float | None = None


def measure_interfaces(interfaces: list[Interface]) -> Table:
    results: Table = [{"interface": interface.name} for interface in interfaces]
    for batch_size in BATCH_SIZES:
        calls = [partial(interface.predict, interface.inputs[batch_size]) for interface in interfaces]
        for row, seconds in zip(
            results, measure_interleaved_medians(calls, 3.0 if batch_size == 1 else 1.0), strict=True
        ):
            row[f"{batch_size:,} rows"] = 1000 * seconds
    return [
        row | {"load s": interface.load_seconds, "peak MB": None}
        for row, interface in zip(results, interfaces, strict=True)
    ]


def run_benchmark(workload: Workload) -> Table:
    batches = {batch_size: workload.sample_rows(batch_size) for batch_size in BATCH_SIZES}
    ensemble, baseline = build_equivalent_ensembles(workload)
    scores = [
        model.predict_proba(batches[100]) if model.classes else model.predict(batches[100])
        for model in (ensemble, baseline)
    ]
    print(f"\nMembers: {json.dumps(ensemble.weights)}")
    print(f"Largest difference from the libraries: {np.abs(scores[0] - scores[1]).max():.1g}")
    vm.save_model(ensemble, "ours")
    vm.save_model(ensemble, "unchecked", input_schema="none")
    save_baseline_model(baseline, "libraries")
    save_baseline_model(None, "nothing")
    results = measure_interfaces(build_local_interfaces(workload.estimator, baseline, batches)) + measure_rest(batches)
    return results + measure_file_commands(batches, list(results[0]))


def build_local_interfaces(estimator: Any, baseline: Any, batches: dict[int, pd.DataFrame]) -> list[Interface]:
    ensemble = vm.load_model("ours")
    dict_batches = {
        batch_size: rows.to_dict("list") if batch_size > 1 else rows.iloc[0].to_dict()
        for batch_size, rows in batches.items()
    }
    interfaces = [
        Interface("estimator", estimator.predict, batches),
        Interface("load_model", ensemble.predict, batches, measure_median_seconds(partial(vm.load_model, "ours"))),
        Interface("  libraries", baseline.predict, batches),
        Interface("load_model, from a dict", ensemble.predict, dict_batches),
        Interface("  libraries", baseline.predict, dict_batches),
    ]
    for name, path in (("pyfunc", "ours"), ("  without input schema", "unchecked"), *BASELINES):
        load = partial(mlflow.pyfunc.load_model, path)
        interfaces.append(Interface(name, load().predict, batches, measure_median_seconds(load, 0.2)))
    return interfaces


def measure_rest(batches: dict[int, pd.DataFrame]) -> Table:
    bodies = {batch_size: build_request_body(rows) for batch_size, rows in batches.items()}
    interfaces = []
    servers = []

    def send_request(session: requests.Session, url: str, body: str) -> None:
        post_request(session, url, body).raise_for_status()

    with ExitStack() as stack:
        for name, path in (("REST", "ours"), *BASELINES):
            start_time = time.perf_counter()
            servers.append(stack.enter_context(start_model_server(path, PYTHONPATH=f"{ROOT}:{ROOT}/tests/support")))
            predict = partial(send_request, stack.enter_context(requests.Session()), servers[-1].url)
            interfaces.append(Interface(name, predict, bodies, time.perf_counter() - start_time))
        results = measure_interfaces(interfaces)
        return [
            row | {"peak MB": measure_process_tree_mb(server.pid)} for row, server in zip(results, servers, strict=True)
        ]


def measure_file_commands(batches: dict[int, pd.DataFrame], columns: list[str]) -> Table:
    results: Table = []
    commands = {
        "command": ("voting-mlflow", "predict", "ours", "rows.csv", "--out", "out.csv"),
        "mlflow run": (
            "mlflow",
            "run",
            ROOT,
            "--env-manager=local",
            "-epredict",
            "-Pmodel_uri=ours",
            "-Pdata=rows.csv",
            "-Pout=out.csv",
        ),
    }
    for name, command in commands.items():
        results.append(dict.fromkeys(columns) | {"interface": name})
        for batch_size, rows in batches.items():
            rows.to_csv("rows.csv", index=False)
            seconds, peak_mb, _ = measure_command(*command)
            results[-1] |= {f"{batch_size:,} rows": 1000 * seconds, "peak MB": peak_mb}
    return results
