"""Tests of the search and refit schedulers, with a simulated clock and simulated fits."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from voting_mlflow.ensemble.candidates import Trial, TrialState
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask, TaskResult, run_scheduler
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import DatasetMetadata
from voting_mlflow.search.budget import Deadline, SearchBudget
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.refit_scheduler import RefitPlan, RefitScheduler
from voting_mlflow.search.scheduler import SchedulerSettings, SearchScheduler
from voting_mlflow.search.trials import TrialProposal

MEMBER_FAMILIES = {name: FAMILIES[name] for name in ("lightgbm", "xgboost", "extra_trees", "tree")}
RESERVED_FRACTION = 0.1  # of the time budget


@dataclass
class FakeExecutor:
    """An executor that advances a simulated clock by `get_duration(task)` instead of fitting."""

    worker_count: int
    get_duration: Callable[[FitTask], float]
    current_time: float = 0.0
    running_tasks: list = field(default_factory=list)  # a heap of (end_time, key, duration)
    history: list = field(default_factory=list)  # (start_time, end_time, task)

    def count_workers(self):
        return self.worker_count

    def count_idle_workers(self):
        return self.worker_count - len(self.running_tasks)

    def submit_task(self, task):
        duration = self.get_duration(task)
        self.history.append((self.current_time, self.current_time + duration, task))
        heapq.heappush(self.running_tasks, (self.current_time + duration, task.key, duration))

    def wait_for_results(self, timeout):
        if not self.running_tasks or self.running_tasks[0][0] > self.current_time + timeout:
            self.current_time += timeout + 1e-9
            return []
        self.current_time, key, duration = heapq.heappop(self.running_tasks)
        return [TaskResult(key=key, duration_seconds=duration, loss=1.0, round_count=100)]

    def compute_utilization(self, end_time):
        busy_seconds = sum(min(end, end_time) - min(start, end_time) for start, end, _ in self.history)
        return busy_seconds / end_time / self.worker_count


class FakeStudy:
    """A study that cycles through its family's real portfolio indefinitely."""

    def __init__(self, name, metadata):
        self.name = name
        self.family = MEMBER_FAMILIES[name]
        self.portfolio = self.family.get_portfolio(metadata)
        self.proposed_count = 0
        self.finished_count = 0
        self.rejection_count = 0
        self.total_seconds = 0

    @property
    def priority(self):
        return self.portfolio[self.proposed_count][0] if self.proposed_count < len(self.portfolio) else None

    @property
    def can_propose(self):
        return self.rejection_count < POLICY.max_rejection_count

    def propose_trial(self, cost_model, trial_weights):
        params = self.family.default_params | cost_model.scale_params_to_budget(
            self.name, self.portfolio[self.proposed_count % len(self.portfolio)][1]
        )
        self.proposed_count += 1
        return TrialProposal(
            member_name=self.name,
            number=self.proposed_count - 1,
            is_from_portfolio=self.proposed_count <= len(self.portfolio),
            params=params,
            max_row_count=cost_model.estimate_max_row_count(self.name, params),
            seed=0,
            fit_budget_seconds=cost_model.metadata.fit_budget_seconds,
        )

    def propose_next_rung(self, trial, cost_model):
        params = cost_model.scale_params_to_rung(trial, trial.params)
        return replace(
            self.propose_trial(cost_model, {}),
            params=params,
            max_row_count=cost_model.estimate_max_row_count(self.name, params),
            source_trial_number=trial.number,
        )

    def reject_proposal(self, proposal):
        self.rejection_count += 1

    def should_prune(self, proposal, fold_losses):
        return proposal.is_sampler_proposal and proposal.number % 2 == 0


class FakeShortlist:
    """A shortlist that gives each member a fixed weight once it has a complete trial."""

    def __init__(self, fixed_weights):
        self.fixed_weights = fixed_weights
        self.trials = {}  # by member name: its first trial, or its latest on the next rung

    def add_trial(self, trial):
        if trial.member not in self.trials or trial.source_trial_number is not None:
            self.trials[trial.member] = trial

    def get_member_weights(self):
        return {name: self.fixed_weights.get(name, 0.0) for name in self.trials}

    def get_weighted_trials(self):
        return [(self.trials[name], weight) for name, weight in self.get_member_weights().items()]

    def has_capacity_for(self, trial):
        return False

    def estimate_trial_weight(self, trial):
        return 1.0


