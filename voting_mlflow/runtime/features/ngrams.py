"""Tokenization, and TF-IDF vectors of hashed word and character n-grams.

Character classes are fixed code point ranges, so that they do not depend on Python's Unicode version.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.records import check_array_format, check_format, serializable

SPACE, LETTER, SYLLABLE, PUNCTUATION = range(
    4
)  # consecutive letters form a token; a syllable or punctuation mark is one

_SPACE_RANGES = ((0x00, 0x20), (0x7F, 0xA0), (0x2000, 0x200B), (0x2028, 0x202F), (0x3000, 0x3000), (0xFE00, 0xFE0F))
# Thai and Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces.
_SYLLABLE_RANGES = ((0xE00, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF))
_PUNCTUATION_RANGES = (
    *((0x21, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0x7E), (0xA1, 0xBF)),
    *((0x60C, 0x60C), (0x61B, 0x61F), (0x6D4, 0x6D4), (0x964, 0x965), (0x1361, 0x1368)),
    *((0x2010, 0x2027), (0x2030, 0x2BFF), (0x3001, 0x303F), (0xFF01, 0xFF0F), (0xFF1A, 0xFF20), (0x1F000, 0x1FAFF)),
)
_SUPPLEMENTARY_HAN_START = 0x20000  # all higher code points have the same class


def _build_character_classes() -> np.ndarray:
    classes = np.full(_SUPPLEMENTARY_HAN_START + 1, LETTER, dtype=np.uint8)
    for character_class, ranges in (
        (SPACE, _SPACE_RANGES),
        (SYLLABLE, (*_SYLLABLE_RANGES, (_SUPPLEMENTARY_HAN_START, _SUPPLEMENTARY_HAN_START))),
        (PUNCTUATION, _PUNCTUATION_RANGES),
    ):
        for first, last in ranges:
            classes[first : last + 1] = character_class
    return classes


def _format_regex_ranges(*ranges: tuple[int, int]) -> str:
    return "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges)


CHARACTER_CLASSES = _build_character_classes()  # indexed by code point; the last entry applies to all higher ones
_SYLLABLE_CHARACTERS = _format_regex_ranges(*_SYLLABLE_RANGES, (_SUPPLEMENTARY_HAN_START, 0x10FFFF))
_SYLLABLE_PATTERN = re.compile(f"[{_SYLLABLE_CHARACTERS}]")
_TOKEN_PATTERN = re.compile(
    f"[{_SYLLABLE_CHARACTERS}]|[^{_SYLLABLE_CHARACTERS}{_format_regex_ranges(*_SPACE_RANGES, *_PUNCTUATION_RANGES)}]+"
)


def normalize_text(text: str | None) -> str:
    """Return `text` NFKC-normalized and case-folded, or the empty string if it is missing."""
    return unicodedata.normalize("NFKC", text).casefold() if text else ""


def tokenize_text(text: str | None) -> list[str]:
    """Return the words of `text`, without punctuation. In a script without spaces, each character is a word."""
    return _TOKEN_PATTERN.findall(normalize_text(text))


def has_unspaced_script(text: str) -> bool:
    """Return whether `text` contains a script that is written without spaces."""
    return _SYLLABLE_PATTERN.search(text) is not None


WORD_NGRAMS = 0  # word unigrams and bigrams
CHARACTER_NGRAMS = 1
MIN_CHARACTER_NGRAM_LENGTH = 3
MAX_CHARACTER_NGRAM_LENGTH = 5
MAX_NGRAMS_PER_CHARACTER = 3  # for either n-gram type
MAX_TERM_FREQUENCY = 255  # counted in a uint8
FNV_PRIME = np.uint64(0x100000001B3)
GOLDEN_RATIO_HASH = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / the golden ratio
_SPACE_CODE_POINT = 32


class TextBatch(NamedTuple):
    """Normalized texts as one array of code points, which kernels can read."""

    code_points: np.ndarray  # uint32, of all texts concatenated
    offsets: np.ndarray  # (text_count + 1,) offsets into `code_points`

    @classmethod
    def from_strings(cls, texts: Sequence[str | None], max_character_count: int) -> TextBatch:
        """Return the batch of `texts`, each truncated to `max_character_count` before normalization."""
        normalized_texts = [normalize_text(text and text[:max_character_count]) for text in texts]
        code_points = np.frombuffer("".join(normalized_texts).encode("utf-32-le", "replace"), dtype=np.uint32)
        return cls(code_points, np.array([0, *accumulate(map(len, normalized_texts))], dtype=np.int64))


class SparseRows(NamedTuple):
    """A matrix in compressed sparse row (CSR) format."""

    offsets: np.ndarray  # (row_count + 1,) int64
    column_indices: np.ndarray  # int32
    values: np.ndarray  # float32


@serializable
@dataclass(frozen=True)
class NGramVocabulary:
    """The known n-grams of one type, most frequent first. Only their hashes are stored."""

    ngram_type: int
    hashes: np.ndarray  # uint32
    idf_weights: np.ndarray  # float16 inverse document frequencies

    def __len__(self) -> int:
        return len(self.hashes)

    @cached_property
    def _lookup_tables(self) -> tuple[np.ndarray, np.ndarray]:
        return _build_hash_table(self.hashes, 4 << len(self.hashes).bit_length()), self.idf_weights.astype(np.float32)

    def transform(self, texts: TextBatch) -> SparseRows:
        """Return the L2-normalized TF-IDF vector of each text."""
        return SparseRows(*_compute_tfidf(*hash_ngrams(texts, self.ngram_type), *self._lookup_tables))

    def validate_fields(self) -> None:
        check_format(self.ngram_type in (WORD_NGRAMS, CHARACTER_NGRAMS), "n-gram type")
        check_array_format(self.hashes, np.uint32, (None,), "n-gram hashes")
        check_array_format(self.idf_weights, np.float16, (len(self.hashes),), "n-gram IDF weights")


def hash_ngrams(texts: TextBatch, ngram_type: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint32 hashes of all n-grams in `texts`, and the (text_count + 1,) offsets into them."""
    hashes = np.empty(MAX_NGRAMS_PER_CHARACTER * (len(texts.code_points) + len(texts.offsets)), dtype=np.uint32)
    offsets = (_hash_words if ngram_type == WORD_NGRAMS else _hash_characters)(*texts, CHARACTER_CLASSES, hashes)
    return hashes[: offsets[-1]], offsets


