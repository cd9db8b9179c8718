"""Scores of an ensemble and its members on one split, with confidence intervals and member diversity."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.selection import MemberSelection
from voting_mlflow.formatting import Table
from voting_mlflow.io.layout import CHUNK_ROW_COUNT
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Metric, Predictions, get_task_metrics
from voting_mlflow.runtime.compute import count_usable_cores
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble

_MIN_RESAMPLE_COUNT = 100
_MAX_RESAMPLE_COUNT = 1000
_MAX_RESAMPLED_VALUE_COUNT = 4_000_000
_MIN_BOOTSTRAP_GROUP_COUNT = 5  # resampling fewer groups does not estimate the variance between groups
_MAX_BOOTSTRAP_ROW_COUNT = 200_000  # above it, batch means take one pass where the bootstrap takes 100
_BATCH_COUNT = 40
_MIN_BATCH_UNIT_COUNT = 25  # the groups, and the rows of each class, that a batch must have on average
_MAX_THREAD_COUNT = 2  # each thread allocates several arrays of the table's length
_MAX_RANKED_CLASS_COUNT = 10  # a ranking metric sorts once per class and member


@dataclass(frozen=True)
class IntervalEstimate:
    """A point estimate with its 95% confidence interval, whose bounds are NaN if there are too few rows or groups."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class ScoredSplit:
    """The ground truth of one split and each member's output on it, from which scores are computed lazily."""

    split_name: str  # "oof", "holdout" or "eval": the prefix of its metric keys
    metric: Metric
    ground_truth: GroundTruth
    groups: np.ndarray | None  # (row_count,)
    features: np.ndarray  # (row_count, feature_count)
    member_scores: list[np.ndarray]  # (row_count, output_count) for each member
    selections: dict[str, MemberSelection]  # the ensemble first, then each single member

    @classmethod
    def from_ensemble(
        cls,
        ensemble: Ensemble,
        dataset: Dataset,
        metric: Metric,
        split_name: str,
        selections: dict[str, MemberSelection] | None = None,
        *,
        member_scores: list[np.ndarray] | None = None,
    ) -> ScoredSplit:
        """Predict `dataset` with the runtime, so that the scores are those of the served model.

        `selections` index the members of `ensemble`. `member_scores` replace the members' predictions, which is
        required if the members were trained on `dataset`.
        """
        batch = ensemble.encode_rows(dataset.rows)
        member_scores = list(ensemble.predict_members(batch)) if member_scores is None else member_scores
        return cls(
            split_name,
            metric,
            GroundTruth.from_dataset(dataset),
            dataset.groups,
            batch.features,
            member_scores,
            selections or build_member_selections(ensemble),
        )

    @property
    def member_names(self) -> list[str]:
        """The keys of `selections`, without the ensemble."""
        return list(self.selections)[1:]

    @cached_property
    def predictions(self) -> dict[str, Predictions]:
        """The predictions of the ensemble and of each member, by name."""
        return {
            name: predict_in_chunks(selection, self.member_scores, self.features)
            for name, selection in self.selections.items()
        }

    @cached_property
    def metric_values(self) -> dict[str, dict[str, float]]:
        """The values of `metric` and of the task's built-in metrics, by model name and then by metric name."""
        metrics = get_task_metrics(self.ground_truth.target.task)
        if self.ground_truth.target.output_count > _MAX_RANKED_CLASS_COUNT:
            del metrics["roc_auc"], metrics["average_precision"]
        metrics = {self.metric.name: self.metric} | metrics

        def compute_scores(predictions: Predictions) -> dict[str, float]:
            return {key: self.ground_truth.compute_score(metric, predictions) for key, metric in metrics.items()}

        # A custom metric may not be thread-safe.
        is_parallel = len(self.ground_truth.y) > _MAX_BOOTSTRAP_ROW_COUNT and self.metric.name in METRICS
        with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREAD_COUNT)) as threads:
            scores = (threads.map if is_parallel else map)(compute_scores, self.predictions.values())
            return dict(zip(self.predictions, scores, strict=True))

    def with_ensemble_cutoffs(self) -> ScoredSplit:
        """Return a copy in which each member uses the ensemble's cutoffs, since a saved ensemble stores only those."""
        vote = self.selections[ENSEMBLE_NAME].vote
        if vote.cutoffs is None:
            return self
        member_selections = {
            name: MemberSelection.from_single_member(self.selections[name].member_indices[0], vote)
            for name in self.member_names
        }
        return replace(self, selections=self.selections | member_selections)

    def get_score(self, name: str) -> float:
        """Return the value of `metric` for the ensemble or member called `name`."""
        return self.metric_values[name][self.metric.name]

    def score_selection(self, selection: MemberSelection) -> float:
        """Return the value of `metric` for any vote over the members."""
        return self.ground_truth.compute_score(self.metric, selection.predict(self.member_scores, self.features))

    def bootstrap_ensemble_score(
        self, baselines: list[Predictions], seed: int
    ) -> tuple[IntervalEstimate, list[IntervalEstimate]]:
        """Return the ensemble's score and its gain over each baseline, as in `bootstrap_scores`."""
        return bootstrap_scores(
            self.ground_truth, self.groups, self.metric, self.predictions[ENSEMBLE_NAME], baselines, seed
        )

    def find_best_member(self) -> str:
        """Return the name of the member with the best score. An undefined score ranks last."""
        return min(
            self.member_names, key=lambda name: np.nan_to_num(self.metric.to_loss(self.get_score(name)), nan=np.inf)
        )


