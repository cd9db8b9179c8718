"""The `assemble` command, with members of this and other flavors."""

import shutil
import uuid

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from samples import QUICK_OPTIONS, make_labeled_table, make_numeric_table, train_model
from sklearn.datasets import load_iris
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier
from stub_estimators import SingleFitClassifier

import voting_mlflow as vm


def save_member(flavor, model, name):
    path = f"{name}-{uuid.uuid4().hex}"
    options = {} if flavor.FLAVOR_NAME == "xgboost" else {"serialization_format": "cloudpickle"}
    flavor.save_model(model, path, pip_requirements=[], **options)
    return f"{name}={path}"


def test_assemble_aligns_classes_by_label_without_refitting(shared_store):
    iris = load_iris(as_frame=True)
    X = iris.data
    y = np.array(["a", "b", "c"])[iris.target]
    first = SingleFitClassifier().fit(X[:100:2], y[:100:2])
    second = SingleFitClassifier().fit(X[50::2], y[50::2])
    members = [save_member(mlflow.sklearn, first, "ab"), save_member(mlflow.sklearn, second, "bc")]
    result = vm.assemble(X.assign(y=y)[1::2], "y", members, weights=[3, 1])
    with pytest.raises(vm.InputError, match="has the classes 'a', 'b', but the target has 'x', 'y', 'z'"):
        vm.assemble(X.assign(y=np.array(["x", "y", "z"])[iris.target]), "y", members)
    for member in members:
        shutil.rmtree(member.partition("=")[2])
    expected = 0.75 * np.pad(first.predict_proba(X), [(0, 0), (0, 1)]) + 0.25 * np.pad(
        second.predict_proba(X), [(0, 0), (1, 0)]
    )
    np.testing.assert_allclose(vm.load_model(result.model_uri).predict_proba(X), expected)
    assert sum("assumed to have seen none" in note for note in result.notes) == 2


def test_assemble_accepts_lightgbm_and_xgboost_members(shared_store):
    table = make_labeled_table().drop(columns="joined").astype({"color": "category", "branch": "category"})
    X = table.drop(columns="churn")
    y = table.churn
    lightgbm_classifier = lightgbm.LGBMClassifier(n_estimators=9, verbose=-1).fit(X, y)
    lightgbm_booster = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y == "yes"), 5)
    xgboost_classifier = xgboost.XGBClassifier(n_estimators=5).fit(X[["age", "income"]], y == "yes")
    members = [
        save_member(mlflow.lightgbm, lightgbm_classifier, "wrapped"),
        save_member(mlflow.lightgbm, lightgbm_booster, "bare"),
        save_member(mlflow.xgboost, xgboost_classifier, "xgb"),
    ]
    result = vm.assemble(make_labeled_table(seed=1), "churn", members, weights="uniform")
    expected = (
        lightgbm_classifier.predict_proba(X)[:, 1]
        + lightgbm_booster.predict(X)
        + xgboost_classifier.predict_proba(X[["age", "income"]])[:, 1]
    ) / 3
    np.testing.assert_allclose(vm.load_model(result.model_uri).predict_proba(X)[:, 1], expected, atol=1e-6)


def test_assemble_fits_weights_out_of_fold_and_resolves_aliases(shared_store):
    table = make_numeric_table(600)
    overfit = vm.tune(
        table, "y", members=[("overfit", DecisionTreeClassifier())], refit=True, verbose=False, **QUICK_OPTIONS
    )
    linear = vm.train(table, "y", members="linear", model_name="line", verbose=False, **QUICK_OPTIONS)
    shared_store.set_registered_model_alias("line", "live", "1")
    result = vm.assemble(
        table.sample(frac=1, random_state=0), "y", [overfit.member_uris["overfit"], "models:/line@live"]
    )
    assert overfit.model_uri is None
    assert result.weights["line"] > 0.8
    assert result.out_of_fold["overfit"] == pytest.approx(overfit.out_of_fold["overfit"])
    assert result.holdout["line"] == pytest.approx(linear.holdout["ensemble"])
    sources = [member["source"]["uri"] for member in vm.lineage(result.model_uri)["members"]]
    assert sources == ["models:/line/1", overfit.member_uris["overfit"]]
    assert vm.promote(result.model_uri, table).rows == 600


def test_assemble_accepts_regressor_fitted_on_array(shared_store):
    table = make_numeric_table().assign(y=lambda rows: 2 * rows.x0)
    member = save_member(mlflow.sklearn, Ridge(1e-6).fit(table.to_numpy()[:50, :4], table.y[:50]), "ridge")
    assert vm.assemble(table[50:], "y", [member]).holdout["ensemble"] < 1e-4
    with pytest.raises(vm.InputError, match="was not found"):
        vm.assemble(table, "y", ["models:/nonexistent/1"])


