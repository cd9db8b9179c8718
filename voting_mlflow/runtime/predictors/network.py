"""Neural networks with optional embeddings. A linear model is a network without hidden layers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor
from voting_mlflow.runtime.predictors.linalg import apply_affine, copy_aligned, sum_dot_products
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable

_BATCH_ROW_COUNT = 256  # small enough for the activations to stay in the CPU cache


@serializable
@dataclass(frozen=True)
class Embeddings:
    """Learned vectors for numeric and categorical features, which a network reads after the dense columns.

    All vectors are rows of one table. It starts with one row per numeric feature for each knot, and then for a missing
    value. A number is interpolated between the rows of two knots. One row per categorical level follows.
    """

    dense_indices: np.ndarray  # int32: the transform's columns that are passed through `compress_outliers`
    source_indices: np.ndarray  # int32: the embedded features, numeric ones first
    offsets: np.ndarray  # (categorical_count + 1,) int32: each feature's first table row, for unknown levels
    knots: np.ndarray  # (network_count, numeric_count, knot_count) float32, ascending
    tables: np.ndarray  # (network_count, table_row_count, embedding_size) float32

    @property
    def feature_count(self) -> int:
        return len(self.dense_indices) + len(self.source_indices) * self.tables.shape[2]

    @cached_property
    def _max_source_index(self) -> int:
        return int(self.source_indices.max(initial=-1))

    def transform(self, features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return the (network_count, row_count, feature_count) float32 input of the first layer."""
        check_format(self._max_source_index < features.shape[1], "embedding sources out of range")
        out = np.empty((len(self.tables), len(features), self.feature_count), dtype=np.float32)
        _write_network_inputs(
            features, matrix, self.dense_indices, self.source_indices, self.offsets, self.knots, self.tables, out
        )
        return out

    def validate_fields(self, network_count: int, column_count: int) -> int:
        """Validate the arrays, and return `feature_count`. `transform` checks the upper bound of `source_indices`."""
        check_array_format(self.dense_indices, np.int32, (None,), "embedding columns")
        check_index_bounds(self.dense_indices, column_count, "embedding columns")
        check_array_format(self.source_indices, np.int32, (None,), "embedding sources")
        check_format((self.source_indices >= 0).all(), "embedding sources out of range")
        check_array_format(self.knots, np.float32, (network_count, None, None), "embedding knots")
        _, numeric_count, knot_count = self.knots.shape
        check_format(knot_count >= 2 and numeric_count <= len(self.source_indices), "embedding knots")
        check_array_format(self.offsets, np.int32, (len(self.source_indices) - numeric_count + 1,), "embedding offsets")
        is_increasing = (self.offsets[1:] > self.offsets[:-1]).all()
        check_format(self.offsets[0] == numeric_count * (knot_count + 1) and is_increasing, "embedding offsets")
        check_array_format(self.tables, np.float32, (network_count, int(self.offsets[-1]), None), "embedding tables")
        return self.feature_count

    @classmethod
    def concatenate_networks(cls, embeddings: Sequence[Embeddings]) -> Embeddings:
        """Return `embeddings` concatenated along the network axis."""
        return replace(
            embeddings[0],
            knots=np.concatenate([embedding.knots for embedding in embeddings]),
            tables=np.concatenate([embedding.tables for embedding in embeddings]),
        )


@kernel
def compress_outliers(matrix: np.ndarray, dense_indices: np.ndarray, out: np.ndarray) -> None:
    """Write the columns of `matrix` at `dense_indices` to the first columns of `out`.

    Large values grow as their square root, so that outliers neither dominate nor become equal.
    """
    for row in range(len(matrix)):
        for index in range(len(dense_indices)):
            out[row, index] = matrix[row, np.uintp(dense_indices[index])]
        for index in range(len(dense_indices)):
            value = out[row, index]
            out[row, index] = value / np.sqrt(np.sqrt(np.float32(1) + np.float32(0.5) * value * value))


