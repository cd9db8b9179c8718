"""Build a `Dataset`: parsed features with their target, weights, groups and timestamps."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.schema_inference import (
    ParsedColumn,
    build_parsing_notes,
    build_schema_and_rows,
    infer_parse_options,
    parse_column,
    parse_features,
)
from voting_mlflow.data.target import parse_target
from voting_mlflow.data.type_inference import ParseOptions
from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import find_column
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.features.numeric import SECONDS_PER_DAY
from voting_mlflow.runtime.schema import ParsedRows, Schema

_PER_ROW_FIELDS = ("y", "weights", "groups", "times", "group_hashes", "source_indices", "fold_codes")
_MIN_ORDERED_ROW_COUNT = 50
_MIN_DISTINCT_DATE_COUNT = 10
_MIN_MONOTONIC_FRACTION = 0.8  # runs of five dates reach it; 50 shuffled rows score 0.5 ± 0.04
_MAX_SINGLE_DATE_FRACTION = 0.25  # above it, one side of a split has too few rows
_MAX_MISSING_DATE_FRACTION = 0.01


@dataclass(frozen=True)
class Dataset:
    """Labeled rows, parsed by `schema`. Every array field has the shape (row_count,)."""

    schema: Schema
    rows: ParsedRows
    target: Target
    y: np.ndarray  # class indices, or regression targets
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # integer codes
    times: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    is_from_array: bool = False  # the input was an array, so custom members receive one
    time_column: str | None = None  # the source of `times`, either requested or detected
    group_hashes: np.ndarray | None = None  # a hash of each row's group, which is the same in every table
    source_indices: np.ndarray | None = None  # each row's index in the source table
    fold_codes: np.ndarray | None = None  # the rank of each row's label in `fold_column`

    def __len__(self) -> int:
        return len(self.y)

    @property
    def row_weights(self) -> np.ndarray:
        """The weights scaled to a mean of 1, or ones if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights / self.weights.mean()

    @property
    def group_codes(self) -> np.ndarray:
        """Consecutive group codes from 0. Without groups, each row has its own code."""
        return np.arange(len(self)) if self.groups is None else pd.factorize(self.groups)[0]

    @property
    def exposure_index(self) -> int | None:
        names = [column.name for column in self.schema.numeric_columns]
        return None if self.target.exposure_column is None else names.index(self.target.exposure_column)

    @property
    def exposures(self) -> np.ndarray | None:
        return None if self.exposure_index is None else self.rows.numbers[:, self.exposure_index]

    def take(self, indices: np.ndarray) -> Dataset:
        """Return the subset of the rows at `indices`."""
        selected_fields: dict[str, Any] = {
            name: array[indices] for name in _PER_ROW_FIELDS if (array := getattr(self, name)) is not None
        }
        return replace(self, rows=self.rows.take(indices), **selected_fields)

    def drop_unusable_rows(self) -> Dataset:
        """Return the dataset without the rows that have a missing target, zero weight or zero exposure, with notes."""
        notes = list(self.notes)
        keep_mask = ~np.isnan(self.y)
        if not keep_mask.all():
            notes.append(f"Dropped {np.count_nonzero(~keep_mask):,} rows with an empty target.")
        for description, amounts in {"a weight": self.weights, "an exposure": self.exposures}.items():
            if amounts is not None and (is_zero := keep_mask & (amounts == 0)).any():
                notes.append(f"Dropped {np.count_nonzero(is_zero):,} rows with {description} of zero.")
                keep_mask &= ~is_zero
        if not keep_mask.any():
            raise InputError("No row has both a target and a weight or exposure above zero.")
        subset = self if keep_mask.all() else self.take(np.flatnonzero(keep_mask))
        return replace(subset, y=subset.y.astype(np.intp) if self.target.classes else subset.y, notes=tuple(notes))

    def compute_digest(self) -> str:
        """Return a hash of every value that training reads. MLflow's digest covers only the first 10,000 rows."""
        digest = hashlib.sha256(json.dumps([self.schema.names, self.rows.levels, self.target.classes]).encode())
        role_arrays = (self.y, self.weights, self.groups, self.times, self.fold_codes)
        for array in (*self.rows.numbers.T, *self.rows.codes.T, *role_arrays):
            if array is not None:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns that have a role other than, or in addition to, being a feature."""

    target: str | None
    group: str | None
    weight: str | None
    time: str | None  # also a feature
    exposure: str | None = None  # also a feature
    fold: str | None = None
    detects_time_column: bool = False  # if `time` is None, use a date column by which the rows are ordered

    @classmethod
    def from_options(cls, table: pd.DataFrame, options: CommandOptions, context: ReadContext) -> ColumnRoles:
        """Match the requested names to the columns of `table`, and reject conflicting roles."""
        names = list(table.columns)
        requested_names = {
            "target column": options.target,
            "group column": options.group_column,
            "weight column": options.weight_column,
            "time column": None if _is_time_column_disabled(options.time_column, names) else options.time_column,
            "exposure column": options.exposure_column,
            "fold column": options.fold_column,
        }
        target, group, weight, time, exposure, fold = (
            None if name is None else find_column(name, names, role) for role, name in requested_names.items()
        )
        roles = cls(target, group, weight, time, exposure, fold, options.time_column is None and fold is None)
        if fold and (time or options.folds):
            raise InputError("Set only one of fold_column, folds and time_column, since each defines the folds.")
        if fold and fold in (target, weight, exposure):
            raise InputError(f"The fold column {quote_value(fold)} cannot also be the target, weight or exposure.")
        if roles.target and roles.target in context.duplicate_names:
            raise InputError(f"Two columns have the target's name, {quote_value(roles.target)}. Rename one of them.")
        if roles.target and roles.target in (roles.group, roles.weight, roles.time):
            raise InputError(f"The target {quote_value(roles.target)} cannot also be the group, weight or time column.")
        if roles.exposure and roles.exposure in (roles.target, roles.group, roles.weight):
            raise InputError(f"The exposure {quote_value(roles.exposure)} cannot also be the target, group or weight.")
        return roles


def _is_time_column_disabled(time_column: str | None, names: list[str]) -> bool:
    return (time_column or "").casefold() == "none" and "none" not in map(str.casefold, names)


def resolve_column_types(table: pd.DataFrame, options: CommandOptions) -> dict[str, str]:
    """Return the type of each column that the options `kinds`, `drop`, `features` and `exposure_column` set."""
    names = list(table.columns)
    column_types = {
        find_column(name, names, "column"): column_type for name, column_type in (options.kinds or {}).items()
    }
    column_types |= dict.fromkeys(_find_columns(options.drop, names, "column to drop"), "ignored")
    if options.exposure_column is not None:
        exposure = find_column(options.exposure_column, names, "exposure column")
        if column_types.setdefault(exposure, "number") != "number":
            raise InputError(
                f"The exposure {quote_value(exposure)} is read as a number. Remove it from drop and kinds."
            )
    if options.features is not None:
        allowed_names = _find_columns(options.features, names, "feature")
        if options.target and (target := find_column(options.target, names, "target column")) in allowed_names:
            raise InputError(f"The target {quote_value(target)} cannot be a feature. Remove it from features.")
        if options.exposure_column is not None:
            allowed_names.add(exposure)
        column_types |= {name: "ignored" for name in names if name not in allowed_names}
    return column_types


def _find_columns(requested_names: Collection[str], names: list[str], role: str) -> set[str]:
    joined_name = ", ".join(requested_names)  # a name may contain a comma
    return {joined_name} if joined_name in names else {find_column(name, names, role) for name in requested_names}


def build_dataset(
    table: pd.DataFrame,
    options: CommandOptions,
    context: ReadContext,
    task: str | None = None,
    required_columns: Collection[str] | None = None,
    member_columns: Collection[Column] | None = None,
    *,
    target_parser: Callable[[ParseOptions, list[str]], tuple[Target, np.ndarray]] | None = None,
    sample_weight: np.ndarray | None = None,
    groups: pd.Series | None = None,
) -> tuple[Dataset, list[ParsedColumn]]:
    """Infer the schema of `table`, and return the dataset and every parsed feature column, including ignored ones.

    `task` applies if the options set none. `required_columns` is set if there are custom members, and lists the columns
    that they name. `member_columns` is set if the members are already trained, and lists their schemas' columns.

    The estimators, whose target is not a column of `table`, pass `target_parser`, which takes the parse options and the
    list of notes, and optionally `sample_weight` and `groups` of shape (row_count,).
    """
    roles = ColumnRoles.from_options(table, options, context)
    parse_options = infer_parse_options(table, options, context)
    if member_columns is not None:
        parse_options = replace(parse_options, member_timezones=_get_shared_timezones(member_columns))
    notes = list(context.notes)
    role_names = [name for name in (roles.target, roles.group, roles.weight, roles.fold) if name]
    if target_parser:
        target, y = target_parser(parse_options, notes)
    else:
        target, y = parse_target(
            str(roles.target), table[roles.target], parse_options, options.task or task, context.is_text_source, notes
        )
    # An array's columns are matched by position, so the estimators keep the role columns in the schema, as ignored.
    column_types = resolve_column_types(table, options) | dict.fromkeys(role_names, "ignored")
    features = table if target_parser else table.drop(columns=role_names)
    if options.preprocessor is not None:  # it may read any column, including an identifier
        required_columns = set(features.columns)
    parsed_columns = parse_labeled_features(features, y, parse_options, column_types, required_columns)
    schema, rows = build_schema_and_rows(parsed_columns, context)
    notes += build_parsing_notes(
        parsed_columns if target.classes else [ParsedColumn(target.column, y, []), *parsed_columns], parse_options
    )
    schema = schema if target_parser else replace(schema, training_table_names=tuple(table.columns))
    dataset = Dataset(schema, rows, target, y, notes=tuple(notes), source_indices=np.arange(len(y)))
    dataset = apply_column_roles(dataset, table, roles, parse_options)
    if sample_weight is not None:
        dataset = replace(dataset, weights=validate_weights(sample_weight, "sample_weight"))
    dataset = (dataset if groups is None else assign_groups(dataset, groups)).drop_unusable_rows()
    return assign_folds(dataset, table[roles.fold]) if roles.fold else dataset, parsed_columns


def assign_folds(dataset: Dataset, raw_values: pd.Series) -> Dataset:
    """Return `dataset` with the fold labels in `raw_values`, which has a value for each row of the source table."""
    assert dataset.source_indices is not None
    name = quote_value(raw_values.name)
    labels = parse_column(str(raw_values.name), raw_values, ParseOptions(), "category")
    if len(missing_indices := dataset.source_indices[labels.is_missing[dataset.source_indices]]):
        raise InputError(f"The fold column {name} is empty in row {missing_indices[0] + 1}. Add the label.")
    levels = pd.Series(labels.levels)
    ranks = np.argsort(np.lexsort((levels.fillna("").to_numpy(str), pd.to_numeric(levels, errors="coerce"))))
    fold_codes = ranks[labels.values[dataset.source_indices]]
    if dataset.groups is not None and pd.Series(fold_codes).groupby(dataset.groups).nunique().max() > 1:
        raise InputError(f"A group has rows in more than one fold of {name}. Correct the labels, or omit the groups.")
    return replace(dataset, fold_codes=fold_codes)


def _get_shared_timezones(columns: Collection[Column]) -> dict[str, str]:
    pairs = {(column.name, column.timezone) for column in columns if column.column_type == "date"}
    counts = Counter(name for name, _ in pairs)
    return {name: timezone for name, timezone in pairs if counts[name] == 1}


def _parse_time_column(name: str, dataset: Dataset, table: pd.DataFrame, parse_options: ParseOptions) -> ParsedColumn:
    """Return the feature's own values if the column is a feature, so that both have one unit and time zone."""
    for index, column in enumerate(dataset.schema.numeric_columns):
        if column.name == name and not column.tokens:
            return ParsedColumn(column, dataset.rows.numbers[:, index].copy(), [])
    return parse_column(name, table[name], parse_options)


