"""Parsing of the `members` and `weights` options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from inspect import isfunction
from typing import Any

import pandas as pd
from optuna.distributions import BaseDistribution

from voting_mlflow.errors import InputError, build_unknown_name_error, format_values, quote_value, require_extra
from voting_mlflow.families import FAMILIES
from voting_mlflow.metrics.resolution import import_object
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME

_MEMBER_KEYS = ("name", "family", "estimator", "params", "space")


@dataclass(frozen=True)
class MemberSpec:
    """One entry of `members`: a built-in family or a user's estimator, with the user's search space."""

    name: str
    family: str | None  # a key of `FAMILIES`, or None if `estimator` is set
    estimator: Any = None
    space: Mapping[str, Any] | Callable[[Any], dict[str, Any]] = field(default_factory=dict)

    @property
    def libraries(self) -> tuple[str, ...]:
        """The modules that a worker imports before it fits this member."""
        return FAMILIES[self.family].libraries if self.family else ("sklearn.base",)

    @property
    def stored_objects(self) -> list[Any]:
        """The estimator and the values in its search space, any of which a saved model may contain."""
        entries = self.space.values() if isinstance(self.space, Mapping) else ()
        values = [getattr(entry, "choices", entry) for entry in entries]
        return [self.estimator, *(value for value in values if not isinstance(value, BaseDistribution | range))]


def resolve_active_members(options: CommandOptions) -> list[MemberSpec]:
    """Return the members to tune, excluding those with an explicit weight of zero."""
    weights = resolve_member_weights(options)
    return [spec for spec in parse_member_specs(options) if weights is None or weights[spec.name] > 0]


def resolve_member_weights(options: CommandOptions) -> dict[str, float] | None:
    """Return the explicit weight of each of `options.members` by name, or None if there are no explicit weights."""
    return resolve_explicit_weights(options, [spec.name for spec in parse_member_specs(options)])


def resolve_explicit_weights(options: CommandOptions, names: list[str]) -> dict[str, float] | None:
    """Validate the member `names`, and return `options.weights` by name, or None if it specifies a method."""
    for name in names:
        if names.count(name) > 1 or name == ENSEMBLE_NAME:
            raise InputError(
                f"The member name {quote_value(name)} is already in use. "
                f"Member names must be unique, and {quote_value(ENSEMBLE_NAME)} is reserved."
            )
    if isinstance(options.weights, str):
        return None
    if len(options.weights) != len(names):
        raise InputError(
            f"There are {len(options.weights)} weights for {len(names)} members: {format_values(names)}. "
            "Specify one weight per member."
        )
    weights = options.weights if isinstance(options.weights, dict) else dict(zip(names, options.weights, strict=True))
    for name in weights:
        if name not in names:
            raise build_unknown_name_error("member", name, names)
    if not any(weights.values()):
        raise InputError("All values of weights are zero. Specify a positive weight for at least one member.")
    return weights


def find_required_columns(specs: list[MemberSpec]) -> set[str] | None:
    """Return all strings in custom members' parameters, as any may be a column name. None without custom members."""

    def collect_strings(value: Any) -> set[str]:
        if isinstance(value, list | tuple | set | pd.Index):
            return set().union(*map(collect_strings, value))
        return {value} if isinstance(value, str) else set()

    param_values = [list(spec.estimator.get_params().values()) for spec in specs if spec.estimator is not None]
    return collect_strings(param_values) if param_values else None


def parse_member_specs(options: CommandOptions) -> list[MemberSpec]:
    """Parse `options.members`. The default is every family that requires no extra."""
    return [
        _parse_member_spec(entry)
        for entry in options.members or [name for name, family in FAMILIES.items() if not family.install_extra]
    ]


def resolve_preprocessor(value: Any) -> Any:
    """Return the transformer that the option `preprocessor` is, or describes by an import path or in YAML, or None."""
    if value is None:
        return None
    if isinstance(value, str):
        transformer = import_object(value)
    else:
        transformer = _build_object({"estimator": value} if isinstance(value, list) else value)
    if isinstance(transformer, type | partial) or isfunction(transformer):
        try:
            transformer = transformer()
        except TypeError as error:
            raise InputError(
                f"The preprocessor {quote_value(value)} cannot be called without arguments ({error}). "
                "Pass an instance, or wrap a function of the table in FunctionTransformer."
            ) from None
    if not all(hasattr(transformer, method) for method in ("fit", "transform", "get_params")):
        raise InputError(
            "preprocessor must be a scikit-learn transformer, with fit, transform and get_params, "
            f"not {quote_value(transformer)}."
        )
    return transformer


