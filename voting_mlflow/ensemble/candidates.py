"""The trial and candidate records that the search produces and that checkpoints store."""

import math
import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from voting_mlflow.runtime.records import serializable
from voting_mlflow.runtime.voting import Member


class TrialState(StrEnum):
    """The final state of a trial. The values are stored in checkpoints and shown in reports."""

    COMPLETE = "complete"
    PRUNED = "pruned"  # ended early because of its validation loss
    FAILED = "failed"
    STOPPED = "stopped"  # ended early because its fits were too slow for the time budget


@serializable
@dataclass(frozen=True, kw_only=True)
class Trial:
    """The result of cross-validating one hyperparameter configuration of one member."""

    member: str
    number: int
    from_portfolio: bool  # False for a proposal of Optuna's sampler
    state: TrialState
    score: float = math.nan  # the search objective over all out-of-fold rows, with the metric's original sign
    params: dict[str, Any]  # the effective hyperparameters, converted by `to_json_scalar`
    seconds: float  # total duration of all fits
    round_counts: tuple[int, ...] = ()  # trees or gradient steps, per fold
    row_count: int = 0  # training rows per fit
    error: str | None = None
    timed_out: bool = field(default=False, repr=False)  # `error` reports that a fit exceeded its hard timeout
    notes: tuple[str, ...] = field(default=(), repr=False)
    # The hyperparameters that the family derived from the dataset.
    derived_params: dict[str, Any] = field(default_factory=dict, repr=False)
    # The sampled value of each hyperparameter, and its Optuna distribution as JSON.
    sampled_params: dict[str, tuple[Any, str]] = field(default_factory=dict, repr=False)
    loss: float = field(default=math.nan, repr=False)  # `score`, negated if higher is better
    fold_losses: tuple[float, ...] = field(default=(), repr=False)
    fit_seconds: float = field(default=0.0, repr=False)  # mean duration per fold
    class_weights: tuple[float, ...] = field(default=(), repr=False)
    seed: int = field(default=0, repr=False)
    fit_budget_seconds: float = field(default=math.inf, repr=False)  # per fit; it identifies the trial's rung
    source_trial_number: int | None = None  # the lower-rung trial that this one repeats with a larger budget
    # Unix timestamps. They are None in trials of formats 1 and 2.
    start_timestamp: float | None = field(default=None, repr=False, compare=False)
    end_timestamp: float | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", TrialState(self.state))  # a checkpoint stores the state as a string

    @property
    def sampled_values(self) -> dict[str, Any]:
        """The values of `sampled_params`, without their distributions."""
        return {name: value for name, (value, _) in self.sampled_params.items()}


@serializable
@dataclass(frozen=True)
class Candidate:
    """A fitted model that is eligible for the ensemble, with its out-of-fold predictions."""

    member: Member
    oof_scores: np.ndarray  # (validation_row_count, output_count); the rows are the same for all candidates
    trial: Trial | None = None  # None for a pretrained model

    @property
    def name(self) -> str:
        """The name under which this candidate appears in the ensemble."""
        return self.member.name

    @property
    def study_name(self) -> str:
        """The name of the configured member whose search produced this candidate."""
        return self.trial.member if self.trial else self.name

    @property
    def class_weights(self) -> tuple[float, ...]:
        """The relative class weights used in training, or an empty tuple if there were none."""
        return self.trial.class_weights if self.trial else ()


def to_json_scalar(value: Any) -> Any:
    """Return `value` as a Python scalar, or as a single-line repr if JSON cannot represent it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float | None):
        return value
    # This text is hashed into seeds, so it must not contain a memory address.
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).split())
