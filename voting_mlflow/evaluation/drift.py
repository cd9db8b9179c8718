"""Detection of drift in columns, predictions and scores, relative to the profiles that training stored."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_quantiles
from voting_mlflow.errors import quote_value
from voting_mlflow.evaluation.scores import ScoredSplit, bootstrap_scores
from voting_mlflow.evaluation.time_windows import (
    Periods,
    WindowEnvelope,
    clip_to_envelope,
    is_mean_outside_envelope,
    select_envelope,
)
from voting_mlflow.formatting import Table
from voting_mlflow.metrics.scoring import Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Ensemble, Target, compute_consensus
from voting_mlflow.runtime.schema import ParsedRows, Schema
from voting_mlflow.runtime.voting import Vote

# Stored as JSON: "bins", "shares" (the fraction of rows per bin), "rows" and, if it varies with time, "envelopes".
DistributionProfile = dict[str, Any]

_BIN_COUNT = 10
_MAX_PROFILED_ROW_COUNT = 20_000
_MAX_WINDOWED_VALUE_COUNT = 1_000_000  # rows times columns
_MIN_WINDOWED_ROW_COUNT = 2_000
_MIN_UNEXPLAINED_FRACTION = 0.1  # of rows outside an envelope; about the fraction that moves at `_MIN_PSI`
_MIN_PSI = 0.1  # by convention, a lower population stability index (PSI) is negligible
_MIN_Z_SCORE = 4  # high, to allow for multiple comparisons
_MIN_WINDOW_Z_SCORE = 10  # higher still, because a column is tested in up to 1,000 windows
_MIN_DISAGREEMENT_RATIO = 1.25
_MIN_QUANTILE_SHIFT = 0.2  # in standard deviations, averaged over `_QUANTILE_LEVELS`
_QUANTILE_LEVELS = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
_WORD_PATTERN = re.compile(r"\w+")
_DIRECTION_NAMES = {
    "number": ("lower", "higher"),
    "boolean": ("more often false", "more often true"),
    "date": ("earlier", "later"),
    "text": ("shorter", "longer"),
}


def build_column_profiles(schema: Schema, rows: ParsedRows) -> dict[str, DistributionProfile]:
    """Return a histogram of each column. No bin reveals a value of fewer than `MIN_GROUP_SIZE` rows."""
    rows = rows.take(slice(None, None, 1 + len(rows) // _MAX_PROFILED_ROW_COUNT)).drop_unused_levels()
    profiles = {}
    for column in schema.columns:
        if column.column_type == "category":
            counts = np.bincount(rows.codes[:, schema.get_column_index(column)])
            bins: list[Any] = [
                rows.levels[schema.get_column_index(column)][code]
                for code in np.argsort(-counts)[: 2 * _BIN_COUNT]
                if counts[code] >= MIN_GROUP_SIZE
            ]
        else:
            bins = _compute_bin_edges(_extract_numeric_values(column, schema, rows))
        fractions = _compute_column_fractions(column, schema, rows, bins)
        profiles[column.name] = {"bins": bins, "shares": fractions.tolist(), "rows": len(rows)}
    return profiles


def add_window_envelopes(
    profiles: dict[str, DistributionProfile], schema: Schema, rows: ParsedRows, times: np.ndarray
) -> dict[str, DistributionProfile]:
    """Return `profiles`, with envelopes for each column that has drifted in some window of the training data itself."""
    max_row_count = max(_MIN_WINDOWED_ROW_COUNT, _MAX_WINDOWED_VALUE_COUNT // len(schema.columns))
    indices = np.flatnonzero(np.isfinite(times))
    if len(indices) > max_row_count:  # at random, because a stride could alias with the number of series
        indices = np.sort(np.random.default_rng(0).choice(indices, max_row_count, replace=False))
    if not len(indices) or len(periods := Periods.from_times(times[indices])) < 2:
        return profiles
    rows = rows.take(indices).drop_unused_levels()
    profiles = dict(profiles)
    for column in schema.columns:
        if not (profile := profiles.get(column.name)):
            continue
        bin_counts = periods.count_bins(*_assign_column_bins(column, schema, rows, profile["bins"]))
        window_counts = periods.count_window_bins(bin_counts)
        row_counts = window_counts.sum(axis=1)
        fractions = window_counts / row_counts[:, None]
        critical_psi = _compute_critical_psi(profile, fractions, row_counts, _MIN_WINDOW_Z_SCORE)
        if np.any(_compute_psi(profile, fractions, row_counts) > critical_psi):
            values = _extract_numeric_values(column, schema, rows) if column.is_numeric else None
            profiles[column.name] = profile | {"envelopes": periods.build_envelopes(bin_counts, values)}
    return profiles


def build_prediction_profile(
    target: Target, vote: Vote, member_scores: Sequence[np.ndarray], predictions: Predictions
) -> dict[str, Any]:
    """Return the profiles of the predictions and of the members' consensus; empty below `MIN_GROUP_SIZE` rows.

    `member_scores` has one (row_count, output_count) array for each member of `vote`.
    """
    if len(predictions.point_predictions) < MIN_GROUP_SIZE:
        return {}
    profiles = {}
    for name, values in _get_prediction_measures(target, predictions).items():
        bins = list(range(target.output_count)) if name == "predicted_class" else _compute_bin_edges(values)
        profiles[name] = {
            "bins": bins,
            "shares": _compute_bin_fractions(values, bins).tolist(),
            "rows": len(values),
            "mean": float(values.mean()),
            "deviation": float(values.std()),
            "quantiles": compute_private_quantiles(values, _QUANTILE_LEVELS).tolist(),
        }
    name, values = compute_consensus(vote, np.asarray(member_scores), predictions.point_predictions)
    return profiles | {name: {"mean": float(values.mean()), "deviation": float(values.std()), "rows": len(values)}}


def compute_member_disagreement(ensemble: Ensemble, rows: ParsedRows) -> float:
    """Return 1 minus the members' mean agreement, or their mean spread for a regression."""
    batch = ensemble.encode_rows(rows)
    member_scores = ensemble.predict_members(batch)
    point_predictions = ensemble.vote.aggregate_votes(member_scores, batch.features)[1]
    mean_consensus = compute_consensus(ensemble.vote, member_scores, point_predictions)[1].mean()
    return float(1 - mean_consensus if ensemble.classes else mean_consensus)


