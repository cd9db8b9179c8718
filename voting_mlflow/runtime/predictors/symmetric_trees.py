"""CatBoost's symmetric (oblivious) trees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.transforms import BLOCK_ROW_COUNT, IDENTITY_TRANSFORM, TargetEncodings
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor, score_in_batches
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable


@serializable
@dataclass(frozen=True)
class SymmetricTreePredictor(Predictor):
    """A sum of trees with one split per level. The outcomes of the splits are the bits of the leaf index."""

    feature_indices: np.ndarray  # (tree_count, depth) int32
    thresholds: np.ndarray  # (tree_count, depth) float32; level d sets bit d if x > threshold, so not for NaN
    leaf_values: np.ndarray  # (tree_count, 2**depth, output_count) float32
    bias: np.ndarray  # (output_count,)
    encodings: TargetEncodings
    transform_name: str = IDENTITY_TRANSFORM

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        return score_in_batches(self._compute_scores, inputs.get_matrix(self.transform_name), BLOCK_ROW_COUNT)

    def _compute_scores(self, features: np.ndarray) -> np.ndarray:
        scores = np.zeros((len(features), len(self.bias)))
        _add_tree_scores(
            self.encodings.build_feature_major_matrix(features),
            self.feature_indices,
            self.thresholds,
            self.leaf_values,
            np.empty(len(features), dtype=np.uint32),
            scores,
        )
        return scores + self.bias

    def estimate_row_microseconds(self) -> float:
        return len(self.feature_indices) * (1 + 0.5 * len(self.bias)) / 1000

    def validate_fields(self, feature_count: int) -> int:
        check_array_format(self.bias, np.float64, (None,), "tree bias")
        check_array_format(self.feature_indices, np.int32, (None, None), "tree columns")
        check_index_bounds(self.feature_indices, self.encodings.validate_fields(feature_count), "tree columns")
        check_array_format(self.thresholds, np.float32, self.feature_indices.shape, "tree thresholds")
        tree_count, depth = self.feature_indices.shape
        check_format(depth <= 16, "tree depth")
        check_array_format(self.leaf_values, np.float32, (tree_count, 2**depth, len(self.bias)), "tree leaves")
        return len(self.bias)

    @classmethod
    def from_average(cls, predictors: Sequence[SymmetricTreePredictor]) -> SymmetricTreePredictor:
        encodings, feature_indices = TargetEncodings.merge_encodings(
            [(predictor.encodings, predictor.feature_indices) for predictor in predictors]
        )
        return cls(
            np.concatenate(feature_indices),
            np.concatenate([predictor.thresholds for predictor in predictors]),
            np.concatenate([predictor.leaf_values for predictor in predictors]) / np.float32(len(predictors)),
            np.mean([predictor.bias for predictor in predictors], axis=0),
            encodings,
        )


@kernel
def _add_tree_scores(
    feature_major: np.ndarray,
    feature_indices: np.ndarray,
    thresholds: np.ndarray,
    leaf_values: np.ndarray,
    leaf_indices: np.ndarray,
    scores: np.ndarray,
) -> None:
    for tree in range(feature_indices.shape[0]):
        for row in range(len(leaf_indices)):
            leaf_indices[row] = 0
        for level in range(feature_indices.shape[1]):
            column = np.uintp(feature_indices[tree, level])
            threshold = thresholds[tree, level]
            bit = np.uint32(1 << level)
            for row in range(len(leaf_indices)):
                leaf_indices[row] |= bit * np.uint32(feature_major[column, row] > threshold)
        for output in range(scores.shape[1]):
            for row in range(len(leaf_indices)):
                scores[row, output] += leaf_values[tree, leaf_indices[row], output]
