"""Conversion of the records of earlier format versions to the current ones."""

from typing import Any

import numpy as np

from voting_mlflow.runtime.features.categorical import CategoricalBlock, CategoryEncoder
from voting_mlflow.runtime.features.numeric import NumericBlock, PairwiseBlock
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.features.text import WordIndicatorBlock
from voting_mlflow.runtime.records import SERIALIZABLE_TYPES

# The record names of formats 1 and 2. A later format must not reuse one for another record.
_RECORD_NAMES = {
    "Background": "ShapleyBackground",
    "Categories": "CategoricalBlock",
    "Cells": "CombinationIndex",
    "Crosses": "FeatureCrossBlock",
    "Embedded": "NestedEnsemblePredictor",
    "Estimators": "EstimatorPredictor",
    "Feed": "InputAdapter",
    "FittedEstimator": "EstimatorAdapter",
    "Holidays": "HolidayBlock",
    "Intervals": "ConformalIntervals",
    "KernelMachine": "KernelPredictor",
    "KnownRows": "TrainingRowIndex",
    "Levels": "CategoryEncoder",
    "Lookups": "TargetEncodings",
    "NGrams": "NGramVocabulary",
    "Neighbours": "NeighborsPredictor",
    "Network": "NetworkPredictor",
    "Numbers": "NumericBlock",
    "Pairs": "PairwiseBlock",
    "Points": "ReferencePoints",
    "Quantities": "QuantityBlock",
    "Seasons": "SeasonalBlock",
    "SymmetricTrees": "SymmetricTreePredictor",
    "Text": "TextBlock",
    "Tokens": "WordIndicatorBlock",
    "Transform": "FeatureTransform",
    "Trees": "TreePredictor",
    "Trended": "TrendPredictor",
    "View": "FeatureTransform",
    "WordFlags": "WordIndicatorBlock",
}
_FORMAT_1_FIELD_NAMES = {"view": "transform", "views": "transforms", "lookups": "encodings", "first": "from_portfolio"}
# The field names of format 2, by current record name.
_FORMAT_2_FIELD_NAMES = {
    "ShapleyBackground": {"orders": "permutations"},
    "Candidate": {"out_of_fold": "oof_scores"},
    "CategoricalBlock": {"columns": "encoders"},
    "CombinationIndex": {"starts": "offsets"},
    "Column": {
        "kind": "column_type",
        "decimal": "decimal_separator",
        "percent": "is_percentage",
        "missing": "missing_tokens",
        "categorical": "is_pandas_categorical",
        "duration": "is_duration",
        "missing_digests": "missing_token_hashes",
    },
    "FeatureCrossBlock": {"cells": "combinations", "sizes": "log_counts", "sized": "counted_cross_count"},
    "NestedEnsemblePredictor": {"positions": "class_indices", "outputs": "output_count", "transform": "transform_name"},
    "Embeddings": {"columns": "dense_indices", "sources": "source_indices", "starts": "offsets"},
    "EstimatorPredictor": {"fits": "adapters", "outputs": "output_count", "transform": "transform_name"},
    "InputAdapter": {
        "form": "input_format",
        "fills": "fill_values",
        "categorical": "categorical_levels",
        "transform": "transform_name",
    },
    "EstimatorAdapter": {
        "feed": "input_adapter",
        "method": "method_name",
        "positions": "class_indices",
        "follows_predict": "uses_predicted_labels",
    },
    "HolidayBlock": {"slot": "time_column_index"},
    "ConformalIntervals": {"spread": "error_model", "centre": "center", "unit": "scale", "ratios": "conformity_scores"},
    "KernelPredictor": {"laplace": "is_laplacian", "transform": "transform_name"},
    "TrainingRowIndex": {
        "seen": "training_row_hashes",
        "selected_on": "oof_row_count",
        "trials": "trial_count",
        "prints": "row_hashes",
        "groups": "group_hashes",
        "latest": "max_timestamp",
    },
    "CategoryEncoder": {"slot": "column_index", "buckets": "bucket_edges"},
    "Link": {"kind": "link_type", "floor": "probability_floor", "lowest": "min_value"},
    "TargetEncodings": {"features": "feature_count", "sources": "source_indices", "starts": "offsets"},
    "Member": {"exposure": "exposure_index"},
    "NGramVocabulary": {"kind": "ngram_type", "rarities": "idf_weights"},
    "NeighborsPredictor": {
        "neighbours": "neighbor_count",
        "outputs": "output_count",
        "targets": "output_indices",
        "transform": "transform_name",
    },
    "NetworkPredictor": {"head": "output_weights", "bias": "output_bias", "transform": "transform_name"},
    "NumericBlock": {"dates": "date_indices", "kept": "selected_indices"},
    "ReferencePoints": {"norms": "squared_norms"},
    "QuantityBlock": {"slot": "column_index", "numbers": "numeric_block"},
    "Schema": {"written": "original_names", "table_names": "training_table_names"},
    "SeasonalBlock": {
        "slot": "time_column_index",
        "keys": "key_feature_indices",
        "cells": "combinations",
        "levels": "series_statistics",
    },
    "SymmetricTreePredictor": {
        "columns": "feature_indices",
        "borders": "thresholds",
        "leaves": "leaf_values",
        "transform": "transform_name",
    },
    "Target": {"positive": "positive_index", "exposure": "exposure_column"},
    "TextBlock": {
        "slot": "column_index",
        "limit": "max_character_count",
        "words": "word_vocabulary",
        "characters": "character_vocabulary",
    },
    "WordIndicatorBlock": {"slot": "column_index"},
    "TreePredictor": {
        "starts": "offsets",
        "leaves": "leaf_values",
        "targets": "output_indices",
        "transform": "transform_name",
    },
    "TrendPredictor": {
        "residual": "residual_predictor",
        "slot": "time_column_index",
        "origin": "origin_time",
        "end": "end_time",
        "transform": "transform_name",
    },
    "Trial": {
        "rounds": "round_counts",
        "rows": "row_count",
        "derived": "derived_params",
        "sampled": "sampled_params",
        "allowed_seconds": "fit_budget_seconds",
        "enlarges": "source_trial_number",
    },
}


def migrate_record(name: str, fields: dict[str, Any]) -> Any:
    """Return the current record for a stored one of any format. A field that was added later takes its default."""
    if name == "Encoder":
        return _migrate_encoder(**fields)
    name = _RECORD_NAMES.get(name, name)
    for field_names in (_FORMAT_1_FIELD_NAMES, _FORMAT_2_FIELD_NAMES.get(name, {})):
        fields = {field_names.get(key, key): value for key, value in fields.items()}
    return SERIALIZABLE_TYPES[name](**fields)


def _migrate_encoder(
    *,
    dates: np.ndarray,
    kept: np.ndarray,
    bounds: np.ndarray,
    categories: tuple[CategoryEncoder, ...],
    texts: tuple[WordIndicatorBlock, ...],
    pairs: np.ndarray,
) -> Preprocessor:
    """Return the `Preprocessor` for a format 1 `Encoder` record. The parameter names are its stored field names."""
    return Preprocessor((NumericBlock(dates, kept, bounds), CategoricalBlock(categories), *texts, PairwiseBlock(pairs)))
