"""Member-specific views of the feature matrix: scaled and imputed transforms, and target encodings for trees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable

IDENTITY_TRANSFORM = "features"  # the name of the untransformed feature matrix
# Rows per feature-major matrix. With a power of two, all its columns would map to the same cache sets.
BLOCK_ROW_COUNT = 480

# The operations of a step, where z = (value - shift) * scale:
LINEAR = 0  # z
SOFT_CLIP = 1  # z, smoothly clipped to ±3
RAMP = 2  # z, clipped to ±1
RANK = 3  # the value's interpolated rank in row `shift` of the knots, mapped to ±scale
EQUALS = 4  # scale if value == shift, else 0
IS_MISSING = 5  # scale if the value is missing, else 0

STEP_DTYPE = np.dtype([("source", "<i4"), ("operation", "<i4"), ("shift", "<f4"), ("scale", "<f4"), ("gap", "<f4")])


@serializable
@dataclass(frozen=True)
class FeatureTransform:
    """An elementwise mapping to a scaled matrix without missing values, for members that are not trees."""

    steps: np.ndarray  # one STEP_DTYPE record per output column; `gap` replaces a missing value
    knots: np.ndarray  # (ranked_feature_count, quantile_count) float32

    def validate_fields(self, feature_count: int) -> None:
        check_array_format(self.steps, STEP_DTYPE, (None,), "transform steps")
        check_array_format(self.knots, np.float32, (None, None), "transform knots")
        check_format(self.knots.shape[1] >= 2, "transform knots")
        check_index_bounds(self.steps["source"], feature_count, "transform sources")
        check_index_bounds(self.steps["shift"][self.steps["operation"] == RANK], len(self.knots), "transform knots")

    def transform(self, features: np.ndarray) -> np.ndarray:
        """Return the (row_count, len(steps)) float32 transform of `features`."""
        out = np.empty((len(features), len(self.steps)), dtype=np.float32)
        _apply_steps(features, self.steps, self.knots, out)
        return out


@kernel
def _apply_steps(features: np.ndarray, steps: np.ndarray, knots: np.ndarray, out: np.ndarray) -> None:
    one = np.float32(1)
    for row in range(features.shape[0]):
        for column in range(len(steps)):
            step = steps[column]
            raw_value = features[row, np.uintp(step.source)]
            value = step.gap if np.isnan(raw_value) else raw_value
            z = (value - step.shift) * step.scale
            if step.operation == RAMP:
                z = min(max(z, -one), one)
            elif step.operation == EQUALS:
                z = step.scale * np.float32(raw_value == step.shift)
            elif step.operation == SOFT_CLIP:
                z = z / np.sqrt(one + z * z / np.float32(9))
            elif step.operation == IS_MISSING:
                z = step.scale * np.float32(np.isnan(raw_value))
            elif step.operation == RANK:
                knot_row = int(step.shift)
                last_knot = knots.shape[1] - 1
                less_count = less_equal_count = 0
                for knot in range(last_knot + 1):
                    less_count += knots[knot_row, knot] < value
                    less_equal_count += knots[knot_row, knot] <= value
                rank = min(max((less_count + less_equal_count - 1) / 2, 0), last_knot)
                if less_count == less_equal_count and 0 < less_count <= last_knot:
                    rank += (value - knots[knot_row, less_count - 1]) / (
                        knots[knot_row, less_count] - knots[knot_row, less_count - 1]
                    ) - 0.5
                z = np.float32((2 * rank / last_knot - 1) * step.scale)
            out[row, column] = z


@serializable
@dataclass(frozen=True)
class TargetEncodings:
    """Additional tree features, each of which replaces a level code by a value learned for that level."""

    feature_count: int  # also the column index of the first encoding
    source_indices: np.ndarray  # for each encoding, the feature that contains its level codes
    offsets: np.ndarray  # (encoding_count + 1,) offsets into `values`; a table's first value is for unknown levels
    values: np.ndarray

    @classmethod
    def from_tables(cls, feature_count: int, tables: Sequence[tuple[int, np.ndarray]]) -> TargetEncodings:
        """Return the encodings of `tables`, each a source feature's index and its lookup table."""
        return cls(
            feature_count,
            np.array([source for source, _ in tables], dtype=np.int32),
            np.cumsum([0, *(len(table) for _, table in tables)], dtype=np.int32),
            np.concatenate([np.empty(0), *(table for _, table in tables)], dtype=np.float32),
        )

    @classmethod
    def merge_encodings(
        cls, models: Sequence[tuple[TargetEncodings, np.ndarray]]
    ) -> tuple[TargetEncodings, list[np.ndarray]]:
        """Return the encodings that `models` use, merged, and each model's remapped column indices.

        Each model is a pair of its encodings and the indices of the columns that it reads.
        """
        feature_count = models[0][0].feature_count
        tables: list[tuple[int, np.ndarray]] = []
        remapped_indices = []
        for encodings, column_indices in models:
            index_map = np.arange(feature_count + len(encodings.source_indices), dtype=np.int32)
            for index in np.unique(column_indices[column_indices >= feature_count]) - feature_count:
                index_map[feature_count + index] = feature_count + len(tables)
                tables.append(
                    (
                        encodings.source_indices[index],
                        encodings.values[encodings.offsets[index] : encodings.offsets[index + 1]],
                    )
                )
            remapped_indices.append(index_map[column_indices])
        return cls.from_tables(feature_count, tables), remapped_indices

    def validate_fields(self, feature_count: int) -> int:
        """Validate the arrays, and return the number of features including the encodings."""
        check_format(self.feature_count == feature_count, "target encoding feature count")
        check_array_format(self.source_indices, np.int32, (None,), "target encoding sources")
        check_index_bounds(self.source_indices, feature_count, "target encoding sources")
        check_array_format(self.offsets, np.int32, (len(self.source_indices) + 1,), "target encoding offsets")
        check_format(self.offsets[0] == 0 and (self.offsets[1:] > self.offsets[:-1]).all(), "target encoding offsets")
        check_array_format(self.values, np.float32, (int(self.offsets[-1]),), "target encoding values")
        return feature_count + len(self.source_indices)

    def build_feature_major_matrix(self, features: np.ndarray) -> np.ndarray:
        """Return (feature_count + encoding_count, row_count), so that tree kernels read each feature contiguously."""
        feature_major = np.empty((self.feature_count + len(self.source_indices), len(features)), dtype=np.float32)
        feature_major[: self.feature_count] = features.T
        if len(self.source_indices):
            _write_target_encodings(feature_major, self.source_indices, self.offsets, self.values)
        return feature_major


@kernel
def _write_target_encodings(
    feature_major: np.ndarray, source_indices: np.ndarray, offsets: np.ndarray, values: np.ndarray
) -> None:
    feature_count = feature_major.shape[0] - len(source_indices)
    for encoding in range(len(source_indices)):
        level_count = offsets[encoding + 1] - offsets[encoding] - 1
        for row in range(feature_major.shape[1]):
            code = feature_major[source_indices[encoding], row]
            feature_major[feature_count + encoding, row] = values[
                offsets[encoding] + (int(code) + 1 if 0 <= code < level_count else 0)
            ]
