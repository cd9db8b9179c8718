"""`evaluate` on a registered model: drift, delayed labels, slices and invalid options."""

import html
from dataclasses import asdict, replace
from io import StringIO

import mlflow
import numpy as np
import pandas as pd
import pytest
from samples import make_labeled_table, train_model

import voting_mlflow as vm
from voting_mlflow.data.alignment import join_delayed_labels
from voting_mlflow.report.terminal import print_result

NEW_ROWS = make_labeled_table(row_count=400, seed=1).assign(
    id=[f"{index:04}" for index in range(400)], team=["<b>a", "b"] * 200
)


def compute_error_rate(y_true, y_pred):
    return float(np.mean(y_true != y_pred))


@pytest.fixture(scope="module")
def result(shared_store):
    return train_model(
        make_labeled_table(row_count=600),
        "churn",
        weights="uniform",
        metric=compute_error_rate,
        time_column="joined",
        model_name="m",
    )


def format_result(command, result):
    print_result(command, asdict(result), file := StringIO())
    return file.getvalue()


def test_verdict_contains_time_range_and_appears_in_notebook(result):
    last_date = f"{make_labeled_table(row_count=600).joined.max():%Y-%m-%d}"
    assert f"to {last_date} that were held out from training" in result.verdict
    assert "out of fold" in result.verdict
    page = html.unescape(result._repr_html_())
    assert result.verdict in page
    assert ">linear<" in page
    assert "<script" not in replace(result, verdict="<script>", notes=["<script>"])._repr_html_()


def test_evaluate_without_labels_reports_column_and_prediction_drift(result, shared_store):
    rows = NEW_ROWS.drop(columns="churn").assign(joined=NEW_ROWS.joined + pd.Timedelta(days=900))
    unchanged, shifted = (
        vm.evaluate(result.model_uri, table, by="team") for table in (rows, rows.assign(age=rows.age + 30))
    )
    assert unchanged.scores == {}
    assert unchanged.rows == 400
    assert unchanged.gaps == []
    assert [row for row in unchanged.column_drift + unchanged.prediction_drift if row["drifted"]] == []
    assert [row["column"] for row in shifted.column_drift if row["drifted"]] == ["age"]
    assert [row["drifted"] for row in shifted.prediction_drift if row["measure"] == "probability"] == [True]
    assert "Columns that have drifted: age (higher" in format_result("evaluate", shifted)
    run = shared_store.get_run(shifted.run_id)
    assert run.info.run_name == "evaluate m v1"
    assert run.data.metrics["drifted_columns"] == 1
    assert "Drift was detected in 'age'" in html.unescape(run.data.tags["mlflow.note.content"])
    for page in (mlflow.artifacts.load_text(f"runs:/{shifted.run_id}/report.html"), shifted._repr_html_()):
        assert "&lt;b&gt;a" in page
        assert "<b>a" not in page


def test_evaluate_joins_delayed_labels_and_slices_by_training_metric(result, tmp_path):
    NEW_ROWS.drop(columns="churn").to_csv(tmp_path / "rows.csv", index=False)
    labeled_rows = NEW_ROWS[NEW_ROWS.index % 4 > 0]
    labeled_rows[["churn", "id"]].sample(frac=1, random_state=0).to_csv(tmp_path / "labels.csv", index=False)
    evaluation = vm.evaluate(
        result.model_uri, tmp_path / "rows.csv", labels=tmp_path / "labels.csv", on="id", by="TEAM,age"
    )
    predictions = pd.Series(vm.load_model(result.model_uri).predict(labeled_rows), labeled_rows.index)
    assert (evaluation.metric, evaluation.rows) == ("compute_error_rate", 300)
    assert evaluation.scores["ensemble"] == pytest.approx(compute_error_rate(labeled_rows.churn, predictions))
    assert [row["slice"] for row in evaluation.slices[:2]] == ["<b>a", "b"]
    assert len(evaluation.slices) == 6
    for row in evaluation.slices[:2]:
        slice_rows = labeled_rows[labeled_rows.team == row["slice"]]
        slice_predictions = predictions[labeled_rows.team == row["slice"]]
        assert (row["rows"], row["score"]) == (
            len(slice_rows),
            pytest.approx(compute_error_rate(slice_rows.churn, slice_predictions)),
        )
        assert row["false_negative_rate"] == pytest.approx(
            (slice_predictions[slice_rows.churn == "yes"] == "no").mean()
        )
        assert row["selection_rate_low"] < (slice_predictions == "yes").mean() < row["selection_rate_high"]
    assert any(gap.startswith("By age, the selection rate") for gap in evaluation.gaps)
    assert not any(gap.startswith("By team") for gap in evaluation.gaps)


def test_evaluate_slices_date_by_period(result):
    rows = NEW_ROWS.drop(columns="churn").assign(sent=["2024-12-29", "2024-12-30", "2025-01-05", None] * 100)
    evaluation = vm.evaluate(result.model_uri, rows.assign(**{"a:week": "x"}), by="SENT:week,sent:month,a:week")
    assert [(row["column"], row["slice"], row["rows"]) for row in evaluation.slices] == [
        ("sent:week", "week of 2024-12-23", 100),
        ("sent:week", "week of 2024-12-30", 200),
        ("sent:week", "(missing)", 100),
        ("sent:month", "2024-12", 200),
        ("sent:month", "2025-01", 100),
        ("sent:month", "(missing)", 100),
        ("a:week", "x", 400),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": NEW_ROWS}, "option on is missing"),
        ({"on": "id"}, "option labels is missing"),
        ({"by": "teem"}, "Did you mean 'team'"),
        ({"by": "joined:fortnight"}, "must be one of 'day', 'week'"),
        ({"by": "age:week"}, "requires dates, but 'age' is a number column"),
        ({"target": "absent"}, "no target column 'absent'"),
        ({"labels": NEW_ROWS.assign(id="x" + NEW_ROWS.id), "on": "id"}, "No row has a label under the key 'id'"),
        ({"labels": NEW_ROWS, "on": "team"}, "The labels contain both"),
        (
            {"data": NEW_ROWS.assign(w=0.4), "weight_column": "w"},
            "'compute_error_rate' needs a parameter named sample_weight",
        ),
    ],
)
def test_evaluate_rejects_invalid_option_without_creating_run(result, shared_store, options, message):
    run_count = len(shared_store.search_runs(["0"]))
    with pytest.raises(vm.InputError, match=message):
        vm.evaluate(result.model_uri, **{"data": NEW_ROWS} | options)
    assert len(shared_store.search_runs(["0"])) == run_count


def test_evaluate_raises_if_custom_metric_is_not_importable(result, monkeypatch):
    monkeypatch.delitem(globals(), "compute_error_rate")
    with pytest.raises(vm.InputError, match=r"custom metric 'compute_error_rate'.*pass the option metric"):
        vm.evaluate(result.model_uri, NEW_ROWS)


def test_join_delayed_labels_matches_keys_across_types_and_skips_missing_keys():
    rows = pd.DataFrame({"id": [7.0, 8.0, np.nan, 7.0], "day": pd.to_datetime(["2024-01-01"] * 3 + ["2024-01-02"])})
    labels = pd.DataFrame({"id": ["7", None, "7"], "day": ["2024-01-02", "2024-01-01", "2024-01-01"], "y": [1, 2, 3]})
    joined = join_delayed_labels(rows, labels, on=["id", "day"], target="y", feature_names=[])
    assert joined.table.y.fillna(0).tolist() == [3, 0, 0, 1]
