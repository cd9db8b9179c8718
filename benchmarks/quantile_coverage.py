"""Print the fraction of held-out targets at or below each predicted quantile, for a suite's regression tables.

python -m benchmarks.quantile_coverage SUITE_DIRECTORY
"""

import json
import sys
from pathlib import Path

import pandas as pd

import voting_mlflow as vm

LEVELS = [0.05, 0.1, 0.5, 0.9, 0.95]
MAX_TRAINING_ROW_COUNT = 3000


def measure_coverage(table: pd.DataFrame, target_name: str) -> pd.Series:
    """Return the coverage of each level in percent, for a vote of LightGBM and a linear model."""
    table = table.dropna(subset=target_name).sample(frac=1, random_state=0)
    target = table.pop(target_name)
    row_count = min(MAX_TRAINING_ROW_COUNT, int(0.7 * len(table)))
    regressor = vm.TunedVotingRegressor(["lightgbm", "linear"], max_trials=1, folds=4, n_jobs=1, random_state=0)
    regressor.fit(table[:row_count], target[:row_count])
    return 100 * regressor.predict_quantiles(table[row_count:], LEVELS).ge(target[row_count:], axis=0).mean()


def main() -> None:
    directory = Path(sys.argv[1])
    coverages = pd.DataFrame(
        {
            entry["name"]: measure_coverage(pd.read_parquet(directory / entry["file"]), entry["target"])
            for entry in json.loads((directory / "manifest.json").read_text())
            if entry["task"] == "regression"
        }
    ).T
    errors = (coverages - [100 * level for level in LEVELS]).abs()
    coverages.loc["mean"] = coverages.mean()
    coverages.loc["mean absolute error"] = errors.mean()
    print(coverages.round(1).to_string())


if __name__ == "__main__":
    main()
