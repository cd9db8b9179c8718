"""Run the training stages in order: hyperparameter search, ensemble selection, and the refit on all rows."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib import import_module

from voting_mlflow.ensemble.candidates import Candidate, Trial, TrialState
from voting_mlflow.ensemble.fitting import SelectionResult, select_ensemble
from voting_mlflow.evaluation.leakage import detect_target_leakage, detect_temporal_leakage
from voting_mlflow.execution.executors import open_executor, start_workers
from voting_mlflow.execution.tasks import run_scheduler
from voting_mlflow.resources import release_free_memory
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.progress import ProgressBarCallback, SearchCallback
from voting_mlflow.search.scheduler import SchedulerSettings, SearchScheduler
from voting_mlflow.search.shortlist import Shortlist
from voting_mlflow.search.study import MemberStudy, serialize_journal, suppress_optuna_logging
from voting_mlflow.search.trials import (
    RunningTrial,
    assign_candidate_names,
    build_candidate,
    build_missing_members_error,
    build_search_notes,
    build_trial,
    explain_missing_members,
)
from voting_mlflow.training.problem import TrainingProblem
from voting_mlflow.training.refit import RefitResult, TimeReserve, refit_ensemble


@dataclass(frozen=True, kw_only=True)
class PreviousSearch:
    """The results that a resumed run loads from its checkpoint."""

    trials: Sequence[Trial] = ()
    candidates: Sequence[Candidate] = ()
    stale_trials: Sequence[Trial] = ()  # run under a different plan; the best configurations are queued again


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The output of the search stage."""

    candidates: list[Candidate]  # with unique names; see `assign_candidate_names`
    trials: list[Trial]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """The output of `fit_ensemble`."""

    selection_result: SelectionResult  # trained without the holdout, so this is the ensemble that is scored
    refitted_ensemble: Ensemble | None  # the same members and weights, also trained on the holdout
    trials: list[Trial]
    journal: str  # the studies, in Optuna's journal format
    warnings: tuple[str, ...]  # reasons why the score may be unreliable
    notes: tuple[str, ...]

    @property
    def served_ensemble(self) -> Ensemble:
        """The refitted ensemble if there is one, and otherwise the ensemble that was scored."""
        return self.refitted_ensemble or self.selection_result.ensemble


def fit_ensemble(
    problem: TrainingProblem,
    *,
    deadline: Deadline,
    previous_search: PreviousSearch | None = None,
    callbacks: Sequence[SearchCallback] = (),
    verbose: bool = False,
    reserve_publishing_time: bool = False,
) -> TrainingResult:
    """Search hyperparameters, select the ensemble, and refit it on all rows, within `deadline`.

    With `reserve_publishing_time`, part of the budget is reserved for the caller to score, report and log the result.
    """
    data = problem.split.train
    settings = problem.settings
    job = problem.job
    reserve = TimeReserve(problem, reserve_publishing_time)
    with ExitStack() as stack:
        # The driver is mostly idle while the workers start, and a slow import after the search would miss the deadline.
        thread_pool = stack.enter_context(ThreadPoolExecutor(1))
        warnings_future = thread_pool.submit(detect_temporal_leakage, data, job.preprocessed.features, problem.metric)
        if not data.target.classes:
            thread_pool.submit(import_module, "lightgbm")
        if verbose:
            progress_bar = ProgressBarCallback(
                job.objective.name, settings.max_trials and settings.max_trials * len(problem.spaces)
            )
            callbacks = [*callbacks, stack.enter_context(closing(progress_bar))]
        search_result = _run_search(problem, deadline, reserve, previous_search or PreviousSearch(), callbacks)
    if problem.budget.includes_refit:  # replace the workers that were killed during a fit when the search ended
        start_workers(settings.members, settings.execution)
    selection_result = select_ensemble(
        search_result.candidates,
        data,
        row_indices=job.validation_indices,
        features=job.preprocessed.features,
        template_ensemble=problem.template_ensemble,
        metric=problem.metric,
        objective=job.objective,
        settings=settings.vote,
    )
    release_free_memory()
    refit_result = (
        refit_ensemble(
            problem,
            selection_result,
            deadline=deadline,
            reserved_seconds=reserve.estimate_post_training_seconds(search_result.candidates),
        )
        if problem.budget.includes_refit
        else RefitResult(None)
    )
    release_free_memory()
    return TrainingResult(
        selection_result=selection_result,
        refitted_ensemble=refit_result.ensemble,
        trials=search_result.trials,
        journal=serialize_journal(search_result.trials, job.objective),
        warnings=warnings_future.result(),
        notes=(
            *data.notes,
            *detect_target_leakage(data),
            *search_result.notes,
            *selection_result.notes,
            *refit_result.notes,
        ),
    )


