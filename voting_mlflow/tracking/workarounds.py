"""Optional features that depend on undocumented behavior of MLflow or urllib3.

If that behavior changes, they have no effect, and a contract test in tests/tracking/test_workarounds.py fails.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from urllib3.exceptions import ProtocolError
from urllib3.util import Retry

_REPORT_INTERVAL_SECONDS = 30.0

logger = logging.getLogger(__name__)


def preload_package_index() -> None:
    """Fill MLflow's cache of installed packages, which it otherwise builds while it saves the first model."""
    with suppress(ImportError):
        from mlflow.utils.requirements_utils import warn_dependency_requirement_mismatches

        warn_dependency_requirement_mismatches(["numpy"])


@contextmanager
def report_retries(server_uri: str) -> Iterator[None]:
    """Log a warning when an HTTP request is about to be retried, with the time for which the retries continue.

    MLflow retries for minutes without output and has no hook, but urllib3 logs each new `Retry` state at debug level.
    """
    retry_logger = logging.getLogger(Retry.__module__)
    previous_level = retry_logger.level
    visible_level = retry_logger.getEffectiveLevel()
    next_report_time = 0.0

    def report_retry(record: logging.LogRecord) -> bool:
        nonlocal next_report_time
        retry = next((argument for argument in record.args or () if isinstance(argument, Retry)), None)
        if retry and (cause := _describe_failure(retry)) and time.monotonic() >= next_report_time:
            next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
            logger.warning(
                "A request to the MLflow store %s failed (%s). Retrying for about %.0f s; "
                "MLFLOW_HTTP_REQUEST_MAX_RETRIES sets the number of retries.",
                server_uri,
                cause,
                _sum_remaining_backoff(retry),
            )
        return record.levelno >= visible_level

    retry_logger.addFilter(report_retry)
    retry_logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        retry_logger.setLevel(previous_level)
        retry_logger.removeFilter(report_retry)


def _describe_failure(retry: Retry) -> str | None:
    """Return None for a redirect, and for a pooled connection that the server closed while it was idle."""
    attempt = retry.history[-1]
    if attempt.redirect_location or (len(retry.history) == 1 and isinstance(attempt.error, ProtocolError)):
        return None
    return type(attempt.error).__name__ if attempt.error else f"HTTP status {attempt.status}"


def _sum_remaining_backoff(retry: Retry) -> float:
    """Return the seconds that urllib3 sleeps until `retry` is exhausted, if every attempt fails."""
    return sum(
        retry.new(history=retry.history + retry.history[-1:] * failure_count).get_backoff_time()
        for failure_count in range(int(retry.total or 0) + 1)
    )
