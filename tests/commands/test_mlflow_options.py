"""The options `run_name`, `tags`, `register`, `alias` and `dry_run`, and promotion in time order."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from samples import make_numeric_table, train_model

import voting_mlflow as vm
from voting_mlflow import cli
from voting_mlflow.evaluation.comparison import PromotionDecision, select_recent_rows
from voting_mlflow.options import resolve_options
from voting_mlflow.tracking.promotion import promote_version


def dump_store():
    with closing(sqlite3.connect("mlflow.db")) as connection:
        return list(connection.iterdump())


def get_aliases(client, name):
    return {alias: int(version) for alias, version in client.get_registered_model(name).aliases.items()}


def test_run_name_and_tags_are_set_and_dry_run_writes_nothing(shared_store, capsys):
    tags = {"team": "risk", "filter": "a=1"}
    result = train_model(make_numeric_table(), "y", ["linear"], run_name="may", tags="team=risk,filter=a=1")
    run = shared_store.get_run(result.run_id)
    assert run.info.run_name == "may"
    assert run.data.tags.items() >= tags.items()
    assert shared_store.get_model_version(result.model_name, result.version).tags.items() >= tags.items()
    make_numeric_table(seed=1).to_csv("new.csv", index=False)
    contents = dump_store()
    assert cli.main(["promote", result.model_uri, "new.csv", "--dry-run", "--alias=staging"]) == 0
    assert "Dry run: version 1 would be @staging" in capsys.readouterr().out
    assert dump_store() == contents


@pytest.mark.slow
def test_unregistered_model_loads_and_resume_registers_it(store):
    table = make_numeric_table()
    result = train_model(table, "y", ["linear"], register=False)
    assert (result.model_name, result.version) == (None, None)
    assert not store.search_registered_models()
    assert vm.load_model(result.model_uri).weights == result.weights
    assert vm.train(table, resume=result.run_id, verbose=False).model_uri == result.model_uri
    assert vm.train(table, resume=result.run_id, register=True, verbose=False).version == 1


def test_each_alias_has_its_own_rollback_history(shared_store):
    shared_store.create_registered_model("aliases")
    for _ in range(3):
        shared_store.create_model_version("aliases", "source")
    for version, alias in [("1", "staging"), ("2", "staging"), ("2", "champion"), ("3", "staging")]:
        promote_version(shared_store, "aliases", version, lambda _: PromotionDecision(True, "Better."), alias=alias)
    contents = dump_store()
    assert vm.promote("models:/aliases", rollback=True, alias="staging", dry_run=True).version == 2
    assert dump_store() == contents
    vm.promote("models:/aliases", rollback=True, alias="staging")
    assert get_aliases(shared_store, "aliases") == {"champion": 2, "staging": 2, "previous_staging": 1}
    assert "Rolled back to version 2 as @staging" in shared_store.get_model_version("aliases", "3").description
    with pytest.raises(vm.InputError, match="no previous champion"):
        vm.promote("models:/aliases", rollback=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [("alias", "latest"), ("alias", "previous_a"), ("alias", "a@b"), ("tags", "team"), ("tags", "promotion=yes")],
)
def test_invalid_alias_or_tag_is_rejected(name, value):
    with pytest.raises(vm.InputError, match=f"The option {name} must be"):
        resolve_options("train", {name: value})


@pytest.mark.parametrize(
    ("training_end_times", "expected_start"),
    [([999, 1499], 1500), ([999, 1949], 1000), ([1999, 1999], 1600), ([], 1600), ([-1], 0)],
)
def test_select_recent_rows(training_end_times, expected_start):
    times = np.arange(2000.0)[::-1]
    assert np.array_equal(select_recent_rows(times, training_end_times), times >= expected_start)
