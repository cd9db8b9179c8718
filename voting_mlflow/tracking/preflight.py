"""Verify that the store will accept a run's results, before the time budget is spent."""

import tempfile
import threading
import uuid

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import is_databricks_unity_catalog_uri

from voting_mlflow.errors import InputError
from voting_mlflow.tracking.models import is_registered
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.tracking.store import (
    ALREADY_EXISTS_CODES,
    NOT_FOUND_CODES,
    format_error_cause,
    is_transient_error,
    suppress_error_codes,
)
from voting_mlflow.tracking.workarounds import preload_package_index
from voting_mlflow.uris import redact_credentials

MIN_SERVER_VERSION = "3.0"
_PROBE_KEY = "voting_mlflow_check"


def check_store(client: MlflowClient, model_name: str | None) -> None:
    """Raise InputError if the store cannot log models, or cannot register `model_name` unless that is None."""
    _check_server_version(client)
    threading.Thread(target=preload_package_index, daemon=True).start()  # overlaps with the search
    if model_name is None:
        return
    try:
        _probe_registry(client, model_name)
    except MlflowException as error:
        if is_transient_error(error):
            raise
        hint = "Set the option model_name to another name, or ask its owner for permission."
        if is_databricks_unity_catalog_uri(mlflow.get_registry_uri()) and model_name.count(".") != 2:
            hint = "Unity Catalog requires the option model_name in the form catalog.schema.model."
        raise InputError(f"Cannot register the model {model_name!r}: {format_error_cause(error)} {hint}") from None


def log_and_verify_artifact(run: TrackedRun, name: str, text: str) -> None:
    """Log `text` as the run's first artifact and download it. If either fails, discard the run.

    `check_store` cannot do this, because an artifact location is only accessible through a run.
    """
    with run.discard_on_failure(), tempfile.TemporaryDirectory() as directory:
        try:
            run.client.log_text(run.id, text, name)
            run.client.download_artifacts(run.id, name, directory)
        except ImportError:
            raise  # `open_store` reports the missing driver
        except Exception as error:  # the exception type depends on the artifact store's library
            artifact_uri = redact_credentials(run.client.get_run(run.id).info.artifact_uri)
            raise InputError(
                f"Artifacts cannot be stored in {artifact_uri}: {format_error_cause(error)} "
                "Check this machine's access to it, or use an experiment with another artifact location."
            ) from None


def _check_server_version(client: MlflowClient) -> None:
    try:
        client.get_logged_model(f"m-{uuid.uuid4().hex}")
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            raise InputError(
                f"Logging models requires an MLflow server of version {MIN_SERVER_VERSION} or later, but "
                f"{redact_credentials(mlflow.get_tracking_uri())} is not one. Upgrade it, or check MLFLOW_TRACKING_URI."
            ) from None
        if is_transient_error(error) or error.get_http_status_code() == 401:
            raise


def _probe_registry(client: MlflowClient, model_name: str) -> None:
    if is_registered(client, model_name):
        # Deleting a nonexistent tag requires the same permission as creating a version, and changes nothing.
        with suppress_error_codes(*NOT_FOUND_CODES):
            client.delete_registered_model_tag(model_name, _PROBE_KEY)
        return
    # Deleting a probe named `model_name` would also delete a version that a concurrent run has just registered.
    probe_name = f"{model_name}_{uuid.uuid4().hex[:8]}"
    with suppress_error_codes(*ALREADY_EXISTS_CODES):
        client.create_registered_model(probe_name, description=f"{_PROBE_KEY}: safe to delete")
    with suppress_error_codes(*NOT_FOUND_CODES):
        client.delete_registered_model(probe_name)
