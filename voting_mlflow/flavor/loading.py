"""Locating, downloading and loading saved models. A local directory loads without importing MLflow."""

import atexit
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from voting_mlflow.errors import InputError, ModelFormatError, format_one_line
from voting_mlflow.flavor.bundle import SERVING_FILES
from voting_mlflow.flavor.workarounds import repair_import_hook
from voting_mlflow.runtime import serialization
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.uris import get_sqlite_path, is_http_url, redact_credentials

FLAVOR_NAME = "voting_mlflow"
DATA_DIRECTORY = "data/ensemble"
LINEAGE_FILE = "lineage.json"
_MLMODEL_PARSE_ERRORS = (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError)


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Ensemble:
    """Load a model without MLflow's signature checks.

    Parameters
    ----------
    model_uri : str or path-like
        A directory, or any MLflow model URI, such as ``models:/churn@champion``.
    dst_path : str, optional
        The directory in which to keep the download.

    Returns
    -------
    Ensemble
        The model, with ``predict(rows, output=...)`` and ``predict_proba(rows)``.
    """
    with open_model_directory(model_uri, dst_path) as model_directory:
        return load_model_directory(model_directory)


@contextmanager
def open_model_directory(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Iterator[Path]:
    """Yield a local directory with a valid MLmodel file, downloading `model_uri` if necessary."""
    uri = os.fspath(model_uri)
    with ExitStack() as cleanup:
        temporary_directory = cleanup.enter_context(tempfile.TemporaryDirectory())
        model_directory = Path(uri) if Path(uri).is_dir() else _download_model(uri, dst_path or temporary_directory)
        if not (model_directory / "MLmodel").is_file():
            raise InputError(f"{redact_credentials(uri)} is not an MLflow model: it has no MLmodel file.")
        read_mlmodel(model_directory)
        if has_local_modules(model_directory):  # once imported, their files are needed to save or assemble the model
            atexit.register(cleanup.pop_all().close)
        with suppress_mlflow_output():
            yield model_directory


def read_mlmodel(model_directory: Path) -> dict[str, Any]:
    """Return the parsed MLmodel file, or raise `ModelFormatError`."""
    with suppress(*_MLMODEL_PARSE_ERRORS):
        mlmodel = yaml.safe_load((model_directory / "MLmodel").read_bytes())
        if mlmodel["flavors"] and all(isinstance(flavor, dict) for flavor in dict(mlmodel["flavors"]).values()):
            return mlmodel
    raise _build_corrupt_mlmodel_error()


def load_model_directory(model_directory: Path) -> Ensemble:
    """Return the ensemble in `model_directory`, and make its local modules importable if model code is allowed."""
    flavors = read_mlmodel(model_directory)["flavors"]
    if FLAVOR_NAME not in flavors and flavors.get("python_function", {}).get("data") != DATA_DIRECTORY:
        raise InputError(f"This model was not saved by voting_mlflow; its flavors are {', '.join(flavors)}.")
    if not isinstance(version := flavors.get(FLAVOR_NAME, {}).get("format_version"), int):
        raise _build_corrupt_mlmodel_error()
    serialization.validate_format_version(version)
    repair_import_hook()
    if is_model_code_allowed() and has_local_modules(model_directory):
        code_directory = model_directory.resolve() / "code"
        if str(code_directory) not in sys.path:
            sys.path.append(str(code_directory))  # it stays there, since a member may import while it predicts
        extend_imported_packages(code_directory)
    return serialization.load_ensemble(model_directory / DATA_DIRECTORY, is_model_code_allowed())


def has_local_modules(model_directory: Path) -> bool:
    """Return whether the model bundles user modules in addition to the serving code."""
    return any(path.name not in (*SERVING_FILES, "__pycache__") for path in model_directory.glob("code/*"))


def extend_imported_packages(code_directory: Path) -> None:
    """Add `code_directory` to the search path of imported packages: each model bundles only some modules."""
    for directory in {path.parent for path in code_directory.glob("*/**/*.py")}:
        package = sys.modules.get(".".join(directory.relative_to(code_directory).parts))
        if package is not None and hasattr(package, "__path__") and str(directory) not in package.__path__:
            package.__path__ = [*package.__path__, str(directory)]


def read_default_params(model_directory: Path) -> dict[str, Any]:
    """Return the default of each parameter in the model's signature, which always has `output`."""
    try:
        params = json.loads(read_mlmodel(model_directory)["signature"]["params"])
        defaults = {param["name"]: param["default"] for param in params}
        return {"output": defaults["output"], **defaults}
    except _MLMODEL_PARSE_ERRORS:
        raise _build_corrupt_mlmodel_error() from None


def validate_model_uri(uri: str) -> None:
    """Raise `InputError` for a model name without a version, or a SQLite store that does not exist.

    MLflow would raise an unclear error for the first, and create an empty store for the second.
    """
    if re.fullmatch(r"(models:/(?!m-))?[\w -]+", uri) and not Path(uri).exists():
        name = uri.removeprefix("models:/")
        raise InputError(
            f"The model {uri} was not found. Pass a directory, or a version such as models:/{name}/1 or "
            f"models:/{name}@champion."
        )
    if uri.startswith(("models:/", "runs:/")):
        import mlflow

        tracking_uri = mlflow.get_tracking_uri()
        if (path := get_sqlite_path(tracking_uri)) and mlflow.get_registry_uri() == tracking_uri and not path.exists():
            raise InputError(
                f"The model {redact_credentials(uri)} was not found: there is no store {path.absolute()}. "
                "Run the command in the directory where the model was trained, or set MLFLOW_TRACKING_URI."
            )


def is_model_code_allowed() -> bool:
    """Return the value of MLFLOW_ALLOW_MODEL_CODE_EXECUTION, which defaults to true.

    It is read from the environment to avoid importing MLflow, whose older versions do not define it.
    """
    return os.environ.get("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "true").lower() in ("true", "1")


@contextmanager
def suppress_mlflow_output() -> Iterator[None]:
    """Suppress MLflow's informational logs, progress bars and printed URLs inside the context."""
    # mlflow.utils.environment logs a harmless warning for every model if pip is not installed, as under uv.
    with (
        ExitStack() as cleanup,
        override_environment(
            MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT="true", MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR="false"
        ),
    ):
        for name, min_level in {"mlflow": logging.WARNING, "mlflow.utils.environment": logging.ERROR}.items():
            logger = logging.getLogger(name)
            cleanup.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.level, min_level))
        yield


@contextmanager
def override_environment(**values: str) -> Iterator[None]:
    """Set environment variables inside the context. MLflow reads some settings only from the environment."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _download_model(uri: str, destination: str) -> Path:
    if is_http_url(uri):
        raise InputError(f"{redact_credentials(uri)} is an HTTP URL, not an MLflow model URI. Download it first.")
    validate_model_uri(uri)
    import mlflow.artifacts
    from mlflow.exceptions import MlflowException

    try:
        with suppress_mlflow_output():
            return Path(mlflow.artifacts.download_artifacts(uri, dst_path=destination))
    except (MlflowException, FileNotFoundError, ImportError, ValueError) as error:
        # A server outage is not an input error, and MLflow identifies it only in the message.
        if "API request" in str(error) and not re.search(r"\b404\b", str(error)):
            raise
        reason = format_one_line(redact_credentials(str(error)))
        raise InputError(
            f"The model {redact_credentials(uri)} was not found ({reason}). Check the URI and MLFLOW_TRACKING_URI."
        ) from None


def _build_corrupt_mlmodel_error() -> ModelFormatError:
    return ModelFormatError("The saved model is corrupt (invalid MLmodel file). Copy it again from its source.")
