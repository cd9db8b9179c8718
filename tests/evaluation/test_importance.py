"""Permutation importance."""

import itertools
import time

import numpy as np
import pandas as pd
import pytest
from samples import make_classifier, make_regressor

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.target import encode_target
from voting_mlflow.evaluation.importance import compute_permutation_importance
from voting_mlflow.metrics.scoring import METRICS

COEFFICIENTS = {"x29": 8.0, "x3": 4.0, "x17": 2.0}


def make_table(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    features = pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")
    return features, features[list(COEFFICIENTS)] @ pd.Series(COEFFICIENTS) + rng.normal(size=row_count)


def make_dataset(ensemble, features, y):
    return Dataset(
        ensemble.schema, ensemble.schema.parse_rows(features), ensemble.target, encode_target(ensemble.target, y)
    )


@pytest.mark.parametrize("column_count", [30, 200], ids=["single columns", "groups of columns"])
def test_permutation_importance_ranks_all_columns_independently_of_clock(column_count, monkeypatch):
    ensemble = make_regressor(["linear"]).fit(*make_table(800, column_count)).ensemble_
    holdout = make_dataset(ensemble, *make_table(200, column_count, seed=1))
    expected = compute_permutation_importance(ensemble, holdout, METRICS["rmse"], seed=0)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=100.0).__next__)
    importances = [compute_permutation_importance(ensemble, holdout, METRICS["rmse"], seed=seed) for seed in range(3)]
    assert importances[0] == expected
    for importance in importances:
        assert len(importance) == column_count
        assert list(importance)[:3] == list(COEFFICIENTS)


def test_permutation_importance_is_defined_for_rare_class():
    features, signal = make_table(600, 30)
    ensemble = make_classifier(["linear"]).fit(features, signal > 10).ensemble_
    features, signal = make_table(8000, 30, seed=1)
    holdout = make_dataset(ensemble, features, signal >= signal.nlargest(8).min())
    for seed in range(3):
        importance = compute_permutation_importance(ensemble, holdout, METRICS["roc_auc"], seed=seed)
        assert next(iter(importance)) == "x29"
        assert importance["x29"] > 0.1
