"""Performance on slices of the rows, and a permutation test for gaps between slices.

The critical value comes from each permutation's maximum statistic over all columns, slices and measures, which
controls the family-wise error rate.
"""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_quantiles
from voting_mlflow.data.schema_inference import parse_column
from voting_mlflow.data.type_inference import ParseOptions
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.evaluation.scores import IntervalEstimate, ScoredSplit, bootstrap_scores
from voting_mlflow.formatting import Table, format_number
from voting_mlflow.io.readers import find_column
from voting_mlflow.metrics.scoring import GroundTruth, Metric, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Target
from voting_mlflow.runtime.explanations import format_numeric_value
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY

_MISSING_SLICE_NAME = "(missing)"
_MAX_SLICE_COUNT = 30
_MAX_PERIOD_COUNT = 60  # the latest periods: more than a year of weeks
_PERIOD_FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
_MAX_DISCRETE_VALUE_COUNT = 12  # a numeric column with more distinct values is sliced by quartile
_PERMUTATION_COUNT = 199
_MAX_SIGNIFICANT_RANK = 5  # among the permutations and the observed assignment: a significance level of 2.5%
_MIN_TESTED_ROW_COUNT = 20  # per slice: the variance of a smaller slice would mask the gaps of other slices
_MAX_TESTED_ROW_COUNT = 10_000  # per slice
_Z_95 = 1.959964


