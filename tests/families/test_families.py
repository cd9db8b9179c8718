"""The shared test suite of all `FAMILIES`. A trial also fails if its export differs from the library's scores."""

import numpy as np
import pandas as pd
import pytest
from fits import build_feature_batch, fit_family
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import make_classifier, make_features_and_target, make_regressor, skip_unless_installed

import voting_mlflow as vm
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.linear import LinearFamily


@pytest.mark.parametrize("target", ["churn", "plan", "spend"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_fits_binary_multiclass_and_regression_targets(family, target):
    skip_unless_installed(family)
    make_estimator = make_regressor if target == "spend" else make_classifier
    member = (family, {"n_estimators": 60} if "n_estimators" in FAMILIES[family].default_params else {})
    model = make_estimator([member], max_trials=2, refit=target == "plan")
    model.fit(*make_features_and_target(target, row_count=400))
    assert [trial.error for trial in model.trials_] == [None, None]
    assert model.score(*make_features_and_target(target, seed=1)) > 0.6


@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_fit_calls_no_deprecated_interface(family, class_count):
    """Workers suppress warnings, so this fit runs in the test's process, where a deprecation is an error."""
    skip_unless_installed(family)
    features = np.random.default_rng(0).normal(size=(90, 3))
    y = np.arange(90) % class_count if class_count else features[:, 0]
    output = fit_family(family, features, y, round_count=5)
    assert np.isfinite(output.predictor.predict(build_feature_batch(features))).all()


def test_export_mismatch_raises_training_error(monkeypatch):
    class BiasedExportFamily(LinearFamily):
        def fit(self, context, params):
            output = super().fit(context, params)
            output.predictor.output_bias[:] += 0.5
            return output

    monkeypatch.setitem(FAMILIES, "linear", BiasedExportFamily())
    with pytest.raises(vm.TrainingError, match="differs from the training library"):
        make_classifier(["linear"]).fit(*make_features_and_target())


def test_high_cardinality_and_text_features_are_predictive_without_target_leakage():
    rng = np.random.default_rng(0)
    shop_codes = rng.integers(0, 150, 3000)
    late_mask = rng.random(3000) < 0.5
    comments = [
        f"order {index} came {'very late' if is_late else 'in time'}" for index, is_late in enumerate(late_mask)
    ]
    X = pd.DataFrame({"shop": [f"s{code}" for code in shop_codes], "comment": comments})
    signal_model = make_classifier(["lightgbm"]).fit(X, (rng.random(150) < 0.5)[shop_codes] & late_mask)
    noise_model = make_classifier(["lightgbm", "tree"]).fit(X, rng.random(3000) < 0.5)
    assert signal_model.scores_["ensemble"] > 0.97
    assert max(noise_model.scores_.values()) < 0.55


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([2, 31, 32, 90]), st.sampled_from(["churn", "plan"]))
def test_tree_predictions_are_independent_of_batch_size(seed, leaf_count, target):
    members = [("lightgbm", {"num_leaves": leaf_count, "min_child_samples": 1, "n_estimators": 9}), "tree"]
    model = make_classifier(members, weights="uniform", random_state=seed)
    model.fit(*make_features_and_target(target, 600, seed))
    X = make_features_and_target(target, 60, seed + 1)[0].replace({"color": {"teal": "new"}, "age": {30: np.nan}})
    chunk_probabilities = [model.predict_proba(X[start : start + 3]) for start in range(0, len(X), 3)]
    np.testing.assert_array_equal(np.concatenate(chunk_probabilities), model.predict_proba(X))


@pytest.mark.parametrize(
    ("family", "space", "expected_params"),
    [
        ("lightgbm", {"feature_fraction": 0.9, "num_iterations": 7}, {"colsample_bytree": 0.9, "n_estimators": 7}),
        ("lightgbm", lambda trial: {"lambda_l2": 7.0, "n_estimators": 7}, {"reg_lambda": 7.0}),
        ("catboost", {"max_depth": 2, "iterations": 7}, {"depth": 2, "n_estimators": 7}),
    ],
)
def test_param_alias_overrides_searched_param(family, space, expected_params):
    skip_unless_installed(family)
    (trial,) = make_classifier([(family, family, space)]).fit(*make_features_and_target()).trials_
    assert trial.error is None
    assert expected_params.items() <= trial.params.items()


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("xgboost", {"eval_metric": "auc"}), "parameter of member"),
        (("lightgbm", {"boosting": "dart"}), "parameter of member"),
        (("lightgbm", "lightgbm", lambda trial: {"metric": "auc"}), "parameter of member"),
        (("lightgbm", "lightgbm", lambda trial: {"num_leafs": 7}), "parameter of member"),
        (
            {"family": "lightgbm", "params": {"num_leaves": 7}, "space": lambda trial: {}},
            "both params and a space function",
        ),
    ],
)
def test_reserved_unknown_or_ignored_param_raises_input_error(member, message):
    with pytest.raises(vm.InputError, match=message):
        make_classifier([member]).fit(*make_features_and_target())


def test_space_function_keeps_min_group_size_in_regression_leaves():
    (trial,) = make_regressor([("tree", "tree", lambda trial: {})]).fit(*make_features_and_target("spend")).trials_
    assert trial.params["min_samples_leaf"] >= 5
