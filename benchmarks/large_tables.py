"""Compare `train` with one plain LightGBM fit on large tables: `python -m benchmarks.large_tables 200k 2m wide`.

A table is a synthetic one by name, or a Parquet file that is listed in the `manifest.json` beside it. Both contenders
run in their own processes, and are scored on the same test rows. The tables and the plain fits are cached.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet

_MIXED_ROW_COUNTS = {"20k": 20_000, "200k": 200_000, "1m": 1_000_000, "2m": 2_000_000, "10m": 10_000_000}
_WIDE_SHAPE = (20_000, 2000)
_CHUNK_ROW_COUNT = 200_000
_TEST_ROW_COUNT = 100_000
_TEST_SEED = 1_000_000
_LEVEL_COUNTS = (3, 8, 25, 60, 400, 5000)


def make_mixed_table(row_count: int, seed: int) -> pa.Table:
    """Return 10 float, 3 integer, 6 string and 1 date column, and a binary target with interactions."""
    rng = np.random.default_rng(seed)
    effect_rng = np.random.default_rng(0)
    numbers = rng.normal(size=(10, row_count))
    counts = rng.poisson([[2], [10], [50]], size=(3, row_count))
    days = rng.integers(0, 1000, row_count)
    columns: dict[str, Any] = {f"number_{index}": values for index, values in enumerate(numbers)}
    columns["number_9"] = pa.array(np.exp(numbers[9]), mask=rng.random(row_count) < 0.1)
    columns |= {f"count_{index}": values for index, values in enumerate(counts)}
    columns["date"] = (np.datetime64("2020-01-01") + days).astype("datetime64[us]")
    logits = numbers[0] + numbers[1] * numbers[2] + np.sin(2 * numbers[3]) + 0.4 * np.abs(numbers[4]) + 0.3 * numbers[9]
    logits += 0.2 * (counts[0] - 2) + 0.3 * (days % 7 < 2) - 1
    for index, level_count in enumerate(_LEVEL_COUNTS):
        codes = (level_count * rng.random(row_count) ** 2).astype(np.intp)
        columns[f"category_{index}"] = pa.array([f"level_{code}" for code in range(level_count)]).take(codes)
        logits += 0.4 * effect_rng.normal(size=level_count)[codes] * (numbers[5] if index == 2 else 1)
    return pa.table(columns | {"target": rng.logistic(size=row_count) < logits})


def make_wide_table(row_count: int, column_count: int, seed: int) -> pa.Table:
    """Return float columns, of which 40 determine a binary target, some of them only through products."""
    rng = np.random.default_rng(seed)
    numbers = rng.standard_normal((column_count, row_count), dtype=np.float32)
    signals = numbers[np.random.default_rng(0).permutation(column_count)[:40]]
    logits = np.linspace(0.5, 0.05, 34) @ signals[:34] + np.sin(2 * signals[34]) + 0.5 * np.abs(signals[35]) - 0.4
    logits += 0.7 * signals[0] * signals[36] + 0.7 * signals[37] * signals[38] + 0.5 * (signals[39] > 1)
    columns = {f"number_{index}": values.astype(np.float64) for index, values in enumerate(numbers)}
    return pa.table(columns | {"target": rng.logistic(size=row_count) < logits})


@dataclass(frozen=True)
class BenchmarkTable:
    """A directory with `train.parquet` and `test.parquet`."""

    directory: Path
    target: str = "target"
    task: str = "binary"


def prepare_table(name: str, cache_directory: Path) -> BenchmarkTable:
    """Write the training and test rows of the table `name`, unless they are cached."""
    table = BenchmarkTable(cache_directory / Path(name).stem)
    if name.endswith(".parquet"):
        manifest = json.loads(Path(name).with_name("manifest.json").read_text())
        entry = next(entry for entry in manifest if entry["file"] == Path(name).name)
        table = BenchmarkTable(table.directory, entry["target"], entry["task"])
    train_path = table.directory / "train.parquet"
    if (test_path := table.directory / "test.parquet").exists():
        return table
    table.directory.mkdir(parents=True, exist_ok=True)
    if name == "wide":
        pyarrow.parquet.write_table(make_wide_table(*_WIDE_SHAPE, 1), train_path, use_dictionary=False)
        test_rows = make_wide_table(10_000, _WIDE_SHAPE[1], _TEST_SEED)
    elif name in _MIXED_ROW_COUNTS:
        test_rows = make_mixed_table(_TEST_ROW_COUNT, _TEST_SEED)
        with pyarrow.parquet.ParquetWriter(train_path, test_rows.schema) as writer:
            for start in range(0, _MIXED_ROW_COUNTS[name], _CHUNK_ROW_COUNT):
                writer.write_table(make_mixed_table(min(_CHUNK_ROW_COUNT, _MIXED_ROW_COUNTS[name] - start), start + 1))
    else:
        rows = pyarrow.parquet.read_table(name)
        is_test = np.random.default_rng(0).random(len(rows)) < 0.2
        pyarrow.parquet.write_table(rows.filter(~is_test), train_path)
        test_rows = rows.filter(is_test)
    pyarrow.parquet.write_table(test_rows, test_path)
    return table


def compute_error(task: str, y: pd.Series, predictions: np.ndarray) -> float:
    """Return 1 - ROC AUC, the log loss or the RMSE. Probabilities are in the order of the sorted labels."""
    from sklearn import metrics

    if task == "regression":
        return metrics.root_mean_squared_error(y, predictions)
    return 1 - metrics.roc_auc_score(y, predictions[:, 1]) if task == "binary" else metrics.log_loss(y, predictions)


def fit_plain_model(table: BenchmarkTable) -> None:
    """Fit LightGBM with its defaults, and write its test error, with the table's Arrow size, to `plain_error.json`."""
    import lightgbm

    def convert_features(rows: pa.Table) -> pd.DataFrame:
        frame = rows.drop_columns(table.target).to_pandas(strings_to_categorical=True)
        dates = {name: frame[name].astype("int64") for name in frame.select_dtypes(["datetime", "datetimetz"])}
        return frame.assign(**dates).rename(columns=frame.columns.get_loc)

    train_rows = pyarrow.parquet.read_table(table.directory / "train.parquet")
    test_rows = pyarrow.parquet.read_table(table.directory / "test.parquet")
    arrow_mb = train_rows.nbytes / 1e6
    features = convert_features(train_rows)
    y = train_rows[table.target].to_pandas()
    del train_rows
    is_regression = table.task == "regression"
    model = (lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier)(verbosity=-1).fit(features, y)
    predictions = (model.predict if is_regression else model.predict_proba)(convert_features(test_rows))
    error = compute_error(table.task, test_rows[table.target].to_pandas(), predictions)
    (table.directory / "plain_error.json").write_text(json.dumps({"Arrow MB": arrow_mb, "plain error": error}))


