"""The `retrain` command: a version's design, fitted to new rows without a search."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.commands.evaluate import resolve_evaluation_metric
from voting_mlflow.commands.inputs import (
    apply_source_options,
    describe_data,
    fetch_table,
    has_column,
    pin_source_options,
    prefix_errors_with_path,
    restore_source_indices,
    split_train_test,
)
from voting_mlflow.commands.publishing import open_run, promote_if_requested
from voting_mlflow.commands.results import RunResult, print_result_if_verbose
from voting_mlflow.commands.signals import suppress_broken_pipe
from voting_mlflow.commands.train import TrainingInputs, publish_training_result
from voting_mlflow.data.alignment import build_aligned_dataset, build_read_context
from voting_mlflow.data.dataset import Dataset, assign_folds, detect_time_column
from voting_mlflow.data.splits import group_duplicate_rows
from voting_mlflow.data.target import UnknownClassError
from voting_mlflow.ensemble.provenance import TrainingRowIndex
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.execution.executors import start_workers
from voting_mlflow.flavor.loading import validate_model_uri
from voting_mlflow.io.layout import ReadContext, SamplingOptions
from voting_mlflow.io.readers import find_column
from voting_mlflow.metrics.resolution import apply_target_options
from voting_mlflow.metrics.scoring import METRICS
from voting_mlflow.options import CommandOptions, document_options, get_option_names, inherit_options, resolve_options
from voting_mlflow.report import canvas
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.schema import deduplicate_names
from voting_mlflow.tracking.evaluation import get_experiment_id
from voting_mlflow.tracking.lineage import RunInputs, load_lineage, serialize_options
from voting_mlflow.tracking.models import ModelSource, fetch_ensemble
from voting_mlflow.tracking.provenance import read_provenance
from voting_mlflow.tracking.store import TrackingClient, open_store
from voting_mlflow.training.design import EnsembleDesign
from voting_mlflow.training.retraining import fit_design, prepare_retraining
from voting_mlflow.training.sampling import sample_dataset
from voting_mlflow.training.settings import TrainingSettings, build_training_settings
from voting_mlflow.uris import redact_credentials

# Of the options that `retrain` accepts, these default to the parent's values. It inherits all that it does not accept.
_OVERRIDABLE_OPTIONS = ("holdout", "train_on_holdout", "metric", "model_name")
_MIN_RECENT_HOLDOUT_ROW_COUNT = 100


@document_options("retrain")
def retrain_model(model_uri: Any = None, data: Any = None, *, verbose: bool = True, **options: Any) -> RunResult:
    """Fit a version's columns, members, hyperparameters, weights and decision rule to new rows, and register it.

    Returns
    -------
    RunResult
        The same fields as `train` returns.
    """
    resolved_options = resolve_options("retrain", {"model_uri": model_uri, "data": data, **options})
    return print_result_if_verbose(run_retraining(resolved_options, time.monotonic()), verbose)


@dataclass(frozen=True, kw_only=True)
class _ParentVersion:
    source: ModelSource
    ensemble: Ensemble
    lineage: dict[str, Any]
    design: EnsembleDesign
    row_index: TrainingRowIndex | None  # None if its provenance was deleted, or is in another store

    @property
    def inherited_options(self) -> dict[str, Any]:
        names = {*get_option_names("train")} - {*get_option_names("retrain")} | {*_OVERRIDABLE_OPTIONS}
        return {name: value for name, value in self.lineage["config"].items() if name in names}


def run_retraining(options: CommandOptions, start_time: float) -> RunResult:
    """Run `retrain` with validated options. `start_time` is the start of the command, on the monotonic clock."""
    options.require_options("model_uri", "data")
    validate_model_uri(str(options.model_uri))
    with suppress_broken_pipe(), open_store() as client:
        parent = _load_parent(client, str(options.model_uri))
        options = _inherit_parent_options(options, parent)
        inputs = _prepare_inputs(options, parent)
        run, run_notes = open_run(
            client,
            "retrain",
            options,
            inputs.run_inputs,
            default_experiment_id=get_experiment_id(client, parent.source),
        )
        with run.manage_status():
            canvas.preload_matplotlib()
            training_result = fit_design(inputs.problem, parent.design, start_time=start_time)
            result = publish_training_result(
                "retrain",
                inputs,
                run,
                training_result,
                [*run_notes, *training_result.notes],
                # The parent's search selected these hyperparameters, possibly on the same rows.
                inherited_trial_count=parent.row_index.trial_count
                if parent.row_index
                else sum(len(member["trials"]) for member in parent.lineage["members"]),
            )
        return promote_if_requested(result, client, options)


def _load_parent(client: TrackingClient, uri: str) -> _ParentVersion:
    ensemble, source = fetch_ensemble(client, uri)
    lineage = load_lineage(client, source.uri)
    try:
        design = EnsembleDesign.from_lineage(ensemble, lineage)
    except InputError as error:
        raise InputError(f"{redact_credentials(source.uri)} cannot be retrained. {error}") from None
    provenance = read_provenance(client, source, ensemble.vote)
    return _ParentVersion(
        source=source,
        ensemble=ensemble,
        lineage=lineage,
        design=design,
        row_index=provenance.row_index if provenance else None,
    )


def _inherit_parent_options(options: CommandOptions, parent: _ParentVersion) -> CommandOptions:
    target = parent.ensemble.target
    # This also rejects a custom metric that cannot be imported, or that must not be.
    metric = resolve_evaluation_metric(parent.ensemble, options, parent.lineage)
    if target.metric in METRICS and metric.name != target.metric:
        raise InputError(
            f"The version was tuned for {target.metric}, but metric is {metric.name}. Omit it, or use train instead."
        )
    inherited = inherit_options("train", options, parent.inherited_options)
    return replace(
        inherited,
        model_uri=redact_credentials(parent.source.uri),  # a version, and never an alias
        model_name=options.model_name or parent.source.name or inherited.model_name,
        metric=inherited.metric or target.metric,
    )


def _build_settings(options: CommandOptions, parent: _ParentVersion) -> TrainingSettings:
    """Return the parent's settings, with its selected members, weights and rule in place of the search's choices."""
    # The saved transformer is cloned, since the import path in the parent's options may no longer exist.
    preprocessor = parent.ensemble.preprocessor
    transformer = None if preprocessor is None else preprocessor.transformer.value
    settings = build_training_settings(replace(options, members=None, weights="uniform", preprocessor=transformer))
    return replace(
        settings,
        members=[member.spec for member in parent.design.members],
        vote=replace(settings.vote, weights=parent.ensemble.weights, voting=parent.ensemble.vote.rule),
    )


def _prepare_inputs(options: CommandOptions, parent: _ParentVersion) -> TrainingInputs:
    """Load and validate all inputs, so that invalid input is rejected before a run is created."""
    settings = _build_settings(options, parent)
    start_workers(settings.members, settings.execution)
    data, read_context = _load_dataset(options, parent)
    options = pin_source_options(options, read_context)
    data, metric = apply_target_options(data, options)
    split_options = replace(options, holdout=_select_holdout_fraction(data, options, parent))
    split = split_train_test(group_duplicate_rows(sample_dataset(data, settings)), split_options)
    data_metadata, split_metadata = describe_data(data, split, options, read_context)
    problem = prepare_retraining(split, metric, settings, parent.design)
    split_metadata |= {"folds": len(problem.job.folds), "parts": problem.plan.parts}
    run_inputs = RunInputs(
        data=data_metadata,
        split=split_metadata,
        config=parent.inherited_options | serialize_options("retrain", options),
        families={spec.name: spec.family or type(spec.estimator).__name__ for spec in settings.members},
        sources={},
        parent={
            "model_uri": options.model_uri,
            "run_id": parent.lineage["run_id"],
            "data_digest": parent.lineage["data"]["digest"],
        },
    )
    return TrainingInputs(options, split, problem, run_inputs)


def _load_dataset(options: CommandOptions, parent: _ParentVersion) -> tuple[Dataset, ReadContext]:
    """Return the rows of `options.data`, parsed with the parent's schema so that both accept the same requests."""
    schema = parent.ensemble.schema
    target = parent.ensemble.target
    sampling = SamplingOptions(
        max_row_count=options.max_rows,
        target=target.column.name,
        group_column=options.group_column,
        task=target.task,
        seed=options.seed,
    )
    read_context = replace(apply_source_options(build_read_context(schema, options), options), sampling=sampling)
    table = fetch_table(options.data, read_context)
    with prefix_errors_with_path(options.data):
        _require_role_columns(table, options)
        try:
            data = build_aligned_dataset(schema, target, table, options, read_context)
        except UnknownClassError as error:
            raise InputError(f"{error} Remove those rows, or use train to add classes.") from None
        if np.ptp(data.y) == 0:
            raise InputError(f"The target {quote_value(target.column.name)} has only one value. Add other rows.")
        if options.fold_column:
            data = assign_folds(data, table[find_column(options.fold_column, list(table.columns), "fold column")])
        elif options.time_column is None:
            data = _attach_detected_times(data, parent)
    data = replace(data, notes=(*data.notes, *_build_data_notes(data, table)))
    return restore_source_indices(data, read_context), read_context


