"""The lock on a registered model, which is held for every change to its aliases or to a version's history.

The registry has no compare-and-set operation, so the lock uses tags. A process holds it once it has written its own tag
and then read no competing one. Of two processes that both write before they read, at least one reads the other's tag.
"""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from voting_mlflow.errors import TrainingError

LEASE_SECONDS = 30.0  # the owner of a tag that is unchanged for longer is assumed to have terminated
_TIMEOUT_SECONDS = 10 * LEASE_SECONDS
_POLL_INTERVAL_SECONDS = 0.1
_LOCK_TAG_PREFIX = "voting_mlflow_claim_"
_abandoned_keys: set[str] = set()  # tags that this process failed to delete, whose leases it need not wait for


@dataclass(frozen=True)
class RegistryLock:
    """One process's lock tag on the registered model `model_name`."""

    client: MlflowClient
    model_name: str
    tag_key: str

    def renew_lease(self) -> None:
        """Extend the lease, or raise TrainingError if it has expired. Call this before a write that needs the lock."""
        if self.tag_key not in self.client.get_registered_model(self.model_name).tags:
            raise TrainingError(
                f"The lock on registered model {self.model_name!r} expired, because the registry took more than "
                f"{LEASE_SECONDS:.0f} s to respond. Retry the command."
            )
        self.write_tag()

    def write_tag(self) -> None:
        self.client.set_registered_model_tag(self.model_name, self.tag_key, str(time.time()))

    def release_lock(self) -> None:
        remove_model_tag(self.client, self.model_name, self.tag_key)


@contextmanager
def acquire_lock(client: MlflowClient, model_name: str) -> Iterator[RegistryLock]:
    """Wait for the lock on `model_name`, and hold it for the duration of the block."""
    lock = RegistryLock(client, model_name, f"{_LOCK_TAG_PREFIX}{uuid.uuid4().hex[:12]}")
    try:
        _wait_for_lock(lock)
        yield lock
    finally:
        _abandoned_keys.add(lock.tag_key)
        with suppress(MlflowException):  # the lease will expire, and this error must not mask the block's outcome
            lock.release_lock()
            _abandoned_keys.discard(lock.tag_key)


def remove_model_tag(client: MlflowClient, model_name: str, key: str) -> None:
    """Delete the tag `key`, and raise only if it still exists.

    Some stores reject the deletion of a nonexistent tag, and a deletion can succeed despite an error response.
    """
    try:
        client.delete_registered_model_tag(model_name, key)
    except MlflowException:
        if key in client.get_registered_model(model_name).tags:
            raise


def _wait_for_lock(lock: RegistryLock) -> None:
    first_read_times: dict[tuple[str, str], float] = {}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    competing_keys: list[str] = []
    while time.monotonic() < deadline:
        # In a collision the lowest key has priority, and the other processes delete their tags while they wait.
        if has_priority := all(lock.tag_key < key for key in competing_keys):
            lock.write_tag()
        competing_keys = _poll_competing_keys(lock, first_read_times)
        if has_priority and not competing_keys:
            return
        if has_priority and min(competing_keys) < lock.tag_key:
            lock.release_lock()
        time.sleep(_POLL_INTERVAL_SECONDS)
    raise TrainingError(
        f"Timed out after {_TIMEOUT_SECONDS:.0f} s waiting for the lock on registered model {lock.model_name!r}. "
        "Retry when the concurrent promotion or evaluation has finished."
    )


def _poll_competing_keys(lock: RegistryLock, first_read_times: dict[tuple[str, str], float]) -> list[str]:
    """Delete expired lock tags and return the other keys. Ages are measured locally, since machines' clocks differ."""
    live_keys = []
    now = time.monotonic()
    for key, value in lock.client.get_registered_model(lock.model_name).tags.items():
        if key.startswith(_LOCK_TAG_PREFIX) and key != lock.tag_key:
            if key in _abandoned_keys or now - first_read_times.setdefault((key, value), now) > LEASE_SECONDS:
                remove_model_tag(lock.client, lock.model_name, key)
            else:
                live_keys.append(key)
    return live_keys
