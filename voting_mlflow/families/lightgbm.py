"""The `lightgbm` family, which has the best accuracy per unit of training time on most datasets."""

import re
from typing import Any, ClassVar

import numpy as np

from voting_mlflow.families.base import (
    DEFERRED_PRIORITY,
    DatasetMetadata,
    EarlyStopping,
    FitContext,
    FitOutput,
    ParamRange,
    Params,
    ParamSpace,
)
from voting_mlflow.families.trees import (
    BoostingFamily,
    build_tree_features,
    compute_early_stopping_rounds,
    compute_max_round_count,
    export_trees,
)
from voting_mlflow.metrics.losses import ALL_LOSSES

_VALIDATION_INTERVAL_ROUNDS = 5
_OBJECTIVE_BY_LOSS = {"squared": "l2", "absolute": "l1", "pinball": "quantile"}
_FAMILY_LEVEL_PARAMS = ("categories", "pairs", "n_estimators")  # read by `fit`, and not passed to LightGBM
# Parameters that the pipeline sets, or that early stopping or the exported trees do not support.
_RESERVED_PARAMS = {
    *("objective", "num_class", "metric", "n_jobs", "num_threads", "random_state", "seed", "class_weight"),
    *("categorical_feature", "monotone_constraints", "importance_type", "data_sample_strategy"),
    *("early_stopping_round", "early_stopping_min_delta", "first_metric_only"),
    *("linear_tree", "zero_as_missing", "reg_sqrt", "boosting", "boosting_type"),
}


