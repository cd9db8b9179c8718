"""Access the tracking store: a client with retries, its error codes, artifact downloads and URLs of its UI."""

import os
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlencode, urlsplit

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException, RestException
from mlflow.utils.databricks_utils import get_databricks_host_creds, get_workspace_id, get_workspace_url
from mlflow.utils.uri import is_databricks_unity_catalog_uri, is_databricks_uri
from mlflow.utils.workspace_context import get_request_workspace
from requests import HTTPError

from voting_mlflow.errors import InputError, format_one_line
from voting_mlflow.flavor import override_environment, suppress_mlflow_output
from voting_mlflow.tracking.workarounds import report_retries
from voting_mlflow.uris import get_sqlite_path, redact_credentials

TrackingClient = MlflowClient  # for annotations in packages that do not import MLflow

# The code for one condition differs by store. The SQL store reports an unset alias as an invalid parameter.
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND", "INVALID_PARAMETER_VALUE")
ALREADY_EXISTS_CODES = ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")
PERMISSION_DENIED_CODES = ("PERMISSION_DENIED",)
RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0)
_RETRY_TIMEOUT_SECONDS = 30  # MLflow has already retried a call that took longer
_LOCAL_UI_URL = "http://127.0.0.1:5000"
# The packages to install, by the module that MLflow or SQLAlchemy fails to import.
_DRIVER_PACKAGES = {
    "psycopg2": "psycopg2-binary",
    "psycopg": '"psycopg[binary]"',
    "MySQLdb": "mysqlclient",
    "boto3": "boto3",
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-storage-file-datalake azure-identity",
    "paramiko": "paramiko pysftp",
    "pysftp": "paramiko pysftp",
}


@contextmanager
def open_store() -> Iterator[MlflowClient]:
    """Yield a `RetryingClient`. In the block, a missing driver or denied access raises InputError."""
    uri = mlflow.get_tracking_uri()
    with (
        suppress_mlflow_output(),
        report_retries(redact_credentials(uri)),
        _suspend_active_model(),
        _translate_setup_errors(),
    ):
        _create_sqlite_atomically(uri)
        try:
            client = MlflowClient()
        except ImportError as error:
            raise _build_driver_error(error) from None
        except MlflowException as error:
            raise InputError(
                f"The store {redact_credentials(uri)} cannot be opened: {format_error_cause(error)} "
                "Check MLFLOW_TRACKING_URI."
            ) from None
        yield cast(MlflowClient, RetryingClient(client))


@contextmanager
def _suspend_active_model() -> Iterator[None]:
    """Clear the active model, to which MLflow links every metric without a model id. Loading a model can set it."""
    previous_model_id = mlflow.get_active_model_id()
    mlflow.clear_active_model()
    try:
        yield
    finally:
        mlflow.clear_active_model()
        if previous_model_id:
            with suppress(MlflowException):  # the model may be in another store
                mlflow.set_active_model(model_id=previous_model_id)


@contextmanager
def _translate_setup_errors() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in _DRIVER_PACKAGES:
            raise
        raise _build_driver_error(error) from None
    except MlflowException as error:
        if error.get_http_status_code() not in (401, 403):
            raise
        raise InputError(
            f"The MLflow server denied access: {format_error_cause(error)} Check MLFLOW_TRACKING_USERNAME and its "
            "password or token, or ask the owner of the model or experiment for permission."
        ) from None


def _build_driver_error(error: ImportError) -> InputError:
    module = (error.name or "").partition(".")[0]
    package = _DRIVER_PACKAGES.get(module, module)
    hint = f"Run pip install {package}." if package else f"Install it: {format_error_cause(error)}"
    return InputError(
        f"This MLflow store requires a driver that is not installed. {hint} For an environment that `mlflow run` "
        "builds, add it to the pip list in conda.yaml."
    )