def _parse_member_spec(entry: Any) -> MemberSpec:
    if isinstance(entry, Mapping):
        entry = _parse_member_mapping(entry)
    elif not isinstance(entry, tuple | list):
        entry = (entry.rpartition(".")[2] if isinstance(entry, str) else type(entry).__name__, entry)
    if len(entry) == 2 and isinstance(entry[1], Mapping):
        entry = (entry[0], *entry)
    if len(entry) not in (2, 3) or not isinstance(entry[0], str) or not entry[0].strip():
        raise InputError(
            "Each entry of members must be a family name, (name, estimator) or (name, estimator, space), "
            f"not {quote_value(entry)}."
        )
    name, model, space = entry if len(entry) == 3 else [*entry, {}]
    space = import_object(space) if isinstance(space, str) else space or {}
    if isinstance(space, Mapping):
        space = {key: _build_object(value) for key, value in space.items()}
    elif not callable(space):
        raise InputError(
            f"The space of the member {quote_value(name)} must be a mapping or a function of an Optuna trial, "
            f"not {quote_value(space)}."
        )
    if isinstance(model, str) and "." not in model:
        if model not in FAMILIES:
            raise build_unknown_name_error("member family", model, FAMILIES)
        if extra := FAMILIES[model].install_extra:
            require_extra(FAMILIES[model].libraries[0], extra)
        return MemberSpec(name, model, space=space)
    model = _build_object({"estimator": model}) if isinstance(model, str) else model
    if isinstance(model, type) or not all(hasattr(model, method) for method in ("fit", "predict", "get_params")):
        raise InputError(
            f"The member {quote_value(name)} must be an instance of a scikit-learn estimator, not {quote_value(model)}."
        )
    return MemberSpec(name, None, model, space)


def _parse_member_mapping(entry: Mapping[str, Any]) -> tuple[Any, ...]:
    """Convert the mapping form of a member to (name, family or estimator, space)."""
    if len(entry) == 1 and next(iter(entry)) in FAMILIES:
        return next((name, name, space) for name, space in entry.items())
    for key in entry:
        if key not in _MEMBER_KEYS:
            raise build_unknown_name_error("member setting", key, _MEMBER_KEYS)
    if "estimator" in entry:
        estimator = _build_object(entry)
        return entry.get("name", type(estimator).__name__), estimator, entry.get("space")
    family_name = entry.get("family", entry.get("name"))
    space = entry.get("space") or {}
    if entry.get("params") and not isinstance(space, Mapping):
        raise InputError(
            f"The member {quote_value(family_name)} has both params and a space function. "
            "Remove params, and return those values from the function."
        )
    return (
        entry.get("name", family_name),
        family_name,
        {**entry.get("params", {}), **space} if isinstance(space, Mapping) else space,
    )


def _build_object(description: Any) -> Any:
    """Instantiate each `{estimator: path, params: {...}}` in `description`. A list of estimators is a pipeline."""
    if isinstance(description, list):
        return [_build_object(item) for item in description]
    if not isinstance(description, Mapping):
        return description
    if list(description) == ["tuple"]:
        return tuple(_build_object(description["tuple"]))
    if "object" in description and set(description) <= {"object", "state"}:
        imported_object = import_object(description["object"])
        return (
            imported_object(**_build_object(description["state"] or {})) if "state" in description else imported_object
        )
    if "estimator" not in description:
        return {key: _build_object(value) for key, value in description.items()}
    estimator = description["estimator"]
    params = {name: _build_object(value) for name, value in (description.get("params") or {}).items()}
    try:
        if isinstance(estimator, list):
            from sklearn.pipeline import make_pipeline

            steps = [_build_object(step if isinstance(step, Mapping) else {"estimator": step}) for step in estimator]
            return make_pipeline(*steps).set_params(**params)
        if not isinstance(estimator, str):
            return estimator.set_params(**params)
        estimator_class = import_object(estimator)
        if not (isinstance(estimator_class, type) and hasattr(estimator_class, "get_params")):
            raise InputError(
                f"{quote_value(estimator)} is not a scikit-learn estimator class. "
                "Specify an import path such as 'sklearn.linear_model.Ridge'."
            )
        return estimator_class(**params)
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot instantiate the estimator {quote_value(estimator)}: {error}") from None
