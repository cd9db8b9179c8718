"""Single fits of the `mlp` family."""

from dataclasses import replace

import numpy as np
import pytest
from fits import build_feature_batch, fit_family

from voting_mlflow.errors import ModelFormatError
from voting_mlflow.metrics.losses import TrainingLoss
from voting_mlflow.runtime.predictors.network import NetworkPredictor

SMALL_NETWORK_PARAMS = {"width": 24, "depth": 2, "networks": 2, "max_steps": 200}
LEVEL_COUNTS = ((2, 40),)


def make_data(row_count, seed):
    """Return X and y with a high-frequency effect, a feature with missing values, and a categorical feature."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.uniform(-1, 1, (row_count, 2)), rng.integers(0, 40, row_count)])
    X[rng.random(row_count) < 0.2, 1] = np.nan
    return X, np.sin(15 * X[:, 0]) + np.isnan(X[:, 1]) + (X[:, 2] % 2) - 0.7


def fit_network(params=None, **options):
    return fit_family(
        "mlp", *make_data(1500, 0), SMALL_NETWORK_PARAMS | (params or {}), level_counts=LEVEL_COUNTS, **options
    )


def predict_scores(predictor, X, level_counts=LEVEL_COUNTS):
    return predictor.predict(build_feature_batch(X, level_counts, soft_clip=True))[:, 0]


@pytest.fixture(scope="module", params=[0, 32], ids=["mean", "bins"])
def fit_output(request):
    return fit_network({"bins": request.param}, valid_row_count=300)


def test_embeddings_fit_high_frequency_and_categorical_effects(fit_output):
    X, y = make_data(500, 1)
    assert np.std(predict_scores(fit_output.predictor, X) - y) < 0.3 * y.std()


def test_scores_are_independent_of_batch_and_match_trainer(fit_output):
    predictor = fit_output.predictor
    X = make_data(301, 2)[0]
    X[:3] = [[9e9, -9e9, np.nan], [np.nan, 0, 40], [-1, 1, -1]]
    scores = predict_scores(predictor, X)
    np.testing.assert_array_equal(scores[:9], [predict_scores(predictor, row[None])[0] for row in X[:9]])
    np.testing.assert_array_equal(scores[1:], predict_scores(predictor, X[1:]))
    reference_scores = fit_output.predict_reference(build_feature_batch(X, LEVEL_COUNTS, soft_clip=True))[:, 0]
    np.testing.assert_allclose(scores, reference_scores, atol=1e-4)


def test_refit_is_deterministic_per_seed_and_can_be_averaged(fit_output):
    X, y = make_data(200, 3)
    params = {"bins": 32 * fit_output.predictor.ends_in_softmax}
    refit, same_seed_refit, other_seed_refit = (
        fit_network(params, round_count=fit_output.round_count, seed=seed) for seed in (1, 1, 2)
    )
    assert refit.round_count == fit_output.round_count
    predictors = [output.predictor for output in (refit, other_seed_refit, fit_output)]
    scores = [predict_scores(predictor, X) for predictor in predictors]
    np.testing.assert_array_equal(scores[0], predict_scores(same_seed_refit.predictor, X))
    assert not np.array_equal(scores[0], scores[1])
    averaged_predictor = NetworkPredictor.from_average(predictors)
    assert averaged_predictor.validate_fields(2) == 1
    np.testing.assert_allclose(predict_scores(averaged_predictor, X), np.mean(scores, axis=0), atol=1e-5)
    assert np.std(scores[0] - y) < 0.3 * y.std()


def test_embeddings_store_known_levels_and_no_training_value(fit_output):
    embeddings = fit_output.predictor.embeddings
    assert np.diff(embeddings.offsets).tolist() == [1 + 40]
    assert not np.isin(embeddings.knots, make_data(1500, 0)[0].astype(np.float32)).any()


@pytest.mark.parametrize("field", ["dense_indices", "source_indices", "offsets"])
def test_corrupt_embeddings_raise_model_format_error(fit_output, field):
    embeddings = fit_output.predictor.embeddings
    corrupt_predictor = replace(
        fit_output.predictor, embeddings=replace(embeddings, **{field: getattr(embeddings, field) + 5})
    )

    def validate_and_predict():
        corrupt_predictor.validate_fields(2)
        predict_scores(corrupt_predictor, make_data(3, 0)[0])

    with pytest.raises(ModelFormatError):
        validate_and_predict()


def test_fit_past_deadline_returns_partially_trained_model():
    output = fit_network(valid_row_count=300, deadline=0.0)
    assert output.round_count < SMALL_NETWORK_PARAMS["max_steps"]
    assert np.isfinite(predict_scores(output.predictor, make_data(9, 1)[0])).all()


@pytest.mark.parametrize(
    ("loss", "bin_count", "ratio_to_mean"),
    [
        (TrainingLoss("squared"), 0, 1),
        (TrainingLoss("squared"), 32, 1),
        (TrainingLoss("absolute"), 32, np.log(2)),
        (TrainingLoss("pinball", quantile=0.9), 0, np.log(10)),
        *((TrainingLoss(name), 32, 1) for name in ("poisson", "tweedie", "gamma")),
    ],
)
def test_fit_estimates_conditional_mean_or_quantile_of_loss(loss, bin_count, ratio_to_mean):
    rng = np.random.default_rng(0)
    X = rng.choice([-1.0, 1.0], (6000, 1))
    y = rng.exponential(1 + X[:, 0] / 2)
    output = fit_family("mlp", X, y, SMALL_NETWORK_PARAMS | {"bins": bin_count}, loss=loss, valid_row_count=1500)
    scores = predict_scores(output.predictor, np.array([[-1.0], [1.0]]), level_counts=())
    np.testing.assert_allclose(
        np.exp(scores) if loss.has_log_link else scores, ratio_to_mean * np.array([0.5, 1.5]), rtol=0.1
    )


def test_row_weights_resolve_conflicting_labels():
    X = np.tile(np.linspace(-1, 1, 200), 2)[:, None]
    y = np.append(X[:200, 0] > 0, X[200:, 0] < 0).astype(int)
    output = fit_family("mlp", X, y, SMALL_NETWORK_PARAMS, weights=np.repeat([1.9, 0.1], 200), round_count=150)
    assert np.mean((predict_scores(output.predictor, X[:200], level_counts=()) > 0) == y[:200]) > 0.95