def _create_sqlite_atomically(uri: str) -> None:
    """Create a missing SQLite store under a temporary name, and hard-link it to its path.

    MLflow's schema migrations corrupt the database if they are interrupted or run concurrently.
    """
    if (path := get_sqlite_path(uri)) is None or "?" in uri or path.exists():
        return
    suffix = f".{uuid.uuid4().hex}.new"
    try:
        with override_environment(MLFLOW_SQLALCHEMYSTORE_POOLCLASS="NullPool"):  # Windows cannot delete an open file
            MlflowClient(uri + suffix).search_experiments(max_results=1)
        with suppress(OSError):  # another process created it, or hard links are unsupported and MLflow will create it
            os.link(f"{path}{suffix}", path)
    finally:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def is_local_store(uri: str) -> bool:
    """Return whether this process opens the database or directory at `uri` itself, without a server."""
    scheme = urlsplit(uri).scheme.partition("+")[0]
    is_directory = len(scheme) < 2 and not uri.startswith("databricks")  # a one-letter scheme is a Windows drive
    return is_directory or scheme in ("file", "sqlite", "postgresql", "mysql", "mssql")


class RetryingClient:
    """A proxy of `MlflowClient` that retries transient errors. MLflow does not retry non-idempotent writes."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._client, name)
        return (lambda *args, **kwargs: _retry_call(partial(value, *args, **kwargs))) if callable(value) else value

    def create_run(self, experiment_id: str, *, tags: dict[str, str], run_name: str) -> Any:
        start_time_ms = int(1000 * time.time())

        def find_run() -> Any:
            runs = self._client.search_runs([experiment_id], f"attributes.start_time = {start_time_ms}")
            return next((run for run in runs if run.info.run_name == run_name), None)

        return _retry_call(partial(self._client.create_run, experiment_id, start_time_ms, tags, run_name), find_run)

    def log_inputs(self, *args: Any, **kwargs: Any) -> None:
        call = partial(self._client.log_inputs, *args, **kwargs)
        with suppress_error_codes("BAD_REQUEST"):  # the database rejects one of two concurrent inserts of a dataset
            return _retry_call(call)
        return _retry_call(call)

    def create_logged_model(
        self, experiment_id: str, name: str, source_run_id: str | None = None, **kwargs: Any
    ) -> Any:
        def find_model() -> Any:
            models = self._client.search_logged_models([experiment_id], f"name = '{name}'", max_results=50)
            pending_models = (model for model in models if model.status == "PENDING")
            return next((model for model in pending_models if model.source_run_id == source_run_id), None)

        call = partial(self._client.create_logged_model, experiment_id, name, source_run_id, **kwargs)
        return _retry_call(call, find_model)


def _retry_call[T](call: Callable[[], T], find_result: Callable[[], T | None] = lambda: None) -> T:
    """Return `call()`. Before a retry, `find_result` looks up a write that succeeded despite an error response."""
    deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
    attempt = call
    for delay_seconds in RETRY_DELAYS_SECONDS:
        try:
            return attempt()
        except (MlflowException, HTTPError) as error:
            if not is_transient_error(error) or time.monotonic() > deadline:
                raise
        time.sleep(delay_seconds)
        attempt = lambda: find_result() or call()  # noqa: E731
    return attempt()


def is_transient_error(error: Exception) -> bool:
    """Return whether `error` is a server error, after which a retry may succeed."""
    if isinstance(error, HTTPError):  # from an artifact store
        return error.response is None or error.response.status_code >= 500
    if isinstance(error.__context__, RestException):  # MLflow drops the error code when it adds a hint
        error = error.__context__
    return isinstance(error, MlflowException) and error.get_http_status_code() >= 500


@contextmanager
def suppress_error_codes(*codes: str) -> Iterator[None]:
    """Suppress an MlflowException whose error code is in `codes`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


def format_error_cause(error: Exception) -> str:
    """Return the message of `error` on one line, without credentials or the HTML body of a server's response."""
    return format_one_line(redact_credentials(str(error).partition(" Response body: ")[0])).rstrip(".") + "."


