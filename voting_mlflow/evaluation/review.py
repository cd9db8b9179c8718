"""What a reviewer approves: the columns and their effects, the members' hyperparameters, and the validation scheme."""

from typing import Any

import numpy as np

from voting_mlflow.errors import quote_value
from voting_mlflow.evaluation.importance import PartialDependence
from voting_mlflow.evaluation.scores import ScoredSplit
from voting_mlflow.evaluation.search_summary import format_hyperparameter
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.formatting import Table
from voting_mlflow.metrics.scoring import build_rank_counter
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Target

_MAX_REVERSAL_FRACTION = 0.15  # of a curve's range: a smaller reversal is noise, and does not change its direction
_MIN_EFFECT_FRACTION = 0.25  # of the largest range among a column's curves
_ROLE_OPTIONS = {"group_column": "groups", "weight_column": "weights", "fold_column": "folds", "time_column": "time"}
_NON_HYPERPARAMETER_KEYS = ("family", "trial", "seed", "folds", "rows_per_fit")


def build_review_tables(report: TrainingReport, lineage: dict[str, Any]) -> dict[str, Table]:
    """Return the non-empty tables by artifact name. `lineage` is the contents of the model's lineage file."""
    target = report.served_ensemble.target
    tables: dict[str, Table] = {
        "validation": [{"item": item, "value": value} for item, value in _describe_validation(report, lineage).items()],
        "discrimination": [
            {"split": "out of fold" if split is report.oof else "holdout", "rows": len(split.ground_truth.y)}
            | compute_discrimination(split)
            for split in report.splits
            if target.task == "binary"
        ],
        "columns": _build_column_table(report, lineage["config"]),
        "effects": [
            row for dependence in report.partial_dependences for row in _build_effect_table(dependence, target)
        ],
        "hyperparameters": [
            {"member": member["name"], "family": member["params"]["family"], "weight": member["weight"]}
            | {"hyperparameters": _format_hyperparameters(member["params"])}
            for member in lineage["members"]
        ],
    }
    return {name: table for name, table in tables.items() if table}


def compute_discrimination(split: ScoredSplit) -> dict[str, float]:
    """Return the ensemble's Gini coefficient and Kolmogorov-Smirnov statistic. Both are NaN if a class is absent."""
    truth = split.ground_truth
    index = truth.target.positive_index
    counts = build_rank_counter(split.predictions[ENSEMBLE_NAME].scores[:, index], truth.y == index)(truth.weights)
    with np.errstate(invalid="ignore"):
        false_positive_rates, true_positive_rates = np.pad(
            counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True), [(0, 0), (1, 0)]
        )
    return {
        "gini": float(2 * np.trapezoid(true_positive_rates, false_positive_rates) - 1),
        "ks": float(np.abs(true_positive_rates - false_positive_rates).max()),
    }


def describe_effect(dependence: PartialDependence, curve: np.ndarray) -> str:
    """Return the direction of `curve` as the column increases, or its extreme values for a category."""
    if not (tolerance := _MAX_REVERSAL_FRACTION * np.ptp(curve)):
        return "constant"
    labels = [label or "(missing)" for label in dependence.value_labels]
    highest = labels[curve.argmax()]
    lowest = labels[curve.argmin()]
    if dependence.column.column_type in ("category", "boolean"):
        return f"highest for {highest}, lowest for {lowest}"

    def is_rising(values: np.ndarray) -> bool:
        return bool((np.maximum.accumulate(values) - values).max() <= tolerance)

    if is_rising(curve) or is_rising(-curve):
        return "rises" if is_rising(curve) else "falls"
    if is_rising(curve[: curve.argmax() + 1]) and is_rising(-curve[curve.argmax() :]):
        return f"rises until {highest}, then falls"
    if is_rising(-curve[: curve.argmin() + 1]) and is_rising(curve[curve.argmin() :]):
        return f"falls until {lowest}, then rises"
    return f"not monotonic: highest at {highest}, lowest at {lowest}"


