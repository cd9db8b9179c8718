"""Exported ensembles, run by onnxruntime, against the ensembles themselves."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from string import ascii_letters

import numpy as np
import pandas as pd
import pytest
from processes import ROOT, run_command, skip_unless_available
from samples import make_classifier, make_features_and_target, make_labeled_table, make_regressor, train_model
from sklearn.dummy import DummyClassifier

pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")

import onnx

import voting_mlflow as vm
from voting_mlflow import cli
from voting_mlflow.export import ensemble as ensemble_export
from voting_mlflow.export.ensemble import build_onnx_model, convert_link
from voting_mlflow.export.features import convert_block
from voting_mlflow.export.graph import GraphBuilder
from voting_mlflow.export.predictors import convert_predictor
from voting_mlflow.export.verification import TOLERANCE, build_feeds, create_session, verify_export
from voting_mlflow.families import FAMILIES
from voting_mlflow.runtime.ensemble import NestedEnsemblePredictor
from voting_mlflow.runtime.features.base import FeatureBlock
from voting_mlflow.runtime.predictors.base import Predictor, TrendPredictor
from voting_mlflow.runtime.records import SERIALIZABLE_TYPES
from voting_mlflow.runtime.voting import LINK_TYPES, Link, Member, Vote

DAILY_MODEL = ROOT / "tests/saved_models/format_2/daily"


def assert_parity(ensemble, table):
    """Check the graph against the ONNX standard, and against `ensemble` on synthetic rows and on `table`."""
    model = build_onnx_model(ensemble, "models:/test/1")
    onnx.checker.check_model(model, full_check=True)
    assert verify_export(ensemble, model.SerializeToString()) <= TOLERANCE
    rows = ensemble.schema.parse_rows(table)
    outputs = create_session(model.SerializeToString()).run(None, build_feeds(ensemble.schema, rows))
    if ensemble.classes:
        np.testing.assert_allclose(outputs[1], ensemble.predict_proba(table), atol=TOLERANCE)
        np.testing.assert_array_equal(outputs[0], ensemble.predict(table))
    else:
        expected = ensemble.predict(table)
        np.testing.assert_allclose(outputs[0], expected, rtol=0, atol=TOLERANCE * expected.std())


@pytest.fixture(scope="module")
def numeric_table():
    table, target = make_features_and_target("plan")
    return table.drop(columns=["color", "branch"]), target


@pytest.fixture(scope="module")
def numeric_ensemble(numeric_table):
    return make_classifier(weights="uniform").fit(*numeric_table).ensemble_


@pytest.fixture(scope="module")
def registered_uri(shared_store):
    return train_model(make_labeled_table(), "churn", members=("linear", "lightgbm"), weights="uniform").model_uri


@pytest.mark.parametrize(("base_class", "converter"), [(FeatureBlock, convert_block), (Predictor, convert_predictor)])
def test_every_stored_type_has_a_converter_or_a_named_rejection(base_class, converter):
    stored_types = {stored_type for stored_type in SERIALIZABLE_TYPES.values() if issubclass(stored_type, base_class)}
    assert stored_types == set(converter.registry) - {object}


@pytest.mark.parametrize("link_type", LINK_TYPES)
@pytest.mark.parametrize("score_count", [1, 2])
def test_link_equals_that_of_the_runtime(link_type, score_count):
    link = Link(link_type, 1.5, np.array([0.25]), probability_floor=0.01, min_value=-0.5)
    scores = np.linspace(-2, 2, 12).reshape(-1, score_count)
    graph = GraphBuilder()
    values = convert_link(link, graph.add_input("scores", np.float64).reshape(-1, score_count), score_count)
    session = create_session(graph.build_model({"values": (values, ["rows", "columns"])}).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"scores": scores.reshape(-1, 1)})[0], link.transform_scores(scores))


@pytest.mark.parametrize("target", ["churn", "plan", "spend"])
def test_export_matches_runtime_for_every_family(target):
    create_estimator = make_regressor if target == "spend" else make_classifier
    estimator = create_estimator(list(FAMILIES), weights="uniform").fit(
        *make_features_and_target(target, row_count=150)
    )
    assert len(estimator.ensemble_.members) == len(FAMILIES)
    assert_parity(estimator.ensemble_, make_features_and_target(target, seed=1)[0])


def test_export_supports_rare_levels_quantities_and_level_variants():
    generator = np.random.default_rng(0)
    ranks = generator.integers(0, 2, 900)
    bands = generator.integers(0, 8, 900)
    table = pd.DataFrame(
        {
            "title": [f"{('Junior', 'Senior')[rank]} clerk no{generator.integers(150)}" for rank in ranks],
            "tenure": [f"{5 * band}-{5 * band + 4} years" for band in bands],
        }
    )
    target = 5 * ranks + bands + generator.normal(size=900)
    ensemble = make_regressor(weights="uniform", kinds={"title": "category"}).fit(table[:700], target[:700]).ensemble_
    assert {"text", "quantities"} <= {block.name for block, _ in ensemble.encoder.block_offsets}
    assert any(category.bucket_edges for category in ensemble.encoder.category_encoders)
    assert_parity(ensemble, table[700:].replace("0-4 years", "over 12.5 years"))


def test_export_supports_feature_crosses():
    generator = np.random.default_rng(0)
    codes = generator.integers(0, 35, (2000, 3))
    table = pd.DataFrame(np.array(list(ascii_letters))[codes], columns=["shop", "product", "channel"])
    target = codes[:, 0] % 3 + codes[:, 1] % 2 + generator.normal(0, 0.3, 2000)
    ensemble = make_regressor(weights="uniform").fit(table, target).ensemble_
    assert ensemble.encoder.get_feature_indices("crosses")
    assert_parity(ensemble, table[:200].replace("a", "new"))


def test_export_supports_linear_trend():
    ensemble = vm.load_model(DAILY_MODEL)
    time_index = next(
        index for index, column in enumerate(ensemble.schema.numeric_columns) if column.column_type == "date"
    )
    member = ensemble.members[0]
    predictor = TrendPredictor(member.predictor, time_index, 1.6e9, 1e-8, 1.7e9, member.predictor.transform_name)
    ensemble = ensemble.with_members([replace(member, predictor=predictor)], Vote("soft", np.ones(1)))
    assert_parity(ensemble, ensemble.schema.to_frame(ensemble.background.rows))


def test_export_supports_released_time_series_model():
    ensemble = vm.load_model(DAILY_MODEL)
    assert {"seasons", "holidays"} <= {block.name for block, _ in ensemble.encoder.block_offsets}
    table = pd.DataFrame([ensemble.example] * 800)
    for column in ensemble.schema.columns:
        if column.column_type == "date":
            table[column.name] = pd.date_range("1895-01-01", periods=len(table), freq="3413h")
    assert_parity(ensemble, table)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": "hard"},
        {"rule": "hard", "ties": "first"},
        {"rule": "soft", "scale": 1.3, "bias": np.array([0.1, 0, -0.2]), "cutoffs": np.array([0.2, 0.5, 0.3])},
        {"rule": "stacked", "scale": 0.7, "bias": np.array([0.1, 0, -0.2])},
    ],
)
def test_export_supports_every_voting_rule(numeric_ensemble, numeric_table, options):
    assert_parity(replace(numeric_ensemble, vote=Vote(weights=np.array([0.5, 0.5]), **options)), numeric_table[0])


def test_export_supports_nested_ensemble(numeric_ensemble, numeric_table):
    predictor = NestedEnsemblePredictor(numeric_ensemble, np.array([2, 0, 1], dtype=np.int32), 3)
    member = Member("inner", predictor, Link("probabilities", 1.0, np.zeros(3)))
    assert_parity(numeric_ensemble.with_members([member], Vote("soft", np.ones(1))), numeric_table[0])


def test_export_supports_exposure_bounds_missing_tokens_and_column_named_prediction():
    table, target = make_features_and_target("spend")
    table = table.rename(columns={"income": "prediction"}).assign(years=np.linspace(0.5, 2, len(table)))
    options = {"exposure_column": "years", "bounds": (60, 150), "missing": ["40", "teal"]}
    assert_parity(make_regressor(["linear"], **options).fit(table, target).ensemble_, table)


def test_export_supports_tokens_and_local_times():
    generator = np.random.default_rng(0)
    times = pd.date_range("2021-03-01", periods=300, freq="21h", tz="Europe/Berlin")
    doses = generator.normal(50, 10, 300).round(1).astype(str).astype(object)
    doses[::7] = "<15"
    doses[::3] = "not measured"
    table = pd.DataFrame({"time": times, "dose": doses})
    target = times.hour + 20 * (doses == "<15") + generator.normal(size=300)
    ensemble = make_regressor(weights="uniform").fit(table, target).ensemble_
    assert "indicators" in {block.name for block, _ in ensemble.encoder.block_offsets}
    assert_parity(ensemble, table)

    session = create_session(build_onnx_model(ensemble, "").SerializeToString())
    # Daylight saving time starts between the first two.
    utc_seconds = 1_616_893_199 + np.array([0, 1, 10**7, 2 * 10**7, 10**9])
    new_doses = np.array(["< 15", " Not  Measured", "n/a", ">= 61.5", "4.5e1"], dtype=object)
    feeds = {"time": utc_seconds[:, None].astype(float), "dose": new_doses[:, None]}
    expected = ensemble.predict({"time": pd.to_datetime(utc_seconds, unit="s", utc=True), "dose": new_doses})
    np.testing.assert_allclose(session.run(None, feeds)[0], expected, atol=TOLERANCE)
    with pytest.raises(Exception, match="Cast"):
        session.run(None, feeds | {"dose": np.full((5, 1), "1,200", dtype=object)})


def test_custom_member_is_rejected_by_name(numeric_table):
    ensemble = make_classifier([("baseline", DummyClassifier())]).fit(*numeric_table).ensemble_
    with pytest.raises(vm.InputError, match=r"'baseline'.*`members`"):
        build_onnx_model(ensemble, "")


def test_free_text_is_rejected_by_name():
    table, target = make_features_and_target()
    ensemble = make_classifier(["linear"], kinds={"color": "text"}).fit(table, target).ensemble_
    with pytest.raises(vm.InputError, match=r"free text in column 'color'.*`drop`"):
        build_onnx_model(ensemble, "")


def test_random_tie_breaking_is_rejected(numeric_ensemble):
    with pytest.raises(vm.InputError, match="`ties`"):
        build_onnx_model(replace(numeric_ensemble, vote=replace(numeric_ensemble.vote, ties="random")), "")


def test_command_writes_the_graph_with_its_metadata(registered_uri, tmp_path, capsys):
    path = tmp_path / "churn.onnx"
    assert cli.main(["export", registered_uri.rpartition("/")[0] + "/latest", "--out", str(path)]) == 0
    assert str(path) in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [path]
    session = create_session(path.read_bytes())
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["model_uri"] == registered_uri
    assert json.loads(metadata["classes"]) == ["no", "yes"]
    assert json.loads(metadata["column_types"])["joined"] == "date"
    input_types = {value.name: value.type for value in session.get_inputs()}
    assert input_types["member"] == "tensor(double)"
    assert input_types["color"] == "tensor(string)"
    assert [value.name for value in session.get_outputs()] == ["prediction", "proba"]


def test_failed_verification_keeps_the_previous_file(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"previous")
    monkeypatch.setattr(ensemble_export, "convert_link", lambda *arguments: convert_link(*arguments) * 1.01)
    with pytest.raises(vm.TrainingError, match="differs from the model"):
        vm.export_model(DAILY_MODEL, out=path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"previous"


@pytest.mark.parametrize(("name", "message"), [("model.csv", r"must end in \.onnx"), ("a/b.onnx", "does not exist")])
def test_invalid_output_path_is_rejected(tmp_path, name, message):
    with pytest.raises(vm.InputError, match=message):
        vm.export_model(DAILY_MODEL, out=tmp_path / name)


@pytest.mark.slow
def test_documented_script_scores_the_file_in_nodejs(registered_uri, tmp_path):
    skip_unless_available(shutil.which("npm"), "Node.js")
    vm.export_model(registered_uri, out=tmp_path / "churn.onnx")
    script = re.findall(r"```js\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[0]
    Path(tmp_path, "score.mjs").write_text(script)
    table = make_features_and_target(row_count=40, seed=1)[0]
    table.loc[:3, "color"] = ["purple", None, " RED.", "Teal"]
    table.loc[4, "joined"] = pd.NaT
    table.to_json(tmp_path / "rows.json", orient="records", date_format="iso")
    run_command("npm", "install", "--prefix", tmp_path, "--ignore-scripts", "--no-audit", "onnxruntime-web")
    process = run_command("node", "score.mjs", "churn.onnx", "rows.json", cwd=tmp_path, TZ="Asia/Tokyo")
    results = json.loads(process.stdout)
    ensemble = vm.load_model(registered_uri)
    assert [result["prediction"] for result in results] == ensemble.predict(table).tolist()
    np.testing.assert_allclose([result["proba"] for result in results], ensemble.predict_proba(table), atol=TOLERANCE)
