"""Resuming a run, and errors during training, within one process."""

import json
import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from processes import wait_until
from samples import make_numeric_table, train_model

import voting_mlflow as vm
from voting_mlflow.cli import main
from voting_mlflow.commands.signals import handle_first_signal

TABLE = make_numeric_table()
COMMAND = ["train", "data.csv", "--target=y", "--members=linear", "--max-trials=1", "--folds=2", "--n-jobs=1"]


@pytest.fixture
def client(store):
    TABLE.to_csv("data.csv", index=False)
    return store


def train_logging_member(trial_count):
    member = {
        "name": "d",
        "estimator": "stub_estimators.LoggingClassifier",
        "params": {"log_path": str(Path("fits.log").absolute())},
    }
    member["space"] = {"C": {"low": 0.01, "high": 10.0, "log": True}}
    return train_model("data.csv", "y", [member], max_trials=trial_count, train_on_holdout=False)


def count_fits():
    return len(Path("fits.log").read_text().splitlines())


def fail_to_log(patch, error, before_raising=lambda: None):
    def raise_error(*arguments, **options):
        before_raising()
        raise error

    patch.setattr("voting_mlflow.commands.train.publish_run", raise_error)


def list_remote_checkpoint_files(client):
    return [
        artifact.path
        for run in client.search_runs(["0"])
        for artifact in client.list_artifacts(run.info.run_id, "checkpoint")
    ]


def test_resume_returns_existing_version_and_keeps_logged_models(client):
    first, second = (train_model("data.csv", "y", ["linear"], model_name="dev") for _ in range(2))
    client.copy_model_version("models:/dev/2", "prod")
    assert vm.train(resume=second.run_id, promote=True, verbose=False).model_uri == "models:/dev/2"
    assert int(client.get_registered_model("dev").aliases["champion"]) == 2
    uris = [client.get_model_version("dev", "1").source, *first.member_uris.values()]
    client.delete_model_version("dev", "1")
    assert [vm.train(resume=first.run_id, verbose=False).version for _ in range(2)] == [3, 3]
    assert [len(vm.load_model(uri).predict(TABLE)) for uri in uris] == [len(TABLE)] * 2
    assert client.get_run(first.run_id).info.status == "FINISHED"
    for name, value in {"store_rows": True, "monotone": "x0=1"}.items():
        with pytest.raises(vm.InputError, match=f"settings have changed: '{name}'"):
            vm.train(resume=second.run_id, **{name: value})
    client.log_text(second.run_id, '{"run_id": "cut', "result.json")
    with pytest.raises(vm.InputError, match="are corrupt"):
        vm.train(resume=second.run_id)


