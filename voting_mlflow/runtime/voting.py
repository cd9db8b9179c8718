"""From predictors' raw scores to the ensemble's prediction: links, members, voting rules and intervals.

Weight optimization, evaluation and serving all use these implementations.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from voting_mlflow.errors import InputError
from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor
from voting_mlflow.runtime.predictors.trees import TreePredictor
from voting_mlflow.runtime.records import check_array_format, check_format, serializable

LINK_TYPES = ("logits", "shares", "probabilities", "plain", "sqrt", "log", "log1p")
VOTING_RULES = ("soft", "hard", "stacked")
TIE_BREAKING_RULES = ("probability", "first", "random")
# Weights such as 1/6 + 2/6 and 3/6 tie, although their floats differ.
_TIE_TOLERANCE = 1e-12
_MIN_PROBABILITY = 1e-7
_MAX_EXPONENT = 80.0
_BINARY_LOGIT_FACTORS = np.array([-0.5, 0.5])  # splits a binary log-odds score into two logits


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the row-wise softmax of `logits`, shape (row_count, class_count), as a new float64 array."""
    probabilities = np.array(logits, dtype=np.float64, order="C")
    _apply_softmax_in_place(probabilities)
    return probabilities


@kernel
def _apply_softmax_in_place(values: np.ndarray) -> None:
    for row in range(values.shape[0]):
        max_score = -np.inf
        total = 0.0
        for column in range(values.shape[1]):
            max_score = max(max_score, values[row, column])
        for column in range(values.shape[1]):
            values[row, column] = np.exp(values[row, column] - max_score)
            total += values[row, column]
        for column in range(values.shape[1]):
            values[row, column] /= total


def convert_to_logits(scores: np.ndarray, link_type: str, probability_floor: float) -> np.ndarray:
    """Return logits of shape (row_count, class_count). Binary `scores` may have only the second class's column."""
    if link_type == "logits":
        return scores * _BINARY_LOGIT_FACTORS if scores.shape[1] == 1 else scores
    probabilities = np.hstack([1 - scores, scores]) if scores.shape[1] == 1 else scores
    return np.log(np.maximum(probabilities, 0) + probability_floor)


@serializable
@dataclass(frozen=True)
class Link:
    """The function from a predictor's raw scores to probabilities or to the target's units.

    `link_type` identifies the scale of the scores. `scale` and `bias` calibrate them, or invert the target scaling.
    """

    link_type: str
    scale: float
    bias: np.ndarray  # one for each class, or one for a regression
    probability_floor: float = 0.0  # added to "shares" (a forest's class fractions) before the logarithm
    min_value: float = -math.inf  # of a regression's values
    max_value: float = math.inf  # of the inverse of a nonlinear target transform

    def transform_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the probabilities or values for raw `scores`, shape (row_count, output_count)."""
        if self.link_type == "probabilities":
            return scores
        if self.link_type in ("logits", "shares"):
            return softmax(self.scale * convert_to_logits(scores, self.link_type, self.probability_floor) + self.bias)
        values = self.scale * scores + self.bias
        if self.link_type == "sqrt":
            values = np.square(np.maximum(values, 0))
        elif self.link_type != "plain":
            values = (np.exp if self.link_type == "log" else np.expm1)(np.minimum(values, _MAX_EXPONENT))
        if self.max_value < math.inf:
            values = np.minimum(values, self.max_value)
        return values if self.min_value == -math.inf else np.maximum(values, self.min_value)


@serializable
@dataclass(frozen=True)
class Member:
    """A named predictor with its link function."""

    name: str
    predictor: Predictor
    link: Link
    exposure_index: int | None = None  # the numeric column by which the predicted rate is multiplied

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        """Return probabilities of shape (row_count, class_count), or values of shape (row_count, 1)."""
        scores = self.link.transform_scores(self._call_predictor(self.predictor.predict, inputs))
        return scores if self.exposure_index is None else scores * _get_exposures(inputs, self.exposure_index)

    def predict_class_indices(self, inputs: EncodedBatch) -> np.ndarray | None:
        """Return each row's class index, or None if the predictor provides only scores."""
        return self._call_predictor(self.predictor.predict_class_indices, inputs)

    def _call_predictor(self, method: Callable[[EncodedBatch], Any], inputs: EncodedBatch) -> Any:
        try:
            return method(inputs)
        except ValueError as error:  # a custom estimator may reject an unseen level
            raise InputError(f"The member {self.name!r} cannot predict these rows: {error}") from error

    def validate_fields(self, feature_count: int, output_count: int) -> None:
        """Raise `ModelFormatError` unless the member maps `feature_count` features to `output_count` outputs."""
        check_format(self.link.link_type in LINK_TYPES, "link type")
        check_array_format(self.link.bias, np.float64, (output_count,), "link bias")
        allows_single_score = output_count == 2 and self.link.link_type != "probabilities"
        check_format(
            self.predictor.validate_fields(feature_count) in ((1, 2) if allows_single_score else (output_count,)),
            "member outputs",
        )


