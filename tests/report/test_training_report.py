"""The HTML report, tables and verdict of a training run."""

import base64
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import jinja2
import mlflow
import numpy as np
import pandas as pd
import pytest
from samples import QUICK_OPTIONS, make_labeled_table, make_numeric_table, train_model
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import voting_mlflow as vm
from voting_mlflow.evaluation.scores import bootstrap_scores, predict_constant_baseline
from voting_mlflow.evaluation.training_report import BaselineComparison
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.report.html import render_monitoring_report
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target

MEMBER_NAMES = ["<script>", "a|b", "=1+1"]


@pytest.fixture(scope="module")
def result(shared_store):
    table = make_numeric_table(600, column_count=5).rename(columns={"x1": "$x^$", "x0": "<script>"})
    table["y"] = np.where(table["<script>"] + np.random.default_rng(1).normal(0, 0.5, 600) > 0, "<script>", "a|b")
    members = zip(
        MEMBER_NAMES, [LogisticRegression(), LogisticRegression(), DecisionTreeClassifier(random_state=0)], strict=True
    )
    return train_model(table, "y", members, weights="uniform", model_name="<b>m")


def load_table(result, name):
    content = mlflow.artifacts.load_dict(f"runs:/{result.run_id}/tables/{name}.json")
    return pd.DataFrame(content["data"], columns=content["columns"])


def test_report_is_self_contained_and_escapes_user_names(result, shared_store):
    page = Path(mlflow.artifacts.download_artifacts(run_id=result.run_id, artifact_path="report.html")).read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    svgs = [ElementTree.fromstring(base64.b64decode(encoded)) for encoded in re.findall(r'base64,([^"]+)', page)]
    plots = [Path(plot.path).stem for plot in shared_store.list_artifacts(result.run_id, "plots")]
    assert len(svgs) == len(plots) == 9 + len(set(load_table(result, "dependence").column))
    assert {*MEMBER_NAMES, "$x^$"} <= {text for svg in svgs for text in svg.itertext()}
    description = shared_store.get_model_version(result.model_name, "1").description
    assert "<" not in description
    assert {line.count("|") for line in description.splitlines() if "|" in line} == {7}


def test_importance_and_dependence_use_input_column_names(result):
    importance = load_table(result, "importance")
    assert importance.column[0] == "<script>"
    assert importance.importance[0] > 10 * importance.importance[1]
    curve = load_table(result, "dependence").query("column == '<script>'")
    assert set(curve["of"]) == {"a|b"}
    assert curve.answer.iloc[0] > 0.9 > 0.1 > curve.answer.iloc[-1]


def test_diversity_tables_identify_identical_members(result):
    pairs = load_table(result, "diversity")
    contributions = load_table(result, "contributions").set_index("member")
    assert pairs.disagreement[0] == 0 < pairs.disagreement[1]
    assert pairs.shared_errors[0] == contributions.errors["a|b"]
    row_count = int(re.match(r"On (\d+) rows", result.verdict)[1])
    exclusive_error_count = contributions.errors["<script>"] + contributions.errors["=1+1"] - 2 * pairs.shared_errors[1]
    assert pairs.disagreement[1] * row_count == pytest.approx(exclusive_error_count)
    assert (
        contributions.removal_loss["a|b"]
        == contributions.removal_loss["<script>"]
        != contributions.removal_loss["=1+1"]
    )


def test_rules_table_loads_as_mlflow_table(result):
    rules = mlflow.load_table("tables/rules.json", [result.run_id]).set_index("rule")
    assert list(rules.index) == ["hard", "soft", "stacked", "equal_weights", "best_member"]
    assert rules.holdout_roc_auc["soft"] == pytest.approx(result.holdout["ensemble"])


def test_template_raises_for_undefined_attribute():
    report = SimpleNamespace(row_count=1, performance=None, format_summary=str, build_tables=lambda: {"slices": []})
    with pytest.raises(jinja2.UndefinedError, match="slices"):
        render_monitoring_report("title", report, data_source="rows.csv", notes=[])


@pytest.mark.parametrize("target", ["plan", "spend"])
def test_evaluation_report_renders_for_task(shared_store, target):
    model_uri = train_model(make_labeled_table(target), target, weights="uniform", model_name=target).model_uri
    evaluation = vm.evaluate(model_uri, make_labeled_table(target, seed=1), by="color")
    page = mlflow.artifacts.load_text(f"runs:/{evaluation.run_id}/report.html")
    assert ": 300 rows." in page
    assert f"{evaluation.metric} at training and now" in page
    assert ("Predicted and actual totals" in page) == (target == "spend")


def test_search_report_names_target(shared_store):
    run_id = vm.tune(make_numeric_table(), "y", members="linear", verbose=False, **QUICK_OPTIONS).run_id
    assert "Members tuned to predict y (binary)" in mlflow.artifacts.load_text(f"runs:/{run_id}/report.html")


def test_gain_on_noise_is_not_significant():
    target = Target(Column("y", "number"), (0, 1), "log_loss")
    metric = METRICS["log_loss"]
    significant_count = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        truth = GroundTruth(target, rng.integers(0, 2, 200), np.ones(200))
        member_scores = rng.dirichlet([2, 2], (5, 200))
        baselines = [Predictions.from_scores(member_scores[0]), predict_constant_baseline(truth, metric)]
        score, gains = bootstrap_scores(
            truth, None, metric, Predictions.from_scores(member_scores.mean(axis=0)), baselines, seed
        )
        assert gains[0].value > 0
        significant_count += BaselineComparison(score, "first", *gains).has_significant_gain
    assert significant_count == 0


def test_verdict_names_member_that_is_best_only_on_holdout(shared_store):
    single_column_model = make_pipeline(make_column_transformer(("passthrough", ["x0"])), LogisticRegression())
    test_data = make_numeric_table(seed=1).assign(y=lambda rows: np.where(rows.x0 > 0, "b", "a"))
    result = train_model(
        make_numeric_table(), "y", ["linear", ("narrow", single_column_model)], weights="uniform", test_data=test_data
    )
    assert result.holdout["narrow"] > result.holdout["ensemble"]
    assert "linear, its best member out of fold" in result.verdict
    assert "narrow scores better on these rows" in result.verdict
