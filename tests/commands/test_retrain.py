"""The `retrain` command."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from samples import make_labeled_table, make_numeric_table, train_model
from sklearn.tree import DecisionTreeClassifier
from stub_transformers import MeanEncoder

import voting_mlflow as vm
from voting_mlflow import cli
from voting_mlflow.evaluation.comparison import ModelComparison, PromotionDecision


def retrain_quietly(model_uri, data, **options):
    return vm.retrain_model(model_uri, data, verbose=False, n_jobs=1, **options)


def get_member_params(model_uri):
    """Return each voting member's recorded parameters, without those that depend on the rows."""
    return {
        member["name"]: {
            name: value
            for name, value in member["params"].items()
            if not name.startswith(("effective_", "rows_per_fit", "rounds_per_fold"))
        }
        for member in vm.lineage(model_uri)["members"]
        if member["weight"]
    }


@pytest.fixture(scope="module")
def parent(shared_store):
    options = {"weights": "3,1", "drop": "joined", "monotone": "age=1", "select_top": 0.2, "tags": "month=1"}
    return train_model(make_labeled_table(), "churn", model_name="churn", experiment="risk", **options)


def test_retrain_keeps_design_and_ignores_new_columns(parent, shared_store):
    table = make_labeled_table(row_count=500, seed=1)
    table = table.assign(age=table.age - 15, refund=table.churn == "yes")
    result = retrain_quietly("models:/churn/latest", table)
    parent_model = vm.load_model(parent.model_uri)
    model = vm.load_model(result.model_uri)
    assert (result.model_name, result.rows) == ("churn", 500)
    assert result.weights == pytest.approx(parent.weights)
    assert model.schema == parent_model.schema
    assert model.target == parent_model.target
    assert get_member_params(result.model_uri) == get_member_params(parent.model_uri)
    assert any("new" in note and "'refund'" in note for note in result.notes)
    assert result.holdout.keys() == {"ensemble", "linear", "tree"}
    assert 0.8 < result.holdout["ensemble"] < 0.99
    assert np.mean(model.predict(table) == "yes") == pytest.approx(0.2, abs=0.06)
    assert np.mean(parent_model.predict(table) == "yes") < 0.12
    lineage = vm.lineage(result.model_uri)
    assert lineage["parent"]["model_uri"] == parent.model_uri
    assert lineage["trained_on_holdout"]
    run = shared_store.get_run(result.run_id)
    assert shared_store.get_experiment(run.info.experiment_id).name == "risk"
    assert "month" not in run.data.tags


def test_retrain_reports_feature_column_that_is_empty(parent, tmp_path):
    make_labeled_table().assign(income=None).to_csv(tmp_path / "empty.csv", index=False)
    result = retrain_quietly(parent.model_uri, tmp_path / "empty.csv", register=False)
    assert any(note.startswith("Empty in every row") and "'income'" in note for note in result.notes)


@pytest.mark.parametrize(
    ("change_table", "options", "message"),
    [
        (lambda table: table.drop(columns="income"), {}, "missing the columns 'income'"),
        (lambda table: table.assign(churn="yes"), {}, "only one value"),
        (lambda table: table.assign(churn=table.churn.mask(table.age > 70, "maybe")), {}, "'maybe'.*use train"),
        (lambda table: table, {"metric": "f1"}, "tuned for roc_auc"),
        (lambda table: table, {"members": "knn"}, "members"),
        (lambda table: table, {"register": False, "promote": True}, "register is false"),
    ],
)
def test_retrain_rejects_invalid_input_before_starting_run(parent, shared_store, change_table, options, message):
    experiment_ids = [experiment.experiment_id for experiment in shared_store.search_experiments()]
    run_count = len(shared_store.search_runs(experiment_ids))
    with pytest.raises(vm.InputError, match=message):
        retrain_quietly(parent.model_uri, change_table(make_labeled_table()), **options)
    assert len(shared_store.search_runs(experiment_ids)) == run_count


@pytest.mark.slow
def test_retrain_names_what_a_model_lacks(parent):
    with pytest.raises(vm.InputError, match="has no lineage"):
        retrain_quietly(parent.member_uris["linear"], make_labeled_table())
    assembled = vm.assemble(make_labeled_table(seed=2), "churn", [parent.model_uri], verbose=False)
    with pytest.raises(vm.InputError, match="combined by assemble"):
        retrain_quietly(assembled.model_uri, make_labeled_table())


