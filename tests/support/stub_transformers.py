"""Transformers for the option `preprocessor`, in a module that a saved model can bundle."""

from sklearn.base import BaseEstimator, TransformerMixin


class MeanEncoder(TransformerMixin, BaseEstimator):
    """Replaces a column with its target means, without cross-fitting, so it memorizes the target of a rare level."""

    def __init__(self, column="customer"):
        self.column = column

    def fit(self, X, y):
        self.means_ = y.groupby(X[self.column]).mean().to_dict()
        self.default_ = float(y.mean())
        self.row_count_ = len(X)
        return self

    def transform(self, X):
        means = X[self.column].map(self.means_).astype(float).fillna(self.default_)
        return X.drop(columns=self.column).assign(target_mean=means)
