"""Boosted trees and random forests as flat arrays, with three traversal algorithms.

*Sweep* is for small trees in a batch: each split is applied to all rows with SIMD instructions, which is faster than
traversing row by row.

*Interleaved traversal* is for deep trees: many (tree, row) pairs advance together, so that their memory reads overlap.

*QuickScorer* (Lucchese et al. 2015) is for a few rows. It indexes each tree's first 31 splits in breadth-first order,
which covers most boosted trees entirely. Their 32 exit nodes are the bits of one word, from left to right. A split that
sends the row right clears the bits of its left subtree, and the row exits at the lowest remaining bit. The order of the
splits is irrelevant, so they are read sequentially, without dependent loads. Interleaved traversal continues below the
exit nodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from voting_mlflow.runtime.compute import kernel
from voting_mlflow.runtime.features.transforms import BLOCK_ROW_COUNT, IDENTITY_TRANSFORM, TargetEncodings
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor, score_in_batches
from voting_mlflow.runtime.records import check_array_format, check_format, check_index_bounds, serializable

# A child is the index of a later split, or ~(leaf index). Both are relative to the start of the tree.
SPLIT_DTYPE = np.dtype([("column", "<i4"), ("rule", "<i4"), ("value", "<f4"), ("left", "<i4"), ("right", "<i4")])
MISSING_LEFT = -1  # rule: go right if x > value
MISSING_RIGHT = -2  # rule: go right if x > value or x is missing
# Any other rule is a bit set of the level codes that go left. Missing and other codes go right.
MAX_NATIVE_LEVEL_COUNT = 31

_MAX_SWEEP_SPLIT_COUNT = 128  # per tree
_MAX_QUICKSCORER_ROW_COUNT = 12
_SIMD_ROW_COUNT = 8
_MAX_INDEXED_SPLIT_COUNT = 31  # per tree
_ALL_EXITS_MASK = 0xFFFFFFFF
_DE_BRUIJN_SEQUENCE = 0x077CB531  # its product with each of the 32 single bits has distinct top five bits
_BITMASK_DTYPE = np.dtype([("tree", "<u4"), ("mask", "<u4")])
_RUN_DTYPE = np.dtype([("column", "<u4"), ("start", "<u4"), ("end", "<u4")])
_NO_START_NODES = np.empty((0, 0), dtype=np.int32)  # traversal starts at the roots


@kernel
def is_right_branch(x: np.float32, rule: np.int32, threshold: np.float32) -> bool:
    """Return whether the feature value `x` goes to the right child of a split."""
    if rule >= 0:
        code = x if (x >= 0) & (x < MAX_NATIVE_LEVEL_COUNT) else np.float32(MAX_NATIVE_LEVEL_COUNT)
        return np.int32(np.uint32(rule) >> np.uint32(np.int32(code))) & np.int32(1) == 0
    return (x > threshold) | ((rule == MISSING_RIGHT) & (x != x))


@dataclass(frozen=True)
class QuickScorerIndex:
    """The top splits of all trees, grouped by feature. It is built on first use and is not saved."""

    runs: np.ndarray  # ranges of splits with the same column and rule type, each sorted by threshold
    rules: np.ndarray
    thresholds: np.ndarray
    leaf_bitmasks: np.ndarray
    exit_nodes: np.ndarray  # (tree_count, 32): a split or ~leaf, at the `_hash_lowest_bit` of its bit

    @classmethod
    def from_splits(cls, splits: np.ndarray, offsets: np.ndarray) -> QuickScorerIndex:
        max_indexed_count = int(np.minimum(np.diff(offsets), _MAX_INDEXED_SPLIT_COUNT).sum())
        split_indices = np.empty(max_indexed_count, dtype=np.intp)
        bitmasks = np.empty(max_indexed_count, _BITMASK_DTYPE)
        exit_nodes = np.full((len(offsets) - 1, _MAX_INDEXED_SPLIT_COUNT + 1), ~0, dtype=np.int32)
        indexed_count = _build_bitmasks(
            splits,
            offsets,
            np.empty((7, _MAX_INDEXED_SPLIT_COUNT + 1), dtype=np.int64),
            split_indices,
            bitmasks,
            exit_nodes,
        )
        indexed_splits = splits.take(split_indices[:indexed_count])
        run_keys = 3 * indexed_splits["column"].astype(np.int64) - np.minimum(indexed_splits["rule"], 0)
        threshold_bits = indexed_splits["value"].view(np.int32).astype(np.int64)
        # Sort by run, then by threshold: the integers have the same order as the floats.
        order = np.argsort(
            (run_keys << 32) + np.where(threshold_bits < 0, ~(threshold_bits & 0x7FFFFFFF), threshold_bits)
        )
        indexed_splits = indexed_splits.take(order)
        run_starts = np.flatnonzero(np.diff(run_keys[order], prepend=-1))
        runs = np.empty(len(run_starts), _RUN_DTYPE)
        runs["column"] = indexed_splits["column"][run_starts]
        runs["start"] = run_starts
        runs["end"] = np.append(run_starts, indexed_count)[1:]
        return cls(
            runs, indexed_splits["rule"].copy(), indexed_splits["value"].copy(), bitmasks.take(order), exit_nodes
        )

    def find_exit_nodes(self, feature_major: np.ndarray) -> np.ndarray:
        """Return (tree_count, row_count): the split or ~leaf at which each row leaves the indexed splits."""
        row_exit_nodes = np.empty((len(self.exit_nodes), feature_major.shape[1]), dtype=np.int32)
        _write_exit_nodes(
            feature_major,
            self.runs,
            self.rules,
            self.thresholds,
            self.leaf_bitmasks,
            self.exit_nodes,
            np.empty(len(self.exit_nodes), dtype=np.uint32),
            row_exit_nodes,
        )
        return row_exit_nodes


@kernel
def _hash_lowest_bit(bits: int) -> int:
    """Return a distinct index below 32 for each position of the lowest set bit."""
    return (((bits & -bits) * _DE_BRUIJN_SEQUENCE) & _ALL_EXITS_MASK) >> 27


@kernel
def _build_bitmasks(
    splits: np.ndarray,
    offsets: np.ndarray,
    scratch: np.ndarray,
    split_indices: np.ndarray,
    bitmasks: np.ndarray,
    exit_nodes: np.ndarray,
) -> int:
    """Fill `split_indices`, `bitmasks` and `exit_nodes`, and return the number of indexed splits."""
    nodes = scratch[0]
    exit_counts = scratch[1]
    first_exits = scratch[2]
    children = scratch[3:5]
    child_indices = scratch[5:7]
    exit_counts[_MAX_INDEXED_SPLIT_COUNT] = 1  # the index after the last indexed split represents any exit node
    indexed_count = 0
    for tree in range(len(offsets) - 1):
        nodes[0] = first_exits[0] = 0
        index = 0
        split_count = min(offsets[tree + 1] - offsets[tree], 1)
        while index < split_count:
            split = splits[offsets[tree] + nodes[index]]
            children[0, index] = split.left
            children[1, index] = split.right
            for side in range(2):
                child_indices[side, index] = split_count if children[side, index] >= 0 else _MAX_INDEXED_SPLIT_COUNT
                if child_indices[side, index] < _MAX_INDEXED_SPLIT_COUNT:
                    nodes[split_count] = children[side, index]
                    split_count += 1
            index += 1
        for index in range(split_count - 1, -1, -1):
            exit_counts[index] = exit_counts[child_indices[0, index]] + exit_counts[child_indices[1, index]]
        for index in range(split_count):
            first_exit = first_exits[index]
            left_exit_count = exit_counts[child_indices[0, index]]
            for side in range(2):
                first_exits[child_indices[side, index]] = first_exit + side * left_exit_count
                if child_indices[side, index] == _MAX_INDEXED_SPLIT_COUNT:
                    exit_nodes[tree, _hash_lowest_bit(1 << first_exits[_MAX_INDEXED_SPLIT_COUNT])] = children[
                        side, index
                    ]
            split_indices[indexed_count] = offsets[tree] + nodes[index]
            bitmask = bitmasks[indexed_count]
            bitmask.tree = tree
            bitmask.mask = _ALL_EXITS_MASK ^ (((1 << left_exit_count) - 1) << first_exit)
            indexed_count += 1
    return indexed_count


@kernel
def _write_exit_nodes(
    feature_major: np.ndarray,
    runs: np.ndarray,
    rules: np.ndarray,
    thresholds: np.ndarray,
    bitmasks: np.ndarray,
    exit_nodes: np.ndarray,
    exit_masks: np.ndarray,
    row_exit_nodes: np.ndarray,
) -> None:
    for row in range(feature_major.shape[1]):
        for tree in range(len(exit_masks)):
            exit_masks[tree] = _ALL_EXITS_MASK
        for run in runs:
            x = feature_major[run.column, row]
            low = np.int64(run.start)
            high = np.int64(run.end)
            if rules[low] >= 0:
                # Level sets are unordered. Masking the sign bit removes the branch in `is_right_branch`.
                for index in range(run.start, run.end):
                    bitmask = bitmasks[index]
                    exit_masks[bitmask.tree] &= bitmask.mask | (
                        np.int32(is_right_branch(x, rules[index] & 0x7FFFFFFF, x)) - 1
                    )
                continue
            while low < high:
                middle = (low + high) >> 1
                is_right = is_right_branch(x, rules[middle], thresholds[middle])
                low = middle + 1 if is_right else low
                high = high if is_right else middle
            for index in range(run.start, np.uint32(low)):
                bitmask = bitmasks[index]
                exit_masks[bitmask.tree] &= bitmask.mask
        for tree in range(len(exit_masks)):
            row_exit_nodes[tree, row] = exit_nodes[tree, np.uintp(_hash_lowest_bit(np.int64(exit_masks[tree])))]


@serializable
@dataclass(frozen=True)
class TreePredictor(Predictor):
    """A sum of binary decision trees."""

    splits: np.ndarray
    offsets: np.ndarray  # (tree_count + 1,) offsets into `splits`; the leaves of tree t start at offsets[t] + t
    leaf_values: np.ndarray  # (leaf_count, 1 or output_count) float32
    output_indices: np.ndarray  # the first output that each tree adds to
    bias: np.ndarray  # (output_count,)
    encodings: TargetEncodings
    transform_name: str = IDENTITY_TRANSFORM

    def predict(self, inputs: EncodedBatch) -> np.ndarray:
        return score_in_batches(self._compute_scores, inputs.get_matrix(self.transform_name), BLOCK_ROW_COUNT)

    def _compute_scores(self, features: np.ndarray) -> np.ndarray:
        row_count = len(features)
        if row_count > _MAX_QUICKSCORER_ROW_COUNT and row_count % _SIMD_ROW_COUNT:
            # Pad to a multiple of the SIMD width, since the remaining rows would be processed one at a time.
            features = features.take(np.arange(row_count + -row_count % _SIMD_ROW_COUNT), axis=0, mode="clip")
        scores = np.zeros((len(features), len(self.bias)))
        lanes = np.empty((5, BLOCK_ROW_COUNT), dtype=np.int32)
        feature_major = self.encodings.build_feature_major_matrix(features)
        start_nodes = (
            self._quickscorer_index.find_exit_nodes(feature_major)
            if row_count <= _MAX_QUICKSCORER_ROW_COUNT
            else _NO_START_NODES
        )
        _add_tree_scores(
            feature_major, self.splits, self.offsets, self.leaf_values, self.output_indices, start_nodes, lanes, scores
        )
        return scores[:row_count] + self.bias

    @cached_property
    def _quickscorer_index(self) -> QuickScorerIndex:
        return QuickScorerIndex.from_splits(self.splits, self.offsets)

    def estimate_row_microseconds(self) -> float:
        split_counts = np.diff(self.offsets)
        traversal_costs = np.where(
            split_counts <= _MAX_SWEEP_SPLIT_COUNT, 0.08 * split_counts, 7 * np.log2(split_counts + 1)
        )
        return float(traversal_costs.sum() + len(split_counts) * (0.6 + 0.4 * self.leaf_values.shape[1])) / 1000

    def validate_fields(self, feature_count: int) -> int:
        check_array_format(self.bias, np.float64, (None,), "tree bias")
        check_array_format(self.output_indices, np.int32, (None,), "tree output indices")
        check_array_format(self.offsets, np.int32, (len(self.output_indices) + 1,), "tree offsets")
        check_format(self.offsets[0] == 0 and (self.offsets[1:] >= self.offsets[:-1]).all(), "tree offsets")
        check_array_format(self.splits, SPLIT_DTYPE, (int(self.offsets[-1]),), "tree splits")
        check_array_format(
            self.leaf_values, np.float32, (len(self.splits) + len(self.output_indices), None), "tree leaves"
        )
        check_format(self.leaf_values.shape[1] > 0, "tree leaves")
        check_index_bounds(self.output_indices, len(self.bias) - self.leaf_values.shape[1] + 1, "tree output indices")
        check_index_bounds(self.splits["column"], self.encodings.validate_fields(feature_count), "tree columns")
        check_format((self.splits["rule"] >= MISSING_RIGHT).all(), "tree rules")
        split_counts = np.diff(self.offsets)
        tree_sizes = np.repeat(split_counts, split_counts)
        node_indices = np.arange(len(self.splits), dtype=np.int32) - np.repeat(self.offsets[:-1], split_counts)
        for child in (self.splits["left"], self.splits["right"]):
            check_format(
                np.where(child < 0, ~child <= tree_sizes, (child > node_indices) & (child < tree_sizes)).all(),
                "tree children",
            )
        return len(self.bias)

    @classmethod
    def from_average(cls, predictors: Sequence[TreePredictor]) -> TreePredictor:
        encodings, feature_indices = TargetEncodings.merge_encodings(
            [(predictor.encodings, predictor.splits["column"]) for predictor in predictors]
        )
        splits = np.concatenate([predictor.splits for predictor in predictors])
        splits["column"] = np.concatenate(feature_indices)
        return cls(
            splits,
            np.cumsum(np.concatenate([[0], *(np.diff(predictor.offsets) for predictor in predictors)]), dtype=np.int32),
            np.concatenate([predictor.leaf_values for predictor in predictors]) / np.float32(len(predictors)),
            np.concatenate([predictor.output_indices for predictor in predictors]),
            np.mean([predictor.bias for predictor in predictors], axis=0),
            encodings,
        )


@kernel
def _sweep_tree(feature_major: np.ndarray, splits: np.ndarray, start: int, split_count: int, nodes: np.ndarray) -> None:
    """Write each row's ~leaf in one tree to `nodes`, by applying every split to all rows."""
    row_count = feature_major.shape[1]
    for row in range(row_count):
        nodes[row] = 0 if split_count else -1
    for offset in range(split_count):
        split = splits[start + offset]
        column = np.uintp(split.column)
        rule = split.rule
        threshold = split.value
        node = np.int32(offset)
        # XOR replaces a conditional assignment, because masked stores are slow on AMD processors.
        left = np.int32(split.left ^ node)
        right = np.int32(split.right ^ node)
        if rule == MISSING_LEFT:
            for row in range(row_count):
                nodes[row] ^= (right if feature_major[column, row] > threshold else left) & -np.int32(
                    nodes[row] == node
                )
        elif rule == MISSING_RIGHT:
            for row in range(row_count):
                nodes[row] ^= (left if feature_major[column, row] <= threshold else right) & -np.int32(
                    nodes[row] == node
                )
        else:
            for row in range(row_count):
                nodes[row] ^= (
                    right if is_right_branch(feature_major[column, row], rule, threshold) else left
                ) & -np.int32(nodes[row] == node)


