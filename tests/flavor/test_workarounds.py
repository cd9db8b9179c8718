"""Contract tests for the workarounds that depend on MLflow's internals."""

import gzip
import importlib
import json
import os
import sys

import numpy as np
import pandas as pd
import pytest
from mlflow import pyfunc
from mlflow.exceptions import MlflowException
from mlflow.models.flavor_backend_registry import get_flavor_backend
from mlflow.pyfunc import scoring_server
from mlflow.utils import import_hooks
from samples import make_regressor

import voting_mlflow as vm
from voting_mlflow.flavor.workarounds import repair_import_hook

REQUEST = "amount,region\n1.234,NA\n2.500,EU\n"
EXPECTED_ROWS = pd.DataFrame({"amount": [1234, 2500], "region": ["NA", "EU"]})


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("requests") / "model"
    table = pd.DataFrame({"amount": [f"{1 + row % 3}.{100 + row},5" for row in range(60)], "region": ["NA", "EU"] * 30})
    target = [1000 * (1 + row % 3) + row + 500 * (row % 2) for row in range(60)]
    vm.save_model(make_regressor(["linear"]).fit(table, target), directory)
    return directory


def post_through_wrapper(model_directory, transform):
    inner_model = pyfunc.load_model(str(model_directory))

    class Wrapper:
        metadata = inner_model.metadata

        def predict(self, data, params=None):
            return inner_model.predict(transform(data))

    return json.loads(scoring_server.invocations(REQUEST, "text/csv", Wrapper(), None).response)["predictions"]


@pytest.mark.parametrize("is_piped", [True, False])
def test_piped_or_compressed_csv_is_read_from_its_text(is_piped, model_directory, tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(REQUEST.encode()))
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(write_descriptor, "w") as pipe:
        pipe.write(REQUEST)
    with os.fdopen(read_descriptor) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        get_flavor_backend(str(model_directory), env_manager="local").predict(
            str(model_directory), None if is_piped else str(tmp_path / "t.csv.gz"), str(tmp_path / "out.json"), "csv"
        )
    actual = json.loads((tmp_path / "out.json").read_text())["predictions"]
    np.testing.assert_array_equal(actual, vm.load_model(model_directory).predict(EXPECTED_ROWS))


@pytest.mark.parametrize("transform", [lambda rows: rows, lambda rows: rows[::-1], lambda rows: rows[:1]])
def test_wrapped_csv_is_read_from_its_text(transform, model_directory):
    expected = vm.load_model(model_directory).predict(transform(EXPECTED_ROWS))
    np.testing.assert_array_equal(post_through_wrapper(model_directory, transform), expected)


def test_wrapper_that_changes_a_misparsed_column_is_rejected(model_directory):
    with pytest.raises(MlflowException, match=r"parsed the CSV's '1\.234'"):
        post_through_wrapper(model_directory, lambda rows: rows.assign(amount=2 * rows.amount))


def test_csv_request_skips_blank_lines_and_spaces_before_quotes(model_directory):
    request = 'amount,region\n  \n1.234, "NA"\n\n2.500, "EU"\n'
    response = scoring_server.invocations(request, "text/csv", pyfunc.load_model(str(model_directory)), None).response
    np.testing.assert_array_equal(
        json.loads(response)["predictions"], vm.load_model(model_directory).predict(EXPECTED_ROWS)
    )


def test_repaired_import_hook_imports_module_and_calls_hook(tmp_path, monkeypatch):
    (tmp_path / "hooked_module.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    hooked_values = []
    import_hooks.register_post_import_hook(lambda module: hooked_values.append(module.VALUE), "hooked_module")
    repair_import_hook()
    assert importlib.import_module("hooked_module").VALUE == 1
    assert hooked_values == [1]
