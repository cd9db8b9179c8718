"""Sources that are streamed: samples for training and promotion, and evaluation in chunks."""

import sqlite3
import sys
from contextlib import closing

import deltalake
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import run_command
from samples import QUICK_OPTIONS, make_numeric_table

import voting_mlflow as vm
from voting_mlflow.commands import evaluation_data, promote
from voting_mlflow.evaluation import scores
from voting_mlflow.io import readers
from voting_mlflow.io.layout import ReadContext, SamplingOptions
from voting_mlflow.io.sampling import RowSampler
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, Predictions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target

ROW_COUNT = 3000
TABLE = pd.DataFrame(
    {
        "id": np.arange(ROW_COUNT),
        "customer": np.arange(ROW_COUNT) % 300,
        "y": np.random.default_rng(0).permutation(["a"] * 2400 + ["b"] * 590 + ["rare"] * 10),
    }
)
OPTIONS = QUICK_OPTIONS | {"members": "linear,tree", "weights": "uniform", "verbose": False}


def sample_table(chunk_row_count=ROW_COUNT, **options):
    sampler = RowSampler(seed=0, target="y", **options)
    chunks = (TABLE[start : start + chunk_row_count] for start in range(0, ROW_COUNT, chunk_row_count))
    return pd.concat(sampler.sample_chunks(chunks)), sampler.max_row_count


def write_sqlite_table(path, table):
    with closing(sqlite3.connect(path)) as connection:
        table.to_sql("customers", connection, index=False, if_exists="replace")
    return f"sqlite:///{path}"


