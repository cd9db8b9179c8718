"""Handling of signals and closed pipes, so that they neither discard completed work nor leave partial files."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

_DEBOUNCE_SECONDS = 0.2  # `timeout` and `uv run` forward a signal that the process group has already received


@contextmanager
def handle_first_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` on the first SIGINT or SIGTERM, and raise KeyboardInterrupt if the same signal is repeated.

    One signal of each type counts as one request, since `mlflow run` sends SIGTERM when it receives SIGINT.
    """
    first_timestamps: dict[int, float] = {}

    def handle_signal(signal_number: int, frame: Any) -> None:
        is_first = not first_timestamps
        if time.monotonic() - first_timestamps.setdefault(signal_number, time.monotonic()) > _DEBOUNCE_SECONDS:
            raise KeyboardInterrupt
        if is_first:
            callback()

    signal_numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise SystemExit on SIGTERM or SIGHUP, unless the program has installed a handler.

    The default action skips all cleanup, which would leave partial output files and downloads on disk.
    """
    signal_numbers = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(number) is signal.SIG_DFL
    ]
    for number in signal_numbers:
        signal.signal(number, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def suppress_broken_pipe() -> Iterator[None]:
    """Discard output to a closed pipe, as after `| head -1`, instead of raising."""
    with (
        redirect_stdout(_GuardedStream(sys.stdout, BrokenPipeError)),
        redirect_stderr(_GuardedStream(sys.stderr, OSError)),
    ):
        yield


class _GuardedStream:
    """A stream proxy that redirects its file descriptor to the null device after a `suppressed_error`."""

    def __init__(self, stream: TextIO, suppressed_error: type[OSError]) -> None:
        self._stream = stream
        self._suppressed_error = suppressed_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_method("write", text)
        return len(text)

    def flush(self) -> None:
        self._call_method("flush")

    def _call_method(self, method_name: str, *arguments: str) -> None:
        try:
            getattr(self._stream, method_name)(*arguments)
        except self._suppressed_error:
            # Other objects reference the stream too, and Python flushes it again at exit.
            with suppress(OSError), Path(os.devnull).open("wb") as null_device:
                os.dup2(null_device.fileno(), self._stream.fileno())
