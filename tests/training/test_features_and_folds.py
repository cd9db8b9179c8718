"""The options `features`, `fold_column` and `cv`, and the out-of-fold predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, PredefinedSplit, RepeatedKFold, TimeSeriesSplit, cross_val_predict

import voting_mlflow as vm
from voting_mlflow.errors import InputError


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(120, 3)), columns=["a", "b", "y"], index=rng.permutation(120) + 1000)
    return frame.assign(y=frame.a + frame.y, fold=rng.permutation(120) % 4)


def fit_regressor(table, groups=None, **options):
    options = {"members": [("ols", LinearRegression())], "features": ["a", "b"], "max_trials": 1, "n_jobs": 1} | options
    return vm.TunedVotingRegressor(**options).fit(table.drop(columns="y"), table.y, groups=groups)


def test_features_excludes_other_columns_from_model_and_requests(table):
    model = fit_regressor(table.assign(leak=table.y), features="A,b")
    assert model.ensemble_.schema.names == ["a", "b"]
    assert model.predict(table[["b", "a"]]).shape == (120,)


@pytest.mark.parametrize("source", ["fold_column", "splitter", "pairs", "groups"])
def test_oof_predictions_match_cross_val_predict(table, source):
    table.loc[table.index[[3, 50]], "y"] = np.nan
    options = {
        "fold_column": {"fold_column": "fold"},
        "splitter": {"cv": PredefinedSplit(table.fold)},
        "pairs": {"cv": list(PredefinedSplit(table.fold).split())},
        "groups": {"cv": GroupKFold(4), "groups": table.fold},
    }[source]
    predictions = fit_regressor(table, **options).oof_predictions_
    labeled = table.dropna()
    expected = cross_val_predict(LinearRegression(), labeled[["a", "b"]], labeled.y, cv=PredefinedSplit(labeled.fold))
    assert predictions.index.equals(labeled.index)
    np.testing.assert_allclose(predictions.prediction, expected, atol=1e-5)


def test_repeated_cv_returns_one_prediction_per_row(table):
    model = fit_regressor(table, cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0))
    assert model.oof_predictions_.index.equals(table.index)


def test_time_series_cv_serves_a_fit_on_all_rows(table):
    model = fit_regressor(table, cv=TimeSeriesSplit(2))
    expected = LinearRegression().fit(table[["a", "b"]], table.y).predict(table[["a", "b"]])
    assert model.oof_predictions_.index.equals(table.index[40:])
    np.testing.assert_allclose(model.predict(table), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["a", "c"]}, "'c'"),
        ({"fold_column": "fold", "folds": 3}, "only one of"),
        ({"fold_column": "fold", "cv": 3}, "only one of"),
        ({"fold_column": "fold", "time_column": "a"}, "only one of"),
        ({"fold_column": "b"}, "2 to 100 distinct"),
        ({"fold_column": "fold", "groups": np.arange(120) // 10}, "more than one fold"),
        ({"cv": [(np.arange(80), np.arange(70, 120))]}, "10 rows in both"),
        ({"cv": [(np.arange(80), [500])]}, "does not split"),
        ({"cv": "five"}, "cv must be"),
    ],
)
def test_invalid_features_or_folds_raise(table, options, message):
    with pytest.raises(InputError, match=message):
        fit_regressor(table, **options)


@pytest.mark.slow
def test_train_holds_out_entire_folds_and_returns_oof_predictions(table, store):
    table["y"] = np.where(table.y > 0, "yes", "no")
    result = vm.train(table, "y", fold_column="fold", members=["linear"], max_trials=1, n_jobs=1, verbose=False)
    predictions = result.oof_predictions
    assert predictions.index.equals(table.index[table.fold < 3])
    assert list(predictions) == ["prediction", "proba_no", "proba_yes"]
    score = roc_auc_score(table.y[predictions.index], predictions.proba_yes)
    assert score == pytest.approx(result.out_of_fold["ensemble"])
    assert vm.load_model(result.model_uri).schema.names == ["a", "b"]
