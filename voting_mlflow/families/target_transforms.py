"""Adjustments that precede the fit of any family: target transforms, linear detrending and recency weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.privacy import MIN_GROUP_SIZE, floor_to_power_of_two
from voting_mlflow.families.base import ModelFamily, Params
from voting_mlflow.metrics.losses import (
    TWEEDIE_POWERS,
    AbsoluteError,
    PointwiseLoss,
    TrainingLoss,
    compute_weighted_quantile,
    get_pointwise_loss,
)
from voting_mlflow.metrics.scoring import GroundTruth, Metric, Predictions
from voting_mlflow.runtime.features.numeric import SECONDS_PER_YEAR
from voting_mlflow.runtime.predictors.base import Predictor, TrendPredictor
from voting_mlflow.runtime.voting import Link

_TRANSFORM_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "plain": np.asarray,
    "sqrt": np.sqrt,
    "log": np.log,
    "log1p": np.log1p,
}
_LOG_LINK = "log link"  # the target is only divided by its mean, and the model predicts the logarithm of that ratio
_LOSS_BY_METRIC = {"mae": "absolute", "mape": "absolute", "pinball": "pinball"} | {
    name: name for name in TWEEDIE_POWERS
}
_MIN_PREDICTION_FRACTION = 0.01  # of the mean target, for a metric that is undefined for a prediction of zero
_MAX_TREND_ROW_COUNT = 20_000
_MAX_COVARIATE_COUNT = 50
_SEASONAL_HARMONICS = (1, 2, 3)
# Thresholds on the fraction of the residual variance that the trend explains.
_PREFERRED_TREND_THRESHOLD = 0.3
_REQUIRED_TREND_THRESHOLD = 0.9


@dataclass(frozen=True)
class TargetTransform:
    """A monotonic function of a regression target, followed by standardization."""

    transform_type: str = "plain"
    center: float = 0.0
    scale: float = 1.0
    min_value: float = -math.inf  # clips targets that were not in the fit to the function's domain

    @classmethod
    def from_ground_truth(cls, ground_truth: GroundTruth, transform_type: str) -> TargetTransform:
        """Fit the center and the scale to `ground_truth.y`."""
        if transform_type == _LOG_LINK:
            return cls(transform_type, scale=float(np.average(ground_truth.y, weights=ground_truth.weights)) or 1.0)
        min_value = {"plain": -math.inf, "log": ground_truth.y[ground_truth.y > 0].min(initial=1.0) / 10}.get(
            transform_type, 0.0
        )
        transformed_y = cls(transform_type, min_value=min_value).transform(ground_truth.y)
        return cls(transform_type, float(transformed_y.mean()), float(transformed_y.std()) or 1.0, min_value)

    def transform(self, y: np.ndarray) -> np.ndarray:
        """Return the training targets for `y`, of shape (rows,)."""
        transformed_y = (
            y
            if self.transform_type == _LOG_LINK
            else _TRANSFORM_FUNCTIONS[self.transform_type](np.maximum(y, self.min_value))
        )
        return (transformed_y - self.center) / self.scale

    def build_link(self) -> Link:
        """Return the inverse transform, from raw scores to the target's units."""
        if self.transform_type == _LOG_LINK:
            return Link("log", 1.0, np.log([self.scale]))
        return Link(self.transform_type, self.scale, np.array([self.center]))

    def fit_corrected_link(self, scores: np.ndarray, ground_truth: GroundTruth, loss: PointwiseLoss) -> Link:
        """Return the inverse transform, with its bias under `loss` corrected on out-of-fold `scores` (rows, 1)."""
        link = self.build_link()
        if isinstance(loss, AbsoluteError):  # quantiles commute with monotonic functions, so a shift is sufficient
            weights = ground_truth.weights * loss.compute_row_weights(ground_truth.y)
            shift = compute_weighted_quantile(self.transform(ground_truth.y) - scores[:, 0], weights, loss.quantile)
            return replace(link, bias=link.bias + self.scale * shift)
        if link.link_type not in ("log", "sqrt"):
            return link
        # The inverse transform of a mean underestimates the mean, so one factor restores the target's total.
        predicted_total = (
            np.minimum(link.transform_scores(scores)[:, 0], 2 * ground_truth.y.max()) @ ground_truth.weights
        )
        factor = np.clip(ground_truth.y @ ground_truth.weights / max(predicted_total, 1e-300), 0.8, 1.5)
        if link.link_type == "log":
            return replace(link, bias=link.bias + np.log(factor))
        return Link("sqrt", float(link.scale * np.sqrt(factor)), link.bias * np.sqrt(factor))


