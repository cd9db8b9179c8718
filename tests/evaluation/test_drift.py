"""Column drift: its direction, and its distinction from seasonal variation."""

import json

import numpy as np
import pandas as pd
import pytest

from voting_mlflow.evaluation import drift
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.schema import Schema

COLUMN_TYPES = {"holiday": "boolean", "temperature": "number", "size": "number", "region": "category"}
SCHEMA = Schema(tuple(Column(*item) for item in COLUMN_TYPES.items()), tuple(COLUMN_TYPES))


def make_weekly_table(weeks):
    rng = np.random.default_rng(weeks[0])
    week = np.repeat(weeks, 150)
    return pd.DataFrame(
        {
            "week": week.astype(float),
            "holiday": week % 13 == 0,
            "temperature": 10 * np.sin(week * 2 * np.pi / 52) + rng.normal(size=len(week)),
            "size": rng.normal(size=len(week)),
            "region": rng.choice(["north", "south", "west"], len(week)),
        }
    )


@pytest.fixture(scope="module")
def profiles():
    table = make_weekly_table(range(104))
    rows = SCHEMA.parse_rows(table)
    profiles = drift.add_window_envelopes(drift.build_column_profiles(SCHEMA, rows), SCHEMA, rows, table.week.values)
    return json.loads(json.dumps(profiles))


def find_drift_directions(profiles, table):
    drift_table = drift.compute_column_drift(profiles, SCHEMA, SCHEMA.parse_rows(table), np.ptp(table.week))
    return {row["column"]: row["direction"] for row in drift_table if row["drifted"]}


@pytest.mark.parametrize("week_count", [1, 4, 13])
def test_seasonal_variation_is_not_drift(profiles, week_count):
    for start in range(104, 156, week_count):
        assert find_drift_directions(profiles, make_weekly_table(range(start, start + week_count))) == {}


def test_column_that_is_independent_of_time_has_no_envelope():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(10_000, 10))).add_prefix("x")
    schema = Schema(tuple(Column(name, "number") for name in table), tuple(table))
    rows = schema.parse_rows(table)
    profiles = drift.build_column_profiles(schema, rows)
    assert drift.add_window_envelopes(profiles, schema, rows, np.arange(10_000.0)) == profiles


def test_constant_calendar_column_is_drift_over_long_period(profiles):
    table = make_weekly_table(range(104, 156)).assign(holiday=True)
    assert find_drift_directions(profiles, table) == {"holiday": "more often true"}


@pytest.mark.parametrize(
    ("name", "transform", "expected_direction"),
    [
        ("temperature", lambda values: values + 10, "higher"),
        ("temperature", lambda values: values * np.nan, "more often missing"),
        ("size", lambda values: values - 1, "lower"),
        ("size", lambda values: values * 4, "more spread out"),
        ("region", lambda values: values.replace("north", "west"), "more 'west'"),
        ("region", lambda values: values.str.replace("north", "east"), "more rare or new values"),
    ],
)
def test_shift_within_one_week_is_detected_with_direction(profiles, name, transform, expected_direction):
    table = make_weekly_table([117])
    assert find_drift_directions(profiles, table.assign(**{name: transform(table[name])})) == {name: expected_direction}
