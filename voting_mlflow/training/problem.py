"""Prepare the inputs of the search: the folds, the features, and each member's family and search space."""

import math
import time
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from voting_mlflow.data.custom_folds import build_labeled_folds
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.privacy import PrivacyPolicy
from voting_mlflow.data.splits import IndexSplit, TrainTestSplit, make_folds
from voting_mlflow.errors import InputError, format_values
from voting_mlflow.execution.executors import count_workers
from voting_mlflow.execution.job import FitJob
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import DatasetMetadata, ModelFamily
from voting_mlflow.families.custom import build_custom_family
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.families.target_transforms import TargetTransformSet, TimeAxis, list_target_transforms
from voting_mlflow.features.background import build_background
from voting_mlflow.features.pipeline import PreprocessingResult, fit_preprocessor
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Metric
from voting_mlflow.resources import resolve_worker_count
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.schema import ParsedRows
from voting_mlflow.runtime.voting import Vote
from voting_mlflow.search.budget import SearchBudget, SearchPlan
from voting_mlflow.search.costs import estimate_boosting_seconds
from voting_mlflow.search.spaces import SearchSpace, build_search_space
from voting_mlflow.training.custom_preprocessor import transform_dataset
from voting_mlflow.training.screening import MAX_SCREENED_FOLD_COUNT, is_wide_dataset, screen_columns
from voting_mlflow.training.settings import TrainingSettings


@dataclass(frozen=True, kw_only=True)
class TrainingProblem:
    """The inputs of `fit_ensemble`, which are fixed before the search starts."""

    split: TrainTestSplit
    settings: TrainingSettings
    metric: Metric
    budget: SearchBudget
    plan: SearchPlan
    job: FitJob
    spaces: dict[str, SearchSpace]  # by member name
    template_ensemble: Ensemble  # with the preprocessor and all transforms, and without members
    preprocessing_seconds: float
    exceeds_previous_plan: bool  # the fit budget is more than twice that of the run that is being extended
    has_custom_folds: bool = False

    @property
    def refits_trials(self) -> bool:
        """Whether each trial ends with a refit, which is served instead of the fold models.

        No time-ordered fold trains on the latest rows, and with a custom preprocessor each fold has its own features.
        """
        job = self.job
        return self.settings.refit or job.data.times is not None or bool(job.fold_jobs) or not self._trains_on_every_row

    @cached_property
    def _trains_on_every_row(self) -> bool:
        """False if custom folds, such as those of `TimeSeriesSplit`, exclude a row from every training subset."""
        folds = self.job.folds
        return not self.has_custom_folds or bool(
            np.bincount(np.concatenate([fold.train for fold in folds]), minlength=len(self.job.data)).all()
        )

    @property
    def refit_row_ratio(self) -> float:
        """The row count of the final refit divided by a fold's training row count."""
        return self.job.compute_row_ratio(len(self.split.full_dataset or ()))


