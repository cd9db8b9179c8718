"""The `svm` family: a least-squares support vector machine with a learned distance metric.

One Cholesky factorization solves it for all classes. The metric comes from a pilot fit on a subsample: it scales up
the directions in which the pilot's output changes, and scales down the others.

Without `store_rows`, the same objective is minimized over the kernel functions of a few centers, which are not
training rows: exactly for the coefficients, and by gradient descent for the centers' coordinates.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.families.base import (
    DEFERRED_PRIORITY,
    DatasetMetadata,
    FitContext,
    FitOutput,
    ModelFamily,
    ParamRange,
    Params,
    ParamSpace,
)
from voting_mlflow.families.clock import read_fit_clock
from voting_mlflow.families.neighbors import (
    build_microclusters,
    compute_rms_distance,
    compute_squared_distances,
    find_first_occurrences,
)
from voting_mlflow.runtime.predictors.distances import (
    DISTANCE_EPSILON,
    KernelPredictor,
    ReferencePoints,
    apply_kernel,
    split_into_tiles,
)

_MAX_STORED_ROW_COUNT = 10_000
_MAX_PILOT_ROW_COUNT = 1200
_MAX_PILOT_OUTPUT_COUNT = 6
_PILOT_STEP_COUNT = 2
_MAX_ROTATED_FEATURE_COUNT = 200
_MIN_INITIAL_CENTER_COUNT = 24
_MIN_CENTER_LIMIT = 200
_MAX_CENTER_COUNT = 2000
_MIN_STEP_COUNT = 4
_MAX_STEP_COUNT = 12
_OPTIMIZATION_BUDGET_FRACTION = 0.6  # of `fit_budget_seconds`
_DEFAULT_BUDGET_SECONDS = 2.0  # for the optimization of the centers, without a time budget
_RELATIVE_STEP_SIZE = 0.45  # as a fraction of the distance to the nearest other center
# The minimum distance from an optimized center to a row, relative to that of the `MIN_GROUP_SIZE`-th nearest row.
_MIN_RELATIVE_ROW_DISTANCE = 0.4
_MAX_CHUNK_ELEMENT_COUNT = 500_000
_JITTER = 1e-3  # a float32 kernel matrix is not exactly positive definite


class KernelSVMFamily(ModelFamily):
    """Kernel ridge regression on the target or on class indicators, with a Laplacian or RBF kernel."""

    libraries = ("scipy.linalg",)
    averages_folds = False
    max_row_count = 100_000
    export_tolerance = 2e-2  # large coefficients of both signs amplify the float32 rounding errors of the distances

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "kernel": ["laplace", "rbf"],
            "C": ParamRange(0.1, 300.0),
            "gamma": ParamRange(0.05, 10.0),
            "distance": ["scaled", "rotated"],
            "focus": ParamRange(0.0, 0.6, log=False),
            "inputs": ["squashed", "ranks", "standard", "ramps"],
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        entries = [
            (3, ("laplace", 10.0, 2.0, "scaled", 0.2, "ranks")),
            (8, ("rbf", 30.0, 0.5, "rotated", 0.25, "squashed")),
            (DEFERRED_PRIORITY, ("laplace", 30.0, 0.7, "rotated", 0.4, "squashed")),
            (DEFERRED_PRIORITY, ("rbf", 5.0, 4.0, "scaled", 0.2, "squashed")),
            (DEFERRED_PRIORITY, ("laplace", 30.0, 0.7, "scaled", 0.3, "ramps")),
            (DEFERRED_PRIORITY, ("rbf", 3.0, 0.3, "scaled", 0.3, "ranks")),
        ]
        return [
            (priority, dict(zip(self.get_search_space(metadata), values, strict=True))) for priority, values in entries
        ]

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        feature_count = metadata.transform_feature_counts[params["inputs"]]

        def estimate_solve_seconds(row_count: int) -> float:
            return row_count**3 * 4.5e-12 + row_count**2 * (4 + feature_count / 35) * 1e-9

        pilot_seconds = 0.01 + 2 * _PILOT_STEP_COUNT * estimate_solve_seconds(
            min(metadata.row_count, _MAX_PILOT_ROW_COUNT)
        )
        if metadata.privacy.store_rows:
            return pilot_seconds + estimate_solve_seconds(min(metadata.row_count, _MAX_STORED_ROW_COUNT))
        max_center_count, step_count = _plan_center_optimization(metadata, feature_count)
        return pilot_seconds + (step_count + 1) * _estimate_step_seconds(metadata, feature_count, max_center_count)

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        metadata = context.metadata
        rng = np.random.default_rng(context.seed)
        train = (
            context.train.subsample_rows(_MAX_STORED_ROW_COUNT, context.seed)
            if metadata.privacy.store_rows
            else context.train
        )
        is_laplacian = params["kernel"] == "laplace"
        matrix = train.get_matrix(params["inputs"])
        targets = train.encode_targets(metadata.class_count)
        target_mean = np.average(targets, axis=0, weights=train.weights)
        targets = (targets - target_mean).astype(np.float32)
        scales, rotation = _fit_distance_metric(matrix, targets, train.weights, params, rng)

        def project_rows(rows: np.ndarray) -> np.ndarray:
            return rows * scales if rotation is None else (rows * scales) @ rotation

        inverse_bandwidth = params["gamma"] if is_laplacian else np.sqrt(params["gamma"])
        scales = scales * np.float32(inverse_bandwidth / compute_rms_distance(project_rows(matrix)))
        coordinates = project_rows(matrix)
        row_weights = params["C"] * train.weights
        if metadata.privacy.store_rows:
            centers = coordinates
            coefficients = _solve_kernel_ridge(
                _compute_kernel_matrix(centers, centers, is_laplacian), targets, row_weights
            )
        else:
            max_center_count, step_count = _plan_center_optimization(metadata, matrix.shape[1])
            clusters = build_microclusters(
                coordinates, train, by_class=bool(metadata.class_count), max_cluster_count=max_center_count, rng=rng
            )
            problem = KernelRidgeProblem(coordinates, targets, row_weights.astype(np.float32), is_laplacian)
            centers = optimize_centers(
                problem,
                clusters.compute_centroids(coordinates),
                step_count=step_count,
                rng=rng,
                deadline=context.deadline,
            )
            coefficients = problem.solve_coefficients(centers)
        bias = target_mean - 0.5 if metadata.class_count == 2 else target_mean
        return FitOutput(
            KernelPredictor(
                ReferencePoints.from_coordinates(centers, scales, rotation),
                is_laplacian,
                split_into_tiles(coefficients),
                bias,
                params["inputs"],
            ),
            lambda batch: (
                _compute_kernel_matrix(project_rows(batch.get_matrix(params["inputs"])), centers, is_laplacian)
                @ coefficients
                + bias
            ),
            "logits",
            derived_params={} if metadata.privacy.store_rows else {"centres": len(centers)},
        )


def _plan_center_optimization(metadata: DatasetMetadata, feature_count: int) -> tuple[int, int]:
    """Return the maximum center count that the time budget allows, and the number of gradient steps."""
    budget_seconds = (
        _OPTIMIZATION_BUDGET_FRACTION * metadata.fit_budget_seconds
        if metadata.has_time_budget
        else _DEFAULT_BUDGET_SECONDS
    )
    max_center_count = _MAX_CENTER_COUNT
    while (
        step_count := budget_seconds / _estimate_step_seconds(metadata, feature_count, max_center_count) - 1
    ) < _MIN_STEP_COUNT and max_center_count > _MIN_CENTER_LIMIT:
        max_center_count = int(0.9 * max_center_count)
    return max_center_count, int(np.clip(step_count, _MIN_STEP_COUNT, _MAX_STEP_COUNT))


def _estimate_step_seconds(metadata: DatasetMetadata, feature_count: int, max_center_count: int) -> float:
    center_count = min(max_center_count, metadata.row_count // MIN_GROUP_SIZE)
    nanoseconds_per_pair = 9 + center_count / 65 + feature_count / 13 + metadata.output_count / 10
    return 1e-3 + (metadata.row_count + center_count) * center_count * nanoseconds_per_pair * 1e-9


def _compute_kernel_matrix(rows: np.ndarray, centers: np.ndarray, is_laplacian: bool) -> np.ndarray:
    return apply_kernel(compute_squared_distances(rows, centers), is_laplacian)


def _solve_kernel_ridge(kernel_matrix: np.ndarray, targets: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Return the dual coefficients, of shape (rows, outputs). `kernel_matrix` is overwritten."""
    from scipy.linalg import cho_factor, cho_solve

    kernel_matrix.flat[:: len(kernel_matrix) + 1] += 1 / row_weights
    return cho_solve(
        cho_factor(kernel_matrix.T, lower=True, overwrite_a=True, check_finite=False), targets, check_finite=False
    )


