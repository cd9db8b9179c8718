"""Adapt models that were trained elsewhere into candidates for a vote, without fitting them."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.candidates import Candidate
from voting_mlflow.ensemble.provenance import PredictionAvailability, Provenance
from voting_mlflow.errors import InputError, format_one_line, format_values, quote_value
from voting_mlflow.families.custom import build_input_adapter, get_link_type, get_response_method
from voting_mlflow.metrics.scoring import GroundTruth, fit_calibrated_link
from voting_mlflow.runtime.ensemble import Ensemble, NestedEnsemblePredictor, Target
from voting_mlflow.runtime.features.categorical import CategoryEncoder
from voting_mlflow.runtime.parsing import parse_level
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor
from voting_mlflow.runtime.predictors.estimator import (
    EstimatorAdapter,
    EstimatorPredictor,
    InputAdapter,
    get_library_name,
)
from voting_mlflow.runtime.records import ExternalObject
from voting_mlflow.runtime.schema import deduplicate_names
from voting_mlflow.runtime.voting import Link, Member

_MIN_Z_SCORE = 4.0


def build_external_input_adapter(
    model: Any, columns: list[str] | None, dataset: Dataset, example: dict[str, Any]
) -> InputAdapter:
    """Return the adapter that converts rows to `model`'s input. `columns` is None if it has no feature names."""
    names = tuple(columns or dataset.schema.names)
    input_adapter = replace(
        build_input_adapter(dataset, example), input_format="frame" if columns else "array", columns=names
    )
    if get_library_name(model) not in ("lightgbm", "xgboost"):
        return replace(
            input_adapter,
            categorical_levels={
                name: column_levels for name, column_levels in input_adapter.categorical_levels.items() if name in names
            },
        )
    # Boosters accept missing values, and require exactly the categories that they were trained on.
    categorical = {column.name: () for column in dataset.schema.categorical_columns if column.name in names}
    levels = (
        _get_lightgbm_levels(model, names, set(categorical))
        if get_library_name(model) == "lightgbm"
        else _get_xgboost_levels(model)
    )
    return replace(
        input_adapter,
        fill_values={},
        categorical_levels=categorical
        | {names[index]: tuple(column_levels) for index, column_levels in levels.items()},
    )


def require_sorted_class_codes(name: str, scores: np.ndarray, dataset: Dataset) -> None:
    """Raise `InputError` if `scores`, (row_count, class_count), match an unsorted label order significantly better."""
    classes = dataset.target.classes
    centered_scores = scores - scores.mean(axis=0)  # so that the class frequencies do not matter
    score_sums = np.zeros((len(classes), len(classes)))
    np.add.at(score_sums, dataset.y, centered_scores)
    best_codes = linear_sum_assignment(score_sums, maximize=True)[1]
    indices = np.arange(len(dataset))
    gains = centered_scores[indices, best_codes[dataset.y]] - centered_scores[indices, dataset.y]
    # By chance, the best of k! orders has a gain of up to sqrt(2 ln k!) standard errors.
    min_z_score = math.sqrt(_MIN_Z_SCORE**2 + 2 * math.lgamma(len(classes) + 1))
    if gains.sum() > min_z_score * np.linalg.norm(gains):
        raise InputError(
            f"The member {quote_value(name)} predicts class codes, which match the labels in the order "
            f"{format_values(classes[index] for index in np.argsort(best_codes))} and not in sorted order. "
            "Replace the target's labels with the codes that it was trained on."
        )


def _get_lightgbm_levels(model: Any, names: tuple[str, ...], categorical_names: set[str]) -> dict[int, list[Any]]:
    """Return the categories by column index, or {} if they cannot be matched to columns.

    LightGBM stores the categories in column order, but the indices of unordered categorical columns only.
    """
    booster = getattr(model, "booster_", model)
    unordered_columns = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
    column_indices = [
        index for index, name in enumerate(names) if index in unordered_columns or name in categorical_names
    ]
    levels = booster.pandas_categorical or []
    return dict(zip(column_indices, levels, strict=True)) if len(column_indices) == len(levels) else {}


def _get_xgboost_levels(model: Any) -> dict[int, list[Any]]:
    booster = model.get_booster() if hasattr(model, "get_booster") else model
    categories = booster.get_categories(export_to_arrow=True).to_arrow()
    return {index: levels.to_pylist() for index, (_, levels) in enumerate(categories) if levels is not None}


