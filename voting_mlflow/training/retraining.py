"""Fit a version's design to new rows, without a search.

Each member is fitted on enough folds to calibrate it, and then on all rows. The weights are not optimized again.
"""

import math
import zlib
from contextlib import closing
from dataclasses import dataclass, replace

from voting_mlflow.data.splits import TrainTestSplit
from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.fitting import SelectionResult, select_ensemble
from voting_mlflow.errors import TrainingError, quote_value
from voting_mlflow.evaluation.leakage import detect_target_leakage
from voting_mlflow.execution.executors import count_workers, open_executor
from voting_mlflow.execution.job import FitJob
from voting_mlflow.execution.tasks import FitTask, TaskResult, run_scheduler
from voting_mlflow.metrics.scoring import Metric
from voting_mlflow.search.budget import Deadline, SearchBudget, SearchPlan
from voting_mlflow.search.trials import RunningTrial, TrialProposal, build_candidate, build_search_notes
from voting_mlflow.training.design import EnsembleDesign, MemberDesign
from voting_mlflow.training.pipeline import TrainingResult
from voting_mlflow.training.problem import TrainingProblem, prepare_problem
from voting_mlflow.training.refit import RefitResult, TimeReserve, refit_ensemble
from voting_mlflow.training.settings import TrainingSettings

# Fractions of the time budget of the parent's search. They limit only optional work.
_SEED_BUDGET_FRACTION = 0.28  # no extra seed ends later; the rest of a third is a margin
_FOLD_BUDGET_FRACTION = 0.06
_MIN_CALIBRATION_ROW_COUNT = 600
_MAX_SUBSAMPLE_FRACTION = 0.9  # of a fold's rows; a member that had more is trained on all of them


def prepare_retraining(
    split: TrainTestSplit, metric: Metric, settings: TrainingSettings, design: EnsembleDesign
) -> TrainingProblem:
    """Create the folds and fit the features. `settings` are the parent's, with the members of `design`."""
    budget = SearchBudget(
        total_seconds=settings.budget_seconds,
        worker_count=count_workers(settings.execution),
        includes_refit=settings.train_on_holdout and split.full_dataset is not None,
    )
    plan = budget.extend_plan(SearchPlan(design.split_count, design.fold_count, 0.0, budget.total_seconds))
    fit_seconds = max(member.fit_budget_seconds or plan.fit_seconds for member in design.members)
    plan = replace(plan, fit_seconds=fit_seconds * max(1, len(split.train) / design.training_row_count))
    # Without a refit the fold models are served, and without a time budget the folds determine the seed count.
    if budget.includes_refit and math.isfinite(budget.total_seconds):
        plan = replace(plan, folds=_select_fold_count(design, len(split.train), budget))
    return prepare_problem(
        split, metric, settings, budget_seconds=budget.total_seconds, plan=plan, allows_screening=False
    )


def _select_fold_count(design: EnsembleDesign, row_count: int, budget: SearchBudget) -> int:
    """Return the number of folds that calibration requires, or more if they are cheap."""
    required_count = math.ceil(_MIN_CALIBRATION_ROW_COUNT * design.split_count / row_count)
    fold_seconds = max(design.estimate_fold_seconds() * row_count / design.training_row_count, 1e-3)
    affordable_count = int(_FOLD_BUDGET_FRACTION * budget.total_seconds * budget.worker_count / fold_seconds)
    return min(design.fold_count, max(required_count, affordable_count))


def fit_design(problem: TrainingProblem, design: EnsembleDesign, *, start_time: float) -> TrainingResult:
    """Fit the members of `design`, their calibration, intervals and cutoffs, and refit them on all rows.

    `start_time` is the start of the command, on the monotonic clock.
    """
    data = problem.split.train
    deadline = Deadline(_SEED_BUDGET_FRACTION * problem.budget.total_seconds, start_time)
    candidates = _fit_candidates(problem, design)
    selection_result = _fit_vote(problem, design, candidates)
    refit_result = RefitResult(None)
    if problem.budget.includes_refit:
        reserved_seconds = TimeReserve(problem, includes_publishing=True).estimate_post_training_seconds(candidates)
        refit_result = refit_ensemble(problem, selection_result, deadline=deadline, reserved_seconds=reserved_seconds)
    trials = [candidate.trial for candidate in candidates if candidate.trial]
    return TrainingResult(
        selection_result=selection_result,
        refitted_ensemble=refit_result.ensemble,
        trials=[],
        journal="",
        warnings=(),
        notes=(
            *data.notes,
            *detect_target_leakage(data),
            *build_search_notes({}, trials, Deadline(math.inf)),
            *selection_result.notes,
            *refit_result.notes,
        ),
    )


