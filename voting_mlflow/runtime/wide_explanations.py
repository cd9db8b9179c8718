"""Shapley values for wide tables, where one prediction per column and path is too slow.

The paths are those of `explanations`, but the model is evaluated only before and after the steps of a few *candidate*
columns, which therefore get the same values as with every step. The change over each *segment* between them is divided
among the segment's columns, so the values still sum to the prediction.

The first candidates have the largest effects by a linear approximation of the model. The others are the columns whose
segments that approximation fits worst, which finds effects outside the background's range, such as a rare level's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.explanations import ScoreFunction, ShapleyBackground, compute_shapley_values
from voting_mlflow.runtime.schema import ParsedRows

_MIN_COLUMN_COUNT = 300  # up to this, every step is evaluated
_MAX_EXACT_STEP_COUNT = 1000  # also for a sparse row that differs from the background in this many steps
_LINEAR_CANDIDATE_COUNT = 12
_RESIDUAL_CANDIDATE_COUNT = 4
_PROBE_ROW_COUNT = 4  # the background rows in which each column is changed, to measure its slope
_MAX_BATCH_VALUE_COUNT = 500_000


@dataclass(frozen=True)
class ShapleyExplainer:
    """Computes a model's Shapley values, with every step of each path unless the table is wide."""

    score_function: ScoreFunction
    background: ShapleyBackground

    def compute_values(self, rows: ParsedRows, output_indices: np.ndarray) -> np.ndarray:
        """Return the values in the layout of `compute_shapley_values`. They do not depend on the batch."""
        _, path_count, column_count = self.background.permutations.shape
        if column_count <= _MIN_COLUMN_COUNT:
            return compute_shapley_values(self.score_function, self.background, rows, output_indices)
        values = np.empty((len(rows), column_count + 1))
        for row_index in range(len(rows)):
            index = slice(row_index, row_index + 1)
            all_rows = self.background.concatenate_rows(rows.take(index))
            matrix = np.hstack([all_rows.numbers, all_rows.codes])
            values[index] = (
                compute_shapley_values(self.score_function, self.background, rows.take(index), output_indices[index])
                if path_count * _compare_values(matrix[-1], matrix[:-1]).sum() <= _MAX_EXACT_STEP_COUNT
                else self._estimate_row_values(all_rows, matrix, output_indices[row_index])
            )
        return values

    def score_matrix(self, matrix: np.ndarray, levels: list[list[str | None]]) -> np.ndarray:
        """Return the scores of rows whose numbers and level codes are in one matrix, by column position."""
        numbers, codes = np.hsplit(matrix, [self.background.numbers.shape[1]])
        return self.score_function(ParsedRows(np.ascontiguousarray(numbers), codes.astype(np.int32), levels))

    @cached_property
    def column_steps(self) -> np.ndarray:
        """The step at which each path changes each column, shape (path_count, column_count)."""
        permutations = self.background.permutations
        return permutations.reshape(-1, permutations.shape[2]).argsort(axis=1)

    @cached_property
    def _column_sensitivities(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each column's slope and mean absolute effect, shape (column_count, output_count), and its mean change.

        They are measured once, by changing one value of a background row to the one half the distribution away.
        """
        rows = self.background.rows
        matrix = np.hstack([rows.numbers, rows.codes])
        row_count, column_count = matrix.shape
        order = np.argsort(matrix, axis=0, kind="stable")
        probes = np.empty_like(matrix)
        np.put_along_axis(probes, order, np.roll(np.sort(matrix, axis=0), row_count // 2, axis=0), axis=0)
        matrix = matrix[:_PROBE_ROW_COUNT]
        probes = probes[:_PROBE_ROW_COUNT]
        base_scores = self.score_matrix(matrix, rows.levels)
        effects = np.zeros((*matrix.shape, base_scores.shape[1]))
        probed_positions = np.argwhere(_compare_values(probes, matrix))
        batch_size = 1 + _MAX_BATCH_VALUE_COUNT // column_count
        for start in range(0, len(probed_positions), batch_size):
            row, column = probed_positions[start : start + batch_size].T
            batch = matrix[row]
            batch[np.arange(len(batch)), column] = probes[row, column]
            effects[row, column] = self.score_matrix(batch, rows.levels) - base_scores[row]
        changes = self._subtract_numbers(probes, matrix)
        squared_changes = np.square(changes).sum(axis=0)[:, None]
        slopes = (changes[:, :, None] * effects).sum(axis=0) / np.where(squared_changes > 0, squared_changes, 1)
        return slopes, np.abs(effects).mean(axis=0), np.abs(changes).mean(axis=0)

    def _subtract_numbers(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return `first - second`, with 0 for categories and for values that are not finite."""
        with np.errstate(invalid="ignore", over="ignore"):
            differences = first - second
        differences[:, self.background.numbers.shape[1] :] = 0
        return np.where(np.abs(differences) < 1e100, differences, 0)

    def _estimate_row_values(self, all_rows: ParsedRows, matrix: np.ndarray, output_index: int) -> np.ndarray:
        """Return the values and the base value of the last row of `matrix`, which follows the background rows."""
        slopes, mean_effects, mean_changes = self._column_sensitivities
        paths = _RowPaths(self, all_rows, matrix, output_index)
        changes = self._subtract_numbers(matrix[-1], matrix[paths.background_indices])
        linear_effects = changes * slopes[:, output_index]
        # The part of a column's effect that its slope does not explain, which for a category is all of it.
        nonlinear_effects = np.maximum(
            mean_effects[:, output_index] - np.abs(slopes[:, output_index]) * mean_changes, 0
        )
        magnitudes = (mean_effects[:, output_index] + np.abs(linear_effects)) * paths.differs
        priorities = np.abs(linear_effects.mean(axis=0)) + nonlinear_effects * paths.differs.mean(axis=0)
        priorities += 0.2 * magnitudes.mean(axis=0)
        candidates = np.argsort(-priorities, kind="stable")[:_LINEAR_CANDIDATE_COUNT]
        _, _, residuals = paths.fit_segments(candidates, linear_effects)
        priorities = np.abs((residuals * paths.differs).mean(axis=0))
        priorities[candidates] = -1
        candidates = np.append(candidates, np.argsort(-priorities, kind="stable")[:_RESIDUAL_CANDIDATE_COUNT])
        segments, fitted_effects, residuals = paths.fit_segments(candidates, linear_effects)
        # A column without a measured effect gets a part of the residual only if its whole segment has none.
        weights = np.where(_sum_by_segment(segments, magnitudes) > 0, magnitudes, paths.differs)
        total_weights = _sum_by_segment(segments, weights)
        effects = fitted_effects + residuals * weights / np.where(total_weights > 0, total_weights, 1)
        return np.append(effects.mean(axis=0), paths.scores[:, 0].mean())


class _RowPaths:
    """The paths from the background to one row. Arrays have shape (path_count, column_count) unless stated."""

    def __init__(
        self, explainer: ShapleyExplainer, all_rows: ParsedRows, matrix: np.ndarray, output_index: int
    ) -> None:
        background_count, path_count, column_count = explainer.background.permutations.shape
        self._explainer = explainer
        self._levels = all_rows.levels
        self._matrix = matrix
        self._output_index = output_index
        self.background_indices = np.repeat(np.arange(background_count), path_count)
        self.differs = _compare_values(matrix[-1], matrix[self.background_indices])
        self._column_steps = explainer.column_steps
        endpoint_scores = explainer.score_function(all_rows)[:, output_index]
        # The score of each path after each number of steps, from 0 to column_count. NaN if it is not yet evaluated.
        self.scores = np.full((len(self.differs), column_count + 1), np.nan)
        self.scores[:, 0] = endpoint_scores[self.background_indices]
        self.scores[:, -1] = endpoint_scores[-1]

    def fit_segments(self, candidates: np.ndarray, linear_effects: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each column's segment index, its rescaled linear effect, and the residual of its segment.

        Each of `candidates` is a segment of its own, whose residual is its whole effect.
        """
        path_indices = np.arange(len(self.scores))[:, None]
        is_boundary = np.zeros(self.scores.shape, dtype=bool)
        is_boundary[:, [0, -1]] = True
        is_boundary[path_indices, self._column_steps[:, candidates]] = True
        is_boundary[path_indices, self._column_steps[:, candidates] + 1] = True
        self._evaluate_steps(is_boundary & np.isnan(self.scores))
        segments = (is_boundary.cumsum().reshape(is_boundary.shape) - 1)[path_indices, self._column_steps]
        changes = np.diff(self.scores[is_boundary])[segments]
        linear_effects = linear_effects.copy()
        linear_effects[:, candidates] = 0
        linear_changes = _sum_by_segment(segments, linear_effects)
        # A least-squares factor adapts the slopes to this row, where a probability may be more or less saturated.
        squared_sum = np.square(linear_changes).sum()
        factor = max((linear_changes * changes).sum() / squared_sum, 0) if squared_sum > 0 else 0
        return segments, factor * linear_effects, changes - factor * linear_changes

    def _evaluate_steps(self, mask: np.ndarray) -> None:
        positions = np.argwhere(mask)
        batch_size = 1 + _MAX_BATCH_VALUE_COUNT // self._matrix.shape[1]
        for start in range(0, len(positions), batch_size):
            path, step_count = positions[start : start + batch_size].T
            batch = self._matrix[self.background_indices[path]]
            _copy_row_values(batch, self._matrix[-1], self._column_steps, path.copy(), step_count.copy())
            self.scores[path, step_count] = self._explainer.score_matrix(batch, self._levels)[:, self._output_index]


@kernel
def _copy_row_values(
    batch: np.ndarray, row: np.ndarray, column_steps: np.ndarray, paths: np.ndarray, step_counts: np.ndarray
) -> None:
    """Copy from `row` to each row of `batch` the columns that its path changes in its first `step_counts` steps."""
    for index in range(len(batch)):
        steps = column_steps[paths[index]]
        step_count = step_counts[index]
        for column in range(len(row)):
            batch[index, column] = row[column] if steps[column] < step_count else batch[index, column]


def _compare_values(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return where the values differ. Two missing values are equal."""
    return (first != second) & ~(np.isnan(first) & np.isnan(second))


def _sum_by_segment(segments: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each element of `values`, the sum over its segment."""
    return np.bincount(segments.ravel(), values.ravel())[segments]
