"""The plots of the training and evaluation reports. A binned point aggregates at least `MIN_GROUP_SIZE` rows."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from voting_mlflow.data.privacy import MIN_GROUP_SIZE, compute_private_quantiles
from voting_mlflow.ensemble.candidates import TrialState
from voting_mlflow.evaluation.importance import PartialDependence
from voting_mlflow.evaluation.operating_point import OperatingPoint, assign_quantile_bins, compute_bin_means
from voting_mlflow.evaluation.scores import ScoredSplit
from voting_mlflow.evaluation.search_summary import group_trials_by_member
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.metrics.scoring import build_rank_counter
from voting_mlflow.report.canvas import (
    BLUE,
    GREY,
    PlotFunction,
    add_legend,
    add_top_legend,
    draw_bar_chart,
    draw_heatmap,
    get_palette,
    render_svgs,
    set_axis_labels,
    set_figure_height,
    set_numeric_ticks,
    set_row_labels,
)
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.runtime.explanations import format_numeric_value
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY

MAX_CURVE_COUNT = 8
MAX_PLOTTED_CLASS_COUNT = 16
_MAX_CURVE_POINT_COUNT = 200
_MAX_PLOTTED_STUDY_COUNT = 20
_MIN_LOG_SCALE_RATIO = 100  # of the longest to the shortest time, which leaves at least two ticks

# Maps the weighted false and true positives at descending thresholds to x and y coordinates.
_CurveFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def render_training_plots(report: TrainingReport) -> dict[str, str]:
    """Return the SVG documents of a training run, by artifact name."""
    plots: dict[str, PlotFunction] = {}
    loss_label = ["deterioration in", report.oof.metric.name]
    if len(report.diversity.member_names) > 1:
        plots["error_overlap"] = partial(_draw_error_overlap, report=report)
    if removal_loss := report.diversity.removal_loss:
        plots["removal_loss"] = partial(draw_bar_chart, values=removal_loss, label_parts=[*loss_label, "when removed"])
    class_colors = _assign_class_colors(report.primary_split, report.partial_dependences)
    plots |= build_search_plots(report)
    plots |= build_prediction_plots(report.primary_split, report.oof.find_best_member(), class_colors)
    if report.importance:
        label_parts = [*(loss_label if report.holdout else ["mean change in the prediction"]), "when shuffled"]
        plots["importance"] = partial(draw_bar_chart, values=report.importance, label_parts=label_parts)
    for rank, dependence in enumerate(report.partial_dependences, 1):
        plots[f"dependence_{rank}"] = partial(
            _draw_partial_dependence, dependence=dependence, class_colors=class_colors
        )
    return render_svgs(plots)


def build_search_plots(report: TrainingReport) -> dict[str, PlotFunction]:
    """Return the plots of the search's progress and of its trials, or none if no trial completed."""
    if not any(trial.state == TrialState.COMPLETE for trial in report.trials):
        return {}
    return {
        "search_progress": partial(_draw_search_progress, report=report),
        "search_trials": partial(_draw_search_trials, report=report),
    }


def build_prediction_plots(
    split: ScoredSplit, baseline_name: str | None = None, class_colors: dict[str, Any] | None = None
) -> dict[str, PlotFunction]:
    """Return the plots of predictions against targets. Binary curves also show the member `baseline_name`."""
    if len(split.ground_truth.y) < MIN_GROUP_SIZE:
        return {}
    if not split.ground_truth.target.classes:
        return {
            "predicted_against_true": partial(_draw_binned_targets, split=split, as_residuals=False),
            "residuals": partial(_draw_binned_targets, split=split, as_residuals=True),
        }
    draw_curves = partial(
        _draw_curves, split=split, baseline_name=baseline_name, class_colors=class_colors or _assign_class_colors(split)
    )
    return {
        "roc": partial(_draw_roc, split=split, draw_curves=draw_curves),
        "precision_recall": partial(_draw_precision_recall, split=split, draw_curves=draw_curves),
        "calibration": partial(_draw_calibration, split=split),
        "confusion": partial(_draw_confusion_matrix, split=split),
    }


