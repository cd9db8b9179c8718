"""Load previously logged models as members of a new ensemble."""

from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.types import DataType

from voting_mlflow import flavor
from voting_mlflow.ensemble.pretrained import PretrainedModel
from voting_mlflow.errors import InputError, format_one_line
from voting_mlflow.runtime.ensemble import ENSEMBLE_NAME
from voting_mlflow.tracking.models import ModelSource, attach_source_ids, resolve_model_source
from voting_mlflow.tracking.provenance import read_provenance
from voting_mlflow.uris import redact_credentials

_FOREIGN_FLAVORS = ("sklearn", "lightgbm", "xgboost")


@dataclass(frozen=True)
class FetchedMember:
    """A loaded model with its source. `family` is the name of its MLflow flavor."""

    pretrained_model: PretrainedModel
    source: ModelSource
    family: str


def fetch_members(client: MlflowClient, entries: tuple[object, ...]) -> list[FetchedMember]:
    """Load each entry, which is a URI, `name=URI` or (name, URI). A duplicate name gets a numeric suffix."""
    members: list[FetchedMember] = []
    for name, uri in map(_parse_member_entry, entries):
        member = _fetch_member(client, uri)
        name = name or member.pretrained_model.name
        used_names = {ENSEMBLE_NAME, *(previous.pretrained_model.name for previous in members)}
        candidates = (name, *(f"{name}_{suffix}" for suffix in range(2, len(entries) + 3)))
        unique_name = next(candidate for candidate in candidates if candidate not in used_names)
        members.append(replace(member, pretrained_model=replace(member.pretrained_model, name=unique_name)))
    return members


def _parse_member_entry(entry: object) -> tuple[str | None, str]:
    if isinstance(entry, tuple | list) and len(entry) == 2:
        return str(entry[0]), str(entry[1])
    if not isinstance(entry, str | Path):
        raise InputError(
            f"For assemble, each entry of members must be a model URI such as models:/churn/1, not {entry!r}."
        )
    name, separator, uri = str(entry).partition("=")
    return (name, uri) if separator and not set(name) & set(":/") else (None, str(entry))


def _fetch_member(client: MlflowClient, uri: str) -> FetchedMember:
    source = resolve_model_source(client, uri)
    with flavor.open_model_directory(source.uri) as directory:
        source = attach_source_ids(client, source, directory)
        mlflow_model = Model.load(directory)
        name = source.name or (source.model_id and client.get_logged_model(source.model_id).name) or Path(uri).name
        if flavor.FLAVOR_NAME in mlflow_model.flavors:
            ensemble = flavor.load_model_directory(directory)
            provenance = read_provenance(client, source, ensemble.vote)
            return FetchedMember(PretrainedModel(name, ensemble, provenance=provenance), source, flavor.FLAVOR_NAME)
        family = next((flavor_name for flavor_name in _FOREIGN_FLAVORS if flavor_name in mlflow_model.flavors), None)
        if family is None:
            raise InputError(
                f"{redact_credentials(uri)} has the flavors {', '.join(mlflow_model.flavors)}. A member must be a "
                "voting_mlflow, scikit-learn, LightGBM or XGBoost model."
            )
        try:
            model = import_module(f"mlflow.{family}").load_model(str(directory))
        except (MlflowException, ImportError) as error:
            raise InputError(
                f"{redact_credentials(uri)} cannot be loaded ({format_one_line(error)}). Install its requirements."
            ) from None
    input_schema = mlflow_model.get_input_schema()
    column_specs = (
        input_schema.inputs
        if input_schema and input_schema.has_input_names() and not input_schema.is_tensor_spec()
        else []
    )
    string_columns = tuple(str(spec.name) for spec in column_specs if spec.type == DataType.string)
    return FetchedMember(
        PretrainedModel(name, model, tuple(str(spec.name) for spec in column_specs), string_columns), source, family
    )
