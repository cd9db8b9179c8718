"""Log and register models, and resolve model URIs."""

import json
import logging
import re
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from voting_mlflow import flavor
from voting_mlflow.errors import InputError
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.serialization import ARCHIVE_FILE
from voting_mlflow.tracking.runs import DESCRIPTION_TAG, MAX_PARAM_LENGTH, TrackedRun, get_existing_run, sanitize_key
from voting_mlflow.tracking.store import (
    ALREADY_EXISTS_CODES,
    NOT_FOUND_CODES,
    PERMISSION_DENIED_CODES,
    format_error_cause,
    suppress_error_codes,
)
from voting_mlflow.uris import redact_credentials

_REGISTERED_URI_PATTERN = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<version>[^/]+)|@(?P<alias>[^/]+))/?")
_VERSIONS_TAG = "mlflow.modelVersions"
_PAGE_SIZE = 1000
_save_lock = threading.Lock()  # saving temporarily changes the environment and MLflow's logging
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedModelInfo:
    """The ids of a logged model, and the size of its archive."""

    run_id: str
    model_id: str
    size_mb: float

    @property
    def uri(self) -> str:
        return f"models:/{self.model_id}"


@dataclass(frozen=True)
class ModelSource:
    """A model's URI, with any alias resolved to a version, and the ids that are known for it."""

    uri: str
    name: str | None = None
    version: str | None = None
    run_id: str | None = None
    model_id: str | None = None


def log_ensemble(
    run: TrackedRun, ensemble: Ensemble, name: str, params: dict[str, Any], directory: Path, **save_options: Any
) -> LoggedModelInfo:
    """Save `ensemble` to `directory`, and log it as a model of `run`.

    `Model.log` is not used, because it copies all of the run's parameters and metrics to the model, and reloads it.
    """
    logged_model = run.client.create_logged_model(
        run.experiment_id,
        sanitize_key(name),
        run.id,
        params={key: str(value)[:MAX_PARAM_LENGTH] for key, value in params.items()},
    )
    mlflow_model = Model(
        logged_model.artifact_location, run.id, model_uuid=logged_model.model_id, model_id=logged_model.model_id
    )
    with _save_lock:  # loading is checked once, on the stored copy, before a version is registered
        flavor.save_model(ensemble, directory, mlflow_model=mlflow_model, check_loading=False, **save_options)
    run.client.log_model_artifacts(logged_model.model_id, str(directory))
    run.client.finalize_logged_model(logged_model.model_id, "READY")
    try:
        run.client.log_outputs(run.id, [LoggedModelOutput(logged_model.model_id, 0)])
    except MlflowException:  # a request is retried if its response is lost, and the store rejects the duplicate
        outputs = run.client.get_run(run.id).outputs
        if not outputs or all(output.model_id != logged_model.model_id for output in outputs.model_outputs):
            raise
    return LoggedModelInfo(
        run.id, logged_model.model_id, (directory / flavor.DATA_DIRECTORY / ARCHIVE_FILE).stat().st_size / 1e6
    )


def register_version(
    client: MlflowClient, name: str, logged_model: LoggedModelInfo, tags: dict[str, str], description: str
) -> str:
    """Create a version with its tags and description in one request, so that it is atomic, and return its number."""
    if not is_registered(client, name):  # a user may have permission to add versions but not to create models
        with suppress_error_codes(*ALREADY_EXISTS_CODES):
            client.create_registered_model(name)
    version = client.create_model_version(
        name, logged_model.uri, logged_model.run_id, tags, description=description, model_id=logged_model.model_id
    )
    try:
        version, *duplicates = _list_duplicate_versions(client, version)
        # `mlflow.register_model` also sets this tag, without which the model's page shows "Not registered".
        versions_json = json.dumps([{"name": version.name, "version": version.version}])
        client.set_logged_model_tags(
            logged_model.model_id, {_VERSIONS_TAG: versions_json, DESCRIPTION_TAG: description}
        )
        for duplicate in duplicates:
            with suppress_error_codes(*NOT_FOUND_CODES):
                client.delete_model_version(name, duplicate.version)
    except MlflowException as error:
        logger.warning(
            "Version %s is registered, but tagging its model or deleting duplicates failed: %s",
            version.version,
            format_error_cause(error),
        )
    return str(version.version)


def _list_duplicate_versions(client: MlflowClient, new_version: ModelVersion) -> list[ModelVersion]:
    """Return `new_version` and the duplicates from retries of its request, starting with the one to keep."""
    run_versions = [
        version for version in list_versions(client, new_version.name) if version.run_id == new_version.run_id
    ]
    ready_versions = [
        version for version in run_versions if (version.source, version.status) == (new_version.source, "READY")
    ]
    return (
        ready_versions + [version for version in run_versions if version.status != "READY"]
        if ready_versions
        else [new_version]
    )


