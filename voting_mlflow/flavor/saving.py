"""Saving a model to a directory, and logging it to an MLflow run."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
from mlflow.models import Model
from mlflow.models.model import ModelInfo

from voting_mlflow import __version__, flavor
from voting_mlflow.errors import InputError
from voting_mlflow.flavor import bundle
from voting_mlflow.flavor.dependencies import find_dependencies
from voting_mlflow.flavor.isolation import predict_in_new_process
from voting_mlflow.flavor.loading import (
    DATA_DIRECTORY,
    FLAVOR_NAME,
    LINEAGE_FILE,
    has_local_modules,
    is_model_code_allowed,
    override_environment,
    suppress_mlflow_output,
)
from voting_mlflow.flavor.signature import build_signature
from voting_mlflow.runtime import serialization
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.quantiles import DEFAULT_QUANTILES


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    output: str = "prediction",
    quantiles: Sequence[float] = DEFAULT_QUANTILES,
    input_schema: str | bool = "any",
    code_paths: Sequence[str] = (),
    extra_pip_requirements: Sequence[str] = (),
    metadata: dict[str, Any] | None = None,
    lineage: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
    check_loading: bool = True,
) -> None:
    """Save a fitted estimator, or a loaded model, as an MLflow model.

    Parameters
    ----------
    model : TunedVotingClassifier, TunedVotingRegressor or Ensemble
        The fitted model.
    path : str or path-like
        A new or empty directory.
    output : str, default="prediction"
        The output for requests that do not specify one.
    quantiles : sequence of float, default=(0.1, 0.5, 0.9)
        The levels of the output "quantiles", for requests that do not specify them.
    input_schema : {"any", "typed", "none"}, default="any"
        The signature's input columns: untyped, typed as `double` or `string`, or omitted. False means "none". The
        model validates its input in each case.
    code_paths, extra_pip_requirements : sequence of str
        Additional code and packages that custom members need.
    metadata : dict, optional
        Stored in the MLmodel file.
    lineage : dict, optional
        Stored as lineage.json.
    mlflow_model : mlflow.models.Model, optional
        The MLmodel configuration to add this flavor to.
    check_loading : bool, default=True
        Whether a model with local modules must load and predict in a new process. If it fails, nothing is saved.
    """
    ensemble = _get_ensemble(model)
    ensemble.validate_output(output)
    signature = build_signature(ensemble, output, input_schema, quantiles)
    if Path(path).is_file() or (Path(path).is_dir() and any(Path(path).iterdir())):
        raise InputError(f"{path} already exists and is not an empty directory. Choose another path.")
    mlflow_model = mlflow_model or Model()
    mlflow_model.add_flavor(FLAVOR_NAME, format_version=serialization.FORMAT_VERSION, voting_mlflow_version=__version__)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        override_environment(MLFLOW_UV_AUTO_DETECT="false"),
        suppress_mlflow_output(),
    ):
        data_directory = Path(temporary_directory, Path(DATA_DIRECTORY).name)
        dependencies = find_dependencies(serialization.save_ensemble(ensemble, data_directory))
        explicit_names = {Path(code_path).name for code_path in code_paths}
        local_code = [
            str(entry)
            for entry in dependencies.copy_local_files(Path(temporary_directory, "code"))
            if entry.name not in explicit_names
        ]
        requirements = [*dependencies.requirements, *extra_pip_requirements]
        if any(re.match(r"lightgbm\b", requirement) for requirement in requirements):
            # LightGBM's wheel needs the system's libgomp, which MLflow adds to an image only for this flavor name.
            mlflow_model.add_flavor("lightgbm")
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=bundle.LOADER_MODULE,
            data_path=str(data_directory),
            code_paths=[*bundle.write_serving_code(Path(temporary_directory)), *local_code, *code_paths],
            mlflow_model=mlflow_model,
            signature=signature,
            input_example=pd.DataFrame([ensemble.example], dtype=object),
            pip_requirements=requirements,
            metadata=metadata or mlflow_model.metadata,
        )
    if check_loading and has_local_modules(Path(path)) and is_model_code_allowed():
        try:
            predict_in_new_process(Path(path), ensemble.example, output)
        except InputError:
            shutil.rmtree(path)
            raise
    if lineage:
        Path(path, LINEAGE_FILE).write_text(json.dumps(lineage, indent=1), encoding="utf-8")


def log_model(model: Any, name: str = "model", **options: Any) -> ModelInfo:
    """Log a fitted estimator, or a loaded model, to the active run.

    Parameters
    ----------
    model : TunedVotingClassifier, TunedVotingRegressor or Ensemble
        The fitted model.
    name : str, default="model"
        The logged model's name.
    **options
        The parameters of `save_model`, and MLflow's logging parameters such as `registered_model_name`.

    Returns
    -------
    mlflow.models.model.ModelInfo
        The logged model's metadata, including `model_uri`.
    """
    _get_ensemble(model)
    with override_environment(MLFLOW_UV_AUTO_DETECT="false"):
        return Model.log(artifact_path=None, name=name, flavor=flavor, model=model, **options)


def _get_ensemble(model: Any) -> Ensemble:
    ensemble = getattr(model, "ensemble_", getattr(model, "ensemble", model))
    if not isinstance(ensemble, Ensemble):
        raise InputError(
            f"Expected a fitted TunedVotingClassifier or TunedVotingRegressor, not {type(model).__name__}."
        )
    return ensemble
