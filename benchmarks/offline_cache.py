"""Fit a pool of configurations once, and cache their out-of-fold and test predictions with their cost.

    python -m benchmarks.offline_cache CACHE_DIRECTORY SUITE_DIRECTORY ... [--rows 1500] [--seed 0] [--tasks binary ...]

A suite directory has a `manifest.json` that lists each table's `name`, `file`, `target` and `task`. Each table is
subsampled to `--rows` training rows, so a large table yields a small task with a precise test score. Cached tasks are
skipped. `benchmarks.offline_portfolio` reads the cache.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from voting_mlflow.commands.inputs import load_table
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.splits import TrainTestSplit, group_duplicate_rows
from voting_mlflow.execution.tasks import FitTask
from voting_mlflow.families.target_transforms import list_target_transforms
from voting_mlflow.metrics.resolution import apply_target_options
from voting_mlflow.options import resolve_options
from voting_mlflow.search.costs import CostModel
from voting_mlflow.training.problem import TrainingProblem, prepare_problem
from voting_mlflow.training.settings import build_training_settings

_BUDGET_SECONDS = 10.0  # sizes each fit
_MAX_TEST_ROW_COUNT = 5000
_SHALLOW_RANDOM_TREES = {
    "learning_rate": 0.03,
    "num_leaves": 7,
    "min_child_samples": 5,
    "colsample_bytree": 0.3,
    "subsample": 1.0,
    "extra_trees": True,
    "categories": "target",
    "pairs": False,
}
_PORTFOLIO_SIZES = {
    "linear": 2,
    "knn": 1,
    "svm": 4,
    "tree": 1,
    "random_forest": 1,
    "extra_trees": 2,
    "lightgbm": 6,
    "mlp": 4,
}
_VARIANTS: dict[str, list[dict[str, Any]]] = {
    "lightgbm": [
        _SHALLOW_RANDOM_TREES | {"learning_rate": 0.05, "pairs": True},
        _SHALLOW_RANDOM_TREES | {"learning_rate": 0.08, "num_leaves": 4, "colsample_bytree": 0.6},
        _SHALLOW_RANDOM_TREES
        | {"extra_trees": False, "num_leaves": 4, "subsample": 0.6, "min_child_samples": 20, "reg_lambda": 10.0},
        _SHALLOW_RANDOM_TREES | {"num_leaves": 16, "colsample_bytree": 0.7, "subsample": 0.7, "min_child_samples": 10},
    ],
    "linear": [{"C": 0.1, "inputs": "squashed"}, {"C": 0.3, "inputs": "ranks"}],
    "random_forest": [{"max_features": 0.15, "min_samples_leaf": 8}],
}
# By name, each configuration as an entry of its family's portfolio and the parameters that override that entry.
POOL = {
    f"{family}{number}": {"family": family, "index": index, "params": params}
    for family, size in _PORTFOLIO_SIZES.items()
    for number, (index, params) in enumerate(
        [*((index, {}) for index in range(size)), *((0, params) for params in _VARIANTS.get(family, []))]
    )
}


def prepare_task(table: pd.DataFrame, target: str, task: str) -> TrainingProblem:
    """Return the training problem of `table`, with five shuffled folds and no holdout."""
    options = resolve_options(
        "train", {"data": table, "target": target, "task": task, "time_column": "none", "folds": 5}
    )
    frame, read_context = load_table(options)
    dataset, metric = apply_target_options(build_dataset(frame, options, read_context)[0], options)
    split = TrainTestSplit(group_duplicate_rows(dataset), None, "none")
    return prepare_problem(split, metric, build_training_settings(options), budget_seconds=_BUDGET_SECONDS)


def fit_pool(problem: TrainingProblem, test_table: pd.DataFrame) -> dict[str, Any]:
    """Return the arrays to cache: the targets, and each configuration's predictions, fit time and serving cost."""
    job = problem.job
    target = job.data.target
    test_batch = problem.template_ensemble.encode_rows(problem.template_ensemble.schema.parse_rows(test_table))
    test_y = test_table[target.column.name].to_numpy()
    arrays = {
        "oof_y": job.data.y[job.validation_indices],
        "test_y": pd.Index(target.classes).get_indexer(test_y) if target.classes else test_y,
    }
    transforms = () if target.classes else list_target_transforms(job.data.y, "rmse")
    for name, entry in POOL.items():
        family = job.families[entry["family"]]
        portfolio = family.get_portfolio(job.metadata)
        if entry["index"] >= len(portfolio):
            continue
        params = family.default_params | portfolio[entry["index"]][1] | entry["params"]
        params |= {"target": transforms[entry["index"] % len(transforms)]} if transforms else {}
        params = CostModel(job.families, job.metadata).scale_params_to_budget(entry["family"], params)
        start_time = time.process_time()
        results = [
            job.run_task(
                FitTask(member_name=entry["family"], trial_number=0, fold=fold, params=params, seed=len(arrays) + fold)
            )
            for fold in range(len(job.folds))
        ]
        fit_seconds = time.process_time() - start_time - sum(result.compilation_seconds for result in results)
        if any(result.error for result in results):
            continue
        scores = np.concatenate([result.scores for result in results])
        link, arrays[f"{name}/oof"] = job.calibrate_scores(
            entry["family"], params, results[0].link_type, scores, job.validation_indices
        )
        test_scores = np.mean([result.predictor.predict(test_batch) for result in results], axis=0)
        arrays[f"{name}/test"] = link.transform_scores(test_scores)
        arrays[f"{name}/cost"] = [
            max(fit_seconds, 0.01),
            sum(result.predictor.estimate_row_microseconds() for result in results),
        ]
    return arrays


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.offline_cache")
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("suite_directories", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks", nargs="+", default=["binary", "multiclass", "regression"])
    arguments = parser.parse_args()
    for suite_directory in arguments.suite_directories:
        for entry in json.loads((suite_directory / "manifest.json").read_text()):
            path = arguments.cache_directory / entry["task"] / entry["name"] / f"{arguments.rows}-{arguments.seed}.npz"
            if path.exists() or entry["task"] not in arguments.tasks:
                continue
            table = pd.read_parquet(suite_directory / entry["file"])
            train_table, test_table = train_test_split(
                table,
                train_size=min(arguments.rows, int(0.7 * len(table))),
                random_state=arguments.seed,
                stratify=None if entry["task"] == "regression" else table[entry["target"]],
            )
            arrays = fit_pool(
                prepare_task(train_table, entry["target"], entry["task"]), test_table[:_MAX_TEST_ROW_COUNT]
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **arrays)
            print(path, flush=True)


if __name__ == "__main__":
    main()