def predict_in_chunks(selection: MemberSelection, member_scores: list[np.ndarray], features: np.ndarray) -> Predictions:
    """Return the result of `selection.predict`, without its temporary copies of all members' scores."""
    if len(features) <= CHUNK_ROW_COUNT:
        return selection.predict(member_scores, features)
    row_slices = [slice(start, start + CHUNK_ROW_COUNT) for start in range(0, len(features), CHUNK_ROW_COUNT)]
    chunks = [selection.predict([scores[rows] for scores in member_scores], features[rows]) for rows in row_slices]
    scores = member_scores[selection.member_indices[0]]  # a single member's vote usually returns these unchanged
    if scores.dtype != np.float64 or not all(
        np.array_equal(chunk.scores, scores[rows]) for chunk, rows in zip(chunks, row_slices, strict=True)
    ):
        scores = np.concatenate([chunk.scores for chunk in chunks])
    return Predictions(scores, np.concatenate([chunk.point_predictions for chunk in chunks]))


def build_member_selections(ensemble: Ensemble) -> dict[str, MemberSelection]:
    """Return the selection of the ensemble, and then of each single member, by name."""
    return {ENSEMBLE_NAME: MemberSelection(list(range(len(ensemble.members))), ensemble.vote)} | {
        name: MemberSelection.from_single_member(index, ensemble.vote) for index, name in enumerate(ensemble.weights)
    }


def predict_constant_baseline(ground_truth: GroundTruth, metric: Metric) -> Predictions:
    """Return the constant prediction with the best value of `metric`."""
    row_count = len(ground_truth.y)
    if not ground_truth.target.classes:
        return Predictions.from_scores(np.full((row_count, 1), metric.fit_constant(ground_truth)))
    class_weights = np.bincount(ground_truth.y, ground_truth.weights, ground_truth.target.output_count)
    priors = class_weights / ground_truth.weights.sum()
    candidates = [
        Predictions(np.broadcast_to(priors, (row_count, len(priors))), np.full(row_count, class_index))
        for class_index in np.argsort(-priors)[: 2 if metric.prediction_type == "labels" else 1]
    ]
    return min(candidates, key=lambda predictions: ground_truth.compute_loss(metric, predictions))


def bootstrap_scores(
    ground_truth: GroundTruth,
    groups: np.ndarray | None,
    metric: Metric,
    predictions: Predictions,
    baselines: list[Predictions],
    seed: int,
) -> tuple[IntervalEstimate, list[IntervalEstimate]]:
    """Return the score of `predictions` and its gain over each baseline, from a paired bootstrap.

    If `groups`, with shape (row_count,), is not None, entire groups are resampled. The intervals of a large table
    come from batch means instead.
    """
    group_codes = np.arange(len(ground_truth.y)) if groups is None else pd.factorize(groups)[0]
    group_count = int(group_codes.max()) + 1
    rng = np.random.default_rng(seed)
    sign = 1 if metric.higher_is_better else -1
    if _has_enough_rows_for_batches(ground_truth, group_count):
        batch_indices = (rng.permutation(group_count) % _BATCH_COUNT).astype(np.int8)[group_codes]
        batch_scores, *baseline_batch_scores = (
            _score_batches(ground_truth, metric, model_predictions, batch_indices)
            for model_predictions in (predictions, *baselines)
        )
        return _compute_batch_interval(batch_scores), [
            _compute_batch_interval(sign * (batch_scores - baseline)) for baseline in baseline_batch_scores
        ]
    # The limit is a count, not a duration, so that a seed yields the same decision on any machine.
    # A custom metric is slow, so it gets the minimum.
    resample_count = _MAX_RESAMPLED_VALUE_COUNT // predictions.scores.size if metric.name in METRICS else 0
    with np.errstate(all="ignore"):
        scorers = [
            metric.build_scorer(ground_truth.y, model_predictions, ground_truth.target)
            for model_predictions in (predictions, *baselines)
        ]
        samples = [[scorer(ground_truth.weights) for scorer in scorers]]
        for _ in range(min(max(resample_count, _MIN_RESAMPLE_COUNT), _MAX_RESAMPLE_COUNT)):
            draw_counts = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
            weights = ground_truth.weights * draw_counts[group_codes]
            samples.append([scorer(weights) for scorer in scorers])
    scores, *baseline_scores = np.array(samples, dtype=np.float64).T
    return _compute_percentile_interval(scores, group_count), [
        _compute_percentile_interval(sign * (scores - baseline), group_count) for baseline in baseline_scores
    ]


