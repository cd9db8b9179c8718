"""One converter per feature block, and the converter of transforms.

A tree compares features with thresholds, so these converters round as the runtime does: they use the same precision
and order of summation, and compute a fused multiply-add in float64.
"""

from collections import Counter
from collections.abc import Callable
from functools import singledispatch

import numpy as np

from voting_mlflow.errors import quote_value
from voting_mlflow.export.graph import Tensor, add_in_order, concatenate, search_sorted
from voting_mlflow.export.inputs import SymbolicRows, UnsupportedModelError
from voting_mlflow.export.string_features import extract_quantities, summarize_text
from voting_mlflow.export.strings import compute_checksum
from voting_mlflow.runtime.features import transforms
from voting_mlflow.runtime.features.base import FeatureBlock
from voting_mlflow.runtime.features.categorical import (
    COMBINATION_HASH_FACTOR,
    LEVEL_HASH_FACTOR,
    MAX_HASHED_CODE,
    CategoricalBlock,
    CategoryEncoder,
    CombinationIndex,
    FeatureCrossBlock,
    canonicalize_level,
)
from voting_mlflow.runtime.features.numeric import (
    SECONDS_PER_DAY,
    NumericBlock,
    PairwiseBlock,
    QuantityBlock,
    TokenIndicatorBlock,
)
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.features.temporal import (
    MEAN_INDEX,
    RECENT_LEVEL_INDEX,
    STD_INDEX,
    HolidayBlock,
    SeasonalBlock,
    build_holiday_rule_table,
    compute_day_indices,
)
from voting_mlflow.runtime.features.text import TextBlock, WordIndicatorBlock
from voting_mlflow.runtime.features.transforms import FeatureTransform
from voting_mlflow.runtime.schema import ParsedRows


def convert_encoder(encoder: Preprocessor, rows: SymbolicRows) -> Tensor:
    """Return the (row_count, feature_count) float32 matrix of all blocks."""
    features = rows.create_empty_matrix()
    for block, start in encoder.block_offsets:
        block_features = convert_block(block, rows, features)
        features = concatenate([features, block_features]) if start else block_features
    return features


