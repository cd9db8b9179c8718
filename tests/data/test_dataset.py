"""Parsing of class labels, codes, durations and rare words into a training dataset."""

import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_classifier, make_labeled_table, make_regressor, train_model

import voting_mlflow as vm
from voting_mlflow.commands.inputs import load_table
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.separators import SeparatorCounts
from voting_mlflow.data.target import encode_target
from voting_mlflow.data.type_inference import ParseOptions, infer_column_type
from voting_mlflow.options import resolve_options


def load_dataset(data, **arguments):
    options = resolve_options("train", {"data": data, "target": "y", **arguments})
    table, context = load_table(options)
    return build_dataset(table, options, context)[0], table


@pytest.mark.parametrize(
    ("raw_labels", "classes"),
    [
        (["4.1", "4.10", "4.2", "5.0"], ("4.1", "4.10", "4.2", "5.0")),
        (["01", "02", "03"], ("01", "02", "03")),
        (["1.0", "beta"], ("1.0", "beta")),
        (["-1", "+1"], (-1, 1)),
        (["0.0", "1.0", "2"], (0, 1, 2)),
        (["0.5", "1.5"], (0.5, 1.5)),
        (["0,5", "1,5"], (0.5, 1.5)),
    ],
)
def test_class_labels_are_numbers_only_if_they_round_trip(tmp_path, raw_labels, classes):
    pd.DataFrame({"x": np.sin(range(len(raw_labels) * 9)), "y": raw_labels * 9}).to_csv(tmp_path / "t.csv", index=False)
    dataset, table = load_dataset(tmp_path / "t.csv", task="classification")
    assert repr(dataset.target.classes) == repr(classes)
    assert dataset.y.tolist() == encode_target(dataset.target, table.y).tolist() == list(range(len(classes))) * 9


def test_large_integer_labels_remain_distinct_classes():
    labels = [2**60, 2**60 + 1, 2**60 + 2]
    assert load_dataset(pd.DataFrame({"x": np.sin(range(30)), "y": labels * 10}))[0].target.classes == tuple(labels)