def _assign_class_colors(split: ScoredSplit, dependences: Iterable[PartialDependence] = ()) -> dict[str, Any]:
    """Return a distinct color for each class that has a curve in any plot, by its label as text."""
    labels = [str(label) for label in split.ground_truth.target.classes]
    if len(labels) <= 2:
        return {}
    plotted_labels = {labels[index] for index in _find_frequent_classes(split)}
    plotted_labels.update(label for dependence in dependences for label in dependence.curves)
    return dict(zip((label for label in labels if label in plotted_labels), get_palette(), strict=False))


def _find_frequent_classes(split: ScoredSplit) -> np.ndarray:
    return np.sort(np.argsort(-np.bincount(split.ground_truth.y), kind="stable")[:MAX_CURVE_COUNT])


def _draw_roc(axes: Any, *, split: ScoredSplit, draw_curves: Callable[..., None]) -> None:
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    draw_curves(axes, lambda fps, tps: (fps / fps[-1], tps / tps[-1]), "lower right")
    set_axis_labels(axes, x=["false positive rate"], y=["true positive rate", *_get_class_suffix(split)])


def _draw_precision_recall(axes: Any, *, split: ScoredSplit, draw_curves: Callable[..., None]) -> None:
    draw_curves(axes, lambda fps, tps: (tps / tps[-1], tps / (tps + fps)), "lower left")
    set_axis_labels(axes, x=["recall", *_get_class_suffix(split)], y=["precision"])


def _get_class_suffix(split: ScoredSplit) -> list[Any]:
    """Return the label parts that name the positive class; empty unless the task is binary."""
    target = split.ground_truth.target
    return ["of", target.classes[target.positive_index]] if target.output_count == 2 else []


def _draw_curves(
    axes: Any,
    compute_curve: _CurveFunction,
    legend_location: str,
    *,
    split: ScoredSplit,
    baseline_name: str | None,
    class_colors: dict[str, Any],
) -> None:
    """Draw one curve per model and the operating point for a binary task, or else one curve per frequent class."""
    truth = split.ground_truth
    target = truth.target
    if target.output_count == 2:
        curves = [(name, name, target.positive_index) for name in (ENSEMBLE_NAME, baseline_name) if name]
    else:
        curves = [(target.classes[index], ENSEMBLE_NAME, index) for index in _find_frequent_classes(split)]
    lines = []
    labels = [label for label, _, _ in curves]
    for label, name, class_index in curves:
        counts = build_rank_counter(split.predictions[name].scores[:, class_index], truth.y == class_index)(
            truth.weights
        )
        style = {"color": class_colors.get(str(label), BLUE), "zorder": 3} if name == ENSEMBLE_NAME else {"color": GREY}
        coordinates = compute_curve(*_subsample_thresholds(np.pad(counts.cumsum(axis=1), [(0, 0), (1, 0)])))
        lines += axes.plot(*coordinates, **style)
    if operating_point := OperatingPoint.from_scored_split(split):
        is_selected = split.predictions[ENSEMBLE_NAME].point_predictions == target.positive_index
        counts = np.array(
            [
                [truth.weights @ (is_selected & class_mask), truth.weights @ class_mask]
                for class_mask in (truth.y != target.positive_index, truth.y == target.positive_index)
            ]
        )
        lines += axes.plot(*np.array(compute_curve(*counts))[:, 0], "o", color="black", markersize=4, zorder=4)
        labels.append(f"threshold {operating_point.threshold:.3g}")
    add_legend(axes, lines, labels, legend_location)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))


def _subsample_thresholds(cumulative_counts: np.ndarray) -> np.ndarray:
    """Subsample a (2, threshold_count) array evenly along both rates, which preserves the curve of a rare class."""
    progress = np.nan_to_num(cumulative_counts / cumulative_counts[:, -1:]).sum(axis=0)
    return cumulative_counts[
        :, np.unique(np.searchsorted(progress, np.linspace(0, progress[-1], _MAX_CURVE_POINT_COUNT)))
    ]


