"""The saved format: JSON and NumPy arrays, with a version and a checksum. See docs/format.md."""

import hashlib
import io
import json
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from voting_mlflow.errors import InputError, ModelFormatError
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.migrations import migrate_record

# Importing a predictor's module registers its classes in SERIALIZABLE_TYPES.
from voting_mlflow.runtime.predictors import base, distances, network, symmetric_trees  # noqa: F401
from voting_mlflow.runtime.records import SERIALIZABLE_TYPES, ExternalObject, check_format

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
ARCHIVE_FILE = "ensemble.zip"
_STRUCTURE_FILE = "structure.json"


def save_ensemble(ensemble: Ensemble, directory: Path) -> list[str]:
    """Write `ensemble` to `directory`, and return the dotted names of the external types that it contains."""
    directory.mkdir(parents=True, exist_ok=True)
    types = write_archive(ensemble, directory / ARCHIVE_FILE, compress=True)
    manifest = {
        "format_version": FORMAT_VERSION,
        "sha256": _compute_checksum(directory / ARCHIVE_FILE),
        "estimator_types": types,
    }
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    return types


def load_ensemble(directory: Path, allow_estimators: bool = True) -> Ensemble:
    """Return the validated ensemble in `directory`, or raise `ModelFormatError`.

    Without `allow_estimators`, a model with custom members raises `InputError`, because loading them runs code.
    """
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8"))
        validate_format_version(manifest["format_version"])
        check_format(
            manifest["sha256"] == _compute_checksum(directory / ARCHIVE_FILE),
            f"{ARCHIVE_FILE} does not match its checksum",
        )
        ensemble = read_archive(directory / ARCHIVE_FILE, allow_estimators)
        check_format(isinstance(ensemble, Ensemble), "the archive contains no ensemble")
        ensemble.validate_fields()
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, IndexError, zipfile.BadZipFile) as error:
        check_format(False, f"{type(error).__name__}: {error}")
    return ensemble


def validate_format_version(version: int) -> None:
    """Raise `ModelFormatError` if `version` is newer than `FORMAT_VERSION`."""
    if version > FORMAT_VERSION:
        raise ModelFormatError(
            f"The file has format version {version}, but the installed voting_mlflow reads format versions "
            f"up to {FORMAT_VERSION}. Upgrade voting_mlflow."
        )


def write_archive(value: Any, path: Path, compress: bool) -> list[str]:
    """Write `value` to a ZIP archive, and return the dotted names of the external types that it contains."""
    types: set[str] = set()

    def encode_item(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as file:
                np.lib.format.write_array(file, np.ascontiguousarray(item), allow_pickle=False)
            return {"array": name}
        if isinstance(item, ExternalObject):
            name = f"{len(archive.filelist)}.skops"
            content = dump_estimator(item.value)
            archive.writestr(name, content)
            types.update(list_estimator_types(content))
            return {"skops": name}
        if type(item) in SERIALIZABLE_TYPES.values():
            values = {field.name: encode_item(getattr(item, field.name)) for field in fields(item)}
            return {"record": type(item).__name__, "fields": values}
        if isinstance(item, dict):
            return {"mapping": {key: encode_item(entry) for key, entry in item.items()}}
        if isinstance(item, tuple | list):
            return [encode_item(entry) for entry in item]
        return item.item() if isinstance(item, np.generic) else item

    with zipfile.ZipFile(
        path, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED, compresslevel=1
    ) as archive:
        archive.writestr(_STRUCTURE_FILE, json.dumps(encode_item(value)))
    return sorted(types)


def read_archive(path: Path, allow_estimators: bool = True) -> Any:
    """Return the value in the archive at `path`, migrated to the current format. Lists become tuples."""

    def decode_item(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(decode_item(entry) for entry in item)
        if not isinstance(item, dict):
            return item
        if "array" in item:
            with archive.open(item["array"]) as file:
                return np.ascontiguousarray(np.lib.format.read_array(file, allow_pickle=False))
        if "skops" in item:
            if not allow_estimators:
                raise InputError(
                    "This model contains scikit-learn estimators, and loading them runs code that the model specifies. "
                    "Allow it with MLFLOW_ALLOW_MODEL_CODE_EXECUTION=true if you trust its source."
                )
            return ExternalObject(load_estimator(archive.read(item["skops"])))
        if "mapping" in item:
            return {key: decode_item(entry) for key, entry in item["mapping"].items()}
        return migrate_record(item["record"], {name: decode_item(entry) for name, entry in item["fields"].items()})

    with zipfile.ZipFile(path) as archive:
        return decode_item(json.loads(archive.read(_STRUCTURE_FILE)))


def dump_estimator(estimator: Any) -> bytes:
    """Return `estimator` serialized with skops."""
    import skops.io  # only models with custom members need it

    return skops.io.dumps(estimator)


def load_estimator(content: bytes) -> Any:
    """Return the estimator in the skops `content`, trusting every type that it names."""
    try:
        import skops.io

        return skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"Cannot import the code of a custom member ({error}). Install the model's requirements.txt."
        ) from None


def list_estimator_types(content: bytes) -> set[str]:
    """Return the dotted name of each class and function in the skops `content`."""
    types = {"skops.io"}

    def collect_types(node: dict[str, Any]) -> dict[str, Any]:
        for module_key, name_key in (("__module__", "__class__"), ("module_path", "function")):
            if isinstance(node.get(module_key), str):
                types.add(f"{node[module_key]}.{node.get(name_key)}")
        return node

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        json.loads(archive.read("schema.json"), object_hook=collect_types)
    return types


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
