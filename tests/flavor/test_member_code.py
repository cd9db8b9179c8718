"""The local code of custom members: what a saved model contains, and where it loads."""

import sys
from importlib import import_module
from types import ModuleType

import mlflow
import numpy as np
import pytest
from lightgbm import LGBMClassifier
from mlflow.models.flavor_backend_registry import get_flavor_backend
from processes import run_command
from samples import make_classifier, make_numeric_table, train_model
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import voting_mlflow as vm

TABLE = make_numeric_table(row_count=60)
X = TABLE.drop(columns="y")
MEMBER_SOURCE = """
from sklearn.linear_model import LogisticRegression
{imports}

class Member(LogisticRegression):
    def predict_proba(self, X):
        {statement}
        return super().predict_proba(X)
"""


@pytest.fixture
def import_member(tmp_path, monkeypatch):
    """Return a function that writes a project with the package `shop`, and returns its estimator."""
    project_directory = tmp_path / "project"

    def write_and_import(files, imports="", statement="pass"):
        source = MEMBER_SOURCE.format(imports=imports, statement=statement)
        for name, content in {"shop/__init__.py": "", "shop/member.py": source, **files}.items():
            (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (project_directory / name).write_text(content)
        monkeypatch.syspath_prepend(project_directory)
        return import_module("shop.member").Member()

    yield write_and_import
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "neighbor")]:
        del sys.modules[name]


def list_code_files(model_directory):
    code_directory = model_directory / "code"
    files = {path.relative_to(code_directory).as_posix() for path in code_directory.rglob("*") if path.is_file()}
    return files - {"voting_mlflow.zip", "voting_mlflow_loader.py"}


@pytest.mark.slow
def test_saved_model_contains_only_imported_modules_and_can_be_saved_to_another_directory(import_member, tmp_path):
    files = {
        "shop/.env": "TOKEN=1",
        "shop/customers.csv": "name\nAda\n",
        "shop/unused.py": "",
        "shop/utilities/lazy.py": "import yaml",
        "neighbor.py": "",
    }
    imports = "import neighbor\nif __name__ == '__main__':\n    import shop.unused"
    member = import_member(files, imports, statement="from .utilities import lazy")
    model = make_classifier([member]).fit(X, TABLE.y)
    vm.save_model(model, tmp_path / "model")
    expected_files = {"shop/__init__.py", "shop/member.py", "shop/utilities/lazy.py", "neighbor.py"}
    assert list_code_files(tmp_path / "model") == expected_files
    assert "pyyaml==" in (tmp_path / "model/requirements.txt").read_text().lower()
    script = (
        "import sys, voting_mlflow as vm; vm.save_model(vm.load_model(sys.argv[1]), sys.argv[2], check_loading=False)"
    )
    run_command(sys.executable, "-c", script, (tmp_path / "model").as_uri(), str(tmp_path / "copy"))
    assert list_code_files(tmp_path / "copy") == expected_files
    np.testing.assert_array_equal(vm.load_model(tmp_path / "copy").predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("load", [vm.load_model, mlflow.pyfunc.load_model])
def test_models_with_different_modules_of_one_package_load_together(import_member, tmp_path, load):
    first = import_member({"shop/other.py": MEMBER_SOURCE.format(imports="", statement="pass")})
    for name, member in (("first", first), ("second", import_module("shop.other").Member())):
        model = make_classifier([member]).fit(X, TABLE.y)
        vm.save_model(model, tmp_path / name, check_loading=False)
    sys.path.remove(str(tmp_path / "project"))
    for name in ("shop", "shop.member", "shop.other"):
        del sys.modules[name]
    for name in ("first", "second"):
        np.testing.assert_array_equal(load(tmp_path / name).predict(X), model.predict(X))


def test_definition_in_the_script_is_rejected_before_the_search(store, monkeypatch, tmp_path):
    script = ModuleType("__main__")
    exec(MEMBER_SOURCE.format(imports="def double(X): return 2 * X", statement="pass"), vars(script))
    monkeypatch.setitem(sys.modules, "__main__", script)
    pipeline = make_pipeline(FunctionTransformer(), LogisticRegression())
    for member in (script.Member(), ("tuned", pipeline, {"functiontransformer__func": [None, script.double]})):
        with pytest.raises(vm.InputError, match=r"__main__\.\w+' is defined in the running script"):
            train_model(TABLE, "y", [member])
    assert store.search_runs([experiment.experiment_id for experiment in store.search_experiments()]) == []
    with pytest.raises(vm.InputError, match="defined in the running script"):
        vm.save_model(make_classifier([script.Member()]).fit(X, TABLE.y), tmp_path / "model")


def test_module_that_reads_a_file_on_import_is_rejected_before_the_search(store, import_member):
    member = import_member({"shop/words.txt": "a"}, "open(__file__.replace('member.py', 'words.txt')).close()")
    with pytest.raises(vm.InputError, match=r"fails in a new process \(FileNotFoundError.*words.txt"):
        train_model(TABLE, "y", [member])
    assert store.search_runs([experiment.experiment_id for experiment in store.search_experiments()]) == []


@pytest.mark.slow
def test_model_that_predicts_only_in_this_process_is_neither_registered_nor_saved(store, import_member, tmp_path):
    member = import_member({"neighbor.py": ""}, statement="__import__('neighbor')")
    with pytest.raises(vm.TrainingError, match="No module named 'neighbor'"):
        train_model(TABLE, "y", [member])
    assert store.search_model_versions() == []
    assert list(tmp_path.glob("unlogged-model-*/MLmodel"))
    model = make_classifier([member]).fit(X, TABLE.y)
    with pytest.raises(vm.InputError, match="No module named 'neighbor'"):
        vm.save_model(model, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    vm.save_model(model, tmp_path / "model", code_paths=[str(tmp_path / "project/neighbor.py")])
    assert "neighbor.py" in list_code_files(tmp_path / "model")


def test_dockerfile_installs_libgomp_for_a_lightgbm_estimator(tmp_path):
    model = make_classifier([LGBMClassifier(n_estimators=2, verbose=-1)]).fit(X, TABLE.y)
    vm.save_model(model, tmp_path / "model")
    backend = get_flavor_backend(str(tmp_path / "model"), docker_build=True, env_manager=None)
    backend.generate_dockerfile(str(tmp_path / "model"), str(tmp_path / "image"))
    assert "libgomp1" in (tmp_path / "image/Dockerfile").read_text()
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(tmp_path / "model").predict(X), model.predict(X))
