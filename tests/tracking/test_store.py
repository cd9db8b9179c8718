"""Training and links against stores that fail, lack a driver or are managed services."""

import os
import sys

import mlflow
import psutil
import pytest
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import BAD_REQUEST
from samples import make_labeled_table, train_model
from store_faults import REGISTRY_WRITES, TRACKING_WRITES, inject_write_failures

import voting_mlflow as vm
from voting_mlflow.tracking.store import build_run_links, build_ui_command, open_store

TABLE = make_labeled_table()


@pytest.mark.parametrize("is_applied", [False, True], ids=["write rejected", "response lost"])
def test_train_retries_server_errors_without_losing_or_duplicating_writes(store, monkeypatch, is_applied):
    monkeypatch.setattr("voting_mlflow.tracking.store.RETRY_DELAYS_SECONDS", (0, 0, 0))
    with inject_write_failures(
        TRACKING_WRITES + REGISTRY_WRITES, lambda index: index % 2 == 0, is_applied
    ) as failed_writes:
        result = train_model(TABLE, "churn", ["linear"], model_name="churn", experiment="new", promote=True)
    assert {"create_run", "create_model_version", "set_registered_model_alias"} <= set(failed_writes)
    experiment_ids = [store.get_experiment_by_name("new").experiment_id]
    assert [run.info.status for run in store.search_runs(experiment_ids)] == ["FINISHED"] * 2
    assert {model.status for model in store.search_logged_models(experiment_ids)} == {"READY"}
    assert [int(version.version) for version in store.search_model_versions()] == [result.version] == [1]
    (model,) = store.search_registered_models()
    assert (model.name, model.tags, model.aliases) == ("churn", {}, {"champion": result.version})


def test_log_inputs_retries_after_concurrent_dataset_insert(store, monkeypatch):
    log_inputs = mlflow.MlflowClient.log_inputs
    pending_errors = [MlflowException("duplicate key", BAD_REQUEST)]

    def log_inputs_after_conflict(*arguments, **options):
        if pending_errors:
            raise pending_errors.pop()
        log_inputs(*arguments, **options)

    monkeypatch.setattr(mlflow.MlflowClient, "log_inputs", log_inputs_after_conflict)
    inputs = store.get_run(train_model(TABLE, "churn", ["linear"]).run_id).inputs
    assert {dataset_input.dataset.name for dataset_input in inputs.dataset_inputs} == {"training", "holdout"}
    assert len(inputs.model_inputs) == 1


@pytest.mark.parametrize(
    ("artifact_root", "message"),
    [("s3://bucket/root", "pip install boto3"), ("mlflow.db/root", "Artifacts cannot be stored")],
)
def test_unwritable_artifact_root_raises_and_leaves_no_run(store, monkeypatch, artifact_root, message):
    for module in ("boto3", "botocore"):
        monkeypatch.setitem(sys.modules, module, None)
    experiment = store.create_experiment("unwritable", artifact_root)
    with pytest.raises(vm.InputError, match=message):
        train_model(TABLE, "churn", experiment="unwritable")
    assert not store.search_runs([experiment]) and not store.search_registered_models()
    assert "RUNNING" not in [run.info.status for run in store.search_runs([experiment], run_view_type=ViewType.ALL)]


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("postgresql+psycopg2://me:secret@/db?host=/nonexistent", "pip install psycopg2-binary"),
        ("mysql+pymysql://me:secret@/db?unix_socket=/nonexistent", "pip install pymysql"),
        ("postgresql+pg8000://me:secret@/db?unix_sock=/nonexistent", "pip install pg8000"),
        ("nothing://me:secret@127.0.0.1/db", "cannot be opened"),
    ],
)
def test_open_store_reports_missing_driver_without_credentials(monkeypatch, uri, message):
    for module in ("psycopg2", "pymysql", "pg8000"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(vm.InputError, match=message) as error_info:
        vm.lineage("models:/churn/1")
    assert "secret" not in str(error_info.value)


def test_open_store_closes_temporary_database_before_deleting_it(tmp_path, monkeypatch):
    """Windows cannot delete an open file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new.db")
    open_files = []
    link = os.link
    monkeypatch.setattr(os, "link", lambda *paths: open_files.append(psutil.Process().open_files()) or link(*paths))
    with open_store() as client:
        assert client.get_experiment("0")
    assert not [file for file in open_files[0] if "new.db" in file.path]


def test_links_include_workspace_and_are_omitted_for_managed_services(monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-a")
    monkeypatch.setattr(mlflow, "get_tracking_uri", lambda: "http://127.0.0.1:1/mlflow/")
    assert build_run_links("1", "a")["run"].startswith(
        "http://127.0.0.1:1/mlflow/#/experiments/1/runs/a?workspace=team-a&"
    )
    for uri in ("azureml://workspace", "arn:aws:sagemaker:server"):
        monkeypatch.setattr(mlflow, "get_tracking_uri", lambda uri=uri: uri)
        assert (build_run_links("1", "a"), build_ui_command()) == ({}, None)
