"""Statistics for decisions based on a model: the operating point, costs, and lift or totals by decile."""

from dataclasses import dataclass

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE
from voting_mlflow.evaluation.scores import ScoredSplit
from voting_mlflow.formatting import Table, format_number
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """The performance of a binary classifier at its decision threshold. The field names are keys of `--json`."""

    positive: str  # the label of the positive class
    threshold: float  # on the probability of the positive class
    is_default: bool  # neither an option nor the metric determined the threshold
    selection_rate: float
    precision: float
    recall: float
    costs: Table  # of the model and of the baseline policies; empty without the option `costs`
    deciles: Table

    @classmethod
    def from_scored_split(cls, split: ScoredSplit) -> OperatingPoint | None:
        """Return the ensemble's operating point on `split`, or None unless the task is binary."""
        if split.ground_truth.target.task != "binary":
            return None
        vote = split.selections[ENSEMBLE_NAME].vote
        weights = split.ground_truth.weights
        positive_index = split.ground_truth.target.positive_index
        is_selected = split.predictions[ENSEMBLE_NAME].point_predictions == positive_index
        is_positive = split.ground_truth.y == positive_index
        true_positive_weight = weights @ (is_selected & is_positive)
        return cls(
            positive=str(split.ground_truth.target.classes[positive_index]),
            threshold=vote.threshold if positive_index else 1 - vote.threshold,
            is_default=vote.cutoffs is None and vote.costs is None,
            selection_rate=float(np.average(is_selected, weights=weights)),
            precision=float(true_positive_weight / (weights @ is_selected or np.nan)),
            recall=float(true_positive_weight / (weights @ is_positive or np.nan)),
            costs=_build_cost_table(split, *vote.costs) if vote.costs else [],
            deciles=_build_lift_table(split),
        )

    def format_summary(self) -> str:
        """Return the threshold, selection rate, recall and cost as text; empty at the default threshold."""
        if self.is_default:
            return ""
        summary = (
            f"It predicts {self.positive} above a threshold of {self.threshold:.3g}, "
            f"which selects {self.selection_rate:.1%} of these rows"
        ) + ("." if np.isnan(self.recall) else f", with a recall of {self.recall:.1%}.")
        if not self.costs:
            return summary
        model_cost, _, select_none_cost, select_all_cost = (format_number(row["cost_per_row"], 3) for row in self.costs)
        return (
            f"{summary} That costs {model_cost} per row, against {select_none_cost} for selecting no row "
            f"and {select_all_cost} for selecting all."
        )


def build_decision_tables(split: ScoredSplit) -> dict[str, Table]:
    """Return the cost and decile tables of a binary task, or the totals table of a regression. Some may be empty."""
    if operating_point := OperatingPoint.from_scored_split(split):
        return {"costs": operating_point.costs, "deciles": operating_point.deciles}
    return {} if split.ground_truth.target.classes else {"totals": _build_totals_table(split)}


def assign_quantile_bins(values: np.ndarray, max_bin_count: int) -> np.ndarray:
    """Return each value's bin index, in ascending order of value, with shape (row_count,).

    Each bin contains at least `MIN_GROUP_SIZE` rows, and equal values are in the same bin.
    """
    sorted_values = np.sort(values)
    offsets = [0]
    quantiles = sorted_values[np.arange(1, max_bin_count) * len(values) // max_bin_count]
    for offset in np.searchsorted(sorted_values, quantiles).tolist():
        if min(offset - offsets[-1], len(values) - offset) >= MIN_GROUP_SIZE:
            offsets.append(offset)
    return np.searchsorted(sorted_values[offsets[1:]], values, side="right")


def compute_bin_means(bin_indices: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of `values` in each bin, with shape (bin_count,)."""
    return np.bincount(bin_indices, weights * values) / np.bincount(bin_indices, weights)


def _build_cost_table(split: ScoredSplit, false_negative_cost: float, false_positive_cost: float) -> Table:
    y = split.ground_truth.y
    positive_index = split.ground_truth.target.positive_index
    table = []
    for policy, is_selected in {
        "this model": split.predictions[ENSEMBLE_NAME].point_predictions == positive_index,
        "this model at 0.5": split.predictions[ENSEMBLE_NAME].scores[:, positive_index] > 0.5,
        "mark no row": np.zeros(len(y), dtype=bool),
        "mark every row": np.ones(len(y), dtype=bool),
    }.items():
        costs = np.where(y == positive_index, false_negative_cost * ~is_selected, false_positive_cost * is_selected)
        selection_rate, cost = np.average([is_selected, costs], axis=1, weights=split.ground_truth.weights).tolist()
        table.append({"policy": policy, "selection_rate": selection_rate, "cost_per_row": cost})
    return table


def _build_lift_table(split: ScoredSplit) -> Table:
    """Return one row per decile, highest probability first. `captured` is the cumulative recall."""
    ground_truth = split.ground_truth
    is_positive = ground_truth.y == ground_truth.target.positive_index
    if len(is_positive) < MIN_GROUP_SIZE or not is_positive.any():
        return []
    probabilities = split.predictions[ENSEMBLE_NAME].scores[:, ground_truth.target.positive_index]
    bin_indices = assign_quantile_bins(-probabilities, 10)
    positive_rates = compute_bin_means(bin_indices, is_positive, ground_truth.weights)
    cumulative_positives = np.bincount(bin_indices, ground_truth.weights * is_positive).cumsum()
    return _build_decile_table(
        bin_indices,
        predicted=compute_bin_means(bin_indices, probabilities, ground_truth.weights),
        actual=positive_rates,
        lift=positive_rates / (cumulative_positives[-1] / ground_truth.weights.sum()),
        captured=cumulative_positives / cumulative_positives[-1],
    )


def _build_totals_table(split: ScoredSplit) -> Table:
    """Return the predicted and actual totals per decile, highest prediction first, and then the overall totals."""
    y = split.ground_truth.y
    if len(y) < MIN_GROUP_SIZE:
        return []
    predictions = split.predictions[ENSEMBLE_NAME].point_predictions
    bin_indices = assign_quantile_bins(-predictions, 10)
    predicted, actual = (np.bincount(bin_indices, split.ground_truth.weights * values) for values in (predictions, y))
    table = [
        *_build_decile_table(bin_indices, predicted=predicted, actual=actual),
        {"decile": "all", "rows": len(y), "predicted": float(predicted.sum()), "actual": float(actual.sum())},
    ]
    if y.min() < 0:  # a ratio of totals is meaningless if positive and negative values cancel
        return table
    return [row | {"ratio": row["predicted"] / row["actual"] if row["actual"] else None} for row in table]


def _build_decile_table(bin_indices: np.ndarray, **columns: np.ndarray) -> Table:
    """Return one row per bin. A bin that spans several deciles is named by their range, such as 3-5."""
    row_counts = np.bincount(bin_indices)
    last_deciles = np.maximum(np.rint(10 * row_counts.cumsum() / len(bin_indices)).astype(int), 1)
    first_deciles = np.minimum(np.append(1, last_deciles[:-1] + 1), last_deciles)
    return [
        {"decile": str(last) if first == last else f"{first}-{last}", "rows": int(row_counts[index])}
        | {name: float(values[index]) for name, values in columns.items()}
        for index, (first, last) in enumerate(zip(first_deciles, last_deciles, strict=True))
    ]
