"""The output `quantiles`, through every interface."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from mlflow import pyfunc
from mlflow.pyfunc.scoring_server import invocations
from samples import make_labeled_table, make_regressor, train_model

import voting_mlflow as vm

LEVELS = [0.05, 0.5, 0.95]


def make_skewed_table(row_count, seed):
    """Return a target with exponential errors, whose scale grows with `spread`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.uniform(0, 10, row_count), "spread": rng.uniform(1, 4, row_count)})
    return table, 5 * table.x + table.spread * rng.exponential(size=row_count)


@pytest.fixture(scope="module")
def regressor():
    return make_regressor(["linear"]).fit(*make_skewed_table(2000, seed=0))


def test_quantiles_follow_skewed_errors(regressor):
    rows, y = make_skewed_table(4000, seed=1)
    quantiles = regressor.predict_quantiles(rows, LEVELS)
    assert list(quantiles) == ["q0.05", "q0.5", "q0.95"]
    assert quantiles.ge(y, axis=0).mean().tolist() == pytest.approx(LEVELS, abs=0.03)
    lower_widths, upper_widths = np.diff(quantiles).T
    assert upper_widths.mean() > 2 * lower_widths.mean()
    assert upper_widths[rows.spread > 3].mean() > 1.5 * upper_widths[rows.spread < 2].mean()


def test_quantiles_are_sorted_and_within_bounds():
    rows, y = make_skewed_table(300, seed=0)
    regressor = make_regressor(["linear"], bounds="10,40").fit(rows, y.clip(10, 40))
    quantiles = regressor.predict_quantiles(rows, [0.999, *np.arange(0.1, 0.45, 0.1), 0.1, 1e-5])
    assert list(quantiles) == ["q0.00001", "q0.1", "q0.2", "q0.3", "q0.4", "q0.999"]
    assert (np.diff(quantiles) >= 0).all()
    assert [quantiles.min(axis=None), quantiles.max(axis=None)] == [10, 40]


@pytest.mark.parametrize("levels", [[], [0], [0.5, 1], [10, 90], "0.5", [np.nan], None])
def test_invalid_levels_are_rejected(regressor, levels):
    with pytest.raises(vm.InputError, match="quantiles must be numbers between 0 and 1"):
        regressor.predict_quantiles(make_skewed_table(1, seed=0)[0], levels)


def test_model_without_signed_residuals_names_what_it_lacks(regressor):
    model = replace(regressor.ensemble_, intervals=replace(regressor.ensemble_.intervals, signed_scores=None))
    with pytest.raises(vm.InputError, match="requires signed residuals"):
        model.predict(model.example, "quantiles")


def test_saved_levels_are_the_default_of_each_interface(regressor, tmp_path):
    rows = make_skewed_table(3, seed=2)[0]
    vm.save_model(regressor, tmp_path, output="quantiles", quantiles=LEVELS)
    model = pyfunc.load_model(str(tmp_path))

    def post_request(params):
        body = json.dumps({"dataframe_records": rows.to_dict("records"), "params": params})
        response = invocations(body, "application/json", model, model.metadata.get_input_schema())
        return pd.DataFrame(json.loads(response.response)["predictions"])

    for params in ({}, {"quantiles": [0.25, 0.75]}):
        expected = regressor.predict_quantiles(rows, params.get("quantiles", LEVELS))
        for actual in (model.predict(rows, params), post_request(params), vm.predict(tmp_path, rows, **params).frame):
            pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.slow
def test_train_writes_quantiles_and_input_schema_to_signature(store):
    options = {"output": "quantiles", "quantiles": "0.2,0.8", "input_schema": "typed"}
    result = train_model(make_labeled_table("spend"), "spend", ["linear"], **options)
    signature = pyfunc.load_model(result.model_uri).metadata.signature
    assert signature.outputs.input_names() == ["q0.2", "q0.8"]
    assert {column_type.name for column_type in signature.inputs.input_types()} == {"double", "string"}
    with pytest.raises(vm.InputError, match="'quantiles' is not supported for a binary task"):
        train_model(make_labeled_table("churn"), "churn", ["linear"], **options)
