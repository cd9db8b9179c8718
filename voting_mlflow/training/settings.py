"""The options that training reads, with members and weights resolved by name."""

from dataclasses import dataclass

from voting_mlflow.ensemble.selection import VoteSettings
from voting_mlflow.families.specs import (
    MemberSpec,
    resolve_active_members,
    resolve_member_weights,
    resolve_preprocessor,
)
from voting_mlflow.options.options import CommandOptions, ExecutionOptions, SearchOptions


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(SearchOptions):
    """The search options, with the options of execution and of ensemble selection."""

    members: list[MemberSpec]  # type: ignore[assignment]
    has_explicit_members: bool  # `members` was set explicitly, so each gets one trial before any gets two
    store_rows: bool
    execution: ExecutionOptions
    vote: VoteSettings


def build_training_settings(options: CommandOptions) -> TrainingSettings:
    """Return the parts of `options` that training reads."""
    return TrainingSettings.from_options(
        options,
        members=resolve_active_members(options),
        preprocessor=resolve_preprocessor(options.preprocessor),
        has_explicit_members=options.members is not None,
        execution=ExecutionOptions.from_options(options),
        vote=VoteSettings.from_options(options, weights=resolve_member_weights(options) or options.weights),
    )
