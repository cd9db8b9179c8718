"""The training pipeline that the commands and the estimators share: prepare, search, select and refit."""
