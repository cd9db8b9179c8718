"""The scikit-learn estimators: the training pipeline on all given rows, without a holdout or an MLflow run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Bunch, Tags, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from voting_mlflow.data.custom_folds import build_cv_folds
from voting_mlflow.data.dataset import Dataset, build_dataset
from voting_mlflow.data.splits import IndexSplit, TrainTestSplit, group_duplicate_rows
from voting_mlflow.data.target import find_missing_tokens, parse_target, resolve_target_parse_options, validate_classes
from voting_mlflow.data.type_inference import ParseOptions
from voting_mlflow.ensemble.oof_predictions import build_oof_predictions
from voting_mlflow.errors import InputError
from voting_mlflow.evaluation.importance import compute_feature_importances
from voting_mlflow.execution.executors import start_workers
from voting_mlflow.families.specs import find_required_columns
from voting_mlflow.flavor.workarounds import repair_import_hook
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import find_column, normalize_column_names
from voting_mlflow.metrics.resolution import apply_target_options
from voting_mlflow.options import CommandOptions, resolve_options
from voting_mlflow.options.signatures import document_parameters
from voting_mlflow.resources import check_available_memory
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Ensemble, Target
from voting_mlflow.runtime.predictors.estimator import EstimatorPredictor
from voting_mlflow.runtime.quantiles import DEFAULT_QUANTILES
from voting_mlflow.runtime.schema import convert_to_pandas
from voting_mlflow.search.budget import Deadline
from voting_mlflow.search.study import parse_journal
from voting_mlflow.training.pipeline import fit_ensemble
from voting_mlflow.training.problem import prepare_problem
from voting_mlflow.training.sampling import sample_dataset
from voting_mlflow.training.settings import build_training_settings

_DENSE_BYTES_PER_VALUE = 20  # the float64 array, its parsed copy and the float32 features


@dataclass(frozen=True)
class MemberEstimator:
    """One fitted member as a standalone estimator. It takes the ensemble's input and predicts the original labels."""

    ensemble: Ensemble

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted labels or values, of shape (n_samples,)."""
        return self.ensemble.predict(_convert_to_dense(X))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities, of shape (n_samples, n_classes)."""
        return self.ensemble.predict_proba(_convert_to_dense(X))

    @property
    def classes_(self) -> np.ndarray:
        """The class labels, in the order of the columns of `predict_proba`."""
        return self.ensemble.target.labels

    @property
    def estimators_(self) -> list[Any]:
        """A custom member's fitted estimators: one with `refit`, otherwise one per fold. Empty for a built-in one."""
        predictor = self.ensemble.members[0].predictor
        return (
            [adapter.estimator.value for adapter in predictor.adapters]
            if isinstance(predictor, EstimatorPredictor)
            else []
        )


