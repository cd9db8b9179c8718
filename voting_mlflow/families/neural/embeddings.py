"""The input layer of a network: embedding tables for numeric and categorical features, and their gradients.

The embedding of a numeric feature is a cosine series over its quantiles. Higher frequencies have smaller initial
amplitudes, and each octave of each feature has a learned, penalized gain, so that a feature such as latitude can have
high-frequency detail while most remain smooth. The series is tabulated at the knots, so no cosine is evaluated per row.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.families.base import DatasetMetadata, FitContext, Params
from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.transforms import RAMP, RANK, SOFT_CLIP, FeatureTransform
from voting_mlflow.runtime.predictors.network import Embeddings, compress_outliers, locate_embedding_rows

MAX_ONE_HOT_LEVEL_COUNT = 12  # a categorical feature with more levels is embedded
_CHUNK_ROW_COUNT = 8192
_MAX_KNOT_SAMPLE_SIZE = 50_000


@dataclass(frozen=True)
class NetworkBatch:
    """The input rows of `NetworkTrainer`. Each array may have a leading axis for the networks."""

    dense_features: np.ndarray  # (rows, dense features) float32, centered
    embedding_indices: np.ndarray  # (rows, embedded features) int32
    interpolation_weights: np.ndarray  # (rows, embedded features) float32

    def take(self, row_indices: np.ndarray) -> NetworkBatch:
        """Return the rows at `row_indices`, whose shape replaces the first axis of each array."""
        return NetworkBatch(
            np.take(self.dense_features, row_indices, axis=0),
            np.take(self.embedding_indices, row_indices, axis=0),
            np.take(self.interpolation_weights, row_indices, axis=0),
        )


@dataclass(frozen=True)
class InputLayer:
    """The fields of `Embeddings` that are fixed before training, and the scaling of the dense features."""

    dense_indices: np.ndarray
    source_indices: np.ndarray
    offsets: np.ndarray
    knots: np.ndarray  # (numeric features, knots)
    embedding_size: int
    scales: np.ndarray  # (dense features,) initial scales
    center: np.ndarray  # (dense features,) training means

    @cached_property
    def feature_count(self) -> int:
        return len(self.dense_indices) + len(self.source_indices) * self.embedding_size

    def build_batch(self, features: np.ndarray, transform: FeatureTransform) -> NetworkBatch:
        """Return the inputs for the untransformed `features`. They are transformed in chunks, to limit the memory."""
        batch = NetworkBatch(
            dense_features=np.empty((len(features), len(self.dense_indices)), dtype=np.float32),
            embedding_indices=np.empty((len(features), len(self.source_indices)), dtype=np.int32),
            interpolation_weights=np.empty((len(features), len(self.source_indices)), dtype=np.float32),
        )
        for start in range(0, len(features), _CHUNK_ROW_COUNT):
            chunk = slice(start, start + _CHUNK_ROW_COUNT)
            compress_outliers(transform.transform(features[chunk]), self.dense_indices, batch.dense_features[chunk])
        locate_embedding_rows(
            features,
            self.source_indices,
            self.offsets,
            self.knots,
            batch.embedding_indices,
            batch.interpolation_weights,
        )
        batch.dense_features[:] -= self.center
        return batch

    def export_embeddings(self, tables: np.ndarray) -> Embeddings:
        """Return the runtime embeddings for `tables` of shape (networks, table rows, embedding_size)."""
        return Embeddings(
            self.dense_indices, self.source_indices, self.offsets, np.repeat([self.knots], len(tables), axis=0), tables
        )


def fit_input_layer(context: FitContext, params: Params) -> tuple[InputLayer, NetworkBatch]:
    """Return the input layer and the training inputs. An embedding replaces a feature's ramps or one-hot columns."""
    transforms = context.train.full_batch.transforms
    steps = transforms[params["inputs"]].steps
    features = context.train.full_batch.features[context.train.row_indices]
    # The steps of "standard" do not distinguish numeric features from binary ones.
    typed_steps = transforms["squashed"].steps if params["inputs"] == "standard" else steps
    numeric_indices = (
        np.unique(typed_steps["source"][np.isin(typed_steps["operation"], [SOFT_CLIP, RANK])]).tolist()
        if params["embedding"]
        else []
    )
    level_counts = {
        feature_index: level_count
        for feature_index, level_count in context.metadata.level_counts
        if params["embedding"] and level_count > MAX_ONE_HOT_LEVEL_COUNT
    }
    is_ramp = steps["operation"] == RAMP
    dense_indices = np.flatnonzero(
        ~np.isin(steps["source"], list(level_counts)) & ~(is_ramp & (params["embedding"] > 0))
    )
    # The ramps of one feature are correlated, so together they have the scale of one column.
    ramp_counts = np.where(is_ramp, np.bincount(steps["source"], is_ramp)[steps["source"]], 1)
    knot_count = choose_knot_count(context.metadata)
    sample = features[:: 1 + len(features) // _MAX_KNOT_SAMPLE_SIZE]
    input_layer = InputLayer(
        dense_indices=dense_indices.astype(np.int32),
        source_indices=np.array([*numeric_indices, *level_counts], dtype=np.int32),
        offsets=np.cumsum(
            [len(numeric_indices) * (knot_count + 1), *(level_count + 1 for level_count in level_counts.values())],
            dtype=np.int32,
        ),
        knots=np.array(
            [_compute_knots(sample[:, index], knot_count) for index in numeric_indices], dtype=np.float32
        ).reshape(-1, knot_count),
        embedding_size=params["embedding"],
        scales=(ramp_counts[dense_indices] ** -0.5).astype(np.float32),
        center=np.zeros(len(dense_indices), dtype=np.float32),
    )
    batch = input_layer.build_batch(features, transforms[params["inputs"]])
    center = batch.dense_features.mean(axis=0)
    batch.dense_features[:] -= center
    return replace(input_layer, center=center), batch


def choose_knot_count(metadata: DatasetMetadata) -> int:
    """Return the number of knots per numeric feature, which increases with the row count."""
    return 32 if metadata.row_count < 2000 else 64 if metadata.row_count < 8000 else 128


def _compute_knots(values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return quantiles weighted by the square root of each value's frequency, so a frequent value has few knots."""
    trimmed_values = np.sort(values[~np.isnan(values)])[1:-1].astype(np.float64)
    # Group means that exclude the minimum and the maximum disclose no single row's value.
    group_means = (
        trimmed_values[: len(trimmed_values) // MIN_GROUP_SIZE * MIN_GROUP_SIZE]
        .reshape(-1, MIN_GROUP_SIZE)
        .mean(axis=1)
    )
    if not len(group_means):
        return np.zeros(knot_count)
    unique_means, counts = np.unique(group_means, return_counts=True)
    ranks = np.cumsum(np.sqrt(counts)) - np.sqrt(counts) / 2
    return np.interp(np.linspace(ranks[0], ranks[-1], knot_count), ranks, unique_means)


@dataclass(frozen=True)
class EmbeddingWeights:
    """The trainable parameters from which the embedding tables are computed."""

    # (networks, basis functions, numeric features × embedding_size); the last basis function indicates a missing value
    cosine_coefficients: np.ndarray
    log_gains: np.ndarray  # (networks, octaves, numeric features)
    level_vectors: np.ndarray  # (networks, levels of all categorical features, embedding_size)


class EmbeddingTableBuilder:
    """The forward and backward passes between `EmbeddingWeights` and the embedding tables."""

    def __init__(
        self, input_layer: InputLayer, *, smoothness: float, gain_penalty: float, level_penalty: float
    ) -> None:
        self._input_layer = input_layer
        self._gain_penalty = np.float32(gain_penalty)
        self._level_penalty = np.float32(level_penalty)
        knot_count = input_layer.knots.shape[1]
        frequencies = np.arange(1, knot_count // 2 + 1)
        amplitudes = (1 + np.square(frequencies / 2)) ** (-smoothness / 2)
        amplitudes /= np.sqrt(np.square(amplitudes).sum() / 2)
        self._basis = np.zeros((knot_count + 1, len(frequencies) + 1), dtype=np.float32)
        self._basis[:-1, :-1] = np.cos(np.pi * np.outer(np.linspace(0, 1, knot_count), frequencies)) * amplitudes
        self._basis[-1, -1] = 1
        self._octaves = np.append(np.log2(np.maximum(frequencies, 2) - 0.5), 0).astype(np.intp)

    def get_weight_shapes(self) -> list[tuple[int, int]]:
        """Return the shape of each field of `EmbeddingWeights`, without the network axis."""
        layer = self._input_layer
        return [
            (len(self._octaves), len(layer.knots) * layer.embedding_size),
            (int(self._octaves.max()) + 1, len(layer.knots)),
            (layer.offsets[-1] - layer.offsets[0], layer.embedding_size),
        ]

    def build_tables(self, weights: EmbeddingWeights) -> np.ndarray:
        """Return the embedding tables, of shape (networks, table rows, embedding_size)."""
        knot_vectors = self._basis @ _apply_gains(weights.cosine_coefficients, weights.log_gains, self._octaves)
        return np.concatenate(
            [
                knot_vectors.reshape(len(knot_vectors), self._input_layer.offsets[0], self._input_layer.embedding_size),
                weights.level_vectors,
            ],
            axis=1,
        )

    def compute_gradients(
        self, weights: EmbeddingWeights, batch: NetworkBatch, deltas: np.ndarray, out: EmbeddingWeights
    ) -> None:
        """Write the gradient with respect to `weights`, including the penalties, to `out`.

        `deltas` is the gradient with respect to the embeddings, of shape (networks, rows, features × embedding_size).
        """
        layer = self._input_layer
        table_gradients = np.zeros((len(deltas), layer.offsets[-1], layer.embedding_size), dtype=np.float32)
        _scatter_deltas(deltas, len(layer.knots), batch.embedding_indices, batch.interpolation_weights, table_gradients)
        out.level_vectors[:] = table_gradients[:, layer.offsets[0] :] + self._level_penalty * weights.level_vectors
        knot_gradients = table_gradients[:, : layer.offsets[0]].reshape(
            len(deltas), len(self._basis), weights.cosine_coefficients.shape[2]
        )
        out.cosine_coefficients[:] = _apply_gains(self._basis.T @ knot_gradients, weights.log_gains, self._octaves)
        np.multiply(np.exp(weights.log_gains), self._gain_penalty, out=out.log_gains)
        _accumulate_gain_gradients(out.cosine_coefficients, weights.cosine_coefficients, self._octaves, out.log_gains)


@kernel
def _apply_gains(coefficients: np.ndarray, log_gains: np.ndarray, octaves: np.ndarray) -> np.ndarray:
    out = np.empty_like(coefficients)
    embedding_size = coefficients.shape[2] // max(log_gains.shape[2], 1)
    gains = np.empty((log_gains.shape[1], coefficients.shape[2]), dtype=np.float32)
    for network in range(len(coefficients)):
        for octave in range(log_gains.shape[1]):
            for feature in range(log_gains.shape[2]):
                gains[octave, feature * embedding_size : (feature + 1) * embedding_size] = np.exp(
                    log_gains[network, octave, feature]
                )
        for frequency in range(coefficients.shape[1]):
            octave_gains = gains[octaves[frequency]]
            for column in range(coefficients.shape[2]):
                out[network, frequency, column] = coefficients[network, frequency, column] * octave_gains[column]
    return out


@kernel
def _accumulate_gain_gradients(
    gradients: np.ndarray, coefficients: np.ndarray, octaves: np.ndarray, out: np.ndarray
) -> None:
    embedding_size = coefficients.shape[2] // max(out.shape[2], 1)
    for network in range(len(coefficients)):
        sums = np.zeros((out.shape[1], coefficients.shape[2]), dtype=np.float32)
        for frequency in range(coefficients.shape[1]):
            octave_sums = sums[octaves[frequency]]
            for column in range(coefficients.shape[2]):
                octave_sums[column] += gradients[network, frequency, column] * coefficients[network, frequency, column]
        for octave in range(out.shape[1]):
            for column in range(coefficients.shape[2]):
                out[network, octave, column // embedding_size] += sums[octave, column]


@kernel
def _scatter_deltas(
    deltas: np.ndarray,
    numeric_count: int,
    embedding_indices: np.ndarray,
    interpolation_weights: np.ndarray,
    out: np.ndarray,
) -> None:
    embedding_size = out.shape[2]
    for network in range(len(out)):
        table_gradients = out[network]
        for row in range(embedding_indices.shape[1]):
            for feature in range(embedding_indices.shape[2]):
                lower_index = np.uintp(embedding_indices[network, row, feature])
                upper_weight = interpolation_weights[network, row, feature]
                upper_index = lower_index + np.uintp(numeric_count * (upper_weight > 0))
                offset = np.uintp(feature * embedding_size)
                for dimension in range(np.uintp(embedding_size)):
                    delta = deltas[network, row, offset + dimension]
                    table_gradients[lower_index, dimension] += delta - upper_weight * delta
                    table_gradients[upper_index, dimension] += upper_weight * delta
