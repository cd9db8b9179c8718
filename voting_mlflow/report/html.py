"""Rendering of HTML reports. Each is self-contained, has no script, and escapes all user-supplied text."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from voting_mlflow.evaluation.monitoring import MonitoringReport
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.formatting import Table, format_number, format_table_value, merge_interval_columns
from voting_mlflow.metrics.scoring import METRICS
from voting_mlflow.report.canvas import render_svgs
from voting_mlflow.report.plots import (
    MAX_CURVE_COUNT,
    MAX_PLOTTED_CLASS_COUNT,
    build_prediction_plots,
    build_search_plots,
)

_HEADINGS = {
    "then": "at training",
    "what_mattered": "hyperparameter importance",
    "gini": "Gini",
    "ks": "KS",
    "by_optuna": "by Optuna",
}
_HEADING_AFFIXES = {"oof_": "out of fold ", "holdout_": "holdout ", "_ms": ", ms", "_mb": ", MB"}


def render_training_report(
    title: str, report: TrainingReport, tables: dict[str, Table], svgs: dict[str, str], lineage: dict[str, Any]
) -> str:
    """Return the HTML report of `train` or `assemble`. `svgs` is the result of `render_training_plots`."""
    return _render_template("training.html", svgs, title=title, report=report, tables=tables, lineage=lineage)


def render_search_report(title: str, report: TrainingReport, tables: dict[str, Table]) -> str:
    """Return the HTML report of `tune`, which has members but no ensemble."""
    return _render_template(
        "search.html", render_svgs(build_search_plots(report)), title=title, report=report, tables=tables
    )


def render_monitoring_report(title: str, report: MonitoringReport, *, data_source: str, notes: Sequence[str]) -> str:
    """Return the HTML report of `evaluate`."""
    return _render_template(
        "evaluation.html",
        render_svgs(build_prediction_plots(report.performance.scored_split)) if report.performance else {},
        title=title,
        report=report,
        tables=report.build_tables(),
        data_source=data_source,
        notes=notes,
    )


def render_notebook_summary(
    title: str, *, verdict: str | None, tables: Sequence[Table], notes: Sequence[str], links: Mapping[str, str]
) -> str:
    """Return an HTML fragment for a result's `_repr_html_`."""
    return _render_template("notebook.html", {}, title=title, verdict=verdict, tables=tables, notes=notes, links=links)


def _render_template(template_name: str, svgs: Mapping[str, str], **context: Any) -> str:
    images = {name: "data:image/svg+xml;base64," + b64encode(svg.encode()).decode() for name, svg in svgs.items()}
    return _get_environment().get_template(template_name).render(images=images, **context).lstrip()


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(
        format_cell=format_table_value,
        format_heading=_format_heading,
        format_number=format_number,
        merge_interval_columns=merge_interval_columns,
        MAX_CURVE_COUNT=MAX_CURVE_COUNT,
        MAX_PLOTTED_CLASS_COUNT=MAX_PLOTTED_CLASS_COUNT,
    )
    return environment


def _format_heading(column: str) -> str:
    """Return the heading of a table column. A metric keeps the name that the option `metric` accepts."""
    for affix, replacement in _HEADING_AFFIXES.items():
        if column.startswith(affix) or column.endswith(affix):
            return column.replace(affix, replacement)
    return column if column in METRICS else _HEADINGS.get(column, column.replace("_", " "))
