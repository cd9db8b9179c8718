"""Training losses, and pointwise regression losses with the derivatives that weight optimization uses."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import xlogy

TWEEDIE_POWERS = {"poisson": 1.0, "tweedie": 1.5, "gamma": 2.0}
ALL_LOSSES = frozenset({"squared", "absolute", "pinball", *TWEEDIE_POWERS})
_EPSILON = 1e-12  # replaces a prediction of zero, whose deviance is infinite


@dataclass(frozen=True)
class TrainingLoss:
    """The loss that a member's fit minimizes."""

    name: str = "squared"  # one of ALL_LOSSES, or "log_loss" for classes
    quantile: float = 0.5  # of "pinball"

    @property
    def has_log_link(self) -> bool:
        """Whether a raw score is the logarithm of the expected target, which is then scaled to a mean of 1."""
        return self.name in TWEEDIE_POWERS

    @property
    def power(self) -> float:
        """The Tweedie power: the variance is proportional to the mean raised to it."""
        return TWEEDIE_POWERS.get(self.name, 0.0)


class PointwiseLoss(Protocol):
    """A regression loss that is a sum over rows. All arrays have shape (row_count,)."""

    def compute_losses(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the loss of each row."""

    def compute_derivatives(self, y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first derivative with respect to `predicted`, and a positive approximation of the second."""

    def fit_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        """Return the constant prediction that minimizes the weighted loss."""


@dataclass(frozen=True)
class TweedieDeviance:
    """The Tweedie deviance. `power` is 0 for the squared error, 1 for Poisson and 2 for gamma."""

    power: float

    def compute_losses(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        if not self.power:
            return np.square(y - predicted)
        mean = np.maximum(predicted, _EPSILON)
        power = self.power
        if power == 1:
            return 2 * (xlogy(y, y / mean) - y + mean)
        if power == 2:
            return 2 * (np.log(mean / y) + y / mean - 1)
        return 2 * (
            y ** (2 - power) / (1 - power) / (2 - power)
            - y * mean ** (1 - power) / (1 - power)
            + mean ** (2 - power) / (2 - power)
        )

    def compute_derivatives(self, y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curvature = 2 * np.maximum(predicted, _EPSILON) ** -self.power
        return (predicted - y) * curvature, curvature

    def fit_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(np.average(y, weights=weights))


class SquaredLogError:
    """The squared error of log(1 + y), with negative predictions clipped to 0."""

    def compute_losses(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.square(np.log1p(np.maximum(predicted, 0)) - np.log1p(y))

    def compute_derivatives(self, y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shifted = 1 + np.maximum(predicted, 0)
        return 2 * (np.log(shifted) - np.log1p(y)) / shifted, 2 / np.square(shifted)

    def fit_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return float(np.expm1(np.average(np.log1p(y), weights=weights)))


@dataclass(frozen=True)
class AbsoluteError:
    """The absolute error, with separate costs per unit of underprediction and of overprediction."""

    underprediction_cost: float = 1.0
    overprediction_cost: float = 1.0
    is_relative: bool = False  # divide each error by the absolute target

    @property
    def quantile(self) -> float:
        return self.underprediction_cost / (self.underprediction_cost + self.overprediction_cost)

    def compute_row_weights(self, y: np.ndarray) -> np.ndarray:
        return 1 / np.maximum(np.abs(y), np.finfo(np.float64).eps) if self.is_relative else np.ones(len(y))

    def compute_losses(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.maximum(
            self.underprediction_cost * (y - predicted), self.overprediction_cost * (predicted - y)
        ) * self.compute_row_weights(y)

    def compute_derivatives(self, y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        errors = predicted - y
        factors = self.compute_row_weights(y) * (self.underprediction_cost + self.overprediction_cost) / 2
        # Smooth the kink at zero, or a row with zero error would dominate the Hessian.
        smoothed_errors = np.maximum(np.abs(errors), 0.05 * np.abs(errors).mean() + _EPSILON)
        return factors * (errors / smoothed_errors + 1 - 2 * self.quantile), factors / smoothed_errors

    def fit_constant(self, y: np.ndarray, weights: np.ndarray) -> float:
        return compute_weighted_quantile(y, weights * self.compute_row_weights(y), self.quantile)


def compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    """Return the smallest value whose cumulative fraction of `weights` is at least `quantile`."""
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def get_pointwise_loss(metric_name: str, quantile: float = 0.5) -> PointwiseLoss:
    """Return the pointwise loss of a metric, or the squared error if it has none."""
    if metric_name in ("mae", "mape"):
        return AbsoluteError(is_relative=metric_name == "mape")
    if metric_name == "pinball":
        return AbsoluteError(quantile, 1 - quantile)
    return SquaredLogError() if metric_name == "rmsle" else TweedieDeviance(TWEEDIE_POWERS.get(metric_name, 0.0))
