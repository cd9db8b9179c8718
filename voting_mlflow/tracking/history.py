"""Store a version's promotions and evaluations as JSON records in its tags."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum

import mlflow
from mlflow.utils.uri import is_databricks_unity_catalog_uri

HISTORY_TAG = "voting_mlflow_history_"
_RECORD_START_PATTERN = re.compile(r'\{"timestamp":')  # cannot occur in a JSON string, whose quotes are escaped


class EventType(StrEnum):
    ACCEPTED = "accepted"  # by a comparison; PROMOTED follows once the alias has moved
    REFUSED = "refused"
    PROMOTED = "promoted"
    REPLACED = "replaced"
    ROLLED_BACK = "rolled_back"
    RESTORED = "restored"
    EVALUATED = "evaluated"


@dataclass(frozen=True)
class Event:
    """An entry of a version's history. It never records the current aliases, since users can move them in the UI."""

    timestamp: str
    type: EventType
    verdict: str = ""
    other_version: str = ""
    alias: str = ""  # that the decision was about; empty for the default, champion
    # The remaining fields are set only for EVALUATED.
    scores: str = ""
    data: str = ""
    experiment_id: str = ""
    run_id: str = ""

    @property
    def date(self) -> str:
        return self.timestamp[:10]

    @property
    def display_time(self) -> str:
        """The timestamp without its microseconds."""
        return re.sub(r"\.\d+", "", self.timestamp)


def decode_events(tags: Mapping[str, str]) -> list[Event]:
    """Return the events in `tags`, oldest first, without a record that an interrupted write left incomplete."""
    text = "".join(tags[key] for key in sorted(tags) if HISTORY_TAG in key)
    events = []
    for start in _RECORD_START_PATTERN.finditer(text):
        with suppress(ValueError, TypeError, KeyError):
            record = json.JSONDecoder().raw_decode(text, start.start())[0]
            events.append(Event(**record | {"type": EventType(record["type"])}))
    return list(dict.fromkeys(events))


def encode_events(events: Iterable[Event], current_tags: Mapping[str, str]) -> dict[str, str]:
    """Return the tags that must be written to store `events`: a JSON array, split at the registry's length limit.

    If the tags are full, the oldest evaluations are dropped first, since each of them also has a run.
    """
    # A version's page hides keys that start with "mlflow.", but Unity Catalog allows no dot in a key.
    is_unity_catalog = is_databricks_unity_catalog_uri(mlflow.get_registry_uri())
    key_prefix = HISTORY_TAG if is_unity_catalog else f"mlflow.{HISTORY_TAG}"
    chunk_length = 240 if is_unity_catalog else 60_000  # their limits are 256 characters and, in MySQL, 65,535 bytes
    max_tag_count = 30 if is_unity_catalog else 3  # Unity Catalog allows 50 tags on a version
    retained_events = list(events)
    while len(text := _serialize_events(retained_events)) > chunk_length * max_tag_count:
        evaluations = [event for event in retained_events if event.type is EventType.EVALUATED]
        retained_events.remove((evaluations[:-1] or retained_events)[0])
    tags = {key: "-" for key in current_tags if HISTORY_TAG in key}  # EDIT permission cannot delete an unused tag
    for index, start in enumerate(range(0, len(text), chunk_length)):
        # Unity Catalog rejects a leading or trailing space, which can only be inside a JSON string.
        tags[f"{key_prefix}{index:02}"] = re.sub(r"^ | $", r"\\u0020", text[start : start + chunk_length])
    return {key: value for key, value in tags.items() if current_tags.get(key) != value}


def _serialize_events(events: list[Event]) -> str:
    records = [{name: value for name, value in asdict(event).items() if value} for event in events]
    return json.dumps(records, separators=(",", ":"))