@dataclass(frozen=True, kw_only=True)
class TargetTransformSet:
    """All target transforms of a regression. They are fitted once, so a trial's link is also valid for its refit."""

    transforms: dict[str, TargetTransform]
    loss: TrainingLoss  # for the families that support it
    pointwise_loss: PointwiseLoss
    min_prediction: float
    max_prediction: float  # after a nonlinear transform, whose inverse amplifies an extrapolation on an outlier

    @classmethod
    def from_ground_truth(cls, ground_truth: GroundTruth, metric: Metric, *, has_trend: bool) -> TargetTransformSet:
        """Fit every transform to `ground_truth`, and select the training loss for `metric`.

        Unless the target `has_trend`, the maximum prediction is the power of two between 2 and 4 times its maximum.
        """
        loss = TrainingLoss(_LOSS_BY_METRIC.get(metric.name, "squared"), ground_truth.target.quantile)
        # The boosters do not enforce monotone constraints under the absolute and pinball losses.
        if ground_truth.target.monotone and not loss.has_log_link:
            loss = TrainingLoss()
        transforms = {
            name: TargetTransform.from_ground_truth(ground_truth, name) for name in (*_TRANSFORM_FUNCTIONS, _LOG_LINK)
        }
        requires_positive = loss.has_log_link or not _can_score_zero(ground_truth.take(slice(100)), metric)
        return cls(
            transforms=transforms,
            loss=loss,
            pointwise_loss=get_pointwise_loss(metric.name, ground_truth.target.quantile),
            min_prediction=(
                _MIN_PREDICTION_FRACTION * transforms[_LOG_LINK].scale
                if requires_positive and ground_truth.y.min() >= 0
                else -math.inf
            ),
            max_prediction=math.inf if has_trend else floor_to_power_of_two(4 * np.abs(ground_truth.y).max()),
        )

    def select_transform_and_loss(self, family: ModelFamily, params: Params) -> tuple[TargetTransform, TrainingLoss]:
        """Return the target transform and the training loss for a fit of `family` with `params`."""
        if not family.scales_target:
            return TargetTransform(), TrainingLoss()
        # A log link would make a linear trend exponential.
        is_supported = self.loss.name in family.supported_losses and not (
            self.loss.has_log_link and params.get("trend")
        )
        loss = self.loss if is_supported else TrainingLoss()
        return self.transforms[_LOG_LINK if loss.has_log_link else params.get("target", "plain")], loss

    def compute_row_weights(self, loss: TrainingLoss, y: np.ndarray) -> np.ndarray:
        """Return weights of shape (rows,) and mean 1 that make the absolute `loss` a relative error, if required."""
        if loss.name == "absolute" and isinstance(self.pointwise_loss, AbsoluteError):
            return (weights := self.pointwise_loss.compute_row_weights(y)) / weights.mean()
        return np.ones(len(y))

    def fit_link(
        self,
        family: ModelFamily,
        params: Params,
        scores: np.ndarray,
        ground_truth: GroundTruth,
        *,
        is_time_ordered: bool,
    ) -> Link:
        """Return the link of a trial, fitted to its out-of-fold `scores` of shape (rows, 1).

        Time-ordered folds lag behind each level shift, but the refit does not, so that bias is not corrected.
        """
        transform, loss = self.select_transform_and_loss(family, params)
        if not family.scales_target or (
            is_time_ordered and (loss.name != "squared" or self.pointwise_loss == AbsoluteError())
        ):
            link = transform.build_link()
        else:
            mean_residual = (
                np.average(transform.transform(ground_truth.y) - scores[:, 0], weights=ground_truth.weights)
                if is_time_ordered
                else 0.0
            )
            link = transform.fit_corrected_link(scores + mean_residual, ground_truth, self.pointwise_loss)
        if loss.has_log_link:
            return link
        max_value = math.inf if link.link_type == "plain" else self.max_prediction
        return replace(link, min_value=self.min_prediction, max_value=max_value)


