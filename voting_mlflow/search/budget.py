"""The time budget, and its allocation to folds, fits and rungs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from voting_mlflow.ensemble.candidates import Trial
from voting_mlflow.search.policy import POLICY


@dataclass
class Deadline:
    """The time budget of one run, measured on a monotonic clock."""

    budget_seconds: float
    start_time: float = field(default_factory=time.monotonic)
    is_interrupted: bool = False
    clock: Callable[[], float] = time.monotonic
    paused_seconds: float = 0.0  # kernel compilation, and the part of `launcher_seconds` that is not counted
    launcher_seconds: float = 0.0  # the part of the budget that `mlflow run` itself uses

    @property
    def has_time_budget(self) -> bool:
        """Whether the budget is finite. If not, measured durations must not affect which trials run."""
        return math.isfinite(self.budget_seconds)

    @property
    def elapsed_seconds(self) -> float:
        """The time since `start_time`, excluding `paused_seconds`."""
        return self.clock() - self.start_time - self.paused_seconds

    @property
    def remaining_seconds(self) -> float:
        """The unused budget: negative after the deadline, and 0 after an interrupt."""
        return 0.0 if self.is_interrupted else self.budget_seconds - self.elapsed_seconds


@dataclass(frozen=True)
class SearchPlan:
    """The fold layout and fit budget of a search. The field names are keys of a checkpoint's `state.json`."""

    parts: int  # the number of splits that the rows are partitioned into
    folds: int  # the number of those splits that are used for validation
    fit_seconds: float  # the target duration of one fit of a main family
    feature_seconds: float  # the budget that determines the feature count; a resumed run must reuse it

    @property
    def low_fidelity_seconds(self) -> float:
        """The fit budget on the first of two rungs, or infinity if a second rung would save too little time."""
        rung_fit_seconds = max(self.fit_seconds / POLICY.rung_reduction_factor, POLICY.min_low_fidelity_seconds)
        return rung_fit_seconds if POLICY.min_rung_speedup * rung_fit_seconds < self.fit_seconds else math.inf


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
    """The time and workers that are available to a run, from which its `SearchPlan` is derived."""

    total_seconds: float
    worker_count: int
    includes_refit: bool  # the selected members will be refitted on all rows

    @property
    def trial_seconds(self) -> float:
        """The core-seconds available to one trial of a main family."""
        return max(self.total_seconds, 1.0) * self.worker_count / POLICY.main_trial_count

    def create_plan(
        self,
        row_count: int,
        requested_fold_count: int | None,
        boosting_seconds: float,
        *,
        is_time_ordered: bool = False,
    ) -> SearchPlan:
        """Return the plan for a new run. `boosting_seconds` is the estimated duration of a typical boosting fit."""
        fits_per_trial = self.trial_seconds / boosting_seconds
        if requested_fold_count:
            split_count = fold_count = requested_fold_count
        elif row_count < POLICY.small_dataset_row_count and fits_per_trial > 16:
            split_count = fold_count = 8
        elif row_count < POLICY.large_dataset_row_count:
            split_count = POLICY.default_split_count
            # With a refit, the fold models are not served, so the folds only have to provide enough validation rows.
            # Time-ordered folds are more valuable, because each covers a different period.
            folds_per_fit = 1.5 if not self.includes_refit else 0.15 if is_time_ordered else 0.05
            min_fold_count = max(
                1 + self.includes_refit, math.ceil(POLICY.min_validation_row_count / (row_count / split_count))
            )
            fold_count = int(min(split_count, max(min_fold_count, fits_per_trial * folds_per_fit)))
        else:
            # One validation split is sufficient, and more training rows gain more than more folds.
            # A time-ordered split is larger, because it has to span more than one seasonal peak or trough.
            split_count = 4 if is_time_ordered else max(10, row_count // POLICY.large_dataset_row_count)
            fold_count = int(max(1, min(3, fits_per_trial / 2)))
        return SearchPlan(
            split_count, fold_count, self._compute_fit_seconds(split_count, fold_count), self.total_seconds
        )

    def extend_plan(self, plan: SearchPlan) -> SearchPlan:
        """Return `plan` with a fit budget that may be larger. The folds are kept, so that trials stay comparable."""
        return replace(plan, fit_seconds=max(plan.fit_seconds, self._compute_fit_seconds(plan.parts, plan.folds)))

    def _compute_fit_seconds(self, split_count: int, fold_count: int) -> float:
        if not math.isfinite(self.total_seconds):
            return POLICY.untimed_fit_seconds
        # The time saved by skipping folds goes to more trials. Larger trials would use it up again in the refit.
        effective_fold_count = max(fold_count, 3.5) if split_count == POLICY.default_split_count else fold_count
        return min(
            self.trial_seconds / (effective_fold_count + 0.8 if self.includes_refit else fold_count),
            max(self.total_seconds, 1.0) / POLICY.sequential_stage_count,
        )


@dataclass(kw_only=True)
class RungScheduler:
    """Decides which low-fidelity trials are repeated on the next rung, when, and with what fit budget."""

    get_weighted_trials: Callable[[], Sequence[tuple[Trial, float]]]
    max_fit_seconds: float
    stage_count: float  # sequential fits from a next-rung trial's first fold to its refit
    max_core_seconds: float = 0.0  # the cost of the most expensive next-rung trial that has started
    _processed_keys: set[tuple[str, int]] = field(default_factory=set)

    @property
    def pending_trials(self) -> list[tuple[Trial, float]]:
        """The trials that qualify for the next rung, with their weights, in descending order of weight."""
        return [
            (trial, weight)
            for trial, weight in sorted(self.get_weighted_trials(), key=lambda pair: -pair[1])
            if weight > POLICY.min_next_rung_weight
            and POLICY.min_budget_growth * trial.fit_budget_seconds < self.max_fit_seconds
            and (trial.member, trial.number) not in self._processed_keys
        ]

    def is_next_rung_due(self, *, elapsed_seconds: float, remaining_seconds: float) -> bool:
        """Return whether to start the next rung. With many workers the fits are longer, so it starts earlier."""
        return elapsed_seconds > POLICY.first_rung_fraction * (elapsed_seconds + remaining_seconds) or (
            remaining_seconds < self.stage_count * self.max_fit_seconds and elapsed_seconds > remaining_seconds / 2
        )

    def is_first_rung_closed(self, remaining_core_seconds: float) -> bool:
        """Return whether too little time remains for a new low-fidelity trial to reach the next rung."""
        return 0 < remaining_core_seconds < 1.5 * self.max_core_seconds

    def allocate_fit_seconds(
        self,
        pending_trials: Sequence[tuple[Trial, float]],
        *,
        remaining_seconds: float,
        available_fit_seconds: float,
        worker_count: int,
    ) -> float | None:
        """Mark the first pending trial as processed, and return its next fit budget, or None if that is too small.

        `available_fit_seconds` is the fit budget that one trial would get from all the remaining time. It is divided
        among the pending trials in proportion to their weights.
        """
        trial, weight = pending_trials[0]
        self._processed_keys.add((trial.member, trial.number))
        min_seconds = POLICY.min_budget_growth * trial.fit_budget_seconds
        fraction = weight / sum(pending_weight for _, pending_weight in pending_trials[: 1 + worker_count])
        # An allocation below `min_seconds` is raised at the expense of the trials with lower weights.
        rung_fit_seconds = min(
            max(fraction * available_fit_seconds, min(min_seconds, available_fit_seconds)),
            remaining_seconds / self.stage_count,
        )
        return rung_fit_seconds if rung_fit_seconds > 0.75 * min_seconds else None
