"""Predictors that call another library: users' estimators, and models logged with other flavors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.runtime.features.categorical import CategoryEncoder
from voting_mlflow.runtime.features.transforms import IDENTITY_TRANSFORM
from voting_mlflow.runtime.parsing import parse_level
from voting_mlflow.runtime.predictors.base import MAX_INPUT_MAGNITUDE, EncodedBatch, Predictor
from voting_mlflow.runtime.records import ExternalObject, check_format, serializable


@serializable
@dataclass(frozen=True)
class InputAdapter:
    """Converts a batch to the input format that an estimator was fitted on."""

    input_format: str  # "frame" or "array" for the input columns, or "encoded" for a transform
    columns: tuple[str, ...]
    # For the columns without missing values in training, since the estimator may not support them.
    fill_values: dict[str, Any]
    # The columns to pass with the pandas `category` dtype, each with its fixed levels, if any.
    categorical_levels: dict[str, tuple[Any, ...]]
    transform_name: str = IDENTITY_TRANSFORM

    def build_input(self, inputs: EncodedBatch) -> Any:
        """Return the estimator's input: a DataFrame or an array of shape (row_count, column_count)."""
        if self.input_format == "encoded":
            matrix = inputs.get_matrix(self.transform_name)
            return pd.DataFrame(matrix, columns=self.columns) if self.columns else matrix  # format 1 stored no names
        if inputs.is_all_finite_numeric and list(self.columns) == inputs.schema.names:
            numbers = inputs.rows.numbers.copy(order="K")  # an estimator may write to its input
            return numbers if self.input_format == "array" else pd.DataFrame(numbers, columns=self.columns, copy=False)
        rows = inputs.compact_rows
        numbers = np.where(
            np.isfinite(rows.numbers), np.clip(rows.numbers, -MAX_INPUT_MAGNITUDE, MAX_INPUT_MAGNITUDE), np.nan
        )
        levels = list(rows.levels)
        for column in inputs.schema.columns:
            if column.name in self.fill_values:
                column_index = inputs.schema.get_column_index(column)
                fill_value = self.fill_values[column.name]
                if column.is_numeric:
                    numbers[np.isnan(numbers[:, column_index]), column_index] = fill_value
                else:
                    levels[column_index] = [fill_value if level is None else level for level in levels[column_index]]
        frame = inputs.schema.to_frame(replace(rows, numbers=numbers, levels=levels), durations_as_seconds=True)[
            list(self.columns)
        ]
        for name, fixed_levels in self.categorical_levels.items():
            frame[name] = (
                self._convert_to_categorical(name, frame[name]) if fixed_levels else frame[name].astype("category")
            )
        return frame if self.input_format == "frame" else frame.to_numpy()

    @cached_property
    def _encoders(self) -> dict[str, CategoryEncoder]:
        return {
            name: CategoryEncoder(0, tuple(map(parse_level, fixed_levels)))
            for name, fixed_levels in self.categorical_levels.items()
        }

    def _convert_to_categorical(self, name: str, raw_values: pd.Series) -> pd.Categorical:
        """Return `raw_values` with the column's fixed levels. An unknown level becomes a missing value.

        The levels may be numbers while `raw_values` are strings, or the reverse.
        """
        value_indices, unique_values = pd.factorize(raw_values)
        codes = np.nan_to_num([*self._encoders[name].encode_levels(list(map(parse_level, unique_values))), -1], nan=-1)
        return pd.Categorical.from_codes(codes.astype(np.intp)[value_indices], list(self.categorical_levels[name]))


def get_library_name(model: Any) -> str:
    """Return the name of the top-level package that defines the class of `model`."""
    return type(model).__module__.partition(".")[0]


