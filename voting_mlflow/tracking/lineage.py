"""Build, load and compare a model's lineage: the data, options, members and code that produced it."""

import json
import platform
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from optuna.distributions import BaseDistribution, CategoricalDistribution

from voting_mlflow import __version__, flavor
from voting_mlflow.errors import InputError, ModelFormatError
from voting_mlflow.evaluation.training_report import TrainingReport
from voting_mlflow.families.specs import MemberSpec, parse_member_specs, resolve_preprocessor
from voting_mlflow.formatting import replace_non_finite
from voting_mlflow.metrics.resolution import split_bound_arguments
from voting_mlflow.options import CommandOptions, get_option_names
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.runtime.serialization import FORMAT_VERSION
from voting_mlflow.tracking.models import LoggedModelInfo, ModelSource, attach_source_ids, resolve_model_source
from voting_mlflow.tracking.store import open_run_artifact
from voting_mlflow.tracking.versions import parse_history
from voting_mlflow.uris import describe_data_source, redact_credentials

_UNSERIALIZED_OPTIONS = ("config", "resume")
_REQUIRED_MEMBER_KEYS = {"name", "weight", "scores", "run_id", "model_uri", "params", "study"}
_RECORDED_LIBRARIES = (
    *("mlflow", "numba", "numpy", "pandas", "optuna", "scikit-learn"),
    *("lightgbm", "catboost", "xgboost", "xgboost-cpu", "treelite"),
)


def serialize_options(command: str, options: CommandOptions) -> dict[str, Any]:
    """Return `options` as JSON values without credentials. As a config file, they reproduce the run."""
    serialized_options = {}
    for name in get_option_names(command):
        value = getattr(options, name)
        if name in ("data", "test_data"):
            value = describe_data_source(value) if isinstance(value, str) else None
        elif name == "members" and value and command != "assemble":
            value = [_serialize_member(spec) for spec in parse_member_specs(options)]
        elif name == "preprocessor" and not isinstance(value, str):
            value = _serialize_value(resolve_preprocessor(value))
        elif name == "metric" and callable(value):
            value = _serialize_metric(value)
        elif name in ("scheduler", "members") and value:
            value = (
                redact_credentials(value)
                if isinstance(value, str)
                else [
                    redact_credentials(entry if isinstance(entry, str) else "=".join(map(str, entry)))
                    for entry in value
                ]
            )
        if name not in _UNSERIALIZED_OPTIONS:
            serialized_options[name] = list(value) if isinstance(value, tuple) else value
    return serialized_options


def _serialize_metric(metric: Any) -> str:
    """Return the import path with any bound arguments, in the form that `import_object` reads."""
    function, keywords = split_bound_arguments(metric)
    arguments = ", ".join(
        f"{name}={value if isinstance(value, tuple) else _serialize_value(value)!r}" for name, value in keywords.items()
    )
    return _get_import_path(function) + (f"({arguments})" if arguments else "")


def _serialize_member(spec: MemberSpec) -> Any:
    if spec.name == spec.family and not spec.space:
        return spec.name
    entry = {"name": spec.name} | ({"family": spec.family} if spec.family else _serialize_value(spec.estimator))
    if callable(spec.space):
        return entry | {"space": _get_import_path(spec.space)}
    return entry | (
        {"space": {name: _serialize_distribution(value) for name, value in spec.space.items()}} if spec.space else {}
    )


def _serialize_distribution(entry: Any) -> Any:
    if isinstance(entry, CategoricalDistribution):
        return _serialize_value(list(entry.choices))
    if isinstance(entry, BaseDistribution):
        return {name: getattr(entry, name) for name in ("low", "high", "log", "step")}
    if isinstance(entry, tuple) and len(entry) in (2, 3) and entry[2:] in ((), ("log",)):
        return {"low": _serialize_value(entry[0]), "high": _serialize_value(entry[1]), "log": len(entry) == 3}
    return _serialize_value(entry)


def _serialize_value(value: Any) -> Any:
    """Return `value` in the config file's notation, from which `parse_member_specs` rebuilds the object."""
    if isinstance(value, np.generic | np.ndarray) or (hasattr(value, "tolist") and not isinstance(value, type)):
        value = value.tolist()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list):
        return [_serialize_value(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_serialize_value(item) for item in value]}
    if isinstance(value, Mapping):
        return {_serialize_value(key): _serialize_value(item) for key, item in value.items()}
    if hasattr(value, "get_params") and not isinstance(value, type):
        return {"estimator": _get_import_path(type(value)), "params": _serialize_value(value.get_params(deep=False))}
    return {"object": _get_import_path(value if hasattr(value, "__name__") else type(value))} | (
        {} if hasattr(value, "__name__") else {"state": _serialize_value(getattr(value, "__dict__", None))}
    )


def _get_import_path(value: Any) -> str:
    """Return the dotted path of a class or function, through its public module if it has one."""
    module = getattr(value, "__module__", None) or "numpy"
    name = getattr(value, "__qualname__", type(value).__name__)
    public_module = module.partition("._")[0]
    return f"{public_module if getattr(sys.modules.get(public_module), name, None) is value else module}.{name}"


@dataclass(frozen=True)
class RunInputs:
    """The metadata of a run's inputs, as recorded in its lineage."""

    data: dict[str, Any]  # keys: source, digest, rows, target
    split: dict[str, Any]
    config: dict[str, Any]
    families: dict[str, str]  # by member name
    sources: dict[str, ModelSource]  # of pretrained members, by member name
    parent: dict[str, Any] | None = None  # the version that was retrained; keys: model_uri, run_id, data_digest


