"""`export`: write a model as one ONNX file."""

from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from voting_mlflow import flavor
from voting_mlflow.errors import InputError, require_extra
from voting_mlflow.options import document_options, resolve_options
from voting_mlflow.uris import redact_credentials


@dataclass(frozen=True)
class ExportResult:
    """The file that `export_model` wrote, and the result of its verification."""

    model_uri: str
    out: str
    size_bytes: int
    checked_row_count: int
    max_difference: float


@document_options("export")
def export_model(model_uri: Any = None, out: Any = None, **options: Any) -> ExportResult:
    """Write a model, with its preprocessing and its vote, as one ONNX graph that has been verified in onnxruntime.

    Returns
    -------
    ExportResult
        The exported version's `model_uri`, the path `out`, its `size_bytes`, and the `max_difference` between the graph
        and the model on `checked_row_count` synthetic rows.
    """
    resolved_options = resolve_options("export", {"model_uri": model_uri, "out": out, **options})
    resolved_options.require_options("model_uri", "out")
    path = Path(str(resolved_options.out)).expanduser().absolute()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"out={path.name!r} must end in .onnx.")
    path = path.resolve()
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{path} cannot be written: its directory does not exist, or it is a directory itself.")
    require_extra("onnx", "onnx")
    require_extra("onnxruntime", "onnx")
    from voting_mlflow.export.ensemble import build_onnx_model
    from voting_mlflow.export.verification import SYNTHETIC_ROW_COUNT, verify_export

    version_uri = resolve_version_uri(str(resolved_options.model_uri))
    ensemble = flavor.load_model(version_uri)
    public_uri = redact_credentials(version_uri)
    serialized_model = build_onnx_model(ensemble, public_uri).SerializeToString()
    max_difference = verify_export(ensemble, serialized_model)
    with TemporaryDirectory(prefix=".export-", dir=path.parent) as directory:
        temporary_path = Path(directory) / path.name
        temporary_path.write_bytes(serialized_model)
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    return ExportResult(public_uri, str(path), len(serialized_model), SYNTHETIC_ROW_COUNT, max_difference)


def resolve_version_uri(model_uri: str) -> str:
    """Return the URI of the version that an alias or `latest` refers to now, since both can be reassigned."""
    if not model_uri.startswith("models:/"):
        return model_uri
    from voting_mlflow.tracking.models import resolve_model_source
    from voting_mlflow.tracking.store import open_store

    with open_store() as client:
        return resolve_model_source(client, model_uri).uri
