"""Model inspection: column importance, partial dependence and hyperparameter importance."""

import warnings
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np
import optuna

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Trial
from voting_mlflow.formatting import Table
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Metric, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.explanations import format_numeric_value, get_column_positions, mix_rows
from voting_mlflow.search.study import suppress_optuna_logging, to_optuna_trial

_MAX_SWAP_COUNT = 6000
_FINALIST_COUNT = 20  # the chart shows 15 columns
_MAX_GROUP_COUNT = 128
_MIN_SCREENING_ROW_COUNT = 64
_MIN_FINAL_ROW_COUNT = 500
_MAX_ROW_COUNT = 3000
_MAX_REPEAT_COUNT = 10  # of one row, each time with another donor row
_ROUND_MICROSECONDS = 100_000  # estimated with `estimate_row_microseconds`, never timed
_DEFAULT_MEMBER_MICROSECONDS = 50.0
_MAX_BATCH_VALUE_COUNT = 4_000_000
_MAX_DEPENDENCE_COLUMN_COUNT = 5
_MAX_GRID_POINT_COUNT = 10
_MAX_CURVE_COUNT = 5
_MIN_TRIAL_COUNT = 6


def compute_column_effects(ensemble: Ensemble) -> dict[str, float]:
    """Return the mean absolute change in the output when a column's value is swapped between rows, in schema order.

    The rows are the model's synthetic background, so this needs no labels and exposes no training row.
    """
    rows = ensemble.require_background().rows
    column_count = len(ensemble.schema.columns)
    shifts = np.arange(1, len(rows))[: max(1, _MAX_SWAP_COUNT // (column_count * len(rows)))]
    positions, shift_indices, row_indices = np.indices((column_count, len(shifts), len(rows))).reshape(3, -1)
    donor_indices = (row_indices + shifts[shift_indices]) % len(rows)
    swapped_rows = mix_rows(rows, row_indices, donor_indices, positions[:, None] == np.arange(column_count))
    changes = np.abs(ensemble.predict_scores(swapped_rows) - ensemble.predict_scores(rows)[row_indices]).sum(axis=1)
    # Probabilities sum to 1, so the sum over classes counts each change twice.
    effects = (changes / min(ensemble.target.output_count, 2)).reshape(column_count, -1).mean(axis=1)
    return dict(zip(ensemble.schema.names, effects[get_column_positions(ensemble.schema)].tolist(), strict=True))


def compute_feature_importances(ensemble: Ensemble) -> np.ndarray:
    """Return the column effects normalized to sum to 1, with shape (column_count,). Ignored columns are 0."""
    effects = compute_column_effects(ensemble)
    return np.array([effects.get(name, 0.0) for name in ensemble.schema.all_names]) / (sum(effects.values()) or 1.0)


def compute_permutation_importance(ensemble: Ensemble, dataset: Dataset, metric: Metric, seed: int) -> dict[str, float]:
    """Return the increase in the loss when each column is shuffled, largest first; empty if `metric` is undefined.

    Each round scores its candidates, and passes those that change the predictions most to the next round, which has
    more rows for each. That change needs no labels, so few rows estimate it well. Above `_MAX_GROUP_COUNT` candidates,
    columns are shuffled in groups, and an eliminated group's increase is divided equally among its columns.
    """
    rng = np.random.default_rng(seed)
    importance = np.zeros(len(ensemble.schema.columns))
    candidates = rng.permutation(len(importance))
    prediction_count = _ROUND_MICROSECONDS / _estimate_row_microseconds(ensemble)
    while True:
        groups = np.array_split(candidates, min(len(candidates), _MAX_GROUP_COUNT))
        is_final = len(groups) <= _FINALIST_COUNT
        min_row_count = _MIN_FINAL_ROW_COUNT if is_final else _MIN_SCREENING_ROW_COUNT
        row_count = int(np.clip(prediction_count / len(groups), min_row_count, _MAX_ROW_COUNT))
        increases, output_changes = _score_shuffled_groups(ensemble, dataset, metric, groups, row_count, rng)
        for group, increase in zip(groups, increases, strict=True):
            importance[group] = increase / len(group)
        if is_final:
            break
        finalists = np.argsort(-output_changes, kind="stable")[:_FINALIST_COUNT]
        candidates = np.concatenate([groups[index] for index in finalists])
    values = np.nan_to_num(importance[get_column_positions(ensemble.schema)]).tolist()
    ranking = sorted(zip(ensemble.schema.names, values, strict=True), key=lambda item: -item[1])
    return dict(ranking) if np.isfinite(importance).any() else {}


def _estimate_row_microseconds(ensemble: Ensemble) -> float:
    member_microseconds = sum(
        member.predictor.estimate_row_microseconds() or _DEFAULT_MEMBER_MICROSECONDS for member in ensemble.members
    )
    return 2 + 0.05 * ensemble.encoder.feature_count + member_microseconds


def _score_shuffled_groups(
    ensemble: Ensemble,
    dataset: Dataset,
    metric: Metric,
    groups: list[np.ndarray],
    row_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each group of column positions, the increase in the loss and the mean squared change in the output.

    All groups take their values from the same donor rows, so that sampling error affects them equally.
    """
    indices, ground_truth = _sample_rows(dataset, metric, min(row_count, _MAX_REPEAT_COUNT * len(dataset)), rng)
    row_count = len(indices)
    donor_indices = rng.permutation(np.resize(rng.permutation(len(dataset)), row_count))
    rows = dataset.rows.take(np.concatenate([indices, donor_indices])).drop_unused_levels()
    baseline = Predictions.from_ensemble(ensemble, rows.take(slice(row_count)))
    column_count = len(ensemble.schema.columns)
    batch_size = max(1, _MAX_BATCH_VALUE_COUNT // (row_count * max(column_count, ensemble.target.output_count)))
    losses = []
    output_changes = []
    for batch in batched(groups, batch_size, strict=False):
        masks = np.repeat([np.isin(np.arange(column_count), group) for group in batch], row_count, axis=0)
        row_indices = np.tile(np.arange(row_count), len(batch))
        predictions = Predictions.from_ensemble(ensemble, mix_rows(rows, row_indices, row_indices + row_count, masks))
        for group_predictions in map(predictions.take, np.split(np.arange(len(row_indices)), len(batch))):
            losses.append(ground_truth.compute_loss(metric, group_predictions))
            output_changes.append(np.square(group_predictions.scores - baseline.scores).mean())
    return np.array(losses) - ground_truth.compute_loss(metric, baseline), np.array(output_changes)


def _sample_rows(
    dataset: Dataset, metric: Metric, row_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, GroundTruth]:
    """Return about `row_count` class-balanced row indices, and their ground truth reweighted to the class frequencies.

    A uniform sample may lack a rare class. A custom metric may not accept weights, so its sample is proportional.
    """
    order = rng.permutation(len(dataset))
    strata = [order[dataset.y[order] == code] for code in np.unique(dataset.y)] if dataset.target.classes else [order]
    is_weighted = metric.name in METRICS
    sizes = [
        -(-row_count // len(strata) if is_weighted else -row_count * len(stratum) // len(dataset)) for stratum in strata
    ]
    indices = np.concatenate([np.resize(stratum, size) for stratum, size in zip(strata, sizes, strict=True)])
    ground_truth = GroundTruth.from_dataset(dataset).take(indices)
    if is_weighted:
        factors = np.repeat([len(stratum) / size for stratum, size in zip(strata, sizes, strict=True)], sizes)
        ground_truth = replace(ground_truth, weights=ground_truth.weights * factors / factors.mean())
    return indices, ground_truth


@dataclass(frozen=True, kw_only=True)
class PartialDependence:
    """The mean output over the background rows, as a function of one column's value."""

    column: Column
    values: list[float | str | None]
    curves: dict[str, np.ndarray]  # (value_count,) by class label, or by the target's name for a regression
    axis_label_parts: list[str]  # describe the quantity in `curves`

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble, column: Column) -> PartialDependence:
        """Compute the curve of the positive class, or the curves of the outputs that vary most."""
        values, outputs = _compute_partial_dependence(ensemble, column)
        target = ensemble.target
        names = [str(label) for label in target.classes or [target.column.name]]
        top_indices = np.argsort(-np.ptp(outputs, axis=0), kind="stable")[:_MAX_CURVE_COUNT].tolist() if values else []
        curves = {
            names[index]: outputs[:, index]
            for index in ([target.positive_index] if target.output_count == 2 else sorted(top_indices))
        }
        quantity = "vote for" if ensemble.vote.rule == "hard" else "probability of"
        parts = [quantity if target.classes else "predicted", *(curves if target.output_count <= 2 else ["a class"])]
        return cls(column=column, values=values, curves=curves, axis_label_parts=parts)

    @property
    def value_labels(self) -> list[str]:
        """The `values` as text. A missing value is an empty string."""
        return [
            format_numeric_value(self.column, value) if isinstance(value, float) else value or ""
            for value in self.values
        ]

    def to_table(self) -> Table:
        """Return one row for each curve and value."""
        return [
            {"column": self.column.name, "value": label, "of": name, "answer": float(output)}
            for name, curve in self.curves.items()
            for label, output in zip(self.value_labels, curve, strict=True)
        ]


def compute_top_partial_dependences(ensemble: Ensemble, importance: dict[str, float]) -> list[PartialDependence]:
    """Return the partial dependence on the most important columns, except text columns and constant columns."""
    columns = {column.name: column for column in ensemble.schema.columns if column.column_type != "text"}
    ranked_columns = [columns[name] for name, value in importance.items() if name in columns and value > 0]
    return [
        dependence
        for column in ranked_columns[:_MAX_DEPENDENCE_COLUMN_COUNT]
        if len((dependence := PartialDependence.from_ensemble(ensemble, column)).values) > 1
    ]


def _compute_partial_dependence(ensemble: Ensemble, column: Column) -> tuple[list[float | str | None], np.ndarray]:
    """Return a grid of background values of `column`, and the mean outputs, with shape (value_count, output_count)."""
    rows = ensemble.require_background().rows
    schema = ensemble.schema
    column_index = schema.get_column_index(column)
    if column.is_numeric:
        numbers, first_indices = np.unique(rows.numbers[:, column_index], return_index=True)
        finite_indices = first_indices[np.isfinite(numbers)]
        grid = np.linspace(0, len(finite_indices) - 1, min(_MAX_GRID_POINT_COUNT, len(finite_indices)))
        donor_indices = finite_indices[grid.round().astype(np.intp)]
        values = rows.numbers[donor_indices, column_index].tolist()
    else:
        _, first_indices, counts = np.unique(rows.codes[:, column_index], return_index=True, return_counts=True)
        donor_indices = first_indices[np.argsort(-counts, kind="stable")[:_MAX_GRID_POINT_COUNT]]
        values = [rows.levels[column_index][code] for code in rows.codes[donor_indices, column_index]]
    mask = np.arange(len(schema.columns)) == get_column_positions(schema)[schema.columns.index(column)]
    outputs = ensemble.predict_scores(
        mix_rows(rows, np.tile(np.arange(len(rows)), len(values)), donor_indices.repeat(len(rows)), mask[None])
    )
    return values, outputs.reshape(len(values), len(rows), ensemble.target.output_count).mean(axis=1)


def compute_hyperparameter_importance(trials: list[Trial]) -> dict[str, float]:
    """Return the PED-ANOVA importance of each hyperparameter; empty if there are too few trials.

    The objective is the loss on the first fold, which is available for pruned trials too.
    """
    trials = [
        trial for trial in trials if trial.sampled_params and trial.fold_losses and np.isfinite(trial.fold_losses[0])
    ]
    if len(trials) < _MIN_TRIAL_COUNT or len({trial.fold_losses[0] for trial in trials}) < 3:
        return {}
    with suppress_optuna_logging(), warnings.catch_warnings(action="ignore"):
        study = optuna.create_study()
        study.add_trials([to_optuna_trial(trial, trial.fold_losses[0]) for trial in trials[-100:]])
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.3)
        return {
            name: float(importance)
            for name, importance in optuna.importance.get_param_importances(study, evaluator=evaluator).items()
        }
