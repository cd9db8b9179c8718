"""Build a member's Optuna search space from its family's space and the user's overrides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FixedTrial

from voting_mlflow.ensemble.candidates import to_json_scalar
from voting_mlflow.errors import InputError, build_unknown_name_error, quote_value
from voting_mlflow.families.base import DatasetMetadata, ModelFamily, ParamRange, Params
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.runtime.schema import deduplicate_names


@dataclass(frozen=True)
class SearchSpace:
    """The fixed and searched hyperparameters of one member, and the configurations that are tried first."""

    fixed_params: Params
    distributions: dict[str, BaseDistribution]
    object_choices: dict[str, dict[str, Any]]  # non-primitive choices by their repr, which Optuna samples instead
    suggest_function: Callable[[Any], Params] | None  # the user's function from an Optuna trial to hyperparameters
    portfolio: list[tuple[float, Params]]  # (priority, a value for each distribution)

    @property
    def is_fixed(self) -> bool:
        """Whether the space contains a single configuration."""
        return not (self.distributions or self.suggest_function)

    def suggest_params(self, optuna_trial: Any) -> Params:
        """Return all hyperparameters of an Optuna trial: fixed, sampled, and returned by the user's function."""
        return (
            self.fixed_params
            | self.decode_choices(optuna_trial.params)
            | (self.suggest_function(optuna_trial) if self.suggest_function else {})
        )

    def decode_choices(self, values: Params) -> Params:
        """Return `values` with each repr in `object_choices` replaced by its object."""
        return {name: self.object_choices.get(name, {}).get(value, value) for name, value in values.items()}

    def clip_params(self, params: Params) -> Params:
        """Return the value nearest to `params` in each distribution."""
        return {name: _clip_value(params.get(name), distribution) for name, distribution in self.distributions.items()}

    def restore_params(self, recorded_params: Params, sampled_values: Params) -> Params:
        """Return a trial's `recorded_params`, with the objects that were recorded as text restored."""
        original_params = {} if self.suggest_function else self.fixed_params
        if self.suggest_function and any(
            isinstance(value, str) and not value.isidentifier() for value in recorded_params.values()
        ):
            try:
                original_params = self.suggest_function(FixedTrial(sampled_values))
            except Exception as error:  # the user's function can raise any exception
                raise InputError(
                    f"A member's search space function failed when called again with {sampled_values} ({error!r}). "
                    "Make it depend only on its trial argument."
                ) from None
        return self.decode_choices(recorded_params) | {
            name: value for name, value in original_params.items() if to_json_scalar(value) != value
        }

    def adjust_params(self, values: Params, scale_params: Callable[[Params], Params]) -> Params:
        """Return `values` after `scale_params`, limited to this space. The user's function is never overridden."""
        scaled_params = {} if self.suggest_function else scale_params(self.fixed_params | values)
        for name, distribution in self.distributions.items():
            if name in values and scaled_params[name] != values[name]:
                clipped_value = _clip_value(scaled_params[name], distribution)
                if clipped_value == scaled_params[name] or not isinstance(distribution, CategoricalDistribution):
                    values = values | {name: clipped_value}
        return values

    def find_untried_params(self, tried_values: list[Params]) -> Params | None:
        """Return the first combination not in `tried_values`, or None if there is none or the space is not a grid."""
        choices = [getattr(distribution, "choices", ()) for distribution in self.distributions.values()]
        grid = (dict(zip(self.distributions, values, strict=True)) for values in product(*choices))
        return next((values for values in grid if values and values not in tried_values), None)


def build_search_space(
    spec: MemberSpec, family: ModelFamily, metadata: DatasetMetadata, shared_choices: Mapping[str, tuple[Any, ...]]
) -> SearchSpace:
    """Return the search space of a member, or raise `InputError` if `spec.space` is invalid.

    `shared_choices` are searched by every built-in member. The best choice depends on the dataset, so consecutive
    portfolio configurations cycle through them.
    """
    shared_choices = {} if family.is_custom else shared_choices
    definitions: dict[str, Any] = {
        **family.default_params,
        **family.get_search_space(metadata),
        **{name: list(dict.fromkeys(choices)) for name, choices in shared_choices.items()},
    }
    portfolio = [
        (priority, {name: choices[index % len(choices)] for name, choices in shared_choices.items()} | params)
        for index, (priority, params) in enumerate(family.get_portfolio(metadata))
    ]
    estimator_params = spec.estimator.get_params() if spec.estimator is not None else {}
    default_params = estimator_params | dict(family.default_params)
    get_library_names = cache(family.get_library_param_names)

    def resolve_param_names(params: Mapping[str, Any]) -> Params:
        resolved_params = {family.param_aliases.get(name, name): value for name, value in params.items()}
        for name in resolved_params:
            if name not in definitions and name not in estimator_params and name not in get_library_names():
                raise build_unknown_name_error(
                    f"parameter of member {spec.name!r} named",
                    name,
                    [*definitions, *estimator_params, *sorted(get_library_names())],
                )
        return resolved_params

    if not callable(user_space := spec.space):
        return _parse_space(definitions | resolve_param_names(user_space), portfolio, default_params)
    default_space = _parse_space(definitions, portfolio[:1], default_params)
    priority, values = default_space.portfolio[0]
    return SearchSpace(
        fixed_params=default_space.fixed_params | default_space.decode_choices(values),
        distributions={},
        object_choices={},
        suggest_function=user_space if family.is_custom else lambda trial: resolve_param_names(user_space(trial)),
        portfolio=[(priority, {})],
    )


