"""The interface between schedulers and executors: fit tasks, their results, and the loop that exchanges them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from voting_mlflow.families.base import Params
from voting_mlflow.runtime.predictors.base import Predictor

REFIT_FOLD = -1  # the fold index of a fit on all rows, which has no validation rows


@dataclass(frozen=True, kw_only=True)
class FitTask:
    """A request to fit one configuration of one member on one fold."""

    member_name: str
    trial_number: int
    fold: int
    params: Params
    seed: int
    keep_model: bool = True
    # Resource limits
    max_row_count: float = math.inf
    fit_budget_seconds: float = math.inf  # the duration that the family plans for, if less than the job's fit budget
    round_count: int | None = None
    thread_count: int = 1
    soft_timeout_seconds: float = math.inf  # an iterative fit then stops, and returns its current model
    hard_timeout_seconds: float = math.inf  # the worker is then killed

    @property
    def key(self) -> tuple[str, int, int]:
        """The identifier that matches a `TaskResult` to this task."""
        return self.member_name, self.trial_number, self.fold

    def build_failed_result(self, duration_seconds: float, error: str, *, timed_out: bool = False) -> TaskResult:
        """Return a result that reports `error` for this task."""
        return TaskResult(key=self.key, duration_seconds=duration_seconds, error=error, timed_out=timed_out)


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    """The model and validation scores of one `FitTask`, or its error."""

    key: tuple[str, int, int]  # (member_name, trial_number, fold)
    duration_seconds: float = 0.0
    compilation_seconds: float = 0.0  # not included in `duration_seconds`
    error: str | None = None
    timed_out: bool = False  # `error` reports that the fit exceeded `hard_timeout_seconds`
    predictor: Predictor | None = None
    scores: np.ndarray | None = None  # raw scores, (validation_row_count, output_count)
    link_type: str = ""
    loss: float = math.nan
    round_count: int | None = None
    notes: tuple[str, ...] = ()
    derived_params: Params = field(default_factory=dict)


class Executor(Protocol):
    """A pool of workers for one `FitJob`. A task may be submitted only while a worker is idle."""

    def count_workers(self) -> int: ...
    def count_idle_workers(self) -> int: ...
    def submit_task(self, task: FitTask) -> None: ...
    def wait_for_results(self, timeout: float) -> list[TaskResult]: ...
    def close(self) -> None: ...


class TaskScheduler(Protocol):
    """A source of tasks. It is busy while a task that it still needs has no result."""

    @property
    def remaining_seconds(self) -> float: ...
    @property
    def is_busy(self) -> bool: ...
    @property
    def is_finished(self) -> bool: ...
    def create_next_task(self, worker_count: int) -> FitTask | None: ...
    def record_result(self, result: TaskResult) -> None: ...


def run_scheduler(
    scheduler: TaskScheduler, executor: Executor, *, on_tick: Callable[[], None], poll_interval_seconds: float = 0.2
) -> None:
    """Run the tasks of `scheduler` on `executor` until it finishes or has no work, calling `on_tick` per poll."""
    while not scheduler.is_finished:
        while executor.count_idle_workers() and (task := scheduler.create_next_task(executor.count_workers())):
            executor.submit_task(task)
        if executor.count_idle_workers() and not scheduler.is_busy:
            return
        for result in executor.wait_for_results(
            min(scheduler.remaining_seconds, poll_interval_seconds) if scheduler.remaining_seconds > 0 else 0.05
        ):
            scheduler.record_result(result)
        on_tick()