def _build_effect_table(dependence: PartialDependence, target: Target) -> Table:
    """Return a row for each curve, except for the classes that the column barely affects."""
    min_range = _MIN_EFFECT_FRACTION * max(map(np.ptp, dependence.curves.values()))
    return [
        {"column": dependence.column.name}
        | ({"class": name} if target.classes else {})
        | {"effect": describe_effect(dependence, curve), "min": float(curve.min()), "max": float(curve.max())}
        for name, curve in dependence.curves.items()
        if np.ptp(curve) >= min_range
    ]


def _build_column_table(report: TrainingReport, config: dict[str, Any]) -> Table:
    """Return a row for every column of the training table except the target: the features first, by importance."""
    schema = report.served_ensemble.schema
    target = report.served_ensemble.target
    roles = {str(config[option]).casefold(): role for option, role in _ROLE_OPTIONS.items() if config.get(option)}
    columns = sorted(schema.columns, key=lambda column: -report.importance.get(column.name, 0.0))
    excluded_names = {*schema.names, target.column.name}
    return [{"column": column.name, "role": "feature", "type": column.column_type} for column in columns] + [
        {"column": name, "role": roles.get(name.casefold(), "ignored"), "type": ""}
        for name in schema.training_table_names or schema.all_names
        if name not in excluded_names
    ]


def _format_hyperparameters(params: dict[str, Any]) -> str:
    assignments = (
        f"{name}={format_hyperparameter(value)}"
        for name, value in params.items()
        if name not in _NON_HYPERPARAMETER_KEYS
    )
    return ", ".join(assignments) or "not tuned"


def _describe_validation(report: TrainingReport, lineage: dict[str, Any]) -> dict[str, str]:
    data = lineage["data"]
    split = lineage["split"]
    items = {"Data": f"{data['source']}, {data['rows']:,} rows", "Data digest": data["digest"]}
    if "test_digest" in split:
        items["Holdout"] = f"{split['holdout_rows']:,} rows of {split['test_source']}"
        items["Holdout digest"] = split["test_digest"]
    else:
        items["Holdout"] = f"{split['holdout_rows']:,} rows ({split['method']})" if report.holdout else "none"
    items["Cross-validation"] = _describe_folds(report, lineage)
    refit = "including the holdout" if lineage["trained_on_holdout"] else "without the holdout"
    items["Served model"] = f"trained {refit}" if report.holdout else "trained on all rows"
    if constraints := report.served_ensemble.target.monotone:
        items["Monotonic constraints"] = ", ".join(
            f"{name} {'increasing' if sign > 0 else 'decreasing'}" for name, sign in constraints.items()
        )
    if preprocessor := lineage["config"].get("preprocessor"):
        items["Preprocessor"] = str(preprocessor)
    if parent := lineage.get("parent"):
        items["Retrained from"] = f"{parent['model_uri']}, with its hyperparameters and no search"
    code = lineage["code"]
    commit = f" (commit {code['git_commit']})" if code["git_commit"] else ""
    return items | {
        "Run": f"{lineage['run_id']}, seed {lineage['seed']}",
        "Code": f"voting_mlflow {code['voting_mlflow']}{commit}",
    }


def _describe_folds(report: TrainingReport, lineage: dict[str, Any]) -> str:
    config = lineage["config"]
    scored_rows = f"{len(report.oof.ground_truth.y):,} rows"
    if (fold_count := lineage["split"].get("folds")) is None:
        return f"none, because the members are pretrained; the vote was fitted on {scored_rows}"
    if config.get("fold_column"):
        scheme = f"defined by {quote_value(config['fold_column'])}"
    elif report.time_column:
        scheme = f"ordered by {quote_value(report.time_column)}, each trained on earlier rows only"
    else:
        scheme = "random and stratified"
    grouping = f", grouped by {quote_value(config['group_column'])}" if config.get("group_column") else ""
    return (
        f"{fold_count} {'fold' if fold_count == 1 else 'folds'}, {scheme}{grouping}; {scored_rows} scored out of fold"
    )
