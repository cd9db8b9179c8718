"""Fitting of the feature blocks and transforms that `runtime.features` defines."""