def compute_column_drift(
    profiles: dict[str, DistributionProfile], schema: Schema, rows: ParsedRows, duration: float
) -> Table:
    """Return each profiled column's PSI, whether it has drifted and in which direction, drifted columns first.

    `duration` is the time that `rows` span, in the time column's units. It is 0 if unknown.
    """
    table = []
    for column in schema.columns:
        if not (profile := profiles.get(column.name)):
            continue
        fractions = _compute_column_fractions(column, schema, rows, profile["bins"])
        row = _compare_histograms(profile, fractions, len(rows))
        is_seasonal = False
        if row["drifted"] and "envelopes" in profile:
            values = _extract_numeric_values(column, schema, rows) if column.is_numeric else None
            envelope = select_envelope(profile["envelopes"], duration)
            is_seasonal = not (
                is_mean_outside_envelope(envelope, values)
                or _is_histogram_outside_envelope(profile, envelope, fractions, len(rows))
            )
        direction = _describe_column_shift(column, profile, fractions) if row["drifted"] else ""
        table.append(
            {"column": column.name, **row, "direction": direction, "seasonal": is_seasonal}
            | {"drifted": row["drifted"] and not is_seasonal}
        )
    return sorted(table, key=lambda row: (not row["drifted"], -row["psi"]))


def compute_prediction_drift(
    profiles: dict[str, Any], target: Target, vote: Vote, member_scores: np.ndarray, predictions: Predictions
) -> Table:
    """Return one row per measure, in which `then` is the mean at training and `now` is the current mean.

    `member_scores` has shape (member_count, row_count, output_count). Increased disagreement among the members
    indicates out-of-distribution rows.
    """
    table = []
    for name, values in _get_prediction_measures(target, predictions).items():
        profile = profiles[name]
        fractions = _compute_bin_fractions(values, profile["bins"])
        row = _compare_histograms(profile, fractions, len(values))
        shifts = fractions - profile["shares"]
        if name == "predicted_class":  # each class is a bin edge, so its bin has an odd index
            direction = f"more {quote_value(target.classes[shifts[1:-1:2].argmax()])}"
        else:
            direction = _describe_numeric_shift(profile, fractions, "number")
            row |= {
                "then": profile["mean"],
                "now": float(values.mean()),
                "drifted": row["drifted"] and _has_quantile_shift(profile, values),
            }
        table.append(
            {"measure": name, "then": None, "now": None} | row | {"direction": direction if row["drifted"] else ""}
        )
    if len(member_scores) > 1:
        name, values = compute_consensus(vote, member_scores, predictions.point_predictions)
        profile = profiles[name]
        means = {"then": profile["mean"], "now": float(values.mean())}
        reference, current = (1 - mean if target.classes else mean for mean in means.values())
        standard_error = max(profile["deviation"], values.std()) * np.sqrt(1 / profile["rows"] + 1 / len(values))
        threshold = max(_MIN_DISAGREEMENT_RATIO * reference, reference + _MIN_Z_SCORE * standard_error, 1e-9)
        has_drifted = bool(current > threshold * profiles["refit_dissent"])
        direction = "lower" if target.classes else "higher"
        table.append(
            {
                "measure": f"members_{name}",
                **means,
                "psi": None,
                "drifted": has_drifted,
                "direction": direction if has_drifted else "",
            }
        )
    return table


