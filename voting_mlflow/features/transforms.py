"""Fitting of the transforms: scaled and imputed versions of the features, for members that are not trees."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from voting_mlflow.data.privacy import (
    MIN_GROUP_SIZE,
    compute_private_median,
    compute_trimmed_private_quantiles,
    quantize_scale,
    quantize_value,
)
from voting_mlflow.features.base import QUANTILE_SAMPLE_ROW_COUNT
from voting_mlflow.runtime.features import transforms
from voting_mlflow.runtime.features.transforms import STEP_DTYPE, FeatureTransform

MONOTONE_PREFIX = "monotone "  # marks the transforms that include features with a monotone constraint
_MAX_SCALE = 1e15
_MAX_INDICATOR_COUNT = 400
_MAX_RAMP_COUNT = 300
_KNOT_COUNT = 33


class _Step(NamedTuple):
    source: int
    operation: int
    shift: float = 0.0
    scale: float = 1.0
    fill_value: float = 0.0


def fit_transforms(
    features: np.ndarray,
    *,
    level_counts: Mapping[int, int],
    pair_indices: Collection[int],
    excluded_indices: Collection[int],
) -> dict[str, FeatureTransform]:
    """Return the transforms by name.

    `level_counts` maps each categorical feature's index to its number of levels. Only the transform "pairs" reads
    `pair_indices`, and none reads `excluded_indices`.
    """
    sample = features[:: 1 + len(features) // QUANTILE_SAMPLE_ROW_COUNT]
    indicators: list[_Step] = []
    continuous: dict[int, np.ndarray] = {}
    for feature in sorted(set(range(features.shape[1])) - set(excluded_indices)):
        values = np.sort(sample[~np.isnan(sample[:, feature]), feature]).astype(np.float64)
        if feature in level_counts:
            indicators += _build_one_hot_steps(feature, values, level_counts)
            continue
        change_count = np.count_nonzero(np.diff(values))
        if len(values) < len(sample) and feature not in pair_indices:
            indicators.append(_Step(feature, transforms.IS_MISSING))
        if change_count > 1:
            continuous[feature] = values
        elif change_count and feature not in pair_indices:
            # A binary feature is scaled by its range: standardized, a rare value would dominate every distance.
            mean = quantize_value(values.mean(), np.ptp(values) / 4)
            indicators.append(_Step(feature, transforms.LINEAR, mean, quantize_scale(1.5 / np.ptp(values)), mean))
    unpaired = {feature: values for feature, values in continuous.items() if feature not in pair_indices}
    # Other libraries require at least one column.
    indicators = indicators or ([] if unpaired else [_Step(0, transforms.IS_MISSING, scale=0.0)])

    knots = np.array([_compute_uniform_quantiles(values, _KNOT_COUNT) for values in unpaired.values()])
    return {
        "standard": _build_transform(
            [*map(_build_standard_step, unpaired, unpaired.values(), strict=False), *indicators]
        ),
        "squashed": _build_transform(
            [*map(_build_soft_clip_step, unpaired, unpaired.values(), strict=False), *indicators]
        ),
        "ranks": _build_transform(
            [*map(_build_rank_step, unpaired, unpaired.values(), range(len(unpaired)), strict=False), *indicators],
            knots,
        ),
        "ramps": _build_transform(_build_ramp_steps(unpaired, len(features)) + indicators),
        "pairs": _build_transform(_build_ramp_steps(continuous, len(features)) + indicators),
    }


def _build_transform(steps: list[_Step], knots: np.ndarray | None = None) -> FeatureTransform:
    with np.errstate(over="ignore"):
        records = np.array(list(map(tuple, steps)), dtype=STEP_DTYPE)
    records["scale"] = np.minimum(records["scale"], _MAX_SCALE)
    return FeatureTransform(
        records, np.array([] if knots is None else knots, dtype=np.float32).reshape(-1, _KNOT_COUNT)
    )


def _build_one_hot_steps(feature: int, codes: np.ndarray, level_counts: Mapping[int, int]) -> list[_Step]:
    max_level_count = max(8, min(100, _MAX_INDICATOR_COUNT // len(level_counts)))
    is_frequent = np.bincount(codes.astype(np.intp))[:max_level_count] >= (1 if level_counts[feature] <= 8 else 4)
    return [_Step(feature, transforms.EQUALS, code) for code in np.flatnonzero(is_frequent).tolist()]


def _build_standard_step(feature: int, values: np.ndarray) -> _Step:
    std = values.std()
    return _Step(
        feature,
        transforms.LINEAR,
        quantize_value(values.mean(), std),
        1 / quantize_scale(std),
        compute_private_median(values),
    )


def _build_soft_clip_step(feature: int, values: np.ndarray) -> _Step:
    median = compute_private_median(values)
    return _Step(feature, transforms.SOFT_CLIP, median, 0.8 / quantize_scale(np.abs(values - median).mean()), median)


def _build_rank_step(feature: int, values: np.ndarray, knot_row: int) -> _Step:
    return _Step(feature, transforms.RANK, knot_row, 1.7, compute_private_median(values))


def _build_ramp_steps(continuous: dict[int, np.ndarray], row_count: int) -> list[_Step]:
    bin_count = int(np.clip(min(row_count**0.5 / 4, _MAX_RAMP_COUNT / max(len(continuous), 1)), 1, 40))
    steps = list(map(_build_soft_clip_step, continuous, continuous.values(), strict=False))
    for feature, values in continuous.items():
        edges = _compute_bin_edges(values, bin_count)
        median = compute_private_median(values)
        if len(edges) > 2:
            steps += [
                _Step(feature, transforms.RAMP, (low + high) / 2, 2 / (high - low), median)
                for low, high in pairwise(edges)
            ]
    return steps


def _compute_bin_edges(values: np.ndarray, bin_count: int) -> np.ndarray:
    unique_values, first_indices, counts = np.unique(values, return_index=True, return_counts=True)
    if len(unique_values) <= bin_count + 1:
        return unique_values[counts >= MIN_GROUP_SIZE]
    edges = np.unique(_compute_uniform_quantiles(values, bin_count + 1))
    if len(edges) <= bin_count // 2:  # one value, often zero, accounts for most quantiles
        spaced_indices = first_indices[
            np.linspace(0, len(first_indices) - 1, bin_count // 2 + 1).round().astype(np.intp)
        ]
        edges = np.append(edges, compute_trimmed_private_quantiles(values, spaced_indices / (len(values) - 1)))
    return np.unique(edges.astype(np.float32)).astype(np.float64)


def _compute_uniform_quantiles(sorted_values: np.ndarray, quantile_count: int) -> np.ndarray:
    return compute_trimmed_private_quantiles(sorted_values, np.linspace(0, 1, quantile_count))
