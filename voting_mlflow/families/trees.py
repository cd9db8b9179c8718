"""The code that the tree families share: input features, the export through Treelite, and boosting schedules."""

import hashlib
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from voting_mlflow.families.base import (
    DatasetMetadata,
    DataSubset,
    FitContext,
    ModelFamily,
    Params,
    ResourceIncrease,
    resolve_class_weights,
)
from voting_mlflow.runtime.features.transforms import IDENTITY_TRANSFORM, TargetEncodings
from voting_mlflow.runtime.predictors.trees import (
    MAX_NATIVE_LEVEL_COUNT,
    MISSING_LEFT,
    MISSING_RIGHT,
    SPLIT_DTYPE,
    TreePredictor,
)

_PRIOR_WEIGHT = 10.0  # in rows; shrinks the target mean of a level toward the global mean
_INNER_FOLD_COUNT = 5
_MAX_ENCODING_COUNT = 120
_TREELITE_CATEGORICAL_NODE = 2
_TREELITE_LESS_THAN = 2
_RATE_REDUCTION_BUDGET_SECONDS = 5.0  # a larger budget for one fit lowers the learning rate
_MIN_RUNG_LEARNING_RATE = 0.015
_AUXILIARY_ROUND_COUNT = 30


@dataclass(frozen=True)
class TreeFeatures:
    """The input columns of a tree library: the selected features, followed by their target encodings."""

    encodings: TargetEncodings
    feature_indices: np.ndarray  # (columns,) the index of each column in the runtime's feature matrix
    categorical_indices: list[int]  # the columns that the library treats as categorical
    target_means: np.ndarray  # (training rows, encodings); cross-fitted for high-cardinality features

    def build_training_matrix(self, context: FitContext) -> np.ndarray:
        """Return the columns for the training rows, with `target_means` as the encodings: (rows, columns)."""
        unencoded_indices = self.feature_indices[self.feature_indices < self.encodings.feature_count]
        return np.hstack(
            [context.train.full_batch.features[np.ix_(context.train.row_indices, unencoded_indices)], self.target_means]
        )

    def build_validation_matrix(self, valid: DataSubset) -> np.ndarray:
        """Return the columns for the validation rows, encoded as in serving: (rows, columns)."""
        return self.transform(valid.get_matrix(IDENTITY_TRANSFORM))

    def get_monotone_constraints(self, context: FitContext) -> list[int]:
        """Return the direction, -1, 0 or 1, for each column that the library receives."""
        return [context.metadata.monotone.get(feature_index, 0) for feature_index in self.feature_indices.tolist()]

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Convert `features` of shape (rows, features) to the library's input, of shape (rows, columns)."""
        return np.ascontiguousarray(self.encodings.build_feature_major_matrix(features)[self.feature_indices].T)


def build_tree_features(context: FitContext, native_categories: bool, include_pairs: bool = False) -> TreeFeatures:
    """Return the input columns for `context.train`, reusing the target encodings in `context.cache`.

    With `native_categories`, features of at most `MAX_NATIVE_LEVEL_COUNT` levels are not target-encoded.
    """
    # Subsampling, target transforms and recency weights make one fold's training data differ between trials.
    digest = hashlib.sha256()
    for array in (context.train.row_indices, context.train.y, context.train.weights):
        digest.update(np.ascontiguousarray(array).data)
    cache_key = ("tree_features", native_categories, digest.digest())
    if cache_key not in context.cache:
        context.cache[cache_key] = _fit_tree_features(context, native_categories)
    features: TreeFeatures = context.cache[cache_key]
    pair_indices = features.feature_indices - context.metadata.feature_count
    keep_mask = include_pairs | (pair_indices < 0) | (pair_indices >= context.metadata.pair_count)
    return replace(
        features,
        feature_indices=features.feature_indices[keep_mask],
        categorical_indices=(np.cumsum(keep_mask) - 1)[features.categorical_indices].tolist(),
    )


