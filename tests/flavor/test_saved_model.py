"""Saving, loading and serving a model, including corrupt models and earlier formats."""

import json
import shutil
import zipfile
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model as load_pyfunc
from processes import ROOT
from samples import make_classifier, make_features_and_target, make_numeric_table, make_regressor
from sklearn.ensemble import RandomForestClassifier
from stub_estimators import ConstantClassifier

import voting_mlflow as vm
from voting_mlflow.runtime.serialization import FORMAT_VERSION, load_ensemble, save_ensemble

X, Y = make_features_and_target()
SavedModel = namedtuple("SavedModel", ["estimator", "directory", "ensemble", "pyfunc"])


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model = make_classifier(["linear", "knn", "svm", "extra_trees", "lightgbm", "mlp"], weights="uniform").fit(X, Y)
    model_directory = tmp_path_factory.mktemp("saved") / "model"
    vm.save_model(model, model_directory)
    return SavedModel(model, model_directory, vm.load_model(model_directory), load_pyfunc(model_directory))


ROWS = st.fixed_dictionaries(
    {
        "age": st.none() | st.integers(-(10**6), 10**6),
        "income": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "color": st.none() | st.sampled_from(["red", " blue", "NA"]) | st.text(max_size=3),
        "branch": st.sampled_from(["007", "012", 100, None]),
        "member": st.sampled_from([True, "false", 0, None]),
        "joined": st.none() | st.dates().map(str),
    }
)


@given(row=ROWS)
def test_probabilities_match_for_single_row_batch_loaded_model_and_json(saved_model, row):
    model, _, loaded, pyfunc = saved_model
    expected = model.predict_proba(pd.DataFrame([row]))
    batch = pd.concat([X.astype(object)] * 4 + [pd.DataFrame([row], dtype=object)])
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(model.predict_proba(batch)[-1:], expected)
    np.testing.assert_array_equal(loaded.predict_proba(json.loads(json.dumps([row]))), expected)
    np.testing.assert_array_equal(pyfunc.predict(pd.DataFrame([row]), params={"output": "proba"}), expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda table: table,
        lambda table: table.astype({"color": "category", "branch": "category", "age": "Int64", "member": "boolean"}),
        lambda table: table.astype({"age": float, "joined": str, "income": "Float64"}),
        lambda table: table.assign(branch=table.branch.astype(int), extra=1).iloc[:, ::-1],
        lambda table: table.set_axis([7] * len(table)),
    ],
)
def test_pyfunc_predictions_are_independent_of_dtypes_and_index(saved_model, transform):
    model, _, _, pyfunc = saved_model
    np.testing.assert_array_equal(pyfunc.predict(transform(X), params={"output": "proba"}), model.predict_proba(X))


def test_predict_handles_unseen_levels_infinity_and_empty_input(saved_model):
    loaded = saved_model.ensemble
    row = loaded.example
    details = loaded.predict([row, row | {"color": "green", "branch": "999"}], "details")
    assert details.unseen.tolist() == ["", "color, branch"]
    predictions = loaded.predict_proba([row | {"income": value} for value in (None, np.inf, 1e300, 1e9)])
    np.testing.assert_array_equal(predictions[[0, 2]], predictions[[1, 3]])
    assert loaded.predict(X[:0]).shape == (0,)


def test_pyfunc_error_names_column_and_row_of_invalid_value(saved_model):
    with pytest.raises(MlflowException, match="Column 'age', row 2: 'old' is not a number") as error_info:
        saved_model.pyfunc.predict(X[:3].assign(age=[1, "old", 3]))
    assert error_info.value.get_http_status_code() == 400


def test_predict_proba_is_thread_safe(saved_model):
    batches = [X.sample(size, replace=True, random_state=size) for size in (1, 5, 30, 2000) * 8]
    with ThreadPoolExecutor(8) as executor:
        for batch, probabilities in zip(
            batches, executor.map(saved_model.ensemble.predict_proba, batches), strict=True
        ):
            np.testing.assert_array_equal(probabilities, saved_model.estimator.predict_proba(batch))


def test_saved_model_has_no_pickle_training_requirement_or_training_row(saved_model):
    model_directory = saved_model.directory
    requirements = [line.partition("==") for line in (model_directory / "requirements.txt").read_text().split()]
    assert {name for name, _, version in requirements if version} == {
        "mlflow-skinny",
        "numba",
        "numpy",
        "pandas",
        "pyarrow",
    }
    assert not [path for path in model_directory.rglob("*") if path.is_file() and path.read_bytes().startswith(b"\x80")]
    with zipfile.ZipFile(model_directory / "data/ensemble/ensemble.zip") as archive:
        assert {name.rpartition(".")[2] for name in archive.namelist()} == {"npy", "json"}
    example = json.loads((model_directory / "input_example.json").read_text())["data"][0]
    assert not ((X.age == example[0]) & (X.income == example[1])).any()


