"""The results of a training run, with their summary and tables. The HTML report, terminal and MLflow only read them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Trial
from voting_mlflow.ensemble.fitting import SelectionResult
from voting_mlflow.ensemble.selection import MemberSelection, measure_row_latency_ms
from voting_mlflow.evaluation.coverage import build_coverage_table, format_pinball_coverage
from voting_mlflow.evaluation.importance import (
    PartialDependence,
    compute_column_effects,
    compute_permutation_importance,
    compute_top_partial_dependences,
)
from voting_mlflow.evaluation.operating_point import OperatingPoint, build_decision_tables
from voting_mlflow.evaluation.scores import IntervalEstimate, MemberDiversity, ScoredSplit, predict_constant_baseline
from voting_mlflow.evaluation.search_summary import build_search_tables
from voting_mlflow.formatting import Table, format_number
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble
from voting_mlflow.runtime.explanations import format_numeric_value
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY


@dataclass(frozen=True)
class BaselineComparison:
    """The ensemble's holdout score, and its gains over its best member and over a constant baseline."""

    score: IntervalEstimate
    best_member: str  # selected out of fold
    gain: IntervalEstimate  # over `best_member`
    gain_over_constant: IntervalEstimate

    @property
    def has_significant_gain(self) -> bool:
        """Whether both gains are significant. On noise, a vote can outperform a member by variance reduction alone."""
        return self.gain.low > 0 and self.gain_over_constant.low > 0


@dataclass(frozen=True)
class TimeRanges:
    """The periods that time-ordered data covers, as text such as "from 2024-01-01 to 2024-03-31"."""

    holdout_range: str
    full_range: str  # of the training rows and the holdout together

    @classmethod
    def from_datasets(cls, train: Dataset | None, holdout: Dataset) -> TimeRanges | None:
        """Return the ranges, or None without a time column."""
        column = next((column for column in holdout.schema.columns if column.name == holdout.time_column), None)
        if holdout.times is None or column is None:
            return None
        is_date = column.column_type == "date"

        def format_time(timestamp: float) -> str:
            """Truncate a date to the day, because an exact timestamp could identify a row."""
            return format_numeric_value(
                column, timestamp // SECONDS_PER_DAY * SECONDS_PER_DAY if is_date else timestamp
            )

        prefix = "" if is_date else f"with {column.name} "
        start = "up" if train is None or train.times is None else f"from {format_time(train.times.min())}"
        end = format_time(holdout.times.max())
        return cls(f"{prefix}from {format_time(holdout.times.min())} to {end}", f"{prefix}{start} to {end}")


