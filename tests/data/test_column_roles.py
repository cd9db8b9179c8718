"""The time column and the exposure column."""

import numpy as np
import pandas as pd
import pytest

import voting_mlflow as vm


def make_sales_table(store_count=1, day_count=120):
    dates = np.tile(pd.date_range("2024-01-01", periods=day_count), store_count)
    noise = np.random.default_rng(0).normal(size=(2, len(dates)))
    return pd.DataFrame({"day": dates, "x": noise[0], "years": np.abs(noise[0]) + 0.1, "y": noise[1]})


def is_time_order_detected(table, **options):
    return any("'day'" in note and "--time-column none" in note for note in vm.inspect(table, "y", **options).notes)


@pytest.mark.parametrize(
    "table",
    [
        make_sales_table(),
        make_sales_table()[::-1],
        make_sales_table(8, 15),
        make_sales_table(20, 12).sort_values("day"),
    ],
)
def test_time_column_is_detected_in_ordered_rows_unless_disabled(table):
    assert is_time_order_detected(table)
    assert not is_time_order_detected(table, time_column="none")
    assert not any(is_time_order_detected(table.sample(frac=1, random_state=seed)) for seed in range(3))


def test_time_column_is_not_detected_for_few_rows_few_dates_or_times_of_day():
    times_of_day = [f"{index // 6:02}:{index % 6}0" for index in range(120)]
    for table in (
        make_sales_table(1, 30),
        make_sales_table(40, 3).sort_values("day"),
        make_sales_table().assign(day=times_of_day),
    ):
        assert not is_time_order_detected(table)


def test_column_named_none_can_be_the_time_column():
    with pytest.raises(vm.InputError, match="time column 'None' must contain dates"):
        vm.inspect(make_sales_table().assign(**{"None": ["a", "b"] * 60}), "y", time_column="none")


def test_zero_exposure_is_dropped_and_invalid_exposure_is_rejected():
    table = make_sales_table().assign(years=1.0)
    assert vm.inspect(table, "y", exposure_column="YEARS").columns[2]["kind"] == "number"
    table.loc[3, "years"] = 0
    assert "Dropped 1 rows with an exposure of zero." in vm.inspect(table, "y", exposure_column="years").notes
    for invalid_exposure in (-1, np.nan, np.inf):
        table.loc[6, "years"] = invalid_exposure
        with pytest.raises(vm.InputError, match=r"exposure 'years' .* row 7"):
            vm.inspect(table, "y", exposure_column="years")
