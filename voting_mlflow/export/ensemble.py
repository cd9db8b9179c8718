"""The links, the vote, and the complete graph of an ensemble."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from voting_mlflow.errors import format_values, quote_value
from voting_mlflow.export.columns import (
    convert_column,
    describe_column_type,
    get_input_names,
    get_input_zone,
    has_string_input,
    mask_missing_values,
)
from voting_mlflow.export.features import convert_encoder, convert_transform
from voting_mlflow.export.graph import GraphBuilder, Tensor, add_in_order, concatenate
from voting_mlflow.export.inputs import SymbolicRows, UnsupportedModelError
from voting_mlflow.export.predictors import MemberInputs, convert_predictor
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Ensemble, NestedEnsemblePredictor
from voting_mlflow.runtime.features.transforms import IDENTITY_TRANSFORM
from voting_mlflow.runtime.voting import Link, Vote

# The constants of `runtime.voting`.
_MAX_EXPONENT = 80.0
_MIN_PROBABILITY = 1e-7
_TIE_MARGIN = 1e-12


def build_onnx_model(ensemble: Ensemble, model_uri: str) -> onnx.ModelProto:
    """Return the graph from raw columns to `prediction` and, for a classifier, `proba`."""
    graph = GraphBuilder()
    input_names = get_input_names(ensemble.schema)
    columns = {}
    for column in ensemble.schema.columns:
        values = graph.add_input(input_names[column.name], object if has_string_input(column) else np.float64)
        columns[column.name] = convert_column(column, values)
    votes = _convert_members(ensemble, columns)
    blend = _blend_votes(ensemble.vote, votes, ensemble.target.output_count)
    if ensemble.classes:
        labels = _select_classes(ensemble.vote, votes, blend).index_into(ensemble.target.labels)
        model = graph.build_model(
            {"prediction": (labels, ["row_count"]), "proba": (blend, ["row_count", len(ensemble.classes)])}
        )
    else:
        model = graph.build_model({"prediction": (blend.take(0), ["row_count"])})
    column_types = {input_names[column.name]: describe_column_type(column) for column in ensemble.schema.columns}
    metadata = {
        "model_uri": model_uri,
        "classes": json.dumps(ensemble.target.labels.tolist() if ensemble.classes else []),
        "column_types": json.dumps(column_types),
    }
    onnx.helper.set_model_props(model, metadata)
    return model


def _convert_members(ensemble: Ensemble, columns: Mapping[str, Tensor]) -> list[Tensor]:
    """Return each member's probabilities or values, (row_count, output_count) float64."""
    if ensemble.preprocessor is not None:
        raise UnsupportedModelError(
            f"the preprocessor {ensemble.preprocessor.name}, which is Python code",
            "Apply it to the table first, and train again without `preprocessor`.",
        )
    rows = SymbolicRows(ensemble.schema, columns, ensemble.encoder.category_encoders)
    features = convert_encoder(ensemble.encoder, rows)
    matrices = {name: convert_transform(transform, features) for name, transform in ensemble.transforms.items()}
    matrices[IDENTITY_TRANSFORM] = features
    widths = {name: len(transform.steps) for name, transform in ensemble.transforms.items()}
    votes = []
    for member in ensemble.members:
        scores = convert_predictor(member.predictor, MemberInputs(member.name, rows, features, matrices))
        score_count = member.predictor.validate_fields(
            widths.get(member.predictor.transform_name, ensemble.encoder.feature_count)
        )
        vote = convert_link(member.link, scores, score_count)
        if member.exposure_index is not None:
            exposures = rows.get_numbers(member.exposure_index)
            vote *= exposures.where(exposures.is_finite() & (exposures >= 0), np.nan)  # a graph cannot raise
        votes.append(vote)
    return votes


