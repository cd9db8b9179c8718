"""What `train`, `tune` and `evaluate` log to a store, and what `lineage` reads from it."""

import json
import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from samples import QUICK_OPTIONS, make_labeled_table, train_model
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, MinMaxScaler

import voting_mlflow as vm
from voting_mlflow.options import resolve_options
from voting_mlflow.tracking.lineage import serialize_options

TRAINING_TABLE = make_labeled_table(row_count=400)
TEST_TABLE = make_labeled_table(seed=1)
MEMBERS = ["linear", "tree", "lightgbm"]


@pytest.fixture(scope="module")
def result(shared_store):
    TRAINING_TABLE.to_csv("customers.csv", index=False)
    return train_model(
        "customers.csv", "churn", MEMBERS, max_trials=4, n_jobs=2, test_data=TEST_TABLE, model_name="churn"
    )


def get_child_runs(client, result):
    return {
        run.info.run_name: run for run in client.search_runs(["0"], f"tags.`mlflow.parentRunId` = '{result.run_id}'")
    }


def test_train_logs_run_trials_and_model_for_each_member(result, shared_store):
    runs = get_child_runs(shared_store, result)
    parent = shared_store.get_run(result.run_id)
    assert set(MEMBERS) | set(result.weights) == set(runs) == set(result.member_uris)
    for name, run in runs.items():
        assert run.info.status == "FINISHED"
        assert {key for key in run.data.metrics if key.startswith(("oof", "holdout"))} <= set(parent.data.metrics)
        assert run.data.metrics["weight"] == parent.data.metrics[f"weight/{name}"] == result.weights.get(name, 0)
        assert run.data.metrics["latency_ms"] > 0 < run.data.metrics["size_mb"]
        assert mlflow.load_table("tables/trials.json", [run.info.run_id]).trial.tolist() == [0, 1, 2, 3]
        score = metrics.roc_auc_score(
            TEST_TABLE.churn, vm.load_model(result.member_uris[name]).predict_proba(TEST_TABLE)[:, 1]
        )
        assert (
            run.data.metrics["holdout_roc_auc"]
            == parent.data.metrics[f"member/{name}/holdout_roc_auc"]
            == pytest.approx(score)
        )


def test_reported_score_and_weights_match_served_model(result):
    model = vm.load_model(result.model_uri)
    assert model.weights == result.weights
    assert sum(result.weights.values()) == pytest.approx(1) and min(result.weights.values()) > 0
    assert result.holdout["ensemble"] == pytest.approx(
        metrics.roc_auc_score(TEST_TABLE.churn, model.predict_proba(TEST_TABLE)[:, 1])
    )


def test_version_has_summary_tags_and_lineage_has_member_details(result, shared_store):
    version = shared_store.get_model_version("churn", "1")
    lineage = vm.lineage(result.model_uri)
    assert not version.aliases
    assert float(version.tags["holdout_roc_auc"]) == result.holdout["ensemble"]
    assert version.tags["data_digest"] == lineage["data"]["digest"]
    assert "store_rows" not in version.tags
    assert "customers.csv" in version.description
    for member in lineage["members"]:
        name = member["name"]
        assert (member["weight"], member["model_uri"]) == (result.weights.get(name, 0), result.member_uris[name])
        assert member["scores"]["holdout"] == result.holdout[name]
        assert f"{member['run_id']}?workflowType=machine_learning)" in version.description
    versions_json = shared_store.get_logged_model(version.source.removeprefix("models:/")).tags["mlflow.modelVersions"]
    assert json.loads(versions_json) == [{"name": "churn", "version": 1}]


def test_run_logs_data_digest_and_links_to_leaderboard(result, shared_store):
    params = shared_store.get_run(result.run_id).data.params
    assert (params["data.digest"], params["data.rows"]) == (vm.lineage(result.model_uri)["data"]["digest"], "400")
    run_id, artifact_path = re.search(r"/runs/(\w+)/artifacts/([^?]+)", result.links["members"]).groups()
    table = mlflow.load_table(artifact_path, [run_id]).set_index("member")
    assert table.holdout_roc_auc.to_dict() == pytest.approx(result.holdout)
    assert table.weight[list(result.weights)].to_dict() == pytest.approx(result.weights)


