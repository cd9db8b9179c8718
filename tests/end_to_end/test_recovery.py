"""Recovery from killed processes, signals and a full disk."""

import json
import os
import re
import signal
import stat
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from processes import ROOT, start_process, wait_until
from samples import make_numeric_table, train_model

import voting_mlflow as vm

pytestmark = pytest.mark.slow
TABLE = make_numeric_table()


def write_slow_config(trial_count=6):
    TABLE.to_csv("data.csv", index=False)
    member = {
        "name": "slow",
        "estimator": "stub_estimators.LoggingClassifier",
        "params": {"log_path": str(Path("fits.log").absolute()), "sleep_seconds": 0.15},
    }
    member["space"] = {"C": {"low": 0.01, "high": 10.0, "log": True}}
    options = {
        "data": "data.csv",
        "target": "y",
        "model_name": "m",
        "members": [member],
        "max_trials": trial_count,
        "folds": 2,
        "n_jobs": 1,
    }
    Path("config.yaml").write_text(yaml.safe_dump(options))
    return "voting-mlflow", "train", "--config", "config.yaml", "--json"


def read_logged_fits():
    return [line.split()[:2] for line in Path("fits.log").read_text().splitlines()] if Path("fits.log").exists() else []


def wait_for_run_id(process):
    return wait_until(lambda: re.search(r"--resume (\w+)", process.read_output()))[1]


def has_exited(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("stage", ["searching", "logging", "registered"])
def test_killed_run_resumes_to_exactly_one_version(store, stage):
    stage_conditions = {
        "searching": lambda: len(read_logged_fits()) >= 7,
        "logging": lambda: len(store.search_runs(["0"])) > 1,
        "registered": lambda: store.search_model_versions(),
    }
    # Without the final fit on all rows, each trial is fitted exactly once per fold.
    with start_process(*write_slow_config(), "--train-on-holdout=false") as process:
        run_id = wait_for_run_id(process)
        wait_until(stage_conditions[stage])
        process.kill()
        process.wait()
        wait_until(lambda: has_exited(int(read_logged_fits()[0][0])), 20)
    result = vm.train(resume=run_id, verbose=False)
    assert (result.run_id, [int(entity.version) for entity in store.search_model_versions()]) == (run_id, [1])
    assert [entity.info.status for entity in store.search_runs(["0"])] == ["FINISHED"] * (1 + len(result.member_uris))
    fit_counts = sorted(Counter(setting for _, setting in read_logged_fits()).values())
    assert len(fit_counts) == 6 and fit_counts[-2] <= 2  # only the trial that was under way may have run twice
    assert len(vm.load_model(result.model_uri).predict(TABLE)) == len(TABLE)


def test_first_signal_registers_model_from_finished_trials(store):
    with start_process(*write_slow_config(trial_count=1000)) as process:
        wait_until(lambda: len(read_logged_fits()) >= 4)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
        assert (
            f"To continue the search: voting-mlflow train --resume {wait_for_run_id(process)}" in process.read_output()
        )
    assert len(store.search_model_versions()) == 1


def test_ctrl_c_under_mlflow_run_registers_model_from_finished_trials(store):
    write_slow_config(trial_count=1000)
    options = ("-P", "config=config.yaml", "-P", "missing=-200,-999")
    with start_process("mlflow", "run", ROOT, "--env-manager", "local", *options) as process:
        wait_until(lambda: len(read_logged_fits()) >= 4 or process.poll() is not None)
        os.killpg(process.pid, signal.SIGINT)  # as the terminal does
        process.wait()
        assert "To continue the search" in process.read_output()
    (version,) = store.search_model_versions()
    assert wait_until(lambda: store.get_run(version.run_id).info.status == "FINISHED", 60)


def test_extended_run_equals_uninterrupted_run_and_rejects_changed_settings(store):
    TABLE.to_csv("data.csv", index=False)
    first = train_model("data.csv", "y", max_trials=3)
    assert stat.S_IMODE(Path("checkpoints", first.run_id).stat().st_mode) == 0o700
    assert vm.train(resume=first.run_id).version == 1
    extended = vm.train(resume=first.run_id, max_trials=7, verbose=False)
    uninterrupted = train_model("data.csv", "y", max_trials=7)
    np.testing.assert_array_equal(
        *(vm.load_model(result.model_uri).predict_proba(TABLE) for result in (extended, uninterrupted))
    )
    with pytest.raises(vm.InputError, match=f"Its parent is {first.run_id}"):
        vm.train(resume=vm.lineage(first.model_uri)["members"][0]["run_id"])
    with pytest.raises(vm.InputError, match="settings have changed: 'seed'"):
        vm.train(resume=first.run_id, seed=1)
    with pytest.raises(vm.InputError, match="settings have changed: 'data'"):
        vm.train(TABLE[1:], resume=first.run_id, max_trials=9)
    for _ in range(4):
        vm.tune(TABLE, "y", members="linear", max_trials=1, n_jobs=1, verbose=False)
    assert len(list(Path("checkpoints").iterdir())) == 5


def test_full_disk_while_logging_saves_model_locally(store, monkeypatch):
    def raise_disk_full(*arguments, **options):
        raise OSError(28, "No space left on device")

    TABLE.to_csv("data.csv", index=False)
    with monkeypatch.context() as patch, pytest.raises(vm.TrainingError, match="No space left") as error:
        patch.setattr("mlflow.MlflowClient.log_model_artifacts", raise_disk_full)
        train_model("data.csv", "y")
    assert not store.search_model_versions()
    saved_model = vm.load_model(re.search(r"saved in (\S+),", str(error.value))[1])
    finished = vm.train(resume=str(error.value).split()[-1], verbose=False)
    np.testing.assert_array_equal(
        saved_model.predict_proba(TABLE), vm.load_model(finished.model_uri).predict_proba(TABLE)
    )


def test_concurrent_trainings_initialize_new_store(store, tmp_path):
    TABLE.to_csv("data.csv", index=False)
    command = (
        "voting-mlflow",
        "train",
        "data.csv",
        "--target",
        "y",
        "--members",
        "linear",
        "--max-trials",
        1,
        "--n-jobs",
        1,
        "--json",
    )
    with ExitStack() as stack:
        processes = [
            stack.enter_context(start_process(*command, MLFLOW_TRACKING_URI=f"sqlite:///{tmp_path}/new.db"))
            for _ in range(3)
        ]
        assert [process.wait() for process in processes] == [0, 0, 0], [process.read_output() for process in processes]
        assert sorted(json.loads(process.read_output().splitlines()[-1])["version"] for process in processes) == [
            1,
            2,
            3,
        ]