class SimulatedSearch:
    """A finished search in which each fit takes `slowdown` times its family's estimate."""

    def __init__(
        self,
        budget_seconds,
        worker_count,
        slowdown=1,
        *,
        row_count=None,
        weights=None,
        member_names=MEMBER_FAMILIES,
        has_rungs=False,
        launcher_seconds=0.0,
    ):
        # By default, the dataset is sized so that a few hundred fits use the whole budget.
        row_count = row_count or int(np.clip(300 * budget_seconds * worker_count**0.5, 2000, 5e7))
        budget = SearchBudget(total_seconds=budget_seconds, worker_count=worker_count, includes_refit=False)
        plan = budget.create_plan(row_count, 5, 1.0)
        self.metadata = DatasetMetadata(
            row_count=row_count,
            feature_count=30,
            pair_count=0,
            transform_feature_counts={},
            level_counts=(),
            class_count=2,
            fit_budget_seconds=plan.fit_seconds,
        )
        self.slowdown = slowdown
        self.executor = FakeExecutor(worker_count, self.compute_duration)
        self.shortlist = FakeShortlist(weights or dict.fromkeys(member_names, 0.25))
        self.studies = {name: FakeStudy(name, self.metadata) for name in member_names}
        self.trial_states = []
        scheduler = SearchScheduler(
            studies=self.studies,
            shortlist=self.shortlist,
            cost_model=CostModel(MEMBER_FAMILIES, self.metadata),
            deadline=Deadline(
                budget_seconds,
                -launcher_seconds,
                clock=lambda: self.executor.current_time,
                launcher_seconds=launcher_seconds,
            ),
            settings=SchedulerSettings(
                fold_count=5,
                first_fold_row_count=row_count // 5,
                low_fidelity_seconds=plan.low_fidelity_seconds if has_rungs else math.inf,
            ),
            estimate_reserved_seconds=lambda include_extra_seeds: RESERVED_FRACTION * budget_seconds,
            on_trial_end=self.record_trial,
        )
        run_scheduler(scheduler, self.executor, on_tick=lambda: None, poll_interval_seconds=math.inf)

    def compute_duration(self, task):
        cost_model = CostModel(MEMBER_FAMILIES, self.metadata)
        seconds = self.slowdown * cost_model.estimate_fit_seconds(task.member_name, task.params, task.max_row_count)
        return min(seconds, task.soft_timeout_seconds) if MEMBER_FAMILIES[task.member_name].is_iterative else seconds

    def record_trial(self, running_trial, state):
        proposal = running_trial.proposal
        study = self.studies[proposal.member_name]
        study.finished_count += 1
        study.rejection_count = 0
        study.total_seconds += sum(result.duration_seconds for result in running_trial.results.values())
        self.trial_states.append(state)
        if state == TrialState.COMPLETE:
            self.shortlist.add_trial(
                Trial(
                    member=proposal.member_name,
                    number=proposal.number,
                    from_portfolio=proposal.is_from_portfolio,
                    state=state,
                    params=proposal.params,
                    seconds=0.0,
                    fit_seconds=running_trial.fit_seconds,
                    fit_budget_seconds=proposal.fit_budget_seconds,
                    row_count=min(proposal.max_row_count, self.metadata.row_count),
                    source_trial_number=proposal.source_trial_number,
                )
            )


@pytest.mark.parametrize(
    ("budget_seconds", "worker_count", "slowdown"), list(itertools.product([10, 300, 14_400], [1, 8, 200], [0.2, 1, 5]))
)
def test_search_scheduler_meets_deadline_with_high_utilization(budget_seconds, worker_count, slowdown):
    search = SimulatedSearch(budget_seconds, worker_count, slowdown)
    end_time = (1 - RESERVED_FRACTION) * budget_seconds
    assert TrialState.COMPLETE in search.trial_states
    assert 0.75 * end_time < search.executor.current_time <= end_time + 1e-6
    # A worker may be idle only near the deadline, when no new trial could finish.
    assert search.executor.compute_utilization(0.5 * end_time) > 0.999
    assert search.executor.compute_utilization(end_time) > 0.7


