"""A table yields the same rows and predictions in every storage format."""

import json

import deltalake
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow import pyfunc
from mlflow.pyfunc import scoring_server
from samples import make_regressor, train_model

import voting_mlflow as vm

ROWS = pd.DataFrame({"a": np.arange(40) % 7 - 3.0, "b": np.arange(40) % 5 / 2})
TARGET = ROWS.a + 2 * ROWS.b


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats") / "model"
    vm.save_model(make_regressor(["linear"]).fit(ROWS, TARGET), directory)
    return directory


def train_on_file(data, directory, **options):
    result = train_model(data, "y", ["linear"], **options)
    vm.save_model(vm.load_model(result.model_uri), directory)
    return directory


def write_workbook(table, path, **number_formats):
    with pd.ExcelWriter(path) as writer:
        table.to_excel(writer, index=False, startrow=1, startcol=1)
        for name, *cells in writer.book.active.iter_cols(min_row=2, min_col=2):
            for cell in cells if name.value in number_formats else ():
                cell.number_format = number_formats[name.value]
    return path


def read_columns(model, path, names):
    return vm.predict(model, path, keep=names).frame.drop(columns="prediction")


def test_delta_table_excludes_overwritten_and_deleted_rows(model, tmp_path):
    table = ROWS.assign(store=["007", "012"] * 20)
    deltalake.write_deltalake(tmp_path, pd.concat([table] * 3, ignore_index=True), partition_by="store")
    deltalake.write_deltalake(tmp_path, table, mode="overwrite")
    assert vm.inspect(tmp_path).rows == 40
    deltalake.DeltaTable(tmp_path).delete("a < 0")
    actual = read_columns(model, tmp_path, "a,b,store")
    assert sorted(actual.to_numpy().tolist()) == sorted(table[table.a >= 0].to_numpy().tolist())
    with pytest.raises(vm.InputError, match="Delta format"):
        vm.inspect(tmp_path / "store=007")
    deltalake.DeltaTable(tmp_path).delete()
    with pytest.raises(vm.InputError, match="no rows"):
        vm.inspect(tmp_path)


@pytest.mark.parametrize(
    ("table_format", "log_file"),
    [
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Spark streaming", "_spark_metadata/0"),
    ],
)
def test_other_table_formats_are_rejected_by_name(table_format, log_file, tmp_path):
    for path in (tmp_path / "table" / log_file, tmp_path / "table/data/part.parquet"):
        path.parent.mkdir(parents=True)
        path.write_bytes(ROWS.to_parquet())
    for directory in (tmp_path, tmp_path / "table", tmp_path / "table/data"):
        with pytest.raises(vm.InputError, match=f"{table_format} format"):
            vm.inspect(directory)


def test_arff_is_rejected_by_name(tmp_path):
    (tmp_path / "t.arff").write_text("% note\n\n@RELATION t\n@attribute x numeric\n@attribute y {p,q}\n@data\n1,p\n")
    with pytest.raises(vm.InputError, match="ARFF format"):
        vm.inspect(tmp_path / "t.arff", "y")


def test_unbalanced_quotes_spanning_complete_rows_are_rejected(tmp_path):
    (tmp_path / "t.csv").write_text('a,b,c\n1,x,2\n3,",4\n5,",6\n7,y,8\n')
    with pytest.raises(vm.InputError, match="delimiters of complete rows"):
        vm.inspect(tmp_path / "t.csv")


@pytest.mark.parametrize("content", ["", "a,b\n1,2\n3,4,5\n6,7\n", "a,c\n1,2\n", "a,b\n1,2\n3,four\n"])
def test_error_names_the_file_once(content, model, shared_store, tmp_path):
    (tmp_path / "march.csv").write_text(content)
    for command in (
        lambda path: vm.predict(model, path),
        lambda path: vm.inspect(path, "y"),
        lambda path: train_model(path, "y"),
    ):
        with pytest.raises(vm.InputError) as error:
            command(tmp_path / "march.csv")
        assert str(error.value).count("march.csv") == 1