def list_target_transforms(y: np.ndarray, metric_name: str) -> tuple[str, ...]:
    """Return the transform types to search, the most promising first. "sqrt" and "log" suit a skewed target."""
    if metric_name == "rmsle":
        return ("log1p",)
    if metric_name in ("mape", "gamma") and y.min() > 0:
        return "log", "plain"
    if metric_name in TWEEDIE_POWERS or y.min() < 0 or y.std() == 0:
        return ("plain",)
    skewness = {"plain": _compute_abs_skewness(y) - 0.4, "sqrt": _compute_abs_skewness(np.sqrt(y))} | (
        {"log": _compute_abs_skewness(np.log(y)) + 0.1} if y.min() > 0 else {}
    )
    return tuple(dict.fromkeys(["plain", min(skewness, key=skewness.__getitem__)]))


def _compute_abs_skewness(values: np.ndarray) -> float:
    return abs(float(np.mean(((values - values.mean()) / (values.std() or 1.0)) ** 3)))


def _can_score_zero(ground_truth: GroundTruth, metric: Metric) -> bool:
    score_at_one, score_at_zero = (
        ground_truth.compute_score(metric, Predictions.from_scores(np.full((len(ground_truth.y), 1), prediction)))
        for prediction in (1.0, 0.0)
    )
    return math.isfinite(score_at_zero) or not math.isfinite(score_at_one)


@dataclass(frozen=True, kw_only=True)
class LinearTrend:
    """A linear function of time that is subtracted from the target before a fit, and added to its predictions."""

    time_column_index: int
    origin_time: float
    end_time: float
    slope: float
    explained_variance_ratio: float

    def predict(self, times: np.ndarray) -> np.ndarray:
        """Return the trend's value at each of `times`."""
        return self.slope * (times - self.origin_time)

    def wrap_predictor(self, residual_predictor: Predictor) -> TrendPredictor:
        """Return a predictor that adds this trend to the scores of `residual_predictor`."""
        return TrendPredictor(
            residual_predictor,
            self.time_column_index,
            self.origin_time,
            self.slope,
            self.end_time,
            residual_predictor.transform_name,
        )