@pytest.mark.parametrize("output", ["prediction", "members", "details", "interval"])
def test_pyfunc_defaults_to_saved_output(tmp_path, output):
    features, y = make_features_and_target("spend")
    model = make_regressor().fit(features, y)
    vm.save_model(model, tmp_path / "model", output=output)
    assert pd.DataFrame(load_pyfunc(tmp_path / "model").predict(features)).equals(
        pd.DataFrame(model.ensemble_.predict(features, output))
    )


def test_pyfunc_accepts_padded_non_string_and_missing_column_names(tmp_path):
    table = make_numeric_table().rename(columns={"x0": " x 0 "})
    y = table.pop("y")
    for name, rows in (
        ("spaces", table),
        ("array", table.to_numpy()),
        ("odd", table.set_axis([7, "", 2.5, "a"], axis=1)),
    ):
        model = make_classifier().fit(rows, y)
        vm.save_model(model, tmp_path / name)
        np.testing.assert_array_equal(load_pyfunc(tmp_path / name).predict(rows), model.predict(rows))


def test_custom_members_add_requirements_and_code(store, tmp_path, monkeypatch):
    model = make_classifier(
        [("forest", RandomForestClassifier(5)), ("constant", ConstantClassifier())], weights="uniform"
    ).fit(X, Y)
    with mlflow.start_run():
        uri = vm.log_model(model, name="model").model_uri
    np.testing.assert_array_equal(vm.load_model(uri, str(tmp_path / "copy")).predict_proba(X), model.predict_proba(X))
    assert {"skops", "scikit-learn"} <= set((tmp_path / "copy/requirements.txt").read_text().replace("==", " ").split())
    assert (tmp_path / "copy/code/stub_estimators.py").exists()
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    with pytest.raises(vm.InputError, match="runs code"):
        vm.load_model(uri)


@pytest.mark.parametrize(
    ("file_name", "transform", "message"),
    [
        ("data/ensemble/ensemble.zip", lambda content: content[:-100], "corrupt"),
        ("data/ensemble/ensemble.zip", lambda content: content[:500] + b"x" + content[501:], "corrupt"),
        ("data/ensemble/manifest.json", lambda content: content[:20], "corrupt"),
        *(("MLmodel", lambda content, size=size: content[:size], "corrupt") for size in (0, 5, 30, 200)),
        (
            "data/ensemble/manifest.json",
            lambda content: content.replace(b'version": %d' % FORMAT_VERSION, b'version": 99'),
            f"version 99.*up to {FORMAT_VERSION}",
        ),
        (
            "MLmodel",
            lambda content: content.replace(b"format_version: %d" % FORMAT_VERSION, b"format_version: 99"),
            f"version 99.*up to {FORMAT_VERSION}",
        ),
    ],
)
def test_load_model_rejects_corrupt_or_newer_model(saved_model, tmp_path, file_name, transform, message):
    model_directory = shutil.copytree(saved_model.directory, tmp_path / "model")
    (model_directory / file_name).write_bytes(transform((model_directory / file_name).read_bytes()))
    with pytest.raises(vm.ModelFormatError, match=message):
        vm.load_model(model_directory)


@pytest.mark.parametrize(("field", "value"), [("column", 10**6), ("left", 0), ("right", -(10**6)), ("rule", -3)])
def test_load_ensemble_rejects_out_of_range_index_with_valid_checksum(saved_model, tmp_path, field, value):
    ensemble = saved_model.estimator.named_estimators_["lightgbm"].ensemble
    (member,) = ensemble.members
    splits = member.predictor.splits.copy()
    splits[field][0] = value
    save_ensemble(
        replace(ensemble, members=(replace(member, predictor=replace(member.predictor, splits=splits)),)), tmp_path
    )
    with pytest.raises(vm.ModelFormatError, match="tree"):
        load_ensemble(tmp_path)


def test_load_model_ignores_recorded_library_versions(saved_model, tmp_path):
    model_directory = shutil.copytree(saved_model.directory, tmp_path / "model")
    (model_directory / "MLmodel").write_text((model_directory / "MLmodel").read_text().replace(vm.__version__, "9.9.9"))
    (model_directory / "requirements.txt").write_text("numpy==0.1")
    np.testing.assert_array_equal(vm.load_model(model_directory).predict(X), saved_model.estimator.predict(X))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression", "daily"])
def test_models_of_previous_formats_reproduce_stored_predictions(task):
    model_directories = sorted((ROOT / "tests/saved_models").glob(f"format_*/{task}"))
    assert model_directories
    for model_directory in model_directories:
        model = vm.load_model(model_directory)
        expected = json.loads((model_directory / "expected.json").read_text())
        for output, predictions in expected["answers"].items():
            actual = pd.DataFrame(model.predict(expected["rows"], output)).rename(columns=str)
            pd.testing.assert_frame_equal(
                actual, pd.DataFrame(predictions), rtol=1e-4, atol=1e-5, check_dtype=False, check_column_type=False
            )