def compute_member_drift(reference: dict[str, Any], split: ScoredSplit, seed: int) -> Table:
    """Return each model's score at training (`then`) and on `split` (`now`), and whether it is significantly worse."""
    table = []
    for name, predictions in split.predictions.items():
        if (reference_score := reference["scores"].get(name, {}).get(split.metric.name)) is not None:
            score = split.get_score(name)
            has_drifted = False
            if (loss_increase := split.metric.to_loss(score - reference_score)) > 0:
                interval, _ = bootstrap_scores(split.ground_truth, split.groups, split.metric, predictions, [], seed)
                # The reference score has sampling error too, which depends on its row count.
                margin = (interval.high - interval.low) / 2 * np.sqrt(1 + len(split.ground_truth.y) / reference["rows"])
                has_drifted = bool(loss_increase > margin)
            table.append({"member": name, "then": reference_score, "now": score, "drifted": has_drifted})
    return table


def _get_prediction_measures(target: Target, predictions: Predictions) -> dict[str, np.ndarray]:
    if not target.classes:
        return {"prediction": predictions.point_predictions}
    if target.output_count == 2:
        return {"probability": predictions.scores[:, target.positive_index]}
    return {"predicted_class": predictions.point_predictions, "confidence": predictions.scores.max(axis=1)}


def _has_quantile_shift(profile: DistributionProfile, values: np.ndarray) -> bool:
    """Return whether the quantiles have shifted significantly.

    The PSI is insufficient: a refitted tree has few distinct outputs, which a small shift moves into other bins.
    """
    shift = np.abs(np.quantile(values, _QUANTILE_LEVELS) - profile["quantiles"]).mean()
    critical_shift = (_MIN_Z_SCORE - 1) * np.sqrt(1 / len(values) + 1 / profile["rows"])
    return bool(shift > max(_MIN_QUANTILE_SHIFT, critical_shift) * profile["deviation"])


def _compare_histograms(profile: DistributionProfile, fractions: np.ndarray, row_count: int) -> dict[str, Any]:
    """Return the PSI of `fractions` relative to `profile`, and whether it is both large and significant."""
    psi = float(_compute_psi(profile, fractions, row_count))
    return {"psi": psi, "drifted": bool(psi > _compute_critical_psi(profile, fractions, row_count, _MIN_Z_SCORE))}


def _compute_psi(profile: DistributionProfile, fractions: np.ndarray, row_counts: Any) -> np.ndarray:
    """Return the PSI of each histogram. `fractions` has shape (..., bin_count), and `row_counts` has shape (...)."""
    expected_fractions = np.array(profile["shares"])
    smoothing = 0.5 / np.minimum(row_counts, profile["rows"])[..., None]
    log_ratios = np.log((fractions + smoothing) / (expected_fractions + smoothing))
    return ((fractions - expected_fractions) * log_ratios).sum(axis=-1)


def _compute_critical_psi(
    profile: DistributionProfile, fractions: np.ndarray, row_counts: Any, z_score: float
) -> np.ndarray:
    # Under the null hypothesis, the PSI has a chi-squared distribution, scaled by the inverse row counts.
    bin_counts = np.count_nonzero(fractions + profile["shares"], axis=-1)
    critical_psi = (bin_counts + z_score * np.sqrt(2 * bin_counts)) * (1 / row_counts + 1 / profile["rows"])
    return np.maximum(_MIN_PSI, critical_psi)


