"""Shapley values by permutation sampling, and the outputs `contributions` and `reasons`.

A path changes a background row into the explained row, one column at a time in the order of a permutation, and
attributes each change of the score to that column. Each path's contributions sum exactly to the total change, and their
mean converges to the Shapley values. Each permutation is also used in reverse, which makes the mean exact for pairwise
interactions. Each background row has separate permutations, so a few paths sample both the orders and the background.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema, deduplicate_names

if TYPE_CHECKING:
    from voting_mlflow.runtime.ensemble import Target

ScoreFunction = Callable[[ParsedRows], np.ndarray]  # returns shape (row_count, output_count)

_MAX_BATCH_STEP_COUNT = 60_000
_MAX_BATCH_VALUE_COUNT = 2_000_000


@serializable
@dataclass(frozen=True)
class ShapleyBackground:
    """Synthetic reference rows with the training columns' distributions and correlations.

    A column's *position* is its index among the numeric columns followed by the categorical columns.
    """

    numbers: np.ndarray
    codes: np.ndarray
    levels: tuple[tuple[str | None, ...], ...]
    # Column positions, shape (row_count, path_count, column_count). Stored so as not to depend on the NumPy version.
    permutations: np.ndarray

    @property
    def rows(self) -> ParsedRows:
        return ParsedRows(self.numbers, self.codes, [list(levels) for levels in self.levels])

    def validate_fields(self, schema: Schema) -> None:
        """Raise `ModelFormatError` unless the arrays match `schema`."""
        check_array_format(self.permutations, np.int32, (None, None, len(schema.columns)), "background permutations")
        is_permutation = np.sort(self.permutations) == np.arange(len(schema.columns))
        check_format(self.permutations.size and is_permutation.all(), "background permutations")
        check_array_format(
            self.numbers, np.float64, (len(self.permutations), len(schema.numeric_columns)), "background numbers"
        )
        check_array_format(
            self.codes, np.int32, (len(self.permutations), len(schema.categorical_columns)), "background codes"
        )
        for codes, levels in zip(self.codes.T, self.levels, strict=True):
            check_index_bounds(codes, len(levels), "background codes")

    def concatenate_rows(self, rows: ParsedRows) -> ParsedRows:
        """Return the background rows followed by `rows`, recoded to common levels."""
        codes = np.empty_like(rows.codes)
        levels = []
        for column_index, (background_levels, row_levels) in enumerate(zip(self.levels, rows.levels, strict=True)):
            level_codes = {level: code for code, level in enumerate(background_levels)}
            codes[:, column_index] = [
                level_codes.setdefault(row_levels[code], len(level_codes))
                for code in rows.codes[:, column_index].tolist()
            ]
            levels.append(list(level_codes))
        return ParsedRows(np.vstack([self.numbers, rows.numbers]), np.vstack([self.codes, codes]), levels)


def get_column_positions(schema: Schema) -> list[int]:
    """Return the position of each of `schema.columns`, as `ShapleyBackground` defines it."""
    return [
        schema.get_column_index(column) + (0 if column.is_numeric else len(schema.numeric_columns))
        for column in schema.columns
    ]


def mix_rows(
    rows: ParsedRows, base_indices: np.ndarray, donor_indices: np.ndarray, donor_mask: np.ndarray
) -> ParsedRows:
    """Return the rows at `base_indices`, with values from the rows at `donor_indices` where `donor_mask` is true.

    `donor_mask` has shape (len(base_indices), column_count), by column position.
    """
    numeric_count = rows.numbers.shape[1]
    return ParsedRows(
        np.where(
            donor_mask[:, :numeric_count],
            rows.numbers.take(donor_indices, axis=0),
            rows.numbers.take(base_indices, axis=0),
        ),
        np.where(
            donor_mask[:, numeric_count:], rows.codes.take(donor_indices, axis=0), rows.codes.take(base_indices, axis=0)
        ),
        rows.levels,
    )


def compute_shapley_values(
    score_function: ScoreFunction, background: ShapleyBackground, rows: ParsedRows, output_indices: np.ndarray
) -> np.ndarray:
    """Return the Shapley values by column position, then the base value, shape (row_count, column_count + 1).

    `output_indices`, shape (row_count,), selects the output to explain for each row.
    """
    values = np.empty((len(rows), background.permutations.shape[2] + 1))
    batch_size = max(1, _MAX_BATCH_STEP_COUNT // background.permutations.size)
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        values[batch] = _compute_batch_shapley_values(
            score_function, background, rows.take(batch), output_indices[batch]
        )
    return values


def _compute_batch_shapley_values(
    score_function: ScoreFunction, background: ShapleyBackground, rows: ParsedRows, output_indices: np.ndarray
) -> np.ndarray:
    background_count, path_count, column_count = background.permutations.shape
    all_rows = background.concatenate_rows(rows)
    permutations = background.permutations.reshape(-1, column_count)
    endpoint_scores = score_function(all_rows)
    # A step that changes no value cannot change the score, so it is skipped.
    differs = _compute_difference_mask(all_rows, background_count)
    row, path, step = np.nonzero(differs[:, np.arange(len(permutations))[:, None] // path_count, permutations])
    background_row = path // path_count
    output = output_indices[row]
    is_first_step = np.diff(row * len(permutations) + path, prepend=-1) != 0
    step_scores = endpoint_scores[background_count + row, output]  # correct for each path's last step
    intermediate_steps = np.flatnonzero(~np.roll(is_first_step, -1))
    column_steps = permutations.argsort(axis=1).astype(np.int32)
    for start in range(0, len(intermediate_steps), _MAX_BATCH_VALUE_COUNT // column_count):
        batch = intermediate_steps[start : start + _MAX_BATCH_VALUE_COUNT // column_count]
        scores = score_function(
            mix_rows(
                all_rows,
                background_row[batch],
                background_count + row[batch],
                column_steps[path[batch]] <= step[batch, None],
            )
        )
        step_scores[batch] = scores[np.arange(len(batch)), output[batch]]
    changes = step_scores - np.where(is_first_step, endpoint_scores[background_row, output], np.roll(step_scores, 1))
    totals = np.bincount(row * column_count + permutations[path, step], changes, len(rows) * column_count)
    base_values = endpoint_scores[:background_count].mean(axis=0)[output_indices]
    return np.column_stack([totals.reshape(len(rows), column_count) / len(permutations), base_values])


def _compute_difference_mask(all_rows: ParsedRows, background_count: int) -> np.ndarray:
    """Return where each row differs from each background row, shape (row_count, background_count, column_count)."""
    values = np.hstack([all_rows.numbers, all_rows.codes])
    is_missing = np.isnan(values)
    return (values[background_count:, None] != values[None, :background_count]) & ~(
        is_missing[background_count:, None] & is_missing[None, :background_count]
    )


def format_numeric_value(column: Column, value: float) -> str:
    """Return a parsed `value` of a numeric column as display text, which is empty for a missing value."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    if column.column_type == "boolean":
        return str(bool(value))
    if column.column_type == "date":
        day, _, time_of_day = str(np.datetime64(round(value), "s")).partition("T")
        if day == "1970-01-01" and (value or column.date_order == "hms"):  # the date of a time without a date
            return time_of_day
        return day if time_of_day == "00:00:00" else f"{day} {time_of_day}"
    return column.get_token(value) or f"{value:.15g}" + ("%" if column.is_percentage else "")


