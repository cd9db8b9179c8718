"""The `mlp` family. Its errors are the least correlated with the trees', so it improves their ensemble the most."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from voting_mlflow.families.base import (
    DEFERRED_PRIORITY,
    DatasetMetadata,
    EarlyStopping,
    FitContext,
    FitOutput,
    ModelFamily,
    ParamRange,
    Params,
    ParamSpace,
    ResourceIncrease,
)
from voting_mlflow.families.clock import read_fit_clock
from voting_mlflow.families.neural.embeddings import InputLayer, fit_input_layer
from voting_mlflow.families.neural.optimization import NetworkObjective
from voting_mlflow.families.neural.trainer import (
    NetworkTrainer,
    NetworkTrainingPlan,
    count_embedded_features,
    plan_network_training,
)
from voting_mlflow.metrics.losses import ALL_LOSSES

_MAX_VALIDATION_ROW_COUNT = 6000
_WARMUP_STEP_COUNT = 20
_VALIDATIONS_PER_FIT = 16
_WIDTHS = (64, 96, 128, 192, 256, 384, 512)
_NETWORK_COUNTS = (1, 2, 3, 4, 6, 8)
_MAX_TOTAL_EMBEDDING_SIZE = 200
_SUFFICIENT_EPOCH_COUNT = 18
_MAX_LEARNING_RATE = 2.5e-2
_TARGET_BIN_COUNT = 32
# Prediction latency is proportional to the weight count, so only a large budget allows many networks.
_MAX_WEIGHTS_PER_BUDGET_SECOND = 50_000
_MAX_WEIGHT_COUNT = 350_000
_DEFAULT_BUDGET_SECONDS = 1.0

# For high-frequency effects of single features, such as the hour or the latitude.
_HIGH_FREQUENCY_PARAMS: Params = {
    **{"inputs": "squashed", "embedding": 8, "smoothness": 1.3, "bins": 0, "width": 128, "depth": 3, "networks": 1},
    **{"epochs": 80, "learning_rate": 2e-2, "column_rate": 3.0},
    **{"dropout": 0.05, "input_dropout": 0.0, "weight_decay": 0.05},
}
# For smooth interactions between continuous features.
_SMOOTH_PARAMS = {
    **_HIGH_FREQUENCY_PARAMS,
    **{"embedding": 2, "smoothness": 3.0, "epochs": 35, "learning_rate": 1e-2, "weight_decay": 0.03},
}
# For many features or a noisy target.
_REGULARIZED_PARAMS = {
    **_SMOOTH_PARAMS,
    **{"inputs": "standard", "width": 256, "depth": 2, "dropout": 0.2, "input_dropout": 0.08},
    **{"smoothness": 2.5, "weight_decay": 0.05, "column_rate": 1.0},
}
# For many rows of many correlated features.
_CORRELATED_FEATURE_PARAMS = {
    **_REGULARIZED_PARAMS,
    **{"dropout": 0.1, "input_dropout": 0.2, "weight_decay": 0.02, "learning_rate": 1.5e-2},
}
# For high-cardinality categorical features, which overfit within a few epochs.
_HIGH_CARDINALITY_PARAMS = _SMOOTH_PARAMS | {
    "embedding": 16,
    "depth": 2,
    "epochs": 6,
    "dropout": 0.1,
    "column_rate": 0.5,
}


class MLPFamily(ModelFamily):
    """An average of multilayer perceptrons with embeddings of numeric and categorical features."""

    libraries = ("scipy.linalg",)
    is_iterative = True
    supported_losses = ALL_LOSSES
    seed_averaging_gain = 1.0
    row_dependent_params = ("batch_size",)
    round_count_exponent = 0.7
    max_row_count = 1_000_000  # the input matrix is wide, and a fit has time for only a few epochs of this size
    matrix_size_factor = 6
    default_params: ClassVar[Params] = {"max_steps": 200_000, "batch_size": None, "optimizer": "soap"}
    export_tolerance = 1e-3

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        space: ParamSpace = {
            "inputs": ["squashed", "standard", "ranks", "ramps", *(["pairs"] if metadata.pair_count else [])],
            "width": _list_widths(metadata),
            "networks": list(_NETWORK_COUNTS),
            "depth": ParamRange(1, 4, log=False),
            "embedding": [0, 2, 4, 8, 16],
            "smoothness": ParamRange(0.8, 3.5, log=False),
            "epochs": ParamRange(3, 400),
            "learning_rate": ParamRange(2e-3, 3e-2),
            "dropout": ParamRange(0.0, 0.5, log=False),
            "input_dropout": ParamRange(0.0, 0.25, log=False),
            "weight_decay": ParamRange(3e-3, 0.5),
            "column_rate": ParamRange(0.0, 10.0, log=False),
        }
        return space if metadata.class_count else space | {"bins": [0, _TARGET_BIN_COUNT]}

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        is_large = metadata.row_count >= 8000
        has_many_levels = sum(level_count for _, level_count in metadata.level_counts) > 1000
        high_frequency_params = _HIGH_FREQUENCY_PARAMS | {
            "bins": _TARGET_BIN_COUNT * is_large,
            "epochs": 40 if is_large else 80 if metadata.row_count >= 2000 else 160,
        }
        smooth_params = _SMOOTH_PARAMS | {
            "inputs": "pairs" if metadata.pair_count else "squashed",
            "bins": _TARGET_BIN_COUNT,
        }
        entries: list[tuple[float, Params]] = [
            (2, _HIGH_CARDINALITY_PARAMS if has_many_levels else high_frequency_params),
            (5, smooth_params),
            (7, _REGULARIZED_PARAMS),
            (
                DEFERRED_PRIORITY,
                high_frequency_params | {"dropout": 0.12, "weight_decay": 0.1, "bins": _TARGET_BIN_COUNT},
            ),
            (DEFERRED_PRIORITY, smooth_params | {"inputs": "squashed", "embedding": 8, "depth": 4, "epochs": 100}),
            (
                DEFERRED_PRIORITY,
                _REGULARIZED_PARAMS
                | {"depth": 3, "dropout": 0.3, "input_dropout": 0.15, "embedding": 4, "epochs": 100},
            ),
        ]
        if is_large and metadata.feature_count >= 50 and not has_many_levels:
            entries[:3] = [(2, _CORRELATED_FEATURE_PARAMS), (5, high_frequency_params), (7, smooth_params)]
        return [
            (
                priority,
                {name: params[name] for name in self.get_search_space(metadata)}
                | {"width": min(params["width"], _list_widths(metadata)[-1])},
            )
            for priority, params in entries
        ]

    def scale_params_to_budget(self, metadata: DatasetMetadata, params: Params) -> Params:
        """Allocate the time in this order: sufficient epochs, the requested width, the other epochs, more networks."""
        if not metadata.has_time_budget:
            metadata = replace(metadata, fit_budget_seconds=max(_DEFAULT_BUDGET_SECONDS, metadata.row_count / 10_000))
        while (
            params["embedding"] > 2
            and params["embedding"] * count_embedded_features(metadata, params) > _MAX_TOTAL_EMBEDDING_SIZE
        ):
            params = params | {"embedding": params["embedding"] // 2}

        def build_plan(**overrides: int) -> NetworkTrainingPlan:
            return plan_network_training(metadata, self.default_params | params | overrides)

        feasible_widths = [
            width
            for width in _list_widths(metadata)
            if width <= params["width"]
            and build_plan(width=width).epoch_count >= 0.95 * min(params["epochs"], _SUFFICIENT_EPOCH_COUNT)
        ]
        params = params | {"width": max(feasible_widths, default=_WIDTHS[0]), "networks": 1}
        single_network_plan = build_plan()
        feasible_network_counts = [
            network_count
            for network_count in _NETWORK_COUNTS
            if metadata.has_time_budget
            and (plan := build_plan(networks=network_count)).step_count == single_network_plan.step_count
            and plan.weight_count
            <= min(_MAX_WEIGHTS_PER_BUDGET_SECOND * metadata.fit_budget_seconds, _MAX_WEIGHT_COUNT)
        ]
        epoch_count = min(params["epochs"], math.ceil(single_network_plan.epoch_count))
        # Fewer epochs than requested require a higher learning rate.
        increased_rate = round(
            min(params["learning_rate"] * (params["epochs"] / epoch_count) ** 0.7, _MAX_LEARNING_RATE), 4
        )
        return params | {
            "networks": max(feasible_network_counts, default=1),
            "epochs": epoch_count,
            "learning_rate": max(params["learning_rate"], increased_rate),
        }

    def scale_params_to_rung(self, metadata: DatasetMetadata, params: Params, increase: ResourceIncrease) -> Params:
        """Add epochs if the fit had not converged. The width increases little: more networks are as effective."""
        epoch_count = params["epochs"]
        if (
            increase.round_count
            > 0.7 * plan_network_training(increase.previous_metadata, self.default_params | params).step_count
        ):
            epoch_count = max(
                round(1.5 * epoch_count), min(round(increase.time_factor * epoch_count), 2 * _SUFFICIENT_EPOCH_COUNT)
            )
        return self.scale_params_to_budget(
            metadata,
            params
            | {
                "epochs": epoch_count,
                "width": max(params["width"], _WIDTHS[2]) * (1.5 if increase.time_factor > 4 else 1),
            },
        )

    def count_matrix_columns(self, metadata: DatasetMetadata, params: Params) -> int:
        """Embeddings replace the ramps."""
        return super().count_matrix_columns(metadata, {"inputs": "squashed"} if params.get("embedding") else params)

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        return plan_network_training(metadata, self.default_params | params).estimated_seconds

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        rng = np.random.default_rng(context.seed)
        plan = self._plan_fit(context, params)
        objective = NetworkObjective.from_context(context, params.get("bins", 0))
        input_layer, inputs = fit_input_layer(context, params)
        targets = objective.encode_targets(context.train)
        row_weights = context.train.weights.astype(np.float32)[:, None]
        trainer = NetworkTrainer(input_layer, objective, plan, params, rng)
        trainer.initialize_weights(objective.compute_initial_bias(targets, context.train.weights))
        compute_validation_loss = _build_validation_loss(context, params["inputs"], input_layer, trainer, objective)
        validation_interval = max(plan.step_count // _VALIDATIONS_PER_FIT, 10)
        early_stopping = EarlyStopping(4 * validation_interval)
        best_weights = trainer.averaged_weights.copy()
        schedule = zip(_iterate_progress(plan, context.deadline), _iterate_batch_indices(plan, rng), strict=False)
        for step, (progress, row_indices) in enumerate(schedule, 1):
            learning_rate = params["learning_rate"] * min(1, step / _WARMUP_STEP_COUNT) * (1.02 - progress)
            trainer.train_batch(inputs.take(row_indices), targets[row_indices], row_weights[row_indices], learning_rate)
            is_last_step = progress >= 1 or step == context.round_count
            if is_last_step or (context.valid and step % validation_interval == 0):
                if early_stopping.record_loss(step, compute_validation_loss()):
                    best_weights[:] = trainer.averaged_weights
                if is_last_step or early_stopping.should_stop(step):
                    break
        return FitOutput(
            trainer.export_predictor(best_weights),
            lambda batch: trainer.predict_scores(
                best_weights, input_layer.build_batch(batch.features, batch.transforms[params["inputs"]])
            ),
            "logits",
            early_stopping.best_round,
            derived_params={"batch_size": plan.batch_size},
        )

    def _plan_fit(self, context: FitContext, params: Params) -> NetworkTrainingPlan:
        """Return the plan for `context.train`. A refit scales the folds' schedule as `round_count` was scaled."""
        plan = plan_network_training(context.metadata, params)
        row_count = len(context.train)
        scaled_step_count = int(plan.step_count * (row_count / plan.row_count) ** self.round_count_exponent)
        return replace(
            plan,
            row_count=row_count,
            batch_size=min(plan.batch_size, row_count),
            step_count=max(scaled_step_count, context.round_count) if context.round_count else plan.step_count,
        )


