"""Slices, operating points, decile tables and column profiles, on synthetic predictions."""

from dataclasses import asdict, replace
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.ensemble.selection import MemberSelection
from voting_mlflow.evaluation.drift import build_column_profiles
from voting_mlflow.evaluation.operating_point import OperatingPoint, build_decision_tables
from voting_mlflow.evaluation.scores import ScoredSplit
from voting_mlflow.evaluation.slices import SliceAssignment, SliceSample, build_slice_report
from voting_mlflow.metrics.scoring import METRICS, GroundTruth
from voting_mlflow.report.terminal import print_result
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.schema import Schema
from voting_mlflow.runtime.voting import Vote


def make_scored_split(y, predictions, *, classes=("no", "yes"), positive=1, groups=None, **vote_options):
    metric = METRICS["roc_auc" if classes else "rmse"]
    truth = GroundTruth(Target(Column("y", "number"), classes, metric.name, positive), np.asarray(y), np.ones(len(y)))
    member_scores = np.column_stack([1 - predictions, predictions] if classes else [predictions])
    selections = {"ensemble": MemberSelection([0], Vote("soft", np.ones(1), **vote_options))}
    return ScoredSplit("eval", metric, truth, groups, np.zeros((len(y), 1), np.float32), [member_scores], selections)


@pytest.mark.parametrize("group_size", [1, 10])
def test_slice_report_finds_true_gap_and_controls_false_positives(group_size):
    """The rows of a group are duplicates, so permuting single rows would give false positives."""

    def find_gaps(seed, bias):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(200), group_size)
        probabilities = rng.beta(1, 2, 200)
        codes_by_column = rng.choice(2, (2, 200), p=[0.7, 0.3])
        y = (rng.random(200) < probabilities)[groups].astype(int)
        split = make_scored_split(y, np.clip(probabilities + bias * codes_by_column[0], 0, 1)[groups], groups=groups)
        assignments = [
            SliceAssignment(name, ["a", "b"], codes[groups]) for name, codes in zip("uv", codes_by_column, strict=True)
        ]
        return build_slice_report(replace(SliceSample.from_scored_split(split), metric=None), assignments, seed).gaps

    assert sum(bool(find_gaps(seed, 0)) for seed in range(40)) <= 2
    assert find_gaps(0, 0.3)[0].startswith("By u, the selection rate is")


def test_slice_score_matches_scikit_learn():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 400)
    codes = np.arange(400) % 2
    probabilities = np.where(codes, 0.5 * y, 0.25) + rng.random(400) / 2.1
    report = build_slice_report(
        SliceSample.from_scored_split(make_scored_split(y, probabilities)),
        [SliceAssignment("side", ["a", "b"], codes)],
        0,
    )
    assert [row["score"] for row in report.table] == pytest.approx([roc_auc_score(y[::2], probabilities[::2]), 1])
    assert report.gaps[0].startswith("By side, the roc_auc is")


def test_costs_and_lift_refer_to_positive_class():
    positive_probabilities = np.arange(99.5, 0, -1) / 100
    y = np.where(np.isin(np.arange(100), [*range(15), 50, 51, 52, 53, 99]), 0, 1)
    split = make_scored_split(y, 1 - positive_probabilities, positive=0, cutoffs=np.array([0.2, 0.8]), costs=(4.0, 1.0))
    operating_point = OperatingPoint.from_scored_split(split)
    assert (operating_point.positive, operating_point.threshold, operating_point.selection_rate) == (
        "no",
        pytest.approx(0.2),
        0.8,
    )
    assert [row["cost_per_row"] for row in operating_point.costs] == pytest.approx([0.65, 0.55, 0.8, 0.8])
    assert [row["lift"] for row in operating_point.deciles] == pytest.approx([5, 2.5, 0, 0, 0, 2, 0, 0, 0, 0.5])
    assert "That costs 0.650 per row, against 0.800 for selecting no row" in operating_point.format_summary()
    result = {
        "leaderboard": [{"member": "ensemble"}],
        "operating_point": asdict(operating_point),
        "member_uris": {},
        "links": {},
    }
    print_result("train", result | dict.fromkeys(["model_uri", "promotion", "ui_command"]), output := StringIO())
    assert "mark every row" in output.getvalue()


def test_equal_predictions_are_in_one_decile():
    (decile,) = build_decision_tables(make_scored_split([1] * 30 + [0] * 70, np.full(100, 0.3)))["deciles"]
    assert (decile["decile"], decile["lift"]) == ("1-10", 1)


def test_totals_table_respects_min_group_size():
    y = np.arange(23.0)
    *deciles, total = build_decision_tables(make_scored_split(y, 1.1 * y, classes=()))["totals"]
    assert min(row["rows"] for row in deciles) >= MIN_GROUP_SIZE
    assert sum(row["actual"] for row in deciles) == total["actual"] == y.sum()
    assert total["ratio"] == pytest.approx(1.1)


def test_column_profiles_respect_min_group_size():
    table = pd.DataFrame({"pay": [*np.random.default_rng(0).random(11), 987654.0], "town": ["a"] * 8 + ["Rare"] * 4})
    schema = Schema((Column("pay", "number"), Column("town", "category")), ("pay", "town"))
    profiles = build_column_profiles(schema, schema.parse_rows(table))
    assert profiles["town"]["bins"] == ["a"]
    assert profiles["pay"]["bins"] == pytest.approx(
        [group.mean() for group in np.split(np.sort(table.pay), [MIN_GROUP_SIZE])]
    )


def test_date_slice_includes_entire_last_day():
    timestamps = pd.Series(pd.date_range("2024-01-01 12:00", periods=60), name="at")
    assignment = SliceAssignment.from_column(timestamps, Column("at", "date"), None)
    assert assignment.names[0] == f"up to {timestamps[assignment.codes == 0].max():%Y-%m-%d}"
