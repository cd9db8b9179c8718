"""Run benchmarks: `python -m benchmarks [NAME ...] [--data FILE --target COLUMN | --columns N] [--time-budget S]`."""

import argparse
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

BENCHMARK_NAMES = ("training", "verbs", "serving", "load", "reading", "voting", "driver", "explaining")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARK_NAMES)} (default: all)")
parser.add_argument("--data", type=Path, help="a Parquet or CSV table (default: 50,000 synthetic rows)")
parser.add_argument("--target", default="churn")
parser.add_argument("--columns", type=int, help="generate 5,000 rows with this many numeric columns instead")
parser.add_argument("--time-budget", type=float, default=60)
arguments = parser.parse_args()
root = Path(__file__).parents[1]
sys.path[:0] = [str(root), str(root / "tests/support")]
data_path = arguments.data and arguments.data.absolute()

with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{directory}/mlflow.db"
    os.environ["VOTING_MLFLOW_CHECKPOINTS"] = f"{directory}/checkpoints"
    from benchmarks.measuring import Workload
    from voting_mlflow.formatting import format_text_table

    workload = Workload.from_arguments(
        data_path, arguments.target, arguments.time_budget, column_count=arguments.columns
    )
    for name in arguments.names or BENCHMARK_NAMES:
        results = import_module(f"benchmarks.{name}").run_benchmark(workload)
        print(f"\n{name}\n{format_text_table(results)}", flush=True)
