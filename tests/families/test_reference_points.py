"""The points that `svm` and `knn` store are training rows only with `store_rows`."""

import numpy as np
import pytest
from fits import build_feature_batch, fit_family
from hypothesis import example, given, settings
from hypothesis import strategies as st

from voting_mlflow.data.privacy import MIN_GROUP_SIZE


def get_stored_points(predictor):
    """Return the predictor's points in the units of the features, without the tile padding."""
    points = predictor.points.tiles.transpose(0, 2, 1).reshape(-1, len(predictor.points.scales)) / -2
    return points[: np.flatnonzero(points.any(axis=1))[-1] + 1] / predictor.points.scales


def compute_distances(points, rows):
    return np.linalg.norm(points[:, None] - rows[None], axis=2)


def make_data_with_outlier(seed, row_count, duplicate_count, is_integer, class_count):
    """Return X and y whose first row is an outlier in both, followed at the end by its duplicates."""
    rng = np.random.default_rng(seed)
    X = rng.integers(1, 4, (row_count, 3)).astype(float) if is_integer else rng.normal(size=(row_count, 3))
    y = np.arange(row_count) % class_count if class_count else rng.integers(0, 1000, row_count).astype(float)
    X[0] = 30
    y[0] = class_count or 5000
    row_indices = np.append(np.arange(row_count), np.zeros(duplicate_count, dtype=int))
    return X[row_indices], y[row_indices]


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(2, 120), st.sampled_from([0, 7]), st.booleans(), st.sampled_from([0, 2, 3]))
@example(0, 2, 7, True, 0)
@example(0, 5, 0, False, 0)
@example(0, 6, 7, False, 2)
@pytest.mark.parametrize("family", ["svm", "knn"])
def test_stored_points_exclude_training_rows_and_outliers(
    family, seed, row_count, duplicate_count, is_integer, class_count
):
    X, y = make_data_with_outlier(seed, row_count, duplicate_count, is_integer, class_count)
    weights = np.where(np.arange(len(y)) == 0, 50.0, 1.0)
    predictor = fit_family(family, X, y, weights=weights / weights.mean(), seed=seed).predictor
    distances = compute_distances(get_stored_points(predictor), X)
    assert distances.min() > 1e-4
    assert row_count < MIN_GROUP_SIZE or distances[:, 0].min() > 0.05 * compute_distances(X[:1], X[1:row_count]).min()
    assert np.isfinite(predictor.predict(build_feature_batch(X))).all()
    if family == "knn" and not class_count:
        assert not np.isin(predictor.values[:, 0], y).any()


@pytest.mark.parametrize("family", ["svm", "knn"])
def test_stored_points_equal_training_rows_with_store_rows(family):
    X, y = make_data_with_outlier(seed=0, row_count=60, duplicate_count=0, is_integer=False, class_count=2)
    predictor = fit_family(family, X, y, store_rows=True).predictor
    np.testing.assert_allclose(get_stored_points(predictor), X, atol=0.011)


@pytest.mark.parametrize(("family", "max_error_ratio"), [("svm", 1.05), ("knn", 1.25)])
def test_centroid_model_error_is_close_to_store_rows_error(family, max_error_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1400, 4))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + rng.normal(0, 0.4, 1400)

    def compute_test_error(store_rows):
        predictor = fit_family(family, X[:600], y[:600], store_rows=store_rows).predictor
        return np.std(predictor.predict(build_feature_batch(X[600:]))[:, 0] - y[600:])

    assert compute_test_error(store_rows=False) < max_error_ratio * compute_test_error(store_rows=True) < 1.05 * y.std()
