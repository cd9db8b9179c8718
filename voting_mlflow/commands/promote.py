"""The `promote` command: an out-of-sample comparison of a version with the champion."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from voting_mlflow.commands.evaluate import resolve_evaluation_metric
from voting_mlflow.commands.inputs import (
    INHERITED_ROLES,
    apply_inherited_roles,
    apply_source_options,
    fetch_table,
    prefix_errors_with_path,
)
from voting_mlflow.commands.operating_points import build_decision_metric, get_decision_options
from voting_mlflow.data.alignment import build_aligned_dataset, build_read_context
from voting_mlflow.data.dataset import Dataset
from voting_mlflow.data.splits import group_duplicate_rows
from voting_mlflow.data.target import UnknownClassError
from voting_mlflow.ensemble.provenance import PredictionAvailability, Provenance, extract_recorded_options
from voting_mlflow.ensemble.selection import measure_row_latency_ms
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.evaluation.comparison import (
    MIN_COMPARISON_ROW_COUNT,
    ModelComparison,
    ModelPredictions,
    PromotionCriteria,
    PromotionDecision,
    select_recent_rows,
)
from voting_mlflow.evaluation.scores import predict_constant_baseline
from voting_mlflow.flavor.loading import validate_model_uri
from voting_mlflow.io.layout import SamplingOptions
from voting_mlflow.metrics.scoring import GroundTruth, Predictions
from voting_mlflow.options import CommandOptions, document_options, resolve_options
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.parsing import parse_level
from voting_mlflow.runtime.schema import Schema
from voting_mlflow.tracking.models import ModelSource, fetch_ensemble, resolve_model_source
from voting_mlflow.tracking.promotion import promote_version, roll_back_champion
from voting_mlflow.tracking.provenance import read_lineage, read_provenance
from voting_mlflow.tracking.store import TrackingClient, open_store

_MAX_COMPARED_ROW_COUNT = 200_000
_MAX_TABLE_BYTES = 200 * 10**6  # a larger table is streamed into a sample
# These do not affect what is learned. The data is compared by its digest.
_NON_TRAINING_OPTIONS = {
    *("data", "query", "table_version", "test_data", "model_name", "experiment", "output", "n_jobs", "scheduler"),
    *("promote", "alias", "min_gain", "latency_limit_ms", "run_name", "tags", "register"),
    *("quantiles", "input_schema"),
}
_RETRAINED_ROW_OPTIONS = {"holdout", "train_on_holdout"}  # with these, `retrain` can fit other rows of the same data


@document_options("promote")
def promote(model_uri: Any = None, data: Any = None, **arguments: Any) -> PromotionDecision:
    """Move `alias` to a version if its out-of-sample predictions are better than the champion's.

    Returns
    -------
    PromotionDecision
        Whether it was `promoted`, the `reason`, the number of `rows` compared, and the scores with the gain's interval.
    """
    options = resolve_options("promote", {"model_uri": model_uri, "data": data, **arguments})
    options.require_options("model_uri")
    if not options.rollback:  # a rollback names no version
        validate_model_uri(str(options.model_uri))
    if options.data is not None and options.test_data is not None:
        if not _is_passed(arguments.get("test_data")):  # a config file's test_data is meant for training
            options = replace(options, test_data=None)
        elif _is_passed(data):
            raise InputError("promote takes either data or test_data, but both were passed. Pass one of them.")
    with open_store() as client:
        if not options.rollback:
            options.require_options("data" if options.test_data is None else "test_data")
            return run_promotion(client, options)
        name = str(options.model_uri).removeprefix("models:/").replace("@", "/").partition("/")[0]
        name = str(resolve_model_source(client, f"models:/{name}/latest").name)
        return roll_back_champion(client, name, alias=options.alias, dry_run=options.dry_run)


def _is_passed(argument: Any) -> bool:
    """Return whether `argument` is set. `mlflow run` passes an empty string for an unset parameter."""
    return bool(argument) if isinstance(argument, str) else argument is not None


def run_promotion(
    client: TrackingClient, options: CommandOptions, *, is_training_table: bool = False
) -> PromotionDecision:
    """Compare the version `options.model_uri` with the champion, and move the alias if it is better.

    If `is_training_table`, `data` is the challenger's training data, so rows without a stored prediction are excluded.
    `options.test_data` replaces `options.data`, and is the user's statement that no version was trained on its rows.
    """
    if options.test_data is not None:
        if options.data is not None:  # these describe the table that is replaced
            options = replace(options, query=None, table_version=None)
        options = replace(options, data=options.test_data)
    ensemble, source = fetch_ensemble(client, str(options.model_uri))
    if source.name is None or source.version is None:
        raise InputError("Only a registered version can be promoted. Pass a model_uri such as models:/churn/2.")

    def decide_promotion(champion_version: str | None) -> PromotionDecision:
        try:
            challenger = _load_version(client, ensemble, source)
            champion = (
                _load_champion(client, f"models:/{source.name}/{champion_version}", ensemble)
                if champion_version
                else None
            )
            comparison = _build_comparison(challenger, champion, options, is_training_table)
        except (_NotComparableError, UnknownClassError) as error:
            return PromotionDecision(promoted=False, reason=str(error), rows=getattr(error, "row_count", 0))
        decision = comparison.decide_promotion(
            PromotionCriteria(min_gain=options.min_gain, latency_limit_ms=options.latency_limit_ms)
        )
        # A test over rows cannot detect a lucky seed: with enough rows, any two fits differ significantly.
        if decision.promoted and champion and not options.min_gain and _differ_only_by_seed(challenger, champion):
            reason = (
                f"It differs from the champion, version {champion.number}, only by its seed, so its gain of "
                f"{decision.gain:.2g} is due to chance. Pass min_gain to accept such a gain."
            )
            return replace(decision, promoted=False, reason=reason)
        return decision

    return promote_version(
        client, source.name, source.version, decide_promotion, alias=options.alias, dry_run=options.dry_run
    )


class _NotComparableError(Exception):
    """The versions cannot be compared on this data, which rejects the challenger without failing the command."""

    def __init__(self, reason: str, row_count: int = 0) -> None:
        super().__init__(reason)
        self.row_count = row_count


@dataclass(frozen=True)
class _ModelVersion:
    number: str | None
    ensemble: Ensemble
    provenance: Provenance | None
    lineage: dict[str, Any]

    @property
    def options(self) -> dict[str, Any]:
        return (
            self.provenance.row_index.options
            if self.provenance
            else extract_recorded_options(self.lineage.get("config", {}))
        )

    def get_predictions(
        self, data: Dataset, availability: PredictionAvailability, row_indices: np.ndarray
    ) -> ModelPredictions:
        """Return the stored out-of-sample prediction of each row that has one, and a new prediction for the rest."""
        if self.provenance is None:
            predictions = Predictions.from_ensemble(self.ensemble, data.rows.take(row_indices))
            return ModelPredictions(
                predictions=predictions, is_used_in_selection=availability.is_used_in_selection[row_indices]
            )
        stored_indices = availability.stored_indices[row_indices]
        stored_predictions = self.provenance.predictions
        predictions = Predictions(
            stored_predictions.scores[stored_indices].astype(np.float64),
            stored_predictions.point_predictions[stored_indices],
        )
        if (is_new := stored_indices < 0).any():
            new_predictions = Predictions.from_ensemble(self.ensemble, data.rows.take(row_indices[is_new]))
            predictions.scores[is_new] = new_predictions.scores
            predictions.point_predictions[is_new] = new_predictions.point_predictions
        return ModelPredictions(
            predictions=predictions,
            is_used_in_selection=availability.is_used_in_selection[row_indices],
            oof_row_count=self.provenance.row_index.oof_row_count,
            trial_count=self.provenance.row_index.trial_count,
        )


def _load_version(client: TrackingClient, ensemble: Ensemble, source: ModelSource) -> _ModelVersion:
    provenance = read_provenance(client, source, ensemble.vote)
    return _ModelVersion(source.version, ensemble, provenance, read_lineage(client, source.uri))


def _require_complete_provenance(version: _ModelVersion) -> None:
    if version.provenance and version.provenance.is_complete_for(version.ensemble):
        return
    subject = f"version {version.number}"
    if version.provenance:
        names = [
            name for name in version.provenance.row_index.unrecorded_members or () if name in version.ensemble.weights
        ]
        subject = f"{format_values(names)} in {subject}"
    raise _NotComparableError(
        f"The training rows of {subject} were not recorded, so any row of data may be one of them. "
        "Pass rows that no version was trained on as test_data."
    )


def _differ_only_by_seed(challenger: _ModelVersion, champion: _ModelVersion) -> bool:
    if not (challenger.lineage and champion.lineage):
        return False
    challenger_lineage = challenger.lineage
    champion_lineage = champion.lineage
    option_names = (challenger_lineage["config"].keys() | champion_lineage["config"].keys()) - _NON_TRAINING_OPTIONS
    changed_options = {
        name for name in option_names if challenger_lineage["config"].get(name) != champion_lineage["config"].get(name)
    }
    # `retrain` inherits the other options, but seeds its fits differently from the search.
    is_retrained_champion = (challenger_lineage.get("parent") or {}).get("run_id") == champion_lineage["run_id"]
    return (
        (changed_options == {"seed"} or (is_retrained_champion and not changed_options & _RETRAINED_ROW_OPTIONS))
        and challenger_lineage["data"]["digest"] == champion_lineage["data"]["digest"]
        and challenger_lineage["code"] == champion_lineage["code"]
    )


def _load_champion(client: TrackingClient, uri: str, challenger: Ensemble) -> _ModelVersion:
    try:
        ensemble, source = fetch_ensemble(client, uri)
        labels = [[parse_level(label) for label in model.classes] for model in (challenger, ensemble)]
        if labels[0] != labels[1]:
            challenger_text, champion_text = (format_values(model_labels) or "none" for model_labels in labels)
            raise _NotComparableError(f"Its classes, {challenger_text}, differ from the champion's, {champion_text}.")
        return _load_version(client, ensemble, source)
    except InputError as error:
        raise _NotComparableError(f"The champion, {uri}, cannot be compared. {error}") from None


def _build_comparison(
    challenger: _ModelVersion, champion: _ModelVersion | None, options: CommandOptions, is_training_table: bool
) -> ModelComparison:
    versions = [challenger, champion] if champion else [challenger]
    if options.test_data is None:
        for version in versions:
            _require_complete_provenance(version)
    if options.costs and challenger.ensemble.target.task != "binary":
        raise InputError(f"costs requires two classes, but the task is {challenger.ensemble.target.task}. Omit it.")
    # A group or weight column of either version applies to both.
    training_options = [version.options for version in versions]
    roles = {
        role: getattr(options, role) or next(filter(None, (recorded[role] for recorded in training_options)), None)
        for role in INHERITED_ROLES
    }
    time_columns = (version.provenance.row_index.time_column for version in versions if version.provenance)
    time_column = next(filter(None, time_columns), None)
    if time_column not in challenger.ensemble.schema.names:  # it is not a feature, so it is read only as a role
        roles["time_column"] = time_column
    datasets, source_row_count = _load_datasets(challenger, champion, options, roles, is_training_table)
    datasets = _attach_times(datasets, time_column)
    if roles["group_column"] and datasets[0].groups is None and options.test_data is None:
        raise _NotComparableError(
            f"The data lacks the group column {quote_value(roles['group_column'])}, so rows of a version's training "
            "groups cannot be distinguished from new ones. Add it, or set group_column to another column."
        )
    availabilities = [
        version.provenance.get_availability(data, group_column=roles["group_column"])
        if version.provenance
        else PredictionAvailability.from_unseen_rows(len(data))
        for version, data in zip(versions, datasets, strict=True)
    ]
    if not all(version.provenance for version in versions):  # the time range of its training rows is unknown too
        availabilities = [
            replace(availability, has_lookahead=np.zeros_like(availability.has_lookahead))
            for availability in availabilities
        ]
    comparable_indices = _select_comparable_rows(availabilities, is_training_table)
    recent_indices = _exclude_old_rows(comparable_indices, datasets[0], versions)
    row_indices = recent_indices[:: 1 + len(recent_indices) // _MAX_COMPARED_ROW_COUNT]
    if len(row_indices) < len(recent_indices):
        source_row_count = source_row_count or len(datasets[0])
    compared_data = group_duplicate_rows(datasets[0].take(row_indices))
    ground_truth = GroundTruth.from_dataset(compared_data)
    metric = resolve_evaluation_metric(
        challenger.ensemble, options, {"config": training_options[0]}, is_weighted=compared_data.weights is not None
    )
    if champion:
        baseline = champion.get_predictions(datasets[1], availabilities[1], row_indices)
        baseline_name = f"the champion, version {champion.number}"
    else:
        baseline = ModelPredictions(
            predictions=predict_constant_baseline(ground_truth, metric),
            is_used_in_selection=np.zeros(len(row_indices), dtype=bool),
        )
        baseline_name = "a constant guess"
    comparison = ModelComparison(
        ground_truth=ground_truth,
        groups=compared_data.groups,
        metric=metric,
        challenger=challenger.get_predictions(datasets[0], availabilities[0], row_indices),
        baseline=baseline,
        baseline_name=baseline_name,
        latency_ms=measure_row_latency_ms(challenger.ensemble),
        seed=options.seed,
        is_recent_subset=len(recent_indices) < len(comparable_indices),
        source_row_count=source_row_count,
    )
    return _add_decision_metrics(comparison, challenger, champion, options) if champion else comparison


def _add_decision_metrics(
    comparison: ModelComparison, challenger: _ModelVersion, champion: _ModelVersion, options: CommandOptions
) -> ModelComparison:
    challenger_options = get_decision_options(challenger.ensemble, challenger.options)
    champion_options = get_decision_options(champion.ensemble, champion.options)
    if options.costs:
        metrics = [build_decision_metric(challenger.ensemble, {"costs": options.costs})]
    else:
        metrics = [
            build_decision_metric(challenger.ensemble, challenger_options),
            build_decision_metric(champion.ensemble, champion_options),
        ]
    return replace(
        comparison,
        decision_metrics=tuple(filter(None, metrics)),
        new_decision_metric=metrics[0] if challenger_options != champion_options else None,
    )


def _load_datasets(
    challenger: _ModelVersion,
    champion: _ModelVersion | None,
    options: CommandOptions,
    roles: dict[str, Any],
    is_training_table: bool,
) -> tuple[list[Dataset], int | None]:
    """Return the same rows parsed with each version's schema and, if they are a sample, the source's row count.

    The table is read once, because a query may return other rows or another order the next time.
    """
    target = challenger.ensemble.target
    # With the `max_rows` that training recorded, its table gives the same sample again.
    sampling = SamplingOptions(
        max_row_count=options.max_rows,
        max_bytes=None if is_training_table or not isinstance(options.data, str) else _MAX_TABLE_BYTES,
        target=options.target or target.column.name,
        group_column=roles["group_column"],
        task=target.task,
        seed=options.seed,
    )
    context = replace(
        apply_source_options(build_read_context(challenger.ensemble.schema, options), options), sampling=sampling
    )
    table = fetch_table(options.data, context)
    options = apply_inherited_roles(options, roles, table)

    def parse_table(schema: Schema) -> Dataset:
        with prefix_errors_with_path(options.data):
            return build_aligned_dataset(schema, target, table, options, context)

    data = parse_table(challenger.ensemble.schema)
    if champion is None:
        return [data], context.source_row_count
    if champion.ensemble.schema.columns == data.schema.columns:
        return [data, data], context.source_row_count
    try:
        return [data, parse_table(champion.ensemble.schema)], context.source_row_count
    except InputError as error:
        raise _NotComparableError(
            f"The champion, version {champion.number}, cannot be compared on this data. {error}"
        ) from None


def _attach_times(datasets: list[Dataset], name: str | None) -> list[Dataset]:
    time_values = (
        data.rows.numbers[:, data.schema.get_column_index(column)]
        for data in datasets
        for column in data.schema.numeric_columns
        if column.name == name
    )
    times = next(time_values, datasets[0].times)
    return [replace(data, times=times, time_column=name) for data in datasets]


def _select_comparable_rows(availabilities: list[PredictionAvailability], is_training_table: bool) -> np.ndarray:
    """Return the rows that both versions predict out of sample, with both or neither trained on later rows."""
    is_comparable = np.all(
        [
            availability.is_usable & (availability.has_lookahead == availabilities[0].has_lookahead)
            for availability in availabilities
        ],
        axis=0,
    )
    row_indices = np.flatnonzero(is_comparable & availabilities[0].is_stored if is_training_table else is_comparable)
    if len(row_indices) < MIN_COMPARISON_ROW_COUNT:
        raise _NotComparableError(
            f"Too few rows are out of sample for both versions: {len(row_indices)} of {len(is_comparable):,}, but "
            f"{MIN_COMPARISON_ROW_COUNT} are required. A version was trained on the others, on their groups or on "
            "later rows. Pass new rows as data.",
            len(row_indices),
        )
    return row_indices


def _exclude_old_rows(row_indices: np.ndarray, data: Dataset, versions: list[_ModelVersion]) -> np.ndarray:
    """Return the recent rows among `row_indices`, or all of them if `data` has no time order."""
    if data.times is None:
        return row_indices
    training_indexes = [version.provenance.row_index for version in versions if version.provenance]
    training_end_times = [
        index.max_timestamp
        for index in training_indexes
        if index.max_timestamp is not None and index.time_column == data.time_column
    ]
    return row_indices[select_recent_rows(data.times[row_indices], training_end_times)]
