"""A trained version's design: the members, hyperparameters and folds that `retrain` fits to new rows."""

import ast
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from voting_mlflow.errors import InputError, format_values, quote_value, require_extra
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import Params
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.voting import Member

# In a lineage, these share a mapping with the member's hyperparameters.
_METADATA_KEYS = ("family", "trial", "seed", "folds", "rows_per_fit", "rounds_per_fold")
_DERIVED_PARAM_PREFIX = "effective_"


@dataclass(frozen=True, kw_only=True)
class MemberDesign:
    """One voting member of the parent version. Counts and durations refer to one fold of the parent's rows."""

    spec: MemberSpec
    params: Params  # empty for a custom member, whose estimator has them
    trial_number: int
    row_count: int
    round_counts: tuple[int, ...]
    # Release 0.2 did not record these two.
    fit_seconds: float | None
    fit_budget_seconds: float | None


@dataclass(frozen=True, kw_only=True)
class EnsembleDesign:
    """The members of the parent version, and the validation scheme under which they were selected."""

    members: list[MemberDesign]
    training_row_count: int
    split_count: int
    fold_count: int
    has_learned_weights: bool  # such a vote is calibrated, unlike one with explicit weights

    @classmethod
    def from_lineage(cls, ensemble: Ensemble, lineage: dict[str, Any]) -> EnsembleDesign:
        """Return the design of `ensemble`, or raise `InputError` if its `lineage` does not record one."""
        entries = {entry["name"]: entry for entry in lineage["members"]}
        if pretrained_names := [name for name in ensemble.weights if "source" in entries.get(name, {})]:
            raise InputError(
                f"Its members {format_values(pretrained_names)} were trained in other runs and combined by assemble, "
                "so its lineage has no hyperparameters. Retrain those versions, and assemble the results."
            )
        try:
            return cls(
                members=[
                    _build_member_design(member, entries[member.name], lineage["seed"]) for member in ensemble.members
                ],
                training_row_count=lineage["split"]["training_rows"],
                split_count=lineage["split"]["parts"],
                fold_count=lineage["split"]["folds"],
                has_learned_weights=lineage["config"]["weights"] == "learned",
            )
        except KeyError as error:
            raise InputError(f"Its lineage has no record of {error}. Train a new version instead.") from None

    def estimate_fold_seconds(self) -> float:
        """Return the core-seconds that all members took for one fold, or infinity if that was not recorded."""
        return sum(math.inf if member.fit_seconds is None else member.fit_seconds for member in self.members)


def _build_member_design(member: Member, entry: dict[str, Any], seed: int) -> MemberDesign:
    recorded_params = entry["params"]
    if isinstance(member.predictor, EstimatorPredictor):
        spec = MemberSpec(member.name, None, member.predictor.adapters[0].estimator.value)
        params = {}
    else:
        spec = MemberSpec(member.name, recorded_params["family"])
        family = FAMILIES[recorded_params["family"]]
        if family.install_extra:
            require_extra(family.libraries[0], family.install_extra)
        params = family.default_params | {
            name: _restore_value(member.name, name, value)
            for name, value in recorded_params.items()
            if (name not in _METADATA_KEYS or (name == "seed" and value != seed))  # the user set the library's seed
            and not name.startswith(_DERIVED_PARAM_PREFIX)
        }
    return MemberDesign(
        spec=spec,
        params=params,
        trial_number=recorded_params["trial"],
        row_count=recorded_params["rows_per_fit"],
        round_counts=tuple(recorded_params.get("rounds_per_fold", ())),
        fit_seconds=entry.get("fit_seconds"),
        fit_budget_seconds=entry.get("fit_budget_seconds"),
    )


def _restore_value(member_name: str, name: str, value: Any) -> Any:
    """Return the hyperparameter that `to_json_scalar` recorded as `value`."""
    if not (isinstance(value, str) and value.endswith((")", "]", "}", ">"))):
        return value
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(value)
    raise InputError(
        f"The hyperparameter {name} of its member {quote_value(member_name)} is a Python object, of which only the "
        f"text {quote_value(value)} was recorded. Train a new version instead."
    )
