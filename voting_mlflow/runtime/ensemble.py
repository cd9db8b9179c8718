"""The fitted ensemble, which computes every output from raw input rows."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.errors import InputError, build_unknown_name_error, format_values, quote_value
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.compute import count_usable_cores
from voting_mlflow.runtime.custom_preprocessor import CustomPreprocessor
from voting_mlflow.runtime.explanations import (
    ShapleyBackground,
    build_contributions_frame,
    build_reasons_frame,
    validate_reason_count,
)
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.features.transforms import BLOCK_ROW_COUNT, IDENTITY_TRANSFORM, FeatureTransform
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.quantiles import DEFAULT_QUANTILES, format_quantile_name, normalize_quantile_levels
from voting_mlflow.runtime.records import check_array_format, check_format, serializable
from voting_mlflow.runtime.schema import ParsedRows, Schema
from voting_mlflow.runtime.voting import ConformalIntervals, Member, Vote, compute_vote_fractions
from voting_mlflow.runtime.wide_explanations import ShapleyExplainer

ENSEMBLE_NAME = "ensemble"  # reserved: labels the ensemble in tables of members
EXPLANATION_OUTPUTS = ("contributions", "reasons")
REGRESSION_OUTPUTS = ("interval", "quantiles")
OUTPUTS = ("prediction", "proba", "members", "details", *REGRESSION_OUTPUTS, *EXPLANATION_OUTPUTS)
DEFAULT_COVERAGE = 0.9
DEFAULT_REASON_COUNT = 3
_CHUNK_ROW_COUNT = 2 * BLOCK_ROW_COUNT


@serializable
@dataclass(frozen=True)
class Target:
    """The target column, its classes, and the metric and constraints with which it is modeled."""

    column: Column
    classes: tuple[Any, ...]  # the user's labels, sorted; empty for a regression
    metric: str
    positive_index: int = 1  # the class for which binary f1 and average_precision are computed
    quantile: float = 0.5  # of the pinball metric
    exposure_column: str | None = None  # the numeric column that a predicted rate is multiplied by
    monotone: dict[str, int] = field(default_factory=dict)  # the monotonic constraint of each column, 1 or -1

    @property
    def task(self) -> str:
        """ "regression", "binary" or "multiclass"."""
        return {0: "regression", 2: "binary"}.get(len(self.classes), "multiclass")

    @property
    def output_count(self) -> int:
        """The number of score columns: the class count, or 1 for a regression."""
        return len(self.classes) or 1

    @cached_property
    def labels(self) -> np.ndarray:
        """`classes` as an array, for converting class indices to labels."""
        return np.array(self.classes, dtype=object if isinstance(self.classes[0], str) else None)


@serializable
@dataclass(frozen=True, repr=False)
class Ensemble:
    """A fitted voting ensemble. It is immutable, so prediction is thread-safe."""

    schema: Schema
    encoder: Preprocessor
    transforms: dict[str, FeatureTransform]
    target: Target
    members: tuple[Member, ...]
    vote: Vote
    example: dict[str, Any]  # a typical value of each column
    intervals: ConformalIntervals | None = None
    background: ShapleyBackground | None = None  # format 1 has none
    stores_rows: bool = True  # whether it may contain training rows or rare values, as in format 1
    preprocessor: CustomPreprocessor | None = None  # the user's transformer, whose output `encoder` reads

    def __repr__(self) -> str:
        return (
            f"<Ensemble for {quote_value(self.target.column.name)} ({self.target.task}) "
            f"from {len(self.schema.columns)} columns: a {self.vote.rule} vote of {format_values(self.weights)}>"
        )

    @property
    def weights(self) -> dict[str, float]:
        """Each member's weight, by name."""
        return {member.name: float(weight) for member, weight in zip(self.members, self.vote.weights, strict=True)}

    @property
    def classes(self) -> tuple[Any, ...]:
        """The sorted class labels, which are empty for a regression."""
        return self.target.classes

    @property
    def encoder_schema(self) -> Schema:
        """The columns that `encoder` and the members read: the input columns, or the output of `preprocessor`."""
        return self.schema if self.preprocessor is None else self.preprocessor.output_schema

    def predict(
        self,
        data: Any,
        output: str = "prediction",
        coverage: float = DEFAULT_COVERAGE,
        top: int = DEFAULT_REASON_COUNT,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
    ) -> Any:
        """Predict the requested output for each row.

        Parameters
        ----------
        data : table, records or array
            The rows, matched to the model's columns by name if they have names.
        output : str, default "prediction"
            "prediction", "proba", "members", "details", "interval", "quantiles", "contributions" or "reasons".
        coverage : float, default 0.9
            The fraction of true values that an "interval" should contain.
        top : int, default 3
            The number of "reasons" per row.
        quantiles : sequence of float, default (0.1, 0.5, 0.9)
            The levels of the "quantiles". Each gets a column such as `q0.1`, in ascending order.

        Returns
        -------
        ndarray or DataFrame
            An array of labels or numbers for "prediction". Otherwise a DataFrame, with the index of `data`.
        """
        result = self.predict_rows(self.schema.parse_rows(data), output, coverage, top, quantiles)
        if (
            isinstance(result, pd.DataFrame)
            and (index := _get_pandas_index(data)) is not None
            and len(index) == len(result)
        ):
            result.index = index
        return result

    def predict_proba(self, data: Any) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        data : table, records or array
            The rows, as for `predict`.

        Returns
        -------
        ndarray of shape (row_count, class_count)
            The probabilities in the order of `classes`. For a hard vote, each class's fraction of the weight.
        """
        self.validate_output("proba")
        return self.predict_scores(self.schema.parse_rows(data))

    def predict_class_indices(self, data: Any) -> np.ndarray:
        """Return each row's predicted class as an index into `classes`, shape (row_count,)."""
        return self._compute_predictions(self.encode_rows(self.schema.parse_rows(data)))

    def validate_output(self, output: str) -> None:
        """Raise `InputError` if `output` is unknown, or this model does not support it."""
        if output not in OUTPUTS:
            raise build_unknown_name_error("output", output, OUTPUTS)
        if output == "proba" and not self.classes:
            raise InputError("output='proba' requires a classifier. For a regression, use output='interval'.")
        if output in REGRESSION_OUTPUTS and self.intervals is None:
            raise InputError(f"output={output!r} requires a regression ensemble. For a classifier, use output='proba'.")
        if output == "quantiles" and self.intervals is not None and self.intervals.signed_scores is None:
            raise InputError(
                "output='quantiles' requires signed residuals, but this model was saved by a previous release, which "
                "stored only their absolute values. Use output='interval', or retrain the model."
            )
        if output in EXPLANATION_OUTPUTS:
            self.require_background()

    def require_background(self) -> ShapleyBackground:
        """Return `background`, or raise `InputError` if the model was saved without one."""
        if self.background is None:
            raise InputError(
                "Cannot explain this model's predictions: it was saved by a previous release, without background "
                "rows. Train it again, or assemble a new version from it."
            )
        return self.background

    def predict_rows(
        self,
        rows: ParsedRows,
        output: str,
        coverage: float = DEFAULT_COVERAGE,
        top: int = DEFAULT_REASON_COUNT,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
    ) -> Any:
        """Return the result of `predict` for rows that are already parsed."""
        self.validate_output(output)
        if output in EXPLANATION_OUTPUTS:
            return self._explain_rows(rows, output, top)
        inputs = self.encode_rows(rows)
        if output == "prediction" and self.classes:
            return self.target.labels[self._compute_predictions(inputs)]
        member_scores = self.predict_members(inputs)
        if output == "members":
            member_predictions = (
                self.target.labels[self.vote.predict_member_classes(member_scores)]
                if self.classes
                else self.vote.clip_to_bounds(member_scores[:, :, 0])
            )
            return pd.DataFrame(member_predictions.T, columns=[member.name for member in self.members])
        if output == "proba":
            return pd.DataFrame(self.vote.combine_scores(member_scores), columns=[str(label) for label in self.classes])
        scores, raw_predictions = self.vote.aggregate_votes(member_scores, inputs.features)
        prediction = self.target.labels[raw_predictions] if self.classes else raw_predictions
        if output == "prediction":
            return prediction
        if output == "interval" and self.intervals is not None:
            half_widths = self.intervals.compute_half_widths(inputs, prediction, coverage)
            lower = self.vote.clip_to_bounds(prediction - half_widths)
            upper = self.vote.clip_to_bounds(prediction + half_widths)
            return pd.DataFrame({"prediction": prediction, "lower": lower, "upper": upper})
        if output == "quantiles" and self.intervals is not None:
            levels = normalize_quantile_levels(quantiles)
            values = self.vote.clip_to_bounds(self.intervals.compute_quantiles(inputs, prediction, levels))
            return pd.DataFrame(values, columns=[format_quantile_name(level) for level in levels])
        return pd.DataFrame(
            {
                "prediction": prediction,
                **self._build_consensus_columns(member_scores, scores, raw_predictions),
                "unseen": self._list_unseen_columns(inputs.rows),
            }
        )

    def predict_scores(self, rows: ParsedRows) -> np.ndarray:
        """Return probabilities, vote fractions or regression values, shape (row_count, output_count)."""
        return self.vote.combine_scores(self.predict_members(self.encode_rows(rows)))

    def encode_rows(self, rows: ParsedRows) -> EncodedBatch:
        """Return `rows` with their encoded features, as members receive them."""
        if self.preprocessor is not None:
            rows = self.preprocessor.transform_rows(self.schema, rows)
        return EncodedBatch(self.encoder_schema, rows, self.encoder.transform(rows), self.transforms)

    def predict_members(self, inputs: EncodedBatch) -> np.ndarray:
        """Return the members' probabilities or values, shape (member_count, row_count, output_count)."""
        row_count = len(inputs.rows)
        member_scores = np.empty((len(self.members), row_count, self.target.output_count))

        def store_scores(member_indices: Sequence[int], row_slice: slice, batch: EncodedBatch) -> None:
            for index in member_indices:
                member_scores[index, row_slice] = self.members[index].predict(batch)

        def predict_chunk(start: int) -> None:
            row_slice = slice(start, start + _CHUNK_ROW_COUNT)
            store_scores(native_indices, row_slice, inputs.take(row_slice))

        all_indices = range(len(self.members))
        if row_count > _CHUNK_ROW_COUNT:
            # Other libraries' models are multithreaded and have a high per-call overhead, so they are not chunked.
            native_indices = [
                index
                for index in all_indices
                if not isinstance(self.members[index].predictor, EstimatorPredictor | NestedEnsemblePredictor)
            ]
            with ThreadPoolExecutor(count_usable_cores()) as threads:
                list(threads.map(predict_chunk, range(0, row_count, _CHUNK_ROW_COUNT)))
            store_scores([index for index in all_indices if index not in native_indices], slice(None), inputs)
        elif row_count:
            store_scores(all_indices, slice(None), inputs)
        return member_scores

    def with_members(self, members: Sequence[Member], vote: Vote) -> Ensemble:
        """Return a copy with `members` and `vote`, without intervals or the transforms that no member uses."""
        used_names = {member.predictor.transform_name for member in members}
        transforms = {name: transform for name, transform in self.transforms.items() if name in used_names}
        return replace(self, members=tuple(members), vote=vote, transforms=transforms, intervals=None)

    def validate_fields(self) -> None:
        """Raise `ModelFormatError` if any array of the ensemble has an invalid type, shape or index."""
        self.encoder.validate_fields(
            len(self.encoder_schema.numeric_columns), len(self.encoder_schema.categorical_columns)
        )
        for transform in self.transforms.values():
            transform.validate_fields(self.encoder.feature_count)
        feature_counts = {name: len(transform.steps) for name, transform in self.transforms.items()} | {
            IDENTITY_TRANSFORM: self.encoder.feature_count
        }
        for member in self.members:
            check_format(member.predictor.transform_name in feature_counts, "a member's transform is missing")
            member.validate_fields(feature_counts[member.predictor.transform_name], self.target.output_count)
        self.vote.validate_fields(len(self.members), self.target.output_count)
        if self.intervals is not None:
            check_format(self.intervals.error_model.transform_name == IDENTITY_TRANSFORM, "interval transform")
            self.intervals.validate_fields(self.encoder.feature_count)
        if self.background is not None:
            self.background.validate_fields(self.schema)

    def warm_up(self) -> None:
        """Compile or load every kernel, so that the first request does not have to."""
        self.predict(self.example, "prediction" if self.intervals is None else "interval")

    def _compute_predictions(self, inputs: EncodedBatch) -> np.ndarray:
        """Return each row's class index or regression value.

        A hard vote of custom estimators computes their probabilities only for tied rows.
        """
        if self.vote.rule == "hard" and len(inputs.rows):
            member_classes = list(
                takewhile(
                    lambda class_indices: class_indices is not None,
                    (member.predict_class_indices(inputs) for member in self.members),
                )
            )
            if len(member_classes) == len(self.members):
                fractions = compute_vote_fractions(member_classes, self.vote.weights, self.target.output_count)
                return self.vote.select_classes(
                    fractions, lambda tied_indices: self.predict_members(inputs.take(tied_indices)), inputs.features
                )
        return self.vote.aggregate_votes(self.predict_members(inputs), inputs.features)[1]

    @cached_property
    def _explainer(self) -> ShapleyExplainer:
        return ShapleyExplainer(self.predict_scores, self.require_background())

    def _explain_rows(self, rows: ParsedRows, output: str, top: int) -> pd.DataFrame:
        """Explain the regression value, or the probability of the positive (binary) or predicted (multiclass) class."""
        validate_reason_count(top)
        raw_predictions = self._compute_predictions(self.encode_rows(rows))
        default_index = self.target.positive_index if self.classes else 0
        output_indices = raw_predictions if self.target.output_count > 2 else np.full(len(rows), default_index)
        values = self._explainer.compute_values(rows, output_indices)
        if output == "contributions":
            return build_contributions_frame(self.schema, values)
        prediction = self.target.labels[raw_predictions] if self.classes else raw_predictions
        return build_reasons_frame(self.schema, rows, values, prediction=prediction, target=self.target, top=top)

    def _build_consensus_columns(
        self, member_scores: np.ndarray, scores: np.ndarray, raw_predictions: np.ndarray
    ) -> dict[str, np.ndarray]:
        prefix = "share" if self.vote.rule == "hard" else "proba"
        columns = {f"{prefix}_{label}": scores[:, class_index] for class_index, label in enumerate(self.classes)}
        return columns | dict([compute_consensus(self.vote, member_scores, raw_predictions)])

    def _list_unseen_columns(self, rows: ParsedRows) -> pd.Series:
        """Return, for each row, the comma-separated names of the columns whose level is unknown to the model."""
        column_names = [""] * len(rows)
        if self.encoder.category_encoders:
            for row, encoder_index in np.argwhere(np.isnan(self.encoder.encode_categories(rows))).tolist():
                column_index = self.encoder.category_encoders[encoder_index].column_index
                if rows.levels[column_index][rows.codes[row, column_index]] is not None:
                    column_names[row] += (", " if column_names[row] else "") + self.encoder_schema.categorical_columns[
                        column_index
                    ].name
        return pd.Series(column_names, dtype=object)


