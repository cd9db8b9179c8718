"""The result of `train`, `retrain`, `tune` and `assemble`, which is returned and also stored with the run."""

import json
import sys
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import pandas as pd

from voting_mlflow.report.html import render_notebook_summary
from voting_mlflow.report.terminal import build_training_tables, format_promotion, print_result
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.tracking.store import (
    TrackingClient,
    build_version_links,
    open_run_artifact,
)

RESULT_FILE = "result.json"


@dataclass(frozen=True)
class RunResult:
    """The outcome of a run. `tune` fits no ensemble, so the fields that describe the model are then None.

    Attributes
    ----------
    model_uri, model_name, version
        The registered version. With `register=False`, only `model_uri` is set, to the logged model.
    weights : dict
        The weight of each member of the served ensemble.
    member_uris : dict
        The URI of each member's logged model.
    holdout, out_of_fold : dict
        The score of the ensemble and of each member, in `metric`.
    verdict : str
        How the ensemble compares with its best member.
    promotion : dict or None
        The decision of `promote`, if it was requested.
    operating_point : dict or None
        For two classes, the threshold with its costs and lift.
    oof_predictions : DataFrame or None
        The ensemble's out-of-fold predictions, with the index of `data`. They are not stored with the run.
    """

    run_id: str
    model_uri: str | None
    model_name: str | None
    version: int | None
    task: str
    rows: int
    metric: str
    voting: str | None
    weights: dict[str, float]
    member_uris: dict[str, str] = field(repr=False)
    holdout: dict[str, float]
    out_of_fold: dict[str, float] = field(repr=False)
    notes: list[str] = field(repr=False)
    verdict: str | None
    leaderboard: list[dict[str, Any]] = field(repr=False)
    links: dict[str, str] = field(repr=False)
    ui_command: str | None = field(repr=False)
    promotion: dict[str, Any] | None = None
    operating_point: dict[str, Any] | None = field(default=None, repr=False)
    oof_predictions: pd.DataFrame | None = field(default=None, repr=False, compare=False)

    def _repr_html_(self) -> str:
        sentences = [self.verdict, format_promotion(self.promotion) if self.promotion else None]
        return render_notebook_summary(
            self.model_uri or f"Members tuned in run {self.run_id}",
            verdict=" ".join(filter(None, sentences)),
            tables=build_training_tables(asdict(self)),
            notes=self.notes,
            links=self.links,
        )


def print_result_if_verbose(result: RunResult, verbose: bool) -> RunResult:
    """Return `result`, after printing it to standard error if `verbose`."""
    if verbose:
        print_result("train", asdict(result), sys.stderr)
    return result


def attach_version(result: RunResult, run: TrackedRun, version: str) -> RunResult:
    """Return `result` with the URI and links of its registered `version`."""
    links = result.links | build_version_links(run.experiment_id, run.id, str(result.model_name), version)
    return replace(result, model_uri=f"models:/{result.model_name}/{version}", version=int(version), links=links)


def load_run_result(client: TrackingClient, run_id: str) -> RunResult | None:
    """Return the result that a run stored, or None if the run ended before storing one."""
    with open_run_artifact(client, run_id, RESULT_FILE) as path:
        return RunResult(**json.loads(path.read_text(encoding="utf-8"))) if path else None