def parse_labeled_features(
    features: pd.DataFrame,
    y: np.ndarray,
    parse_options: ParseOptions,
    column_types: dict[str, str],
    required_columns: Collection[str] | None,
) -> list[ParsedColumn]:
    """Parse the features so that unlabeled rows, such as footnotes, do not affect type inference.

    Until `drop_unusable_rows` removes them, they are replaced by the last labeled row, which preserves the row numbers
    in errors.
    """
    if not (is_unlabeled := np.isnan(y)).any():
        return parse_features(features, parse_options, column_types, required_columns)
    row_indices = np.where(is_unlabeled, np.flatnonzero(~is_unlabeled)[-1], np.arange(len(y)))
    return parse_features(features.iloc[row_indices], parse_options, column_types, required_columns, ~is_unlabeled)


def apply_column_roles(
    dataset: Dataset, table: pd.DataFrame, roles: ColumnRoles, parse_options: ParseOptions
) -> Dataset:
    """Return `dataset` with validated weights, groups, timestamps and exposures from the columns in `roles`."""
    is_labeled = ~np.isnan(dataset.y)
    if roles.weight:
        weights = parse_column(roles.weight, table[roles.weight], parse_options, "number").values
        dataset = replace(
            dataset, weights=validate_weights(np.where(is_labeled, weights, 0), quote_value(roles.weight))
        )
    if roles.group:
        dataset = assign_groups(dataset, table[roles.group])
    if roles.time:
        parsed_time = _parse_time_column(roles.time, dataset, table, parse_options)
        if parsed_time.column.column_type not in ("number", "date"):
            raise InputError(f"The time column {quote_value(roles.time)} must contain dates or numbers.")
        if (is_missing := is_labeled & ~np.isfinite(parsed_time.values)).any():
            raise InputError(
                f"The time column {quote_value(roles.time)} is empty in row {is_missing.argmax() + 1}. Add the value."
            )
        dataset = replace(dataset, times=parsed_time.values, time_column=roles.time)
    elif roles.detects_time_column and (detected := detect_time_column(dataset.schema, dataset.rows, is_labeled)):
        note = (
            f"The rows follow the dates in {quote_value(detected[0])}, so they are treated as ordered in time, and all "
            "scores are computed on later rows. If the order is irrelevant, pass --time-column none."
        )
        dataset = replace(dataset, times=detected[1], time_column=detected[0], notes=(*dataset.notes, note))
    if roles.exposure:
        dataset = replace(dataset, target=replace(dataset.target, exposure_column=roles.exposure))
    if dataset.exposures is not None:
        validate_weights(
            np.where(is_labeled, dataset.exposures, 0), quote_value(dataset.target.exposure_column), "exposure"
        )
    return dataset


