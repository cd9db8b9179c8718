"""Refit the selected members on all rows, including the holdout, and reserve time for that during the search.

The weights, links and thresholds keep the values that were fitted out of fold. The features are fitted again, because
the latest rows may contain categories, or entire columns, that are missing from the earlier ones.
"""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.fitting import (
    SelectionResult,
    fit_conformal_intervals,
    get_interval_features,
    resolve_bounds,
)
from voting_mlflow.errors import TrainingError, format_one_line, quote_value
from voting_mlflow.execution.executors import open_executor
from voting_mlflow.execution.job import FitJob
from voting_mlflow.execution.tasks import run_scheduler
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.voting import softmax
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.costs import (
    WORKER_RESTART_SECONDS,
    CostModel,
    estimate_publishing_seconds,
    estimate_selection_seconds,
)
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.refit_scheduler import (
    RefitPlan,
    RefitScheduler,
    compute_max_seed_count,
    compute_max_serving_cost,
    compute_refit_reserve_seconds,
)
from voting_mlflow.search.shortlist import Shortlist
from voting_mlflow.search.trials import average_predictors
from voting_mlflow.training.custom_preprocessor import transform_dataset
from voting_mlflow.training.problem import (
    TrainingProblem,
    build_dataset_metadata,
    build_template_ensemble,
    build_worker_dataset,
    preprocess_dataset,
    resolve_family,
)


@dataclass(frozen=True)
class RefitResult:
    """The output of the refit stage."""

    ensemble: Ensemble | None  # None if the refit was skipped or failed, so that the scored ensemble is served
    notes: tuple[str, ...] = ()


def refit_ensemble(
    problem: TrainingProblem, selection_result: SelectionResult, *, deadline: Deadline, reserved_seconds: float
) -> RefitResult:
    """Refit the selected ensemble on all rows. Any exception becomes a note, so that the scored ensemble survives."""
    try:
        return RefitResult(_refit_members(problem, selection_result, deadline, reserved_seconds))
    except Exception as error:
        return RefitResult(
            None,
            (f"The refit on all rows failed, so the model is not trained on the holdout. {format_one_line(error)}",),
        )


def _refit_members(
    problem: TrainingProblem, selection_result: SelectionResult, deadline: Deadline, reserved_seconds: float
) -> Ensemble:
    assert problem.split.full_dataset is not None
    settings = problem.settings
    transformed = transform_dataset(problem.split.full_dataset, settings)
    data = transformed.output_data
    selection = selection_result.selection
    candidates = [selection_result.selector.candidates[index] for index in selection.member_indices]
    job = _build_refit_job(data, problem, candidates)
    plans = _plan_refits(problem, list(zip(candidates, selection.vote.weights.tolist(), strict=True)))
    scheduler = RefitScheduler(
        plans=[_restore_params(plan, problem, candidate) for plan, candidate in zip(plans, candidates, strict=True)],
        deadline=deadline,
        reserved_seconds=reserved_seconds,
        max_serving_cost=compute_max_serving_cost(problem.budget.total_seconds)
        if deadline.has_time_budget
        else math.inf,
        fit_timeout=settings.execution.fit_timeout,
        allows_multithreading=not settings.execution.scheduler,
    )
    with closing(open_executor(job, settings.execution)) as executor:
        run_scheduler(scheduler, executor, on_tick=lambda: None)
    results = sorted(scheduler.results, key=lambda result: result.key)
    members = []
    for candidate in candidates:
        predictors = [result.predictor for result in results if result.key[0] == candidate.name and result.predictor]
        if not predictors:
            errors = (f"Member {quote_value(result.key[0])}: {result.error}" for result in results if result.error)
            raise TrainingError(next(errors, "The run was interrupted."))
        members.append(replace(candidate.member, predictor=average_predictors(predictors)))
    ensemble = build_template_ensemble(data, job.preprocessed, store_rows=settings.store_rows).with_members(
        members, replace(selection.vote, bounds=resolve_bounds(data, settings.vote.bounds))
    )
    ensemble = transformed.attach_preprocessor(ensemble)
    return ensemble if data.target.classes else _refit_intervals(ensemble, problem, selection_result, job)


def _plan_refits(problem: TrainingProblem, weighted_candidates: list[tuple[Candidate, float]]) -> list[RefitPlan]:
    job = problem.job
    settings = problem.settings
    if settings.refit or (settings.vote.max_latency_ms and job.data.times is not None):
        max_seed_count = 1
    else:
        # A refit has more rounds than a fold's fit, so this many seeds have the serving cost of the fold models.
        max_seed_count = max(1, int(0.8 * len(job.folds)))
        if not (settings.vote.max_latency_ms or settings.max_trials):
            max_seed_count = max(max_seed_count, compute_max_seed_count(problem.budget.total_seconds))
    return [
        RefitPlan.from_candidate(
            candidate,
            weight,
            cost_model=CostModel(job.families, job.metadata),
            row_ratio=problem.refit_row_ratio,
            max_seed_count=max_seed_count,
            averaged_fit_count=1 if problem.refits_trials else len(job.folds),
        )
        for candidate, weight in weighted_candidates
    ]


