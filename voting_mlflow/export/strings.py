"""Category values as matrices of characters, from which hashes, numbers and n-grams are computed.

No ONNX operator returns the characters of a string. The graph therefore splits each distinct value at spaces, and
reads each character's index in an alphabet bit by bit, with one regular expression per position and bit.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from voting_mlflow.export.graph import Tensor, concatenate
from voting_mlflow.runtime.features.ngrams import normalize_text
from voting_mlflow.runtime.parsing import BOOLEAN_TOKENS, MISSING_VALUE_TOKENS

MAX_WORD_LENGTH = 64  # characters that are read between two spaces
PADDING = 0  # the symbol after the end of a string
_PLACEHOLDER = "0"  # always among the distinct values
_UNKNOWN_CHARACTER = "\ufffd"  # replaces every character outside the alphabet
# White space, ASCII, Latin-1 and Latin Extended-A, Greek, Cyrillic, dashes, quotation marks and the euro sign.
_BASE_RANGES = (
    *((0x09, 0x0D), (0x20, 0x7E), (0xA0, 0x17F), (0x386, 0x3CE), (0x400, 0x45F)),
    *((0x2013, 0x2014), (0x2018, 0x2019), (0x201C, 0x201D), (0x20AC, 0x20AC)),
)
_CRC_MASK = 0xFFFFFFFF
_CRC_TABLE = [zlib.crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)]


def compute_checksum(text: str | None) -> int:
    """Return the CRC-32 that the graph computes for `text`. A missing value has that of the empty string."""
    return zlib.crc32((text or "").encode("utf-8", "replace"))


def build_alternation(words: Iterable[str]) -> str:
    """Return an RE2 pattern for any of `words`, with optional white space around it."""
    escaped_words = ("".join(map(_escape_character, word)) for word in sorted(words))
    return rf"\s*(?:{'|'.join(escaped_words)})\s*"


def _escape_character(character: str) -> str:
    return rf"\x{ord(character):02x}" if re.fullmatch(r"[^0-9A-Za-z]", character) and character.isascii() else character


def shift_left(matrix: Tensor, distance: int = 1) -> Tensor:
    """Return, for each element, the one `distance` columns later, or zero."""
    return matrix.apply_indexed("Pad", [0, 0, 0, distance]).slice_columns(distance)


def shift_right(matrix: Tensor) -> Tensor:
    """Return, for each element, the previous one, or zero."""
    return matrix.apply_indexed("Pad", [0, 1, 0, 0]).slice_columns(0, -1)


def compact_rows(symbols: Tensor, keep_mask: Tensor) -> Tensor:
    """Return the selected symbols of each row, left-aligned and followed by at least one `PADDING`."""
    keep_mask &= symbols > PADDING
    destinations = keep_mask.count_cumulatively().where(keep_mask, 0)  # column 0 receives the discarded symbols
    buffer = symbols.fill_like(PADDING).apply_indexed("Pad", [0, 1, 0, 1])
    scattered = buffer.apply("ScatterElements", destinations, symbols, axis=1)
    return scattered.apply_indexed("Slice", [1], destinations.max().max(0, keepdims=True) + 2, [1])


def _find_distinct(strings: Tensor) -> list[Tensor]:
    """Return the distinct elements of `strings`, and each element's index among them, in the shape of `strings`."""
    # The extra value keeps all later tensors non-empty, even if every string is.
    values = concatenate([strings.graph.add_constant([_PLACEHOLDER], object), strings.reshape(-1)], axis=0)
    distinct, _, indices = strings.graph.add_node("Unique", [values], [object, np.int64, np.int64])
    return [distinct, indices.apply_indexed("Slice", [1], values.get_shape()).apply("Reshape", strings.get_shape())]