def _build_validation_loss(
    context: FitContext,
    transform_name: str,
    input_layer: InputLayer,
    trainer: NetworkTrainer,
    objective: NetworkObjective,
) -> Callable[[], float]:
    """Return a function that computes the current validation loss, which is 0 without validation rows."""
    if not context.valid:
        return lambda: 0.0
    valid = context.valid.subsample_rows(_MAX_VALIDATION_ROW_COUNT, context.seed)
    inputs = input_layer.build_batch(
        valid.full_batch.features[valid.row_indices], valid.full_batch.transforms[transform_name]
    )
    targets = valid.encode_targets(context.metadata.class_count)
    return lambda: objective.compute_mean_loss(
        trainer.predict_scores(trainer.averaged_weights, inputs), targets, valid.weights
    )


def _list_widths(metadata: DatasetMetadata) -> list[int]:
    """Return the hidden layer widths to search. Wide layers do not improve accuracy on few rows."""
    return [width for width in _WIDTHS if width <= max(_WIDTHS[0], 3 * metadata.row_count**0.5)]


def _iterate_batch_indices(plan: NetworkTrainingPlan, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield row indices of shape (networks, batch_size) indefinitely, reshuffling after each epoch."""
    while True:
        permutations = np.array([rng.permutation(plan.row_count) for _ in range(plan.network_count)])
        for end in range(plan.batch_size, plan.row_count + 1, plan.batch_size):
            yield permutations[:, end - plan.batch_size : end]


def _iterate_progress(plan: NetworkTrainingPlan, deadline: float) -> Iterator[float]:
    """Yield each step's completed fraction of the schedule, by steps or by time, whichever is larger.

    On a slow machine, the learning rate therefore still decays before `deadline`.
    """
    start_time = read_fit_clock()
    for step in range(1, plan.step_count + 1):
        yield min(max(step / plan.step_count, (read_fit_clock() - start_time) / max(deadline - start_time, 1e-9)), 1.0)
