"""Predict a table chunk by chunk, and keep only the per-row results that an evaluation needs."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from voting_mlflow.data.duplicates import TrainingRowHashes, hash_rows
from voting_mlflow.runtime.ensemble import DEFAULT_COVERAGE, Ensemble
from voting_mlflow.runtime.schema import ParsedRows


@dataclass(frozen=True, kw_only=True)
class RowResults:
    """A model's outputs for each row of a table, without the rows' values."""

    member_scores: np.ndarray  # (member_count, row_count, output_count)
    features: np.ndarray  # (row_count, feature_count) if ties are broken at random, otherwise (row_count, 0)
    half_widths: np.ndarray | None  # (row_count,) of the default prediction intervals
    row_hashes: np.ndarray  # (row_count,)
    is_training_row: np.ndarray  # (row_count,)


class RowResultCollector:
    """Accumulates the `RowResults` of consecutive chunks."""

    def __init__(self, ensemble: Ensemble, training_row_hashes: TrainingRowHashes) -> None:
        self.row_count = 0
        self._ensemble = ensemble
        self._training_row_hashes = training_row_hashes
        self._member_scores: list[np.ndarray] = []
        self._features: list[np.ndarray] = []
        self._half_widths: list[np.ndarray] = []
        self._hashes: list[np.ndarray] = []  # each (1 + schema_count, row_count): the model's schema, then training's

    def add_rows(self, rows: ParsedRows) -> None:
        """Predict `rows`, which are in the column order of the ensemble's schema."""
        ensemble = self._ensemble
        batch = ensemble.encode_rows(rows)
        member_scores = ensemble.predict_members(batch)
        self.row_count += len(rows)
        self._member_scores.append(member_scores)
        self._features.append(batch.features if ensemble.vote.ties == "random" else np.empty((len(rows), 0)))
        if ensemble.intervals is not None:
            predictions = ensemble.vote.aggregate_votes(member_scores, batch.features)[1]
            self._half_widths.append(ensemble.intervals.compute_half_widths(batch, predictions, DEFAULT_COVERAGE))
        row_hashes = hash_rows(rows)
        hashes_by_schema = [
            row_hashes
            if schema.columns == ensemble.schema.columns
            else hash_rows(schema.parse_rows(ensemble.schema.to_frame(rows)))
            for schema, _, _ in self._training_row_hashes
        ]
        self._hashes.append(np.array([row_hashes, *hashes_by_schema]))

    def build_results(self) -> RowResults:
        """Return the results of all rows so far. Rows that are common by chance do not count as training rows."""
        row_hashes, *hashes_by_schema = np.concatenate(self._hashes, axis=1)
        is_training_row = np.zeros(self.row_count, dtype=bool)
        for hashes, (_, training_hashes, is_common) in zip(hashes_by_schema, self._training_row_hashes, strict=True):
            is_training_row |= pd.Series(hashes).isin(training_hashes[~is_common]).to_numpy()
        return RowResults(
            member_scores=np.concatenate(self._member_scores, axis=1),
            features=np.concatenate(self._features),
            half_widths=np.concatenate(self._half_widths) if self._half_widths else None,
            row_hashes=row_hashes.copy(),
            is_training_row=is_training_row,
        )
