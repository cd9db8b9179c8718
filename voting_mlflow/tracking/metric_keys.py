"""Build the keys under which scores are logged. Members and the ensemble share them, so that the UI aligns them."""

from itertools import islice

from voting_mlflow.evaluation.scores import MemberDiversity, ScoredSplit
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.tracking.runs import sanitize_key

MAX_METRIC_COUNT = 100  # on a parent run: MLflow compares versions by listing them all


def build_model_metrics(scored_split: ScoredSplit, name: str) -> dict[str, float]:
    """Return the scores of the model `name`, starting with the optimized metric, since the UI plots the first."""
    scores = {scored_split.metric.name: scored_split.get_score(name)} | scored_split.metric_values[name]
    return {f"{scored_split.split_name}_{metric}": score for metric, score in scores.items()}


def build_member_metrics(scored_split: ScoredSplit) -> dict[str, float]:
    return {
        f"member/{sanitize_key(name)}/{key}": score
        for name in scored_split.member_names
        for key, score in build_model_metrics(scored_split, name).items()
    }


def _build_member_diversity_metrics(diversity: MemberDiversity) -> dict[str, float]:
    metrics: dict[str, float] = {
        f"diversity/errors/{sanitize_key(name)}": count for name, count in diversity.error_counts.items()
    }
    return metrics | {
        f"diversity/removal_loss/{sanitize_key(name)}": loss for name, loss in diversity.removal_loss.items()
    }


def build_diversity_metrics(diversity: MemberDiversity) -> dict[str, float]:
    metrics = _build_member_diversity_metrics(diversity)
    for pair in diversity.build_pair_table():
        metrics |= {
            f"diversity/{measure}/{sanitize_key(pair['member'])}/{sanitize_key(pair['other'])}": pair[measure]
            for measure in diversity.pairwise_metrics
        }
    return metrics | (
        {} if diversity.unanimous_error_count is None else {"diversity/wrong_for_all": diversity.unanimous_error_count}
    )


def build_parent_run_metrics(
    report: TrainingReport, sizes_mb: dict[str, float], member_names: list[str]
) -> dict[str, float]:
    """Return the ensemble's metrics, if any, and the main metrics of as many members as `MAX_METRIC_COUNT` allows."""
    has_ensemble = ENSEMBLE_NAME in sizes_mb
    metrics = _build_ensemble_metrics(report, sizes_mb) if has_ensemble else {}
    capacity = MAX_METRIC_COUNT - sum(len(scored_split.metric_values[ENSEMBLE_NAME]) for scored_split in report.splits)
    for name in member_names:
        member_metrics = {
            f"member/{sanitize_key(name)}/{scored_split.split_name}_{scored_split.metric.name}": scored_split.get_score(
                name
            )
            for scored_split in report.splits
        }
        if has_ensemble:
            member_metrics[f"weight/{sanitize_key(name)}"] = report.served_ensemble.weights.get(name, 0.0)
        if len(metrics) + len(member_metrics) <= capacity:
            metrics |= member_metrics
    if has_ensemble:
        metrics |= dict(
            islice(_build_member_diversity_metrics(report.diversity).items(), max(capacity - len(metrics), 0))
        )
    return metrics


def _build_ensemble_metrics(report: TrainingReport, sizes_mb: dict[str, float]) -> dict[str, float]:
    ensemble = report.served_ensemble
    metric = report.oof.metric.name
    error_count = report.diversity.unanimous_error_count
    metrics: dict[str, float] = {} if error_count is None else {"diversity/wrong_for_all": error_count}
    for rule, scores in report.rule_scores.items():
        metrics |= {f"rule/{rule}/{split}_{metric}": score for split, score in scores.items()}
    if comparison := report.baseline_comparison:
        metrics |= {
            f"holdout_{metric}_low": comparison.score.low,
            f"holdout_{metric}_high": comparison.score.high,
            "holdout_gain": comparison.gain.value,
            "holdout_gain_low": comparison.gain.low,
            "holdout_gain_high": comparison.gain.high,
        }
    if report.coverage is not None:
        metrics["holdout_interval_coverage"] = report.coverage
    if ensemble.vote.cutoffs is not None and ensemble.target.task == "binary":
        metrics["threshold"] = ensemble.vote.threshold
    return metrics | build_cost_metrics(report, ENSEMBLE_NAME, sizes_mb[ENSEMBLE_NAME])


def build_cost_metrics(report: TrainingReport, name: str, size_mb: float) -> dict[str, float]:
    return {"latency_ms": report.latency_ms[name], "size_mb": size_mb}
