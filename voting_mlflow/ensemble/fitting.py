"""Build the ensemble from the candidates and the vote settings, with conformal intervals for a regression."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.selection import (
    EnsembleSelector,
    MemberSelection,
    VoteSettings,
    measure_row_latency_ms,
    select_within_latency,
)
from voting_mlflow.errors import format_values
from voting_mlflow.families.trees import TreeFeatures, export_trees, train_auxiliary_booster
from voting_mlflow.metrics.scoring import GroundTruth, Metric
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble
from voting_mlflow.runtime.features.transforms import TargetEncodings
from voting_mlflow.runtime.predictors.trees import TreePredictor
from voting_mlflow.runtime.schema import ParsedRows
from voting_mlflow.runtime.voting import ConformalIntervals, append_prediction_feature

_MAX_VALUE_COUNT = 300_000  # rows times features, for the error model
_MIN_SAMPLE_ROW_COUNT = 2000
_MAX_RATIO_COUNT = 4000


def fit_conformal_intervals(
    features: np.ndarray, predictions: np.ndarray, ground_truth: GroundTruth, *, times: np.ndarray | None, seed: int
) -> ConformalIntervals:
    """Return prediction intervals whose width follows a model of the absolute error.

    `features` has shape (row_count, feature_count), and `predictions` are out of fold, of shape (row_count,). An error
    model is fitted on each half of the rows and calibrated on the other half. With `times`, the halves are the earlier
    and the later rows, so that calibration is subject to the same drift as serving.
    """
    import treelite

    sample_indices = np.random.default_rng(seed).permutation(len(features))[
        : max(_MIN_SAMPLE_ROW_COUNT, _MAX_VALUE_COUNT // features.shape[1])
    ]
    residuals = (ground_truth.y - predictions)[sample_indices]
    errors = np.abs(residuals)
    center = float(predictions[sample_indices].mean())
    error_scale = float(errors.mean()) or 1e-12
    matrix = append_prediction_feature(features[sample_indices], predictions[sample_indices], center, error_scale)
    scaled_errors = errors / error_scale + 0.02
    params = {
        "objective": "gamma",
        "num_leaves": 8,
        "min_data_in_leaf": 40,
        "learning_rate": 0.12,
        "max_bin": 31,
        "num_threads": 1,
        "force_col_wise": True,
        "deterministic": True,
        "verbosity": -1,
        "lambda_l2": 20,
    }
    halves: np.ndarray = np.arange(len(sample_indices)) % 2 if len(sample_indices) > 1 else np.zeros(1)
    if times is not None:
        halves = np.argsort(np.argsort(times[sample_indices], kind="stable")) >= len(sample_indices) / 2
    predictors = []
    ratios = errors / error_scale
    for half in np.unique(halves):
        is_in_half = halves == half
        feature_indices = _select_error_features(matrix[is_in_half], scaled_errors[is_in_half])
        tree_features = TreeFeatures(TargetEncodings.from_tables(matrix.shape[1], []), feature_indices, [], np.empty(0))
        booster = train_auxiliary_booster(params, matrix[:, feature_indices][is_in_half], scaled_errors[is_in_half])
        predictors.append(export_trees(treelite.frontend.from_lightgbm(booster), tree_features, 1))
        if not is_in_half.all():
            ratios[~is_in_half] /= booster.predict(matrix[:, feature_indices][~is_in_half], num_threads=1)
    step = 1 + len(ratios) // _MAX_RATIO_COUNT
    return ConformalIntervals(
        TreePredictor.from_average(predictors),
        center,
        error_scale,
        np.sort(ratios)[::-1][::step][::-1].copy(),
        np.sort(np.copysign(ratios, residuals))[step // 2 :: step].copy(),
    )


def get_interval_features(ensemble: Ensemble, features: np.ndarray) -> np.ndarray:
    """Return the training `features` for the error model, or zeros if `ensemble` has a custom preprocessor.

    Its output for a training row may contain that row's target, which would make the intervals too narrow.
    """
    return features if ensemble.preprocessor is None else np.zeros_like(features)


def _select_error_features(matrix: np.ndarray, scaled_errors: np.ndarray) -> np.ndarray:
    """Return the indices of the features most correlated with the error. The last, the prediction, is included."""
    centered = np.nan_to_num(matrix.astype(np.float64))
    centered -= centered.mean(axis=0)
    correlations = np.abs((scaled_errors - scaled_errors.mean()) @ centered) / (
        np.linalg.norm(centered, axis=0) + 1e-12
    )
    correlations[-1] = np.inf
    return np.sort(np.argsort(-correlations, kind="stable")[: _MAX_VALUE_COUNT // _MIN_SAMPLE_ROW_COUNT]).astype(
        np.int32
    )


@dataclass(frozen=True, kw_only=True)
class SelectionResult:
    """The selected ensemble, with the out-of-fold predictions and settings that it was selected by."""

    ensemble: Ensemble
    template_ensemble: Ensemble
    selector: EnsembleSelector  # over the reported members: each study's best, and any other with nonzero weight
    selection: MemberSelection
    objective: Metric  # the metric that the search optimized
    row_indices: np.ndarray  # the training row of each out-of-fold prediction
    notes: tuple[str, ...]

    @property
    def has_optimized_weights(self) -> bool:
        """Whether the weights were optimized out of fold, as opposed to set by the user or by a fixed rule."""
        return self.selector.settings.weights == "learned"

    def build_member_ensemble(self, member_index: int, served_ensemble: Ensemble | None = None) -> Ensemble:
        """Return one member as a standalone model with its own cutoffs, taken from `served_ensemble` if it is there."""
        member = self.selector.candidates[member_index].member
        vote = self.selections[member.name].vote
        if served_ensemble and (
            served_members := [other for other in served_ensemble.members if other.name == member.name]
        ):
            return served_ensemble.with_members(served_members, replace(vote, bounds=served_ensemble.vote.bounds))
        return self.template_ensemble.with_members([member], vote)

    @cached_property
    def selections(self) -> dict[str, MemberSelection]:
        """The ensemble's selection, then a single-member selection for each reported member, by name."""
        return {ENSEMBLE_NAME: self.selection} | {
            candidate.name: self.selector.select_single_member(index)
            for index, candidate in enumerate(self.selector.candidates)
        }

    def compute_oof_scores(self) -> dict[str, float]:
        """Return the out-of-fold score of the ensemble and of each reported member, by name."""
        return {
            name: self.selector.metric.to_loss(self.selector.compute_loss(selection))
            for name, selection in self.selections.items()
        }


