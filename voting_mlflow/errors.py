"""The public exceptions, and helpers for messages that name the cause and the corrective action."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class InputError(ValueError):
    """A file, option or request is invalid."""


class ModelFormatError(InputError):
    """A saved model is corrupt, or was written in a newer format."""


class TrainingError(RuntimeError):
    """The input was valid, but the command could not complete."""


def format_values(values: Iterable[object], limit: int = 12) -> str:
    """Return the first `limit` values, quoted and comma-separated."""
    quoted_values = [quote_value(value) for value in values]
    return ", ".join(quoted_values[:limit]) + (
        f" and {len(quoted_values) - limit} more" if len(quoted_values) > limit else ""
    )


def quote_value(value: object) -> str:
    """Return the `repr` of `value`, truncated to 80 characters."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def format_one_line(error: object, limit: int = 400) -> str:
    """Return the message of `error` on one line of at most `limit` characters."""
    return " ".join(str(error).split())[:limit]


def build_unknown_name_error(noun: str, name: object, choices: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `choices`, with the closest match as a suggestion."""
    choices = list(choices)
    matches = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {quote_value(matches[0])}?" if matches else ""
    return InputError(f"There is no {noun} {quote_value(name)}.{hint} Choose from {format_values(choices, 16)}.")


def require_extra(module: str, extra: str) -> None:
    """Raise `InputError` with the install command if the optional dependency `module` is missing."""
    if find_spec(module) is None:
        raise InputError(
            f'{module} is not installed. Run pip install ".[{extra}]" in the voting_mlflow checkout, '
            f"or pip install {module}."
        )