@serializable
@dataclass(frozen=True)
class EstimatorAdapter:
    """One fitted estimator, with the conversions of its input and its output."""

    estimator: ExternalObject
    input_adapter: InputAdapter
    method_name: str  # "predict_proba", "decision_function", "predict", or "booster" for a bare LightGBM or XGBoost one
    class_indices: tuple[int, ...]  # the ensemble's index of each estimator class; empty for regression
    uses_predicted_labels: bool = False  # a hard vote uses `predict`, even where the scores disagree with it

    def predict_scores(self, inputs: EncodedBatch, output_count: int) -> np.ndarray:
        """Return (row_count, output_count) float64 scores, in the ensemble's class order."""
        model = self.estimator.value
        model_input = self.input_adapter.build_input(inputs)
        if not self.class_indices:
            return np.asarray(self._call_method(model, model_input), dtype=np.float64).reshape(-1, 1)
        if self.method_name == "predict":
            estimator_scores = np.eye(len(self.class_indices))[_predict_class_indices(model, model_input)]
        else:
            estimator_scores = np.asarray(self._call_method(model, model_input), dtype=np.float64).reshape(
                len(model_input), -1
            )
            if estimator_scores.shape[1] == 1 and len(self.class_indices) == 2:
                estimator_scores = np.hstack(
                    [-estimator_scores / 2, estimator_scores / 2]
                    if self.method_name == "decision_function"
                    else [1 - estimator_scores, estimator_scores]
                )
            if self.uses_predicted_labels:
                estimator_scores = _align_scores_with_labels(
                    estimator_scores, _predict_class_indices(model, model_input)
                )
        scores = np.zeros((len(estimator_scores), output_count))
        if self.method_name == "decision_function":
            scores += estimator_scores.min(axis=1, keepdims=True) - 1
        scores[:, self.class_indices] = estimator_scores
        return scores

    def _call_method(self, model: Any, model_input: Any) -> Any:
        if self.method_name != "booster":
            return getattr(model, self.method_name)(model_input)
        if get_library_name(model) == "xgboost":
            model_input = import_module("xgboost").DMatrix(model_input, enable_categorical=True)
        return model.predict(model_input)


def _predict_class_indices(model: Any, model_input: Any) -> np.ndarray:
    """Return the index in `model.classes_` of each predicted label."""
    classes = np.asarray(model.classes_)
    labels = np.ravel(model.predict(model_input))
    labels_are_indices = labels.dtype.kind == "i" and np.array_equal(classes, np.arange(len(classes)))
    class_indices = labels if labels_are_indices else pd.Index(classes).get_indexer(labels)
    if (
        len(class_indices) != len(model_input)
        or class_indices.min(initial=0) < 0
        or class_indices.max(initial=0) >= len(classes)
    ):
        raise ValueError(
            f"`predict` must return one of its classes (`classes_`) for each of the {len(model_input)} rows"
        )
    return class_indices


def _align_scores_with_labels(scores: np.ndarray, predicted_classes: np.ndarray) -> np.ndarray:
    """Modify `scores` in place so that each row's predicted class has the top score, preserving the row's sum."""
    for row in np.flatnonzero(scores.argmax(axis=1) != predicted_classes):
        top_class = scores[row].argmax()
        predicted_class = predicted_classes[row]
        mean_score = (scores[row, top_class] + scores[row, predicted_class]) / 2
        scores[row, top_class], scores[row, predicted_class] = scores[row, predicted_class], scores[row, top_class]
        if scores[row].argmax() != predicted_class or scores[row, predicted_class] == mean_score:
            scores[row, predicted_class] += 1e-9
    return scores


@serializable
@dataclass(frozen=True)
class EstimatorPredictor(Predictor):
    """The mean of several fits of one estimator."""

    adapters: tuple[EstimatorAdapter, ...]
    output_count: int
    transform_name: str = IDENTITY_TRANSFORM

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        return np.mean([adapter.predict_scores(inputs, self.output_count) for adapter in self.adapters], axis=0)

    def predict_class_indices(self, inputs: EncodedBatch) -> np.ndarray | None:
        adapter = self.adapters[0]
        if len(self.adapters) > 1 or not adapter.uses_predicted_labels:
            return None
        class_indices = _predict_class_indices(adapter.estimator.value, adapter.input_adapter.build_input(inputs))
        return (
            class_indices
            if adapter.class_indices == tuple(range(self.output_count))
            else np.array(adapter.class_indices)[class_indices]
        )

    def estimate_row_microseconds(self) -> float:
        return 0.0  # the cost is unknown, and the user requested this member

    def validate_fields(self, feature_count: int) -> int:
        check_format(
            self.adapters
            and all(0 <= index < self.output_count for adapter in self.adapters for index in adapter.class_indices),
            "classes",
        )
        return self.output_count

    @classmethod
    def from_average(cls, predictors: Sequence[EstimatorPredictor]) -> EstimatorPredictor:
        transform_name = next(
            (predictor.transform_name for predictor in predictors if predictor.transform_name != IDENTITY_TRANSFORM),
            IDENTITY_TRANSFORM,
        )
        return cls(
            tuple(adapter for predictor in predictors for adapter in predictor.adapters),
            predictors[0].output_count,
            transform_name,
        )
