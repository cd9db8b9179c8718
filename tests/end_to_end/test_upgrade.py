"""The current code on the stores that previous releases wrote, and on the examples of their manuals."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from manual import run_pages
from mlflow import MlflowClient
from processes import ROOT, run_command
from samples import make_labeled_table, train_model

import voting_mlflow as vm

pytestmark = pytest.mark.slow
RELEASE_COMMITS = {"0.1": "7314e32", "0.2": "5488f59"}
OLD_TABLE = make_labeled_table(row_count=400)
NEW_TABLE = make_labeled_table(row_count=400, seed=1)


@pytest.fixture(scope="module", params=RELEASE_COMMITS)
def release_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    archive = ("git", "-C", ROOT, "archive", "-o", directory / "code.tar", RELEASE_COMMITS[request.param])
    if not shutil.which("git") or run_command(*archive, check=False).returncode:
        pytest.skip("needs the repository's history")
    run_command("tar", "-xf", "code.tar", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def release_results(release_directory, tmp_path_factory):
    """Each release creates a store of its own, which stays selected for that release's tests."""
    store_directory = tmp_path_factory.mktemp("release-store")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(store_directory)
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store_directory}/mlflow.db")
        patch.setenv("VOTING_MLFLOW_CHECKPOINTS", str(store_directory / "checkpoints"))
        yield fill_store(release_directory)


def fill_store(release_directory):
    OLD_TABLE.to_csv("old.csv", index=False)
    OLD_TABLE.sort_values("joined").to_csv("ordered.csv", index=False)
    NEW_TABLE.to_csv("new.csv", index=False)
    process = run_command(
        sys.executable, ROOT / "tests/support/make_release_store.py", check=False, PYTHONPATH=str(release_directory)
    )
    assert Path("results.json").exists(), process.stderr[-3000:]
    return json.loads(Path("results.json").read_text())


def test_released_champion_keeps_predictions_evaluation_and_lineage(release_results):
    np.testing.assert_allclose(
        vm.load_model("models:/churn@champion").predict_proba(NEW_TABLE), release_results["probabilities"], atol=1e-6
    )
    # Release 0.1 did not train on the holdout.
    trained_row_count = 320 if vm.lineage("models:/churn/2")["code"]["format_version"] == 1 else 400
    notes = vm.evaluate("models:/churn/2", "old.csv").notes
    assert any(f"{trained_row_count} of these 400 rows" in note for note in notes)
    assert vm.lineage("models:/churn/2")["run_id"] == release_results["run"]


def test_released_version_is_retrained(release_results):
    table = pd.concat([OLD_TABLE, NEW_TABLE])
    result = vm.retrain_model("models:/churn/2", table, model_name="retrained", n_jobs=1, verbose=False)
    assert result.weights == pytest.approx(vm.load_model("models:/churn/2").weights)
    assert result.holdout["ensemble"] > 0.8


def test_released_members_assemble_on_their_holdout(release_results):
    result = vm.assemble("old.csv", "churn", release_results["members"], metric="f1", model_name="voted", verbose=False)
    assert vm.lineage(result.model_uri)["split"]["holdout_rows"] == 80
    assert result.holdout["linear"] == pytest.approx(release_results["holdout"]["linear"], abs=0.03)


def test_released_finished_and_killed_runs_resume(release_results):
    assert vm.train(resume=release_results["run"], verbose=False).model_uri == "models:/churn/2"
    (killed,) = MlflowClient().search_runs(["0"], "attributes.status = 'RUNNING'")
    result = vm.train(resume=killed.info.run_id, verbose=False)
    assert (result.run_id, result.holdout["ensemble"] > 0.85) == (killed.info.run_id, True)
    assert vm.train(resume=release_results["run"], max_trials=2, verbose=False).version == result.version + 1


def test_released_versions_roll_back_and_promote(release_results):
    assert vm.promote("models:/churn", rollback=True).version == 1
    promotion = train_model(pd.concat([OLD_TABLE, NEW_TABLE]), "churn", model_name="churn", promote=True).promotion
    assert (promotion["promoted"], promotion["champion"], promotion["rows"]) == (True, 1, 800)
    assert vm.promote("models:/churn", rollback=True).version == 1
    decision = vm.promote("models:/churn/2", "old.csv")
    assert (decision.promoted, decision.rows) == (True, 400)


def test_released_manual_examples_run(store, release_directory):
    assert run_pages(release_directory) > 8
