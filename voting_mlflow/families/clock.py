"""The clock for fit durations and deadlines, which excludes the time that Numba spends compiling or loading kernels."""

import time

from numba.core import event


class _CompilationTimer(event.Listener):
    """Accumulates the time under Numba's compiler lock, which is reentrant."""

    def __init__(self) -> None:
        self.total_seconds = 0.0
        self._start_times: list[float] = []

    def on_start(self, _: event.Event) -> None:
        self._start_times.append(time.monotonic())

    def on_end(self, _: event.Event) -> None:
        start_time = self._start_times.pop() if self._start_times else time.monotonic()
        if not self._start_times:
            self.total_seconds += time.monotonic() - start_time


_TIMER = _CompilationTimer()
event.register("numba:compiler_lock", _TIMER)


def get_compilation_seconds() -> float:
    """Return the total time that this process has spent compiling and loading kernels."""
    return _TIMER.total_seconds


def read_fit_clock() -> float:
    """Return monotonic seconds, excluding compilation."""
    return time.monotonic() - _TIMER.total_seconds
