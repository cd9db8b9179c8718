"""The `ModelFamily` interface, with the inputs and the output of one fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from voting_mlflow.data.privacy import PrivacyPolicy
from voting_mlflow.families.clock import read_fit_clock
from voting_mlflow.metrics.losses import TrainingLoss
from voting_mlflow.runtime.features.transforms import IDENTITY_TRANSFORM
from voting_mlflow.runtime.predictors.base import EncodedBatch, Predictor

Params = dict[str, Any]
# A portfolio entry with at least this priority runs only once the scheduler allocates more time to its family.
DEFERRED_PRIORITY = 100
_BASE_VALUE_COUNT = 8_000_000  # a smaller feature matrix is charged as this size in `compute_max_row_count`
_MIN_ROW_LIMIT = 50_000


@dataclass(frozen=True)
class ParamRange:
    """The search range of a numeric hyperparameter. Values are integers if both bounds are integers."""

    low: float
    high: float
    log: bool = True


ParamSpace = dict[str, ParamRange | list[Any]]


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata:
    """The dataset properties and the time budget from which a family derives its hyperparameters."""

    row_count: int  # training rows in one fit
    feature_count: int  # excluding the pair features, which follow the others in the feature matrix
    pair_count: int
    transform_feature_counts: dict[str, int]  # by transform name
    level_counts: tuple[tuple[int, int], ...]  # (feature index, level count) for each categorical feature
    class_count: int  # 0 for a regression
    fit_budget_seconds: float  # the maximum duration of one fit of a family whose `time_fraction` is 1
    has_time_budget: bool = True  # if False, `fit_budget_seconds` is only an upper limit and does not enlarge models
    is_time_ordered: bool = False  # if True, each fold validates on later rows, and the latest fold is first
    privacy: PrivacyPolicy = field(default_factory=PrivacyPolicy)
    monotone: dict[int, int] = field(default_factory=dict)  # constraint on the raw score (-1 or 1), by feature index

    def count_tree_features(self, params: Params) -> int:
        """Return the number of input features of a tree family with the hyperparameters `params`."""
        return self.feature_count + self.pair_count * params.get("pairs", False)

    @property
    def output_count(self) -> int:
        """The number of scores per row, which is 1 for regression and binary classification."""
        return self.class_count if self.class_count > 2 else 1


@dataclass(frozen=True, kw_only=True)
class ResourceIncrease:
    """The change in resources when a trial is promoted from a low-fidelity rung to a higher one."""

    previous_metadata: DatasetMetadata
    round_count: int  # on the previous rung
    time_factor: float  # the multiplier of the fit time that remains after the increase in the row count


@dataclass(frozen=True)
class DataSubset:
    """The training rows or the validation rows of a fold."""

    full_batch: EncodedBatch  # all rows of the dataset
    row_indices: np.ndarray  # (rows,) into `full_batch`
    y: np.ndarray  # (rows,) class indices, or standardized target values
    weights: np.ndarray  # (rows,) with a mean of about 1

    def __len__(self) -> int:
        return len(self.row_indices)

    def to_batch(self) -> EncodedBatch:
        """Return a copy of this subset's rows of `full_batch`."""
        return self.full_batch.take(self.row_indices)

    def subsample_rows(self, max_row_count: int, seed: int) -> DataSubset:
        """Return a random sample of at most `max_row_count` rows, in their original order."""
        if len(self) <= max_row_count:
            return self
        indices = np.sort(np.random.default_rng(seed).permutation(len(self))[:max_row_count])
        return DataSubset(self.full_batch, self.row_indices[indices], self.y[indices], self.weights[indices])

    def get_matrix(self, transform_name: str) -> np.ndarray:
        """Return the transformed features, of shape (rows, features). A small dataset is transformed only once."""
        if (
            transform_name == IDENTITY_TRANSFORM
            or len(self.full_batch.features) * len(self.full_batch.transforms[transform_name].steps) < 5_000_000
        ):
            return self.full_batch.get_matrix(transform_name)[self.row_indices]
        return self.full_batch.transforms[transform_name].transform(self.full_batch.features[self.row_indices])

    def encode_targets(self, class_count: int) -> np.ndarray:
        """Return float32 targets of shape (rows, outputs): one-hot for more than two classes, otherwise `y`."""
        return np.eye(class_count, dtype=np.float32)[self.y] if class_count > 2 else self.y.astype(np.float32)[:, None]


