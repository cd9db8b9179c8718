"""The objective function and the optimizer of a network."""

from dataclasses import dataclass

import numpy as np

from voting_mlflow.families.base import DataSubset, FitContext
from voting_mlflow.metrics.losses import TrainingLoss
from voting_mlflow.runtime.compute import kernel

_GRID_POINT_COUNT = 257
_SMOOTHING_BANDWIDTH = 0.06  # as a fraction of the bin count; one-hot bin targets overfit
_BIN_VALUE_PENALTY = 0.01
_MAX_LOG_SCORE = np.float32(12)
_HUBER_DELTA = np.float32(0.02)  # the gradient of the absolute error changes linearly over this distance
_TEMPERATURES = (0.8, 1.0, 1.25, 1.6, 2.0, 2.6)
_ADAM_BETA_1 = 0.9
_ADAM_BETA_2 = 0.95
_COVARIANCE_INTERVAL_STEPS = 4
_EIGENBASIS_INTERVAL_STEPS = 40
_INITIAL_EIGENBASIS_STEPS = (1, 4, 12, 24)


@dataclass(frozen=True)
class TargetBins:
    """Regression as classification: the network predicts bin probabilities, whose expectation is the prediction.

    Bin probabilities are a richer training signal than the mean, and an outlier cannot dominate a batch's gradient.
    """

    centers: np.ndarray  # (bins,) ascending
    smoothing_matrix: np.ndarray  # (bins, bins): the probabilities for a target at each center
    values: np.ndarray  # (bins,) float32, such that `smoothing_matrix @ values` is close to `centers`

    @classmethod
    def from_target(cls, y: np.ndarray, bin_count: int) -> TargetBins:
        """Return bins between equal width and equal frequency. A coarse grid keeps any row's target undisclosed."""
        grid = np.linspace(np.ceil(4 * y.min()) - 1, np.floor(4 * y.max()) + 1, _GRID_POINT_COUNT) / 4
        ranks = np.searchsorted(np.sort(y), grid) / len(y) + np.linspace(0, 1, _GRID_POINT_COUNT)
        centers = np.interp(np.linspace(0, 2, bin_count), ranks, grid)
        positions = np.arange(bin_count) / (_SMOOTHING_BANDWIDTH * bin_count)
        smoothing_matrix = np.exp(-np.minimum(np.square(positions[:, None] - positions) / 2, 20))
        smoothing_matrix /= smoothing_matrix.sum(axis=1, keepdims=True)
        corrections = np.linalg.solve(
            smoothing_matrix.T @ smoothing_matrix + _BIN_VALUE_PENALTY * np.eye(bin_count),
            smoothing_matrix.T @ (centers - smoothing_matrix @ centers),
        )
        return cls(centers, smoothing_matrix, (centers + corrections).astype(np.float32))

    def encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return the float32 bin probabilities of `y`, of shape (rows, bins)."""
        return np.column_stack(
            [np.interp(y, self.centers, column).astype(np.float32) for column in self.smoothing_matrix.T]
        )


@dataclass(frozen=True)
class NetworkObjective:
    """The loss of a network, and its gradient with respect to the output layer's scores."""

    loss: TrainingLoss
    class_count: int
    bins: TargetBins | None = None

    @classmethod
    def from_context(cls, context: FitContext, bin_count: int) -> NetworkObjective:
        """Return the objective of a fit. `bin_count` applies only to a regression under the squared error."""
        is_binned = bin_count > 1 and not context.metadata.class_count and context.loss.name == "squared"
        return cls(
            context.loss,
            context.metadata.class_count,
            TargetBins.from_target(context.train.y, bin_count) if is_binned else None,
        )

    @property
    def output_count(self) -> int:
        """The size of the output layer. More than one output implies a softmax."""
        return len(self.bins.values) if self.bins is not None else self.class_count if self.class_count > 2 else 1

    @property
    def _quantile(self) -> float | None:
        return {"absolute": 0.5, "pinball": self.loss.quantile}.get(self.loss.name)

    def encode_targets(self, subset: DataSubset) -> np.ndarray:
        """Return the float32 training targets, of shape (rows, output_count)."""
        return subset.encode_targets(self.class_count) if self.bins is None else self.bins.encode_target(subset.y)

    def decode_scores(self, scores: np.ndarray) -> np.ndarray:
        """Convert the output layer's `scores` to the member's raw scores."""
        return scores if self.bins is None else _compute_softmax(scores) @ self.bins.values[:, None]

    def compute_initial_bias(self, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the optimal constant scores, of shape (output_count,)."""
        if self._quantile is not None:
            # An exact quantile would disclose one row's target, and an approximate one is sufficient.
            return np.quantile(targets, self._quantile, axis=0).round(1)
        mean = np.average(targets, axis=0, weights=weights)
        if self.class_count or self.output_count > 1:
            mean = mean.clip(1e-4, 1 - 1e-4)
            return np.log(mean / (1 - mean) if self.class_count == 2 else mean)
        return np.log(mean.clip(1e-4)) if self.loss.has_log_link else mean

    def compute_gradient(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the gradient of each row's loss with respect to `scores`, in the same shape."""
        if self.class_count == 2:
            return np.float32(0.5) + np.float32(0.5) * np.tanh(np.float32(0.5) * scores) - targets
        if self.output_count > 1:
            return _compute_softmax(scores) - targets
        if self.loss.has_log_link:
            scores = scores.clip(-_MAX_LOG_SCORE, _MAX_LOG_SCORE)
            return (np.exp(scores) - targets) * np.exp(np.float32(1 - self.loss.power) * scores)
        if self._quantile is not None:
            return np.clip((scores - targets) / _HUBER_DELTA, -self._quantile, 1 - self._quantile)
        return scores - targets

    def compute_mean_loss(self, scores: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
        """Return the weighted mean loss of decoded `scores`.

        A classifier is scored at its best temperature, because calibration corrects overconfidence after the fit.
        """
        return min(
            float(np.average(self.compute_row_losses(scores / np.float32(temperature), targets), weights=weights))
            for temperature in (_TEMPERATURES if self.class_count else (1,))
        )

    def compute_row_losses(self, scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each row's loss. The squared error is twice the function that `compute_gradient` differentiates."""
        if self.class_count > 2:
            scores = scores - scores.max(axis=1, keepdims=True)
            return np.log(np.exp(np.maximum(scores, -30)).sum(axis=1)) - (scores * targets).sum(axis=1)
        z = scores[:, 0]
        y = targets[:, 0]
        if self.class_count:
            return np.logaddexp(0, z) - y * z
        if self.loss.has_log_link:
            z = z.clip(-_MAX_LOG_SCORE, _MAX_LOG_SCORE)
            return _integrate_exponential(z, 2 - self.loss.power) - y * _integrate_exponential(z, 1 - self.loss.power)
        if self._quantile is not None:
            return (y - z) * (self._quantile - (y < z))
        return np.square(z - y)


def _compute_softmax(scores: np.ndarray) -> np.ndarray:
    # NumPy reduces a short last axis slowly, so the last two axes are transposed.
    probabilities = np.ascontiguousarray(scores.mT)
    probabilities -= probabilities.max(axis=-2, keepdims=True)
    np.exp(np.maximum(probabilities, np.float32(-20), out=probabilities), out=probabilities)
    probabilities /= probabilities.sum(axis=-2, keepdims=True)
    return probabilities.mT


def _integrate_exponential(z: np.ndarray, rate: float) -> np.ndarray:
    """Return the antiderivative of exp(rate × z)."""
    return np.exp(rate * z) / rate if rate else z


class SoapPreconditioner:
    """Rotates one layer's gradients into their eigenbasis: SOAP (Vyas et al., 2024), on the input side only.

    A layer's inputs are strongly correlated, and Adam's elementwise scaling converges slowly along their low-variance
    directions. `gradients` and `first_moments` are views into the optimizer's state: (networks, inputs, units).
    """

    def __init__(self, gradients: np.ndarray, first_moments: np.ndarray) -> None:
        self._gradients = gradients
        self._first_moments = first_moments
        self._identity = np.eye(gradients.shape[1], dtype=np.float32)
        self._eigenbases = np.repeat([self._identity], len(gradients), axis=0)
        self._covariances = np.zeros_like(self._eigenbases)

    def rotate_gradients(self, step: int) -> None:
        """Rotate the gradients in place, after any update of the covariances and eigenbases that is due at `step`."""
        if step % _COVARIANCE_INTERVAL_STEPS == 0 or step < _INITIAL_EIGENBASIS_STEPS[2]:
            self._covariances *= np.float32(0.9)
            self._covariances += self._gradients @ self._gradients.mT
        if step % _EIGENBASIS_INTERVAL_STEPS == 0 or step in _INITIAL_EIGENBASIS_STEPS:
            unrotated_moments = self._eigenbases @ self._first_moments
            self._eigenbases = np.array(
                [
                    self._compute_eigenbasis(covariance, eigenbasis, step)
                    for covariance, eigenbasis in zip(self._covariances, self._eigenbases, strict=True)
                ]
            )
            self._first_moments[:] = self._eigenbases.mT @ unrotated_moments
        self._gradients[:] = self._eigenbases.mT @ self._gradients

    def unrotate_gradients(self) -> None:
        """Rotate the gradients back to the coordinates of the weights, in place."""
        self._gradients[:] = self._eigenbases @ self._gradients

    def _compute_eigenbasis(self, covariance: np.ndarray, previous_eigenbasis: np.ndarray, step: int) -> np.ndarray:
        from scipy.linalg import eigh, qr

        covariance = covariance / (np.trace(covariance) + np.float32(1e-30)) + np.float32(1e-7) * self._identity
        if step <= _INITIAL_EIGENBASIS_STEPS[1]:
            return eigh(covariance, driver="evd", check_finite=False)[1][:, ::-1]
        # One power iteration is cheaper, and keeps each eigenvector aligned with its second moment in Adam.
        return qr(covariance @ previous_eigenbasis, check_finite=False)[0]


class AdamWOptimizer:
    """AdamW with a moving average of the weights. The state is one array, so a step is two passes over memory."""

    def __init__(self, weight_count: int) -> None:
        self._state = np.zeros((6, weight_count), dtype=np.float32)  # row 3 has the second moments
        self.weights, self.gradients, self.first_moments, _, self.averaged_weights, self.learning_rate_factors = (
            self._state
        )
        self.learning_rate_factors[:] = 1
        self._step_count = 0

    def update_weights(
        self, preconditioners: list[SoapPreconditioner], *, learning_rate: float, weight_decay: float
    ) -> None:
        """Update `weights` and `averaged_weights` from `gradients`, which is overwritten."""
        self._step_count += 1
        for preconditioner in preconditioners:
            preconditioner.rotate_gradients(self._step_count)
        _normalize_gradients(self._state)
        for preconditioner in preconditioners:
            preconditioner.unrotate_gradients()
        bias_correction = np.sqrt(1 - _ADAM_BETA_2**self._step_count) / (1 - _ADAM_BETA_1**self._step_count)
        _apply_update(
            self._state,
            np.float32(learning_rate * bias_correction),
            np.float32(learning_rate * weight_decay),
            # The averaging window is a fixed fraction of the steps so far, so it is valid at any early stop.
            np.float32(max(8 / (self._step_count + 8), 0.002)),
        )


@kernel
def _normalize_gradients(state: np.ndarray) -> None:
    gradients = state[1]
    first_moments = state[2]
    second_moments = state[3]
    epsilon = np.float32(1e-15)  # prevents the moments of an unused weight from decaying to slow subnormal floats
    for index in range(len(gradients)):
        gradient = gradients[index] + epsilon
        first_moment = first_moments[index] + np.float32(1 - _ADAM_BETA_1) * (gradient - first_moments[index])
        second_moment = second_moments[index] + np.float32(1 - _ADAM_BETA_2) * (
            gradient * gradient - second_moments[index]
        )
        first_moments[index] = first_moment
        second_moments[index] = second_moment
        gradients[index] = first_moment / (np.sqrt(second_moment) + np.float32(1e-8))


@kernel
def _apply_update(state: np.ndarray, step_size: np.float32, decay: np.float32, averaging_rate: np.float32) -> None:
    weights = state[0]
    directions = state[1]
    averaged_weights = state[4]
    rate_factors = state[5]
    for index in range(len(weights)):
        weight = weights[index] - rate_factors[index] * step_size * directions[index] - decay * weights[index]
        weights[index] = weight
        averaged_weights[index] += averaging_rate * (weight - averaged_weights[index])
