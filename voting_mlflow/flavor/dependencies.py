"""The installed packages and the local modules that a model's custom members need."""

import ast
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from voting_mlflow.errors import InputError, format_values

_CONDITIONS_FALSE_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")
_SERVING_PACKAGES = ("mlflow-skinny", "numba", "numpy", "pandas", "pyarrow")
_get_distributions = cache(metadata.packages_distributions)
_get_version = cache(metadata.version)


@dataclass(frozen=True)
class Dependencies:
    """The pinned pip requirements and local source files that a saved model needs."""

    requirements: list[str]
    local_files: dict[str, Path]  # the user's modules, by their path relative to the import root

    def copy_local_files(self, directory: Path) -> list[Path]:
        """Copy the modules, and no other file of their packages, to `directory`. Return its top-level entries."""
        for relative_path, source in self.local_files.items():
            (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, directory / relative_path)
        return sorted(directory.glob("*"))


def find_dependencies(types: Collection[str]) -> Dependencies:
    """Return what is needed to import `types`, which are dotted names, by following local modules' imports."""
    required_modules = {name.rpartition(".")[0] for name in types}
    packages = {*_SERVING_PACKAGES, *(["scikit-learn"] if required_modules else [])}
    local_files: dict[str, Path] = {}
    pending = sorted(required_modules)
    visited = set()
    while pending:
        name = pending.pop()
        top_level = name.partition(".")[0]
        if name in visited or top_level in sys.stdlib_module_names or top_level in ("", "voting_mlflow"):
            continue
        visited.add(name)
        if _is_installed(top_level):
            packages.update(_get_distributions()[top_level])
            continue
        spec = _find_module(name)
        if spec and spec.has_location and spec.origin:
            file = Path(spec.origin)
            is_package = spec.submodule_search_locations is not None
            package = name if is_package else name.rpartition(".")[0]
            local_files[str(Path(*package.split("."), file.name))] = file
            if file.suffix == ".py":
                pending += _find_imports(ast.parse(file.read_bytes()), package)
        elif name in required_modules:
            type_names = sorted(type_name for type_name in types if type_name.rpartition(".")[0] == name)
            raise InputError(
                f"No other process could load this model, because {format_values(type_names)} is defined in the "
                "running script or notebook. Move the definition to a module, such as members.py, and import it."
            )
        pending.append(name.rpartition(".")[0])
    return Dependencies([f"{name}=={_get_version(name).partition('+')[0]}" for name in sorted(packages)], local_files)


def is_installation_path(path: str) -> bool:
    """Return whether `path` is inside a directory that a package installer writes to."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts) or any(Path(path).glob("*.dist-info"))


def _is_installed(top_level: str) -> bool:
    """Return whether `top_level` is a regular installation. An editable one may be on no package index."""
    if top_level not in _get_distributions() or not (spec := _find_module(top_level)):
        return False
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return any(is_installation_path(str(Path(location).parent)) for location in locations)


def _find_module(name: str) -> ModuleSpec | None:
    """Return the module's spec without importing it or its parents. The running script has none."""
    if name in ("__main__", "__mp_main__"):
        return None
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent_name, _, child_name = name.rpartition(".")
    if not parent_name:
        return find_spec(name)
    parent = _find_module(parent_name)
    if parent is None or parent.submodule_search_locations is None:
        return None
    return PathFinder.find_spec(child_name, list(parent.submodule_search_locations))


def _find_imports(node: ast.AST, package: str) -> Iterator[str]:
    """Yield the absolute name of everything that `node` may import, also inside functions."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            with suppress(ImportError):  # a relative import outside a package, which scripts guard with try
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
        case ast.If() if ast.unparse(node.test) in _CONDITIONS_FALSE_ON_IMPORT:
            children = [*node.orelse]
    for child in children:
        yield from _find_imports(child, package)
