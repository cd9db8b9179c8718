"""Compare `retrain` on 25% more rows with a new search, in duration and in test error.

    python -m benchmarks.retraining TABLE.parquet... [--time-budget S | --max-trials N]

Each table's target and time column are read from the suite's `manifest.json` beside it. A fifth of its rows is the test
set. The parent's search gets 80% of the rest. Durations cover the whole function call, including registering.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import voting_mlflow as vm
from voting_mlflow.formatting import format_text_table


def compute_error(model_uri: str, test: pd.DataFrame, target: str) -> float:
    """Return 1 - ROC AUC, the log loss or the RMSE, by task."""
    model = vm.load_model(model_uri)
    if not model.classes:
        return root_mean_squared_error(test[target], model.predict(test))
    y = pd.Index(map(str, model.classes)).get_indexer(pd.Index(test[target].astype(str)))
    probabilities = model.predict_proba(test)
    if len(model.classes) == 2:
        return 1 - roc_auc_score(y, probabilities[:, 1])
    return log_loss(y, probabilities, labels=range(len(model.classes)))


def measure_table(path: Path, search_options: dict[str, Any]) -> dict[str, Any]:
    entry = next(
        entry for entry in json.loads((path.parent / "manifest.json").read_text()) if entry["name"] == path.stem
    )
    table = pd.read_parquet(path).sample(frac=1, random_state=0)
    if time_column := entry.get("time_column"):
        table = table.sort_values(time_column)
    train = table[: int(0.8 * len(table))]
    test = table[len(train) :]
    options = {"task": entry["task"], "time_column": time_column, "model_name": path.stem, "verbose": False}
    parent = vm.train(train[: int(0.8 * len(train))], entry["target"], **options, **search_options)
    start_time = time.monotonic()
    retrained = vm.retrain_model(parent.model_uri, train, verbose=False)
    retrain_seconds = time.monotonic() - start_time
    searched = vm.train(train, entry["target"], **options, **search_options)
    search_seconds = time.monotonic() - start_time - retrain_seconds
    parent_error, retrained_error, searched_error = (
        compute_error(str(result.model_uri), test, entry["target"]) for result in (parent, retrained, searched)
    )
    return {
        "table": path.stem,
        "rows": len(train),
        "retrain_seconds": retrain_seconds,
        "search_seconds": search_seconds,
        "time_ratio": retrain_seconds / search_seconds,
        "error_ratio": retrained_error / searched_error,
        "parent_error_ratio": parent_error / searched_error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retraining")
    parser.add_argument("tables", nargs="+", type=lambda text: Path(text).absolute())
    parser.add_argument("--time-budget", type=float, help="of each search (default: 60)")
    parser.add_argument("--max-trials", type=int)
    parser.add_argument("--members")
    search_options = vars(parser.parse_args())
    paths = search_options.pop("tables")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
        os.environ["VOTING_MLFLOW_CHECKPOINTS"] = f"{directory}/checkpoints"
        results = []
        for path in paths:
            results.append(measure_table(path, search_options))
            print(json.dumps(results[-1]), flush=True)
    print(format_text_table(results))
    for name in ("time_ratio", "error_ratio", "parent_error_ratio"):
        print(f"Geometric mean of {name}: {statistics.geometric_mean(result[name] for result in results):.3f}")


if __name__ == "__main__":
    main()
