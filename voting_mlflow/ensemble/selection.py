"""Select the vote's rule, members, weights, calibration and cutoffs out of fold, within an optional latency limit."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.weights import WeightObjective, optimize_weights
from voting_mlflow.metrics.scoring import (
    METRICS,
    NON_SQUARED_ERROR_METRICS,
    GroundTruth,
    Metric,
    Predictions,
    fit_validated_temperature,
    get_subsample_slice,
)
from voting_mlflow.options.options import VoteOptions
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.schema import ParsedRows
from voting_mlflow.runtime.voting import Vote

# A member must lower the relative error by this much, plus a further amount per microsecond of its cost per row.
MIN_RELATIVE_GAIN = 3e-4
MIN_GAIN_PER_MICROSECOND = 5e-5
_GREEDY_STEP_COUNT = 20
_SMOOTH_METRICS = ("log_loss", "brier", "rmse", "r2", *NON_SQUARED_ERROR_METRICS)
_MIN_CUTOFF = 1e-9  # probabilities are divided by the cutoffs, so these must be positive
_REQUEST_COUNT = 16  # per latency measurement
_MAX_MEASUREMENT_SECONDS = 0.05
_USABLE_LATENCY_FRACTION = 0.85  # of `max_latency_ms`; the rest is a margin for measurement noise


@dataclass(frozen=True, kw_only=True)
class VoteSettings(VoteOptions):
    """The vote options and the seed, with explicit `weights` keyed by member name."""

    seed: int


def select_cutoffs(
    probabilities: np.ndarray, ground_truth: GroundTruth, metric: Metric, settings: VoteSettings
) -> np.ndarray | None:
    """Return the cutoff of each class, shape (class_count,), or None to predict the most probable class.

    The predicted class maximizes probability / cutoff. The user's threshold takes precedence; otherwise cutoffs are
    tuned for a metric on labels. Accuracy needs none, since the most probable class is optimal.
    """
    if (threshold := _resolve_threshold(probabilities, ground_truth, settings)) is not None:
        threshold = float(np.clip(threshold, _MIN_CUTOFF, 1 - _MIN_CUTOFF))
        return np.array(
            [1 - threshold, threshold] if ground_truth.target.positive_index else [threshold, 1 - threshold]
        )
    if metric.prediction_type != "labels" or metric.name == "accuracy" or settings.voting == "hard":
        return None
    return _tune_cutoffs(probabilities, ground_truth, metric)


def _resolve_threshold(probabilities: np.ndarray, ground_truth: GroundTruth, settings: VoteSettings) -> float | None:
    """Return the positive class's threshold as set by `select_top`, `threshold` or `costs`, or None."""
    if settings.select_top is not None:
        # The threshold lies between two distinct probabilities, since tied rows cannot be separated.
        unique_probabilities, counts = np.unique(
            probabilities[:, ground_truth.target.positive_index], return_counts=True
        )
        edges = np.concatenate([[0.0], unique_probabilities, [1.0]])
        nearest_index = np.abs(1 - np.append(0, counts.cumsum()) / len(probabilities) - settings.select_top).argmin()
        return float(edges[nearest_index : nearest_index + 2].mean())
    if settings.threshold is None and settings.costs:
        # Both decisions cost the same here. On calibrated probabilities it varies less than a tuned threshold.
        return settings.costs["fp"] / (settings.costs["fp"] + settings.costs["fn"])
    return settings.threshold


