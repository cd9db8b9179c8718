"""Detect sentinels: numbers such as -999 that encode a missing value."""

import re

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE

NO_SENTINELS = "nan"  # in the option `missing`, it declares that every other number is a value
_NINES = re.compile(r"-?(?:9+[6-9]|([1-8])\1{2,})(?:\.9+)?")
_ROUND_NEGATIVE = re.compile(r"-[1-9]00+")
_MAX_SENTINEL_COUNT = 4  # at each end of the range
_MIN_GAP_IN_STEPS = 5
_MIN_GAP_IN_RANGES = 10
_MIN_DISTINCT_COUNT = 10
_SAMPLE_SIZE = 5000


def find_sentinels(values: np.ndarray) -> list[float]:
    """Return the extreme values that are separated from all others by a gap and that resemble missing-value codes."""
    values = values[np.isfinite(values)]
    if not len(values):
        return []
    sample = values[:: 1 + len(values) // _SAMPLE_SIZE]
    distinct_values = np.unique(np.append(sample, [values.min(), values.max()]))
    sentinels: list[float] = []
    for _ in range(2):
        for count in range(min(_MAX_SENTINEL_COUNT, len(distinct_values) - 2), 0, -1):
            if _are_sentinels(distinct_values[:count].tolist(), distinct_values[count:], values):
                sentinels += distinct_values[:count].tolist()
                distinct_values = distinct_values[count:]
                break
        distinct_values = distinct_values[::-1]
    return sentinels


def _are_sentinels(candidates: list[float], other_values: np.ndarray, values: np.ndarray) -> bool:
    """`candidates` and then `other_values` are the distinct `values`, ordered from one end of their range."""
    candidate = candidates[-1]
    nearest = float(other_values[0])
    gap = abs(candidate - nearest)
    neighbors = other_values[:_MIN_DISTINCT_COUNT]
    if not candidate or gap <= _MIN_GAP_IN_STEPS * abs(float(neighbors[-1]) - nearest) / (len(neighbors) - 1):
        return False
    row_count = np.count_nonzero(values == candidate)
    if all(map(_is_conventional_code, candidates)):
        if candidate < 0:
            return nearest > candidate / 2
        if 0 < nearest < candidate / 3 and row_count > 1:
            return True
    if len(candidates) > 1 or row_count < MIN_GROUP_SIZE or len(other_values) < _MIN_DISTINCT_COUNT:
        return False
    return (candidate in (-1, -9) and nearest >= 0) or gap > _MIN_GAP_IN_RANGES * abs(float(other_values[-1]) - nearest)


def _is_conventional_code(value: float) -> bool:
    text = f"{value:.7g}" if abs(value) < 1e6 else f"{value:.0f}"  # a float32 has seven digits
    return bool(_NINES.fullmatch(text) or _ROUND_NEGATIVE.fullmatch(text))


def format_sentinel(value: float, decimal_separator: str) -> str:
    """Return `value` as the missing-value token that a column with this separator contains."""
    return repr(value).removesuffix(".0").replace(".", decimal_separator)
