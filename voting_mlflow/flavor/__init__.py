"""The MLflow flavor: `save_model`, `log_model`, `load_model`, and the pyfunc that `mlflow models serve` runs."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voting_mlflow.flavor.loading import (
    DATA_DIRECTORY,
    FLAVOR_NAME,
    LINEAGE_FILE,
    extend_imported_packages,
    is_model_code_allowed,
    load_model,
    load_model_directory,
    open_model_directory,
    override_environment,
    read_default_params,
    read_mlmodel,
    suppress_mlflow_output,
)
from voting_mlflow.flavor.workarounds import repair_import_hook

if TYPE_CHECKING:
    from voting_mlflow.flavor.saving import log_model, save_model

__all__ = [
    "DATA_DIRECTORY",
    "FLAVOR_NAME",
    "LINEAGE_FILE",
    "is_model_code_allowed",
    "load_model",
    "load_model_directory",
    "log_model",
    "open_model_directory",
    "override_environment",
    "read_default_params",
    "read_mlmodel",
    "save_model",
    "suppress_mlflow_output",
]


def __getattr__(name: str) -> Any:
    """Import the saving functions lazily: they import MLflow, which takes longer than scoring a small file."""
    if name in ("log_model", "save_model"):
        return getattr(import_module(f"{__name__}.saving"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _load_pyfunc(data_path: str) -> Any:
    """Return the pyfunc model. Every saved model imports this function, so its name and module are permanent."""
    from voting_mlflow.flavor.pyfunc import PyfuncWrapper

    repair_import_hook()
    extend_imported_packages(Path(data_path).parents[1] / "code")
    return PyfuncWrapper.from_directory(Path(data_path))
