"""The status transitions of `TrackedRun`."""

from contextlib import suppress
from dataclasses import replace

import pytest

from voting_mlflow.tracking.runs import start_run


@pytest.fixture
def run(shared_store):
    return start_run(shared_store, "train", "status", None, [])


@pytest.mark.parametrize(
    ("error_type", "expected_status"), [(None, "FINISHED"), (ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")]
)
def test_manage_status_terminates_run_by_outcome_and_resume_reopens_it(run, error_type, expected_status):
    with suppress(ValueError, KeyboardInterrupt), run.manage_status():
        if error_type:
            raise error_type
    assert run.get_status() == expected_status
    assert start_run(run.client, "train", "status", None, [], run.id).get_status() == "RUNNING"


def test_mark_superseded_kills_only_unfinished_run(run):
    run.mark_superseded()
    assert run.get_status() == "KILLED"
    run.mark_finished()
    run.mark_superseded()
    assert run.get_status() == "FINISHED"


@pytest.mark.parametrize(("is_new", "expected_stage"), [(True, "deleted"), (False, "active")])
def test_discard_on_failure_deletes_only_new_run(run, is_new, expected_stage):
    with pytest.raises(OSError, match="disk full"), replace(run, is_new=is_new).discard_on_failure():
        raise OSError("disk full")
    assert run.get_status() == "FAILED"
    assert run.client.get_run(run.id).info.lifecycle_stage == expected_stage
