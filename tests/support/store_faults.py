"""Fault injection for the write methods of `MlflowClient`."""

from contextlib import contextmanager
from itertools import count

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

REGISTRY_WRITES = [
    *("create_registered_model", "delete_registered_model", "set_registered_model_tag", "delete_registered_model_tag"),
    *("create_model_version", "update_model_version", "delete_model_version"),
    *(
        "set_model_version_tag",
        "delete_model_version_tag",
        "set_registered_model_alias",
        "delete_registered_model_alias",
    ),
]
TRACKING_WRITES = [
    *("create_experiment", "create_run", "update_run", "set_terminated", "set_tag", "log_batch", "log_inputs"),
    *("log_outputs", "log_artifact", "log_artifacts", "log_model_artifacts"),
    *("create_logged_model", "finalize_logged_model", "set_logged_model_tags"),
]


@contextmanager
def inject_write_failures(method_names, should_fail, applied=False):
    """Raise a server error from each call for which `should_fail(call_index)` is true, and yield the failed names.

    If `applied` is true, the first of consecutive failing calls takes effect before it raises.
    """
    call_indices = count()
    failed_names = []

    def wrap_method(name, method):
        def call_or_fail(*arguments, **options):
            index = next(call_indices)
            if not should_fail(index):
                return method(*arguments, **options)
            if applied and not (index and should_fail(index - 1)):
                method(*arguments, **options)
            failed_names.append(name)
            raise MlflowException("The server failed.")

        return call_or_fail

    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in method_names:
            monkeypatch.setattr(MlflowClient, name, wrap_method(name, getattr(MlflowClient, name)))
        yield failed_names
