"""Test configuration, and fixtures for temporary MLflow stores."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent / "support"), str(Path(__file__).parents[1])])
# Two test processes with their workers already saturate the cores.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """Return the path of a migrated, empty database. Tests copy it, because the migration takes seconds."""
    from mlflow import MlflowClient

    directory = tmp_path_factory.mktemp("empty-store")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        MlflowClient(f"sqlite:///{directory}/mlflow.db").search_experiments()
    return directory / "mlflow.db"


def _activate_store(monkeypatch, directory, empty_store):
    import mlflow

    shutil.copy(empty_store, directory / "mlflow.db")
    monkeypatch.chdir(directory)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{directory}/mlflow.db")
    monkeypatch.setenv("VOTING_MLFLOW_CHECKPOINTS", str(directory / "checkpoints"))
    return mlflow.MlflowClient()


@pytest.fixture
def store(tmp_path, monkeypatch, empty_store):
    """Return the client of a new store in `tmp_path`, which becomes the working directory."""
    return _activate_store(monkeypatch, tmp_path, empty_store)


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory, empty_store):
    """Yield the client of a store that all tests of a module share."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield _activate_store(monkeypatch, tmp_path_factory.mktemp("store"), empty_store)
