"""Decide which fit runs next, from the deadline and the results so far. An executor runs the fits.

After the first trial, each cheap family gets one trial, and the rest of the portfolio follows by priority. The
remaining time is allocated in proportion to the members' ensemble weights. A long budget has two rungs: trials first
run at low fidelity, and those that receive ensemble weight are repeated with a larger fit budget.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from voting_mlflow.ensemble.candidates import TrialState
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask, TaskResult
from voting_mlflow.families.base import DEFERRED_PRIORITY
from voting_mlflow.search.budget import Deadline, RungScheduler
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.shortlist import Shortlist
from voting_mlflow.search.study import MemberStudy
from voting_mlflow.search.trials import RunningTrial, TrialProposal

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings:
    """The properties of the folds and the options that affect scheduling."""

    fold_count: int
    first_fold_row_count: int  # validation rows
    row_ratio: float = 1.25  # the rows of the search divided by a fold's training rows
    refit_row_ratio: float = 0.0  # the same ratio for the final refit, or 0 if there is none
    low_fidelity_seconds: float = math.inf  # the fit budget on the first rung, if there are two rungs
    refits_trials: bool = False  # every trial ends with a fit on all the rows of the search
    fit_timeout: float = math.inf
    has_explicit_members: bool = False  # `members` was set explicitly, so each gets one trial before any gets two
    optimizes_weights: bool = True
    requires_all_members: bool = False  # explicit `weights` refer to every member


@dataclass(kw_only=True)
class SearchScheduler:
    """The `TaskScheduler` of the search."""

    studies: Mapping[str, MemberStudy]  # by member name
    shortlist: Shortlist
    cost_model: CostModel
    deadline: Deadline
    settings: SchedulerSettings
    # Returns the duration of the stages after the search. Its argument is whether to include the refit's extra seeds.
    estimate_reserved_seconds: Callable[[bool], float]
    on_trial_end: Callable[[RunningTrial, TrialState], None]
    worker_count: int = 1
    _running_trials: dict[tuple[str, int], RunningTrial] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._reserved_seconds = self.estimate_reserved_seconds(True)
        missing_seconds = max(POLICY.min_search_seconds - self.remaining_seconds, 0.0)
        self.deadline.paused_seconds += min(missing_seconds, self.deadline.launcher_seconds)
        self._startup_seconds = self.deadline.elapsed_seconds
        settings = self.settings
        self._rung_scheduler = RungScheduler(
            get_weighted_trials=self.shortlist.get_weighted_trials
            if math.isfinite(settings.low_fidelity_seconds)
            else list,
            max_fit_seconds=self.cost_model.metadata.fit_budget_seconds,
            stage_count=1.2 * (min(settings.fold_count, 2) + settings.refits_trials + settings.refit_row_ratio),
        )

    @property
    def remaining_seconds(self) -> float:
        return self.deadline.remaining_seconds - self._reserved_seconds

    @property
    def is_busy(self) -> bool:
        return bool(self._running_trials)

    @property
    def is_finished(self) -> bool:
        busy_names = {member_name for member_name, _ in self._running_trials}
        exhausted_names = [
            name for name, study in self.studies.items() if not (study.can_propose or name in busy_names)
        ]
        return (
            (self.settings.requires_all_members and any(map(self._is_result_required, exhausted_names)))
            or (len(exhausted_names) == len(self.studies) and not self._rung_scheduler.pending_trials)
            or (self.remaining_seconds <= 0 and not self._is_in_grace_period())
        )

    def create_next_task(self, worker_count: int) -> FitTask | None:
        self.worker_count = worker_count
        trial = (
            next((trial for trial in self._running_trials.values() if trial.can_start_next_fit(eager=False)), None)
            or self._start_next_rung_trial()
            or self._start_new_trial()
            or self._find_trial_for_eager_fit()
        )
        if trial is None:
            return None
        soft_timeout_seconds, hard_timeout_seconds = self._compute_timeouts(trial)
        is_subsampled = trial.proposal.max_row_count < self.cost_model.metadata.row_count
        return trial.create_next_task(
            row_ratio=1.0 if is_subsampled else self.settings.row_ratio,
            is_time_ordered=self.cost_model.metadata.is_time_ordered,
            soft_timeout_seconds=soft_timeout_seconds,
            hard_timeout_seconds=hard_timeout_seconds,
        )

    def record_result(self, result: TaskResult) -> None:
        member_name, trial_number, fold = result.key
        if result.compilation_seconds > POLICY.min_compilation_seconds:
            self.deadline.paused_seconds += result.compilation_seconds / self.worker_count
        if (trial := self._running_trials.get((member_name, trial_number))) is None:
            return  # the trial ended while this fit was running
        trial.results[fold] = result
        if not result.error and fold != REFIT_FOLD:
            trial.fit_seconds = (
                min(other.duration_seconds for other in trial.results.values()) / 2 + result.duration_seconds / 2
            )
            if self.deadline.has_time_budget:
                self._get_cost_model(trial.proposal).record_duration(
                    member_name, trial.proposal.params, trial.proposal.max_row_count, result.duration_seconds
                )
        if state_and_reason := self._decide_final_state(trial, after_first_fold=fold == 0):
            logger.debug("Trial %d of %s ended with state %s: %s", trial_number, member_name, *state_and_reason)
            del self._running_trials[member_name, trial_number]
            self.on_trial_end(trial, state_and_reason[0])
            # Next-rung trials were sized by the remaining time, so extra seeds must not reduce it while they run.
            self._reserved_seconds = (
                max(self._reserved_seconds, self.estimate_reserved_seconds(False))
                if self._is_next_rung_running
                else self.estimate_reserved_seconds(True)
            )

    @property
    def _is_next_rung_running(self) -> bool:
        return any(trial.proposal.source_trial_number is not None for trial in self._running_trials.values())

    @property
    def _backlog_core_seconds(self) -> float:
        return sum(trial.fit_seconds * (trial.unfinished_fit_count - 0.5) for trial in self._running_trials.values())

    def _get_cost_model(self, proposal: TrialProposal) -> CostModel:
        return self.cost_model.with_fit_budget(proposal.fit_budget_seconds)

    def _includes_refit(self, study: MemberStudy) -> bool:
        return self.settings.refits_trials or not study.family.averages_folds

    def _is_result_required(self, member_name: str) -> bool:
        """Return whether the run would fail if it ended now without a complete trial of this member."""
        member_weights = self.shortlist.get_member_weights()
        return member_name not in member_weights if self.settings.requires_all_members else not member_weights

    def _is_in_grace_period(self) -> bool:
        # A slow start-up, such as the first one after installation, must not consume the grace period.
        overrun_seconds = self.deadline.elapsed_seconds - max(self.deadline.budget_seconds, self._startup_seconds)
        return overrun_seconds < POLICY.grace_period_seconds and any(map(self._is_result_required, self.studies))

    # Starting trials

    def _start_new_trial(self) -> RunningTrial | None:
        if (
            self.settings.refit_row_ratio
            and not self._is_next_rung_running
            and self._rung_scheduler.is_first_rung_closed(self.remaining_seconds * self.worker_count)
        ):
            return None  # the final refit makes better use of the remaining time
        # Rejected proposals also take time, so the deadline is checked in every iteration.
        while (self.remaining_seconds > 0 or self._is_in_grace_period()) and (study := self._select_next_study()):
            cost_model = self.cost_model.with_fit_budget(
                math.inf if study.family.is_custom else self.settings.low_fidelity_seconds
            )
            uses_weights = self.deadline.has_time_budget and study.priority is None
            trial_weights = {
                trial.number if trial.source_trial_number is None else trial.source_trial_number: weight
                for trial, weight in (self.shortlist.get_weighted_trials() if uses_weights else [])
                if trial.member == study.name
            }
            if trial := self._start_or_reject_trial(study, study.propose_trial(cost_model, trial_weights)):
                return trial
        return None

    def _start_next_rung_trial(self) -> RunningTrial | None:
        is_due = self._rung_scheduler.is_next_rung_due(
            elapsed_seconds=self.deadline.elapsed_seconds - self._startup_seconds,
            remaining_seconds=self.remaining_seconds,
        )
        if not is_due and (self._running_trials or self._select_next_study()):
            return None
        while pending_trials := self._rung_scheduler.pending_trials:
            source_trial = pending_trials[0][0]
            study = self.studies[source_trial.member]
            fit_budget_seconds = self._rung_scheduler.allocate_fit_seconds(
                pending_trials,
                remaining_seconds=self.remaining_seconds,
                available_fit_seconds=(self.remaining_seconds * self.worker_count - self._backlog_core_seconds)
                / (self.settings.fold_count + self._includes_refit(study)),
                worker_count=self.worker_count,
            )
            if fit_budget_seconds and (
                trial := self._start_or_reject_trial(
                    study, study.propose_next_rung(source_trial, self.cost_model.with_fit_budget(fit_budget_seconds))
                )
            ):
                self._rung_scheduler.max_core_seconds = max(
                    self._rung_scheduler.max_core_seconds, trial.fit_seconds * trial.unfinished_fit_count
                )
                return trial
        return None

    def _start_or_reject_trial(self, study: MemberStudy, proposal: TrialProposal | None) -> RunningTrial | None:
        if proposal is None:
            return None
        trial = RunningTrial(
            proposal=proposal,
            family=study.family,
            fold_count=self.settings.fold_count,
            includes_refit=self._includes_refit(study),
            fit_seconds=self._get_cost_model(proposal).estimate_fit_seconds(
                study.name, proposal.params, proposal.max_row_count
            ),
        )
        # Until the run has its required results, the deadline is ignored for as few trials as possible.
        is_required = self._is_result_required(study.name) and (proposal.is_from_portfolio or not self._running_trials)
        is_oversized = (
            self.deadline.has_time_budget
            and proposal.is_sampler_proposal
            and not study.family.is_custom
            and trial.exceeds_fit_budget
        )
        if is_required or (
            not is_oversized and self._can_finish(trial, self.remaining_seconds, self._backlog_core_seconds)
        ):
            logger.debug("Started trial %d of %s: %.2g s per fit", proposal.number, study.name, trial.fit_seconds)
            self._running_trials[study.name, proposal.number] = trial
            return trial
        logger.debug(
            "Rejected a proposal of %s: %.2g s per fit, %.3g s remaining",
            study.name,
            trial.fit_seconds,
            self.remaining_seconds,
        )
        study.reject_proposal(proposal)
        return None

    def _find_trial_for_eager_fit(self) -> RunningTrial | None:
        """Return a trial whose later folds can run on an idle worker before its first fold has finished.

        A custom member is excluded until it has finished a trial, because it may hang.
        """
        return next(
            (
                trial
                for trial in self._running_trials.values()
                if (self.studies[trial.proposal.member_name].finished_count or not trial.family.is_custom)
                and trial.can_start_next_fit(eager=True)
            ),
            None,
        )

    def _select_next_study(self) -> MemberStudy | None:
        studies = [study for study in self.studies.values() if study.can_propose]
        priorities = {study.name: DEFERRED_PRIORITY if study.priority is None else study.priority for study in studies}
        untried_studies = [study for study in studies if not study.proposed_count]
        if self.settings.has_explicit_members and untried_studies:
            return min(untried_studies, key=lambda study: (study.family.is_custom, priorities[study.name]))
        if (
            self.deadline.has_time_budget
            and any(study.proposed_count for study in self.studies.values())
            and (cheap_study := self._find_cheap_study(untried_studies))
        ):
            return cheap_study
        if not self.deadline.has_time_budget or len(studies) < 2 or min(priorities.values()) < DEFERRED_PRIORITY:
            return min(studies, key=lambda study: (priorities[study.name], study.finished_count), default=None)
        member_weights = self.shortlist.get_member_weights()
        used_seconds = {name: study.total_seconds + 0.05 for name, study in self.studies.items()}
        for (member_name, _), trial in self._running_trials.items():
            used_seconds[member_name] += trial.fit_seconds * (trial.fold_count + trial.includes_refit)
        return max(
            studies,
            key=lambda study: (
                (member_weights.get(study.name, 0.0) + POLICY.exploration_weight)
                * (1 if study.priority is None else POLICY.portfolio_gain_ratio)
                / used_seconds[study.name]
            ),
        )

    def _find_cheap_study(self, studies: Sequence[MemberStudy]) -> MemberStudy | None:
        """Return the built-in member whose first trial is cheapest, or None if it exceeds `cheap_trial_fraction`."""
        cost_model = self.cost_model.with_fit_budget(self.settings.low_fidelity_seconds)
        trial_seconds = {
            study.name: cost_model.estimate_first_fit_seconds(study.name)
            * (self.settings.fold_count + self._includes_refit(study))
            for study in studies
            if not study.family.is_custom
        }
        name = min(trial_seconds, key=trial_seconds.__getitem__, default=None)
        max_seconds = POLICY.cheap_trial_fraction * self.deadline.budget_seconds * self.worker_count
        return self.studies[name] if name and trial_seconds[name] < max_seconds else None

    # Ending trials

    def _decide_final_state(self, trial: RunningTrial, *, after_first_fold: bool) -> tuple[TrialState, str] | None:
        """Return the state that the trial ends with and the reason, or None if it continues.

        Folds are reported to the pruner in index order, regardless of which finished first.
        """
        while trial.reported_fold_count in trial.results:
            if error := trial.results[trial.reported_fold_count].error:
                return TrialState.FAILED, error
            trial.reported_fold_count += 1
            if (
                self.studies[trial.proposal.member_name].should_prune(trial.proposal, trial.fold_losses)
                and trial.reported_fold_count <= trial.fold_count // 2
                and not self.shortlist.has_capacity_for(trial)
            ):
                return TrialState.PRUNED, "its loss is above the median of its study"
        if errors := [result.error for result in trial.results.values() if result.error]:
            return None if trial.unfinished_fit_count else (TrialState.FAILED, errors[0])
        if not trial.unfinished_fit_count:
            return TrialState.COMPLETE, "all its fits have finished"
        if after_first_fold and self._needs_smaller_subsample(trial):
            return TrialState.STOPPED, "the fit budget covers less than half of its rows"
        if after_first_fold and not self._is_result_required(trial.proposal.member_name):
            if self._is_expensive_and_redundant(trial):
                return TrialState.PRUNED, "it is expensive, and its first fold does not improve the ensemble"
            if trial.pending_fit_count and not self._can_finish(trial, 1.2 * self.remaining_seconds, 0.0):
                return TrialState.STOPPED, "it cannot finish before the deadline"
        return None

    def _needs_smaller_subsample(self, trial: RunningTrial) -> bool:
        proposal = trial.proposal
        return (
            self.deadline.has_time_budget
            and not trial.family.is_iterative
            and trial.pending_fit_count >= 3
            and trial.exceeds_fit_budget
            and self._get_cost_model(proposal).estimate_max_row_count(proposal.member_name, proposal.params)
            < min(proposal.max_row_count, self.cost_model.metadata.row_count) / 2
        )

    def _is_expensive_and_redundant(self, trial: RunningTrial) -> bool:
        budget_fraction = (
            trial.fit_seconds * trial.unfinished_fit_count / (self.deadline.budget_seconds * self.worker_count)
        )
        # A weight that is estimated on few rows is less reliable, so pruning must then save more time.
        min_budget_fraction = POLICY.expensive_trial_fraction * max(
            1.0, POLICY.reliable_fold_row_count / self.settings.first_fold_row_count
        )
        return (
            trial.proposal.source_trial_number is None
            and budget_fraction >= min_budget_fraction
            and not (self.settings.has_explicit_members and trial.proposal.number == 0)
            and self.settings.optimizes_weights
            and self.shortlist.estimate_trial_weight(trial) < POLICY.min_expensive_trial_weight
        )

    def _can_finish(self, trial: RunningTrial, available_seconds: float, backlog_core_seconds: float) -> bool:
        """Return whether the backlog, the trial and its refit can all finish within `available_seconds`."""
        # An iterative fit is still usable if it is stopped halfway.
        fit_seconds = trial.fit_seconds * (0.5 if trial.family.is_iterative else 1) + 0.01
        fit_count = trial.unfinished_fit_count + self.settings.refit_row_ratio
        return available_seconds > max(
            (backlog_core_seconds + fit_seconds * fit_count) / self.worker_count,
            fit_seconds * (1 + self.settings.refit_row_ratio),
        )

    def _compute_timeouts(self, trial: RunningTrial) -> tuple[float, float]:
        """Return the soft and hard timeouts of the trial's next fit, in seconds.

        The remaining time is divided equally among the batches of parallel fits that the trial still needs.
        """
        if not self.deadline.has_time_budget:
            return math.inf, self.settings.fit_timeout
        trials = list(self._running_trials.values())
        is_first_fit = not trial.started_fit_count
        preceding_fit_count = sum(
            other.pending_fit_count for other in trials[: trials.index(trial)] if other.reported_fold_count
        )
        batch_count = (
            is_first_fit
            + math.ceil((trial.pending_fit_count - is_first_fit + preceding_fit_count) / self.worker_count)
            + (trial.includes_refit and trial.pending_fit_count > 1)
        )
        batch_seconds = self.remaining_seconds / (batch_count + self.settings.refit_row_ratio / 2)
        soft_timeout_seconds = max(
            min(0.8 * batch_seconds - 0.05, POLICY.soft_timeout_budget_ratio * trial.proposal.fit_budget_seconds),
            POLICY.min_required_soft_timeout_seconds
            if self._is_result_required(trial.proposal.member_name)
            else POLICY.min_soft_timeout_seconds,
        )
        if not (is_first_fit and trial.family.is_custom and len(self.studies) > 1):
            return soft_timeout_seconds, self.settings.fit_timeout
        # If a custom member's first fold exceeds this, its other folds cannot finish, so the worker is reclaimed.
        return soft_timeout_seconds, min(
            max(1.3 * batch_seconds, POLICY.min_hard_timeout_seconds)
            + POLICY.grace_period_seconds / 3 * self.settings.requires_all_members,
            self.settings.fit_timeout,
        )
