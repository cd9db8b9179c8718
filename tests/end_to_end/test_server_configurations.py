"""The lifecycle of a model on Unity Catalog, on a server with authentication, and on old MLflow servers."""

import os
import shutil
import sys

import mlflow
import pytest
from mlflow.entities import ViewType
from processes import skip_unless_available, start_server, start_tracking_server
from samples import make_labeled_table, train_model
from store_faults import inject_write_failures
from unity_catalog import start_workspace

import voting_mlflow as vm
from voting_mlflow.tracking.history import HISTORY_TAG
from voting_mlflow.tracking.preflight import MIN_SERVER_VERSION

pytestmark = pytest.mark.slow

NEW_TABLE = make_labeled_table(row_count=400, seed=1)
PASSWORD = "for this test only"


def check_model_lifecycle(model_name, monkeypatch, **options):
    """Train, resume, promote, evaluate, roll back and read the lineage. Return the result of the resumed run."""
    make_labeled_table(row_count=400).to_csv("data.csv", index=False)
    weak = train_model("data.csv", "churn", ["linear"], model_name=model_name, drop="color,branch,member", **options)
    outage = inject_write_failures(["log_inputs"], lambda index: True)
    monkeypatch.setattr("voting_mlflow.tracking.store.RETRY_DELAYS_SECONDS", ())
    with outage, pytest.raises(vm.TrainingError, match="To finish the run") as error_info:
        train_model("data.csv", "churn", model_name=model_name, **options)
    strong = vm.train(resume=str(error_info.value).split()[-1], verbose=False)
    assert (weak.version, strong.version, vm.train(resume=strong.run_id, verbose=False).version) == (1, 2, 2)
    assert (
        vm.promote(weak.model_uri, NEW_TABLE).promoted
        and vm.promote(f"models:/{model_name}/latest", NEW_TABLE).promoted
    )
    evaluation = vm.evaluate(f"models:/{model_name}@champion", NEW_TABLE, **options)
    assert evaluation.scores["ensemble"] > 0.7
    assert vm.promote(f"models:/{model_name}", rollback=True).version == 1
    lineage = vm.lineage(strong.model_uri, compare=f"models:/{model_name}@champion")
    assert "config.drop" in lineage["differences"] and all(member["trials"] for member in lineage["members"])
    assert evaluation.run_id in lineage["history"][-2] and lineage["history"][-1].endswith("Rolled back to version 1.")
    version = mlflow.MlflowClient().get_model_version(model_name, "2")
    summary_tags = [value for key, value in version.tags.items() if HISTORY_TAG not in key]
    assert len(version.tags) <= 20 and max(map(len, summary_tags)) <= 100
    return strong


def list_run_ids(client):
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return [run.info.run_id for run in client.search_runs(experiments, run_view_type=ViewType.ALL)]


def test_model_lifecycle_works_on_unity_catalog(store, tmp_path, monkeypatch):
    artifacts = ("--no-serve-artifacts", "--default-artifact-root", tmp_path / "artifacts")
    with (
        start_tracking_server(os.environ["MLFLOW_TRACKING_URI"], *artifacts) as backend_server,
        start_workspace(backend_server.url, monkeypatch) as (url, registry),
    ):
        with pytest.raises(vm.InputError, match=r"catalog\.schema\.model"):
            train_model(NEW_TABLE, "churn", experiment="/Shared/churn")
        with pytest.raises(vm.InputError, match="path in the workspace"):
            train_model(NEW_TABLE, "churn", model_name="main.ml.churn")
        assert not registry.models and not list_run_ids(store)
        result = check_model_lifecycle("main.ml.churn", monkeypatch, experiment="/Shared/churn")
    assert list(registry.models) == ["main.ml.churn"]
    assert result.links["version"] == f"{url}/explore/data/models/main/ml/churn/version/2"
    assert result.links["run"].startswith(f"{url}/ml/experiments/") and result.ui_command is None


def test_auth_server_allows_owner_lifecycle_and_reader_evaluation(store, tmp_path, monkeypatch):
    from mlflow.server.auth.client import AuthServiceClient

    (tmp_path / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///{tmp_path}/users.db\n"
        f"admin_username = admin\nadmin_password = {PASSWORD}\nauth_cache_ttl_seconds = 600\n"
    )
    monkeypatch.setenv("MLFLOW_AUTH_CONFIG_PATH", str(tmp_path / "auth.ini"))
    monkeypatch.setenv("MLFLOW_FLASK_SERVER_SECRET_KEY", PASSWORD)
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    with start_tracking_server(os.environ["MLFLOW_TRACKING_URI"], "--app-name", "basic-auth") as auth_server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", auth_server.url)
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
        for user in ("owner", "reader"):
            AuthServiceClient(auth_server.url).create_user(user, PASSWORD)
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "owner")
        result = check_model_lifecycle("churn", monkeypatch)
        assert [model.name for model in store.search_registered_models()] == ["churn"]

        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "reader")
        run_ids = list_run_ids(store)
        version = store.get_model_version("churn", "2")
        with pytest.raises(vm.InputError, match=r"Cannot register the model 'churn'.*ask its owner"):
            train_model(NEW_TABLE, "churn", model_name="churn")
        for options in ({"data": NEW_TABLE}, {"rollback": True}):
            with pytest.raises(vm.InputError, match="ask the owner"):
                vm.promote(result.model_uri, **options)
        assert list_run_ids(store) == run_ids
        assert vm.lineage(result.model_uri)["run_id"] == result.run_id
        evaluation = vm.evaluate(result.model_uri, NEW_TABLE)
        evaluation_run = store.get_run(evaluation.run_id)
        assert evaluation_run.data.metrics["eval_roc_auc"] == evaluation.scores["ensemble"]
        assert store.get_experiment(evaluation_run.info.experiment_id).name == "voting-mlflow-reader"
        assert store.get_model_version("churn", "2") == version

        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "mistyped")
        with pytest.raises(vm.InputError, match="MLFLOW_TRACKING_USERNAME"):
            train_model(NEW_TABLE, "churn")


def start_server_of_version(version, directory):
    command = (skip_unless_available(shutil.which("uv"), "uv"), "tool", "run", "--python", sys.executable)
    command += ("--with", "setuptools<80", "--with", "sqlalchemy<2.1")  # contemporary versions
    (directory / "overrides.txt").write_text("pyarrow>=22")  # the first with a build for Python 3.14
    command += ("--overrides", directory / "overrides.txt")
    return start_server(
        *command, f"mlflow=={version}", "server", "--workers", 1, "--backend-store-uri", f"sqlite:///{directory}/old.db"
    )


def test_model_lifecycle_works_on_min_server_version(store, tmp_path, monkeypatch):
    with start_server_of_version(f"{MIN_SERVER_VERSION}.*", tmp_path) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        check_model_lifecycle("churn", monkeypatch)


def test_unsupported_server_version_raises_before_run_is_created(store, tmp_path, monkeypatch):
    with start_server_of_version("2.22.1", tmp_path) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        with pytest.raises(vm.InputError, match=f"^[^<]*version {MIN_SERVER_VERSION} or later[^<]*$"):
            train_model(NEW_TABLE, "churn")
        assert not list_run_ids(mlflow.MlflowClient())
