"""The provenance that is logged with a model, and its use by `promote` and `assemble`."""

import shutil
from dataclasses import replace
from pathlib import Path

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from mlflow.cli import gc
from samples import make_labeled_table, make_numeric_table, train_model
from sklearn.ensemble import ExtraTreesClassifier

import voting_mlflow as vm
from voting_mlflow.commands.inputs import load_table
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.duplicates import compute_labeled_row_keys, hash_rows
from voting_mlflow.data.splits import compute_holdout_indices, group_duplicate_rows, make_folds
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.serialization import read_archive, write_archive
from voting_mlflow.tracking.models import fetch_ensemble
from voting_mlflow.tracking.provenance import read_provenance

TRAINING_TABLE = make_numeric_table(300)
NEW_TABLE = make_numeric_table(300, seed=1)


def build_test_dataset(table, **options):
    command_options = CommandOptions(data=table, target="y", **options)
    table, read_options = load_table(command_options)
    return build_dataset(table, command_options, read_options)[0]


def load_provenance(client, model_uri):
    ensemble, source = fetch_ensemble(client, model_uri)
    return read_provenance(client, source, ensemble.vote)


def get_provenance_model(client, model_uri):
    tags = client.get_logged_model(fetch_ensemble(client, model_uri)[1].model_id).tags
    return client.get_logged_model(tags["voting_mlflow.provenance"])


def get_artifact_directory(logged_model):
    return Path(mlflow.artifacts.download_artifacts(logged_model.artifact_location))


def update_row_index(client, model_uri, **fields):
    path = get_artifact_directory(get_provenance_model(client, model_uri)) / "rows.zip"
    write_archive((2, replace(read_archive(path)[1], **fields)), path, compress=False)


@pytest.fixture(scope="module")
def forest_path(shared_store):
    forest = ExtraTreesClassifier(10, random_state=0).fit(TRAINING_TABLE.drop(columns="y"), TRAINING_TABLE.y)
    mlflow.sklearn.save_model(forest, "forest", pip_requirements=[], serialization_format="cloudpickle")
    return str(Path("forest").absolute())


def test_member_with_unknown_training_rows_is_promoted_only_on_test_data(forest_path):
    result = vm.assemble(TRAINING_TABLE, "y", [forest_path], model_name="foreign", promote=True, verbose=False)
    assert not result.promotion["promoted"]
    assert "'forest' in version 1 were not recorded" in result.promotion["reason"]
    nested = vm.assemble(TRAINING_TABLE, "y", [result.model_uri], model_name="nested", promote=True, verbose=False)
    assert not nested.promotion["promoted"]
    decision = vm.promote(result.model_uri, test_data=NEW_TABLE)
    assert decision.promoted
    assert decision.score < 0.95
    with pytest.raises(vm.InputError, match="either data or test_data"):
        vm.promote(result.model_uri, NEW_TABLE, test_data=NEW_TABLE)


def test_format_2_provenance_takes_foreign_members_from_lineage(shared_store, forest_path):
    inner = vm.assemble(TRAINING_TABLE, "y", [forest_path], model_name="inner", verbose=False)
    outer = vm.assemble(TRAINING_TABLE, "y", [inner.model_uri], model_name="outer", verbose=False)
    update_row_index(shared_store, outer.model_uri, unrecorded_members=None)
    assert "'inner' in version 1 were not recorded" in vm.promote(outer.model_uri, TRAINING_TABLE).reason


def test_format_2_keys_match_stored_predictions(shared_store):
    result = train_model(TRAINING_TABLE, "y", ["tree"], holdout=0, model_name="format_2")
    dataset = build_test_dataset(TRAINING_TABLE)
    order = pd.Index(hash_rows(dataset.rows)).get_indexer(
        load_provenance(shared_store, result.model_uri).row_index.row_hashes
    )
    keys = compute_labeled_row_keys(dataset.take(order), salt=7)
    no_hashes = np.empty(0, dtype=np.uint64)  # so that only the keys can match
    update_row_index(shared_store, result.model_uri, keys=keys, salt=7, keys_include_target=True, row_hashes=no_hashes)
    assert vm.promote(result.model_uri, TRAINING_TABLE).score == pytest.approx(result.out_of_fold["ensemble"])


