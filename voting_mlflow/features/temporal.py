"""Fitting of the blocks for time-ordered data: series keys, seasonality and holidays, each from past rows only."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from voting_mlflow.features.base import (
    FULL_FIT_INDEX,
    QUANTILE_SAMPLE_ROW_COUNT,
    BlockFitContext,
    FittedBlock,
    build_target_matrix,
)
from voting_mlflow.features.categorical import compute_group_means, fit_combination_index
from voting_mlflow.runtime.features.categorical import MAX_CROSS_COLUMN_COUNT, CategoricalBlock, CombinationIndex
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY, SECONDS_PER_YEAR, NumericBlock
from voting_mlflow.runtime.features.temporal import (
    FEATURES_PER_OUTPUT,
    HOLIDAY_RULE_COUNT,
    HolidayBlock,
    SeasonalBlock,
    build_holiday_rule_table,
    compute_day_indices,
    compute_forecasts,
    compute_season_codes,
)

_MAX_KEY_CANDIDATE_COUNT = 30
_KEY_SELECTION_FRACTION = 0.3  # the earliest rows
_MAX_SERIES_ERROR_RATIO = 0.95  # squared error with a new key, relative to the error without it

# (period in seconds, bin count)
_CYCLES = ((SECONDS_PER_DAY, 24), (7 * SECONDS_PER_DAY, 7), (SECONDS_PER_YEAR, 52), (SECONDS_PER_YEAR, 12))
_MAX_OUTPUT_COUNT = 3
_MIN_SEASONAL_ROW_COUNT = 200
_PRIOR_ROW_COUNT = 2.0
_HALF_LIFE_FRACTION = 0.15  # of the training period
_MIN_HALF_LIFE_ROW_COUNT = 3  # per series, so that a recent level never equals one row's target

_MIN_DAY_COUNT = 300
_MIN_WEEKDAY_COUNT = 4
_BASELINE_WEEK_COUNT = 7  # a day's baseline is the median of its weekday in this centered window
_MAX_HOLIDAY_COUNT = 40
_MIN_NOISE_Z_SCORE = 4.0  # of an effect, relative to the daily noise
_MIN_CONSISTENCY_Z_SCORE = 3.0  # of an effect, relative to its own variation between years
_MAX_HOLIDAY_ERROR_RATIO = 0.98  # squared anomalies after subtracting previous years' effects, relative to before


class _KeySelection(NamedTuple):
    error: float
    keys: list[int]
    series_ids: np.ndarray
    means: np.ndarray


def select_series_keys(context: BlockFitContext, times: np.ndarray, targets: np.ndarray) -> list[int]:
    """Return the indices of the features that identify a series, such as the shop and the product.

    Features are added greedily while their group means reduce the squared error. Only the earliest rows are used, which
    no fold validates on.
    """
    early_indices = np.flatnonzero(times <= np.quantile(times, _KEY_SELECTION_FRACTION))
    early_indices = early_indices[np.argsort(times[early_indices], kind="stable")][-5 * QUANTILE_SAMPLE_ROW_COUNT :]
    # The split is random: validated on later rows, a strongly seasonal series would appear to have no level.
    is_train = np.random.default_rng([context.seed, 6]).permutation(len(early_indices)) % 3 != 1
    targets = targets[early_indices]

    def score_keys(keys: list[int], series_ids: np.ndarray, means: np.ndarray) -> _KeySelection:
        return _KeySelection(float(np.square(targets - means)[~is_train].sum()), keys, series_ids, means)

    def add_key(selection: _KeySelection, feature: int) -> _KeySelection:
        level_codes = pd.factorize(context.features[early_indices, feature], use_na_sentinel=False)[0]
        series_ids = pd.factorize(selection.series_ids * (level_codes.max() + 1) + level_codes)[0]
        corrections = compute_group_means(
            series_ids, targets - selection.means, is_train, group_count=series_ids.max() + 1, prior_weight=2.0
        )
        return score_keys([*selection.keys, feature], series_ids, selection.means + corrections[series_ids])

    selection = score_keys([], np.zeros(len(early_indices), int), targets[is_train].mean(axis=0))
    candidates = _find_key_candidates(context, early_indices)
    for _ in range(MAX_CROSS_COLUMN_COUNT - 1):  # the last column of a cross is the season
        extensions = [add_key(selection, feature) for feature in candidates if feature not in selection.keys]
        best_selection = min(extensions, key=lambda extension: extension.error, default=selection)
        if best_selection.error >= _MAX_SERIES_ERROR_RATIO * selection.error:
            break
        selection = best_selection
    return selection.keys


def _find_key_candidates(context: BlockFitContext, row_indices: np.ndarray) -> list[int]:
    """Return the categorical features, and the integer features whose values persist over time, as identifiers do."""
    data = context.data
    preprocessor = context.preprocessor
    numeric_names = {column.name for column in data.schema.numeric_columns if column.column_type == "number"}
    numeric_names -= {*context.monotone, data.time_column or ""}
    sources = preprocessor.sources(data.schema)
    candidates = preprocessor.get_feature_indices(CategoricalBlock.name)
    for feature in preprocessor.get_feature_indices(NumericBlock.name):
        values = context.features[row_indices, feature]
        if sources[feature][0] in numeric_names and (values == np.round(values)).all():
            first_third = values[: len(row_indices) // 3]
            last_third = values[-len(row_indices) // 3 :]
            if len(np.unique(values)) < len(row_indices) / 10 and np.isin(last_third, first_third).mean() > 0.9:
                candidates.append(feature)
    return candidates[:_MAX_KEY_CANDIDATE_COUNT]


def fit_seasonal_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield the cross-fitted level and seasonality of each series, if the rows are time-ordered and have series."""
    data = context.data
    if data.times is None or len(data) < _MIN_SEASONAL_ROW_COUNT:
        return
    # A regression target is not clipped, since its peaks are the seasonal signal.
    standardized_target = (data.y[:, None] - data.y.mean()) / (data.y.std() or 1.0)
    targets = (
        build_target_matrix(data, max_column_count=_MAX_OUTPUT_COUNT) if data.target.classes else standardized_target
    )
    keys = np.array(select_series_keys(context, data.times, targets), dtype=np.int32)
    if not len(keys):
        return
    time_column_index, cycles = _select_cycles(context, data.times)
    key_indices = tuple(range(len(keys)))
    # From the coarsest grouping to the finest; each fits the residuals of the previous ones.
    groups = dict.fromkeys([(), *((key,) for key in key_indices), key_indices])
    seasonal_crosses = [(*group, len(keys) + season) for group in groups for season in range(len(cycles))]
    codes = compute_season_codes(context.features[:, keys], data.times, cycles)
    combinations = fit_combination_index(
        codes, [key_indices, *seasonal_crosses], min_group_size=context.privacy.min_group_size
    )
    fitter = _SeasonalFitter(
        context,
        data.times,
        combinations,
        combinations.find_combinations(codes),
        np.tile(cycles[:, 0], len(groups)),
        targets,
    )
    fit_indices = context.cross_fitting.fit_indices
    fits = [fitter.fit(np.flatnonzero(mask)) for mask in context.cross_fitting.training_masks.T]
    features = np.empty((*fit_indices.shape, FEATURES_PER_OUTPUT * targets.shape[1]), dtype=np.float32)
    for fit_index, (series_statistics, effects) in enumerate(fits):
        features[fit_indices == fit_index] = compute_forecasts(
            fitter.combination_ids[np.nonzero(fit_indices == fit_index)[1]], series_statistics, effects
        )
    block = SeasonalBlock(time_column_index, keys, cycles, combinations, *fits[FULL_FIT_INDEX])
    yield FittedBlock.from_cross_fit(block, features)


