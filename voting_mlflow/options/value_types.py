"""The types of option values: Pydantic annotations that also accept the text form of the command line."""

import math
import os
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Annotated, Any, Literal, get_args

from voting_mlflow.errors import InputError, format_values


class Constraint:
    """`Annotated` metadata: `parse` converts a value, then Pydantic validates its type and `field_arguments`.

    `expected` completes the error message "The option NAME must be ...". Pydantic is imported on first validation,
    because `--help` and the worker processes need the declarations but not the 0.1 s import.
    """

    def __init__(self, expected: str, parse: Callable[[Any], Any], **field_arguments: Any) -> None:
        self.expected = expected
        self.parse = parse
        self.field_arguments = field_arguments

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> Any:
        from pydantic import Field, WrapValidator

        return handler.generate_schema(
            Annotated[source_type, Field(**self.field_arguments), WrapValidator(self._validate_value)]
        )

    def _validate_value(self, value: Any, validate: Callable[[Any], Any]) -> Any:
        from pydantic_core import PydanticCustomError

        try:
            return validate(self.parse(value))
        except (TypeError, ValueError, OverflowError) as error:
            yaml_hint = f"valid YAML, since it starts with a bracket ({error})" if isinstance(error, InputError) else ""
            raise PydanticCustomError("constraint", "{expected}", {"expected": yaml_hint or self.expected}) from None


def allow_only(*choices: str) -> Constraint:
    """Return the constraint for a string that is one of `choices`."""
    return Constraint(f"one of {format_values(choices)}", str, pattern=f"^({'|'.join(map(re.escape, choices))})$")


