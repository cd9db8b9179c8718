"""Read the history of versions from previous releases: 0.1 stored it in tags, and 0.2 in the description."""

import html
import re
from collections.abc import Mapping
from dataclasses import replace

from voting_mlflow.tracking.history import Event, EventType

FORMAT_1_PREFIX = "promotion."
FORMAT_1_TAGS = {
    FORMAT_1_PREFIX + key
    for key in (
        *("at", "promoted", "reason", "rows", "champion", "metric", "score", "champion_score", "gain", "gain_low"),
        *("gain_high", "latency_ms", "replaced", "rolled_back_to"),
    )
}
_DATE = r"(?P<timestamp>\d{4}-\d\d-\d\d)"
_ENTRY = r"- (?P<timestamp>\d{4}-\d\d-\d\d(?: [\d:]{8} UTC)?): "
_VERSION = r"\[?version (?P<other_version>\d+)(?:\]\(\S*\))?"
_RUN = r"\(\S*experiments/(?P<experiment_id>\w+)/runs/(?P<run_id>\w+)\S*\)"
_VERDICT = r" ?(?P<verdict>.*)"
_HISTORY_PATTERNS = {
    EventType.REFUSED: rf"{_ENTRY}Compared\.{_VERDICT}",  # or accepted, if a promotion follows
    EventType.PROMOTED: rf"{_ENTRY}Became the champion(?:, in place of {_VERSION})?\.",
    EventType.RESTORED: rf"{_ENTRY}Champion again, as {_VERSION} was rolled back\.",
    EventType.REPLACED: rf"{_ENTRY}Replaced by {_VERSION}\.",
    EventType.ROLLED_BACK: rf"{_ENTRY}Rolled back to {_VERSION}\.",
    EventType.EVALUATED: rf"{_ENTRY}\[Evaluated\]{_RUN}: (?P<scores>.*? rows|.*?…)\.",
}
_PROMOTION = r"\*\*Promotion\.\*\* "
_STATUS_PATTERNS = {
    EventType.REFUSED: rf"{_PROMOTION}Not the champion: refused on {_DATE}\.",
    EventType.PROMOTED: rf"{_PROMOTION}Champion since {_DATE}(?:, in place of {_VERSION})?\.",
    EventType.RESTORED: rf"{_PROMOTION}Champion again since {_DATE}, as {_VERSION} was rolled back\.",
    EventType.REPLACED: rf"{_PROMOTION}No longer the champion: replaced by {_VERSION} on {_DATE}\.",
    EventType.ROLLED_BACK: rf"{_PROMOTION}No longer the champion: rolled back to {_VERSION} on {_DATE}\.",
    EventType.EVALUATED: (
        rf"\*\*Latest evaluation\.\*\*{_VERDICT} \[Open the evaluation\]{_RUN} of {_DATE}, on (?P<data>.*?)\.(?= |$)"
    ),
}


def migrate_tags(tags: Mapping[str, str]) -> list[Event]:
    """Return the one decision that release 0.1 stored in `tags`, if there is any."""
    fields = {key.removeprefix(FORMAT_1_PREFIX): tags[key] for key in tags.keys() & FORMAT_1_TAGS}
    if not fields.keys() >= {"at", "reason"}:
        return []
    event_type = EventType.ACCEPTED if fields.get("promoted") == "true" else EventType.REFUSED
    return [Event(fields["at"][:10], event_type, fields["reason"])]


def migrate_description(description: str) -> tuple[str, list[Event]]:
    """Return `description` without the text that release 0.2 generated, and the events that this text recorded."""
    text, events = _extract_events(description, _HISTORY_PATTERNS)
    text, statuses = _extract_events(text, _STATUS_PATTERNS)
    if events:
        text = re.sub(r"(?m)^#### History$\n?", "", text)
    for index, event in enumerate(events):
        if event.type is EventType.REFUSED and events[index + 1 :] and events[index + 1].type is EventType.PROMOTED:
            events[index] = replace(event, type=EventType.ACCEPTED)
    for status in statuses:
        events = _merge_status(events, status)
    # The paragraph on promotion ended with the verdict of a comparison, to which a user may have appended text.
    for line in reversed(description.split("\n")):
        if comparison := re.match(_HISTORY_PATTERNS[EventType.REFUSED], line):
            text = re.sub(rf"(?m)^ {re.escape(comparison['verdict'])}", "", text)
    if text != description:
        text = re.sub(r"\n{3,}", "\n\n", text).strip("\n")
    return text, events


def _extract_events(text: str, patterns: Mapping[EventType, str]) -> tuple[str, list[Event]]:
    """Return `text` without the line prefixes that match `patterns`, and their events in order."""
    lines: list[str] = []
    events = []
    for line in text.split("\n"):
        for event_type, pattern in patterns.items():
            if match := re.match(pattern, line):
                fields = {name: html.unescape(value) for name, value in match.groupdict("").items()}
                events.append(Event(type=event_type, **fields))
                lines += filter(None, [line[match.end() :]])
                break
        else:
            lines.append(line)
    return "\n".join(lines), events


def _merge_status(events: list[Event], status: Event) -> list[Event]:
    """Add a status paragraph's details to its history entry, or add the status if 0.2 had dropped that entry."""
    for index, event in reversed(list(enumerate(events))):
        if (event.type, event.date, event.run_id) == (status.type, status.date, status.run_id):
            merged = replace(event, verdict=event.verdict or status.verdict, data=status.data)
            return [*events[:index], merged, *events[index + 1 :]]
    return [status, *events]
