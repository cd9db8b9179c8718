"""Fitting of the numeric blocks: bounds and calendar parts, pairs of features, and quantities in levels."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_median, floor_to_power_of_two
from voting_mlflow.features.base import QUANTILE_SAMPLE_ROW_COUNT, BlockFitContext, FittedBlock
from voting_mlflow.features.categorical import count_levels
from voting_mlflow.runtime.features.numeric import (
    CALENDAR_PARTS,
    NUMBER_PATTERN,
    PAIR_DTYPE,
    SECONDS_PER_DAY,
    SECONDS_PER_YEAR,
    NumericBlock,
    PairwiseBlock,
    QuantityBlock,
    TokenIndicatorBlock,
    extract_calendar_parts,
    extract_quantities,
)

# In the order of `CALENDAR_PARTS`.
_CALENDAR_PERIOD_SECONDS = np.array(
    [SECONDS_PER_YEAR, SECONDS_PER_YEAR / 12, 7 * SECONDS_PER_DAY, SECONDS_PER_YEAR, SECONDS_PER_DAY]
)
_CLIP_MARGIN_FACTOR = 3.0  # values are clipped about this many training ranges beyond each end of the range
_CONSTANT_BOUNDS = (0.0, 0.0, 0.0, 0.0, 1.0)

_MIN_PAIR_DISTINCT_COUNT = 33
_MAX_CONTRAST_COUNT = 30  # ratios and differences
_MAX_SUM_COUNT = 10
_MAX_PAIRS_PER_COLUMN = 8
_MAX_PAIR_COLUMN_COUNT = 300
_PAIR_SAMPLE_ROW_COUNT = 3000

_MIN_QUANTITY_LEVEL_COUNT = 6
_MAX_QUANTITY_LEVEL_COUNT = 2000
_MAX_PATTERN_COUNT = 4
_MIN_PATTERN_COVERAGE = 0.8  # the fraction of non-missing rows that those patterns must match


def fit_numeric_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield the block of numbers and calendar parts, then the token indicators, if any."""
    schema = context.data.schema
    numbers = context.data.rows.numbers
    date_indices = np.array(
        [
            index
            for index, column in enumerate(schema.numeric_columns)
            if column.column_type == "date" and column.name not in context.monotone
        ],
        dtype=np.int32,
    )
    calendar_parts = (
        extract_calendar_parts(numbers[:, date_indices]).T if len(date_indices) else np.empty((0, len(CALENDAR_PARTS)))
    )
    if context.data.times is not None:
        # Until the dates span a full cycle, its calendar part is only a proxy for the trend.
        spans = [
            np.ptp(values[np.isfinite(values)]) if np.isfinite(values).any() else 0
            for values in numbers.T[date_indices]
        ]
        calendar_parts[(np.reshape(spans, (-1, 1)) < _CALENDAR_PERIOD_SECONDS).ravel()] = np.nan
    block = build_numeric_block([*numbers.T, *calendar_parts], date_indices)
    if not block.feature_count and not schema.categorical_columns:  # every library requires at least one feature
        block = NumericBlock(date_indices, np.zeros(1, dtype=np.int32), np.array([_CONSTANT_BOUNDS]))
    yield FittedBlock(block)
    tokens = [
        (column_index, value)
        for column_index, column in enumerate(schema.numeric_columns)
        if column.name not in context.monotone
        for value in column.token_values
    ]
    if tokens:
        column_indices, values = zip(*tokens, strict=True)
        yield FittedBlock(
            TokenIndicatorBlock(np.array(column_indices, dtype=np.int32), np.array(values, dtype=np.float64))
        )


def build_numeric_block(columns: Sequence[np.ndarray], date_indices: Sequence[int] | np.ndarray = ()) -> NumericBlock:
    """Return the block of the non-constant `columns`, which end with the calendar parts of `date_indices`."""
    bounds = {
        column_index: column_bounds
        for column_index, column_bounds in enumerate(map(_compute_bounds, columns))
        if column_bounds
    }
    bounds_matrix = np.array(list(bounds.values()), dtype=np.float64).reshape(-1, len(_CONSTANT_BOUNDS))
    return NumericBlock(np.array(date_indices, dtype=np.int32), np.array(list(bounds), dtype=np.int32), bounds_matrix)