class DecodedStrings:
    """The distinct values of all category columns. A matrix has one row of symbols (alphabet indices) per value.

    Known levels are looked up by name, so only the values in `unknown_mask`, (row_count, column_count), are decoded.
    """

    def __init__(self, columns: Sequence[Tensor], unknown_mask: Tensor, known_levels: Iterable[str]) -> None:
        characters = {chr(code) for first, last in _BASE_RANGES for code in range(first, last + 1)}
        characters.update(*(level + level.upper() for level in known_levels))
        characters.update(*map(normalize_text, list(characters)))
        self.alphabet: list[str] = ["\0", _UNKNOWN_CHARACTER, *sorted(characters - {"\0", _UNKNOWN_CHARACTER})]
        self._symbols = {character: symbol for symbol, character in enumerate(self.alphabet)}
        self._values, self._value_indices = _find_distinct(concatenate(columns).where(unknown_mask, _PLACEHOLDER))
        self._has_unknown_value = unknown_mask.cast(np.int64).reshape(-1).sum(0) > 0
        self.levels = self._values.graph.compute_if(
            self._has_unknown_value, self._decode_levels, np.full((1, 1), PADDING, dtype=np.int64)
        )

    def compute_if_unknown(self, compute: Callable[[], Tensor], dtype: DTypeLike, *shape: int) -> Tensor:
        """Return `compute()`, of shape (value_count, *shape). Its nodes are skipped if no value is unknown."""
        return self._values.graph.compute_if(self._has_unknown_value, compute, np.zeros((1, *shape), dtype=dtype))

    def expand_to_rows(self, values: Tensor, column_index: int) -> Tensor:
        """Return, from `values` with one entry per distinct value, the entry of each row of a column."""
        return values.take(self._value_indices.take(column_index), axis=0)

    def get_symbol(self, character: str) -> int:
        """Return the index of `character` in the alphabet."""
        return self._symbols[character]

    def match_characters(self, symbols: Tensor, predicate: Callable[[str], bool]) -> Tensor:
        """Return `predicate` of each symbol's character."""
        return symbols.index_into([predicate(character) for character in self.alphabet], bool)

    def _decode_words(self, words: Tensor) -> Tensor:
        """Return (word_count, length) symbols. The symbol of an unknown character is 1, so bit 0 uses a negation."""
        words = words.unsqueeze(1)
        symbols = words.graph.add_constant(0, np.int64)
        for bit in range((len(self.alphabet) - 1).bit_length()):
            members = [character for symbol, character in enumerate(self.alphabet) if (symbol >> bit & 1) == (bit > 0)]
            character_class = f"[{'' if bit else '^'}{''.join(map(_escape_character, members))}]"
            flags = [words.matches(f"(?s).{{{index}}}{character_class}.*") for index in range(MAX_WORD_LENGTH)]
            symbols += concatenate(flags).cast(np.int64) * (1 << bit)
        return compact_rows(symbols, symbols > PADDING)

    def _strip_whitespace(self, symbols: Tensor) -> Tensor:
        is_visible = ~self.match_characters(symbols, str.isspace) & (symbols > PADDING)
        is_inside = (is_visible.count_cumulatively() > 0) & (is_visible.count_cumulatively(reverse=True) > 0)
        return compact_rows(symbols, is_inside)

    @property
    def _is_integer_with_zero_fraction(self) -> Tensor:
        return self._values.matches(r"\s*-?\d+\.0+\s*").unsqueeze(1)

    def _decode_levels(self) -> Tensor:
        """Return the symbols of `parse_level(value)`."""
        words = self._values.graph.add_node("StringSplit", [self._values], [object, np.int64], delimiter=" ")[0]
        distinct_words, word_indices = _find_distinct(words)
        word_symbols = self._decode_words(distinct_words)
        spaces = word_symbols.take([0]).fill_like(self.get_symbol(" "))
        symbols = self._strip_whitespace(concatenate([word_symbols, spaces]).take(word_indices, axis=0).reshape(0, -1))
        symbols = symbols.where(~symbols.equals(self.get_symbol("\xa0")), self.get_symbol(" "))
        is_fraction = symbols.equals(self.get_symbol(".")).count_cumulatively() > 0
        return compact_rows(symbols, ~(is_fraction & self._is_integer_with_zero_fraction))

    def _replace_symbols(self, symbols: Tensor, replacements: Sequence[Sequence[int]]) -> Tensor:
        """Replace each symbol by its sequence in `replacements`."""
        table = np.zeros((len(replacements), max(map(len, replacements))), dtype=np.int64)
        for row, replacement in zip(table, replacements, strict=True):
            row[: len(replacement)] = list(replacement)
        expanded = symbols.index_into(table).reshape(0, -1)
        return compact_rows(expanded, expanded > PADDING)

    def normalize_symbols(self, symbols: Tensor) -> Tensor:
        """Apply NFKC normalization and case folding to each character."""
        replacements = [
            [self._symbols.get(part, 1) for part in normalize_text(character)] for character in self.alphabet
        ]
        return self._replace_symbols(symbols, replacements)

    def collapse_spaces(self, symbols: Tensor, is_space: Tensor) -> Tensor:
        """Replace each run of symbols for which `is_space` is true by one space."""
        is_repeated = is_space & (shift_right(is_space.cast(np.int64)) > 0)
        return compact_rows(symbols.where(~is_space, self.get_symbol(" ")), ~is_repeated)

    def _compute_checksums(self, symbols: Tensor) -> Tensor:
        def update_checksum(state: Tensor, byte: Tensor) -> Tensor:
            return (((state ^ byte) % 256).index_into(_CRC_TABLE) ^ (state / 256)).where(byte > 0, state)

        encoded = self._replace_symbols(symbols, [character.encode("utf-8", "replace") for character in self.alphabet])
        return symbols.graph.accumulate(update_checksum, _CRC_MASK, encoded).take(-1) ^ _CRC_MASK

    @cached_property
    def level_checksums(self) -> Tensor:
        """`compute_checksum(parse_level(value))` of each value."""
        return self.compute_if_unknown(lambda: self._compute_checksums(self.levels), np.int64)

    @cached_property
    def canonical_checksums(self) -> Tensor:
        """`compute_checksum(canonicalize_level(parse_level(value)))` of each value."""
        return self.compute_if_unknown(self._compute_canonical_checksums, np.int64)

    def _compute_canonical_checksums(self) -> Tensor:
        symbols = self.normalize_symbols(self.levels)
        is_final_period = symbols.equals(self.get_symbol(".")) & shift_left(symbols).equals(PADDING)
        symbols = self._strip_whitespace(symbols.where(~is_final_period, PADDING))
        symbols = self.collapse_spaces(symbols, self.match_characters(symbols, str.isspace))

        is_nonzero = ~symbols.equals(self.get_symbol("0")) & (symbols > PADDING)
        is_leading_zero = is_nonzero.count_cumulatively().equals(0) & (shift_left(symbols) > PADDING)
        is_trailing_zero = is_nonzero.count_cumulatively(reverse=True).equals(0)
        is_digits = self._values.matches(r"\s*\d+(?:\.0+)?\s*").unsqueeze(1)
        is_decimal = self._values.matches(r"\s*-?\d+\.\d+\s*\.?\s*").unsqueeze(1) & ~self._is_integer_with_zero_fraction
        symbols = compact_rows(symbols, ~((is_digits & is_leading_zero) | (is_decimal & is_trailing_zero)))

        checksums = self._compute_checksums(symbols)
        boolean_checksums = checksums.map_keys(
            {
                compute_checksum(word): compute_checksum(str(bool(truth)))
                for word, truth in BOOLEAN_TOKENS.items()
                if word[1:]
            }
        )
        is_missing = self._values.matches(f"(?i){build_alternation(MISSING_VALUE_TOKENS)}")
        return checksums.where(boolean_checksums < 0, boolean_checksums).where(~is_missing, compute_checksum(None))
