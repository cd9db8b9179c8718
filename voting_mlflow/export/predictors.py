"""One converter per predictor. Each returns the raw scores, (row_count, output_count) float64."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import singledispatch

import numpy as np

from voting_mlflow.errors import quote_value
from voting_mlflow.export.graph import ML_DOMAIN, Tensor, add_in_order, concatenate
from voting_mlflow.export.inputs import SymbolicRows, UnsupportedModelError
from voting_mlflow.runtime.features.transforms import TargetEncodings
from voting_mlflow.runtime.predictors.base import MAX_INPUT_MAGNITUDE, Predictor, TrendPredictor
from voting_mlflow.runtime.predictors.distances import (
    DISTANCE_EPSILON,
    MAX_KERNEL_EXPONENT,
    KernelPredictor,
    NeighborsPredictor,
    ReferencePoints,
)
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.predictors.network import Embeddings, NetworkPredictor
from voting_mlflow.runtime.predictors.symmetric_trees import SymmetricTreePredictor
from voting_mlflow.runtime.predictors.trees import MAX_NATIVE_LEVEL_COUNT, MISSING_LEFT, TreePredictor

_BRANCH_LEQ = 0  # the node mode of `TreeEnsemble` for x <= threshold


@dataclass(frozen=True)
class MemberInputs:
    """The counterpart of `EncodedBatch` in the graph, for one member."""

    member_name: str
    rows: SymbolicRows
    features: Tensor
    matrices: Mapping[str, Tensor]  # by transform name


@singledispatch
def convert_predictor(predictor: Predictor, inputs: MemberInputs) -> Tensor:
    """Return the equivalent of `predictor.predict`."""
    raise NotImplementedError(f"No ONNX converter is registered for the predictor {type(predictor).__name__}.")


@convert_predictor.register
def _reject_estimators(predictor: EstimatorPredictor, inputs: MemberInputs) -> Tensor:
    raise UnsupportedModelError(
        f"the member {quote_value(inputs.member_name)}, which predicts through another library",
        "Train or assemble again with only built-in families in `members`.",
    )


@convert_predictor.register
def _convert_trend_predictor(predictor: TrendPredictor, inputs: MemberInputs) -> Tensor:
    times = inputs.rows.get_numbers(predictor.time_column_index)
    times = times.where(times.apply("Abs") < MAX_INPUT_MAGNITUDE, predictor.end_time)
    return convert_predictor(predictor.residual_predictor, inputs) + (times - predictor.origin_time) * predictor.slope


def _find_table_rows(codes: Tensor, offsets: np.ndarray) -> Tensor:
    """Return each code's row in consecutive tables that start at `offsets` with the row for an unknown code."""
    is_known = (codes >= 0) & (codes < np.diff(offsets) - 1)
    return codes.where(is_known, -1).cast(np.int64) + (offsets[:-1] + 1)


def _append_encodings(encodings: TargetEncodings, matrix: Tensor) -> Tensor:
    if not len(encodings.source_indices):
        return matrix
    table_rows = _find_table_rows(matrix.take(encodings.source_indices), encodings.offsets)
    return concatenate([matrix, table_rows.index_into(encodings.values)])


def _rewrite_category_splits(splits: np.ndarray, matrix: Tensor, column_count: int) -> tuple[np.ndarray, Tensor]:
    """Return threshold splits only, and `matrix` with an indicator column for each distinct set of codes."""
    splits = splits.copy()
    columns = [matrix]
    for column_index in np.unique(splits["column"][splits["rule"] >= 0]).tolist():
        mask = (splits["rule"] >= 0) & (splits["column"] == column_index)
        bit_sets, bit_set_indices = np.unique(splits["rule"][mask], return_inverse=True)
        goes_right = 1 - (bit_sets >> np.arange(MAX_NATIVE_LEVEL_COUNT + 1)[:, None] & 1)
        codes = matrix.take(column_index)
        codes = codes.where((codes >= 0) & (codes < MAX_NATIVE_LEVEL_COUNT), MAX_NATIVE_LEVEL_COUNT)
        columns.append(codes.cast(np.int64).index_into(goes_right, np.uint8).cast(np.float32))
        splits["column"][mask] = column_count + bit_set_indices
        splits["value"][mask] = 0.5
        splits["rule"][mask] = MISSING_LEFT
        column_count += len(bit_sets)
    return splits, concatenate(columns)