def _compute_bounds(values: np.ndarray) -> tuple[float, ...] | None:
    """Return one row of `NumericBlock.bounds`, or None if `values` are constant."""
    finite_values = np.clip(values[np.isfinite(values)], -1e300, 1e300)
    if not len(finite_values):
        return None
    low = finite_values.min()
    high = finite_values.max()
    is_complete = len(finite_values) == len(values)
    if low == high:
        return None if is_complete else (0.0, 0.0, np.nan, 0.0, 1.0)  # only missingness is informative
    median = compute_private_median(np.sort(finite_values[:: 1 + len(finite_values) // QUANTILE_SAMPLE_ROW_COUNT]))
    margin = _CLIP_MARGIN_FACTOR * (high - low)
    step = floor_to_power_of_two(high - low)
    center = median if abs(median) > 3 * margin else 0.0
    scale = 1.0 if 1e-6 < margin < 1e12 else floor_to_power_of_two(margin)
    # Rounding to `step` hides the extreme rows. Trees handle NaN only if it occurred in training.
    lower_bound = np.floor((low - margin) / step) * step
    upper_bound = np.ceil((high + margin) / step) * step
    return lower_bound, upper_bound, median if is_complete else np.nan, center, scale


def fit_pairwise_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield ratios, differences and sums of numeric features: oblique boundaries that cost a tree many splits."""
    schema = context.data.schema
    eligible_names = {column.name for column in schema.numeric_columns if column.column_type != "date"} - set(
        context.monotone
    )
    sources = context.preprocessor.sources(schema)
    candidates = [
        feature
        for feature in context.preprocessor.get_feature_indices(NumericBlock.name)
        if sources[feature][0] in eligible_names
    ]
    yield FittedBlock(
        PairwiseBlock(_select_pairs(context.features[:: 1 + len(context.data) // _PAIR_SAMPLE_ROW_COUNT], candidates))
    )


def _select_pairs(sample: np.ndarray, candidates: list[int]) -> np.ndarray:
    """Return `PAIR_DTYPE` records of the most correlated columns, whose difference is hardest to learn from either."""
    columns = [index for index in candidates if len(np.unique(sample[:, index])) >= _MIN_PAIR_DISTINCT_COUNT][
        :_MAX_PAIR_COLUMN_COUNT
    ]
    if len(columns) < 2:
        return np.empty(0, dtype=PAIR_DTYPE)
    values = sample[:, columns].astype(np.float64)
    values = np.where(np.isnan(values), np.nanmedian(values, axis=0), values)
    minima = values.min(axis=0)
    stds = values.std(axis=0)
    is_log_scaled = (minima > 1e-15) & (values.max(axis=0) > 3 * minima)
    values[:, is_log_scaled] = np.log(values[:, is_log_scaled])
    correlations = np.asarray(np.corrcoef(values.T))
    first_indices, second_indices = np.triu_indices(len(columns), 1)
    pair_counts: Counter[int] = Counter()
    contrasts: list[tuple[int, int, float, float]] = []
    sums = []
    for index in np.argsort(-np.abs(correlations[first_indices, second_indices]), kind="stable"):
        first = first_indices[index]
        second = second_indices[index]
        if len(contrasts) == _MAX_CONTRAST_COUNT:
            break
        if (
            abs(correlations[first, second]) > 0.9999
            or max(pair_counts[first], pair_counts[second]) >= _MAX_PAIRS_PER_COLUMN
        ):
            continue
        pair_counts.update((first, second))
        factor = np.clip(np.copysign(stds[first] / stds[second], correlations[first, second]), -1e15, 1e15)
        floor = floor_to_power_of_two(minima[second]) if is_log_scaled[first] and is_log_scaled[second] else 0
        contrasts.append((columns[first], columns[second], -factor, floor))
        sums.append((columns[first], columns[second], factor, 0))
    return np.array(contrasts + sums[:_MAX_SUM_COUNT], dtype=PAIR_DTYPE)


def fit_quantity_blocks(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield a block for each categorical column whose levels are ranges or amounts, and not identifiers."""
    rows = context.data.rows
    for column_index, column in enumerate(context.data.schema.categorical_columns):
        is_candidate = (
            column.column_type == "category"
            and _MIN_QUANTITY_LEVEL_COUNT <= len(rows.levels[column_index]) <= _MAX_QUANTITY_LEVEL_COUNT
        )
        if is_candidate and _contains_quantities(count_levels(rows, column_index)):
            first, last = extract_quantities(rows, column_index).T
            columns = [first] if np.array_equal(first, last, equal_nan=True) else [first, last]
            yield FittedBlock(QuantityBlock(column_index, build_numeric_block(columns)))


def _contains_quantities(counts: dict[str, int]) -> bool:
    """Return whether most rows have a frequent level that matches one of a few patterns of numbers with other text."""
    pattern_counts: Counter[str] = Counter()
    for level, count in counts.items():
        pattern = NUMBER_PATTERN.sub("#", level)
        # An identifier such as `A17` or `0042` has no meaningful order.
        if count >= MIN_GROUP_SIZE and "#" in pattern and not (pattern.endswith("#") and pattern[:-1].isidentifier()):
            pattern_counts[pattern] += count * (pattern != "#")
    covered_count = sum(count for _, count in pattern_counts.most_common(_MAX_PATTERN_COUNT))
    return covered_count > _MIN_PATTERN_COVERAGE * sum(count for level, count in counts.items() if level)