@pytest.mark.parametrize("header", ["", "a b c name\n", "a  b  c\tname\n"])
@pytest.mark.parametrize("separator", [" ", "   "])
def test_spaces_and_a_tab_both_separate_columns(header, separator, tmp_path):
    lines = [separator.join([f"{row}.5", f"{row % 3}", f"{row * row}.0"]) + f'\t"model {row} x"\n' for row in range(30)]
    (tmp_path / "t.data").write_text(header + "".join(lines))
    inspection = vm.inspect(tmp_path / "t.data", header=bool(header))
    assert inspection.rows == 30
    assert [column["kind"] == "number" for column in inspection.columns] == [True, True, True, False]


@pytest.mark.parametrize("value", ["Ann Lee", "2024-01-31 10:00", "555 123 4567", "1 234,5"])
def test_spaces_inside_tab_separated_values_are_kept(value, model, tmp_path):
    ROWS.assign(**{"the value": value}).to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    assert set(read_columns(model, tmp_path / "t.tsv", "the value")["the value"]) == {value}


@pytest.mark.parametrize("name", ["t.csv", "spaced.csv", "t.xlsx"])
def test_empty_rows_get_predictions(name, model, tmp_path):
    table = pd.DataFrame({"a": [None, 1, None, None, -1], "b": [None, 1, None, None, -1]}, dtype=float)
    if name == "t.xlsx":
        table.to_excel(tmp_path / name, index=False)
    else:
        text = table.to_csv(index=False)
        (tmp_path / name).write_text(text if name == "t.csv" else text.replace(",1.0", ', "1.0"\n') + ",\nA note\n")
    actual = vm.predict(model, tmp_path / name).frame.prediction
    np.testing.assert_array_equal(actual, vm.load_model(model).predict(table))


def test_blank_line_in_one_column_file_gets_a_prediction(tmp_path):
    estimator = make_regressor(["linear"]).fit(ROWS[["a"]], TARGET)
    vm.save_model(estimator, tmp_path / "model")
    (tmp_path / "t.csv").write_text("a\n1\n\n2\n\n")
    actual = vm.predict(tmp_path / "model", tmp_path / "t.csv").frame.prediction
    np.testing.assert_array_equal(actual, estimator.predict(pd.DataFrame({"a": [1, None, 2]})))


@pytest.mark.parametrize("row_count", [2, 40])
def test_survey_header_rows_are_skipped(row_count, model, tmp_path):
    header_rows = pd.DataFrame({"a": ["How old?", '{"ImportId":"QID1"}'], "b": ["b", '{"ImportId":"QID2"}']})
    pd.concat([header_rows, ROWS[:row_count]]).to_csv(tmp_path / "t.csv", index=False)
    assert read_columns(model, tmp_path / "t.csv", "a,b").astype(float).equals(ROWS[:row_count])


def test_description_and_unit_rows_are_skipped(model, tmp_path):
    header_rows = pd.DataFrame({"a": ["Air temperature", "°C"], "b": ["Wind speed", "m/s"]})
    pd.concat([header_rows, ROWS]).to_csv(tmp_path / "t.csv", index=False)
    assert read_columns(model, tmp_path / "t.csv", "a,b").astype(float).equals(ROWS)


def test_named_index_is_read_from_parquet_metadata_and_merged_cells(model, tmp_path):
    ROWS.set_axis(pd.RangeIndex(10, 90, 2, name="week")).to_parquet(tmp_path / "t.parquet")
    assert read_columns(model, tmp_path / "t.parquet", "week").week.tolist() == list(range(10, 90, 2))
    table = ROWS.assign(store=["north"] * 20 + ["south"] * 20, week=list(range(20)) * 2)
    table.set_index(["store", "week"]).to_excel(tmp_path / "t.xlsx")
    assert read_columns(model, tmp_path / "t.xlsx", "store").store.tolist() == table.store.tolist()


@pytest.mark.parametrize("code_page", ["cp1252", "cp850"])
def test_scoring_file_is_decoded_in_the_training_encoding(code_page, shared_store, tmp_path):
    table = pd.DataFrame({"town": ["Logroño", "Madrid", "Málaga", "León"] * 15, "y": [9.5, 2.0, 3.0, 1.0] * 15})
    table.to_csv(tmp_path / "train.csv", index=False, encoding=code_page)
    model = train_on_file(tmp_path / "train.csv", tmp_path / "model", encoding=code_page, task="regression")
    for encoding in (code_page, "utf-8", "utf-16"):
        (tmp_path / "new.csv").write_text("town\nLogroño\nMadrid\n", encoding=encoding)
        actual = vm.predict(model, tmp_path / "new.csv", keep="town").frame
        assert actual.town.tolist() == ["Logroño", "Madrid"]
        np.testing.assert_array_equal(actual.prediction, vm.load_model(model).predict(table[:2]))


