"""Runners for the example projects, and for the examples in the current or a released manual."""

import re
import runpy
import shlex
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from processes import ROOT, run_command, start_model_server
from samples import make_labeled_table

from voting_mlflow import cli

# A code block, with the file name that the preceding paragraph states as "Save ... as `NAME`:".
_BLOCK_PATTERN = re.compile(r"(?:as `([\w.]+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
_COMMAND_PATTERN = re.compile(r"^(?:voting-mlflow|mlflow|curl) (?:[^'\n]|'[^']*')*", re.MULTILINE)
_INFRASTRUCTURE_OPTIONS = {"--resume", "--scheduler"}  # these commands are only parsed; other tests run them


def run_project(name):
    """Copy the example projects to the working directory, and run the make target `name`."""
    shutil.copytree(ROOT / "projects", "projects", ignore=shutil.ignore_patterns("*.json", "*.png"))
    for name_to_link in ("MLproject", "conda.yaml", "voting_mlflow"):
        Path(name_to_link).symlink_to(ROOT / name_to_link)
    run_command("make", "-C", "projects", name)


def run_pages(root=ROOT):
    """Run the examples of the manual in `root` with short searches, and return the number of commands that ran."""
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    if is_released := root != ROOT:
        _write_released_tables()
    else:
        run_command(sys.executable, ROOT / "projects/example_tables.py", ".")
        pages.sort(key=lambda page: page.name != "tutorial.md")  # the guides use the tutorial's models
    # One process runs all pages, to import the libraries once. Like a user's script, it has no __main__ guard.
    Path("run_examples.py").write_text(
        f"import manual\nprint(manual.run_examples({[*map(str, pages)]}, is_released={is_released}))\n"
    )
    process = run_command(sys.executable, "run_examples.py")
    assert "Warning" not in process.stderr
    return int(process.stdout.split()[-1])


def run_examples(pages, is_released):
    """Run the Python blocks and commands of `pages` in order, and return the number of commands that ran."""
    command_count = 0
    with ExitStack() as servers:
        server_url = None
        for page in pages:
            print(f"Running the examples of {page}", file=sys.stderr)
            variables = {}
            for file_name, language, code in _BLOCK_PATTERN.findall(Path(page).read_text()):
                if file_name or language == "yaml":
                    Path(file_name or "churn.yaml").write_text(code)
                elif language == "python":
                    Path("example.py").write_text(_shorten_searches(code))
                    variables = runpy.run_path("example.py", variables, "__main__")
                for line in _COMMAND_PATTERN.findall(code.replace("\\\n", "")) if language == "sh" else ():
                    program, *arguments = shlex.split(line, comments=True)
                    if program == "voting-mlflow":
                        command_count += _run_cli(arguments, is_released)
                    elif is_released:
                        continue
                    elif arguments[:2] == ["models", "serve"]:
                        server_url = server_url or servers.enter_context(start_model_server(arguments[3])).url
                    elif program == "curl":
                        url = arguments[0].replace("127.0.0.1:5001", server_url)
                        assert '"predictions"' in run_command("curl", "--fail", url, *arguments[1:]).stdout
                    elif arguments[0] == "artifacts":
                        run_command(program, *arguments)
    return command_count


def _shorten_searches(code):
    return re.sub(r"time_budget=\d+", "max_trials=1" if "fold_column" in code else "max_trials=1, folds=2", code)


def _run_cli(arguments, is_released):
    """Return whether the command ran. The released manuals roll back a model that has no previous champion."""
    if _INFRASTRUCTURE_OPTIONS & set(arguments) or (is_released and "--rollback" in arguments):
        cli.parse_arguments(arguments)
        return False
    search_options = ["--max-trials=1", "--folds=2"] if arguments[0] in ("train", "tune") else []
    has_members = {"--members", "--config"} & set(arguments)
    if search_options and not has_members and not is_released:
        search_options.append("--members=linear,lightgbm")  # the Python examples use the default families
    assert cli.main(arguments + search_options) == 0, arguments
    return True


def _write_released_tables():
    for seed, name in enumerate(["churn.csv", "new.csv"]):
        table = make_labeled_table(seed=seed).rename(columns={"churn": "Churn"})
        table = table.assign(customer_id=range(300), gender=["Female", "Male"] * 150)
        table.to_csv(name, index=False)
    table.drop(columns="Churn").to_csv("unlabelled.csv", index=False)
    table[["customer_id", "Churn"]].to_csv("outcomes.csv", index=False)