def prepare_problem(
    split: TrainTestSplit,
    metric: Metric,
    settings: TrainingSettings,
    *,
    budget_seconds: float,
    plan: SearchPlan | None = None,
    custom_folds: list[IndexSplit] | None = None,
    allows_screening: bool = True,
) -> TrainingProblem:
    """Create the folds, fit the features, and build the search spaces. Invalid members raise `InputError`.

    `budget_seconds` covers all training stages. A resumed run passes the `plan` from its checkpoint.
    """
    data = split.train
    custom_folds = custom_folds if data.fold_codes is None else build_labeled_folds(data)
    budget = SearchBudget(
        total_seconds=budget_seconds,
        worker_count=count_workers(settings.execution),
        includes_refit=settings.train_on_holdout and split.full_dataset is not None,
    )
    if plan is None:  # otherwise an earlier run has accepted these members
        _validate_monotone_support(data, settings.members)
    exceeds_previous_plan = plan is not None and budget.extend_plan(plan).fit_seconds > 2 * plan.fit_seconds
    plan = (
        budget.extend_plan(plan)
        if plan
        else budget.create_plan(
            len(data),
            len(custom_folds) if custom_folds else settings.folds,
            estimate_boosting_seconds(data),
            is_time_ordered=data.times is not None,
        )
    )
    # A custom member or preprocessor may require any column, and the user's folds leave no rows for screening.
    is_screened = (
        allows_screening
        and math.isfinite(budget_seconds)
        and not (custom_folds or settings.folds)
        and all(spec.family for spec in settings.members)
        and settings.preprocessor is None
        and is_wide_dataset(data)
    )
    if is_screened:
        plan = replace(plan, folds=min(plan.folds, MAX_SCREENED_FOLD_COUNT))
    folds = custom_folds or make_folds(data, plan.parts, plan.folds, settings.seed)
    if is_screened:
        split = screen_columns(split, folds, seed=settings.seed)
        data = split.train
    start_time = time.monotonic()
    transformed = transform_dataset(data, settings)
    data = transformed.output_data
    preprocessed = preprocess_dataset(
        data,
        [] if transformed.preprocessor else folds,
        store_rows=settings.store_rows,
        seed=settings.seed,
        n_jobs=settings.execution.n_jobs,
        budget_seconds=plan.feature_seconds,
    )
    preprocessing_seconds = time.monotonic() - start_time
    is_hard_voting = settings.vote.voting == "hard"
    shared_choices = _build_shared_choices(data, metric)
    has_trend = shared_choices.get("trend", [False])[0]
    job = FitJob(
        data=build_worker_dataset(data, settings),
        preprocessed=preprocessed,
        folds=folds,
        metadata=build_dataset_metadata(
            data,
            preprocessed,
            row_count=max(len(fold.train) for fold in folds),
            fit_budget_seconds=plan.fit_seconds,
            has_time_budget=math.isfinite(budget_seconds),
            store_rows=settings.store_rows,
        ),
        families={spec.name: resolve_family(spec, data, preprocessed, settings) for spec in settings.members},
        # At a fixed threshold, a label metric cannot rank the trials. The thresholds are tuned after the search.
        objective=METRICS["log_loss"] if metric.prediction_type == "labels" and not is_hard_voting else metric,
        target_transforms=None
        if data.target.classes
        else TargetTransformSet.from_ground_truth(GroundTruth.from_exposure_rates(data), metric, has_trend=has_trend),
        is_hard_voting=is_hard_voting,
    )
    template_ensemble = transformed.attach_preprocessor(
        build_template_ensemble(data, preprocessed, store_rows=settings.store_rows)
    )
    if transformed.preprocessor:
        job = replace(job, fold_jobs=tuple(_build_fold_job(job, split.train, fold, settings, plan) for fold in folds))
    return TrainingProblem(
        split=split,
        settings=settings,
        metric=metric,
        budget=budget,
        plan=plan,
        job=job,
        spaces={
            spec.name: build_search_space(spec, job.families[spec.name], job.metadata, shared_choices)
            for spec in settings.members
        },
        template_ensemble=template_ensemble,
        preprocessing_seconds=preprocessing_seconds,
        exceeds_previous_plan=exceeds_previous_plan,
        has_custom_folds=custom_folds is not None,
    )


def _build_fold_job(
    job: FitJob, input_data: Dataset, fold: IndexSplit, settings: TrainingSettings, plan: SearchPlan
) -> FitJob:
    """Return the job of one fold, whose columns come from a preprocessor that is fitted on its training rows only."""
    data = transform_dataset(input_data, settings, fold).output_data
    folds = [IndexSplit(np.arange(len(fold.train)), np.arange(len(fold.train), len(data)))]
    preprocessed = preprocess_dataset(
        data,
        folds,
        store_rows=settings.store_rows,
        seed=settings.seed,
        n_jobs=settings.execution.n_jobs,
        budget_seconds=plan.feature_seconds,
    )
    return replace(
        job,
        data=build_worker_dataset(data, settings),
        preprocessed=preprocessed,
        folds=folds,
        metadata=build_dataset_metadata(
            data,
            preprocessed,
            row_count=job.metadata.row_count,
            fit_budget_seconds=plan.fit_seconds,
            has_time_budget=job.metadata.has_time_budget,
            store_rows=settings.store_rows,
        ),
        families={spec.name: resolve_family(spec, data, preprocessed, settings) for spec in settings.members},
    )


