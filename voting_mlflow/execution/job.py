"""The data that is sent to each worker, and the execution of one fit. Workers import neither MLflow nor Optuna."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.splits import IndexSplit
from voting_mlflow.errors import format_one_line
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask, TaskResult
from voting_mlflow.families.base import DatasetMetadata, DataSubset, FitContext, FitOutput, ModelFamily, Params
from voting_mlflow.families.clock import get_compilation_seconds, read_fit_clock
from voting_mlflow.families.target_transforms import LinearTrend, TargetTransformSet, TimeAxis
from voting_mlflow.features.base import CrossFitPlan
from voting_mlflow.features.pipeline import PreprocessingResult
from voting_mlflow.metrics.losses import TrainingLoss
from voting_mlflow.metrics.scoring import GroundTruth, Metric, Predictions, fit_calibrated_link
from voting_mlflow.resources import release_free_memory
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.voting import Link

JOB_LEVEL_PARAMS = ("target", "trend", "recency")  # hyperparameters that the job applies before it calls a family
_MAX_CACHED_ROW_COUNT = 200_000
_EXPORT_CHECK_ROW_COUNT = 64
_MIN_RELEASE_INTERVAL_SECONDS = 1.0  # a shorter fit allocates little, and reallocating it would slow the next one


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """The inputs that all fit tasks of a search share. It is sent to each worker once."""

    data: Dataset
    preprocessed: PreprocessingResult
    folds: list[IndexSplit]
    metadata: DatasetMetadata
    families: dict[str, ModelFamily]  # by member name
    objective: Metric  # the metric that the studies optimize
    target_transforms: TargetTransformSet | None  # None for classification
    is_hard_voting: bool
    # With a custom preprocessor, each fold has its own columns, and therefore a job with that fold as its only one.
    fold_jobs: tuple[FitJob, ...] = ()
    _caches: dict[int | None, dict[Any, Any]] = field(default_factory=dict, init=False)  # by fold; None is shared

    @cached_property
    def validation_indices(self) -> np.ndarray:
        """The row index of each out-of-fold prediction, of shape (validation_row_count,)."""
        return np.concatenate([fold.valid for fold in self.folds])

    @cached_property
    def ground_truth(self) -> GroundTruth:
        """The targets and weights of all rows."""
        return GroundTruth.from_dataset(self.data)

    def compute_row_ratio(self, row_count: int) -> float:
        """Return `row_count` divided by the mean number of training rows per fold."""
        return float(row_count / np.mean([len(fold.train) for fold in self.folds]))

    def run_task(self, task: FitTask) -> TaskResult:
        """Fit and validate `task`. An exception is returned as a failed result, so that the search continues."""
        start_time = read_fit_clock()
        previous_compilation_seconds = get_compilation_seconds()
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                result = self._fit_and_score(task)
        except Exception as error:
            result = task.build_failed_result(0.0, format_one_line(f"{type(error).__name__}: {error}"))
        if read_fit_clock() - start_time > _MIN_RELEASE_INTERVAL_SECONDS:
            release_free_memory()
        return replace(
            result,
            compilation_seconds=get_compilation_seconds() - previous_compilation_seconds,
            duration_seconds=read_fit_clock() - start_time,
        )

    def fit(self, task: FitTask) -> tuple[FitContext, FitOutput]:
        """Fit `task`, and validate its export. A trend is added to `predictor`, but not to `predict_reference`."""
        family = self.families[task.member_name]
        context, trend = self._build_fit_context(task)
        output = family.fit(
            context,
            {name: value for name, value in task.params.items() if family.is_custom or name not in JOB_LEVEL_PARAMS},
        )
        _validate_export(family, output, context.valid or context.train)
        return context, replace(output, predictor=trend.wrap_predictor(output.predictor)) if trend else output

    def calibrate_scores(
        self, member_name: str, params: Params, link_type: str, scores: np.ndarray, row_indices: np.ndarray
    ) -> tuple[Link, np.ndarray]:
        """Fit a link to raw `scores` of shape (len(row_indices), output_count), and return it with its predictions."""
        ground_truth = self._rate_ground_truth.take(row_indices)
        if self.target_transforms:
            link = self.target_transforms.fit_link(
                self.families[member_name], params, scores, ground_truth, is_time_ordered=self.metadata.is_time_ordered
            )
        else:
            link = fit_calibrated_link(
                link_type,
                scores,
                ground_truth.apply_class_weights(self.compute_class_weights(member_name, params)),
                preserve_argmax=self.is_hard_voting,
            )
        predictions = link.transform_scores(scores)
        exposures = self.data.exposures
        return link, predictions if exposures is None else predictions * exposures[row_indices, None]

    def compute_class_weights(self, member_name: str, params: Params) -> np.ndarray | None:
        """Return the class weights that `params` specify, of shape (class_count,), or None if there are none."""
        return (
            self.families[member_name].compute_class_weights(params, self.data.y, self.metadata.class_count)
            if self.metadata.class_count
            else None
        )

    @cached_property
    def _rate_ground_truth(self) -> GroundTruth:
        """The training targets: per unit of exposure if there is an exposure column."""
        return GroundTruth.from_exposure_rates(self.data)

    @cached_property
    def _partitions(self) -> np.ndarray | None:
        is_structured = self.data.times is not None or self.data.groups is not None
        return CrossFitPlan(self.data, [], 0).partitions if is_structured else None

    def _fit_and_score(self, task: FitTask) -> TaskResult:
        if self.fold_jobs and task.fold != REFIT_FOLD:
            return replace(self.fold_jobs[task.fold]._fit_and_score(replace(task, fold=0)), key=task.key)
        context, output = self.fit(task)
        result = TaskResult(
            key=task.key,
            predictor=output.predictor if task.keep_model else None,
            link_type=output.link_type,
            round_count=output.round_count,
            notes=output.notes,
            derived_params=output.derived_params,
        )
        if context.valid is None:
            return result
        scores = _validate_finite_scores(output.predictor.predict(context.valid.to_batch()))
        _, predictions = self.calibrate_scores(
            task.member_name, task.params, output.link_type, scores, context.valid.row_indices
        )
        loss = self.ground_truth.take(context.valid.row_indices).compute_loss(
            self.objective.to_strict(), Predictions.from_scores(predictions)
        )
        return replace(result, scores=scores, loss=loss)

    def _build_fit_context(self, task: FitTask) -> tuple[FitContext, LinearTrend | None]:
        """Return the inputs of a fit after applying `JOB_LEVEL_PARAMS`, and the trend that was subtracted."""
        family = self.families[task.member_name]
        params = {} if family.is_custom else task.params
        y = self._rate_ground_truth.y
        weights = self._rate_ground_truth.weights
        loss = TrainingLoss("log_loss")
        if self.target_transforms:
            target_transform, loss = self.target_transforms.select_transform_and_loss(family, params)
            weights = weights * self.target_transforms.compute_row_weights(loss, y)
            y = target_transform.transform(y)
        split = None if task.fold == REFIT_FOLD else self.folds[task.fold]
        indices = np.arange(len(y)) if split is None else split.train
        time_axis = TimeAxis(self.data)
        trend = (
            time_axis.fit_trend(indices, y[indices], self._rate_ground_truth.weights[indices])
            if params.get("trend")
            else None
        )
        if trend:
            y = y - trend.predict(time_axis.times)
        recency_weights = (
            time_axis.compute_recency_weights(indices, params["recency"])
            if params.get("recency")
            else np.ones(len(indices))
        )
        batch = self._get_encoded_batch(task.fold)
        train = DataSubset(batch, indices, y[indices], weights[indices] * recency_weights).subsample_rows(
            int(min(task.max_row_count, len(indices))), task.fold + 1
        )
        return FitContext(
            train=train
            if family.is_custom or not self.metadata.class_count
            else _add_missing_classes(train, self.metadata.class_count),
            valid=None if split is None else DataSubset(batch, split.valid, y[split.valid], weights[split.valid]),
            metadata=replace(
                self.metadata, fit_budget_seconds=min(self.metadata.fit_budget_seconds, task.fit_budget_seconds)
            ),
            seed=task.seed,
            loss=loss,
            round_count=task.round_count,
            thread_count=task.thread_count,
            deadline=read_fit_clock() + task.soft_timeout_seconds,
            cache=self._get_cache(task.fold),
            partitions=self._partitions,
        ), trend

    def _get_cache(self, fold: int | None) -> dict[Any, Any]:
        return self._caches.setdefault(fold, {}) if len(self.data) < _MAX_CACHED_ROW_COUNT else {}

    def _get_encoded_batch(self, fold: int) -> EncodedBatch:
        """Return all rows, encoded for `fold`. The folds share one batch unless some features are fitted per fold."""
        if "batch" not in (cache := self._get_cache(fold)):
            shared_features = self.preprocessed.features
            features = shared_features if fold == REFIT_FOLD else self.preprocessed.get_fold_features(fold)
            batch = EncodedBatch(self.data.schema, self.data.rows, features, self.preprocessed.transforms)
            cache["batch"] = self._get_cache(None).setdefault("batch", batch) if features is shared_features else batch
        return cache["batch"]


def _add_missing_classes(subset: DataSubset, class_count: int) -> DataSubset:
    """Return `subset` with one row of negligible weight per missing class, which libraries would otherwise drop."""
    missing_classes = np.flatnonzero(np.bincount(subset.y, minlength=class_count) == 0)
    return DataSubset(
        subset.full_batch,
        np.append(subset.row_indices, [subset.row_indices[0]] * len(missing_classes)).astype(np.intp),
        np.append(subset.y, missing_classes),
        np.append(subset.weights, [1e-3] * len(missing_classes)),
    )


def _validate_finite_scores(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError("its predictions contain NaN or infinity")
    return scores


def _validate_export(family: ModelFamily, output: FitOutput, subset: DataSubset) -> None:
    """Raise `ValueError` unless the exported predictor matches the training library on a sample of `subset`."""
    batch = replace(subset, row_indices=subset.row_indices[:: 1 + len(subset) // _EXPORT_CHECK_ROW_COUNT]).to_batch()
    exported_scores = _validate_finite_scores(output.predictor.predict(batch))
    if output.predict_reference is not None:
        reference_scores = np.reshape(output.predict_reference(batch), exported_scores.shape)
        differences = np.abs(exported_scores - reference_scores).max(axis=1) / max(1.0, np.abs(reference_scores).max())
        if not np.mean(~(differences <= family.export_tolerance)) <= family.max_mismatch_fraction:
            raise ValueError(
                f"its exported predictor differs from the training library by {differences.max():.2g}, "
                f"which exceeds the tolerance of {family.export_tolerance:g}"
            )
