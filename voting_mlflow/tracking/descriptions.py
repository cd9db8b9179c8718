"""Render the two generated blocks of a version's description, preserving user text outside and inside them."""

import re
import zlib
from collections.abc import Sequence

from voting_mlflow.formatting import escape_markdown
from voting_mlflow.tracking.history import Event, EventType
from voting_mlflow.tracking.store import build_run_path, build_version_path

MAX_DESCRIPTION_LENGTH = 4900  # the registry's column is limited to 5,000 characters
_MAX_HISTORY_LINE_COUNT = 10
END_MARKER = "<!-- /voting-mlflow -->"
# The start marker lists a checksum of each generated line, which distinguishes them from lines that a user has added.
_START_MARKER_PATTERN = r"<!-- voting-mlflow: ([0-9a-f ]*) -->"
_BLOCK_PATTERN = re.compile(rf"{_START_MARKER_PATTERN}(.*?)(?:{END_MARKER}|(?={_START_MARKER_PATTERN})|\Z)", re.DOTALL)
_ALIAS_EVENT_TEXTS = {
    EventType.PROMOTED: "Promoted{date}, in place of {version}.",
    EventType.REPLACED: "Replaced by {version}{date}.",
    EventType.ROLLED_BACK: "Rolled back to {version}{date}.",
    EventType.RESTORED: "Restored{date}, as {version} was rolled back.",
}


def remove_generated_text(description: str | None) -> str:
    """Return `description` without the markers and generated lines of its blocks."""

    def extract_user_text(block: re.Match[str]) -> str:
        checksums = set(block[1].split())
        lines = (_remove_generated_prefix(line, checksums) for line in block[2].split("\n"))
        return "\n".join(lines).strip() + "\0"

    text = _BLOCK_PATTERN.sub(extract_user_text, (description or "").replace("\r\n", "\n")).replace(END_MARKER, "")
    return re.sub(r"\n*\0\n*", "\n\n", text).strip("\n")  # one paragraph break where each block ended


def _remove_generated_prefix(line: str, checksums: set[str]) -> str:
    prefix_ends = (end for end in range(len(line), 0, -1) if _compute_checksum(line[:end]) in checksums)
    return line[next(prefix_ends, 0) :]


def _compute_checksum(line: str) -> str:
    return f"{zlib.crc32(line.encode(errors='replace')):08x}"


def render_description(base_text: str, events: Sequence[Event], model_name: str) -> str:
    """Return `base_text` with the latest decision and evaluation after its first paragraph, and the history at its end.

    `base_text` is never shortened. To fit the length limit, the oldest history lines are omitted, then the promotion's
    verdict, then the evaluation's, and last the blocks themselves. No sentence is truncated.
    """
    first_paragraph, _, body = base_text.partition("\n\n")
    history = [f"- {format_event(event)}" for event in events[-_MAX_HISTORY_LINE_COUNT:]]
    full_status = _format_status(events, model_name, verdict_count=2)
    layouts = [(full_status, ["#### History", *history[start:]]) for start in range(len(history))]
    layouts += [(_format_status(events, model_name, verdict_count=count), []) for count in (2, 1, 0)]
    for status_lines, history_lines in layouts:
        parts = (first_paragraph, _format_block(status_lines, "\n\n"), body, _format_block(history_lines, "\n"))
        if len(text := "\n\n".join(filter(None, parts))) <= MAX_DESCRIPTION_LENGTH:
            return text
    return base_text


def format_event(event: Event) -> str:
    """Return the event as one line of Markdown."""
    if event.type is EventType.EVALUATED:
        text = f"[Evaluated]({build_run_path(event.experiment_id, event.run_id)}): {escape_markdown(event.scores)}."
    elif event.type in _ALIAS_EVENT_TEXTS:
        text = _format_alias_event(event, date="", version=f"version {event.other_version}")
    else:
        text = f"Compared{_format_alias(event)}. {escape_markdown(event.verdict)}"
    return f"{event.display_time}: {text}"


def get_latest_decision(events: Sequence[Event]) -> Event | None:
    ignored_types = (EventType.ACCEPTED, EventType.EVALUATED)
    return next((event for event in reversed(events) if event.type not in ignored_types), None)


def format_decision(event: Event, version: str) -> str:
    """Return a dated sentence for a result of `get_latest_decision`. `version` is the text for the other version."""
    if event.type is EventType.REFUSED:
        return f"Refused{_format_alias(event)} on {event.date}."
    return _format_alias_event(event, date=f" on {event.date}", version=version)


def _format_alias_event(event: Event, *, date: str, version: str) -> str:
    template = _ALIAS_EVENT_TEXTS[event.type] if event.other_version else "Promoted{date}."
    return template.format(date=_format_alias(event) + date, version=version)


def _format_alias(event: Event) -> str:
    return f" as @{event.alias}" if event.alias else ""  # an alias has no character that needs escaping


def _format_status(events: Sequence[Event], model_name: str, *, verdict_count: int) -> list[str]:
    latest_events = {event.type: event for event in events}
    lines = []
    if decision := get_latest_decision(events):
        link = f"[version {decision.other_version}]({build_version_path(model_name, decision.other_version)})"
        comparison = (
            latest_events.get(EventType.ACCEPTED, decision) if decision.type is EventType.PROMOTED else decision
        )
        verdict = escape_markdown(comparison.verdict) if verdict_count > 1 else ""
        lines.append(f"**Promotion.** {format_decision(decision, link)} {verdict}".rstrip())
    if evaluation := latest_events.get(EventType.EVALUATED):
        verdict = escape_markdown((verdict_count > 0 and evaluation.verdict) or f"{evaluation.scores}.")
        link = f"[Open the evaluation]({build_run_path(evaluation.experiment_id, evaluation.run_id)})"
        data = f", on {escape_markdown(evaluation.data)}" if evaluation.data else ""
        lines.append(f"**Latest evaluation.** {verdict} {link} of {evaluation.date}{data}.")
    return lines


def _format_block(lines: list[str], separator: str) -> str:
    if not lines:
        return ""
    checksums = " ".join(map(_compute_checksum, lines))
    return f"<!-- voting-mlflow: {checksums} -->\n\n{separator.join(lines)}\n\n{END_MARKER}"