def _run_search(
    problem: TrainingProblem,
    deadline: Deadline,
    reserve: TimeReserve,
    previous_search: PreviousSearch,
    callbacks: Sequence[SearchCallback],
) -> SearchResult:
    scheduler_settings = _build_scheduler_settings(problem)
    shortlist = Shortlist(problem.job)
    for candidate in previous_search.candidates:
        shortlist.add_candidate(candidate)
    if previous_search.candidates and math.isfinite(scheduler_settings.low_fidelity_seconds):
        # The next rung repeats the candidates that have weight, so the stale trials would be redundant.
        previous_search = replace(previous_search, stale_trials=())

    def record_trial(running_trial: RunningTrial, state: TrialState) -> None:
        candidate = build_candidate(running_trial, problem.job) if state == TrialState.COMPLETE else None
        trial = studies[running_trial.proposal.member_name].finish_trial(
            (candidate and candidate.trial) or build_trial(running_trial, state, problem.job)
        )
        if candidate:
            shortlist.add_candidate(replace(candidate, trial=trial))
        for callback in callbacks:
            callback.on_trial(trial, shortlist.candidates)

    def report_progress() -> None:
        for callback in callbacks:
            callback.on_tick(deadline)

    with suppress_optuna_logging(), closing(open_executor(problem.job, problem.settings.execution)) as executor:
        studies = {name: _build_study(name, problem, previous_search, deadline) for name in problem.spaces}
        scheduler = SearchScheduler(
            studies=studies,
            shortlist=shortlist,
            cost_model=CostModel(problem.job.families, problem.job.metadata),
            deadline=deadline,
            settings=scheduler_settings,
            estimate_reserved_seconds=lambda include_extra_seeds: (
                reserve.estimate_post_search_seconds(shortlist, include_extra_seeds=include_extra_seeds)
                if deadline.has_time_budget
                else 0.0
            ),
            on_trial_end=record_trial,
        )
        run_scheduler(scheduler, executor, on_tick=report_progress)
    trials = [trial for study in studies.values() for trial in sorted(study.trials, key=lambda trial: trial.number)]
    exclusion_reasons = explain_missing_members(list(studies), trials)
    if not shortlist.candidates or (exclusion_reasons and scheduler_settings.requires_all_members):
        raise build_missing_members_error(exclusion_reasons, trials, has_other_members=bool(shortlist.candidates))
    return SearchResult(
        candidates=assign_candidate_names(shortlist.candidates),
        trials=trials,
        notes=build_search_notes(exclusion_reasons, trials, deadline),
    )


def _build_scheduler_settings(problem: TrainingProblem) -> SchedulerSettings:
    settings = problem.settings
    # Learned weights determine which trials move to the next rung, and the time budget determines their size.
    has_rungs = settings.vote.weights == "learned" and problem.job.metadata.has_time_budget and not settings.max_trials
    return SchedulerSettings(
        fold_count=len(problem.job.folds),
        first_fold_row_count=len(problem.job.folds[0].valid),
        row_ratio=problem.job.compute_row_ratio(len(problem.job.data)),
        refit_row_ratio=problem.refit_row_ratio if problem.budget.includes_refit else 0.0,
        low_fidelity_seconds=problem.plan.low_fidelity_seconds if has_rungs else math.inf,
        refits_trials=problem.refits_trials,
        fit_timeout=settings.execution.fit_timeout,
        has_explicit_members=settings.has_explicit_members,
        optimizes_weights=settings.vote.weights == "learned",
        requires_all_members=isinstance(settings.vote.weights, dict),
    )


def _build_study(
    name: str, problem: TrainingProblem, previous_search: PreviousSearch, deadline: Deadline
) -> MemberStudy:
    # If all of a member's stored models are lost, its complete trials have to run again.
    has_candidate = any(candidate.study_name == name for candidate in previous_search.candidates)
    study = MemberStudy(
        name=name,
        family=problem.job.families[name],
        space=problem.spaces[name],
        seed=problem.settings.seed,
        max_trials=problem.settings.max_trials or math.inf,
        has_time_budget=deadline.has_time_budget,
        trials=[
            trial
            for trial in sorted(previous_search.trials, key=lambda trial: trial.number)
            if trial.member == name and (has_candidate or trial.state != TrialState.COMPLETE)
        ],
    )
    stale_trials = sorted(
        (
            trial
            for trial in previous_search.stale_trials
            if trial.member == name and trial.state == TrialState.COMPLETE
        ),
        key=lambda trial: (trial.loss, trial.number),
    )
    study.requeue_trials(stale_trials[: POLICY.requeued_trial_count])
    return study
