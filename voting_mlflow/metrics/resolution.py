"""Resolve the `metric` option and the other options on the target, and validate them against the dataset.

A metric is a built-in name, a function, a scikit-learn scorer or an import path.
"""

import ast
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.errors import InputError, build_unknown_name_error, format_values, quote_value
from voting_mlflow.io.readers import find_column
from voting_mlflow.metrics.scoring import (
    DEFAULT_METRICS,
    METRICS,
    GroundTruth,
    Metric,
    Predictions,
    Scorer,
    get_task_metrics,
)
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.parsing import parse_level
from voting_mlflow.runtime.voting import compute_log_probabilities

_REQUIRED_TASKS = {
    **dict.fromkeys(("positive_label", "costs", "threshold", "select_top"), "binary"),
    "bounds": "regression",
}
_EXPOSURE_METRICS = ("poisson", "tweedie")


def infer_task_from_metric(metric_option: Any, exposure_column: str | None = None) -> str | None:
    """Return the task that the metric or an exposure column implies, or None.

    An unknown metric name raises `InputError`, so that it is reported before any file is read.
    """
    if not isinstance(metric_option, str) or "." in metric_option:
        return "regression" if exposure_column else None
    if metric_option not in METRICS:
        raise build_unknown_name_error("metric", metric_option, METRICS)
    return "regression" if METRICS[metric_option].prediction_type == "values" else "classification"


def resolve_metric(metric_option: Any, target: Target, is_weighted: bool = False) -> Metric:
    """Return the `Metric` for a name, callable or import path, or the task's default if `metric_option` is None."""
    metric_option = metric_option or DEFAULT_METRICS[target.task]
    if callable(metric_option) or "." in metric_option:
        return _build_custom_metric(
            metric_option if callable(metric_option) else import_object(metric_option), target, is_weighted
        )
    infer_task_from_metric(metric_option)
    task_metrics = get_task_metrics(target.task, include_opt_in=True)
    if metric_option not in task_metrics:
        raise InputError(
            f"The metric {metric_option!r} does not support a {target.task} task. "
            f"Choose from {format_values(task_metrics)}."
        )
    return task_metrics[metric_option]


def get_training_metric(target: Target) -> Metric:
    """Return the metric that a model was trained for, or the task's default if that was a callable."""
    return resolve_metric(target.metric if target.metric in METRICS else None, target)


def import_object(path: str) -> Any:
    """Return the object at `path`. Literal keyword arguments, as in `module.function(beta=2)`, are bound to it."""
    name, parenthesis, arguments = path.partition("(")
    try:
        imported = resolve_name(name)
        if not parenthesis:
            return imported
        call: Any = ast.parse(f"function({arguments}", mode="eval").body
        if call.args:
            raise ValueError("its arguments must be keyword arguments")
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(
            f"{quote_value(path)} cannot be imported ({error}). Install it, or put it on PYTHONPATH."
        ) from None
    return partial(imported, **keywords)


def split_bound_arguments(metric: Any) -> tuple[Callable[..., float], dict[str, Any]]:
    """Return the function inside a `partial` or a scikit-learn scorer, and the keyword arguments bound to it."""
    if hasattr(metric, "_score_func"):  # `make_scorer` has no public accessors
        function, keywords = split_bound_arguments(metric._score_func)
        return function, keywords | metric._kwargs | {"response_method": metric._response_method}
    if isinstance(metric, partial) and not metric.args:
        return metric.func, dict(metric.keywords)
    return metric, {}


@dataclass(frozen=True)
class _CallingConvention:
    """The form in which a user's function receives the target and the predictions."""

    prediction_type: Literal["probabilities", "labels", "values"]
    as_indicator: bool = False  # pass 1 for the positive class and 0 for the other, instead of the labels
    as_log_odds: bool = False

    def convert_arguments(
        self, y: np.ndarray, predictions: Predictions, target: Target
    ) -> tuple[np.ndarray, np.ndarray]:
        if not target.classes:
            return y, predictions.point_predictions
        labels = (np.arange(2) == target.positive_index).astype(np.int64) if self.as_indicator else target.labels
        if self.prediction_type == "labels":
            return labels[y], labels[predictions.point_predictions]
        scores = compute_log_probabilities(predictions.scores) if self.as_log_odds else predictions.scores
        if target.output_count > 2:
            return labels[y], scores
        return labels[y], scores[:, target.positive_index] - (
            scores[:, 1 - target.positive_index] if self.as_log_odds else 0
        )


