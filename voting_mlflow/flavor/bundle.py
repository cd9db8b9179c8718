"""The serving code that is bundled inside a saved model."""

import zipfile
from pathlib import Path

LOADER_MODULE = "voting_mlflow_loader"
SERVING_FILES = (f"{LOADER_MODULE}.py", "voting_mlflow.zip")
_SERVING_MODULES = ("__init__.py", "errors.py", "uris.py", "flavor/*.py", "runtime/**/*.py")
_LOADER = '''"""Serves this model with the installed voting_mlflow, or else with the copy beside this file."""

import sys
from importlib.util import find_spec
from pathlib import Path

if find_spec("voting_mlflow") is None:
    sys.path.append(str(Path(__file__).with_name("voting_mlflow.zip")))

from voting_mlflow.flavor import _load_pyfunc
'''


def write_serving_code(directory: Path) -> list[str]:
    """Write the loader module and an archive of the serving code to `directory`, and return their paths.

    The code is bundled because this package's name on a package index might belong to someone else. A single archive
    needs one upload, and MLflow cannot put it before the installed package on `sys.path`.
    """
    package_directory = Path(__file__).parents[1]
    loader_path, archive_path = (directory / name for name in SERVING_FILES)
    loader_path.write_text(_LOADER, encoding="utf-8")
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in sorted(path for pattern in _SERVING_MODULES for path in package_directory.glob(pattern)):
            archive.write(path, path.relative_to(package_directory.parent))
    return [str(loader_path), str(archive_path)]