@kernel
def _traverse_trees(
    feature_major: np.ndarray,
    splits: np.ndarray,
    offsets: np.ndarray,
    start_nodes: np.ndarray,
    first_tree: int,
    end_tree: int,
    lanes: np.ndarray,
) -> None:
    """Write the ~leaf of each (tree, row) pair to `lanes[0]`, advancing all pairs by one level per iteration."""
    nodes = lanes[0]
    lane_start = lanes[1]
    lane_row = lanes[2]
    active_lanes = lanes[3]
    children = lanes[4]
    lane = active_count = 0
    for tree in range(first_tree, end_tree):
        root = 0 if offsets[tree + 1] > offsets[tree] else ~0
        for row in range(feature_major.shape[1]):
            node = start_nodes[tree, row] if len(start_nodes) else root
            nodes[lane] = node
            lane_start[lane] = offsets[tree]
            lane_row[lane] = row
            active_lanes[active_count] = lane
            active_count += node >= 0
            lane += 1
    while active_count:
        for position in range(active_count):
            index = np.uintp(active_lanes[position])
            split = splits[np.uintp(lane_start[index] + nodes[index])]
            is_right = is_right_branch(
                feature_major[np.uintp(split.column), np.uintp(lane_row[index])], split.rule, split.value
            )
            # A table lookup, because the compiler turns a conditional expression into an unpredictable branch.
            children[0] = split.left
            children[1] = split.right
            nodes[index] = children[np.uintp(is_right)]
        # A separate loop, so that the iterations above have no data dependency on each other.
        next_active_count = 0
        for position in range(active_count):
            index = np.uintp(active_lanes[position])
            active_lanes[np.uintp(next_active_count)] = index
            next_active_count += nodes[index] >= 0
        active_count = next_active_count