@contextmanager
def open_local_copy(artifact_uri: str) -> Iterator[str]:
    """Download `artifact_uri` to a temporary directory, and yield its local path."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            path = mlflow.artifacts.download_artifacts(artifact_uri, dst_path=directory)
        except (MlflowException, OSError, ImportError) as error:
            cause = format_one_line(redact_credentials(str(error)))
            raise InputError(f"{redact_credentials(artifact_uri)} could not be fetched: {cause}") from None
        yield path


@contextmanager
def open_run_artifact(client: MlflowClient, run_id: str | None, name: str) -> Iterator[Path | None]:
    """Yield the path of a temporary copy of the run's artifact `name`, or None if it does not exist."""
    with tempfile.TemporaryDirectory() as directory:
        parent = str(Path(name).parent) if "/" in name else None
        exists = run_id and any(artifact.path == name for artifact in client.list_artifacts(run_id, parent))
        yield Path(client.download_artifacts(run_id, name, directory)) if run_id and exists else None


def build_run_path(experiment_id: str, run_id: str, artifact: str | None = None) -> str:
    """Return the relative URL of a run or its `artifact`, which works in a description on any host."""
    return _build_page_path(f"experiments/{experiment_id}/runs/{run_id}{f'/artifacts/{artifact}' if artifact else ''}")


def build_version_path(name: str, version: str) -> str:
    """Return the relative URL of a version of the registered model `name`."""
    if is_databricks_unity_catalog_uri(mlflow.get_registry_uri()):
        path = "/".join(quote(component, safe="") for component in name.split("."))
        return f"/explore/data/models/{path}/version/{version}{_build_databricks_query()}"
    return _build_page_path(f"models/{quote(name, safe='')}/versions/{version}")


def build_run_links(experiment_id: str, run_id: str) -> dict[str, str]:
    """Return the absolute URLs `run` and `members`.

    `members` opens the leaderboard artifact, since a URL cannot select the score columns of MLflow's runs table.
    """
    members_path = build_run_path(experiment_id, run_id, "tables/leaderboard.json")
    return _to_absolute_urls(mlflow.get_tracking_uri(), run=build_run_path(experiment_id, run_id), members=members_path)


def build_version_links(experiment_id: str, run_id: str, name: str, version: str) -> dict[str, str]:
    """Return the absolute URLs `report` and `version`."""
    links = _to_absolute_urls(mlflow.get_tracking_uri(), report=build_run_path(experiment_id, run_id, "report.html"))
    return links | _to_absolute_urls(mlflow.get_registry_uri(), version=build_version_path(name, version))


def build_ui_command() -> str | None:
    """Return the shell command that serves the links of a local store, or None if the store is a server."""
    uri = mlflow.get_tracking_uri()
    return (
        f"mlflow ui --host 127.0.0.1 --backend-store-uri {shlex.quote(redact_credentials(uri))}"
        if is_local_store(uri)
        else None
    )


def _build_page_path(path: str) -> str:
    if is_databricks_uri(mlflow.get_tracking_uri()):
        return f"/ml/{path}{_build_databricks_query()}"
    workspace = get_request_workspace()
    query = {} if workspace in (None, "default") else {"workspace": str(workspace)}
    # Without `workflowType`, the UI opens its GenAI view.
    return f"#/{path}?{urlencode(query | {'workflowType': 'machine_learning'}, quote_via=quote)}"


def _build_databricks_query() -> str:
    workspace_id = get_workspace_id()
    return "" if workspace_id in (None, "0") else f"?{urlencode({'o': workspace_id})}"


def _to_absolute_urls(store_uri: str, **paths: str) -> dict[str, str]:
    """Return `paths` as absolute URLs, or {} for a managed service whose UI address `store_uri` does not determine."""
    if is_databricks_uri(store_uri) or is_databricks_unity_catalog_uri(store_uri):
        host = get_workspace_url() or get_databricks_host_creds(store_uri).host
    elif store_uri.startswith("http") or is_local_store(store_uri):
        host = _LOCAL_UI_URL if is_local_store(store_uri) else redact_credentials(store_uri)
    else:
        return {}
    return {name: f"{host.rstrip('/')}/{path.lstrip('/')}" for name, path in paths.items()}
