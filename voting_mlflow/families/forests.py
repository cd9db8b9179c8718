"""The `random_forest`, `extra_trees` and `tree` families, which are trained by scikit-learn's forest estimators."""

import math
from typing import ClassVar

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
from voting_mlflow.families.trees import build_tree_features, export_trees

# Treelite imports only forests. A forest of one tree on all rows and features is equivalent to a decision tree.
_SINGLE_TREE_PARAMS = {"n_estimators": 1, "bootstrap": False, "max_features": 1.0}


class ForestFamily(ModelFamily):
    """The base class of the families that fit an estimator from `sklearn.ensemble`."""

    libraries = ("sklearn.ensemble", "treelite")
    averages_folds = False
    supports_monotone = True
    default_params: ClassVar[Params] = {"n_estimators": 100, "max_depth": None}
    estimator_prefix: ClassVar[str]  # the estimator's class name without "Classifier" or "Regressor"
    split_cost_nanoseconds: ClassVar[float]  # per candidate feature, row and tree level

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "max_features": ParamRange(0.02, 1.0),
            "pairs": [False, True] if metadata.pair_count else [False],
            "min_samples_leaf": ParamRange(compute_min_leaf_size(metadata), 20 * compute_min_leaf_size(metadata)),
        }

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        depth = math.log2(metadata.row_count / max(params["min_samples_leaf"], 1) + 2)
        max_features = (
            params["max_features"] or 1.0
        )  # as in scikit-learn: a string such as "sqrt", a count or a fraction
        feature_count = metadata.count_tree_features(params)
        candidate_count = 2 + (
            math.sqrt(feature_count)
            if isinstance(max_features, str)
            else max_features * (1 if isinstance(max_features, int) else feature_count)
        )
        return 0.02 + params["n_estimators"] * (
            6e-4 + metadata.row_count * depth * candidate_count * self.split_cost_nanoseconds * 1e-9
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        import sklearn.ensemble
        import treelite

        metadata = context.metadata
        features = build_tree_features(context, native_categories=False, include_pairs=params.get("pairs", False))
        estimator_class = getattr(
            sklearn.ensemble, self.estimator_prefix + ("Classifier" if metadata.class_count else "Regressor")
        )
        estimator_params = {name: value for name, value in params.items() if name != "pairs"}
        if metadata.monotone:
            estimator_params["monotonic_cst"] = features.get_monotone_constraints(context)
        model = estimator_class(**estimator_params, random_state=context.seed).fit(
            features.build_training_matrix(context), context.train.y, context.train.weights
        )
        return FitOutput(
            export_trees(treelite.sklearn.import_model(model), features, metadata.output_count),
            lambda batch: (
                model.predict_proba(features.transform(batch.features))[:, -metadata.output_count :]
                if metadata.class_count
                else model.predict(features.transform(batch.features))
            ),
            "shares",
        )


class RandomForestFamily(ForestFamily):
    """Trees on bootstrap samples, with optimized split thresholds."""

    estimator_prefix = "RandomForest"
    split_cost_nanoseconds = 25
    time_fraction = 0.3

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        max_features = _compute_max_features(metadata, 0.8 if metadata.class_count else 1.6)
        return [(12, {"max_features": max_features, "min_samples_leaf": max(2, compute_min_leaf_size(metadata))})]


class ExtraTreesFamily(ForestFamily):
    """Trees on all rows, with random split thresholds."""

    estimator_prefix = "ExtraTrees"
    split_cost_nanoseconds = 11
    time_fraction = 0.8

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        params = {
            "max_features": _compute_max_features(metadata, 3),
            "min_samples_leaf": compute_min_leaf_size(metadata),
        }
        return (
            [(4, params), (DEFERRED_PRIORITY, params | {"pairs": True, "max_features": 0.15})]
            if metadata.pair_count
            else [(4, params)]
        )


class DecisionTreeFamily(ForestFamily):
    """One decision tree: rarely the most accurate member, but the fastest and the most interpretable."""

    estimator_prefix = "RandomForest"
    split_cost_nanoseconds = 30
    time_fraction = 0.1
    default_params: ClassVar[Params] = {}

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {"max_depth": ParamRange(2, 20), "min_samples_leaf": ParamRange(metadata.privacy.min_group_size, 200)}

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        return [(11, {"max_depth": 10, "min_samples_leaf": min(1 + int(metadata.row_count**0.5 / 5), 200)})]

    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        return super().estimate_fit_seconds(metadata, params | _SINGLE_TREE_PARAMS)

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        return super().fit(context, params | _SINGLE_TREE_PARAMS)


def compute_min_leaf_size(metadata: DatasetMetadata) -> int:
    """Return the lower bound of `min_samples_leaf`, which limits a tree to a few thousand leaves.

    The limit bounds the size of the saved model, so it is lower with many classes. The privacy policy also applies,
    because a leaf of one row would disclose that row's target.
    """
    return max(metadata.privacy.min_group_size, 1 + metadata.row_count * (8 + metadata.output_count) // 60_000)


def _compute_max_features(metadata: DatasetMetadata, factor: float) -> float:
    """Return `factor` × sqrt(feature_count), as a fraction of the features."""
    return round(min(max(factor * math.sqrt(metadata.feature_count) / metadata.feature_count, 0.02), 1.0), 3)
