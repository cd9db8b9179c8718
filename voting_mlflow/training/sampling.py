"""Reduce a dataset to the rows that the time budget can use, before any costly stage."""

import math
from dataclasses import replace

import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.execution.executors import count_workers
from voting_mlflow.io.sampling import RowSampler
from voting_mlflow.training.settings import TrainingSettings

_MIN_ROW_COUNT = 50_000
_VALUES_PER_CORE_SECOND = 140_000
_ROW_OVERHEAD_VALUE_COUNT = 10  # the cost of a row that does not depend on its columns
_MAX_WORKER_COUNT = 4  # the driver's stages and each single fit are sequential, so more workers add no rows
_MIN_SAMPLED_GROUP_COUNT = 1000  # with fewer, every group is kept and its rows are sampled


def estimate_max_row_count(data: Dataset, budget_seconds: float, worker_count: int) -> int:
    """Return the number of rows on which boosting converges within its fraction of a finite `budget_seconds`."""
    feature_count = sum({"date": 5, "text": 40}.get(column.column_type, 1) for column in data.schema.columns)
    row_cost = (_ROW_OVERHEAD_VALUE_COUNT + feature_count) * math.sqrt(max(data.target.output_count - 1, 1))
    core_seconds = budget_seconds * min(worker_count, _MAX_WORKER_COUNT)
    return max(_MIN_ROW_COUNT, int(round(_VALUES_PER_CORE_SECOND * core_seconds / row_cost, -3)))


def sample_dataset(data: Dataset, settings: TrainingSettings) -> Dataset:
    """Return `data`, or a sample with a note. It keeps the row order, the class proportions and every class.

    The other rows are neither trained on nor recorded, so a later comparison treats them as it treats new rows.
    """
    if not math.isfinite(settings.budget_seconds) or len(data) <= _MIN_ROW_COUNT:
        return data
    max_row_count = estimate_max_row_count(data, settings.budget_seconds, count_workers(settings.execution))
    if len(data) <= max_row_count:
        return data
    group_count = 0 if data.groups is None else len(pd.unique(data.groups))
    samples_groups = group_count * max_row_count / len(data) >= _MIN_SAMPLED_GROUP_COUNT
    sampler = RowSampler(
        target="y" if data.target.classes else None,
        group_column="group" if samples_groups else None,
        task=data.target.task,
        seed=settings.seed,
        max_row_count=max_row_count,
        max_bytes=None,
    )
    roles = pd.DataFrame({"y": data.y} | ({"group": data.groups} if samples_groups else {}))
    sample = data.take(sampler.sample_chunks([roles])[0].index.to_numpy())
    note = (
        f"Used a sample of {len(sample):,} of the {len(data):,} rows, which is what a time_budget of "
        f"{settings.budget_seconds:g} s can fit. A larger budget uses more rows."
    )
    return replace(sample, notes=(*data.notes, note))
