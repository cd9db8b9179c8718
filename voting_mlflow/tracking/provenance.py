"""Store and load a model's provenance: the hashes of its training rows, and its out-of-sample predictions.

Provenance is a separate logged model, because `mlflow gc` deletes a run's artifacts but not its models, and because it
must not be distributed with the ensemble.
"""

import tempfile
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

from voting_mlflow import flavor
from voting_mlflow.data.duplicates import TrainingRowHashes
from voting_mlflow.ensemble.provenance import Provenance, TrainingRowIndex, extract_recorded_options
from voting_mlflow.errors import InputError, ModelFormatError
from voting_mlflow.metrics.scoring import Predictions
from voting_mlflow.options import read_config_file
from voting_mlflow.runtime.serialization import FORMAT_VERSION, read_archive, validate_format_version, write_archive
from voting_mlflow.runtime.voting import Vote
from voting_mlflow.tracking.lineage import load_lineage
from voting_mlflow.tracking.models import ModelSource
from voting_mlflow.tracking.runs import PARENT_TAG, ROLE_TAG, TrackedRun
from voting_mlflow.tracking.store import (
    NOT_FOUND_CODES,
    PERMISSION_DENIED_CODES,
    open_run_artifact,
    suppress_error_codes,
)

CONFIG_FILE = "config.yaml"
_PROVENANCE_TAG = "voting_mlflow.provenance"
_ROW_INDEX_FILE = "rows.zip"
_FORMAT_1_ROW_HASHES_FILE = "training_rows.zip"
_FORMAT_1_TRIAL_COUNT = 200  # format 1 did not store the count, so a long search is assumed


def log_provenance(run: TrackedRun, row_index: TrainingRowIndex, predictions: Mapping[str, Predictions]) -> None:
    """Log `row_index` and `predictions`, which is keyed by model id, and link each of those models to them."""
    row_index, order = row_index.sort_by_key(len(next(iter(predictions.values())).scores))
    logged_model = run.client.create_logged_model(
        run.experiment_id, "provenance", run.id, model_type="fingerprints and predictions"
    )
    with tempfile.TemporaryDirectory() as directory:
        write_archive((FORMAT_VERSION, row_index), Path(directory, _ROW_INDEX_FILE), compress=False)
        for model_id in predictions:
            model_predictions = predictions[model_id].take(order)
            point_predictions = (
                model_predictions.point_predictions.astype(np.min_scalar_type(model_predictions.scores.shape[1]))
                if model_predictions.scores.shape[1] > 1
                else None
            )
            write_archive(
                (FORMAT_VERSION, (model_predictions.scores, point_predictions)),
                Path(directory, f"{model_id}.zip"),
                compress=False,
            )
        run.client.log_model_artifacts(logged_model.model_id, directory)
    run.client.finalize_logged_model(logged_model.model_id, "READY")
    for model_id in predictions:
        run.client.set_logged_model_tags(model_id, {_PROVENANCE_TAG: logged_model.model_id})


def read_provenance(client: MlflowClient, source: ModelSource, vote: Vote) -> Provenance | None:
    """Return the model's provenance, or None if it has none, as when logged manually. `vote` is the model's vote."""
    provenance = None
    with suppress_error_codes(*NOT_FOUND_CODES):  # `mlflow gc` may have purged the run or the files
        artifact_location = _find_artifact_location(client, source)
        provenance = (
            _download_provenance(client, artifact_location, source)
            if artifact_location
            else _read_format_1_provenance(client, source.run_id, vote)
        )
    if provenance and provenance.row_index.unrecorded_members is None:
        return replace(provenance, row_index=_add_lineage_fields(client, source.uri, provenance.row_index))
    return provenance


def read_training_row_hashes(client: MlflowClient, source: ModelSource) -> TrainingRowHashes | None:
    """Return the hashes of the model's training rows, or None if they are not stored."""
    with suppress_error_codes(*NOT_FOUND_CODES):
        if artifact_location := _find_artifact_location(client, source):
            return _download_archive(client, artifact_location, _ROW_INDEX_FILE).training_row_hashes
        return _read_run_archive(client, _find_training_run_id(client, source.run_id), _FORMAT_1_ROW_HASHES_FILE)
    return None