@kernel
def locate_embedding_rows(
    features: np.ndarray,
    source_indices: np.ndarray,
    offsets: np.ndarray,
    knots: np.ndarray,
    table_rows: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Write each value's table row to `table_rows`, and its interpolation weight for the next knot to `fractions`."""
    numeric_count = knots.shape[0]
    last_knot = knots.shape[1] - 1
    for row in range(len(features)):
        for index in range(numeric_count):
            value = features[row, source_indices[index]]
            low = 0
            span = last_knot
            while span > 1:
                half = span // 2
                low += half * (knots[index, np.uintp(low + half)] <= value)
                span -= half
            fraction = (value - knots[index, low]) / (knots[index, low + 1] - knots[index, low])
            table_rows[row, index] = (last_knot + 1 if np.isnan(value) else low) * numeric_count + index
            fractions[row, index] = min(fraction, np.float32(1)) if fraction > 0 else np.float32(0)
        for index in range(len(offsets) - 1):
            code = features[row, source_indices[numeric_count + index]]
            level_count = offsets[index + 1] - offsets[index] - 1
            table_rows[row, numeric_count + index] = offsets[index] + (int(code) + 1 if 0 <= code < level_count else 0)
            fractions[row, numeric_count + index] = 0


@kernel
def interpolate_embeddings(
    table: np.ndarray, numeric_count: int, table_rows: np.ndarray, fractions: np.ndarray, out: np.ndarray
) -> None:
    """Write the embeddings that `locate_embedding_rows` located to the last columns of `out`."""
    embedding_size = table.shape[1]
    first_column = out.shape[1] - table_rows.shape[1] * embedding_size
    for row in range(len(table_rows)):
        for index in range(table_rows.shape[1]):
            low = np.uintp(table_rows[row, index])
            fraction = fractions[row, index]
            high = low + np.uintp(numeric_count * (fraction > 0))
            start = np.uintp(first_column + index * embedding_size)
            for k in range(np.uintp(embedding_size)):
                out[row, start + k] = table[low, k] + fraction * (table[high, k] - table[low, k])


@kernel
def _write_network_inputs(
    features: np.ndarray,
    matrix: np.ndarray,
    dense_indices: np.ndarray,
    source_indices: np.ndarray,
    offsets: np.ndarray,
    knots: np.ndarray,
    tables: np.ndarray,
    out: np.ndarray,
) -> None:
    table_rows = np.empty((len(features), len(source_indices)), dtype=np.int32)
    fractions = np.empty(table_rows.shape, dtype=np.float32)
    for network in range(len(tables)):
        compress_outliers(matrix, dense_indices, out[network])
        locate_embedding_rows(features, source_indices, offsets, knots[network], table_rows, fractions)
        interpolate_embeddings(tables[network], knots.shape[1], table_rows, fractions, out[network])


@kernel
def compute_gate(z: np.float32) -> np.float32:
    """Return an algebraic sigmoid of `z`, which vectorizes, unlike exp. The activation is z * compute_gate(z)."""
    return np.float32(0.5) + np.float32(0.5) * z / np.sqrt(np.float32(1) + z * z)


@kernel
def _apply_activation(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] *= compute_gate(values[index])


@kernel
def _apply_softmax(values: np.ndarray) -> None:
    for row in range(values.shape[0]):
        max_value = np.float32(-np.inf)
        total = np.float32(0)
        for unit in range(values.shape[1]):
            max_value = max(max_value, values[row, unit])
        for unit in range(values.shape[1]):
            values[row, unit] = np.exp(max(values[row, unit] - max_value, np.float32(-30)))
            total += values[row, unit]
        for unit in range(values.shape[1]):
            values[row, unit] /= total


@serializable
@dataclass(frozen=True)
class NetworkPredictor(Predictor):
    """Several networks of the same architecture, whose outputs are summed."""

    weights: tuple[np.ndarray, ...]  # per hidden layer, (network_count, input_count, unit_count) float32
    biases: tuple[np.ndarray, ...]  # per hidden layer, (network_count, unit_count) float32
    output_weights: np.ndarray  # (network_count, output_count, unit_count) float32
    output_bias: np.ndarray  # (output_count,)
    transform_name: str
    embeddings: Embeddings | None = None
    # If true, the last hidden layer outputs the probabilities of the target's bins, and `output_weights` their values.
    ends_in_softmax: bool = False

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        features = inputs.features
        matrix = inputs.get_matrix(self.transform_name)
        batch_size = max(_BATCH_ROW_COUNT // len(self.output_weights), 32)
        if len(matrix) <= batch_size:
            return self._compute_scores(features, matrix)
        batches = (slice(start, start + batch_size) for start in range(0, len(matrix), batch_size))
        return np.concatenate([self._compute_scores(features[batch], matrix[batch]) for batch in batches])

    @cached_property
    def _aligned_weights(self) -> list[np.ndarray]:
        return list(map(copy_aligned, self.weights))

    def _compute_scores(self, features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        activations = matrix[None] if self.embeddings is None else self.embeddings.transform(features, matrix)
        for depth, (weights, biases) in enumerate(zip(self._aligned_weights, self.biases, strict=True), 1):
            activations = apply_affine(activations, weights, biases)
            if self.ends_in_softmax and depth == len(self.weights):
                _apply_softmax(activations.reshape(-1, activations.shape[2]))
            else:
                _apply_activation(activations.reshape(-1))
        return sum_dot_products(activations, self.output_weights) + self.output_bias

    def estimate_row_microseconds(self) -> float:
        lookup_count = len(self.output_weights) * len(self.embeddings.source_indices) if self.embeddings else 0
        return (
            sum(weights.size for weights in self.weights) + 2 * self.output_weights.size
        ) / 25_000 + lookup_count / 50

    def validate_fields(self, feature_count: int) -> int:
        check_format(len(self.weights) == len(self.biases), "network layers")
        network_count = len(self.output_weights) if self.weights else 1
        if self.embeddings is not None:
            feature_count = self.embeddings.validate_fields(network_count, feature_count)
        for weights, biases in zip(self.weights, self.biases, strict=True):
            check_array_format(weights, np.float32, (network_count, feature_count, None), "network weights")
            feature_count = weights.shape[2]
            check_array_format(biases, np.float32, (network_count, feature_count), "network biases")
        check_array_format(self.output_bias, np.float64, (None,), "network bias")
        check_array_format(
            self.output_weights,
            np.float32,
            (network_count, len(self.output_bias), feature_count),
            "network output weights",
        )
        return len(self.output_bias)

    @classmethod
    def from_average(cls, predictors: Sequence[NetworkPredictor]) -> NetworkPredictor:
        output_weights = np.concatenate([predictor.output_weights for predictor in predictors]) / np.float32(
            len(predictors)
        )
        embeddings = [predictor.embeddings for predictor in predictors if predictor.embeddings is not None]
        return cls(
            tuple(
                np.concatenate(layer) for layer in zip(*(predictor.weights for predictor in predictors), strict=True)
            ),
            tuple(np.concatenate(layer) for layer in zip(*(predictor.biases for predictor in predictors), strict=True)),
            output_weights if predictors[0].weights else output_weights.sum(axis=0, keepdims=True),
            np.mean([predictor.output_bias for predictor in predictors], axis=0),
            predictors[0].transform_name,
            Embeddings.concatenate_networks(embeddings) if embeddings else None,
            predictors[0].ends_in_softmax,
        )