class _TunedVoting(BaseEstimator):
    """Base class of the classifier and the regressor, which differ in how they parse the target."""

    def __init__(
        self,
        members: Sequence[Any] | None = None,
        *,
        time_budget: float | None = None,
        max_trials: int | None = None,
        metric: Any = None,
        voting: str = "auto",
        weights: Any = "learned",
        ties: str = "probability",
        refit: bool = False,
        folds: int | None = None,
        cv: Any = None,
        fold_column: str | None = None,
        max_latency_ms: float | None = None,
        positive_label: Any = None,
        quantile: float | None = None,
        bounds: Any = None,
        monotone: Any = None,
        costs: Any = None,
        threshold: float | None = None,
        select_top: float | None = None,
        store_rows: bool = False,
        group_column: str | None = None,
        time_column: str | None = None,
        weight_column: str | None = None,
        exposure_column: str | None = None,
        features: Sequence[str] | None = None,
        preprocessor: Any = None,
        drop: Sequence[str] | None = None,
        kinds: dict[str, str] | None = None,
        missing: Sequence[Any] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
        n_jobs: int | None = None,
        fit_timeout: float | None = None,
        scheduler: str | None = None,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.members = members
        self.time_budget = time_budget
        self.max_trials = max_trials
        self.metric = metric
        self.voting = voting
        self.weights = weights
        self.ties = ties
        self.refit = refit
        self.folds = folds
        self.cv = cv
        self.fold_column = fold_column
        self.max_latency_ms = max_latency_ms
        self.positive_label = positive_label
        self.quantile = quantile
        self.bounds = bounds
        self.monotone = monotone
        self.costs = costs
        self.threshold = threshold
        self.select_top = select_top
        self.store_rows = store_rows
        self.exposure_column = exposure_column
        self.group_column = group_column
        self.time_column = time_column
        self.weight_column = weight_column
        self.features = features
        self.preprocessor = preprocessor
        self.drop = drop
        self.kinds = kinds
        self.missing = missing
        self.decimal = decimal
        self.date_order = date_order
        self.n_jobs = n_jobs
        self.fit_timeout = fit_timeout
        self.scheduler = scheduler
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune the members on all rows of `X`, and fit their vote.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            A pandas, Polars or Arrow table may contain strings, dates and missing values. A sparse matrix is
            converted to a dense array.
        y : array-like of shape (n_samples,)
            The target. Rows with a missing target are dropped.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights, which apply to the members, the vote and the metrics.
        groups : array-like of shape (n_samples,), optional
            Group labels. Rows of one group are always in the same fold.

        Returns
        -------
        self
            The fitted estimator.
        """
        self.__dict__.pop("ensemble_", None)  # a failed fit must not leave the previous model with the new `classes_`
        repair_import_hook()
        options = self._resolve_options()
        deadline = Deadline(options.budget_seconds)
        settings = build_training_settings(options)
        start_workers(settings.members, settings.execution)
        X = convert_to_pandas(_convert_to_dense(X))
        dataset, custom_folds = self._build_dataset(
            X,
            y,
            sample_weight,
            groups,
            options,
            find_required_columns(settings.members),
        )
        dataset, metric = apply_target_options(dataset, options)
        dataset = dataset if custom_folds else sample_dataset(dataset, settings)
        problem = prepare_problem(
            TrainTestSplit(dataset if custom_folds else group_duplicate_rows(dataset), None, "none"),
            metric,
            settings,
            budget_seconds=deadline.remaining_seconds,
            custom_folds=custom_folds,
        )
        result = fit_ensemble(problem, deadline=deadline, verbose=bool(self.verbose))
        self.ensemble_ = result.served_ensemble
        self.weights_ = result.served_ensemble.weights
        self.named_estimators_ = Bunch(
            **{
                candidate.name: MemberEstimator(result.selection_result.build_member_ensemble(index))
                for index, candidate in enumerate(result.selection_result.selector.candidates)
            }
        )
        self.scores_ = result.selection_result.compute_oof_scores()
        self.oof_predictions_ = build_oof_predictions(result.selection_result, dataset, X)
        self.trials_ = result.trials
        self.notes_ = [*result.notes, *result.warnings]
        self._journal = result.journal
        return self

    @property
    def studies_(self) -> dict[str, Any]:
        """Each member's `optuna.Study`, by name. Trial values have the sign of the optimized metric."""
        check_is_fitted(self)
        return parse_journal(self._journal)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the target.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted values.
        """
        rows = self._validate_input(X)
        return self.ensemble_.predict(rows)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's effect on the predictions, as fractions that sum to 1. It is computed on access."""
        check_is_fitted(self)
        return compute_feature_importances(self.ensemble_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.sparse = True
        tags.non_deterministic = self.max_trials is None or self.time_budget is not None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "ensemble_")

    def _resolve_options(self) -> CommandOptions:
        params = self.get_params(deep=False)
        del params["verbose"]
        cv = params.pop("cv")
        if cv is not None and (self.folds is not None or self.fold_column is not None):
            raise InputError("Set only one of cv, folds and fold_column, since each defines the folds.")
        if isinstance(cv, Integral):
            params["folds"] = cv
        elif cv is not None:
            params["time_column"] = self.time_column or "none"  # `cv` decides whether the rows are ordered in time
        seed = params.pop("random_state")
        if isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        return resolve_options("train", params | {"seed": seed})

    def _build_dataset(
        self, X: Any, y: Any, sample_weight: Any, groups: Any, options: CommandOptions, required_columns: Any
    ) -> tuple[Dataset, list[IndexSplit] | None]:
        """Return the dataset, and the folds of `cv` if it defines any."""
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        name = str(getattr(y, "name", None) or "target")
        y = column_or_1d(y.to_numpy() if isinstance(y, pd.Series) else y, warn=True)
        frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(_convert_to_array(X))
        check_consistent_length(frame, y, sample_weight, groups)
        if frame.empty:
            raise InputError(f"X must have at least one row and one column, but its shape is {frame.shape}.")
        self.n_features_in_ = frame.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(column, str) for column in frame.columns):
            self.feature_names_in_ = frame.columns.to_numpy(dtype=object)
        if (options.group_column and groups is not None) or (options.weight_column and sample_weight is not None):
            raise InputError(
                "groups and group_column are mutually exclusive, as are sample_weight and weight_column. "
                "Pass only one of each."
            )
        if sample_weight is not None:
            sample_weight = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
            if sample_weight.ndim != 1:
                raise InputError(f"sample_weight must have shape (n_samples,), but its shape is {sample_weight.shape}.")

        def parse_y(parse_options: ParseOptions, notes: list[str]) -> tuple[Target, np.ndarray]:
            # `y` is separate from `X`, so the decimal separator that was detected in `X` does not apply to it.
            return self._parse_target(name, y, replace(parse_options, decimal_separator=options.decimal or "."), notes)

        read_context = ReadContext()
        table = normalize_column_names(frame, read_context)
        dataset, _ = build_dataset(
            table,
            options,
            read_context,
            None,
            required_columns,
            target_parser=parse_y,
            sample_weight=sample_weight,
            groups=None if groups is None else pd.Series(np.asarray(groups), name="groups"),
        )
        dataset = replace(dataset, is_from_array=not hasattr(X, "columns"))
        if self.cv is None or isinstance(self.cv, Integral):
            return dataset, None
        if options.group_column:
            groups = table[find_column(options.group_column, list(table.columns), "group column")]
        return dataset, build_cv_folds(self.cv, dataset, frame, groups)

    def _parse_target(
        self, name: str, y: np.ndarray, parse_options: ParseOptions, notes: list[str]
    ) -> tuple[Target, np.ndarray]:
        """Return the target's description and its class indices or values, with NaN for unlabeled rows."""
        raise NotImplementedError

    def _validate_input(self, X: Any) -> Any:
        """Return `X` in a form that the ensemble accepts. Positional input must have `n_features_in_` columns."""
        if not hasattr(self, "ensemble_"):
            check_is_fitted(self)
        if isinstance(X := convert_to_pandas(_convert_to_dense(X)), pd.DataFrame):
            if hasattr(self, "feature_names_in_") or set(self.ensemble_.schema.names) <= set(map(str, X.columns)):
                return X
        elif isinstance(X, dict):
            return X
        if not (type(X) is np.ndarray and X.ndim == 2 and X.dtype.kind in "fiub"):
            X = _convert_to_array(X)
        if X.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input."
            )
        return X


