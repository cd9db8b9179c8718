"""The cross-fitting of target encodings follows the outer validation scheme."""

import numpy as np
import pytest
from fits import build_feature_batch

from voting_mlflow.families.base import DatasetMetadata, DataSubset, FitContext
from voting_mlflow.families.trees import build_tree_features

ROW_COUNT = 400
LEVEL_COUNTS = ((0, 40),)
PARTITIONS = np.arange(ROW_COUNT) // 80


def compute_target_means(y, is_time_ordered):
    batch = build_feature_batch((np.arange(ROW_COUNT) % 40)[:, None], LEVEL_COUNTS)
    metadata = DatasetMetadata(
        row_count=ROW_COUNT,
        feature_count=1,
        pair_count=0,
        transform_feature_counts={},
        level_counts=LEVEL_COUNTS,
        class_count=0,
        fit_budget_seconds=1,
        is_time_ordered=is_time_ordered,
    )
    train = DataSubset(batch, np.arange(ROW_COUNT), y, np.ones(ROW_COUNT))
    return build_tree_features(
        FitContext(train, None, metadata, seed=0, partitions=PARTITIONS), native_categories=True
    ).target_means


@pytest.mark.parametrize(("is_time_ordered", "excluded_partitions"), [(False, [2]), (True, [2, 3, 4])])
def test_target_means_exclude_the_same_group_and_later_periods(is_time_ordered, excluded_partitions):
    rng = np.random.default_rng(0)
    y = rng.normal(size=ROW_COUNT)
    shuffled_y = y.copy()
    is_excluded = np.isin(PARTITIONS, excluded_partitions)
    shuffled_y[is_excluded] = rng.permutation(y[is_excluded])
    means = compute_target_means(y, is_time_ordered)[PARTITIONS == 2]
    assert means.std() > 0.05
    np.testing.assert_allclose(compute_target_means(shuffled_y, is_time_ordered)[PARTITIONS == 2], means, atol=1e-6)
