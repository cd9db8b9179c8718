"""Numeric dates, centuries, offsets, durations, tokens, sentinels and long codes, through training and prediction."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model as load_pyfunc
from samples import make_regressor, train_model

import voting_mlflow as vm
from voting_mlflow.commands.inputs import load_table
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.target import encode_target
from voting_mlflow.options import resolve_options
from voting_mlflow.runtime.columns import Column

ROW_COUNT = 200
NOISE = np.random.default_rng(0).normal(size=ROW_COUNT)
MEASUREMENTS = np.random.default_rng(1).uniform(15, 60, ROW_COUNT).round(2)
DAYS = pd.date_range("2020-06-18", periods=ROW_COUNT, unit="s")
EPOCH_SECONDS = DAYS.astype("int64")


def build_test_dataset(columns, **arguments):
    options = resolve_options("train", {"data": pd.DataFrame({"y": NOISE} | columns), "target": "y", **arguments})
    table, context = load_table(options)
    return build_dataset(table, options, context)[0]


def fit_linear_model(columns, y, **options):
    return make_regressor(["linear"], **options).fit(pd.DataFrame(columns), y).ensemble_


@pytest.mark.parametrize("dtype", [None, "str"])
@pytest.mark.parametrize(
    "numbers",
    [
        EPOCH_SECONDS // 86_400 + 25_569,
        EPOCH_SECONDS,
        EPOCH_SECONDS.astype(float),
        EPOCH_SECONDS * 10**3,
        EPOCH_SECONDS * 10**6,
        EPOCH_SECONDS * 10**9,
        DAYS.strftime("%Y%m%d").astype(int),
        DAYS.strftime("%Y%m%d%H%M").astype(int),
        DAYS.strftime("%Y%m%d%H%M%S").astype(int),
    ],
)
def test_numeric_dates_equal_iso_dates(numbers, dtype):
    for name, options in {"order_date": {}, "createdAt": {}, "t": {"time_column": "t"}}.items():
        dataset = build_test_dataset({name: pd.Series(numbers, dtype=dtype)}, **options)
        assert dataset.time_column == name
        assert dataset.schema.columns[0].column_type == "date"
        np.testing.assert_array_equal(dataset.times, EPOCH_SECONDS)
        for value in (numbers[0], "2020-06-18", EPOCH_SECONDS[0] * 1000):
            assert dataset.schema.parse_rows({name: value}).numbers.item() == EPOCH_SECONDS[0]


@pytest.mark.parametrize("name", ["salary", "sales_to_date", "revenue_per_day", "response_time", "candidates"])
def test_amounts_in_the_serial_date_range_are_inferred_as_numbers(name):
    assert build_test_dataset({name: 44_000 + np.arange(ROW_COUNT)}).schema.columns[0].column_type == "number"


@pytest.mark.parametrize("minutes", [range(35, 75), range(15, 25), [*range(15, 24), 62]])
def test_race_times_are_minutes_and_seconds(minutes):
    seconds = np.resize(minutes, ROW_COUNT) * 60 + np.arange(ROW_COUNT) % 59
    seconds[0] = 3730
    texts = [f"{value // 3600}:{value // 60 % 60:02}:{value % 60:02}".removeprefix("0:") for value in seconds]
    dataset = build_test_dataset({"finish": texts})
    np.testing.assert_array_equal(dataset.rows.numbers[:, 0], seconds)
    assert dataset.schema.parse_rows({"finish": "43:25.5"}).numbers.item() == 2605.5


def test_two_field_times_among_three_field_times_are_hours_and_minutes():
    for texts, expected in ((["09:30", "14:15:20"], 34_200), (["36:00", "40:30:00", "28:15"], 129_600)):
        assert build_test_dataset({"shift": np.resize(texts, ROW_COUNT)}).rows.numbers[0, 0] == expected


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%d-%b-%y"])
@pytest.mark.parametrize(
    ("name", "first_offset", "last_offset"),
    [("born", -97, -62), ("start", -87, -22), ("start", -7, 8), ("maturity", -5, 45)],
)
def test_century_is_chosen_from_the_whole_column(name, first_offset, last_offset, date_format):
    year = date.today().year
    dates = pd.date_range(f"{year + first_offset}-03-25", f"{year + last_offset}-03-25", ROW_COUNT).floor("D")
    dataset = build_test_dataset({name: dates.strftime(date_format)})
    np.testing.assert_array_equal(dataset.rows.numbers[:, 0], dates.as_unit("s").astype("int64"))


def test_two_digit_year_in_a_request_follows_the_training_dates():
    schema = build_test_dataset({"born": pd.date_range("1940", "2000", ROW_COUNT).floor("D")}).schema
    assert schema.parse_rows({"born": "25-Mar-55"}).numbers.item() == pd.Timestamp("1955-03-25").timestamp()


def test_ambiguous_century_is_rejected():
    dates = pd.date_range(str(date.today().year - 3), periods=ROW_COUNT, freq="60D")
    with pytest.raises(vm.InputError, match=r"'start'.* could be 19\d\d or 20\d\d"):
        build_test_dataset({"start": dates.strftime("%m/%d/%y")})


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("row_count", [1, 200])
def test_times_with_and_without_an_offset_are_local(as_text, row_count):
    times = pd.Series(pd.date_range("2024-03-01", periods=ROW_COUNT, freq="7h", tz="Asia/Tokyo"))
    dataset = build_test_dataset({"at": times.map(pd.Timestamp.isoformat) if as_text else times})
    np.testing.assert_array_equal(dataset.rows.numbers[:, 0] % 86_400 // 3600, times.dt.hour)
    instant = pd.Timestamp("2024-03-05 06:00", tz="UTC")
    for value in ("2024-03-05 15:00:00", "2024-03-05T15:00:00+09:00", "2024-03-05T06:00Z", instant, 1709618400000):
        numbers = dataset.schema.parse_rows(pd.DataFrame({"at": [value] * row_count})).numbers
        assert set(numbers.ravel()) == {pd.Timestamp("2024-03-05 15:00").timestamp()}
    utc_seconds = Column("at", "date").parse_numeric(
        dataset.schema.to_frame(dataset.rows)["at"]
    )  # as a format 2 model reads it
    np.testing.assert_array_equal(utc_seconds, times.map(pd.Timestamp.timestamp))


def test_utc_time_is_rejected_after_training_on_several_offsets():
    times = pd.Series(pd.date_range("2024-01-01 15:00", periods=ROW_COUNT, tz="Europe/Warsaw"))
    dataset = build_test_dataset({"at": times.map(pd.Timestamp.isoformat)})
    assert set(dataset.rows.numbers[:, 0] % 86_400) == {15 * 3600}
    with pytest.raises(vm.InputError, match="is in UTC"):
        dataset.schema.parse_rows({"at": "2024-03-05T14:00Z"})


def test_epoch_milliseconds_near_1970_are_dates():
    schema = build_test_dataset({"born": pd.date_range("1940", "2000", ROW_COUNT).floor("D")}).schema
    dates = pd.DataFrame(
        {"born": pd.to_datetime(["1970-03-01", "1970-01-01", "1970-01-02", "1969-12-20", "1972-05-01"])}
    )
    milliseconds = dates.born.dt.as_unit("ms").astype("int64")
    np.testing.assert_array_equal(schema.parse_rows({"born": milliseconds}).numbers, schema.parse_rows(dates).numbers)
    with pytest.raises(vm.InputError, match="not a date"):
        build_test_dataset({"day": DAYS}).schema.parse_rows({"day": 1_728_000_000})


def test_frequent_tokens_among_numbers_are_features(tmp_path):
    token_index = np.arange(ROW_COUNT) % 8
    conditions = [token_index == 0, token_index == 1, token_index == 2]
    texts = np.select(conditions, ["unknown", "<15", ""], MEASUREMENTS.astype(str))
    y = np.select(conditions, [100, -50, 0], MEASUREMENTS)
    vm.save_model(make_regressor(["linear"]).fit(pd.DataFrame({"level": texts}), y), tmp_path / "model")
    model = vm.load_model(tmp_path / "model")
    assert model.schema.columns[0].column_type == "number"
    predictions = model.predict({"level": ["Unknown", "< 15", None, 33.333, "<20"]})
    assert predictions == pytest.approx([100, -50, 0, 33.333, 20], abs=3)
    assert model.schema.to_frame(model.schema.parse_rows({"level": ["unknown", "<15", 20]})).level.tolist() == [
        "unknown",
        "<15",
        20,
    ]


def test_frequent_word_among_dates_is_missing():
    dataset = build_test_dataset({"closed": np.where(np.arange(ROW_COUNT) % 4, DAYS.strftime("%Y-%m-%d"), "open")})
    assert np.isnan(dataset.rows.numbers).sum() == ROW_COUNT / 4


@pytest.mark.parametrize("labels", [["Damaged", "Found", "Missing"], ["NA", "no", "yes"], ["Missing", "None"]])
def test_target_word_is_a_class_unless_declared_missing(labels):
    y = np.resize([*labels, ""], ROW_COUNT)
    dataset = build_test_dataset({"x": NOISE, "y": y})
    assert dataset.target.classes == tuple(labels)
    assert len(dataset) == np.count_nonzero(y != "")
    if len(labels) > 2:
        assert build_test_dataset({"x": NOISE, "y": y}, missing=labels[0]).target.classes == tuple(labels[1:])


@pytest.mark.parametrize("sentinel", [-200, -999, -99.9, -1, 999, 9999, 365243])
def test_sentinel_in_the_target_is_rejected(sentinel):
    columns = {"x": NOISE, "y": np.where(np.arange(ROW_COUNT) % 10, MEASUREMENTS, sentinel)}
    with pytest.raises(vm.InputError, match=f"'y' is {sentinel} in 20 rows.* --missing={sentinel}"):
        build_test_dataset(columns)
    assert len(build_test_dataset(columns, missing=str(sentinel))) == 180
    assert len(build_test_dataset(columns, missing="nan")) == 200


@pytest.mark.parametrize("sentinels", [[-200], [9999], [-999, -998], [-99, 999]])
def test_sentinel_in_a_feature_is_missing(sentinels):
    is_sentinel = np.arange(ROW_COUNT) % 5 == 0
    model = fit_linear_model({"x": np.where(is_sentinel, np.resize(sentinels, ROW_COUNT), MEASUREMENTS)}, MEASUREMENTS)
    expected = fit_linear_model({"x": np.where(is_sentinel, np.nan, MEASUREMENTS)}, MEASUREMENTS)
    np.testing.assert_array_equal(model.predict({"x": [20, sentinels[0]]}), expected.predict({"x": [20, None]}))


@pytest.mark.parametrize(
    "values",
    [
        np.arange(-100, 100),
        np.arange(ROW_COUNT) % 100,
        np.arange(ROW_COUNT) % 30 - 1,
        np.resize([9, 19, 49, 99, 199, 499, 999], ROW_COUNT),
        np.where(NOISE > 0, 0, 1000 + MEASUREMENTS),
        np.exp(3 * NOISE).round(),
    ],
)
def test_ordinary_extremes_are_not_sentinels(values):
    dataset = build_test_dataset({"x": values, "y": values})
    np.testing.assert_array_equal(dataset.rows.numbers[:, 0], values)


def test_long_code_that_lost_digits_is_rejected(tmp_path):
    codes = 12345678901234567 + np.arange(ROW_COUNT) % 4
    vm.save_model(
        make_regressor(["linear"]).fit(pd.DataFrame({"acct": codes}), codes % 4 * 10 + NOISE), tmp_path / "model"
    )
    model = vm.load_model(tmp_path / "model")
    records = json.loads('[{"acct": 12345678901234569}, {"acct": null}]')
    assert model.predict(records)[0] == model.predict(records[:1])[0] == pytest.approx(10, abs=1)
    with pytest.raises(MlflowException, match=r"'acct', row 1.* lost digits"):
        load_pyfunc(tmp_path / "model").predict(pd.DataFrame(records))
    with pytest.raises(vm.InputError, match="lost digits"):
        model.predict({"acct": "1.23457E+16"})


def test_sentinel_in_the_target_of_new_rows_is_rejected():
    target = build_test_dataset({"x": NOISE, "y": MEASUREMENTS}).target
    with pytest.raises(vm.InputError, match="'y' is -200 in 20 rows"):
        encode_target(target, pd.Series(np.where(np.arange(ROW_COUNT) % 10, MEASUREMENTS, -200)))


def test_trained_members_keep_their_raw_numbers_and_time_zone():
    times = pd.Series(DAYS + pd.Timedelta(hours=15)).dt.tz_localize("Europe/Warsaw")
    x = np.where(NOISE > 1, -200, MEASUREMENTS)
    table = pd.DataFrame({"date": EPOCH_SECONDS, "x": x, "at": times.map(pd.Timestamp.isoformat), "y": NOISE})
    options = resolve_options("train", {"data": table, "target": "y", "kinds": "at=date"})
    table, context = load_table(options)
    dataset = build_dataset(table, options, context, None, list(table), [Column("at", "date")])[0]
    expected = np.column_stack([EPOCH_SECONDS, x, times.map(pd.Timestamp.timestamp)])
    np.testing.assert_array_equal(dataset.rows.numbers, expected)


def test_binned_target_has_its_intervals_as_classes():
    y = pd.Series(pd.cut(MEASUREMENTS, [0, 30, 45, 100]))
    assert set(build_test_dataset({"x": NOISE, "y": y}).target.classes) == {"(0, 30]", "(30, 45]", "(45, 100]"}


def test_registered_model_reads_tokens_offsets_and_numeric_dates(shared_store):
    hours = np.arange(ROW_COUNT) * 7 % 24
    table = pd.DataFrame(
        {
            "date": 44_000 + np.arange(ROW_COUNT),
            "at": [f"2024-03-{index % 28 + 1:02}T{hour:02}:00:00+09:00" for index, hour in enumerate(hours)],
            "level": np.where(NOISE > 0.5, "unknown", MEASUREMENTS.astype(str)),
            "y": 10 * (hours > 12) + 5 * (NOISE > 0.5) + MEASUREMENTS / 100,
        }
    )
    model = load_pyfunc(train_model(table, "y", ["tree"]).model_uri)
    request = {"date": [44_100, "2020-09-26"], "at": ["2024-03-05 15:00", "2024-03-05T15:00+09:00"], "level": "unknown"}
    assert model.predict(pd.DataFrame(request)) == pytest.approx([15.4, 15.4], abs=1)
