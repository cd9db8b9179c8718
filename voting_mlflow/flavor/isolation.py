"""Loading a model's local modules in a new process, which cannot import from the user's directories."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from voting_mlflow.errors import InputError
from voting_mlflow.flavor.dependencies import find_dependencies, is_installation_path
from voting_mlflow.flavor.loading import load_model_directory

# This package is imported by its location, since its parent directory may contain the user's modules too.
_BOOTSTRAP = """
import importlib.util, pathlib, pickle, sys
sys.path += [path for path in sys.argv[2:] if path not in sys.path]
spec = importlib.util.spec_from_file_location("voting_mlflow", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
function, arguments = pickle.loads(pathlib.Path("call.pickle").read_bytes())
pathlib.Path("result.pickle").write_bytes(pickle.dumps(function(*arguments)))
"""


def predict_in_new_process(model_directory: Path, rows: Any, output: str) -> Any:
    """Return the saved model's predictions, or raise `InputError` if it works in this process only."""
    return _call_in_new_process(_load_and_predict, model_directory.resolve(), rows, output)


def require_importable(types: set[str]) -> None:
    """Raise `InputError` unless a new process can import `types` from the files that a saved model would contain."""
    dependencies = find_dependencies(types)
    if dependencies.local_files:
        with tempfile.TemporaryDirectory() as code_directory:
            local_names = {path.name.partition(".")[0] for path in dependencies.copy_local_files(Path(code_directory))}
            modules = {name.rpartition(".")[0] for name in types if name.partition(".")[0] in local_names}
            _call_in_new_process(_import_modules, code_directory, sorted(modules))


def _load_and_predict(model_directory: Path, rows: Any, output: str) -> Any:
    return load_model_directory(model_directory).predict(rows, output)


def _import_modules(code_directory: str, modules: Iterable[str]) -> None:
    sys.path.append(code_directory)
    for module in modules:
        import_module(module)


def _call_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    package_file = Path(__file__).parents[1] / "__init__.py"
    library_paths = [str(path) for path in sys.path if is_installation_path(str(path))]
    with tempfile.TemporaryDirectory() as working_directory:
        Path(working_directory, "call.pickle").write_bytes(pickle.dumps((function, arguments)))
        process = subprocess.run(
            [sys.executable, "-I", "-B", "-c", _BOOTSTRAP, str(package_file), *library_paths],
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if process.returncode == 0:
            return pickle.loads(Path(working_directory, "result.pickle").read_bytes())
    cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
    raise InputError(
        f"A custom member fails in a new process ({cause}). A saved model contains only the Python modules that "
        "import statements name. Import each module by a statement and pass any file's content as a parameter, or "
        "install the code as a package."
    )
