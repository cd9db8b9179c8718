"""No `input_schema` changes a request's values: the predictions are the model's, or the request gets HTTP 400."""

import json

import numpy as np
import pandas as pd
import pytest
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.pyfunc.scoring_server import invocations
from samples import make_regressor

import voting_mlflow as vm

INPUT_SCHEMAS = ("any", "typed", "none")
ROW = {"count": 3, "flag": True, "day": "2024-02-01", "code": "007", "key": 2**60, "level": "a", "price": "1.100,5"}
CHANGES = [
    *({"count": value} for value in (2.7, None, "4", 2**60 + 1)),
    *({"flag": value} for value in ("false", False, 0, "no", None)),
    *({"day": value} for value in (None, 1706745600000, "2024-02-01T12:00:00+05:00")),
    *({"code": value} for value in ("07", 7, None)),
    *({"level": value} for value in (None, "None", "NA", "new")),
    *({"price": value} for value in (1.234, "1.234")),
    {"key": 2**60 + 1},
]
ENCODERS = {
    "split": lambda rows: {"dataframe_split": {"columns": list(ROW), "data": [list(row.values()) for row in rows]}},
    "records": lambda rows: {"dataframe_records": rows},
    "instances": lambda rows: {"instances": rows},
    "inputs by row": lambda rows: {"inputs": rows},
    "inputs by column": lambda rows: {"inputs": {name: [row[name] for row in rows] for name in ROW}},
}


def make_table(row_count=300):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "count": rng.integers(0, 20, row_count),
            "flag": rng.random(row_count) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 2000, row_count), unit="h"),
            "code": rng.choice(["007", "07", "7"], row_count),
            "key": rng.choice([2**60, 2**60 + 1], row_count),
            "level": pd.Categorical(rng.choice(np.array(["a", "None", "NA", None]), row_count)),
            "price": [f"1.{value},5" for value in rng.integers(100, 999, row_count)],
        }
    )


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return a pyfunc for each input schema, of a model whose target depends on every column."""
    table = make_table()
    y = sum(table[name].astype(object).rank(pct=True).fillna(0) for name in table)
    regressor = make_regressor(["linear"], kinds={"key": "category", "code": "category"}).fit(table, y)
    directory = tmp_path_factory.mktemp("schemas")
    for input_schema in INPUT_SCHEMAS:
        vm.save_model(regressor, directory / input_schema, input_schema=input_schema)
    return {name: pyfunc.load_model(str(directory / name)) for name in INPUT_SCHEMAS}


def post_request(model, body):
    response = invocations(json.dumps(body), "application/json", model, model.metadata.get_input_schema())
    return json.loads(response.response)["predictions"]


def test_typed_signature_has_only_lossless_types(models):
    column_types = {spec["name"]: spec["type"] for spec in models["typed"].metadata.get_input_schema().to_dict()}
    assert column_types == dict.fromkeys(ROW, "string") | {"count": "double", "price": "any"}
    assert models["none"].metadata.get_input_schema() is None


@pytest.mark.parametrize("input_schema", INPUT_SCHEMAS)
@pytest.mark.parametrize("encoding", ENCODERS)
def test_json_request_is_predicted_as_sent(models, input_schema, encoding):
    model = models[input_schema]
    for change in CHANGES:
        # In some encodings, MLflow converts a column of numbers and strings to strings, whatever the signature.
        rows = [ROW | change, ROW | change if "price" in change else ROW]
        expected = model.get_raw_model().predict(rows)
        np.testing.assert_array_equal(post_request(model, ENCODERS[encoding](rows)), expected, str(change))


@pytest.mark.parametrize("change", [{"day": 1706745600}, {"flag": "maybe"}, {"count": "many"}])
@pytest.mark.parametrize("encoding", ENCODERS)
def test_typed_request_with_invalid_value_gets_status_400(models, encoding, change):
    with pytest.raises(MlflowException) as error_info:
        post_request(models["typed"], ENCODERS[encoding]([ROW | change]))
    assert error_info.value.get_http_status_code() == 400


@pytest.mark.parametrize("input_schema", INPUT_SCHEMAS)
def test_pyfunc_accepts_training_dtypes(models, input_schema):
    """This is the contract test of `skip_value_enforcement`: MLflow itself rejects int64 for a double column."""
    model = models[input_schema]
    for data in (make_table(), make_table().convert_dtypes(), ROW, [ROW]):
        np.testing.assert_array_equal(model.predict(data), model.get_raw_model().predict(data))
    with pytest.raises(MlflowException, match="missing"):
        model.predict(make_table().drop(columns="count"))


def test_signature_of_other_loader_is_still_enforced(models):
    metadata = models["typed"].metadata
    other_metadata = type(metadata)(signature=metadata.signature, flavors={"python_function": {"loader_module": "x"}})
    with pytest.raises(MlflowException, match="Can not safely convert int64"):
        pyfunc.PyFuncModel(other_metadata, models["typed"].get_raw_model()).predict(make_table())


def test_save_model_rejects_unknown_input_schema(models, tmp_path):
    with pytest.raises(vm.InputError, match="typed"):
        vm.save_model(models["any"].get_raw_model(), tmp_path, input_schema="strict")
