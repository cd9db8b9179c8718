"""`predict` uses the training formats unless a file clearly has others, and writes its output atomically."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
from samples import make_regressor

import voting_mlflow as vm
from voting_mlflow.runtime.ensemble import Ensemble

DAYS = pd.date_range("2024-01-01", periods=90).to_series().sample(frac=1, random_state=0)
ROWS = pd.DataFrame({"x": np.linspace(-2000, 2000, 90).round(2), "day": DAYS.dt.strftime("%m/%d/%Y").tolist()})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scoring") / "model"
    vm.save_model(make_regressor(["linear"]).fit(ROWS, ROWS.x + DAYS.dt.day_of_year.to_numpy()), directory)
    return directory


def predict_csv(model, directory, x, day="2024-01-02", sep=",", **options):
    pd.DataFrame({"x": x, "day": day}).to_csv(directory / "new.csv", index=False, sep=sep)
    return vm.predict(model, directory / "new.csv", **options)


def assert_predictions_match(result, model, x, day="2024-01-02"):
    expected = vm.load_model(model).predict(pd.DataFrame({"x": x, "day": day}))
    np.testing.assert_array_equal(result.frame.prediction, expected)


@pytest.mark.parametrize("typical_value", ["-1.250", "1,250", "1.25"])
def test_outlier_decimal_separator_is_rejected(model, tmp_path, typical_value):
    with pytest.raises(vm.InputError, match="'0,5' has a decimal comma"):
        predict_csv(model, tmp_path, [typical_value] * 50 + ["0,5"])


def test_decimal_separator_change_between_chunks_is_rejected(model, tmp_path):
    with pytest.raises(vm.InputError, match="'0,5' has a decimal comma"):
        predict_csv(model, tmp_path, ["-1.250" + " " * 400] * 11_000 + ["0,5"] * 20_000)


def test_consistent_new_format_is_detected_and_noted(model, tmp_path):
    result = predict_csv(model, tmp_path, ["1.250", "0,5", "3,25"], ["13/01/2024", "02/01/2024", "28/02/2024"], ";")
    assert_predictions_match(result, model, [1250, 0.5, 3.25], ["2024-01-13", "2024-01-02", "2024-02-28"])
    assert [note.split(",")[0] for note in result.notes] == ["Read in the order dmy", "Read with a decimal comma"]
    assert_predictions_match(
        predict_csv(model, tmp_path, ["1.250"] * 50 + ["0,5"], decimal=","), model, [1250] * 50 + [0.5]
    )


def test_outlier_date_order_is_rejected(model, tmp_path):
    days = [f"02/{day:02}/2024" for day in range(1, 13)] * 4 + ["13/01/2024"]
    with pytest.raises(vm.InputError, match="'13/01/2024' is not a date in the order mdy"):
        predict_csv(model, tmp_path, 1, days)


def test_date_column_accepts_serial_numbers(model, tmp_path):
    assert_predictions_match(
        predict_csv(model, tmp_path, 1, [45322, 45323.5]), model, 1, ["2024-01-31", "2024-02-01 12:00"]
    )


def test_predict_without_output_path_preserves_the_index(model):
    rows = ROWS.sample(frac=1, random_state=0)
    result = vm.predict(model, rows, keep="x", output="interval")
    assert (result.out, result.rows, list(result.frame)[-1]) == (None, 90, "upper")
    pd.testing.assert_series_equal(result.frame.x, rows.x)


def test_reasons_in_parquet_equal_returned_reasons(model, tmp_path):
    vm.predict(model, ROWS, tmp_path / "out.parquet", output="reasons", top=1)
    output_table = pd.read_parquet(tmp_path / "out.parquet")
    assert list(output_table) == ["prediction", "reason_1", "value_1", "effect_1"]
    assert output_table.to_dict("list") == vm.load_model(model).predict(ROWS, "reasons", top=1).to_dict("list")


def test_output_path_that_aliases_the_input_is_rejected(model, tmp_path):
    ROWS.to_csv(source := tmp_path / "in.csv", index=False)
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    for data, output_path in (
        (source.as_uri(), source),
        (source, tmp_path / "soft.csv"),
        (source, tmp_path / "hard.csv"),
    ):
        with pytest.raises(vm.InputError, match="is the input file"):
            vm.predict(model, data, output_path)
    assert pd.read_csv(source).equals(ROWS)


def test_replaced_output_file_keeps_its_mode_and_links(model, tmp_path):
    (target_path := tmp_path / "real.csv").touch(0o600)
    (tmp_path / "soft.csv").symlink_to(target_path)
    vm.predict(model, ROWS, tmp_path / "soft.csv")
    assert (tmp_path / "soft.csv").is_symlink() and (
        target_path.stat().st_mode & 0o777,
        len(pd.read_csv(target_path)),
    ) == (0o600, 90)
    (tmp_path / "hard.csv").hardlink_to(target_path)
    vm.predict(model, ROWS[:7], tmp_path / "hard.csv")
    assert len(pd.read_csv(target_path)) == 7


def test_sigterm_removes_the_partial_output(model, tmp_path, monkeypatch):
    def send_sigterm(*_):
        assert len(list(tmp_path.iterdir())) == 1 and callable(signal.getsignal(signal.SIGTERM))
        os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Ensemble, "predict_rows", send_sigterm)
    with pytest.raises(SystemExit):
        vm.predict(model, ROWS, tmp_path / "out.csv")
    assert not list(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_http_url_is_rejected(model):
    for arguments in ((model, "http://127.0.0.1/t.csv"), ("http://127.0.0.1/model", ROWS)):
        with pytest.raises(vm.InputError, match="HTTP URL"):
            vm.predict(*arguments)


def test_first_row_with_missing_value_token_is_not_skipped_as_units(tmp_path):
    table = pd.DataFrame({"plan": ["gold", "tin"] * 45, "age": ["unknown"] * 2 + [str(age) for age in range(88)]})
    vm.save_model(make_regressor(["linear"]).fit(table, np.arange(90.0)), tmp_path / "model")
    table[1:11].assign(plan=["lead", *table.plan[2:11]]).to_csv(tmp_path / "new.csv", index=False)
    assert vm.predict(tmp_path / "model", tmp_path / "new.csv").rows == 10


def test_carriage_return_in_output_value_is_quoted(model, tmp_path):
    vm.predict(model, ROWS[:2].assign(note=["x\r=1+1", "y"]), tmp_path / "out.csv", keep="note")
    assert pd.read_csv(tmp_path / "out.csv").note.tolist() == ["x\r=1+1", "y"]


@pytest.mark.parametrize("name", ["new.xlsx", "new.parquet"])
def test_kept_integer_ids_with_missing_values_remain_integers(model, tmp_path, name):
    rows = ROWS[:3].assign(id=pd.array([1001, None, 1003], "Int32"))
    (rows.to_excel if name.endswith("xlsx") else rows.to_parquet)(tmp_path / name, index=False)
    vm.predict(model, tmp_path / name, tmp_path / "out.csv", keep="id,ID")
    assert pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False).id.tolist() == ["1001", "", "1003"]


def test_infinity_is_written_as_null_in_json_lines(model, tmp_path):
    vm.predict(model, ROWS[:1].assign(ratio=np.inf), tmp_path / "out.jsonl", keep="ratio")
    assert (tmp_path / "out.jsonl").read_text().startswith('{"ratio": null')
