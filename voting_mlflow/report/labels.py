"""Truncation of user-supplied names to plot labels that fit a given width and remain distinct."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from voting_mlflow.formatting import is_wide_character

# The browser selects the font, so these are upper bounds over common fonts, in ems.
_CHARACTER_WIDTHS = (
    dict.fromkeys("ABCDEFGHKNOPQRSTUVXYZ", 0.8)
    | dict.fromkeys("abcdeghknopqsuvxyzL0123456789_", 0.64)
    | dict.fromkeys("fijlrtIJ .,:;!'|/()[]-", 0.43)
)


def estimate_text_width(text: str) -> float:
    """Return an upper bound on the rendered width of `text`, in ems."""
    return sum(
        _CHARACTER_WIDTHS.get(character, 1.25 if is_wide_character(character) and not character.isalpha() else 1.05)
        for character in text
    )


def truncate_labels(names: Iterable[Any], max_width: float) -> list[str]:
    """Return a distinct single-line label for each name, at most `max_width` ems wide."""
    texts = [
        " ".join("".join(character if character.isprintable() else " " for character in str(name)).split())
        for name in names
    ]
    labels: list[str] = []
    for text in texts:
        prefix_length = max((_get_prefix_length(text, other) for other in texts if other != text), default=0)
        label = _elide_text(text, prefix_length, max_width)
        number = 1
        while label in labels:
            number += 1
            label = f"{_elide_text(text, prefix_length, max_width - estimate_text_width(f' ({number})'))} ({number})"
        labels.append(label)
    return labels


def _get_prefix_length(first: str, second: str) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def _elide_text(text: str, prefix_length: int, max_width: float) -> str:
    """Return `text` with its middle elided, keeping the first character after the prefix that another name shares."""
    if estimate_text_width(text) <= max_width:
        return text
    available_width = max_width - estimate_text_width("…")
    head = _take_prefix(text, available_width / 2)
    tail = _take_prefix(text[::-1], available_width - estimate_text_width(head))[::-1]
    if not len(head) <= prefix_length < len(text) - len(tail):
        return f"{head}…{tail}"
    head = _take_prefix(text, available_width / 3)
    remainder = text[max(prefix_length - 2, len(head)) :]
    return f"{head}…{_take_prefix(remainder, available_width - estimate_text_width(head + '…'))}…"


def _take_prefix(text: str, max_width: float) -> str:
    return text[: sum(width <= max_width for width in accumulate(map(estimate_text_width, text[:100])))]
