"""The option `preprocessor`: fitted inside each fold, saved with the model, and applied when it predicts."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.artifacts import download_artifacts
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from stub_transformers import MeanEncoder

import voting_mlflow as vm
from voting_mlflow.errors import InputError
from voting_mlflow.flavor.isolation import predict_in_new_process

OPTIONS = {"members": ["linear"], "max_trials": 1, "n_jobs": 1, "folds": 3}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 4)), columns=["a", "b", "c", "y"])
    return frame.assign(y=frame.a + frame.y, customer=[f"c{code}" for code in rng.integers(300, size=400)])


def fit_regressor(table, preprocessor, **options):
    model = vm.TunedVotingRegressor(preprocessor=preprocessor, **OPTIONS | options)
    return model.fit(table.drop(columns="y"), table.y)


@pytest.mark.parametrize(
    "transformer",
    [
        MeanEncoder(),
        make_column_transformer((PCA(2), ["a", "b", "c"])),
        make_column_transformer((SelectKBest(f_regression, k=1), ["b", "c"])),
        make_column_transformer(
            (OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=3), ["customer"]), ("passthrough", ["a"])
        ),
    ],
    ids=["target_encoder", "pca", "selection", "one_hot"],
)
def test_preprocessor_matches_sklearn_pipeline(table, transformer):
    model = fit_regressor(table, transformer, members=[("ols", LinearRegression())], folds=None, cv=KFold(3))
    pipeline = make_pipeline(transformer, LinearRegression())
    X = table.drop(columns="y")
    expected = cross_val_predict(pipeline, X, table.y, cv=KFold(3))
    np.testing.assert_allclose(model.oof_predictions_.prediction, expected, atol=1e-3)
    np.testing.assert_allclose(model.predict(X), pipeline.fit(X, table.y).predict(X), atol=1e-3)
    assert model.predict(X[:0]).shape == (0,)


def test_target_encoder_does_not_raise_oof_score_on_shuffled_target(table):
    y = np.random.default_rng(1).permutation(table.pop("y") > 0)
    model = vm.TunedVotingClassifier(preprocessor="stub_transformers.MeanEncoder", **OPTIONS).fit(table, y)
    assert model.scores_["ensemble"] < 0.58
    encoder = model.ensemble_.preprocessor.transformer.value
    assert roc_auc_score(y, encoder.transform(table).target_mean) > 0.85  # the score that a leak would produce


def test_outputs_name_input_columns(table):
    model = fit_regressor(table, MeanEncoder())
    assert set(model.ensemble_.predict(table[:2], "contributions")) >= {"a", "b", "c", "customer"}
    assert "target_mean" not in model.ensemble_.predict(table[:2], "contributions")
    assert model.feature_importances_.shape == (4,)
    assert len(model.ensemble_.predict(table[:2], "details")) == 2


def test_monotone_and_exposure_columns_bypass_preprocessor(table):
    table = table.assign(y=np.exp(table.y).round(), c=np.exp(table.c))
    negate = FunctionTransformer(np.negative)
    model = fit_regressor(table, negate, drop="customer", members=["lightgbm"], monotone="a=1", exposure_column="c")
    assert model.ensemble_.preprocessor.output_names == ("b",)
    assert (model.predict(table.assign(a=table.a + 1)) >= model.predict(table)).all()
    np.testing.assert_allclose(model.predict(table.assign(c=2 * table.c)), 2 * model.predict(table))


@pytest.mark.parametrize("scale", [1, 10])
def test_trend_requires_unchanged_time_column(table, scale):
    table = table.assign(c=np.arange(400.0), y=table.y + np.arange(400) / 10)
    transformer = FunctionTransformer(lambda X: X.assign(c=X.c * scale))
    model = fit_regressor(table, transformer, drop="customer", time_column="c")
    assert ("trend" in model.trials_[0].params) == (scale == 1)
    assert np.abs(model.predict(table) - table.y).mean() < 2


@pytest.mark.parametrize(
    ("preprocessor", "message"),
    [
        ("no_such_module.Encoder", "cannot be imported"),
        (LinearRegression(), "must be a scikit-learn transformer"),
        (MeanEncoder("missing"), "MeanEncoder failed in training: KeyError"),
        (FunctionTransformer(lambda X: X[X.a > 0]), "one row for each"),
        (FunctionTransformer(lambda X: pd.get_dummies(X.a > 0)), "must accept a single row"),
    ],
)
def test_invalid_preprocessor_raises(table, preprocessor, message):
    with pytest.raises(InputError, match=message):
        fit_regressor(table, preprocessor)


@pytest.mark.slow
def test_logged_models_apply_preprocessor(table, store):
    table.to_csv("table.csv", index=False)
    result = vm.train("table.csv", "y", preprocessor=MeanEncoder(), verbose=False, **OPTIONS)
    assert result.holdout["ensemble"] > 0.95  # the noise has a standard deviation of 1
    model = vm.load_model(result.model_uri)
    assert model.preprocessor.transformer.value.row_count_ == len(table)
    expected = model.predict(table)
    pyfunc = mlflow.pyfunc.load_model(result.model_uri)
    assert pyfunc.metadata.get_input_schema().required_input_names() == ["a", "b", "c", "customer"]
    np.testing.assert_allclose(pyfunc.predict(table.drop(columns="y")), expected)
    np.testing.assert_allclose(vm.load_model(result.member_uris["linear"]).predict(table), expected)
    assembled = vm.assemble("table.csv", "y", [result.member_uris["linear"]], verbose=False)
    model_directory = Path(download_artifacts(assembled.model_uri, dst_path="assembled"))
    np.testing.assert_allclose(predict_in_new_process(model_directory, table, "prediction"), expected)
    assert {row["column"] for row in vm.evaluate(result.model_uri, table).column_drift} <= set(table)
    for model_uri in (result.model_uri, assembled.model_uri):
        with pytest.raises(InputError, match="preprocessor MeanEncoder"):
            vm.export_model(model_uri, out="model.onnx")
    retrained = vm.retrain_model(result.model_uri, table[:350], verbose=False)
    assert vm.load_model(retrained.model_uri).preprocessor.transformer.value.row_count_ == 350
    assert vm.train(resume=result.run_id, verbose=False).version == result.version
