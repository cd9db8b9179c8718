"""Built-in metrics against scikit-learn's, and the resolution of custom metrics."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_classifier, make_features_and_target, make_labeled_table, train_model
from sklearn import metrics

import voting_mlflow as vm
from voting_mlflow.metrics.resolution import resolve_metric
from voting_mlflow.metrics.scoring import GroundTruth, Predictions, get_task_metrics
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target

ORACLES = {
    "roc_auc": partial(metrics.roc_auc_score, multi_class="ovr"),
    "log_loss": metrics.log_loss,
    "average_precision": metrics.average_precision_score,
    "brier": metrics.brier_score_loss,
    "accuracy": metrics.accuracy_score,
    "balanced_accuracy": metrics.balanced_accuracy_score,
    "f1": metrics.f1_score,
    "f1_macro": partial(metrics.f1_score, average="macro"),
    "mcc": metrics.matthews_corrcoef,
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "r2": metrics.r2_score,
    "poisson": metrics.mean_poisson_deviance,
    "tweedie": partial(metrics.mean_tweedie_deviance, power=1.5),
    "gamma": metrics.mean_gamma_deviance,
    "mape": metrics.mean_absolute_percentage_error,
    "rmsle": metrics.root_mean_squared_log_error,
    "pinball": partial(metrics.mean_pinball_loss, alpha=0.8),
}


@given(seed=st.integers(0, 999), class_count=st.sampled_from([0, 2, 3]))
def test_builtin_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    target = Target(Column("y", "number"), tuple(range(class_count)), "", quantile=0.8)
    ground_truth = GroundTruth(
        target, np.arange(30) % class_count if class_count else rng.gamma(2, size=30), rng.uniform(0.1, 3, 30)
    )
    scores = rng.integers(1, 5, (30, target.output_count)).astype(float)  # with many ties
    predictions = Predictions.from_scores(scores / scores.sum(axis=1, keepdims=True) if class_count else scores)
    for name, metric in get_task_metrics(target.task, include_opt_in=True).items():
        y_pred = (
            predictions.point_predictions
            if metric.prediction_type != "probabilities"
            else predictions.scores[:, 1]
            if class_count == 2
            else predictions.scores
        )
        assert ground_truth.compute_score(metric, predictions) == pytest.approx(
            ORACLES[name](ground_truth.y, y_pred, sample_weight=ground_truth.weights)
        )


def compute_error_rate(y_true, y_pred):
    return np.mean(y_true != y_pred)


def test_custom_metric_input_type_and_direction_are_inferred():
    X, y = make_features_and_target()
    for function, builtin_name, to_builtin_score in (
        (metrics.roc_auc_score, "roc_auc", float),
        (compute_error_rate, "accuracy", lambda score: 1 - score),
    ):
        custom_scores, builtin_scores = (
            make_classifier(metric=metric).fit(X, y).scores_ for metric in (function, builtin_name)
        )
        assert to_builtin_score(custom_scores["linear"]) == pytest.approx(builtin_scores["linear"], abs=0.02)
        assert to_builtin_score(custom_scores["ensemble"]) > to_builtin_score(custom_scores["tree"])


def score_binary(metric, labels, positive_index):
    """Return the metric's value, higher being better, on fixed predictions for an imbalanced target."""
    rng = np.random.default_rng(0)
    y = (rng.random(200) < 0.8).astype(int)
    probabilities = np.clip(0.3 + 0.4 * y + rng.normal(0, 0.2, 200), 0.01, 0.99)
    target = Target(Column("y", "category"), labels, "", positive_index)
    resolved_metric = resolve_metric(metric, target)
    return -GroundTruth(target, y, np.ones(200)).compute_loss(
        resolved_metric, Predictions.from_scores(np.column_stack([1 - probabilities, probabilities]))
    )


@pytest.mark.parametrize("labels", [(0, 1), (1, 2), (False, True), ("no", "yes")])
@pytest.mark.parametrize("positive_index", [0, 1])
def test_custom_metric_equals_builtin_for_any_positive_label(labels, positive_index):
    label = labels[positive_index]
    equivalents = {
        "f1": [
            metrics.f1_score,
            metrics.make_scorer(metrics.fbeta_score, beta=1),
            partial(metrics.fbeta_score, beta=1),
            "sklearn.metrics.fbeta_score(beta=1)",
            lambda y, predicted: metrics.f1_score(y, predicted),
            lambda y, predicted: (
                2 * np.sum((y == label) & (predicted == label)) / np.sum([y == label, predicted == label])
            ),
        ],
        "f1_macro": [metrics.get_scorer("f1_macro")],
        "average_precision": [
            metrics.average_precision_score,
            metrics.get_scorer("average_precision"),
            lambda y, probability: metrics.average_precision_score(y, probability),
        ],
        "roc_auc": [
            metrics.roc_auc_score,
            metrics.make_scorer(metrics.roc_auc_score, response_method="decision_function"),
        ],
        "log_loss": [metrics.log_loss, metrics.get_scorer("neg_log_loss")],
        "brier": [metrics.brier_score_loss],
    }
    if isinstance(label, str):
        equivalents["brier"].append(lambda y, probability: np.mean((probability - (y == label)) ** 2))
    for name, functions in equivalents.items():
        expected = score_binary(name, labels, positive_index)
        assert [score_binary(function, labels, positive_index) for function in functions] == pytest.approx(
            [expected] * len(functions)
        ), name


def test_explicit_pos_label_of_a_metric_is_kept():
    scorer = metrics.make_scorer(metrics.average_precision_score, response_method="predict_proba", pos_label="no")
    assert score_binary(scorer, ("no", "yes"), 1) == pytest.approx(score_binary("average_precision", ("no", "yes"), 0))


def test_evaluate_restores_a_scorer_from_the_training_run(store):
    scorer = metrics.make_scorer(metrics.fbeta_score, beta=2)
    result = train_model(make_labeled_table(), "churn", ["linear"], metric=scorer, positive_label="no")
    test_table = make_labeled_table(seed=1)
    predicted = vm.load_model(result.model_uri).predict(test_table)
    expected = metrics.fbeta_score(test_table.churn, predicted, beta=2, pos_label="no")
    assert vm.evaluate(result.model_uri, test_table).scores["ensemble"] == pytest.approx(expected)
