"""The scikit-learn estimator interface: compliance, custom members, input types and errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
from samples import make_classifier, make_features_and_target, make_numeric_table, make_regressor, skip_unless_installed
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from xgboost import XGBClassifier

import voting_mlflow as vm

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{layout}_data": "repeating a row changes the folds, and weighting it does not"
    for layout in ("dense", "sparse")
}


@pytest.mark.parametrize("make_estimator", [make_classifier, make_regressor])
def test_estimator_passes_scikit_learn_checks(make_estimator):
    results = check_estimator(
        make_estimator(["linear"]), expected_failed_checks=EXPECTED_FAILURES, on_fail=None, on_skip=None
    )
    assert len(results) > 40
    assert [(result["check_name"], result["exception"]) for result in results if result["status"] == "failed"] == []


def test_classifier_cross_validates_in_pipeline_without_output(capfd, recwarn):
    table = make_numeric_table()
    scores = cross_val_score(make_pipeline(StandardScaler(), make_classifier()), table.drop(columns="y"), table.y, cv=3)
    assert scores.min() > 0.75
    assert (capfd.readouterr(), list(recwarn)) == (("", ""), [])


def test_pickle_round_trip_preserves_predictions():
    X, y = make_features_and_target()
    model = make_classifier().fit(X, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X))


def test_custom_member_receives_original_columns_and_is_tuned():
    X, y = make_features_and_target()
    preprocessor = make_column_transformer((StandardScaler(), ["age"]), (OneHotEncoder(), ["color", "branch"]))
    member = (
        "lr",
        make_pipeline(preprocessor, LogisticRegression(alpha=1e5)),
        {"logisticregression__alpha": (0.1, 1e5, "log")},
    )
    model = make_classifier([member], max_trials=6, refit=True, metric="log_loss").fit(X, y)
    (fitted_pipeline,) = model.named_estimators_["lr"].estimators_
    assert fitted_pipeline[-1].alpha < 1e3
    np.testing.assert_array_equal(model.named_estimators_["lr"].predict(X), fitted_pipeline.predict(X))


def test_custom_member_without_string_support_receives_encoded_columns():
    X, y = make_features_and_target()
    model = make_classifier([("bag", BaggingClassifier(LogisticRegression(), n_estimators=2))]).fit(X, y)
    assert model.score(X, y) > 0.8
    assert any("encoded columns" in note for note in model.notes_)


def test_search_space_accepts_trial_function_and_family_overrides():
    X, y = make_features_and_target("spend")
    custom_member = ("ridge", Ridge(), lambda trial: {"alpha": trial.suggest_float("strength", 1, 2)})
    model = make_regressor(
        [custom_member, ("stump", "tree", {"max_depth": 1, "min_samples_leaf": [5, 6]})], max_trials=5
    ).fit(X, y)
    params = {name: [trial.params for trial in model.trials_ if trial.member == name] for name in ("ridge", "stump")}
    assert len({trial_params["alpha"] for trial_params in params["ridge"]}) == 5
    assert {(trial_params["max_depth"], trial_params["min_samples_leaf"]) for trial_params in params["stump"]} == {
        (1, 5),
        (1, 6),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"members": ["lightgmb"]}, "Did you mean 'lightgbm'"),
        ({"members": [("r", Ridge())]}, "is a regressor"),
        ({"members": ["tree", "tree"]}, "is already in use"),
        ({"members": [("tree", {"depth": 3})]}, "Did you mean 'max_depth'"),
        ({"weights": [1, 2, 3]}, "3 weights for 2 members"),
        ({"metric": "rmse"}, "does not support a binary task"),
    ],
)
def test_fit_raises_on_invalid_options(options, message):
    with pytest.raises(vm.InputError, match=message):
        make_classifier(**options).fit(*make_features_and_target())


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setattr("voting_mlflow.errors.find_spec", lambda module: None)
    with pytest.raises(vm.InputError, match=r'pip install ".\[xgboost\]"'):
        make_classifier(["xgboost"]).fit(*make_features_and_target())


@pytest.mark.parametrize("labels", [[True, False], [3, 10], ["1", " b"], [1.0, 2.0]])
def test_predict_preserves_label_values_and_types(labels):
    table = make_numeric_table()
    y = pd.Series(np.where(table.pop("y") == "a", *labels))
    predicted = make_classifier().fit(table, y).predict(table)
    assert set(map(repr, predicted.tolist())) == set(map(repr, labels))


def test_grid_of_arrays_and_ranges_is_searched_exhaustively():
    table = make_numeric_table()
    custom_member = ("lr", LogisticRegression(), {"alpha": np.logspace(-2, 2, 3), "max_iter": range(50, 54)})
    forest = ("random_forest", {"max_features": "sqrt", "n_estimators": 3, "min_samples_leaf": 1, "pairs": False})
    model = make_classifier([custom_member, forest], max_trials=30).fit(table.drop(columns="y"), table.y)
    assert len({str(trial.params) for trial in model.trials_ if not trial.error}) == len(model.trials_) == 12 + 1


def test_custom_member_fits_with_one_missing_value_or_rare_category():
    table = make_numeric_table().assign(kind=["rare"] + ["a", "b"] * 99 + ["a"])
    y = table.pop("y")
    strict_pipeline = make_pipeline(make_column_transformer((OneHotEncoder(), ["kind"])), LogisticRegression())
    model = make_classifier([("strict", strict_pipeline)], weights="uniform", refit=True).fit(table, y)
    np.testing.assert_allclose(model.predict_proba(table), strict_pipeline.fit(table, y).predict_proba(table))
    table.loc[5, "x0"] = np.nan
    assert make_classifier([LogisticRegression()]).fit(table.drop(columns="kind"), y).scores_["ensemble"] > 0.85


def test_drop_raises_if_member_selects_columns_by_position():
    member = make_pipeline(make_column_transformer(("passthrough", [1])), LogisticRegression())
    with pytest.raises(vm.InputError, match="selects columns by position"):
        make_classifier([member], drop=["age"]).fit(*make_features_and_target())


@pytest.mark.parametrize(("offset", "scale"), [(1.6e18, 1e17), (0, 1e200), (0, 1e-60), (1e9, 0.01)])
def test_scores_are_robust_to_feature_offset_and_scale(offset, scale):
    x = np.random.default_rng(0).random((300, 1))
    assert min(make_classifier().fit(offset + scale * x, x[:, 0] > 0.8).scores_.values()) > 0.97


def test_feature_importances_rank_informative_columns_first():
    table = make_numeric_table().assign(constant=1)
    importances = make_classifier(["linear"]).fit(table.drop(columns="y"), table.y).feature_importances_
    assert importances.sum() == pytest.approx(1)
    assert importances[:2].min() > 3 * importances[2:].max()


def test_estimator_docstring_documents_every_parameter():
    assert all(f"\n{name} : " in vm.TunedVotingRegressor.__doc__ for name in vm.TunedVotingRegressor().get_params())


def test_missing_tokens_apply_to_target_unless_one_of_two_classes():
    X, y = make_features_and_target("spend")
    model = make_regressor(["linear"], missing=[-200]).fit(X, y.mask(X.index < 30, -200))
    assert model.scores_["ensemble"] < 20 and any("matches 30 values" in note for note in model.notes_)
    X, y = make_features_and_target()
    assert list(make_classifier(["linear"], missing=["?"]).fit(X, y.mask(X.index < 30, "?")).classes_) == ["no", "yes"]
    assert list(make_classifier(["linear"], missing=[0]).fit(X, (y == "yes").astype(int)).classes_) == [0, 1]


def test_failed_fit_discards_previous_model():
    X, y = make_features_and_target()
    model = make_classifier(["linear"], group_column="age").fit(X, y)
    with pytest.raises(vm.InputError, match="mutually exclusive"):
        model.fit(X, y, groups=X.index)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_sparse_matrix_predicts_like_its_dense_form_or_is_rejected_by_size():
    table = make_numeric_table()
    y = table.pop("y")
    dense = table.clip(lower=0).to_numpy()
    model = make_classifier().fit(sparse.csr_array(dense), y)
    expected = make_classifier().fit(dense, y)
    np.testing.assert_array_equal(model.predict_proba(sparse.coo_matrix(dense)), expected.predict_proba(dense))
    member = model.named_estimators_["linear"]
    np.testing.assert_array_equal(member.predict(sparse.csr_array(dense)), member.predict(dense))
    with pytest.raises(vm.InputError, match=r"shape \(200, 1000000000\) needs about 4000.0 GB"):
        make_classifier().fit(sparse.csr_array((200, 10**9)), y)


@pytest.mark.parametrize("convert_target", [pd.Series, pd.Categorical, np.asarray])
def test_interval_labels_are_classes_in_category_order(convert_target):
    X, spend = make_features_and_target("spend")
    y = pd.cut(spend, [0, 90, 120, 1000])
    model = make_classifier(["linear"]).fit(X, convert_target(y))
    assert list(model.classes_) == list(y.cat.categories)
    assert model.score(X, y) == np.mean(model.predict(X) == np.asarray(y)) > 0.7


@pytest.mark.parametrize(
    "wrap_booster", [lambda booster: booster, lambda booster: CalibratedClassifierCV(booster, cv=2)]
)
def test_new_category_is_missing_for_xgboost_with_native_categories(wrap_booster):
    X, y = make_features_and_target()
    X = X[["age", "color"]].assign(color=pd.Categorical(["rare", None, *X.color[2:]]))
    model = make_classifier([wrap_booster(XGBClassifier(n_estimators=5, enable_categorical=True))]).fit(
        X, (y == "yes").astype(int)
    )
    assert not any("encoded columns" in note for note in model.notes_)
    unseen, missing, high, low = model.predict_proba(pd.DataFrame({"age": 50, "color": ["green", None, "NA", "red"]}))
    np.testing.assert_array_equal(unseen, missing)
    assert high[1] > low[1]


def test_new_category_is_accepted_by_catboost_with_native_categories():
    skip_unless_installed("catboost")
    from catboost import CatBoostClassifier

    X, y = make_features_and_target()
    booster = CatBoostClassifier(iterations=3, cat_features=("color",), verbose=0, allow_writing_files=False)
    model = make_classifier([booster]).fit(X[["age", "color"]].astype({"color": "category"}), y)
    first, second = model.predict_proba(pd.DataFrame({"age": 50, "color": ["green", "pink"]}))
    np.testing.assert_array_equal(first, second)
