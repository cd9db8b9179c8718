"""Measure the driver's CPU time per dispatched fit, which limits the number of workers that it can saturate."""

import time
from contextlib import ExitStack

from processes import find_free_port, start_process

import voting_mlflow as vm
from benchmarks.measuring import Workload
from voting_mlflow.formatting import Table

_ROW_COUNT = 10_000


def run_benchmark(workload: Workload) -> Table:
    sample = workload.table[:_ROW_COUNT]
    port = find_free_port()
    results = []
    is_regression = vm.inspect(sample, workload.target).task == "regression"
    estimator_class = vm.TunedVotingRegressor if is_regression else vm.TunedVotingClassifier
    loopback_arguments = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host", "127.0.0.1")
    with ExitStack() as stack:
        stack.enter_context(start_process("dask", "scheduler", "--port", port, *loopback_arguments))
        stack.enter_context(
            start_process(
                "dask", "worker", f"tcp://127.0.0.1:{port}", "--nthreads", 2, "--no-nanny", *loopback_arguments
            )
        )
        for name, scheduler in (("local", None), ("dask", f"tcp://127.0.0.1:{port}")):
            start_time = time.process_time()
            model = estimator_class(["lightgbm", "mlp", "linear"], max_trials=8, scheduler=scheduler)
            trials = model.fit(sample.drop(columns=workload.target), sample[workload.target]).trials_
            fit_count = sum(len(trial.fold_losses) for trial in trials)
            driver_seconds = time.process_time() - start_time
            worker_seconds = sum(trial.seconds for trial in trials)
            results.append(
                {
                    "pool": name,
                    "fits": fit_count,
                    "driver ms per fit": 1000 * driver_seconds / fit_count,
                    "ms per fit": 1000 * worker_seconds / fit_count,
                    "saturated workers": worker_seconds / driver_seconds,
                }
            )
    return results