@dataclass(frozen=True)
class TrainingReport:
    """The scores, trials and diagnostics of a run of `train`, `tune` or `assemble`."""

    selection_result: SelectionResult
    oof: ScoredSplit
    holdout: ScoredSplit | None
    trials: list[Trial]
    notes: list[str]
    latency_ms: dict[str, float]
    rule_scores: dict[str, dict[str, float]]  # by voting rule, then by split name
    diversity: MemberDiversity
    baseline_comparison: BaselineComparison | None
    importance: dict[str, float]
    coverage_table: Table  # on the holdout
    time_column: str | None = None
    time_ranges: TimeRanges | None = None
    refitted_ensemble: Ensemble | None = None  # the same vote, with its members refitted to include the holdout
    journal: str = ""  # the contents of Optuna's journal file
    warnings: tuple[str, ...] = ()  # caveats on the score

    @property
    def coverage(self) -> float | None:
        """The holdout coverage of the default prediction intervals, or None if it was not measured."""
        return self.coverage_table[0]["observed"] if self.coverage_table else None

    @property
    def served_ensemble(self) -> Ensemble:
        """The ensemble that is registered: the refitted one if it exists."""
        return self.refitted_ensemble or self.selection_result.ensemble

    @property
    def splits(self) -> list[ScoredSplit]:
        """The out-of-fold split, followed by the holdout if it exists."""
        return [self.oof, self.holdout] if self.holdout else [self.oof]

    @property
    def primary_split(self) -> ScoredSplit:
        """The holdout if it exists, or else the out-of-fold split."""
        return self.holdout or self.oof

    @cached_property
    def operating_point(self) -> OperatingPoint | None:
        """The operating point on `primary_split`, or None unless the task is binary."""
        return OperatingPoint.from_scored_split(self.primary_split)

    @cached_property
    def partial_dependences(self) -> list[PartialDependence]:
        """The partial dependence of `served_ensemble` on its most important columns."""
        return compute_top_partial_dependences(self.served_ensemble, self.importance)

    def build_leaderboard(self, sizes_mb: dict[str, float]) -> Table:
        """Return a row for each model in `sizes_mb`: the ensemble, then the members by out-of-fold score."""
        weights = self.selection_result.ensemble.weights
        metric = self.oof.metric
        return [
            {"member": name, "weight": 1.0 if name == ENSEMBLE_NAME else weights.get(name, 0.0)}
            | {f"{split.split_name}_{metric.name}": split.get_score(name) for split in self.splits}
            | {"latency_ms": self.latency_ms[name], "size_mb": sizes_mb[name]}
            for name in (
                ENSEMBLE_NAME,
                *sorted(self.oof.member_names, key=lambda name: metric.to_loss(self.oof.get_score(name))),
            )
            if name in sizes_mb
        ]

    def format_summary(self) -> str:
        """Return one paragraph on the score, the baselines, the warnings and the operating point."""
        threshold_summary = self.operating_point.format_summary() if self.operating_point else ""
        sentences = [
            *self._format_score(),
            *self.warnings,
            threshold_summary,
            format_pinball_coverage(self.primary_split),
        ]
        return " ".join(filter(None, sentences))

    def _format_score(self) -> list[str]:
        if self.baseline_comparison is None or self.holdout is None:
            return [
                f"The ensemble scores {self.oof.metric.name} {format_number(self.oof.get_score(ENSEMBLE_NAME))} out of "
                "fold. There is no holdout, and the vote was selected on these rows, so that score is optimistic."
            ]
        period = f" {self.time_ranges.holdout_range}" if self.time_ranges else ""
        sentences = [
            f"On {len(self.holdout.ground_truth.y):,} rows{period} that were held out from training, the ensemble "
            f"scores {self.oof.metric.name} {format_estimate(self.baseline_comparison.score)}.",
            *self._format_comparison(self.baseline_comparison, self.holdout),
        ]
        if self.refitted_ensemble:
            period = f", so it covers the rows {self.time_ranges.full_range}" if self.time_ranges else ""
            sentences.append(f"After that score was measured, the served model was trained on these rows too{period}.")
        return sentences

    def _format_comparison(self, comparison: BaselineComparison, holdout: ScoredSplit) -> list[str]:
        if not comparison.gain_over_constant.low > 0:
            return ["It is not significantly better than a constant baseline."]
        baseline = f"{comparison.best_member}, its best member out of fold"
        gain = format_estimate(comparison.gain, 2)
        if comparison.has_significant_gain:
            sentence = f"It is better than {baseline}, by {gain}."
        elif comparison.gain.high < 0:
            sentence = f"It is worse than {baseline}: the gain is {gain}."
        elif len(self.oof.member_names) == 1:
            sentence = f"Its only member is {comparison.best_member}."
        elif list(self.selection_result.ensemble.weights) == [comparison.best_member]:
            sentence = f"All the weight is on {baseline}."
        else:
            sentence = f"It does not differ significantly from {baseline}: the gain is {gain}."
        best_on_holdout = holdout.find_best_member()
        best_score = holdout.get_score(best_on_holdout)
        if (
            best_on_holdout != comparison.best_member
            and holdout.metric.to_loss(best_score - holdout.get_score(ENSEMBLE_NAME)) < 0
        ):
            return [
                sentence,
                f"The member {best_on_holdout} scores better on these rows ({format_number(best_score)}), "
                "but the best of several holdout scores is optimistically biased.",
            ]
        return [sentence]


def format_estimate(estimate: IntervalEstimate, digits: int = 4) -> str:
    """Return the value and its confidence interval as text, with `digits` significant digits."""
    value, low, high = (format_number(number, digits) for number in (estimate.value, estimate.low, estimate.high))
    if np.isnan(estimate.low):
        return f"{value} (too few rows or groups for an interval)"
    return f"{value} (95% interval {low} to {high})"


