"""Time a hard vote over a million rows of precomputed member predictions, against scikit-learn's."""

from functools import partial

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.ensemble import VotingClassifier
from stub_estimators import ColumnRegressor

import voting_mlflow as vm
from benchmarks.measuring import Workload, measure_median_seconds
from voting_mlflow.formatting import Table

MEMBER_COUNT = 5
CLASS_COUNT = 3
ROW_COUNT = 1_000_000


class PassthroughClassifier(ClassifierMixin, ColumnRegressor):
    """Predicts one of its input columns, so that only the vote is timed."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> PassthroughClassifier:
        self.classes_ = np.unique(y)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X[:, self.column].astype(int)


def run_benchmark(workload: Workload) -> Table:
    votes = np.random.default_rng(0).integers(CLASS_COUNT, size=(ROW_COUNT, MEMBER_COUNT))
    members = [(f"m{index}", PassthroughClassifier(index)) for index in range(MEMBER_COUNT)]
    models = {
        "ours": vm.TunedVotingClassifier(members, voting="hard", weights="uniform", ties="first", refit=True),
        "scikit-learn": VotingClassifier(members, voting="hard"),
    }
    predictions = [model.fit(votes[:300], votes[:300, 0]).predict(votes[:20_000]) for model in models.values()]
    np.testing.assert_array_equal(*predictions)
    return [
        {"vote": name, "seconds": measure_median_seconds(partial(model.predict, votes))}
        for name, model in models.items()
    ]
