"""Per-row explanations, and the synthetic background rows that they are relative to."""

from dataclasses import replace
from itertools import combinations
from math import comb
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_classifier, make_features_and_target, make_regressor
from sklearn.naive_bayes import GaussianNB

import voting_mlflow as vm
from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_quantiles
from voting_mlflow.evaluation.importance import compute_column_effects
from voting_mlflow.features.background import build_background
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.explanations import compute_shapley_values
from voting_mlflow.runtime.schema import Schema

X = make_features_and_target()[0]
NEW_ROWS = make_features_and_target(row_count=40, seed=1)[0].set_axis(range(140, 100, -1))


@pytest.fixture(scope="module")
def models():
    estimators = {
        "churn": make_classifier(["linear", ("bayes", GaussianNB())], weights="uniform", positive_label="no"),
        "plan": make_classifier(["linear"]),
        "spend": make_regressor(weights="uniform"),
    }
    return {target: model.fit(*make_features_and_target(target)).ensemble_ for target, model in estimators.items()}


def make_schema(**column_types):
    return Schema(tuple(Column(name, column_type) for name, column_type in column_types.items()), tuple(column_types))


@pytest.mark.parametrize("target", ["churn", "plan", "spend"])
def test_contributions_sum_to_prediction_independently_of_batch(models, target):
    model = models[target]
    actual = model.predict(NEW_ROWS, "contributions")
    assert list(actual.columns) == [*X.columns, "base"]
    if target == "spend":
        expected = model.predict(NEW_ROWS)
    else:
        expected = (
            model.predict(NEW_ROWS, "proba")["no"] if target == "churn" else model.predict_proba(NEW_ROWS).max(axis=1)
        )
    np.testing.assert_allclose(actual.sum(axis=1), expected, rtol=0, atol=1e-9)
    for rows in (NEW_ROWS[5:6], NEW_ROWS[::-3]):
        pd.testing.assert_frame_equal(model.predict(rows, "contributions"), actual.loc[rows.index], rtol=0, atol=1e-12)
    assert (
        actual.drop(columns="base").abs().mean().idxmax() == "age" == pd.Series(compute_column_effects(model)).idxmax()
    )
    assert model.predict(NEW_ROWS[:0], "contributions").shape == (0, 7)


def test_reasons_match_contributions_and_input_values(models):
    model = models["churn"]
    rows = NEW_ROWS.assign(income=np.nan, color="never seen")
    reasons = model.predict(rows, "reasons", top=99)
    effects = model.predict(rows, "contributions").drop(columns="base")
    assert list(model.predict(rows, "reasons", top=1)) == ["prediction", "reason_1", "value_1", "effect_1"]
    assert reasons.prediction.tolist() == model.predict(rows).tolist()
    row = reasons.iloc[0]
    values = rows.iloc[0]
    assert {row[f"reason_{index}"]: row[f"effect_{index}"] for index in range(1, 7)} == effects.iloc[0].to_dict()
    assert {row[f"reason_{index}"]: row[f"value_{index}"] for index in range(1, 7)} == {
        **{name: str(value) for name, value in values.items()},
        "income": "",
        "joined": f"{values.joined:%Y-%m-%d}",
    }
    with pytest.raises(vm.InputError, match="top must be a positive integer"):
        model.predict(rows, "reasons", top=0)


@pytest.mark.parametrize("target", ["churn", "plan", "spend"])
def test_reasons_are_sorted_by_support_for_prediction(models, target):
    reasons = models[target].predict(NEW_ROWS, "reasons", top=99)
    support = reasons.filter(like="effect_").to_numpy()
    if target == "churn":
        assert set(reasons.prediction) == {"no", "yes"}
        support = support * np.where(reasons.prediction == "no", 1, -1)[:, None]  # "no" is the positive label
    elif target == "spend":
        support = np.abs(support)
    assert (np.diff(support, axis=1) <= 0).all()


def test_predict_preserves_input_index(models):
    for target, output in [("churn", "proba"), ("churn", "members"), ("churn", "details"), ("spend", "interval")]:
        for rows in (NEW_ROWS, dict(NEW_ROWS.items())):
            assert models[target].predict(rows, output).index.equals(NEW_ROWS.index)
    assert models["plan"].predict(NEW_ROWS.loc[120], "reasons").index.tolist() == [120]
    assert repr(models["plan"]) == "<Ensemble for 'plan' (multiclass) from 6 columns: a soft vote of 'linear'>"


def test_pyfunc_model_returns_same_reasons(models, tmp_path):
    vm.save_model(models["spend"], tmp_path / "model")
    served = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(NEW_ROWS, params={"output": "reasons", "top": 2})
    pd.testing.assert_frame_equal(served, models["spend"].predict(NEW_ROWS, "reasons", top=2))
    background = models["spend"].background
    with pytest.raises(vm.InputError, match="corrupt"):
        replace(models["spend"], background=replace(background, codes=background.codes + 9)).validate_fields()


def test_reasons_raise_for_format_1_model():
    model = vm.load_model(Path(__file__).parents[1] / "saved_models/format_1/binary")
    with pytest.raises(vm.InputError, match="Train it again"):
        model.predict(model.example, "reasons")


