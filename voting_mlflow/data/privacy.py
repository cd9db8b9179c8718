"""The privacy policy, and aggregate statistics from which no single training row can be recovered."""

from dataclasses import dataclass

import numpy as np

_PRECISION_BITS = 4
MIN_GROUP_SIZE = 5  # the minimum number of rows behind any value that is stored, logged or quoted


@dataclass(frozen=True)
class PrivacyPolicy:
    """What a model may store of its training rows. Reports and logs always apply `MIN_GROUP_SIZE`."""

    store_rows: bool = False

    @property
    def min_group_size(self) -> int:
        """The minimum number of training rows behind a stored category, n-gram, leaf or centroid."""
        return 1 if self.store_rows else MIN_GROUP_SIZE


def compute_private_quantiles(values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the quantiles of the finite `values` at `fractions`, or NaN if there are fewer than `MIN_GROUP_SIZE`.

    Each quantile either occurs in at least `MIN_GROUP_SIZE` rows, or is the mean of at least that many.
    """
    sorted_values = np.sort(values[np.isfinite(values)])
    if len(sorted_values) < MIN_GROUP_SIZE:
        return np.full(len(fractions), np.nan)
    return _microaggregate_values(
        sorted_values, np.minimum(fractions * len(sorted_values), len(sorted_values) - 1).astype(np.intp), trim_count=0
    )


def compute_trimmed_private_quantiles(sorted_values: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return private quantiles that are never NaN, and whose means exclude the minimum and the maximum.

    A scaler may request the fractions 0 and 1. With too few values, every quantile is the coarsely quantized median.
    """
    if len(sorted_values) < MIN_GROUP_SIZE + 2:
        return np.full(
            len(fractions),
            quantize_value(float(np.median(sorted_values)), 2**_PRECISION_BITS * float(np.ptp(sorted_values))),
        )
    return np.sort(
        _microaggregate_values(
            sorted_values, np.round(fractions * (len(sorted_values) - 1)).astype(np.intp), trim_count=1
        )
    )


def compute_private_median(sorted_values: np.ndarray) -> float:
    """Return the median of `sorted_values` as `compute_trimmed_private_quantiles` defines it."""
    return float(compute_trimmed_private_quantiles(sorted_values, np.array([0.5]))[0])


def _microaggregate_values(sorted_values: np.ndarray, indices: np.ndarray, *, trim_count: int) -> np.ndarray:
    """Return the values at `indices`, with each rare value replaced by the mean of its group.

    The groups are disjoint, because the difference of two overlapping means would reveal a row.
    """
    trimmed_values = sorted_values[trim_count : len(sorted_values) - trim_count]
    exact_values = sorted_values[indices]
    offsets = np.arange(len(trimmed_values) // MIN_GROUP_SIZE) * MIN_GROUP_SIZE
    group_means = np.add.reduceat(trimmed_values, offsets) / np.diff(offsets, append=len(trimmed_values))
    occurrence_counts = np.searchsorted(sorted_values, exact_values, side="right") - np.searchsorted(
        sorted_values, exact_values
    )
    return np.where(
        occurrence_counts >= MIN_GROUP_SIZE,
        exact_values,
        group_means[np.clip((indices - trim_count) // MIN_GROUP_SIZE, 0, len(group_means) - 1)],
    )


def floor_to_power_of_two(value: float) -> float:
    """Return the largest power of two that does not exceed `value`."""
    return float(np.ldexp(0.5, np.frexp(value)[1]))


def quantize_value(value: float, spread: float) -> float:
    """Round `value` to about `spread` / 16 or, if `spread` is 0, to its binary order of magnitude."""
    step = floor_to_power_of_two(spread) / 2**_PRECISION_BITS if spread else floor_to_power_of_two(abs(value))
    return float(np.round(value / step) * step) if step else value


def quantize_scale(scale: float) -> float:
    """Round `scale` to within a few percent, because an exact scale can reveal an outlier's value."""
    return quantize_value(scale, scale)
