"""Tests of training on a real Dask cluster."""

from contextlib import ExitStack
from threading import Thread

import numpy as np
import psutil
import pytest
from processes import find_free_port, start_process, wait_until
from samples import make_classifier, make_numeric_table
from stub_estimators import FaultyClassifier, LoggingClassifier

pytestmark = pytest.mark.slow


def test_dask_executor_matches_local_executor_after_worker_is_killed(tmp_path):
    table = make_numeric_table()
    y = table.pop("y")
    log_path = tmp_path / "fits.log"
    slow_member = ("slow", LoggingClassifier(str(log_path), sleep_seconds=0.1), {"C": (0.01, 10.0, "log")})
    members = [slow_member, "lightgbm", "svm", ("crashing", FaultyClassifier("crashes"))]
    options = {"members": members, "max_trials": 6, "folds": 3}
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"

    def kill_worker_during_search():
        wait_until(lambda: log_path.exists() and len(log_path.read_text().splitlines()) >= 4)
        fit_pid = int(log_path.read_text().splitlines()[-1].split()[0])
        psutil.Process(fit_pid).parent().kill()

    with ExitStack() as stack:
        bind_args = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--host", "127.0.0.1")
        stack.enter_context(start_process("dask", "scheduler", "--port", port, *bind_args))
        workers = [
            stack.enter_context(start_process("dask", "worker", address, "--nthreads", 1, "--no-nanny", *bind_args))
            for _ in range(2)
        ]
        wait_until(lambda: all("Registered to" in worker.read_output() for worker in workers))
        kill_thread = Thread(target=kill_worker_during_search)
        kill_thread.start()
        dask_model = make_classifier(**options, scheduler=address).fit(table, y)
        kill_thread.join()
        assert sorted(worker.poll() is None for worker in workers) == [False, True]
    local_model = make_classifier(**options, n_jobs=2).fit(table, y)
    assert dask_model.weights_ == local_model.weights_
    np.testing.assert_array_equal(dask_model.predict_proba(table), local_model.predict_proba(table))
