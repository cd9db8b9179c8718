"""The Optuna study of each member: proposing trials, and exporting them to Optuna's journal format."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import optuna
from optuna.distributions import distribution_to_json, json_to_distribution
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import TrialState as OptunaState

from voting_mlflow.ensemble.candidates import Trial, TrialState, to_json_scalar
from voting_mlflow.errors import InputError
from voting_mlflow.families.base import DEFERRED_PRIORITY, ModelFamily, Params
from voting_mlflow.metrics.scoring import Metric
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.spaces import SearchSpace
from voting_mlflow.search.trials import TrialProposal

JOURNAL_FILE = "studies.journal"
_OPTUNA_STATES = {TrialState.COMPLETE: OptunaState.COMPLETE, TrialState.PRUNED: OptunaState.PRUNED}


@dataclass(frozen=True)
class _QueuedTrial:
    priority: float
    values: Params
    number: int | None = None  # portfolio trials are numbered in advance, so that a resumed search can identify them


@dataclass(kw_only=True)
class MemberStudy:
    """The source of one member's trials: first its portfolio, then the proposals of Optuna's sampler.

    The internal Optuna study also contains the rejected proposals, which `trials` and the journal omit.
    """

    name: str
    family: ModelFamily
    space: SearchSpace
    seed: int
    max_trials: float
    has_time_budget: bool
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._optuna_study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
        self._optuna_study.add_trials([to_optuna_trial(trial, trial.loss) for trial in self.trials])
        self._queue = [
            _QueuedTrial(priority, values, number)
            for number, (priority, values) in enumerate(self.space.portfolio)
            if number < self.max_trials and all(trial.number != number for trial in self.trials)
        ]
        self._active_trials: dict[int, optuna.Trial] = {}
        self._rejection_count = 0  # consecutive
        self.proposed_count = len(self.trials)

    @property
    def priority(self) -> float | None:
        """The priority of the next queued configuration, or None if the queue is empty."""
        return self._queue[0].priority if self._queue else None

    @property
    def finished_count(self) -> int:
        return len(self.trials)

    @property
    def total_seconds(self) -> float:
        return sum(trial.seconds for trial in self.trials)

    @property
    def can_propose(self) -> bool:
        """Whether another trial can be proposed now.

        Without a time budget, the sampler waits for all active trials, so that the worker count has no effect.
        """
        if sum(trial.state != TrialState.STOPPED for trial in self.trials) + len(self._active_trials) >= (
            self.max_trials
        ):
            return False
        if self._queue:
            return True
        if self._active_trials and not (self.has_time_budget and (self.trials or not self.family.is_custom)):
            return False
        if self.space.is_fixed or self._rejection_count >= POLICY.max_rejection_count or self._has_too_many_failures:
            return False
        stagnant_count = len(self.trials) - (best_trial.number if (best_trial := self._best_trial) else 0)
        return self.max_trials < math.inf or stagnant_count < POLICY.max_stagnant_trial_count

    def requeue_trials(self, trials: Sequence[Trial]) -> None:
        """Queue the hyperparameters of `trials` again, because they ran under a different plan or were stopped."""
        for trial in trials:
            values = (
                self.space.portfolio[trial.number][1]
                if trial.from_portfolio and trial.number < len(self.space.portfolio)
                else self.space.clip_params(trial.params)
            )
            if all(queued_trial.values != values for queued_trial in self._queue):
                self._queue.append(_QueuedTrial(DEFERRED_PRIORITY, values))

    def propose_trial(self, cost_model: CostModel, trial_weights: Mapping[int, float]) -> TrialProposal | None:
        """Return the next proposal, or None if the sampler produced a duplicate, as it does in an exhausted space.

        `trial_weights` maps this study's trial numbers to their interim ensemble weights.
        """
        number = self._get_next_number()
        scale_params = partial(cost_model.scale_params_to_budget, self.name)
        if self._queue:
            queued_trial = self._queue.pop(0)
            return self._create_proposal(
                number if queued_trial.number is None else queued_trial.number,
                self.space.adjust_params(queued_trial.values, scale_params),
                cost_model,
                from_portfolio=True,
            )
        tried_values = [trial.sampled_values for trial in self.trials] + [
            optuna_trial.params for optuna_trial in self._active_trials.values()
        ]
        untried_values = self.space.find_untried_params(tried_values) if self._rejection_count else None
        proposal = self._create_proposal(
            number, untried_values or self._inherit_params(number, trial_weights), cost_model
        )
        if (
            self.has_time_budget
            and cost_model.estimate_fit_seconds(self.name, proposal.params, math.inf)
            > POLICY.max_unscaled_budget_fraction * cost_model.metadata.fit_budget_seconds
        ):
            scaled_values = self.space.adjust_params(self._active_trials[number].params, scale_params)
            self._discard_trial(number)
            proposal = self._create_proposal(number, scaled_values, cost_model)
        if self._active_trials[number].params in tried_values:
            self.reject_proposal(proposal)
            return None
        return proposal

    def propose_next_rung(self, trial: Trial, cost_model: CostModel) -> TrialProposal | None:
        """Return `trial` scaled to the fit budget of `cost_model`, or None if it was repeated or would barely grow."""
        if any(other.source_trial_number == trial.number for other in self.trials):
            return None
        proposal = self._create_proposal(
            self._get_next_number(),
            self.space.adjust_params(trial.sampled_values, partial(cost_model.scale_params_to_rung, trial)),
            cost_model,
            from_portfolio=trial.from_portfolio,
        )
        reached_soft_timeout = self.family.is_iterative and trial.fit_seconds > 1.3 * trial.fit_budget_seconds
        source_seconds = cost_model.with_fit_budget(trial.fit_budget_seconds).estimate_fit_seconds(
            self.name, trial.params, trial.row_count
        )
        if not reached_soft_timeout and (
            cost_model.estimate_fit_seconds(self.name, proposal.params, proposal.max_row_count)
            < POLICY.min_cost_growth * source_seconds
        ):
            self._discard_trial(proposal.number)
            return None
        return replace(proposal, source_trial_number=trial.number)

    def reject_proposal(self, proposal: TrialProposal) -> None:
        """Discard a proposal that will not be run."""
        self._discard_trial(proposal.number)
        self._rejection_count += proposal.is_sampler_proposal

    def should_prune(self, proposal: TrialProposal, fold_losses: list[float]) -> bool:
        """Report the mean of `fold_losses` to the pruner, and return its decision. Only sampled trials are pruned."""
        step = len(fold_losses) - 1
        if (mean_loss := _compute_running_means(fold_losses).get(step)) is None:
            return False
        self._active_trials[proposal.number].report(mean_loss, step)
        return proposal.is_sampler_proposal and self._active_trials[proposal.number].should_prune()

    def finish_trial(self, trial: Trial) -> Trial:
        """Record `trial`, and return it with the `sampled_params` from which Optuna can restore it."""
        optuna_trial = self._active_trials.pop(trial.number)
        sampled_params = {}
        for name, value in optuna_trial.params.items():
            with suppress(TypeError):  # a user's function may choose among objects that JSON cannot represent
                distribution_json = distribution_to_json(distribution := optuna_trial.distributions[name])
                if json_to_distribution(distribution_json) == distribution:  # JSON converts tuples to lists
                    sampled_params[name] = value, distribution_json
        self._optuna_study.tell(
            optuna_trial,
            trial.loss if trial.state == TrialState.COMPLETE else None,
            _OPTUNA_STATES.get(trial.state, OptunaState.FAIL),
        )
        self.trials.append(replace(trial, sampled_params=sampled_params))
        if trial.state == TrialState.STOPPED and trial.number < len(self.space.portfolio):
            self.requeue_trials([trial])  # its cost is now measured, so the next attempt is scaled and subsampled
        self._rejection_count = self._rejection_count + 1 if trial.state == TrialState.STOPPED else 0
        return self.trials[-1]

    @property
    def _best_trial(self) -> Trial | None:
        return min(
            (trial for trial in self.trials if trial.state == TrialState.COMPLETE),
            key=lambda trial: (trial.loss, trial.number),
            default=None,
        )

    @property
    def _has_too_many_failures(self) -> bool:
        """Whether to end the study. A timeout is likely to recur, whereas an exception may depend on the parameters."""
        if any(trial.state == TrialState.COMPLETE for trial in self.trials):
            latest_failures = list(takewhile(lambda trial: trial.error, reversed(self.trials)))
            return len(latest_failures) >= 3 * POLICY.max_failure_count
        failures = [trial for trial in self.trials if trial.state == TrialState.FAILED]
        return len(failures) >= POLICY.max_failure_count or any(trial.timed_out for trial in failures)

    @property
    def _uses_random_sampler(self) -> bool:
        """Whether TPE has produced so many rejected proposals that random sampling replaces it."""
        return self._rejection_count > POLICY.max_rejection_count // 3

    def _inherit_params(self, number: int, trial_weights: Mapping[int, float]) -> Params:
        """Return most hyperparameters of a parent trial, which is drawn by ensemble weight or else is the best trial.

        The sampler chooses only the others: with few trials, TPE in ten dimensions is barely better than random search.
        """
        if (best_trial := self._best_trial) is None or self.family.is_custom or self._uses_random_sampler:
            return {}
        rng = np.random.default_rng(self._compute_sampler_seed(number))
        parents = [best_trial, *(trial for trial in self.trials if trial.number in trial_weights)]
        weights = np.array([POLICY.best_parent_weight, *(trial_weights[trial.number] for trial in parents[1:])])
        parent = parents[rng.choice(len(parents), p=weights / weights.sum())]
        names = rng.permutation([name for name in self.space.distributions if name in parent.sampled_params]).tolist()
        mutated_count = POLICY.min_mutated_param_count + self.finished_count // POLICY.trials_per_mutated_param
        return {name: parent.sampled_values[name] for name in names[mutated_count:]}

    def _create_proposal(
        self, number: int, fixed_values: Params, cost_model: CostModel, *, from_portfolio: bool = False
    ) -> TrialProposal:
        """Return a proposal with `fixed_values`, and with sampled values for the other hyperparameters."""
        self._optuna_study.enqueue_trial(fixed_values)
        sampler_seed = self._compute_sampler_seed(number)
        self._optuna_study.sampler = (
            optuna.samplers.RandomSampler(sampler_seed)
            if self._uses_random_sampler
            else optuna.samplers.TPESampler(
                seed=sampler_seed, n_startup_trials=POLICY.startup_trial_count, constant_liar=self.has_time_budget
            )
        )
        self._active_trials[number] = self._optuna_study.ask(self.space.distributions)
        params = self.space.suggest_params(self._active_trials[number])
        json_params = {name: to_json_scalar(value) for name, value in sorted(params.items())}
        try:
            max_row_count = cost_model.estimate_max_row_count(self.name, params)
            cost_model.estimate_fit_seconds(self.name, params, max_row_count)
        except (TypeError, KeyError, ArithmeticError, ValueError) as error:
            raise InputError(
                f"Invalid hyperparameters {json_params} for member {self.name!r} ({error!r}). Correct its search space."
            ) from None
        self.proposed_count += 1
        return TrialProposal(
            member_name=self.name,
            number=number,
            is_from_portfolio=from_portfolio,
            params=params,
            max_row_count=max_row_count,
            # Derived from the hyperparameters, so that the logged values reproduce the model in any other run.
            seed=zlib.crc32(f"{self.seed} {json_params}".encode()) >> 2,
            fit_budget_seconds=cost_model.metadata.fit_budget_seconds,
        )

    def _discard_trial(self, number: int) -> None:
        self._optuna_study.tell(self._active_trials.pop(number), state=OptunaState.FAIL)

    def _get_next_number(self) -> int:
        return 1 + max([len(self.space.portfolio) - 1, *(trial.number for trial in self.trials), *self._active_trials])

    def _compute_sampler_seed(self, number: int) -> int:
        """Return a seed derived from the trial number, so that resuming a search does not change its proposals."""
        return zlib.crc32(f"{self.seed} {self.name} {number} {self._rejection_count}".encode())


@dataclass
class _InMemoryJournalBackend(BaseJournalBackend):
    """The lines that `JournalFileBackend` would write, without its lock and flush for each line."""

    lines: list[str] = field(default_factory=list)

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.lines += [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]


def serialize_journal(trials: Sequence[Trial], objective: Metric) -> str:
    """Return the text of an Optuna journal with one study per member. Values have the objective's original sign."""
    backend = _InMemoryJournalBackend()
    storage = JournalStorage(backend)
    sign = objective.to_loss(1)
    with suppress_optuna_logging():
        for member_name in dict.fromkeys(trial.member for trial in trials):
            study = optuna.create_study(
                storage=storage,
                study_name=member_name,
                direction="maximize" if objective.higher_is_better else "minimize",
            )
            study.set_user_attr("metric", objective.name)
            study.add_trials(
                [to_optuna_trial(trial, sign * trial.loss, sign) for trial in trials if trial.member == member_name]
            )
    return "".join(backend.lines)


