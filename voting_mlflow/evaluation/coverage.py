"""The observed coverage of a regression's prediction intervals and quantiles."""

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.evaluation.scores import ScoredSplit
from voting_mlflow.formatting import Table
from voting_mlflow.runtime.ensemble import DEFAULT_COVERAGE, ENSEMBLE_NAME, Ensemble
from voting_mlflow.runtime.quantiles import DEFAULT_QUANTILES, format_quantile_name


def build_coverage_table(ensemble: Ensemble, dataset: Dataset, split: ScoredSplit) -> Table:
    """Return the nominal and observed coverage of the default interval, and then of each default quantile.

    A quantile covers the targets at or below it. The table is empty if the model has no intervals.
    """
    if (intervals := ensemble.intervals) is None:
        return []
    inputs = ensemble.encode_rows(dataset.rows)
    predictions = split.predictions[ENSEMBLE_NAME].point_predictions
    half_widths = intervals.compute_half_widths(inputs, predictions, DEFAULT_COVERAGE)
    covered_masks = {("interval", DEFAULT_COVERAGE): np.abs(dataset.y - predictions) <= half_widths}
    if intervals.signed_scores is not None:
        quantiles = ensemble.vote.clip_to_bounds(
            intervals.compute_quantiles(inputs, predictions, list(DEFAULT_QUANTILES))
        )
        for level, values in zip(DEFAULT_QUANTILES, quantiles.T, strict=True):
            covered_masks[format_quantile_name(level), level] = dataset.y <= values
    return [
        {"output": output, "nominal": nominal, "observed": float(is_covered.mean())}
        for (output, nominal), is_covered in covered_masks.items()
    ]


def format_pinball_coverage(split: ScoredSplit) -> str:
    """Return a sentence on the fraction of targets at or below the prediction; empty unless the metric is pinball."""
    truth = split.ground_truth
    if truth.target.metric != "pinball":
        return ""
    coverage = np.average(truth.y <= split.predictions[ENSEMBLE_NAME].point_predictions, weights=truth.weights)
    return (
        f"It predicts the {truth.target.quantile:g} quantile, "
        f"and {coverage:.1%} of the true values were at or below the prediction."
    )