def _require_role_columns(table: pd.DataFrame, options: CommandOptions) -> None:
    """Raise `InputError` if `table` lacks a column that an inherited option names, which `retrain` cannot override."""
    for role in ("group_column", "weight_column", "time_column", "fold_column"):
        name = getattr(options, role)
        if not name or (role == "time_column" and name.casefold() == "none"):
            continue
        if not has_column(table, deduplicate_names([name])[0]):
            raise InputError(
                f"The version was trained with {role}={quote_value(name)}, but the data has no such column. "
                "Add it, or use train instead."
            )


def _attach_detected_times(data: Dataset, parent: _ParentVersion) -> Dataset:
    """Return `data` with the time column that the parent's run detected, whatever the order of these rows."""
    if parent.row_index:
        name = parent.row_index.time_column
    else:
        detected = detect_time_column(data.schema, data.rows, np.ones(len(data), dtype=bool))
        name = detected[0] if detected else None
    column = next((column for column in data.schema.numeric_columns if column.name == name), None)
    if column is None:
        return data
    times = pd.Series(data.rows.numbers[:, data.schema.get_column_index(column)]).ffill().bfill()
    if times.isna().any():
        raise InputError(f"The time column {quote_value(name)} is empty in every row. Add the dates.")
    return replace(data, times=times.to_numpy(), time_column=name)


