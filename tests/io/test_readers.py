"""Each variant of a file yields the same rows as the clean CSV file, or an error that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from samples import make_classifier, make_labeled_table

import voting_mlflow as vm

TABLE = make_labeled_table(row_count=150).replace({"color": {"teal": "grün"}})
CLEAN_CSV = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN_CSV.splitlines()
COLUMN_TYPES = ["number", "number", "category", "category", "boolean", "date", "category"]


def create_zip_archive(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def format_with_serial_dates(serial_row_count):
    serials = (TABLE.joined - pd.Timestamp("1899-12-30")).dt.days.astype(str)
    return TABLE.assign(joined=serials.where(TABLE.index < serial_row_count, TABLE.joined.astype(str))).to_csv(
        index=False
    )


VARIANTS = {
    "semicolons.csv": TABLE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y").encode("cp1252"),
    "bom.csv": CLEAN_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "titled.csv": f"Customers,,,,,,\nAs of May\n\n{CLEAN_CSV}\n,,,,,,\nSource: made up\n".encode(),
    "trailing.csv": "\n".join([HEADER, *(line + "," for line in LINES)]).encode(),
    "indexed.csv": TABLE.to_csv().encode(),
    "spaced.csv": CLEAN_CSV.replace(",", " , ").encode(),
    "two tables.csv": "\n".join([HEADER, *LINES[:70], "", "Second region", HEADER, *LINES[70:]]).encode(),
    "units.csv": "\n".join([HEADER, "years,EUR,,,,,", *LINES]).encode(),
    "totals.csv": f"{CLEAN_CSV}Total,7000,,,,,\n".encode(),
    "totals in words.csv": f"{CLEAN_CSV}Total of all regions,{TABLE.age.sum()},,,,,\n".encode(),
    "footnotes.csv": (f"{CLEAN_CSV}\n" + "A note\n" * 9).encode(),
    "marked.csv": TABLE.to_csv(index=False, na_rep="?", float_format="$%.2f", date_format="%b %d, %Y").encode(),
    "american.csv": TABLE.to_csv(index=False, date_format="%m/%d/%Y").upper().replace("GRÜN", "grün").encode(),
    "compressed.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "compressed.csv.bz2": bz2.compress(CLEAN_CSV.encode()),
    "compressed.csv.xz": lzma.compress(CLEAN_CSV.encode()),
    "compressed.csv.zst": pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True),
    "compressed.csv.zip": create_zip_archive(**{"t.csv": CLEAN_CSV, "__MACOSX/._t.csv": "\0"}),
    "aligned.txt": TABLE.to_string(index=False).encode(),
    "few serial dates.csv": format_with_serial_dates(5).encode(),
    "few written dates.csv": format_with_serial_dates(145).encode(),
    "rows.jsonl": TABLE.to_json(orient="records", lines=True, date_format="iso").encode(),
    "table.parquet": TABLE.to_parquet(),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files") / "model"
    vm.save_model(make_classifier().fit(TABLE.drop(columns="churn"), TABLE.churn), directory)
    return directory


def assert_equivalent_to_clean_file(path, model, **options):
    inspection = vm.inspect(path, "Churn", **options)
    assert (inspection.rows, inspection.task) == (len(TABLE), "binary")
    assert [column["kind"] for column in inspection.columns if column["kind"] != "ignored"] == COLUMN_TYPES
    vm.predict(model, path, path.with_name("out.parquet"), output="proba", **options)
    np.testing.assert_array_equal(
        pd.read_parquet(path.with_name("out.parquet")), vm.load_model(model).predict_proba(TABLE)
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_file_variant_is_equivalent_to_clean_file(name, model, tmp_path):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert_equivalent_to_clean_file(tmp_path / name, model)


def test_parquet_directory_is_read_with_partition_columns(model, tmp_path):
    TABLE.reset_index().to_parquet(tmp_path / "t", partition_cols=["branch", "member"])
    (tmp_path / "t/_SUCCESS").touch()
    assert vm.inspect(tmp_path / "t", "churn").rows == len(TABLE)
    predictions = vm.predict(model, tmp_path / "t", output="proba", keep="index,branch").frame.sort_values("index")
    assert predictions.branch.tolist() == TABLE.branch.tolist()
    np.testing.assert_array_equal(predictions[["no", "yes"]], vm.load_model(model).predict_proba(TABLE))
    with pytest.raises(vm.InputError, match="is inside the input directory"):
        vm.predict(model, tmp_path / "t", tmp_path / "t/out.parquet")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "Łódź żółty"),
        ("cp1251", "Москва жёлтый"),
        ("cp1252", "Besançon €5"),
        ("gb18030", "北京 上海"),
        ("utf-8", "Łódź é"),
    ],
)
def test_encoding_is_detected_when_non_ascii_text_starts_late(model, tmp_path, encoding, words):
    table = TABLE.replace("grün", "teal").assign(word=["plain " * 400] * 110 + words.split() * 20)
    table.to_csv(tmp_path / "t.csv", index=False, encoding=encoding)
    result = vm.predict(model, tmp_path / "t.csv", keep="word")
    assert result.frame.word.tolist() == table.word.tolist()
    assert any("--encoding" in note for note in result.notes) == (encoding != "utf-8")


def test_encoding_option_overrides_detection(model, tmp_path):
    TABLE.to_csv(tmp_path / "t.csv", index=False, encoding="cp850")
    assert vm.predict(model, tmp_path / "t.csv", keep="color", encoding="cp850").frame.color.equals(TABLE.color)
    for encoding, message in (
        ("utf-8", "cannot be decoded with a single encoding"),
        ("rot13", "Unknown encoding"),
        ("x", "Unknown encoding"),
    ):
        with pytest.raises(vm.InputError, match=message):
            vm.inspect(tmp_path / "t.csv", encoding=encoding)


@given(texts=st.lists(st.text('ab ,"\n;', max_size=12).map("x{}".format), min_size=1, max_size=8))
@example(texts=["x;\n;\n;"])
@example(texts=["x;\n;a"])
def test_quoted_fields_round_trip(model, tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    table = TABLE[:20].assign(text=(texts * 20)[:20])
    table.to_csv(path, index=False)
    assert vm.predict(model, path, keep="text").frame.text.tolist() == table.text.tolist()


def test_field_length_limit_does_not_apply_to_lines(tmp_path):
    (tmp_path / "t.csv").write_text(f"a,b,c\n{'x' * 510_000},{'y' * 510_000},1\nu,v,2\n")
    assert vm.inspect(tmp_path / "t.csv").rows == 2


def test_json_key_missing_from_first_chunk_is_read_as_missing(model, tmp_path):
    record_prefix = '{"age":30,"color":"red","branch":"007","member":true,"joined":"2021-01-01"'
    (tmp_path / "t.jsonl").write_text(f"{record_prefix}}}\n" * 100_000 + f'{record_prefix},"income":90}}\n')
    predictions = vm.predict(model, tmp_path / "t.jsonl", output="proba").frame
    expected = [json.loads(record_prefix + "}") | {"income": income} for income in (None, 90)]
    np.testing.assert_array_equal(predictions.iloc[[0, -1]], vm.load_model(model).predict_proba(expected))


def test_parquet_bomb_and_sparse_sheet_are_rejected(tmp_path):
    repeated_strings = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 600_000])
    pyarrow.parquet.write_table(pa.table({"a": repeated_strings}), tmp_path / "t.parquet", store_schema=False)
    with pytest.raises(vm.InputError, match="exceeds the limit"):
        vm.inspect(tmp_path / "t.parquet")
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "a"
    workbook.active["Z1048576"] = "stray"
    workbook.create_sheet("Data").append(["a", "b"])
    workbook["Data"].append([1, 2])
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(vm.InputError, match="extends to 'Z1048576'"):
        vm.inspect(tmp_path / "t.xlsx")
    assert vm.inspect(tmp_path / "t.xlsx", sheet="Data").rows == 1


def test_excel_sheet_is_detected_and_unknown_sheet_is_rejected(model, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        pd.DataFrame({"about": ["notes"]}).to_excel(workbook, sheet_name="Read me")
        TABLE.to_excel(workbook, sheet_name="Data", startrow=2, index=False)
    assert_equivalent_to_clean_file(tmp_path / "book.xlsx", model)
    with pytest.raises(vm.InputError, match="Did you mean 'Data'"):
        vm.inspect(tmp_path / "book.xlsx", sheet="Dat")


@pytest.mark.parametrize(
    ("content", "message", "corrective_options"),
    [
        ("\n".join(LINES), "no header", {"header": False}),
        ("when,n\n01/02/2024,1\n03/04/2024,2\n", "day first or month first", {"date_order": "dmy"}),
        ("a;b\n1,234;x\n5,678;y\n", "decimal or a thousands separator", {"decimal": ","}),
        (
            "a,b\n" + "".join(f"{index},x\n" for index in range(40)) + "12 kg,y\n",
            "'a', row 41: '12 kg'",
            {"kinds": "a=category"},
        ),
        ("a,b\n1,x\n2,y,z\n3,w\n4,v\n", "Line 3 has 3 fields", None),
        ("a,b,c\n1,x,2\n3,w,4\n5,v", "Line 4 has 2 fields", None),
        ('a,b\n1,x\n2,"y\n3,z\n', "never closed", None),
        ('a,b,c\n1,"Great,2\n2,y,3\n3,a 12" disc,4\n4,z,5\n', "Line 2 opens a quote", None),
        ("d,n\n" + "".join(f"23/01/{day:02},1\n" for day in range(1, 29)), "year first", {"date_order": "ymd"}),
        ("a,b,c\n" + "1,x,2\n" * 9 + "3;y;4\n" * 2, "Line 11 has 1 fields", None),
        ("a,b,c\n" + "x,1,2\n" * 9 + "y 3 4\n" * 6, "Line 11 has 1 fields", None),
        ("", "empty", None),
        ("a,b\n", "no rows", None),
        ("\0\1\2" * 51, "not text", None),
        ("a,b\n1," + "x" * 1_100_000, "Line 2 has a field above the limit", None),
        ("a,b\n" + "1,y\n" * 5000 + "1," + "x" * 1_100_000, "Line 5002 has a field above the limit", None),
        ("a,b\n" + "-1.250,x\n" * 50 + '"0,5",y\n', "'0,5' has a decimal comma", {"decimal": ","}),
        (",".join(map("c{}".format, range(20_001))) + "\n" + "1," * 20_000 + "1", "limit of 20,000", None),
    ],
    ids=range(18),
)
def test_ambiguous_or_malformed_file_raises_error_naming_the_cause(content, message, corrective_options, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(vm.InputError, match=message):
        vm.inspect(tmp_path / "t.csv")
    assert corrective_options is None or vm.inspect(tmp_path / "t.csv", **corrective_options).rows > 1


def test_rows_resembling_units_or_totals_are_kept_and_footnotes_are_noted(tmp_path):
    rows = "".join(f"film {index},{index % 7},{['yes', 'no'][index % 2]}\n" for index in range(60))
    (tmp_path / "t.csv").write_text(f"title,stars,seen\nUp,unknown,yes\n{rows}Cut sho\n")
    (tmp_path / "u.csv").write_text("title,stars\n" + re.sub(",(yes|no)", "", rows) + "Total Recall,9\n")
    assert [vm.inspect(tmp_path / name).rows for name in ("t.csv", "u.csv")] == [61, 61]
    assert "'Cut sho'" in vm.inspect(tmp_path / "t.csv").notes[0]


def test_file_exceeding_decompression_or_memory_limit_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(b"0,0\n" * 2**22) * 20)
    with pytest.raises(vm.InputError, match="exceeds the limit"):
        vm.inspect(tmp_path / "bomb.csv.gz")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(vm.InputError, match="GB of memory"):
        vm.inspect(tmp_path / "huge.csv")


@settings(max_examples=120)
@given(
    edits=st.lists(
        st.tuples(
            st.integers(0, 600), st.integers(0, 30), st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b";"])
        ),
        max_size=4,
    )
)
def test_corrupt_file_is_read_or_raises_one_line_error(edits, tmp_path_factory):
    content = CLEAN_CSV.encode()[:700].rpartition(b"\n")[0]
    for start, length, inserted in edits:
        content = content[:start] + inserted + content[start + length :]
    path = tmp_path_factory.getbasetemp() / "mangled.csv"
    path.write_bytes(content)
    try:
        assert vm.inspect(path, "churn").rows > 0
    except vm.InputError as error:
        assert "\n" not in str(error)


def test_predict_preserves_row_order_and_keeps_previous_output_on_error(model, tmp_path):
    large_table = TABLE.sample(210_000, replace=True, random_state=0).assign(
        id=[f"{index:07}" for index in range(210_000)]
    )
    large_table.to_csv(tmp_path / "big.csv", index=False)
    assert vm.predict(model, tmp_path / "big.csv", tmp_path / "out.csv", keep="id").rows == len(large_table)
    output_table = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert (output_table.id.tolist(), output_table.prediction.tolist()) == (
        large_table.id.tolist(),
        vm.load_model(model).predict(large_table).tolist(),
    )
    with (tmp_path / "big.csv").open("a") as file:
        file.write("old,1,red,007,True,2020-01-01,no,x\n")
    with pytest.raises(vm.InputError, match="'age', row 210001"):
        vm.predict(model, tmp_path / "big.csv", tmp_path / "out.csv")
    with pytest.raises(vm.InputError, match="is the input file"):
        vm.predict(model, tmp_path / "big.csv", tmp_path / "big.csv")
    assert pd.read_csv(tmp_path / "out.csv", dtype=str).equals(output_table)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big.csv", "out.csv"]


def test_formulas_are_escaped_in_csv_but_not_in_json_lines(model, tmp_path):
    rows = TABLE[:7].assign(note=["=1+1", "-5", "+44 20", "+B2*C2", "-A1", "-", "-1e-3"])
    for name in ("out.csv", "out.jsonl"):
        vm.predict(model, rows, tmp_path / name, keep="note")
    assert pd.read_csv(tmp_path / "out.csv").note.tolist() == [
        "'=1+1",
        "-5",
        "+44 20",
        "'+B2*C2",
        "'-A1",
        "-",
        "-1e-3",
    ]
    assert pd.read_json(tmp_path / "out.jsonl", lines=True).note[0] == "=1+1"


def test_predict_rejects_ambiguous_number_formats(tmp_path):
    rows = pd.DataFrame({"rate": [f"{index}%" for index in range(40)], "size": [f"{index},5" for index in range(40)]})
    vm.save_model(make_classifier().fit(rows, np.arange(40) > 20), tmp_path / "model")
    for text, message in (
        ('rate,size\n5%,"1,250"\n', "thousands separator"),
        ("rate,size\n0.12,3\n", "trained on percentages"),
    ):
        (tmp_path / "new.csv").write_text(text)
        with pytest.raises(vm.InputError, match=message):
            vm.predict(tmp_path / "model", tmp_path / "new.csv", tmp_path / "out.csv")