@dataclass(frozen=True)
class FitContext:
    """All inputs of one fit, other than the hyperparameters."""

    train: DataSubset
    valid: DataSubset | None  # for early stopping; None in a refit on all rows
    metadata: DatasetMetadata
    seed: int
    loss: TrainingLoss = field(default_factory=TrainingLoss)  # the squared error or one of `supported_losses`
    round_count: int | None = None  # for a refit on all rows, extrapolated from the folds
    deadline: float = math.inf  # on `read_fit_clock`; an iterative fit then stops and returns its best model
    cache: dict[Any, Any] = field(default_factory=dict)  # shared by the fits of one fold in one worker
    thread_count: int = 1
    # The cross-fitting partition of each row of the dataset, by period or by group. None selects random partitions.
    partitions: np.ndarray | None = None

    @property
    def is_past_deadline(self) -> bool:
        return read_fit_clock() > self.deadline


@dataclass(frozen=True)
class FitOutput:
    """The exported predictor of one fit, and the information needed to validate and calibrate it."""

    predictor: Predictor
    predict_reference: Callable[[EncodedBatch], Any] | None  # computes the same scores with the training library
    link_type: str  # the type of a classifier's scores: "logits", "shares" or "probabilities"
    round_count: int | None = None
    notes: tuple[str, ...] = ()
    derived_params: Params = field(default_factory=dict)  # hyperparameters that the fit set or changed


