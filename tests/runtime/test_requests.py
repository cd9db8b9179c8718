"""Predictions do not depend on the input format or the batch size."""

import json
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model as load_pyfunc
from mlflow.pyfunc.scoring_server import invocations
from samples import make_regressor

import voting_mlflow as vm

COLUMN_TYPES = {"grade": "category", "code": "category"}


def make_table(row_count):
    rng = np.random.default_rng(0)

    def sample_values(values, dtype=None):
        return pd.Series(rng.choice(np.array(values, dtype=object), row_count), dtype=dtype)

    timestamps = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, row_count), unit="s")
    return pd.DataFrame(
        {
            "real": rng.normal(size=row_count).round(3),
            "single": sample_values([0.25, 1.5, 7, np.nan], "float32"),
            "small": sample_values(range(9), "uint8"),
            "count": sample_values([1, 2, 30, None], "Int64"),
            "arrow": sample_values([0.1, 2.0, None], "double[pyarrow]"),
            "money": sample_values([Decimal("1.10"), Decimal("20.00"), None]),
            "grade": sample_values([1.1, 2.2, 3.0, np.nan], "float32"),
            "code": sample_values([2**60, 2**60 + 1, 7], "int64"),
            "flag": sample_values([True, False], "bool"),
            "maybe": sample_values([True, False, None], "boolean"),
            "word": sample_values(["red", "NA", "4.1", "4.10", None], "str"),
            "level": sample_values(["a", "b", None], "category"),
            "moment": timestamps,
            "zoned": timestamps[::-1].tz_localize("UTC").tz_convert("Europe/Warsaw"),
            "day": sample_values([*timestamps[:50].date, None]),
            "wait": sample_values([*pd.to_timedelta([-5, 10, 2000], unit="m"), None], "timedelta64[ns]"),
        }
    )


TABLE = make_table(5000)
SavedModel = namedtuple("SavedModel", ["directory", "model", "pyfunc", "predictions"])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """Save a model whose target depends on every column, so that any misparsed value changes the prediction."""
    rows = TABLE[:600]
    model_directory = tmp_path_factory.mktemp("requests") / "model"
    y = sum(rows[name].astype(object).rank(pct=True).fillna(0) for name in rows)
    vm.save_model(make_regressor(["linear"], kinds=COLUMN_TYPES).fit(rows, y), model_directory)
    model = vm.load_model(model_directory)
    assert model.schema.names == list(TABLE)
    return SavedModel(model_directory, model, load_pyfunc(model_directory), model.predict(TABLE))


def to_json_records(rows):
    return json.loads(rows.to_json(orient="records", date_format="iso", default_handler=str))


def post_request(pyfunc, body, content_type):
    response = invocations(body, content_type, pyfunc, pyfunc.metadata.get_input_schema())
    return json.loads(response.response)["predictions"]


CONVERTERS = {
    "pandas": lambda rows: rows,
    "objects": lambda rows: rows.astype(object),
    "arrow types": lambda rows: pa.table(rows.reset_index(drop=True)).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "lazy polars": lambda rows: pl.from_pandas(rows).lazy(),
    "arrow": pa.Table.from_pandas,
    "records": lambda rows: rows.to_dict("records"),
    "columns": lambda rows: rows.to_dict("list"),
    "named tuples": lambda rows: list(rows.itertuples()),
    "json": to_json_records,
}
FILE_WRITERS = {
    "t.csv": lambda rows, path: rows.to_csv(path, index=False),
    "t.jsonl": lambda rows, path: path.write_text("\n".join(map(json.dumps, to_json_records(rows)))),
    "t.parquet": lambda rows, path: rows.to_parquet(path),
}


