"""The `voting-mlflow` command line. It imports no large library before it has parsed its arguments."""

import io
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

import click

import voting_mlflow
from voting_mlflow.commands.signals import handle_first_signal, suppress_broken_pipe
from voting_mlflow.errors import InputError, TrainingError, format_one_line
from voting_mlflow.formatting import replace_non_finite
from voting_mlflow.importing import import_without_gc, pause_garbage_collection
from voting_mlflow.options.options import OPTIONS, PYTHON_TYPES, SEARCH_COMMANDS, get_option_names
from voting_mlflow.options.resolving import resolve_options
from voting_mlflow.report.terminal import print_result
from voting_mlflow.uris import has_credentials, is_uri, redact_credentials, redact_data_source

# For each command, the name of its function in `voting_mlflow` and its help.
COMMANDS = {
    "train": ("train", "Tune members, fit their vote, score it and register it."),
    "retrain": ("retrain_model", "Fit a version's members and weights to new rows, with no search."),
    "tune": ("tune", "Tune and log members only, for a later assemble."),
    "assemble": ("assemble", "Fit a vote over logged models, without refitting them."),
    "predict": ("predict", "Write predictions for a file."),
    "evaluate": ("evaluate", "Score a version on new rows and detect drift."),
    "promote": ("promote", "Move the alias champion if the version is better."),
    "export": ("export_model", "Write a model as one ONNX file."),
    "lineage": ("lineage", "Print the data, members and code of a version."),
    "inspect": ("inspect", "Show how a file is read, without training."),
}
_POSITIONAL_OPTIONS = ("model_uri", "data", "compare")
_MAX_LAUNCH_SECONDS = 4.0
_EXIT_SECONDS = 0.6  # Python takes this long to unload MLflow, which counts against time_budget
_SHELL_NAMES = ("bash", "sh", "cmd")


def get_positional_names(command: str) -> list[str]:
    """Return the options that `command` also accepts as positional arguments, in order."""
    return [name for name in _POSITIONAL_OPTIONS if name in get_option_names(command)]


