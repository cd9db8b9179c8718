"""Neural network training for the `mlp` family, in NumPy and Numba."""