def _select_cycles(context: BlockFitContext, times: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the time column's index, and the (cycle_count, 2) cycles that `times` span completely."""
    if context.date_column_index is None:
        return 0, np.empty((0, 2))
    cycles = [
        (period, bin_count)
        for period, bin_count in _CYCLES
        if np.ptp(times) > period and len(np.unique(np.floor(times % period / period * bin_count))) > 1
    ]
    return context.date_column_index, np.array(cycles, dtype=np.float64).reshape(-1, 2)


@dataclass(frozen=True)
class _SeasonalFitter:
    context: BlockFitContext
    times: np.ndarray
    combinations: CombinationIndex
    combination_ids: np.ndarray  # (row_count, cross_count): each row's series, then its seasonal combinations
    periods: np.ndarray  # in seconds, for each seasonal cross
    targets: np.ndarray

    def fit(self, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `series_statistics` and `effects` of a `SeasonalBlock`. A series with too few rows gets NaN."""
        row_indices = row_indices[self._has_min_group_size(self.combination_ids[row_indices, 0])]
        series_count = 1 + int(self.combinations.offsets[1])
        series_ids = self.combination_ids[row_indices, 0]
        weights = self.context.data.row_weights[row_indices]
        times = self.times[row_indices]
        row_counts = np.bincount(series_ids, minlength=series_count)
        means = compute_group_means(series_ids, self.targets[row_indices], weights, group_count=series_count)
        residuals = self.targets[row_indices] - means[series_ids]
        variance_floor = 0.01 * np.square(residuals).sum(axis=0) / max(len(row_indices), 1) + 1e-12
        stds = np.sqrt(
            compute_group_means(series_ids, residuals**2, weights, group_count=series_count) + variance_floor
        )
        # Series with a larger standard deviation get more weight in the seasonal effects.
        season_weights = (
            weights * stds[series_ids].mean(axis=1) / np.average(stds.mean(axis=1), weights=row_counts + 1e-9)
        )
        effects, residuals = self._fit_seasonal_effects(row_indices, residuals / stds[series_ids], season_weights)
        half_lives = np.ptp(self.times) * np.maximum(
            _HALF_LIFE_FRACTION, _MIN_HALF_LIFE_ROW_COUNT / row_counts[series_ids]
        )
        recency_weights = 0.5 ** ((times.max(initial=-np.inf) - times) / half_lives)
        recent_levels = means + stds * compute_group_means(
            series_ids, residuals, weights * recency_weights, group_count=series_count, prior_weight=1.0
        )
        statistics = np.stack([means, stds, recent_levels], axis=2, dtype=np.float32)
        statistics[row_counts == 0] = np.nan
        return statistics, effects

    def _fit_seasonal_effects(
        self, row_indices: np.ndarray, residuals: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the effect of each combination, and the remaining residuals."""
        effects = np.zeros((self.combinations.combination_count, residuals.shape[1]), dtype=np.float32)
        span = np.ptp(self.times[row_indices]) if len(row_indices) else 0
        for cross in 1 + np.flatnonzero(self.periods <= span):
            combination_ids = self.combination_ids[row_indices, cross]
            effect = compute_group_means(
                combination_ids,
                residuals,
                weights * self._has_min_group_size(combination_ids),
                group_count=len(effects),
                prior_weight=_PRIOR_ROW_COUNT,
            )
            effects += effect
            residuals = residuals - effect[combination_ids]
        return effects, residuals

    def _has_min_group_size(self, combination_ids: np.ndarray) -> np.ndarray:
        return (combination_ids > 0) & (
            np.bincount(combination_ids)[combination_ids] >= self.context.privacy.min_group_size
        )


def fit_holiday_block(context: BlockFitContext) -> Iterator[FittedBlock]:
    """Yield cross-fitted holiday effects, if daily rows span a year and the effects reduce the error."""
    data = context.data
    time_column_index = context.date_column_index
    if time_column_index is None or data.times is None or np.ptp(data.times) < SECONDS_PER_YEAR:
        return
    days, row_day_indices = np.unique(compute_day_indices(data.times), return_inverse=True)
    if len(days) < _MIN_DAY_COUNT or len(np.unique(days % 7)) < _MIN_WEEKDAY_COUNT:
        return
    rules = build_holiday_rule_table()[days]
    target = build_target_matrix(data, max_column_count=1)[:, 0]
    anomalies = [
        _compute_daily_anomalies(days, row_day_indices, target, mask * data.row_weights)
        for mask in context.cross_fitting.training_masks.T
    ]
    day_row_counts = np.bincount(row_day_indices, data.row_weights > 0) * ~np.isnan(anomalies[FULL_FIT_INDEX])
    rule_row_counts = np.bincount(rules.ravel(), np.repeat(day_row_counts, rules.shape[1]), HOLIDAY_RULE_COUNT)
    rules = np.where(rule_row_counts[rules] >= context.privacy.min_group_size, rules, 0)
    effects = np.array([_fit_holiday_effects(rules, fit_anomalies) for fit_anomalies in anomalies])
    features = effects[:, rules].sum(axis=2)[context.cross_fitting.fit_indices, row_day_indices]
    row_anomalies = anomalies[FULL_FIT_INDEX][row_day_indices]
    if np.nansum(np.square(row_anomalies - features[0])) < _MAX_HOLIDAY_ERROR_RATIO * np.nansum(
        np.square(row_anomalies)
    ):
        yield FittedBlock.from_cross_fit(HolidayBlock(time_column_index, effects[FULL_FIT_INDEX]), features[:, :, None])


def _compute_daily_anomalies(
    days: np.ndarray, row_day_indices: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each day's mean minus the median of its weekday in the surrounding weeks, or NaN if it has no weight."""
    weight_sums = np.bincount(row_day_indices, weights)
    means = np.bincount(row_day_indices, weights * target) / np.where(weight_sums > 0, weight_sums, np.nan)
    week, weekday = np.divmod(days - days[0], 7)
    grid = np.full((week[-1] + 1, 7), np.nan)
    grid[week, weekday] = means
    return (
        means
        - pd.DataFrame(grid)
        .rolling(_BASELINE_WEEK_COUNT, min_periods=3, center=True)
        .median()
        .to_numpy()[week, weekday]
    )


def _fit_holiday_effects(rules: np.ndarray, anomalies: np.ndarray) -> np.ndarray:
    """Return the effect of each rule, selected greedily so that a movable holiday is not also assigned to its dates."""
    effects = np.zeros(HOLIDAY_RULE_COUNT, dtype=np.float32)
    is_observed = ~np.isnan(anomalies)
    rules = rules[is_observed]
    residuals = anomalies[is_observed]
    if len(residuals) < _MIN_DAY_COUNT / 2:
        return effects
    noise = max(1.48 * np.median(np.abs(residuals)), 0.25 * residuals.std())
    counts = np.maximum(np.bincount(rules.ravel(), minlength=HOLIDAY_RULE_COUNT), 1)
    for _ in range(_MAX_HOLIDAY_COUNT):
        means, mean_squares = (
            np.bincount(rules.ravel(), np.repeat(residuals**power, rules.shape[1]), HOLIDAY_RULE_COUNT) / counts
            for power in (1, 2)
        )
        gains = counts * means**2
        gains *= gains > np.maximum(
            (_MIN_NOISE_Z_SCORE * noise) ** 2, _MIN_CONSISTENCY_Z_SCORE**2 * (mean_squares - means**2)
        )
        best_rule = 1 + gains[1:].argmax()
        if not gains[best_rule]:
            break
        effects[best_rule] += means[best_rule] * counts[best_rule] / (counts[best_rule] + 0.5)
        residuals = residuals - means[best_rule] * (rules == best_rule).any(axis=1)
    return effects