def read_lineage(client: MlflowClient, uri: str) -> dict[str, Any]:
    """Return the lineage of the model at `uri`, or {} if the model has none or no longer exists."""
    with suppress(InputError), suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
        return load_lineage(client, uri)
    return {}


def _download_provenance(client: MlflowClient, artifact_location: str, source: ModelSource) -> Provenance:
    scores, point_predictions = _download_archive(client, artifact_location, f"{source.model_id}.zip")
    model_predictions = (
        Predictions.from_scores(scores)
        if point_predictions is None
        else Predictions(scores, point_predictions.astype(np.intp))
    )
    return Provenance(_download_archive(client, artifact_location, _ROW_INDEX_FILE), model_predictions)


def _add_lineage_fields(client: MlflowClient, uri: str, row_index: TrainingRowIndex) -> TrainingRowIndex:
    """Return `rows` with the fields that formats 1 and 2 stored only in the model's lineage."""
    lineage = read_lineage(client, uri)
    options = extract_recorded_options(lineage.get("config", {})) | row_index.options
    return replace(row_index, options=options, unrecorded_members=_find_foreign_members(client, lineage))


def _find_foreign_members(client: MlflowClient, lineage: dict[str, Any]) -> tuple[str, ...]:
    """Return the names of the voting members that are, or contain, a model of another flavor."""
    return tuple(
        member["name"]
        for member in lineage.get("members", ())
        if member["weight"]
        and "source" in member
        and (
            member["params"]["family"] != flavor.FLAVOR_NAME
            or _find_foreign_members(client, read_lineage(client, member["source"]["uri"]))
        )
    )


def _find_artifact_location(client: MlflowClient, source: ModelSource) -> str | None:
    with suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
        if source.model_id and (model_id := client.get_logged_model(source.model_id).tags.get(_PROVENANCE_TAG)):
            return client.get_logged_model(model_id).artifact_location
    return None


def _download_archive(client: MlflowClient, artifact_location: str, name: str) -> Any:
    with tempfile.TemporaryDirectory() as directory:
        return _read_versioned_archive(
            Path(
                download_artifacts(f"{artifact_location}/{name}", dst_path=directory, tracking_uri=client.tracking_uri)
            )
        )


def _read_versioned_archive(path: Path) -> Any:
    try:
        version, content = read_archive(path, allow_estimators=False)
    except zipfile.BadZipFile, KeyError, TypeError, EOFError:
        raise ModelFormatError(
            f"The provenance file {path.name}, which identifies the model's training rows, is corrupt."
        ) from None
    validate_format_version(version)
    return content


def _read_format_1_provenance(client: MlflowClient, run_id: str | None, vote: Vote) -> Provenance | None:
    """Return provenance from the run's artifacts. Format 1 models were never trained on their holdout rows."""
    training_run_id = _find_training_run_id(client, run_id)
    row_hashes = _read_run_archive(client, training_run_id, _FORMAT_1_ROW_HASHES_FILE)
    oof_record = _read_run_archive(client, run_id, "out_of_fold.zip")
    if row_hashes is None or oof_record is None:
        return None
    config: dict[str, Any] = {}
    with open_run_artifact(client, training_run_id, CONFIG_FILE) as path, suppress(InputError):
        config = read_config_file(path) if path else {}
    keys, scores = oof_record
    row_index = TrainingRowIndex(
        training_row_hashes=row_hashes,
        keys=keys,
        oof_row_count=len(keys),
        trial_count=_FORMAT_1_TRIAL_COUNT,
        options=extract_recorded_options(config),
        time_column=config.get("time_column"),
    )
    point_predictions = Predictions.from_scores(
        scores if vote.cutoffs is None else scores / vote.cutoffs
    ).point_predictions
    return Provenance(row_index, Predictions(scores, point_predictions))


def _find_training_run_id(client: MlflowClient, run_id: str | None) -> str | None:
    """Return the parent's id if `run_id` is a member's run, or else `run_id`."""
    if run_id and (tags := client.get_run(run_id).data.tags).get(ROLE_TAG) == "member":
        with suppress_error_codes(*NOT_FOUND_CODES, *PERMISSION_DENIED_CODES):
            return client.get_run(tags[PARENT_TAG]).info.run_id
        return None
    return run_id


def _read_run_archive(client: MlflowClient, run_id: str | None, name: str) -> Any:
    with open_run_artifact(client, run_id, name) as path:
        return _read_versioned_archive(path) if path else None