def _has_enough_rows_for_batches(ground_truth: GroundTruth, group_count: int) -> bool:
    if len(ground_truth.y) <= _MAX_BOOTSTRAP_ROW_COUNT:
        return False
    class_counts = np.bincount(ground_truth.y) if ground_truth.target.classes else np.array([group_count])
    return min(group_count, int(class_counts[class_counts > 0].min())) >= _BATCH_COUNT * _MIN_BATCH_UNIT_COUNT


def _score_batches(
    ground_truth: GroundTruth, metric: Metric, predictions: Predictions, batch_indices: np.ndarray
) -> np.ndarray:
    """Return the score of all rows, followed by the score of each batch."""
    batches = np.split(np.argsort(batch_indices, kind="stable"), np.bincount(batch_indices).cumsum()[:-1])
    batch_scores = [ground_truth.take(indices).compute_score(metric, predictions.take(indices)) for indices in batches]
    return np.array([ground_truth.compute_score(metric, predictions), *batch_scores])


def _compute_batch_interval(scores: np.ndarray) -> IntervalEstimate:
    """Return the point estimate `scores[0]` with a t interval from the scores of the disjoint batches that follow."""
    batch_scores = pd.Series(scores[1:])  # its statistics skip undefined scores
    margin = stdtrit(batch_scores.count() - 1, 0.975) * batch_scores.sem()
    return IntervalEstimate(float(scores[0]), float(scores[0] - margin), float(scores[0] + margin))


def _compute_percentile_interval(samples: np.ndarray, group_count: int) -> IntervalEstimate:
    """Return the point estimate `samples[0]` with the percentile interval of the bootstrap replicates that follow."""
    replicates = samples[1:][np.isfinite(samples[1:])]
    is_defined = len(replicates) and group_count >= _MIN_BOOTSTRAP_GROUP_COUNT
    bounds = np.quantile(replicates, [0.025, 0.975]).tolist() if is_defined else [np.nan, np.nan]
    return IntervalEstimate(float(samples[0]), *bounds)


@dataclass(frozen=True)
class MemberDiversity:
    """How much the members' errors differ, which bounds the gain from voting."""

    member_names: list[str]
    # (member_count, member_count) matrices: shared_errors and disagreement, or residual_correlation for a regression
    pairwise_metrics: dict[str, np.ndarray]
    error_counts: dict[str, int]  # empty for a regression
    unanimous_error_count: int | None  # rows that every selected member misclassifies
    removal_loss: dict[str, float]  # the increase in the loss when a member is removed and the weights renormalized

    @classmethod
    def from_scored_split(cls, split: ScoredSplit, *, with_removal_loss: bool = True) -> MemberDiversity:
        """Compare the members' point predictions on `split`."""
        names = split.member_names
        removal_loss = _compute_removal_loss(split) if with_removal_loss else {}
        predictions = np.array([split.predictions[name].point_predictions for name in names])
        if not split.ground_truth.target.classes:
            with np.errstate(all="ignore"):
                residuals = predictions - split.ground_truth.y
                correlation = np.atleast_2d(np.corrcoef(residuals)) if residuals.shape[1] > 1 else np.eye(len(names))
            return cls(names, {"residual_correlation": correlation}, {}, None, removal_loss)
        is_error = predictions != split.ground_truth.y
        return cls(
            member_names=names,
            pairwise_metrics={
                "shared_errors": is_error.astype(np.float64) @ is_error.T,
                "disagreement": np.array([(predictions != labels).mean(axis=1) for labels in predictions]),
            },
            error_counts=dict(zip(names, is_error.sum(axis=1).tolist(), strict=True)),
            unanimous_error_count=int(is_error[split.selections[ENSEMBLE_NAME].member_indices].all(axis=0).sum()),
            removal_loss=removal_loss,
        )

    def build_pair_table(self) -> Table:
        """Return `pairwise_metrics` with one row per pair of members."""
        return [
            {"member": self.member_names[first], "other": self.member_names[second]}
            | {name: float(matrix[first, second]) for name, matrix in self.pairwise_metrics.items()}
            for first, second in combinations(range(len(self.member_names)), 2)
        ]


def _compute_removal_loss(split: ScoredSplit) -> dict[str, float]:
    selection = split.selections[ENSEMBLE_NAME]
    losses = {}
    for position, member_index in enumerate(selection.member_indices if len(selection.member_indices) > 1 else []):
        weights = np.delete(selection.vote.weights, position)
        reduced_selection = MemberSelection(
            [index for index in selection.member_indices if index != member_index],
            replace(selection.vote, weights=weights / weights.sum()),
        )
        losses[split.member_names[member_index]] = split.metric.to_loss(
            split.score_selection(reduced_selection) - split.get_score(ENSEMBLE_NAME)
        )
    return losses
