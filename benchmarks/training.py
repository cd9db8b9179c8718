"""Measure a default run through each interface: its duration, its peak memory and the time spent after the search."""

import time

from mlflow import MlflowClient
from processes import ROOT

from benchmarks.measuring import Workload, measure_command
from voting_mlflow.formatting import Table
from voting_mlflow.search.checkpoint import Checkpoint, get_checkpoint_directory


def run_benchmark(workload: Workload) -> Table:
    options = {"data": "data.csv", "target": workload.target, "time_budget": workload.budget_seconds}
    commands = {
        "mlflow run": [
            "mlflow",
            "run",
            ROOT,
            "--env-manager",
            "local",
            *(f"-P{key}={value}" for key, value in options.items()),
        ],
        "command": ["voting-mlflow", "train", *(f"--{key}={value}" for key, value in options.items())],
    }
    client = MlflowClient()
    results = []
    client.search_experiments()  # create the store first, since that is a one-time cost of MLflow
    for name, command in commands.items():
        seconds, peak_mb, _ = measure_command(*command)
        run = client.get_run(max(client.search_model_versions(), key=lambda version: int(version.version)).run_id)
        checkpoint = Checkpoint.from_directory(get_checkpoint_directory(run.info.run_id))
        member_runs = client.search_runs(["0"], f"tags.`mlflow.parentRunId` = '{run.info.run_id}'")
        logging_seconds = (run.info.end_time - min(member.info.start_time for member in member_runs)) / 1000
        results.append(
            {
                "interface": name,
                "seconds": seconds,
                "peak MB": peak_mb,
                "search ended at": checkpoint.elapsed_seconds,
                "report and logging": logging_seconds,
            }
        )
    start_time = time.perf_counter()
    assert workload.estimator
    return [
        *results,
        dict.fromkeys(results[0]) | {"interface": "estimator", "seconds": time.perf_counter() - start_time},
    ]
