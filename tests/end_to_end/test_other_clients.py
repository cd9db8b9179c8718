"""A saved model under Spark and older MLflow clients, and training under autologging."""

import json
import os
import shutil
import sys

import mlflow
import numpy as np
import pytest
from processes import run_command, skip_unless_available
from samples import make_classifier, make_labeled_table, make_regressor

import voting_mlflow as vm

pytestmark = pytest.mark.slow

TABLE = make_labeled_table("spend").drop(columns="joined")
TABLE.insert(0, "customer_id", range(1000, 1000 + len(TABLE)))
FEATURES = ["age", "income", "color", "branch", "member"]
_CLIENT_SCRIPT = """
import importlib.util, json, sys
import mlflow.pyfunc, pandas
assert importlib.util.find_spec("voting_mlflow") is None
rows = pandas.read_parquet("rows.parquet")
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(rows, params={"output": "interval"}).to_dict("list")))
"""
_AUTOLOG_SCRIPT = """
import mlflow
mlflow.autolog(log_models=False)
from samples import make_features_and_target, make_labeled_table, make_regressor, train_model
train_model(make_labeled_table("spend"), "spend", ["linear", "xgboost"])
make_regressor(["lightgbm"]).fit(*make_features_and_target("spend"))
import xgboost
xgboost.XGBRegressor(n_estimators=1).fit([[0], [1]], [0, 1])
"""


def save_linear_model(directory, columns):
    vm.save_model(make_regressor(["linear"]).fit(TABLE[columns], TABLE.spend), directory)
    return str(directory)


@pytest.fixture
def spark(tmp_path, monkeypatch):
    skip_unless_available(shutil.which("java"), "Java")
    from pyspark.sql import SparkSession

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    with SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate() as session:
        yield session


def test_spark_udf_matches_model_or_raises_for_each_call_style(spark, tmp_path):
    from pyspark.sql.functions import struct

    frame = spark.createDataFrame(TABLE)
    path_with_id = save_linear_model(tmp_path / "a", ["customer_id", *FEATURES])
    path_without_id = save_linear_model(tmp_path / "b", FEATURES)
    udf, udf_without_id = (
        mlflow.pyfunc.spark_udf(spark, directory, result_type="double") for directory in (path_with_id, path_without_id)
    )
    calls = [
        udf(*frame.columns),
        udf(struct(*frame.columns[::-1])),
        udf(struct(*FEATURES)),
        udf_without_id(),
        udf_without_id(*FEATURES),
    ]
    predictions = np.array(frame.select(*calls).collect())
    np.testing.assert_array_equal(predictions.T, [vm.load_model(path_with_id).predict(TABLE)] * len(calls))
    with pytest.raises(mlflow.MlflowException, match="optional columns"):
        udf()
    with pytest.raises(Exception, match="Pass them by name"):
        frame.select(udf(*FEATURES)).collect()


def test_spark_udf_infers_scalar_result_type(spark, tmp_path):
    frame = spark.createDataFrame(TABLE[FEATURES])
    is_high = TABLE.spend > 100
    targets = [is_high.map({True: "high", False: "low"}), is_high, is_high.astype(int), TABLE.spend]
    for index, y in enumerate(targets):
        model = (make_regressor if y is targets[-1] else make_classifier)(["linear"]).fit(TABLE[FEATURES], y)
        vm.save_model(model, tmp_path / f"model-{index}")
        udf = mlflow.pyfunc.spark_udf(spark, str(tmp_path / f"model-{index}"))
        assert [row[0] for row in frame.select(udf()).collect()] == model.predict(TABLE[FEATURES]).tolist()


def test_autologging_creates_run_only_for_user_fit(store):
    run_command(sys.executable, "-c", _AUTOLOG_SCRIPT)
    runs = store.search_runs([experiment.experiment_id for experiment in store.search_experiments()])
    assert len(runs) == 4  # the training run, its two members, and the last line's fit
    assert ["mlflow.autologging" in run.data.tags for run in runs] == [True, False, False, False]


@pytest.mark.parametrize("version", ["2.22.1", "3.0.1"])
def test_older_mlflow_loads_model_and_predicts(version, tmp_path, monkeypatch):
    skip_unless_available(os.environ.get("VOTING_MLFLOW_FULL_TESTS"), "a package index: set VOTING_MLFLOW_FULL_TESTS=1")
    monkeypatch.chdir(tmp_path)
    directory = save_linear_model(tmp_path / "model", ["customer_id", *FEATURES])
    pins = [pin for pin in (tmp_path / "model/requirements.txt").read_text().split() if "mlflow" not in pin]
    run_command("uv", "venv", "old", "--python", sys.executable)
    run_command("uv", "pip", "install", "--python", "old/bin/python", f"mlflow-skinny=={version}", *pins)
    TABLE.to_parquet("rows.parquet")
    predictions = json.loads(run_command("old/bin/python", "-c", _CLIENT_SCRIPT, directory, PYTHONPATH="").stdout)
    for name, expected in vm.load_model(directory).predict(TABLE, "interval").items():
        np.testing.assert_allclose(predictions[name], expected, rtol=1e-6)
