"""Measure parsing and type inference for a CSV file against `pandas.read_csv`, each in a separate process."""

import sys

import numpy as np
from processes import run_command

from benchmarks.measuring import Workload
from voting_mlflow.formatting import Table

_PROGRAM = """
import sys, time
import pandas, psutil
from voting_mlflow import inspect
before, start = psutil.Process().memory_info().rss, time.perf_counter()
{call}
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(time.perf_counter() - start, (peak - before) / 1e6)
"""


def run_benchmark(workload: Workload) -> Table:
    results = []
    for row_count, has_line_breaks in ((100_000, False), (1_000_000, False), (1_000_000, True)):
        rows = workload.table.sample(row_count, replace=True, random_state=0)
        if has_line_breaks:
            rows["remark"] = np.resize(["no remark", 'Called twice.\nSaid "later", then left.', "paid"], row_count)
        rows.to_csv("rows.csv", index=False)
        for name, call in (
            ("inspect", "inspect('rows.csv', sys.argv[1])"),
            ("read_csv", "pandas.read_csv('rows.csv')"),
        ):
            outputs = [
                run_command(sys.executable, "-c", _PROGRAM.format(call=call), workload.target).stdout for _ in range(3)
            ]
            seconds, megabytes = min(tuple(map(float, output.split())) for output in outputs)
            results.append(
                {
                    "reader": name,
                    "rows": row_count,
                    "line breaks": has_line_breaks,
                    "seconds": seconds,
                    "added MB": megabytes,
                }
            )
    return results
