"""Loading, validating and splitting the table that a command receives."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.alignment import build_aligned_dataset, build_read_context
from voting_mlflow.data.custom_folds import split_fold_holdout
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.duplicates import find_training_rows, hash_training_rows
from voting_mlflow.data.splits import TrainTestSplit, split_holdout
from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.flavor import is_model_code_allowed
from voting_mlflow.flavor.isolation import require_importable
from voting_mlflow.io.layout import ReadContext, SamplingOptions
from voting_mlflow.io.readers import read_table, validate_query
from voting_mlflow.metrics.resolution import infer_task_from_metric
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import REGRESSION_OUTPUTS, Target
from voting_mlflow.runtime.schema import Schema
from voting_mlflow.runtime.serialization import dump_estimator, list_estimator_types, load_estimator
from voting_mlflow.uris import describe_data_source, is_http_url, is_uri, redact_credentials, redact_data_source

INHERITED_ROLES = ("group_column", "weight_column")  # `evaluate` and `promote` default to their training values
_MAX_OVERLAP_FRACTION = 0.95  # of the test rows that are also training rows


def require_storable(estimators: Iterable[tuple[str, Any]], role: str = "member") -> None:
    """Raise `InputError` unless each (name, object) can be stored with skops and loaded in a new process."""
    type_names: set[str] = set()
    for name, estimator in estimators:
        if not is_model_code_allowed():
            raise InputError(
                f"The {role} {quote_value(name)} cannot be loaded while MLFLOW_ALLOW_MODEL_CODE_EXECUTION is false. "
                "Set it to true, or use built-in members only, without a preprocessor."
            )
        try:
            content = dump_estimator(estimator)
            load_estimator(content)
        except Exception as error:  # skops raises several exception types
            raise InputError(
                f"The {role} {quote_value(name)} cannot be stored without pickle "
                f"({str(error).partition(' Install')[0]}). "
                "Replace lambdas and local classes with ones that can be imported from a module."
            ) from None
        type_names |= list_estimator_types(content)
    require_importable(type_names)


@contextmanager
def open_data_source(source: Any, query: str | None = None) -> Iterator[Any]:
    """Yield a local path for a path or an artifact URI, or else `source` itself."""
    validate_query(source, query)
    if query is not None:
        yield source
    elif isinstance(source, str) and is_uri(source):
        if is_http_url(source):
            raise InputError(
                f"{redact_credentials(source)} is an HTTP URL, not an MLflow artifact URI. Download it first."
            )
        from voting_mlflow.tracking.store import open_local_copy

        with open_local_copy(source) as path:
            yield path
    else:
        if isinstance(source, str | Path) and not (
            (local_path := Path(source).expanduser()).is_file() or local_path.is_dir()
        ):
            raise InputError(f"The file {local_path.absolute()} does not exist. Pass the path of a table.")
        yield source


@contextmanager
def prefix_errors_with_path(source: Any) -> Iterator[None]:
    """Start the message of any `InputError` with the path or URI `source`, unless that is a table in memory."""
    try:
        yield
    except InputError as error:
        if isinstance(source, str | Path):
            error.args = (f"{redact_data_source(str(source))}: {error}",)
        raise


def fetch_table(source: Any, read_context: ReadContext) -> pd.DataFrame:
    """Return the table at `source`. An error in reading it names the path."""
    with open_data_source(source, read_context.query) as local_path, prefix_errors_with_path(source):
        return read_table(local_path, read_context)


def load_table(options: CommandOptions) -> tuple[pd.DataFrame, ReadContext]:
    """Return the table of the option `data`, with the context that records how it was read."""
    options.require_options("data")
    expected_names = [options.target] if options.target else []
    read_context = ReadContext(
        options.header, options.sheet, expected_names, encoding=options.encoding, redact_values=not options.store_rows
    )
    sampling = SamplingOptions(
        max_row_count=options.max_rows,
        target=options.target,
        group_column=options.group_column,
        task=options.task or infer_task_from_metric(options.metric, options.exposure_column),
        seed=options.seed,
    )
    read_context = replace(apply_source_options(read_context, options), sampling=sampling)
    return fetch_table(options.data, read_context), read_context


def apply_source_options(read_context: ReadContext, options: CommandOptions) -> ReadContext:
    """Return `read_context` for reading the option `data`. `query` and `table_version` apply to no other table."""
    return replace(read_context, query=options.query, table_version=options.table_version)


def pin_source_options(options: CommandOptions, read_context: ReadContext) -> CommandOptions:
    """Return `options` with the Delta version and the sample size that were read, so that they select the same rows."""
    return replace(
        options,
        table_version=read_context.table_version,
        max_rows=read_context.max_sample_row_count or options.max_rows,
    )


def restore_source_indices(data: Dataset, read_context: ReadContext) -> Dataset:
    """Return `data` with its rows numbered as in the source, if the table is a sample of that."""
    if read_context.sample_indices is None:
        return data
    return replace(data, source_indices=read_context.sample_indices[data.source_indices])


def describe_source(data: Any, read_context: ReadContext) -> dict[str, Any]:
    """Return the lineage's record of where the rows of `data` were read."""
    details = {
        "query": read_context.query,
        "table_version": read_context.table_version,
        "source_rows": read_context.source_row_count,
        "source_digest": read_context.source_digest,
    }
    return {"source": describe_data_source(data)} | {key: value for key, value in details.items() if value is not None}