def _fit_tree_features(context: FitContext, native_categories: bool) -> TreeFeatures:
    metadata = context.metadata
    train = context.train
    encoded_features = [
        (feature_index, level_count)
        for feature_index, level_count in metadata.level_counts
        if level_count > (MAX_NATIVE_LEVEL_COUNT if native_categories else 2)
    ]
    targets = train.encode_targets(metadata.class_count)
    max_output_count = min(8, max(1, _MAX_ENCODING_COUNT // max(len(encoded_features), 1)))
    output_indices = np.argsort(-targets.sum(axis=0), kind="stable")[:max_output_count]  # the most frequent classes
    partitions = (
        np.random.default_rng(len(train)).permutation(len(train)) % _INNER_FOLD_COUNT
        if context.partitions is None
        else context.partitions[train.row_indices]
    )
    partition_count = partitions.max() + 1

    def sum_other_partitions(totals: np.ndarray) -> np.ndarray:
        """Return for each partition the sum over the others or, on time-ordered data, over the preceding ones."""
        return (totals.cumsum(axis=0) if metadata.is_time_ordered else totals.sum(axis=0)) - totals

    lookup_tables = []
    target_means = []
    for feature_index, level_count in encoded_features:
        level_indices = np.nan_to_num(train.full_batch.features[train.row_indices, feature_index] + 1).astype(np.intp)
        bin_indices = partitions * (level_count + 1) + level_indices
        weights = np.bincount(bin_indices, train.weights, partition_count * (level_count + 1)).reshape(
            partition_count, -1
        )
        for output_index in output_indices:
            centered_targets = targets[:, output_index] - np.average(targets[:, output_index], weights=train.weights)
            sums = np.bincount(bin_indices, train.weights * centered_targets, weights.size).reshape(weights.shape)
            lookup_tables.append((feature_index, sums.sum(axis=0) / (weights.sum(axis=0) + _PRIOR_WEIGHT)))
            if level_count <= MAX_NATIVE_LEVEL_COUNT:
                # A tree can isolate each of so few levels anyway, so cross-fitting would only add noise.
                target_means.append(lookup_tables[-1][1][level_indices].astype(np.float32))
            else:
                cross_fitted_means = sum_other_partitions(sums) / (sum_other_partitions(weights) + _PRIOR_WEIGHT)
                target_means.append(cross_fitted_means[partitions, level_indices].astype(np.float32))
    # A high-cardinality feature remains an input: its code is the level's frequency rank, which is informative.
    replaced_indices = [
        feature_index
        for feature_index, level_count in encoded_features
        if level_count <= MAX_NATIVE_LEVEL_COUNT and len(output_indices) == metadata.output_count
    ]
    feature_count = metadata.feature_count + metadata.pair_count
    feature_indices = np.setdiff1d(np.arange(feature_count + len(lookup_tables)), replaced_indices).astype(np.int32)
    native_indices = [
        feature_index
        for feature_index, level_count in metadata.level_counts
        if native_categories and 2 < level_count <= MAX_NATIVE_LEVEL_COUNT
    ]
    return TreeFeatures(
        TargetEncodings.from_tables(feature_count, lookup_tables),
        feature_indices,
        np.searchsorted(feature_indices, native_indices).tolist(),
        np.array(target_means, dtype=np.float32).reshape(len(target_means), len(train)).T,
    )


def export_trees(model: Any, features: TreeFeatures, output_count: int) -> TreePredictor:
    """Convert a `treelite.Model` to a runtime predictor. A binary forest keeps only the positive class's output."""
    header = model.get_header_accessor()
    trees = [model.get_tree_accessor(tree_index) for tree_index in range(model.num_tree)]

    def concatenate_field(name: str) -> np.ndarray:
        return np.concatenate([tree.get_field(name) for tree in trees])

    node_counts = np.array([len(tree.get_field("cleft")) for tree in trees])
    left_children = concatenate_field("cleft")
    tree_indices = np.repeat(np.arange(len(trees)), node_counts)
    is_split = left_children >= 0
    offsets = np.concatenate([[0], np.cumsum(node_counts // 2)]).astype(np.int32)
    # Within a tree, a split is identified by its index, and a leaf by the bitwise complement of its index.
    node_ids = np.where(
        is_split,
        np.cumsum(is_split) - 1 - offsets[tree_indices],
        ~(np.cumsum(~is_split) - 1 - offsets[tree_indices] - tree_indices),
    )
    root_indices = (np.cumsum(node_counts) - node_counts)[tree_indices[is_split]]

    splits = np.zeros(offsets[-1], dtype=SPLIT_DTYPE)
    splits["column"] = features.feature_indices[concatenate_field("split_index")[is_split]]
    splits["left"] = node_ids[root_indices + left_children[is_split]]
    splits["right"] = node_ids[root_indices + concatenate_field("cright")[is_split]]
    splits["rule"] = np.where(concatenate_field("default_left")[is_split], MISSING_LEFT, MISSING_RIGHT)
    splits["value"] = _round_down_thresholds(
        concatenate_field("threshold")[is_split],
        is_strict=bool((concatenate_field("cmp")[is_split] == _TREELITE_LESS_THAN).any()),
    )
    if features.categorical_indices:
        is_categorical = concatenate_field("node_type")[is_split] == _TREELITE_CATEGORICAL_NODE
        # LightGBM lists the levels of the left child. Other levels and missing values go to the right child.
        level_counts = (concatenate_field("category_list_end") - concatenate_field("category_list_begin"))[is_split]
        bitmasks = np.bincount(
            np.repeat(np.arange(len(splits)), level_counts.astype(np.intp)),
            2.0 ** concatenate_field("category_list"),
            len(splits),
        )
        splits["rule"][is_categorical] = bitmasks[is_categorical]

    leaf_size = int(header.get_field("leaf_vector_shape")[1])
    leaf_values = (
        concatenate_field("leaf_vector").reshape(-1, leaf_size)
        if leaf_size > 1
        else concatenate_field("leaf_value")[~is_split, None]
    )
    leaf_values = leaf_values[:, -output_count:] / (len(trees) if header.get_field("average_tree_output")[0] else 1)
    return TreePredictor(
        splits,
        offsets,
        np.ascontiguousarray(leaf_values, dtype=np.float32),
        np.maximum(header.get_field("class_id"), 0).astype(np.int32),
        np.array(header.get_field("base_scores")[-output_count:], dtype=np.float64),
        features.encodings,
    )


def _round_down_thresholds(thresholds: np.ndarray, *, is_strict: bool) -> np.ndarray:
    """Return float32 values v for which x <= v equals x <= threshold (< if `is_strict`) for every float32 x."""
    rounded = np.clip(thresholds, np.finfo(np.float32).min, np.finfo(np.float32).max).astype(np.float32)
    is_too_high = rounded >= thresholds if is_strict else rounded > thresholds
    return np.where(is_too_high, np.nextafter(rounded, np.float32(-np.inf)), rounded)


class BoostingFamily(ModelFamily):
    """The base class of the gradient boosting families, which adapts the learning rate to the time budget."""

    is_iterative = True
    supports_monotone = True
    default_params: ClassVar[Params] = {"n_estimators": 6000}
    seed_averaging_gain = 0.25

    def compute_class_weights(self, params: Params, y: np.ndarray, class_count: int) -> np.ndarray | None:
        return resolve_class_weights(params, y, class_count)

    @abstractmethod
    def estimate_round_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        """Return the approximate duration of one boosting round on one core."""

    def estimate_total_learning_rate(self, metadata: DatasetMetadata, params: Params) -> float:
        """Return the expected round count × learning rate at early stopping. More rows support a larger model."""
        return (10 if metadata.class_count else 25) * (max(metadata.row_count, 1000) / 1000) ** 0.25

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        round_count = min(
            self.estimate_total_learning_rate(metadata, params) / params["learning_rate"],
            params.get("n_estimators", np.inf),
        )
        return 0.02 + round_count * self.estimate_round_seconds(metadata, params)

    def scale_params_to_budget(self, metadata: DatasetMetadata, params: Params) -> Params:
        required_rate = (
            self.estimate_total_learning_rate(metadata, params)
            * self.estimate_round_seconds(metadata, params)
            / metadata.fit_budget_seconds
        )
        # A large budget lowers the learning rate, which is slightly more accurate but enlarges the served model.
        min_rate = params["learning_rate"] * (
            np.clip(_RATE_REDUCTION_BUDGET_SECONDS / metadata.fit_budget_seconds, 0.4, 1)
            if metadata.has_time_budget
            else 1
        )
        learning_rate = max(required_rate, np.clip(4 * required_rate, min_rate, params["learning_rate"]))
        return params | {"learning_rate": round(float(min(learning_rate, max(0.25, params["learning_rate"]))), 3)}

    def scale_params_to_rung(self, metadata: DatasetMetadata, params: Params, increase: ResourceIncrease) -> Params:
        """Lower the learning rate as far as the time and `n_estimators` allow the round count to increase."""
        round_factor = 0.75 * min(increase.time_factor, params["n_estimators"] / max(increase.round_count, 1))
        reduced_rate = round(max(params["learning_rate"] / round_factor, _MIN_RUNG_LEARNING_RATE), 3)
        return params | {"learning_rate": min(params["learning_rate"], reduced_rate)}


def compute_early_stopping_rounds(params: Params) -> float:
    """Return the number of rounds without improvement that ends a fit: more at a lower learning rate."""
    return float(np.clip(1.5 / params["learning_rate"], 10, 100))


def compute_max_round_count(context: FitContext, params: Params) -> int:
    """Return `context.round_count` for a refit, and otherwise `n_estimators`.

    A time-ordered refit has a lower bound: every fold may stop immediately after a distribution shift, but the refit
    must still fit the latest rows.
    """
    if not (context.round_count and context.metadata.is_time_ordered):
        return context.round_count or params["n_estimators"]
    min_round_count = (10 if context.loss.has_log_link else 4) / params["learning_rate"]  # a log link damps the steps
    return max(context.round_count, int(min(min_round_count, params["n_estimators"])))


def train_auxiliary_booster(
    params: dict[str, Any], features: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> Any:
    """Return a small LightGBM booster, trained in the calling process on `features` of shape (rows, features).

    `lightgbm.train` is avoided because `mlflow.autolog()` logs a run for each call.
    """
    import lightgbm

    booster = lightgbm.Booster(params, lightgbm.Dataset(features, y, weight=weights, params=params))
    for _ in range(_AUXILIARY_ROUND_COUNT):
        booster.update()
    return booster