@singledispatch
def convert_block(block: FeatureBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    """Return (row_count, block.feature_count) float32, given the `features` of the previous blocks."""
    raise NotImplementedError(f"No ONNX converter is registered for the block {type(block).__name__}.")


@convert_block.register
def _convert_numbers(block: NumericBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    return _scale_numbers(block, rows.numbers)


@convert_block.register
def _convert_indicators(block: TokenIndicatorBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    return rows.numbers.take(block.column_indices).equals(block.values).cast(np.float32)


def _scale_numbers(block: NumericBlock, numbers: Tensor) -> Tensor:
    if len(block.date_indices):
        numbers = concatenate([numbers, _compute_calendar_parts(numbers.take(block.date_indices))])
    numbers = numbers.take(block.selected_indices)
    lower, upper, fill_value, center, unit = block.bounds.T
    return ((numbers.clip(lower, upper).where(numbers.is_finite(), fill_value) - center) / unit).cast(np.float32)


def _compute_calendar_parts(epoch_seconds: Tensor) -> Tensor:
    """Return the `CALENDAR_PARTS` of each column. The Gregorian calendar repeats every 400 years."""
    is_known = epoch_seconds.is_finite()
    epoch_seconds = epoch_seconds.where(is_known, 0)
    days = (epoch_seconds / SECONDS_PER_DAY).floor()
    year_starts = np.arange("1970", "2371", dtype="datetime64[Y]").astype("datetime64[D]").astype(np.int64)
    cycle_days = days.cast(np.int64) % year_starts[-1]
    years = search_sorted(year_starts, cycle_days)
    day_of_year = cycle_days - years.index_into(year_starts)
    # The month and day of each date in a common year, and then in a leap year.
    dates = np.arange("1971", "1973", dtype="datetime64[D]")
    months = dates.astype("datetime64[M]")
    date_indices = day_of_year + years.index_into(365 * (np.diff(year_starts) - 365))
    integer_parts = [
        date_indices.index_into(months.astype(np.int64) % 12),
        date_indices.index_into((dates - months).astype(np.int64)),
        (cycle_days + 3) % 7,
        day_of_year,
    ]
    parts = [*(part.cast(np.float64) for part in integer_parts), (epoch_seconds - days * SECONDS_PER_DAY) / 3600]
    return concatenate([part.where(is_known, np.nan).unsqueeze(2) for part in parts], axis=2).reshape(0, -1)


@convert_block.register
def _convert_categories(block: CategoricalBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    return concatenate([_encode_category(category, rows).unsqueeze(1) for category in block.encoders])


def _encode_category(category: CategoryEncoder, rows: SymbolicRows) -> Tensor:
    """Encode each value by its exact, trimmed or canonical form, in that order, or else by its hash bucket."""
    level_checksums = rows.strings.expand_to_rows(rows.strings.level_checksums, category.column_index)
    canonical_checksums = rows.strings.expand_to_rows(rows.strings.canonical_checksums, category.column_index)
    canonical_levels = [canonicalize_level(level) for level in category.levels]
    counts = Counter(canonical_levels)
    fallbacks = [
        level_checksums.map_keys({compute_checksum(level): code for code, level in enumerate(category.levels)}),
        canonical_checksums.map_keys(
            {
                compute_checksum(canonical_level): code
                for code, canonical_level in enumerate(canonical_levels)
                if counts[canonical_level] == 1
            }
        ),
    ]
    if category.bucket_edges:
        hashes = (canonical_checksums * LEVEL_HASH_FACTOR).apply("BitwiseAnd", 0xFFFFFFFF)
        fallbacks.append(search_sorted(np.array(category.bucket_edges), hashes) + len(category.levels))
    codes = rows.find_known_levels(category.column_index)
    for fallback in fallbacks:
        codes = codes.where(codes >= 0, fallback)
    return codes.cast(np.float32).where(codes >= 0, np.nan)


def _select_level_features(
    block: QuantityBlock | TextBlock, rows: SymbolicRows, compute_features: Callable[[], Tensor]
) -> Tensor:
    """Return the features that `compute_features` gives each row's value, or for a known level the runtime's own."""
    value_features = rows.strings.compute_if_unknown(compute_features, np.float32, block.feature_count)
    row_features = rows.strings.expand_to_rows(value_features, block.column_index)
    levels = list(rows.get_known_levels(block.column_index))
    if not levels:
        return row_features
    codes = np.tile(np.arange(len(levels), dtype=np.int32)[:, None], block.column_index + 1)
    table = np.empty((len(levels), block.feature_count), dtype=np.float32)
    block.write_features(ParsedRows(np.empty((len(levels), 0)), codes, [levels] * (block.column_index + 1)), table, 0)
    indices = rows.find_known_levels(block.column_index)
    return indices.index_into(table).where((indices >= 0).unsqueeze(1), row_features)


@convert_block.register
def _convert_quantities(block: QuantityBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    return _select_level_features(
        block, rows, lambda: _scale_numbers(block.numeric_block, extract_quantities(rows.strings))
    )


@convert_block.register
def _convert_text(block: TextBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    if rows.schema.categorical_columns[block.column_index].column_type == "text":
        return _reject_free_text(block, rows, features)
    return _select_level_features(block, rows, lambda: summarize_text(block, rows.strings))


@convert_block.register(WordIndicatorBlock)
def _reject_free_text(block: TextBlock | WordIndicatorBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    name = rows.schema.categorical_columns[block.column_index].name
    raise UnsupportedModelError(
        f"the free text in column {quote_value(name)}",
        "Train again with that column in `drop`, or with the kind `category` for it in `kinds`.",
    )


def _find_combinations(combinations: CombinationIndex, codes: Tensor) -> list[Tensor]:
    """Return, for each cross, the (row_count,) index of each row's combination, or 0 for an unknown one."""
    integers = codes.where(codes.apply("Abs") < MAX_HASHED_CODE, MAX_HASHED_CODE).cast(np.int64)
    indices = []
    for cross_index in range(len(combinations.crosses)):
        keys = codes.graph.add_constant(0, np.int64)
        for column_index in combinations.get_cross_columns(cross_index):
            keys = (keys + integers.take(column_index)) * COMBINATION_HASH_FACTOR
        start, stop = combinations.offsets[cross_index : cross_index + 2].tolist()
        mapping = {key: index for index, key in enumerate(combinations.keys[start:stop].tolist(), start + 1)}
        indices.append(keys.map_keys(mapping, 0).apply("Expand", codes.get_shape().take([0], axis=0)))
    return indices


@convert_block.register
def _convert_crosses(block: FeatureCrossBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    indices = _find_combinations(block.combinations, features)
    coefficients = features.graph.add_constant(block.coefficients)
    sizes = features.graph.add_constant(block.log_counts[:, None])
    scores = add_in_order([coefficients.take(index, axis=0) for index in indices])
    return concatenate([scores, *(sizes.take(index, axis=0) for index in indices[: block.counted_cross_count])])


def _multiply_add(first: Tensor, second: Tensor, addend: Tensor) -> Tensor:
    return (first.cast(np.float64) * second.cast(np.float64) + addend.cast(np.float64)).cast(np.float32)


@convert_block.register
def _convert_seasons(block: SeasonalBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    codes = [features.take(block.key_feature_indices)] if len(block.key_feature_indices) else []
    if len(block.cycles):
        turns = rows.get_numbers(block.time_column_index) / block.cycles[:, 0]
        codes.append(((turns - turns.floor()) * block.cycles[:, 1] + 1e-6).floor().cast(np.float32))
    series, *seasonal_indices = _find_combinations(block.combinations, concatenate(codes or [features]))
    effects = features.graph.add_constant(block.effects)
    levels = series.index_into(block.series_statistics)
    forecasts = levels.take(RECENT_LEVEL_INDEX, axis=2)
    if seasonal_indices:
        seasons = add_in_order([effects.take(index, axis=0) for index in seasonal_indices])
        forecasts = _multiply_add(levels.take(STD_INDEX, axis=2), seasons, forecasts)
    return concatenate([forecasts.unsqueeze(2), levels.take([MEAN_INDEX], axis=2)], axis=2).reshape(0, -1)


@convert_block.register
def _convert_holidays(block: HolidayBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    effects = block.effects[build_holiday_rule_table()].sum(axis=1)
    days = (rows.get_numbers(block.time_column_index) / SECONDS_PER_DAY).floor() + compute_day_indices(np.zeros(1))
    return days.where((days >= 0) & (days < len(effects)), len(effects) - 1).cast(np.int64).index_into(effects)


@convert_block.register
def _convert_pairs(block: PairwiseBlock, rows: SymbolicRows, features: Tensor) -> Tensor:
    first = features.take(block.pairs["first"])
    second = features.take(block.pairs["second"])
    floors = block.pairs["floor"]
    ratios = first / second.where(~(second < floors), floors)
    sums = _multiply_add(features.graph.add_constant(block.pairs["factor"]), second, first)
    return ratios.where(features.graph.add_constant(floors > 0), sums)


def convert_transform(transform: FeatureTransform, features: Tensor) -> Tensor:
    """Return (row_count, step_count) float32. The steps of each operation are computed together."""
    operations = transform.steps["operation"]
    if not len(operations):
        return features.slice_columns(0, 0)
    groups = [
        _apply_steps(operation, transform.steps[operations == operation], transform.knots, features)
        for operation in np.unique(operations).tolist()
    ]
    return concatenate(groups).take(np.argsort(np.argsort(operations, kind="stable")))


def _apply_steps(operation: int, steps: np.ndarray, knots: np.ndarray, features: Tensor) -> Tensor:
    raw_values = features.take(steps["source"])
    values = raw_values.where(~raw_values.is_nan(), steps["gap"])
    scaled = (values - steps["shift"]) * steps["scale"]
    match operation:
        case transforms.LINEAR:
            return scaled
        case transforms.SOFT_CLIP:
            return scaled / (scaled * scaled / 9 + 1).sqrt()
        case transforms.RAMP:
            return scaled.clip(-1, 1)
        case transforms.EQUALS:
            return raw_values.equals(steps["shift"]).cast(np.float32) * steps["scale"]
        case transforms.IS_MISSING:
            return raw_values.is_nan().cast(np.float32) * steps["scale"]
        case transforms.RANK:
            ranks = _compute_ranks(values, knots[steps["shift"].astype(np.intp)])
            return ((ranks * 2 / (knots.shape[1] - 1) - 1) * steps["scale"]).cast(np.float32)
    raise NotImplementedError(f"No ONNX converter exists for the transform operation {operation}.")


def _compute_ranks(values: Tensor, knots: np.ndarray) -> Tensor:
    """Return each value's float64 position among its column's `knots`, (column_count, knot_count)."""
    last_index = knots.shape[1] - 1
    below_counts = (values.unsqueeze(2) > knots).cast(np.int32).sum(2).cast(np.int64)
    up_to_counts = (values.unsqueeze(2) >= knots).cast(np.int32).sum(2).cast(np.int64)
    ranks = ((below_counts + up_to_counts - 1).cast(np.float64) / 2).clip(0, last_index)
    upper_indices = below_counts.clip(1, last_index) + np.arange(len(knots)) * knots.shape[1]
    lower_knots = (upper_indices - 1).index_into(knots.ravel())
    fractions = (values - lower_knots) / (upper_indices.index_into(knots.ravel()) - lower_knots)
    is_between = below_counts.equals(up_to_counts) & (below_counts > 0) & (below_counts <= last_index)
    return (ranks + (fractions.cast(np.float64) - 0.5)).where(is_between, ranks)
