"""The registry of classes that a saved model may contain, and validators for their fields."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from voting_mlflow.errors import ModelFormatError

SERIALIZABLE_TYPES: dict[str, type] = {}


def serializable[T](cls: type[T]) -> type[T]:
    """Register a dataclass as a record type. Its name and field names become part of the saved format."""
    SERIALIZABLE_TYPES[cls.__name__] = cls
    return cls


@dataclass(frozen=True)
class ExternalObject:
    """A wrapper for an object of another library, which is serialized with skops."""

    value: Any


def check_format(condition: Any, description: str) -> None:
    """Raise `ModelFormatError` with `description` of the invalid part, unless `condition` is true."""
    if not condition:
        raise ModelFormatError(f"The saved model is corrupt ({description}). Copy it again from its source.")


def check_array_format(array: np.ndarray, dtype: Any, shape: tuple[int | None, ...], description: str) -> None:
    """Raise `ModelFormatError` unless `array` has `dtype` and `shape`, in which None matches any length.

    Kernels do not check bounds, so every array is validated before it is passed to one.
    """
    is_valid_array = isinstance(array, np.ndarray) and array.dtype == dtype and array.ndim == len(shape)
    check_format(
        is_valid_array and all(expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)),
        description,
    )


def check_index_bounds(indices: np.ndarray, size: int, description: str) -> None:
    """Raise `ModelFormatError` unless all `indices` are in `range(size)`."""
    check_format(indices.size == 0 or (indices.min() >= 0 and indices.max() < size), f"{description} out of range")