@pytest.mark.parametrize(("column_count", "tolerance"), [(1, 1e-12), (3, 1e-12), (7, 0.02)])
def test_shapley_values_match_exact_formula(column_count, tolerance):
    schema = make_schema(**{f"x{index}": "number" for index in range(column_count)})
    rows = schema.parse_rows(np.random.default_rng(0).normal(size=(500, column_count)))
    background = build_background(schema, rows)
    row = rows.numbers[0]

    def predict(values):
        return np.tanh(values.sum(axis=1) + values[:, :3].prod(axis=1))

    def compute_coalition_value(coalition):
        return predict(np.where(np.isin(range(column_count), coalition), row, background.numbers)).mean()

    expected = [
        sum(
            (compute_coalition_value([*coalition, column]) - compute_coalition_value(coalition))
            / column_count
            / comb(column_count - 1, size)
            for size in range(column_count)
            for coalition in combinations(set(range(column_count)) - {column}, size)
        )
        for column in range(column_count)
    ]
    actual = compute_shapley_values(
        lambda batch: predict(batch.numbers)[:, None], background, rows.take([0]), np.zeros(1, int)
    )
    np.testing.assert_allclose(actual[0], [*expected, compute_coalition_value([])], atol=tolerance)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning:shap")
def test_contributions_match_shap_library():
    import shap

    rng = np.random.default_rng(0)
    values = rng.normal(size=(1200, 10)) + 0.5 * rng.normal(size=(1200, 1))
    signal = values[:, :6] @ [2, -1.5, 1, 1, 0.5, 0.3] + values[:, 0] * values[:, 6] + np.sin(2 * values[:, 7])
    model = (
        make_classifier(["linear", "lightgbm"], weights="uniform").fit(values, signal > rng.normal(size=1200)).ensemble_
    )

    def compute_exact_values(rows, background):
        explainer = shap.ExactExplainer(
            lambda batch: model.predict_proba(batch)[:, 1], shap.maskers.Independent(background)
        )
        return explainer(rows, silent=True).values

    actual = model.predict(values[:40], "contributions").to_numpy()[:, :-1]
    expected = compute_exact_values(values[:40], model.background.numbers)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999
    assert np.mean(abs(actual).argmax(axis=1) == abs(expected).argmax(axis=1)) >= 0.95
    assert np.corrcoef(actual[:10].ravel(), compute_exact_values(values[:10], values[-100:]).ravel())[0, 1] > 0.99


def test_background_matches_distribution_without_training_values():
    rng = np.random.default_rng(0)
    height = rng.normal(size=400)
    table = pd.DataFrame(
        {
            "height": height,
            "weight": np.where(rng.random(400) < 0.25, np.nan, height + rng.normal(0, 0.5, 400)),
            "town": ["Rareville"] * 4 + ["big" if value > -0.7 else "small" for value in height[4:]],
            "name": [f"Surname{index}" for index in range(400)],
            "note": [f"{rng.choice(['good', 'bad'])} service from Agent{index // 4} today" for index in range(400)],
            "review": [f"{rng.choice(['很好', '不好'])}的服务{chr(0x5000 + index)}" for index in range(400)],
        }
    )
    schema = make_schema(height="number", weight="number", town="category", name="category", note="text", review="text")
    synthetic_rows = schema.to_frame(build_background(schema, schema.parse_rows(table)).rows)
    assert not {*synthetic_rows.height, *synthetic_rows.weight.dropna()} & {*table.height, *table.weight}
    assert set(synthetic_rows.town) == {"big", "small"}
    assert set(synthetic_rows.name) == {""}
    assert set(" ".join(synthetic_rows.note).split()) == {"good", "bad", "service", "from", "today"}
    assert set("".join(synthetic_rows.review)) == set("很好不的服务")
    for compute_statistic in (
        lambda rows: rows.height.std(),
        lambda rows: rows.weight.isna().mean(),
        lambda rows: rows.height.corr(rows.weight),
        lambda rows: rows.height.corr(rows.town == "big"),
    ):
        assert compute_statistic(synthetic_rows) == pytest.approx(compute_statistic(table), abs=0.1)


@given(st.lists(st.sampled_from([0.0, 1.0, np.nan]) | st.integers(1, 60).map(lambda power: 2.0**power), max_size=40))
def test_private_quantiles_exclude_rare_extreme(numbers):
    values = np.array([*numbers, 2.0**70])
    actual = compute_private_quantiles(values, np.linspace(0, 1, 9))
    assert np.isnan(actual).all() if np.isfinite(values).sum() < MIN_GROUP_SIZE else (np.diff(actual) >= 0).all()
    assert not (actual > 2.0**68).any()


@pytest.mark.parametrize("column_type", ["number", "category", "text"])
@pytest.mark.parametrize("row_count", [1, 4, 30])
def test_background_is_valid_for_any_column_type_and_row_count(column_type, row_count):
    schema = make_schema(only=column_type)
    build_background(schema, schema.parse_rows(pd.DataFrame({"only": np.arange(row_count) % 3}))).validate_fields(
        schema
    )
