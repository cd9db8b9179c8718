"""Promote and roll back versions, so that neither a failure nor a concurrent process leaves the aliases inconsistent.

An alias update is first stored in a tag of the registered model, then committed by the single write of `champion`, and
then completed: `previous_champion` and both versions' histories are updated, and the tag is deleted. A process that
finds such a tag completes that update first. Any other alias works like `champion`, with its own `previous_NAME`.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mlflow import MlflowClient

from voting_mlflow.errors import InputError, TrainingError
from voting_mlflow.evaluation.comparison import PromotionDecision
from voting_mlflow.options.options import DEFAULT_ALIAS
from voting_mlflow.tracking.history import Event, EventType
from voting_mlflow.tracking.locks import RegistryLock, acquire_lock, remove_model_tag
from voting_mlflow.tracking.models import find_version_by_alias, has_version, list_versions
from voting_mlflow.tracking.store import NOT_FOUND_CODES, PERMISSION_DENIED_CODES, suppress_error_codes
from voting_mlflow.tracking.versions import (
    REPLACED_TAG,
    STATUS_TAG,
    format_current_time,
    get_replaced_version,
    record_events,
)

_PENDING_UPDATE_TAG = "voting_mlflow_move"
_PENDING_UPDATE_KEYS = ("champion", "replaced", "former", "is_rollback", "at", "alias")  # `_AliasUpdate`, as stored
_MAX_COMPARISON_COUNT = 10


class _AliasUpdate(NamedTuple):
    champion: str
    replaced_version: str | None  # the champion before the update
    previous_champion: str | None  # the version with that alias after the update
    is_rollback: bool
    timestamp: str
    alias: str

    @property
    def previous_alias(self) -> str:
        return _get_previous_alias(self.alias)

    def build_event(self, event_type: EventType, *, verdict: str = "", other_version: str = "") -> Event:
        alias = "" if self.alias == DEFAULT_ALIAS else self.alias
        return Event(self.timestamp, event_type, verdict, other_version, alias)

    def to_decision(self) -> PromotionDecision:
        reason = "Its promotion had been interrupted, and is now complete."
        if self.is_rollback:
            reason = f"Rolled back from version {self.replaced_version} to version {self.champion}."
        replaced_version = int(self.replaced_version) if self.replaced_version else None
        return PromotionDecision(True, reason, version=int(self.champion), champion=replaced_version, alias=self.alias)


def _get_previous_alias(alias: str) -> str:
    return f"previous_{alias}"


def has_promotion_decision(client: MlflowClient, name: str, version: str) -> bool:
    """Return whether `version` of the registered model `name` has been promoted or rejected."""
    return STATUS_TAG in client.get_model_version(name, version).tags


def promote_version(
    client: MlflowClient,
    name: str,
    challenger: str,
    decide_promotion: Callable[[str | None], PromotionDecision],
    *,
    alias: str = DEFAULT_ALIAS,
    dry_run: bool = False,
) -> PromotionDecision:
    """Record the decision on the version `challenger`, and update the aliases if it is promoted.

    `decide_promotion` receives the champion's version, or None if there is none. It is slow, so it is called without
    the lock, and again if the champion has changed in the meantime.
    """

    def compare_with(champion: str | None) -> PromotionDecision:
        decision = (
            PromotionDecision(False, "It is the champion already.")
            if champion == challenger
            else decide_promotion(champion)
        )
        champion_number = int(champion) if champion else None
        return replace(decision, version=int(challenger), champion=champion_number, alias=alias, dry_run=dry_run)

    if dry_run:  # the lock is a write too
        return compare_with(find_version_by_alias(client, name, alias))
    for _ in range(_MAX_COMPARISON_COUNT):
        with acquire_lock(client, name) as lock:
            completed_update = _complete_pending_update(lock)
            champion = find_version_by_alias(client, name, alias)
        if champion == challenger:
            if completed_update and completed_update.alias == alias and not completed_update.is_rollback:
                return completed_update.to_decision()
            return compare_with(champion)
        decision = compare_with(champion)
        with acquire_lock(client, name) as lock:
            _complete_pending_update(lock)
            if find_version_by_alias(client, name, alias) != champion:
                continue
            update = _AliasUpdate(
                challenger, champion, champion, is_rollback=False, timestamp=format_current_time(), alias=alias
            )
            event_type = EventType.ACCEPTED if decision.promoted else EventType.REFUSED
            record_events(lock, challenger, update.build_event(event_type, verdict=decision.reason))
            if not decision.promoted or _commit_update(lock, update):
                return decision
    raise TrainingError(
        f"The champion of {name!r} changed during each of {_MAX_COMPARISON_COUNT} comparisons. "
        "Retry when the concurrent promotions have finished."
    )


def roll_back_champion(
    client: MlflowClient, name: str, *, alias: str = DEFAULT_ALIAS, dry_run: bool = False
) -> PromotionDecision:
    """Move `alias` to the previous champion, and `previous_ALIAS` to the version that this one had replaced."""
    if dry_run:
        update = _plan_rollback(client, name, alias)
        reason = f"A rollback would move {alias} from version {update.replaced_version} to version {update.champion}."
        return replace(update.to_decision(), reason=reason, dry_run=True)
    with acquire_lock(client, name) as lock:
        completed_update = _complete_pending_update(lock)
        # A retry must not roll back a second version.
        if completed_update and completed_update.is_rollback and completed_update.alias == alias:
            return completed_update.to_decision()
        update = _plan_rollback(client, name, alias)
        if not _commit_update(lock, update):
            raise TrainingError(
                f"The alias {alias!r} of {name!r} was changed by another client during the rollback. "
                "Check the aliases before you retry."
            )
        return update.to_decision()


def _plan_rollback(client: MlflowClient, name: str, alias: str) -> _AliasUpdate:
    champion = find_version_by_alias(client, name, alias)
    restored_version = find_version_by_alias(client, name, _get_previous_alias(alias))
    if champion is None or restored_version is None or restored_version == champion:
        raise InputError(f"The model {name!r} has no previous {alias} to roll back to.")
    predecessor = get_replaced_version(client.get_model_version(name, restored_version), alias)
    has_predecessor = predecessor.isdigit() and predecessor != champion and has_version(client, name, predecessor)
    return _AliasUpdate(
        champion=restored_version,
        replaced_version=champion,
        previous_champion=predecessor if has_predecessor else None,
        is_rollback=True,
        timestamp=format_current_time(),
        alias=alias,
    )


def _commit_update(lock: RegistryLock, update: _AliasUpdate) -> bool:
    """Store, commit and complete `update`. Return False if a client without the lock moved the alias concurrently."""
    record = dict(zip(_PENDING_UPDATE_KEYS, update, strict=True))
    lock.client.set_registered_model_tag(lock.model_name, _PENDING_UPDATE_TAG, json.dumps(record))
    lock.renew_lease()
    lock.client.set_registered_model_alias(lock.model_name, update.alias, update.champion)
    return _complete_update(lock, update)


def _complete_pending_update(lock: RegistryLock) -> _AliasUpdate | None:
    """Complete and return an interrupted update, or return None if there is none that was committed."""
    update = _read_pending_update(lock.client, lock.model_name)
    return update if update and _complete_update(lock, update) else None


def _read_pending_update(client: MlflowClient, name: str) -> _AliasUpdate | None:
    if not (text := client.get_registered_model(name).tags.get(_PENDING_UPDATE_TAG)):
        return None
    record = {"alias": DEFAULT_ALIAS} | json.loads(text)  # release 0.2 stored no alias
    return _AliasUpdate._make(map(record.get, _PENDING_UPDATE_KEYS))


def _complete_update(lock: RegistryLock, update: _AliasUpdate) -> bool:
    """Make the writes that follow the commit, and return whether `update` was committed. This is idempotent."""
    if is_committed := find_version_by_alias(lock.client, lock.model_name, update.alias) == update.champion:
        if update.previous_champion and has_version(lock.client, lock.model_name, update.previous_champion):
            lock.client.set_registered_model_alias(lock.model_name, update.previous_alias, update.previous_champion)
        elif find_version_by_alias(lock.client, lock.model_name, update.previous_alias):
            _clear_previous_champion(lock, update)
        _record_update(lock, update)
    remove_model_tag(lock.client, lock.model_name, _PENDING_UPDATE_TAG)
    return is_committed


def _clear_previous_champion(lock: RegistryLock, update: _AliasUpdate) -> None:
    with suppress_error_codes(*PERMISSION_DENIED_CODES, *NOT_FOUND_CODES):
        lock.client.delete_registered_model_alias(lock.model_name, update.previous_alias)
    if find_version_by_alias(lock.client, lock.model_name, update.previous_alias):
        # EDIT permission allows moving an alias but not deleting it. On the champion, it is treated as unset.
        lock.client.set_registered_model_alias(lock.model_name, update.previous_alias, update.champion)


def _record_update(lock: RegistryLock, update: _AliasUpdate) -> None:
    """Append the update to the histories of the new champion and of the version that it replaced."""
    replaced_version = update.replaced_version or ""
    event_type = EventType.RESTORED if update.is_rollback else EventType.PROMOTED
    tags = {} if update.is_rollback or update.alias != DEFAULT_ALIAS else {REPLACED_TAG: replaced_version or "none"}
    record_events(lock, update.champion, update.build_event(event_type, other_version=replaced_version), tags=tags)
    if replaced_version and has_version(lock.client, lock.model_name, replaced_version):
        event_type = EventType.ROLLED_BACK if update.is_rollback else EventType.REPLACED
        record_events(lock, replaced_version, update.build_event(event_type, other_version=update.champion))
    for model_version in list_versions(lock.client, lock.model_name):
        tags = model_version.tags if isinstance(model_version.tags, dict) else {}  # Unity Catalog's search has none
        # Release 0.2 wrote this value, which is stale if the alias was then moved manually.
        if tags.get(STATUS_TAG, "").startswith("champion since"):
            record_events(lock, str(model_version.version))