def _build_data_notes(data: Dataset, table: pd.DataFrame) -> list[str]:
    schema = data.schema
    known_names = {name.casefold() for name in (*schema.all_names, *schema.training_table_names)}
    notes = []
    if new_names := [name for name in table.columns if name.casefold() not in known_names]:
        notes.append(f"Ignored as new since the version was trained: {format_values(new_names, 8)}.")
    if empty_names := [str(name) for name, values in schema.to_frame(data.rows).items() if values.isna().all()]:
        notes.append(f"Empty in every row, so the new version learns nothing from: {format_values(empty_names, 8)}.")
    if missing_classes := [label for index, label in enumerate(data.target.classes) if index not in data.y]:
        notes.append(f"No row has the classes {format_values(missing_classes)}, so they will not be predicted.")
    return notes


def _select_holdout_fraction(data: Dataset, options: CommandOptions, parent: _ParentVersion) -> float:
    """Return the holdout fraction. In time order, the default is at most half of the rows after the parent's.

    With a longer holdout, the scored models would be trained on none of the new rows, and could not beat the parent.
    """
    fraction = options.get_holdout_fraction(len(data))
    max_timestamp = parent.row_index.max_timestamp if parent.row_index else None
    if data.times is None or max_timestamp is None or "holdout" in options.explicit_names:
        return fraction
    new_row_count = int(np.count_nonzero(data.times > max_timestamp))
    if not new_row_count:
        return fraction
    return min(fraction, max(new_row_count / 2, _MIN_RECENT_HOLDOUT_ROW_COUNT) / len(data))