def _is_histogram_outside_envelope(
    profile: DistributionProfile, envelope: WindowEnvelope, fractions: np.ndarray, row_count: int
) -> bool:
    """Return whether `fractions` differ substantially and significantly from the nearest ones within `envelope`.

    The PSI is insufficient: it is large whenever a bin is emptied, as when a few series cross one bin edge together.
    """
    nearest_fractions = clip_to_envelope(envelope, fractions)
    return (
        np.abs(fractions - nearest_fractions).sum() > _MIN_UNEXPLAINED_FRACTION
        and _compare_histograms(profile | {"shares": nearest_fractions}, fractions, row_count)["drifted"]
    )


def _describe_column_shift(column: Column, profile: DistributionProfile, fractions: np.ndarray) -> str:
    if column.column_type != "category":
        return _describe_numeric_shift(profile, fractions, column.column_type)
    index = int(np.argmax(fractions - profile["shares"]))
    if index == len(profile["bins"]):
        return "more rare or new values"
    return "more often missing" if (level := profile["bins"][index]) is None else f"more {quote_value(level)}"


def _describe_numeric_shift(profile: DistributionProfile, fractions: np.ndarray, column_type: str) -> str:
    """Return the largest change among the missing fraction, the location and the spread, such as "higher"."""
    expected, actual = (shares[:-1] / (shares[:-1].sum() or 1) for shares in (np.array(profile["shares"]), fractions))
    ranks = 2 * expected.cumsum() - expected - 1  # of each bin among the training rows, from -1 to 1
    is_comparable = expected.any() and actual.any()
    shifts = {
        ("less often missing", "more often missing"): fractions[-1] - profile["shares"][-1],
        _DIRECTION_NAMES[column_type]: is_comparable * (actual - expected) @ ranks,
        ("less spread out", "more spread out"): is_comparable * (actual - expected) @ np.abs(ranks) / 2,
    }
    names = max(shifts, key=lambda names: abs(shifts[names]))
    return names[int(shifts[names] > 0)]


def _compute_bin_edges(values: np.ndarray) -> list[float]:
    edges = np.unique(compute_private_quantiles(values, np.arange(1, _BIN_COUNT) / _BIN_COUNT))
    return edges[np.isfinite(edges)].tolist()


def _extract_numeric_values(column: Column, schema: Schema, rows: ParsedRows) -> np.ndarray:
    """Return the values of a numeric column or the word counts of a text column, with shape (row_count,)."""
    column_index = schema.get_column_index(column)
    if column.is_numeric:
        return rows.numbers[:, column_index]
    word_counts = [len(_WORD_PATTERN.findall(text)) if text else np.nan for text in rows.levels[column_index]]
    return np.array(word_counts)[rows.codes[:, column_index]]


def _compute_column_fractions(column: Column, schema: Schema, rows: ParsedRows, bins: list[Any]) -> np.ndarray:
    bin_indices, bin_count = _assign_column_bins(column, schema, rows, bins)
    return np.bincount(bin_indices, minlength=bin_count) / len(rows)


def _compute_bin_fractions(values: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    bin_indices, bin_count = _assign_numeric_bins(values, edges)
    return np.bincount(bin_indices, minlength=bin_count) / len(values)


def _assign_column_bins(column: Column, schema: Schema, rows: ParsedRows, bins: list[Any]) -> tuple[np.ndarray, int]:
    """Return each row's bin index, and the bin count. The last bin of a category has all levels not in `bins`."""
    if column.column_type != "category":
        return _assign_numeric_bins(_extract_numeric_values(column, schema, rows), bins)
    column_index = schema.get_column_index(column)
    bin_by_level = {level: index for index, level in enumerate(bins)}
    bin_by_code = np.array([bin_by_level.get(level, len(bins)) for level in rows.levels[column_index]])
    return bin_by_code[rows.codes[:, column_index]], len(bins) + 1


def _assign_numeric_bins(values: np.ndarray, edges: Sequence[float]) -> tuple[np.ndarray, int]:
    """Return each value's bin index, and the bin count. There are bins between edges, on each edge, and for NaN.

    Without separate bins for the edges, a change in a column that is mostly zero could go undetected.
    """
    bin_indices = np.searchsorted(edges, values, side="left") + np.searchsorted(edges, values, side="right")
    missing_index = 2 * len(edges) + 1
    return np.where(np.isfinite(values), bin_indices, missing_index), missing_index + 1
