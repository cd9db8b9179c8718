"""The parts of the report that a reviewer approves: columns, effects, validation, coverage and the search."""

import re
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from samples import make_numeric_table, train_model
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score

import voting_mlflow as vm
from voting_mlflow.ensemble.candidates import Trial
from voting_mlflow.evaluation.importance import PartialDependence
from voting_mlflow.evaluation.review import compute_discrimination, describe_effect
from voting_mlflow.evaluation.search_summary import build_search_tables
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target


def load_table(result, name):
    content = mlflow.artifacts.load_dict(f"runs:/{result.run_id}/tables/{name}.json")
    return pd.DataFrame(content["data"], columns=content["columns"])


def make_regression_table(row_count, seed):
    table = make_numeric_table(row_count, seed, column_count=2)
    noise = np.random.default_rng(seed + 100).normal(size=row_count)
    return table.assign(y=3 * table.x0 - 2 * table.x1 + noise, constant=1, site=np.arange(row_count) % 50 + 50 * seed)


@pytest.mark.parametrize("positive_index", [0, 1])
def test_gini_and_ks_match_reference_implementations_with_ties(positive_index):
    rng = np.random.default_rng(0)
    probabilities = rng.random(300).round(1)
    y = (rng.random(300) < probabilities).astype(int)
    split = SimpleNamespace(
        ground_truth=GroundTruth(Target(Column("y", "number"), (0, 1), "roc_auc", positive_index), y, np.ones(300)),
        predictions={"ensemble": Predictions.from_scores(np.column_stack([1 - probabilities, probabilities]))},
    )
    statistics = compute_discrimination(split)
    assert statistics["gini"] == pytest.approx(2 * roc_auc_score(y, probabilities) - 1)
    assert statistics["ks"] == pytest.approx(ks_2samp(probabilities[y == 0], probabilities[y == 1]).statistic)


@pytest.mark.parametrize(
    ("column_type", "curve", "expected"),
    [
        ("number", [0, 5, 4.5, 10], "rises"),
        ("number", [10, 5, 5, 0], "falls"),
        ("number", [0, 10, 6, 2], "rises until 2, then falls"),
        ("number", [9, 4, 0, 10], "falls until 3, then rises"),
        ("number", [2, 10, 0, 8], "not monotonic: highest at 2, lowest at 3"),
        ("number", [1, 1, 1, 1], "constant"),
        ("category", [0, 1, 2, 3], "highest for 4, lowest for 1"),
    ],
)
def test_describe_effect(column_type, curve, expected):
    dependence = PartialDependence(column=Column("x", column_type), values=list("1234"), curves={}, axis_label_parts=[])
    assert describe_effect(dependence, np.array(curve, float)) == expected


def test_search_tables_compare_best_trial_with_portfolio():
    trials = [
        Trial(
            member="linear",
            number=number,
            from_portfolio=number < 2,
            state=state,
            loss=-score,
            params={},
            seconds=1,
            sampled_params={"C": (value, '{"name": "FloatDistribution"}')},
        )
        for number, (state, score, value) in enumerate(
            [("complete", 0.7, 99.0), ("complete", 0.8, 1.0), ("complete", 0.85, 2.0), ("pruned", 0.9, 0.5)]
        )
    ]
    tables = build_search_tables(trials, METRICS["roc_auc"])
    (summary,) = tables["searches"]
    assert summary["by_optuna"] == 2
    assert summary["portfolio_score"] == 0.8
    assert summary["best_score"] == 0.85
    assert summary["tuning_gain"] == pytest.approx(0.05)
    assert tables["search_ranges"] == [
        {"member": "linear", "hyperparameter": "C", "tried": "0.5 to 2", "in_best_trial": "2"}
    ]


def test_pinball_report_describes_model_and_matches_served_coverage(shared_store):
    test_data = make_regression_table(400, seed=1)
    result = train_model(
        make_regression_table(400, seed=0),
        "y",
        ["linear"],
        metric="pinball",
        quantile=0.8,
        group_column="site",
        test_data=test_data,
    )
    model = vm.load_model(result.model_uri)
    assert f"0.8 quantile, and {np.mean(test_data.y <= model.predict(test_data)):.1%} of" in result.verdict
    intervals = model.predict(test_data, output="interval")
    quantiles = model.predict(test_data, output="quantiles")
    expected_coverage = [
        test_data.y.between(intervals.lower, intervals.upper).mean(),
        *quantiles.ge(test_data.y, axis=0).mean(),
    ]
    assert load_table(result, "coverage").observed.tolist() == pytest.approx(expected_coverage)
    roles = load_table(result, "columns").set_index("column").role.to_dict()
    assert roles == {"x0": "feature", "x1": "feature", "constant": "ignored", "site": "groups"}
    assert load_table(result, "effects").set_index("column").effect.to_dict() == {"x0": "rises", "x1": "falls"}
    validation = load_table(result, "validation").set_index("item").value
    assert "grouped by 'site'" in validation["Cross-validation"]
    page = mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")
    assert shared_store.get_run(result.run_id).data.params["data.digest"] in page
    assert load_table(result, "hyperparameters").hyperparameters[0] in page


@pytest.mark.slow
def test_class_has_same_color_in_every_plot(shared_store):
    table = make_numeric_table(600, column_count=2)
    table["y"] = np.array(list("abcdefg"))[np.digitize(table.x0, [-1, 0, 1]) + 3 * (table.x1 > 0)]
    result = train_model(table, "y", ["linear"])
    colors_by_plot = []
    for name in ("roc", "precision_recall", "dependence_1", "dependence_2"):
        legend = mlflow.artifacts.load_text(f"runs:/{result.run_id}/plots/{name}.svg").partition('id="legend_1"')[2]
        entries = re.findall(r"stroke: (#\w+).*?>(\w)</text>", legend, re.DOTALL)
        colors_by_plot.append({label: color for color, label in entries})
    assert len(set(colors_by_plot[0].values())) == 7
    for colors in colors_by_plot[1:]:
        assert len(colors) >= 5
        assert colors.items() <= colors_by_plot[0].items()
