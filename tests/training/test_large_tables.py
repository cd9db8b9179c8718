"""A long table is sampled and a wide one is screened, without bias in the scores or in a later promotion."""

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from samples import make_classifier, train_model

import voting_mlflow as vm
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.splits import TrainTestSplit, make_folds
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.options import CommandOptions
from voting_mlflow.training.sampling import sample_dataset
from voting_mlflow.training.screening import screen_columns
from voting_mlflow.training.settings import build_training_settings

ROW_COUNT = 100_000


def make_table(row_count, column_count=3):
    values = np.random.default_rng(0).normal(size=(row_count, column_count))
    return pd.DataFrame(values).add_prefix("x")


def add_noisy_target(table, logits):
    return table.assign(y=np.random.default_rng(1).logistic(size=len(table)) < logits)


def sample_table(table, **options):
    options = CommandOptions(target="y", **{"time_budget": 1, "n_jobs": 1} | options)
    dataset = build_dataset(table, options, ReadContext())[0]
    return sample_dataset(dataset, build_training_settings(options))


def screen_table(table):
    dataset = build_dataset(table, CommandOptions(target="y"), ReadContext())[0]
    folds = make_folds(dataset, 5, 2, seed=0)
    return screen_columns(TrainTestSplit(dataset, None, "none"), folds, seed=0).train.schema.names


def test_sample_keeps_class_proportions_rare_classes_and_time_order():
    labels = np.repeat(["a", "b", "rare"], [ROW_COUNT - 10_003, 10_000, 3])
    sample = sample_table(make_table(ROW_COUNT).assign(y=labels, t=np.arange(ROW_COUNT)), time_column="t")
    assert np.bincount(sample.y) == pytest.approx([45_000, 5000, 3], rel=0.01)
    assert (np.diff(sample.times) > 0).all()
    assert np.ptp(sample.times) > 0.99 * ROW_COUNT
    assert "of the 100,000 rows" in sample.notes[-1]


@pytest.mark.parametrize(("group_size", "expected_group_count"), [(10, 5000), (10_000, 10)])
def test_sample_has_whole_groups_unless_groups_are_few(group_size, expected_group_count):
    table = make_table(ROW_COUNT).assign(y=lambda table: table.x0, g=np.arange(ROW_COUNT) // group_size)
    sample = sample_table(table, group_column="g")
    assert len(sample) == 50_000
    assert len(np.unique(sample.groups)) == expected_group_count


@pytest.mark.parametrize("options", [{"time_budget": 60}, {"time_budget": None, "max_trials": 1}])
def test_sufficient_budget_uses_every_row(options):
    assert len(sample_table(make_table(ROW_COUNT).assign(y=lambda table: table.x0), **options)) == ROW_COUNT


def test_screening_keeps_nonlinear_missing_and_sparse_columns():
    table = make_table(4000, 320)
    logits = table.x0 + 1.5 * table.x1.abs() + 2 * (table.x2 > 0) - 2
    table = add_noisy_target(table, logits).assign(x2=table.x3.where(table.x2 > 0), x4=table.x4 > 2.5)
    names = screen_table(table)
    assert {"x0", "x1", "x2", "x4"} <= set(names)
    assert len(names) < 80


def test_screening_keeps_every_column_of_a_dense_signal():
    table = make_table(4000, 320)
    assert len(screen_table(table.assign(y=table.sum(axis=1)))) == 320


@pytest.mark.slow
def test_screening_does_not_bias_out_of_fold_score():
    table = add_noisy_target(make_table(4000, 600), 0)
    model = make_classifier(["linear"], time_budget=600, folds=None).fit(table.drop(columns="y"), table.y)
    assert len(model.ensemble_.schema.columns) < 80
    assert model.scores_["ensemble"] == pytest.approx(0.5, abs=0.04)
    assert len(model.predict(table.drop(columns="y")[:3])) == 3


@pytest.mark.slow
def test_sampled_run_is_compared_out_of_sample_and_resumed_with_more_rows(store):
    table = make_table(ROW_COUNT)
    table = add_noisy_target(table, table.x0)
    options = {"time_budget": 4, "n_jobs": 1, "model_name": "sampled", "promote": True}
    first = train_model(table, "y", ["linear"], **options)
    assert any("Used a sample of 50,0" in note for note in first.notes)
    train_model(table, "y", ["knn"], **options)
    assert str(MlflowClient().get_model_version_by_alias("sampled", "champion").version) == "1"
    extended = vm.train(table, resume=first.run_id, time_budget=60, max_trials=1, promote=False, verbose=False)
    assert not any("Used a sample" in note for note in extended.notes)


@pytest.mark.slow
def test_screened_version_is_promoted_over_one_with_other_columns(store):
    table = make_table(5000, 320)
    table = add_noisy_target(table, 2 * table.x0)
    options = {"model_name": "wide", "promote": True}
    train_model(table, "y", ["linear"], drop="x0", **options)
    result = train_model(table, "y", ["linear"], time_budget=600, folds=None, **options)
    assert any("show no relation to the target" in note for note in result.notes)
    assert str(MlflowClient().get_model_version_by_alias("wide", "champion").version) == "2"