def load_labeled_dataset(
    source: Any, schema: Schema, target: Target, options: CommandOptions, default_roles: dict[str, Any] | None = None
) -> Dataset:
    """Return the labeled rows at `source`, parsed with a trained model's `schema` and `target`.

    `default_roles` maps options such as `group_column` to the columns to use if `options` leaves them unset.
    """
    read_context = build_read_context(schema, options)
    if source is options.data:
        read_context = apply_source_options(read_context, options)
    table = fetch_table(source, read_context)
    with prefix_errors_with_path(source):
        return build_aligned_dataset(
            schema, target, table, apply_inherited_roles(options, default_roles or {}, table), read_context
        )


def apply_inherited_roles(
    options: CommandOptions, default_roles: dict[str, Any], table: pd.DataFrame
) -> CommandOptions:
    """Return `options` with each unset role taken from `default_roles`, if `table` has that column."""
    return replace(
        options,
        **{
            role: name
            for role, name in default_roles.items()
            if name and has_column(table, name) and not getattr(options, role)
        },
    )


def has_column(table: pd.DataFrame, name: str) -> bool:
    """Return whether `table` has the column `name`, ignoring case."""
    return name.casefold() in map(str.casefold, table.columns)


def split_train_test(data: Dataset, options: CommandOptions) -> TrainTestSplit:
    """Return `data` split into training and holdout rows, or paired with the unseen rows of `test_data`."""
    if options.test_data is None and data.fold_codes is not None:
        return split_fold_holdout(data, options.get_holdout_fraction(len(data)))
    if options.test_data is None:
        return split_holdout(data, options.get_holdout_fraction(len(data)), options.seed)
    test_data = load_labeled_dataset(options.test_data, data.schema, data.target, options)
    notes = [*data.notes, *(f"In the test data: {note}" for note in test_data.notes)]
    test_digest = test_data.compute_digest()
    is_trained = find_training_rows(hash_training_rows(data), test_data)
    if overlap_count := count_training_overlap(is_trained):
        notes.append(
            f"{overlap_count:,} of the {len(test_data):,} test rows are also in the training data, and are not scored."
        )
        test_data = test_data.take(np.flatnonzero(~is_trained))
    method = f"the test data, {describe_data_source(options.test_data)}"
    return TrainTestSplit(replace(data, notes=tuple(notes)), test_data, method, test_digest=test_digest)


def count_training_overlap(is_trained: np.ndarray) -> int:
    """Return the number of test rows that were trained on. Raise `InputError` if that is nearly all of them."""
    overlap_count = np.count_nonzero(is_trained)
    if overlap_count >= _MAX_OVERLAP_FRACTION * len(is_trained):
        raise InputError(
            f"{overlap_count:,} of the {len(is_trained):,} test rows are also in the training data, "
            "so the score would be invalid. Pass unseen rows as test_data, or omit it to use a holdout."
        )
    return int(overlap_count)


def describe_data(
    data: Dataset, train_test_split: TrainTestSplit, options: CommandOptions, read_context: ReadContext
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the lineage's records of the data and of its split."""
    data_metadata = {
        **describe_source(options.data, read_context),
        # A detected time column is excluded, so that the digest does not depend on the release's detection rule.
        "digest": (data if options.time_column else replace(data, times=None)).compute_digest(),
        "rows": len(data),
        "target": data.target.column.name,
    }
    split_metadata = {
        "method": train_test_split.method,
        "training_rows": len(train_test_split.train),
        "holdout_rows": len(train_test_split.holdout or ()),
    }
    if train_test_split.test_digest:
        split_metadata |= {
            "test_source": describe_data_source(options.test_data),
            "test_digest": train_test_split.test_digest,
        }
    return data_metadata, split_metadata


def validate_output_for_task(options: CommandOptions, data: Dataset) -> None:
    """Raise `InputError` if the option `output` is undefined for the task of `data`."""
    if options.output in (REGRESSION_OUTPUTS if data.target.classes else ("proba",)):
        raise InputError(f"The output {options.output!r} is not supported for a {data.target.task} task.")
