"""Predictors based on distances to stored points: kernel machines and nearest neighbors."""

from dataclasses import dataclass

import numpy as np

from voting_mlflow.runtime.compute import kernel, reducing_kernel
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor, score_in_batches
from voting_mlflow.runtime.predictors.linalg import apply_affine, sum_dot_products
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable

TILE_SIZE = 256  # points per tile
# Added under the square root of a squared distance, where float32 rounding would otherwise be magnified.
DISTANCE_EPSILON = 1e-3
# Keeps kernel values, and their products, out of the slow subnormal range.
MAX_KERNEL_EXPONENT = 18
_BATCH_ROW_COUNT = 64


def split_into_tiles(values: np.ndarray) -> np.ndarray:
    """Reshape (point_count, column_count) to (tile_count, column_count, TILE_SIZE), padded with zeros."""
    padded = np.zeros((-(-len(values) // TILE_SIZE) * TILE_SIZE, values.shape[1]), dtype=np.float32)
    padded[: len(values)] = values
    return np.ascontiguousarray(padded.reshape(-1, TILE_SIZE, values.shape[1]).transpose(0, 2, 1))


@serializable
@dataclass(frozen=True)
class ReferencePoints:
    """Centroids or, with `store_rows`, training rows, in the space in which distances are computed."""

    scales: np.ndarray  # (feature_count,) float32
    rotation: np.ndarray | None  # (1, feature_count, dimension_count) float32, applied after `scales`
    tiles: np.ndarray  # (tile_count, dimension_count, TILE_SIZE) float32: the coordinates times -2
    squared_norms: np.ndarray  # (tile_count, TILE_SIZE) float32

    @classmethod
    def from_coordinates(
        cls, coordinates: np.ndarray, scales: np.ndarray, rotation: np.ndarray | None = None
    ) -> ReferencePoints:
        """Return the points at (point_count, dimension_count) `coordinates`, which are already scaled and rotated."""
        squared_norms = split_into_tiles(np.square(coordinates).sum(axis=1, keepdims=True))[:, 0]
        return cls(
            scales,
            None if rotation is None else np.ascontiguousarray(rotation)[None],
            split_into_tiles(-2 * coordinates),
            squared_norms,
        )

    def compute_squared_distances(self, matrix: np.ndarray) -> np.ndarray:
        """Return the (tile_count, row_count, TILE_SIZE) squared distances from the rows of `matrix`."""
        coordinates = (matrix * self.scales)[None]
        if self.rotation is not None:
            coordinates = apply_affine(
                coordinates, self.rotation, np.zeros((1, self.rotation.shape[2]), dtype=np.float32)
            )
        distances = apply_affine(coordinates, self.tiles, self.squared_norms)
        _add_squared_row_norms(coordinates[0], distances)
        return distances

    def validate_fields(self, feature_count: int) -> None:
        check_array_format(self.scales, np.float32, (feature_count,), "point scales")
        if self.rotation is not None:
            check_array_format(self.rotation, np.float32, (1, feature_count, None), "point rotation")
            feature_count = self.rotation.shape[2]
        check_array_format(self.tiles, np.float32, (None, feature_count, TILE_SIZE), "points")
        check_array_format(self.squared_norms, np.float32, (len(self.tiles), TILE_SIZE), "point norms")


@serializable
@dataclass(frozen=True)
class KernelPredictor(Predictor):
    """A weighted sum of Gaussian or Laplacian kernels centered on the points."""

    points: ReferencePoints
    is_laplacian: bool  # exp(-distance) if true, and otherwise exp(-distance²)
    coefficients: np.ndarray  # (tile_count, output_count, TILE_SIZE) float32
    bias: np.ndarray  # (output_count,)
    transform_name: str

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        return score_in_batches(self._compute_scores, inputs.get_matrix(self.transform_name), _BATCH_ROW_COUNT)

    def _compute_scores(self, matrix: np.ndarray) -> np.ndarray:
        distances = self.points.compute_squared_distances(matrix)
        return sum_dot_products(apply_kernel(distances, self.is_laplacian), self.coefficients) + self.bias

    def estimate_row_microseconds(self) -> float:
        return (self.points.tiles.size + 2 * self.coefficients.size) / 25_000 + self.points.squared_norms.size / 500

    def validate_fields(self, feature_count: int) -> int:
        self.points.validate_fields(feature_count)
        check_array_format(self.bias, np.float64, (None,), "kernel bias")
        check_array_format(
            self.coefficients, np.float32, (len(self.points.tiles), len(self.bias), TILE_SIZE), "coefficients"
        )
        return len(self.bias)


def apply_kernel(squared_distances: np.ndarray, is_laplacian: bool) -> np.ndarray:
    """Convert the contiguous float32 `squared_distances` to kernel values in place, and return them."""
    _compute_kernel_exponents(squared_distances.reshape(-1), is_laplacian)
    return np.exp(squared_distances, out=squared_distances)


@serializable
@dataclass(frozen=True)
class NeighborsPredictor(Predictor):
    """The distance-weighted mean vote of the `neighbor_count` nearest points."""

    points: ReferencePoints
    neighbor_count: int
    power: float  # a neighbor's weight is proportional to distance ** -power
    output_count: int
    output_indices: np.ndarray  # (point_count,) int32: the output that each point votes for
    values: np.ndarray  # (point_count, 2) float32: each point's vote and weight
    transform_name: str

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        return score_in_batches(self._compute_scores, inputs.get_matrix(self.transform_name), _BATCH_ROW_COUNT)

    def _compute_scores(self, matrix: np.ndarray) -> np.ndarray:
        distances = np.empty((len(matrix), self.neighbor_count), dtype=np.float32)
        neighbor_indices = np.zeros(distances.shape, dtype=np.intp)
        _find_nearest_neighbors(
            self.points.compute_squared_distances(matrix), len(self.output_indices), distances, neighbor_indices
        )
        weights = compute_distance_weights(distances, self.power) * self.values[neighbor_indices, 1]
        flat_indices = self.output_indices[neighbor_indices] + self.output_count * np.arange(len(matrix))[:, None]
        votes = np.bincount(
            flat_indices.ravel(), (weights * self.values[neighbor_indices, 0]).ravel(), len(matrix) * self.output_count
        )
        return votes.reshape(-1, self.output_count) / weights.sum(axis=1, keepdims=True)

    def estimate_row_microseconds(self) -> float:
        return self.points.tiles.size / 25_000 + len(self.output_indices) / 1000 + self.neighbor_count**2 / 300

    def validate_fields(self, feature_count: int) -> int:
        self.points.validate_fields(feature_count)
        check_array_format(self.output_indices, np.int32, (None,), "neighbor output indices")
        check_index_bounds(self.output_indices, self.output_count, "neighbor output indices")
        check_array_format(self.values, np.float32, (len(self.output_indices), 2), "neighbor values")
        check_format(
            1 <= self.neighbor_count <= len(self.output_indices) <= self.points.squared_norms.size, "neighbor count"
        )
        return self.output_count


def compute_distance_weights(squared_distances: np.ndarray, power: float) -> np.ndarray:
    """Return the float64 weights distance ** -`power`, which `DISTANCE_EPSILON` keeps finite."""
    return (np.maximum(squared_distances, 0).astype(np.float64) + DISTANCE_EPSILON) ** (-power / 2)


@reducing_kernel
def _add_squared_row_norms(coordinates: np.ndarray, distances: np.ndarray) -> None:
    for row in range(coordinates.shape[0]):
        squared_norm = np.float32(0)
        for column in range(coordinates.shape[1]):
            squared_norm += coordinates[row, column] * coordinates[row, column]
        for tile in range(distances.shape[0]):
            for point in range(distances.shape[2]):
                distances[tile, row, point] += squared_norm


@kernel
def _compute_kernel_exponents(values: np.ndarray, is_laplacian: bool) -> None:
    for index in range(len(values)):
        value = max(values[index], np.float32(0))
        values[index] = -min(
            np.sqrt(value + np.float32(DISTANCE_EPSILON)) if is_laplacian else value, np.float32(MAX_KERNEL_EXPONENT)
        )


@kernel
def _find_nearest_neighbors(
    distances: np.ndarray, point_count: int, neighbor_distances: np.ndarray, neighbor_indices: np.ndarray
) -> None:
    """Fill `neighbor_distances` and `neighbor_indices` in ascending order of distance, by insertion sort."""
    last_rank = neighbor_distances.shape[1] - 1
    for row in range(neighbor_distances.shape[0]):
        for rank in range(last_rank + 1):
            neighbor_distances[row, rank] = np.inf
        max_distance = neighbor_distances[row, last_rank]
        for tile in range(distances.shape[0]):
            for offset in range(min(TILE_SIZE, point_count - tile * TILE_SIZE)):
                distance = distances[tile, row, offset]
                if distance < max_distance:
                    rank = last_rank
                    while rank and neighbor_distances[row, rank - 1] > distance:
                        neighbor_distances[row, rank] = neighbor_distances[row, rank - 1]
                        neighbor_indices[row, rank] = neighbor_indices[row, rank - 1]
                        rank -= 1
                    neighbor_distances[row, rank] = distance
                    neighbor_indices[row, rank] = tile * TILE_SIZE + offset
                    max_distance = neighbor_distances[row, last_rank]
