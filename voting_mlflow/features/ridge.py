"""Many ridge regressions on the same sparse rows, fitted simultaneously in SIMD lanes."""

import numpy as np

from voting_mlflow.features.base import BlockFitContext
from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.ngrams import SparseRows, multiply_sparse_dense

SIMD_LANE_COUNT = 32
_EPOCH_COUNT = 3
_PRIOR_ROW_COUNT = 10
_MIN_RELEVANCE = 0.02
_SECONDS_PER_NONZERO_AND_LANE = 3e-9
_TYPICAL_FIT_COUNT = 16
_MIN_SAMPLE_ROW_COUNT = 2000
_MAX_SAMPLE_ROW_COUNT = 100_000  # however few its nonzero entries, a row takes about 1 KB and 5 microseconds


def estimate_max_nonzero_count(context: BlockFitContext, output_count: int, budget_seconds: float) -> float:
    """Return the number of nonzero entries that `cross_fit_ridges` can process in `budget_seconds`.

    The result is the same for up to five folds as for a refit, which has no folds.
    """
    lane_count = max(
        SIMD_LANE_COUNT, output_count * max(_TYPICAL_FIT_COUNT, context.cross_fitting.training_masks.shape[1])
    )
    return budget_seconds / (lane_count * _SECONDS_PER_NONZERO_AND_LANE)


def sample_rows(row_sizes: np.ndarray, total_size: float, seed: int) -> np.ndarray:
    """Return the sorted indices of random rows whose `row_sizes` sum to about `total_size`."""
    order = np.random.default_rng([seed, 4]).permutation(len(row_sizes))[:_MAX_SAMPLE_ROW_COUNT]
    return np.sort(order[: max(_MIN_SAMPLE_ROW_COUNT, int(np.searchsorted(row_sizes[order].cumsum(), total_size)))])


def cross_fit_ridges(
    context: BlockFitContext,
    rows: SparseRows,
    column_count: int,
    sample_indices: np.ndarray,
    targets: np.ndarray,
    *,
    penalty: float,
) -> np.ndarray:
    """Return (column_count, fit_count, output_count) coefficients, for each fit of `context.cross_fitting`.

    `rows` contains only the rows at `sample_indices`, and `targets` contains all rows.
    """
    weights = context.cross_fitting.training_masks[sample_indices] * context.data.row_weights[
        sample_indices, None
    ].astype(np.float32)
    targets = targets[sample_indices]
    means = np.einsum("rf,ro->fo", weights, targets) / (weights.sum(axis=0)[:, None] + 1e-9)
    coefficients = np.empty((column_count, means.size), dtype=np.float32)
    for start in range(0, means.size, SIMD_LANE_COUNT):
        fit_indices, output_indices = np.unravel_index(
            np.arange(start, min(start + SIMD_LANE_COUNT, means.size)), means.shape
        )
        centered_targets = targets[:, output_indices] - means[fit_indices, output_indices]
        lane_coefficients = _fit_ridges(
            rows, column_count, centered_targets, weights[:, fit_indices], penalty=penalty, seed=context.seed
        )
        coefficients[:, start : start + SIMD_LANE_COUNT] = lane_coefficients
    return coefficients.reshape(column_count, *means.shape)


def _fit_ridges(
    rows: SparseRows, column_count: int, targets: np.ndarray, weights: np.ndarray, *, penalty: float, seed: int
) -> np.ndarray:
    """Return (column_count, model_count) coefficients. `targets` (centered) and `weights` have a column per model.

    As in naive Bayes weighting, a column's penalty decreases as the mean target of its rows departs from the overall
    mean.
    """
    model_count = targets.shape[1]
    padding = ((0, 0), (0, -model_count % SIMD_LANE_COUNT))
    targets, weights = (
        np.ascontiguousarray(np.pad(matrix, padding), dtype=np.float32) for matrix in (targets, weights)
    )
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(len(targets)) for _ in range(_EPOCH_COUNT)])
    binary_rows = rows._replace(values=np.ones_like(rows.values))
    target_stds = np.sqrt((weights * targets**2).sum(axis=0) / (weights.sum(axis=0) + 1e-9)) + 1e-9
    target_sums, weight_sums = (
        multiply_transposed_sparse_dense(binary_rows, matrix, column_count) for matrix in (weights * targets, weights)
    )
    relevance = np.abs(target_sums) / ((weight_sums + _PRIOR_ROW_COUNT) * target_stds) + np.float32(_MIN_RELEVANCE)
    squared_norms = multiply_sparse_dense(rows._replace(values=rows.values**2), relevance)
    penalties = penalty * ((weights * squared_norms).sum(axis=0) / (weights.sum(axis=0) + 1e-9) + 1e-9)
    coefficients = _run_dual_coordinate_descent(*rows, targets, weights / penalties, relevance, squared_norms, order)
    return coefficients[:, :model_count]


def multiply_transposed_sparse_dense(rows: SparseRows, dense: np.ndarray, column_count: int) -> np.ndarray:
    """Return `rows.T @ dense`, (column_count, dense.shape[1]) float32."""
    return _multiply_transposed_csr_dense(*rows, dense, column_count)


@kernel
def _multiply_transposed_csr_dense(
    offsets: np.ndarray, column_indices: np.ndarray, values: np.ndarray, dense: np.ndarray, column_count: int
) -> np.ndarray:
    out = np.zeros((column_count, dense.shape[1]), dtype=np.float32)
    for row in range(len(dense)):
        for index in range(offsets[row], offsets[row + 1]):
            column = np.uintp(column_indices[index])
            value = values[index]
            for lane in range(dense.shape[1]):
                out[column, lane] += value * dense[row, lane]
    return out


@kernel
def _run_dual_coordinate_descent(
    offsets: np.ndarray,
    column_indices: np.ndarray,
    values: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    relevance: np.ndarray,
    squared_norms: np.ndarray,
    order: np.ndarray,
) -> np.ndarray:
    """Return the coefficients from coordinate descent on the dual problem, updating one row's dual per step."""
    lane_count = targets.shape[1]
    coefficients = np.zeros_like(relevance)
    duals = np.zeros_like(targets)
    steps = np.empty(lane_count, dtype=np.float32)
    for row in order:
        steps[:] = targets[row]
        for index in range(offsets[row], offsets[row + 1]):
            column = np.uintp(column_indices[index])
            value = values[index]
            for lane in range(lane_count):
                steps[lane] -= value * coefficients[column, lane]
        for lane in range(lane_count):
            weight = weights[row, lane]
            steps[lane] = (weight * steps[lane] - duals[row, lane]) / (weight * squared_norms[row, lane] + 1)
            duals[row, lane] += steps[lane]
        for index in range(offsets[row], offsets[row + 1]):
            column = np.uintp(column_indices[index])
            value = values[index]
            for lane in range(lane_count):
                coefficients[column, lane] += value * steps[lane] * relevance[column, lane]
    return coefficients
