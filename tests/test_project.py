"""Import layering, consistency between project files, and the imports of `--help`."""

import ast
import re
import sys
import tomllib

import pytest
import yaml
from processes import ROOT, run_command

from tools.generate_reference import render_pages
from voting_mlflow.cli import COMMANDS
from voting_mlflow.options import get_option_names

LAYERS = [
    {"errors", "uris", "formatting", "importing"},
    {"runtime"},
    {"options", "resources", "export", "flavor"},
    *({package} for package in ("io", "data", "metrics", "features", "families")),
    {"execution", "ensemble"},
    {"search"},
    {"evaluation"},
    {"training", "report"},
    {"tracking", "estimators"},
    {"commands"},
    {"cli"},
    {"__init__", "__main__"},
]


def iterate_imports():
    for path in (ROOT / "voting_mlflow").rglob("*.py"):
        package = path.relative_to(ROOT / "voting_mlflow").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((package, (prefix + name.name).split(".")) for name in node.names)


def test_packages_import_only_lower_layers():
    layer_indices = {package: index for index, parts in enumerate(LAYERS) for package in parts}
    internal_imports = {
        (package, name[1])
        for package, name in iterate_imports()
        if name[0] == "voting_mlflow" and set(name[1:2]) & set(layer_indices)
    }
    assert [
        (package, imported_package)
        for package, imported_package in internal_imports
        if package != imported_package and layer_indices[imported_package] >= layer_indices[package]
    ] == []
    assert {imported_package for package, imported_package in internal_imports if package == "runtime"} == {
        "runtime",
        "errors",
    }


def test_only_tracking_and_flavor_import_mlflow():
    assert {package for package, name in iterate_imports() if name[0] == "mlflow"} == {"tracking", "flavor"}


def test_no_private_module_or_name_of_a_library_is_imported():
    assert [name for _, name in iterate_imports() if any(re.match("_[^_]", component) for component in name)] == []


def test_conda_lists_the_same_dependencies():
    conda = yaml.safe_load((ROOT / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    assert conda == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_entry_points_match_commands_and_options():
    entries = yaml.safe_load((ROOT / "MLproject").read_text())["entry_points"]
    assert set(entries) == set(COMMANDS) - {"train", "inspect", "lineage"} | {"main"}
    for name, entry in entries.items():
        assert set(entry["parameters"]) <= set(get_option_names("train" if name == "main" else name))


def test_generated_reference_pages_are_current():
    outdated_pages = [path.name for path, text in render_pages().items() if path.read_text(encoding="utf-8") != text]
    assert outdated_pages == [], "Run `make docs`."


def test_links_outside_the_site_have_existing_targets():
    """`make docs` checks the links of the pages in docs/."""
    for page in [*ROOT.glob("*.md"), *ROOT.glob("projects/*/README.md")]:
        for target, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("command", ["", "train"])
def test_help_imports_no_large_library(command):
    process = run_command(sys.executable, "-X", "importtime", "-m", "voting_mlflow", *command.split(), "--help")
    assert "Usage: voting-mlflow" in process.stdout
    assert not re.search(r"\b(numpy|pandas|mlflow|sklearn|pydantic|yaml)$", process.stderr, re.MULTILINE)


def test_serving_code_imports_no_option_or_terminal_library():
    libraries = {name[0] for package, name in iterate_imports() if package in ("runtime", "flavor", "errors")}
    assert libraries.isdisjoint({"pydantic", "pydantic_core", "click", "prettytable"})
