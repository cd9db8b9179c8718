"""Calibration is applied only where it lowers the log loss on held-out rows."""

import numpy as np
import pytest
from scipy.special import softmax

from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.selection import EnsembleSelector
from voting_mlflow.metrics.scoring import METRICS, GroundTruth, fit_calibrated_link
from voting_mlflow.options import resolve_options
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.voting import Member
from voting_mlflow.training.settings import build_training_settings


def sample_ground_truth(row_count, class_count):
    """Return true logits, and classes drawn from them."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (row_count, class_count))
    y = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return logits, GroundTruth(Target(Column("y", "category"), tuple(range(class_count)), ""), y, np.ones(row_count))


def compute_vote_probabilities(logits, ground_truth):
    """Return the out-of-fold probabilities of a learned vote over one member."""
    member = Member(
        "only", EstimatorPredictor((), logits.shape[1]), fit_calibrated_link("probabilities", logits, ground_truth)
    )
    selector = EnsembleSelector(
        candidates=[Candidate(member, softmax(logits, axis=1))],
        ground_truth=ground_truth,
        features=np.zeros((len(logits), 1)),
        metric=METRICS["log_loss"],
        settings=build_training_settings(resolve_options("train", {})).vote,
    )
    return selector.optimize_selection("auto").predict(selector.member_scores, selector.features).scores


def compute_divergence(true_logits, probabilities):
    """Return the expected excess log loss on new rows."""
    expected = softmax(true_logits, axis=1)
    return np.mean(np.sum(expected * np.log(expected / probabilities), axis=1))


@pytest.mark.parametrize(("row_count", "class_count"), [(6000, 200), (1000, 50)])
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_calibration_of_many_classes_adds_no_noise(row_count, class_count, scale):
    logits, ground_truth = sample_ground_truth(row_count, class_count)
    link = fit_calibrated_link("logits", scale * logits, ground_truth)
    assert compute_divergence(logits, link.transform_scores(scale * logits)) < 0.003
    assert compute_divergence(logits, compute_vote_probabilities(scale * logits, ground_truth)) < 0.003


def test_calibration_removes_class_bias():
    logits, ground_truth = sample_ground_truth(1000, 3)
    assert (
        compute_divergence(logits, compute_vote_probabilities(logits + np.array([1.0, 0, -1.0]), ground_truth)) < 0.01
    )
