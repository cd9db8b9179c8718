"""Decide whether a challenger is better than a baseline model, from out-of-sample predictions of both."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from voting_mlflow.evaluation.scores import IntervalEstimate, bootstrap_scores
from voting_mlflow.evaluation.training_report import format_estimate
from voting_mlflow.formatting import format_number
from voting_mlflow.metrics.scoring import GroundTruth, Metric, Predictions
from voting_mlflow.options.options import DEFAULT_ALIAS

MIN_COMPARISON_ROW_COUNT = 30
_MIN_RECENT_ROW_COUNT = 200
_RECENT_ROW_FRACTION = 0.2
_INTERVAL_Z_SCORE = 1.96  # the half-width of a 95% interval, in standard errors
_SECOND_TEST_MARGIN = 0.4  # standard errors; keeps the false positive rate of two tests at that of one
_MIN_VETO_ROW_FRACTION = 0.1
_RANKING_METRICS = ("roc_auc", "average_precision")
_PERMUTATION_COUNT = 199
_CRITICAL_RANK = 5  # a gain above the 5th largest of 199 permuted gains has a one-sided p-value of at most 2.5%
_RELATIVE_TOLERANCE = 1e-9  # smaller differences between scores are rounding error


@dataclass(frozen=True)
class PromotionDecision:
    """The result of `promote`. Fields that were not measured are None.

    Attributes
    ----------
    promoted : bool
        Whether the challenger became the champion or, in a dry run, would have.
    reason : str
        The explanation of the decision.
    rows : int
        The number of rows that the two versions were compared on.
    version, champion : int or None
        The challenger's version, and the champion's version before this decision.
    metric : str or None
        The name of the metric that the decision is based on.
    score, champion_score : float or None
        The challenger's and the champion's scores.
    gain, gain_low, gain_high : float or None
        The challenger's improvement in `metric`, and the limits of its confidence interval.
    latency_ms : float or None
        The challenger's one-row latency.
    alias : str
        The alias of the champion.
    dry_run : bool
        Whether the decision was made without writing to the registry.
    """

    promoted: bool
    reason: str
    rows: int = 0
    version: int | None = None
    champion: int | None = None
    metric: str | None = None
    score: float | None = None
    champion_score: float | None = None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    latency_ms: float | None = None
    alias: str = DEFAULT_ALIAS
    dry_run: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelPredictions:
    """One model's out-of-sample predictions, with the quantities that determine their selection bias."""

    predictions: Predictions
    is_used_in_selection: np.ndarray  # mask of the rows whose predictions are out of fold
    oof_row_count: int = 0  # the model's total number of out-of-fold rows, including those of other tables
    trial_count: int = 0

    def take(self, row_indices: np.ndarray) -> ModelPredictions:
        return replace(
            self,
            predictions=self.predictions.take(row_indices),
            is_used_in_selection=self.is_used_in_selection[row_indices],
        )

    @property
    def selection_bias(self) -> float:
        """The maximum upward bias of the gain from model selection on these rows, in standard errors.

        The best of n equally good trials has a gain of about sqrt(ln n). The added 1 accounts for the selection of
        early-stopping rounds and weights.
        """
        if not self.is_used_in_selection.any():
            return 0.0
        overlap = np.count_nonzero(self.is_used_in_selection) / math.sqrt(
            len(self.is_used_in_selection) * self.oof_row_count
        )
        return math.sqrt(1 + math.log(max(self.trial_count, 1))) * min(overlap, 1.0)


@dataclass(frozen=True, kw_only=True)
class PromotionCriteria:
    """The limits that a challenger must meet, in addition to a significant gain."""

    min_gain: float = 0.0
    latency_limit_ms: float | None = None


