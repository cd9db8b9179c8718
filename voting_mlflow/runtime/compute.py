"""Compute resources for inference: the usable core count, and Numba kernels with a per-user cache.

Numba's built-in cache is keyed by the source file's path, so a new clone or a model's bundled code would always miss
it.
"""

import hashlib
import math
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.extending import is_jitted

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_CHECKSUM_BYTE_COUNT = 32


def count_usable_cores() -> int:
    """Return the core count allowed by the CPU affinity and the cgroup quota.

    joblib provides this too, but is not a serving dependency.
    """
    core_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or no limit
        quota, period = map(int, (CGROUP_DIRECTORY / "cpu.max").read_text().split())
        return min(core_count, math.ceil(quota / period))
    return core_count


def get_cache_directory() -> Path:
    """Return this package's directory in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "voting_mlflow"


def _describe_code(value: Any) -> str:
    """Return text that changes with a kernel's code, and with every kernel and constant that it refers to."""
    if not is_jitted(value):
        return repr(value) if isinstance(value, int | float | tuple | np.generic | np.ndarray | np.dtype) else ""
    function = value.py_func
    code = function.__code__
    references = [_describe_code(function.__globals__.get(name)) for name in code.co_names]
    options = sorted(value.targetoptions["fastmath"])
    return repr((function.__module__, code.co_name, code.co_code, code.co_consts, code.co_names, options, references))


class _KernelCache(NullCache):
    """A cache with one file per kernel and signature. A failed read or write only causes a recompilation."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(Exception):
            content = self._get_path(signature).read_bytes()
            payload = content[_CHECKSUM_BYTE_COUNT:]
            if hashlib.sha256(payload).digest() == content[:_CHECKSUM_BYTE_COUNT]:
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # its addresses are valid in this process only
            return
        with suppress(Exception):
            path = self._get_path(signature)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            payload = dumps(compiled._reduce())
            partial_path = path.with_suffix(f".{uuid.uuid4().hex}")
            partial_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            partial_path.replace(path)

    def _get_path(self, signature: Any) -> Path:
        processor = self._dispatcher.targetctx.codegen().magic_tuple()
        versions = (sys.version, numba.__version__, np.__version__)
        key = f"{_describe_code(self._dispatcher)} {signature} {processor} {versions}"
        digest = hashlib.sha256(key.encode()).hexdigest()[:32]
        return get_cache_directory() / "kernels" / f"{self._dispatcher.__name__}-{digest}"


def _create_decorator(*fastmath: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

    def compile_lazily(function: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher: Any = numba.njit(fastmath=set(fastmath), **options)(function)
        dispatcher._cache = _KernelCache(dispatcher)
        return dispatcher

    return compile_lazily


# Preserves the order of summation, so that a row's scores do not depend on its batch.
kernel = _create_decorator("contract")

# Allows reassociation. Use it only for reductions within one row, whose order is the same in every batch.
reducing_kernel = _create_decorator("contract", "reassoc")
