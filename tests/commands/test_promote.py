"""The `promote` command and its comparison of two versions."""

import itertools

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mlflow.cli import gc
from mlflow.entities import ViewType
from samples import make_labeled_table, make_numeric_table, train_model
from sklearn.tree import DecisionTreeClassifier

import voting_mlflow as vm
from voting_mlflow.evaluation.comparison import ModelComparison, ModelPredictions, PromotionCriteria
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target

TRAINING_TABLE = make_labeled_table(row_count=400)
NEW_TABLE = make_labeled_table(row_count=400, seed=1)
SHUFFLED_TABLE = TRAINING_TABLE.assign(churn=TRAINING_TABLE.churn.sample(frac=1, random_state=0).to_numpy())


def get_aliases(client):
    return {alias: int(version) for alias, version in client.get_registered_model("churn").aliases.items()}


def train_version(table, members=("linear",), target="churn", **options):
    return train_model(table, target, members, model_name="churn", **options)


def test_promote_accepts_better_version_rejects_worse_and_rolls_back(store):
    noise = train_version(SHUFFLED_TABLE, metric="log_loss")
    weak = train_version(TRAINING_TABLE, drop="color,branch,member")
    strong = train_version(TRAINING_TABLE)
    assert not vm.promote(noise.model_uri, NEW_TABLE).promoted
    assert get_aliases(store) == {}
    assert "constant guess" in vm.promote(weak.model_uri, NEW_TABLE).reason
    for options, expected_reason in (({"min_gain": 0.5}, "min_gain"), ({"latency_limit_ms": 1e-6}, "latency")):
        assert expected_reason in vm.promote(strong.model_uri, NEW_TABLE, **options).reason
    assert get_aliases(store) == {"champion": 2}
    decision = vm.promote(strong.model_uri, NEW_TABLE)
    assert (decision.promoted, decision.rows, get_aliases(store)) == (
        True,
        400,
        {"champion": 3, "previous_champion": 2},
    )
    rejection = vm.promote(noise.model_uri, NEW_TABLE)
    assert (rejection.promoted, rejection.reason[:11]) == (False, "It is worse")
    vm.promote("models:/churn", rollback=True)
    assert get_aliases(store) == {"champion": 2}
    with pytest.raises(vm.InputError, match="no previous champion"):
        vm.promote("models:/churn", rollback=True)


def test_champion_is_scored_out_of_sample_on_its_training_rows(store, tmp_path):
    large_table = make_labeled_table(row_count=3000, seed=2)
    assert train_version(
        large_table, [("overfit", DecisionTreeClassifier())], refit=True, holdout=0.02, promote=True
    ).promotion["promoted"]
    challenger = train_version(TRAINING_TABLE)
    pd.concat([large_table, TRAINING_TABLE, NEW_TABLE]).to_csv(tmp_path / "all.csv", index=False, sep=";", decimal=",")
    decision = vm.promote(challenger.model_uri, tmp_path / "all.csv")
    assert decision.promoted
    assert decision.rows == pytest.approx(3000 + 400 + 400, abs=3)
    assert decision.champion_score < 0.9  # its in-sample score is 0.97


def test_promote_rejects_too_few_rows_or_other_classes_and_needs_no_holdout(store):
    first = train_version(TRAINING_TABLE, holdout=0)
    rejection = vm.promote(first.model_uri, TRAINING_TABLE[:20])
    assert (rejection.promoted, rejection.rows, "Too few rows" in rejection.reason) == (False, 20, True)
    decision = vm.promote(first.model_uri, TRAINING_TABLE)
    assert (decision.promoted, decision.rows) == (True, 400)
    assert decision.score == pytest.approx(first.out_of_fold["ensemble"])
    multiclass = train_version(make_labeled_table("plan"), target="plan", promote=True)
    assert "differ from the champion's" in multiclass.promotion["reason"]
    assert get_aliases(store) == {"champion": 1}


