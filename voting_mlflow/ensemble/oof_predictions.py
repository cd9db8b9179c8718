"""The ensemble's out-of-fold predictions, as a DataFrame that aligns with the user's table."""

from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.ensemble.fitting import SelectionResult


def build_oof_predictions(selection_result: SelectionResult, train: Dataset, source: Any) -> pd.DataFrame:
    """Return `prediction` and the class probabilities of each validated row of `train`, in the order of `source`.

    The index is that of `source` if it is a DataFrame, and otherwise the row number from 0. If several folds validate
    a row, each member's predictions for it are averaged before the vote.
    """
    assert train.source_indices is not None
    selector = selection_result.selector
    row_numbers = train.source_indices[selection_result.row_indices]
    unique_numbers, first_indices = np.unique(row_numbers, return_index=True)
    predictions = selection_result.selection.predict(
        [pd.DataFrame(scores).groupby(row_numbers).mean().to_numpy() for scores in selector.member_scores],
        selector.features[first_indices],
    )
    target = train.target
    prefix = "share" if selection_result.selection.vote.rule == "hard" else "proba"
    columns = {
        "prediction": target.labels[predictions.point_predictions] if target.classes else predictions.point_predictions
    } | {f"{prefix}_{label}": predictions.scores[:, index] for index, label in enumerate(target.classes)}
    return pd.DataFrame(columns, source.index[unique_numbers] if isinstance(source, pd.DataFrame) else unique_numbers)