class LightGBMFamily(BoostingFamily):
    """Gradient-boosted trees with leaf-wise growth, on native or target-encoded categorical features."""

    libraries = ("lightgbm", "treelite")
    supported_losses = ALL_LOSSES
    row_dependent_params = ("max_bin",)
    param_aliases: ClassVar[dict[str, str]] = {
        "num_iterations": "n_estimators",
        "min_data_in_leaf": "min_child_samples",
        "feature_fraction": "colsample_bytree",
        "bagging_fraction": "subsample",
        "bagging_freq": "subsample_freq",
        "lambda_l2": "reg_lambda",
    }

    def get_library_param_names(self) -> set[str]:
        """Return the canonical names, parsed from a serialized booster, and the scikit-learn wrapper's aliases."""
        import lightgbm

        params = {"verbosity": -1, "num_threads": 1}
        model_text = lightgbm.Booster(params, lightgbm.Dataset(np.eye(2), [0, 1], params=params)).model_to_string()
        return {
            *re.findall(r"^\[(\w+): ", model_text, re.MULTILINE),
            *lightgbm.LGBMModel().get_params(),
        } - _RESERVED_PARAMS

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "learning_rate": ParamRange(0.01, 0.25),
            "num_leaves": ParamRange(3, 255),
            "min_child_samples": ParamRange(metadata.privacy.min_group_size, 100),
            "colsample_bytree": ParamRange(0.1, 1.0, log=False),
            "subsample": ParamRange(0.5, 1.0, log=False),
            "reg_lambda": ParamRange(0.01, 30.0),
            "extra_trees": [False, True],
            "categories": ["native", "target"] if metadata.level_counts else ["native"],
            "pairs": [False, True] if metadata.pair_count else [False],
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        learning_rate = 0.03 if metadata.row_count < 5000 else 0.04
        base_params = {
            "learning_rate": learning_rate,
            "num_leaves": 31,
            "min_child_samples": 10,
            "colsample_bytree": 0.5,
            # Row subsampling improves accuracy only on small datasets, and slows down large ones.
            "subsample": 0.8 if metadata.row_count < 5000 else 1.0,
            "reg_lambda": 1.0,
            "extra_trees": False,
            "categories": "native",
            "pairs": False,
        }
        target_encoded = base_params | {"categories": "target"}
        with_pairs = target_encoded | {"pairs": True, "subsample": 1.0}
        random_splits = {"extra_trees": True, "min_child_samples": 3, "subsample": 1.0}
        has_few_classes = metadata.output_count < 10
        return [
            (1 if has_few_classes else 3.5, base_params),
            (
                4.5 if has_few_classes else DEFERRED_PRIORITY,
                with_pairs
                | {"learning_rate": round(1.3 * learning_rate, 3), "min_child_samples": 5, "colsample_bytree": 0.3},
            ),
            (
                9 if has_few_classes else DEFERRED_PRIORITY,
                with_pairs | random_splits | {"learning_rate": 2 * learning_rate},
            ),
            (
                DEFERRED_PRIORITY,
                target_encoded | {"learning_rate": 2 * learning_rate, "num_leaves": 6, "colsample_bytree": 0.3},
            ),
            (DEFERRED_PRIORITY, target_encoded | {"num_leaves": 100, "min_child_samples": 3, "colsample_bytree": 0.4}),
            (
                DEFERRED_PRIORITY,
                base_params
                | random_splits
                | {"learning_rate": 0.1, "num_leaves": 8, "colsample_bytree": 0.4, "reg_lambda": 0.3},
            ),
        ]

    def estimate_total_learning_rate(self, metadata: DatasetMetadata, params: Params) -> float:
        return (
            super().estimate_total_learning_rate(metadata, params)
            * (31 / params["num_leaves"]) ** 0.35
            * (2 if params["extra_trees"] else 1)
        )

    def estimate_round_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        feature_count = (
            metadata.count_tree_features(params) + len(metadata.level_counts) * min(metadata.output_count - 1, 2)
        ) * params["colsample_bytree"]
        leaf_count = min(params["num_leaves"], metadata.row_count / params["min_child_samples"] / 2 + 2)
        histogram_seconds = metadata.row_count * (25 + (0.6 * feature_count + 10) * leaf_count**0.25) * 1e-9
        return metadata.output_count * (histogram_seconds + leaf_count * (5 + 0.7 * feature_count) * 1e-6)

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        import lightgbm
        import treelite

        features = build_tree_features(
            context, native_categories=params["categories"] == "native", include_pairs=params["pairs"]
        )
        booster_params = _build_booster_params(context, params)
        if context.metadata.monotone:
            booster_params["monotone_constraints"] = features.get_monotone_constraints(context)
        train_set = lightgbm.Dataset(
            features.build_training_matrix(context),
            context.train.y,
            weight=context.train.weights,
            categorical_feature=features.categorical_indices,
            params=booster_params,
        )
        booster = lightgbm.Booster(booster_params, train_set)
        if valid := context.valid:
            booster.add_valid(
                train_set.create_valid(features.build_validation_matrix(valid), valid.y, weight=valid.weights), "valid"
            )
        early_stopping = EarlyStopping(compute_early_stopping_rounds(params))
        max_round_count = compute_max_round_count(context, params)
        for round_count in range(1, max_round_count + 1):
            booster.update()
            if round_count % _VALIDATION_INTERVAL_ROUNDS == 0 or round_count == max_round_count:
                early_stopping.record_loss(round_count, booster.eval_valid()[0][2] if valid else -round_count)
                if early_stopping.should_stop(round_count) or context.is_past_deadline:
                    break
        booster.best_iteration = early_stopping.best_round
        predictor = export_trees(treelite.frontend.from_lightgbm(booster), features, context.metadata.output_count)
        booster.free_dataset()
        return FitOutput(
            predictor,
            lambda batch: booster.predict(features.transform(batch.features), raw_score=True),
            "logits",
            early_stopping.best_round,
            derived_params={name: booster_params[name] for name in ("objective", "max_bin", "min_child_samples")},
        )


def _build_booster_params(context: FitContext, params: Params) -> dict[str, Any]:
    metadata = context.metadata
    default_max_bin = 255 if metadata.row_count < 8000 or metadata.feature_count > 30 else 1023
    return {
        **(
            {"objective": "multiclass" if metadata.class_count > 2 else "binary", "max_delta_step": 4.0}
            if metadata.class_count
            else {
                "objective": _OBJECTIVE_BY_LOSS.get(context.loss.name, context.loss.name),
                "alpha": context.loss.quantile,
            }
        ),
        "num_class": metadata.output_count,
        "subsample_freq": 1,
        "max_bin": 63 if metadata.feature_count > 100 else default_max_bin,
        "is_enable_sparse": False,
        "min_data_in_bin": 1 if len(context.train) < 1000 else 3,
        "min_data_per_group": 20,
        "seed": context.seed,
        "num_threads": context.thread_count,
        "force_col_wise": True,  # otherwise LightGBM benchmarks both layouts, and results depend on timing
        "deterministic": True,
        "verbosity": -1,
        **{name: value for name, value in params.items() if name not in _FAMILY_LEVEL_PARAMS},
        "min_child_samples": min(
            params["min_child_samples"], max(metadata.privacy.min_group_size, len(context.train) // 10)
        ),
    }
