"""The benchmark workload, and the measurement of time and memory."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
from processes import start_process
from samples import make_labeled_table, make_numeric_table

import voting_mlflow as vm

_ROUND_COUNT = 30


@dataclass
class Workload:
    """The table, its target column and the time budget that all benchmarks use."""

    table: pd.DataFrame
    target: str
    budget_seconds: float

    @classmethod
    def from_arguments(
        cls, path: Path | None, target: str, budget_seconds: float, *, column_count: int | None
    ) -> Workload:
        """Read the table at `path` or generate one, and write it to data.csv in the working directory."""
        if column_count:
            table = make_numeric_table(5000, column_count=column_count).rename(columns={"y": target})
        elif path is None:
            table = make_labeled_table(target, row_count=50_000)
        else:
            table = pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
        table.to_csv("data.csv", index=False)
        return cls(table, target, budget_seconds)

    @cached_property
    def estimator(self) -> Any:
        """An estimator fitted with default options, which is also saved to the directory `model`."""
        is_regression = vm.inspect(self.table, self.target).task == "regression"
        estimator_class = vm.TunedVotingRegressor if is_regression else vm.TunedVotingClassifier
        model = estimator_class(time_budget=self.budget_seconds).fit(
            self.table.drop(columns=self.target), self.table[self.target]
        )
        vm.save_model(model, "model")
        return model

    def sample_rows(self, row_count: int) -> pd.DataFrame:
        """Return `row_count` rows without the target, sampled with replacement."""
        return self.table.drop(columns=self.target).sample(row_count, replace=True, random_state=0, ignore_index=True)


def measure_median_seconds(call: Callable[[], Any], duration_seconds: float = 1.0) -> float:
    return measure_interleaved_medians([call], duration_seconds)[0]


def measure_interleaved_medians(calls: list[Callable[[], Any]], duration_seconds: float) -> list[float]:
    """Return each call's median seconds, over about `duration_seconds` each. A slower call is timed once.

    The calls are interleaved, because a shared machine's speed drifts by more than some of them differ.
    """
    timings: list[list[float]] = [[] for _ in calls]
    for round_number in range(1, _ROUND_COUNT + 1):
        for call, durations in zip(calls, timings, strict=True):
            while sum(durations) < duration_seconds * round_number / _ROUND_COUNT:
                start_time = time.perf_counter()
                call()
                durations.append(time.perf_counter() - start_time)
    return [statistics.median(durations) for durations in timings]


def measure_process_tree_mb(pid: int) -> float:
    """Return the memory of a process and its descendants in MB, with shared pages counted once."""
    total_bytes = 0
    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total_bytes += getattr(memory, "pss", memory.rss)
    return total_bytes / 1e6


def measure_command(*command: Any) -> tuple[float, float, str]:
    """Run a command, and return its duration in seconds, its peak memory in MB and its output."""
    start_time = time.perf_counter()
    peak_mb = 0.0
    sample_time = 0.0
    with start_process(*command) as process:
        while process.poll() is None:
            if time.perf_counter() - sample_time > 0.5:
                peak_mb = max(peak_mb, measure_process_tree_mb(process.pid))
                sample_time = time.perf_counter()
            time.sleep(0.02)
        if process.returncode:
            raise RuntimeError(process.read_output())
        return time.perf_counter() - start_time, peak_mb, process.read_output()
