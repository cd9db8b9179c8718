"""End-to-end tests: `mlflow run` from another directory, then `mlflow models serve`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import requests
from processes import ROOT, run_command, start_model_server
from samples import make_labeled_table

import voting_mlflow as vm

PROJECT = ("mlflow", "run", ROOT, "--env-manager", "local")
ROWS = json.loads(
    make_labeled_table(row_count=3).drop(columns="churn").astype({"joined": str}).to_json(orient="records")
)


def build_parameter_arguments(**values):
    return [argument for name, value in values.items() for argument in ("-P", f"{name}={value}")]


@pytest.fixture(scope="module")
def project_run(shared_store):
    make_labeled_table().assign(user_id=range(300)).to_csv("my data.csv", index=False)
    declared_parameters = build_parameter_arguments(
        data="my data.csv", target="Churn", model_name="churn", time_budget=300, max_trials=1, folds=2
    )
    undeclared_parameters = build_parameter_arguments(
        members="linear,lightgbm,mlp", weights="uniform", experiment="from-config"
    )
    return run_command(
        *PROJECT,
        "--experiment-name",
        "from-launcher",
        "--run-name",
        "my name",
        *declared_parameters,
        *undeclared_parameters,
    )


@pytest.fixture(scope="module")
def invocations_url(project_run):
    with start_model_server("models:/churn/1") as server:
        yield f"{server.url}/invocations"


def test_train_reuses_run_created_by_mlflow_run(project_run, shared_store):
    parent = shared_store.get_run(shared_store.get_model_version("churn", "1").run_id)
    assert (parent.info.run_name, parent.info.status) == ("my name", "FINISHED")
    assert (parent.data.params["time_budget"], parent.data.params["config.time_budget"]) == ("300", "300.0")
    assert shared_store.get_experiment(parent.info.experiment_id).name == "from-launcher"
    assert len(shared_store.search_runs([parent.info.experiment_id])) == 4
    assert "'from-config' is not used" in project_run.stderr and "Warning" not in project_run.stderr
    assert "holdout_roc_auc" in project_run.stdout and "#/models/churn/versions/1" in project_run.stdout


@pytest.mark.slow
def test_paths_resolve_against_caller_directory_and_missing_file_fails_run(project_run, shared_store):
    run_command(
        *PROJECT,
        "-e",
        "predict",
        *build_parameter_arguments(model_uri="models:/churn/1", data="my data.csv", out="out.csv", keep="user_id"),
    )
    assert pd.read_csv("out.csv").shape == (300, 2)
    failed = run_command(*PROJECT, *build_parameter_arguments(data="absent.csv", target="y"), check=False)
    assert "absent.csv does not exist" in failed.stderr
    assert sorted(mlflow_run.info.status for mlflow_run in shared_store.search_runs(["0"])) == ["FAILED", "FINISHED"]


@pytest.mark.slow
def test_command_prints_json_and_one_line_errors(project_run):
    decision = json.loads(run_command("voting-mlflow", "promote", "models:/churn/1", "my data.csv", "--json").stdout)
    assert decision["promoted"] is True
    assert decision["rows"] == 300
    assert "digest" in run_command("voting-mlflow", "lineage", "models:/churn@champion").stdout
    assert "No column has drifted" in run_command("voting-mlflow", "evaluate", "models:/churn/1", "my data.csv").stdout
    for arguments in (("inspect", "my data.csv", "--target", "nope"), ("train", "--time-budgt", "3")):
        process = run_command("voting-mlflow", *arguments, check=False)
        assert (process.returncode, process.stdout, process.stderr.count("\n")) == (2, "", 1)


def post_rows(url, encoding, rows, output="proba"):
    table = pd.DataFrame(rows, dtype=object)
    if encoding == "csv":
        return requests.post(url, table.to_csv(index=False), headers={"Content-Type": "text/csv"})
    bodies = {
        "split": {"dataframe_split": {"columns": list(table), "data": [list(row.values()) for row in rows]}},
        "records": {"dataframe_records": rows},
        "instances": {"instances": rows},
        "rows": {"inputs": rows},
        "columns": {"inputs": {name: [row[name] for row in rows] for name in rows[0]}},
    }
    return requests.post(url, json=bodies[encoding] | {"params": {"output": output}})


def replace_first_row(**values):
    return [ROWS[0] | values, *ROWS[1:]]


# For each case, the request's rows and their canonical equivalent.
REQUESTS = {
    "plain": (ROWS, ROWS),
    "one row": (ROWS[:1], ROWS[:1]),
    "a decimal for an integer": (replace_first_row(age=41.7), replace_first_row(age=41.7)),
    "an integer for a decimal": (replace_first_row(income=50), replace_first_row(income=50.0)),
    "numbers as text": (replace_first_row(age="41", income="1,050.5"), replace_first_row(age=41, income=1050.5)),
    **{f"a null in {name}": (replace_first_row(**{name: None}),) * 2 for name in ROWS[0]},
    "nulls in every row": ([row | {"age": None, "color": None, "member": None} for row in ROWS],) * 2,
    "one row with nulls": (replace_first_row(member=None, joined=None)[:1],) * 2,
    "false as text": (replace_first_row(member="false"), replace_first_row(member=False)),
    "one for true": (replace_first_row(member=1), replace_first_row(member=True)),
    "leading zeros": (replace_first_row(branch="007"),) * 2,
    "a code as a number": (replace_first_row(branch=100), replace_first_row(branch="100")),
    "the category NA": (replace_first_row(color="NA"),) * 2,
    "an unseen category": (replace_first_row(color="green"), replace_first_row(color="mauve")),
    "a number for a category": (replace_first_row(color=7), replace_first_row(color="mauve")),
    "a time zone": (
        replace_first_row(joined="2021-03-01T02:00:00+02:00"),
        replace_first_row(joined="2021-03-01 02:00"),
    ),
    "epoch milliseconds": (replace_first_row(joined=1614556800000), replace_first_row(joined="2021-03-01")),
    "all text": ([{name: None if value is None else str(value) for name, value in row.items()} for row in ROWS], ROWS),
    "reordered": ([dict(reversed(row.items())) for row in ROWS], ROWS),
    "extra and ignored columns": ([row | {"user_id": 1, "other": "x"} for row in ROWS], ROWS),
}
ENCODINGS = ["split", "records", "instances", "rows", "columns", "csv"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_valid_requests_return_expected_predictions(invocations_url, encoding):
    model = vm.load_model("models:/churn/1")
    for case_name, (request_rows, equivalent_rows) in REQUESTS.items():
        response = post_rows(invocations_url, encoding, request_rows)
        assert response.ok, (case_name, response.text)
        predictions = response.json()["predictions"]
        if encoding == "csv":  # it cannot carry parameters
            assert predictions == model.predict(equivalent_rows).tolist(), case_name
        else:
            np.testing.assert_array_equal(
                pd.DataFrame(predictions)[["no", "yes"]], model.predict_proba(equivalent_rows), case_name
            )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_invalid_request_returns_400_with_cause(invocations_url, encoding):
    misspelled_rows = [{name.replace("income", "incme"): value for name, value in row.items()} for row in ROWS]
    for rows, cause in ((misspelled_rows, "income"), ([*ROWS, ROWS[0] | {"age": "old"}], "'age', row 4")):
        response = post_rows(invocations_url, encoding, rows)
        assert (response.status_code, cause in response.json()["message"].rpartition("Error:")[2]) == (400, True), (
            response.text
        )


def test_ragged_csv_returns_400(invocations_url):
    header, row = pd.DataFrame(ROWS[:1]).to_csv(index=False).splitlines()
    response = requests.post(invocations_url, f"{header}\n7,{row}\n", headers={"Content-Type": "text/csv"})
    assert (response.status_code, "7 fields, but the table has 6 columns" in response.text) == (400, True)


def test_rest_server_supports_every_output_and_parquet(invocations_url):
    model = vm.load_model("models:/churn/1")
    for output in ("members", "details", "contributions", "reasons"):
        assert post_rows(invocations_url, "records", ROWS, output).json()["predictions"] == model.predict(
            ROWS, output
        ).to_dict("records")
    body = {"dataframe_records": ROWS, "params": {"output": "reasons", "top": 1}}
    assert list(requests.post(invocations_url, json=body).json()["predictions"][0])[-1] == "effect_1"
    assert post_rows(invocations_url, "records", ROWS, "interval").status_code == 400
    body = io.BytesIO(make_labeled_table(row_count=3).to_parquet())
    response = requests.post(invocations_url, body, headers={"Content-Type": "application/vnd.apache.parquet"})
    assert response.json()["predictions"] == model.predict(ROWS).tolist()
