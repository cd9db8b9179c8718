"""Estimators for tests: deterministic stubs, and estimators that inject failures."""

import os
import time
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.linear_model import LogisticRegression


class ConstantClassifier(ClassifierMixin, BaseEstimator):
    """Predicts the same `probabilities` for every row."""

    def __init__(self, probabilities=(0.5, 0.5)):
        self.probabilities = probabilities

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return np.tile(self.probabilities, (len(X), 1))

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


class ColumnRegressor(RegressorMixin, BaseEstimator):
    """Predicts the input column at index `column`."""

    def __init__(self, column=0):
        self.column = column

    def fit(self, X, y):
        self.fitted_ = True
        return self

    def predict(self, X):
        return np.asarray(X)[:, self.column]


class ColumnClassifier(ConstantClassifier):
    """Predicts the input column at index `column` as the probability of the second class."""

    def __init__(self, column=0):
        self.column = column

    def predict_proba(self, X):
        probabilities = np.asarray(X)[:, self.column].astype(float)
        return np.column_stack([1 - probabilities, probabilities])


class FaultyClassifier(ConstantClassifier):
    """Raises, hangs, crashes or exhausts memory in `fit`, according to `failure_mode`. Otherwise it predicts NaN."""

    def __init__(self, failure_mode="raises"):
        self.failure_mode = failure_mode

    def fit(self, X, y):
        if self.failure_mode == "raises":
            raise RuntimeError("broken on purpose")
        if self.failure_mode == "hangs":
            time.sleep(600)
        if self.failure_mode == "crashes":
            os.abort()
        if self.failure_mode == "memory":
            np.ones(2**56, dtype=np.uint8)
        return super().fit(X, y)

    def predict_proba(self, X):
        return np.full((len(X), 2), np.nan)


class LoggingClassifier(ClassifierMixin, BaseEstimator):
    """A logistic regression that sleeps in each fit, and logs the process id, `C` and the first column to a file."""

    def __init__(self, log_path="", C=1.0, sleep_seconds=0.0):
        self.log_path = log_path
        self.C = C
        self.sleep_seconds = sleep_seconds

    def fit(self, X, y):
        with Path(self.log_path).open("a") as file:
            print(os.getpid(), self.C, *np.asarray(X)[:, 0], file=file)
        time.sleep(self.sleep_seconds)
        self.model_ = LogisticRegression(alpha=1 / self.C).fit(X, y)
        self.classes_ = self.model_.classes_
        return self

    def predict_proba(self, X):
        return self.model_.predict_proba(X)

    def predict(self, X):
        return self.model_.predict(X)


class SingleFitClassifier(LogisticRegression):
    """Raises if it is fitted a second time."""

    def fit(self, X, y):
        if hasattr(self, "coef_"):
            raise AssertionError("a logged model was fitted again")
        return super().fit(X, y)
