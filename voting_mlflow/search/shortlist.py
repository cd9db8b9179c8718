"""The candidates that are retained during the search, and their interim ensemble weights."""

import time
from dataclasses import dataclass, field

import numpy as np

from voting_mlflow.ensemble.candidates import Candidate, Trial
from voting_mlflow.ensemble.weights import WeightObjective
from voting_mlflow.execution.job import FitJob
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.trials import RunningTrial


@dataclass
class Shortlist:
    """The portfolio's candidates, each study's best ones, and extra candidates that add diversity to the ensemble."""

    job: FitJob
    candidates: list[Candidate] = field(default_factory=list)  # grouped by study, in ascending order of loss
    _weights: dict[tuple[str, int], float] = field(default_factory=dict)
    _ensemble_scores: np.ndarray = field(default_factory=lambda: np.empty(0))  # (validation_row_count, output_count)
    _is_stale: bool = False
    _next_refresh_time: float = 0.0

    @property
    def extra_capacity(self) -> int:
        """The number of candidates that may be retained for their weight alone.

        It is 0 without a time budget, because the result would depend on the order in which trials finish. It is also
        0 for time-ordered data, where errors are correlated within a period, so that the effective sample is small.
        """
        if not self.job.metadata.has_time_budget or self.job.metadata.is_time_ordered:
            return 0
        return min(
            max(len(self.job.validation_indices) // POLICY.rows_per_extra_candidate - 3, 0),
            POLICY.max_extra_candidate_count,
        )

    def add_candidate(self, candidate: Candidate) -> None:
        """Insert `candidate`, and evict the candidates that no longer qualify."""
        source_number = _get_trial(candidate).source_trial_number
        # A lower-rung trial is replaced by a better repetition. It could only add weight as a second seed, which the
        # refit provides at a lower cost.
        retained_candidates = [
            other
            for other in self.candidates
            if _get_key(other) != (candidate.study_name, source_number)
            or _get_sort_key(other) < _get_sort_key(candidate)
        ]
        sorted_candidates = sorted([*retained_candidates, candidate], key=_get_sort_key)
        # This order is independent of which worker finished first.
        ranked_candidates = [
            (rank, other)
            for study_name in self.job.families
            for rank, other in enumerate(other for other in sorted_candidates if other.study_name == study_name)
        ]
        self.candidates = [other for _, other in ranked_candidates]
        extra_keys = [
            _get_key(other)
            for rank, other in ranked_candidates
            if rank >= POLICY.top_candidate_count and not _get_trial(other).from_portfolio
        ]
        self._is_stale |= self.extra_capacity > 0 or _get_key(candidate) not in extra_keys or source_number is not None
        if source_number is not None:
            self._next_refresh_time = 0.0  # the reserved time depends on the weights, so they must be current
        if extra_keys and self.extra_capacity:
            self._refresh_weights()
        # A candidate is retained at least until its weight has been computed.
        extra_weights = {key: self._weights.get(key, POLICY.min_candidate_weight) for key in extra_keys}
        evicted_keys = {
            key
            for rank, key in enumerate(sorted(extra_keys, key=lambda key: -extra_weights[key]))
            if rank >= self.extra_capacity or extra_weights[key] < POLICY.min_candidate_weight
        }
        self.candidates = [other for other in self.candidates if _get_key(other) not in evicted_keys]

    def get_best_candidates(self) -> list[Candidate]:
        """Return the candidate with the lowest loss in each study."""
        return list({candidate.study_name: candidate for candidate in reversed(self.candidates)}.values())

    def get_weighted_candidates(self) -> list[tuple[Candidate, float]]:
        """Return every candidate with its interim weight."""
        self._refresh_weights()
        return [(candidate, self._weights.get(_get_key(candidate), 0.0)) for candidate in self.candidates]

    def get_weighted_trials(self) -> list[tuple[Trial, float]]:
        """Return the trials that have a nonzero interim weight, with that weight."""
        return [(_get_trial(candidate), weight) for candidate, weight in self.get_weighted_candidates() if weight]

    def get_member_weights(self) -> dict[str, float]:
        """Return the total interim weight of each member that has a complete trial."""
        member_weights: dict[str, float] = {}
        for candidate, weight in self.get_weighted_candidates():
            member_weights[candidate.study_name] = member_weights.get(candidate.study_name, 0.0) + weight
        return member_weights

    def has_capacity_for(self, trial: RunningTrial) -> bool:
        """Return whether `trial` would be retained for its weight, even with a high loss."""
        return (
            self.extra_capacity > 0
            and bool(self.candidates)
            and self.estimate_trial_weight(trial) > POLICY.pruning_exemption_weight
        )

    def estimate_trial_weight(self, trial: RunningTrial) -> float:
        """Return the weight that `trial` receives on its first fold when combined with the interim ensemble."""
        self._refresh_weights()
        result = trial.results[0]
        row_indices = self.job.folds[0].valid
        assert result.scores is not None
        _, predictions = self.job.calibrate_scores(
            trial.proposal.member_name, trial.proposal.params, result.link_type, result.scores, row_indices
        )
        weights = self._solve_weights(
            [self._ensemble_scores[: len(row_indices)], predictions],
            row_indices,
            "stacked" if self.job.metadata.output_count > 2 else "soft",
        )
        return float(weights[1] / max(weights.sum(), 1e-9))

    def _solve_weights(self, member_scores: list[np.ndarray], row_indices: np.ndarray, voting: str) -> np.ndarray:
        return (
            WeightObjective.from_member_scores(
                member_scores, self.job.ground_truth.take(row_indices), voting, self.job.objective.name
            )
            .solve_weights(np.arange(len(member_scores)))
            .weights
        )

    def _refresh_weights(self) -> None:
        """Recompute stale weights, unless that would exceed `reweighting_time_fraction` of the driver's time."""
        start_time = time.monotonic()
        if self._is_stale and start_time > self._next_refresh_time:
            member_scores = [candidate.oof_scores for candidate in self.candidates]
            weights = self._solve_weights(member_scores, self.job.validation_indices, "soft")
            self._weights = dict(zip(map(_get_key, self.candidates), weights, strict=True))
            self._ensemble_scores = np.sum(
                [weight * scores for weight, scores in zip(weights, member_scores, strict=True) if weight], axis=0
            )
            self._is_stale = False
            self._next_refresh_time = start_time + (time.monotonic() - start_time) / POLICY.reweighting_time_fraction


def _get_trial(candidate: Candidate) -> Trial:
    assert candidate.trial is not None
    return candidate.trial


def _get_sort_key(candidate: Candidate) -> tuple[float, int]:
    return _get_trial(candidate).loss, _get_trial(candidate).number


def _get_key(candidate: Candidate) -> tuple[str, int]:
    return candidate.study_name, _get_trial(candidate).number
