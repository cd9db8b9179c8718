"""Terminal output for the result of each command."""

import shlex
import sys
from collections import Counter
from typing import Any, TextIO

from voting_mlflow.errors import format_one_line
from voting_mlflow.formatting import (
    Table,
    escape_control_characters,
    format_number,
    format_text_table,
    merge_interval_columns,
)
from voting_mlflow.options.options import DEFAULT_ALIAS


def print_result(command: str, result: dict[str, Any], file: TextIO) -> None:
    """Print the notes of `result` to standard error and its summary to `file`."""
    for note in dict.fromkeys(result.get("notes", ())):
        print("note:", escape_control_characters(note), file=sys.stderr)
    formatters = {
        "predict": lambda prediction: [f"Wrote {prediction['rows']:,} rows to {prediction['out']}."],
        "evaluate": _format_evaluation,
        "promote": lambda decision: [format_promotion(decision)],
        "export": _format_export,
        "lineage": _format_lineage,
        "inspect": _format_inspection,
    }
    blocks = formatters.get(command, _format_training)(result)
    print("\n".join(escape_control_characters(line) for block in blocks for line in block.split("\n")), file=file)


def build_training_tables(result: dict[str, Any]) -> list[Table]:
    """Return the summary tables of a training run."""
    return [result["leaderboard"], *_get_decision_tables(result["operating_point"])]


def _format_training(result: dict[str, Any]) -> list[str]:
    lines = ["", *(format_text_table(table) + "\n" for table in build_training_tables(result))]
    if result["model_uri"]:
        lines += [
            escape_control_characters(result["verdict"]),
            f"{'Registered' if result['version'] else 'Logged'} {result['model_uri']}, a {result['voting']} vote.",
        ]
    else:
        lines += ["To build an ensemble, pass to assemble: --members " + ",".join(result["member_uris"].values())]
    lines += [format_promotion(result["promotion"])] if result["promotion"] else []
    lines += ["", *_format_links(result)]
    if result["model_uri"]:
        lines.append(
            f"{'Serve:':9}mlflow models serve -m {shlex.quote(result['model_uri'])} --env-manager local --port 5001"
        )
    return lines


def format_promotion(result: dict[str, Any]) -> str:
    """Return the outcome of a promotion and its reason."""
    role = "the champion" if result["alias"] == DEFAULT_ALIAS else f"@{result['alias']}"
    if result["dry_run"]:
        outcome = f"would be {role}" if result["promoted"] else "would not be promoted"
        return f"Dry run: version {result['version']} {outcome}. {result['reason']}"
    outcome = f"is now {role}" if result["promoted"] else "was not promoted"
    return f"Version {result['version']} {outcome}. {result['reason']}"


def _format_inspection(result: dict[str, Any]) -> list[str]:
    task = f" The target is {result['target']} ({result['task']})." if result["target"] else ""
    return [
        format_text_table(result["columns"]),
        "",
        f"{result['rows']:,} rows and {len(result['columns'])} columns.{task}",
    ]


def build_evaluation_tables(result: dict[str, Any]) -> list[Table]:
    """Return the summary tables of an evaluation. The HTML report contains the others."""
    drift = {drift_row["member"]: drift_row for drift_row in result["member_drift"]}
    scores = [{"member": name, result["metric"]: score} for name, score in result["scores"].items()]
    for row in scores if drift else ():
        drift_row = drift.get(row["member"], {})
        row |= {"at training": drift_row.get("then"), "drifted": drift_row.get("drifted")}
    return [
        table
        for table in (
            scores,
            *_get_decision_tables(result["operating_point"]),
            result["prediction_drift"],
            merge_interval_columns(result["slices"]),
        )
        if table
    ]


def _get_decision_tables(operating_point: dict[str, Any] | None) -> list[Table]:
    """Return the cost and decile tables, unless the decision threshold is the default."""
    return (
        [table for table in (operating_point["costs"], operating_point["deciles"]) if table]
        if operating_point and not operating_point["is_default"]
        else []
    )


def _format_evaluation(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['model_uri']} on {result['rows']:,} rows, logged in run {result['run_id']}.", ""]
    lines += [format_text_table(table) + "\n" for table in build_evaluation_tables(result)]
    lines += [escape_control_characters(sentence) for sentence in (result["verdict"], *result["gaps"])]
    if drifted := [
        f"{column['column']} ({column['direction']}, PSI {column['psi']:.2f})"
        for column in result["column_drift"]
        if column["drifted"]
    ]:
        lines.append(escape_control_characters(f"Columns that have drifted: {', '.join(drifted)}."))
    return [*lines, "", *_format_links(result)]


def _format_links(result: dict[str, Any]) -> list[str]:
    links = {name.capitalize(): link for name, link in result["links"].items()} | {"UI": result["ui_command"]}
    return [f"{name + ':':9}{link}" for name, link in links.items() if link]


def _format_export(result: dict[str, Any]) -> list[str]:
    return [
        f"Wrote {result['model_uri']} to {result['out']} ({result['size_bytes']:,} bytes).",
        f"On {result['checked_row_count']} synthetic rows, the largest difference is {result['max_difference']:.1e}.",
    ]


def _format_lineage(result: dict[str, Any]) -> list[str]:
    if "differences" in result:
        first_header = result["model_uri"]
        second_header = result["compared_with"] + " "  # distinct even if a version is compared with itself
        table = [
            {"field": key, first_header: format_number(first)[:50], second_header: format_number(second)[:50]}
            for key, (first, second) in result["differences"].items()
        ]
        return [format_text_table(table) if table else "The two versions have the same lineage."]

    def format_scores(model: dict[str, Any]) -> str:
        return ", ".join(f"{split} {format_number(score)}" for split, score in model["scores"].items())

    data = result["data"]
    split = result["split"]
    lines = [
        " @".join([result["model_uri"], *result["aliases"]]),
        f"└─ run {result['run_id']}: {result['voting']} vote, {result['metric']} {format_scores(result)}",
    ]
    for member in result["members"]:
        trial_counts = ", ".join(
            f"{count} {state}" for state, count in Counter(trial["state"] for trial in member["trials"]).items()
        )
        parameters = ", ".join(f"{name}={format_number(value)}" for name, value in member["params"].items())
        lines += [
            f"   ├─ {member['name']}: weight {member['weight']:.3f}, {format_scores(member)}",
            f"   │  ├─ run {member['run_id']}, {member['model_uri']}",
            f"   │  └─ {f'trials: {trial_counts}; selected: ' if trial_counts else ''}{parameters}",
        ]
    if parent := result.get("parent"):
        lines.append(f"   ├─ retrained from: {parent['model_uri']}, run {parent['run_id']}")
    return [
        *lines,
        f"   ├─ data: {data['source']}, {data['rows']:,} rows, target {data['target']}, digest {data['digest']}",
        *(
            f"   │  └─ {key.replace('_', ' ')}: {format_one_line(data[key], 2000)}"
            for key in ("query", "table_version", "source_rows")
            if key in data
        ),
        f"   ├─ split: {split['holdout_rows']:,} holdout rows ({split['method']}), seed {result['seed']}",
        "   └─ code: "
        + ", ".join(f"{name} {value}" for name, value in (result["code"] | result["libraries"]).items() if value),
    ]