def validate_weights(weights: np.ndarray, name: str, role: str = "weight") -> np.ndarray:
    """Return `weights`, or raise `InputError` for the first row that is not finite and nonnegative."""
    if (is_invalid := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise InputError(
            f"The {role} {name} is empty, negative or infinite in row {is_invalid.argmax() + 1}. Correct it."
        )
    return weights


def assign_groups(dataset: Dataset, raw_values: pd.Series) -> Dataset:
    """Return `dataset` grouped by `raw_values`. Rows with a missing value may be related, so they form one group."""
    groups = parse_column(str(raw_values.name), raw_values, ParseOptions(), "category")
    level_hashes = pd.util.hash_array(np.array([level or "" for level in groups.levels], dtype=object))
    return replace(dataset, groups=groups.values.astype(np.int64), group_hashes=level_hashes[groups.values])


def detect_time_column(schema: Schema, rows: ParsedRows, is_labeled: np.ndarray) -> tuple[str, np.ndarray] | None:
    """Return the name and timestamps of the date column in which the labeled rows are most monotonic, or None.

    The order may hold for the whole table or within consecutive runs of rows, such as one run for each store.
    """
    dates = {
        column.name: rows.numbers[:, schema.get_column_index(column)]
        for column in schema.numeric_columns
        if column.column_type == "date"
    }
    fractions = {
        name: _compute_monotonic_fraction(timestamps if is_labeled.all() else timestamps[is_labeled])
        for name, timestamps in dates.items()
    }
    best_name = max(fractions, key=fractions.__getitem__, default=None)
    if best_name is None or not fractions[best_name]:
        return None
    # The rows are ordered, so a missing date is imputed from the adjacent row.
    return best_name, pd.Series(dates[best_name]).where(is_labeled).ffill().bfill().to_numpy()


def _compute_monotonic_fraction(timestamps: np.ndarray) -> float:
    """Return the fraction of row-to-row changes in the dominant direction, or 0 if it does not indicate an order."""
    finite_timestamps = timestamps[np.isfinite(timestamps)]
    if len(finite_timestamps) < max(_MIN_ORDERED_ROW_COUNT, (1 - _MAX_MISSING_DATE_FRACTION) * len(timestamps)):
        return 0.0
    steps = np.diff(finite_timestamps)
    fraction = int(max((steps > 0).sum(), (steps < 0).sum())) / max(int(np.count_nonzero(steps)), 1)
    return fraction if fraction >= _MIN_MONOTONIC_FRACTION and _can_split_by_time(finite_timestamps) else 0.0


def _can_split_by_time(timestamps: np.ndarray) -> bool:
    counts = np.unique(timestamps, return_counts=True)[1]
    only_times_of_day = np.abs(timestamps).max() <= SECONDS_PER_DAY
    return bool(
        not only_times_of_day
        and len(counts) >= _MIN_DISTINCT_DATE_COUNT
        and counts.max() <= _MAX_SINGLE_DATE_FRACTION * len(timestamps)
    )
