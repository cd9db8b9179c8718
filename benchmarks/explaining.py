"""Measure the speed and the error of `output=contributions`, against the shap library's permutation explainer.

The reference is Shapley values over thousands of real rows, each with its own permutations. shap calls the model's
fastest entry point, which skips pandas, and its background and permutation counts are raised until it is as accurate.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import shap

from benchmarks.measuring import Workload, measure_median_seconds
from voting_mlflow.formatting import Table
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.explanations import ShapleyBackground, get_column_positions
from voting_mlflow.runtime.schema import ParsedRows

_EXPLAINED_ROW_COUNT = 50
_REFERENCE_ROW_COUNT = 5000
# Background rows and permutations. shap's default is 100 rows and as many permutations as 500 evaluations allow.
_SHAP_SETTINGS = ((100, 1), (100, 4), (100, 12), (400, 2), (400, 8), (1600, 4), (1600, 12))


def run_benchmark(workload: Workload) -> Table:
    model = workload.estimator.ensemble_
    batch = workload.sample_rows(_EXPLAINED_ROW_COUNT)
    all_rows = model.schema.parse_rows(workload.table)
    rng = np.random.default_rng(0)
    reference_rows = all_rows.take(rng.permutation(len(all_rows))[:_REFERENCE_ROW_COUNT]).drop_unused_levels()
    reference = _compute_contributions(replace(model, background=_build_background(reference_rows, rng)), batch)
    one_row_seconds = measure_median_seconds(partial(model.predict, batch[:1], "reasons"))
    results = [
        _measure_explainer("ours", partial(_compute_contributions, model, batch), reference)
        | {"one row, ms": 1000 * one_row_seconds}
    ]
    combined_rows = _build_background(reference_rows, rng).concatenate_rows(model.schema.parse_rows(batch))
    _explain_with_shap(model, combined_rows, len(reference_rows), 10, 1)  # warm-up, which compiles shap's kernels
    for background_row_count, permutation_count in _SHAP_SETTINGS:
        explain = partial(
            _explain_with_shap, model, combined_rows, len(reference_rows), background_row_count, permutation_count
        )
        results.append(
            _measure_explainer(
                f"shap, {background_row_count} rows, {permutation_count} permutations", explain, reference
            )
            | {"one row, ms": None}
        )
        if results[-1]["rmse"] <= results[0]["rmse"]:
            break
    return [row | {"times ours": row["ms per row"] / results[0]["ms per row"]} for row in results]


def _measure_explainer(name: str, explain: Callable[[], np.ndarray], reference: np.ndarray) -> dict:
    start_time = time.perf_counter()
    values = explain()
    return {
        "explainer": name,
        "ms per row": 1000 * (time.perf_counter() - start_time) / len(values),
        "rmse": float(np.sqrt(np.mean(np.square(values - reference)))),
        "correlation": float(np.corrcoef(values.ravel(), reference.ravel())[0, 1]),
        "same first reason": float(np.mean(abs(values).argmax(axis=1) == abs(reference).argmax(axis=1))),
    }


def _compute_contributions(model: Ensemble, batch: object) -> np.ndarray:
    return model.predict(batch, "contributions").to_numpy()[:, :-1]


def _build_background(rows: ParsedRows, rng: np.random.Generator) -> ShapleyBackground:
    column_count = rows.numbers.shape[1] + rows.codes.shape[1]
    orders = rng.permuted(np.tile(np.arange(column_count), (len(rows), 1)), axis=1)
    return ShapleyBackground(
        rows.numbers, rows.codes, tuple(map(tuple, rows.levels)), np.stack([orders, orders[:, ::-1]], 1)
    )


def _explain_with_shap(
    model: Ensemble,
    combined_rows: ParsedRows,
    reference_row_count: int,
    background_row_count: int,
    permutation_count: int,
) -> np.ndarray:
    """Return shap's values. `combined_rows` has `reference_row_count` background rows, then the rows to explain."""
    matrix = np.hstack([combined_rows.numbers, combined_rows.codes])
    numeric_count = combined_rows.numbers.shape[1]

    def predict_scores(rows: np.ndarray) -> np.ndarray:
        return model.predict_scores(
            ParsedRows(rows[:, :numeric_count], rows[:, numeric_count:].astype(np.int32), combined_rows.levels)
        )

    masker = shap.maskers.Independent(
        matrix[: min(background_row_count, reference_row_count)], max_samples=background_row_count
    )
    explainer = shap.PermutationExplainer(predict_scores, masker, seed=0)
    values = explainer(
        matrix[reference_row_count:], max_evals=permutation_count * (2 * matrix.shape[1] + 1), silent=True
    ).values
    values = values.reshape(*matrix[reference_row_count:].shape, -1)
    output_index = model.target.positive_index if model.classes else 0
    output_indices = (
        predict_scores(matrix[reference_row_count:]).argmax(axis=1)
        if model.target.output_count > 2
        else np.full(len(values), output_index)
    )
    return values[np.arange(len(values)), :, output_indices][:, get_column_positions(model.schema)]