def _build_custom_metric(metric: Callable[..., float], target: Target, is_weighted: bool) -> Metric:
    """Return a `Metric` with the calling convention and direction inferred from correct and incorrect predictions."""
    function, keywords = split_bound_arguments(metric)
    response_method = keywords.pop("response_method", None)
    name = re.sub(r"\W", "", getattr(function if response_method else metric, "__name__", "custom"))
    name = f"custom_{name}" if name in METRICS else name
    parameters = inspect.signature(function).parameters
    takes_weights = "sample_weight" in parameters
    if is_weighted and not takes_weights:
        raise InputError(f"The rows have weights, so the metric {name!r} needs a parameter named sample_weight.")
    conventions = _list_conventions(target, response_method, prefers_labels=list(parameters)[1:2] == ["y_pred"])
    label_index = None
    if target.task == "binary" and "pos_label" in parameters and keywords.get("average", "binary") == "binary":
        default_label = parameters["pos_label"].default
        label = keywords.get("pos_label", None if default_label in (1, inspect.Parameter.empty) else default_label)
        keywords["pos_label"] = label = target.classes[target.positive_index] if label is None else label
        if label not in target.classes:
            raise InputError(
                f"The metric's pos_label, {label!r}, is not one of the classes {format_values(target.classes)}."
            )
        label_index = target.classes.index(label)
        conventions = [convention for convention in conventions if not convention.as_indicator]
    function = partial(function, **keywords)

    valid_metrics = []
    failure_reason = "it returns the same score for correct and incorrect predictions"
    for convention in conventions:
        factories = (
            _create_scorer_factory(function, convention, takes_weights, label_index, strict=strict)
            for strict in (False, True)
        )
        candidate = Metric(name, True, convention.prediction_type, *factories)
        try:
            gain = _compute_gain(candidate.to_strict(), target)
        except Exception as error:  # users' code may raise anything
            failure_reason = failure_reason if convention.as_indicator else f"{type(error).__name__}: {error}"
            continue
        if gain:
            valid_metrics.append(replace(candidate, higher_is_better=gain > 0))
            if not _ignores_positive_class(candidate, target):
                return valid_metrics[-1]
    if valid_metrics:  # it scores the negative class under every convention, so that is assumed to be intended
        return valid_metrics[0]
    raise InputError(
        f"The metric {name!r} must work as metric(y_true, y_pred) and return a number, but {failure_reason}."
    )


def _list_conventions(target: Target, response_method: Any, *, prefers_labels: bool) -> list[_CallingConvention]:
    """Return the conventions to try, in order. `response_method` is a scorer's, and None for a metric function."""
    if not target.classes:
        return [_CallingConvention("values")]
    methods = [response_method] if isinstance(response_method, str) else list(response_method or ())
    as_log_odds = methods == ["decision_function"]
    indicator_options = (False, True) if target.output_count == 2 else (False,)
    label_conventions = [_CallingConvention("labels", as_indicator) for as_indicator in indicator_options]
    # Indicators come first: given labels, scikit-learn assumes that a probability is that of the last one.
    score_conventions = [
        _CallingConvention("probabilities", as_indicator, as_log_odds) for as_indicator in reversed(indicator_options)
    ]
    if methods:
        return label_conventions if methods[0] == "predict" else score_conventions
    return label_conventions + score_conventions if prefers_labels else score_conventions + label_conventions


def _compute_gain(metric: Metric, target: Target) -> float:
    """Return the score of correct predictions minus that of incorrect ones, or 0 if they are equal or not finite."""
    y: Any = np.tile(np.arange(target.output_count), 4) if target.classes else np.linspace(1.0, 9.0, 8)
    if target.classes:
        score_arrays = [
            0.8 * np.eye(target.output_count)[codes] + 0.2 / target.output_count for codes in (y, np.roll(y, 1))
        ]
    else:
        score_arrays = [y[:, None] + 0.01, y[::-1, None]]
    correct_score, incorrect_score = (
        GroundTruth(target, y, np.ones(len(y))).compute_score(metric, Predictions.from_scores(scores))
        for scores in score_arrays
    )
    return (
        correct_score - incorrect_score
        if math.isfinite(correct_score - incorrect_score) and not math.isclose(correct_score, incorrect_score)
        else 0.0
    )


def _ignores_positive_class(metric: Metric, target: Target) -> bool:
    """Return whether only correct rows of the negative class change the score, as in F1 for the wrong class."""
    if target.task != "binary" or metric.prediction_type != "labels":
        return False
    y = np.array([0, 1, 0, 1])
    scorer = metric.build_scorer(y, Predictions.from_scores(np.eye(2)[[0, 1, 1, 0]]), target)
    is_unchanged = [math.isclose(scorer(np.ones(4)), scorer(1 + np.eye(4)[code])) for code in (0, 1)]
    return is_unchanged[target.positive_index] and not is_unchanged[1 - target.positive_index]