@settings(max_examples=6)
@given(row_count=st.integers(2, 400), seed=st.integers(0, 99), column_order=st.permutations(list(TABLE)))
@example(row_count=1, seed=0, column_order=list(TABLE))
@example(row_count=128, seed=0, column_order=list(TABLE))
@example(row_count=129, seed=0, column_order=list(TABLE))
@example(row_count=5000, seed=0, column_order=list(TABLE)[::-1])
def test_predictions_match_across_input_formats_and_batch_sizes(saved_model, row_count, seed, column_order):
    model_directory, model, pyfunc, expected = saved_model
    rows = TABLE.sample(row_count, random_state=seed)[column_order]
    predictions = {name: model.predict(convert(rows)) for name, convert in CONVERTERS.items()}
    for name, write in FILE_WRITERS.items():
        write(rows, model_directory.with_name(name))
        predictions[name] = vm.predict(model_directory, model_directory.with_name(name)).frame.prediction
    predictions["pyfunc"] = pyfunc.predict(rows.astype({"word": object}))
    predictions["REST json"] = post_request(
        pyfunc, json.dumps({"dataframe_records": to_json_records(rows)}), "application/json"
    )
    predictions["REST csv"] = post_request(pyfunc, rows.to_csv(index=False), "text/csv")
    predictions["REST parquet"] = post_request(pyfunc, rows.to_parquet(), "application/vnd.apache.parquet")
    for name, actual in predictions.items():
        np.testing.assert_array_equal(actual, expected[rows.index], name)
    single_row_predictions = [model.predict(row) for row in (rows.iloc[0], rows.iloc[0].to_dict(), [rows.iloc[0]])]
    np.testing.assert_array_equal(np.ravel(single_row_predictions), expected[rows.index[0]])


@pytest.mark.parametrize("output", ["members", "details", "interval", "contributions", "reasons"])
def test_pyfunc_output_preserves_input_index(saved_model, output):
    rows = TABLE[:5].sort_values("real").set_axis(list("edcba"))
    assert saved_model.pyfunc.predict(rows, params={"output": output}).index.equals(rows.index)


def test_predict_matches_columns_of_other_table_types_by_name(saved_model):
    renamed = pl.from_pandas(TABLE[:3]).rename({"real": "other"})
    for data in (renamed, renamed.to_arrow(), renamed.to_pandas().to_records(index=False)):
        with pytest.raises(vm.InputError, match="missing the columns 'real'"):
            saved_model.model.predict(data)


@pytest.mark.parametrize(
    "modify_row", [lambda row: f"7,{row}", lambda row: f"0,{row}", lambda row: row.rpartition(",")[0]]
)
def test_csv_request_with_wrong_field_count_is_rejected(saved_model, modify_row):
    header, row = TABLE[["word", *TABLE.columns.drop("word")]][:1].to_csv(index=False).splitlines()
    with pytest.raises(MlflowException, match="fields, but the table has 16 columns") as error_info:
        post_request(saved_model.pyfunc, f"{header}\n{modify_row(row)}\n", "text/csv")
    assert error_info.value.get_http_status_code() == 400


def test_csv_request_uses_training_decimal_separator(tmp_path):
    x = np.arange(1000, 3000, 20)
    rows = pd.DataFrame({"x": [f"{value:,}".replace(",", ".") for value in x]})
    vm.save_model(make_regressor(["linear"], decimal=",").fit(rows, x), tmp_path / "model")
    pyfunc = load_pyfunc(tmp_path / "model")
    assert post_request(pyfunc, "x\n1.234\n2.000\n", "text/csv") == pytest.approx([1234, 2000], abs=20)
    assert post_request(pyfunc, json.dumps({"inputs": {"x": [1234.567]}}), "application/json") == pytest.approx(
        [1235], abs=20
    )


def test_predict_rejects_deeply_nested_value(saved_model):
    nested = []
    for _ in range(50_000):
        nested = [nested]
    row = TABLE.iloc[0].to_dict()
    for data in ([row | {"real": nested}], [row | {"word": nested}] * 200, row | {"real": nested}):
        with pytest.raises(vm.InputError, match=r"row 1|Cannot convert the columns"):
            saved_model.model.predict(data)
