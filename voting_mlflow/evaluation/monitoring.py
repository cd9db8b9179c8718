"""The report of `evaluate`, and the reference profile that training stores for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.errors import quote_value
from voting_mlflow.evaluation import drift
from voting_mlflow.evaluation.operating_point import OperatingPoint, build_decision_tables
from voting_mlflow.evaluation.scores import (
    IntervalEstimate,
    MemberDiversity,
    ScoredSplit,
    build_member_selections,
    predict_in_chunks,
)
from voting_mlflow.evaluation.slices import SliceAssignment, SliceReport, SliceSample, build_slice_report
from voting_mlflow.evaluation.streaming import RowResults
from voting_mlflow.evaluation.training_report import TrainingReport, format_estimate
from voting_mlflow.formatting import Table, format_number
from voting_mlflow.metrics.scoring import GroundTruth, Metric
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble
from voting_mlflow.runtime.schema import ParsedRows, Schema

_MAX_DISAGREEMENT_ROW_COUNT = 900
_MAX_NAMED_COLUMN_COUNT = 5


def build_reference_profile(
    report: TrainingReport, train: Dataset, full_dataset: Dataset | None = None
) -> dict[str, Any]:
    """Return the scores and distributions against which `evaluate` measures drift.

    No value of fewer than `MIN_GROUP_SIZE` rows is included. The time column is omitted, since it always drifts.
    Seasonal variation is measured on `full_dataset`, which includes the holdout, or else on `train`.
    """
    split = report.primary_split.with_ensemble_cutoffs()
    selection = split.selections[ENSEMBLE_NAME]
    column_profiles = drift.build_column_profiles(train.schema, train.rows)
    column_profiles.pop(train.time_column or "", None)
    history = train if full_dataset is None else full_dataset
    # Rows that are not in time order may still have dates, and be evaluated one week at a time.
    date_names = (column.name for column in train.schema.columns if column.column_type == "date")
    window_column = train.time_column or next(date_names, None)
    times = _get_times(train.schema, history.rows, window_column) if history.times is None else history.times
    if times is not None:
        column_profiles = drift.add_window_envelopes(column_profiles, train.schema, history.rows, times)
    member_scores = [split.member_scores[index] for index in selection.member_indices]
    profile = drift.build_prediction_profile(
        train.target, selection.vote, member_scores, split.predictions[ENSEMBLE_NAME]
    )
    return {
        "scores": split.metric_values,
        "rows": len(split.ground_truth.y),
        "columns": column_profiles,
        "window_column": window_column,
        "predictions": profile and profile | {"refit_dissent": _compute_refit_disagreement_ratio(report, train.rows)},
    }


def _get_times(schema: Schema, rows: ParsedRows, name: str | None) -> np.ndarray | None:
    column = next((column for column in schema.numeric_columns if column.name == name), None)
    return None if column is None else rows.numbers[:, schema.get_column_index(column)]


def _compute_duration(schema: Schema, rows: ParsedRows, name: str | None) -> float:
    """Return the time that `rows` span in the column `name`, without outliers, or 0 if it is unknown."""
    times = _get_times(schema, rows, name)
    if times is None or not np.isfinite(times).any():
        return 0.0
    return float(np.ptp(np.quantile(times[np.isfinite(times)], [0.05, 0.95], method="nearest")))


def _compute_refit_disagreement_ratio(report: TrainingReport, rows: ParsedRows) -> float:
    """Return the factor, at least 1, by which refitting increased the members' disagreement. It is not drift."""
    if report.refitted_ensemble is None:
        return 1.0
    rows = rows.take(slice(None, None, 1 + len(rows) // _MAX_DISAGREEMENT_ROW_COUNT)).drop_unused_levels()
    scored_disagreement = drift.compute_member_disagreement(report.selection_result.ensemble, rows)
    served_disagreement = drift.compute_member_disagreement(report.refitted_ensemble, rows)
    return max(served_disagreement / scored_disagreement, 1.0) if scored_disagreement > 0 else 1.0


@dataclass(frozen=True, kw_only=True)
class PerformanceReport:
    """The scores of an ensemble and its members on the labeled rows of an evaluation."""

    scored_split: ScoredSplit
    score: IntervalEstimate
    diversity: MemberDiversity
    member_drift: Table
    operating_point: OperatingPoint | None
    coverage: float | None  # of the default prediction intervals
    training_overlap_count: int  # scored rows that were in the training data

    def format_sentences(self) -> list[str]:
        """Return the score, its comparison with the score at training, and the operating point."""
        sentences = [
            f"On {len(self.scored_split.ground_truth.y):,} labelled rows the model scores "
            f"{self.scored_split.metric.name} {format_estimate(self.score)}."
        ]
        if self.training_overlap_count:
            sentences.append(f"It was trained on {self.training_overlap_count:,} of them, so that score is in-sample.")
        if row := next((row for row in self.member_drift if row["member"] == ENSEMBLE_NAME), None):
            comparison = "worse" if row["drifted"] else "not significantly worse"
            sentences.append(f"That is {comparison} than at training, where it scored {format_number(row['then'])}.")
        return [*sentences, self.operating_point.format_summary()] if self.operating_point else sentences

    def build_tables(self) -> dict[str, Table]:
        """Return the tables by name. Some may be empty."""
        return {
            "scores": [{"member": name, **scores} for name, scores in self.scored_split.metric_values.items()],
            "diversity": self.diversity.build_pair_table(),
            "member_drift": self.member_drift,
            **build_decision_tables(self.scored_split),
        }


@dataclass(frozen=True, kw_only=True)
class MonitoringReport:
    """The drift, slices and, if there are labels, performance of a model on new rows."""

    row_count: int
    performance: PerformanceReport | None
    column_drift: Table
    prediction_drift: Table
    slices: SliceReport

    @property
    def scored_row_count(self) -> int:
        """The number of scored rows, or `row_count` if there are no labels."""
        return len(self.performance.scored_split.ground_truth.y) if self.performance else self.row_count

    def format_summary(self) -> str:
        """Return one paragraph on the score, the drift and the gaps between slices."""
        sentences = (
            self.performance.format_sentences()
            if self.performance
            else [f"These {self.row_count:,} rows have no labels, so no score is computed."]
        )
        if self.column_drift:
            sentences.append(self._format_column_drift())
        if measures := [
            f"{row['measure'].replace('_', ' ')} ({row['direction']})"
            for row in self.prediction_drift
            if row["drifted"]
        ]:
            sentences.append(f"The predictions have drifted: {', '.join(measures)}.")
        elif self.prediction_drift:
            sentences.append("The predictions have not drifted: any shift is small or not significant.")
        if self.slices.table:
            sentences.append(f"Significant gaps between slices: {len(self.slices.gaps) or 'none'}.")
        return " ".join(filter(None, sentences))

    def _format_column_drift(self) -> str:
        shifts = [f"{quote_value(row['column'])} ({row['direction']})" for row in self.column_drift if row["drifted"]]
        if not shifts:
            return "No column has drifted."
        omitted_count = len(shifts) - _MAX_NAMED_COLUMN_COUNT
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return f"Drift was detected in {', '.join(shifts[:_MAX_NAMED_COLUMN_COUNT])}{suffix}."

    def build_tables(self) -> dict[str, Table]:
        """Return the non-empty tables by name."""
        tables = (self.performance.build_tables() if self.performance else {}) | {
            "column_drift": self.column_drift,
            "prediction_drift": self.prediction_drift,
            "slices": self.slices.table,
        }
        return {name: table for name, table in tables.items() if table}


def build_monitoring_report(
    ensemble: Ensemble,
    results: RowResults,
    *,
    drift_rows: ParsedRows,
    labeled_data: Dataset | None,
    metric: Metric | None,
    reference: dict[str, Any],
    slice_assignments: list[SliceAssignment],
    seed: int,
    training_overlap_count: int,
) -> MonitoringReport:
    """Measure column drift on `drift_rows`, prediction drift on all rows, and scores and slices on `labeled_data`."""
    member_scores = results.member_scores
    selections = build_member_selections(ensemble)
    predictions = predict_in_chunks(selections[ENSEMBLE_NAME], list(member_scores), results.features)
    performance = None
    sample = SliceSample(target=ensemble.target, predictions=predictions)
    if labeled_data is not None and metric is not None:
        # A slice avoids a copy of the scores if every row is scored.
        indices: Any = slice(None) if len(labeled_data) == len(results.row_hashes) else labeled_data.source_indices
        split = ScoredSplit(
            split_name="eval",
            metric=metric,
            ground_truth=GroundTruth.from_dataset(labeled_data),
            groups=labeled_data.groups,
            features=results.features[indices],
            member_scores=list(member_scores[:, indices]),
            selections=selections,
        )
        coverage = None
        if results.half_widths is not None:
            errors = np.abs(labeled_data.y - split.predictions[ENSEMBLE_NAME].point_predictions)
            coverage = float(np.mean(errors <= results.half_widths[indices]))
        performance = PerformanceReport(
            scored_split=split,
            score=split.bootstrap_ensemble_score([], seed)[0],
            diversity=MemberDiversity.from_scored_split(split, with_removal_loss=False),
            member_drift=drift.compute_member_drift(reference, split, seed) if "scores" in reference else [],
            operating_point=OperatingPoint.from_scored_split(split),
            coverage=coverage,
            training_overlap_count=training_overlap_count,
        )
        sample = SliceSample.from_scored_split(split)
        slice_assignments = [assignment.take(labeled_data.source_indices) for assignment in slice_assignments]
    time_column = reference.get("config", {}).get("time_column")  # previous releases stored a profile of it
    column_profiles = {name: profile for name, profile in reference.get("columns", {}).items() if name != time_column}
    duration = _compute_duration(ensemble.schema, drift_rows, reference.get("window_column"))
    return MonitoringReport(
        row_count=len(results.row_hashes),
        performance=performance,
        column_drift=drift.compute_column_drift(column_profiles, ensemble.schema, drift_rows, duration),
        prediction_drift=(
            drift.compute_prediction_drift(profile, ensemble.target, ensemble.vote, member_scores, predictions)
            if (profile := reference.get("predictions"))
            else []
        ),
        slices=build_slice_report(sample, slice_assignments, seed),
    )
