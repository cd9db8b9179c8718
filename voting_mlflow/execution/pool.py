"""A pool of single-threaded worker processes, each of which can be killed without affecting the others.

It does not use `multiprocessing`, which would rerun the user's script in each worker unless it has a `__main__` guard.
"""

import atexit
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import psutil

from voting_mlflow.errors import TrainingError
from voting_mlflow.execution.worker import send_message, write_shared_buffers
from voting_mlflow.resources import get_available_memory_bytes

if TYPE_CHECKING:  # the command line starts the workers before it imports NumPy
    from voting_mlflow.execution.job import FitJob
    from voting_mlflow.execution.tasks import FitTask, TaskResult

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)
_IDLE_TIMEOUT_SECONDS = 20.0  # consecutive searches, as in cross_val_score, reuse the workers within this time
_JOB_DIRECTORY_PREFIX = "voting-mlflow-job-"
_MIN_FREE_MEMORY_BYTES = 200e6


class _Worker:
    """The driver's handle to one worker process."""

    def __init__(self) -> None:
        # Receives (worker, message). The message is None when the process has exited.
        self.message_queue: SimpleQueue[tuple[_Worker, bytes | None]] = SimpleQueue()
        self.has_loaded_job = False
        self.task: FitTask | None = None
        self.state_change_time = time.monotonic()  # when its task started, or when it became idle
        self.owner_pid = os.getpid()
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `kill`)
        process_future: Future[Any] = Future()
        threading.Thread(target=self._run_process, args=(process_future,), daemon=True).start()
        self.process = process_future.result()

    @property
    def is_idle(self) -> bool:
        return self.has_loaded_job and self.task is None

    def send_command(self, command: str, payload: Any = None) -> None:
        with suppress(OSError):  # the reader thread reports that the process has exited
            send_message(self.process.stdin, (command, payload))

    def get_memory_bytes(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).memory_info().rss
        return 0

    def kill(self) -> str:
        """Kill the process and its descendants, and return its exit status and last line of standard error."""
        with suppress(psutil.Error):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                child.kill()
        self.process.kill()
        exit_status = self.process.wait()
        with suppress(OSError):
            self.process.stdin.close()
        with self._stderr_file:
            self._stderr_file.seek(0)
            last_line = self._stderr_file.read()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
        return f"exit status {exit_status}" + (f", {last_line}" if last_line else "")

    def _run_process(self, process_future: Future[Any]) -> None:
        """Start the process, and read its messages until it exits.

        One thread does both, because Linux sends the parent-death signal when the thread that started a child exits.
        """
        script = (
            f"import sys; sys.path[:] = {[*map(str, sys.path), str(Path(__file__).parents[2])]!r}; "
            "from voting_mlflow.execution.worker import main; main()"
        )
        try:
            # In a new session, or a new process group on Windows, the worker does not receive the driver's Ctrl-C.
            process: Any = subprocess.Popen(
                [sys.executable, "-c", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr_file,
                env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            process_future.set_exception(TrainingError(f"Failed to start a worker process: {error}"))
            return
        process_future.set_result(process)
        with process.stdout, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                message = pickle.load(process.stdout)  # `message_queue` may be replaced while this blocks
                self.message_queue.put((self, message))
        self.message_queue.put((self, None))


class _IdleWorkers:
    """A cache of running workers that have no job. Starting a worker takes longer than a small fit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: list[_Worker] = []
        atexit.register(self._kill_expired_workers, 0)

    def acquire_worker(self) -> _Worker:
        with self._lock:
            while self._workers:
                # After a fork, the list contains workers that belong to the parent process.
                if (worker := self._workers.pop()).owner_pid == os.getpid() and worker.process.poll() is None:
                    return worker
        return _Worker()

    def release_worker(self, worker: _Worker) -> None:
        worker.has_loaded_job = False
        worker.state_change_time = time.monotonic()
        with self._lock:
            self._workers.append(worker)
        timer = threading.Timer(_IDLE_TIMEOUT_SECONDS + 0.1, self._kill_expired_workers, [_IDLE_TIMEOUT_SECONDS])
        timer.daemon = True
        timer.start()

    def _kill_expired_workers(self, timeout: float) -> None:
        with self._lock:
            expired_workers = [
                worker for worker in self._workers if time.monotonic() - worker.state_change_time >= timeout
            ]
            self._workers = [worker for worker in self._workers if worker not in expired_workers]
        for worker in expired_workers:
            if worker.owner_pid == os.getpid():
                worker.kill()


_IDLE_WORKERS = _IdleWorkers()


def prestart_workers(worker_count: int, libraries: Iterable[str]) -> None:
    """Start workers in the background, so that they import `libraries` while the driver reads the data."""
    for worker in [_IDLE_WORKERS.acquire_worker() for _ in range(worker_count)]:
        worker.send_command("import", tuple(libraries))
        _IDLE_WORKERS.release_worker(worker)


class LocalExecutor:
    """An `Executor` on this machine. It replaces a worker that crashes, times out or exhausts the memory."""

    def __init__(self, job: FitJob, worker_count: int) -> None:
        _remove_orphaned_job_directories()
        self._directory = Path(tempfile.mkdtemp(prefix=f"{_JOB_DIRECTORY_PREFIX}{os.getpid()}-"))
        self._libraries = tuple(dict.fromkeys(name for family in job.families.values() for name in family.libraries))
        self._message_queue: SimpleQueue[tuple[_Worker, bytes | None]] = SimpleQueue()
        self._last_memory_check_time = 0.0
        try:
            self._shared_job = (self._directory / "arrays", *write_shared_buffers(job, self._directory / "arrays"))
        except (OSError, pickle.PicklingError, TypeError) as error:
            shutil.rmtree(self._directory, ignore_errors=True)
            raise TrainingError(
                f"Failed to send the data and members to the workers ({error}). Check that the members are picklable, "
                f"and that {self._directory.parent} (TMPDIR) has enough free space for the data."
            ) from error
        self._workers = [self._acquire_worker() for _ in range(worker_count)]

    def count_workers(self) -> int:
        return len(self._workers)

    def count_idle_workers(self) -> int:
        return sum(worker.is_idle for worker in self._workers)

    def submit_task(self, task: FitTask) -> None:
        worker = next(worker for worker in self._workers if worker.is_idle)
        worker.task = task
        worker.state_change_time = time.monotonic()
        worker.send_command("run_task", task)

    def wait_for_results(self, timeout: float) -> list[TaskResult]:
        with suppress(Empty):
            worker, message = self._message_queue.get(timeout=timeout)
            if worker in self._workers:
                return self._handle_message(worker, message) + self._enforce_limits()
        return self._enforce_limits()

    def close(self) -> None:
        while self._workers:
            if (worker := self._workers.pop(0)).is_idle:
                worker.send_command("unload_job")
                _IDLE_WORKERS.release_worker(worker)
            else:
                worker.kill()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _acquire_worker(self) -> _Worker:
        worker = _IDLE_WORKERS.acquire_worker()
        worker.message_queue = self._message_queue
        worker.send_command("import", self._libraries)
        worker.send_command("load_job", (sys.path, Path.cwd(), self._shared_job))
        if worker.process.poll() is not None:  # its exit may have been reported to the previous queue
            self._message_queue.put((worker, None))
        return worker

    def _handle_message(self, worker: _Worker, message: bytes | None) -> list[TaskResult]:
        if message is None and not worker.has_loaded_job:
            self._workers.remove(worker)
            raise TrainingError(f"A worker process exited during start-up ({worker.kill()}).")
        if message is None:
            return self._replace_worker(worker, "its worker process crashed or ran out of memory ({})")
        worker.has_loaded_job = True
        worker.task = None
        return [result] if (result := pickle.loads(message)) else []

    def _enforce_limits(self) -> list[TaskResult]:
        """Replace the workers that exceed their hard timeout, and the largest one if memory is low."""
        now = time.monotonic()
        results = []
        for worker in list(self._workers):
            if worker.task and (elapsed_seconds := now - worker.state_change_time) > worker.task.hard_timeout_seconds:
                results += self._replace_worker(
                    worker, f"a fit timed out after {elapsed_seconds:.0f} s", timed_out=True
                )
        if now - self._last_memory_check_time > 0.2:
            self._last_memory_check_time = now
            busy_workers = [worker for worker in self._workers if worker.task]
            if busy_workers and get_available_memory_bytes() < _MIN_FREE_MEMORY_BYTES:
                results += self._replace_worker(max(busy_workers, key=_Worker.get_memory_bytes), "it ran out of memory")
        return results

    def _replace_worker(self, worker: _Worker, error_template: str, *, timed_out: bool = False) -> list[TaskResult]:
        """Kill and replace `worker`, and fail its task. `{}` in `error_template` is replaced by the exit status."""
        self._workers.remove(worker)
        error = error_template.format(worker.kill())
        self._workers.append(self._acquire_worker())
        duration_seconds = time.monotonic() - worker.state_change_time
        return [worker.task.build_failed_result(duration_seconds, error, timed_out=timed_out)] if worker.task else []


def _remove_orphaned_job_directories() -> None:
    """Remove the job directories of drivers that were killed before they could clean up."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_JOB_DIRECTORY_PREFIX}*"):
        with suppress(ValueError, OSError):
            if not psutil.pid_exists(int(directory.name.removeprefix(_JOB_DIRECTORY_PREFIX).partition("-")[0])):
                shutil.rmtree(directory)
