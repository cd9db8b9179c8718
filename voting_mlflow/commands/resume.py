"""The run that `resume` names: its options, its progress, and whether it can be continued."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from voting_mlflow.commands.results import RunResult, attach_version, load_run_result
from voting_mlflow.errors import InputError, TrainingError, format_values
from voting_mlflow.options import OPTIONS, SEARCH_COMMANDS, CommandOptions, read_config_file
from voting_mlflow.search.budget import SearchPlan
from voting_mlflow.search.checkpoint import Checkpoint, get_checkpoint_directory, lock_run
from voting_mlflow.tracking.models import find_version_by_run
from voting_mlflow.tracking.preflight import log_and_verify_artifact
from voting_mlflow.tracking.provenance import CONFIG_FILE
from voting_mlflow.tracking.remote_checkpoint import RemoteCheckpoint
from voting_mlflow.tracking.runs import PARENT_TAG, ROLE_TAG, TrackedRun, get_existing_run
from voting_mlflow.tracking.store import TrackingClient, open_run_artifact, open_store

SETTINGS_FILE = "resume_digests.json"
_RUN_OPTIONS_FILE = "resume_options.yaml"
# These options determine where a run executes and what happens to its model, but do not define the model.
_RUN_OPTIONS = (
    *("run_name", "tags", "register"),
    *("model_name", "experiment", "promote", "alias", "min_gain", "latency_limit_ms"),
    *("n_jobs", "scheduler", "fit_timeout"),
)
_SUCCESSOR_TAG = "voting_mlflow.continued_in"
_PREDECESSOR_TAG = "voting_mlflow.resumed_from"
# A trial made under other values of these is not comparable with a new one.
_IMMUTABLE_OPTIONS = (
    *("target", "task", "metric", "quantile", "positive_label", "members", "refit", "holdout", "folds", "seed"),
    *("group_column", "time_column", "weight_column", "exposure_column", "drop", "kinds", "missing"),
    *("features", "fold_column", "preprocessor", "store_rows", "monotone"),
)
_UNCOMPARED_OPTIONS = {
    "data",
    "members",
    "preprocessor",
    "n_jobs",
    "scheduler",
    "fit_timeout",
    "promote",
    "alias",
    "min_gain",
    "latency_limit_ms",
}
_MIN_REMAINING_SECONDS = 1.0


def log_options(run: TrackedRun, options: dict[str, Any]) -> None:
    """Log the options that define the model as `CONFIG_FILE`, and the rest in a file that only `resume` reads.

    Training again from `CONFIG_FILE` then neither adds a version to the registered model nor moves its alias.
    """
    run_options = {name: value for name, value in options.items() if name in _RUN_OPTIONS}
    model_options = {name: value for name, value in options.items() if name not in _RUN_OPTIONS}
    log_and_verify_artifact(run, _RUN_OPTIONS_FILE, yaml.safe_dump(run_options, allow_unicode=True))
    run.client.log_text(run.id, yaml.safe_dump(model_options, sort_keys=False, allow_unicode=True), CONFIG_FILE)


def hash_resume_settings(options: dict[str, Any], data: dict[str, Any], split: dict[str, Any]) -> dict[str, str]:
    """Return a short hash of each setting that must not change when a run is resumed."""
    settings = {name: options[name] for name in _IMMUTABLE_OPTIONS}
    settings |= {
        "voting": options.get("voting") == "hard",
        "data": data["digest"] + data.get("source_digest", ""),
        "test_data": split.get("test_digest"),
    }
    return {name: hashlib.sha256(repr(value).encode()).hexdigest()[:12] for name, value in settings.items()}


@dataclass(frozen=True, kw_only=True)
class ResumedRun:
    """The stored state of a run that is being resumed."""

    run: TrackedRun
    options: dict[str, Any]
    setting_hashes: dict[str, str]
    checkpoint: Checkpoint | None  # from this machine, or else from the run's artifacts
    has_logged_models: bool  # they may be in use, so the run must not be reopened
    result: RunResult | None  # None unless the run finished and its version still exists

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def can_reopen(self) -> bool:
        """Whether the same MLflow run can continue. Only a local checkpoint proves that its process has stopped."""
        return (
            self.checkpoint is not None
            and self.checkpoint.directory == get_checkpoint_directory(self.id)
            and not self.has_logged_models
        )

    @property
    def is_complete(self) -> bool:
        """Whether the run has a result and its search was not interrupted."""
        return self.result is not None and not (self.checkpoint and self.checkpoint.state.interrupted)

    def get_completed_result(self, options: dict[str, Any]) -> RunResult | None:
        """Return the result of a finished run whose `options` are unchanged, so that a retry is idempotent."""
        compared_names = options.keys() - _UNCOMPARED_OPTIONS
        is_unchanged = all(options[name] == self.options.get(name, OPTIONS[name].default) for name in compared_names)
        if self.result is None or not (self.is_complete and is_unchanged):
            return None
        self.run.mark_finished()
        note = "This run had finished already. To extend it, give another time_budget or a larger max_trials."
        return replace(self.result, notes=[*self.result.notes, note])

    def get_elapsed_seconds(self, options: CommandOptions) -> float:
        """Return the seconds of the budget already used. A finished run with a new `time_budget` starts from zero."""
        has_new_budget = self.result is not None and options.time_budget != self.options.get("time_budget")
        return (
            0.0
            if has_new_budget or self.checkpoint is None
            else min(self.checkpoint.elapsed_seconds, options.budget_seconds)
        )

    def get_remaining_seconds(self, options: CommandOptions) -> float:
        """Return the seconds of the budget that this attempt may use."""
        return max(
            options.budget_seconds - self.get_elapsed_seconds(options),
            min(options.budget_seconds, _MIN_REMAINING_SECONDS),
        )

    def get_validated_plan(self, settings: dict[str, str]) -> SearchPlan | None:
        """Return the checkpoint's search plan. Raise `InputError` if an immutable setting has changed."""
        if changed_names := [name for name, value in self.setting_hashes.items() if settings.get(name) != value]:
            is_query_changed = "data" in changed_names and self.options.get("query")
            raise InputError(
                f"The run cannot be resumed, because these settings have changed: {format_values(changed_names)}. "
                + (
                    "The query returns other rows, or lacks an ORDER BY and returns another order. "
                    if is_query_changed
                    else ""
                )
                + "Restore them, or start a new run without resume."
            )
        return self.checkpoint.plan if self.checkpoint and self.checkpoint.has_current_format else None

    def build_notes(self, successor: Checkpoint) -> list[str]:
        if self.checkpoint is None:
            return [
                f"No checkpoint of the run {self.id} is on this machine or in the store, so the search was restarted."
            ]
        if self.checkpoint.state.inputs != successor.state.inputs:
            return [f"The run {self.id} had other folds or features, so its best trials were fitted again."]
        return []

    def transfer_to_run(self, run: TrackedRun) -> None:
        """Prepare `run` to continue this one: delete partial child runs, or link the two runs by tags."""
        if self.can_reopen:
            self.run.delete_child_runs()
        if run.id != self.id:
            run.set_tags({_PREDECESSOR_TAG: self.id})
            if not self.is_complete:
                self.run.set_tags({_SUCCESSOR_TAG: run.id})
                self.run.mark_superseded()


