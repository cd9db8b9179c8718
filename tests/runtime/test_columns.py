"""Parsing and formatting of the raw values of one column."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from voting_mlflow import InputError
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.explanations import format_numeric_value


@pytest.mark.parametrize(
    ("raw_value", "decimal_separator", "expected"),
    [
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1 234,5 €", ",", 1234.5),
        ("1'234", ".", 1234),
        ("12,34,567", ".", 1234567),
        ("-$3.50", ".", -3.5),
        ("($3.50)", ".", -3.5),
        ("−2e3", ".", -2000),
        ("12.5 %", ".", 12.5),
        ("1.5", ",", 1.5),
    ],
)
def test_parse_value_accepts_locale_and_currency_formats(raw_value, decimal_separator, expected):
    assert Column("x", "number", decimal_separator, is_percentage=True).parse_value(raw_value) == expected


@pytest.mark.parametrize("raw_value", ["12,5", "1_000", "12 kg", "1.2.3", "5%", [1]])
def test_parse_value_in_row_rejects_invalid_number(raw_value):
    with pytest.raises(InputError, match="Column 'x', row 4"):
        Column("x", "number").parse_value_in_row(raw_value, 3)


@pytest.mark.parametrize(
    "raw_value",
    [
        "2024-03-01T14:30:00",
        "2024-03-01 16:30+02:00",
        "01.03.2024 14:30",
        "1/3/24 2:30 PM",
        "1 Mar 2024 14:30",
        1709303400000,
    ],
)
def test_parse_value_accepts_equivalent_datetime_formats(raw_value):
    assert Column("x", "date", date_order="dmy").parse_value(raw_value) == pd.Timestamp("2024-03-01 14:30").timestamp()


def test_parse_value_in_row_rejects_ambiguous_date_order():
    with pytest.raises(InputError, match="day first or month first"):
        Column("x", "date").parse_value_in_row("01/02/2024", 0)


RAW_VALUES = (
    st.text("0123456789.,-+eE %$/:TZ", max_size=12)
    | st.text(max_size=6)
    | st.datetimes().map(str)
    | st.floats().map(repr)
)


@settings(max_examples=400)
@given(
    raw_value=RAW_VALUES,
    column_type=st.sampled_from(["number", "date", "boolean"]),
    decimal_separator=st.sampled_from(".,"),
)
def test_vectorized_parsing_matches_scalar_parsing(raw_value, column_type, decimal_separator):
    column = Column("x", column_type, decimal_separator)

    def get_outcome(parse):
        try:
            number = parse()
        except InputError:
            return "rejected"
        return "missing" if math.isnan(number) else np.float64(number)

    assert get_outcome(lambda: column.parse_numeric(pd.Series([raw_value], dtype="str"))[0]) == get_outcome(
        lambda: column.parse_value_in_row(raw_value, 0)
    )


@pytest.mark.parametrize(
    ("raw_value", "expected"),
    [
        ("15-Mar-72", "1972-03-15"),
        ("15-Mar-68", "2068-03-15"),
        ("Fri Jan 05 2024 10:00:00 GMT+0100", "2024-01-05 09:00"),
        ("Jan 5 2024 10:00 EST", "2024-01-05 10:00"),
        ("190512000000", "1976-01-15"),
    ],
)
def test_date_parsing_is_independent_of_current_year_and_local_timezone(raw_value, expected):
    assert Column("x", "date").parse_value(raw_value) == pd.Timestamp(expected).timestamp()


def test_parse_value_in_row_rejects_ambiguous_compact_datetime():
    with pytest.raises(InputError, match="or milliseconds"):
        Column("x", "date").parse_value_in_row("202401051030", 0)


@pytest.mark.parametrize("raw_value", ["19:00:00", "2024-01-31", "2024-01-31 19:00:00"])
def test_format_numeric_value_round_trips_dates_and_times(raw_value):
    column = Column("x", "date")
    assert format_numeric_value(column, column.parse_value(raw_value)) == raw_value
