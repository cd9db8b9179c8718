"""Synthetic rows that reveal no training row: the Shapley background and the input example.

In the background, each column gets evenly spaced quantiles of its distribution, since the marginals matter most to
Shapley values. The values are then permuted within each column to reproduce the correlations between columns. Every
value is supported by at least `MIN_GROUP_SIZE` training rows.
"""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_median, compute_private_quantiles
from voting_mlflow.features.base import QUANTILE_SAMPLE_ROW_COUNT
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.explanations import ShapleyBackground
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY
from voting_mlflow.runtime.schema import ParsedRows, Schema

_MIN_BACKGROUND_ROW_COUNT = 8
_MAX_BACKGROUND_ROW_COUNT = 100
_EVALUATION_COUNT = 2000  # approximate predictions per explained row, unless the table is very wide
_NARROW_TABLE_EVALUATION_COUNT = 6000  # for up to ten columns, where a prediction is cheap
_PASS_COUNT = 3  # over all columns, when matching correlations
_MAX_COLUMN_UPDATE_COUNT = 300
_MAX_SWAP_COUNT = 20  # per column update
_MAX_INDICATOR_COUNT = 6  # per categorical column
_MAX_SAMPLE_VALUE_COUNT = 400_000
_MAX_SAMPLE_TEXT_COUNT = 1000
_MAX_WORD_COUNT = 60  # per synthetic text
_PLACEHOLDER_TEXT = "text"


