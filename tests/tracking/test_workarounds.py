"""Contract tests for the undocumented MLflow and urllib3 behavior that `workarounds` and `launcher` depend on."""

import re
import socket
from importlib import import_module

import mlflow
import pytest
from mlflow.exceptions import MlflowException

from voting_mlflow.tracking.store import open_store
from voting_mlflow.tracking.workarounds import preload_package_index


def test_outage_is_reported_before_the_first_backoff_with_the_total_duration(monkeypatch, caplog):
    sleeps = []
    monkeypatch.setattr("time.sleep", lambda seconds: sleeps.append((seconds, caplog.text)))
    monkeypatch.setattr("voting_mlflow.tracking.store.RETRY_DELAYS_SECONDS", ())
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    with socket.socket() as stopped_server:  # bound but not listening, so it refuses connections
        stopped_server.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{stopped_server.getsockname()[1]}")
        with pytest.raises(MlflowException), open_store() as client:
            client.get_experiment("0")
    announced_seconds = re.findall(r"Retrying for about (\d+) s", sleeps[0][1])
    assert announced_seconds == [f"{sum(seconds for seconds, _ in sleeps):.0f}"]
    assert "secret" not in caplog.text


def test_preload_package_index_fills_mlflow_cache(monkeypatch):
    requirements_utils = import_module("mlflow.utils.requirements_utils")
    for cache_name in ("_MODULES_TO_PACKAGES", "_PACKAGES_TO_MODULES"):
        monkeypatch.setattr(requirements_utils, cache_name, None)
    preload_package_index()
    assert "numpy" in requirements_utils._PACKAGES_TO_MODULES


def test_mlflow_run_overwrites_finished_status_after_interrupt(store, tmp_path, monkeypatch):
    """If this fails because the status stays FINISHED, `spawn_status_restorer` can be deleted."""
    (tmp_path / "MLproject").write_text("entry_points:\n  main:\n    command: exit 0\n")

    def finish_and_interrupt(submitted_run):
        submitted_run.command_proc.wait()
        store.set_terminated(submitted_run.run_id, "FINISHED")
        raise KeyboardInterrupt

    monkeypatch.setattr("mlflow.projects.submitted_run.LocalSubmittedRun.wait", finish_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlflow.run(str(tmp_path), env_manager="local")
    assert [run.info.status for run in store.search_runs(["0"])] == ["FAILED"]
