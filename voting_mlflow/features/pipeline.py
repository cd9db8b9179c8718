"""Fitting of the preprocessor, block by block, and naming of the resulting features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.privacy import PrivacyPolicy
from voting_mlflow.features.background import build_input_example
from voting_mlflow.features.base import BlockFitContext, BlockFitter, CrossFitPlan, FittedBlock, FoldIndices
from voting_mlflow.features.categorical import fit_categorical_block, fit_cross_block
from voting_mlflow.features.numeric import fit_numeric_block, fit_pairwise_block, fit_quantity_blocks
from voting_mlflow.features.temporal import fit_holiday_block, fit_seasonal_block
from voting_mlflow.features.text import fit_text_blocks
from voting_mlflow.features.transforms import MONOTONE_PREFIX, fit_transforms
from voting_mlflow.resources import check_available_memory
from voting_mlflow.runtime.features.categorical import CategoricalBlock
from voting_mlflow.runtime.features.numeric import CALENDAR_PARTS, NumericBlock, PairwiseBlock
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.features.transforms import EQUALS, IS_MISSING, RAMP, FeatureTransform
from voting_mlflow.runtime.schema import Schema, deduplicate_names

# In feature order. Pairs must be last, since only some members read them.
BLOCK_FITTERS: tuple[BlockFitter, ...] = (
    fit_numeric_block,
    fit_categorical_block,
    fit_quantity_blocks,
    fit_text_blocks,
    fit_cross_block,
    fit_seasonal_block,
    fit_holiday_block,
    fit_pairwise_block,
)


@dataclass(frozen=True)
class PreprocessingResult:
    """The fitted preprocessor and transforms, with the features of the training rows."""

    preprocessor: Preprocessor
    transforms: dict[str, FeatureTransform]
    example: dict[str, Any]
    features: np.ndarray  # (row_count, feature_count) for a fit on all rows; supervised ones are cross-fitted
    level_counts: tuple[tuple[int, int], ...]  # (feature index, level count) of each categorical feature
    pair_count: int  # the number of trailing features that are pairwise
    monotone: dict[int, int]  # feature index to the sign of its constraint
    feature_names: tuple[str, ...]
    fold_features: dict[int, np.ndarray]  # first feature index to (fold_count, row_count, n) per-fold values

    def get_fold_features(self, fold: int) -> np.ndarray:
        """Return the features of all rows, computed without the targets of the validation rows of `fold`."""
        features = self.features.copy() if self.fold_features else self.features
        for start, values in self.fold_features.items():
            features[:, start : start + values.shape[2]] = values[fold]
        return features

    def get_column_names(self, transform_name: str) -> list[str]:
        """Return a unique name for each column of a transform. A numeric column keeps its input name."""
        levels = {
            index: encoder.levels
            for (index, _), encoder in zip(self.level_counts, self.preprocessor.category_encoders, strict=True)
        }
        steps = self.transforms[transform_name].steps
        suffixes = [
            _get_name_suffix(step["operation"], step["shift"], levels.get(step["source"], ())) for step in steps
        ]
        # Input column names come first, so that a name collision renames the derived column.
        order = sorted(range(len(suffixes)), key=lambda index: bool(suffixes[index]))
        names = deduplicate_names(self.feature_names[steps["source"][index]] + suffixes[index] for index in order)
        return [name for _, name in sorted(zip(order, names, strict=True))]


def fit_preprocessor(
    data: Dataset,
    folds: FoldIndices,
    *,
    store_rows: bool,
    monotone: Mapping[str, int],
    seed: int,
    budget_seconds: float,
    thread_count: int = 1,
) -> PreprocessingResult:
    """Fit all feature blocks and transforms to `data`.

    `folds` are (train, validation) row indices. `monotone` maps column names to constraint signs. `budget_seconds` is
    the time budget of the entire run, and determines the size of the expensive blocks.
    """
    context = BlockFitContext(
        data=data,
        cross_fitting=CrossFitPlan(data, folds, seed),
        privacy=PrivacyPolicy(store_rows),
        monotone=monotone,
        seed=seed,
        run_budget_seconds=budget_seconds,
        thread_count=thread_count,
        preprocessor=Preprocessor(()),
        features=np.empty((len(data), 0), dtype=np.float32),
    )
    fold_features = {}
    for fit_blocks in BLOCK_FITTERS:
        for fitted_block in fit_blocks(context):
            if fitted_block.fold_features is not None:
                fold_features[context.preprocessor.feature_count] = fitted_block.fold_features
            context = _append_block(context, fitted_block)
    return _build_result(context, fold_features)


def _append_block(context: BlockFitContext, fitted_block: FittedBlock) -> BlockFitContext:
    row_count, start = context.features.shape
    feature_count = start + fitted_block.block.feature_count
    check_available_memory(
        16.0 * row_count * feature_count, f"Training on {row_count:,} rows of {feature_count:,} features"
    )
    features = np.empty((row_count, feature_count), dtype=np.float32)
    features[:, :start] = context.features
    if fitted_block.features is None:
        fitted_block.block.write_features(context.data.rows, features, start)
    else:
        features[:, start:] = fitted_block.features
    return replace(
        context, preprocessor=Preprocessor((*context.preprocessor.blocks, fitted_block.block)), features=features
    )


def _build_result(context: BlockFitContext, fold_features: dict[int, np.ndarray]) -> PreprocessingResult:
    data = context.data
    preprocessor = context.preprocessor
    code_counts = [encoder.code_count for encoder in preprocessor.category_encoders]
    level_counts = dict(zip(preprocessor.get_feature_indices(CategoricalBlock.name), code_counts, strict=True))
    pair_indices = preprocessor.get_feature_indices(PairwiseBlock.name)
    sources = preprocessor.sources(data.schema)
    signs = {index: context.monotone[names[0]] for index, names in enumerate(sources) if names[0] in context.monotone}
    transforms = fit_transforms(
        context.features, level_counts=level_counts, pair_indices=pair_indices, excluded_indices=signs
    )
    if signs:
        complete_transforms = fit_transforms(
            context.features, level_counts=level_counts, pair_indices=pair_indices, excluded_indices=()
        )
        transforms |= {MONOTONE_PREFIX + name: transform for name, transform in complete_transforms.items()}
    return PreprocessingResult(
        preprocessor=preprocessor,
        transforms=transforms,
        example=build_input_example(data.schema, data.rows, min_group_size=context.privacy.min_group_size),
        features=context.features,
        level_counts=tuple(level_counts.items()),
        pair_count=len(pair_indices),
        monotone=signs,
        feature_names=build_feature_names(preprocessor, data.schema),
        fold_features=fold_features,
    )


def build_feature_names(preprocessor: Preprocessor, schema: Schema) -> tuple[str, ...]:
    """Return a name for each feature: its source columns, and a suffix if it is derived."""
    sources = preprocessor.sources(schema)
    names = []
    for block, start in preprocessor.block_offsets:
        for index in range(block.feature_count):
            if isinstance(block, NumericBlock):
                part_index = block.selected_indices[index] - len(schema.numeric_columns)
                suffix = [CALENDAR_PARTS[part_index % len(CALENDAR_PARTS)]] if part_index >= 0 else []
            else:
                suffix = [] if isinstance(block, CategoricalBlock) else [block.name, str(index)]
            names.append("_".join([*sources[start + index], *suffix]))
    return tuple(names)


def _get_name_suffix(operation: int, shift: float, levels: Sequence[str | None]) -> str:
    if operation == EQUALS:
        return f"_{levels[int(shift)] or 'missing'}" if shift < len(levels) else "_rare"
    return {IS_MISSING: "_missing", RAMP: "_ramp"}.get(operation, "")