@convert_predictor.register
def _convert_trees(predictor: TreePredictor, inputs: MemberInputs) -> Tensor:
    split_counts = np.diff(predictor.offsets)
    leaf_offsets = predictor.offsets[:-1] + np.arange(len(split_counts))
    leaf_width = predictor.leaf_values.shape[1]
    bias = predictor.bias.copy()
    for tree_index in np.flatnonzero(split_counts == 0):  # `TreeEnsemble` needs a split in every tree
        first_output = predictor.output_indices[tree_index]
        bias[first_output : first_output + leaf_width] += predictor.leaf_values[leaf_offsets[tree_index]]
    if not len(predictor.splits):
        return next(iter(inputs.rows.columns.values())).fill_like(0, np.float64) + bias

    encodings = predictor.encodings
    matrix = _append_encodings(encodings, inputs.matrices[predictor.transform_name])
    splits, matrix = _rewrite_category_splits(
        predictor.splits, matrix, encodings.feature_count + len(encodings.source_indices)
    )
    has_splits = split_counts > 0
    branches = {}
    for branch, children in (("true", splits["left"]), ("false", splits["right"])):
        leaf_ids = np.repeat(leaf_offsets, split_counts) + ~children
        node_ids = np.repeat(predictor.offsets[:-1], split_counts) + children
        branches[f"nodes_{branch}nodeids"] = np.where(children < 0, leaf_ids, node_ids).tolist()
        branches[f"nodes_{branch}leafs"] = (children < 0).astype(int).tolist()

    def evaluate_trees(tree_targets: np.ndarray, leaf_weights: np.ndarray, target_count: int) -> Tensor:
        return matrix.apply(
            "TreeEnsemble",
            domain=ML_DOMAIN,
            n_targets=target_count,
            tree_roots=predictor.offsets[:-1][has_splits].tolist(),
            nodes_featureids=splits["column"].tolist(),
            nodes_splits=splits["value"],
            nodes_modes=np.full(len(splits), _BRANCH_LEQ, dtype=np.uint8),
            nodes_missing_value_tracks_true=(splits["rule"] == MISSING_LEFT).astype(int).tolist(),
            leaf_targetids=np.repeat(tree_targets, split_counts + 1).tolist(),
            leaf_weights=leaf_weights.astype(np.float32),
            **branches,
        )

    if leaf_width == 1:
        return evaluate_trees(predictor.output_indices, predictor.leaf_values[:, 0], len(bias)).cast(np.float64) + bias
    # A leaf of `TreeEnsemble` has one weight, so each tree returns its leaf's index into a table of vectors.
    local_indices = np.arange(len(predictor.leaf_values)) - np.repeat(leaf_offsets, split_counts + 1)
    leaf_indices = evaluate_trees(np.maximum(has_splits.cumsum() - 1, 0), local_indices, int(has_splits.sum()))
    table = np.zeros((len(predictor.leaf_values), len(bias)), dtype=np.float32)
    output_indices = np.repeat(predictor.output_indices, split_counts + 1)[:, None] + np.arange(leaf_width)
    np.put_along_axis(table, output_indices, predictor.leaf_values, axis=1)
    return (leaf_indices.cast(np.int64) + leaf_offsets[has_splits]).index_into(table).sum().cast(np.float64) + bias


@convert_predictor.register
def _convert_symmetric_trees(predictor: SymmetricTreePredictor, inputs: MemberInputs) -> Tensor:
    matrix = _append_encodings(predictor.encodings, inputs.matrices[predictor.transform_name])
    tree_count, depth = predictor.feature_indices.shape
    leaf_indices = next(iter(inputs.rows.columns.values())).fill_like(0, np.int32) + (np.arange(tree_count) << depth)
    for level in range(depth):
        goes_right = matrix.take(predictor.feature_indices[:, level]) > predictor.thresholds[:, level]
        leaf_indices += goes_right.cast(np.int32) * (1 << level)
    leaves = leaf_indices.index_into(predictor.leaf_values.reshape(-1, len(predictor.bias)))
    return leaves.sum().cast(np.float64) + predictor.bias


