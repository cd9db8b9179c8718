"""Fitted models stored as NumPy arrays, and the kernels that compute their scores."""
