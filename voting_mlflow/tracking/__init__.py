"""MLflow runs, lineage, the registry, promotion and the evaluator plugin."""
