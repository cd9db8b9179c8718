"""Stream the table of `evaluate` through the model, and parse its labels, roles and slices."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from voting_mlflow.commands.inputs import (
    INHERITED_ROLES,
    apply_inherited_roles,
    apply_source_options,
    describe_source,
    fetch_table,
    has_column,
    open_data_source,
    prefix_errors_with_path,
)
from voting_mlflow.data.alignment import (
    FormatDetector,
    adapt_schema_to_table,
    build_aligned_dataset,
    build_read_context,
    join_delayed_labels,
)
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import TrainingRowHashes
from voting_mlflow.data.schema_inference import infer_parse_options
from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.evaluation.slices import SliceAssignment, resolve_slice_column
from voting_mlflow.evaluation.streaming import RowResultCollector, RowResults
from voting_mlflow.io.layout import CHUNK_ROW_COUNT, ReadContext
from voting_mlflow.io.readers import concatenate_chunks, find_column, read_chunks
from voting_mlflow.io.sampling import RowSampler
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.parsing import MISSING_VALUE_TOKENS
from voting_mlflow.runtime.schema import ParsedRows, Schema, deduplicate_names

_MAX_DRIFT_SAMPLE_BYTES = 50 * 10**6


@dataclass(frozen=True, kw_only=True)
class EvaluationData:
    """The parsed input of `evaluate`."""

    results: RowResults
    drift_rows: ParsedRows  # all rows, or a sample of a large table
    labeled_data: Dataset | None  # the rows that have a target, with no feature but the exposure
    slice_assignments: list[SliceAssignment]
    notes: list[str]
    source: dict[str, Any]  # as in the lineage

    def compute_digest(self) -> str:
        """Return a digest of all rows and of their labels."""
        labels_digest = "" if self.labeled_data is None else self.labeled_data.compute_digest()
        return hashlib.sha256(self.results.row_hashes.tobytes() + labels_digest.encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True)
class _PredictedTable:
    schema: Schema  # with the table's column names and formats
    table: pd.DataFrame  # all rows; of a large table, only the columns that an option names
    drift_rows: ParsedRows
    results: RowResults


def load_evaluation_data(
    ensemble: Ensemble,
    options: CommandOptions,
    training_options: dict[str, Any],
    training_row_hashes: TrainingRowHashes,
) -> EvaluationData:
    """Predict the rows and read their labels. The group and weight columns in `training_options` apply if present."""
    context = apply_source_options(build_read_context(ensemble.schema, options), options)
    target = options.target or ensemble.target.column.name
    default_roles = {role: training_options.get(role) for role in INHERITED_ROLES}
    label_context = replace(
        build_read_context(ensemble.schema, options), header=None, sheet=None, expected_names=[*options.on, target]
    )
    labels = None if options.labels is None else fetch_table(options.labels, label_context)
    retained_names = [
        *(target, options.group_column, options.weight_column, ensemble.target.exposure_column),
        *(*default_roles.values(), *options.on, *options.by, *(entry.rpartition(":")[0] for entry in options.by)),
    ]
    with open_data_source(options.data, options.query) as source, prefix_errors_with_path(options.data):
        predicted = _predict_table(
            source, ensemble, training_row_hashes, options, context, list(filter(None, retained_names))
        )
    pa.default_memory_pool().release_unused()
    table = predicted.table
    notes = []
    if labels is not None:
        joined = join_delayed_labels(table, labels, on=options.on, target=target, feature_names=ensemble.schema.names)
        table = joined.table
        notes = [*label_context.notes, *joined.notes]
    if len(predicted.drift_rows) < len(table):
        notes.append(
            f"Column drift is measured on a sample of {len(predicted.drift_rows):,} of the {len(table):,} rows."
        )
    assignments = _assign_slices(table, predicted.schema, options, context)
    dataset = None
    if _has_labels(table, ensemble, options):
        exposure_columns = [
            column for column in ensemble.schema.columns if column.name == ensemble.target.exposure_column
        ]
        schema = replace(ensemble.schema, columns=tuple(exposure_columns))
        options = apply_inherited_roles(options, default_roles, table)
        dataset = build_aligned_dataset(schema, ensemble.target, table, options, context)
    else:
        notes.append(
            f"No row has a value of {quote_value(target)}. To score these rows later, pass --labels FILE --on KEY."
        )
    return EvaluationData(
        results=predicted.results,
        drift_rows=predicted.drift_rows,
        labeled_data=dataset,
        slice_assignments=assignments,
        notes=[*(context.notes if dataset is None else dataset.notes), *notes],
        source=describe_source(options.data, context),
    )


def _predict_table(
    source: Any,
    ensemble: Ensemble,
    training_row_hashes: TrainingRowHashes,
    options: CommandOptions,
    context: ReadContext,
    retained_names: list[str],
) -> _PredictedTable:
    folded_names = {deduplicate_names([name])[0].casefold() for name in retained_names}
    format_detector = FormatDetector(options, context)
    collector = RowResultCollector(ensemble, training_row_hashes)
    retained_chunks: list[pd.DataFrame] = []
    schema = ensemble.schema

    def predict_chunks() -> Iterator[pd.DataFrame]:
        nonlocal schema
        for frame in read_chunks(source, context):
            for start in range(0, len(frame), CHUNK_ROW_COUNT):  # a table in memory is one frame
                chunk = frame.iloc[start : start + CHUNK_ROW_COUNT]
                schema = adapt_schema_to_table(ensemble.schema, chunk, options, context, format_detector)
                collector.add_rows(schema.parse_rows(chunk, collector.row_count))
                # Without the copy, a column would keep the whole block of its chunk in memory.
                retained_chunks.append(chunk[[name for name in chunk if name.casefold() in folded_names]].copy())
                yield chunk

    sampler = RowSampler(seed=options.seed, max_bytes=_MAX_DRIFT_SAMPLE_BYTES)
    sample_chunks = sampler.sample_chunks(predict_chunks())
    if not collector.row_count:
        raise InputError("The table has no rows.")
    sample = concatenate_chunks(sample_chunks)
    return _PredictedTable(
        schema=schema,
        table=sample if len(sample) == collector.row_count else concatenate_chunks(retained_chunks),
        drift_rows=schema.parse_rows(sample),
        results=collector.build_results(),
    )


def _assign_slices(
    table: pd.DataFrame, schema: Schema, options: CommandOptions, context: ReadContext
) -> list[SliceAssignment]:
    schema_columns = {column.name: column for column in schema.columns}
    parse_options = infer_parse_options(table, options, context)
    return [
        SliceAssignment.from_periods(table[name], period, schema_columns.get(name), parse_options)
        if period
        else SliceAssignment.from_column(table[name], schema_columns.get(name), parse_options)
        for name, period in dict.fromkeys(resolve_slice_column(entry, list(table.columns)) for entry in options.by)
    ]


def _has_labels(table: pd.DataFrame, ensemble: Ensemble, options: CommandOptions) -> bool:
    """Return whether any row has a label. A missing target column is an error only if `options.target` is set."""
    if not options.target and not has_column(table, ensemble.target.column.name):
        return False
    name = find_column(options.target or ensemble.target.column.name, list(table.columns), "target column")
    column = Column(str(name), "category", missing_tokens=ensemble.target.column.missing_tokens)
    return any(
        level and (level.lower() not in MISSING_VALUE_TOKENS or level in ensemble.classes)
        for level in column.parse_categorical(table[name])[1]
    )