def _fit_distance_metric(
    matrix: np.ndarray, targets: np.ndarray, weights: np.ndarray, params: Params, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the scales, of shape (features,), and the rotation, of shape (features, features) or None."""
    scales = np.ones(matrix.shape[1], dtype=np.float32)
    rotation = (
        np.eye(matrix.shape[1], dtype=np.float32)
        if params["distance"] == "rotated" and matrix.shape[1] <= _MAX_ROTATED_FEATURE_COUNT
        else None
    )
    if targets.shape[1] > _MAX_PILOT_OUTPUT_COUNT:
        targets = targets @ rng.standard_normal((targets.shape[1], _MAX_PILOT_OUTPUT_COUNT), dtype=np.float32)
    for _ in range(_PILOT_STEP_COUNT if params["focus"] > 0.02 else 0):
        indices = rng.permutation(len(matrix))[:_MAX_PILOT_ROW_COUNT]
        coordinates = matrix[indices] * scales if rotation is None else matrix[indices] @ rotation
        gradients = _compute_pilot_gradients(
            coordinates / np.float32(compute_rms_distance(coordinates)), targets[indices], weights[indices]
        )
        if rotation is None:
            scales = _compute_axis_scales(np.square(gradients * scales).mean(axis=0), params["focus"])
        else:
            gradients = (gradients @ rotation.T).astype(np.float64)
            eigenvalues, eigenvectors = np.linalg.eigh(gradients.T @ gradients)
            rotation = (eigenvectors * _compute_axis_scales(eigenvalues, params["focus"])).astype(np.float32)
    return scales, rotation


def _compute_axis_scales(importances: np.ndarray, exponent: float) -> np.ndarray:
    return ((importances / max(importances.max(), 1e-30)).clip(1e-6) ** exponent).astype(np.float32)


def _compute_pilot_gradients(coordinates: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the input gradients of a Laplacian kernel fit at its training rows: (rows × outputs, features)."""
    squared_distances = compute_squared_distances(coordinates, coordinates)
    distances = np.sqrt(np.maximum(squared_distances, 0) + np.float32(DISTANCE_EPSILON))
    kernel_matrix = apply_kernel(squared_distances, is_laplacian=True)
    derivatives = kernel_matrix / distances
    return np.concatenate(
        [
            derivatives @ (coefficients[:, None] * coordinates) - (derivatives @ coefficients)[:, None] * coordinates
            for coefficients in _solve_kernel_ridge(kernel_matrix, targets, 20 * weights).T
        ]
    )


@dataclass(frozen=True)
class KernelRidgeProblem:
    """The objective of the centers: the weighted sum of squared errors, plus the function's squared RKHS norm."""

    coordinates: np.ndarray  # (rows, features)
    targets: np.ndarray  # (rows, outputs)
    row_weights: np.ndarray  # (rows,), multiplied by `C`
    is_laplacian: bool

    def solve_coefficients(self, centers: np.ndarray) -> np.ndarray:
        """Return the optimal coefficients, of shape (centers, outputs).

        The normal equations square the condition number, so they are solved in float64.
        """
        from scipy.linalg import blas, cho_factor, cho_solve

        normal_matrix = np.asfortranarray(_compute_kernel_matrix(centers, centers, self.is_laplacian), dtype=np.float64)
        normal_matrix[np.diag_indices(len(centers))] += _JITTER * (1 + np.square(centers).sum(axis=1) / 100)
        right_hand_side = np.zeros((len(centers), self.targets.shape[1]))
        for chunk in _iterate_chunks(len(self.coordinates), len(centers)):
            sqrt_weights = np.sqrt(self.row_weights[chunk, None], dtype=np.float64)
            design_matrix = _compute_kernel_matrix(self.coordinates[chunk], centers, self.is_laplacian) * sqrt_weights
            normal_matrix = blas.dsyrk(1.0, design_matrix.T, beta=1.0, c=normal_matrix, lower=True, overwrite_c=True)
            right_hand_side += design_matrix.T @ (self.targets[chunk] * sqrt_weights)
        factor = cho_factor(normal_matrix, lower=True, overwrite_a=True, check_finite=False)
        return cho_solve(factor, right_hand_side, check_finite=False).astype(np.float32)

    def compute_descent_direction(self, centers: np.ndarray) -> np.ndarray:
        """Return the negative gradient of the objective, up to a constant factor, of shape (centers, features)."""
        coefficients = self.solve_coefficients(centers)

        def compute_gradient(rows: np.ndarray, kernel_matrix: np.ndarray, residuals: np.ndarray) -> np.ndarray:
            """Return the gradient of sum(residuals × (kernel_matrix @ coefficients)) with respect to the centers."""
            pair_weights = np.dot(residuals, coefficients.T)
            pair_weights *= kernel_matrix
            if self.is_laplacian:
                pair_weights /= -np.log(kernel_matrix)  # the distances, including `DISTANCE_EPSILON`
            return pair_weights.T @ rows - pair_weights.sum(axis=0)[:, None] * centers

        direction = -compute_gradient(
            centers, _compute_kernel_matrix(centers, centers, self.is_laplacian), coefficients
        )
        for chunk in _iterate_chunks(len(self.coordinates), len(centers)):
            kernel_matrix = _compute_kernel_matrix(self.coordinates[chunk], centers, self.is_laplacian)
            residuals = (self.targets[chunk] - kernel_matrix @ coefficients) * self.row_weights[chunk, None]
            direction += compute_gradient(self.coordinates[chunk], kernel_matrix, residuals)
        return direction


def optimize_centers(
    problem: KernelRidgeProblem, centroids: np.ndarray, *, step_count: int, rng: np.random.Generator, deadline: float
) -> np.ndarray:
    """Return centers of shape (centers, features), optimized by gradient descent from microcluster `centroids`."""
    random_center_count = max(_MIN_INITIAL_CENTER_COUNT + problem.targets.shape[1] - len(centroids), 0)
    centers = initial_centers = np.concatenate(
        [centroids, _sample_random_centers(problem.coordinates, random_center_count, rng)]
    )
    squared_distances = compute_squared_distances(centers, centers)
    np.fill_diagonal(squared_distances, np.inf)
    step_sizes = _RELATIVE_STEP_SIZE * np.sqrt(np.maximum(squared_distances.min(axis=1, keepdims=True), 0))
    momentum = np.zeros(centers.shape)
    second_moments = np.full(step_sizes.shape, 1e-30)
    for step in range(step_count):
        if read_fit_clock() > deadline:
            break
        direction = problem.compute_descent_direction(centers).astype(np.float64)
        momentum = 0.5 * momentum + direction
        second_moments = 0.8 * second_moments + np.square(direction).sum(axis=1, keepdims=True)
        centers = (centers + step_sizes * (1 - step / step_count / 1.5) * momentum / np.sqrt(second_moments)).astype(
            np.float32
        )
    return _enforce_min_row_distance(
        centers, initial_centers, problem.coordinates[np.unique(find_first_occurrences(problem.coordinates))]
    )


def _sample_random_centers(coordinates: np.ndarray, center_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return normally distributed centers, for a dataset with too few distinct rows to form enough clusters."""
    std = np.maximum(coordinates.std(axis=0), 0.1 * compute_rms_distance(coordinates) / np.sqrt(coordinates.shape[1]))
    return rng.normal(coordinates.mean(axis=0), std, (center_count, coordinates.shape[1])).astype(np.float32)


def _enforce_min_row_distance(
    centers: np.ndarray, initial_centers: np.ndarray, distinct_rows: np.ndarray
) -> np.ndarray:
    """Revert half or, if necessary, all of the update of each center that is close to a single row.

    Gradient descent can move a center onto an outlier, which the saved model would then disclose.
    """
    if len(distinct_rows) < MIN_GROUP_SIZE:
        return initial_centers
    centers = centers.copy()
    center_indices = np.arange(len(centers))
    for fallback_centers in ((centers + initial_centers) / 2, initial_centers):
        is_too_close = np.zeros(len(center_indices), dtype=bool)
        for chunk in _iterate_chunks(len(center_indices), len(distinct_rows)):
            distances = compute_squared_distances(centers[center_indices[chunk]], distinct_rows)
            distances = np.partition(distances, MIN_GROUP_SIZE - 1, axis=1)[:, :MIN_GROUP_SIZE]
            is_too_close[chunk] = distances.min(axis=1) <= _MIN_RELATIVE_ROW_DISTANCE**2 * distances[:, -1]
        center_indices = center_indices[is_too_close]
        centers[center_indices] = fallback_centers[center_indices]
    return centers


def _iterate_chunks(row_count: int, column_count: int) -> Iterator[slice]:
    chunk_size = max(_MAX_CHUNK_ELEMENT_COUNT // column_count, 32)
    return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))
