"""New environments, built from a package index. They run in CI, or with VOTING_MLFLOW_FULL_TESTS=1."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import requests
from processes import ROOT, run_command, skip_unless_available, start_model_server
from samples import make_labeled_table, train_model

import voting_mlflow as vm

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def skip_without_package_index():
    skip_unless_available(os.environ.get("VOTING_MLFLOW_FULL_TESTS"), "a package index: set VOTING_MLFLOW_FULL_TESTS=1")


@pytest.fixture
def source_directory(tmp_path):
    shutil.copytree(
        ROOT / "voting_mlflow", tmp_path / "source/voting_mlflow", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "MLproject", "conda.yaml"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def test_mlflow_run_trains_from_git_url_in_uv_environment(store, source_directory, tmp_path):
    git = ("git", "-C", source_directory, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run_command(*git, *arguments)
    make_labeled_table().to_csv("data.csv", index=False)
    options = ("data=data.csv", "target=churn", "model_name=churn", "max_trials=1", "folds=2")
    command = (
        "mlflow",
        "run",
        source_directory.as_uri(),
        "--env-manager",
        "uv",
        *(f"-P{option}" for option in options),
    )
    run_command(*command, PYTHONPATH="", MLFLOW_ENV_ROOT=str(tmp_path / "environments"))
    new_rows = make_labeled_table(seed=1)
    assert (vm.load_model("models:/churn/1").predict(new_rows) == new_rows.churn).mean() > 0.75
    assert vm.lineage("models:/churn/1")["code"]["git_commit"] == run_command(*git, "rev-parse", "HEAD").stdout.strip()


def test_installed_wheel_trains_outside_checkout(store, source_directory, tmp_path):
    run_command("uv", "build", "--wheel", "source", "--out-dir", "dist", "--python", sys.executable)
    run_command("uv", "venv", "new", "--python", sys.executable)
    run_command("uv", "pip", "install", "--python", "new/bin/python", *tmp_path.glob("dist/*.whl"))
    assert list(tmp_path.glob("new/lib/*/site-packages/voting_mlflow/py.typed"))
    make_labeled_table().to_csv("data.csv", index=False)
    command = (
        "new/bin/voting-mlflow",
        "train",
        "data.csv",
        "--target",
        "churn",
        "--max-trials",
        1,
        "--folds",
        2,
        "--n-jobs",
        1,
    )
    result = json.loads(
        run_command(*command, "--members", "lightgbm", "--json", PYTHONDONTWRITEBYTECODE="", PYTHONPATH="").stdout
    )
    assert result["version"] == 1
    assert result["holdout"]["ensemble"] > 0.8
    assert 'pip install ".[catboost]"' in run_command(*command, "--members", "catboost", check=False).stderr


def test_model_serves_without_this_package_or_scikit_learn(store):
    result = train_model(make_labeled_table("spend"), "spend", ["linear", "lightgbm"], weights="uniform")
    model = vm.load_model(result.model_uri)
    with start_model_server(result.model_uri, "uv") as server:
        body = {"dataframe_records": [model.example], "params": {"output": "interval", "coverage": 0.8}}
        prediction = requests.post(f"{server.url}/invocations", json=body).json()["predictions"][0]
        environment = Path(re.search(r"source (\S+)/bin/activate", server.read_output())[1])
        installed_packages = {path.name for path in environment.glob("lib/*/site-packages/*")}
    assert prediction == pytest.approx(model.predict(model.example, "interval", 0.8).iloc[0].to_dict())
    assert "numba" in installed_packages
    assert not installed_packages & {"sklearn", "lightgbm", "voting_mlflow", "optuna"}
