"""The example projects, and the examples in the manual."""

import json
from pathlib import Path

import pandas as pd
import pytest
from manual import run_pages, run_project

import voting_mlflow as vm

pytestmark = pytest.mark.slow


def run_example(name, store):
    """Run an example project, and return the metrics of the run that registered the latest version."""
    run_project(name)
    version = max(store.search_model_versions(), key=lambda version: int(version.version))
    return store.get_run(version.run_id).data.metrics


def test_hard_against_soft_example_scores_both_rules(store):
    metrics = run_example("hard_against_soft", store)
    assert metrics["weight/logistic"] == pytest.approx(2 / 3)
    assert metrics["rule/hard/holdout_accuracy"] == metrics["member/logistic/holdout_accuracy"]
    assert metrics["rule/soft/holdout_accuracy"] > 0.9


def test_error_overlap_example_logs_error_counts(store):
    metrics = run_example("error_overlap", store)
    assert [metrics[f"diversity/errors/{name}"] for name in ("logistic", "neighbours", "tree")] == [6, 8, 8]
    assert metrics["diversity/wrong_for_all"] == 3


def test_decision_boundaries_example_writes_plot(store):
    assert run_example("decision_boundaries", store)["holdout_accuracy"] > 0.85
    assert Path("projects/decision_boundaries/boundaries.png").read_bytes().startswith(b"\x89PNG")


def test_regression_example_logs_holdout_r2(store):
    assert run_example("regression", store)["holdout_r2"] > 0.3


def test_tune_then_assemble_example_weights_both_members(store):
    metrics = run_example("tune_then_assemble", store)
    assert metrics["weight/linear"] + metrics["weight/lightgbm"] == pytest.approx(1)


def test_churn_year_example_detects_drift_and_promotes(store):
    run_example("churn_year", store)
    calls = pd.read_csv("projects/churn_year/calls.csv")
    assert len(calls) == 2000
    assert calls.reason_1.mode()[0] in ("tenure", "contract")
    unlabeled_run, labeled_run = store.search_runs(
        ["0"], "run_name = 'evaluate churn-year v1'", order_by=["start_time"]
    )
    assert unlabeled_run.data.metrics["drifted_columns"] == 1
    assert "eval_roc_auc" not in unlabeled_run.data.metrics
    assert "That is worse than at training" in labeled_run.data.tags["mlflow.note.content"]
    assert "By region" in labeled_run.data.tags["mlflow.note.content"]
    assert str(store.get_registered_model("churn-year").aliases["champion"]) == "2"


def test_credit_quarter_example_retrains_promotes_and_rolls_back(store):
    run_project("credit_quarter")
    january, february, march = (
        store.search_runs(["0"], f"run_name = '{name}'")[0] for name in ("january", "february", "march")
    )
    assert "late_payments" in Path(store.download_artifacts(january.info.run_id, "report.html")).read_text()
    parent, retrained = (vm.load_model(f"models:/credit-quarter/{version}") for version in (1, 2))
    assert set(retrained.schema.names) == {"income", "debt_ratio", "late_payments", "product"}
    assert retrained.weights == pytest.approx(parent.weights)
    assert retrained.vote.costs == (5, 1)
    assert "collection_calls" in Path(store.download_artifacts(february.info.run_id, "result.json")).read_text()
    dry_run, promotion = (
        json.loads(Path(f"projects/credit_quarter/{name}.json").read_text()) for name in ("dry_run", "promotion")
    )
    assert (dry_run["dry_run"], dry_run["promoted"], dry_run["gain"]) == (True, True, promotion["gain"])
    assert (promotion["promoted"], promotion["champion"]) == (True, 1)
    assert "worse than at training" in march.data.tags["mlflow.note.content"]
    assert str(store.get_registered_model("credit-quarter").aliases["champion"]) == "1"


def test_manual_examples_run(store):
    assert run_pages() > 25
    # The tutorial retrains version 1 of this model, and promotes the result.
    lineage = vm.lineage("models:/churn/2")
    assert lineage["parent"]["model_uri"] == "models:/churn/1"
    assert "Promoted, in place of version 1" in lineage["history"][1]
