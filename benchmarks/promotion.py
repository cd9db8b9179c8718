"""Measure how often a retraining with no true gain is promoted: `python -m benchmarks.promotion`."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow import MlflowClient

import voting_mlflow as vm

ROW_COUNT = 400
RETRAINING_COUNT = 20
SEARCH_OPTIONS = {"members": "lightgbm,linear,tree", "max_trials": 6, "folds": 4, "n_jobs": 1, "verbose": False}


def make_table(seed: int, signal: float, row_count: int = ROW_COUNT) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(rng.normal(size=(row_count, 6)).round(4), columns=list("abcdef"))
    return features.assign(y=signal * (features.a + features.b * features.c) + rng.normal(size=row_count) > 0)


# Each returns a retraining's table and options. Only the second adds training rows, and those have no signal.
SCENARIOS: dict[str, Callable[[int], tuple[pd.DataFrame, dict[str, Any]]]] = {
    "new rows of noise, no holdout": lambda iteration: (make_table(iteration, 0), {"holdout": 0}),
    "appended rows of noise": lambda iteration: (
        make_table(0, 0, ROW_COUNT + 50 * RETRAINING_COUNT)[: ROW_COUNT + 50 * iteration],
        {},
    ),
    "new rows, weak signal, no holdout": lambda iteration: (make_table(100 + iteration, 0.3), {"holdout": 0}),
    "new rows, strong signal": lambda iteration: (make_table(200 + iteration, 1), {}),
    "the same rows, another seed": lambda iteration: (make_table(300, 1), {"seed": iteration}),
}


def count_promotions(name: str) -> int:
    """Return how many versions are promoted in a scenario, each compared with its predecessor."""
    promotion_count = 0
    model_name = f"scenario{list(SCENARIOS).index(name)}"
    for iteration in range(RETRAINING_COUNT + 1):
        data, options = SCENARIOS[name](iteration)
        result = vm.train(data, "y", model_name=model_name, promote=iteration > 0, **SEARCH_OPTIONS, **options)
        promotion_count += bool(result.promotion and result.promotion["promoted"])
        MlflowClient().set_registered_model_alias(model_name, "champion", str(result.version))
    return promotion_count


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
        os.environ["VOTING_MLFLOW_CHECKPOINTS"] = str(Path(directory, "checkpoints"))
        os.chdir(directory)
        for name in SCENARIOS:
            print(f"{name}: {count_promotions(name)} of {RETRAINING_COUNT} promoted", flush=True)


if __name__ == "__main__":
    main()