@pytest.mark.slow
def test_resume_on_another_machine_uses_remote_checkpoint(client, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(vm.TrainingError, match="To finish the run") as error:
        fail_to_log(
            patch,
            OSError("gone"),
            lambda: wait_until(lambda: any("trials-" in name for name in list_remote_checkpoint_files(client))),
        )
        patch.setattr(
            "voting_mlflow.tracking.remote_checkpoint.RemoteCheckpoint.upload_checkpoint",
            upload_only_complete_checkpoints(3),
        )
        train_logging_member(3)
    failed_run_id = str(error.value).split()[-1]
    previous_fit_count = count_fits()
    shutil.rmtree("checkpoints")
    finished = vm.train(resume=failed_run_id, verbose=False)
    assert (finished.version, count_fits(), client.list_artifacts(failed_run_id, "checkpoint")) == (
        1,
        previous_fit_count,
        [],
    )
    assert sum("trials-" in name for name in list_remote_checkpoint_files(client)) == 1
    shutil.rmtree("checkpoints")
    extended = vm.train(resume=failed_run_id, max_trials=4, verbose=False)
    assert previous_fit_count < count_fits() <= previous_fit_count + 2
    np.testing.assert_array_equal(
        *(vm.load_model(result.model_uri).predict_proba(TABLE) for result in (extended, train_logging_member(4)))
    )


def upload_only_complete_checkpoints(trial_count):
    from voting_mlflow.tracking.remote_checkpoint import RemoteCheckpoint

    update = RemoteCheckpoint.upload_checkpoint
    return lambda remote_checkpoint, directory: (
        len(list(directory.glob("*.trial"))) < trial_count or update(remote_checkpoint, directory)
    )


def test_concurrent_resumes_register_one_version(client, monkeypatch):
    from voting_mlflow.commands import train as training

    with monkeypatch.context() as patch, pytest.raises(vm.TrainingError) as error:
        fail_to_log(patch, OSError("gone"))
        train_model("data.csv", "y", ["linear"])
    run_id = str(error.value).split()[-1]
    load_table = training.load_table
    fit = training.fit_ensemble

    def load_after_local_resume(options):
        monkeypatch.setattr(training, "load_table", load_table)
        with pytest.raises(vm.InputError, match="is still running"):
            vm.train(resume=run_id)
        return load_table(options)

    def fit_after_remote_resume(*arguments, **options):
        monkeypatch.setattr(training, "fit_ensemble", fit)
        with monkeypatch.context() as patch:
            patch.setenv("VOTING_MLFLOW_CHECKPOINTS", "elsewhere")
            vm.train(resume=run_id, verbose=False)
        return fit(*arguments, **options)

    monkeypatch.setattr(training, "load_table", load_after_local_resume)
    monkeypatch.setattr(training, "fit_ensemble", fit_after_remote_resume)
    with pytest.raises(vm.TrainingError, match="Another process resumed"):
        vm.train(resume=run_id, verbose=False)
    assert len(client.search_model_versions()) == 1


@pytest.mark.slow
def test_resume_refits_trials_when_features_differ(client):
    first = train_logging_member(1)
    previous_fit_count = count_fits()
    state = Path("checkpoints", first.run_id, "state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"inputs": "of another release"}))
    notes = vm.train(resume=first.run_id, voting="soft", verbose=False).notes
    assert (count_fits(), any("had other folds or features" in note for note in notes)) == (
        2 * previous_fit_count,
        True,
    )


def test_resume_without_trials_restores_budget_and_ignores_foreign_directories(client, monkeypatch):
    def interrupt_search(*arguments, deadline, callbacks, **options):
        time.sleep(0.6)
        deadline.start_time -= 100
        callbacks[0].on_tick(deadline)
        raise KeyboardInterrupt

    foreign_paths = [Path("checkpoints", f"other{index}", "state.json") for index in range(4)]
    for path, content in zip(foreign_paths, ("{}", "[1]", '{"format_version": "x"}', "[" * 100_000), strict=True):
        path.parent.mkdir(parents=True)
        path.write_text(content)
        os.utime(path, (0, 0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as stop:
        patch.setattr("voting_mlflow.commands.train.fit_ensemble", interrupt_search)
        train_model("data.csv", "y", ["linear"], time_budget=30)
    assert vm.train(resume=str(stop.value).split()[-1]).version == 1
    assert all(path.exists() for path in foreign_paths)


def test_logging_error_suggests_resume_only_if_recoverable_and_removes_partial_model(client, monkeypatch, tmp_path):
    def save_partially(ensemble, directory, **options):
        Path(directory, "MLmodel").touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(vm.TrainingError, match="resuming would fail") as error:
        fail_to_log(patch, ValueError("a metric's own objection"))
        patch.setattr("voting_mlflow.flavor.save_model", save_partially)
        train_model("data.csv", "y", ["linear"])
    assert ("--resume" in str(error.value), list(tmp_path.glob("unlogged-*"))) == (False, [])
    with monkeypatch.context() as patch, pytest.raises(vm.TrainingError, match="call train again as before") as error:
        fail_to_log(patch, OSError("gone"))
        train_model(TABLE, "y", ["linear"])
    assert train_model(TABLE, "y", ["linear"], resume=str(error.value).split()[-1]).version == 1


def test_train_finishes_with_closed_output_pipe(client, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", pipe)
        assert main(COMMAND) == 0
    assert {run.info.status for run in client.search_runs(["0"])} == {"FINISHED"}


def test_handle_first_signal_calls_back_once_and_raises_on_repeat():
    requests = []
    with handle_first_signal(lambda: requests.append("finish")):
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert requests == ["finish"]


def test_option_value_may_start_with_minus(client, capsys):
    TABLE.assign(x0=TABLE.x0.mask(TABLE.index < 10, -200).mask(TABLE.index >= 190, -999)).to_csv(
        "data.csv", index=False
    )
    assert main(["inspect", "data.csv", "--missing", "-200,-999", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["columns"][0]["missing"] == 20


@pytest.mark.parametrize(
    "arguments", [["--data=file://ann:hunter2@/t.csv"], ["--test_data", "file:///t.csv?sig=hunter2"]]
)
def test_launched_command_rejects_logged_credentials(arguments, capsys):
    assert main(["train", "--launched", "--target=y", *arguments]) == 2
    message = capsys.readouterr().err
    assert re.search("file:///t.csv .* exposed: revoke it.* -P config=FILE", message) and "hunter2" not in message


def test_train_resumes_finished_tune_run(client):
    tuned = vm.tune("data.csv", "y", members=["linear"], max_trials=1, folds=2, n_jobs=1, verbose=False)
    assert vm.train(resume=tuned.run_id, verbose=False).version == 1