def _parse_text(value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise TypeError
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def _parse_table(value: Any) -> Any:
    is_table = any(hasattr(type(value), attribute) for attribute in ("columns", "__arrow_c_stream__"))
    return value if is_table else _parse_text(value)


def _parse_items(value: Any, *, is_text: bool = False) -> tuple[Any, ...]:
    """Return the items of a collection, of comma-separated text, or of an inline YAML list or mapping."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        from voting_mlflow.options.yaml_text import load_yaml

        value = load_yaml(value, is_text=is_text)
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    if isinstance(value, Mapping):
        return tuple(value.items())
    return (value,) if isinstance(value, Real) or not hasattr(value, "__iter__") else tuple(value)


def _parse_mapping(value: Any, *, is_text: bool = False) -> dict[str, Any]:
    pairs = [item.rsplit("=", 1) if isinstance(item, str) else item for item in _parse_items(value, is_text=is_text)]
    return {_parse_text(key).strip(): item.strip() if isinstance(item, str) else item for key, item in pairs}


def _parse_alias(value: Any) -> str:
    if re.fullmatch(r"latest|v\d+|previous_.*", alias := _parse_text(value), re.IGNORECASE):
        raise ValueError
    return alias


def _parse_tags(value: Any) -> dict[str, str]:
    """Return the tags. Invalid keys are rejected here, since the registry would reject them only after training."""
    pairs = (item.split("=", 1) if isinstance(item, str) else item for item in _parse_items(value, is_text=True))
    tags = {_parse_text(key).strip(): str(tag_value).strip() for key, tag_value in pairs}
    for key in tags:
        is_reserved = key in ("promotion", "promotion_replaced", "evaluation") or "voting_mlflow" in key
        if is_reserved or len(key) > 250 or not re.fullmatch(r"\w[\w. -]*(/\w[\w. -]*)*", key):
            raise ValueError
    return tags


def _parse_weights(value: Any) -> Any:
    if isinstance(value, str) and value in get_args(_WeightMethod):
        return value
    items = _parse_items(value)
    return _parse_mapping(items) if any(isinstance(item, tuple) or "=" in str(item) for item in items) else items


def _parse_bounds(value: Any) -> tuple[float, float]:
    """Return the lower and upper bound, where `none` is an infinite bound."""
    bounds = [str(bound).lower() for bound in _parse_items(value)]
    lower, upper = (
        default if bound == "none" else float(bound)
        for default, bound in zip((-math.inf, math.inf), bounds * 2 if bounds == ["none"] else bounds, strict=True)
    )
    if not lower < upper:
        raise ValueError
    return lower, upper


def _parse_input_schema(value: Any) -> str:
    """Return the name of the input schema. As in `save_model`, true is `any` and false is `none`."""
    return {"true": "any", "false": "none"}.get(str(value).lower(), str(value))


_WeightMethod = Literal["learned", "uniform", "score"]
_COLUMN_TYPE = allow_only("number", "category", "boolean", "date", "text", "ignored")

Text = Annotated[str, Constraint("text", _parse_text)]
Flag = Annotated[bool, Constraint("true or false", str)]
PositiveNumber = Annotated[float, Constraint("a number above 0", float, gt=0, allow_inf_nan=False)]
NonNegativeNumber = Annotated[float, Constraint("a number of at least 0", float, ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Constraint("a fraction between 0 and 1", float, gt=0, lt=1)]
HoldoutFraction = Annotated[float, Constraint("a fraction from 0 to 0.9", float, ge=0, le=0.9)]
Count = Annotated[int, Constraint("an integer of at least 1", float, ge=1)]
Version = Annotated[int, Constraint("an integer of at least 0", float, ge=0)]
FoldCount = Annotated[int, Constraint("an integer of at least 2", float, ge=2)]
JobCount = Annotated[int, Constraint("an integer other than 0", lambda value: float(value) or None)]
Seed = Annotated[int, Constraint("an integer from 0 to 4294967295", float, ge=0, lt=2**32)]
TableSource = Annotated[Any, Constraint("a path, a URI, or a pandas, Polars or Arrow table", _parse_table)]
TextOrCallable = Annotated[
    Any, Constraint("text or a callable", lambda value: value if callable(value) else _parse_text(value))
]
Transformer = Annotated[Any, Constraint("a transformer or its import path", lambda value: value)]
Items = Annotated[tuple[Any, ...], Constraint("a list", _parse_items)]
QuantileLevels = Annotated[
    tuple[Fraction, ...], Constraint("a list of fractions between 0 and 1, such as 0.1,0.9", _parse_items, min_length=1)
]
InputSchema = Annotated[
    str, Constraint("one of 'any', 'typed', 'none'", _parse_input_schema, pattern="^(any|typed|none)$")
]
Names = Annotated[tuple[Text, ...], Constraint("a list of names", lambda value: _parse_items(value, is_text=True))]
ModelName = Annotated[
    str,
    Constraint(
        "a name of up to 200 characters with none of / : @ % ? # \\",
        _parse_text,
        pattern=r"^\s*[^\s/:@%?#\\][^/:@%?#\\]*$",
        max_length=200,
    ),
]
Alias = Annotated[
    str,
    Constraint(
        "up to 200 letters, digits, _ and -, other than latest, v1, v2, ... and previous_NAME",
        _parse_alias,
        pattern=r"^[A-Za-z0-9_-]{1,200}$",
    ),
]
Tags = Annotated[
    dict[str, str],
    Constraint(
        "a list of KEY=VALUE, with keys of letters, digits, spaces and _ - . / other than promotion, "
        "promotion_replaced, evaluation and those that contain voting_mlflow",
        _parse_tags,
    ),
]
ColumnTypes = Annotated[
    dict[str, Annotated[str, _COLUMN_TYPE]],
    Constraint(f"a list of COLUMN=TYPE, where TYPE is {_COLUMN_TYPE.expected}", _parse_mapping),
]
Directions = Annotated[
    dict[str, Annotated[int, Constraint("-1, 0 or 1", float, ge=-1, le=1)]],
    Constraint("a list of COLUMN=1 or COLUMN=-1", _parse_mapping),
]
Weights = Annotated[
    _WeightMethod | tuple[NonNegativeNumber, ...] | dict[str, NonNegativeNumber],
    Constraint("'learned', 'uniform', 'score', or weights from 0 such as 2,1 or a=2,b=1", _parse_weights),
]
Bounds = Annotated[
    tuple[float, float], Constraint("a lower and an upper bound, such as 0,100 or 0,none, or none", _parse_bounds)
]
Costs = Annotated[
    dict[Literal["fn", "fp"], PositiveNumber],
    Constraint(
        "the costs of a false negative and a false positive, both above 0, such as fn=10,fp=1",
        _parse_mapping,
        min_length=2,
    ),
]
