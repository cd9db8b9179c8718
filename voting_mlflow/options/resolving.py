"""Validation of arguments and config files into one `CommandOptions`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from voting_mlflow.errors import InputError, build_unknown_name_error, format_one_line, quote_value
from voting_mlflow.options.options import OPTIONS, PYTHON_TYPES, CommandOptions, get_option_names
from voting_mlflow.options.value_types import TableSource
from voting_mlflow.uris import is_database_url, is_uri

_TEXT_TYPES = (str, str | None, tuple[str, ...], tuple[str, ...] | None, dict[str, str] | None)
_TEXT_OPTIONS = {name for name in OPTIONS if PYTHON_TYPES[name] in _TEXT_TYPES}


def resolve_options(command: str, arguments: Mapping[str, Any]) -> CommandOptions:
    """Return the validated options of `command`. An argument overrides the config file, which overrides the default."""
    values = _validate_options(arguments, get_option_names(command))
    if "config" in values:
        file_values = _select_options(command, read_config_file(Path(values["config"])))
        if "data" in values and "data" in file_values:  # these describe the table that the argument replaces
            file_values.pop("table_version", None)
            if not is_database_url(values["data"]):
                file_values.pop("query", None)
        values = file_values | values
    return CommandOptions(**values, explicit_names=frozenset(values))


def inherit_options(command: str, options: CommandOptions, stored_options: Mapping[str, Any]) -> CommandOptions:
    """Return `options` with its unset options taken from the `stored_options` of the run that it resumes.

    Setting either `time_budget` or `max_trials` discards the stored values of both.
    """
    limit_names = {"time_budget", "max_trials"}
    excluded_names = options.explicit_names | (limit_names if limit_names & options.explicit_names else set())
    values = _select_options(command, stored_options)
    return replace(options, **{name: value for name, value in values.items() if name not in excluded_names})


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the unvalidated options in a YAML file, with table paths resolved relative to that file."""
    from voting_mlflow.options.yaml_text import load_yaml

    try:
        content = load_yaml(path.expanduser().read_bytes(), text_keys=_TEXT_OPTIONS) or {}
    except (OSError, ValueError) as error:
        raise InputError(f"The config file {path} cannot be read: {format_one_line(error)}") from None
    if not isinstance(content, dict):
        raise InputError(f"The config file {path} must contain lines of the form `option: value`.")
    for name, option in OPTIONS.items():
        if (
            option.type is TableSource
            and isinstance(source := content.get(name), str)
            and not (is_uri(source) or is_database_url(source))
        ):
            content[name] = str(path.parent / Path(source).expanduser())
    return content


def _select_options(command: str, file_options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate all `file_options` and return those of `command`, since one file may serve several commands."""
    values = _validate_options(file_options, list(OPTIONS))
    return {name: values[name] for name in get_option_names(command) if name in values}


def _validate_options(options: Mapping[str, Any], allowed_names: list[str]) -> dict[str, Any]:
    """Return the validated values by option name. None and the empty string are treated as unset."""
    from pydantic import ValidationError

    values = {}
    for key, value in options.items():
        if (name := str(key).replace("-", "_")) not in allowed_names:
            raise build_unknown_name_error("option", name, allowed_names)
        try:
            if value is not None and not (isinstance(value, str) and not value):
                values[name] = _build_type_adapter(name).validate_python(value)
        except ValidationError as error:
            expected = error.errors()[0]["msg"].removeprefix("Input should be ")
            raise InputError(f"The option {name} must be {expected}, but it is {quote_value(value)}.") from None
    return values


@cache
def _build_type_adapter(name: str) -> Any:
    """Build schemas per option and on demand, since a command sets only a few of the options."""
    from pydantic import TypeAdapter

    return TypeAdapter(OPTIONS[name].type)  # type: ignore[arg-type]
