"""Fitting of text blocks, for free text and for categorical columns whose levels consist of words."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array, hstack

from voting_mlflow.features.base import (
    CHUNK_ROW_COUNT,
    FULL_FIT_INDEX,
    BlockFitContext,
    FittedBlock,
    build_target_matrix,
)
from voting_mlflow.features.categorical import count_levels
from voting_mlflow.features.ridge import (
    SIMD_LANE_COUNT,
    cross_fit_ridges,
    estimate_max_nonzero_count,
    multiply_transposed_sparse_dense,
    sample_rows,
)
from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.ngrams import (
    CHARACTER_NGRAMS,
    WORD_NGRAMS,
    NGramVocabulary,
    SparseRows,
    TextBatch,
    find_hash_table_index,
    hash_ngrams,
    multiply_sparse_dense,
    tokenize_text,
)
from voting_mlflow.runtime.features.text import TextBlock, compute_log_lengths
from voting_mlflow.runtime.schema import ParsedRows

_MAX_NGRAM_COUNT = 40_000
_MAX_HASH_TABLE_SIZE = 1 << 22
_MAX_SCORE_COUNT = 32
_MAX_COMPONENT_COUNT = 16
_MAX_COMPONENT_WORD_COUNT = 4096
_MIN_ROWS_PER_COMPONENT = 50
_MAX_MULTIWORD_COLUMN_COUNT = 6
_MIN_MULTIWORD_LEVEL_COUNT = 50
_RIDGE_PENALTY = 1.5
_MIN_DOCUMENT_FREQUENCY = 2
_MAX_CHARACTER_COUNT = 10_000  # characters read of one text
_MIN_CHARACTER_COUNT = 200  # even if the time budget is exceeded

# These cost estimates determine the amount of work, so that it does not depend on a clock.
_SECONDS_PER_CHARACTER = 2e-8
_WORD_NONZEROS_PER_CHARACTER = 0.4
_MAX_CHARACTER_NONZEROS_PER_ROW = 250


def fit_ngram_vocabulary(
    texts: TextBatch, ngram_type: int, *, min_group_size: int, max_nonzero_count: float = np.inf
) -> NGramVocabulary:
    """Return the n-grams that occur in at least `min_group_size` of `texts`, which has one text per row.

    The most frequent n-grams are omitted until the TF-IDF matrix has at most `max_nonzero_count` entries.
    """
    hashes, offsets = hash_ngrams(texts, ngram_type)
    table = _count_document_frequencies(
        hashes, offsets, min(1 << (len(hashes) // 2 + 4096).bit_length(), _MAX_HASH_TABLE_SIZE)
    )
    keys, document_counts = table[table[:, 1] >= min_group_size, :2].T
    order = np.lexsort((keys, -document_counts.astype(np.int64)))[:_MAX_NGRAM_COUNT]
    order = order[document_counts[order][::-1].cumsum()[::-1] <= max_nonzero_count]
    return NGramVocabulary(
        ngram_type, keys[order], (1 + np.log(len(offsets) / (1 + document_counts[order]))).astype(np.float16)
    )


@kernel
def _count_document_frequencies(hashes: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Return a (size, 3) hash table whose rows are a hash, its row count, and the last row that contained it.

    An n-gram that first occurs after the table is full is rare, and is ignored.
    """
    table = np.zeros((size, 3), dtype=np.uint32)
    remaining_capacity = size * 3 // 4
    for row in range(1, len(offsets)):
        for index in range(offsets[row - 1], offsets[row]):
            table_index = find_hash_table_index(table, hashes[index])
            if table[table_index, 0] == 0 and remaining_capacity:
                table[table_index, 0] = hashes[index]
                remaining_capacity -= 1
            if table[table_index, 0] != 0 and table[table_index, 2] != row:
                table[table_index, 1] += 1
                table[table_index, 2] = row
    return table


