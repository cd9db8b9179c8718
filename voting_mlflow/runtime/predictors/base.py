"""The `Predictor` interface, its input batch, and a wrapper that adds a linear trend to any predictor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from voting_mlflow.runtime.features.transforms import IDENTITY_TRANSFORM, FeatureTransform
from voting_mlflow.runtime.records import check_format, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema

MAX_INPUT_MAGNITUDE = 1e30  # limits the values passed to other libraries, many of which compute in float32


@dataclass
class EncodedBatch:
    """Parsed rows and their features. Each transform is computed once and cached for all members."""

    schema: Schema
    rows: ParsedRows
    features: np.ndarray
    transforms: Mapping[str, FeatureTransform]
    _matrices: dict[str, np.ndarray] = field(default_factory=dict)

    def get_matrix(self, transform_name: str) -> np.ndarray:
        """Return the (row_count, column_count) float32 matrix of the named transform."""
        if transform_name == IDENTITY_TRANSFORM:
            return self.features
        if transform_name not in self._matrices:
            self._matrices[transform_name] = self.transforms[transform_name].transform(self.features)
        return self._matrices[transform_name]

    def take(self, index: np.ndarray | slice) -> EncodedBatch:
        """Return the batch of the rows at `index`."""
        return EncodedBatch(self.schema, self.rows.take(index), self.features[index], self.transforms)

    @cached_property
    def is_all_finite_numeric(self) -> bool:
        """Whether all columns are numeric or boolean, and all values are within ±`MAX_INPUT_MAGNITUDE`."""
        numbers = self.rows.numbers
        is_all_numeric = all(column.column_type in ("number", "boolean") for column in self.schema.columns)
        return is_all_numeric and bool(
            numbers.min(initial=0) > -MAX_INPUT_MAGNITUDE and numbers.max(initial=0) < MAX_INPUT_MAGNITUDE
        )

    @cached_property
    def compact_rows(self) -> ParsedRows:
        """The rows, without the levels that do not occur in this batch."""
        return self.rows.drop_unused_levels()


class Predictor(ABC):
    """The fitted model of a member. It reads the transform named `transform_name`."""

    transform_name: str

    @abstractmethod
    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        """Return the raw scores, (row_count, output_count) float64."""

    @abstractmethod
    def validate_fields(self, feature_count: int) -> int:
        """Validate the arrays for an input of `feature_count` columns, and return the number of outputs."""

    @abstractmethod
    def estimate_row_microseconds(self) -> float:
        """Return the approximate cost per row in a batch. It is not timed, so that selection is reproducible."""

    def predict_class_indices(self, inputs: EncodedBatch) -> np.ndarray | None:
        """Return each row's class index if that is faster than computing the scores, and otherwise None."""
        return None

    @classmethod
    def from_average(cls, predictors: Sequence[Self]) -> Self:
        """Return one predictor whose scores are the mean of the scores of `predictors`."""
        raise NotImplementedError(f"{cls.__name__} does not support averaging. Fit it once on all rows.")


def score_in_batches(
    compute_scores: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray, batch_size: int
) -> np.ndarray:
    """Apply `compute_scores` to `batch_size` rows at a time, so that intermediate arrays stay in the CPU cache."""
    if len(matrix) <= batch_size:
        return compute_scores(matrix)
    return np.concatenate(
        [compute_scores(matrix[start : start + batch_size]) for start in range(0, len(matrix), batch_size)]
    )


@serializable
@dataclass(frozen=True)
class TrendPredictor(Predictor):
    """A linear trend in time plus a predictor of the residuals, since trees and kernels do not extrapolate."""

    residual_predictor: Predictor
    time_column_index: int
    origin_time: float  # the time at which the trend is zero
    slope: float
    end_time: float  # approximately the last training time; replaces a missing time
    transform_name: str

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        times = inputs.rows.numbers[:, self.time_column_index, None]
        return self.residual_predictor.predict(inputs) + self.slope * (
            np.where(np.abs(times) < MAX_INPUT_MAGNITUDE, times, self.end_time) - self.origin_time
        )

    def estimate_row_microseconds(self) -> float:
        return self.residual_predictor.estimate_row_microseconds()

    def validate_fields(self, feature_count: int) -> int:
        check_format(
            self.transform_name == self.residual_predictor.transform_name and self.time_column_index >= 0, "trend"
        )
        return self.residual_predictor.validate_fields(feature_count)

    @classmethod
    def from_average(cls, predictors: Sequence[TrendPredictor]) -> TrendPredictor:
        """Average the residual predictors. All `predictors` must be fitted on the same rows, and so share a trend."""
        return replace(
            predictors[0],
            residual_predictor=type(predictors[0].residual_predictor).from_average(
                [predictor.residual_predictor for predictor in predictors]
            ),
        )