def select_ensemble(
    candidates: list[Candidate],
    dataset: Dataset,
    *,
    row_indices: np.ndarray,
    features: np.ndarray,
    template_ensemble: Ensemble,
    metric: Metric,
    objective: Metric,
    settings: VoteSettings,
) -> SelectionResult:
    """Select the members, weights, calibration and cutoffs from the candidates' out-of-fold predictions.

    `row_indices` are the rows of `dataset` and of `features` that have out-of-fold predictions.
    """
    settings = replace(settings, bounds=resolve_bounds(dataset, settings.bounds))
    selector = EnsembleSelector(
        candidates=candidates,
        ground_truth=GroundTruth.from_dataset(dataset).take(row_indices),
        features=features[row_indices],
        metric=metric,
        settings=settings,
    )
    best_indices = [index for index, candidate in enumerate(candidates) if candidate.name == candidate.study_name]
    selection = _select_members(selector, best_indices, template_ensemble, dataset.rows)
    ensemble = selector.build_ensemble(selection, template_ensemble)
    if not template_ensemble.classes:
        intervals = fit_conformal_intervals(
            get_interval_features(ensemble, selector.features),
            selection.predict(selector.member_scores, selector.features).point_predictions,
            selector.ground_truth,
            times=None if dataset.times is None else dataset.times[row_indices],
            seed=settings.seed,
        )
        ensemble = replace(ensemble, intervals=intervals)
    reported_indices = sorted({*best_indices, *selection.member_indices})
    return SelectionResult(
        ensemble=ensemble,
        template_ensemble=template_ensemble,
        selector=replace(selector, candidates=[candidates[index] for index in reported_indices]),
        selection=MemberSelection(
            [reported_indices.index(index) for index in selection.member_indices], selection.vote
        ),
        objective=objective,
        row_indices=row_indices,
        notes=(
            *_build_latency_notes(ensemble, dataset.rows, settings.max_latency_ms),
            *_build_class_weight_notes(selector, selection),
        ),
    )


def resolve_bounds(dataset: Dataset, explicit_bounds: tuple[float, float] | None) -> tuple[float, float] | None:
    """Return the range that predictions are clipped to, or None. By default a non-negative target is clipped at 0."""
    if explicit_bounds is None:
        return (0.0, math.inf) if not dataset.target.classes and dataset.y.min() >= 0 else None
    return explicit_bounds if any(map(math.isfinite, explicit_bounds)) else None


def _select_members(
    selector: EnsembleSelector, best_indices: list[int], template_ensemble: Ensemble, rows: ParsedRows
) -> MemberSelection:
    weights = selector.settings.weights
    rule = selector.settings.voting
    if isinstance(weights, dict):
        return selector.select_with_weights(
            {index: weights[selector.candidates[index].name] for index in best_indices}, rule
        )
    if weights == "uniform":
        return selector.select_with_weights(dict.fromkeys(best_indices, 1.0), rule)
    if weights == "score":
        return selector.select_by_score(best_indices, rule)
    max_latency_ms = selector.settings.max_latency_ms
    return (
        select_within_latency(selector, max_latency_ms, template_ensemble, rows)
        if max_latency_ms
        else selector.optimize_selection(rule)
    )


def _build_latency_notes(ensemble: Ensemble, rows: ParsedRows, max_latency_ms: float | None) -> list[str]:
    if not max_latency_ms or (latency_ms := measure_row_latency_ms(ensemble, rows)) <= max_latency_ms:
        return []
    return [
        f"The one-row latency is {latency_ms:.2g} ms, above max_latency_ms={max_latency_ms:g}. "
        "To reduce it, use fewer columns, refit=true or weights=learned."
    ]


def _build_class_weight_notes(selector: EnsembleSelector, selection: MemberSelection) -> list[str]:
    weighted_indices = [
        index
        for index, candidate in enumerate(selector.candidates)
        if candidate.class_weights and (index in selection.member_indices or candidate.name == candidate.study_name)
    ]
    if not weighted_indices:
        return []
    names = format_values(selector.candidates[index].name for index in weighted_indices)
    if selection.vote.cutoffs is not None:
        return [f"The class weights of {names} do not affect the predicted labels, because the vote has a threshold."]
    if selector.get_shared_class_weights(selection.member_indices) is not None:
        return []
    outcome = (
        "their probabilities are averaged with those of the other members"
        if selection.vote.bias is None and set(weighted_indices) & set(selection.member_indices)
        else "the vote's probabilities are calibrated to the observed class frequencies"
    )
    return [
        f"The class weights of {names} are not shared by all members, so {outcome}. "
        "To favor a class, set costs or threshold."
    ]