def is_registered(client: MlflowClient, name: str) -> bool:
    with suppress_error_codes(*NOT_FOUND_CODES):
        return client.get_registered_model(name) is not None
    return False


def list_versions(client: MlflowClient, name: str) -> list[ModelVersion]:
    """Return the versions, oldest first, without tags or aliases. Unity Catalog can only search by the full name."""
    versions: list[ModelVersion] = []
    with suppress_error_codes(*NOT_FOUND_CODES):
        name = client.get_registered_model(name).name
        # The filter syntax cannot escape a quote.
        filter_string = "name LIKE '{}'".format(name.replace("'", "_")) if "'" in name else f"name = '{name}'"
        versions += (page := client.search_model_versions(filter_string, _PAGE_SIZE))
        while page.token:
            versions += (page := client.search_model_versions(filter_string, _PAGE_SIZE, page_token=page.token))
    return sorted((version for version in versions if version.name == name), key=lambda version: int(version.version))


def find_version_by_run(client: MlflowClient, name: str, run_id: str) -> ModelVersion | None:
    """Return the first READY version of the model `name` that `run_id` registered, or None."""
    return next(
        (version for version in list_versions(client, name) if (version.run_id, version.status) == (run_id, "READY")),
        None,
    )


def has_version(client: MlflowClient, name: str, version: str) -> bool:
    with suppress_error_codes(*NOT_FOUND_CODES):
        return client.get_model_version(name, version) is not None
    return False


def find_version_by_alias(client: MlflowClient, name: str, alias: str) -> str | None:
    version = client.get_registered_model(name).aliases.get(alias)
    return None if version is None else str(version)


def resolve_model_source(client: MlflowClient, uri: str) -> ModelSource:
    """Resolve a registered model's alias, stage or `latest` to a version number. Other URIs are unchanged."""
    if (match := _REGISTERED_URI_PATTERN.fullmatch(uri)) is None:
        return ModelSource(uri)
    name = match["name"]
    version = None
    with suppress_error_codes(*NOT_FOUND_CODES):
        if match["alias"]:
            version = client.get_model_version_by_alias(name, match["alias"]).version
        elif match["version"].isdigit():
            version = client.get_model_version(name, match["version"]).version
        else:
            version = _find_latest_version(client, name, match["version"].lower())
    if version is None:
        reason = "has no such version, alias or stage" if is_registered(client, name) else "is not registered"
        raise InputError(
            f"The model {redact_credentials(uri)} was not found: {name!r} {reason}. "
            "Check the URI and MLFLOW_TRACKING_URI."
        )
    return ModelSource(f"models:/{name}/{version}", name, str(version))


def _find_latest_version(client: MlflowClient, name: str, stage: str) -> str | None:
    versions = (version for version in reversed(list_versions(client, name)) if version.status == "READY")
    return next(
        (version.version for version in versions if stage in ("latest", str(version.current_stage).lower())), None
    )


def attach_source_ids(client: MlflowClient, source: ModelSource, directory: Path) -> ModelSource:
    """Return `source` with the run id and model id from `directory`, each if it is readable in this store."""
    mlflow_model = Model.load(directory)
    if mlflow_model.run_id:
        with suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
            source = replace(source, run_id=client.get_run(mlflow_model.run_id).info.run_id)
    if mlflow_model.model_id:
        with suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
            source = replace(source, model_id=client.get_logged_model(mlflow_model.model_id).model_id)
    return source


def resolve_run_id(client: MlflowClient, uri: str) -> str:
    """Return the run id for `uri`, which is a run id, a `runs:/` URI or any model URI."""
    if match := re.fullmatch(r"runs:/+([^/]+).*|([0-9a-f]{32})", uri):
        return get_existing_run(client, match[1] or match[2]).info.run_id
    source = resolve_model_source(client, uri)
    with flavor.open_model_directory(source.uri) as directory:
        if run_id := attach_source_ids(client, source, directory).run_id:
            return run_id
    raise InputError(f"The run that logged {redact_credentials(uri)} is not in this store. Check MLFLOW_TRACKING_URI.")


def fetch_ensemble(client: MlflowClient, uri: str) -> tuple[Ensemble, ModelSource]:
    """Download and load the model at `uri`, and return it with its resolved source."""
    source = resolve_model_source(client, uri)
    with flavor.open_model_directory(source.uri) as directory:
        return flavor.load_model_directory(directory), attach_source_ids(client, source, directory)
