"""The `train` and `tune` commands."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from voting_mlflow.commands.attempt import start_attempt
from voting_mlflow.commands.inputs import (
    describe_data,
    load_table,
    pin_source_options,
    prefix_errors_with_path,
    require_storable,
    restore_source_indices,
    split_train_test,
    validate_output_for_task,
)
from voting_mlflow.commands.publishing import open_run, promote_if_requested, publish_run
from voting_mlflow.commands.results import RunResult, print_result_if_verbose
from voting_mlflow.commands.resume import ResumedRun, hash_resume_settings, open_resumed_run
from voting_mlflow.commands.signals import suppress_broken_pipe
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.splits import TrainTestSplit, group_duplicate_rows
from voting_mlflow.ensemble.provenance import build_training_row_index
from voting_mlflow.evaluation.training_report import build_training_report
from voting_mlflow.execution.executors import start_workers
from voting_mlflow.families.specs import find_required_columns
from voting_mlflow.metrics.resolution import apply_target_options, infer_task_from_metric
from voting_mlflow.options import CommandOptions, document_options, inherit_options, resolve_options
from voting_mlflow.report import canvas
from voting_mlflow.resources import release_free_memory
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.checkpoint import Checkpoint, CheckpointCallback
from voting_mlflow.tracking.lineage import RunInputs, serialize_options
from voting_mlflow.tracking.promotion import has_promotion_decision
from voting_mlflow.tracking.publishing import RunPublisher
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.tracking.store import TrackingClient, open_store
from voting_mlflow.training.pipeline import PreviousSearch, TrainingResult, fit_ensemble
from voting_mlflow.training.problem import TrainingProblem, prepare_problem
from voting_mlflow.training.sampling import sample_dataset
from voting_mlflow.training.settings import build_training_settings


@document_options("train")
def train(data: Any = None, target: str | None = None, *, verbose: bool = True, **options: Any) -> RunResult:
    """Tune the members, log each, fit their vote, score it and register it.

    Returns
    -------
    RunResult
        The version's `model_uri`, the `weights`, the `holdout` scores, the `verdict`, `notes` and `links`.
    """
    resolved_options = resolve_options("train", {"data": data, "target": target, **options})
    return print_result_if_verbose(run_training("train", resolved_options, verbose), verbose)


@document_options("tune")
def tune(data: Any = None, target: str | None = None, *, verbose: bool = True, **options: Any) -> RunResult:
    """Tune and log the members only, for a later `assemble`.

    Returns
    -------
    RunResult
        The `member_uris` and their scores. Its `model_uri` is None.
    """
    resolved_options = resolve_options("tune", {"data": data, "target": target, **options})
    return print_result_if_verbose(run_training("tune", resolved_options, verbose), verbose)


@dataclass(frozen=True)
class TrainingInputs:
    """The validated inputs of a run that fits members."""

    options: CommandOptions
    train_test_split: TrainTestSplit
    problem: TrainingProblem
    run_inputs: RunInputs


def run_training(command: str, options: CommandOptions, verbose: bool, deadline: Deadline | None = None) -> RunResult:
    """Run `train` or `tune` with validated options. The command line passes a `deadline` from the process start."""
    deadline = deadline or Deadline(0)
    is_promotion_requested = options.promote
    with suppress_broken_pipe(), open_resumed_run(options.resume) as resumed_run:
        options = inherit_options(command, options, resumed_run.options) if resumed_run else options
        deadline.budget_seconds = resumed_run.get_remaining_seconds(options) if resumed_run else options.budget_seconds
        inputs = _prepare_inputs(command, options, deadline, resumed_run)
        with open_store() as client:
            result = resumed_run.get_completed_result(inputs.run_inputs.config) if resumed_run else None
            if result and command == "train" and result.voting is None:  # resumed from `tune`, which fits no vote
                result = None
            # A retry completes an interrupted promotion, but must not undo a later rollback.
            if (
                result
                and result.model_name
                and not is_promotion_requested
                and has_promotion_decision(client, result.model_name, str(result.version))
            ):
                return result
            result = result or _execute_run(client, command, inputs, resumed_run, deadline, verbose)
            return promote_if_requested(result, client, inputs.options)


def _prepare_inputs(
    command: str, options: CommandOptions, deadline: Deadline, resumed_run: ResumedRun | None
) -> TrainingInputs:
    """Load and validate all inputs, so that invalid input is rejected before a run is created."""
    options.require_options("data", "target")
    # With no vote to choose among them, `tune` logs each member's best trial.
    settings = build_training_settings(
        options if command == "train" else replace(options, weights="uniform", train_on_holdout=False)
    )
    task = infer_task_from_metric(options.metric, options.exposure_column)
    start_workers(settings.members, settings.execution)
    table, read_context = load_table(options)
    options = pin_source_options(options, read_context)
    with prefix_errors_with_path(options.data):
        data = build_dataset(table, options, read_context, task, find_required_columns(settings.members))[0]
    data, metric = apply_target_options(restore_source_indices(data, read_context), options)
    del table
    validate_output_for_task(options, data)
    require_storable((spec.name, spec.stored_objects) for spec in settings.members if spec.family is None)
    release_free_memory()
    train_test_split = split_train_test(group_duplicate_rows(sample_dataset(data, settings)), options)
    # The digest covers the rows outside the sample too, so that a run can be resumed with another budget.
    data_metadata, split_metadata = describe_data(data, train_test_split, options, read_context)
    del data
    serialized_options = serialize_options(command, options)
    plan = (
        resumed_run.get_validated_plan(hash_resume_settings(serialized_options, data_metadata, split_metadata))
        if resumed_run
        else None
    )
    problem = prepare_problem(train_test_split, metric, settings, budget_seconds=deadline.remaining_seconds, plan=plan)
    del train_test_split  # `problem.split` may have fewer columns
    release_free_memory()
    if preprocessor := problem.template_ensemble.preprocessor:
        require_storable([(preprocessor.name, preprocessor.transformer.value)], "preprocessor")
    split_metadata |= {"folds": len(problem.job.folds), "parts": problem.plan.parts}
    families = {spec.name: spec.family or type(spec.estimator).__name__ for spec in settings.members}
    return TrainingInputs(
        options, problem.split, problem, RunInputs(data_metadata, split_metadata, serialized_options, families, {})
    )


def _execute_run(
    client: TrackingClient,
    command: str,
    inputs: TrainingInputs,
    resumed_run: ResumedRun | None,
    deadline: Deadline,
    verbose: bool,
) -> RunResult:
    run, run_notes = open_run(
        client,
        command,
        inputs.options,
        inputs.run_inputs,
        resumed_run_id=resumed_run.id if resumed_run and resumed_run.can_reopen else None,
    )
    with (
        run.manage_status(),
        start_attempt(
            command, run, inputs.run_inputs, inputs.problem, inputs.options, resumed_run=resumed_run, deadline=deadline
        ) as attempt,
    ):
        if verbose:
            print(f"Run {run.id}. If it is interrupted: {attempt.resume_hint}", file=sys.stderr, flush=True)
        canvas.preload_matplotlib()
        training_result = _fit_from_checkpoint(inputs.problem, attempt.checkpoint, deadline, verbose)
        with attempt.handle_logging_errors(training_result.served_ensemble):
            return publish_training_result(
                command, inputs, run, training_result, [*run_notes, *training_result.notes, *attempt.build_notes()]
            )


def _fit_from_checkpoint(
    problem: TrainingProblem, checkpoint: Checkpoint, deadline: Deadline, verbose: bool
) -> TrainingResult:
    trials, candidates = checkpoint.load_trials_and_candidates()
    previous_trials = trials if problem.exceeds_previous_plan else checkpoint.load_stale_trials() if not trials else []
    return fit_ensemble(
        problem,
        deadline=deadline,
        previous_search=PreviousSearch(trials=trials, candidates=candidates, stale_trials=previous_trials),
        callbacks=[CheckpointCallback(checkpoint)],
        verbose=verbose,
        reserve_publishing_time=True,
    )


def publish_training_result(
    command: str,
    inputs: TrainingInputs,
    run: TrackedRun,
    training_result: TrainingResult,
    notes: list[str],
    *,
    inherited_trial_count: int = 0,
) -> RunResult:
    """Score, report and log the models. `inherited_trial_count` trials of earlier runs selected their members."""
    train = inputs.train_test_split.train
    holdout = inputs.train_test_split.holdout
    report = build_training_report(
        training_result.selection_result, holdout, training_result.trials, notes, train=train
    )
    report = replace(
        report,
        refitted_ensemble=training_result.refitted_ensemble,
        journal=training_result.journal,
        warnings=training_result.warnings,
    )
    training_row_index = build_training_row_index(
        train,
        holdout,
        validation_indices=inputs.problem.job.validation_indices,
        trained_dataset=(training_result.refitted_ensemble and inputs.train_test_split.full_dataset) or train,
        trial_count=len(training_result.trials) + inherited_trial_count,
        training_options=inputs.run_inputs.config,
    )
    publisher = RunPublisher(
        run=run,
        report=report,
        run_inputs=inputs.run_inputs,
        train=train,
        full_dataset=inputs.train_test_split.full_dataset,
    )
    return publish_run(publisher, training_row_index, inputs.options, include_ensemble=command != "tune")
