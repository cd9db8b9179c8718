"""Function signatures and numpydoc `Parameters` sections, generated from the option declarations."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from voting_mlflow.options.options import OPTIONS, PYTHON_TYPES, get_option_names

_PARAMETER_HELP = {name: option.metadata["help"] for name, option in OPTIONS.items()} | {
    "cv": "the folds: their number, a scikit-learn splitter, or a list of (train, test) row indices",
    "verbose": "print progress and results",
    "random_state": OPTIONS["seed"].metadata["help"],
}


def document_options[Function: Callable[..., Any]](command: str) -> Callable[[Function], Function]:
    """Return a decorator that lists the options of `command` in a function's signature and docstring."""

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [
            parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ] + [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=OPTIONS[name].default, annotation=PYTHON_TYPES[name]
            )
            for name in get_option_names(command)
            if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return document_parameters(function)

    return decorate_function


def document_parameters[Function: Callable[..., Any]](function: Function) -> Function:
    """Add a `Parameters` section to the docstring of a function or an estimator class, and return it."""
    summary, *sections = re.split(r"\n\n(?=[\w ]+\n-{3,}\n)", inspect.getdoc(function) or "")
    entries = map(_format_parameter, inspect.signature(function).parameters.values())
    function.__doc__ = "\n\n".join([summary, "\n".join(["Parameters", "----------", *entries]), *sections])
    return function


def _format_parameter(parameter: inspect.Parameter) -> str:
    type_name = inspect.formatannotation(parameter.annotation).removesuffix(" | None").replace("Any", "object")
    default = "optional" if parameter.default in (None, ()) else f"default={parameter.default!r}"
    return f"{parameter.name} : {type_name}, {default}\n    {_PARAMETER_HELP[parameter.name]}"