def _create_scorer_factory(
    function: Callable[..., float],
    convention: _CallingConvention,
    takes_weights: bool,
    label_index: int | None,
    *,
    strict: bool,
) -> Callable[..., Scorer]:
    """Return a scorer factory. If `strict`, a `ValueError` fails the trial; otherwise the score is NaN.

    `label_index` is the class that the function's `pos_label` names, if it has that parameter.
    """

    def build_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
        target = target if label_index is None else replace(target, positive_index=label_index)
        y_true, y_pred = convention.convert_arguments(y, predictions, target)

        def compute_score(weights: np.ndarray) -> float:
            try:
                if takes_weights:
                    return function(y_true, y_pred, sample_weight=weights)
                row_indices = np.repeat(np.arange(len(y)), np.rint(weights).astype(np.intp))
                return function(y_true[row_indices], y_pred[row_indices])
            except ValueError:
                if not strict or (target.classes and len(np.unique(y[weights > 0])) < target.output_count):
                    return np.nan  # many metrics raise on a fold that lacks a class
                raise

        return compute_score

    return build_scorer


def apply_target_options(dataset: Dataset, options: CommandOptions) -> tuple[Dataset, Metric]:
    """Return `dataset` with its metric, positive class, quantile and monotone columns resolved, and the metric.

    Raise `InputError` if an option is incompatible with the task or with the target's values.
    """
    _validate_task_options(dataset.target, options)
    target = replace(
        dataset.target,
        positive_index=_resolve_positive_index(dataset.target, options.positive_label),
        quantile=options.quantile or dataset.target.quantile,
        monotone=_resolve_monotone_columns(dataset, options.monotone or {}),
    )
    metric = resolve_metric(
        options.metric or ("poisson" if target.exposure_column else None),
        target,
        is_weighted=dataset.weights is not None,
    )
    if options.quantile is not None and metric.name != "pinball":
        raise InputError(
            f"quantile={options.quantile:g} requires metric=pinball, but the metric is {metric.name}. "
            "Set metric=pinball or remove quantile."
        )
    if target.exposure_column and metric.name not in _EXPOSURE_METRICS:
        raise InputError(
            f"exposure_column requires one of the metrics {format_values(_EXPOSURE_METRICS)}, not {metric.name}. "
            "Set metric to one of them."
        )
    _validate_target_values(dataset, metric, options.bounds)
    return replace(dataset, target=replace(target, metric=metric.name)), metric


def _validate_task_options(target: Target, options: CommandOptions) -> None:
    if options.voting == "hard" and not target.classes:
        raise InputError("voting=hard requires classes, but the task is regression. Use auto, soft or stacked.")
    for name, task in _REQUIRED_TASKS.items():
        if getattr(options, name) is not None and target.task != task:
            expected_task = "two classes" if task == "binary" else "a regression"
            raise InputError(f"{name} requires {expected_task}, but the task is {target.task}. Remove {name}.")
    if options.threshold is not None and options.select_top is not None:
        raise InputError("threshold and select_top are mutually exclusive. Set only one of them.")


def _resolve_positive_index(target: Target, label: str | None) -> int:
    if label is None:
        return target.positive_index
    labels = [parse_level(class_label) or "" for class_label in target.classes]
    if parse_level(label) not in labels:
        raise build_unknown_name_error("class", label, labels)
    return labels.index(parse_level(label) or "")


def _resolve_monotone_columns(dataset: Dataset, constraints: dict[str, int]) -> dict[str, int]:
    if constraints and dataset.target.task == "multiclass":
        raise InputError("monotone requires a regression or two classes, but the task is multiclass. Remove monotone.")
    numeric_names = [column.name for column in dataset.schema.numeric_columns]
    directions = {
        find_column(name, list(dataset.schema.all_names), "monotone column"): sign for name, sign in constraints.items()
    }
    for name, sign in directions.items():
        if name in dataset.schema.names and name not in numeric_names:
            raise InputError(
                f"The monotone column {quote_value(name)} is not numeric, so it has no order. Encode it as numbers."
            )
        if name == dataset.target.exposure_column and sign < 0:
            raise InputError(
                f"Predictions are proportional to the exposure column {quote_value(name)}, so it cannot have a "
                "decreasing constraint. Remove it from monotone."
            )
    return {name: sign for name, sign in directions.items() if sign and name in numeric_names}


def _validate_target_values(dataset: Dataset, metric: Metric, bounds: tuple[float, ...] | None) -> None:
    invalid_values = {
        "negative": (("poisson", "tweedie", "rmsle"), dataset.y < 0, "rmse or mae"),
        "zero or negative": (("gamma",), dataset.y <= 0, "tweedie, which allows zeros, or rmse"),
        "zero": (("mape",), dataset.y == 0, "mae or rmsle"),
    }
    for description, (metric_names, is_invalid, alternatives) in invalid_values.items():
        if metric.name in metric_names and is_invalid.any():
            raise InputError(
                f"The metric {metric.name} cannot score a target that is {description}, which occurs in "
                f"{np.count_nonzero(is_invalid):,} rows. Correct these rows, or use {alternatives}."
            )
    if bounds and not ((bounds[0] <= dataset.y) & (dataset.y <= bounds[1])).any():
        raise InputError(f"No target value is within the bounds {bounds[0]:g} and {bounds[1]:g}. Correct bounds.")