def _embed_features(embeddings: Embeddings, network_index: int, features: Tensor, matrix: Tensor) -> Tensor:
    """Return the input of one network, (row_count, embeddings.width)."""
    knots = embeddings.knots[network_index]
    table = features.graph.add_constant(embeddings.tables[network_index])
    number_count, knot_count = knots.shape
    parts = []
    if len(embeddings.dense_indices):
        values = matrix.take(embeddings.dense_indices)
        parts.append(values / (values * values * 0.5 + 1).sqrt().sqrt())
    if number_count:
        values = features.take(embeddings.source_indices[:number_count])
        intervals = (values.unsqueeze(2) >= knots[:, 1:]).cast(np.int32).sum(2).minimum(knot_count - 2)
        knot_indices = intervals + np.arange(number_count) * knot_count
        lower_knots = knot_indices.index_into(knots.ravel())
        fractions = (values - lower_knots) / ((knot_indices + 1).index_into(knots.ravel()) - lower_knots)
        fractions = fractions.minimum(1).where(fractions > 0, 0)
        lower_rows = intervals.where(~values.is_nan(), knot_count) * number_count + np.arange(number_count)
        lower = table.take(lower_rows, axis=0)
        upper = table.take((lower_rows + number_count).where(fractions > 0, lower_rows), axis=0)
        parts.append((lower + fractions.unsqueeze(2) * (upper - lower)).reshape(0, -1))
    if len(embeddings.source_indices) > number_count:
        table_rows = _find_table_rows(features.take(embeddings.source_indices[number_count:]), embeddings.offsets)
        parts.append(table.take(table_rows, axis=0).reshape(0, -1))
    return concatenate(parts)


@convert_predictor.register
def _convert_network(predictor: NetworkPredictor, inputs: MemberInputs) -> Tensor:
    scores = []
    for network_index, head in enumerate(predictor.output_weights):
        activations = inputs.matrices[predictor.transform_name]
        if predictor.embeddings is not None:
            activations = _embed_features(predictor.embeddings, network_index, inputs.features, activations)
        for depth, (weights, biases) in enumerate(zip(predictor.weights, predictor.biases, strict=True), 1):
            activations = activations @ weights[network_index] + biases[network_index]
            if predictor.ends_in_softmax and depth == len(predictor.weights):
                activations = activations.apply("Softmax")
            else:
                activations *= activations * 0.5 / (activations * activations + 1).sqrt() + 0.5
        scores.append((activations @ head.T).cast(np.float64))
    return add_in_order(scores) + predictor.output_bias


def _merge_tiles(tiles: np.ndarray) -> np.ndarray:
    """Return (width, point_count) from (tile_count, width, TILE)."""
    return np.concatenate(list(tiles), axis=1)


def _compute_squared_distances(points: ReferencePoints, matrix: Tensor) -> Tensor:
    """Return (row_count, point_count) float32, including the points that pad the last tile."""
    coordinates = matrix * points.scales
    if points.rotation is not None:
        coordinates @= points.rotation[0]
    row_norms = (coordinates * coordinates).sum(keepdims=True)
    # The points' norms are the first term of each sum, as in the runtime, so that equidistant points round alike.
    weights = np.vstack([points.squared_norms.reshape(1, -1), _merge_tiles(points.tiles)])
    return concatenate([row_norms.fill_like(1), coordinates]) @ weights + row_norms


@convert_predictor.register
def _convert_kernel_machine(predictor: KernelPredictor, inputs: MemberInputs) -> Tensor:
    exponents = _compute_squared_distances(predictor.points, inputs.matrices[predictor.transform_name]).maximum(0)
    if predictor.is_laplacian:
        exponents = (exponents + DISTANCE_EPSILON).sqrt()
    similarities = exponents.minimum(MAX_KERNEL_EXPONENT).apply("Neg").apply("Exp")
    return similarities.cast(np.float64) @ _merge_tiles(predictor.coefficients).T + predictor.bias


@convert_predictor.register
def _convert_nearest_neighbors(predictor: NeighborsPredictor, inputs: MemberInputs) -> Tensor:
    distances = _compute_squared_distances(predictor.points, inputs.matrices[predictor.transform_name])
    graph = distances.graph
    arguments = [
        distances.slice_columns(0, len(predictor.output_indices)),
        graph.add_constant([predictor.neighbor_count]),
    ]
    distances, indices = graph.add_node("TopK", arguments, [np.float32, np.int64], largest=0)
    weights = (distances.maximum(0).cast(np.float64) + DISTANCE_EPSILON).apply("Pow", -predictor.power / 2)
    weights *= indices.index_into(predictor.values[:, 1]).cast(np.float64)
    votes = weights * indices.index_into(predictor.values[:, 0]).cast(np.float64)
    is_target = indices.index_into(predictor.output_indices).unsqueeze(2).equals(np.arange(predictor.output_count))
    return votes.unsqueeze(2).where(is_target, 0).sum() / weights.sum(keepdims=True)