def select_recent_rows(times: np.ndarray, training_end_times: list[float]) -> np.ndarray:
    """Return the mask of the rows that decide a promotion in time order. `times` has shape (row_count,).

    These are the rows after the training periods of both versions. If they are too few, they are the rows after the
    earlier period or, failing that, the latest rows.
    """
    if training_end_times:
        is_new_to_one = times > min(training_end_times)
        min_row_count = max(MIN_COMPARISON_ROW_COUNT, _MIN_VETO_ROW_FRACTION * is_new_to_one.sum())
        for mask in (times > max(training_end_times), is_new_to_one):
            if mask.sum() >= min_row_count:
                return mask
    return times >= np.sort(times)[-max(_MIN_RECENT_ROW_COUNT, int(_RECENT_ROW_FRACTION * len(times))) :][0]


@dataclass(frozen=True, kw_only=True)
class ModelComparison:
    """A paired comparison of a challenger and a baseline model on the same rows."""

    ground_truth: GroundTruth
    groups: np.ndarray | None
    metric: Metric
    challenger: ModelPredictions
    baseline: ModelPredictions
    baseline_name: str
    latency_ms: float  # the challenger's
    seed: int
    decision_metrics: tuple[Metric, ...] = ()  # of both versions' operating points; none of them may get worse
    new_decision_metric: Metric | None = None  # of the challenger's operating point, if the baseline's differs
    is_recent_subset: bool = False  # earlier rows were excluded by `select_recent_rows`
    source_row_count: int | None = None  # set if the compared rows come from a sample of the source

    def decide_promotion(self, criteria: PromotionCriteria) -> PromotionDecision:
        """Promote a challenger that is better in `metric` or `new_decision_metric`, unless its decisions are worse."""
        decision = self._compare_scores(criteria)
        is_inconclusive = not decision.promoted and (decision.gain_high or 0.0) >= 0
        # `min_gain` is in the units of `metric`, so it cannot be reached in another one.
        if is_inconclusive and self.new_decision_metric and not criteria.min_gain:
            alternative = replace(self, metric=self.new_decision_metric)._compare_scores(criteria)
            decision = alternative if alternative.promoted else decision
        for metric in self.decision_metrics:
            score = self.ground_truth.compute_score(metric, self.challenger.predictions)
            baseline_score = self.ground_truth.compute_score(metric, self.baseline.predictions)
            if metric.to_loss(score - baseline_score) > _RELATIVE_TOLERANCE * abs(baseline_score):
                reason = (
                    f"Its decisions are worse. On {len(self.ground_truth.y):,} rows, its {metric.name} is "
                    f"{format_number(score)} against {format_number(baseline_score)} for {self.baseline_name}."
                )
                return replace(decision, promoted=False, reason=reason) if decision.promoted else decision
        return decision

    def _compare_scores(self, criteria: PromotionCriteria) -> PromotionDecision:
        """Test the gain on all rows. A second test, on the rows unused in model selection, can override the result."""
        unbiased_indices = np.flatnonzero(~self.challenger.is_used_in_selection & ~self.baseline.is_used_in_selection)
        has_second_test = MIN_COMPARISON_ROW_COUNT <= len(unbiased_indices) < len(self.ground_truth.y)
        lower_margin = max(self.challenger.selection_bias, _SECOND_TEST_MARGIN if has_second_test else 0.0)
        decision = self._test_gain(criteria, lower_margin=lower_margin, upper_margin=self.baseline.selection_bias)
        if not has_second_test:
            return decision
        # Fold models are trained on fewer rows than the served model, which can bias the gain either way.
        second_decision = self._take_rows(unbiased_indices)._test_gain(
            criteria, lower_margin=_SECOND_TEST_MARGIN, upper_margin=_SECOND_TEST_MARGIN
        )
        if not decision.promoted:
            return second_decision if second_decision.promoted else decision
        if len(unbiased_indices) >= _MIN_VETO_ROW_FRACTION * decision.rows and (second_decision.gain or 0.0) < 0:
            return replace(
                second_decision,
                reason=f"{second_decision.reason} It is better only if out-of-fold predictions are included.",
            )
        return decision

    def _take_rows(self, row_indices: np.ndarray) -> ModelComparison:
        return replace(
            self,
            ground_truth=self.ground_truth.take(row_indices),
            groups=None if self.groups is None else self.groups[row_indices],
            challenger=self.challenger.take(row_indices),
            baseline=self.baseline.take(row_indices),
        )

    def _test_gain(self, criteria: PromotionCriteria, *, lower_margin: float, upper_margin: float) -> PromotionDecision:
        """Decide from the gain's confidence interval, widened by the two margins, which are in standard errors."""
        score, (gain,) = bootstrap_scores(
            self.ground_truth,
            self.groups,
            self.metric,
            self.challenger.predictions,
            [self.baseline.predictions],
            self.seed,
        )
        standard_error = (gain.high - gain.low) / (2 * _INTERVAL_Z_SCORE)
        lower_bound = gain.low - lower_margin * standard_error
        if lower_bound > 0:
            lower_bound = min(
                lower_bound,
                gain.value
                - self._compute_critical_gain() * (1 + lower_margin / _INTERVAL_Z_SCORE + _RELATIVE_TOLERANCE),
            )
        gain = IntervalEstimate(gain.value, lower_bound, gain.high + upper_margin * standard_error)
        rejection_reason = self._get_rejection_reason(gain, criteria)
        baseline_score = self.ground_truth.compute_score(self.metric, self.baseline.predictions)
        reason = (
            f"{rejection_reason or 'It is better'}. "
            f"On out-of-sample predictions for {len(self.ground_truth.y):,} "
            f"{'recent rows' if self.is_recent_subset else 'rows'}, "
            f"its {self.metric.name} is {format_number(score.value)} against {format_number(baseline_score)} "
            f"for {self.baseline_name}, a gain of {format_estimate(gain, 2)}."
        )
        if self.source_row_count:
            reason += f" The compared rows come from a sample of the source's {self.source_row_count:,} rows."
        return PromotionDecision(
            promoted=rejection_reason is None,
            reason=reason,
            rows=len(self.ground_truth.y),
            metric=self.metric.name,
            score=score.value,
            champion_score=baseline_score,
            gain=gain.value,
            gain_low=gain.low,
            gain_high=gain.high,
            latency_ms=self.latency_ms,
        )

    def _compute_critical_gain(self) -> float:
        """Return the gain that a paired permutation test requires, with the two predictions swapped by row or group.

        The test is exact at every size, whereas the bootstrap interval is too narrow if few rows differ.
        """
        ground_truth = self.ground_truth
        model_predictions = (self.challenger.predictions, self.baseline.predictions)
        model_scores = [predictions.scores for predictions in model_predictions]
        if self.metric.name in _RANKING_METRICS:  # a difference in calibration would only add variance
            model_scores = [pd.DataFrame(scores).rank().to_numpy() for scores in model_scores]
        stacked = Predictions(
            np.concatenate(model_scores),
            np.concatenate([predictions.point_predictions for predictions in model_predictions]),
        )
        weights = np.tile(ground_truth.weights, 2)
        group_codes = np.arange(len(ground_truth.y)) if self.groups is None else pd.factorize(self.groups)[0]
        rng = np.random.default_rng(self.seed)
        gains = []
        with np.errstate(all="ignore"):
            scorer = self.metric.build_scorer(np.tile(ground_truth.y, 2), stacked, ground_truth.target)
            for _ in range(_PERMUTATION_COUNT):
                is_swapped = rng.integers(2, size=group_codes.max() + 1, dtype=bool)[group_codes]
                mask = np.concatenate([is_swapped, ~is_swapped])
                gains.append(scorer(weights * mask) - scorer(weights * ~mask))
        return float(np.sort(np.nan_to_num(gains, nan=np.inf))[-_CRITICAL_RANK])

    def _get_rejection_reason(self, gain: IntervalEstimate, criteria: PromotionCriteria) -> str | None:
        if gain.high < 0:
            return "It is worse"
        if not gain.low > 0:
            return "It is not clearly better"
        if gain.value < criteria.min_gain:
            return f"Its gain is below min_gain={criteria.min_gain:g}"
        if criteria.latency_limit_ms and self.latency_ms > criteria.latency_limit_ms:
            return (
                f"Its latency of {self.latency_ms:.2g} ms per row "
                f"is above the limit of {criteria.latency_limit_ms:g} ms"
            )
        return None