@contextmanager
def open_resumed_run(run_id: str | None) -> Iterator[ResumedRun | None]:
    """Yield the run `run_id`, or the latest run that continued it, locked against other local processes."""
    if not run_id:
        yield None
        return
    with ExitStack() as stack:
        with open_store() as client:
            runs = []
            while run_id:
                stack.enter_context(lock_run(run_id))
                mlflow_run = _get_resumable_run(client, run_id)
                runs.append(TrackedRun(client, run_id, mlflow_run.info.experiment_id))
                run_id = mlflow_run.data.tags.get(_SUCCESSOR_TAG)
            download_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            # The latest run may have been killed before it uploaded a checkpoint.
            checkpoints = (
                Checkpoint.from_directory(get_checkpoint_directory(run.id))
                or RemoteCheckpoint(run).download_checkpoint(download_directory)
                for run in reversed(runs)
            )
            resumed_run = _load_resumed_run(runs[-1], next(filter(None, checkpoints), None))
        yield resumed_run


def check_not_superseded(run: TrackedRun) -> None:
    """Raise if another machine has resumed `run`. Machines share no lock, so only the latest resume continues."""
    tags = run.client.get_run(run.id).data.tags
    successor = tags.get(_SUCCESSOR_TAG)
    if successor is None and _PREDECESSOR_TAG in tags:
        successor = run.client.get_run(tags[_PREDECESSOR_TAG]).data.tags.get(_SUCCESSOR_TAG)
    if successor not in (None, run.id):
        raise RunSupersededError(
            f"Another process resumed this run as the run {successor}, which will register the model."
        )


class RunSupersededError(TrainingError):
    """Another process has resumed this run."""


def _get_resumable_run(client: TrackingClient, run_id: str) -> Any:
    mlflow_run = get_existing_run(client, run_id)
    if mlflow_run.data.tags.get(ROLE_TAG) not in SEARCH_COMMANDS:
        parent_id = mlflow_run.data.tags.get(PARENT_TAG)
        hint = f" Its parent is {parent_id}." if parent_id else ""
        raise InputError(f"The run {run_id} was not started by train or tune, so it cannot be resumed.{hint}")
    return mlflow_run


def _load_resumed_run(run: TrackedRun, checkpoint: Checkpoint | None) -> ResumedRun:
    options: dict[str, Any] = {}
    for file_name in (CONFIG_FILE, _RUN_OPTIONS_FILE):
        with open_run_artifact(run.client, run.id, file_name) as path:
            options |= read_config_file(path) if path else {}
    try:
        with open_run_artifact(run.client, run.id, SETTINGS_FILE) as path:
            settings = json.loads(path.read_text(encoding="utf-8")) if path else {}
        result = stored_result = load_run_result(run.client, run.id)
    except json.JSONDecodeError:
        raise InputError(f"The files of the run {run.id} are corrupt. Start a new run, without resume.") from None
    if stored_result and stored_result.model_name:
        version = find_version_by_run(run.client, stored_result.model_name, run.id)
        result = attach_version(stored_result, run, str(version.version)) if version else None
    return ResumedRun(
        run=run,
        options=options,
        setting_hashes=settings,
        checkpoint=checkpoint,
        has_logged_models=stored_result is not None,
        result=result,
    )
