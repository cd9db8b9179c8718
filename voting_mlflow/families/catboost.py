"""The `catboost` family. It is an extra because it is slow and adds little to an ensemble that has LightGBM."""

import json
import tempfile
from inspect import signature
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from voting_mlflow.families.base import (
    DEFERRED_PRIORITY,
    DatasetMetadata,
    FitContext,
    FitOutput,
    ParamRange,
    Params,
    ParamSpace,
)
from voting_mlflow.families.trees import (
    BoostingFamily,
    TreeFeatures,
    build_tree_features,
    compute_early_stopping_rounds,
    compute_max_round_count,
)
from voting_mlflow.runtime.predictors.symmetric_trees import SymmetricTreePredictor

# Parameters that the pipeline sets, or that the exported trees do not support.
_RESERVED_PARAMS = {
    *("loss_function", "objective", "grow_policy", "nan_mode", "monotone_constraints", "cat_features", "thread_count"),
    *("random_state", "verbose", "silent", "class_weights", "class_names"),
}


class CatBoostFamily(BoostingFamily):
    """Gradient-boosted symmetric trees, on target-encoded categorical features."""

    libraries = ("catboost",)
    install_extra = "catboost"
    param_aliases: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("iterations", "num_trees", "num_boost_round"), "n_estimators"),
        "eta": "learning_rate",
        "max_depth": "depth",
        "reg_lambda": "l2_leaf_reg",
        "colsample_bylevel": "rsm",
        "max_bin": "border_count",
    }

    def get_library_param_names(self) -> set[str]:
        import catboost

        return set(signature(catboost.CatBoostClassifier).parameters) - _RESERVED_PARAMS

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "learning_rate": ParamRange(0.03, 0.25),
            "depth": ParamRange(3, 8, log=False),
            "l2_leaf_reg": ParamRange(0.3, 30.0),
            "random_strength": ParamRange(0.1, 5.0),
            "rsm": ParamRange(0.1, 1.0, log=False),
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        feature_fraction = round(float(np.clip(12 / metadata.feature_count, 0.1, 1)), 2)
        params = dict(zip(self.get_search_space(metadata), (0.08, 6, 3.0, 1.0, feature_fraction), strict=True))
        return [(5, params), (DEFERRED_PRIORITY, params | {"depth": 4})]

    def estimate_round_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        feature_count = metadata.feature_count * params["rsm"]
        return 2e-4 + 3 * metadata.output_count * (
            metadata.row_count * (60 + params["depth"] * feature_count * 0.8) * 1e-9
            + 2 ** params["depth"] * feature_count * 6e-7
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        import catboost

        features = build_tree_features(context, native_categories=False)
        booster_params = {
            "loss_function": {0: "RMSE", 2: "Logloss"}.get(context.metadata.class_count, "MultiClass"),
            "border_count": 64 if len(context.train) < 5000 else 254,
            "leaf_estimation_iterations": 1,
            "boosting_type": "Plain",
            "random_seed": context.seed,
            "thread_count": 1,
            "allow_const_label": True,
            "allow_writing_files": False,
            "logging_level": "Silent",
            **params,
            "n_estimators": compute_max_round_count(context, params),
        }
        if context.metadata.monotone:
            booster_params["monotone_constraints"] = features.get_monotone_constraints(context)
        model = catboost.CatBoost(booster_params)
        early_stopping_params = {}
        if valid := context.valid:
            early_stopping_params = {
                "eval_set": catboost.Pool(
                    features.build_validation_matrix(valid), valid.y, weight=valid.weights, thread_count=1
                ),
                "early_stopping_rounds": int(2 * compute_early_stopping_rounds(params)),
            }
        model.fit(
            catboost.Pool(
                features.build_training_matrix(context), context.train.y, weight=context.train.weights, thread_count=1
            ),
            callbacks=[SimpleNamespace(after_iteration=lambda info: not context.is_past_deadline)],
            **early_stopping_params,
        )
        return FitOutput(
            _export_symmetric_trees(model, features, params["depth"], context.metadata.output_count),
            lambda batch: model.predict(features.transform(batch.features), prediction_type="RawFormulaVal"),
            "logits",
            model.tree_count_,
        )


def _export_symmetric_trees(
    model: Any, features: TreeFeatures, depth: int, output_count: int
) -> SymmetricTreePredictor:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.json"
        model.save_model(str(path), format="json")
        model_json = json.loads(path.read_bytes())
    trees = model_json["oblivious_trees"]
    feature_indices = np.zeros((len(trees), depth), dtype=np.int32)
    # A tree with fewer levels keeps infinite thresholds, so the higher bits of its leaf index remain 0.
    thresholds = np.full((len(trees), depth), np.inf, dtype=np.float32)
    leaf_values = np.zeros((len(trees), 2**depth, output_count), dtype=np.float32)
    scale, bias = model_json["scale_and_bias"]
    for tree_index, tree in enumerate(trees):
        for level, split in enumerate(tree["splits"] or ()):
            feature_indices[tree_index, level] = features.feature_indices[split["float_feature_index"]]
            thresholds[tree_index, level] = split["border"]
        values = np.reshape(tree["leaf_values"], (-1, output_count))
        leaf_values[tree_index, : len(values)] = scale * values
    return SymmetricTreePredictor(
        feature_indices, thresholds, leaf_values, np.zeros(output_count) + bias, features.encodings
    )
