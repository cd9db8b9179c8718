"""Run one fit of a family on a matrix of numeric values and category codes, without a search."""

import numpy as np

from voting_mlflow.data.privacy import PrivacyPolicy
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import DatasetMetadata, DataSubset, FitContext
from voting_mlflow.runtime.features.transforms import LINEAR, SOFT_CLIP, STEP_DTYPE, FeatureTransform
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.schema import ParsedRows

TRANSFORM_NAMES = ("standard", "squashed", "ranks", "ramps")


def build_feature_batch(features, level_counts=(), soft_clip=False):
    """Return a batch whose transforms are all the identity or, with `soft_clip`, a step that `mlp` embeds."""
    numeric_indices = [index for index in range(features.shape[1]) if index not in dict(level_counts)]
    steps = np.array(
        [(index, SOFT_CLIP if soft_clip else LINEAR, 0, 1, 0) for index in numeric_indices], dtype=STEP_DTYPE
    )
    transform = FeatureTransform(steps, np.empty((0, 2), np.float32))
    rows = ParsedRows(np.empty((len(features), 0)), np.empty((len(features), 0), dtype=np.int32), [])
    return EncodedBatch(None, rows, np.array(features, dtype=np.float32), dict.fromkeys(TRANSFORM_NAMES, transform))


def fit_family(
    name,
    features,
    y,
    params=None,
    *,
    weights=None,
    valid_row_count=0,
    level_counts=(),
    store_rows=False,
    seed=0,
    **context_fields,
):
    """Fit the first portfolio entry, overridden by `params`, and return the `FitOutput`.

    An integer `y` is a classification target. The last `valid_row_count` rows are used for early stopping.
    """
    batch = build_feature_batch(features, level_counts, soft_clip=name == "mlp")
    weights = np.ones(len(y)) if weights is None else weights
    metadata = DatasetMetadata(
        row_count=len(y) - valid_row_count,
        feature_count=features.shape[1],
        pair_count=0,
        transform_feature_counts=dict.fromkeys(TRANSFORM_NAMES, features.shape[1]),
        level_counts=level_counts,
        class_count=int(y.max()) + 1 if y.dtype.kind == "i" else 0,
        fit_budget_seconds=1.0,
        privacy=PrivacyPolicy(store_rows=store_rows),
    )
    train, valid = (
        DataSubset(batch, indices, y[indices], weights[indices])
        for indices in np.split(np.arange(len(y)), [metadata.row_count])
    )
    family = FAMILIES[name]
    portfolio_params = family.scale_params_to_budget(
        metadata, family.default_params | family.get_portfolio(metadata)[0][1]
    )
    context = FitContext(train, valid if valid_row_count else None, metadata, seed, **context_fields)
    return family.fit(context, portfolio_params | (params or {}))
