"""Workarounds that depend on MLflow's internals, for which it has no public interface.

tests/flavor/test_workarounds.py checks each assumption against the installed MLflow. This module does not import
MLflow.
"""

import inspect
import io
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from pandas import DataFrame
from pandas.io.common import get_handle

from voting_mlflow.errors import InputError

_SCORING_SERVER_MODULE = "mlflow.pyfunc.scoring_server"
_VALIDATOR_PARAMETER_NAMES = ("data", "params", "input_schema", "params_schema", "flavor")


def repair_import_hook() -> None:
    """Add the loader protocol that Python 3.15 requires to MLflow's import hook.

    In MLflow 3.19 it has only `load_module`, so after `mlflow.autolog()` the first import of any library that MLflow
    supports, such as scikit-learn or XGBoost, fails.
    """
    hooks: Any = sys.modules.get("mlflow.utils.import_hooks")
    loader_class = getattr(hooks, "_ImportHookChainedLoader", None)
    if loader_class is None or hasattr(loader_class, "exec_module"):
        return

    def exec_module(self: Any, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        hooks.notify_module_loaded(module)

    loader_class.create_module = lambda self, spec: self.loader.create_module(spec)
    loader_class.exec_module = exec_module


def skip_value_enforcement(loader_module: str) -> None:
    """Make MLflow pass input that has every required column unchanged to the models of `loader_module`.

    These models validate each value themselves. MLflow's check takes ten times as long as the prediction for untyped
    columns, and rejects int64 for a `double` column and `category` for a `string` column. Other models and other input
    are checked as before. Without the patched function, only speed and those dtypes are lost.
    """
    pyfunc: Any = sys.modules.get("mlflow.pyfunc")
    validate = getattr(pyfunc, "_validate_prediction_input", None)
    if validate is None or tuple(inspect.signature(validate).parameters) != _VALIDATOR_PARAMETER_NAMES:
        return
    if validate.__module__ == __name__:  # already patched
        return

    def validate_input(data: Any, params: Any, input_schema: Any, params_schema: Any, flavor: Any = None) -> Any:
        if flavor == loader_module and input_schema is not None:
            record = data[0] if isinstance(data, list) and data else data
            if isinstance(record, DataFrame | Mapping) and all(
                name in record for name in input_schema.required_input_names()
            ):
                input_schema = None
        return validate(data, params, input_schema, params_schema, flavor)

    pyfunc._validate_prediction_input = validate_input


def buffer_piped_csv() -> None:
    """Buffer standard input if `mlflow models predict`, which loads the model first, will parse it as CSV."""
    server_locals = _find_server_call()[0]
    if server_locals.get("content_type") == "csv" and server_locals.get("input_path", "") is None:
        sys.stdin = sys.stdin if isinstance(sys.stdin, io.StringIO) else io.StringIO(sys.stdin.read(), newline="")


def find_csv_request() -> tuple[str | None, bool]:
    """Return the text of the CSV request that MLflow is scoring, or None, and whether user code wraps this model.

    MLflow parses a CSV with pandas' type inference: `1.234` is always a decimal, `4.10` becomes 4.1, the first field
    of a long row becomes the index, and a short row is padded. The DataFrame does not reveal this, and a signature
    cannot prevent it without rejecting or altering numbers in the other request formats. MLflow has no hook for the
    request body, so it is read from the scoring server's stack frame.
    """
    server_locals, is_wrapped = _find_server_call()
    if isinstance(body := server_locals.get("csv_input"), io.StringIO):
        return body.getvalue(), is_wrapped
    if server_locals.get("content_type") != "csv":
        return None, is_wrapped
    path = server_locals.get("input_path")
    if path is None and isinstance(sys.stdin, io.StringIO):
        return sys.stdin.getvalue(), is_wrapped
    if path is None or Path(path).is_fifo():
        raise InputError("Cannot read the CSV a second time, because it is a pipe. Pass a file with --input-path.")
    with get_handle(path, "r", encoding="utf-8", compression="infer") as handles:  # as `pandas.read_csv` opens it
        return handles.handle.read(), is_wrapped


def _find_server_call() -> tuple[dict[str, Any], bool]:
    """Return the local variables of the scoring server's frame, and whether a frame of user code lies below it."""
    frame: FrameType | None = inspect.currentframe()
    is_wrapped = False
    while frame:
        module_name = frame.f_globals.get("__name__", "")
        if module_name == _SCORING_SERVER_MODULE:
            return frame.f_locals, is_wrapped
        is_wrapped = is_wrapped or not module_name.startswith(("mlflow.", f"{__package__}."))
        frame = frame.f_back
    return {}, False