def _build_refit_job(data: Dataset, problem: TrainingProblem, candidates: list[Candidate]) -> FitJob:
    settings = problem.settings
    preprocessed = preprocess_dataset(
        data,
        [],
        store_rows=settings.store_rows,
        seed=settings.seed,
        n_jobs=settings.execution.n_jobs,
        budget_seconds=problem.plan.feature_seconds,
    )
    return replace(
        problem.job,
        data=build_worker_dataset(data, settings),
        preprocessed=preprocessed,
        folds=[],
        fold_jobs=(),
        metadata=build_dataset_metadata(
            data,
            preprocessed,
            row_count=len(data),
            fit_budget_seconds=problem.plan.fit_seconds,
            has_time_budget=problem.job.metadata.has_time_budget,
            store_rows=settings.store_rows,
        ),
        families={
            candidate.name: resolve_family(
                MemberSpec(candidate.name, None, predictor.adapters[0].estimator.value), data, preprocessed, settings
            )
            if isinstance(predictor := candidate.member.predictor, EstimatorPredictor)
            else problem.job.families[candidate.study_name]
            for candidate in candidates
        },
    )


def _restore_params(plan: RefitPlan, problem: TrainingProblem, candidate: Candidate) -> RefitPlan:
    """Return `plan` with the hyperparameter objects that the trial recorded as text.

    A custom member gets no hyperparameters, because it is cloned from its fitted estimator, which has them.
    """
    assert candidate.trial is not None
    params = (
        {}
        if problem.job.families[candidate.study_name].is_custom
        else problem.spaces[candidate.study_name].restore_params(plan.task.params, candidate.trial.sampled_values)
    )
    return replace(plan, task=replace(plan.task, params=params))


def _refit_intervals(
    ensemble: Ensemble, problem: TrainingProblem, selection_result: SelectionResult, job: FitJob
) -> Ensemble:
    """Return `ensemble` with prediction intervals fitted on the out-of-fold and the holdout predictions."""
    split = problem.split
    selector = selection_result.selector
    assert split.full_dataset is not None and split.holdout is not None and split.indices is not None
    row_indices = np.concatenate([split.indices.train[problem.job.validation_indices], split.indices.valid])
    predictions = np.concatenate(
        [
            selection_result.selection.predict(selector.member_scores, selector.features).point_predictions,
            Predictions.from_ensemble(selection_result.ensemble, split.holdout.rows).point_predictions,
        ]
    )
    return replace(
        ensemble,
        intervals=fit_conformal_intervals(
            get_interval_features(ensemble, job.preprocessed.features[row_indices]),
            predictions,
            GroundTruth.from_dataset(split.full_dataset).take(row_indices),
            times=None if split.full_dataset.times is None else split.full_dataset.times[row_indices],
            seed=selector.seed,
        ),
    )


@dataclass(frozen=True)
class TimeReserve:
    """Computes how much of the time budget to reserve for the stages after the search, from the current candidates."""

    problem: TrainingProblem
    includes_publishing: bool

    def estimate_post_search_seconds(self, shortlist: Shortlist, *, include_extra_seeds: bool) -> float:
        """Return the duration of selection, refit and publishing, optionally with the refit's extra seeds."""
        return (
            estimate_selection_seconds(
                shortlist.candidates,
                scoring_seconds=self._scoring_seconds,
                has_custom_metric=self.problem.metric.name not in METRICS,
                has_latency_limit=self.problem.settings.vote.max_latency_ms is not None,
            )
            + self._estimate_refit_seconds(shortlist, include_extra_seeds)
            + self.estimate_post_training_seconds(shortlist.candidates)
        )

    def estimate_post_training_seconds(self, candidates: list[Candidate]) -> float:
        """Return the duration of publishing, or 0 if the result will not be published."""
        if not self.includes_publishing:
            return 0.0
        return estimate_publishing_seconds(
            candidates,
            member_count=len(self.problem.spaces),
            holdout_row_count=len(self.problem.split.holdout or ()),
            value_count=len(self.problem.split.train) * len(self.problem.split.train.schema.columns),
        )

    def _estimate_refit_seconds(self, shortlist: Shortlist, include_extra_seeds: bool) -> float:
        problem = self.problem
        if not problem.budget.includes_refit:
            return 0.0
        weighted_candidates = (
            [
                (candidate, weight)
                for candidate, weight in shortlist.get_weighted_candidates()
                if weight > POLICY.min_candidate_weight
            ]
            if problem.settings.vote.weights == "learned"
            else [(candidate, 1 / len(problem.spaces)) for candidate in shortlist.get_best_candidates()]
        )
        return (
            WORKER_RESTART_SECONDS
            + problem.preprocessing_seconds
            + compute_refit_reserve_seconds(
                _plan_refits(problem, weighted_candidates),
                worker_count=problem.budget.worker_count,
                budget_seconds=problem.budget.total_seconds if include_extra_seeds else 0.0,
            )
        )

    @cached_property
    def _scoring_seconds(self) -> float:
        """The measured duration of one metric call. A custom metric may be 100 times slower than a built-in one."""
        ground_truth = self.problem.job.ground_truth.take(self.problem.job.validation_indices)
        random_predictions = Predictions.from_scores(
            softmax(np.random.default_rng(0).random((len(ground_truth.y), ground_truth.target.output_count)))
        )
        start_time = time.monotonic()
        ground_truth.compute_score(self.problem.metric, random_predictions)
        return time.monotonic() - start_time
