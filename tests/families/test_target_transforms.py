"""Regression on amounts, counts and quantiles, and on time-ordered data."""

from functools import partial

import lightgbm
import numpy as np
import pandas as pd
import pytest
from samples import make_regressor, train_model
from sklearn import metrics
from sklearn.linear_model import Ridge

import voting_mlflow as vm


def make_claims(row_count, seed):
    """Return features, claim counts and claim amounts, about 70% of which are zero."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {"a": rng.normal(size=row_count), "b": rng.normal(size=row_count), "years": rng.uniform(0.1, 2, row_count)}
    )
    counts = rng.poisson(X.years * np.exp(-1.25 + 0.8 * X.a - 0.3 * X.b))
    return X, counts, rng.gamma(2 * counts, 250)


def make_daily_trend(day_count):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "day": pd.date_range("2021-01-01", periods=day_count),
            "x": rng.normal(size=day_count),
            "y": np.arange(day_count) + rng.normal(0, 3, day_count),
        }
    )


def test_tweedie_ensemble_outperforms_lightgbm_and_preserves_total():
    X, _, y = make_claims(4000, 0)
    X_test, _, y_test = make_claims(40_000, 1)
    predictions = make_regressor(["lightgbm", "linear"], metric="tweedie", folds=4).fit(X, y).predict(X_test)
    baseline = lightgbm.LGBMRegressor(objective="tweedie", n_estimators=500, learning_rate=0.05, verbose=-1, n_jobs=1)
    baseline.fit(
        X[:3200], y[:3200], eval_X=X[3200:], eval_y=y[3200:], callbacks=[lightgbm.early_stopping(30, verbose=False)]
    )
    baseline_deviance = metrics.mean_tweedie_deviance(y_test, baseline.predict(X_test), power=1.5)
    assert metrics.mean_tweedie_deviance(y_test, predictions, power=1.5) < baseline_deviance
    assert predictions.sum() == pytest.approx(y_test.sum(), rel=0.05)


def test_predictions_are_proportional_to_exposure():
    X, y, _ = make_claims(3000, 0)
    X_test, y_test, _ = make_claims(20_000, 1)
    model = make_regressor(["lightgbm", "tree", ("ridge", Ridge())], exposure_column="years", weights="uniform")
    model.fit(X, y)
    assert model.ensemble_.target.metric == "poisson"
    np.testing.assert_allclose(model.predict(X_test.assign(years=2 * X_test.years)), 2 * model.predict(X_test))
    assert model.predict(X_test).sum() == pytest.approx(y_test.sum(), rel=0.1)
    with pytest.raises(vm.InputError, match="exposure 'years' is empty"):
        model.predict(X_test.assign(years=np.nan))


@pytest.mark.parametrize("metric", ["gamma", "mape", "rmsle", "pinball"])
def test_metric_specific_fit_outperforms_least_squares(metric):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(6000, 2)), columns=["a", "b"])
    y = np.exp(2 + 1.2 * X.a + rng.normal(0, 0.8, len(X)))
    compute_error = {
        "gamma": metrics.mean_gamma_deviance,
        "mape": metrics.mean_absolute_percentage_error,
        "rmsle": metrics.root_mean_squared_log_error,
        "pinball": partial(metrics.mean_pinball_loss, alpha=0.9),
    }[metric]
    model = make_regressor(["lightgbm", "tree"], metric=metric, quantile=0.9 if metric == "pinball" else None)
    predictions = model.fit(X[:2000], y[:2000]).predict(X[2000:])
    baseline_predictions = make_regressor(["lightgbm", "tree"]).fit(X[:2000], y[:2000]).predict(X[2000:])
    assert compute_error(y[2000:], predictions) < 0.95 * compute_error(y[2000:], np.maximum(baseline_predictions, 0.1))
    if metric == "pinball":
        assert np.mean(y[2000:] <= predictions) == pytest.approx(0.9, abs=0.03)


def test_predictions_and_intervals_are_clipped_to_bounds():
    X, _, y = make_claims(400, 0)
    X_extreme = X.assign(a=3 * X.a)
    default_model, bounded_model, unbounded_model = (
        make_regressor(["linear"], bounds=bounds).fit(X, y) for bounds in (None, "0,300", "none")
    )
    assert default_model.predict_interval(X_extreme).to_numpy().min() == 0
    assert default_model.ensemble_.predict(X_extreme, "members").min().min() == 0
    assert bounded_model.predict_interval(X_extreme).to_numpy().max() == 300
    assert unbounded_model.predict(X_extreme).min() < 0


def test_custom_metric_undefined_at_zero_has_finite_holdout_scores(shared_store):
    X, y, _ = make_claims(400, 0)
    result = train_model(X.assign(y=y), "y", task="regression", metric="sklearn.metrics.mean_poisson_deviance")
    assert np.isfinite(list(result.holdout.values())).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "gamma"}, "zero or negative"),
        ({"metric": "mape"}, "cannot score a target that is zero"),
        ({"quantile": 0.9}, "requires metric=pinball"),
        ({"metric": "rmse", "exposure_column": "years"}, "exposure_column requires"),
        ({"costs": "fn=2,fp=1"}, "costs requires two classes"),
        ({"monotone": "c=1"}, "no monotone column 'c'"),
        ({"bounds": "-9,-1"}, "within the bounds"),
    ],
)
def test_option_incompatible_with_data_raises_input_error(options, message):
    X, _, y = make_claims(100, 0)
    with pytest.raises(vm.InputError, match=message):
        make_regressor(**options).fit(X, y)


@pytest.mark.parametrize("member", ["lightgbm", "mlp", "extra_trees", "svm"])
def test_linear_trend_is_extrapolated(member):
    table = make_daily_trend(800)
    model = make_regressor([member]).fit(table[:600].drop(columns="y"), table.y[:600])
    assert metrics.root_mean_squared_error(table.y[600:], model.predict(table[600:])) < 6


def test_train_on_holdout_uses_column_present_only_in_latest_rows(shared_store):
    table = make_daily_trend(900).assign(offer=lambda rows: np.where(rows.index >= 760, rows.index % 2, np.nan))
    table["y"] += 50 * table.offer.fillna(0) + 20 * table.x
    with_holdout, without_holdout = (
        train_model(table[:880], "y", ["lightgbm"], time_column="day", train_on_holdout=train_on_holdout)
        for train_on_holdout in (True, False)
    )
    assert with_holdout.holdout == without_holdout.holdout
    errors = [
        metrics.root_mean_squared_error(table.y[880:], vm.load_model(result.model_uri).predict(table[880:]))
        for result in (with_holdout, without_holdout)
    ]
    assert errors[0] < 15 < 30 < errors[1]
    assert "these rows too" in with_holdout.verdict


def test_verdict_warns_only_if_target_drifts_along_date_column(shared_store):
    warning = "Rows from later dates may score worse"  # shared, so that rewording fails the first assertion
    drifting_table = make_daily_trend(1000).sample(frac=1, random_state=0)
    stationary_table = drifting_table.assign(y=drifting_table.x + drifting_table.index % 3)
    assert warning in train_model(drifting_table, "y", ["tree"]).verdict
    assert warning not in train_model(stationary_table, "y", ["tree"]).verdict


@pytest.mark.parametrize(("metric", "member"), [("poisson", "lightgbm"), ("mae", "extra_trees")])
def test_past_level_shift_does_not_bias_predictions(metric, member):
    rng = np.random.default_rng(0)
    times = np.arange(900)
    X = pd.DataFrame({"t": times, "x": rng.normal(size=900)})
    y = rng.poisson(np.where(times < 600, 100, 200))
    model = make_regressor([(member, {"trend": False})], metric=metric, time_column="t").fit(X, y)
    assert model.predict(X[-100:].assign(t=950)).mean() == pytest.approx(200, rel=0.06)


def test_trend_fit_uses_sample_weight():
    times = np.arange(600)
    is_noise = times % 3 == 0
    y = 100 + np.where(is_noise, 2, 0.1) * times
    model = make_regressor([("tree", {"trend": True})], time_column="t")
    model.fit(pd.DataFrame({"t": times}), y, sample_weight=np.where(is_noise, 1e-6, 1))
    assert model.predict({"t": 800})[0] == pytest.approx(180, abs=1)


def test_quantile_coverage_is_preserved_with_monotone_constraint():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=2000)})
    y = X.x + rng.normal(size=2000)
    model = make_regressor(["linear", "lightgbm"], metric="pinball", quantile=0.9, monotone={"x": 1}).fit(X, y)
    assert np.mean(y <= model.predict(X)) == pytest.approx(0.9, abs=0.03)


def test_interval_width_adapts_to_heteroscedastic_column_in_wide_table():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 200))
    y = X[:, 0] + rng.normal(size=3000) * np.where(X[:, 190] > 0, 3, 0.5)
    intervals = make_regressor(["linear"]).fit(X[:2000], y[:2000]).predict_interval(X[2000:])
    widths = (intervals.upper - intervals.lower).groupby(X[2000:, 190] > 0).mean()
    assert widths[True] > 1.5 * widths[False]
    assert np.mean((intervals.lower <= y[2000:]) & (y[2000:] <= intervals.upper)) == pytest.approx(0.9, abs=0.04)


def test_log_target_prediction_is_bounded_for_an_outlying_feature():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 2))
    y = np.exp(features[:, 0] + rng.normal(0, 0.1, 300))
    model = make_regressor([("linear", {"target": "log", "inputs": "standard"})]).fit(features, y)
    assert model.score(features, y) > 0.9
    assert 2 * y.max() <= model.predict([[15.0, 0.0]])[0] <= 4 * y.max()
