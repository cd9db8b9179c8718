"""Validation scores are unbiased and free of leakage, and a seed determines the model."""

import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from samples import (
    make_classifier,
    make_features_and_target,
    make_labeled_table,
    make_numeric_table,
    make_regressor,
    train_model,
)
from sklearn.tree import DecisionTreeClassifier
from stub_estimators import LoggingClassifier

import voting_mlflow as vm

MEMORIZING_MEMBERS = ["knn", "lightgbm"]


def test_shuffled_target_scores_at_chance_after_many_trials(shared_store):
    table = make_labeled_table(row_count=1000)
    result = train_model(
        table.assign(churn=table.churn.sample(frac=1, random_state=0).to_numpy()),
        "churn",
        MEMORIZING_MEMBERS,
        max_trials=25,
        holdout=0.6,
    )
    assert result.holdout["ensemble"] == pytest.approx(0.5, abs=0.06)
    assert "not significantly better than a constant baseline" in result.verdict


def test_test_data_does_not_affect_model(shared_store):
    table = make_labeled_table()
    test = make_labeled_table(seed=1)
    corrupted_table = test.assign(age=test.age * 100, color="new", churn=test.churn[::-1].to_numpy())
    first, second = (
        vm.load_model(train_model(table, "churn", test_data=rows).model_uri) for rows in (test, corrupted_table)
    )
    np.testing.assert_array_equal(first.predict_proba(test), second.predict_proba(test))


def make_grouped_table(noise_scale):
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(300), 4)
    table = pd.DataFrame(rng.normal(size=(300, 4))[person] + rng.normal(0, noise_scale, (1200, 4))).add_prefix("x")
    return table.assign(y=(rng.random(300) < 0.5)[person], person=person)


def test_group_column_prevents_leakage_between_splits(shared_store):
    ungrouped_result = train_model(make_grouped_table(0.01), "y", MEMORIZING_MEMBERS, drop="person", holdout=0.4)
    grouped_result = train_model(make_grouped_table(0.01), "y", MEMORIZING_MEMBERS, group_column="person", holdout=0.4)
    assert ungrouped_result.holdout["ensemble"] > 0.9
    assert max(*grouped_result.holdout.values(), *grouped_result.out_of_fold.values()) < 0.65
    assert vm.load_model(grouped_result.model_uri).schema.names == ["x0", "x1", "x2", "x3"]


def test_duplicate_rows_are_grouped_unless_coincidental(shared_store):
    result = train_model(make_grouped_table(0).drop(columns="person"), "y", MEMORIZING_MEMBERS, holdout=0.4)
    assert max(*result.holdout.values(), *result.out_of_fold.values()) < 0.65
    grid = pd.DataFrame(np.random.default_rng(0).integers(0, 4, (600, 2)), columns=["a", "b"])
    assert make_classifier(["knn"], store_rows=True).fit(grid, (grid.a + grid.b) % 2).scores_["ensemble"] > 0.99


def test_duplicates_across_all_groups_are_excluded_from_scoring(shared_store):
    table = make_grouped_table(0).assign(person=np.random.default_rng(1).integers(0, 40, 1200))
    unique_rows = (
        make_numeric_table(400).drop(columns="y").assign(y=np.arange(400) // 40 % 2 == 0, person=np.arange(400) % 40)
    )
    result = train_model(pd.concat([table, unique_rows]), "y", MEMORIZING_MEMBERS, group_column="person")
    assert result.holdout["ensemble"] < 0.7


def test_time_column_restricts_fits_to_earlier_rows(shared_store, tmp_path):
    rng = np.random.default_rng(0)
    day = rng.integers(0, 180, 900)
    x = rng.normal(size=900)
    table = pd.DataFrame({"day": day, "x": x, "y": (x > 0) ^ (day >= 140)})
    members = [("logger", LoggingClassifier(str(tmp_path / "fits.log"))), "lightgbm"]
    assert (
        train_model(table, "y", members, time_column="day", folds=3, train_on_holdout=False).holdout["ensemble"] < 0.5
    )
    fits = [np.array(line.split()[2:], float) for line in (tmp_path / "fits.log").read_text().splitlines()]
    assert len(fits) == 4
    assert all(len(days) == np.count_nonzero(day <= days.max()) and days.max() < 150 for days in fits)


def test_weight_column_applies_to_metrics_and_is_not_a_feature(shared_store):
    table = make_numeric_table(400)
    mislabeled_table = table.assign(y=table.y.map({"a": "b", "b": "a"}), x3=table.x3 + 0.001)
    result = train_model(pd.concat([table.assign(w=100), mislabeled_table.assign(w=1)]), "y", weight_column="w")
    assert result.holdout["ensemble"] > 0.85
    assert "w" not in vm.load_model(result.model_uri).schema.names


@pytest.mark.slow
def test_seed_and_max_trials_determine_model_for_any_worker_count():
    X, y = make_features_and_target()
    members = ["linear", "svm", "tree", "lightgbm", "mlp"]
    first, second, other = (
        make_classifier(members, max_trials=8, folds=3, n_jobs=job_count, random_state=seed).fit(X, y)
        for job_count, seed in ((1, 5), (3, 5), (3, 6))
    )
    assert [(trial.params, trial.state) for trial in first.trials_] == [
        (trial.params, trial.state) for trial in second.trials_
    ]
    assert "pruned" in {trial.state for trial in first.trials_}
    np.testing.assert_array_equal(first.predict_proba(X), second.predict_proba(X))
    assert not np.array_equal(first.predict_proba(X), other.predict_proba(X))


def test_probabilities_are_calibrated():
    model = make_classifier(["knn", "tree"]).fit(*make_features_and_target(row_count=2000))
    X, y = make_features_and_target(row_count=6000, seed=1)
    probabilities = model.predict_proba(X)[:, 1]
    bins = (
        pd.DataFrame({"predicted": probabilities, "true": y == "yes"})
        .groupby(np.digitize(probabilities, [0.2, 0.5, 0.8]))
        .mean()
    )
    assert (bins.predicted - bins.true).abs().max() < 0.08


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_prediction_intervals_reach_coverage_and_widen_with_noise(coverage):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 10_000)
    y = 2 * x + rng.normal(0, 0.2 + x / 3)
    intervals = make_regressor(["linear"]).fit(x[:4000, None], y[:4000]).predict_interval(x[4000:, None], coverage)
    widths = (intervals.upper - intervals.lower).groupby(x[4000:] > 5).mean()
    assert ((intervals.lower <= y[4000:]) & (y[4000:] <= intervals.upper)).mean() == pytest.approx(coverage, abs=0.03)
    assert widths[True] > 1.8 * widths[False]


