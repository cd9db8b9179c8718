"""The life cycle of a trial: from a proposal, through its fits, to its records and the notes on its outcome."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace

import numpy as np

from voting_mlflow.ensemble.candidates import Candidate, Trial, TrialState, to_json_scalar
from voting_mlflow.errors import TrainingError, format_values, quote_value
from voting_mlflow.execution.job import FitJob
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask, TaskResult
from voting_mlflow.families.base import ModelFamily, Params
from voting_mlflow.metrics.scoring import METRICS, Predictions
from voting_mlflow.runtime.predictors.base import Predictor
from voting_mlflow.runtime.voting import Member
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.policy import POLICY

_MAX_FLOAT64_SCORE_COUNT = 200_000  # more class probabilities are stored as float32


@dataclass(frozen=True, kw_only=True)
class TrialProposal:
    """A configuration that a study proposes, and that the scheduler starts or rejects."""

    member_name: str
    number: int
    is_from_portfolio: bool
    params: Params
    max_row_count: float  # training rows per fit
    seed: int
    fit_budget_seconds: float
    source_trial_number: int | None = None  # the lower-rung trial that this one repeats

    @property
    def is_sampler_proposal(self) -> bool:
        return not self.is_from_portfolio and self.source_trial_number is None


@dataclass(kw_only=True, eq=False)
class RunningTrial:
    """The progress of a started trial. Its fits are the folds in index order, then an optional refit on all rows."""

    proposal: TrialProposal
    family: ModelFamily
    fold_count: int
    includes_refit: bool  # its model is the refit, instead of the average of the fold models
    fit_seconds: float  # estimated until the first fold has finished, then measured
    started_fit_count: int = 0
    reported_fold_count: int = 0  # leading folds that have been reported to the pruner
    results: dict[int, TaskResult] = field(default_factory=dict)  # by fold
    start_timestamp: float = field(default_factory=time.time)

    @property
    def pending_fit_count(self) -> int:
        """The number of fits that have not started."""
        return self.fold_count + self.includes_refit - self.started_fit_count

    @property
    def unfinished_fit_count(self) -> int:
        """The number of fits that are pending or running."""
        return self.fold_count + self.includes_refit - len(self.results)

    @property
    def exceeds_fit_budget(self) -> bool:
        """Whether one fit takes more than `max_fit_budget_ratio` times its budget."""
        return self.fit_seconds > POLICY.max_fit_budget_ratio * self.proposal.fit_budget_seconds

    @property
    def fold_losses(self) -> list[float]:
        return [self.results[fold].loss for fold in range(self.reported_fold_count)]

    @property
    def round_counts(self) -> tuple[int, ...]:
        return tuple(
            result.round_count
            for fold, result in sorted(self.results.items())
            if result.round_count and fold != REFIT_FOLD
        )

    def can_start_next_fit(self, *, eager: bool) -> bool:
        """Return whether a pending fit is ready to start.

        Unless `eager`, the first fold runs alone: it measures the cost, and suffices to prune most poor proposals.
        """
        if not self.pending_fit_count:
            return False
        if self.started_fit_count == self.fold_count and self.family.is_iterative:
            return self.unfinished_fit_count == 1  # the refit's round count depends on all folds
        return bool(self.reported_fold_count) or eager or not self.started_fit_count

    def create_next_task(
        self, *, row_ratio: float, is_time_ordered: bool, soft_timeout_seconds: float, hard_timeout_seconds: float
    ) -> FitTask:
        """Return the next fit, and count it as started. `row_ratio` is the refit's rows divided by a fold's."""
        fold = REFIT_FOLD if self.started_fit_count == self.fold_count else self.started_fit_count
        self.started_fit_count += 1
        return FitTask(
            member_name=self.proposal.member_name,
            trial_number=self.proposal.number,
            fold=fold,
            params=self.proposal.params,
            seed=self.proposal.seed + fold + 1,
            keep_model=fold == REFIT_FOLD or not self.includes_refit,
            max_row_count=self.proposal.max_row_count,
            fit_budget_seconds=self.proposal.fit_budget_seconds,
            round_count=compute_refit_round_count(
                self.family, self.round_counts, row_ratio, is_time_ordered=is_time_ordered
            )
            if fold == REFIT_FOLD
            else None,
            soft_timeout_seconds=soft_timeout_seconds,
            hard_timeout_seconds=hard_timeout_seconds,
        )


def compute_refit_round_count(
    family: ModelFamily, round_counts: tuple[int, ...], row_ratio: float, *, is_time_ordered: bool
) -> int | None:
    """Return the round count for a fit without early stopping: the folds' mean, scaled up for the additional rows.

    A time-ordered fold stops almost immediately under distribution shift, so the latest fold is a lower bound.
    """
    if not round_counts:
        return None
    base_round_count = max(statistics.fmean(round_counts), round_counts[0] if is_time_ordered else 0)
    return round(base_round_count * row_ratio**family.round_count_exponent)


def build_trial(running_trial: RunningTrial, state: TrialState, job: FitJob) -> Trial:
    """Return the record of a trial that has ended with `state`, without its score and loss."""
    proposal = running_trial.proposal
    results = [result for _, result in sorted(running_trial.results.items())]
    failure = next((result for result in results if result.error and state == TrialState.FAILED), None)
    class_weights = job.compute_class_weights(proposal.member_name, proposal.params)
    return Trial(
        member=proposal.member_name,
        number=proposal.number,
        from_portfolio=proposal.is_from_portfolio,
        state=state,
        params={name: to_json_scalar(value) for name, value in sorted(proposal.params.items())},
        fold_losses=tuple(running_trial.fold_losses),
        seconds=sum(result.duration_seconds for result in results),
        round_counts=running_trial.round_counts,
        row_count=int(min(proposal.max_row_count, job.metadata.row_count)),
        error=failure.error if failure else None,
        timed_out=failure is not None and failure.timed_out,
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
        derived_params=running_trial.results[0].derived_params if 0 in running_trial.results else {},
        class_weights=() if class_weights is None else tuple((class_weights / class_weights.max()).tolist()),
        seed=proposal.seed,
        fit_budget_seconds=proposal.fit_budget_seconds,
        source_trial_number=proposal.source_trial_number,
        start_timestamp=running_trial.start_timestamp,
        end_timestamp=time.time(),
        fit_seconds=statistics.fmean(
            result.duration_seconds for fold, result in running_trial.results.items() if fold != REFIT_FOLD
        ),
    )


def build_candidate(running_trial: RunningTrial, job: FitJob) -> Candidate:
    """Return the calibrated model and out-of-fold predictions of a complete trial."""
    link, predictions = job.calibrate_scores(
        running_trial.proposal.member_name,
        running_trial.proposal.params,
        running_trial.results[0].link_type,
        np.concatenate([running_trial.results[fold].scores for fold in range(running_trial.fold_count)]),
        job.validation_indices,
    )
    ground_truth = job.ground_truth.take(job.validation_indices)
    score = ground_truth.compute_score(job.objective, Predictions.from_scores(predictions))
    if not math.isfinite(loss := job.objective.to_loss(score)):  # too few validation rows or classes for the metric
        loss = ground_truth.compute_loss(
            METRICS["log_loss" if job.metadata.class_count else "rmse"], Predictions.from_scores(predictions)
        )
    if job.metadata.class_count and predictions.size > _MAX_FLOAT64_SCORE_COUNT:
        predictions = predictions.astype(np.float32)
    predictor = average_predictors(
        [result.predictor for _, result in sorted(running_trial.results.items()) if result.predictor]
    )
    return Candidate(
        Member(running_trial.proposal.member_name, predictor, link, job.data.exposure_index),
        predictions,
        replace(build_trial(running_trial, TrialState.COMPLETE, job), score=score, loss=loss),
    )


def average_predictors(predictors: list[Predictor]) -> Predictor:
    """Return one predictor whose scores are the mean of those of `predictors`, which must have the same type."""
    return predictors[0] if len(predictors) == 1 else type(predictors[0]).from_average(predictors)


def assign_candidate_names(candidates: list[Candidate]) -> list[Candidate]:
    """Return `candidates` with unique names: the member name for each study's first, plus a trial number otherwise."""
    study_names = {candidate.study_name for candidate in candidates}
    candidates_by_name: dict[str, Candidate] = {}
    for candidate in candidates:
        name = candidate.study_name
        while candidate.trial and (name in candidates_by_name or name in study_names - {candidate.study_name}):
            name = f"{name}_{candidate.trial.number}"
        candidates_by_name[name] = replace(candidate, member=replace(candidate.member, name=name))
    return list(candidates_by_name.values())


