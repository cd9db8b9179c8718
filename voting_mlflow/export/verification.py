"""Comparison of an exported graph, run by onnxruntime, with the ensemble that it was built from."""

import math
from contextlib import suppress

import numpy as np
import onnxruntime

from voting_mlflow.errors import TrainingError
from voting_mlflow.export.columns import get_input_names, get_input_zone, get_missing_numbers, has_string_input
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.dates import to_local_seconds
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.schema import ParsedRows, Schema

TOLERANCE = 1e-4
SYNTHETIC_ROW_COUNT = 256
_SPECIAL_VALUE_FRACTION = 0.15
_NEW_LEVELS = ("", "N/A", "007", "new category", "Über 1,200.5 to 35 kg")


def create_session(serialized_model: bytes) -> onnxruntime.InferenceSession:
    """Load a graph for the CPU."""
    return onnxruntime.InferenceSession(serialized_model, providers=["CPUExecutionProvider"])


def _format_numbers(column: Column, numbers: np.ndarray) -> np.ndarray:
    """Return the inputs that the graph converts to `numbers`."""
    if column.tokens:
        return np.array([column.get_token(number) or repr(number) for number in numbers.tolist()], dtype=object)
    if get_input_zone(column):
        utc_times = column.to_datetimes(numbers, with_zone=True).tz_convert(None).to_numpy()
        return (utc_times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return numbers.copy()


def _read_number(column: Column, value: float | str) -> float:
    """Return the number that the ensemble reads from one input value."""
    if isinstance(value, str):
        with suppress(ValueError):  # the graph expects a decimal point, whatever the training file had
            value = float(value)
    if isinstance(value, str) or (column.column_type == "number" and not column.is_duration):
        return column.parse_value(value)
    return to_local_seconds(value, 0, column.timezone) if get_input_zone(column) and math.isfinite(value) else value


def build_feeds(schema: Schema, rows: ParsedRows) -> dict[str, np.ndarray]:
    """Return the graph's inputs for `rows`."""
    feeds = {}
    for column, input_name in zip(schema.columns, get_input_names(schema).values(), strict=True):
        column_index = schema.get_column_index(column)
        if column.is_numeric:
            feeds[input_name] = _format_numbers(column, rows.numbers[:, column_index])[:, None]
        else:
            levels = np.array([level or "" for level in rows.levels[column_index]], dtype=object)
            feeds[input_name] = levels[rows.codes[:, [column_index]]]
    return feeds


def _read_feeds(schema: Schema, feeds: dict[str, np.ndarray]) -> ParsedRows:
    """Return the rows that the ensemble reads from the graph's inputs."""
    input_names = get_input_names(schema)
    row_count = len(next(iter(feeds.values())))
    numbers = np.empty((row_count, len(schema.numeric_columns)))
    for column_index, column in enumerate(schema.numeric_columns):
        values = feeds[input_names[column.name]][:, 0].tolist()
        numbers[:, column_index] = [_read_number(column, value) for value in values]
    levels = [
        list(map(column.parse_value, feeds[input_names[column.name]][:, 0])) for column in schema.categorical_columns
    ]
    return ParsedRows(numbers, np.tile(np.arange(row_count, dtype=np.int32)[:, None], len(levels)), levels)


def _list_special_values(ensemble: Ensemble, column: Column, values: np.ndarray) -> np.ndarray:
    """Return missing values, and values that did not occur in training, in the type of `values`."""
    column_index = ensemble.schema.get_column_index(column)
    if column.is_numeric and any(member.exposure_index == column_index for member in ensemble.members):
        return values[:, 0]  # the ensemble rejects a missing exposure
    if column.tokens:
        return np.array(["", *column.tokens], dtype=object)
    if not has_string_input(column):
        shifted_values = values[:4, 0] + {"number": 0.37, "date": 400.3 * 86_400}.get(column.column_type, 0)
        return np.array([np.nan, np.nan, *get_missing_numbers(column), *shifted_values])
    categories = [category for category in ensemble.encoder.category_encoders if category.column_index == column_index]
    levels = [level for category in categories for level in category.levels[:20] if level]
    variants = [variant for level in levels[:3] if level.isascii() for variant in (f" {level.upper()}", f"{level} 2")]
    return np.array([*_NEW_LEVELS, *column.missing_tokens, *levels, *(text[:60] for text in variants)], dtype=object)


def generate_feeds(ensemble: Ensemble) -> dict[str, np.ndarray]:
    """Return synthetic inputs: typical values of each column, mixed with missing values and new categories."""
    generator = np.random.default_rng(0)
    typical_rows = ensemble.background.rows if ensemble.background else ensemble.schema.parse_rows(ensemble.example)
    feeds = {}
    typical_feeds = build_feeds(ensemble.schema, typical_rows)
    for column, (input_name, typical_values) in zip(ensemble.schema.columns, typical_feeds.items(), strict=True):
        values = generator.choice(typical_values, SYNTHETIC_ROW_COUNT)
        special_values = generator.choice(_list_special_values(ensemble, column, values), values.shape)
        feeds[input_name] = np.where(generator.random(values.shape) < _SPECIAL_VALUE_FRACTION, special_values, values)
    return feeds


def verify_export(ensemble: Ensemble, serialized_model: bytes) -> float:
    """Return the largest difference on synthetic rows, or raise `TrainingError` if it exceeds `TOLERANCE`.

    The unit is a probability or, for a regression, the standard deviation of the ensemble's predictions.
    """
    feeds = generate_feeds(ensemble)
    rows = _read_feeds(ensemble.schema, feeds)
    outputs = create_session(serialized_model).run(None, feeds)
    expected = ensemble.predict_scores(rows)
    # The lower bounds keep the unit above rounding error if the predictions are constant.
    unit = 1.0 if ensemble.classes else max(expected.std(), 1e-3 * np.abs(expected).mean(), np.finfo(float).tiny)
    max_difference = float(np.abs(outputs[-1].reshape(expected.shape) - expected).max() / unit)
    if not max_difference <= TOLERANCE:
        raise TrainingError(
            f"The ONNX graph differs from the model by {max_difference:.1e} on synthetic rows, and the tolerance is "
            f"{TOLERANCE:.0e}. No file was written. Serve this model with MLflow, and report the difference as a bug."
        )
    if ensemble.classes:
        cutoffs = 1.0 if ensemble.vote.cutoffs is None else ensemble.vote.cutoffs
        support = np.sort(expected / cutoffs, axis=1)
        # Rounding may decide between two almost equal probabilities, but not between two counts of votes.
        is_decisive = (support[:, -1] - support[:, -2] > 2 * TOLERANCE / np.min(cutoffs)) | (
            ensemble.vote.rule == "hard"
        )
        if mismatch_count := np.count_nonzero(is_decisive & (outputs[0] != ensemble.predict_rows(rows, "prediction"))):
            raise TrainingError(
                f"The ONNX graph and the model predict different classes for {mismatch_count} of {len(rows)} synthetic "
                "rows. No file was written. Serve this model with MLflow, and report the difference as a bug."
            )
    return max_difference
