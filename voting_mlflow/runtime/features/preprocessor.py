"""Conversion of parsed rows to the float32 feature matrix that all built-in members share."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from voting_mlflow.runtime.features.base import BlockInputShape, FeatureBlock, SourceColumns
from voting_mlflow.runtime.features.categorical import CategoricalBlock, CategoryEncoder
from voting_mlflow.runtime.records import check_format, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema


@serializable
@dataclass(frozen=True)
class Preprocessor:
    """A sequence of feature blocks. Each block may read the parsed rows and the features of previous blocks."""

    blocks: tuple[FeatureBlock, ...]

    @cached_property
    def feature_count(self) -> int:
        return sum(block.feature_count for block in self.blocks)

    @cached_property
    def block_offsets(self) -> list[tuple[FeatureBlock, int]]:
        """Each non-empty block, with the index of its first feature."""
        offsets = accumulate((block.feature_count for block in self.blocks), initial=0)
        return [(block, start) for block, start in zip(self.blocks, offsets, strict=False) if block.feature_count]

    def get_feature_indices(self, name: str) -> list[int]:
        """Return the indices of the features of all blocks with this `name`."""
        return [
            start + index
            for block, start in self.block_offsets
            if block.name == name
            for index in range(block.feature_count)
        ]

    def sources(self, schema: Schema) -> list[SourceColumns]:
        """Return, for each feature, the input columns from which it is derived."""
        sources: list[SourceColumns] = []
        for block, _ in self.block_offsets:
            sources += block.get_source_columns(schema, sources)
        return sources

    def transform(self, rows: ParsedRows) -> np.ndarray:
        """Return the (row_count, feature_count) float32 feature matrix."""
        features = np.empty((len(rows), self.feature_count), dtype=np.float32)
        for block, start in self.block_offsets:
            block.write_features(rows, features, start)
        return features

    def validate_fields(self, numeric_count: int, categorical_count: int) -> None:
        """Raise `ModelFormatError` if a block is invalid for a schema with these column counts."""
        check_format(all(isinstance(block, FeatureBlock) for block in self.blocks), "feature blocks")
        for block, start in self.block_offsets:
            block.validate_fields(BlockInputShape(numeric_count, categorical_count, start))

    @property
    def category_encoders(self) -> tuple[CategoryEncoder, ...]:
        return self._categorical_block.encoders

    def encode_categories(self, rows: ParsedRows) -> np.ndarray:
        """Return (row_count, encoder_count) level codes. An unknown level is NaN, even if it has a bucket."""
        return self._categorical_block.look_up_codes(rows, CategoryEncoder.encode_levels)

    @cached_property
    def _categorical_block(self) -> CategoricalBlock:
        return next((block for block in self.blocks if isinstance(block, CategoricalBlock)), CategoricalBlock(()))
