"""The rows that converters read, and the error for a part of a model that they cannot convert."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voting_mlflow.errors import InputError
from voting_mlflow.export.graph import Tensor, concatenate
from voting_mlflow.export.strings import DecodedStrings
from voting_mlflow.runtime.features.categorical import CategoryEncoder
from voting_mlflow.runtime.schema import Schema


class UnsupportedModelError(InputError):
    """A part of the model has no ONNX equivalent."""

    def __init__(self, part: str, remedy: str) -> None:
        super().__init__(f"The model cannot be exported, because ONNX cannot express {part}. {remedy}")


@dataclass(frozen=True)
class SymbolicRows:
    """The counterpart of `ParsedRows` in the graph."""

    schema: Schema
    columns: Mapping[str, Tensor]  # by name, each (row_count, 1)
    categories: Sequence[CategoryEncoder]

    def get_numbers(self, column_index: int) -> Tensor:
        """Return (row_count, 1) float64, by index among the numeric columns."""
        return self.columns[self.schema.numeric_columns[column_index].name]

    def get_strings(self, column_index: int) -> Tensor:
        """Return (row_count,) strings, by index among the categorical columns."""
        return self.columns[self.schema.categorical_columns[column_index].name].reshape(-1)

    def get_known_levels(self, column_index: int) -> tuple[str | None, ...]:
        """Return the levels of a categorical column that the model stores by name."""
        return next((category.levels for category in self.categories if category.column_index == column_index), ())

    def find_known_levels(self, column_index: int) -> Tensor:
        """Return each row's index in `get_known_levels`, or -1."""
        levels = self.get_known_levels(column_index)
        return self.get_strings(column_index).map_keys({level or "": index for index, level in enumerate(levels)})

    def create_empty_matrix(self) -> Tensor:
        """Return a float32 tensor of shape (row_count, 0)."""
        return next(iter(self.columns.values())).fill_like(0, np.float32).slice_columns(0, 0)

    @cached_property
    def numbers(self) -> Tensor:
        """All numeric columns, (row_count, column_count) float64."""
        return concatenate([self.columns[column.name] for column in self.schema.numeric_columns])

    @cached_property
    def strings(self) -> DecodedStrings:
        """The characters of all categorical columns, which share one decoder."""
        known_levels = [level for category in self.categories for level in category.levels if level]
        columns = [self.columns[column.name] for column in self.schema.categorical_columns]
        unknown_mask = concatenate([self.find_known_levels(index).unsqueeze(1) for index in range(len(columns))]) < 0
        return DecodedStrings(columns, unknown_mask, known_levels)
