"""Log an evaluation: its metrics, tables, report and description."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import LoggedModelInput

from voting_mlflow.data.dataset import Dataset, validate_weights
from voting_mlflow.data.target import encode_target
from voting_mlflow.evaluation.monitoring import MonitoringReport, PerformanceReport
from voting_mlflow.evaluation.scores import MemberDiversity, ScoredSplit
from voting_mlflow.formatting import format_markdown_table
from voting_mlflow.metrics.resolution import get_training_metric
from voting_mlflow.report.html import render_monitoring_report
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble
from voting_mlflow.tracking import metric_keys
from voting_mlflow.tracking.datasets import build_dataset_input
from voting_mlflow.tracking.descriptions import MAX_DESCRIPTION_LENGTH
from voting_mlflow.tracking.models import ModelSource
from voting_mlflow.tracking.publishing import REFERENCE_FILE, REPORT_FILE
from voting_mlflow.tracking.runs import TrackedRun, sanitize_key
from voting_mlflow.tracking.store import (
    PERMISSION_DENIED_CODES,
    build_run_links,
    build_run_path,
    build_version_links,
    build_version_path,
    open_run_artifact,
    suppress_error_codes,
)
from voting_mlflow.tracking.versions import format_markdown_excerpt, record_evaluation
from voting_mlflow.uris import redact_credentials

_MIN_DRIFT_TABLE_LENGTH = 600  # reserved in the description
_MAX_SUMMARY_LENGTH = 3000
_MAX_DRIFT_METRIC_COUNT = 30


@dataclass(frozen=True, kw_only=True)
class EvaluationDataInfo:
    """The source and digest of the evaluated dataset."""

    source: dict[str, Any]  # as in the lineage
    digest: str


def load_reference_profile(client: MlflowClient, source: ModelSource) -> dict[str, Any]:
    """Return the column statistics, scores and options of the training run, or {} for a manually logged model."""
    with open_run_artifact(client, source.run_id, REFERENCE_FILE) as path:
        return json.loads(path.read_text(encoding="utf-8")) if path else {}


def get_experiment_id(client: MlflowClient, source: ModelSource) -> str | None:
    """Return the experiment in which the model was logged, or None if it is not in this store."""
    if source.run_id:
        return client.get_run(source.run_id).info.experiment_id
    return client.get_logged_model(source.model_id).experiment_id if source.model_id else None


def format_model_title(source: ModelSource) -> str:
    """Return a short label, such as "churn v3", or the model id if the model is not registered."""
    return f"{source.name} v{source.version}" if source.version else source.model_id or "model"


def log_evaluation(
    run: TrackedRun, source: ModelSource, report: MonitoringReport, *, data: EvaluationDataInfo, notes: list[str]
) -> None:
    """Log `report` to `run`, and link it from the model's pages if the user has write permission for the model."""
    dataset_input = build_dataset_input("evaluation", data.digest, data.source)
    run.client.log_inputs(run.id, [dataset_input])
    if source.model_id:
        with suppress_error_codes(*PERMISSION_DENIED_CODES):
            run.client.log_inputs(run.id, models=[LoggedModelInput(source.model_id)])
    scores = {}
    if performance := report.performance:
        scored_split = performance.scored_split
        scores = {scored_split.metric.name: scored_split.get_score(ENSEMBLE_NAME)}
        run.log_metrics(_build_ensemble_metrics(performance), source.model_id, dataset_input.dataset)
        run.log_metrics(_build_member_metrics(performance) | {"rows_in_training": performance.training_overlap_count})
    run.log_metrics(_build_drift_metrics(report))
    report_html = render_monitoring_report(
        f"Evaluation of {format_model_title(source)}", report, data_source=data.source["source"], notes=notes
    )
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, REPORT_FILE).write_text(report_html, encoding="utf-8", errors="replace")
        run.log_directory(Path(directory), report.build_tables())
    run.set_tags({"model_uri": redact_credentials(source.uri)})
    run.set_description(_build_description(run, source, report, data, notes))
    record_evaluation(
        run,
        source,
        data_source=data.source["source"],
        row_count=report.scored_row_count,
        scores=scores,
        summary=report.format_summary(),
    )


