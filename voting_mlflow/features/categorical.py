"""Fitting of the categorical blocks: level codes, and crosses of columns with too many levels for a tree to combine."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, product

import numpy as np

from voting_mlflow.features.base import (
    CHUNK_ROW_COUNT,
    FULL_FIT_INDEX,
    BlockFitContext,
    FittedBlock,
    build_target_matrix,
)
from voting_mlflow.features.ridge import cross_fit_ridges, estimate_max_nonzero_count, sample_rows
from voting_mlflow.runtime.features.categorical import (
    MAX_CROSS_COLUMN_COUNT,
    UNUSED_COLUMN,
    CategoricalBlock,
    CategoryEncoder,
    CombinationIndex,
    FeatureCrossBlock,
    find_level_variants,
    hash_combinations,
    hash_level,
    sum_combination_values,
)
from voting_mlflow.runtime.features.ngrams import SparseRows
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.predictors.trees import MAX_NATIVE_LEVEL_COUNT
from voting_mlflow.runtime.schema import ParsedRows

_MIN_RECURRING_FRACTION = 0.1  # of rows with a rare but recurring level, for rare levels to be hashed
_MAX_COMBINATION_COUNT = 20_000  # per cross
_MAX_CANDIDATE_COLUMN_COUNT = 9
_MAX_SCORE_COUNT = 8
_MIN_CROSS_ROW_COUNT = 1000
_RIDGE_PENALTY = 3.0


def fit_categorical_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield the block of level codes. Rare levels are omitted, or hashed into buckets."""
    encoders = tuple(
        _fit_category_encoder(
            column_index, count_levels(context.data.rows, column_index), context.privacy.min_group_size
        )
        for column_index, column in enumerate(context.data.schema.categorical_columns)
        if column.column_type == "category"
    )
    yield FittedBlock(CategoricalBlock(encoders))


def count_levels(rows: ParsedRows, column_index: int) -> dict[str, int]:
    """Return the row count of each level in descending order, with "" for a missing value.

    Variants are counted as their primary level, to which `CategoryEncoder` also maps them.
    """
    counts = np.bincount(rows.codes[:, column_index], minlength=len(rows.levels[column_index]))
    level_counts = {rows.levels[column_index][code] or "": int(counts[code]) for code in np.flatnonzero(counts)}
    for level, primary in find_level_variants(level_counts).items():
        level_counts[primary] += level_counts.pop(level)
    return dict(sorted(level_counts.items(), key=lambda entry: (-entry[1], entry[0])))


def _fit_category_encoder(column_index: int, counts: dict[str, int], min_group_size: int) -> CategoryEncoder:
    # With many levels, singletons are omitted to represent the unknown levels at inference.
    min_count = max(min_group_size, 2 if len(counts) > MAX_NATIVE_LEVEL_COUNT else 1)
    rare_counts = {level: count for level, count in counts.items() if count < min_count and level}
    recurring_count = sum(count for count in rare_counts.values() if count > 1)
    bucket_edges = (
        _compute_bucket_edges(rare_counts, min_group_size)
        if recurring_count >= _MIN_RECURRING_FRACTION * sum(counts.values())
        else ()
    )
    return CategoryEncoder(
        column_index, tuple(level or None for level in counts if level not in rare_counts), bucket_edges
    )


def _compute_bucket_edges(rare_counts: dict[str, int], min_group_size: int) -> tuple[int, ...]:
    """Return hash edges such that each bucket has at least `min_group_size` rows, and therefore several levels."""
    counts_by_hash: Counter[int] = Counter()
    for level, count in rare_counts.items():
        counts_by_hash[hash_level(level)] += count
    edges = [0]
    bucket_row_count = 0
    previous_key = 0
    for key in sorted(counts_by_hash):
        if bucket_row_count >= min_group_size:
            # The number with the most trailing zeros between two hashes reveals neither of them.
            zero_bit_count = (key ^ previous_key).bit_length() - 1
            edges.append(key >> zero_bit_count << zero_bit_count)
            bucket_row_count = 0
        bucket_row_count = bucket_row_count + counts_by_hash[key]
        previous_key = key
    edges = edges if bucket_row_count >= min_group_size else edges[:-1]
    return tuple(edges) if len(edges) > 1 else ()


