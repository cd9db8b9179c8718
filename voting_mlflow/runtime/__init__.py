"""Inference and the saved format: schema, features, predictors, voting and serialization."""
