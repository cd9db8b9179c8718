"""Encoders for text columns, which reduce sparse n-grams to a few dense features that any member can read."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voting_mlflow.runtime.compute import count_usable_cores
from voting_mlflow.runtime.features.base import BlockInputShape, FeatureBlock, SourceColumns
from voting_mlflow.runtime.features.ngrams import NGramVocabulary, TextBatch, multiply_sparse_dense
from voting_mlflow.runtime.records import check_array_format, check_format, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema

_CHUNK_TEXT_COUNT = 256  # small enough for the hashes to stay in the CPU cache
_WORD_PATTERN = re.compile(r"\w+")


@serializable
@dataclass(frozen=True)
class TextBlock(FeatureBlock):
    """The scores of linear models on n-grams, then the principal components of the words, then the log length."""

    name = "text"

    column_index: int
    max_character_count: int  # longer texts are truncated
    word_vocabulary: NGramVocabulary
    character_vocabulary: NGramVocabulary
    coefficients: np.ndarray  # (word n-grams + character n-grams, score_count) float16
    components: np.ndarray  # (most frequent word n-grams, component_count) float16

    @property
    def feature_count(self) -> int:
        return int(self.coefficients.shape[1] + self.components.shape[1] + 1)

    @cached_property
    def _float32_matrices(self) -> tuple[np.ndarray, ...]:
        coefficients = np.split(self.coefficients.astype(np.float32), [len(self.word_vocabulary)])
        return *coefficients, self.components.astype(np.float32)

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        texts = rows.levels[self.column_index]
        codes = rows.codes[:, self.column_index]
        if len(texts) > len(codes):  # a slice of a larger table: skip its unused texts
            used_codes, codes = np.unique(codes, return_inverse=True)
            texts = [texts[code] for code in used_codes]
        if len(texts) <= _CHUNK_TEXT_COUNT:
            encoded = self._encode_texts(texts)
        else:
            chunks = (
                texts[chunk_start : chunk_start + _CHUNK_TEXT_COUNT]
                for chunk_start in range(0, len(texts), _CHUNK_TEXT_COUNT)
            )
            with ThreadPoolExecutor(count_usable_cores()) as executor:
                encoded = np.concatenate(list(executor.map(self._encode_texts, chunks)))
        features[:, start : start + self.feature_count] = encoded[codes]

    def _encode_texts(self, raw_texts: Sequence[str | None]) -> np.ndarray:
        texts = TextBatch.from_strings(raw_texts, self.max_character_count)
        word_coefficients, character_coefficients, components = self._float32_matrices
        word_rows = self.word_vocabulary.transform(texts)
        scores = multiply_sparse_dense(word_rows, word_coefficients)
        if len(self.character_vocabulary):
            scores += multiply_sparse_dense(self.character_vocabulary.transform(texts), character_coefficients)
        return np.concatenate(
            [scores, multiply_sparse_dense(word_rows, components), compute_log_lengths(texts)], axis=1
        )

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.categorical_columns[self.column_index].name,)] * self.feature_count

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_format(
            0 <= self.column_index < input_shape.categorical_count and self.max_character_count > 0, "text column"
        )
        self.word_vocabulary.validate_fields()
        self.character_vocabulary.validate_fields()
        check_array_format(
            self.coefficients,
            np.float16,
            (len(self.word_vocabulary) + len(self.character_vocabulary), None),
            "text coefficients",
        )
        check_array_format(self.components, np.float16, (None, None), "text components")


def compute_log_lengths(texts: TextBatch) -> np.ndarray:
    """Return (text_count, 1): log(1 + character count)."""
    return np.log1p(texts.offsets[1:, None] - texts.offsets[:-1, None])


@serializable
@dataclass(frozen=True)
class WordIndicatorBlock(FeatureBlock):
    """The log word count of a text, and an indicator for each frequent word. Only models of format 1 have it."""

    name = "word flags"

    column_index: int
    tokens: tuple[str, ...]

    @property
    def feature_count(self) -> int:
        return 1 + len(self.tokens)

    @cached_property
    def _token_indices(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens, 1)}

    def write_features(self, rows: ParsedRows, features: np.ndarray, start: int) -> None:
        texts = rows.levels[self.column_index]
        encoded = np.zeros((len(texts), self.feature_count), dtype=np.float32)
        for text_features, text in zip(encoded, texts, strict=True):
            words = _WORD_PATTERN.findall((text or "").casefold())
            text_features[0] = math.log1p(len(words))
            text_features[[self._token_indices[word] for word in words if word in self._token_indices]] = 1
        features[:, start : start + self.feature_count] = encoded[rows.codes[:, self.column_index]]

    def get_source_columns(self, schema: Schema, previous_sources: Sequence[SourceColumns]) -> list[SourceColumns]:
        return [(schema.categorical_columns[self.column_index].name,)] * self.feature_count

    def validate_fields(self, input_shape: BlockInputShape) -> None:
        check_format(0 <= self.column_index < input_shape.categorical_count, "text column index out of range")