@convert_predictor.register
def _convert_nested_ensemble(predictor: NestedEnsemblePredictor, inputs: MemberInputs) -> Tensor:
    inner = predictor.ensemble

    def get_representation(column: Column) -> tuple[object, ...]:
        return column.name, column.column_type, get_input_zone(column), column.tokens, column.token_values

    outer_representations = set(map(get_representation, inputs.rows.schema.columns))
    conflicts = [
        column.name for column in inner.schema.columns if get_representation(column) not in outer_representations
    ]
    if conflicts:
        raise UnsupportedModelError(
            f"the member {quote_value(inputs.member_name)}, which reads {format_values(conflicts)} with another type, "
            "time zone or set of tokens",
            "Assemble again without it in `members`, or train all members on the same table.",
        )
    columns = {
        column.name: mask_missing_values(column, inputs.rows.columns[column.name]) for column in inner.schema.columns
    }
    blend = _blend_votes(inner.vote, _convert_members(inner, columns), inner.target.output_count)
    return blend @ np.eye(predictor.output_count)[predictor.class_indices]


def convert_link(link: Link, scores: Tensor, score_count: int) -> Tensor:
    """Return the equivalent of `link.transform_scores` for `scores` with `score_count` columns."""
    if link.link_type == "probabilities":
        return scores
    if link.link_type == "shares":
        fractions = concatenate([scores * -1 + 1, scores]) if score_count == 1 else scores
        scores = (fractions.maximum(0) + link.probability_floor).apply("Log")
    elif link.link_type == "logits" and score_count == 1:
        scores *= [-0.5, 0.5]
    values = scores * link.scale + link.bias
    match link.link_type:
        case "logits" | "shares":
            return values.apply("Softmax")
        case "plain":
            return values.maximum(link.min_value)
        case "sqrt":
            return values.maximum(0).apply("Pow", 2).minimum(link.max_value).maximum(link.min_value)
        case "log":
            return values.minimum(_MAX_EXPONENT).apply("Exp").minimum(link.max_value).maximum(link.min_value)
        case "log1p":
            return (values.minimum(_MAX_EXPONENT).apply("Exp") - 1).minimum(link.max_value).maximum(link.min_value)
    raise NotImplementedError(f"No ONNX converter exists for the link {link.link_type!r}.")


def _compute_weighted_mean(vote: Vote, votes: Sequence[Tensor]) -> Tensor:
    return add_in_order([values * weight for values, weight in zip(votes, vote.weights, strict=True)])


def _compute_log(probabilities: Tensor) -> Tensor:
    return probabilities.maximum(_MIN_PROBABILITY).apply("Log")


def _blend_votes(vote: Vote, votes: Sequence[Tensor], output_count: int) -> Tensor:
    """Return the equivalent of `vote.combine_scores`."""
    if vote.rule == "hard":
        return _compute_weighted_mean(vote, [values.argmax().index_into(np.eye(output_count)) for values in votes])
    blend = _compute_weighted_mean(vote, votes)
    if vote.bias is not None and output_count > 1:
        is_stacked = vote.rule == "stacked"
        logits = _compute_weighted_mean(vote, list(map(_compute_log, votes))) if is_stacked else _compute_log(blend)
        return (logits * vote.scale + vote.bias).apply("Softmax")
    if vote.bias is not None:
        blend = blend * vote.scale + vote.bias
    return blend if vote.bounds is None else blend.clip(*vote.bounds).where(~blend.is_nan(), np.nan)


def _select_classes(vote: Vote, votes: Sequence[Tensor], blend: Tensor) -> Tensor:
    """Return each row's class index, as `vote.select_classes` does."""
    if vote.ties == "random":
        raise UnsupportedModelError("random tie-breaking", "Train again with `ties` set to `probability` or `first`.")

    def mask_top_classes(support: Tensor) -> Tensor:
        return support >= support.max(keepdims=True) - _TIE_MARGIN

    is_top_class = mask_top_classes(blend if vote.cutoffs is None else blend / vote.cutoffs)
    if vote.ties == "probability":
        votes_by_weight = [votes[index] for index in np.argsort(-vote.weights, kind="stable")]
        for preference in (_compute_weighted_mean(vote, votes), *votes_by_weight):
            is_top_class = mask_top_classes(preference.where(is_top_class, -1))
    return is_top_class.cast(np.int32).argmax()