def build_training_report(
    selection_result: SelectionResult,
    holdout: Dataset | None,
    trials: list[Trial],
    notes: list[str],
    *,
    train: Dataset | None = None,
    holdout_member_scores: list[np.ndarray] | None = None,
) -> TrainingReport:
    """Score the ensemble and its candidate members, and measure their latency and the importance of each column.

    `holdout_member_scores` has each candidate's (row_count, output_count) predictions for `holdout`. It is required if
    the candidates have since been refitted on the holdout.
    """
    selector = selection_result.selector
    ensemble = selection_result.ensemble
    metric = selector.metric
    oof = ScoredSplit(
        "oof",
        metric,
        selector.ground_truth,
        None,
        selector.features,
        selector.member_scores,
        selection_result.selections,
    )
    holdout_split = comparison = None
    coverage_table = []
    if holdout is None:
        importance = dict(sorted(compute_column_effects(ensemble).items(), key=lambda item: -item[1]))
    else:
        all_candidates = replace(
            selection_result.template_ensemble, members=tuple(candidate.member for candidate in selector.candidates)
        )
        holdout_split = ScoredSplit.from_ensemble(
            all_candidates, holdout, metric, "holdout", oof.selections, member_scores=holdout_member_scores
        )
        baselines = [
            holdout_split.predictions[oof.find_best_member()],
            predict_constant_baseline(holdout_split.ground_truth, metric),
        ]
        score, gains = holdout_split.bootstrap_ensemble_score(baselines, selector.seed)
        comparison = BaselineComparison(score, oof.find_best_member(), *gains)
        coverage_table = build_coverage_table(ensemble, holdout, holdout_split)
        importance = compute_permutation_importance(ensemble, holdout, metric, selector.seed)
    sample_rows = train.rows if train else None
    return TrainingReport(
        selection_result=selection_result,
        oof=oof,
        holdout=holdout_split,
        trials=trials,
        notes=notes,
        rule_scores={
            rule: {split.split_name: split.score_selection(selection) for split in (oof, holdout_split) if split}
            for rule, selection in _fit_voting_rules(selection_result, oof).items()
        },
        latency_ms={
            name: measure_row_latency_ms(selection_result.build_member_ensemble(index), sample_rows)
            for index, name in enumerate(oof.member_names)
        }
        | {ENSEMBLE_NAME: measure_row_latency_ms(ensemble, sample_rows)},
        diversity=MemberDiversity.from_scored_split(holdout_split or oof),
        baseline_comparison=comparison,
        importance=importance,
        coverage_table=coverage_table,
        time_column=train.time_column if train else None,
        time_ranges=TimeRanges.from_datasets(train, holdout) if holdout is not None else None,
    )


def _fit_voting_rules(selection_result: SelectionResult, oof: ScoredSplit) -> dict[str, MemberSelection]:
    """Return a selection for each voting rule, with the user's weights if specified, or else optimized weights."""
    selector = selection_result.selector.subsample_rows(300_000)
    served_selection = selection_result.selection
    selections = {}
    for rule in ("hard", "soft", "stacked") if selector.ground_truth.target.classes else ("soft", "stacked"):
        if rule == served_selection.vote.rule:
            selections[rule] = served_selection
        elif selection_result.has_optimized_weights:
            selections[rule] = selector.optimize_selection(rule, fast=True)
        else:
            selections[rule] = selector.select_with_weights(
                dict(zip(served_selection.member_indices, served_selection.vote.weights, strict=True)), rule
            )
    return selections | {
        "equal_weights": selector.select_with_weights(dict.fromkeys(range(len(selector.candidates)), 1.0), "soft"),
        "best_member": oof.selections[oof.find_best_member()],
    }


def build_report_tables(report: TrainingReport, sizes_mb: dict[str, float]) -> dict[str, Table]:
    """Return the non-empty tables of a run, by artifact name. `sizes_mb` has the size of each logged model."""
    diversity = report.diversity
    tables = {
        "leaderboard": report.build_leaderboard(sizes_mb),
        "rules": [
            {"rule": rule} | {f"{split_name}_{report.oof.metric.name}": score for split_name, score in scores.items()}
            for rule, scores in report.rule_scores.items()
        ],
        "diversity": diversity.build_pair_table(),
        "contributions": [
            {"member": name}
            | ({"errors": diversity.error_counts[name]} if diversity.error_counts else {})
            | {"removal_loss": diversity.removal_loss.get(name)}
            for name in diversity.member_names
        ],
        **build_search_tables(report.trials, report.selection_result.objective),
        "coverage": report.coverage_table,
        "importance": [{"column": name, "importance": value} for name, value in report.importance.items()],
        "dependence": [row for dependence in report.partial_dependences for row in dependence.to_table()],
        **build_decision_tables(report.primary_split),
    }
    return {name: table for name, table in tables.items() if table}