@pytest.mark.parametrize("kinds", [None, {"shop code": "category"}])
def test_boosters_receive_training_categories_and_unseen_category_as_missing(kinds, shared_store):
    table = make_labeled_table()[["color", "branch", "churn"]].rename(columns={"branch": "shop code"})
    table["shop code"] = table["shop code"].astype(int)
    X = table.drop(columns="churn").astype("category")
    y = table.churn == "yes"
    boosters = {
        mlflow.lightgbm: lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), 9),
        mlflow.xgboost: xgboost.XGBClassifier(n_estimators=5, enable_categorical=True).fit(X, y),
    }
    members = [save_member(flavor, model, flavor.FLAVOR_NAME) for flavor, model in boosters.items()]
    model = vm.load_model(vm.assemble(table, "churn", members, weights="uniform", kinds=kinds).model_uri)
    X.loc[:1, "color"] = np.nan
    expected = (boosters[mlflow.lightgbm].predict(X) + boosters[mlflow.xgboost].predict_proba(X)[:, 1]) / 2
    table.loc[:1, "color"] = ["purple", None]
    np.testing.assert_allclose(model.predict_proba(table)[:, 1], expected, atol=1e-6)
    assert model.predict_proba(table[1:2])[0, 1] == pytest.approx(expected[1], abs=1e-6)


def test_assemble_excludes_training_rows_and_groups_from_holdout(shared_store):
    def make_grouped_table(seed):
        rng = np.random.default_rng(seed)
        shops = np.arange(600) % 150
        return make_numeric_table(150).iloc[shops].assign(shop=shops, x3=rng.normal(size=600)).reset_index(drop=True)

    first = train_model(make_grouped_table(0), "y", [("overfit", DecisionTreeClassifier())], group_column="shop")
    combined = vm.assemble(
        pd.concat([make_grouped_table(0), make_grouped_table(1)]), "y", [first.model_uri], group_column="shop"
    )
    assert vm.lineage(combined.model_uri)["split"]["holdout_rows"] <= 2 * 120
    assert combined.holdout["ensemble"] < 0.9
    without_holdout = train_model(make_numeric_table(), "y", holdout=0)
    with pytest.raises(vm.InputError, match="200 of the 200 test rows are also in the training data"):
        vm.assemble(make_numeric_table(seed=1), "y", [without_holdout.model_uri], test_data=make_numeric_table())
    result = vm.assemble(make_numeric_table(seed=1), "y", [without_holdout.model_uri], holdout=0.7)
    assert vm.lineage(result.model_uri)["split"]["holdout_rows"] == 140


def test_tuned_threshold_applies_to_hard_vote_and_member_scores(shared_store):
    table, new_table = (
        make_numeric_table(600, seed).assign(y=lambda rows: (rows.y == "b") & (rows.x3 > 0.5)) for seed in (0, 1)
    )
    table = table.drop(columns="x3")
    new_table = new_table.drop(columns="x3")
    single_member = train_model(table, "y", ["linear"], metric="f1")
    model = vm.load_model(single_member.model_uri)
    hard_vote = vm.load_model(vm.assemble(new_table, "y", [single_member.model_uri], voting="hard").model_uri)
    assert model.predict(new_table).sum() > 2 * (model.predict_proba(new_table)[:, 1] > 0.5).sum()
    np.testing.assert_array_equal(hard_vote.predict(new_table), model.predict(new_table))
    assert model.predict(new_table, "details").agreement.mean() > 0.97
    scores = vm.evaluate(single_member.model_uri, new_table).scores
    assert scores["linear"] == pytest.approx(scores["ensemble"], abs=0.02)


def test_assemble_excludes_members_without_monotone_constraint(shared_store):
    table = make_numeric_table()
    constrained, unconstrained = (
        train_model(table, "y", ["linear"], **options).model_uri for options in ({"monotone": "x0=1"}, {})
    )
    result = vm.assemble(
        table,
        "y",
        {"constrained": constrained, "unconstrained": unconstrained},
        weights=[1, 3],
        monotone="x0=1",
        verbose=False,
    )
    assert result.weights == {"constrained": 1.0}
    assert "'unconstrained' does not vote: it is not constrained in 'x0'." in result.notes
    with pytest.raises(vm.InputError, match="No member was trained with monotone constraints on 'x0'"):
        vm.assemble(table, "y", [constrained, unconstrained], monotone="x0=1", positive_label="a")
