"""The interface of a feature block: a group of adjacent features that one encoder computes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from voting_mlflow.runtime.schema import ParsedRows, Schema

SourceColumns = tuple[str, ...]  # the input columns from which one feature is derived


@dataclass(frozen=True)
class BlockInputShape:
    """The number of columns of each type that a block may read."""

    numeric_count: int  # columns of `ParsedRows.numbers`
    categorical_count: int  # columns of `ParsedRows.codes`
    feature_count: int  # features of the previous blocks


class FeatureBlock(ABC):
    """A fitted encoder that writes adjacent columns of the feature matrix."""

    name: ClassVar[str]

    @property
    @abstractmethod
    def feature_count(self) -> int:
        """The number of features that the block writes."""

    @abstractmethod
    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        """Write `feature_count` columns of the float32 `features` from index `start`. Previous columns are readable."""

    @abstractmethod
    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        """Return the input columns of each feature, given those of the previous blocks' features."""

    @abstractmethod
    def validate_fields(self, input_shape: BlockInputShape) -> None:
        """Raise `ModelFormatError` for an invalid shape or index, since kernels do not check bounds."""


def merge_source_columns(sources: Sequence[SourceColumns]) -> SourceColumns:
    """Return the distinct column names in `sources`, in order of first occurrence."""
    return tuple(dict.fromkeys(name for names in sources for name in names))
