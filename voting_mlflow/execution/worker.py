"""The worker process, which reads commands from standard input and writes results to standard output."""

import ctypes
import mmap
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any

import cloudpickle

from voting_mlflow.importing import import_without_gc

_BUFFER_ALIGNMENT_BYTES = 64
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def send_message(pipe: IO[bytes], message: Any) -> None:
    """Write `message` to `pipe`, pickled twice.

    The reader thread then unpickles only bytes, so it runs no imports or user code and cannot lose the framing.
    """
    pickle.dump(cloudpickle.dumps(message), pipe)
    pipe.flush()


def write_shared_buffers(value: Any, path: Path) -> tuple[bytes, list[tuple[int, int]]]:
    """Write the arrays in `value` to `path`, which all workers memory-map so that they share one copy.

    Return the pickle of `value` without its arrays, and the (start, end) byte offsets of each array.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled_value = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    byte_ranges = []
    with path.open("wb") as file:
        for buffer in buffers:
            file.write(bytes(_BUFFER_ALIGNMENT_BYTES - file.tell() % _BUFFER_ALIGNMENT_BYTES))
            byte_ranges.append((file.tell(), file.tell() + file.write(buffer.raw())))
    return pickled_value, byte_ranges


def _read_shared_buffers(path: Path, pickled_value: bytes, byte_ranges: list[tuple[int, int]]) -> Any:
    with path.open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return pickle.loads(pickled_value, buffers=[memory[start:end] for start, end in byte_ranges])


def _read_commands(pipe: IO[bytes], command_queue: SimpleQueue[bytes]) -> None:
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            command_queue.put(pickle.load(pipe))
    os._exit(0)  # the driver has exited, so a running fit is abandoned


def main() -> None:
    """Execute the driver's commands until it closes standard input."""
    # The pipes move to new descriptors, because a member may print or read standard input.
    command_pipe = os.fdopen(os.dup(0), "rb")
    result_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # effective even while a fit holds the GIL
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer selects a worker before the driver
    command_queue: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_read_commands, args=(command_pipe, command_queue), daemon=True).start()
    import_without_gc("voting_mlflow.execution.job")
    job: Any = None
    while True:
        match pickle.loads(command_queue.get()):
            case "import", libraries:
                import_without_gc(*libraries)
            case "load_job", (module_search_path, working_directory, shared_job):
                sys.path[:] = module_search_path
                os.chdir(working_directory)
                job = _read_shared_buffers(*shared_job)
                send_message(result_pipe, None)
            case "run_task", task:
                send_message(result_pipe, job.run_task(task))
            case "unload_job", _:
                job = None