@pytest.mark.slow
def test_retrain_clones_tuned_custom_member_and_can_be_repeated(shared_store, capsys):
    members = [("custom", DecisionTreeClassifier(), {"max_depth": [2, 3]}), "linear"]
    first = train_model(make_numeric_table(), "y", members, voting="hard", weights="uniform", model_name="custom")
    make_numeric_table(300, seed=1).to_csv("rows.csv", index=False)
    second = retrain_quietly(first.model_uri, "rows.csv")
    assert cli.main(["retrain", second.model_uri, "rows.csv", "--n-jobs=1", "--promote"]) == 0
    assert "Version 3 is now the champion" in capsys.readouterr().out
    model = vm.load_model("models:/custom/3")
    estimator = model.members[0].predictor.adapters[0].estimator.value
    assert model.vote.rule == "hard"
    assert estimator.max_depth == get_member_params(first.model_uri)["custom"]["max_depth"]
    assert estimator.tree_.n_node_samples[0] == 300


@pytest.mark.slow
def test_retrain_in_time_order_refits_intervals_and_is_promoted_by_recent_rows(shared_store):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=2400), "x": rng.normal(size=2400)})
    table["y"] = table.x + rng.normal(0, 0.1, 2400) + 3 * table.x * (table.index >= 2000)
    first = train_model(table[:2000], "y", ["lightgbm"], model_name="daily", promote=True)
    # The order of the rows must not hide the time column that the parent detected.
    result = retrain_quietly(first.model_uri, table.sample(frac=1, random_state=0), promote=True)
    assert vm.lineage(result.model_uri)["split"]["holdout_rows"] == 200
    assert result.promotion["promoted"]
    assert result.promotion["rows"] <= 400
    intervals = [vm.load_model(uri).predict(table[-200:], "interval") for uri in (first.model_uri, result.model_uri)]
    coverages = [table.y[-200:].between(interval.lower, interval.upper).mean() for interval in intervals]
    assert coverages[0] < 0.3 < 0.6 < coverages[1]


@pytest.mark.slow
def test_retrain_of_timed_search_uses_only_enough_folds(shared_store):
    table = make_numeric_table(5000)
    first = train_model(table[:4000], "y", ["lightgbm"], folds=5, time_budget=0.5, max_trials=None, model_name="timed")
    result = retrain_quietly(first.model_uri, table)
    lineage = vm.lineage(result.model_uri)
    assert lineage["split"]["folds"] < lineage["split"]["parts"] == 5
    assert lineage["trained_on_holdout"]
    assert result.holdout["ensemble"] > 0.9


@pytest.mark.slow
def test_retrain_inherits_fold_column_and_preprocessor(shared_store):
    table = make_labeled_table("spend").assign(fold=np.arange(300) % 4)
    options = {"fold_column": "fold", "folds": None, "preprocessor": MeanEncoder("color"), "output": "quantiles"}
    parent = train_model(table[:200], "spend", ["linear"], **options)
    with pytest.raises(vm.InputError, match="trained with fold_column='fold'"):
        retrain_quietly(parent.model_uri, table.drop(columns="fold"))
    result = retrain_quietly(parent.model_uri, table)
    assert set(table.fold[result.oof_predictions.index]) == {0, 1, 2}
    assert vm.load_model(result.model_uri).preprocessor.transformer.value.row_count_ == 300
    assert list(mlflow.pyfunc.load_model(result.model_uri).predict(table[:1])) == ["q0.1", "q0.5", "q0.9"]


@pytest.mark.slow
def test_champion_retrained_on_unchanged_data_is_not_promoted_by_chance(shared_store, monkeypatch):
    table = make_labeled_table(row_count=150)
    champion = train_model(table, "churn", ["tree"], model_name="unchanged", promote=True)
    significant_gain = PromotionDecision(promoted=True, reason="It is better.", gain=0.01)
    monkeypatch.setattr(ModelComparison, "decide_promotion", lambda self, criteria: significant_gain)
    assert "only by its seed" in retrain_quietly(champion.model_uri, table, promote=True).promotion["reason"]
    assert retrain_quietly(champion.model_uri, make_labeled_table(), promote=True).promotion["promoted"]
