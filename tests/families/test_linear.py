"""The `linear` family as a generalized linear model."""

import numpy as np
import pandas as pd
import pytest
from samples import make_regressor


@pytest.mark.parametrize("metric", ["poisson", "tweedie", "gamma"])
def test_linear_family_fits_log_link_under_deviance_metric(metric):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(-1, 1, 2000)})
    y = rng.gamma(5, np.exp(1 + 1.5 * X.x) / 5)
    predictions = make_regressor([("linear", {"inputs": "standard"})], metric=metric).fit(X, y).predict(X[:50])
    np.testing.assert_allclose(predictions, np.exp(1 + 1.5 * X.x[:50]), rtol=0.06)
