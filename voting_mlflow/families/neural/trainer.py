"""Training of several networks of one architecture on different batches: cost model, backpropagation and export."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from voting_mlflow.families.base import DatasetMetadata, Params
from voting_mlflow.families.neural.embeddings import (
    MAX_ONE_HOT_LEVEL_COUNT,
    EmbeddingTableBuilder,
    EmbeddingWeights,
    InputLayer,
    NetworkBatch,
    choose_knot_count,
)
from voting_mlflow.families.neural.optimization import AdamWOptimizer, NetworkObjective, SoapPreconditioner
from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.predictors.network import NetworkPredictor, compute_gate, interpolate_embeddings

_MIN_STEP_COUNT = 150
_SECONDS_PER_MULTIPLICATION = 2.5e-11
_STEP_OVERHEAD_SECONDS = 1.2e-4
_GAIN_PENALTY = 14.0  # relative to the loss of one row
_LEVEL_PENALTY = 10.0  # relative to the loss of one row
_GAIN_RATE_FACTOR = 3.0  # multiplies the learning rate
_LEVEL_RATE_FACTOR = 0.5
_COSINE_RATE_FACTORS = {5000: 0.15, 20_000: 0.6}  # by row count, because a high rate overfits few rows
_COSINE_INIT_STD = 0.7
_LEVEL_INIT_STD = 0.1
_LEVEL_DROPOUT_RATE = 0.2  # a dropped level is treated as unknown, which trains the embedding of unknown levels
_PREDICTION_BATCH_SIZE = 512


@dataclass(frozen=True, kw_only=True)
class NetworkTrainingPlan:
    """The size and the estimated cost of one fit."""

    row_count: int
    batch_size: int
    network_count: int
    step_count: int
    estimated_seconds: float
    weight_count: int  # in the hidden layers of all networks

    @property
    def epoch_count(self) -> float:
        return self.step_count * self.batch_size / self.row_count


def plan_network_training(metadata: DatasetMetadata, params: Params) -> NetworkTrainingPlan:
    """Return a plan for the requested epochs, or for as many as `metadata.fit_budget_seconds` allows.

    Durations are computed from operation counts and never measured, so a seed determines the model.
    """
    batch_size = min(
        metadata.row_count,
        params["batch_size"] or (128 if metadata.row_count < 5000 else 256 if metadata.row_count < 20_000 else 512),
    )
    requested_step_count = min(
        max(int(params["epochs"] * metadata.row_count / batch_size), _MIN_STEP_COUNT), params["max_steps"]
    )
    layer_sizes = [count_input_features(metadata, params), *[params["width"]] * params["depth"]]
    step_seconds = _STEP_OVERHEAD_SECONDS + params["networks"] * _estimate_step_seconds(
        metadata, params, layer_sizes, batch_size
    )
    step_count = int(min(requested_step_count, max(metadata.fit_budget_seconds / step_seconds, _MIN_STEP_COUNT)))
    return NetworkTrainingPlan(
        row_count=metadata.row_count,
        batch_size=batch_size,
        network_count=params["networks"],
        step_count=step_count,
        estimated_seconds=0.01 + step_count * step_seconds,
        weight_count=params["networks"] * sum(layer_sizes[:-1]) * params["width"],
    )


def is_preconditioned(input_count: int, batch_size: int, params: Params) -> bool:
    """Return whether a layer uses SOAP. With many inputs, rotating its gradients costs more than computing them."""
    return params["optimizer"] == "soap" and input_count <= max(params["width"], batch_size)


def count_embedded_features(metadata: DatasetMetadata, params: Params) -> int:
    """Return an upper bound on the number of embedded features. It includes binary ones, which are not embedded."""
    one_hot_count = sum(level_count <= MAX_ONE_HOT_LEVEL_COUNT for _, level_count in metadata.level_counts)
    return metadata.feature_count - one_hot_count + metadata.pair_count * (params["inputs"] == "pairs")


def count_input_features(metadata: DatasetMetadata, params: Params) -> int:
    """Return the estimated input size of the first hidden layer."""
    if not params["embedding"]:
        return metadata.transform_feature_counts[params["inputs"]]
    indicator_count = sum(
        level_count for _, level_count in metadata.level_counts if level_count <= MAX_ONE_HOT_LEVEL_COUNT
    )
    return indicator_count + count_embedded_features(metadata, params) * (1 + params["embedding"])


def _estimate_step_seconds(metadata: DatasetMetadata, params: Params, layer_sizes: list[int], batch_size: int) -> float:
    """Return the duration of one step of one network. Memory passes are counted as equivalent multiplications."""
    total_embedding_size = count_embedded_features(metadata, params) * params["embedding"]
    output_count = max(metadata.output_count, params.get("bins", 0))
    weight_count = (sum(layer_sizes[:-1]) + output_count) * params["width"]
    embedded_level_count = sum(
        level_count for _, level_count in metadata.level_counts if level_count > MAX_ONE_HOT_LEVEL_COUNT
    )
    knot_count = choose_knot_count(metadata)
    return _SECONDS_PER_MULTIPLICATION * (
        weight_count * (3 * batch_size + 80)
        + batch_size * (70 * sum(layer_sizes) + 200 * output_count + 100 * total_embedding_size)
        + sum(
            size**2 * (2.5 * params["width"] + size / 4)
            for size in layer_sizes[:-1]
            if is_preconditioned(size, batch_size, params)
        )
        + total_embedding_size * knot_count * (knot_count + 80)
        + 100 * embedded_level_count * params["embedding"]
    )


@dataclass(frozen=True)
class _WeightViews:
    """Views into one flat array. The first axis of each is the network."""

    embeddings: EmbeddingWeights
    input_scales: np.ndarray  # (networks, 1, inputs)
    biases: list[np.ndarray]  # (networks, 1, units) for each layer
    layers: list[np.ndarray]  # (networks, inputs, units) for each layer


class _DropoutSampler:
    """Returns random slices of one precomputed mask, since drawing a new mask costs as much as a matrix product."""

    def __init__(self, rate: float, shape: tuple[int, int, int], rng: np.random.Generator) -> None:
        self._shape = shape
        self._size = int(np.prod(shape))
        self._rng = rng
        self._buffer = (rng.random(3 * self._size, dtype=np.float32) >= rate) / np.float32(1 - rate)

    def sample_mask(self) -> np.ndarray:
        start = int(self._rng.random() * 2 * self._size)
        return self._buffer[start : start + self._size].reshape(self._shape)


class NetworkTrainer:
    """The weights and the optimizer state of `plan.network_count` networks, which are updated together."""

    def __init__(
        self,
        input_layer: InputLayer,
        objective: NetworkObjective,
        plan: NetworkTrainingPlan,
        params: Params,
        rng: np.random.Generator,
    ) -> None:
        self._input_layer = input_layer
        self._objective = objective
        self._params = params
        self._rng = rng
        self._table_builder = EmbeddingTableBuilder(
            input_layer,
            smoothness=params["smoothness"],
            gain_penalty=_GAIN_PENALTY / plan.row_count,
            level_penalty=_LEVEL_PENALTY / plan.row_count,
        )
        self._cosine_rate_factor = np.interp(
            plan.row_count, list(_COSINE_RATE_FACTORS), list(_COSINE_RATE_FACTORS.values())
        )
        layer_sizes = [input_layer.feature_count, *[params["width"]] * params["depth"], objective.output_count]
        self._shapes = [
            (plan.network_count, *shape)
            for shape in (
                *self._table_builder.get_weight_shapes(),
                *((1, size) for size in layer_sizes),
                *pairwise(layer_sizes),
            )
        ]
        self._optimizer = AdamWOptimizer(sum(map(np.prod, self._shapes)))
        self._weights = self._build_views(self._optimizer.weights)
        self._gradients = self._build_views(self._optimizer.gradients)
        self._preconditioners = [
            SoapPreconditioner(gradients, first_moments)
            for gradients, first_moments in zip(
                self._gradients.layers[:-1], self._build_views(self._optimizer.first_moments).layers, strict=False
            )
            if is_preconditioned(gradients.shape[1], plan.batch_size, params)
        ]
        batch_shape = (plan.network_count, plan.batch_size)
        self._dropout = _DropoutSampler(params["dropout"], (*batch_shape, params["width"]), rng)
        self._input_dropout = _DropoutSampler(params["input_dropout"], (*batch_shape, input_layer.feature_count), rng)
        self._activation_derivatives = np.empty((params["depth"], *batch_shape, params["width"]), dtype=np.float32)
        self._ones = np.ones((1, plan.batch_size), dtype=np.float32)

    @property
    def averaged_weights(self) -> np.ndarray:
        """The flat moving average of the weights, which is validated and exported."""
        return self._optimizer.averaged_weights

    def initialize_weights(self, output_bias: np.ndarray) -> None:
        """Draw random weights whose scores are close to `output_bias`, and set the learning rate factors."""
        weights = self._weights
        coefficients = weights.embeddings.cosine_coefficients
        level_vectors = weights.embeddings.level_vectors
        weights.input_scales[:] = 1
        weights.input_scales[:, :, : len(self._input_layer.scales)] = self._input_layer.scales
        coefficients[:] = _COSINE_INIT_STD * self._rng.standard_normal(coefficients.shape, dtype=np.float32)
        coefficients[:, -1] = 0  # the embedding of a missing value, which may not occur in the training rows
        level_vectors[:] = _LEVEL_INIT_STD * self._rng.standard_normal(level_vectors.shape, dtype=np.float32)
        for layer in weights.layers:
            layer[:] = self._rng.standard_normal(layer.shape, dtype=np.float32) / np.sqrt(layer.shape[1])
        weights.layers[-1] *= 0.1
        weights.biases[-1][:] = output_bias
        self.averaged_weights[:] = self._optimizer.weights
        rate_factors = self._build_views(self._optimizer.learning_rate_factors)
        rate_factors.input_scales[:] = self._params["column_rate"] * weights.input_scales
        rate_factors.embeddings.cosine_coefficients[:] = self._cosine_rate_factor
        rate_factors.embeddings.log_gains[:] = _GAIN_RATE_FACTOR
        rate_factors.embeddings.level_vectors[:] = _LEVEL_RATE_FACTOR

    def train_batch(
        self, batch: NetworkBatch, targets: np.ndarray, row_weights: np.ndarray, learning_rate: float
    ) -> None:
        """Run one optimizer step. The first two axes of all arrays are (networks, batch_size)."""
        weights = self._weights
        batch = self._apply_level_dropout(batch)
        inputs = self._embed_inputs(self._table_builder.build_tables(weights.embeddings), batch)
        if (input_mask := self._input_dropout.sample_mask() if self._params["input_dropout"] else None) is not None:
            inputs *= input_mask
        activations = [inputs * weights.input_scales]
        for layer, bias, derivatives in zip(weights.layers, weights.biases, self._activation_derivatives, strict=False):
            activations.append(activations[-1] @ layer)
            _apply_activation_with_dropout(activations[-1], bias, self._dropout.sample_mask(), derivatives)
        scores = activations[-1] @ weights.layers[-1] + weights.biases[-1]
        deltas = self._objective.compute_gradient(scores, targets) * (row_weights / np.float32(scores.shape[1]))
        deltas = self._backpropagate_deltas([inputs, *activations[1:]], deltas)
        if len(self._input_layer.source_indices):
            embedded_columns = slice(len(self._input_layer.dense_indices), None)
            deltas = deltas @ (weights.layers[0][:, embedded_columns] * weights.input_scales.mT[:, embedded_columns]).mT
            if input_mask is not None:
                deltas *= input_mask[:, :, embedded_columns]
            self._table_builder.compute_gradients(weights.embeddings, batch, deltas, self._gradients.embeddings)
        self._optimizer.update_weights(
            self._preconditioners, learning_rate=learning_rate, weight_decay=self._params["weight_decay"]
        )

    def predict_scores(self, flat_weights: np.ndarray, batch: NetworkBatch) -> np.ndarray:
        """Return the mean raw scores of the networks with `flat_weights`, of shape (rows, outputs)."""
        weights = self._build_views(flat_weights)
        tables = self._table_builder.build_tables(weights.embeddings)
        score_chunks = []
        for start in range(0, len(batch.dense_features), _PREDICTION_BATCH_SIZE):
            row_indices = np.tile(
                np.arange(start, min(start + _PREDICTION_BATCH_SIZE, len(batch.dense_features))), (len(tables), 1)
            )
            activations = self._embed_inputs(tables, batch.take(row_indices)) * weights.input_scales
            for layer, bias in zip(weights.layers[:-1], weights.biases, strict=False):
                activations = activations @ layer
                _apply_activation(activations, bias)
            score_chunks.append(
                self._objective.decode_scores(activations @ weights.layers[-1] + weights.biases[-1]).mean(axis=0)
            )
        return np.concatenate(score_chunks)

    def export_predictor(self, flat_weights: np.ndarray) -> NetworkPredictor:
        """Return the predictor for `flat_weights`, with the input scaling and centering merged into the first layer."""
        weights = self._build_views(flat_weights.copy())
        weights.layers[0] *= weights.input_scales.mT
        weights.biases[0] -= self._input_layer.center[None] @ weights.layers[0][:, : len(self._input_layer.center)]
        if (bins := self._objective.bins) is not None:
            weights.layers.append(np.tile(bins.values[:, None], (len(weights.input_scales), 1, 1)))
            weights.biases.append(np.zeros((1, 1, 1), dtype=np.float32))
        *hidden_layers, output_layer = weights.layers
        return NetworkPredictor(
            tuple(layer.copy() for layer in hidden_layers),
            tuple(bias[:, 0].copy() for bias in weights.biases[:-1]),
            np.ascontiguousarray(output_layer.mT / np.float32(len(output_layer))),
            weights.biases[-1].mean(axis=(0, 1), dtype=np.float64),
            self._params["inputs"],
            self._input_layer.export_embeddings(self._table_builder.build_tables(weights.embeddings)),
            ends_in_softmax=bins is not None,
        )

    def _build_views(self, flat_array: np.ndarray) -> _WeightViews:
        segments = np.split(flat_array, np.cumsum([np.prod(shape) for shape in self._shapes])[:-1])
        coefficients, log_gains, level_vectors, input_scales, *layer_arrays = map(
            np.reshape, segments, self._shapes, strict=False
        )
        return _WeightViews(
            EmbeddingWeights(coefficients, log_gains, level_vectors),
            input_scales,
            biases=layer_arrays[: len(layer_arrays) // 2],
            layers=layer_arrays[len(layer_arrays) // 2 :],
        )

    def _apply_level_dropout(self, batch: NetworkBatch) -> NetworkBatch:
        if not len(unknown_level_indices := self._input_layer.offsets[:-1]):
            return batch
        embedding_indices = batch.embedding_indices.copy()
        level_indices = embedding_indices[:, :, len(self._input_layer.knots) :]
        is_dropped = self._rng.random(level_indices.shape, dtype=np.float32) < _LEVEL_DROPOUT_RATE
        np.copyto(level_indices, unknown_level_indices, where=is_dropped)
        return NetworkBatch(batch.dense_features, embedding_indices, batch.interpolation_weights)

    def _embed_inputs(self, tables: np.ndarray, batch: NetworkBatch) -> np.ndarray:
        """Return the dense features followed by the embeddings, of shape (networks, rows, inputs)."""
        inputs = np.empty((*batch.dense_features.shape[:2], self._input_layer.feature_count), dtype=np.float32)
        inputs[:, :, : batch.dense_features.shape[2]] = batch.dense_features
        for table, embedding_indices, interpolation_weights, network_inputs in zip(
            tables, batch.embedding_indices, batch.interpolation_weights, inputs, strict=True
        ):
            interpolate_embeddings(
                table, len(self._input_layer.knots), embedding_indices, interpolation_weights, network_inputs
            )
        return inputs

    def _backpropagate_deltas(self, activations: list[np.ndarray], deltas: np.ndarray) -> np.ndarray:
        """Store every layer's gradients, and return the first layer's deltas. `activations[0]` must be unscaled."""
        gradients = self._gradients
        for index, layer in reversed(list(enumerate(self._weights.layers))):
            np.matmul(activations[index].mT, deltas, out=gradients.layers[index])
            np.matmul(self._ones, deltas, out=gradients.biases[index])
            if index:  # NumPy's matrix product is slow for one column
                deltas = (np.multiply if deltas.shape[2] == 1 else np.matmul)(deltas, layer.mT)
                deltas *= self._activation_derivatives[index - 1]
        np.einsum("nij,nij->ni", gradients.layers[0], self._weights.layers[0], out=gradients.input_scales[:, 0])
        gradients.layers[0] *= self._weights.input_scales.mT
        return deltas


@kernel
def _apply_activation_with_dropout(
    activations: np.ndarray, bias: np.ndarray, masks: np.ndarray, derivatives: np.ndarray
) -> None:
    for network in range(activations.shape[0]):
        for row in range(activations.shape[1]):
            for unit in range(activations.shape[2]):
                z = activations[network, row, unit] + bias[network, 0, unit]
                mask = masks[network, row, unit]
                gate = compute_gate(z)
                centered_gate = np.float32(2) * gate - np.float32(1)
                activations[network, row, unit] = z * gate * mask
                derivatives[network, row, unit] = mask * (
                    gate + np.float32(0.5) * centered_gate * (np.float32(1) - centered_gate * centered_gate)
                )


@kernel
def _apply_activation(activations: np.ndarray, bias: np.ndarray) -> None:
    for network in range(activations.shape[0]):
        for row in range(activations.shape[1]):
            for unit in range(activations.shape[2]):
                z = activations[network, row, unit] + bias[network, 0, unit]
                activations[network, row, unit] = z * compute_gate(z)
