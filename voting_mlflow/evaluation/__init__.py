"""Computation of scores, importance, drift, slices and model comparisons."""