@dataclass(frozen=True)
class PretrainedModel:
    """A fitted model that is imported as a member, with the available metadata on its inputs and training rows."""

    name: str
    model: Any  # an Ensemble, a scikit-learn estimator, or a native LightGBM or XGBoost booster
    signature_columns: tuple[str, ...] = ()
    string_columns: tuple[str, ...] = ()  # the columns that its signature declares as strings
    provenance: Provenance | None = None  # None if its training rows are unknown

    @property
    def has_complete_provenance(self) -> bool:
        """Whether the training rows of the model, and of every model nested in it, are known."""
        return self.provenance is not None and self.provenance.is_complete_for(self.model)

    @property
    def is_booster(self) -> bool:
        return type(self.model).__name__ == "Booster"

    @property
    def task(self) -> str | None:
        """The task, "classification" or "regression", or None for a native booster, which does not report it."""
        return None if self.is_booster else "classification" if self.classes else "regression"

    @property
    def classes(self) -> list[Any]:
        """The class labels, or [] for a regression or a native booster."""
        if isinstance(self.model, Ensemble):
            return list(self.model.classes)
        return np.asarray(getattr(self.model, "classes_", [])).tolist()

    @property
    def columns(self) -> list[str] | None:
        """The input column names, or None if the model has no feature names and takes all features by position."""
        if isinstance(self.model, Ensemble):
            return self.model.schema.names
        names = self.signature_columns or self._get_feature_names()
        return None if not names or names[0] == "Column_0" else deduplicate_names(names)

    def find_unconstrained_columns(self, target: Target) -> list[str]:
        """Return the monotone columns of `target` that the model uses without a constraint in the same direction."""
        constraints: dict[str, int] = {}
        if isinstance(self.model, Ensemble):
            member_target = self.model.target
            positive_labels = {
                parse_level(binary_target.classes[binary_target.positive_index])
                for binary_target in (member_target, target)
                if binary_target.task == "binary"
            }
            constraints = {
                name: -sign if len(positive_labels) > 1 else sign for name, sign in member_target.monotone.items()
            }
            constraints |= {member_target.exposure_column: 1} if member_target.exposure_column else {}
        input_names = self.columns or target.monotone
        return [name for name, sign in target.monotone.items() if name in input_names and constraints.get(name) != sign]

    def match_column_names(self, names: list[str]) -> PretrainedModel:
        """Return a copy whose columns are spelled as in `names`. LightGBM stores `my col` as `my_col`."""
        if get_library_name(self.model) != "lightgbm" or not self.columns:
            return self
        original_names = {name.replace(" ", "_"): name for name in names}
        return replace(
            self,
            signature_columns=tuple(name if name in names else original_names.get(name, name) for name in self.columns),
        )

    def _get_feature_names(self) -> list[str]:
        if hasattr(self.model, "feature_name"):
            return self.model.feature_name()
        return list(getattr(self.model, "feature_names_in_", getattr(self.model, "feature_names", None) or []))


def add_member_classes(dataset: Dataset, members: list[PretrainedModel]) -> Dataset:
    """Return `dataset` with the classes added that the members predict but its rows lack.

    Raise `InputError` if a member's task or class labels are incompatible with the target.
    """
    target = dataset.target
    missing_classes = set()
    for member in members:
        if member.task and (member.task == "regression") == bool(target.classes):
            raise InputError(
                f"The member {quote_value(member.name)} is a {member.task} model, but the task is {target.task}."
            )
        if target.classes and not _predicts_class_codes(member, target):
            codes = _encode_labels(member.classes, target)
            unknown_labels = [label for label, code in zip(member.classes, codes, strict=True) if np.isnan(code)]
            if len(unknown_labels) == len(codes) or any(
                type(label) is not type(target.classes[0]) for label in unknown_labels
            ):
                raise InputError(
                    f"The member {quote_value(member.name)} has the classes {format_values(member.classes)}, "
                    f"but the target has {format_values(target.classes)}. Classes are matched by label, "
                    "so use the same labels in the target."
                )
            missing_classes |= set(unknown_labels)
    if not missing_classes:
        return dataset
    classes = tuple(sorted({*target.classes, *missing_classes}))
    return replace(
        dataset,
        target=replace(target, classes=classes),
        y=np.array([classes.index(label) for label in target.classes])[dataset.y],
    )


@dataclass(frozen=True)
class PretrainedPredictions:
    """A pretrained model's scores on every row. They are out of sample where `availability.is_usable`."""

    name: str
    predictor: Predictor
    link_type: str
    scores: np.ndarray
    availability: PredictionAvailability
    notes: list[str]

    def to_candidate(self, row_indices: np.ndarray, ground_truth: GroundTruth, is_hard_voting: bool) -> Candidate:
        """Return a candidate for the rows at `row_indices`, with its link calibrated on their `ground_truth`."""
        scores = self.scores[row_indices]
        link = Link("plain", 1.0, np.zeros(1))
        if (
            is_hard_voting
            and isinstance(self.predictor, NestedEnsemblePredictor)
            and self.predictor.ensemble.vote.cutoffs is not None
        ):
            # The bias makes it vote for the class that it predicts standalone, at its tuned cutoffs.
            bias = np.zeros(ground_truth.target.output_count)
            bias[self.predictor.class_indices] = -np.log(self.predictor.ensemble.vote.cutoffs)
            link = Link("shares", 1.0, bias, probability_floor=1e-12)
        elif ground_truth.target.classes:
            link = fit_calibrated_link(self.link_type, scores, ground_truth, is_hard_voting)
        return Candidate(Member(self.name, self.predictor, link), link.transform_scores(scores))


