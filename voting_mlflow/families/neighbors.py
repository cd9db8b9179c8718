"""The `knn` family, and the microaggregation by which `knn` and `svm` avoid storing training rows."""

from dataclasses import dataclass

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.families.base import (
    DatasetMetadata,
    DataSubset,
    FitContext,
    FitOutput,
    ModelFamily,
    ParamRange,
    Params,
    ParamSpace,
)
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.predictors.distances import NeighborsPredictor, ReferencePoints, compute_distance_weights

MIXED_CLASS = -1  # the target of a cluster that combines rare classes
_MAX_STORED_ROW_COUNT = 20_000
_MAX_CLUSTER_COUNT = 8000
_MAX_BLOCK_ROW_COUNT = 600  # rows are clustered within blocks, so that the time is linear in the row count
_TARGET_DISTANCE_WEIGHT = 0.3  # of a regression target in the clustering distance, relative to all features together
_ReferenceSet = tuple[np.ndarray, np.ndarray, np.ndarray]  # (points, features) coordinates, targets and weights


class NearestNeighborsFamily(ModelFamily):
    """Distance-weighted nearest neighbors among microcluster centroids or, with `store_rows`, training rows."""

    libraries = ("sklearn.neighbors",)
    averages_folds = False
    time_fraction = 0.2
    max_row_count = 100_000
    export_tolerance = 2e-2
    max_mismatch_fraction = 0.2  # rounding errors break near-ties for the last neighbor

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "n_neighbors": ParamRange(1, 64),
            "power": ParamRange(0.0, 4.0, log=False),
            "inputs": ["squashed", "ranks"],
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        neighbor_count = min(20, 1 + metadata.row_count // 20)
        if metadata.privacy.store_rows:
            return [(10, {"n_neighbors": neighbor_count, "power": 2.0, "inputs": "squashed"})]
        return [(10, {"n_neighbors": 1 + neighbor_count // 2, "power": 3.0, "inputs": "squashed"})]

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        seconds_per_distance = (1.5 + metadata.transform_feature_counts[params["inputs"]] / 20) * 1e-9
        if metadata.privacy.store_rows:
            return 0.01 + min(metadata.row_count, _MAX_STORED_ROW_COUNT) ** 2 / 4 * seconds_per_distance
        return 0.01 + metadata.row_count * (
            5e-6 + (min(metadata.row_count / MIN_GROUP_SIZE, _MAX_CLUSTER_COUNT) / 4 + 500) * seconds_per_distance
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        from sklearn.neighbors import NearestNeighbors

        class_count = context.metadata.class_count
        store_rows = context.metadata.privacy.store_rows
        points, y, weights = (_sample_reference_rows if store_rows else _compute_reference_centroids)(
            context, params["inputs"]
        )
        scales = np.full(points.shape[1], 1 / np.sqrt(max(points.var(axis=0).sum(), 1e-6)), dtype=np.float32)
        neighbor_count = (
            len(y) if not store_rows and (points == points[0]).all() else min(params["n_neighbors"], len(y))
        )
        predictor = NeighborsPredictor(
            ReferencePoints.from_coordinates(points * scales, scales),
            neighbor_count,
            float(params["power"]),
            class_count or 1,
            (y if class_count else np.zeros(len(y))).astype(np.int32),
            np.column_stack([np.ones(len(y)) if class_count else y, weights]).astype(np.float32),
            params["inputs"],
        )
        reference_model = NearestNeighbors(n_neighbors=neighbor_count, algorithm="brute").fit(points * scales)

        def predict_reference(batch: EncodedBatch) -> np.ndarray:
            distances, neighbor_indices = reference_model.kneighbors(batch.get_matrix(params["inputs"]) * scales)
            vote_weights = compute_distance_weights(np.square(distances), params["power"]) * weights[neighbor_indices]
            votes = np.eye(class_count)[y[neighbor_indices]] if class_count else y[neighbor_indices, None]
            return (vote_weights[:, :, None] * votes).sum(axis=1) / vote_weights.sum(axis=1, keepdims=True)

        return FitOutput(predictor, predict_reference, "shares", derived_params={"n_neighbors": neighbor_count})


def _sample_reference_rows(context: FitContext, transform_name: str) -> _ReferenceSet:
    train = context.train.subsample_rows(_MAX_STORED_ROW_COUNT, context.seed)
    # Seeded jitter breaks ties between equidistant rows, which would otherwise depend on float32 rounding.
    jitter = np.random.default_rng(context.seed).uniform(-1e-2, 1e-2, (len(train), 1)).astype(np.float32)
    return train.get_matrix(transform_name) + jitter, train.y, train.weights


def _compute_reference_centroids(context: FitContext, transform_name: str) -> _ReferenceSet:
    train = context.train
    class_count = context.metadata.class_count
    rng = np.random.default_rng(context.seed)
    matrix = train.get_matrix(transform_name)
    clusters = build_microclusters(
        matrix, train, by_class=bool(class_count), max_cluster_count=_MAX_CLUSTER_COUNT, rng=rng
    )
    keep_mask = clusters.targets != MIXED_CLASS if class_count else np.ones(len(clusters), dtype=bool)
    if keep_mask.any():
        return clusters.compute_centroids(matrix)[keep_mask], clusters.targets[keep_mask], clusters.weights[keep_mask]
    # There are too few distinct rows for a cluster, so one random point predicts the mean target for every row.
    point = rng.standard_normal((1, matrix.shape[1]), dtype=np.float32)
    if class_count:
        return (
            point.repeat(class_count, axis=0),
            np.arange(class_count),
            np.bincount(train.y, train.weights, class_count) + 1e-9,
        )
    return point, np.average(train.y, weights=train.weights, keepdims=True), np.ones(1)


@dataclass(frozen=True)
class Microclusters:
    """Disjoint clusters of at least `MIN_GROUP_SIZE` distinct rows. Duplicate rows count as one."""

    row_indices: np.ndarray  # (distinct rows,) sorted by cluster
    offsets: np.ndarray  # (clusters,) the start of each cluster in `row_indices`
    fractions: np.ndarray  # (distinct rows,) the weight of each row in its centroid
    weights: np.ndarray  # (clusters,) the sum of the row weights, including duplicates
    targets: np.ndarray  # (clusters,) the class index or `MIXED_CLASS`, or the mean target

    def __len__(self) -> int:
        return len(self.offsets)

    def compute_centroids(self, values: np.ndarray) -> np.ndarray:
        """Return the float32 means of `values`, from shape (rows, features) to (clusters, features)."""
        return np.add.reduceat(values[self.row_indices] * self.fractions[:, None], self.offsets).astype(np.float32)


def build_microclusters(
    coordinates: np.ndarray, subset: DataSubset, *, by_class: bool, max_cluster_count: int, rng: np.random.Generator
) -> Microclusters:
    """Group the rows of `coordinates`, of shape (rows, features), into about `max_cluster_count` clusters or fewer.

    With `by_class`, each cluster has one class, except that classes with too few distinct rows are combined.
    """
    first_indices = find_first_occurrences(coordinates)
    groups = np.zeros(len(subset), dtype=np.intp)
    if by_class:
        distinct_row_classes = np.unique((subset.y * len(subset) + first_indices)[subset.weights > 0]) // len(subset)
        is_frequent = np.bincount(distinct_row_classes, minlength=subset.y.max() + 1) >= MIN_GROUP_SIZE
        groups = np.where(is_frequent[subset.y], subset.y - MIXED_CLASS, 0)
    first_indices = find_first_occurrences(np.column_stack([first_indices, groups]))
    total_weights = np.bincount(first_indices, subset.weights, len(subset))
    distinct_indices = np.flatnonzero(total_weights > 0)
    y = np.bincount(first_indices, subset.weights * subset.y, len(subset)) / np.maximum(total_weights, 1e-300)
    if not by_class:
        target_scale = (
            _TARGET_DISTANCE_WEIGHT
            * compute_rms_distance(coordinates)
            / compute_rms_distance(y[distinct_indices, None])
        )
        coordinates = np.column_stack([coordinates, target_scale * y]).astype(np.float32)
    group_sizes = np.bincount(groups[distinct_indices])
    # A rare class has smaller clusters, because its few rows determine the decision boundary.
    cluster_sizes = (
        np.maximum(np.sqrt(group_sizes) * np.sqrt(group_sizes).sum() / max_cluster_count, MIN_GROUP_SIZE)
        .round()
        .astype(int)
    )
    clusters = [
        cluster
        for group in np.flatnonzero(group_sizes >= MIN_GROUP_SIZE)
        for block in _split_into_blocks(
            coordinates, distinct_indices[groups[distinct_indices] == group], cluster_sizes[group]
        )
        for cluster in _cluster_block(coordinates, block, cluster_sizes[group])
    ]
    lengths = np.array([len(cluster) for cluster in clusters], dtype=np.intp)
    row_indices = np.concatenate([np.empty(0, dtype=np.intp), *clusters])
    offsets = np.cumsum(lengths) - lengths
    # With equal weights, a mean of integers would often equal one of them, and would disclose their exact sum.
    fractions = rng.uniform(0.8, 1.2, len(row_indices))
    fractions /= np.repeat(np.add.reduceat(fractions, offsets), lengths)
    return Microclusters(
        row_indices,
        offsets,
        fractions,
        weights=np.add.reduceat(total_weights[row_indices], offsets),
        targets=groups[row_indices[offsets]] + MIXED_CLASS
        if by_class
        else np.add.reduceat(fractions * y[row_indices], offsets),
    )


def _split_into_blocks(coordinates: np.ndarray, row_indices: np.ndarray, cluster_size: int) -> list[np.ndarray]:
    """Bisect `row_indices` recursively along the first principal component, estimated by power iteration."""
    if len(row_indices) <= max(_MAX_BLOCK_ROW_COUNT, 2 * cluster_size):
        return [row_indices]
    centered = coordinates[row_indices] - coordinates[row_indices].mean(axis=0)
    projections = centered[:, centered.var(axis=0).argmax()]
    for _ in range(3):
        direction = projections @ centered
        projections = centered @ (direction / max(np.abs(direction).max(), 1e-30))
    halves = np.split(
        row_indices[np.argsort(projections, kind="stable")], [len(row_indices) // cluster_size // 2 * cluster_size]
    )
    return [block for half in halves for block in _split_into_blocks(coordinates, half, cluster_size)]


def _cluster_block(coordinates: np.ndarray, row_indices: np.ndarray, cluster_size: int) -> list[np.ndarray]:
    """Repeatedly group the outermost unassigned row with its nearest neighbors, so that no outlier is left last."""
    if len(row_indices) < 2 * cluster_size:
        return [row_indices]
    centered = coordinates[row_indices] - coordinates[row_indices].mean(axis=0)
    distances = compute_squared_distances(centered, centered)
    penalties = np.zeros(len(row_indices), dtype=np.float32)  # infinite for the assigned rows
    clusters: list[np.ndarray] = []
    for index in np.argsort(-np.square(centered).sum(axis=1), kind="stable"):
        if not penalties[index] and len(clusters) < len(row_indices) // cluster_size - 1:
            neighbor_indices = np.argpartition(distances[index] + penalties, cluster_size - 1)[:cluster_size]
            penalties[neighbor_indices] = np.inf
            clusters.append(row_indices[neighbor_indices])
    return [*clusters, row_indices[penalties == 0]]


def find_first_occurrences(matrix: np.ndarray) -> np.ndarray:
    """Return, for each row of `matrix`, the index of the first row that equals it."""
    values = np.ascontiguousarray(matrix + np.float32(0))  # adding zero converts -0.0 to 0.0
    _, first_indices, inverse_indices = np.unique(
        values.view(f"V{values.shape[1] * values.itemsize}")[:, 0], return_index=True, return_inverse=True
    )
    return first_indices[inverse_indices]


def compute_rms_distance(coordinates: np.ndarray) -> float:
    """Return the root mean square distance between pairs of rows of `coordinates`."""
    return float(np.sqrt(max(2 * coordinates.var(axis=0).sum(), 1e-12)))


def compute_squared_distances(rows: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return |a|² - 2ab + |b|², of shape (rows, points), from one matrix product with no further pass over it."""
    return (
        np.column_stack([rows, np.square(rows).sum(axis=1), np.ones(len(rows), np.float32)])
        @ np.column_stack([-2 * points, np.ones(len(points), np.float32), np.square(points).sum(axis=1)]).T
    )
