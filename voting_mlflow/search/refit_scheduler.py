"""Schedule the refits on all rows: one per selected member, then extra seeds in order of expected gain per second."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask, TaskResult
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.policy import POLICY
from voting_mlflow.search.trials import compute_refit_round_count


def compute_max_seed_count(budget_seconds: float) -> int:
    """Return the maximum number of seeds that are averaged for a neural network."""
    return round(POLICY.base_seed_count * _compute_model_size_factor(budget_seconds))


def compute_max_serving_cost(budget_seconds: float) -> float:
    """Return the ensemble's prediction time, in microseconds per row, above which no extra seed is added."""
    return POLICY.base_serving_microseconds * _compute_model_size_factor(budget_seconds)


def _compute_model_size_factor(budget_seconds: float) -> float:
    """Return the multiplier for the maximum seed count and serving cost, between 1 and 3.

    With a long budget, averaging more seeds reduces the error more than running more trials does.
    """
    return min(max(budget_seconds / POLICY.base_budget_seconds, 1) ** 0.65, 3)


@dataclass(frozen=True, kw_only=True)
class RefitPlan:
    """The refit task of one selected member, with the cost and benefit of repeating it with more seeds."""

    task: FitTask
    estimated_seconds: float
    expected_gain: float  # from a second seed
    max_seed_count: int
    serving_cost: float = 0.0  # microseconds per row and seed

    @classmethod
    def from_candidate(
        cls,
        candidate: Candidate,
        weight: float,
        *,
        cost_model: CostModel,
        row_ratio: float,
        max_seed_count: int,
        averaged_fit_count: int,
    ) -> RefitPlan:
        """Return the plan for refitting `candidate` on `row_ratio` times a fold's training rows.

        `averaged_fit_count` is the number of models in a candidate whose family averages its folds.
        """
        trial = candidate.trial
        assert trial is not None
        cost_model = cost_model.with_fit_budget(trial.fit_budget_seconds)
        family = cost_model.families[trial.member]
        is_subsampled = trial.row_count < cost_model.metadata.row_count
        return cls(
            task=FitTask(
                member_name=candidate.name,
                trial_number=0,
                fold=REFIT_FOLD,
                params=trial.params | {name: trial.derived_params[name] for name in family.row_dependent_params},
                seed=trial.seed,
                max_row_count=min(trial.row_count * row_ratio if is_subsampled else math.inf, family.max_row_count),
                fit_budget_seconds=trial.fit_budget_seconds,
                round_count=compute_refit_round_count(
                    family, trial.round_counts, row_ratio, is_time_ordered=cost_model.metadata.is_time_ordered
                ),
            ),
            estimated_seconds=trial.fit_seconds
            * cost_model.estimate_time_ratio(trial.member, trial.params, trial.row_count, row_ratio),
            expected_gain=weight * family.seed_averaging_gain,
            max_seed_count=max(1, round(max_seed_count * family.seed_averaging_gain**0.5)),
            serving_cost=candidate.member.predictor.estimate_row_microseconds()
            / (averaged_fit_count if family.averages_folds else 1),
        )


def compute_refit_reserve_seconds(plans: Sequence[RefitPlan], *, worker_count: int, budget_seconds: float) -> float:
    """Return the time to reserve for `plans`: their required seeds, and extra seeds up to a fraction of the budget."""
    required_core_seconds = sum(
        plan.estimated_seconds * min(1 + plan.expected_gain // POLICY.reserved_seed_gain, 3, plan.max_seed_count)
        for plan in plans
    )
    total_serving_cost = sum(plan.serving_cost * plan.max_seed_count for plan in plans)
    servable_fraction = min(1, compute_max_serving_cost(budget_seconds) / max(total_serving_cost, 1e-9))
    return max(
        required_core_seconds / worker_count,
        min(
            servable_fraction * sum(plan.estimated_seconds * plan.max_seed_count for plan in plans) / worker_count,
            POLICY.base_extra_seed_fraction * _compute_model_size_factor(budget_seconds) * budget_seconds,
        ),
        *(plan.estimated_seconds for plan in plans),
    )


@dataclass(kw_only=True)
class RefitScheduler:
    """The `TaskScheduler` of the refit. The `trial_number` of each of its tasks is the seed index."""

    plans: Sequence[RefitPlan]
    deadline: Deadline
    reserved_seconds: float
    max_serving_cost: float = math.inf  # microseconds per row, above which no extra seed is added
    fit_timeout: float = math.inf
    allows_multithreading: bool = False  # a fit may use the cores of idle workers
    results: list[TaskResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._seed_counts: Counter[str] = Counter()  # started fits, by member name
        self._fit_seconds = {plan.task.member_name: plan.estimated_seconds for plan in self.plans}

    @property
    def remaining_seconds(self) -> float:
        return self.deadline.remaining_seconds - self.reserved_seconds

    @property
    def is_busy(self) -> bool:
        return self._seed_counts.total() > len(self.results)

    @property
    def is_finished(self) -> bool:
        """Whether to stop. The first fit of each member is awaited even after the deadline."""
        first_results = [result for result in self.results if result.key[1] == 0]
        return (
            self.deadline.is_interrupted
            or any(result.error for result in first_results)
            or (len(first_results) == len(self.plans) and self.remaining_seconds <= 0)
        )

    def create_next_task(self, worker_count: int) -> FitTask | None:
        if unstarted_plans := [plan for plan in self.plans if not self._seed_counts[plan.task.member_name]]:
            plan = max(unstarted_plans, key=lambda plan: plan.estimated_seconds)
            soft_timeout_seconds = max(self.remaining_seconds, 1.5 * plan.estimated_seconds + 0.5)
        elif eligible_plans := list(filter(self._can_add_seed, self.plans)):
            plan = max(eligible_plans, key=self._compute_gain_per_second)
            soft_timeout_seconds = math.inf  # an extra seed that misses the deadline is discarded, not stopped early
        else:
            return None
        seed_index = self._seed_counts[plan.task.member_name]
        self._seed_counts[plan.task.member_name] += 1
        return replace(
            plan.task,
            trial_number=seed_index,
            seed=plan.task.seed + seed_index,
            thread_count=max(1, worker_count // sum(plan.max_seed_count for plan in self.plans))
            if self.allows_multithreading and self.deadline.has_time_budget
            else 1,
            soft_timeout_seconds=soft_timeout_seconds,
            hard_timeout_seconds=self.fit_timeout,
        )

    def record_result(self, result: TaskResult) -> None:
        self.results.append(result)
        self._fit_seconds[result.key[0]] = result.duration_seconds

    def _can_add_seed(self, plan: RefitPlan) -> bool:
        serving_cost = sum(other.serving_cost * self._seed_counts[other.task.member_name] for other in self.plans)
        return (
            self._seed_counts[plan.task.member_name] < plan.max_seed_count
            and plan.serving_cost + serving_cost < self.max_serving_cost
            and self._fit_seconds[plan.task.member_name] < self.remaining_seconds
        )

    def _compute_gain_per_second(self, plan: RefitPlan) -> float:
        """Return the gain per second of one more seed. The variance of the average is proportional to 1 / seeds."""
        seed_count = self._seed_counts[plan.task.member_name]
        return plan.expected_gain / (seed_count * (seed_count + 1)) / (self._fit_seconds[plan.task.member_name] + 0.01)