def measure_process(arguments: list[str], directory: Path, max_mb: float) -> tuple[float, float]:
    """Run Python with `arguments`, and return its seconds and the peak proportional set size of its processes in MB."""
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory / 'mlflow.db'}",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    environment.pop("OMP_NUM_THREADS", None)
    if "--fit-plain" in arguments:  # on a busy machine, spinning threads would make the plain fit many times slower
        environment["OMP_WAIT_POLICY"] = "passive"
    start_time = time.perf_counter()
    peak_mb = 0.0
    with (directory / "output.txt").open("w") as output:
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=directory, env=environment, stdout=output, stderr=output
        )
        while process.poll() is None:
            if (peak_mb := max(peak_mb, _measure_pss_mb(process))) > max_mb:
                process.kill()
            time.sleep(0.25)
    if process.returncode:
        raise RuntimeError(f"Failed at a peak of {peak_mb:.0f} MB: {(directory / 'output.txt').read_text()[-2000:]}")
    return time.perf_counter() - start_time, peak_mb


def _measure_pss_mb(process: psutil.Process) -> float:
    try:
        return sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True))) / 1e6
    except psutil.Error:  # a process has just exited
        return 0.0


def measure_plain_fit(name: str, table: BenchmarkTable, max_mb: float) -> dict[str, float]:
    """Return the figures of the plain fit, which runs only if they are not cached."""
    if not (result_path := table.directory / "plain.json").exists():
        arguments = ["-m", "benchmarks.large_tables", name, "--fit-plain", "--cache", str(table.directory.parent)]
        seconds, peak_mb = measure_process(arguments, table.directory, max_mb)
        result = json.loads((table.directory / "plain_error.json").read_text())
        result_path.write_text(json.dumps(result | {"plain seconds": seconds, "plain peak MB": peak_mb}))
    return json.loads(result_path.read_text())


def measure_training(table: BenchmarkTable, budget_seconds: float, max_mb: float) -> dict[str, float]:
    """Run `train` with its defaults, and return its figures."""
    import mlflow

    import voting_mlflow as vm

    store_directory = table.directory.parent
    mlflow.set_tracking_uri(f"sqlite:///{store_directory / 'mlflow.db'}")
    client = mlflow.MlflowClient()
    client.search_experiments()  # create the store first, since that is a one-time cost of MLflow
    options = {
        "data": table.directory / "train.parquet",
        "target": table.target,
        "time_budget": budget_seconds,
        "model_name": table.directory.name,
    }
    arguments = ["-m", "voting_mlflow", "train", *(f"--{name}={value}" for name, value in options.items())]
    seconds, peak_mb = measure_process(arguments, store_directory, max_mb)
    test_rows = pd.read_parquet(table.directory / "test.parquet")
    y = test_rows.pop(table.target)
    model = vm.load_model(f"models:/{table.directory.name}/latest")
    predictions = model.predict(test_rows) if table.task == "regression" else model.predict_proba(test_rows)
    return {"error": compute_error(table.task, y, np.asarray(predictions)), "seconds": seconds, "peak MB": peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", help=f"{', '.join(_MIXED_ROW_COUNTS)}, wide, or a Parquet file")
    parser.add_argument("--budget", type=float, default=60, help="seconds; 0 only fills the cache")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "voting-mlflow-large-tables")
    parser.add_argument("--max-mb", type=float, default=12_000, help="a run that exceeds this memory is killed")
    parser.add_argument("--fit-plain", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.tables:
        name = str(Path(name).resolve()) if name.endswith(".parquet") else name
        table = prepare_table(name, arguments.cache.resolve())
        if arguments.fit_plain:
            fit_plain_model(table)
            continue
        result = measure_plain_fit(name, table, arguments.max_mb)
        if arguments.budget:
            result |= measure_training(table, arguments.budget, arguments.max_mb)
            result["limit MB"] = 1500 + 4 * result["Arrow MB"]
        figures = (f"{key} {value:{'.4f' if 'error' in key else '.0f'}}" for key, value in result.items())
        print(f"{table.directory.name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
