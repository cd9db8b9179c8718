"""Formatting of values and tables as text, JSON or Markdown, with user-supplied strings escaped."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from prettytable import PrettyTable

Table = list[dict[str, Any]]


def format_number(value: Any, digits: int = 4) -> str:
    """Return a float with `digits` significant digits, None as an empty string, and any other value as `str`."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if math.isnan(value):
        return "undefined"
    is_integer = 10 ** (digits - 1) <= abs(float(f"{value:.{digits}g}")) < 1e12  # 9,999.7 rounds to 10,000
    return f"{value:z,.0f}" if is_integer or not value else f"{value:#.{digits}g}"


def replace_non_finite(value: Any) -> Any:
    """Return `value` with NaN and infinity replaced by None, since JSON has neither."""
    if isinstance(value, Mapping):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_table_value(column: str, value: Any) -> str:
    """Return `value` formatted for the table column named `column`."""
    if column in ("weight", "latency_ms", "size_mb", "seconds", "psi") and value is not None:
        return f"{value:.3f}" if column in ("weight", "psi") else f"{value:.2f}"
    return ("yes" if value else "no") if isinstance(value, bool) else format_number(value)


def merge_interval_columns(table: Table) -> Table:
    """Return `table` with the columns NAME, NAME_low and NAME_high merged into one."""

    def format_interval(row: dict[str, Any], name: str) -> Any:
        if f"{name}_low" not in row:
            return row[name]
        value, low, high = (format_number(row[name + suffix], 3) for suffix in ("", "_low", "_high"))
        return value if low == "undefined" else f"{value} ({low} to {high})"

    return [{name: format_interval(row, name) for name in row if not name.endswith(("_low", "_high"))} for row in table]


def is_wide_character(character: str) -> bool:
    """Return whether `character` occupies two terminal columns, as CJK characters do."""
    return unicodedata.east_asian_width(character) in "WF"


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters replaced by their escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_text_table(table: Sequence[Mapping[str, Any]]) -> str:
    """Return a plain-text table, with text aligned left and numbers aligned right."""
    text_table = PrettyTable(list(map(escape_control_characters, table[0])))
    for column, value in table[0].items():
        text_table.align[escape_control_characters(column)] = "l" if isinstance(value, str | bool) else "r"
    text_table.add_rows(
        [[escape_control_characters(format_table_value(*item)) for item in row.items()] for row in table]
    )
    text = text_table.get_string(border=False, left_padding_width=0, right_padding_width=2)
    return "\n".join(line.rstrip() for line in text.split("\n"))


def escape_markdown(text: str) -> str:
    """Return `text` with Markdown and HTML syntax escaped as character references."""
    return re.sub(
        r"[\\`*\[\]<>|&!#~:@$]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.",
        lambda match: f"&#{ord(match[0])};",
        escape_control_characters(text),
    )


def format_markdown_table(table: Table, links: Mapping[str, str], limit: int) -> str:
    """Return a Markdown table of at most `limit` characters, omitting rows that do not fit.

    `links` maps values of the first column to URLs.
    """
    lines = [
        "| " + "&emsp; | ".join(map(escape_markdown, table[0])) + " |",
        "|---" + "|---" * (len(table[0]) - 1) + "|",
    ]
    for row in table:
        fields = [escape_markdown(format_table_value(*item)) for item in row.items()]
        if link := links.get(next(iter(row.values()))):
            fields[0] = f"[{fields[0]}]({link})"
        fields[0] += "&emsp;"  # MLflow's tables have no padding
        if sum(map(len, lines)) + len(lines) + sum(map(len, fields)) + 3 * len(fields) < limit:
            lines.append("| " + " | ".join(fields) + " |")
    return "\n".join(lines)