def test_parent_run_metrics_are_limited_to_max_metric_count(result, shared_store, monkeypatch):
    monkeypatch.setattr("voting_mlflow.tracking.metric_keys.MAX_METRIC_COUNT", 40)
    members = [(f"tree{index}", "tree") for index in range(4)]
    weighted_result = train_model(
        TRAINING_TABLE, "churn", members, weights=[1, 2, 3, 4], store_rows=True, model_name="many"
    )
    logged_metrics = shared_store.get_run(weighted_result.run_id).data.metrics
    assert len(logged_metrics) <= 40
    assert "weight/tree3" in logged_metrics
    assert "weight/tree0" not in logged_metrics
    assert shared_store.get_model_version("many", "1").tags["store_rows"] == "true"


def test_tune_logs_description_and_report_without_weights(shared_store):
    tune_result = vm.tune(TRAINING_TABLE, "churn", members="linear,tree", verbose=False, **QUICK_OPTIONS)
    parent = shared_store.get_run(tune_result.run_id)
    runs = get_child_runs(shared_store, tune_result).values()
    assert not [key for run in (parent, *runs) for key in run.data.metrics if "weight" in key]
    assert all(run.info.run_id in parent.data.tags["mlflow.note.content"] for run in runs)
    assert "weight" not in mlflow.load_table("tables/leaderboard.json", [tune_result.run_id])
    assert "linear" in mlflow.artifacts.load_text(f"runs:/{tune_result.run_id}/report.html")
    assert set(vm.load_studies(tune_result.run_id)) == {"linear", "tree"}


@pytest.mark.filterwarnings("ignore::FutureWarning")  # stages are deprecated
def test_stage_and_latest_uris_resolve_to_versions(result, shared_store):
    for _ in range(2):
        shared_store.copy_model_version(result.model_uri, "it's staged")
    shared_store.transition_model_version_stage("it's staged", "1", "Production")
    assert [vm.lineage(f"models:/it's staged/{stage}")["version"] for stage in ("production", "latest")] == [1, 2]
    assert vm.evaluate("models:/it's staged/Production", TEST_TABLE).model_uri == "models:/it's staged/1"
    for uri in ("models:/it's staged/Staging", "models:/it's staged@none", "models:/nonexistent/latest"):
        with pytest.raises(vm.InputError, match="was not found"):
            vm.lineage(uri)


@pytest.mark.parametrize(
    "text", ["", '{"run_id": "a', "[]", "{}", '{"members": [1]}', pytest.param("[" * 50_000, id="deep")]
)
def test_corrupt_lineage_file_raises_input_error(result, tmp_path, text):
    model_directory = mlflow.artifacts.download_artifacts(result.model_uri, dst_path=str(tmp_path))
    Path(model_directory, "lineage.json").write_text(text)
    with pytest.raises(vm.InputError, match=r"lineage\.json .* is corrupt"):
        vm.lineage(model_directory)


def test_lineage_includes_trials_and_differences_between_versions(result, shared_store):
    edited_table = TRAINING_TABLE.copy()
    edited_table.loc[399, "age"] += 1
    second_result = train_model(edited_table, "churn", model_name="churn", seed=1)
    lineage = vm.lineage(result.model_uri, compare=second_result.model_uri)
    assert (lineage["version"], lineage["run_id"]) == (1, result.run_id)
    assert {len(member["trials"]) for member in lineage["members"]} == {4}
    assert lineage["differences"]["config.seed"] == [0, 1]
    assert "data.digest" in lineage["differences"]