def fit_text_blocks(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield a block for each text column, and for each categorical column whose words are predictive."""
    rows = context.data.rows
    column_types = [column.column_type for column in context.data.schema.categorical_columns]
    multiword_indices = [
        column_index
        for column_index, column_type in enumerate(column_types)
        if column_type == "category" and _has_multiword_levels(rows, column_index)
    ]
    column_indices = [
        column_index for column_index, column_type in enumerate(column_types) if column_type == "text"
    ] + multiword_indices[:_MAX_MULTIWORD_COLUMN_COUNT]
    lengths = [
        np.array([len(text or "") for text in rows.levels[column_index]])[rows.codes[:, column_index]]
        for column_index in column_indices
    ]
    character_counts = np.array([np.minimum(length, _MAX_CHARACTER_COUNT).sum() + 1 for length in lengths])
    budget_seconds = context.time_budget_seconds * character_counts / character_counts.sum()
    if not column_indices:
        return
    targets = build_target_matrix(context.data, max_column_count=_MAX_SCORE_COUNT)
    with ThreadPoolExecutor(context.thread_count) as executor:
        fitted_blocks = list(
            executor.map(partial(_fit_text_block, context, targets), column_indices, lengths, budget_seconds)
        )
    yield from (
        fitted_block
        for column_index, fitted_block in zip(column_indices, fitted_blocks, strict=True)
        if column_types[column_index] == "text" or fitted_block.is_predictive(targets)
    )


def _has_multiword_levels(rows: ParsedRows, column_index: int) -> bool:
    """Return whether the column has many levels and over a third of them have several words, as job titles do."""
    counts = count_levels(rows, column_index) if len(rows.levels[column_index]) >= _MIN_MULTIWORD_LEVEL_COUNT else {}
    sample = list(counts)[:: 1 + len(counts) // 200]
    multiword_count = sum(len(tokenize_text(level)) > 1 for level in sample)
    return len(counts) >= _MIN_MULTIWORD_LEVEL_COUNT and 3 * multiword_count > len(sample)


def _fit_text_block(
    context: BlockFitContext, targets: np.ndarray, column_index: int, lengths: np.ndarray, budget_seconds: float
) -> FittedBlock:
    max_nonzero_count = estimate_max_nonzero_count(context, targets.shape[1], budget_seconds)
    is_within_budget = np.minimum(lengths, _MAX_CHARACTER_COUNT).sum() * _SECONDS_PER_CHARACTER <= budget_seconds
    max_character_count = (
        _MAX_CHARACTER_COUNT
        if is_within_budget
        else int(max(_MIN_CHARACTER_COUNT, budget_seconds / _SECONDS_PER_CHARACTER / len(lengths)))
    )
    sample_indices = sample_rows(
        np.minimum(lengths, max_character_count) * _WORD_NONZEROS_PER_CHARACTER, max_nonzero_count, context.seed
    )
    texts = _build_text_batch(context.data.rows.take(sample_indices), column_index, max_character_count)

    min_group_size = max(context.privacy.min_group_size, _MIN_DOCUMENT_FREQUENCY)
    word_vocabulary = fit_ngram_vocabulary(texts, WORD_NGRAMS, min_group_size=min_group_size)
    word_rows = word_vocabulary.transform(texts)
    remaining_nonzero_count = min(
        max_nonzero_count - len(word_rows.values), _MAX_CHARACTER_NONZEROS_PER_ROW * len(sample_indices)
    )
    uses_character_ngrams = len(sample_indices) == len(lengths) and remaining_nonzero_count > len(word_rows.values) / 2
    character_vocabulary = fit_ngram_vocabulary(
        texts if uses_character_ngrams else TextBatch.from_strings([], 1),
        CHARACTER_NGRAMS,
        min_group_size=min_group_size,
        max_nonzero_count=remaining_nonzero_count,
    )

    is_free_text = context.data.schema.categorical_columns[column_index].column_type == "text"
    component_count = (
        min(_MAX_COMPONENT_COUNT, len(sample_indices) // _MIN_ROWS_PER_COMPONENT, len(word_vocabulary))
        if is_free_text
        else 0
    )
    components = _compute_components(word_rows, len(word_vocabulary), component_count, context.seed)
    block = TextBlock(column_index, max_character_count, word_vocabulary, character_vocabulary, np.empty(0), components)
    coefficients = cross_fit_ridges(
        context,
        _append_character_ngrams(block, word_rows, texts),
        len(word_vocabulary) + len(character_vocabulary),
        sample_indices,
        targets,
        penalty=_RIDGE_PENALTY * (2 if len(character_vocabulary) else 1),
    )
    return _build_fitted_block(
        context, replace(block, coefficients=coefficients[:, FULL_FIT_INDEX].astype(np.float16)), coefficients
    )


def _build_text_batch(rows: ParsedRows, column_index: int, max_character_count: int) -> TextBatch:
    return TextBatch.from_strings(
        [rows.levels[column_index][code] for code in rows.codes[:, column_index].tolist()], max_character_count
    )


def _append_character_ngrams(block: TextBlock, word_rows: SparseRows, texts: TextBatch) -> SparseRows:
    """Return `word_rows` followed by the columns of the character n-grams of `texts`."""
    if not len(block.character_vocabulary):
        return word_rows

    def to_csr_array(rows: SparseRows, vocabulary: NGramVocabulary) -> csr_array:
        return csr_array(
            (rows.values, rows.column_indices, rows.offsets), shape=(len(rows.offsets) - 1, len(vocabulary))
        )

    combined = hstack(
        [
            to_csr_array(word_rows, block.word_vocabulary),
            to_csr_array(block.character_vocabulary.transform(texts), block.character_vocabulary),
        ],
        "csr",
    )
    return SparseRows(combined.indptr.astype(np.int64), combined.indices.astype(np.int32), combined.data)


def _compute_components(rows: SparseRows, column_count: int, component_count: int, seed: int) -> np.ndarray:
    """Return the leading right singular vectors of the most frequent words' columns, by subspace iteration."""
    if not component_count:
        return np.empty((0, 0), dtype=np.float16)
    basis = np.random.default_rng([seed, 5]).standard_normal(
        (min(column_count, _MAX_COMPONENT_WORD_COUNT), SIMD_LANE_COUNT), dtype=np.float32
    )
    for _ in range(4):
        basis = np.ascontiguousarray(
            np.linalg.qr(
                multiply_transposed_sparse_dense(rows, multiply_sparse_dense(rows, basis), column_count)[: len(basis)]
            )[0]
        )
    scores = multiply_sparse_dense(rows, basis).astype(np.float64)
    return (basis @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :component_count]).astype(np.float16, order="C")