def fit_combination_index(
    codes: np.ndarray, crosses: Sequence[Sequence[int]], *, min_group_size: int
) -> CombinationIndex:
    """Return the index of the combinations with at least `min_group_size` rows. `crosses` index columns of `codes`."""
    padded_crosses = np.array(
        [[*cross, *[UNUSED_COLUMN] * (MAX_CROSS_COLUMN_COUNT - len(cross))] for cross in crosses], dtype=np.int32
    )
    selected_keys = []
    for cross in padded_crosses:
        keys, row_counts = np.unique(hash_combinations(codes, cross[None]), return_counts=True)
        frequent_indices = np.sort(np.argsort(-row_counts, kind="stable")[:_MAX_COMBINATION_COUNT])
        selected_keys.append(keys[frequent_indices[row_counts[frequent_indices] >= min_group_size]])
    return CombinationIndex(
        padded_crosses, np.cumsum([0, *map(len, selected_keys)], dtype=np.int64), np.concatenate(selected_keys)
    )


def compute_group_means(
    group_ids: np.ndarray, values: np.ndarray, weights: np.ndarray, *, group_count: int, prior_weight: float = 1e-9
) -> np.ndarray:
    """Return (group_count, output_count) weighted means, shrunk toward zero by a prior of weight `prior_weight`."""
    sums = np.column_stack([np.bincount(group_ids, weights * column, group_count) for column in values.T])
    return sums / (np.bincount(group_ids, weights, group_count) + prior_weight)[:, None]


def fit_cross_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield a cross-fitted ridge model on combinations of high-cardinality columns, if it is predictive."""
    data = context.data
    (pairs, other_crosses) = _select_crosses(context.preprocessor)
    if not pairs or len(data) < _MIN_CROSS_ROW_COUNT:
        return
    targets = build_target_matrix(data, max_column_count=_MAX_SCORE_COUNT if data.target.classes else 1)
    max_nonzero_count = estimate_max_nonzero_count(context, targets.shape[1], context.time_budget_seconds / 2)
    sample_indices = sample_rows(np.full(len(data), len(pairs) + len(other_crosses)), max_nonzero_count, context.seed)
    codes = context.features[sample_indices]
    combination_index = fit_combination_index(
        codes, pairs + other_crosses, min_group_size=max(context.privacy.min_group_size, 2)
    )
    one_hot_rows = _encode_one_hot(combination_index.find_combinations(codes))
    coefficients = cross_fit_ridges(
        context, one_hot_rows, combination_index.combination_count, sample_indices, targets, penalty=_RIDGE_PENALTY
    )
    counts = np.bincount(one_hot_rows.column_indices, minlength=combination_index.combination_count)
    log_counts = np.round(4 * np.log2(counts.clip(1))).astype(np.float32) / 4
    # With time-ordered rows, the count of a combination would leak the future.
    block = FeatureCrossBlock(
        combination_index, coefficients[:, FULL_FIT_INDEX].copy(), log_counts, len(pairs) if data.times is None else 0
    )
    fitted_block = _build_fitted_block(context, block, coefficients)
    if fitted_block.is_predictive(targets):
        yield fitted_block


def _select_crosses(preprocessor: Preprocessor) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Return the pairs of high-cardinality features, and the other crosses that get coefficients."""
    code_counts = dict(
        zip(
            preprocessor.get_feature_indices(CategoricalBlock.name),
            (encoder.code_count for encoder in preprocessor.category_encoders),
            strict=True,
        )
    )
    columns = sorted((index for index in code_counts if code_counts[index] > 1), key=lambda index: -code_counts[index])[
        :_MAX_CANDIDATE_COLUMN_COUNT
    ]
    high_cardinality = [index for index in columns if code_counts[index] > MAX_NATIVE_LEVEL_COUNT]
    mixed_pairs = product(high_cardinality, columns[len(high_cardinality) :])
    return list(combinations(high_cardinality, 2)), [
        *combinations(columns, 1),
        *mixed_pairs,
        *combinations(high_cardinality, 3),
    ]


def _encode_one_hot(combination_ids: np.ndarray) -> SparseRows:
    is_known = combination_ids > 0
    offsets = np.append(0, is_known.sum(axis=1).cumsum())
    return SparseRows(offsets, combination_ids[is_known], np.ones(offsets[-1], dtype=np.float32))


def _build_fitted_block(context: BlockFitContext, block: FeatureCrossBlock, coefficients: np.ndarray) -> FittedBlock:
    scores = []
    log_counts = []
    for start in range(0, len(context.data), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        combination_ids = block.combinations.find_combinations(context.features[chunk])
        scores.append(
            context.cross_fitting.select_scores(
                sum_combination_values(combination_ids, coefficients.reshape(len(coefficients), -1)), chunk
            )
        )
        log_counts.append(block.log_counts[combination_ids[:, : block.counted_cross_count]])
    return FittedBlock.from_cross_fit(block, np.concatenate(scores, axis=1), np.concatenate(log_counts))
