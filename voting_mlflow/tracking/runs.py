"""Start MLflow runs, log to them and change their status."""

import getpass
import json
import math
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Dataset, Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking.default_experiment import registry as default_experiment_registry
from mlflow.utils.uri import is_databricks_uri

from voting_mlflow.errors import InputError
from voting_mlflow.flavor import override_environment
from voting_mlflow.formatting import Table, replace_non_finite
from voting_mlflow.tracking.store import (
    ALREADY_EXISTS_CODES,
    NOT_FOUND_CODES,
    PERMISSION_DENIED_CODES,
    suppress_error_codes,
)

ROLE_TAG = "voting_mlflow.role"
PARENT_TAG = "mlflow.parentRunId"
DESCRIPTION_TAG = "mlflow.note.content"
MAX_PARAM_LENGTH = 6000
_TABLES_TAG = "mlflow.loggedArtifacts"  # lists the files that the UI and `mlflow.load_table` treat as tables


@dataclass(frozen=True)
class TrackedRun:
    """An MLflow run, addressed by its id and never through MLflow's active run.

    This class makes every transition of a run's status:

    - to RUNNING: `mark_running`
    - to FINISHED: `manage_status`, `mark_finished`
    - to FAILED: `manage_status`, `discard_on_failure`
    - to KILLED: `manage_status`, `mark_superseded`, `delete_child_runs`
    """

    client: MlflowClient
    id: str
    experiment_id: str
    is_new: bool = False  # created by this process, and neither by `mlflow run` nor by a previous attempt

    def get_status(self) -> str:
        """Return the status in the tracking store, such as "RUNNING"."""
        return self.client.get_run(self.id).info.status

    def mark_running(self) -> None:
        """Reopen a run that `mlflow run` or a previous attempt created."""
        self.client.update_run(self.id, "RUNNING")

    def mark_finished(self) -> None:
        """Terminate the run as FINISHED, whatever its current status."""
        self.client.set_terminated(self.id)

    def mark_superseded(self) -> None:
        """Terminate the run as KILLED, unless it has finished, because another run continues its search."""
        if self.get_status() != "FINISHED":
            self.client.set_terminated(self.id, "KILLED")

    @contextmanager
    def manage_status(self) -> Iterator[TrackedRun]:
        """Terminate the run when the block exits: FINISHED, KILLED on KeyboardInterrupt, or FAILED on other errors."""
        try:
            yield self
        except BaseException as error:
            # If the store caused the error, a second cycle of retries would delay it by minutes.
            with suppress(Exception), override_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES="1"):
                self.client.set_terminated(self.id, "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        self.mark_finished()

    @contextmanager
    def discard_on_failure(self) -> Iterator[None]:
        """If the block raises, terminate the run as FAILED, and delete it if this process created it."""
        try:
            yield
        except BaseException:
            with suppress(MlflowException):
                self.client.set_terminated(self.id, "FAILED")
                if self.is_new:
                    self.client.delete_run(self.id)
            raise

    def create_child_run(self, name: str, tags: Mapping[str, str]) -> TrackedRun:
        """Return a new nested run for the member `name`."""
        return _create_run(self.client, self.experiment_id, name, {PARENT_TAG: self.id, ROLE_TAG: "member", **tags})

    def delete_child_runs(self) -> None:
        """Delete the child runs and models of an interrupted attempt, so that a resumed run logs each member once."""
        while True:
            children = self.client.search_runs([self.experiment_id], f"tags.`{PARENT_TAG}` = '{self.id}'")
            run_ids = [child.info.run_id for child in children]
            for model_id in self._list_model_ids({self.id, *run_ids}):
                self.client.delete_logged_model(model_id)
            for run_id in run_ids:
                self.client.set_terminated(run_id, "KILLED")
                self.client.delete_run(run_id)
            if not children.token:
                return

    def _list_model_ids(self, run_ids: set[str]) -> list[str]:
        """Return the ids of the models that `run_ids` logged. Databricks cannot filter a search by source run."""
        pages = [self.client.search_logged_models([self.experiment_id])]
        while pages[-1].token:
            pages.append(self.client.search_logged_models([self.experiment_id], page_token=pages[-1].token))
        return [model.model_id for page in pages for model in page if model.source_run_id in run_ids]

    def log_batch(
        self,
        *,
        metrics: Sequence[Metric] = (),
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Log metrics, parameters and tags in one request."""
        self.client.log_batch(
            self.id,
            metrics=metrics,
            params=[Param(key, str(value)[:MAX_PARAM_LENGTH]) for key, value in (params or {}).items()],
            tags=[RunTag(key, value) for key, value in (tags or {}).items()],
            synchronous=True,  # MLFLOW_ENABLE_ASYNC_LOGGING would hide failures from `RetryingClient`
        )

    def log_params(self, params: Mapping[str, Any]) -> None:
        """Log the parameters that neither `mlflow run` nor a previous attempt has logged, since they are immutable."""
        logged_params = self.client.get_run(self.id).data.params
        self.log_batch(params={key: value for key, value in params.items() if key not in logged_params})

    def log_metrics(
        self, metrics: Mapping[str, float], model_id: str | None = None, dataset: Dataset | None = None
    ) -> None:
        """Log `metrics` to the run, and link them to `model_id` if the user has write permission for that model."""
        if model_id:
            with suppress_error_codes(*PERMISSION_DENIED_CODES):
                self.log_batch(metrics=to_mlflow_metrics(metrics, model_id, dataset))
                return
        self.log_batch(metrics=to_mlflow_metrics(metrics, None, dataset))

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Set or overwrite `tags` in one request."""
        self.log_batch(tags=tags)

    def set_name_and_tags(self, name: str | None, tags: Mapping[str, str] | None) -> None:
        """Apply the options `run_name` and `tags`, which may be unset."""
        if name:
            self.client.update_run(self.id, name=name)
        if tags:
            self.set_tags(tags)

    def set_description(self, markdown: str) -> None:
        """Set the text at the top of the run's page."""
        self.set_tags({DESCRIPTION_TAG: markdown})

    def log_directory(self, directory: Path, tables: Mapping[str, Table]) -> None:
        """Write `tables` into `directory`, and upload its contents as artifacts.

        `MlflowClient.log_table` takes five requests per table, and appends to the rows of an interrupted attempt.
        """
        entries = [] if self.is_new else json.loads(self.client.get_run(self.id).data.tags.get(_TABLES_TAG, "[]"))
        for name, table in tables.items():
            entry = {"path": f"tables/{name}.json", "type": "table"}
            rows = [[row[column] for column in table[0]] for row in table]
            (directory / "tables").mkdir(exist_ok=True)
            write_json(directory / entry["path"], {"columns": list(table[0]), "data": rows})
            entries += [] if entry in entries else [entry]
        self.client.log_artifacts(self.id, str(directory))
        if tables:
            self.set_tags({_TABLES_TAG: json.dumps(entries)})


def start_run(
    client: MlflowClient,
    role: str,
    name: str,
    experiment: str | None,
    notes: list[str],
    resumed_run_id: str | None = None,
    *,
    default_experiment_id: str | None = None,
) -> TrackedRun:
    """Return the run that `mlflow run` created, or else the reopened `resumed_run_id`, or else a new run.

    `default_experiment_id` is used if neither `experiment` nor the environment specifies one, and it is writable.
    If the run is not in the experiment that the user would expect, an explanation is appended to `notes`.
    """
    active_run = mlflow.active_run()
    launched_run_id = None if active_run else os.environ.pop("MLFLOW_RUN_ID", None)
    if run_id := launched_run_id or resumed_run_id:
        run = TrackedRun(client, run_id, get_existing_run(client, run_id, bool(launched_run_id)).info.experiment_id)
        if launched_run_id and experiment and client.get_experiment(run.experiment_id).name != experiment:
            notes.append(
                f"The experiment {experiment!r} is not used, because `mlflow run` selects it. "
                "Pass it --experiment-name."
            )
        run.mark_running()
        client.set_tag(run_id, ROLE_TAG, role, synchronous=True)
        return run
    tags = {ROLE_TAG: role}
    if active_run and not experiment:
        return _create_run(client, active_run.info.experiment_id, name, tags | {PARENT_TAG: active_run.info.run_id})
    is_specified = experiment or os.environ.get("MLFLOW_EXPERIMENT_ID") or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    if default_experiment_id and not is_specified:
        with suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
            if client.get_experiment(default_experiment_id).lifecycle_stage == "active":
                return _create_run(client, default_experiment_id, name, tags)
    if experiment_id := _resolve_experiment_id(client, experiment):
        return _create_run(client, experiment_id, name, tags)
    with suppress_error_codes(*PERMISSION_DENIED_CODES):
        return _create_run(client, _get_or_create_experiment(client, "Default"), name, tags)
    user_name = os.environ.get("MLFLOW_TRACKING_USERNAME") or _get_user_tags().get("mlflow.user", "user")
    experiment = f"voting-mlflow-{user_name}"
    notes.append(f"This user has no write permission for the experiment 'Default', so the run is in {experiment!r}.")
    return _create_run(client, _get_or_create_experiment(client, experiment), name, tags)


def get_existing_run(client: MlflowClient, run_id: str, is_launched: bool = False) -> Run:
    """Return the run `run_id`, or raise InputError. `is_launched` indicates that the id is from `mlflow run`."""
    with suppress_error_codes(*NOT_FOUND_CODES):
        return client.get_run(run_id)
    hint = (
        "The id is from MLFLOW_RUN_ID. With `mlflow run`, the path in MLFLOW_TRACKING_URI must be absolute."
        if is_launched
        else "Check the run id and MLFLOW_TRACKING_URI."
    )
    raise InputError(f"The tracking store has no run {run_id!r}. {hint}")


def _create_run(client: MlflowClient, experiment_id: str, name: str, tags: dict[str, str]) -> TrackedRun:
    tags = {"mlflow.source.name": "voting-mlflow", **_get_user_tags(), **tags}
    run_id = client.create_run(experiment_id, tags=tags, run_name=name).info.run_id
    return TrackedRun(client, run_id, experiment_id, is_new=True)


def _get_user_tags() -> dict[str, str]:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return {"mlflow.user": getpass.getuser()}
    return {}


def _resolve_experiment_id(client: MlflowClient, name: str | None) -> str | None:
    """Return the experiment of `name`, the environment or the notebook, in MLflow's order of precedence, or None."""
    if not name and (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):  # `mlflow.set_experiment` sets this
        return experiment_id
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    default_id = default_experiment_registry.get_experiment_id()
    if is_databricks_uri(mlflow.get_tracking_uri()) and not (name.startswith("/") if name else default_id):
        raise InputError(
            "On Databricks, the option experiment must be a path in the workspace, "
            f"such as /Users/YOU/{name or 'churn'}."
        )
    if name:
        return _get_or_create_experiment(client, name)
    return None if default_id == "0" else default_id


def _get_or_create_experiment(client: MlflowClient, name: str) -> str:
    if client.get_experiment_by_name(name) is None:
        with suppress_error_codes(*ALREADY_EXISTS_CODES):
            client.create_experiment(name)
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise InputError(f"The experiment {name!r} was deleted. Restore it, or set the option experiment to another.")
    return experiment.experiment_id


def to_mlflow_metrics(
    values: Mapping[str, float], model_id: str | None = None, dataset: Dataset | None = None, *, step: int = 0
) -> list[Metric]:
    """Return the finite `values` as MLflow metrics, linked to `model_id` and `dataset`."""
    dataset_fields = {"dataset_name": dataset.name, "dataset_digest": dataset.digest} if dataset else {}
    timestamp_ms = int(1000 * time.time())
    return [
        Metric(key, float(value), timestamp_ms, step, model_id=model_id, **dataset_fields)
        for key, value in values.items()
        if math.isfinite(value)
    ]


def sanitize_key(name: str) -> str:
    """Return `name` in the characters that MLflow allows in keys and model names, with a checksum if it changed."""
    key = re.sub(r"[^\w-]+", "_", name)[:60]
    return key if key == name else f"{key}-{zlib.crc32(name.encode(errors='replace')) % 0x10000:04x}"


def write_json(path: Path, value: Any) -> None:
    """Write `value` as standard JSON, converting NumPy scalars and replacing non-finite numbers."""
    path.write_text(
        json.dumps(replace_non_finite(value), default=lambda scalar: replace_non_finite(scalar.item())),
        encoding="utf-8",
    )