class ModelFamily(ABC):
    """A learning algorithm, with its search space, its cost model and its export to a runtime predictor."""

    libraries: ClassVar[tuple[str, ...]] = ()  # imported in workers before the first fit is timed
    install_extra: ClassVar[str | None] = None  # a family that requires an extra runs only if `members` lists it
    default_params: ClassVar[Params] = {}  # hyperparameters that are not searched, but that users may override
    param_aliases: ClassVar[dict[str, str]] = {}  # maps the library's aliases to the names used here
    averages_folds: ClassVar[bool] = True  # if False, the served model is refitted on all rows
    is_iterative: ClassVar[bool] = False
    scales_target: ClassVar[bool] = True
    supports_monotone: ClassVar[bool] = False  # if False, it does not receive the constrained features
    supported_losses: ClassVar[frozenset[str]] = frozenset()  # regression losses other than the squared error
    is_custom: ClassVar[bool] = False  # user code: its cost is unknown, it may hang, and it receives raw columns
    seed_averaging_gain: ClassVar[float] = 0.0  # the gain from averaging several seeds, relative to that of `mlp`
    round_count_exponent: ClassVar[float] = 0.45  # the optimal round count grows as row_count ** exponent
    row_dependent_params: ClassVar[tuple[str, ...]] = ()  # derived hyperparameters that a refit on more rows reuses
    time_fraction: ClassVar[float] = 1.0  # of `fit_budget_seconds`; a slower fit is trained on a subsample
    max_row_count: ClassVar[float] = math.inf
    matrix_size_factor: ClassVar[int] = 2  # the maximum size of a transformed matrix, relative to that of the features
    export_tolerance: ClassVar[float] = 1e-4  # between exported and reference scores, relative to the largest score
    max_mismatch_fraction: ClassVar[float] = 0.0  # the fraction of rows that may exceed `export_tolerance`

    @abstractmethod
    def get_search_space(self, metadata: DatasetMetadata) -> ParamSpace:
        """Return the range or the choices of each searched hyperparameter."""

    @abstractmethod
    def get_portfolio(self, metadata: DatasetMetadata) -> list[tuple[float, Params]]:
        """Return the (priority, params) to evaluate before sampling. The lowest priority of any family runs first."""

    def get_library_param_names(self) -> set[str]:
        """Return the names of the library's parameters that users may pass through."""
        return set()

    def compute_class_weights(self, params: Params, y: np.ndarray, class_count: int) -> np.ndarray | None:
        """Return the class weights that `params` imply, of shape (classes,), or None if they are uniform."""
        return None

    def scale_params_to_budget(self, metadata: DatasetMetadata, params: Params) -> Params:
        """Return a portfolio entry's `params`, adjusted so that a fit takes about `metadata.fit_budget_seconds`."""
        return params

    def scale_params_to_rung(self, metadata: DatasetMetadata, params: Params, increase: ResourceIncrease) -> Params:
        """Return a promoted trial's `params`, adjusted to the resources of the higher rung."""
        return params

    def compute_max_row_count(self, metadata: DatasetMetadata, params: Params) -> float:
        """Return `max_row_count`, reduced so that the matrix of the transform `inputs` has a bounded size."""
        if self.is_custom or not (column_count := self.count_matrix_columns(metadata, params)):
            return self.max_row_count
        value_count = self.matrix_size_factor * max(_BASE_VALUE_COUNT, metadata.row_count * metadata.feature_count)
        return min(self.max_row_count, max(_MIN_ROW_LIMIT, value_count // column_count))

    def count_matrix_columns(self, metadata: DatasetMetadata, params: Params) -> int:
        """Return the column count of the transformed matrix that a fit keeps in memory, or 0 if there is none."""
        return metadata.transform_feature_counts.get(params.get("inputs", ""), 0)

    @abstractmethod
    def estimate_fit_seconds(self, metadata: DatasetMetadata, params: Params) -> float:
        """Return the approximate duration of one fit on one core. The search corrects it with measured durations."""

    @abstractmethod
    def fit(self, context: FitContext, params: Params) -> FitOutput:
        """Train one model on `context.train` and export it."""


@dataclass
class EarlyStopping:
    """Tracks the best validation loss of an iterative fit."""

    early_stopping_rounds: float
    best_loss: float = math.inf
    best_round: int = 0

    def record_loss(self, round_count: int, loss: float) -> bool:
        """Record the validation loss after `round_count` rounds, and return whether it is the best so far."""
        if is_best := loss < self.best_loss - 1e-5 or not self.best_round:
            self.best_loss = loss
            self.best_round = round_count
        return is_best

    def should_stop(self, round_count: int) -> bool:
        """Return whether the loss has not improved for `early_stopping_rounds` plus 15% of `best_round`."""
        return round_count - self.best_round > self.early_stopping_rounds + 0.15 * self.best_round


def resolve_class_weights(
    params: Mapping[str, Any], y: np.ndarray, class_count: int, labels: np.ndarray | None = None
) -> np.ndarray | None:
    """Return the class weights that scikit-learn, LightGBM, XGBoost or CatBoost `params` imply, or None if uniform."""
    class_weight = params.get("class_weight", params.get("class_weights"))
    class_sizes = np.maximum(np.bincount(y, minlength=class_count), 1)
    weights = np.ones(class_count)
    if (
        isinstance(class_weight, str)
        or (params.get("is_unbalance") and class_count == 2)
        or params.get("auto_class_weights") == "Balanced"
    ):
        weights = 1 / class_sizes
    elif params.get("auto_class_weights") == "SqrtBalanced":
        weights = 1 / np.sqrt(class_sizes)
    elif isinstance(class_weight, Mapping) and labels is not None:
        weights = np.array([class_weight.get(label, 1.0) for label in labels.tolist()], dtype=np.float64)
    elif isinstance(class_weight, list | tuple) and len(class_weight) == class_count:
        weights = np.array(class_weight, dtype=np.float64)
    if class_count == 2:
        weights[1] *= params.get("scale_pos_weight") or 1.0
    return weights if np.ptp(weights) > 0 else None