def resolve_family(
    spec: MemberSpec, data: Dataset, preprocessed: PreprocessingResult, settings: TrainingSettings
) -> ModelFamily:
    """Return the built-in family that `spec` names, or a family that wraps its custom estimator."""
    if spec.family:
        return FAMILIES[spec.family]
    vote = settings.vote
    uses_oof_scores = vote.weights in ("learned", "score") or vote.voting == "stacked" or vote.select_top is not None
    return build_custom_family(
        spec,
        data,
        preprocessed,
        is_hard_voting=vote.voting == "hard",
        tolerates_fold_failure=settings.refit and not uses_oof_scores,
    )


def preprocess_dataset(
    data: Dataset, folds: list[IndexSplit], *, store_rows: bool, seed: int, budget_seconds: float, n_jobs: int
) -> PreprocessingResult:
    """Fit the feature encoders on `data`, excluding the exposure column, and return them with the features."""
    if data.exposure_index is not None:
        # A constant column produces no feature, so predictions stay proportional to the exposure.
        rates = GroundTruth.from_exposure_rates(data)
        numbers = data.rows.numbers.copy(order="K")
        numbers[:, data.exposure_index] = 1
        data = replace(data, rows=replace(data.rows, numbers=numbers), y=rates.y, weights=rates.weights)
    # A binary classifier's raw score refers to its second class.
    sign = -1 if data.target.classes and data.target.positive_index == 0 else 1
    return fit_preprocessor(
        data,
        [(fold.train, fold.valid) for fold in folds],
        store_rows=store_rows,
        monotone={name: sign * direction for name, direction in data.target.monotone.items()},
        seed=seed,
        budget_seconds=budget_seconds,
        thread_count=resolve_worker_count(n_jobs),
    )


def build_dataset_metadata(
    data: Dataset,
    preprocessed: PreprocessingResult,
    *,
    row_count: int,
    fit_budget_seconds: float,
    has_time_budget: bool,
    store_rows: bool,
) -> DatasetMetadata:
    """Return the metadata from which families choose their configurations. `row_count` is per fit."""
    return DatasetMetadata(
        row_count=row_count,
        feature_count=preprocessed.features.shape[1] - preprocessed.pair_count,
        pair_count=preprocessed.pair_count,
        transform_feature_counts={name: len(transform.steps) for name, transform in preprocessed.transforms.items()},
        level_counts=preprocessed.level_counts,
        class_count=len(data.target.classes),
        fit_budget_seconds=fit_budget_seconds,
        has_time_budget=has_time_budget,
        is_time_ordered=data.times is not None,
        privacy=PrivacyPolicy(store_rows),
        monotone=preprocessed.monotone,
    )


def build_template_ensemble(data: Dataset, preprocessed: PreprocessingResult, *, store_rows: bool) -> Ensemble:
    """Return an ensemble without members, which can parse and encode rows."""
    return Ensemble(
        data.schema,
        preprocessed.preprocessor,
        preprocessed.transforms,
        data.target,
        (),
        Vote("soft", np.empty(0)),
        preprocessed.example,
        background=build_background(data.schema, data.rows),
        stores_rows=store_rows,
    )


def build_worker_dataset(data: Dataset, settings: TrainingSettings) -> Dataset:
    """Return `data` without its parsed values, unless a custom member, a time column or an exposure needs them."""
    if data.times is not None or data.target.exposure_column or not all(spec.family for spec in settings.members):
        return data
    return replace(data, rows=ParsedRows(np.empty((len(data), 0)), np.empty((len(data), 0), dtype=np.int32), []))


def _validate_monotone_support(data: Dataset, specs: list[MemberSpec]) -> None:
    """Raise `InputError` if no member could use the constrained columns, which would then be dropped."""
    column_names = [name for name in data.target.monotone if name != data.target.exposure_column]
    supporting_names = [name for name, family in FAMILIES.items() if family.supports_monotone]
    if column_names and not any(spec.family in supporting_names for spec in specs):
        raise InputError(
            f"None of the members supports monotone, so {format_values(column_names)} would be unused. "
            f"Add one of {', '.join(supporting_names)} to members."
        )


def _build_shared_choices(data: Dataset, metric: Metric) -> dict[str, tuple[Any, ...]]:
    """Return the hyperparameter choices that every built-in member searches in addition to its family's."""
    choices = {} if data.times is None else TimeAxis(data).get_search_choices()
    return choices if data.target.classes else choices | {"target": list_target_transforms(data.y, metric.name)}
