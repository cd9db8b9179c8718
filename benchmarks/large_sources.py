"""Measure `evaluate` and `promote` against `predict` on a large table, and training on a table larger than memory.

Run it as `python -m benchmarks.large_sources`. It needs 3 GB of free memory and 1 GB of temporary disk space.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from benchmarks.measuring import measure_command
from voting_mlflow.formatting import format_text_table

_ROW_GROUP_ROW_COUNT = 250_000
_MODEL_URI = "models:/large/1"


def make_table(row_count: int, seed: int) -> pa.Table:
    """Return 14 numeric and 6 categorical columns, and a binary target."""
    rng = np.random.default_rng(seed)
    numbers = rng.normal(size=(14, row_count)).round(2)
    codes = rng.integers(12, size=(6, row_count))
    levels = pa.array([f"level {index}" for index in range(12)])
    log_odds = numbers[0] + numbers[1] * numbers[2] + np.sin(2 * numbers[3]) + codes[0] % 3 - 1
    return pa.table(
        {f"number_{index}": values for index, values in enumerate(numbers)}
        | {f"category_{index}": levels.take(values) for index, values in enumerate(codes)}
        | {"y": (rng.logistic(size=row_count) < log_odds).astype(np.int64)}
    )


def write_parquet(path: Path, row_count: int) -> None:
    """Write `row_count` rows, one row group at a time."""
    with pyarrow.parquet.ParquetWriter(path, make_table(1, 0).schema) as writer:
        for start in range(0, row_count, _ROW_GROUP_ROW_COUNT):
            writer.write_table(make_table(min(_ROW_GROUP_ROW_COUNT, row_count - start), seed=1 + start))


def measure_commands(row_count: int, limit_bytes: int, budget_seconds: float) -> None:
    """Print each command's duration and the peak memory of all its processes."""
    pyarrow.parquet.write_table(make_table(20_000, seed=0), "small.parquet")
    write_parquet(Path("large.parquet"), row_count)
    # Copies of one file make a table of twice the limit without the time to generate it.
    row_bytes = make_table(1000, 0).nbytes / 1000
    Path("huge").mkdir()
    for index in range(int(np.ceil(2 * limit_bytes / (row_bytes * row_count)))):
        Path(f"huge/{index:04}.parquet").hardlink_to("large.parquet")
    program = (sys.executable, "-m", "voting_mlflow")
    train = (*program, "train", "--target=y", f"--time-budget={budget_seconds}", "--json")
    commands = {
        "train on 20,000 rows": (*train, "small.parquet", "--model-name=large"),
        "predict": (*program, "predict", _MODEL_URI, "large.parquet", "--out=predictions.csv"),
        "evaluate": (*program, "evaluate", _MODEL_URI, "large.parquet"),
        "promote": (*program, "promote", _MODEL_URI, "large.parquet"),
        "train on twice the memory limit": ("prlimit", f"--data={limit_bytes}", *train, "huge"),
    }
    table = []
    for name, command in commands.items():
        seconds, peak_mb, output = measure_command(*command)
        table.append({"command": name, "seconds": seconds, "peak MB": peak_mb})
        print(table[-1], file=sys.stderr)
    print(format_text_table(table))
    print(*(note for note in json.loads(output.splitlines()[-1])["notes"] if "sample" in note), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--limit-gb", type=float, default=3.0)
    parser.add_argument("--time-budget", type=float, default=20.0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
        os.environ["VOTING_MLFLOW_CHECKPOINTS"] = f"{directory}/checkpoints"
        measure_commands(arguments.rows, int(arguments.limit_gb * 1e9), arguments.time_budget)


if __name__ == "__main__":
    main()