def test_logged_hyperparameters_reproduce_member_score(result, shared_store):
    (member,) = (member for member in vm.lineage(result.model_uri)["members"] if member["name"] == "lightgbm")
    assert get_child_runs(shared_store, result)["lightgbm"].data.params["rounds_per_fold"] == str(
        member["params"]["rounds_per_fold"]
    )
    metadata_keys = ("family", "trial", "seed", "folds", "rows_per_fit", "rounds_per_fold")
    hyperparameters = {
        name: value for name, value in member["params"].items() if name not in metadata_keys and "effective" not in name
    }
    retrained = train_model("customers.csv", "churn", [("lightgbm", hyperparameters)], test_data=TEST_TABLE)
    assert retrained.holdout["lightgbm"] == result.holdout["lightgbm"]


def test_logged_config_reproduces_ensemble(result, shared_store):
    network = make_pipeline(MinMaxScaler((0, 2)), MLPClassifier((3,), solver="lbfgs", max_iter=20))
    members = [
        "tree",
        (
            "net",
            network,
            {"mlpclassifier__alpha": (0.01, 1.0, "log"), "mlpclassifier__hidden_layer_sizes": [(3,), (2, 2)]},
        ),
    ]
    first_result = train_model("customers.csv", "churn", members, max_trials=3, seed=7, weights="uniform")
    second_result = vm.train(config=shared_store.download_artifacts(first_result.run_id, "config.yaml"), verbose=False)
    np.testing.assert_array_equal(
        *(vm.load_model(run.model_uri).predict_proba(TEST_TABLE) for run in (first_result, second_result))
    )


def test_logged_config_omits_registry_options_and_resume_restores_them(result, shared_store):
    first_result = train_model("customers.csv", "churn", ["linear"], model_name="live", promote=True)
    shared_store.delete_registered_model_alias("live", "champion")
    second_result = vm.train(
        config=shared_store.download_artifacts(first_result.run_id, "config.yaml"), n_jobs=1, verbose=False
    )
    assert second_result.promotion is None
    assert second_result.model_name == "customers-churn"
    assert not shared_store.get_registered_model("live").aliases
    extended = vm.train(resume=first_result.run_id, max_trials=2, verbose=False)
    assert extended.model_name == "live"
    assert extended.promotion["promoted"]


def test_evaluate_defaults_to_experiment_of_version(shared_store, monkeypatch):
    model_uri = train_model(TRAINING_TABLE, "churn", ["linear"], experiment="credit").model_uri

    def get_experiment_name(**options):
        run = shared_store.get_run(vm.evaluate(model_uri, TEST_TABLE[:50].drop(columns="churn"), **options).run_id)
        return shared_store.get_experiment(run.info.experiment_id).name

    assert get_experiment_name() == "credit"
    assert get_experiment_name(experiment="audit") == "audit"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "nightly")
    assert get_experiment_name() == "nightly"


def test_evaluate_excludes_training_rows_from_appended_table(result):
    expected = vm.evaluate(result.model_uri, TEST_TABLE)
    combined = vm.evaluate(result.model_uri, pd.concat([TRAINING_TABLE, TEST_TABLE], ignore_index=True))
    assert combined.rows == len(TEST_TABLE)
    assert combined.scores == pytest.approx(expected.scores)
    assert "in-sample" in vm.evaluate(result.model_uri, TRAINING_TABLE).verdict


def test_evaluate_scores_new_rows_that_equal_training_rows_by_chance(shared_store):
    columns = ["age", "color", "churn"]
    model_uri = train_model(TRAINING_TABLE[columns], "churn", ["linear"]).model_uri
    assert vm.evaluate(model_uri, TEST_TABLE[columns]).rows == len(TEST_TABLE)