def parse_journal(text: str) -> dict[str, optuna.Study]:
    """Return the in-memory studies of a journal, by member name."""
    storage = JournalStorage(_InMemoryJournalBackend(text.splitlines(keepends=True)))
    return {name: optuna.load_study(study_name=name, storage=storage) for name in optuna.get_all_study_names(storage)}


def to_optuna_trial(trial: Trial, value: float, sign: int = 1) -> optuna.trial.FrozenTrial:
    """Convert `trial` to an Optuna trial, which is complete whenever `value` is finite.

    `sign` multiplies the intermediate values.
    """
    frozen_trial = optuna.trial.create_trial(
        state=OptunaState.COMPLETE if math.isfinite(value) else _OPTUNA_STATES.get(trial.state, OptunaState.FAIL),
        value=value if math.isfinite(value) else None,
        params=trial.sampled_values,
        distributions={name: json_to_distribution(text) for name, (_, text) in trial.sampled_params.items()},
        intermediate_values={step: sign * mean for step, mean in _compute_running_means(trial.fold_losses).items()},
        user_attrs={
            "trial": trial.number,
            "portfolio": trial.from_portfolio,
            "seconds": trial.seconds,
            "error": trial.error,
        },
    )
    if trial.start_timestamp and trial.end_timestamp:
        frozen_trial.datetime_start = datetime.fromtimestamp(trial.start_timestamp)
        frozen_trial.datetime_complete = datetime.fromtimestamp(trial.end_timestamp)
    return frozen_trial


@contextmanager
def suppress_optuna_logging() -> Iterator[None]:
    """Suppress Optuna's log messages below the error level."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _compute_running_means(losses: Sequence[float]) -> dict[int, float]:
    return {step: float(np.nanmean(losses[: step + 1])) for step, loss in enumerate(losses) if math.isfinite(loss)}
