"""Read and write the metadata of a registered version: its tags, its history and its description."""

import html
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from voting_mlflow.formatting import escape_markdown, format_number
from voting_mlflow.options.options import DEFAULT_ALIAS
from voting_mlflow.tracking.descriptions import (
    END_MARKER,
    format_decision,
    format_event,
    get_latest_decision,
    remove_generated_text,
    render_description,
)
from voting_mlflow.tracking.history import Event, EventType, decode_events, encode_events
from voting_mlflow.tracking.history_migration import FORMAT_1_PREFIX, FORMAT_1_TAGS, migrate_description, migrate_tags
from voting_mlflow.tracking.locks import RegistryLock, acquire_lock
from voting_mlflow.tracking.models import ModelSource
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.tracking.store import PERMISSION_DENIED_CODES, suppress_error_codes

MAX_TAG_LENGTH = 100  # Unity Catalog allows 256
STATUS_TAG = "promotion"
REPLACED_TAG = "promotion_replaced"
_MAX_EXCERPT_LENGTH = 450


def format_current_time() -> str:
    """Return an event's timestamp. The microseconds keep a repeated action from being dropped as a duplicate."""
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f UTC")


def format_markdown_excerpt(text: str, max_length: int = _MAX_EXCERPT_LENGTH) -> str:
    """Return `text`, which may contain user input, as escaped Markdown of at most `max_length` characters."""
    escaped = escape_markdown(text)
    return escaped if len(escaped) <= max_length else re.sub(r"&#?\d*$", "", escaped[: max_length - 1]) + "…"


def truncate_text(text: str, max_length: int = MAX_TAG_LENGTH) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def parse_history(model_version: ModelVersion) -> list[str]:
    """Return the version's events as lines of text, oldest first."""
    return [html.unescape(format_event(event)) for event in _read_description_and_events(model_version)[1]]


def get_replaced_version(model_version: ModelVersion, alias: str = DEFAULT_ALIAS) -> str:
    """Return the number of the version that this one took `alias` from, or a non-numeric string if there is none."""
    if alias != DEFAULT_ALIAS:
        promotions = (
            event for event in reversed(decode_events(model_version.tags)) if event.type is EventType.PROMOTED
        )
        return next((event.other_version for event in promotions if event.alias == alias), "")
    return model_version.tags.get(REPLACED_TAG, model_version.tags.get(f"{FORMAT_1_PREFIX}replaced", ""))


def _read_description_and_events(model_version: ModelVersion) -> tuple[str, list[Event]]:
    """Return the description without generated text, and the history."""
    base_text = remove_generated_text(model_version.description)
    events = migrate_tags(model_version.tags)
    if END_MARKER not in (model_version.description or ""):
        base_text, described_events = migrate_description(base_text)
        events += described_events
    return base_text, list(dict.fromkeys([*events, *decode_events(model_version.tags)]))


def build_version_tags(lineage: dict[str, Any]) -> dict[str, str]:
    """Return a new version's tags, with keys that every registry accepts. The UI lists each tag, so they are few."""
    metric = re.sub(r"\W", "_", lineage["metric"], flags=re.ASCII)
    split_name = "holdout" if "holdout" in lineage["scores"] else "oof"
    tags = {
        f"{split_name}_{metric}": lineage["scores"][split_name],
        "task": lineage["task"],
        "metric": lineage["metric"],
    }
    tags["data_digest"] = lineage["data"]["digest"]
    if lineage["stores_rows"]:
        tags["store_rows"] = "true"
    return {key: truncate_text(str(value)) for key, value in tags.items() if value is not None}


def record_events(lock: RegistryLock, version: str, *new_events: Event, tags: Mapping[str, str] | None = None) -> None:
    """Append `new_events` to the history of `version`, and update its tags and description. This is idempotent."""
    model_version = lock.client.get_model_version(lock.model_name, version)
    base_text, events = _read_description_and_events(model_version)
    events = list(dict.fromkeys([*events, *new_events]))
    new_tags = encode_events(events, model_version.tags)
    if replaced_version := get_replaced_version(model_version):
        new_tags[REPLACED_TAG] = replaced_version
    if decision := get_latest_decision(events):
        new_tags[STATUS_TAG] = format_decision(decision, f"version {decision.other_version}").lower().rstrip(".")
    for key, value in (new_tags | dict(tags or {})).items():
        if model_version.tags.get(key) != value:
            lock.client.set_model_version_tag(lock.model_name, version, key, value)
    lock.client.update_model_version(lock.model_name, version, render_description(base_text, events, lock.model_name))
    with suppress_error_codes(*PERMISSION_DENIED_CODES):
        for key in sorted(model_version.tags.keys() & FORMAT_1_TAGS):
            lock.client.delete_model_version_tag(lock.model_name, version, key)


def record_evaluation(
    run: TrackedRun, source: ModelSource, *, data_source: str, row_count: int, scores: Mapping[str, float], summary: str
) -> None:
    """Add the evaluation to the version's history, unless the model is unregistered or read-only."""
    if not (source.name and source.version):
        return
    scores_text = ", ".join(f"{metric} {format_number(score)}" for metric, score in scores.items()) or "drift checked"
    scores_text += f" on {row_count:,} rows"
    tags = {"evaluation": f"{truncate_text(scores_text, MAX_TAG_LENGTH - len(run.id) - 10)}, in run {run.id}"}
    event = Event(
        timestamp=format_current_time(),
        type=EventType.EVALUATED,
        verdict=summary,
        scores=scores_text,
        data=truncate_text(data_source, 150),
        experiment_id=run.experiment_id,
        run_id=run.id,
    )
    with suppress_error_codes(*PERMISSION_DENIED_CODES), acquire_lock(run.client, source.name) as lock:
        record_events(lock, source.version, event, tags=tags)
