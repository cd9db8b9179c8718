"""The variation of a column between time windows of the training data, which is seasonality and not drift.

The rows of one week are not a random sample of a year: a calendar column is constant in them, and a temperature has a
narrow range. They are therefore compared with the training data's windows of a similar duration.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voting_mlflow.data.privacy import quantize_value

# Stored as JSON. Over all windows of one "duration": the "min_fractions" and "max_fractions" of rows in each bin and,
# for a numeric column, the "mean_range".
WindowEnvelope = dict[str, Any]

_MAX_PERIOD_COUNT = 512
_MIN_PERIOD_ROW_COUNT = 20
_TOLERANCE = 0.25  # as a fraction of an envelope's width, because a trend regularly exceeds its previous extreme


@dataclass(frozen=True)
class Periods:
    """A partition of the rows into consecutive periods. A window is a sequence of consecutive periods."""

    codes: np.ndarray  # (row_count,) the period of each row
    start_times: np.ndarray  # (period_count,)
    end_times: np.ndarray  # (period_count,)

    @classmethod
    def from_times(cls, times: np.ndarray) -> Periods:
        """Return periods of similar row counts. Rows with equal `times` are in the same period."""
        min_row_count = max(_MIN_PERIOD_ROW_COUNT, len(times) // _MAX_PERIOD_COUNT)
        sorted_times = np.sort(times)
        offsets = [0]
        while (
            offset := np.searchsorted(
                sorted_times, sorted_times[min(offsets[-1] + min_row_count, len(times)) - 1], "right"
            )
        ) <= len(times) - min_row_count:
            offsets.append(int(offset))
        start_times = sorted_times[offsets]
        end_times = sorted_times[np.array([*offsets[1:], len(times)]) - 1]
        return cls(np.searchsorted(start_times, times, side="right") - 1, start_times, end_times)

    def __len__(self) -> int:
        return len(self.start_times)

    @property
    def window_widths(self) -> list[int]:
        """The numbers of periods in a window: 1, 2, 4 and so on."""
        return [2**exponent for exponent in range(len(self).bit_length())]

    def count_window_bins(self, bin_counts: np.ndarray) -> np.ndarray:
        """Return the histograms of the disjoint windows of each width, given the result of `count_bins`."""
        return np.concatenate([_sum_windows(bin_counts, width)[::width] for width in self.window_widths])

    def count_bins(self, bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
        """Return the histogram of each period, with shape (period_count, bin_count)."""
        return np.bincount(self.codes * bin_count + bin_indices, minlength=len(self) * bin_count).reshape(-1, bin_count)

    def build_envelopes(self, bin_counts: np.ndarray, values: np.ndarray | None) -> list[WindowEnvelope]:
        """Return an envelope for each of `window_widths`.

        `bin_counts` is the result of `count_bins`. `values` has shape (row_count,), or is None for a category.
        """
        if values is not None:
            is_finite = np.isfinite(values)
            sums = np.bincount(self.codes, np.where(is_finite, values, 0))
            finite_counts = np.bincount(self.codes, is_finite)
        envelopes = []
        for width in self.window_widths:
            counts = _sum_windows(bin_counts, width)
            fractions = counts / counts.sum(axis=1, keepdims=True)
            envelope = {
                "duration": float(np.median(self.end_times[width - 1 :] - self.start_times[: len(counts)])),
                "min_fractions": fractions.min(axis=0).round(5).tolist(),
                "max_fractions": fractions.max(axis=0).round(5).tolist(),
            }
            if values is not None:
                envelope |= _compute_mean_range(_sum_windows(sums, width), _sum_windows(finite_counts, width))
            envelopes.append(envelope)
        return envelopes


def select_envelope(envelopes: list[WindowEnvelope], duration: float) -> WindowEnvelope:
    """Return the envelope of the longest windows that do not exceed `duration`, or else of the shortest."""
    return next((envelope for envelope in reversed(envelopes) if envelope["duration"] <= duration), envelopes[0])


def is_mean_outside_envelope(envelope: WindowEnvelope, values: np.ndarray | None) -> bool:
    """Return whether the mean of `values` is well outside the windows' means. A histogram's outer bins hide that."""
    if values is None or "mean_range" not in envelope or not np.isfinite(values).any():
        return False
    low, high = _widen_range(*envelope["mean_range"])
    return not low <= values[np.isfinite(values)].mean() <= high


def clip_to_envelope(envelope: WindowEnvelope, fractions: np.ndarray) -> np.ndarray:
    """Return the nearest fraction of each bin that the windows' variation explains."""
    return np.clip(fractions, *_widen_range(np.array(envelope["min_fractions"]), np.array(envelope["max_fractions"])))


def _widen_range(low: Any, high: Any) -> tuple[Any, Any]:
    margin = _TOLERANCE * (high - low)
    return low - margin, high + margin


def _sum_windows(period_values: np.ndarray, width: int) -> np.ndarray:
    cumulative_sums = np.cumulative_sum(period_values, axis=0, include_initial=True)
    return cumulative_sums[width:] - cumulative_sums[:-width]


def _compute_mean_range(sums: np.ndarray, counts: np.ndarray) -> dict[str, list[float]]:
    """Return the windows' extreme means, quantized because an exact mean could reveal an outlier."""
    is_large = counts >= _MIN_PERIOD_ROW_COUNT
    means = sums[is_large] / counts[is_large]
    if not len(means) or not 0 < (spread := float(np.ptp(means))) < np.inf:
        return {}
    return {"mean_range": [quantize_value(float(mean), spread) for mean in (means.min(), means.max())]}