def _tune_cutoffs(probabilities: np.ndarray, ground_truth: GroundTruth, metric: Metric) -> np.ndarray:
    if probabilities.shape[1] == 2:
        grid_size = 50 if metric.name in METRICS else 9  # a custom metric is slow
        thresholds = np.append(
            np.linspace(0.02, 0.98, grid_size), np.quantile(probabilities[:, 1], np.linspace(0.01, 0.99, grid_size))
        )
        cutoff_grid = [np.array([1 - threshold, threshold]) for threshold in np.unique(thresholds.clip(1e-6, 1 - 1e-6))]
        decisions = ((probabilities[:, 1] > cutoffs[1]).astype(np.intp) for cutoffs in cutoff_grid)
    else:
        # Tune one exponent, from no to full correction for class imbalance. A free cutoff per class overfits.
        class_sizes = (
            np.bincount(ground_truth.y, ground_truth.weights, probabilities.shape[1]) + ground_truth.weights.mean()
        )
        cutoff_grid = [(class_sizes / class_sizes.max()) ** power for power in np.linspace(0, 1.2, 13)]
        decisions = ((probabilities / cutoffs).argmax(axis=1) for cutoffs in cutoff_grid)
    losses = np.nan_to_num(
        [
            ground_truth.compute_loss(metric, Predictions(probabilities, predicted_classes))
            for predicted_classes in decisions
        ],
        nan=np.inf,
    )
    best_indices = np.flatnonzero(losses <= losses.min() + 1e-12)
    return cutoff_grid[best_indices[len(best_indices) // 2]]


@dataclass(frozen=True)
class MemberSelection:
    """A vote over the candidates at `member_indices`."""

    member_indices: list[int]
    vote: Vote

    @classmethod
    def from_single_member(cls, member_index: int, parent_vote: Vote | None = None) -> MemberSelection:
        """Return the selection of one member, with the cutoffs and bounds of `parent_vote`, if any."""
        vote = Vote("soft", np.ones(1))
        return cls(
            [member_index],
            replace(vote, cutoffs=parent_vote.cutoffs, bounds=parent_vote.bounds) if parent_vote else vote,
        )

    def predict(self, member_scores: list[np.ndarray], features: np.ndarray) -> Predictions:
        """Return the vote's predictions. `member_scores` has one (row_count, output_count) array per candidate."""
        return Predictions.from_member_scores(
            self.vote,
            np.array([member_scores[member_index] for member_index in self.member_indices], dtype=np.float64),
            features,
        )


@dataclass(frozen=True, kw_only=True)
class EnsembleSelector:
    """Builds and scores votes over the candidates' out-of-fold predictions."""

    candidates: list[Candidate]
    ground_truth: GroundTruth
    features: np.ndarray  # (row_count, feature_count), for the rows of `ground_truth`
    metric: Metric
    settings: VoteSettings

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def member_scores(self) -> list[np.ndarray]:
        """Each candidate's out-of-fold scores, of shape (row_count, output_count)."""
        return [candidate.oof_scores for candidate in self.candidates]

    def build_ensemble(self, selection: MemberSelection, template_ensemble: Ensemble) -> Ensemble:
        """Return `template_ensemble` with the members and the vote of `selection`."""
        return template_ensemble.with_members(
            [self.candidates[index].member for index in selection.member_indices], selection.vote
        )

    def get_shared_class_weights(self, member_indices: list[int]) -> np.ndarray | None:
        """Return the members' class weights if all of them have the same ones, otherwise None."""
        unique_weights = {self.candidates[index].class_weights for index in member_indices}
        return np.array(unique_weights.pop()) if len(unique_weights) == 1 and all(unique_weights) else None

    def subsample_rows(self, max_value_count: int) -> EnsembleSelector:
        """Return a selector over evenly spaced rows, with about `max_value_count` scores in total."""
        row_slice = get_subsample_slice(
            len(self.ground_truth.y), len(self.candidates) * self.ground_truth.target.output_count, max_value_count
        )
        candidates = [replace(candidate, oof_scores=candidate.oof_scores[row_slice]) for candidate in self.candidates]
        return replace(
            self,
            candidates=candidates,
            ground_truth=self.ground_truth.take(row_slice),
            features=self.features[row_slice],
        )

    def compute_loss(self, selection: MemberSelection) -> float:
        """Return the out-of-fold loss of `selection`, or infinity if the metric is undefined."""
        loss = self.ground_truth.compute_loss(self.metric, selection.predict(self.member_scores, self.features))
        return loss if np.isfinite(loss) else np.inf

    def select_single_member(self, member_index: int) -> MemberSelection:
        """Return the selection of one member. It gets its own cutoffs, except under hard voting."""
        return (
            MemberSelection.from_single_member(member_index)
            if self.settings.voting == "hard"
            else self.select_with_weights({member_index: 1.0}, "soft")
        )

    def select_with_weights(self, weights: dict[int, float], rule: str) -> MemberSelection:
        """Return a vote with `weights`, by candidate index. Only a stacked vote is calibrated, as its meta-model."""
        selection = self._build_selection(weights, "soft" if rule == "auto" else rule)
        return self._add_cutoffs(self._calibrate_vote(selection) if rule == "stacked" else selection)

    def calibrate_selection(self, selection: MemberSelection) -> MemberSelection:
        """Return `selection` with its calibration and cutoffs fitted, as they are for optimized weights."""
        return self._add_cutoffs(self._calibrate_vote(selection))

    def select_by_score(self, member_indices: list[int], rule: str) -> MemberSelection:
        """Return a vote with weights proportional to each member's score, or to 1 / loss if lower is better."""
        losses = np.array(
            [self.compute_loss(self.select_single_member(member_index)) for member_index in member_indices]
        )
        weights = np.maximum(-losses, 0) if self.metric.higher_is_better else 1 / np.maximum(losses, 1e-12)
        return self.select_with_weights(
            dict(zip(member_indices, weights if weights.any() else np.ones(len(member_indices)), strict=True)), rule
        )

    def optimize_selection(
        self, rule: str, extra_penalties: np.ndarray | float = 0.0, fast: bool = False
    ) -> MemberSelection:
        """Return the vote whose members and weights minimize the out-of-fold loss.

        `extra_penalties`, a scalar or one value per candidate, is added to the minimum relative gain of a member.
        `fast` skips most of the greedy search.
        """
        row_microseconds = np.array(
            [candidate.member.predictor.estimate_row_microseconds() for candidate in self.candidates]
        )
        min_gains = MIN_RELATIVE_GAIN + MIN_GAIN_PER_MICROSECOND * row_microseconds + extra_penalties
        if rule == "hard":
            return self._add_cutoffs(self._select_greedily(rule, min_gains, [] if fast else None))
        classes = self.ground_truth.target.classes
        smooth_metric = (
            self.metric if self.metric.name in _SMOOTH_METRICS else METRICS["log_loss" if classes else "rmse"]
        )
        selection = self._optimize_smooth_loss("soft" if rule == "auto" else rule, min_gains)
        if rule == "auto" and classes:
            # Logarithmic pooling is more sensitive to an overconfident member, so it must show a gain.
            stacked_selection = self._optimize_smooth_loss("stacked", min_gains)
            comparison_metric = self.metric if self.metric.name == "roc_auc" else smooth_metric
            selection = (
                stacked_selection
                if self._compute_gain_z_score(stacked_selection, selection, comparison_metric) > 1
                else selection
            )
        selection = self._add_cutoffs(selection)
        if smooth_metric is self.metric or fast:
            return selection
        # Selection on a non-smooth metric is noisy, so its gain must be statistically significant.
        greedy_selection = self._add_cutoffs(
            self._calibrate_vote(self._select_greedily(selection.vote.rule, min_gains, selection.member_indices))
        )
        return (
            greedy_selection if self._compute_gain_z_score(greedy_selection, selection, self.metric) > 3 else selection
        )

    def _build_selection(self, weights: dict[int, float], rule: str) -> MemberSelection:
        """Return an uncalibrated vote over the members with positive weight, or over the first if there is none."""
        member_indices = [int(member_index) for member_index, weight in weights.items() if weight > 0] or [
            int(next(iter(weights)))
        ]
        raw_weights = np.array([weights[member_index] or 1.0 for member_index in member_indices], dtype=np.float64)
        costs = self.settings.costs
        return MemberSelection(
            member_indices,
            Vote(
                rule,
                raw_weights / raw_weights.sum(),
                ties=self.settings.ties,
                seed=self.settings.seed,
                bounds=self.settings.bounds,
                costs=(costs["fn"], costs["fp"]) if costs else None,
            ),
        )

    def _optimize_smooth_loss(self, rule: str, min_gains: np.ndarray) -> MemberSelection:
        solution = optimize_weights(
            WeightObjective.from_member_scores(self.member_scores, self.ground_truth, rule, self.metric.name), min_gains
        )
        return self._calibrate_vote(
            self._build_selection(dict(zip(solution.member_indices, solution.weights, strict=True)), rule)
        )

    def _calibrate_vote(self, selection: MemberSelection) -> MemberSelection:
        """Return `selection` with a fitted scale and bias, where the task, the rule and the metric allow them."""
        ground_truth = self.ground_truth
        pooled_scores = selection.vote.pool_scores(
            np.array([self.member_scores[member_index] for member_index in selection.member_indices], dtype=np.float64)
        )
        if ground_truth.target.classes:
            # Calibration on unweighted rows cancels the members' class weights, which only `costs` requires.
            class_weights = None if self.settings.costs else self.get_shared_class_weights(selection.member_indices)
            scale, bias = fit_validated_temperature(pooled_scores, ground_truth.apply_class_weights(class_weights))
            if selection.vote.rule == "soft" and scale == 1 and not bias.any():
                return selection
        elif selection.vote.rule == "stacked" and self.metric.name not in NON_SQUARED_ERROR_METRICS:
            (variance, covariance), _ = np.cov(
                pooled_scores[:, 0], ground_truth.y, aweights=ground_truth.weights, ddof=0
            )
            scale = max(float(covariance / variance), 0.0) if variance > 0 else 1.0
            bias = np.array([np.average(ground_truth.y - scale * pooled_scores[:, 0], weights=ground_truth.weights)])
        else:
            return selection
        return replace(selection, vote=replace(selection.vote, scale=scale, bias=bias))

    def _add_cutoffs(self, selection: MemberSelection) -> MemberSelection:
        if not self.ground_truth.target.classes:
            return selection
        cutoffs = select_cutoffs(
            selection.predict(self.member_scores, self.features).scores,
            self.ground_truth,
            self.metric,
            replace(self.settings, voting=selection.vote.rule),
        )
        return replace(selection, vote=replace(selection.vote, cutoffs=cutoffs))

    def _select_greedily(
        self, rule: str, min_gains: np.ndarray, initial_indices: list[int] | None = None
    ) -> MemberSelection:
        """Run greedy forward selection with replacement on the metric, and return the vote of the best step.

        With `initial_indices`, run fewer steps, over those members and the five best.
        """
        subsample = self.subsample_rows(150_000)
        single_losses = np.array(
            [
                subsample.compute_loss(MemberSelection.from_single_member(member_index))
                for member_index in range(len(min_gains))
            ]
        )
        pool_indices = list(
            dict.fromkeys(
                [
                    *np.argsort(single_losses, kind="stable")[: 12 if initial_indices is None else 5].tolist(),
                    *(initial_indices or []),
                ]
            )
        )
        vote_counts: dict[int, float] = {}
        steps: list[tuple[float, int, dict[int, float]]] = []
        for _ in range(_GREEDY_STEP_COUNT if initial_indices is None else _GREEDY_STEP_COUNT // 3):
            proposals = [
                vote_counts | {member_index: vote_counts.get(member_index, 0) + 1} for member_index in pool_indices
            ]
            losses = [subsample.compute_loss(subsample._build_selection(proposal, rule)) for proposal in proposals]
            losses = [
                loss + abs(loss) * min_gains[list(proposal)].sum() / 10
                for loss, proposal in zip(losses, proposals, strict=True)
            ]
            vote_counts = proposals[int(np.argmin(losses))]
            steps.append((min(losses), len(steps), vote_counts))
        return self._build_selection(min(steps)[2], rule)

    def _compute_gain_z_score(self, challenger: MemberSelection, baseline: MemberSelection, metric: Metric) -> float:
        """Return the challenger's gain in standard errors, estimated by a jackknife over 20 blocks of rows."""
        baseline_scorer, challenger_scorer = (
            metric.build_scorer(
                self.ground_truth.y, selection.predict(self.member_scores, self.features), self.ground_truth.target
            )
            for selection in (baseline, challenger)
        )
        block_indices = np.random.default_rng(0).permutation(len(self.ground_truth.y)) % 20
        with np.errstate(all="ignore"):
            jackknife_weights = (
                self.ground_truth.weights * (block_indices != block_index) for block_index in range(20)
            )
            gains = np.array(
                [metric.to_loss(baseline_scorer(weights) - challenger_scorer(weights)) for weights in jackknife_weights]
            )
            return float(gains.mean() / (gains.std() * np.sqrt(19) + 1e-300))


def measure_row_latency_ms(ensemble: Ensemble, rows: ParsedRows | None = None) -> float:
    """Return the median time from a one-row DataFrame to its prediction.

    Each request is a new DataFrame with a different row, because pandas and the CPU both cache repeated input.
    """
    frame = (
        pd.DataFrame([ensemble.example] * _REQUEST_COUNT)
        if rows is None
        else ensemble.schema.to_frame(_sample_rows(rows)).infer_objects()
    )
    return _measure_median_ms(ensemble.predict, (frame.iloc[[index % len(frame)]] for index in range(_REQUEST_COUNT)))


def select_within_latency(
    selector: EnsembleSelector, max_latency_ms: float, template_ensemble: Ensemble, rows: ParsedRows
) -> MemberSelection:
    """Return an optimized vote that meets `max_latency_ms`, or a single fast member if none does.

    The penalty on member latency is doubled until the vote is fast enough.
    """
    rule = selector.settings.voting

    def measure_latency_ms(selection: MemberSelection) -> float:
        return measure_row_latency_ms(selector.build_ensemble(selection, template_ensemble), rows)

    if measure_latency_ms(selection := selector.optimize_selection(rule)) <= _USABLE_LATENCY_FRACTION * max_latency_ms:
        return selection
    batch = template_ensemble.encode_rows(_sample_rows(rows))
    member_latencies_ms = np.array(
        [
            _measure_median_ms(partial(_predict_one_row, candidate.member.predict, batch), range(_REQUEST_COUNT))
            for candidate in selector.candidates
        ]
    )
    overhead_ms = (
        measure_latency_ms(selector.select_single_member(int(member_latencies_ms.argmin()))) - member_latencies_ms.min()
    )
    # If parsing alone exceeds the limit, saving a few more microseconds would cost much accuracy.
    available_ms = max(
        _USABLE_LATENCY_FRACTION * max_latency_ms - overhead_ms,
        member_latencies_ms.min(),
        0.2 * overhead_ms if overhead_ms > max_latency_ms else 0,
    )
    fast_indices = np.flatnonzero(member_latencies_ms <= available_ms)
    fast_selector = replace(
        selector, candidates=[selector.candidates[member_index] for member_index in fast_indices]
    ).subsample_rows(600_000)
    for penalty in 1e-3 * 2.0 ** np.arange(12):
        fast_selection = fast_selector.optimize_selection(
            rule, extra_penalties=penalty * member_latencies_ms[fast_indices] / available_ms, fast=True
        )
        selection = MemberSelection(fast_indices[fast_selection.member_indices].tolist(), fast_selection.vote)
        if len(selection.member_indices) == 1 or (
            member_latencies_ms[selection.member_indices].sum() <= available_ms
            and measure_latency_ms(selection) <= overhead_ms + available_ms
        ):
            break
    return selection


def _sample_rows(rows: ParsedRows) -> ParsedRows:
    return rows.take(np.linspace(0, len(rows) - 1, _REQUEST_COUNT).astype(np.intp)).drop_unused_levels()


def _predict_one_row(predict: Callable[[EncodedBatch], Any], batch: EncodedBatch, index: int) -> None:
    predict(batch.take(slice(index, index + 1)))


def _measure_median_ms(predict: Callable[[Any], Any], requests: Iterable[Any]) -> float:
    """Return the median duration of `predict`. The first request is excluded, since it may load a compiled kernel."""
    durations: list[float] = []
    for request in requests:
        start_time = time.perf_counter()
        predict(request)
        durations.append(time.perf_counter() - start_time)
        if sum(durations[1:]) > _MAX_MEASUREMENT_SECONDS:
            break
    return 1000 * statistics.median(durations[1:])
