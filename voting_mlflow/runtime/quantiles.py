"""The levels and column names of the output `quantiles`."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from voting_mlflow.errors import InputError, quote_value

DEFAULT_QUANTILES = (0.1, 0.5, 0.9)


def normalize_quantile_levels(quantiles: Any) -> list[float]:
    """Return one level or a collection of levels as a sorted list without duplicates, or raise `InputError`."""
    levels = list(quantiles) if isinstance(quantiles, Iterable) else [quantiles]
    if not levels or not all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels):
        raise InputError(
            f"quantiles must be numbers between 0 and 1, such as [0.1, 0.5, 0.9], but got {quote_value(quantiles)}."
        )
    return sorted({round(float(level), 12) for level in levels})  # `np.arange` yields 0.30000000000000004


def format_quantile_name(level: float) -> str:
    """Return the name of the output column for `level`, such as `q0.1`."""
    return f"q{np.format_float_positional(level)}"
