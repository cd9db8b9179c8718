"""The `xgboost` family, which requires the `xgboost` extra."""

from voting_mlflow.families.base import (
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

# Parameters that the pipeline sets, or that only XGBoost's scikit-learn wrapper reads.
_RESERVED_PARAMS = {
    *("objective", "booster", "missing", "monotone_constraints", "n_jobs", "random_state", "eval_metric"),
    *("early_stopping_rounds", "callbacks", "importance_type", "enable_categorical"),
    *("feature_types", "feature_weights"),
}


class XGBoostFamily(BoostingFamily):
    """Gradient-boosted trees with depth-wise growth, on target-encoded categorical features."""

    libraries = ("xgboost", "treelite")
    install_extra = "xgboost"

    def get_library_param_names(self) -> set[str]:
        import xgboost

        return set(xgboost.XGBModel().get_params()) - _RESERVED_PARAMS

    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        return {
            "learning_rate": ParamRange(0.02, 0.25),
            "max_depth": ParamRange(2, 10, log=False),
            "min_child_weight": ParamRange(0.01, 20.0),
            "colsample_bynode": ParamRange(0.1, 1.0, log=False),
            "subsample": ParamRange(0.5, 1.0, log=False),
            "reg_lambda": ParamRange(0.01, 30.0),
        }

    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        return [(5, dict(zip(self.get_search_space(metadata), (0.07, 6, 0.5, 0.5, 0.8, 1.0), strict=True)))]

    def estimate_round_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        leaf_count = min(2 ** params["max_depth"], metadata.row_count / 20)
        return 3e-4 + metadata.output_count * (
            metadata.row_count * (40 + 2 * metadata.feature_count) * 1e-9 + leaf_count * metadata.feature_count * 5e-7
        )

    def fit(self, context: FitContext, params: Params) -> FitOutput:
        import treelite
        import xgboost

        features = build_tree_features(context, native_categories=False)
        class_count = context.metadata.class_count
        booster_params = {
            **{name: value for name, value in params.items() if name != "n_estimators"},
            "objective": {0: "reg:squarederror", 2: "binary:logistic"}.get(class_count, "multi:softprob"),
            "seed": context.seed,
            "nthread": 1,
            **({"num_class": class_count} if class_count > 2 else {}),
        }
        if context.metadata.monotone:
            booster_params["monotone_constraints"] = tuple(features.get_monotone_constraints(context))
        matrices = [
            xgboost.DMatrix(features.build_training_matrix(context), context.train.y, weight=context.train.weights)
        ]
        if valid := context.valid:
            matrices.append(xgboost.DMatrix(features.build_validation_matrix(valid), valid.y, weight=valid.weights))
        booster = xgboost.Booster(booster_params, matrices)
        early_stopping = EarlyStopping(compute_early_stopping_rounds(params))
        for round_count in range(1, compute_max_round_count(context, params) + 1):
            booster.update(matrices[0], round_count - 1)
            early_stopping.record_loss(
                round_count, float(booster.eval(matrices[1]).rpartition(":")[2]) if valid else -round_count
            )
            if early_stopping.should_stop(round_count) or context.is_past_deadline:
                break
        best_booster = booster[: early_stopping.best_round]
        return FitOutput(
            export_trees(treelite.frontend.from_xgboost(best_booster), features, context.metadata.output_count),
            lambda batch: best_booster.inplace_predict(features.transform(batch.features), predict_type="margin"),
            "logits",
            early_stopping.best_round,
        )