def _convert_to_dense(X: Any) -> Any:
    """Return a sparse matrix as an array, and anything else unchanged."""
    if not issparse(X):
        return X
    check_available_memory(
        _DENSE_BYTES_PER_VALUE * math.prod(X.shape), f"The dense form of a sparse matrix of shape {X.shape}"
    )
    return X.toarray()


def _convert_to_array(X: Any) -> np.ndarray:
    has_strings = isinstance(X, list | tuple) and any(
        isinstance(value, str) for row in X[:1] for value in np.ravel(row)
    )
    return check_array(np.array(X, dtype=object) if has_strings else X, dtype=None, ensure_all_finite=False)


def _are_intervals(labels: np.ndarray) -> bool:
    """Return whether `labels` come from `pd.cut`, `pd.qcut` or `to_period`. scikit-learn rejects such classes."""
    return pd.api.types.infer_dtype(labels) in ("interval", "period")


@document_parameters
class TunedVotingClassifier(ClassifierMixin, _TunedVoting):
    """Tune several classifiers and learn a weighted vote over them.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    weights_ : dict of str to float
        The weights of the selected members, which sum to 1.
    named_estimators_ : Bunch
        Each member as a standalone estimator, by name.
    scores_ : dict of str to float
        The out-of-fold score of the ensemble and of each member.
    oof_predictions_ : DataFrame
        The ensemble's out-of-fold predictions for the validated rows, with the index of `X`.
    trials_ : list of Trial
        The parameters, score and state of every trial.
    studies_ : dict of str to optuna.Study
        Each member's study.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's effect on the predictions, as fractions that sum to 1.
    notes_ : list of str
        What was inferred about the table, and which members were excluded.
    ensemble_ : Ensemble
        The model that `save_model` stores. Its `predict` also returns the other outputs, such as "reasons".
    """

    def predict(self, X: Any) -> np.ndarray:
        """Predict class labels, applying the vote's threshold or cutoffs.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples,)
            The predicted labels, from `classes_`.
        """
        rows = self._validate_input(X)
        return self.classes_[self.ensemble_.predict_class_indices(rows)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`. Under hard voting, these are weighted vote fractions.
        """
        rows = self._validate_input(X)
        return self.ensemble_.predict_proba(rows)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)`.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.
        y : array-like of shape (n_samples,)
            The true labels.
        sample_weight : array-like of shape (n_samples,), optional
            Row weights.

        Returns
        -------
        float
            The weighted fraction of correct predictions.
        """
        check_is_fitted(self)
        if _are_intervals(self.classes_):
            return float(np.average(self.predict(X) == np.asarray(y), weights=sample_weight))
        return super().score(X, y, sample_weight)

    def _parse_target(
        self, name: str, y: np.ndarray, parse_options: ParseOptions, notes: list[str]
    ) -> tuple[Target, np.ndarray]:
        raw_values = pd.Series(y)
        is_labeled = ~pd.isna(y) & ~find_missing_tokens(
            raw_values, resolve_target_parse_options(name, raw_values, parse_options, notes)
        )
        labels = pd.Series(y[is_labeled]).infer_objects().to_numpy() if y.dtype == object else y[is_labeled]
        if labels.dtype.kind == "f" and not np.isfinite(labels).all():
            raise InputError(f"The target is infinite in row {np.isinf(y.astype(float)).argmax() + 1}. Correct y.")
        if not _are_intervals(labels):
            check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        classes = [label if isinstance(label, str | int | float) else str(label) for label in self.classes_.tolist()]
        validate_classes(name, classes, None)
        values = np.full(len(y), np.nan)
        values[is_labeled] = codes
        return Target(Column(name, "category"), tuple(classes), ""), values


@document_parameters
class TunedVotingRegressor(RegressorMixin, _TunedVoting):
    """Tune several regressors and learn a weighted mean of them.

    Attributes
    ----------
    weights_ : dict of str to float
        The weights of the selected members, which sum to 1.
    named_estimators_ : Bunch
        Each member as a standalone estimator, by name.
    scores_ : dict of str to float
        The out-of-fold score of the ensemble and of each member.
    oof_predictions_ : DataFrame
        The ensemble's out-of-fold predictions for the validated rows, with the index of `X`.
    trials_ : list of Trial
        The parameters, score and state of every trial.
    studies_ : dict of str to optuna.Study
        Each member's study.
    feature_importances_ : ndarray of shape (n_features,)
        Each column's effect on the predictions, as fractions that sum to 1.
    notes_ : list of str
        What was inferred about the table, and which members were excluded.
    ensemble_ : Ensemble
        The model that `save_model` stores. Its `predict` also returns the other outputs, such as "reasons".
    """

    def predict_interval(self, X: Any, coverage: float = 0.9) -> pd.DataFrame:
        """Predict the target with a conformal prediction interval.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.
        coverage : float, default=0.9
            The expected fraction of rows whose target is inside the interval.

        Returns
        -------
        DataFrame of shape (n_samples, 3)
            The columns `prediction`, `lower` and `upper`.
        """
        rows = self._validate_input(X)
        return self.ensemble_.predict(rows, "interval", coverage)

    def predict_quantiles(self, X: Any, quantiles: Sequence[float] = DEFAULT_QUANTILES) -> pd.DataFrame:
        """Predict quantiles of the target, which never cross.

        Parameters
        ----------
        X : DataFrame, array-like or sparse matrix of shape (n_samples, n_features)
            The rows to predict.
        quantiles : sequence of float, default=(0.1, 0.5, 0.9)
            The levels, each between 0 and 1.

        Returns
        -------
        DataFrame of shape (n_samples, n_quantiles)
            A column for each level in ascending order, such as `q0.1`.
        """
        rows = self._validate_input(X)
        return self.ensemble_.predict(rows, "quantiles", quantiles=quantiles)

    def _parse_target(
        self, name: str, y: np.ndarray, parse_options: ParseOptions, notes: list[str]
    ) -> tuple[Target, np.ndarray]:
        return parse_target(name, pd.Series(y), parse_options, "regression", False, notes)
