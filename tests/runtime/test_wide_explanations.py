"""Shapley values of wide tables, against those from every step of the same paths."""

import numpy as np
import pytest

from voting_mlflow.runtime.explanations import ShapleyBackground, compute_shapley_values
from voting_mlflow.runtime.schema import ParsedRows
from voting_mlflow.runtime.wide_explanations import ShapleyExplainer

NUMERIC_COUNT = 399  # followed by one categorical column
LEVELS = ["a", "b", "rare"]
WEIGHTS = np.random.default_rng(0).normal(size=60)


def compute_scores(rows):
    """Return two outputs. Column 62 and the level `rare` have no effect within the background's range."""
    numbers = np.nan_to_num(rows.numbers, nan=3.0)
    is_rare = np.array(rows.levels[0])[rows.codes[:, 0]] == "rare"
    scores = (numbers[:, :60] * WEIGHTS).sum(axis=1) + numbers[:, 60] * numbers[:, 61]
    scores += 20 * (numbers[:, 62] > 8) - 20 * is_rare
    return np.column_stack([scores, -scores])


def make_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(2, size=(row_count, 1), dtype=np.int32)
    return ParsedRows(rng.normal(size=(row_count, NUMERIC_COUNT)), codes, [LEVELS])


@pytest.fixture(scope="module")
def background():
    rows = make_rows(8, seed=1)
    orders = np.random.default_rng(2).permuted(np.tile(np.arange(NUMERIC_COUNT + 1, dtype=np.int32), (8, 1)), axis=1)
    return ShapleyBackground(rows.numbers, rows.codes, (tuple(LEVELS),), np.stack([orders, orders[:, ::-1]], axis=1))


def test_top_values_are_exact_and_all_values_sum_to_score(background):
    rows = make_rows(10, seed=3)
    rows.numbers[0, 62] = 9
    rows.codes[1] = LEVELS.index("rare")
    rows.numbers[2, np.abs(WEIGHTS).argmax()] = np.nan
    row_indices = np.arange(10)
    output_indices = row_indices % 2
    explainer = ShapleyExplainer(compute_scores, background)
    values = explainer.compute_values(rows, output_indices)
    expected = compute_shapley_values(compute_scores, background, rows, output_indices)
    top_indices = np.abs(expected[:, :-1]).argmax(axis=1)
    assert top_indices[:2].tolist() == [62, NUMERIC_COUNT]
    np.testing.assert_array_equal(np.abs(values[:, :-1]).argmax(axis=1), top_indices)
    np.testing.assert_allclose(values[row_indices, top_indices], expected[row_indices, top_indices])
    np.testing.assert_allclose(values.sum(axis=1), compute_scores(rows)[row_indices, output_indices])
    assert np.corrcoef(values.ravel(), expected.ravel())[0, 1] > 0.98
    np.testing.assert_array_equal(explainer.compute_values(rows.take(slice(3, 4)), output_indices[3:4]), values[3:4])


def test_prediction_count_per_row_is_bounded(background):
    row_counts = []

    def record_row_count(rows):
        row_counts.append(len(rows))
        return compute_scores(rows)

    explainer = ShapleyExplainer(record_row_count, background)
    explainer.compute_values(make_rows(1, seed=4), np.zeros(1, dtype=int))
    row_counts.clear()
    explainer.compute_values(make_rows(1, seed=5), np.zeros(1, dtype=int))
    assert sum(row_counts) < 600
