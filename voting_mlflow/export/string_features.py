"""The features that depend on the characters of a category value: its embedded numbers and its n-grams."""

import numpy as np

from voting_mlflow.export.graph import Tensor, concatenate
from voting_mlflow.export.strings import PADDING, DecodedStrings, shift_left, shift_right
from voting_mlflow.runtime.features.ngrams import (
    CHARACTER_CLASSES,
    FNV_PRIME,
    GOLDEN_RATIO_HASH,
    LETTER,
    MAX_CHARACTER_NGRAM_LENGTH,
    MAX_TERM_FREQUENCY,
    MIN_CHARACTER_NGRAM_LENGTH,
    SPACE,
    WORD_NGRAMS,
    NGramVocabulary,
)
from voting_mlflow.runtime.features.text import TextBlock

# The constants of `runtime.features.ngrams`, as int64: multiplication wraps to the same bits.
_FNV_PRIME_INT64 = int(FNV_PRIME)
_GOLDEN_RATIO_INT64 = int(GOLDEN_RATIO_HASH) - 2**64

# The pattern `NUMBER_PATTERN` of `runtime.features.numeric` as a finite automaton.
_OUTSIDE, _GROUPED, _UNGROUPED, _FRACTION = range(4)
_TRANSITIONS = np.array(
    [
        # other, group separator, decimal separator, either separator, digit, digit that can start a grouped number
        [_OUTSIDE, _OUTSIDE, _OUTSIDE, _OUTSIDE, _UNGROUPED, _GROUPED],
        [_OUTSIDE, _GROUPED, _FRACTION, _GROUPED, _GROUPED, _GROUPED],
        [_OUTSIDE, _OUTSIDE, _FRACTION, _FRACTION, _UNGROUPED, _UNGROUPED],
        [_OUTSIDE, _OUTSIDE, _OUTSIDE, _OUTSIDE, _FRACTION, _FRACTION],
    ]
)


def extract_quantities(strings: DecodedStrings) -> Tensor:
    """Return (value_count, 2) float64: the first and the last number in each value, or NaN."""
    symbols = strings.levels
    digits = symbols - strings.get_symbol("0")
    is_digit = (digits >= 0) & (digits <= 9)
    digit_at = [shift_left(is_digit.cast(np.int64), distance) > 0 for distance in range(5)]
    has_three_more_digits = digit_at[1] & digit_at[2] & digit_at[3]
    is_group_separator = strings.match_characters(symbols, ",.' ".__contains__) & has_three_more_digits & ~digit_at[4]
    is_decimal_separator = strings.match_characters(symbols, ",.".__contains__) & digit_at[1]
    character_classes = (((digits > 0) & ~has_three_more_digits).cast(np.int64) + 4).where(
        is_digit, is_group_separator.cast(np.int64) + is_decimal_separator.cast(np.int64) * 2
    )

    def advance_state(state: Tensor, character_class: Tensor) -> Tensor:
        return (state * _TRANSITIONS.shape[1] + character_class).index_into(_TRANSITIONS.ravel())

    states = symbols.graph.accumulate(advance_state, _OUTSIDE, character_classes)
    ordinals = ((states > _OUTSIDE) & shift_right(states).equals(_OUTSIDE)).count_cumulatively()
    number_counts = ordinals.take([-1])
    ten = symbols.graph.add_constant(10.0)
    quantities = []
    for mask in (is_digit & ordinals.equals(1), is_digit & ordinals.equals(number_counts)):
        powers = ten.apply("Pow", (mask.count_cumulatively(reverse=True) - 1).cast(np.float64))
        mantissas = (digits.cast(np.float64) * powers).where(mask, 0).sum(keepdims=True)
        fraction_lengths = (mask & states.equals(_FRACTION)).cast(np.float64).sum(keepdims=True)
        quantities.append(mantissas / ten.apply("Pow", fraction_lengths))
    return concatenate(quantities).where(number_counts > 0, np.nan)


def summarize_text(block: TextBlock, strings: DecodedStrings) -> Tensor:
    """Return (value_count, block.width) float32: the features of a block without components."""
    symbols = strings.normalize_symbols(strings.levels.slice_columns(0, block.max_character_count))
    coefficients = np.split(block.coefficients, [len(block.word_vocabulary)])
    scores = _project_ngrams(block.word_vocabulary, coefficients[0], symbols, strings)
    if len(block.character_vocabulary):
        scores += _project_ngrams(block.character_vocabulary, coefficients[1], symbols, strings)
    log_lengths = ((symbols > PADDING).cast(np.float64).sum(keepdims=True) + 1).apply("Log")
    return concatenate([scores, log_lengths.cast(np.float32)])


def _get_code_points(strings: DecodedStrings) -> np.ndarray:
    return np.array([ord(character) for character in strings.alphabet])