@dataclass(frozen=True)
class SliceAssignment:
    """A partition of the rows by the values of one column."""

    column: str
    names: list[str]
    codes: np.ndarray  # (row_count,) indices into `names`

    @classmethod
    def from_column(
        cls, raw_values: pd.Series, schema_column: Column | None, parse_options: ParseOptions
    ) -> SliceAssignment:
        """Create one slice per frequent value, or one per quartile of a continuous number or date.

        `schema_column` is the model's definition of the column, or None if the model does not use it.
        """
        name = str(raw_values.name)
        missing_tokens = schema_column.missing_tokens if schema_column else ()
        codes, levels = Column(name, "category", missing_tokens=missing_tokens).parse_categorical(raw_values)
        if len(levels) > _MAX_DISCRETE_VALUE_COUNT:
            column = schema_column or parse_column(name, raw_values, parse_options).column
            if column.column_type in ("number", "date"):
                return cls._from_quartiles(column, column.parse_numeric(raw_values))
        counts = np.bincount(codes)
        frequent_codes = sorted(
            (code for code in np.argsort(-counts, kind="stable")[:_MAX_SLICE_COUNT] if counts[code] >= MIN_GROUP_SIZE),
            key=lambda code: _get_sort_key(levels[code]),
        )
        slice_by_code = np.full(len(levels), len(frequent_codes))
        slice_by_code[frequent_codes] = np.arange(len(frequent_codes))
        return cls(
            name, [levels[code] or _MISSING_SLICE_NAME for code in frequent_codes] + ["(others)"], slice_by_code[codes]
        )

    @classmethod
    def _from_quartiles(cls, column: Column, values: np.ndarray) -> SliceAssignment:
        edges = compute_private_quantiles(values, np.array([0.25, 0.5, 0.75]))
        span = np.nan_to_num(np.ptp(edges)) or 1.0
        is_daily = column.column_type == "date" and span > 10 * SECONDS_PER_DAY
        edges = np.unique(
            edges // SECONDS_PER_DAY * SECONDS_PER_DAY if is_daily else edges.round(2 - int(np.floor(np.log10(span))))
        )
        labels = [format_numeric_value(column, edge) for edge in edges]
        names = [
            f"up to {labels[0]}",
            *(f"over {low} to {high}" for low, high in pairwise(labels)),
            f"over {labels[-1]}",
        ]
        codes = np.searchsorted(edges, values // SECONDS_PER_DAY * SECONDS_PER_DAY if is_daily else values)
        return cls(column.name, [*names, _MISSING_SLICE_NAME], np.where(np.isnan(values), len(names), codes))

    @classmethod
    def from_periods(
        cls, raw_values: pd.Series, period: str, schema_column: Column | None, parse_options: ParseOptions
    ) -> SliceAssignment:
        """Create one slice per calendar `period` of a date column, in time order. A week starts on Monday."""
        name = str(raw_values.name)
        column = schema_column or parse_column(name, raw_values, parse_options).column
        if column.column_type != "date":
            raise InputError(
                f"Slicing by {period} requires dates, but {quote_value(name)} is a {column.column_type} column. "
                f"Remove ':{period}' from the option by."
            )
        dates = pd.DatetimeIndex(np.floor(column.parse_numeric(raw_values)).astype("datetime64[s]"))
        codes, periods = pd.factorize(dates.to_period(_PERIOD_FREQUENCIES[period]), sort=True)
        earlier_count = max(len(periods) - _MAX_PERIOD_COUNT, 0)
        names = [
            f"week of {value.asfreq('D', 'start')}" if period == "week" else str(value)
            for value in periods[earlier_count:]
        ]
        codes = np.where(codes < 0, len(names) + 1, np.maximum(codes - earlier_count + 1, 0))
        return cls(f"{name}:{period}", ["(earlier)", *names, _MISSING_SLICE_NAME], codes)

    def take(self, indices: Any) -> SliceAssignment:
        """Return the assignment of the rows at `indices`."""
        return replace(self, codes=self.codes[indices])


def resolve_slice_column(entry: str, column_names: list[str]) -> tuple[str, str | None]:
    """Return the column and the period, if any, of one entry of the option `by`: COLUMN or COLUMN:PERIOD."""
    name, separator, period = entry.rpartition(":")
    folded_names = [column_name.casefold() for column_name in column_names]
    if not separator or entry.casefold() in folded_names:
        return find_column(entry, column_names, "column to slice by"), None
    column_name = find_column(name.strip(), column_names, "column to slice by")
    if (period := period.strip().lower()) not in _PERIOD_FREQUENCIES:
        raise InputError(f"The period in by={quote_value(entry)} must be one of {format_values(_PERIOD_FREQUENCIES)}.")
    return column_name, period


def _get_sort_key(level: str | None) -> tuple[bool, int, str]:
    """Return a key for lexicographic order, except that 2 precedes 10 and the missing level is last."""
    return level is None, len(level) if level and level.isdigit() else 0, level or ""


@dataclass(frozen=True)
class SliceReport:
    """The measures of each slice, and the significant gaps between slices."""

    table: Table
    gaps: list[str]  # one sentence for each column and measure with a significant gap


@dataclass(frozen=True, kw_only=True)
class SliceSample:
    """The predictions to be sliced, with their ground truth if the rows have labels."""

    target: Target
    predictions: Predictions
    ground_truth: GroundTruth | None = None
    metric: Metric | None = None
    groups: np.ndarray | None = None

    @classmethod
    def from_scored_split(cls, split: ScoredSplit) -> SliceSample:
        """Return the sample of the ensemble's predictions on `split`."""
        return cls(
            target=split.ground_truth.target,
            predictions=split.predictions[ENSEMBLE_NAME],
            ground_truth=split.ground_truth,
            metric=split.metric,
            groups=split.groups,
        )

    def take(self, indices: np.ndarray) -> SliceSample:
        """Return the sample of the rows at `indices`."""
        return replace(
            self,
            predictions=self.predictions.take(indices),
            ground_truth=self.ground_truth and self.ground_truth.take(indices),
            groups=None if self.groups is None else self.groups[indices],
        )

    @cached_property
    def group_codes(self) -> np.ndarray:
        """Each row's independent sampling unit, with shape (row_count,): its group, or else the row itself."""
        return np.arange(len(self.predictions.scores)) if self.groups is None else pd.factorize(self.groups)[0]

    @cached_property
    def row_measures(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The values and weights, each with shape (row_count,), of the measures that are weighted means."""
        y_pred = self.predictions.point_predictions
        truth = self.ground_truth
        weights = truth.weights if truth else np.ones(len(y_pred))
        if self.target.task == "regression":
            errors = {"bias": y_pred - truth.y, "absolute_error": abs(y_pred - truth.y)} if truth else {}
            return {name: (values, weights) for name, values in ({"mean_prediction": y_pred} | errors).items()}
        if self.target.task == "multiclass":
            errors = {"error_rate": (y_pred != truth.y, weights)} if truth else {}
            return {"confidence": (self.predictions.scores.max(axis=1), weights)} | errors
        is_selected = y_pred == self.target.positive_index
        measures = {"selection_rate": (is_selected, weights)}
        if truth:
            measures |= {
                "false_positive_rate": (is_selected, weights * (truth.y != self.target.positive_index)),
                "false_negative_rate": (~is_selected, weights * (truth.y == self.target.positive_index)),
            }
        return measures

    def estimate_measures(self, seed: int) -> dict[str, IntervalEstimate]:
        """Return each measure with its confidence interval, starting with the score if there are labels."""
        means = {name: _estimate_mean(*measure, self.group_codes) for name, measure in self.row_measures.items()}
        if self.ground_truth and self.metric:
            return {
                "score": bootstrap_scores(self.ground_truth, self.groups, self.metric, self.predictions, [], seed)[0],
                **means,
            }
        return means

    def compute_slice_measures(self, codes: np.ndarray, slice_count: int) -> np.ndarray:
        """Return the measures with shape (measure_count, slice_count), in the order of `estimate_measures`."""
        means = [
            np.bincount(codes, weights * values, slice_count) / np.bincount(codes, weights, slice_count)
            for values, weights in self.row_measures.values()
        ]
        if not (self.ground_truth and self.metric):
            return np.array(means)
        scores = [
            self.ground_truth.take(indices).compute_score(self.metric, self.predictions.take(indices))
            for indices in (np.flatnonzero(codes == code) for code in range(slice_count))
        ]
        return np.array([scores, *means])


def build_slice_report(sample: SliceSample, assignments: list[SliceAssignment], seed: int) -> SliceReport:
    """Measure `sample` on each slice of at least `MIN_GROUP_SIZE` rows, and test the gaps between slices."""
    if not assignments:
        return SliceReport([], [])
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        overall_estimates = sample.estimate_measures(seed)
        statistics = [_compute_z_scores(sample, assignment, len(overall_estimates), rng) for assignment in assignments]
        max_statistics = np.max([z_scores.max(axis=(1, 2)) for z_scores in statistics], axis=0)
        critical_value = np.sort(max_statistics)[-_MAX_SIGNIFICANT_RANK - 1]
        tables = [
            _build_slice_table(sample, assignment, z_scores[0] > critical_value, seed)
            for assignment, z_scores in zip(assignments, statistics, strict=True)
        ]
    return SliceReport(
        table=[row for table in tables for row in table],
        gaps=[
            _format_gap(table, measure, estimate.value, sample.metric)
            for table in tables
            for measure, estimate in overall_estimates.items()
            if any(measure in row["gaps"].split(", ") for row in table)
        ],
    )


def _compute_z_scores(
    sample: SliceSample, assignment: SliceAssignment, measure_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return absolute z-scores with shape (1 + permutation_count, measure_count, slice_count), the observed first."""
    z_scores = np.zeros((1 + _PERMUTATION_COUNT, measure_count, len(assignment.names)))
    tested_codes = np.flatnonzero(np.bincount(assignment.codes) >= _MIN_TESTED_ROW_COUNT)
    if (slice_count := len(tested_codes)) < 2:
        return z_scores
    slices = [
        rng.permutation(np.flatnonzero(assignment.codes == code))[:_MAX_TESTED_ROW_COUNT] for code in tested_codes
    ]
    sample = sample.take(np.concatenate(slices))
    codes = np.repeat(np.arange(slice_count), list(map(len, slices)))
    # The rows of one group within one slice are permuted as a block.
    block_indices, block_keys = pd.factorize(sample.group_codes * slice_count + codes)
    permutations = [
        codes,
        *(rng.permutation(block_keys % slice_count)[block_indices] for _ in range(_PERMUTATION_COUNT)),
    ]
    measures = np.array([sample.compute_slice_measures(permutation, slice_count) for permutation in permutations])
    scale = np.nanstd(measures, axis=0) + 1e-9 * np.nanmax(np.abs(measures), axis=0)  # tolerates rounding error
    z_scores[:, :, tested_codes] = np.nan_to_num(np.abs(measures - np.nanmean(measures, axis=0)) / scale)
    return z_scores


def _build_slice_table(sample: SliceSample, assignment: SliceAssignment, is_gap: np.ndarray, seed: int) -> Table:
    """Return one row per slice. `is_gap` has shape (measure_count, slice_count)."""
    table = []
    for code, name in enumerate(assignment.names):
        if len(indices := np.flatnonzero(assignment.codes == code)) >= MIN_GROUP_SIZE:
            row: dict[str, Any] = {"column": assignment.column, "slice": name, "rows": len(indices)}
            estimates = sample.take(indices).estimate_measures(seed)
            for measure, estimate in estimates.items():
                row |= {measure: estimate.value, f"{measure}_low": estimate.low, f"{measure}_high": estimate.high}
            table.append(row | {"gaps": ", ".join(compress(estimates, is_gap[:, code]))})
    return table


def _format_gap(table: Table, measure: str, overall_value: float, metric: Metric | None) -> str:
    slice_values = ", ".join(
        f"{format_number(row[measure], 3)} for {row['slice']}"
        for row in table
        if len(table) == 2 or measure in row["gaps"].split(", ")
    )
    name = metric.name if metric and measure == "score" else measure.replace("_", " ")
    return (
        f"By {table[0]['column']}, the {name} is {slice_values}, against {format_number(overall_value, 3)} on all rows."
    )


def _estimate_mean(values: np.ndarray, weights: np.ndarray, group_codes: np.ndarray) -> IntervalEstimate:
    """Return the weighted mean with a Wilson interval for boolean values, or else a cluster-robust t interval."""
    group_weights = np.bincount(group_codes, weights)
    mean = weights @ values / group_weights.sum()
    effective_size = group_weights.sum() ** 2 / (group_weights @ group_weights)
    if values.dtype == bool:  # the Wilson interval remains valid with few or no errors
        center = (mean * effective_size + _Z_95**2 / 2) / (effective_size + _Z_95**2)
        margin = _Z_95 * np.sqrt(mean * (1 - mean) * effective_size + _Z_95**2 / 4) / (effective_size + _Z_95**2)
        return IntervalEstimate(
            float(mean), float(np.clip(center - margin, 0, mean)), float(np.clip(center + margin, mean, 1))
        )
    standard_error = (
        np.linalg.norm(np.bincount(group_codes, weights * (values - mean)))
        / group_weights.sum()
        * np.sqrt(effective_size / (effective_size - 1))
    )
    margin = stdtrit(effective_size - 1, 0.975) * standard_error
    return IntervalEstimate(float(mean), float(mean - margin), float(mean + margin))