@dataclass(kw_only=True, eq=False)
class _RepeatedTrial(RunningTrial):
    """A trial of the parent, on new rows."""

    parent_round_counts: tuple[int, ...]  # by fold, scaled to the new row count

    @property
    def round_counts(self) -> tuple[int, ...]:
        """The parent's counts replace those of skipped folds, because one fold's early stopping is noisy."""
        return super().round_counts + self.parent_round_counts[self.fold_count :]


@dataclass(frozen=True)
class _FixedTrialScheduler:
    """A `TaskScheduler` that runs every fit of `trials`, with no deadline and no pruning."""

    trials: dict[str, RunningTrial]  # by member name, with the slowest first
    job: FitJob
    fit_timeout: float
    remaining_seconds: float = math.inf

    @property
    def is_busy(self) -> bool:
        return any(trial.started_fit_count > len(trial.results) for trial in self.trials.values())

    @property
    def is_finished(self) -> bool:
        return not any(trial.unfinished_fit_count for trial in self.trials.values())

    def create_next_task(self, worker_count: int) -> FitTask | None:
        trial = next((trial for trial in self.trials.values() if trial.can_start_next_fit(eager=True)), None)
        if trial is None:
            return None
        return trial.create_next_task(
            row_ratio=self.job.compute_row_ratio(len(self.job.data)),
            is_time_ordered=self.job.metadata.is_time_ordered,
            soft_timeout_seconds=math.inf,
            hard_timeout_seconds=self.fit_timeout,
        )

    def record_result(self, result: TaskResult) -> None:
        member_name, _, fold = result.key
        if result.error:
            raise TrainingError(
                f"The member {quote_value(member_name)} cannot be fitted to these rows: {result.error}. "
                "Correct the data, or train a new version."
            )
        self.trials[member_name].results[fold] = result


def _fit_candidates(problem: TrainingProblem, design: EnsembleDesign) -> list[Candidate]:
    row_ratio = len(problem.split.train) / design.training_row_count
    trials = {member.spec.name: _create_trial(member, problem, row_ratio) for member in design.members}
    scheduler = _FixedTrialScheduler(
        dict(sorted(trials.items(), key=lambda item: -item[1].fit_seconds)),
        problem.job,
        problem.settings.execution.fit_timeout,
    )
    with closing(open_executor(problem.job, problem.settings.execution)) as executor:
        run_scheduler(scheduler, executor, on_tick=lambda: None)
    return [build_candidate(trial, problem.job) for trial in trials.values()]


def _create_trial(member: MemberDesign, problem: TrainingProblem, row_ratio: float) -> RunningTrial:
    """Return the trial that repeats `member` on `row_ratio` times the parent's rows, with proportional resources."""
    job = problem.job
    name = member.spec.name
    family = job.families[name]
    resource_factor = max(1, row_ratio)
    max_row_count = member.row_count * resource_factor
    if max_row_count > _MAX_SUBSAMPLE_FRACTION * job.metadata.row_count:
        max_row_count = math.inf
    return _RepeatedTrial(
        proposal=TrialProposal(
            member_name=name,
            number=member.trial_number,
            is_from_portfolio=False,
            params=member.params,
            max_row_count=min(max_row_count, family.max_row_count),
            seed=zlib.crc32(f"{problem.settings.seed} {name}".encode(errors="replace")) // 4,  # offsets must fit int32
            fit_budget_seconds=member.fit_budget_seconds * resource_factor
            if member.fit_budget_seconds
            else job.metadata.fit_budget_seconds,
        ),
        family=family,
        fold_count=len(job.folds),
        includes_refit=problem.refits_trials or not family.averages_folds,
        fit_seconds=member.fit_seconds or family.estimate_fit_seconds(job.metadata, member.params),
        parent_round_counts=tuple(
            max(1, round(round_count * row_ratio**family.round_count_exponent)) for round_count in member.round_counts
        ),
    )


def _fit_vote(problem: TrainingProblem, design: EnsembleDesign, candidates: list[Candidate]) -> SelectionResult:
    job = problem.job
    result = select_ensemble(
        candidates,
        problem.split.train,
        row_indices=job.validation_indices,
        features=job.preprocessed.features,
        template_ensemble=problem.template_ensemble,
        metric=problem.metric,
        objective=job.objective,
        settings=problem.settings.vote,
    )
    if not (design.has_learned_weights and result.ensemble.classes and result.ensemble.vote.rule == "soft"):
        return result
    selection = result.selector.calibrate_selection(result.selection)
    return replace(result, selection=selection, ensemble=replace(result.ensemble, vote=selection.vote))
