"""The `mlflow.model_evaluator` plugin, which adds probability, member and diversity metrics for ensembles."""

from typing import Any

from mlflow.models.evaluation import EvaluationResult, ModelEvaluator


class VotingEvaluator(ModelEvaluator):
    @classmethod
    def can_evaluate(cls, *, model_type: Any, evaluator_config: Any, **kwargs: Any) -> bool:
        return model_type in ("classifier", "regressor")

    def evaluate(self, *, dataset: Any, run_id: str, model: Any = None, **kwargs: Any) -> EvaluationResult | None:
        """Return the metrics, or None for a model of another flavor: MLflow calls every installed evaluator."""
        if "voting_mlflow" not in getattr(getattr(model, "metadata", None), "flavors", ()):
            return None
        try:
            ensemble = model.get_raw_model()
        except NotImplementedError:  # with an `env_manager`, the model is in another process
            return None
        # MLflow imports this module with its evaluation package, so the expensive import is deferred.
        from voting_mlflow.tracking.evaluation import evaluate_for_mlflow

        # MLflow logs a plugin's metrics itself, but only for a logged model.
        logging_run_id = None if kwargs.get("model_id") else run_id
        return EvaluationResult(
            evaluate_for_mlflow(ensemble, dataset, logging_run_id, kwargs.get("evaluator_config") or {}), {}
        )