@dataclass(frozen=True)
class TimeAxis:
    """Computes trends and recency weights on a time-ordered dataset, from only the training rows of each fit."""

    dataset: Dataset

    @property
    def times(self) -> np.ndarray:
        assert self.dataset.times is not None
        return self.dataset.times

    @property
    def time_column_index(self) -> int | None:
        """The index of the time column among the numeric columns, or None if a trend cannot be fitted."""
        names = [column.name for column in self.dataset.schema.numeric_columns]
        time_column = self.dataset.time_column
        if self.dataset.target.classes or time_column not in names or time_column in self.dataset.target.monotone:
            return None
        return names.index(time_column)

    def get_search_choices(self) -> dict[str, tuple[Any, ...]]:
        """Return the values of `recency` and `trend` to search. Successive portfolio entries cycle through them."""
        choices: dict[str, tuple[Any, ...]] = {"recency": (0.0, 0.0, 3.0, 1.5)}
        if self.time_column_index is not None:
            rates = GroundTruth.from_exposure_rates(self.dataset)
            variance_ratio = self.fit_trend(
                np.arange(len(self.dataset)), rates.y, rates.weights
            ).explained_variance_ratio
            choices["trend"] = (
                (True,)
                if variance_ratio > _REQUIRED_TREND_THRESHOLD
                else (True, False)
                if variance_ratio > _PREFERRED_TREND_THRESHOLD
                else (False, True, False)
            )
        return choices

    def compute_recency_weights(self, row_indices: np.ndarray, recency: float) -> np.ndarray:
        """Return weights of mean 1, in which the earliest row has exp(-`recency`) times the weight of the latest."""
        times = self.times[row_indices]
        weights = np.exp(recency * (times - times.max()) / (np.ptp(times) or 1.0))
        return weights / weights.mean()

    def fit_trend(self, row_indices: np.ndarray, y: np.ndarray, weights: np.ndarray) -> LinearTrend:
        """Fit the slope of `y` over time by weighted least squares, controlling for seasonality and other columns."""
        assert self.time_column_index is not None
        sample_indices = np.random.default_rng(0).permutation(len(row_indices))[:_MAX_TREND_ROW_COUNT]
        times = self.times[row_indices[sample_indices]]
        weights = weights[sample_indices] / weights[sample_indices].mean()
        centered = np.column_stack([times, y[sample_indices]])
        centered -= np.average(centered, axis=0, weights=weights)
        residuals = self._regress_out_covariates(centered, row_indices[sample_indices], weights)
        if weights @ np.square(residuals[:, 0]) < 0.05 * weights @ np.square(centered[:, 0]):
            residuals = centered  # the covariates are collinear with time
        (time_variance, covariance), (_, target_variance) = (residuals.T * weights) @ residuals
        slope = covariance / time_variance if time_variance > 0 else 0.0
        return LinearTrend(
            time_column_index=self.time_column_index,
            origin_time=float(times.mean()),
            end_time=float(np.sort(times)[-MIN_GROUP_SIZE:].mean()),
            slope=float(slope),
            explained_variance_ratio=float(slope * covariance / target_variance) if target_variance > 0 else 0.0,
        )

    def _regress_out_covariates(self, values: np.ndarray, row_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the residuals of `values` (rows, 2) after categorical fixed effects and a ridge regression."""
        matrix = np.column_stack([values, self._build_covariates(row_indices)])
        matrix -= np.average(matrix, axis=0, weights=weights)
        for codes in 2 * list(self.dataset.rows.codes[row_indices].T[:_MAX_COVARIATE_COUNT]):  # two backfitting passes
            level_weights = np.bincount(codes, weights)
            if np.count_nonzero(level_weights) < len(row_indices) / 5:
                level_sums = np.column_stack([np.bincount(codes, weights * column) for column in matrix.T])
                matrix -= level_sums[codes] / level_weights[codes, None]
        values, covariates = np.hsplit(matrix, [2])
        weighted_covariates = covariates.T * weights
        return values - covariates @ np.linalg.solve(
            weighted_covariates @ covariates + 1e-3 * len(row_indices) * np.eye(covariates.shape[1]),
            weighted_covariates @ values,
        )

    def _build_covariates(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the standardized numeric columns and annual Fourier terms, of shape (rows, covariates)."""
        times = self.times[row_indices]
        numeric_columns = self.dataset.schema.numeric_columns
        column_indices = [
            index
            for index, column in enumerate(numeric_columns)
            if index != self.time_column_index and column.column_type != "date"
        ]
        columns = [self.dataset.rows.numbers[row_indices, index] for index in column_indices[:_MAX_COVARIATE_COUNT]]
        if (
            numeric_columns[self.time_column_index or 0].column_type == "date"
            and np.ptp(times) > 1.5 * SECONDS_PER_YEAR
        ):
            columns += [
                function(2 * np.pi * harmonic * times / SECONDS_PER_YEAR)
                for harmonic in _SEASONAL_HARMONICS
                for function in (np.sin, np.cos)
            ]
        # A column that correlates with time, such as the year, would absorb a trend that trees cannot extrapolate.
        standardized_times = _standardize_values(times)
        return np.column_stack(
            [
                np.empty((len(times), 0)),
                *(
                    column
                    for column in map(_standardize_values, columns)
                    if abs(column @ standardized_times) < 0.8 * len(times)
                ),
            ]
        )


def _standardize_values(values: np.ndarray) -> np.ndarray:
    """Return z-scores, with 0 for missing values and for those whose square could overflow."""
    is_valid = np.abs(values) < 1e100
    centered = np.where(is_valid, values - (values[is_valid].mean() if is_valid.any() else 0.0), 0.0)
    return centered / (centered.std() or 1.0)