def _draw_calibration(axes: Any, *, split: ScoredSplit) -> None:
    truth = split.ground_truth
    scores = split.predictions[ENSEMBLE_NAME].scores
    class_indices = truth.target.positive_index if truth.target.output_count == 2 else scores.argmax(axis=1)
    probabilities = scores[np.arange(len(scores)), class_indices]
    bin_indices = assign_quantile_bins(probabilities, int(np.clip(len(scores) // 25, 3, 12)))
    axes.plot([0, 1], [0, 1], ":", color=GREY)
    axes.plot(
        compute_bin_means(bin_indices, probabilities, truth.weights),
        compute_bin_means(bin_indices, truth.y == class_indices, truth.weights),
        "o-",
        color=BLUE,
    )
    quantity = (
        "fraction of the vote" if split.selections[ENSEMBLE_NAME].vote.rule == "hard" else "predicted probability"
    )
    set_axis_labels(axes, x=[quantity, *(_get_class_suffix(split) or ["of the top class"])], y=["observed frequency"])


def _draw_confusion_matrix(axes: Any, *, split: ScoredSplit) -> None:
    classes = split.ground_truth.target.classes
    matrix = np.bincount(
        split.ground_truth.y * len(classes) + split.predictions[ENSEMBLE_NAME].point_predictions,
        minlength=len(classes) ** 2,
    ).reshape(len(classes), -1)
    indices = np.sort(np.argsort(-matrix.sum(axis=1), kind="stable")[:MAX_PLOTTED_CLASS_COUNT])
    draw_heatmap(axes, matrix[np.ix_(indices, indices)], [classes[index] for index in indices], "{:.0f}".format)
    set_axis_labels(axes, x=["predicted"], y=["true"])


def _draw_binned_targets(axes: Any, *, split: ScoredSplit, as_residuals: bool) -> None:
    """Draw the mean and spread of the targets or residuals in bins of the prediction, and a perfect model's line."""
    truth = split.ground_truth
    predictions = split.predictions[ENSEMBLE_NAME].point_predictions
    values = truth.y - predictions if as_residuals else truth.y
    bin_indices = assign_quantile_bins(predictions, int(np.clip(len(predictions) // 15, 3, 25)))
    x = compute_bin_means(bin_indices, predictions, truth.weights)
    levels = np.array([0.1, 0.9, truth.target.quantile])
    quantiles = np.transpose(
        [compute_private_quantiles(values[bin_indices == index], levels) for index in range(len(x))]
    )
    band = axes.fill_between(x, *quantiles[:2], color=BLUE, alpha=0.15, linewidth=0)
    center_label = "mean"
    centers = compute_bin_means(bin_indices, values, truth.weights)
    if truth.target.metric == "pinball":  # it is this quantile, and not the mean, that should equal the prediction
        center_label = f"{truth.target.quantile:g} quantile"
        centers = quantiles[2]
    center_lines = axes.plot(x, centers, "o-", color=BLUE, markersize=3)
    ideal_lines = axes.plot(x, np.zeros_like(x) if as_residuals else x, ":", color="black")
    add_legend(axes, [*center_lines, band, *ideal_lines], [center_label, "10% to 90%", "ideal"], "upper left")
    set_numeric_ticks(axes, "y")
    set_numeric_ticks(axes, "x")
    set_axis_labels(
        axes, x=["predicted", truth.target.column.name], y=["true minus predicted" if as_residuals else "true"]
    )


def _draw_error_overlap(axes: Any, *, report: TrainingReport) -> None:
    diversity = report.diversity
    weights = report.selection_result.ensemble.weights
    order = np.argsort([-weights.get(name, 0) for name in diversity.member_names], kind="stable")
    indices = order[: min(max(len(weights), 6), 8)]
    names = [diversity.member_names[index] for index in indices]
    labels = [name if name in weights else f"({name})" for name in names]
    matrix = next(iter(diversity.pairwise_metrics.values()))[np.ix_(indices, indices)]
    draw_heatmap(axes, matrix, labels, ("{:.0f}" if diversity.error_counts else "{:.2f}").format)
    set_axis_labels(axes, x=[] if labels == names else ["a member in parentheses has zero weight"])


def _draw_search_progress(axes: Any, *, report: TrainingReport) -> None:
    objective = report.selection_result.objective
    lines = {}
    for name, trials in group_trials_by_member(report.trials).items():
        best_losses = np.fmin.accumulate(
            [trial.loss if trial.state == TrialState.COMPLETE else np.nan for trial in trials]
        )
        if np.isfinite(best_losses).any():
            (lines[name],) = axes.plot(
                np.cumsum([trial.seconds for trial in trials]),
                objective.to_loss(best_losses),
                ".-",
                drawstyle="steps-post",
                markevery=np.flatnonzero(np.diff(np.nan_to_num(best_losses, nan=np.inf), prepend=np.inf) < 0).tolist(),
            )
    add_top_legend(axes, list(lines.values())[:_MAX_PLOTTED_STUDY_COUNT], list(lines)[:_MAX_PLOTTED_STUDY_COUNT])
    if 0 < _MIN_LOG_SCALE_RATIO * axes.dataLim.xmin < axes.dataLim.xmax:
        axes.set_xscale("log")
        axes.minorticks_off()
    set_numeric_ticks(axes, "y")
    set_numeric_ticks(axes, "x")
    set_axis_labels(axes, x=["cumulative fit time of the family, seconds"], y=["best", objective.name, "so far"])


def _draw_search_trials(axes: Any, *, report: TrainingReport) -> None:
    """Draw the score of every completed trial, in one row per member, the best member first."""
    objective = report.selection_result.objective
    trials = sorted(
        (trial for trial in report.trials if trial.state == TrialState.COMPLETE), key=lambda trial: trial.loss
    )
    names = list(group_trials_by_member(trials))[:_MAX_PLOTTED_STUDY_COUNT]
    lines = []
    for from_portfolio, color, offset in ((True, GREY, -0.12), (False, BLUE, 0.12)):
        subset = [trial for trial in trials if trial.from_portfolio == from_portfolio and trial.member in names]
        scores = [objective.to_loss(trial.loss) for trial in subset]
        positions = [names.index(trial.member) + offset for trial in subset]
        lines += axes.plot(scores, positions, "o", color=color, markersize=4, alpha=0.8)
    set_figure_height(axes, 80 + 24 * max(len(names), 3))
    add_top_legend(axes, lines, ["portfolio", "Optuna"])
    set_row_labels(axes, names)
    set_numeric_ticks(axes, "x")
    set_axis_labels(axes, x=[objective.name])


def _draw_partial_dependence(axes: Any, *, dependence: PartialDependence, class_colors: dict[str, Any]) -> None:
    column = dependence.column
    curves = [(curve, class_colors.get(label, BLUE)) for label, curve in dependence.curves.items()]
    set_figure_height(axes, 190)
    if column.column_type in ("category", "boolean"):
        lines = [axes.plot(curve, range(len(curve)), "o", color=color)[0] for curve, color in curves]
        set_row_labels(axes, [label or "(missing)" for label in dependence.value_labels])
        axes.grid(axis="y", alpha=0.3)
        set_numeric_ticks(axes, "x")
        set_axis_labels(axes, x=dependence.axis_label_parts, y=[column.name])
    else:
        lines = [axes.plot(dependence.values, curve, ".-", color=color)[0] for curve, color in curves]
        set_numeric_ticks(axes, "y")
        resolution = SECONDS_PER_DAY if np.ptp(axes.get_xlim()) > 10 * SECONDS_PER_DAY else 1
        set_numeric_ticks(
            axes,
            "x",
            (lambda timestamp: format_numeric_value(column, timestamp // resolution * resolution))
            if column.column_type == "date"
            else None,
        )
        set_axis_labels(axes, x=[column.name], y=dependence.axis_label_parts)
    if len(lines) > 1:
        add_top_legend(axes, lines, dependence.curves)