@kernel
def _add_tree_scores(
    feature_major: np.ndarray,
    splits: np.ndarray,
    offsets: np.ndarray,
    leaf_values: np.ndarray,
    output_indices: np.ndarray,
    start_nodes: np.ndarray,
    lanes: np.ndarray,
    scores: np.ndarray,
) -> None:
    row_count = feature_major.shape[1]
    leaf_size = leaf_values.shape[1]
    nodes = lanes[0]
    first_tree: Any = np.int64(0)  # with a literal, Numba would compile `_traverse_trees` twice
    while row_count and first_tree < len(output_indices):
        split_count = offsets[first_tree + 1] - offsets[first_tree]
        if not len(start_nodes) and split_count <= _MAX_SWEEP_SPLIT_COUNT:
            end_tree = first_tree + 1
            _sweep_tree(feature_major, splits, offsets[first_tree], split_count, nodes)
        else:
            end_tree = min(first_tree + lanes.shape[1] // row_count, len(output_indices))
            _traverse_trees(feature_major, splits, offsets, start_nodes, first_tree, end_tree, lanes)
        for tree in range(first_tree, end_tree):
            lane = (tree - first_tree) * row_count
            leaf_offset = offsets[tree] + tree
            output_index = np.uintp(output_indices[tree])
            if leaf_size == 1:
                for row in range(row_count):
                    scores[row, output_index] += leaf_values[np.uintp(leaf_offset + ~nodes[np.uintp(lane + row)]), 0]
            else:
                for row in range(row_count):
                    leaf = np.uintp(leaf_offset + ~nodes[np.uintp(lane + row)])
                    for output in range(leaf_size):
                        scores[row, output_index + np.uintp(output)] += leaf_values[leaf, output]
        first_tree = end_tree
