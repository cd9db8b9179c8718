"""Tests of the first run on a machine: the kernel cache, and the default search with a real time budget."""

import json
import shutil
import sys

import pytest
from processes import ROOT, run_command
from samples import make_labeled_table

KERNEL_SCRIPT = """
import numpy as np
from voting_mlflow.runtime import voting
print(voting.softmax(np.zeros((1, 4)))[0, 0], sum(voting._apply_softmax_in_place.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_kernel_cache_is_keyed_by_code_and_survives_corruption(tmp_path):
    def run_kernel(source_directory, cache_directory=tmp_path / "cache"):
        environment = {"PYTHONPATH": str(source_directory), "XDG_CACHE_HOME": str(cache_directory)}
        return run_command(sys.executable, "-c", KERNEL_SCRIPT, cwd=tmp_path, **environment).stdout.split()

    copy_directory = tmp_path / "clone"
    shutil.copytree(ROOT / "voting_mlflow", copy_directory / "voting_mlflow")
    assert run_kernel(ROOT) == ["0.25", "0"]
    assert run_kernel(copy_directory) == ["0.25", "1"]

    (kernel_path,) = tmp_path.glob("cache/voting_mlflow/kernels/*")
    kernel_path.write_bytes(kernel_path.read_bytes()[:-9])
    assert run_kernel(copy_directory) == ["0.25", "0"]
    assert run_kernel(copy_directory, cache_directory=kernel_path) == ["0.25", "0"]  # a file is an unwritable cache

    source_path = copy_directory / "voting_mlflow/runtime/voting.py"
    source_path.write_text(source_path.read_text().replace("/= total", "/= 2 * total"))
    assert run_kernel(copy_directory) == ["0.125", "0"]


@pytest.mark.slow
def test_default_timed_search_tries_several_families_with_empty_cache(store, tmp_path):
    make_labeled_table(row_count=2000).to_csv("data.csv", index=False)
    command = ("voting-mlflow", "train", "data.csv", "--target", "churn", "--time-budget", 30, "--json")
    result = json.loads(run_command(*command, XDG_CACHE_HOME=str(tmp_path / "cache")).stdout)
    assert len(result["member_uris"]) >= 5
    assert result["holdout"]["ensemble"] > 0.9