def test_stored_keys_do_not_depend_on_target_or_row_order(shared_store):
    table = pd.concat([TRAINING_TABLE, TRAINING_TABLE[:20]], ignore_index=True)
    relabelled = table.assign(y=np.random.default_rng(0).permutation(table.y)).sort_values("y")
    first, second = (
        load_provenance(shared_store, train_model(variant, "y", ["linear"], holdout=0).model_uri).row_index
        for variant in (table, relabelled)
    )
    np.testing.assert_array_equal(first.keys, second.keys)
    np.testing.assert_array_equal(first.row_hashes, second.row_hashes)
    np.testing.assert_array_equal(first.training_row_hashes[0][1], second.training_row_hashes[0][1])


def test_holdout_membership_does_not_reveal_target():
    table = make_numeric_table(2000)
    tables = (table, table.assign(y=table.y.map({"a": "b", "b": "a"})))
    first, second = (compute_holdout_indices(build_test_dataset(variant), 0.2, seed=0)[0].valid for variant in tables)
    assert len(np.setxor1d(first, second)) <= 2  # rounding of the classes' quotas


def test_rows_with_equal_features_match_out_of_fold_predictions_in_any_order(shared_store):
    table = make_labeled_table(row_count=600)[["color", "branch", "member", "churn"]]
    result = train_model(table, "churn", ["tree"], holdout=0, model_name="categorical")
    decision = vm.promote(result.model_uri, table.sample(frac=1, random_state=0))
    assert decision.rows == 600
    assert decision.score == pytest.approx(result.out_of_fold["ensemble"])


@pytest.mark.parametrize("purged", ["model", "model and run", "files"])
def test_test_data_decides_after_champion_provenance_is_purged(store, purged):
    champion = train_model(TRAINING_TABLE, "y", ["linear"], drop="x1", model_name="purged", promote=True)
    provenance_model = get_provenance_model(store, champion.model_uri)
    if purged == "files":
        shutil.rmtree(get_artifact_directory(provenance_model))
    else:
        store.delete_logged_model(provenance_model.model_id)
    if purged == "model and run":
        store.delete_run(champion.run_id)
    assert CliRunner().invoke(gc, ["--backend-store-uri", store.tracking_uri]).exit_code == 0
    challenger = train_model(TRAINING_TABLE, "y", ["linear"], model_name="purged", promote=True, test_data=NEW_TABLE)
    assert challenger.promotion["promoted"]
    assert challenger.promotion["rows"] == 300
    vm.promote("models:/purged", rollback=True)
    assert "as test_data" in vm.promote(challenger.model_uri, NEW_TABLE).reason
    assert vm.promote(challenger.model_uri, test_data=NEW_TABLE).promoted


def test_training_rows_in_test_data_are_not_scored(shared_store):
    result = train_model(TRAINING_TABLE, "y", ["linear"], test_data=pd.concat([TRAINING_TABLE[:100], NEW_TABLE]))
    assert vm.lineage(result.model_uri)["split"]["holdout_rows"] == 300


def test_folds_do_not_validate_on_duplicate_rows_that_link_all_groups():
    table = pd.concat([TRAINING_TABLE[:200], TRAINING_TABLE[200:205].loc[np.repeat(range(200, 205), 20)]])
    dataset = group_duplicate_rows(build_test_dataset(table.assign(shop=np.arange(300) % 20), group_column="shop"))
    validation_indices = np.concatenate([fold.valid for fold in make_folds(dataset, 4, 4, seed=0)])
    np.testing.assert_array_equal(np.sort(validation_indices), np.arange(200))


def test_assemble_rejects_booster_with_unsorted_class_codes(shared_store):
    dataset = lightgbm.Dataset(TRAINING_TABLE.drop(columns="y"), TRAINING_TABLE.y == "a")
    booster = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, dataset, 5)
    mlflow.lightgbm.save_model(booster, "booster", pip_requirements=[])
    with pytest.raises(vm.InputError, match="in the order 'b', 'a' and not in sorted order"):
        vm.assemble(NEW_TABLE, "y", ["booster"], verbose=False)