def _parse_space(
    definitions: Mapping[str, Any], portfolio: list[tuple[float, Params]], default_params: Params
) -> SearchSpace:
    """Return the space for `definitions`. `default_params` complete the configurations in `portfolio`."""
    space = SearchSpace(fixed_params={}, distributions={}, object_choices={}, suggest_function=None, portfolio=[])
    for name, definition in definitions.items():
        definition = np.asarray(definition).tolist() if isinstance(definition, range | np.ndarray) else definition
        if isinstance(definition, list) and len(definition) == 1:
            space.fixed_params[name] = definition[0]
        elif isinstance(definition, list) and not _are_valid_optuna_choices(definition):
            labels = deduplicate_names(map(to_json_scalar, definition))
            space.object_choices[name] = dict(zip(labels, definition, strict=True))
            space.distributions[name] = CategoricalDistribution(list(space.object_choices[name]))
        elif (distribution := _parse_distribution(name, definition)) is not None:
            space.distributions[name] = distribution
        else:
            space.fixed_params[name] = definition
    for priority, params in portfolio:
        values = space.clip_params(default_params | params)
        if all(values != previous_values for _, previous_values in space.portfolio):
            space.portfolio.append((priority, values))
    return space


def _are_valid_optuna_choices(choices: list[Any]) -> bool:
    """Return whether `choices` are primitive, and distinct for Optuna.

    Optuna treats 1 and 1.0 as one choice, whereas scikit-learn reads them as a count and a fraction.
    """
    return all(isinstance(choice, str | int | float | None) for choice in choices) and (
        len(set(choices)) == len(set(map(repr, choices)))
    )


def _parse_distribution(name: str, definition: Any) -> BaseDistribution | None:
    """Return the distribution that `definition` specifies, or None if it is a constant."""
    if isinstance(definition, BaseDistribution):
        return definition
    try:
        if isinstance(definition, list):
            return CategoricalDistribution(definition)
        if isinstance(definition, Mapping) and "low" in definition:
            return _build_numeric_distribution(
                definition["low"], definition["high"], bool(definition.get("log")), definition.get("step")
            )
        if isinstance(definition, tuple) and len(definition) in (2, 3) and definition[2:] in ((), ("log",)):
            return _build_numeric_distribution(definition[0], definition[1], len(definition) == 3)
        if isinstance(definition, ParamRange):
            return _build_numeric_distribution(definition.low, definition.high, definition.log)
        if hasattr(definition, "rvs"):
            raise ValueError("SciPy distributions are not supported")
        return None
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"Invalid search space for parameter {quote_value(name)} ({error}). Pass a list of choices, (low, high), "
            "(low, high, 'log'), {low:, high:, log:} or an Optuna distribution."
        ) from None


def _build_numeric_distribution(low: Any, high: Any, log: bool, step: Any = None) -> BaseDistribution:
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=log, step=step or 1)
    return FloatDistribution(low, high, log=log, step=step or None)


def _clip_value(value: Any, distribution: Any) -> Any:
    """Return the value of `distribution` nearest to `value`, falling back to the first choice or the midpoint."""
    if isinstance(distribution, CategoricalDistribution):
        return next(
            (choice for choice in distribution.choices if choice == to_json_scalar(value)), distribution.choices[0]
        )
    if not isinstance(value, int | float):
        value = (distribution.low + distribution.high) / 2
    value = min(max(value, distribution.low), distribution.high)
    if distribution.step:
        value = distribution.low + round((value - distribution.low) / distribution.step) * distribution.step
    return min(value, distribution.high)  # rounding to a step may exceed the upper bound