def _get_character_classes(symbols: Tensor, strings: DecodedStrings) -> Tensor:
    return symbols.index_into(CHARACTER_CLASSES.take(_get_code_points(strings), mode="clip"), np.int64)


def _hash_words(symbols: Tensor, strings: DecodedStrings) -> list[Tensor]:
    """Return the unfinished hashes of words and of word pairs, and a mask of the valid ones."""
    classes = _get_character_classes(symbols, strings)
    continues_word = classes.equals(LETTER) & shift_right(classes).equals(LETTER)
    ends_word = ~classes.equals(SPACE) & ~(classes.equals(LETTER) & shift_left(classes).equals(LETTER))

    def extend_word(state: Tensor, code_point: Tensor, continues: Tensor) -> Tensor:
        return (state.where(continues, _GOLDEN_RATIO_INT64) ^ code_point) * _FNV_PRIME_INT64

    def keep_last_word(state: Tensor, word: Tensor, ends: Tensor) -> Tensor:
        return word.where(ends, state)

    words = symbols.graph.accumulate(extend_word, 0, symbols.index_into(_get_code_points(strings)), continues_word)
    last_words = symbols.graph.accumulate(keep_last_word, _GOLDEN_RATIO_INT64, words, ends_word)
    previous_words = shift_right(last_words ^ _GOLDEN_RATIO_INT64) ^ _GOLDEN_RATIO_INT64
    return [concatenate([words, previous_words * _GOLDEN_RATIO_INT64 + words]), concatenate([ends_word, ends_word])]


def _hash_characters(symbols: Tensor, strings: DecodedStrings) -> list[Tensor]:
    """Return the unfinished hashes of character n-grams, and a mask of the valid ones."""
    symbols = symbols.apply_indexed("Pad", [0, 1, 0, 0])  # padding counts as a space, at both ends
    symbols = strings.collapse_spaces(symbols, _get_character_classes(symbols, strings).equals(SPACE))
    code_points = symbols.index_into(_get_code_points(strings))
    state = code_points.fill_like(_GOLDEN_RATIO_INT64)
    hashes = []
    masks = []
    for size in range(1, MAX_CHARACTER_NGRAM_LENGTH + 1):
        last_code_points = shift_left(code_points, size - 1)
        state = (state ^ last_code_points) * _FNV_PRIME_INT64
        if size >= MIN_CHARACTER_NGRAM_LENGTH:
            hashes.append(state)
            masks.append(last_code_points > 0)
    return [concatenate(hashes), concatenate(masks)]


def _shift_bits_right(values: Tensor, bit_count: int) -> Tensor:
    return values.cast(np.uint64).apply("BitShift", bit_count, direction="RIGHT").cast(np.int64)


def _project_ngrams(
    ngrams: NGramVocabulary, coefficients: np.ndarray, symbols: Tensor, strings: DecodedStrings
) -> Tensor:
    """Return each value's unit-length TF-IDF vector times `coefficients`, without a dense document-term matrix."""
    graph = symbols.graph
    states, is_valid = (_hash_words if ngrams.ngram_type == WORD_NGRAMS else _hash_characters)(symbols, strings)
    hashes = _shift_bits_right((states ^ _shift_bits_right(states, 29)) * _GOLDEN_RATIO_INT64, 32).maximum(1)
    # Term 0 stands for all unknown n-grams, and has no weight.
    terms = hashes.where(is_valid, 0).map_keys({key: term for term, key in enumerate(ngrams.hashes.tolist(), 1)}, 0)
    term_count = len(ngrams) + 1
    value_count = terms.get_shape().take(0, axis=0)
    value_indices = graph.add_constant(0, np.int64).apply("Range", value_count, 1).unsqueeze(1)
    keys, _, _, repeat_counts = graph.add_node(
        "Unique", [(value_indices * term_count + terms).reshape(-1)], [np.int64] * 4
    )
    terms = keys % term_count
    idf_weights = terms.index_into(np.pad(ngrams.idf_weights, (1, 0)), np.float32)
    weights = (repeat_counts.minimum(MAX_TERM_FREQUENCY).cast(np.float32).sqrt() * idf_weights).unsqueeze(1)
    owners = (keys / term_count).unsqueeze(1)

    def sum_by_value(entries: Tensor, width: int) -> Tensor:
        zeros = value_indices.fill_like(0, entries.dtype).apply_indexed("Expand", [1, width])
        destinations = owners.apply_indexed("Expand", [1, width])
        return zeros.apply("ScatterElements", destinations, entries, axis=0, reduction="add")

    norms = (sum_by_value(weights * weights, 1) + 1e-12).sqrt()
    term_coefficients = terms.index_into(np.pad(coefficients, ((1, 0), (0, 0)))).cast(np.float32)
    return sum_by_value(weights * term_coefficients, coefficients.shape[1]) / norms