def format_row_value(schema: Schema, rows: ParsedRows, row_index: int, column: Column) -> str:
    """Return the value of `column` at `row_index` as display text."""
    column_index = schema.get_column_index(column)
    if column.is_numeric:
        return format_numeric_value(column, float(rows.numbers[row_index, column_index]))
    return rows.levels[column_index][rows.codes[row_index, column_index]] or ""


def validate_reason_count(top: Any) -> None:
    """Raise `InputError` unless `top` is a positive integer."""
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top must be a positive integer, such as 3, but got {quote_value(top)}.")


def build_contributions_frame(schema: Schema, values: np.ndarray) -> pd.DataFrame:
    """Return Shapley `values` as the output `contributions`. If an input is named `base`, the base is `base.1`."""
    return pd.DataFrame(
        values[:, [*get_column_positions(schema), -1]], columns=deduplicate_names([*schema.names, "base"])
    )


def build_reasons_frame(
    schema: Schema, rows: ParsedRows, values: np.ndarray, *, prediction: np.ndarray, target: Target, top: int
) -> pd.DataFrame:
    """Return the `top` effects most in favor of the predicted class, or the largest ones in a regression.

    Values are strings, because one output column contains values of any column type.
    """
    effects = values[:, get_column_positions(schema)]
    ranking_scores = effects if target.classes else np.abs(effects)
    if target.task == "binary":  # the effects are on the probability of the positive class
        ranking_scores = np.where((prediction == target.labels[target.positive_index])[:, None], effects, -effects)
    output_columns: dict[str, Any] = {"prediction": prediction}
    for rank, column_indices in enumerate(np.argsort(-ranking_scores, axis=1, kind="stable").T[:top], 1):
        texts = [
            format_row_value(schema, rows, row, schema.columns[index])
            for row, index in enumerate(column_indices.tolist())
        ]
        output_columns[f"reason_{rank}"] = np.array(schema.names, dtype=object)[column_indices]
        output_columns[f"value_{rank}"] = np.array(texts, dtype=object)
        output_columns[f"effect_{rank}"] = effects[np.arange(len(rows)), column_indices]
    return pd.DataFrame(output_columns)
