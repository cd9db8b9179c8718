"""The steps that the training commands share: open the run, publish the models, and promote the version."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from voting_mlflow.commands.promote import run_promotion
from voting_mlflow.commands.results import RESULT_FILE, RunResult, attach_version
from voting_mlflow.commands.resume import log_options
from voting_mlflow.ensemble.oof_predictions import build_oof_predictions
from voting_mlflow.ensemble.provenance import TrainingRowIndex
from voting_mlflow.errors import InputError
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.formatting import replace_non_finite
from voting_mlflow.metrics.scoring import Predictions
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.tracking.lineage import RunInputs
from voting_mlflow.tracking.preflight import check_store
from voting_mlflow.tracking.provenance import log_provenance
from voting_mlflow.tracking.publishing import LoggedModels, RunPublisher
from voting_mlflow.tracking.runs import TrackedRun, start_run
from voting_mlflow.tracking.store import (
    TrackingClient,
    build_run_links,
    build_ui_command,
)
from voting_mlflow.uris import describe_data_source


def resolve_model_name(options: CommandOptions, target: str) -> str:
    """Return the option `model_name`, or else a name derived from the data file and `target`."""
    stem = Path(describe_data_source(options.data)).name.partition(".")[0] if isinstance(options.data, str) else "table"
    return options.model_name or re.sub(r"[^\w-]+", "_", f"{stem}-{target}")[:200]


def open_run(
    client: TrackingClient,
    command: str,
    options: CommandOptions,
    run_inputs: RunInputs,
    *,
    resumed_run_id: str | None = None,
    default_experiment_id: str | None = None,
) -> tuple[TrackedRun, list[str]]:
    """Check the store and start the run. Return it, with notes on how its experiment was chosen."""
    model_name = resolve_model_name(options, run_inputs.data["target"])
    notes: list[str] = []
    if options.promote and not options.register:
        raise InputError("promote requires a registered version, but register is false. Omit one of them.")
    check_store(client, model_name if command != "tune" and options.register else None)
    run = start_run(
        client,
        command,
        model_name,
        options.experiment,
        notes,
        resumed_run_id,
        default_experiment_id=default_experiment_id,
    )
    with run.discard_on_failure():
        run.set_name_and_tags(options.run_name, options.tags)
    log_options(run, run_inputs.config)
    return run, notes


def publish_run(
    publisher: RunPublisher, row_index: TrainingRowIndex, options: CommandOptions, *, include_ensemble: bool
) -> RunResult:
    """Log the members and the provenance and, if `include_ensemble`, log and register the ensemble."""
    run = publisher.run
    report = publisher.report
    ensemble = report.selection_result.ensemble
    model_name = resolve_model_name(options, ensemble.target.column.name)
    signature_options = {
        name: value for name in ("output", "quantiles", "input_schema") if (value := getattr(options, name))
    }
    logged_models = publisher.log_results(
        model_name, signature_options=signature_options, include_ensemble=include_ensemble
    )
    _log_predictions(run, report, logged_models, row_index)
    logged_ensemble = logged_models.ensemble
    logged_names = [name for name in report.oof.selections if name in logged_models.sizes_mb]
    result = RunResult(
        run_id=run.id,
        model_uri=logged_ensemble.uri if logged_ensemble else None,
        model_name=model_name if logged_ensemble and options.register else None,
        version=None,
        task=ensemble.target.task,
        rows=publisher.run_inputs.data["rows"],
        metric=ensemble.target.metric,
        voting=ensemble.vote.rule if logged_ensemble else None,
        weights=ensemble.weights if logged_ensemble else {},
        member_uris={member: logged_model.uri for member, logged_model in logged_models.members.items()},
        holdout={name: report.holdout.get_score(name) for name in logged_names} if report.holdout else {},
        out_of_fold={name: report.oof.get_score(name) for name in logged_names},
        notes=report.notes,
        verdict=report.format_summary() if logged_ensemble else None,
        leaderboard=[
            {key: value for key, value in row.items() if logged_ensemble or key != "weight"}
            for row in report.build_leaderboard(logged_models.sizes_mb)
        ],
        links=build_run_links(run.experiment_id, run.id),
        ui_command=build_ui_command(),
        operating_point=asdict(report.operating_point) if logged_ensemble and report.operating_point else None,
    )
    if logged_ensemble:
        publisher.verify_logged_model(logged_ensemble)
    # Written before registering, so that `resume` finds the result of a run that is killed just afterwards.
    stored_result = {key: value for key, value in asdict(result).items() if key != "oof_predictions"}
    run.client.log_dict(run.id, replace_non_finite(stored_result), RESULT_FILE)
    if logged_ensemble:
        oof_predictions = build_oof_predictions(report.selection_result, publisher.train, options.data)
        result = replace(result, oof_predictions=oof_predictions)
    if result.model_name is None:
        return result
    return attach_version(result, run, publisher.register_ensemble(model_name, logged_models, options.tags or {}))


def _log_predictions(
    run: TrackedRun, report: TrainingReport, logged_models: LoggedModels, row_index: TrainingRowIndex
) -> None:
    """Log the provenance: each logged model's out-of-fold and holdout predictions, with the hashes of their rows."""

    def concatenate_splits(name: str) -> Predictions:
        split_predictions = [split.predictions[name] for split in report.splits]
        return Predictions(
            np.concatenate([predictions.scores for predictions in split_predictions]),
            np.concatenate([predictions.point_predictions for predictions in split_predictions]),
        )

    models_by_name = logged_models.members | ({ENSEMBLE_NAME: logged_models.ensemble} if logged_models.ensemble else {})
    log_provenance(run, row_index, {model.model_id: concatenate_splits(name) for name, model in models_by_name.items()})


def promote_if_requested(result: RunResult, client: TrackingClient, options: CommandOptions) -> RunResult:
    """Return `result`, with the promotion decision for its version if the option `promote` is set."""
    if not options.promote:
        return result
    promotion_options = options.restrict_to_command("promote", model_uri=result.model_uri)
    return replace(result, promotion=asdict(run_promotion(client, promotion_options, is_training_table=True)))
