"""Describe a file, a Delta table or a query as an MLflow dataset."""

import json
from collections.abc import Mapping
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

_MAX_INPUT_TAG_LENGTH = 500


def build_dataset_input(name: str, digest: str, source: Mapping[str, Any]) -> DatasetInput:
    """Return the dataset for `source`, a lineage record with the key `source` and any `query` or `table_version`.

    MLflow reuses an experiment's first record of a name and digest, so the query and version are also input tags.
    """
    if "query" in source:
        source_type = "sql"
        fields = {"uri": source["source"], "query": source["query"]}
    elif "table_version" in source:
        source_type = "delta_table"
        fields = {"path": source["source"], "delta_table_version": source["table_version"]}
    else:
        source_type = "local"
        fields = {"uri": source["source"]}
    tags = {"mlflow.data.context": name} | {key: source[key] for key in ("query", "table_version") if key in source}
    return DatasetInput(
        Dataset(name, digest, source_type, json.dumps(fields)),
        [InputTag(key, str(value)[:_MAX_INPUT_TAG_LENGTH]) for key, value in tags.items()],
    )
