"""The CPU cores and memory available to this process, within its container's limits."""

import ctypes
import sys
from contextlib import suppress

import psutil

from voting_mlflow.errors import InputError
from voting_mlflow.runtime.compute import CGROUP_DIRECTORY, count_usable_cores


def resolve_worker_count(n_jobs: int) -> int:
    """Return the worker count for `n_jobs`. As in scikit-learn, -1 is all cores and -2 is all but one."""
    return n_jobs if n_jobs > 0 else max(1, count_usable_cores() + 1 + n_jobs)


def get_available_memory_bytes() -> int:
    """Return the number of bytes that this process can still allocate, within its cgroup's and its own limits."""
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError, KeyError):  # no cgroup, or no limit
        limit_bytes = int((CGROUP_DIRECTORY / "memory.max").read_text())
        memory_stats = dict(line.split() for line in (CGROUP_DIRECTORY / "memory.stat").read_text().splitlines())
        limits.append(limit_bytes - int(memory_stats["anon"]))
    if psutil.LINUX:
        process = psutil.Process()
        usage = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit_bytes := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                limits.append(max(limit_bytes - used_bytes, 0))
    return min(limits)


def check_available_memory(required_bytes: float, subject: str) -> None:
    """Raise `InputError` if `required_bytes` exceeds both 100 MB and the available memory.

    `subject` starts the message, as in "The table".
    """
    if required_bytes > 1e8 and required_bytes > (available_bytes := get_available_memory_bytes()):
        raise InputError(
            f"{subject} needs about {required_bytes / 1e9:.1f} GB of memory, and {available_bytes / 1e9:.1f} GB "
            "is available. Use a sample of the rows, fewer columns or a larger machine."
        )


def release_free_memory() -> None:
    """Return to the operating system the freed memory that the allocators of Arrow and glibc have retained."""
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.default_memory_pool().release_unused()
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has no such function
            ctypes.CDLL(None).malloc_trim(0)
