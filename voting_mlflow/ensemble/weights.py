"""Optimize the member weights on out-of-fold predictions.

Each smooth loss is minimized by Newton's method, where a step is a non-negative least squares problem. The same
quadratic model estimates the cost of dropping a member, without another pass over the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from voting_mlflow.metrics.losses import PointwiseLoss, TweedieDeviance, get_pointwise_loss
from voting_mlflow.metrics.scoring import NON_SQUARED_ERROR_METRICS, GroundTruth, get_subsample_slice
from voting_mlflow.runtime.voting import compute_log_probabilities, softmax

# The strength of the L2 shrinkage toward equal weights, as an equivalent number of rows.
SHRINKAGE_ROW_COUNT = 10.0
_BINARY_SHRINKAGE_ROW_COUNT = 30.0  # a binary label carries little information, so the weights overfit sooner
_SQUARED_ERROR = TweedieDeviance(0.0)
_MAX_VALUE_COUNT = 4_000_000


@dataclass(frozen=True)
class WeightSolution:
    """Optimized weights, with the loss and its derivatives with respect to them."""

    member_indices: np.ndarray
    weights: np.ndarray
    loss: float
    gradient: np.ndarray
    hessian: np.ndarray


@dataclass(frozen=True)
class WeightObjective:
    """A mean loss per row, in nats, as a function of the member weights."""

    loss_type: str  # "log", "pooled log", "square", or "pointwise" for `pointwise_loss`
    terms: np.ndarray  # (member_count, row_count[, class_count]); the loss depends on their weighted sum
    y: np.ndarray
    row_weights: np.ndarray  # sum to 1, unless they also scale the loss
    sums_to_one: bool
    pointwise_loss: PointwiseLoss = _SQUARED_ERROR
    shrinkage_row_count: float = SHRINKAGE_ROW_COUNT

    @classmethod
    def from_member_scores(
        cls, member_scores: Sequence[np.ndarray], ground_truth: GroundTruth, rule: str, metric_name: str = ""
    ) -> WeightObjective:
        """Return the smooth objective for a voting rule and a metric.

        `member_scores` has one array of shape (row_count, output_count) per member. Large tables are subsampled.
        """
        output_count = ground_truth.target.output_count
        uses_true_class_only = rule == "soft" and output_count > 1 and metric_name != "brier"
        row_slice = get_subsample_slice(
            len(ground_truth.y), len(member_scores) * (1 if uses_true_class_only else output_count), _MAX_VALUE_COUNT
        )
        ground_truth = ground_truth.take(row_slice)
        member_scores = [scores[row_slice] for scores in member_scores]
        row_weights = ground_truth.weights / ground_truth.weights.sum()
        row_indices = np.arange(len(ground_truth.y))
        shrinkage_row_count = _BINARY_SHRINKAGE_ROW_COUNT if output_count == 2 else SHRINKAGE_ROW_COUNT
        if uses_true_class_only:
            return cls(
                "log",
                np.array([scores[row_indices, ground_truth.y] for scores in member_scores], np.float64) + 1e-7,
                ground_truth.y,
                row_weights,
                True,
                shrinkage_row_count=shrinkage_row_count,
            )
        stacked_scores = np.array(member_scores, dtype=np.float64)
        if metric_name in NON_SQUARED_ERROR_METRICS:
            # Scale the best member's loss to 1, so that the shrinkage is as strong as for the other losses.
            pointwise_loss = get_pointwise_loss(metric_name, ground_truth.target.quantile)
            min_loss = min(
                pointwise_loss.compute_losses(ground_truth.y, term) @ row_weights for term in stacked_scores[:, :, 0]
            )
            return cls(
                "pointwise",
                stacked_scores[:, :, 0],
                ground_truth.y,
                row_weights / max(min_loss, 1e-100),
                True,
                pointwise_loss,
            )
        if output_count > 1 and rule == "stacked":
            log_probabilities = compute_log_probabilities(stacked_scores)
            return cls(
                "pooled log",
                log_probabilities - log_probabilities[:, row_indices, ground_truth.y, None],
                ground_truth.y,
                row_weights,
                False,
                shrinkage_row_count=shrinkage_row_count,
            )
        if output_count > 1:
            stacked_scores[:, row_indices, ground_truth.y] -= 1
            terms = stacked_scores.reshape(len(member_scores), -1)
            y = np.zeros(stacked_scores[0].size)
            row_weights = np.repeat(row_weights, output_count) / output_count
        elif rule == "stacked":  # centered, because a stacked vote has an intercept
            terms = stacked_scores[:, :, 0] - (stacked_scores[:, :, 0] @ row_weights)[:, None]
            y = ground_truth.y - ground_truth.y @ row_weights
        else:
            terms = stacked_scores[:, :, 0] - ground_truth.y
            y = np.zeros(len(row_indices))
        member_rmses = np.sqrt(np.square(terms - y) @ row_weights)
        error_scale = max(member_rmses.min(), 1e-6 * member_rmses.max(), 1e-300)
        return cls("square", terms / error_scale, y / error_scale, row_weights, rule != "stacked")

    def solve_weights(self, member_indices: np.ndarray, initial_weights: np.ndarray | None = None) -> WeightSolution:
        """Minimize the loss over the weights of the members at `member_indices`, with a backtracking line search."""
        terms = self.terms if len(member_indices) == len(self.terms) else self.terms[member_indices]
        weights = np.full(len(member_indices), 1 / len(member_indices)) if initial_weights is None else initial_weights
        loss = self._compute_loss(terms, weights)
        for _ in range(30):
            gradient, hessian = self._compute_derivatives(terms, weights)
            best_weights, gain = self._minimize_quadratic(weights, gradient, hessian, np.arange(len(member_indices)))
            if gain < 1e-5 * self.get_loss_scale(loss):
                break
            for step_size in 0.4 ** np.arange(8):
                new_weights = weights + step_size * (best_weights - weights)
                if (new_loss := self._compute_loss(terms, new_weights)) < loss:
                    weights = new_weights
                    loss = new_loss
                    break
            else:
                break
        return WeightSolution(member_indices, weights, loss, gradient, hessian)

    def get_loss_scale(self, loss: float) -> float:
        """Return the change in the loss that corresponds to a relative change of 100% in the error."""
        return max(loss, 1e-3) if "log" in self.loss_type else 1.0

    def solve_subset(self, solution: WeightSolution, subset_indices: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the optimal weights for a subset of the solution's members, and the relative increase in error."""
        weights, gain = self._minimize_quadratic(solution.weights, solution.gradient, solution.hessian, subset_indices)
        # The shrinkage rewards more members, so cap its effect where their predictions are nearly identical.
        change = weights - solution.weights
        curvature_cost = (change @ solution.hessian @ change - self._l2_penalty * change @ change) / 2
        data_cost = -gain - self._l2_penalty / 2 * (weights @ weights - solution.weights @ solution.weights)
        return weights, min(-gain, 4 * max(curvature_cost, data_cost)) / self.get_loss_scale(solution.loss)

    @property
    def _l2_penalty(self) -> float:
        return self.shrinkage_row_count * float(self.row_weights @ self.row_weights / self.row_weights.sum() ** 2)

    def _compute_loss(self, terms: np.ndarray, weights: np.ndarray) -> float:
        combined = np.tensordot(weights, terms, axes=1)
        if self.loss_type == "log":
            losses = -np.log(combined)
        elif self.loss_type == "pooled log":
            losses = np.log(np.exp(np.minimum(combined, 600)) @ np.ones(combined.shape[1]))
        else:
            losses = (
                self.pointwise_loss.compute_losses(self.y, combined)
                if self.loss_type == "pointwise"
                else np.square(combined - self.y) / 2
            )
        return float(losses @ self.row_weights + self._l2_penalty / 2 * weights @ weights)

    def _compute_derivatives(self, terms: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Hessian of the penalized loss with respect to `weights`."""
        combined = np.tensordot(weights, terms, axes=1)
        if self.loss_type == "pooled log":
            probabilities = softmax(combined)
            expected_terms = np.einsum("mrc,rc->mr", terms, probabilities)
            scaled_terms = (terms * np.sqrt(probabilities * self.row_weights[:, None])).reshape(len(terms), -1)
            gradient = expected_terms @ self.row_weights
            hessian = scaled_terms @ scaled_terms.T - (expected_terms * self.row_weights) @ expected_terms.T
        else:
            if self.loss_type == "log":
                row_gradients = -1 / combined
                row_hessians = combined**-2
            elif self.loss_type == "pointwise":
                row_gradients, row_hessians = self.pointwise_loss.compute_derivatives(self.y, combined)
                terms = terms - combined  # the weights sum to 1, so centering only reduces rounding error
            else:
                row_gradients = combined - self.y
                row_hessians = np.ones(len(combined))
            gradient = terms @ (row_gradients * self.row_weights)
            hessian = (terms * (row_hessians * self.row_weights)) @ terms.T
        return gradient + self._l2_penalty * weights, hessian + np.diag(self._l2_penalty + 1e-10 * hessian.diagonal())

    def _minimize_quadratic(
        self, weights: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, subset_indices: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return the weights that minimize the quadratic model over `subset_indices`, and the decrease in the model."""
        # A quadratic penalty enforces that the weights sum to 1.
        constraint_penalty = 1e4 * max(hessian.diagonal()[subset_indices].min(), 1.0) if self.sums_to_one else 0.0
        linear_term = (hessian @ weights - gradient)[subset_indices] + constraint_penalty
        quadratic_term = hessian[np.ix_(subset_indices, subset_indices)] + constraint_penalty
        cholesky_factor = np.linalg.cholesky(quadratic_term + np.diag(1e-12 * quadratic_term.diagonal()))
        subset_weights = nnls(
            cholesky_factor.T,
            solve_triangular(cholesky_factor, linear_term, lower=True),
            maxiter=50 * len(subset_indices),
        )[0]
        best_weights = np.zeros(len(weights))
        best_weights[subset_indices] = subset_weights / subset_weights.sum() if self.sums_to_one else subset_weights
        change = best_weights - weights
        return best_weights, -float(gradient @ change + change @ hessian @ change / 2)


def optimize_weights(objective: WeightObjective, min_gains: np.ndarray) -> WeightSolution:
    """Return the weights after backward elimination of members whose relative gain is below their `min_gains`."""
    solution = objective.solve_weights(np.arange(len(min_gains)))
    while True:
        if not solution.weights.any():  # no member is better than a constant
            return objective.solve_weights(solution.member_indices[[int(solution.gradient.argmin())]], np.ones(1))
        subset_indices = np.flatnonzero(solution.weights > 1e-6)
        weights = solution.weights
        loss_increase = 0.0
        # The quadratic model is local, so drop at most a third of the members before solving again.
        for _ in range(max(1, len(subset_indices) // 3) if len(subset_indices) > 1 else 0):
            subset_solutions = [
                objective.solve_subset(solution, np.delete(subset_indices, index))
                for index in range(len(subset_indices))
            ]
            gain_ratios = (
                np.array([cost - loss_increase for _, cost in subset_solutions])
                / min_gains[solution.member_indices[subset_indices]]
            )
            if gain_ratios.min() >= 1:
                break
            weights, loss_increase = subset_solutions[gain_ratios.argmin()]
            subset_indices = np.delete(subset_indices, gain_ratios.argmin())
        if len(subset_indices) == len(solution.member_indices):
            return solution
        initial_weights = (
            weights[subset_indices] / weights[subset_indices].sum()
            if objective.sums_to_one
            else weights[subset_indices]
        )
        solution = objective.solve_weights(solution.member_indices[subset_indices], initial_weights)
        if len(subset_indices) == 1 and not solution.weights.any():
            return solution