def compute_consensus(vote: Vote, member_scores: np.ndarray, raw_predictions: np.ndarray) -> tuple[str, np.ndarray]:
    """Return the name and per-row values of the measure of consensus.

    "agreement" is the weight of the members that predict the ensemble's class. "spread" is the weighted root mean
    square distance of the members from its value.
    """
    if member_scores.shape[2] == 1:
        return "spread", np.sqrt(vote.weights @ np.square(member_scores[:, :, 0] - raw_predictions))
    return "agreement", np.minimum(vote.weights @ (vote.predict_member_classes(member_scores) == raw_predictions), 1.0)


def _get_pandas_index(data: Any) -> pd.Index | None:
    """Return the pandas index of a DataFrame, of one row as a Series, or of a mapping of Series."""
    if isinstance(data, pd.DataFrame):
        return data.index
    if isinstance(data, pd.Series):
        return None if data.name is None else pd.Index([data.name])
    if isinstance(data, Mapping) and any(isinstance(values, pd.Series) for values in data.values()):
        return pd.DataFrame(data).index
    return None


@serializable
@dataclass(frozen=True)
class NestedEnsemblePredictor(Predictor):
    """A saved ensemble used as a member of another. It parses the input with its own schema."""

    ensemble: Ensemble
    class_indices: np.ndarray  # the outer ensemble's output index for each of its outputs
    output_count: int
    transform_name: str = IDENTITY_TRANSFORM

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        nested = self.ensemble
        has_same_columns = nested.schema.columns == inputs.schema.columns
        rows = (
            inputs.rows if has_same_columns else nested.schema.parse_rows(inputs.schema.to_frame(inputs.compact_rows))
        )
        scores = np.zeros((len(rows), self.output_count))
        scores[:, self.class_indices] = nested.predict_scores(rows)
        return scores

    def estimate_row_microseconds(self) -> float:
        return sum(member.predictor.estimate_row_microseconds() for member in self.ensemble.members)

    def validate_fields(self, feature_count: int) -> int:
        self.ensemble.validate_fields()
        check_array_format(
            self.class_indices, np.int32, (self.ensemble.target.output_count,), "nested ensemble classes"
        )
        check_format(set(self.class_indices.tolist()) <= set(range(self.output_count)), "nested ensemble classes")
        return self.output_count
