"""Hyperparameter search: propose trials and schedule their fits within the time budget."""
