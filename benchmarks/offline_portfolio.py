"""Learn the order of the portfolio from the cache of `benchmarks.offline_cache`, and confirm it on other tables.

    python -m benchmarks.offline_portfolio CACHE_DIRECTORY [--tasks binary ...]

For each task, configurations are selected greedily by their gain per second. The printed table compares that order with
the families' own priorities, at several fractions of the time that the families' portfolios take. Each third of the
tables is scored with an order that was learned on the other two.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap

from benchmarks.offline_cache import POOL
from voting_mlflow.ensemble.weights import WeightObjective
from voting_mlflow.formatting import format_text_table
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target

_PORTFOLIO_SIZE = 4
_FOLD_COUNT = 3
_PENALTY_PER_SECOND = 0.003  # in relative error
_TIME_FRACTIONS = (0.2, 0.4, 0.7, 1.0)
_METRIC_NAMES = {"binary": "roc_auc", "multiclass": "log_loss", "regression": "rmse"}
_CHEAP_NAMES = ["linear0", "tree0", "knn0"]  # the scheduler runs these after the first trial
# The order in which the scheduler follows the families' own priorities.
_PRIORITY_ORDER = [
    "lightgbm0",
    *_CHEAP_NAMES,
    "mlp0",
    "svm0",
    "extra_trees0",
    "lightgbm1",
    "mlp1",
    "mlp2",
    "svm1",
    "lightgbm2",
]
_DEFAULT_ORDER = list(dict.fromkeys([*_PRIORITY_ORDER, *(name for name in POOL if not POOL[name]["params"])]))


@dataclass(frozen=True)
class CachedTask:
    """The cached predictions for one training sample of a table."""

    task: str
    arrays: dict[str, np.ndarray]

    def get_fit_seconds(self, name: str) -> float:
        return self.arrays.get(f"{name}/cost", [0.0])[0]

    def compute_log_error(self, order: list[str], time_fraction: float = np.inf) -> float:
        """Return the log of the test error of the vote over the configurations that fit in the time."""
        names = [name for name in order if f"{name}/oof" in self.arrays] or ["tree0"]
        max_seconds = time_fraction * sum(map(self.get_fit_seconds, _DEFAULT_ORDER))
        names = names[: max(1, np.count_nonzero(np.cumsum([*map(self.get_fit_seconds, names)]) <= max_seconds))]
        oof_scores = [self.arrays[f"{name}/oof"] for name in names]
        objective = WeightObjective.from_member_scores(oof_scores, self._get_ground_truth("oof_y"), "soft")
        weights = objective.solve_weights(np.arange(len(names))).weights
        scores = np.tensordot(weights, [self.arrays[f"{name}/test"] for name in names], axes=1)
        score = self._get_ground_truth("test_y").compute_score(
            METRICS[_METRIC_NAMES[self.task]], Predictions.from_scores(scores)
        )
        return float(np.log(1 - score if self.task == "binary" else score))

    def _get_ground_truth(self, key: str) -> GroundTruth:
        classes = () if self.task == "regression" else tuple(range(self.arrays["tree0/oof"].shape[1]))
        return GroundTruth(
            Target(Column("y", "number"), classes, _METRIC_NAMES[self.task]),
            self.arrays[key],
            np.ones(len(self.arrays[key])),
        )


def compute_log_errors(tables: list[list[CachedTask]], order: list[str], time_fraction: float = np.inf) -> np.ndarray:
    """Return each table's mean log error over its training samples."""
    return np.array([np.mean([sample.compute_log_error(order, time_fraction) for sample in table]) for table in tables])


def learn_order(tables: list[list[CachedTask]]) -> list[str]:
    """Return the configurations in the order of greedy selection by mean log error plus a penalty for time."""
    penalties = {
        name: _PENALTY_PER_SECOND * np.mean([sample.get_fit_seconds(name) for table in tables for sample in table])
        for name in POOL
    }
    order: list[str] = []
    for _ in range(_PORTFOLIO_SIZE):
        scheduled_names = [*order, *_CHEAP_NAMES] if order else []
        losses = {
            name: compute_log_errors(tables, [*scheduled_names, name]).mean() + penalties[name]
            for name in POOL
            if name not in scheduled_names
        }
        order.append(min(losses, key=losses.__getitem__))
    return order


def compare_with_default(tables: list[list[CachedTask]], order: list[str], time_fraction: float) -> np.ndarray:
    """Return each table's log error ratio of `order` to the default order."""
    scheduled_order = list(dict.fromkeys([order[0], *_CHEAP_NAMES, *order, *_DEFAULT_ORDER]))
    return compute_log_errors(tables, scheduled_order, time_fraction) - compute_log_errors(
        tables, _DEFAULT_ORDER, time_fraction
    )


def cross_validate_order(tables: list[list[CachedTask]]) -> np.ndarray:
    """Return log error ratios, shape (time fractions, tables), each from an order learned without that table."""
    log_ratios = np.empty((len(_TIME_FRACTIONS), len(tables)))
    for fold in range(_FOLD_COUNT):
        order = learn_order([table for index, table in enumerate(tables) if index % _FOLD_COUNT != fold])
        log_ratios[:, fold::_FOLD_COUNT] = [
            compare_with_default(tables[fold::_FOLD_COUNT], order, time_fraction) for time_fraction in _TIME_FRACTIONS
        ]
    return log_ratios


def format_ratio(log_ratios: np.ndarray) -> str:
    """Return the geometric mean ratio with its 90% bootstrap interval over tables."""
    low, high = bootstrap((log_ratios,), np.mean, confidence_level=0.9, method="percentile", rng=0).confidence_interval
    return f"{np.exp(log_ratios.mean()):.3f} ({np.exp(low):.3f} to {np.exp(high):.3f}) on {len(log_ratios)}"


def load_tables(task_directory: Path) -> list[list[CachedTask]]:
    """Return the training samples of each cached table, in alphabetical order."""
    return [
        [CachedTask(task_directory.name, dict(np.load(path))) for path in sorted(table_directory.glob("*.npz"))]
        for table_directory in sorted(task_directory.iterdir())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline_portfolio")
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--tasks", nargs="+", default=list(_METRIC_NAMES))
    arguments = parser.parse_args()
    rows = []
    for task in arguments.tasks:
        tables = load_tables(arguments.cache_directory / task)
        print(task, *(POOL[name] for name in learn_order(tables)), sep="\n")
        log_ratios = cross_validate_order(tables)
        rows.append({"task": task} | dict(zip(map(str, _TIME_FRACTIONS), map(format_ratio, log_ratios), strict=True)))
    print(format_text_table(rows))


if __name__ == "__main__":
    main()
