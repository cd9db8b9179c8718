"""Log the results of a finished run: the members, the ensemble, the report, and last the registered version."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.entities import DatasetInput, LoggedModelInput, Metric

from voting_mlflow import flavor
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import TrialState
from voting_mlflow.errors import TrainingError
from voting_mlflow.evaluation.monitoring import build_reference_profile
from voting_mlflow.evaluation.review import build_review_tables
from voting_mlflow.evaluation.search_summary import build_trial_table
from voting_mlflow.evaluation.training_report import TrainingReport, build_report_tables
from voting_mlflow.flavor.isolation import predict_in_new_process
from voting_mlflow.flavor.loading import has_local_modules
from voting_mlflow.formatting import Table, format_markdown_table
from voting_mlflow.report import html, plots
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.search.study import JOURNAL_FILE
from voting_mlflow.tracking import metric_keys
from voting_mlflow.tracking.datasets import build_dataset_input
from voting_mlflow.tracking.lineage import RunInputs, build_lineage, build_member_params
from voting_mlflow.tracking.models import LoggedModelInfo, log_ensemble, register_version
from voting_mlflow.tracking.runs import TrackedRun, sanitize_key, to_mlflow_metrics, write_json
from voting_mlflow.tracking.store import build_run_path, is_local_store
from voting_mlflow.tracking.versions import build_version_tags, format_markdown_excerpt

REFERENCE_FILE = "reference.json"
REPORT_FILE = "report.html"
_MAX_TABLE_LENGTH = 1500  # the rest of the description is reserved for promotions and evaluations
_MAX_VERIFIED_ROW_COUNT = 100
_UPLOAD_THREAD_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class LoggedModels:
    """The models of a run. `ensemble` is None after `tune`, which fits no ensemble."""

    members: dict[str, LoggedModelInfo]  # sorted by weight, then by score
    ensemble: LoggedModelInfo | None = None
    lineage: dict[str, Any] = field(default_factory=dict)
    description: str = ""

    @property
    def sizes_mb(self) -> dict[str, float]:
        models = self.members | ({ENSEMBLE_NAME: self.ensemble} if self.ensemble else {})
        return {name: model.size_mb for name, model in models.items()}


@dataclass(frozen=True, kw_only=True)
class RunPublisher:
    """Logs `report` and its models to `run`. `train` supplies the reference profile and the rows for verification."""

    run: TrackedRun
    report: TrainingReport
    run_inputs: RunInputs
    train: Dataset
    full_dataset: Dataset | None = None  # `train` and the holdout, if they were split from one table

    def log_results(self, title: str, *, signature_options: dict[str, Any], include_ensemble: bool) -> LoggedModels:
        """Log the models, metrics, report and description. `signature_options` are passed to `save_model`."""
        with tempfile.TemporaryDirectory() as directory:
            self.run.client.log_inputs(
                self.run.id, self._build_dataset_inputs()
            )  # first, or the members race to create the datasets
            logged_models = LoggedModels(members=self._log_members(Path(directory), include_ensemble))
            if include_ensemble:
                logged_models = self._log_ensemble(Path(directory, ENSEMBLE_NAME), logged_models, signature_options)
            self._log_params_and_metrics(logged_models)
            (artifact_directory := Path(directory, "artifacts")).mkdir()
            if self.report.journal:
                (artifact_directory / JOURNAL_FILE).write_bytes(self.report.journal.encode())
            write_report = self._write_training_report if include_ensemble else self._write_search_report
            tables = write_report(artifact_directory, logged_models, title)
            self.run.log_directory(artifact_directory, tables)
        description = self._build_description(logged_models, tables["leaderboard"])
        self.run.set_description(description)
        return replace(logged_models, description=description)

    def register_ensemble(self, name: str, logged_models: LoggedModels, user_tags: dict[str, str]) -> str:
        """Register the logged ensemble under `name`, and return the version number."""
        assert logged_models.ensemble, "register_ensemble requires log_results(include_ensemble=True)"
        tags = build_version_tags(logged_models.lineage) | user_tags
        return register_version(self.run.client, name, logged_models.ensemble, tags, logged_models.description)

    def _log_members(self, directory: Path, has_ensemble: bool) -> dict[str, LoggedModelInfo]:
        oof = self.report.oof
        weights = self.report.served_ensemble.weights if has_ensemble else {}
        names = sorted(
            oof.member_names, key=lambda name: (-weights.get(name, 0.0), oof.metric.to_loss(oof.get_score(name)))
        )
        log_member = partial(self._log_member, directory, has_ensemble)
        if is_local_store(mlflow.get_tracking_uri()):  # no network latency to overlap, and SQLite allows one writer
            return dict(zip(names, map(log_member, names), strict=True))
        with ThreadPoolExecutor(_UPLOAD_THREAD_COUNT) as executor:
            return dict(zip(names, executor.map(log_member, names), strict=True))

    def _log_member(self, directory: Path, has_ensemble: bool, name: str) -> LoggedModelInfo:
        report = self.report
        selection = report.selection_result
        index = report.oof.member_names.index(name)
        params = {
            sanitize_key(key): value for key, value in build_member_params(report, self.run_inputs, index).items()
        }
        trials = [trial for trial in report.trials if trial.member == selection.selector.candidates[index].study_name]
        with self.run.create_child_run(name, {"family": params["family"]}).manage_status() as child_run:
            member = selection.build_member_ensemble(index, report.refitted_ensemble)
            logged_model = log_ensemble(child_run, member, name, params, directory / f"member-{index}")
            values = metric_keys.build_cost_metrics(report, name, logged_model.size_mb)
            values |= {"weight": report.served_ensemble.weights.get(name, 0.0)} if has_ensemble else {}
            metrics = self._build_score_metrics(name, logged_model) + to_mlflow_metrics(values, logged_model.model_id)
            for trial in trials:
                if trial.state == TrialState.COMPLETE:
                    metrics += to_mlflow_metrics({f"search_{selection.objective.name}": trial.score}, step=trial.number)
            child_run.log_batch(metrics=metrics, params=params)
            child_run.client.log_inputs(child_run.id, self._build_dataset_inputs())
            if trials:
                (artifact_directory := directory / f"artifacts-{index}").mkdir()
                child_run.log_directory(artifact_directory, {"trials": build_trial_table(trials, selection.objective)})
        return logged_model

    def _log_ensemble(
        self, directory: Path, logged_models: LoggedModels, signature_options: dict[str, Any]
    ) -> LoggedModels:
        ensemble = self.report.served_ensemble
        lineage = build_lineage(self.report, self.run_inputs, self.run.id, logged_models.members)
        params = {"voting": ensemble.vote.rule, "members": ", ".join(ensemble.weights)}
        logged_model = log_ensemble(
            self.run, ensemble, ENSEMBLE_NAME, params, directory, lineage=lineage, **signature_options
        )
        return replace(logged_models, ensemble=logged_model, lineage=lineage)

    def _log_params_and_metrics(self, logged_models: LoggedModels) -> None:
        """Log the data, options and member scores to the parent run, which is what MLflow compares versions by."""
        params = {f"data.{name}": self.run_inputs.data[name] for name in ("source", "digest", "rows")}
        params["data.test_digest"] = self.run_inputs.split.get("test_digest")
        params |= {f"config.{name}": value for name, value in self.run_inputs.config.items()}
        self.run.log_params({name: value for name, value in params.items() if value not in (None, [])})
        metrics = to_mlflow_metrics(
            metric_keys.build_parent_run_metrics(self.report, logged_models.sizes_mb, list(logged_models.members))
        )
        self.run.log_batch(
            metrics=(self._build_score_metrics(ENSEMBLE_NAME, logged_models.ensemble) if logged_models.ensemble else [])
            + metrics
        )
        members = [LoggedModelInput(logged_model.model_id) for logged_model in logged_models.members.values()]
        self.run.client.log_inputs(self.run.id, models=members)

    def _write_training_report(self, directory: Path, logged_models: LoggedModels, title: str) -> dict[str, Table]:
        tables = build_report_tables(self.report, logged_models.sizes_mb)
        tables |= build_review_tables(self.report, logged_models.lineage)
        svg_plots = plots.render_training_plots(self.report)
        (directory / "plots").mkdir()
        for name, svg in svg_plots.items():
            (directory / "plots" / f"{name}.svg").write_text(svg, encoding="utf-8")
        report_html = html.render_training_report(title, self.report, tables, svg_plots, logged_models.lineage)
        (directory / REPORT_FILE).write_text(report_html, encoding="utf-8", errors="replace")
        write_json(directory / flavor.LINEAGE_FILE, logged_models.lineage)
        write_json(
            directory / REFERENCE_FILE,
            build_reference_profile(self.report, self.train, self.full_dataset) | {"config": self.run_inputs.config},
        )
        return tables

    def _write_search_report(self, directory: Path, logged_models: LoggedModels, title: str) -> dict[str, Table]:
        all_tables = build_report_tables(self.report, logged_models.sizes_mb)
        tables: dict[str, Table] = {
            name: all_tables[name] for name in ("searches", "search_ranges", "trials") if name in all_tables
        }
        tables["leaderboard"] = [{key: row[key] for key in row if key != "weight"} for row in all_tables["leaderboard"]]
        report_html = html.render_search_report(title, self.report, tables)
        (directory / REPORT_FILE).write_text(report_html, encoding="utf-8", errors="replace")
        return tables

    def _build_description(self, logged_models: LoggedModels, leaderboard: Table) -> str:
        data = self.run_inputs.data
        member_links = {
            name: build_run_path(self.run.experiment_id, member.run_id)
            for name, member in logged_models.members.items()
        }
        order = [ENSEMBLE_NAME, *logged_models.members]
        table = format_markdown_table(
            sorted(leaderboard, key=lambda row: order.index(row["member"])), member_links, _MAX_TABLE_LENGTH
        )
        summary = "The best trial of each member, which `assemble` can combine into an ensemble."
        if logged_models.ensemble:
            summary = format_markdown_excerpt(self.report.format_summary(), 1400)
        data_summary = (
            f"**Data.** {data['rows']:,} rows of {format_markdown_excerpt(data['source'], 200)} "
            f"(digest {data['digest'][:12]}), with the target {format_markdown_excerpt(data['target'], 100)}."
        )
        if self.run_inputs.parent:
            data_summary += f" Retrained from {format_markdown_excerpt(self.run_inputs.parent['model_uri'], 250)}."
        report_path = build_run_path(self.run.experiment_id, self.run.id, REPORT_FILE)
        return f"{summary} [Open the report]({report_path}).\n\n{data_summary}\n\n{table}"

    def _build_datasets(self) -> dict[str, DatasetInput]:
        """Return the datasets by split, without row counts: MLflow reuses the first record of a name and digest."""
        data = self.run_inputs.data
        split = self.run_inputs.split
        datasets = {}
        for scored_split in self.report.splits:
            context = "training" if scored_split.split_name == "oof" else scored_split.split_name
            is_test = context == "holdout" and "test_digest" in split
            source = {"source": split["test_source"]} if is_test else data
            digest = split["test_digest"] if is_test else data["digest"]
            datasets[scored_split.split_name] = build_dataset_input(context, digest, source)
        return datasets

    def _build_dataset_inputs(self) -> list[DatasetInput]:
        return list(self._build_datasets().values())

    def _build_score_metrics(self, name: str, logged_model: LoggedModelInfo) -> list[Metric]:
        datasets = self._build_datasets()
        return [
            metric
            for scored_split in reversed(self.report.splits)
            for metric in to_mlflow_metrics(
                metric_keys.build_model_metrics(scored_split, name),
                logged_model.model_id,
                datasets[scored_split.split_name].dataset,
            )
        ]

    def verify_logged_model(self, logged_model: LoggedModelInfo) -> None:
        """Download the model, and raise TrainingError unless it predicts the same as the trained one."""
        ensemble = self.report.served_ensemble
        rows = self.train.rows.take(
            slice(None, None, 1 + len(self.train) // _MAX_VERIFIED_ROW_COUNT)
        ).drop_unused_levels()
        output = "proba" if ensemble.classes else "prediction"
        with flavor.open_model_directory(logged_model.uri) as directory:
            if has_local_modules(directory):  # this process has already imported them, which would hide a missing one
                actual = predict_in_new_process(directory, ensemble.schema.to_frame(rows), output)
            elif flavor.is_model_code_allowed():
                model = mlflow.pyfunc.load_model(str(directory), suppress_warnings=True)
                # Remove the temporary code directory that MLflow adds.
                sys.path[:] = [path for path in sys.path if not path.startswith(str(directory / "code"))]
                actual = model.predict(ensemble.schema.to_frame(rows), params={"output": output})
            else:
                actual = flavor.load_model_directory(directory).predict(ensemble.schema.to_frame(rows), output)
        expected = np.asarray(ensemble.predict_rows(rows, output))
        if not np.allclose(np.asarray(actual), expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max()):
            raise TrainingError(
                "The logged model was not registered, because its predictions differ from the trained model's."
            )