def build_evaluation_links(run: TrackedRun, source: ModelSource) -> dict[str, str]:
    """Return the URLs `run`, `report` and, for a registered model, `version`."""
    links = build_run_links(run.experiment_id, run.id)
    links |= build_version_links(run.experiment_id, run.id, source.name or "", source.version or "")
    return {name: link for name, link in links.items() if name != "members" and (name != "version" or source.version)}


def _build_ensemble_metrics(performance: PerformanceReport) -> dict[str, float]:
    metrics = metric_keys.build_model_metrics(performance.scored_split, ENSEMBLE_NAME)
    if performance.coverage is not None:
        metrics["eval_interval_coverage"] = performance.coverage
    if performance.operating_point and performance.operating_point.costs:
        metrics["eval_cost_per_row"] = performance.operating_point.costs[0]["cost_per_row"]
    return metrics


def _build_member_metrics(performance: PerformanceReport) -> dict[str, float]:
    """Return each member's score in the model's metric. Other metrics and pairwise values are logged as tables."""
    scored_split = performance.scored_split
    return {
        f"member/{sanitize_key(name)}/eval_{scored_split.metric.name}": scored_split.get_score(name)
        for name in scored_split.member_names
    }


def _build_drift_metrics(report: MonitoringReport) -> dict[str, float]:
    metrics = {
        f"drift/{sanitize_key(entry['column'])}": entry["psi"]
        for entry in report.column_drift[:_MAX_DRIFT_METRIC_COUNT]
    }
    if report.column_drift:
        metrics["drifted_columns"] = sum(entry["drifted"] for entry in report.column_drift)
    for entry in report.prediction_drift:
        key = entry["measure"] if entry["psi"] is None else f"answer_drift/{entry['measure']}"
        metrics[key] = entry["now"] if entry["psi"] is None else entry["psi"]
    return metrics


def _build_description(
    run: TrackedRun, source: ModelSource, report: MonitoringReport, data: EvaluationDataInfo, notes: list[str]
) -> str:
    model_title = format_markdown_excerpt(format_model_title(source))
    if source.name and source.version:
        model_title = f"[{model_title}]({build_version_path(source.name, source.version)})"
    text = (
        f"{format_markdown_excerpt(report.format_summary(), _MAX_SUMMARY_LENGTH)} "
        f"[Open the report]({build_run_path(run.experiment_id, run.id, REPORT_FILE)}).\n\n"
        f"**Model.** {model_title}, on {format_markdown_excerpt(data.source['source'])}.\n"
    )
    for line in dict.fromkeys(f"\n- {format_markdown_excerpt(sentence)}" for sentence in (*notes, *report.slices.gaps)):
        text += line if len(text + line) < MAX_DESCRIPTION_LENGTH - _MIN_DRIFT_TABLE_LENGTH else ""
    if drifted_columns := [entry for entry in report.column_drift if entry["drifted"]]:
        text += "\n\n" + format_markdown_table(drifted_columns, {}, MAX_DESCRIPTION_LENGTH - len(text))
    return text


def evaluate_for_mlflow(
    ensemble: Ensemble, dataset: Any, run_id: str | None, evaluator_config: dict[str, Any]
) -> dict[str, float]:
    """Return the metrics for `mlflow.models.evaluate`, and log them to `run_id` unless it is None."""
    y = encode_target(ensemble.target, pd.Series(dataset.labels_data))
    data = Dataset(ensemble.schema, ensemble.schema.parse_rows(dataset.features_data), ensemble.target, y)
    if evaluator_config.get("sample_weights") is not None:
        data = replace(
            data, weights=validate_weights(np.asarray(evaluator_config["sample_weights"], float), "sample_weights")
        )
    scored_split = ScoredSplit.from_ensemble(
        ensemble, data.drop_unusable_rows(), get_training_metric(ensemble.target), "eval"
    )
    metrics = dict(scored_split.metric_values[ENSEMBLE_NAME])
    metrics |= {
        key.replace("/eval_", "/"): score for key, score in metric_keys.build_member_metrics(scored_split).items()
    }
    metrics |= metric_keys.build_diversity_metrics(MemberDiversity.from_scored_split(scored_split))
    prefix = evaluator_config.get("metric_prefix", "")
    metrics = {prefix + key: float(value) for key, value in metrics.items() if np.isfinite(value)}
    if run_id:
        client = MlflowClient()
        TrackedRun(client, run_id, client.get_run(run_id).info.experiment_id).log_metrics(metrics)
    return metrics