@pytest.mark.parametrize("training_file", ["t.csv", "t.xlsx"])
def test_percent_cells_equal_percent_text(training_file, shared_store, tmp_path):
    table = pd.DataFrame({"rate": (np.arange(60) * 7 % 60) / 1000, "y": np.arange(60) * 7 % 60 + 0.5})
    table.assign(rate=table.rate.map("{:.1%}".format)).to_csv(tmp_path / "t.csv", index=False)
    write_workbook(table, tmp_path / "t.xlsx", rate="0.0%", y='0.0"%"')
    model = train_on_file(tmp_path / training_file, tmp_path / "model")
    expected = vm.predict(model, tmp_path / "t.csv").frame.prediction
    np.testing.assert_allclose(expected, table.y, atol=1)
    np.testing.assert_array_equal(vm.predict(model, tmp_path / "t.xlsx").frame.prediction, expected)
    workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
    workbook.active.delete_rows(5, 58)  # leaves 0.0% and 0.7%, which are below 1 in both units
    workbook.save(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(vm.predict(model, tmp_path / "t.xlsx").frame.prediction, expected[:2])


def make_sales_table(seed, row_count):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "store": np.sort(rng.choice(["007", "012", "NA", "Logroño"], row_count)),
            "week": rng.integers(1, 53, row_count),
            "price": np.where(rng.random(row_count) < 0.2, np.nan, rng.uniform(-9, 5000, row_count).round(2)),
            "discount": rng.uniform(0, 0.5, row_count).round(3),
            "is_open": rng.random(row_count) < 0.5,
            "day": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, row_count), unit="D"),
        }
    )
    effects = [5 * (table.store == "NA"), table.week / 9, table.price.fillna(0) / 900, 9 * table.discount]
    return table.assign(y=sum(effects) + 2 * table.is_open + table.day.dt.month / 3)


@pytest.fixture(scope="module")
def sales_model(shared_store, tmp_path_factory):
    table = make_sales_table(0, 150).set_index(["store", "week"])
    directory = train_on_file(table, tmp_path_factory.mktemp("sales") / "model")
    return directory, pyfunc.load_model(str(directory))


def test_named_index_levels_are_training_columns(sales_model):
    assert vm.load_model(sales_model[0]).schema.names == ["store", "week", "price", "discount", "is_open", "day"]


@settings(max_examples=6)
@given(seed=st.integers(1, 10_000), row_count=st.sampled_from([1, 2, 9, 140]))
def test_predictions_are_equal_in_every_format(sales_model, tmp_path_factory, seed, row_count):
    model, served_model = sales_model
    directory = tmp_path_factory.mktemp("table")
    table = make_sales_table(seed, row_count).drop(columns="y")
    indexed_table = table.set_index(["store", "week"])
    table.to_csv(directory / "t.csv", index=False)
    table.to_parquet(directory / "t.parquet")
    indexed_table.to_parquet(directory / "indexed.parquet")
    indexed_table.to_excel(directory / "indexed.xlsx")
    write_workbook(table, directory / "t.xlsx", price='#,##0.00 "€"', discount="0.0%", day="dd.mm.yyyy", week="00")
    deltalake.write_deltalake(directory / "delta", table)
    expected = vm.load_model(model).predict(table)

    for source in (*directory.iterdir(), table, indexed_table):
        np.testing.assert_array_equal(vm.predict(model, source).frame.prediction, expected, str(source))
    for frame in (table, indexed_table):
        np.testing.assert_array_equal(vm.load_model(model).predict(frame), expected)
        np.testing.assert_array_equal(served_model.predict(frame), expected)
    for content_type, body in {
        "text/csv": table.to_csv(index=False),
        "application/json": f'{{"dataframe_records": {table.to_json(orient="records", date_format="iso")}}}',
    }.items():
        response = scoring_server.invocations(
            body, content_type, served_model, served_model.metadata.get_input_schema()
        )
        np.testing.assert_array_equal(json.loads(response.response)["predictions"], expected, content_type)