def test_search_scheduler_tries_cheap_family_before_any_second_trial():
    history = SimulatedSearch(30, 2, row_count=4000).executor.history
    trial_keys = [(task.member_name, task.trial_number) for _, _, task in history]
    first_repeat_index = next(index for index, (_, number) in enumerate(trial_keys) if number > 0)
    assert ("tree", 0) in trial_keys[:first_repeat_index]


@pytest.mark.parametrize("budget_seconds", [6, 60])
def test_search_scheduler_counts_launcher_time_only_beyond_minimum_search_time(budget_seconds):
    search = SimulatedSearch(budget_seconds, 2, launcher_seconds=4.0)
    end_time = max((1 - RESERVED_FRACTION) * budget_seconds - 4.0, POLICY.min_search_seconds)
    assert 0.75 * end_time < search.executor.current_time <= end_time + 1e-6


def test_search_scheduler_allocates_time_by_ensemble_weight():
    studies = SimulatedSearch(600, 2, row_count=20_000, weights={"xgboost": 1.0}).studies
    assert studies["xgboost"].total_seconds > 0.7 * sum(study.total_seconds for study in studies.values())
    assert all(study.finished_count for study in studies.values())


@pytest.mark.parametrize(("worker_count", "min_trial_ratio"), [(1, 2), (2, 2), (8, 1.5)])
def test_search_scheduler_with_rungs_runs_more_trials_and_repeats_weighted_ones(worker_count, min_trial_ratio):
    weights = {"lightgbm": 0.7, "xgboost": 0.3}
    single_rung_search = SimulatedSearch(900, worker_count, weights=weights)
    search = SimulatedSearch(900, worker_count, weights=weights, has_rungs=True)
    assert len(search.trial_states) > min_trial_ratio * len(single_rung_search.trial_states)
    repeated_names = {name for name, trial in search.shortlist.trials.items() if trial.source_trial_number is not None}
    assert repeated_names == {"lightgbm", "xgboost"}
    assert search.executor.current_time <= (1 - RESERVED_FRACTION) * 900 + 1e-6


def test_search_scheduler_subsamples_rows_by_measured_fit_duration():
    def get_last_row_count(slowdown):
        search = SimulatedSearch(600, 2, slowdown, row_count=500_000, member_names=["extra_trees"])
        _, _, last_task = search.executor.history[-1]
        return last_task.max_row_count

    assert 2 * get_last_row_count(5) < get_last_row_count(1) < get_last_row_count(0.2)


def test_search_scheduler_exceeds_short_budget_until_one_trial_is_complete():
    search = SimulatedSearch(0.5, 1, 5, row_count=20_000)
    assert search.trial_states.count(TrialState.COMPLETE) == 1
    assert 0.5 < search.executor.current_time < POLICY.grace_period_seconds


@pytest.mark.parametrize(
    ("budget_seconds", "max_serving_cost", "expected_seed_counts"),
    [(1, 99, [1, 1, 1]), (9.5, 99, [2, 1, 1]), (100, 99, [4, 4, 1]), (100, 5.5, [3, 1, 1]), (100, 0, [1, 1, 1])],
)
def test_refit_scheduler_fits_every_member_and_adds_seeds_within_limits(
    budget_seconds, max_serving_cost, expected_seed_counts
):
    plans = [
        RefitPlan(
            task=FitTask(member_name=name, trial_number=0, fold=REFIT_FOLD, params={}, seed=0),
            estimated_seconds=2.0,
            expected_gain=expected_gain,
            max_seed_count=max_seed_count,
            serving_cost=1.0,
        )
        for name, expected_gain, max_seed_count in (("mlp", 0.5, 4), ("lightgbm", 0.1, 4), ("linear", 0.0, 1))
    ]
    executor = FakeExecutor(1, lambda task: 2.0)
    scheduler = RefitScheduler(
        plans=plans,
        deadline=Deadline(budget_seconds, 0.0, clock=lambda: executor.current_time),
        reserved_seconds=0.0,
        max_serving_cost=max_serving_cost,
    )
    run_scheduler(scheduler, executor, on_tick=lambda: None, poll_interval_seconds=math.inf)
    fitted_names = [result.key[0] for result in scheduler.results]
    assert [fitted_names.count(plan.task.member_name) for plan in plans] == expected_seed_counts