class _Command(click.Command):
    """A subcommand generated from the option declarations. Invoking it returns its name and the options passed."""

    def __init__(self, name: str, help: str) -> None:
        self.positional_names = get_positional_names(name)
        parameters = [
            click.Argument(
                ["positional"], nargs=-1, metavar=" ".join(f"[{option.upper()}]" for option in self.positional_names)
            ),
            *(
                _build_option(option, OPTIONS[option].metadata["help"], PYTHON_TYPES[option] is bool)
                for option in get_option_names(name)
            ),
            _build_option("json", "print one JSON object on standard output", True, type=bool),
            click.Option(["--launched"], is_flag=True, hidden=True),
            *(
                [click.Option(["--no-header"], is_flag=True, help="the same as --header false")]
                if "header" in get_option_names(name)
                else []
            ),
        ]
        super().__init__(name, params=parameters, help=help)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Prevent `--refit data.csv` from consuming the file, and `--target --json` from consuming the option."""
        for index, (argument, next_argument) in enumerate(pairwise(args)):
            name = argument[2:].replace("-", "_") if argument.startswith("--") else ""
            if name == "json" or PYTHON_TYPES.get(name) is bool:
                args[index] += "" if re.fullmatch("true|false|yes|no|1|0", next_argument.lower()) else "=true"
            elif name in OPTIONS and re.match("--[a-z]|-h$", next_argument):
                ctx.fail(f"Option {argument!r} requires an argument.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> tuple[str, dict[str, Any]]:
        options = {name: value for name, value in ctx.params.items() if value is not None}
        values = options.pop("positional")
        unset_names = [name for name in self.positional_names if not options.get(name)]
        if len(values) > len(unset_names):
            ctx.fail(f"Got unexpected extra argument {values[len(unset_names)]!r}.")
        header = {"header": "false"} if options.pop("no_header", False) else {}
        return str(self.name), options | dict(zip(unset_names, values, strict=False)) | header


def _build_option(name: str, help: str, is_boolean: bool, **attributes: Any) -> click.Option:
    attributes |= {"is_flag": False, "flag_value": "true", "metavar": "[BOOL]"} if is_boolean else {"metavar": "VALUE"}
    return click.Option([f"--{name.replace('_', '-')}"], help=help, **attributes)


def parse_arguments(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the command's name and its unvalidated options. `--help` and `--version` print and raise `Exit`."""
    group = click.Group(
        commands=[_Command(name, help) for name, (_, help) in COMMANDS.items()],
        help=voting_mlflow.__doc__,
        no_args_is_help=False,
        context_settings={
            "help_option_names": ["-h", "--help"],
            # `mlflow run` passes a parameter that MLproject does not declare as --max_trials.
            "token_normalize_func": lambda token: token.replace("_", "-"),
        },
    )
    click.version_option(voting_mlflow.__version__, message="%(version)s")(group)
    try:
        # `Group.main` is not used, because it discards the message of a KeyboardInterrupt.
        return group.invoke(group.make_context("voting-mlflow", list(arguments)))
    except click.UsageError as error:
        command_path = error.ctx.command_path if error.ctx else "voting-mlflow"
        raise InputError(f"{error.format_message()} See {command_path} --help.") from None


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0 on success, 2 for invalid input and 1 for any other failure."""
    start_time = time.monotonic() - _EXIT_SECONDS
    # With MLflow's default, a request to an unreachable server is retried for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    if _has_address_space_limit():  # Arrow's default allocator would reserve 1 GB of it
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if isinstance(sys.stdout, io.TextIOWrapper):  # when redirected on Windows, it cannot encode every character
        sys.stdout.reconfigure(errors="backslashreplace")
    with suppress_broken_pipe(), handle_first_signal(_raise_interrupt), suppress(click.exceptions.Exit):
        try:
            _run_command_line(sys.argv[1:] if arguments is None else arguments, start_time)
        except KeyboardInterrupt as interrupt:
            print(f"Interrupted. {interrupt}", file=sys.stderr)
            return 1
        except Exception as error:
            is_store_error = type(error).__module__.startswith(("mlflow", "sqlalchemy"))
            if not (is_store_error or isinstance(error, InputError | TrainingError | OSError | MemoryError)):
                raise  # a bug, so the traceback is needed
            print(
                "error:", format_one_line(redact_credentials(str(error)), 4000) or type(error).__name__, file=sys.stderr
            )
            return 2 if isinstance(error, InputError) else 1
    return 0


def _has_address_space_limit() -> bool:
    if sys.platform != "linux":
        return False
    import resource

    return any(
        resource.getrlimit(name)[0] != resource.RLIM_INFINITY for name in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


def _raise_interrupt() -> NoReturn:
    """Unwind the stack on SIGTERM too, so that partial files are removed and runs are terminated."""
    raise KeyboardInterrupt


def _run_command_line(arguments: Sequence[str], start_time: float) -> None:
    if "--launched" in arguments:
        _reject_credentials(arguments)
    command, options = parse_arguments(arguments)
    import_without_gc("pydantic.type_adapter", "pydantic.fields")
    is_json = options.pop("json", False)
    launcher_seconds = _enter_launcher_directory() + _EXIT_SECONDS if options.pop("launched", False) else 0.0
    sys.path.append(str(Path.cwd()))  # for members and metrics that are specified by import path
    with redirect_stdout(sys.stderr):  # libraries print, and standard output is reserved for the result
        result = (
            _run_training(command, options, start_time - launcher_seconds, launcher_seconds)
            if command in (*SEARCH_COMMANDS, "retrain")
            else _call_function(command, options)
        )
    result = {
        key: value
        for key, value in (result if isinstance(result, dict) else asdict(result)).items()
        if key not in ("frame", "oof_predictions")
    }
    print_result(command, result, sys.stderr if is_json else sys.stdout)
    if is_json:
        print(json.dumps(replace_non_finite(result)))
    sys.stdout.flush()


def _call_function(command: str, options: dict[str, Any]) -> Any:
    if command == "predict":  # the function can return a DataFrame, but the command needs an output file
        (resolved_options := resolve_options(command, options)).require_options("model_uri", "data", "out")
        import_without_gc(
            *(["mlflow"] if is_uri(str(resolved_options.model_uri)) else []), "voting_mlflow.commands.predict"
        )
        from voting_mlflow.commands.predict import run_prediction

        return run_prediction(resolved_options)
    with pause_garbage_collection():
        function = getattr(voting_mlflow, COMMANDS[command][0])  # imports its module
    return function(**options | ({"verbose": False} if command == "assemble" else {}))


def _run_training(command: str, arguments: dict[str, Any], start_time: float, launcher_seconds: float) -> Any:
    from voting_mlflow.execution.pool import prestart_workers
    from voting_mlflow.resources import resolve_worker_count

    if not (options := resolve_options(command, arguments)).scheduler:
        # The workers import their libraries in parallel with this process.
        prestart_workers(resolve_worker_count(options.n_jobs), ["sklearn.base"])
    if command == "retrain":
        import_without_gc("voting_mlflow.commands.retrain")
        from voting_mlflow.commands.retrain import run_retraining

        return run_retraining(options, start_time)
    import_without_gc("voting_mlflow.commands.train")
    from voting_mlflow.commands.train import run_training
    from voting_mlflow.search.budget import Deadline
    from voting_mlflow.tracking.launcher import spawn_status_restorer

    deadline = Deadline(0, start_time, launcher_seconds=launcher_seconds)
    result = run_training(command, options, verbose=True, deadline=deadline)
    if launcher_seconds and deadline.is_interrupted:
        spawn_status_restorer(result.run_id)
    return result


def _reject_credentials(arguments: Sequence[str]) -> None:
    """Raise if an argument contains a credential, which `mlflow run` has already logged as an immutable parameter."""
    values = [re.sub(r"^--[\w-]+=", "", argument) for argument in arguments]
    if exposed_uris := [redact_data_source(value) for value in values if has_credentials(value)]:
        raise InputError(
            f"{exposed_uris[0]} contains a user name, password or query string, which `mlflow run` has already stored "
            f"as a parameter of the run {os.environ.get('MLFLOW_RUN_ID', '')}. Treat that credential as exposed: "
            "revoke it, delete the run, and run `mlflow gc`. Pass credentials in environment variables, "
            "such as PGPASSWORD, or put the URI in a file and pass -P config=FILE."
        )


def _enter_launcher_directory() -> float:
    """Change to the working directory of `mlflow run`, and return the seconds that it took to start this process.

    `mlflow run` starts an entry point in the project directory. Its `path` parameters would also resolve relative
    paths, but they leave the run RUNNING permanently if a file is missing.
    """
    import psutil

    with suppress(psutil.Error, OSError, StopIteration):
        process = psutil.Process()
        launcher = next(parent for parent in process.parents() if Path(parent.name()).stem not in _SHELL_NAMES)
        os.chdir(launcher.cwd())
        # A longer delay means that the launcher built an environment or is a long-running program.
        return min(process.create_time() - launcher.create_time(), _MAX_LAUNCH_SECONDS)
    return 0.0