@pytest.mark.slow
def test_appending_rows_keeps_the_holdout(shared_store, tmp_path):
    def find_holdout_values(table, log_name):
        train_model(
            table, "y", [("logger", LoggingClassifier(str(tmp_path / log_name)))], refit=True, train_on_holdout=False
        )
        fits = [set(map(float, line.split()[2:])) for line in (tmp_path / log_name).read_text().splitlines()]
        return set(table.x0) - max(fits, key=len)

    table = make_numeric_table(1500).drop_duplicates("x0")
    initial_holdout_values = find_holdout_values(table[:1000], "before")
    extended_holdout_values = find_holdout_values(table, "after")
    assert len(initial_holdout_values) == 200
    assert len(initial_holdout_values & extended_holdout_values) >= 185


def test_refit_accepts_list_parameter_from_search_space_function(shared_store):
    def suggest_params(trial):
        return {"interaction_constraints": [[0], [1]], "num_leaves": trial.suggest_int("leaves", 3, 5)}

    result = train_model(make_numeric_table(), "y", [("lightgbm", "lightgbm", suggest_params)])
    # A failed refit serves the model that was scored, which is the model of `train_on_holdout=False`.
    holdout_result = train_model(
        make_numeric_table(), "y", [("lightgbm", "lightgbm", suggest_params)], train_on_holdout=False
    )
    refitted_probabilities, holdout_probabilities = (
        vm.load_model(model_uri).predict_proba(make_numeric_table())
        for model_uri in (result.model_uri, holdout_result.model_uri)
    )
    assert result.holdout == holdout_result.holdout
    assert not np.allclose(refitted_probabilities, holdout_probabilities)
    assert result.weights == {"lightgbm": 1.0}


def test_served_model_is_refitted_on_all_rows_after_scoring(shared_store):
    table = make_numeric_table()
    refitted_result, holdout_result = (
        train_model(table, "y", [("memory", DecisionTreeClassifier())], train_on_holdout=train_on_holdout)
        for train_on_holdout in (True, False)
    )
    assert refitted_result.holdout == holdout_result.holdout
    accuracies = [
        np.mean(vm.load_model(result.model_uri).predict(table) == table.y)
        for result in (refitted_result, holdout_result)
    ]
    assert accuracies[0] == 1 > 0.97 > accuracies[1]


def test_studies_load_in_optuna_with_sign_of_metric(shared_store):
    result = train_model(make_numeric_table(), "y", max_trials=4)
    studies = vm.load_studies(result.model_uri)
    assert {name: len(study.trials) for name, study in studies.items()} == {"linear": 4, "tree": 4}
    assert studies["linear"].best_value == pytest.approx(result.out_of_fold["linear"])
    journal = JournalFileBackend(shared_store.download_artifacts(result.run_id, "studies.journal", "."))
    assert (
        optuna.load_study(study_name="tree", storage=JournalStorage(journal)).best_params
        == vm.load_studies(result.run_id)["tree"].best_params
    )
    model = make_classifier(["linear"]).fit(*make_features_and_target())
    assert model.studies_["linear"].best_value == model.trials_[0].score > 0.5