def _get_exposures(inputs: EncodedBatch, column_index: int) -> np.ndarray:
    exposures = inputs.rows.numbers[:, column_index, None]
    if not (np.isfinite(exposures) & (exposures >= 0)).all():
        raise InputError(
            f"The exposure {inputs.schema.numeric_columns[column_index].name!r} is empty, negative or infinite "
            "in some rows. Pass a non-negative exposure in every row, or 1 to predict the rate."
        )
    return exposures


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return the logarithm of `probabilities`, clipped so that it is finite."""
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def compute_weighted_mean(member_scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of `member_scores`, shape (member_count, row_count, output_count), over the members.

    The order of summation does not depend on the batch size.
    """
    scores = weights[0] * member_scores[0]
    for member_index in range(1, len(weights)):
        scores += weights[member_index] * member_scores[member_index]
    return scores


def compute_vote_fractions(member_classes: Any, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's fraction of the weight, shape (row_count, class_count).

    `member_classes` contains class indices, shape (member_count, row_count).
    """
    fractions = np.zeros((len(member_classes[0]), class_count))
    for class_indices, weight in zip(member_classes, weights, strict=True):
        _add_votes(np.ascontiguousarray(class_indices, dtype=np.intp), weight, fractions)
    return fractions


@kernel
def _add_votes(class_indices: np.ndarray, weight: float, fractions: np.ndarray) -> None:
    for row in range(len(class_indices)):
        fractions[row, class_indices[row]] += weight


@kernel
def _mark_top_classes(scores: np.ndarray, first_top_classes: np.ndarray, top_mask: np.ndarray) -> None:
    """Fill `top_mask` with each row's tied top classes, and add the first one's index to `first_top_classes`."""
    for row in range(scores.shape[0]):
        max_score = scores[row, 0]
        is_before_top = 1
        for class_index in range(1, scores.shape[1]):
            max_score = max(max_score, scores[row, class_index])
        for class_index in range(scores.shape[1] - 1):
            is_before_top &= scores[row, class_index] < max_score - _TIE_TOLERANCE
            first_top_classes[row] += is_before_top
        for class_index in range(scores.shape[1]):
            top_mask[row, class_index] = scores[row, class_index] >= max_score - _TIE_TOLERANCE


def _find_top_classes(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first_top_classes = np.zeros(len(scores), dtype=np.intp)
    top_mask = np.empty(scores.shape, dtype=bool)
    _mark_top_classes(np.ascontiguousarray(scores, dtype=np.float64), first_top_classes, top_mask)
    return first_top_classes, top_mask


@serializable
@dataclass(frozen=True)
class Vote:
    """The rule and weights that combine the members' scores.

    In all methods, `member_scores` has shape (member_count, row_count, output_count).
    """

    rule: str
    weights: np.ndarray  # one for each member, summing to 1
    scale: float = 1.0  # with `bias`: the calibration of a soft vote, or a stacked vote's meta-model
    bias: np.ndarray | None = None
    cutoffs: np.ndarray | None = None  # the class with the highest probability / cutoff is predicted
    ties: str = "probability"
    seed: int = 0
    bounds: tuple[float, float] | None = None  # a regression's minimum and maximum prediction
    costs: tuple[float, float] | None = None  # of a false negative and a false positive, if they set the cutoffs

    @property
    def threshold(self) -> float:
        """The probability above which the second of two classes is predicted."""
        return 0.5 if self.cutoffs is None else float(self.cutoffs[1] / self.cutoffs.sum())

    def validate_fields(self, member_count: int, output_count: int) -> None:
        """Raise `ModelFormatError` unless the fields are valid for `member_count` and `output_count`."""
        check_format(self.rule in VOTING_RULES and self.ties in TIE_BREAKING_RULES, "voting rule")
        check_array_format(self.weights, np.float64, (member_count,), "weights")
        check_format((self.weights >= 0).all() and abs(self.weights.sum() - 1) < 1e-9, "weights")
        for array in (self.bias, self.cutoffs):
            if array is not None:
                check_array_format(array, np.float64, (output_count,), "vote calibration")

    def combine_scores(self, member_scores: np.ndarray) -> np.ndarray:
        """Return probabilities, vote fractions or regression values, shape (row_count, output_count)."""
        if self.rule == "hard":
            return compute_vote_fractions(member_scores.argmax(axis=2), self.weights, member_scores.shape[2])
        if self.bias is None:
            return self.clip_to_bounds(compute_weighted_mean(member_scores, self.weights))
        calibrated_scores = self.scale * self.pool_scores(member_scores) + self.bias
        return self.clip_to_bounds(calibrated_scores) if member_scores.shape[2] == 1 else softmax(calibrated_scores)

    def clip_to_bounds(self, values: np.ndarray) -> np.ndarray:
        """Return `values` clipped to `bounds`, if the vote has any."""
        return values if self.bounds is None else np.minimum(np.maximum(values, self.bounds[0]), self.bounds[1])

    def pool_scores(self, member_scores: np.ndarray) -> np.ndarray:
        """Return the pooled scores before `scale` and `bias` are applied, shape (row_count, output_count)."""
        if member_scores.shape[2] == 1:
            return compute_weighted_mean(member_scores, self.weights)
        if self.rule == "stacked":
            return compute_weighted_mean(compute_log_probabilities(member_scores), self.weights)
        return compute_log_probabilities(compute_weighted_mean(member_scores, self.weights))

    def aggregate_votes(self, member_scores: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the combined scores, and each row's predicted class index or regression value."""
        scores = self.combine_scores(member_scores)
        if scores.shape[1] == 1:
            return scores, scores[:, 0]
        return scores, self.select_classes(scores, partial(member_scores.take, axis=1), features)

    def predict_member_classes(self, member_scores: np.ndarray) -> np.ndarray:
        """Return each member's class index at this vote's cutoffs, shape (member_count, row_count)."""
        return (member_scores if self.cutoffs is None else member_scores / self.cutoffs).argmax(axis=2)

    def select_classes(
        self, scores: np.ndarray, get_member_scores: Callable[[np.ndarray], np.ndarray], features: np.ndarray
    ) -> np.ndarray:
        """Return the predicted class index of each row of `scores`, shape (row_count,).

        `get_member_scores` returns the members' probabilities for the indices of tied rows. `features` seeds random
        tie-breaking.
        """
        class_indices, top_mask = _find_top_classes(scores if self.cutoffs is None else scores / self.cutoffs)
        if self.ties != "first" and np.count_nonzero(top_mask) > len(top_mask):
            tied_indices = np.flatnonzero(top_mask.sum(axis=1) > 1)
            if self.ties == "random":
                class_indices[tied_indices] = self._break_ties_randomly(top_mask[tied_indices], features[tied_indices])
            else:
                class_indices[tied_indices] = self._break_ties_by_probability(
                    top_mask[tied_indices], get_member_scores(tied_indices)
                )
        return class_indices

    def _break_ties_randomly(self, top_mask: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return a tied class for each row, drawn by a hash of its features so that it does not depend on the batch."""
        rows = np.nan_to_num(features, nan=-1.5) + 0.0  # one bit pattern for every NaN, and for ±0
        row_hashes = np.array([zlib.crc32(row.tobytes(), self.seed % 2**32) for row in rows], dtype=np.uint64)
        draws = (row_hashes * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)).astype(np.int64) % top_mask.sum(axis=1)
        return (top_mask.cumsum(axis=1) > draws[:, None]).argmax(axis=1)

    def _break_ties_by_probability(self, top_mask: np.ndarray, member_scores: np.ndarray) -> np.ndarray:
        """Return the tied class with the highest mean probability.

        Remaining ties are broken by the members in order of weight, so that the result does not depend on class names.
        """
        for probabilities in (
            compute_weighted_mean(member_scores, self.weights),
            *member_scores[np.argsort(-self.weights, kind="stable")],
        ):
            class_indices, top_mask = _find_top_classes(np.where(top_mask, probabilities, -1.0))
            if np.count_nonzero(top_mask) == len(top_mask):
                break
        return class_indices


def append_prediction_feature(features: np.ndarray, predictions: np.ndarray, center: float, scale: float) -> np.ndarray:
    """Return `features` with the standardized `predictions` as a last column: the input of the error model."""
    return np.column_stack([features, (predictions - center) / scale]).astype(np.float32, order="C")


@serializable
@dataclass(frozen=True)
class ConformalIntervals:
    """Conformal prediction intervals whose width is proportional to the predicted error."""

    error_model: TreePredictor  # predicts log(expected error / `scale`) from the features and the prediction
    center: float
    scale: float
    conformity_scores: np.ndarray  # sorted out-of-fold errors, each divided by its expected error
    signed_scores: np.ndarray | None = None  # the same with the sign of (true - predicted); formats 1 and 2 have none

    def validate_fields(self, feature_count: int) -> None:
        """Raise `ModelFormatError` unless the fields are valid for `feature_count` features."""
        check_format(self.error_model.validate_fields(feature_count + 1) == 1, "interval outputs")
        check_array_format(self.conformity_scores, np.float64, (None,), "interval conformity scores")
        check_format(len(self.conformity_scores) > 0, "interval conformity scores")
        if self.signed_scores is not None:
            check_array_format(self.signed_scores, np.float64, (None,), "interval signed scores")
            check_format(len(self.signed_scores) > 0, "interval signed scores")

    def compute_half_widths(self, inputs: EncodedBatch, predictions: np.ndarray, coverage: float) -> np.ndarray:
        """Return the half-width of each row's interval at `coverage`, shape (row_count,)."""
        if not isinstance(coverage, float | int) or not 0 < coverage < 1:
            raise InputError(f"coverage must be between 0 and 1, such as 0.9, but got {coverage!r}.")
        rank = min(math.ceil((len(self.conformity_scores) + 1) * coverage), len(self.conformity_scores))
        return self.conformity_scores[rank - 1] * self.scale * self._predict_relative_errors(inputs, predictions)

    def compute_quantiles(self, inputs: EncodedBatch, predictions: np.ndarray, levels: list[float]) -> np.ndarray:
        """Return each row's quantiles at `levels`, shape (row_count, level_count).

        They cannot cross, because all levels of a row share one positive factor.
        """
        assert self.signed_scores is not None
        scores = np.quantile(self.signed_scores, levels, method="weibull")  # rank (n + 1) * level, as in conformal
        return predictions[:, None] + np.outer(self.scale * self._predict_relative_errors(inputs, predictions), scores)

    def _predict_relative_errors(self, inputs: EncodedBatch, predictions: np.ndarray) -> np.ndarray:
        error_inputs = replace(
            inputs, features=append_prediction_feature(inputs.features, predictions, self.center, self.scale)
        )
        return np.exp(self.error_model.predict(error_inputs)[:, 0])