def test_mlflow_evaluate_adds_member_metrics_only_for_ensembles(result, shared_store):
    rows = TEST_TABLE.astype({"joined": str})
    with mlflow.start_run() as run:
        metric_values = mlflow.models.evaluate(
            result.model_uri,
            rows,
            targets="churn",
            model_type="classifier",
            evaluator_config={"pos_label": "yes"},
        ).metrics
    assert metric_values["roc_auc"] == pytest.approx(result.holdout["ensemble"])
    expected = {"log_loss", "accuracy_score", f"member/{next(iter(result.weights))}/roc_auc", "diversity/wrong_for_all"}
    assert expected <= set(shared_store.get_run(run.info.run_id).data.metrics)
    assert len(shared_store.get_metric_history(run.info.run_id, "diversity/wrong_for_all")) == 1
    with mlflow.start_run():
        foreign_result = mlflow.models.evaluate(
            lambda table: table.age * 2.0,
            TEST_TABLE[["age", "member"]].astype(float),
            targets="member",
            model_type="regressor",
        )
    assert "root_mean_squared_error" in foreign_result.metrics and "rmse" not in foreign_result.metrics


def test_evaluate_links_to_version_and_detects_drift(result, shared_store):
    new_table = make_labeled_table(seed=2)
    stable, shifted = (
        vm.evaluate(result.model_uri, rows) for rows in (new_table, new_table.assign(age=130 - new_table.age))
    )
    assert not any(entry["drifted"] for entry in stable.column_drift + stable.member_drift)
    assert [entry["column"] for entry in shifted.column_drift if entry["drifted"]] == ["age"]
    assert all(entry["drifted"] for entry in shifted.member_drift)
    assert shifted.run_id in json.dumps(shared_store.get_model_version("churn", "1").tags)
    assert shared_store.get_run(stable.run_id).data.metrics["eval_roc_auc"] == stable.scores["ensemble"]


def test_data_accepts_artifact_uri_and_options_are_serialized_without_credentials(result, shared_store):
    shared_store.log_artifact(result.run_id, "customers.csv")
    uri = f"runs:/{result.run_id}/customers.csv"
    assert vm.lineage(train_model(uri, "churn").model_uri)["data"]["source"] == uri
    options = resolve_options(
        "train", {"data": "s3://key:secret@bucket/t.csv?token=secret", "scheduler": "tls://me:secret@host:1"}
    )
    assert "secret" not in json.dumps(serialize_options("train", options))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("nonexistent.csv", {}, "does not exist"),
        (TRAINING_TABLE.drop(columns="churn"), {}, "no target column 'churn'"),
        (TRAINING_TABLE, {"metric": "auc"}, "no metric 'auc'"),
        (TRAINING_TABLE.assign(churn="no"), {}, "only one value"),
        (
            TRAINING_TABLE,
            {"members": [make_pipeline(FunctionTransformer(lambda X: X), LogisticRegression())]},
            "without pickle",
        ),
    ],
)
def test_invalid_input_creates_no_run(shared_store, data, options, message):
    run_count = len(shared_store.search_runs(["0"]))
    with pytest.raises(vm.InputError, match=message):
        train_model(data, "churn", **options)
    assert len(shared_store.search_runs(["0"])) == run_count


def test_train_logs_no_metrics_to_active_model(store):
    with mlflow.set_active_model(name="agent") as active_model:
        train_model(TRAINING_TABLE, "churn", ["linear"])
        assert mlflow.get_active_model_id() == active_model.model_id
    assert not store.get_logged_model(active_model.model_id).metrics


def test_train_supports_builtin_members_when_model_code_is_disallowed(shared_store, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    assert train_model(TRAINING_TABLE, "churn", ["linear"]).version
    with pytest.raises(vm.InputError, match="MLFLOW_ALLOW_MODEL_CODE_EXECUTION"):
        train_model(TRAINING_TABLE, "churn", [LogisticRegression()])


@pytest.mark.parametrize("command", [vm.predict, vm.evaluate, vm.promote])
def test_unresolvable_model_uri_raises_with_hint_and_creates_no_store(command, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for uri, expected_hint in {
        "models:/churn/1": "where the model was trained",
        "churn": "/churn/1",
        "models:/churn": "/churn/1",
    }.items():
        with pytest.raises(vm.InputError, match=expected_hint):
            command(uri, TEST_TABLE)
    assert not list(tmp_path.iterdir())