def predict_pretrained(
    member: PretrainedModel,
    dataset: Dataset,
    *,
    example: dict[str, Any],
    is_hard_voting: bool,
    group_column: str | None,
) -> PretrainedPredictions:
    """Predict every row of `dataset`, using the member's stored out-of-sample predictions where it has any."""
    target = dataset.target
    notes = []
    predicts_codes = _predicts_class_codes(member, target)
    class_indices = (
        np.arange(target.output_count)
        if predicts_codes or not target.classes
        else _encode_labels(member.classes, target)
    )
    if isinstance(member.model, Ensemble):
        predictor: Predictor = NestedEnsemblePredictor(
            member.model, class_indices.astype(np.int32), target.output_count
        )
        link_type = "probabilities"
    else:
        predictor, link_type = _build_external_predictor(
            member,
            dataset,
            example,
            tuple(class_indices.astype(int).tolist()) if target.classes else (),
            is_hard_voting,
        )
    # Pretrained models use the parsed rows, so the encoded feature matrix is empty.
    batch = EncodedBatch(dataset.schema, dataset.rows, np.empty((len(dataset), 0), dtype=np.float32), {})
    try:
        scores = predictor.predict(batch)
    except Exception as error:  # another library's model may raise anything
        raise InputError(
            f"The member {quote_value(member.name)} failed to predict the rows of data ({format_one_line(error)})."
        ) from None
    if not np.isfinite(scores).all() or (
        target.classes and link_type == "probabilities" and not (np.abs(scores - 0.5) <= 0.501).all()
    ):
        raise InputError(
            f"The member {quote_value(member.name)} returned non-finite predictions or invalid probabilities "
            f"for a {target.task} task. Remove it from members."
        )
    if predicts_codes and list(target.classes) != list(range(target.output_count)):
        require_sorted_class_codes(member.name, scores, dataset)
        notes.append(
            f"{quote_value(member.name)} predicts class codes, which are assumed to represent "
            f"{format_values(target.classes)} in that order."
        )
    if link_type != "probabilities" and target.classes and not is_hard_voting:
        notes.append(f"{quote_value(member.name)} has no predict_proba, so its scores were calibrated on these rows.")
    if not member.has_complete_provenance:
        notes.append(
            f"The training rows of {quote_value(member.name)} are unknown, so it is assumed to have seen none of "
            "these rows in training. Otherwise its weight and all scores are biased upward. "
            "Promoting this ensemble requires test_data."
        )
    if member.provenance is None:
        return PretrainedPredictions(
            member.name, predictor, link_type, scores, PredictionAvailability.from_unseen_rows(len(dataset)), notes
        )
    availability = member.provenance.get_availability(dataset, group_column=group_column)
    row_indices = np.flatnonzero(availability.is_stored)
    scores[np.ix_(row_indices, class_indices.astype(np.intp))] = member.provenance.predictions.scores[
        availability.stored_indices[row_indices]
    ]
    return PretrainedPredictions(member.name, predictor, link_type, scores, availability, notes)


def _build_external_predictor(
    member: PretrainedModel,
    dataset: Dataset,
    example: dict[str, Any],
    class_indices: tuple[int, ...],
    is_hard_voting: bool,
) -> tuple[Predictor, str]:
    """Return the predictor and the link type for a model of another library."""
    input_adapter = build_external_input_adapter(member.model, member.columns, dataset, example)
    method = "booster" if member.is_booster else get_response_method(member.model) if class_indices else "predict"
    estimator_adapter = EstimatorAdapter(
        ExternalObject(member.model), input_adapter, method, class_indices, is_hard_voting and not member.is_booster
    )
    return EstimatorPredictor((estimator_adapter,), dataset.target.output_count), get_link_type(method, is_hard_voting)


def _encode_labels(labels: list[Any], target: Target) -> np.ndarray:
    """Return each label's index in `target.classes`, or NaN if it is not there."""
    encoder = CategoryEncoder(0, tuple(parse_level(label) for label in target.classes))
    return np.array(encoder.encode_levels([parse_level(label) for label in labels]))


def _predicts_class_codes(member: PretrainedModel, target: Target) -> bool:
    """Return whether `member` predicts class indices. Native boosters and `XGBClassifier` do not store labels."""
    return bool(target.classes) and (
        member.is_booster
        or (get_library_name(member.model) == "xgboost" and len(member.classes) == target.output_count)
    )