@pytest.mark.parametrize("row_count", [100, 5000])
def test_mostly_numeric_codes_are_inferred_as_category(row_count):
    codes = [
        f"{400 + index % 20}.{index % 2}" if index % 50 else ["V57", "E909"][index // 50 % 2]
        for index in range(row_count)
    ]
    inspection = vm.inspect(pd.DataFrame({"diagnosis": codes}))
    assert inspection.columns[0]["kind"] == "category" and "codes" in inspection.notes[0]


def test_sentences_without_spaces_are_text_but_names_are_not():
    letters = np.random.default_rng(0).choice(list("这家酒店位置很好房间干净服务态度不错早餐一般价格便宜"), (60, 14))
    table = pd.DataFrame({"review": list(map("".join, letters)), "city": list(map("".join, letters[:30, :3])) * 2})
    assert [column["kind"] for column in vm.inspect(table).columns] == ["text", "category"]


def test_durations_are_equal_in_every_representation(tmp_path):
    table = pd.DataFrame({"wait": pd.to_timedelta(range(-10, 90), unit="m"), "y": np.arange(-10.0, 90)})
    table.to_csv(tmp_path / "t.csv", index=False)
    assert load_dataset(tmp_path / "t.csv")[0].compute_digest() == load_dataset(table)[0].compute_digest()
    vm.save_model(make_regressor(["linear"]).fit(table[["wait"]], table.y), tmp_path / "model")
    model = vm.load_model(tmp_path / "model")
    representations = [
        pd.Timedelta("10m"),
        np.timedelta64(10, "m"),
        "0 days 00:10:00",
        "0:10:00",
        "P0DT0H10M0S",
        "PT600S",
    ]
    assert model.predict({"wait": representations}) == pytest.approx(10, abs=1)
    assert len(set(model.predict({"wait": representations}))) == 1
    for unitless_request in ({"wait": 600_000}, np.full((1, 1), 600.0), pd.DataFrame({"wait": [600] * 200})):
        with pytest.raises(vm.InputError, match="not a duration with its unit"):
            model.predict(unitless_request)
    with pytest.raises(vm.InputError, match="is a duration"):
        make_regressor(["linear"]).fit(table[["y"]], table.y).predict(pd.DataFrame({"y": table.wait}))


def test_rare_values_are_redacted_from_notes_and_saved_schema(tmp_path):
    table = make_labeled_table().astype({"age": str, "color": object}).rename(columns={"churn": "y"})
    table.loc[3, "age"] = "ask Ms Okafor"
    table.loc[10:20, "age"] = "unknown"
    table.loc[5, "color"] = "TEAL"
    (tmp_path / "t.csv").write_text(table.to_csv(index=False) + "\nChecked by Mr Lindqvist\n")
    notes = " ".join(load_dataset(tmp_path / "t.csv")[0].notes)
    assert "'unknown'" in notes and not any(word in notes for word in ("Okafor", "TEAL", "Lindqvist"))
    assert "Okafor" in " ".join(load_dataset(tmp_path / "t.csv", store_rows=True)[0].notes)
    y = table.pop("y")
    vm.save_model(make_classifier(["linear"]).fit(table, y), tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model/data/ensemble/ensemble.zip") as archive:
        assert not any(b"Okafor" in archive.read(name) for name in archive.namelist())
    model = vm.load_model(tmp_path / "model")
    row = table.iloc[3].to_dict()
    np.testing.assert_array_equal(model.predict_proba(row), model.predict_proba(row | {"age": None}))
    with pytest.raises(vm.InputError, match="not a number"):
        model.predict(row | {"age": "old"})


def test_polars_and_arrow_tables_yield_the_same_dataset_as_pandas(shared_store):
    table = make_labeled_table().rename(columns={"churn": "y"})
    sources = [pl.from_pandas(table), pl.from_pandas(table).lazy(), pl.from_pandas(table).to_arrow()]
    assert {load_dataset(source)[0].compute_digest() for source in sources} == {load_dataset(table)[0].compute_digest()}
    assert train_model(sources[0], "y", ["linear"]).rows == len(table)


def test_outlier_date_does_not_override_the_date_order_option():
    days = [*pd.date_range("2000-01-01", periods=120, freq="MS").strftime("%d/%m/%Y"), "01/13/2004"]
    with pytest.raises(vm.InputError, match="row 121"):
        load_dataset(pd.DataFrame({"day": days, "y": np.arange(121) / 2}), date_order="dmy")


def test_rows_dropped_from_test_data_are_noted(store):
    test_table = make_labeled_table(seed=1)
    result = train_model(
        make_labeled_table(),
        "churn",
        ["linear"],
        test_data=test_table.assign(churn=test_table.churn.mask(test_table.index < 60)),
    )
    assert "In the test data: Dropped 60 rows with an empty target." in result.notes


RAW_VALUES = st.sampled_from(
    ["", "1.5", "-2", "007", "1.250", "0,5", "1e3", "NA", "1.", "3\n4", "12.03.2024", "a", None]
)


@given(st.lists(st.lists(RAW_VALUES, max_size=5), min_size=1, max_size=4))
def test_fast_paths_do_not_change_the_inferred_type(columns):
    texts, objects = ([pd.Series(values, dtype=dtype) for values in columns] for dtype in ("str", object))
    assert SeparatorCounts.from_columns(texts) == [SeparatorCounts.from_column(values) for values in objects]

    def infer_type_or_error(values):
        try:
            return infer_column_type("x", values, ParseOptions(decimal_separator="."))
        except vm.InputError as error:
            return str(error)

    assert list(map(infer_type_or_error, texts)) == list(map(infer_type_or_error, objects))