def test_sample_keeps_class_fractions_rare_classes_and_order():
    sample, _ = sample_table(max_row_count=300)
    assert sample.y.value_counts().to_dict() == pytest.approx({"a": 240, "b": 59, "rare": 10}, abs=2)
    assert sample.id.is_monotonic_increasing
    assert np.bincount(sample.id // 300) == pytest.approx([31] * 10, abs=5)


def test_sample_keeps_whole_groups():
    sample, _ = sample_table(500, group_column="customer", task="regression", max_row_count=305)
    assert sample.customer.value_counts().tolist() == [10] * 30


@given(st.integers(300, ROW_COUNT), st.integers(2000, 60_000), st.sampled_from([None, "customer"]))
def test_recorded_row_count_repeats_the_sample_with_any_chunk_size(chunk_row_count, max_bytes, group_column):
    sample, max_row_count = sample_table(chunk_row_count, max_bytes=max_bytes, group_column=group_column)
    pd.testing.assert_frame_equal(sample_table(max_row_count=max_row_count, group_column=group_column)[0], sample)


def test_rows_are_sampled_if_groups_are_too_large(tmp_path):
    TABLE.assign(customer=TABLE.id % 3).to_parquet(path := tmp_path / "rows.parquet")
    table = readers.read_table(path, ReadContext(sampling=SamplingOptions(max_row_count=300, group_column="customer")))
    assert table.customer.value_counts().tolist() == pytest.approx([100] * 3, abs=5)


@pytest.mark.parametrize("source_type", ["parquet", "delta", "sqlite"])
def test_source_larger_than_memory_is_sampled_with_a_note(source_type, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_MIN_TABLE_BYTES", 0)
    monkeypatch.setattr(readers, "get_available_memory_bytes", lambda: 400_000)
    source = tmp_path / "rows"
    query = None
    if source_type == "parquet":
        TABLE.to_parquet(source)
    elif source_type == "delta":
        deltalake.write_deltalake(source, TABLE)
    else:
        source = write_sqlite_table(source, TABLE)
        query = "SELECT * FROM customers"
    result = vm.inspect(source, "y", query=query)
    assert 900 < result.rows < 1100
    assert f"A sample of {result.rows:,} of the 3,000 rows" in result.notes[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the limits are read on Linux only")
@pytest.mark.parametrize("limit_name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_available_memory_respects_process_limits(limit_name):
    script = (
        "import resource; from voting_mlflow.resources import get_available_memory_bytes; "
        f"resource.setrlimit(resource.{limit_name}, (3 * 10**9, -1)); print(get_available_memory_bytes())"
    )
    assert 0 < int(run_command(sys.executable, "-c", script).stdout) < 3 * 10**9


@pytest.fixture(scope="module")
def sampled_run(shared_store, tmp_path_factory):
    """Return the result of training on a sample of a query, and the path of the database."""
    path = tmp_path_factory.mktemp("database") / "rows.db"
    url = write_sqlite_table(path, make_numeric_table(1000))
    return vm.train(url, "y", query="SELECT * FROM customers", max_rows=300, **OPTIONS), path


@pytest.mark.slow
def test_resume_repeats_the_sample_and_detects_a_change_outside_it(sampled_run):
    result, path = sampled_run
    table = make_numeric_table(1000)
    assert vm.lineage(result.model_uri)["data"]["source_rows"] == 1000
    assert (result.oof_predictions.prediction == table.y[result.oof_predictions.index]).mean() > 0.7
    assert vm.train(resume=result.run_id, verbose=False).version == result.version
    sample = pd.concat(RowSampler(seed=0, target="y", max_row_count=300).sample_chunks([table]))
    table.loc[table.index.difference(sample.index)[0], "x0"] = 9
    write_sqlite_table(path, table)
    with pytest.raises(vm.InputError, match="query returns other rows"):
        vm.train(resume=result.run_id)


@pytest.mark.slow
def test_evaluation_in_chunks_equals_evaluation_at_once(sampled_run, monkeypatch):
    table = pd.concat([make_numeric_table(400, seed=1), make_numeric_table(1000)[:100]], ignore_index=True)
    table = table.assign(y=table.y.mask(table.index < 80), region=table.index % 2, weight=1 + table.index % 3)
    options = {"by": "Region", "weight_column": "weight"}
    expected = vm.evaluate(sampled_run[0].model_uri, table, **options)
    monkeypatch.setattr(evaluation_data, "CHUNK_ROW_COUNT", 70)
    monkeypatch.setattr(scores, "CHUNK_ROW_COUNT", 70)
    monkeypatch.setattr(evaluation_data, "_MAX_DRIFT_SAMPLE_BYTES", 10_000)
    actual = vm.evaluate(sampled_run[0].model_uri, table, **options)
    assert actual.rows == expected.rows < 420
    assert actual.scores == pytest.approx(expected.scores)
    assert actual.slices == [pytest.approx(row) for row in expected.slices]
    assert any("Column drift is measured on a sample" in note for note in actual.notes)


@pytest.mark.slow
def test_promote_compares_a_sample_of_a_large_file(sampled_run, tmp_path, monkeypatch):
    make_numeric_table(2000, seed=2).to_csv(path := tmp_path / "new.csv", index=False)
    monkeypatch.setattr(promote, "_MAX_TABLE_BYTES", 30_000)
    decision = vm.promote(sampled_run[0].model_uri, path)
    assert decision.promoted
    assert 300 < decision.rows < 1000
    assert "a sample of the source's 2,000 rows" in decision.reason


@pytest.mark.parametrize("group_size", [1, 5])
def test_batch_interval_matches_the_standard_error(group_size, monkeypatch):
    monkeypatch.setattr(scores, "_MAX_BOOTSTRAP_ROW_COUNT", 1000)
    groups = np.arange(10_000) // group_size
    y = np.random.default_rng(0).exponential(size=10_000)[groups]  # its standard deviation is 1
    ground_truth = GroundTruth(Target(Column("y", "number"), (), "mae"), y, np.ones(len(y)))
    predictions = Predictions.from_scores(np.zeros((len(y), 1)))
    intervals = [
        scores.bootstrap_scores(ground_truth, groups, METRICS["mae"], predictions, [], seed)[0] for seed in range(10)
    ]
    assert intervals[0].value == pytest.approx(y.mean())
    mean_width = np.mean([interval.high - interval.low for interval in intervals])
    assert mean_width == pytest.approx(2 * 1.96 * np.sqrt(group_size / len(y)), rel=0.15)
