"""Select the executor for the execution options, and implement the one for a Dask cluster.

Each Dask thread delegates its tasks to a local worker process. The results therefore equal those of `LocalExecutor`,
and a member that hangs or crashes terminates a subprocess instead of one Dask worker after another.
"""

import pickle
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle

from voting_mlflow.errors import InputError, TrainingError, require_extra
from voting_mlflow.execution.job import FitJob
from voting_mlflow.execution.pool import LocalExecutor, prestart_workers
from voting_mlflow.execution.tasks import Executor, FitTask, TaskResult
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.options.options import ExecutionOptions
from voting_mlflow.resources import resolve_worker_count

_NO_WORKER_TIMEOUT_SECONDS = 120.0


def start_workers(members: Iterable[MemberSpec], options: ExecutionOptions) -> None:
    """Start the local workers in the background, so that they import the members' libraries in advance."""
    if not options.scheduler:
        prestart_workers(
            resolve_worker_count(options.n_jobs), [library for member in members for library in member.libraries]
        )


def count_workers(options: ExecutionOptions) -> int:
    """Return the number of fits that can run concurrently: local processes, or threads in the Dask cluster."""
    if not options.scheduler:
        return resolve_worker_count(options.n_jobs)
    with closing(_connect_client(options.scheduler)) as client:
        return max(1, sum(client.nthreads().values()))


def open_executor(job: FitJob, options: ExecutionOptions) -> Executor:
    """Return a Dask executor if `options.scheduler` is set, and otherwise a local one. The caller must close it."""
    return (
        DaskExecutor(job, options.scheduler)
        if options.scheduler
        else LocalExecutor(job, resolve_worker_count(options.n_jobs))
    )


class DaskExecutor:
    """An `Executor` that runs one task on each thread of a Dask cluster."""

    def __init__(self, job: FitJob, address: str) -> None:
        self._client = _connect_client(address)
        self._job_key = f"voting-mlflow-{uuid.uuid4().hex}"  # also the name of the event that cancels its tasks
        with warnings.catch_warnings():
            # Scattered data is lost with the workers that store it, whereas a task's argument can be sent again.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._job_future = self._client.submit(_RemoteJob, cloudpickle.dumps(job), key=self._job_key)
        self._finished_futures: SimpleQueue[Any] = SimpleQueue()
        self._running_tasks: dict[Any, tuple[FitTask, str]] = {}  # future: (task, worker address)
        self._thread_counts: dict[str, int] = {}  # by worker address
        self._fetch_timeout = 1.0
        self._last_refresh_time = 0.0
        self._last_worker_seen_time = time.monotonic()

    def count_workers(self) -> int:
        return max(1, self._count_threads())

    def count_idle_workers(self) -> int:
        return max(0, self._count_threads() - len(self._running_tasks))

    def submit_task(self, task: FitTask) -> None:
        # By default, Dask would queue every task on the one worker that already stores the job.
        task_counts = Counter(address for _, address in self._running_tasks.values())
        address = max(self._thread_counts, key=lambda address: self._thread_counts[address] - task_counts[address])
        future = self._client.submit(
            _RemoteJob.run_task,
            self._job_future,
            task,
            self._job_key,
            pure=False,
            workers=[address],
            allow_other_workers=True,
        )
        self._running_tasks[future] = task, address
        future.add_done_callback(self._finished_futures.put)

    def wait_for_results(self, timeout: float) -> list[TaskResult]:
        try:
            future = self._finished_futures.get(timeout=timeout)
        except Empty:
            return []
        task, address = self._running_tasks.pop(future)
        try:
            return [pickle.loads(future.result(timeout=self._fetch_timeout))]
        except TimeoutError:  # the network is slow, or the worker died with the result and Dask is recomputing it
            self._fetch_timeout *= 2
            self._running_tasks[future] = task, address
            future.add_done_callback(self._finished_futures.put)
            return []
        except Exception as error:  # Dask re-raises any remote exception
            return [task.build_failed_result(0.0, f"its Dask task failed ({type(error).__name__}: {error})")]

    def close(self) -> None:
        from distributed import Event

        with suppress(Exception):  # the scheduler may be unreachable
            if self._running_tasks:
                Event(self._job_key, client=self._client).set()
            self._client.close()

    def _count_threads(self) -> int:
        now = time.monotonic()
        if now - self._last_refresh_time > 0.5:
            try:
                self._thread_counts = self._client.nthreads()
            except Exception as error:  # a closed client raises a bare Exception
                raise TrainingError(
                    f"Lost the connection to the Dask scheduler ({error}). Check that it is running, and retry."
                ) from error
            self._last_refresh_time = now
            self._last_worker_seen_time = now if self._thread_counts else self._last_worker_seen_time
        if now - self._last_worker_seen_time > _NO_WORKER_TIMEOUT_SECONDS:
            raise TrainingError(
                f"Timed out after {_NO_WORKER_TIMEOUT_SECONDS:.0f} s waiting for a Dask worker. "
                "Start a worker, and retry."
            )
        return sum(self._thread_counts.values())


class _RemoteJob:
    """A pickled `FitJob` on one Dask worker, and the local executors that it has started there."""

    def __init__(self, pickled_job: bytes) -> None:
        self._pickled_job = pickled_job
        self._idle_executors: list[LocalExecutor] = []
        weakref.finalize(self, _close_executors, self._idle_executors)

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteJob, (self._pickled_job,)

    def run_task(self, task: FitTask, cancel_event_name: str) -> bytes:
        """Return the pickled `TaskResult`, or empty bytes if the task was cancelled."""
        from distributed import Event

        try:
            executor = self._idle_executors.pop()
        except IndexError:
            executor = LocalExecutor(pickle.loads(self._pickled_job), 1)
        while not executor.count_idle_workers():
            executor.wait_for_results(1)
        executor.submit_task(task)
        while not (results := executor.wait_for_results(1)):
            if Event(cancel_event_name).is_set():
                executor.close()
                return b""
        self._idle_executors.append(executor)
        return cloudpickle.dumps(results[0])


def _close_executors(executors: list[LocalExecutor]) -> None:
    for executor in executors:
        executor.close()


def _connect_client(address: str) -> Any:
    require_extra("distributed", "dask")
    from distributed import Client

    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Failed to connect to the Dask scheduler ({error}). Check the address in the option scheduler."
        ) from None
