"""The options that turn a model's scores into decisions: `assemble` inherits them, and `promote` compares by them."""

from dataclasses import replace
from typing import Any

import numpy as np

from voting_mlflow.ensemble.pretrained import PretrainedModel
from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.metrics.scoring import METRICS, Metric, Predictions, Scorer
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import Ensemble, Target
from voting_mlflow.runtime.parsing import parse_level

_THRESHOLD_OPTIONS = ("costs", "threshold", "select_top")


def get_decision_options(model: Any, recorded_options: dict[str, Any]) -> dict[str, Any]:
    """Return the training options that set the operating point of `model`, or {} if it has the default one."""
    if not isinstance(model, Ensemble):
        return {}
    target = model.target
    if target.metric == "pinball":
        return {"metric": target.metric, "quantile": target.quantile}
    if model.vote.cutoffs is None:
        return {}
    options = {name: recorded_options[name] for name in ("threshold", "select_top") if recorded_options.get(name)}
    if model.vote.costs:
        options["costs"] = dict(zip(("fn", "fp"), model.vote.costs, strict=True))
    if options:
        return options
    # Only a metric on labels tunes cutoffs, so these came from an explicit threshold.
    if target.metric in METRICS and METRICS[target.metric].prediction_type != "labels":
        return {"threshold": round(_get_positive_threshold(model), 12)}
    return {"metric": target.metric}


def inherit_decision_options(options: CommandOptions, members: list[PretrainedModel], target: Target) -> CommandOptions:
    """Return `options` with the operating point that `members` share, unless `options` sets one."""
    positive_labels = {member.name: _get_positive_label(member.model) for member in members}
    if target.task == "binary" and options.positive_label is None:
        distinct_labels = set(positive_labels.values()) - {None}
        if len(distinct_labels) == 1:
            options = replace(options, positive_label=distinct_labels.pop())
    # In a hard vote, each member applies its own cutoffs before the votes are counted.
    if options.voting == "hard" or any(getattr(options, name) is not None for name in _THRESHOLD_OPTIONS):
        return options
    options_by_member = {}
    for member in members:
        member_options = get_decision_options(
            member.model, member.provenance.row_index.options if member.provenance else {}
        )
        if options.metric not in (None, member_options.get("metric")):
            member_options = {name: value for name, value in member_options.items() if name in _THRESHOLD_OPTIONS}
        if options.quantile is not None:
            member_options.pop("quantile", None)
        if positive_labels[member.name] and member_options.keys() & _THRESHOLD_OPTIONS:
            member_options["positive_label"] = positive_labels[member.name]
        options_by_member[member.name] = member_options
    shared_options, *other_options = options_by_member.values()
    positive_label = parse_level(options.positive_label)
    if (
        any(member_options != shared_options for member_options in other_options)
        or shared_options.get("positive_label", positive_label) != positive_label
        or ("metric" in shared_options and shared_options["metric"] not in METRICS)
    ):
        descriptions = "; ".join(
            f"{quote_value(name)} has {_format_options(member_options)}"
            for name, member_options in options_by_member.items()
        )
        hint = "costs, threshold, select_top or metric" if target.task == "binary" else "metric"
        raise InputError(
            f"The ensemble cannot inherit an operating point from its members: {descriptions}. Pass {hint} to set one."
        )
    return replace(options, **shared_options)


def build_decision_metric(model: Ensemble, options: dict[str, Any]) -> Metric | None:
    """Return the metric that the operating point `options` of `model` optimizes, or None for the default one."""
    target = model.target
    if "costs" in options:
        return _build_cost_metric(options["costs"]["fn"], options["costs"]["fp"], target.positive_index)
    if metric := METRICS.get(options.get("metric", "")):
        # The model's own target defines the positive class and the quantile.
        return replace(metric, build_scorer=lambda y, predictions, _: metric.build_scorer(y, predictions, target))
    if options and target.task == "binary":
        # On calibrated probabilities, a threshold t minimizes the cost at fn = 1 - t and fp = t.
        threshold = _get_positive_threshold(model)
        return _build_cost_metric(1 - threshold, threshold, target.positive_index)
    return None


def _build_cost_metric(false_negative_cost: float, false_positive_cost: float, positive_class: int) -> Metric:
    def build_scorer(y: np.ndarray, predictions: Predictions, target: Target) -> Scorer:
        row_costs = (predictions.point_predictions != y) * np.where(
            y == positive_class, false_negative_cost, false_positive_cost
        )
        return lambda weights: row_costs @ weights / weights.sum()

    name = f"cost per row at fn={false_negative_cost:.4g},fp={false_positive_cost:.4g}"
    return Metric(name, False, "labels", build_scorer)


def _get_positive_threshold(model: Ensemble) -> float:
    return model.vote.threshold if model.target.positive_index else 1 - model.vote.threshold


def _get_positive_label(model: Any) -> str | None:
    if isinstance(model, Ensemble) and model.target.task == "binary":
        return parse_level(model.classes[model.target.positive_index])
    return None


def _format_options(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items()) or "the default one"