def build_member_params(report: TrainingReport, run_inputs: RunInputs, member_index: int) -> dict[str, Any]:
    """Return the parameters to log for the member at `member_index`: its trial's, or its source URI."""
    candidate = report.selection_result.selector.candidates[member_index]
    params: dict[str, Any] = {"family": run_inputs.families[candidate.study_name]}
    if trial := candidate.trial:
        params |= {
            "trial": trial.number,
            "seed": run_inputs.config["seed"],
            "folds": run_inputs.split["folds"],
            "rows_per_fit": trial.row_count,
        }
        params |= ({"rounds_per_fold": list(trial.round_counts)} if trial.round_counts else {}) | trial.params
        params |= {
            f"effective_{name}": value
            for name, value in trial.derived_params.items()
            if trial.params.get(name) != value
        }
    else:
        params["source"] = redact_credentials(run_inputs.sources[candidate.name].uri)
    return params


def build_lineage(
    report: TrainingReport, run_inputs: RunInputs, run_id: str, members: dict[str, LoggedModelInfo]
) -> dict[str, Any]:
    """Return the contents of the model's lineage file."""
    ensemble = report.selection_result.ensemble

    def get_scores(name: str) -> dict[str, float]:
        return {scored_split.split_name: scored_split.get_score(name) for scored_split in report.splits}

    member_entries = []
    for member_index, name in enumerate(report.oof.member_names):
        entry = {
            "name": name,
            "weight": ensemble.weights.get(name, 0.0),
            "scores": get_scores(name),
            "run_id": members[name].run_id,
            "model_uri": members[name].uri,
            "params": build_member_params(report, run_inputs, member_index),
            "study": report.selection_result.selector.candidates[member_index].study_name,
        }
        if trial := report.selection_result.selector.candidates[member_index].trial:  # for `retrain`
            entry |= {"fit_seconds": trial.fit_seconds, "fit_budget_seconds": trial.fit_budget_seconds}
        if name in run_inputs.sources:
            entry["source"] = asdict(run_inputs.sources[name]) | {
                "uri": redact_credentials(run_inputs.sources[name].uri)
            }
        member_entries.append(entry)
    return replace_non_finite(
        {
            "run_id": run_id,
            "parent": run_inputs.parent,
            "task": ensemble.target.task,
            "metric": ensemble.target.metric,
            "voting": ensemble.vote.rule,
            "stores_rows": ensemble.stores_rows,
            "scores": get_scores(ENSEMBLE_NAME),
            "trained_on_holdout": report.refitted_ensemble is not None,
            "members": sorted(member_entries, key=lambda entry: -ensemble.weights.get(str(entry["name"]), 0.0)),
            "data": run_inputs.data,
            "split": run_inputs.split,
            "seed": run_inputs.config["seed"],
            "config": run_inputs.config,
            "code": {"voting_mlflow": __version__, "format_version": FORMAT_VERSION, "git_commit": _get_git_commit()},
            "libraries": _get_library_versions(),
        }
    )


def load_lineage(client: MlflowClient, uri: str) -> dict[str, Any]:
    """Return the model's stored lineage, with its version, aliases, history and each member's trials."""
    source = resolve_model_source(client, uri)
    with flavor.open_model_directory(source.uri) as directory:
        lineage = _read_lineage_file(directory / flavor.LINEAGE_FILE, redact_credentials(uri))
        source = attach_source_ids(client, source, directory)
    with open_run_artifact(client, source.run_id, "tables/trials.json") as path:
        table = json.loads(path.read_text(encoding="utf-8")) if path else {"columns": [], "data": []}
    trials = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    for member in lineage["members"]:
        member["trials"] = [trial for trial in trials if trial["member"] == member["study"]]
    return (
        {"model_uri": redact_credentials(source.uri), "model_name": source.name}
        | _get_registry_fields(client, source)
        | lineage
    )


def _get_registry_fields(client: MlflowClient, source: ModelSource) -> dict[str, Any]:
    if not (source.name and source.version):
        return {"version": None, "aliases": [], "history": []}
    model_version = client.get_model_version(source.name, source.version)
    return {
        "version": int(model_version.version),
        "aliases": list(model_version.aliases),
        "history": parse_history(model_version),
    }


def _read_lineage_file(path: Path, uri: str) -> dict[str, Any]:
    if not path.exists():
        raise InputError(f"{uri} has no lineage. Only ensembles from train, retrain or assemble have one.")
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        lineage = json.loads(path.read_text(encoding="utf-8"))
        if (
            _flatten_lineage(lineage)
            and "run_id" in lineage
            and all(member.keys() >= _REQUIRED_MEMBER_KEYS for member in lineage["members"])
        ):
            return lineage
    raise ModelFormatError(
        f"The {path.name} of {uri} is corrupt. Download the model again, or copy the file from its run."
    )


def diff_lineages(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    """Return [first value, second value] by dotted path for each field that differs, ignoring ids."""
    first, second = map(_flatten_lineage, (first, second))
    return {key: [first.get(key), second.get(key)] for key in first | second if first.get(key) != second.get(key)}


def _flatten_lineage(lineage: dict[str, Any]) -> dict[str, Any]:
    sections = {section: lineage[section] for section in ("scores", "data", "split", "config", "code", "libraries")}
    sections |= {
        "vote": {"metric": lineage["metric"], "rule": lineage["voting"]},
        "weight": {member["name"]: member["weight"] for member in lineage["members"]},
    }
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


@cache
def _get_git_commit() -> str | None:
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.SubprocessError):
        if (root / ".git").exists():
            command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.strip()
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):  # installed from a git URL
        direct_url = json.loads(metadata.distribution("voting-mlflow").read_text("direct_url.json") or "")
        return direct_url["vcs_info"]["commit_id"]
    return None


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _RECORDED_LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