def explain_missing_members(member_names: list[str], trials: list[Trial]) -> dict[str, str]:
    """Return the reason why each member without a complete trial has none, by member name."""
    reasons = {}
    for name in member_names:
        if TrialState.COMPLETE not in (states := {trial.state for trial in trials if trial.member == name}):
            reasons[name] = next(
                (trial.error for trial in trials if trial.member == name and trial.error),
                "the first fold did not improve the ensemble"
                if TrialState.PRUNED in states
                else "no trial finished within the time budget",
            )
    return reasons


def build_missing_members_error(
    reasons: dict[str, str], trials: list[Trial], *, has_other_members: bool
) -> TrainingError:
    """Return the error for a search that cannot form an ensemble. `reasons` is from `explain_missing_members`."""
    summary = "The explicit weights need every member, but" if has_other_members else "No member could be trained:"
    details = "; ".join(f"{quote_value(name)}: {reason}" for name, reason in reasons.items())
    ran_out_of_time = reasons.keys() - {trial.member for trial in trials if trial.state != TrialState.STOPPED}
    return TrainingError(
        f"{summary} {details}. {'Increase time_budget' if ran_out_of_time else 'Correct or replace the member'}."
    )


def build_search_notes(reasons: dict[str, str], trials: list[Trial], deadline: Deadline) -> tuple[str, ...]:
    """Return notes on excluded members, on the fits, and on an interrupt or an exceeded time budget."""
    notes = [
        f"Excluded {format_values(name for name in reasons if reasons[name] == reason)}: {reason}."
        for reason in dict.fromkeys(reasons.values())
    ]
    notes += dict.fromkeys(
        f"The member {quote_value(trial.member)} {note}." for trial in trials for note in trial.notes
    )
    if deadline.is_interrupted:
        notes.append("The search was interrupted, so the ensemble was selected from the finished trials only.")
    elif deadline.remaining_seconds < 0 < deadline.budget_seconds:
        notes.append(
            f"The time budget of {deadline.budget_seconds:g} s was too short for one model, so the search continued "
            "until one trial was complete. That model may be undertrained: increase time_budget."
        )
    return tuple(notes)