@kernel
def _finalize_hash(state: np.uint64) -> np.uint32:
    """Return a 32-bit hash of `state`. It is never 0, which denotes an empty entry in a hash table."""
    return np.uint32(max(((state ^ (state >> np.uint64(29))) * GOLDEN_RATIO_HASH) >> np.uint64(32), np.uint64(1)))


@kernel
def _hash_words(code_points: np.ndarray, offsets: np.ndarray, classes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Write the hashes of word unigrams and bigrams to `hashes`, and return each text's offset."""
    output_offsets = np.zeros(len(offsets), dtype=np.int64)
    hash_count = 0
    for text_index in range(len(offsets) - 1):
        index = offsets[text_index]
        end = offsets[text_index + 1]
        previous_hash = GOLDEN_RATIO_HASH
        while index < end:
            character_class = classes[min(code_points[index], len(classes) - 1)]
            word_hash = (GOLDEN_RATIO_HASH ^ np.uint64(code_points[index])) * FNV_PRIME
            index += 1
            if character_class == SPACE:
                continue
            while (
                character_class == LETTER
                and index < end
                and classes[min(code_points[index], len(classes) - 1)] == LETTER
            ):
                word_hash = (word_hash ^ np.uint64(code_points[index])) * FNV_PRIME
                index += 1
            hashes[hash_count] = _finalize_hash(word_hash)
            hashes[hash_count + 1] = _finalize_hash(previous_hash * GOLDEN_RATIO_HASH + word_hash)
            previous_hash = word_hash
            hash_count = hash_count + 2
        output_offsets[text_index + 1] = hash_count
    return output_offsets


@kernel
def _hash_characters(
    code_points: np.ndarray, offsets: np.ndarray, classes: np.ndarray, hashes: np.ndarray
) -> np.ndarray:
    """Write the hashes of character n-grams to `hashes`, and return each text's offset.

    Each text is padded with a space at both ends, and consecutive spaces are collapsed.
    """
    output_offsets = np.zeros(len(offsets), dtype=np.int64)
    hash_count = 0
    states = np.empty(
        MAX_CHARACTER_NGRAM_LENGTH + 1, dtype=np.uint64
    )  # hash of the n-gram of each length that ends here
    for text_index in range(len(offsets) - 1):
        states[:] = GOLDEN_RATIO_HASH
        states[1] = (GOLDEN_RATIO_HASH ^ np.uint64(_SPACE_CODE_POINT)) * FNV_PRIME
        length = 1
        follows_space = True
        for index in range(offsets[text_index], offsets[text_index + 1] + 1):
            is_space = index == offsets[text_index + 1] or classes[min(code_points[index], len(classes) - 1)] == SPACE
            if is_space and follows_space:
                continue
            character = np.uint64(_SPACE_CODE_POINT) if is_space else np.uint64(code_points[index])
            length = length + 1
            follows_space = is_space
            for ngram_length in range(MAX_CHARACTER_NGRAM_LENGTH, 0, -1):
                states[ngram_length] = (states[ngram_length - 1] ^ character) * FNV_PRIME
                if MIN_CHARACTER_NGRAM_LENGTH <= ngram_length <= length:
                    hashes[hash_count] = _finalize_hash(states[ngram_length])
                    hash_count += 1
        output_offsets[text_index + 1] = hash_count
    return output_offsets


@kernel
def find_hash_table_index(table: np.ndarray, key: np.uint32) -> int:
    """Return the row of `table` that has `key` in column 0, or else the empty row for it, by linear probing.

    The length of `table` must be a power of two.
    """
    table_index = np.int64(key) & (len(table) - 1)
    while table[table_index, 0] != key and table[table_index, 0] != 0:
        table_index = (table_index + 1) & (len(table) - 1)
    return int(table_index)


@kernel
def _build_hash_table(hashes: np.ndarray, size: int) -> np.ndarray:
    """Return a (size, 2) hash table whose rows are a hash and its index in `hashes`."""
    table = np.zeros((size, 2), dtype=np.uint32)
    for column in range(len(hashes)):
        table_index = find_hash_table_index(table, hashes[column])
        table[table_index, 0] = hashes[column]
        table[table_index, 1] = column
    return table


@kernel
def _compute_tfidf(
    hashes: np.ndarray, offsets: np.ndarray, table: np.ndarray, idf_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    output_offsets = np.zeros(len(offsets), dtype=np.int64)
    nonzero_count = 0
    column_indices = np.empty(len(hashes), dtype=np.int32)
    values = np.empty(len(hashes), dtype=np.float32)
    term_frequencies = np.zeros(len(idf_weights), dtype=np.uint8)
    for text_index in range(len(offsets) - 1):
        for index in range(offsets[text_index], offsets[text_index + 1]):
            table_index = find_hash_table_index(table, hashes[index])
            if table[table_index, 0] != 0:
                column = table[table_index, 1]
                column_indices[nonzero_count] = column
                nonzero_count += term_frequencies[column] == 0
                term_frequencies[column] = min(term_frequencies[column] + 1, MAX_TERM_FREQUENCY)
        squared_norm = 0.0
        for index in range(output_offsets[text_index], nonzero_count):
            values[index] = (
                np.sqrt(np.float32(term_frequencies[column_indices[index]])) * idf_weights[column_indices[index]]
            )
            squared_norm += values[index] ** 2
            term_frequencies[column_indices[index]] = 0
        values[output_offsets[text_index] : nonzero_count] *= np.float32(1 / np.sqrt(squared_norm + 1e-12))
        output_offsets[text_index + 1] = nonzero_count
    return output_offsets, column_indices[:nonzero_count], values[:nonzero_count]


def multiply_sparse_dense(rows: SparseRows, matrix: np.ndarray) -> np.ndarray:
    """Return `rows @ matrix` as float32. Column indices of at least `len(matrix)` are ignored."""
    return _multiply_csr_dense(*rows, matrix)


@kernel
def _multiply_csr_dense(
    offsets: np.ndarray, column_indices: np.ndarray, values: np.ndarray, matrix: np.ndarray
) -> np.ndarray:
    out = np.zeros((len(offsets) - 1, matrix.shape[1]), dtype=np.float32)
    for row in range(len(out)):
        for index in range(offsets[row], offsets[row + 1]):
            column = np.uintp(column_indices[index])
            value = values[index]
            if column < len(matrix):
                for lane in range(matrix.shape[1]):
                    out[row, lane] += value * matrix[column, lane]
    return out