def test_promote_uses_rows_with_equal_features_and_excludes_training_groups(store):
    categorical_table = make_labeled_table(row_count=1500)[["color", "branch", "churn"]]
    promotion = train_version(categorical_table, promote=True).promotion
    assert (promotion["promoted"], promotion["rows"]) == (True, 1500)
    training_table = TRAINING_TABLE.assign(shop=TRAINING_TABLE.index // 4)
    new_table = NEW_TABLE.assign(shop=NEW_TABLE.index // 4 + 50)
    grouped = train_model(training_table, "churn", group_column="shop", holdout=0, model_name="shops")
    assert vm.promote(grouped.model_uri, new_table, min_gain=1).rows == 200  # although this table has no training row
    assert vm.promote(grouped.model_uri, pd.concat([training_table, new_table])).rows == 400 + 200
    ungrouped = train_model(training_table, "churn", drop="shop", model_name="shops", promote=True)
    assert (ungrouped.promotion["promoted"], ungrouped.promotion["rows"]) == (False, 0)


def test_promote_compares_all_appended_rows_after_champion_run_is_garbage_collected(store):
    first = train_version(TRAINING_TABLE, [("overfit", DecisionTreeClassifier())], refit=True, promote=True)
    run_ids = [run.info.run_id for run in store.search_runs(["0"])]
    for run_id in run_ids:
        store.delete_run(run_id)
    assert CliRunner().invoke(gc, ["--backend-store-uri", store.tracking_uri]).exit_code == 0
    assert not store.search_runs(["0"], run_view_type=ViewType.ALL)
    appended_table = pd.concat([TRAINING_TABLE, make_labeled_table(row_count=1000, seed=1)], ignore_index=True)
    appended_table.loc[:19, "churn"] = appended_table.churn[:20].map(
        {"yes": "no", "no": "yes"}
    )  # labels corrected after training
    promotion = train_version(appended_table, promote=True).promotion
    assert (promotion["promoted"], promotion["rows"]) == (True, 1400)
    assembled = vm.assemble(TRAINING_TABLE, "churn", [first.model_uri, first.member_uris["overfit"]], verbose=False)
    assert [assembled.holdout[name] for name in ("churn", "overfit")] == pytest.approx([first.holdout["ensemble"]] * 2)
    for logged_model in store.search_logged_models(["0"], "name = 'provenance'"):
        store.delete_logged_model(logged_model.model_id)
    assert len(vm.load_model(first.model_uri).predict(NEW_TABLE)) == len(NEW_TABLE)
    assert "not recorded" in vm.promote(first.model_uri, NEW_TABLE).reason


def test_promote_with_time_column_compares_only_rows_after_training_period(store):
    table = make_labeled_table(row_count=600).assign(day=range(600))
    assert train_version(table[:400], holdout=0, promote=True).promotion["promoted"]
    time_ordered = train_version(table, time_column="day", holdout=0.1, promote=True)
    assert time_ordered.promotion["rows"] == 200


def test_promote_uses_metric_of_model(store):
    trained = train_version(TRAINING_TABLE, metric="sklearn.metrics.zero_one_loss")
    assert vm.promote(trained.model_uri, NEW_TABLE).metric == "zero_one_loss"


def test_selection_bias_does_not_cause_promotion():
    """Each version is the best of 100 trials out of fold, and all trials are equally good."""
    rng = np.random.default_rng(0)
    target = Target(Column("y", "number"), (), "rmse")
    promotion_count = uncorrected_promotion_count = 0
    for _ in range(100):
        y = rng.normal(size=300)
        trials = 0.3 * rng.normal(size=(101, 300, 1))
        best_scores = trials[1 + np.square(trials[1:, :, 0] - y).sum(axis=1).argmin()]
        all_false = np.zeros(300, dtype=bool)
        comparison = ModelComparison(
            ground_truth=GroundTruth(target, y, np.ones(300)),
            groups=None,
            metric=METRICS["rmse"],
            challenger=ModelPredictions(
                predictions=Predictions.from_scores(best_scores),
                is_used_in_selection=~all_false,
                oof_row_count=300,
                trial_count=100,
            ),
            baseline=ModelPredictions(predictions=Predictions.from_scores(trials[0]), is_used_in_selection=all_false),
            baseline_name="the champion",
            latency_ms=1.0,
            seed=0,
        )
        decision = comparison.decide_promotion(PromotionCriteria())
        promotion_count += decision.promoted
        uncorrected_promotion_count += decision.gain > decision.gain_high - decision.gain
    assert promotion_count <= 5 < 25 <= uncorrected_promotion_count


def test_promote_requires_group_column_and_matches_it_case_insensitively(shared_store):
    training_table, new_table = (make_numeric_table(200, seed).assign(Shop=np.arange(200) % 40) for seed in (0, 1))
    model_uri = train_model(training_table, "y", ["linear"], group_column="shop", model_name="shops").model_uri
    assert (vm.promote(model_uri, new_table).promoted, vm.promote(model_uri, new_table).rows) == (False, 0)
    assert "lacks the group column" in vm.promote(model_uri, new_table.drop(columns="Shop")).reason


def test_resume_of_finished_run_does_not_undo_rollback(shared_store):
    make_numeric_table(400).to_csv("retried.csv", index=False)
    train_model("retried.csv", "y", ["linear"], drop="x1", model_name="retried", promote=True)
    second = train_model("retried.csv", "y", ["linear"], model_name="retried", promote=True)
    assert second.promotion["promoted"]
    vm.promote("models:/retried", rollback=True)
    vm.train(resume=second.run_id, verbose=False)
    assert int(shared_store.get_registered_model("retried").aliases["champion"]) == 1


def test_seed_only_change_is_not_promoted_without_min_gain(shared_store):
    new_table = make_numeric_table(5000, seed=1)
    model_uris = [
        train_model(make_numeric_table(100), "y", ["tree"], seed=seed, model_name="seeds").model_uri for seed in (0, 1)
    ]
    scores = [vm.evaluate(model_uri, new_table).scores["ensemble"] for model_uri in model_uris]
    champion_uri, challenger_uri = np.array(model_uris)[np.argsort(scores)].tolist()
    assert vm.promote(champion_uri, new_table).promoted
    assert not vm.promote(challenger_uri, new_table).promoted
    assert vm.promote(challenger_uri, new_table, min_gain=1e-6).promoted


def test_equivalent_versions_are_promoted_at_most_at_nominal_rate_on_few_rows():
    """Exhaustive over which version is correct on each of the 4 rows where they disagree; 1 of 16 would be 6%."""
    y = np.arange(60) % 2
    ground_truth = GroundTruth(Target(Column("y", "category"), (0, 1), "accuracy"), y, np.ones(60))
    for outcome in itertools.product([False, True], repeat=4):
        challenger, baseline = (
            ModelPredictions(
                predictions=Predictions.from_scores(np.eye(2)[y ^ np.pad(is_wrong, (0, 56))]),
                is_used_in_selection=np.zeros(60, dtype=bool),
            )
            for is_wrong in (np.array(outcome), ~np.array(outcome))
        )
        comparison = ModelComparison(
            ground_truth=ground_truth,
            groups=None,
            metric=METRICS["accuracy"],
            challenger=challenger,
            baseline=baseline,
            baseline_name="the champion",
            latency_ms=1.0,
            seed=0,
        )
        assert not comparison.decide_promotion(PromotionCriteria()).promoted
