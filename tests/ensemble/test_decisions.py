"""Constraints on the vote's decisions: monotone columns, costs, thresholds and class weights."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from samples import is_family_available, make_classifier, make_features_and_target, make_numeric_table, make_regressor
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import voting_mlflow as vm
from voting_mlflow.families import FAMILIES

TABLE = make_numeric_table(1500)
TEST_TABLE = make_numeric_table(4000, seed=1)
X = TABLE.drop(columns="y")
Y = TABLE.y


@settings(max_examples=4)
@given(
    st.integers(0, 99),
    st.sampled_from(["no", "yes", None]),
    st.sampled_from([-1, 1]),
    st.sampled_from(["soft", "stacked"]),
)
def test_every_family_satisfies_monotone_constraints(seed, positive_label, direction, voting):
    features, y = make_features_and_target("churn" if positive_label else "spend", 300, seed)
    features["twice"] = 2 * features.age + np.random.default_rng(seed).normal(
        0, 9, len(features)
    )  # correlated with `age`, so that a pair feature is likely to be generated
    small_params = {"n_estimators": 25}
    members = [
        (name, small_params if "n_estimators" in family.default_params else {"max_steps": 60} if name == "mlp" else {})
        for name, family in FAMILIES.items()
        if is_family_available(name)
    ]
    members.append(("custom", DecisionTreeClassifier() if positive_label else DecisionTreeRegressor()))
    options = {"monotone": {"age": direction, "income": -direction}, "weights": "uniform", "voting": voting}
    model = (
        make_classifier(members, positive_label=positive_label, **options)
        if positive_label
        else make_regressor(members, **options)
    ).fit(features, y)
    assert len(model.weights_) == len(members)
    for column, sign in options["monotone"].items():
        grid = pd.concat([features[:40].assign(**{column: value}) for value in np.linspace(-50, 150, 60)])
        predictions = (
            model.predict_proba(grid)[:, int(positive_label == "yes")] if positive_label else model.predict(grid)
        )
        assert (sign * np.diff(predictions.reshape(60, 40), axis=0)).min() >= -1e-12


def test_booster_uses_monotone_column():
    model = make_classifier(["lightgbm"], monotone="x0=1").fit(X, Y)
    assert (
        np.mean(
            model.predict_proba(TEST_TABLE.assign(x0=1.5)) - model.predict_proba(TEST_TABLE.assign(x0=-1.5)), axis=0
        )[1]
        > 0.5
    )


@pytest.mark.parametrize(("member", "max_rmse"), [("linear", 0.02), ("extra_trees", 0.7), ("random_forest", 0.7)])
def test_members_other_than_boosters_use_a_monotone_column(member, max_rmse):
    features = make_numeric_table(600)[["x0", "x1"]]
    y = features.x0 + 3 * features.x1
    model = make_regressor([member], monotone={"x0": 1}).fit(features, y)
    assert np.sqrt(np.mean((model.predict(features) - y) ** 2)) < max_rmse


def test_monotone_raises_if_no_member_supports_it():
    with pytest.raises(vm.InputError, match="None of the members supports monotone, so 'x0' would be unused"):
        make_classifier(["knn"], monotone="x0=1").fit(X, Y)


def test_booster_accepts_native_parameters_and_rejects_unknown_ones():
    stumps = make_classifier([("lightgbm", {"max_depth": 1, "lambda_l1": 0.5, "n_estimators": 20})]).fit(X, Y)
    assert np.diff(stumps.ensemble_.members[0].predictor.offsets).max() == 1
    with pytest.raises(vm.InputError, match="Did you mean 'max_depth'"):
        make_classifier([("lightgbm", {"max_dept": 1})]).fit(X, Y)


@pytest.mark.parametrize("positive_label", ["a", "b"])
def test_costs_threshold_and_select_top_determine_labels(positive_label):
    def predict_positives(**options):
        model = make_classifier(["linear"], positive_label=positive_label, **options).fit(X, Y)
        return model.predict(TEST_TABLE) == positive_label, model.predict_proba(TEST_TABLE)[
            :, int(positive_label == "b")
        ]

    is_positive, probability = predict_positives(costs="fn=9,fp=1")
    np.testing.assert_array_equal(is_positive, probability > 0.1)
    is_positive, probability = predict_positives(threshold=0.8)
    np.testing.assert_array_equal(is_positive, probability > 0.8)
    assert predict_positives(select_top=0.15)[0].mean() == pytest.approx(0.15, abs=0.03)


def test_class_weights_determine_labels_if_shared_by_all_members():
    weighted_member = LogisticRegression(class_weight={"a": 50, "b": 1})
    standalone_fraction = np.mean(weighted_member.fit(X, Y).predict(TEST_TABLE[X.columns]) == "a")
    assert np.mean(make_classifier([("lr", weighted_member)]).fit(X, Y).predict(TEST_TABLE) == "a") == pytest.approx(
        standalone_fraction, abs=0.03
    )
    assert any(
        "class weights of 'lr'" in note
        for note in make_classifier([("lr", weighted_member), "linear"]).fit(X, Y).notes_
    )


def test_encoded_columns_for_custom_member_keep_original_names():
    features, y = make_features_and_target()
    features = features.rename(columns={"color": 'colour, "main"'}).replace({"teal": "blue: {light}"})
    members = [
        ("lgbm", LGBMClassifier(n_estimators=9, verbose=-1)),
        ("hgb", HistGradientBoostingClassifier(max_iter=9, monotonic_cst={"age": 1})),
    ]
    model = make_classifier(members, weights="uniform").fit(features, y)
    assert all("age" in model.named_estimators_[name].estimators_[0].feature_names_in_ for name, _ in members)
    assert model.score(features, y) > 0.7