def _build_fitted_block(context: BlockFitContext, block: TextBlock, coefficients: np.ndarray) -> FittedBlock:
    scores = []
    unsupervised_features = []
    components = block.components.astype(np.float32)
    flat_coefficients = coefficients.reshape(len(coefficients), math.prod(coefficients.shape[1:]))
    codes = context.data.rows.codes[:, block.column_index]
    levels = context.data.rows.levels[block.column_index]
    order = np.argsort(codes, kind="stable")  # equal texts share a chunk, and are tokenized once
    for start in range(0, len(order), CHUNK_ROW_COUNT):
        chunk = order[start : start + CHUNK_ROW_COUNT]
        distinct_codes, text_indices = np.unique(codes[chunk], return_inverse=True)
        texts = TextBatch.from_strings([levels[code] for code in distinct_codes.tolist()], block.max_character_count)
        word_rows = block.word_vocabulary.transform(texts)
        text_scores = multiply_sparse_dense(_append_character_ngrams(block, word_rows, texts), flat_coefficients)
        scores.append(context.cross_fitting.select_scores(text_scores[text_indices], chunk))
        text_features = [multiply_sparse_dense(word_rows, components), compute_log_lengths(texts)]
        unsupervised_features.append(np.hstack(text_features, dtype=np.float32)[text_indices])
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return FittedBlock.from_cross_fit(
        block, np.concatenate(scores, axis=1).take(ranks, axis=1), np.concatenate(unsupervised_features)[ranks]
    )
