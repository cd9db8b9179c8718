"""Databases and Delta tables as the option `data`."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import deltalake
import mlflow
import pandas as pd
import pytest
import sqlalchemy
from processes import find_free_port, start_postgres
from samples import QUICK_OPTIONS, make_numeric_table

import voting_mlflow as vm
from voting_mlflow import cli
from voting_mlflow.io import sql
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import read_table
from voting_mlflow.options import resolve_options
from voting_mlflow.uris import redact_database_url, split_database_url

OPTIONS = QUICK_OPTIONS | {"members": "linear", "verbose": False}
PASSWORD = "s3cr3t-hunter2"
QUERY = "SELECT * FROM customers WHERE y LIKE '%' AND y <> ':name' ORDER BY x0, x1;"
ROWS = make_numeric_table()


def write_sqlite_table(path, table):
    with closing(sqlite3.connect(path)) as connection:
        table.to_sql("customers", connection, index=False, if_exists="replace")
    return f"sqlite:///{path}"


def get_dataset(client, run_id):
    return next(item.dataset for item in client.get_run(run_id).inputs.dataset_inputs if item.dataset.name != "holdout")


@pytest.fixture(scope="module")
def postgres_url():
    """Yield the URL of a server that has the table `customers`, and requires a password of this user."""
    with start_postgres() as owner_url:
        engine = sqlalchemy.create_engine(owner_url, poolclass=sqlalchemy.NullPool, isolation_level="AUTOCOMMIT")
        ROWS.to_sql("customers", engine, index=False)
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE ROLE analyst SUPERUSER LOGIN PASSWORD '{PASSWORD}'")
            rules = "host all analyst 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n"
            Path(connection.exec_driver_sql("SHOW hba_file").scalar()).write_text(rules)
            connection.exec_driver_sql("SELECT pg_reload_conf()")
        yield f"postgresql://analyst:{PASSWORD}@127.0.0.1:{engine.url.port}/postgres"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://me:secret@host:5432/db", "postgresql://me@host:5432/db"),
        ("postgresql://me:se@c/r?e#t x@host/db?sslmode=require", "postgresql://me@host/db?sslmode=require"),
        ("postgresql://me@corp:secret@host/db", "postgresql://me@corp@host/db"),
        ("postgresql://host:5432/db?user=me&password=sec@ret", "postgresql://host:5432/db?user=me"),
        ("postgresql://me:secret@host/db?sslpassword=sec@ret", "postgresql://me@host/db"),
        ("postgresql://me:12/secret@host/db", "postgresql://..."),
        ("postgresql://me:secret", "postgresql://..."),
        ("postgresql:/me:secret@host/db", "postgresql://..."),
        ("jdbc:postgresql://host/db?password=secret", "jdbc://..."),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dsecret", "mssql+pyodbc:///"),
    ],
)
def test_redact_database_url_removes_only_secrets(url, expected):
    assert redact_database_url(url) == expected


def test_split_database_url_decodes_the_password():
    assert split_database_url("postgresql://me:a%40b@c@host/db") == ("postgresql://me@host/db", "a@b@c")


def test_query_keeps_dtypes_across_chunks_of_nulls(tmp_path, monkeypatch):
    monkeypatch.setattr(sql, "CHUNK_ROW_COUNT", 2)
    table = pd.DataFrame({"id": pd.array([None, None, 2**60 + 1, 3]), "text": ["007", "", None, None]})
    url = write_sqlite_table(tmp_path / "rows.db", table)
    pd.testing.assert_frame_equal(read_table(url, ReadContext(query="SELECT * FROM customers")), table)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("sqlite:///rows.db", {}, "needs the option query"),
        ("sqlite:///absent.db", {"query": QUERY}, "absent.db does not exist"),
        ("sqlite:///rows.db", {"query": "SELECT * FROM absent"}, "query failed.*no such table: absent"),
        ("sqlite:///rows.db", {"query": "DROP TABLE customers"}, "query failed.*readonly"),
        ("sqlite:///rows.db", {"query": "SELECT * FROM customers WHERE 0"}, "returned no rows"),
        ("sqlite:///rows.db", {"query": QUERY, "table_version": 0}, "not the directory of a Delta table"),
        (f"host=127.0.0.1 password={PASSWORD}", {"query": QUERY}, "must be a database URL"),
        (f"postgresql://me:{PASSWORD}", {"query": QUERY}, "URL is invalid"),
        (f"postgress://me:{PASSWORD}@127.0.0.1/db", {"query": QUERY}, "cannot open this postgress URL"),
    ],
)
def test_invalid_source_raises_without_changing_any_file(data, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sqlite_table("rows.db", ROWS)
    content = Path("rows.db").read_bytes()
    with pytest.raises(vm.InputError, match=message) as error:
        vm.inspect(data, **options)
    assert PASSWORD not in str(error.value)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_data_argument_discards_query_and_version_of_config_file(tmp_path):
    (config_path := tmp_path / "config.yaml").write_text("data: sqlite:///a.db\nquery: SELECT 1\ntable_version: 0\n")
    options = resolve_options("predict", {"config": config_path, "data": "new.csv"})
    assert options.query is None
    assert options.table_version is None
    assert resolve_options("predict", {"config": config_path, "data": "sqlite:///b.db"}).query == "SELECT 1"


@pytest.mark.slow
def test_sqlite_query_is_logged_and_resume_rejects_changed_rows(shared_store, tmp_path):
    url = write_sqlite_table(tmp_path / "rows.db", ROWS)
    result = vm.train(url, "y", query=QUERY, promote=True, **OPTIONS)
    assert result.promotion["promoted"]
    data = vm.lineage(result.model_uri)["data"]
    assert data["query"] == QUERY
    dataset = get_dataset(shared_store, result.run_id)
    assert json.loads(dataset.source) == {"uri": url, "query": QUERY}
    assert dataset.digest == data["digest"]
    expected = vm.predict(result.model_uri, ROWS.sort_values(["x0", "x1"], ignore_index=True)).frame
    pd.testing.assert_frame_equal(vm.predict(result.model_uri, url, query=QUERY).frame, expected)
    assert vm.train(resume=result.run_id, verbose=False).version == result.version
    write_sqlite_table(tmp_path / "rows.db", ROWS[1:])
    with pytest.raises(vm.InputError, match="query returns other rows"):
        vm.train(resume=result.run_id)


def test_delta_version_is_logged_and_resume_rereads_it(shared_store, tmp_path):
    deltalake.write_deltalake(tmp_path, ROWS)
    deltalake.DeltaTable(tmp_path).delete("x2 > 1")
    row_count = (ROWS.x2 <= 1).sum()
    result = vm.train(tmp_path, "y", **OPTIONS)
    assert result.rows == row_count
    assert vm.lineage(result.model_uri)["data"]["table_version"] == 1
    source = mlflow.data.get_source(get_dataset(shared_store, result.run_id))
    assert (source.path, source.delta_table_version) == (str(tmp_path), 1)
    deltalake.write_deltalake(tmp_path, ROWS[:7], mode="append")
    assert vm.train(resume=result.run_id, verbose=False).version == result.version
    assert vm.predict(result.model_uri, tmp_path).rows == row_count + 7
    assert vm.predict(result.model_uri, tmp_path, table_version=0).rows == len(ROWS)
    with pytest.raises(vm.InputError, match="latest version of the table is 2"):
        vm.inspect(tmp_path, table_version=3)


def test_delta_rows_are_in_write_order_after_a_checkpoint(tmp_path):
    for index in range(4):
        table = pd.DataFrame({"id": range(50 * index, 50 * index + 50), "store": f"a b/%{-index}"})
        deltalake.write_deltalake(tmp_path, table, mode="append", partition_by="store")
    assert read_table(tmp_path, ReadContext())["id"].tolist() == list(range(200))
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    assert read_table(tmp_path, ReadContext())["id"].tolist() == list(range(200))


def test_delta_table_with_deletion_vectors_excludes_deleted_rows(tmp_path):
    deltalake.write_deltalake(tmp_path, ROWS, configuration={"delta.enableDeletionVectors": "true"})
    deltalake.DeltaTable(tmp_path).delete("x2 > 1")
    pd.testing.assert_frame_equal(read_table(tmp_path, ReadContext()), ROWS[ROWS.x2 <= 1].reset_index(drop=True))


@pytest.mark.slow
def test_postgres_values_are_preserved(postgres_url):
    query = """
        SELECT 12345678901234567890.123456789::numeric AS amount, '2024-03-31 03:30:00.000001+02'::timestamptz AS at,
            9007199254740993 AS id, true AS flag, '2024-01-31'::date AS day, 'a%b:c' AS text, '{"a": [1]}'::jsonb AS doc
        UNION ALL SELECT NULL, NULL, NULL, NULL, NULL, NULL, NULL
    """
    table = read_table(postgres_url, ReadContext(query=query))
    assert table.iloc[0].tolist() == [
        *(Decimal("12345678901234567890.123456789"), datetime(2024, 3, 31, 1, 30, 0, 1, UTC), 9007199254740993),
        *(True, pd.Timestamp(date(2024, 1, 31)), "a%b:c", {"a": [1]}),
    ]
    assert table.iloc[1].isna().all()


@pytest.mark.slow
def test_postgres_password_reaches_no_store_artifact_or_output(postgres_url, store, tmp_path, capfd, monkeypatch):
    source = ["--data", postgres_url, "--query", QUERY]
    search = [
        "--target=y",
        "--members=linear",
        "--max-trials=1",
        "--folds=2",
        "--n-jobs=1",
        "--model-name=m",
        "--experiment=sql",
    ]
    assert cli.main(["train", *source, *search, "--promote"]) == 0
    assert cli.main(["predict", "models:/m/1", *source, "--out=predictions.csv"]) == 0
    assert len(pd.read_csv("predictions.csv")) == len(ROWS)
    assert cli.main(["evaluate", "models:/m/1", *source]) == 0
    assert cli.main(["lineage", "models:/m/1"]) == 0
    run_id = vm.lineage("models:/m/1")["run_id"]
    assert cli.main(["train", "--resume", run_id]) == 2
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    assert cli.main(["train", "--resume", run_id]) == 0
    output = "".join(capfd.readouterr())
    assert f"query: {QUERY}" in output
    assert PASSWORD not in output
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert {"mlflow.db", "config.yaml", "lineage.json"} <= {path.name for path in contents}
    assert any(path.is_relative_to(tmp_path / "checkpoints") for path in contents)
    assert [path for path, content in contents.items() if PASSWORD.encode() in content] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("url_change", "query", "message"),
    [
        ("port", QUERY, "The connection to the database failed"),
        ("password", QUERY, "password authentication failed"),
        (None, "SELECT absent FROM customers", 'The query failed (column "absent" does not exist)'),
        (None, "SELECT * FROM customers WHERE false", "The query returned no rows"),
        (
            None,
            "SELECT n % 2 AS y, CASE WHEN n = 150 THEN pg_terminate_backend(pg_backend_pid()) END AS flag "
            "FROM generate_series(1, 300) AS n",
            "The connection to the database was lost",
        ),
    ],
)
def test_postgres_failure_gives_one_error_and_no_run(
    url_change, query, message, postgres_url, store, capfd, monkeypatch
):
    monkeypatch.setattr(sql, "CHUNK_ROW_COUNT", 50)
    url = sqlalchemy.make_url(postgres_url)
    changes = {"port": find_free_port(), "password": f"{PASSWORD}-wrong"}
    url = url.set(**{url_change: changes[url_change]}) if url_change else url
    arguments = ["train", url.render_as_string(hide_password=False), "--query", query, "--target=y", "--n-jobs=1"]
    assert cli.main(arguments) == 2
    (error_line,) = capfd.readouterr().err.splitlines()
    assert message in error_line
    assert PASSWORD not in error_line
    assert store.search_runs(["0"]) == []


@pytest.mark.slow
def test_dask_trains_from_postgres_and_delta(postgres_url, store, tmp_path):
    from distributed import LocalCluster

    deltalake.write_deltalake(tmp_path / "delta", ROWS.sort_values(["x0", "x1"], ignore_index=True))
    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        options = OPTIONS | {"scheduler": cluster.scheduler_address}
        query_result = vm.train(postgres_url, "y", query=QUERY, **options)
        delta_result = vm.train(tmp_path / "delta", "y", **options)
    assert query_result.rows == len(ROWS)
    assert query_result.holdout == delta_result.holdout
