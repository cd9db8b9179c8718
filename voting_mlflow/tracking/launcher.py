"""Restore the status of a finished run after `mlflow run` has overwritten it.

After Ctrl-C, `mlflow run` waits for its entry point to exit and then sets the status to FAILED, even if it is FINISHED.
No MLflow option prevents this. tests/tracking/test_workarounds.py fails once MLflow keeps the status.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from mlflow import MlflowClient

from voting_mlflow.tracking.runs import TrackedRun

_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.1


def spawn_status_restorer(run_id: str) -> None:
    """Start a detached process that resets the status to FINISHED, since it is overwritten after this process exits."""
    subprocess.Popen(
        [sys.executable, "-m", __name__, run_id],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},  # `mlflow run` does not install this package
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _restore_status(client: MlflowClient, run_id: str) -> None:
    run = TrackedRun(client, run_id, client.get_run(run_id).info.experiment_id)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while (status := run.get_status()) != "FAILED" and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    if status == "FAILED":
        run.mark_finished()


if __name__ == "__main__":
    _restore_status(MlflowClient(), sys.argv[1])
