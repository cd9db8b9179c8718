"""The voting rules, checked with constant members and against scikit-learn's voting estimators."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_classifier, make_features_and_target, make_numeric_table, make_regressor
from sklearn import metrics
from sklearn.datasets import load_breast_cancer, make_classification
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from stub_estimators import ColumnClassifier, ColumnRegressor, ConstantClassifier, FaultyClassifier

import voting_mlflow as vm

X = np.arange(40.0).reshape(20, 2)
Y = np.tile([0, 1], 10)


def name_members(estimators):
    return [(f"m{index}", estimator) for index, estimator in enumerate(estimators)]


@pytest.mark.parametrize(
    ("votes", "weights", "expected_class", "expected_fraction"),
    [([0, 1, 1, 1], "uniform", 1, 0.75), ([1, 1, 0], "uniform", 1, 2 / 3), ([0, 0, 1], [0.1, 0.3, 0.6], 1, 0.6)],
)
def test_hard_voting_returns_majority_class_and_vote_fractions(votes, weights, expected_class, expected_fraction):
    members = name_members(DummyClassifier(strategy="constant", constant=vote) for vote in votes)
    model = make_classifier(members, voting="hard", weights=weights).fit(X, Y)
    assert model.predict(X[:1]) == [expected_class]
    assert model.predict_proba(X[:1])[0] == pytest.approx([1 - expected_fraction, expected_fraction])
    assert "share_1" in model.ensemble_.predict(X[:1], "details")


@pytest.mark.parametrize(
    ("positive_probabilities", "weights", "expected"),
    [
        ([0.7, 0.9], "uniform", 0.8),
        ([0.9, 0.8, 0.7, 0.6], "uniform", 0.75),
        ([0.8, 0.9, 0.2], "uniform", 19 / 30),
        ([0.8, 0.4], [0.6, 0.4], 0.64),
        ([0.8, 0.4], {"m1": 2, "m0": 3}, 0.64),
    ],
)
def test_soft_voting_returns_weighted_mean_probability(positive_probabilities, weights, expected):
    model = make_classifier(
        name_members(ConstantClassifier((1 - probability, probability)) for probability in positive_probabilities),
        weights=weights,
    ).fit(X, Y)
    assert model.predict_proba(X[:1])[0] == pytest.approx([1 - expected, expected], abs=1e-12)


def test_regression_prediction_is_weighted_mean_of_members():
    members = name_members(DummyRegressor(strategy="constant", constant=value) for value in (1.2, 1.4, 1.6))
    assert make_regressor(members, weights="uniform").fit(X, X[:, 0]).predict(X[:1]) == pytest.approx([1.4])
    features, y = make_features_and_target("spend")
    model = make_regressor(["linear", "tree", "mlp"]).fit(features, y)
    recombined = model.ensemble_.predict(features, "members") @ pd.Series(model.weights_)
    np.testing.assert_allclose(recombined, model.predict(features))


def test_member_errors_on_breast_cancer_data_match_known_counts():
    features, y = load_breast_cancer(return_X_y=True)
    train, test, y_train, y_test = train_test_split(features, y, test_size=0.3, random_state=2, stratify=y)
    scaled_members = [
        make_pipeline(StandardScaler(), model) for model in (LogisticRegression(), KNeighborsClassifier())
    ]
    members = name_members([*scaled_members, DecisionTreeClassifier(max_depth=4, random_state=0)])
    model = make_classifier(members, weights="uniform", refit=True).fit(train, y_train)
    is_error = np.array([member.predict(test) != y_test for member in model.named_estimators_.values()])
    assert (is_error.sum(axis=1).tolist(), is_error.all(axis=0).sum()) == ([6, 8, 8], 3)


WEIGHTS = st.lists(st.integers(1, 4), min_size=4, max_size=4)


@given(
    seed=st.integers(0, 999), class_count=st.integers(2, 4), weights=WEIGHTS, voting=st.sampled_from(["soft", "hard"])
)
def test_classifier_matches_scikit_learn_voting_classifier(seed, class_count, weights, voting):
    features, y = make_classification(120, 6, n_informative=4, n_classes=class_count, flip_y=0.3, random_state=seed)
    y = np.array(["d", "b", "c", "a"])[y]
    last_member = SVC() if voting == "hard" else GaussianNB()
    members = name_members(
        [LogisticRegression(), KNeighborsClassifier(3), DecisionTreeClassifier(random_state=0), last_member]
    )
    model = make_classifier(members, voting=voting, weights=weights, refit=True, ties="first").fit(
        features[:60], y[:60]
    )
    reference = VotingClassifier(members, voting=voting, weights=weights).fit(features[:60], y[:60])
    np.testing.assert_array_equal(model.predict(features), reference.predict(features))
    if voting == "soft":
        np.testing.assert_allclose(model.predict_proba(features), reference.predict_proba(features), atol=1e-9)


@given(seed=st.integers(0, 999), weights=WEIGHTS)
def test_regressor_matches_scikit_learn_voting_regressor(seed, weights):
    features = np.random.default_rng(seed).normal(size=(80, 3))
    y = features[:, 0] * features[:, 1]
    members = name_members([Ridge(), KNeighborsRegressor(3), DecisionTreeRegressor(random_state=0), DummyRegressor()])
    model = make_regressor(members, weights=weights, refit=True).fit(features[:40], y[:40])
    reference = VotingRegressor(members, weights=weights).fit(features[:40], y[:40])
    np.testing.assert_allclose(model.predict(features), reference.predict(features), atol=1e-9)


@pytest.mark.parametrize("labels", [["a", "b"], ["z", "b"]])
def test_default_tie_breaking_is_invariant_to_label_names(labels):
    y = np.array(labels)[Y]
    step = 1 if labels == sorted(labels) else -1

    def predict_label(member_probabilities, **options):
        members = name_members(ConstantClassifier(probabilities[::step]) for probabilities in member_probabilities)
        return make_classifier(members, voting="hard", weights="uniform", **options).fit(X, y).predict(X[:1])[0]

    assert predict_label([(0.6, 0.4), (0.1, 0.9)]) == labels[1]
    assert predict_label([(1.0, 0.0), (0.0, 1.0)]) == labels[0]
    assert predict_label([(0.6, 0.4), (0.1, 0.9)], ties="first") == min(labels)


def test_random_tie_breaking_is_independent_of_batch():
    model = make_classifier(
        name_members([ConstantClassifier((0.6, 0.4)), ConstantClassifier((0.1, 0.9))]),
        voting="hard",
        weights="uniform",
        ties="random",
    )
    rows = np.random.default_rng(0).uniform(0, 40, (200, 2))
    predictions = model.fit(X, Y).predict(rows)
    assert 0.35 < predictions.mean() < 0.65
    assert [model.predict(row[None])[0] for row in rows] == predictions.tolist()


def test_zero_weight_member_is_neither_fitted_nor_saved(tmp_path):
    table = make_numeric_table()
    y = table.pop("y")
    members = name_members([LogisticRegression(), FaultyClassifier("hangs"), GaussianNB()])
    vm.save_model(make_classifier(members, weights=[1, 0, 0], refit=True).fit(table, y), tmp_path / "model")
    loaded = vm.load_model(tmp_path / "model")
    assert loaded.weights == {"m0": 1.0}
    np.testing.assert_allclose(loaded.predict_proba(table), LogisticRegression().fit(table, y).predict_proba(table))


def test_soft_voting_calibrates_linear_svm():
    table = make_numeric_table(600)
    y = table.pop("y")
    model = make_classifier([("svm", LinearSVC())], voting="soft", weights="uniform").fit(table, y)
    reference = metrics.log_loss(y, LogisticRegression().fit(table, y).predict_proba(table))
    assert metrics.log_loss(y, model.predict_proba(table)) < reference + 0.01
    assert any("calibrated" in note for note in model.notes_)


def test_sample_weight_is_routed_to_pipeline_and_noted_if_unsupported():
    features = np.tile(np.arange(30.0), 2)[:, None]
    y = np.repeat([0, 1], 30)
    members = [
        ("lr", make_pipeline(StandardScaler(), LogisticRegression())),
        ("knn", KNeighborsClassifier()),
        "lightgbm",
    ]
    model = make_classifier(members).fit(features, y, sample_weight=np.where(y, 100, 1))
    for name in ("lr", "lightgbm"):
        assert model.named_estimators_[name].predict_proba(features)[:, 1].mean() > 0.95
    assert model.predict_proba(features)[:, 1].mean() > 0.95
    assert any("'knn' takes no row weights" in note for note in model.notes_)


def test_sample_weight_is_routed_through_meta_estimator():
    inner_members = [("ridge", Ridge())]
    members = [
        ("passes", VotingRegressor(inner_members)),
        ("cannot", VotingRegressor([("near", KNeighborsRegressor())])),
    ]
    weights = np.where(Y, 9.0, 1.0)
    model = make_regressor(members, weights="uniform", refit=True).fit(X, Y * 1.5, weights)
    expected = Ridge().fit(X, Y * 1.5, weights).predict(X)
    np.testing.assert_allclose(model.named_estimators_["passes"].predict(X), expected)
    assert [note.split("'")[1] for note in model.notes_ if "no row weights" in note] == ["cannot"]


def test_learned_weights_favor_complementary_member_over_near_duplicate():
    rng = np.random.default_rng(0)
    y = rng.normal(0, 3, 2000)
    shared_noise = rng.normal(0, 1, 2000)
    features = np.column_stack(
        [y + shared_noise, y + shared_noise + rng.normal(0, 0.02, 2000), y + rng.normal(0, 1.3, 2000)]
    )
    model = make_regressor(name_members(map(ColumnRegressor, range(3)))).fit(features, y)
    assert sum(model.weights_.values()) == pytest.approx(1)
    assert model.weights_["m2"] == pytest.approx(1 / (1 + 1.3**2), abs=0.04)
    score_weights = (
        make_regressor(name_members(map(ColumnRegressor, range(3))), weights="score").fit(features, y).weights_
    )
    assert score_weights["m0"] / score_weights["m2"] == pytest.approx(1.3, abs=0.06)


def test_learned_weights_depend_on_metric():
    rng = np.random.default_rng(0)
    y = rng.normal(0, 3, 3000)
    features = np.column_stack([y + 40 * (rng.random(3000) < 0.01), y + rng.normal(0, 1, 3000)])
    weights = {
        metric: make_regressor(name_members(map(ColumnRegressor, range(2))), metric=metric).fit(features, y).weights_
        for metric in ("mae", "rmse")
    }
    assert weights["mae"]["m0"] > 0.8 > 0.2 > weights["rmse"]["m0"]


def test_stacked_regression_corrects_scale_and_offset():
    y = np.random.default_rng(0).normal(size=2000)
    model = make_regressor([("half", ColumnRegressor())], voting="stacked").fit((y / 2 + 5)[:, None], y)
    assert model.predict([[5.5]]) == pytest.approx([1.0])


def test_stacked_voting_multiplies_odds_of_independent_members():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 4000)
    features = 1 / (1 + np.exp(-rng.normal(2 * y - 1, np.sqrt(2), (2, 4000)).T))
    model = make_classifier(name_members(map(ColumnClassifier, range(2))), voting="stacked").fit(features, y)
    assert model.predict_proba([[0.8, 0.8]])[0, 1] == pytest.approx(16 / 17, abs=0.02)


def test_tuned_threshold_applies_to_predictions_details_and_scores():
    rng = np.random.default_rng(0)
    probabilities = rng.beta(1, 19, 6000)
    y = (rng.random(6000) < probabilities).astype(int)
    model = make_classifier([("true", ColumnClassifier())], metric="f1").fit(probabilities[:, None], y)
    details = model.ensemble_.predict(probabilities[:, None], "details")
    threshold = model.ensemble_.vote.threshold
    assert 0.04 < threshold < 0.2
    np.testing.assert_array_equal(details.prediction, details.proba_1 > threshold)
    assert model.scores_["ensemble"] == pytest.approx(metrics.f1_score(y, model.predict(probabilities[:, None])))
