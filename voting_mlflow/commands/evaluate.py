"""`evaluate`: score a model and its members on new rows, and detect drift."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from voting_mlflow.commands.evaluation_data import load_evaluation_data
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import TrainingRowHashes
from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.evaluation.monitoring import MonitoringReport, build_monitoring_report
from voting_mlflow.evaluation.streaming import RowResults
from voting_mlflow.flavor import is_model_code_allowed
from voting_mlflow.flavor.loading import validate_model_uri
from voting_mlflow.formatting import Table
from voting_mlflow.metrics.resolution import import_object, resolve_metric
from voting_mlflow.metrics.scoring import METRICS, Metric
from voting_mlflow.options import CommandOptions, document_options, resolve_options
from voting_mlflow.report.html import render_notebook_summary
from voting_mlflow.report.terminal import build_evaluation_tables
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME, Ensemble
from voting_mlflow.tracking.evaluation import (
    EvaluationDataInfo,
    build_evaluation_links,
    format_model_title,
    get_experiment_id,
    load_reference_profile,
    log_evaluation,
)
from voting_mlflow.tracking.models import ModelSource, fetch_ensemble
from voting_mlflow.tracking.provenance import read_provenance, read_training_row_hashes
from voting_mlflow.tracking.runs import TrackedRun, start_run
from voting_mlflow.tracking.store import build_ui_command, open_store

_MIN_NEW_ROW_COUNT = 30


@dataclass(frozen=True, kw_only=True)
class EvaluationResult:
    """The result of `evaluate`. Without labels, `metric` is None and the scores are empty.

    Attributes
    ----------
    run_id, model_uri : str
        The evaluation run, and the model that was evaluated.
    rows : int
        The number of scored rows, or of all rows if there are no labels.
    metric : str or None
        The metric of `scores`.
    verdict : str
        A one-paragraph summary.
    scores : dict of str to float
        The score of the ensemble and of each member.
    metrics : dict of str to float
        All metrics of the ensemble.
    member_drift, column_drift, prediction_drift, slices : list of dict
        Tables, with one dict per row.
    gaps : list of str
        One sentence for each significant gap between slices.
    operating_point : dict or None
        For a binary task, the threshold, precision, recall, costs and lift.
    notes : list of str
        Notes on how the input was parsed and scored.
    links : dict of str to str
        Links to the run and its report.
    ui_command : str or None
        The command that starts the MLflow UI for a local store.
    """

    run_id: str
    model_uri: str
    rows: int
    metric: str | None
    verdict: str
    scores: dict[str, float]
    metrics: dict[str, float] = field(repr=False)
    member_drift: Table = field(repr=False)
    column_drift: Table = field(repr=False)
    prediction_drift: Table = field(repr=False)
    slices: Table = field(repr=False)
    gaps: list[str]
    operating_point: dict[str, Any] | None = field(repr=False)
    notes: list[str]
    links: dict[str, str] = field(repr=False)
    ui_command: str | None = field(repr=False)

    def _repr_html_(self) -> str:
        return render_notebook_summary(
            self.model_uri,
            verdict=self.verdict,
            tables=build_evaluation_tables(asdict(self)),
            notes=[*self.gaps, *self.notes],
            links=self.links,
        )


@document_options("evaluate")
def evaluate(model_uri: Any = None, data: Any = None, **options: Any) -> EvaluationResult:
    """Detect drift in new rows, score a model and its members on the labeled rows, and log a report.

    Returns
    -------
    EvaluationResult
        The scores, the drift in columns, predictions and members, and the measures of each slice.
    """
    return _run_evaluation(resolve_options("evaluate", {"model_uri": model_uri, "data": data, **options}))


def _run_evaluation(options: CommandOptions) -> EvaluationResult:
    options.require_options("model_uri", "data", *(["labels"] if options.on else []))
    if options.labels is not None and not options.on:
        raise InputError("The option on is missing: the key that joins the labels to the rows, such as customer_id.")
    validate_model_uri(str(options.model_uri))
    with open_store() as client:
        ensemble, source = fetch_ensemble(client, str(options.model_uri))
        reference = load_reference_profile(client, source)
        if not reference and (provenance := read_provenance(client, source, ensemble.vote)):
            reference = {"config": provenance.row_index.options}  # available even if the run was deleted
        training_row_hashes = read_training_row_hashes(client, source) or ()
        data = load_evaluation_data(ensemble, options, reference.get("config", {}), training_row_hashes)
        notes = [*data.notes, *_build_reference_notes(reference)]
        metric = None
        overlap_count = 0
        if (labeled_data := data.labeled_data) is not None:
            metric = resolve_evaluation_metric(
                ensemble, options, reference, is_weighted=labeled_data.weights is not None
            )
            labeled_data, overlap_count = _exclude_training_rows(labeled_data, data.results, training_row_hashes, notes)
        report = build_monitoring_report(
            ensemble,
            data.results,
            drift_rows=data.drift_rows,
            labeled_data=labeled_data,
            metric=metric,
            reference=reference,
            slice_assignments=data.slice_assignments,
            seed=options.seed,
            training_overlap_count=overlap_count,
        )
        run_name = f"evaluate {format_model_title(source)}"
        experiment_id = get_experiment_id(client, source)
        run = start_run(client, "evaluate", run_name, options.experiment, notes, default_experiment_id=experiment_id)
        with run.manage_status():
            run.set_name_and_tags(options.run_name, options.tags)
            data_info = EvaluationDataInfo(source=data.source, digest=data.compute_digest())
            log_evaluation(run, source, report, data=data_info, notes=notes)
        return _build_result(run, source, report, notes)


def resolve_evaluation_metric(
    ensemble: Ensemble, options: CommandOptions, reference: dict[str, Any] | None = None, *, is_weighted: bool = False
) -> Metric:
    """Return the metric in `options`, or else the one that `ensemble` was trained for.

    A custom metric is imported from the path in the training options, which are stored in `reference["config"]`.
    """
    target = ensemble.target
    if options.metric or target.metric in METRICS:
        return resolve_metric(options.metric or target.metric, target, is_weighted)
    try:
        return resolve_metric(_import_metric((reference or {}).get("config", {}).get("metric")), target, is_weighted)
    except InputError as error:
        raise InputError(
            f"This model was trained for the custom metric {quote_value(target.metric)}. {error} "
            "Or pass the option metric: the function, its import path, or the name of a built-in metric."
        ) from None


def _import_metric(import_path: str | None) -> Any:
    if not import_path or "<" in import_path:  # a lambda or a nested function
        raise InputError("Its import path was not recorded. Define the metric function at module level, and retrain.")
    if not is_model_code_allowed():
        raise InputError(f"Importing {quote_value(import_path)} requires MLFLOW_ALLOW_MODEL_CODE_EXECUTION=true.")
    return import_object(import_path)


def _exclude_training_rows(
    dataset: Dataset, results: RowResults, training_row_hashes: TrainingRowHashes, notes: list[str]
) -> tuple[Dataset, int]:
    """Return the rows to score, and how many of them match training rows. In-sample rows would bias scores upward.

    All rows are scored if too few would remain, or if most matches are due to chance, as with a few discrete columns.
    """
    is_training_row = results.is_training_row[dataset.source_indices]
    if not (match_count := int(np.count_nonzero(is_training_row))):
        return dataset, 0
    matches = f"{match_count:,} of these {len(dataset):,} rows"
    if len(dataset) - match_count < _MIN_NEW_ROW_COUNT:
        notes.append(f"{matches} were in the training data, so the scores are in-sample. Evaluate on new rows.")
        return dataset, match_count
    # Extrapolate the rate of matches within this table to a table of the training set's size.
    hash_counts = np.unique(results.row_hashes[dataset.source_indices], return_counts=True)[1]
    unique_fraction = np.count_nonzero(hash_counts == 1) / len(dataset)
    training_row_count = max(len(row_hashes) for _, row_hashes, _ in training_row_hashes)
    chance_match_rate = 1 - unique_fraction ** (training_row_count / len(dataset))
    if chance_match_rate > is_training_row.mean() / 2:
        notes.append(f"{matches} equal a training row. Equal rows are frequent in this table, so they count as new.")
        return dataset, 0
    notes.append(f"{matches} were in the training data, so they count for drift but are not scored.")
    return dataset.take(np.flatnonzero(~is_training_row)), 0


def _build_reference_notes(reference: dict[str, Any]) -> list[str]:
    if "columns" not in reference:
        return ["Drift cannot be measured: the training run, which stores the reference profile, is not in this store."]
    if "predictions" not in reference:
        return ["Prediction drift cannot be measured: the release that trained this model stored no reference profile."]
    return []


def _build_result(run: TrackedRun, source: ModelSource, report: MonitoringReport, notes: list[str]) -> EvaluationResult:
    performance = report.performance
    split = performance.scored_split if performance else None
    return EvaluationResult(
        run_id=run.id,
        model_uri=source.uri,
        rows=report.scored_row_count,
        metric=split.metric.name if split else None,
        verdict=report.format_summary(),
        scores={name: split.get_score(name) for name in split.selections} if split else {},
        metrics=split.metric_values[ENSEMBLE_NAME] if split else {},
        member_drift=performance.member_drift if performance else [],
        column_drift=report.column_drift,
        prediction_drift=report.prediction_drift,
        slices=report.slices.table,
        gaps=report.slices.gaps,
        operating_point=asdict(performance.operating_point) if performance and performance.operating_point else None,
        notes=list(dict.fromkeys(notes)),
        links=build_evaluation_links(run, source),
        ui_command=build_ui_command(),
    )