def build_background(schema: Schema, rows: ParsedRows) -> ShapleyBackground:
    """Return the synthetic background for a model that was trained on `rows`."""
    rng = np.random.default_rng(0)
    column_count = len(schema.columns)
    row_count = int(
        np.clip(_EVALUATION_COUNT // (2 * column_count), _MIN_BACKGROUND_ROW_COUNT, _MAX_BACKGROUND_ROW_COUNT)
    )
    rows = rows.take(
        rng.permutation(len(rows))[: np.clip(_MAX_SAMPLE_VALUE_COUNT // column_count, 500, 10_000)]
    ).drop_unused_levels()
    fractions = (np.arange(row_count) + 0.5) / row_count
    marginals = [_build_numeric_marginal(values, fractions) for values in rows.numbers.T]
    levels = []
    for column, codes, column_levels in zip(schema.categorical_columns, rows.codes.T, rows.levels, strict=True):
        if column.column_type == "text":
            codes, column_levels = _replace_rare_texts(codes, column_levels, row_count, rng)
        marginals.append(_build_categorical_marginal(codes, column_levels, fractions))
        levels.append([*column_levels, ""])
    numbers, codes = np.hsplit(_match_correlations(marginals, rng), [len(schema.numeric_columns)])
    background = ParsedRows(
        np.ascontiguousarray(numbers, dtype=np.float64), codes.astype(np.int32), levels
    ).drop_unused_levels()
    return ShapleyBackground(
        background.numbers,
        background.codes,
        tuple(map(tuple, background.levels)),
        _build_column_permutations(row_count, column_count, rng),
    )


@dataclass(frozen=True)
class _Marginal:
    """One column's background values, in arbitrary order. Correlations use the encodings: ranks or indicators."""

    values: np.ndarray  # (background_row_count,)
    background_encoding: np.ndarray  # (background_row_count, encoding_size)
    training_encoding: np.ndarray  # (training_row_count, encoding_size)


def _build_numeric_marginal(values: np.ndarray, fractions: np.ndarray) -> _Marginal:
    finite_count = round(len(fractions) * np.isfinite(values).mean())
    quantiles = compute_private_quantiles(values, (np.arange(finite_count) + 0.5) / max(finite_count, 1))

    background_values = np.append(quantiles, np.full(len(fractions) - finite_count, np.nan))

    def encode_ranks(numbers: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(numbers)
        ranks = np.searchsorted(quantiles, numbers) + np.searchsorted(quantiles, numbers, side="right")
        return np.column_stack(
            [np.where(is_finite, ranks, finite_count), *([is_finite] if finite_count < len(background_values) else [])]
        )

    return _Marginal(background_values, encode_ranks(background_values), encode_ranks(values))


def _build_categorical_marginal(codes: np.ndarray, levels: list[str | None], fractions: np.ndarray) -> _Marginal:
    """Return the distribution of the frequent levels only, since a custom member may reject an unknown level."""
    counts = np.bincount(codes, minlength=len(levels))
    frequent_codes = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= MIN_GROUP_SIZE)]
    cumulative_counts = counts[frequent_codes].cumsum()
    background_values = (
        frequent_codes[np.searchsorted(cumulative_counts, fractions * cumulative_counts[-1])]
        if len(frequent_codes)
        else np.full(len(fractions), len(levels))
    )
    return _Marginal(
        background_values,
        background_values[:, None] == frequent_codes[:_MAX_INDICATOR_COUNT],
        codes[:, None] == frequent_codes[:_MAX_INDICATOR_COUNT],
    )


def _replace_rare_texts(
    codes: np.ndarray, levels: list[str | None], row_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[str | None]]:
    """Return codes and levels in which each rare text is replaced by random frequent words, with a neutral effect."""
    is_rare = np.bincount(codes)[codes] < MIN_GROUP_SIZE
    texts = [levels[code] or "" for code in codes[is_rare][:_MAX_SAMPLE_TEXT_COUNT]]
    tokenized_texts = [text.split() for text in texts]
    words = _select_frequent_tokens(tokenized_texts)
    separator = " "
    if 2 * len(words) < sum(map(len, tokenized_texts)):
        # Too few words are frequent, as in a script without spaces, so characters are the tokens.
        tokenized_texts = [list(text) for text in texts]
        words = _select_frequent_tokens(tokenized_texts)
        separator = ""
    word_count = min(int(np.median([len(tokens) for tokens in tokenized_texts])), _MAX_WORD_COUNT) if words else 0
    text_count = int(np.clip(np.count_nonzero(is_rare) // MIN_GROUP_SIZE, 1, row_count))
    synthetic_texts = [
        separator.join(words[index] for index in rng.integers(len(words) or 1, size=word_count))
        for _ in range(text_count)
    ]
    codes_by_level = {level: code for code, level in enumerate(levels)}
    synthetic_codes = np.array([codes_by_level.setdefault(text, len(codes_by_level)) for text in synthetic_texts])
    return np.where(is_rare, synthetic_codes[is_rare.cumsum() % text_count], codes), list(codes_by_level)


def _select_frequent_tokens(texts: list[list[str]]) -> list[str]:
    document_counts = Counter(token for tokens in texts for token in set(tokens))
    return [token for tokens in texts for token in tokens if document_counts[token] >= MIN_GROUP_SIZE]


def _match_correlations(marginals: list[_Marginal], rng: np.random.Generator) -> np.ndarray:
    """Return (row_count, column_count) values, shuffled and then swapped within columns to match the correlations."""
    row_count = len(marginals[0].values)
    encoding_ends = np.cumsum([marginal.background_encoding.shape[1] for marginal in marginals])
    column_indices = np.repeat(np.arange(len(marginals)), np.diff(encoding_ends, prepend=0))
    orders = [rng.permutation(row_count) for _ in marginals]
    training = np.hstack([marginal.training_encoding for marginal in marginals], dtype=np.float32)
    background = np.hstack(
        [marginal.background_encoding[order] for marginal, order in zip(marginals, orders, strict=True)],
        dtype=np.float32,
    )
    scale = np.maximum(training.std(axis=0), 0.3)  # the lower bound reduces the weight of a rare level's correlations
    training, background = ((encoding - encoding.mean(axis=0)) / scale for encoding in (training, background))
    target_products = training.T @ training * (row_count / len(training))
    for column in np.arange(min(_PASS_COUNT * len(marginals), _MAX_COLUMN_UPDATE_COUNT)) % len(marginals):
        column_mask = column_indices == column
        row_order = _optimize_row_order(
            background[:, column_mask], background[:, ~column_mask], target_products[np.ix_(column_mask, ~column_mask)]
        )
        background[:, column_mask] = background[row_order][:, column_mask]
        orders[column] = orders[column][row_order]
    return np.column_stack([marginal.values[order] for marginal, order in zip(marginals, orders, strict=True)])


def _optimize_row_order(encoding: np.ndarray, other_encodings: np.ndarray, target_products: np.ndarray) -> np.ndarray:
    """Return a row order of `encoding` that brings `encoding.T @ other_encodings` closer to `target_products`."""
    order = np.arange(len(encoding))
    distances = _compute_difference_products(encoding @ encoding.T)
    other_distances = _compute_difference_products(other_encodings @ other_encodings.T)
    for _ in range(min(len(encoding) // 3, _MAX_SWAP_COUNT)):
        gradient_products = (
            encoding[order] @ (encoding[order].T @ other_encodings - target_products) @ other_encodings.T
        )
        gains = 2 * _compute_difference_products(gradient_products) - distances[np.ix_(order, order)] * other_distances
        first, second = divmod(gains.argmax(), len(encoding))
        if gains[first, second] < 1e-3:
            break
        order[[first, second]] = order[[second, first]]
    return order


def _compute_difference_products(products: np.ndarray) -> np.ndarray:
    """Return (x[a] - x[b]) · (y[a] - y[b]) for all a and b, given `products[a, b]` = x[a] · y[b]."""
    return products.diagonal()[:, None] + products.diagonal() - products - products.T


def _build_column_permutations(row_count: int, column_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (row_count, 2 * rotation_count, column_count): rotations of a random column order, and their reverses.

    The rotations are evenly spaced, so that each column occurs both early and late.
    """
    rotation_count = (
        min(column_count, _NARROW_TABLE_EVALUATION_COUNT // (2 * row_count * column_count))
        if row_count == _MAX_BACKGROUND_ROW_COUNT
        else 1
    )
    base_orders = rng.permuted(np.tile(np.arange(column_count, dtype=np.int32), (row_count, 1)), axis=1)
    orders = np.stack(
        [np.roll(base_orders, rotation * column_count // rotation_count, axis=1) for rotation in range(rotation_count)],
        axis=1,
    )
    return np.concatenate([orders, orders[:, :, ::-1]], axis=1)


def build_input_example(schema: Schema, rows: ParsedRows, *, min_group_size: int = MIN_GROUP_SIZE) -> dict[str, Any]:
    """Return one row of medians and most frequent levels, so that the example is not a training row."""
    row: dict[str, Any] = {}
    for column in schema.columns:
        column_index = schema.get_column_index(column)
        if column.is_numeric:
            row[column.name] = _compute_example_value(
                rows.numbers[:: 1 + len(rows) // QUANTILE_SAMPLE_ROW_COUNT, column_index], column
            )
        else:
            levels = rows.levels[column_index]
            counts = np.bincount(rows.codes[:, column_index], minlength=len(levels)) * [
                level is not None for level in levels
            ]
            is_frequent = column.column_type == "category" and counts.max() >= max(min_group_size, 2)
            row[column.name] = levels[counts.argmax()] if is_frequent else _PLACEHOLDER_TEXT
    return row


def _compute_example_value(values: np.ndarray, column: Column) -> Any:
    finite_values = np.sort(values[np.isfinite(values)])
    median = compute_private_median(finite_values) if len(finite_values) else 0.0
    if column.column_type == "date":
        timestamp = datetime(1970, 1, 1) + timedelta(hours=np.clip(median, -6e10, 2.5e11) // 3600)
        return (timestamp.time() if 0 < median < SECONDS_PER_DAY else timestamp.date()).isoformat()
    return median > 0.5 if column.column_type == "boolean" else column.to_raw_value(float(f"{median:.4g}"))
