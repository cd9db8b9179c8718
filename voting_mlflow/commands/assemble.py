"""The `assemble` command: a vote over logged models, none of which is refitted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.commands.inputs import (
    count_training_overlap,
    describe_data,
    load_table,
    pin_source_options,
    require_storable,
    restore_source_indices,
    split_train_test,
    validate_output_for_task,
)
from voting_mlflow.commands.operating_points import inherit_decision_options
from voting_mlflow.commands.publishing import open_run, promote_if_requested, publish_run
from voting_mlflow.commands.results import RunResult, print_result_if_verbose
from voting_mlflow.data.dataset import Dataset, build_dataset, resolve_column_types
from voting_mlflow.data.splits import TrainTestSplit, compute_holdout_indices, group_duplicate_rows
from voting_mlflow.ensemble.fitting import SelectionResult, select_ensemble
from voting_mlflow.ensemble.pretrained import (
    PretrainedModel,
    PretrainedPredictions,
    add_member_classes,
    predict_pretrained,
)
from voting_mlflow.ensemble.provenance import build_training_row_index
from voting_mlflow.ensemble.selection import VoteSettings
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.evaluation.training_report import build_training_report
from voting_mlflow.families.specs import resolve_explicit_weights
from voting_mlflow.features.background import build_input_example
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.metrics.resolution import apply_target_options
from voting_mlflow.metrics.scoring import GroundTruth, Metric
from voting_mlflow.options import CommandOptions, document_options, resolve_options
from voting_mlflow.runtime.ensemble import Ensemble, Target
from voting_mlflow.tracking.lineage import RunInputs, serialize_options
from voting_mlflow.tracking.members import FetchedMember, fetch_members
from voting_mlflow.tracking.publishing import RunPublisher
from voting_mlflow.tracking.store import TrackingClient, open_store
from voting_mlflow.training.problem import build_template_ensemble, preprocess_dataset

_MIN_ROW_COUNT = 10
_PREPROCESSING_BUDGET_SECONDS = 1.0  # only the prediction intervals use these features


@dataclass(frozen=True, kw_only=True)
class AssemblySplit:
    """The rows that the weights are fitted on, and those that the vote is scored on."""

    training_indices: np.ndarray  # the rows to fit the weights on
    split: TrainTestSplit
    holdout_scores: dict[str, np.ndarray]  # by member, from fits that excluded the holdout; empty without one


def split_assembly_rows(
    data: Dataset,
    predict_members: Callable[[Dataset], list[PretrainedPredictions]],
    members: list[PretrainedPredictions],
    options: CommandOptions,
) -> AssemblySplit:
    """Split the rows that have out-of-sample predictions from every member.

    `members` are the predictions for `data`, and `predict_members` returns them for another dataset.
    """
    usable_indices = np.flatnonzero(np.all([member.availability.is_usable for member in members], axis=0))
    if len(usable_indices) < min(_MIN_ROW_COUNT, len(data)):
        raise InputError(
            f"Only {len(usable_indices)} rows are unseen by all members or have a stored out-of-sample prediction, "
            "and weights can be fitted only on such rows. Pass data that the members were not trained on."
        )
    holdout_row_count = options.get_holdout_fraction(len(data)) * len(usable_indices)
    if options.test_data is None and holdout_row_count:
        return _split_independent_holdout(data, members, usable_indices, holdout_row_count, options.seed)
    split = split_train_test(data.take(usable_indices), options)
    if split.holdout is None:
        return AssemblySplit(training_indices=usable_indices, split=split, holdout_scores={})
    members = predict_members(split.holdout)
    is_trained = np.any(
        [member.availability.is_in_training & ~member.availability.is_independent for member in members], axis=0
    )
    holdout_indices = np.flatnonzero(~is_trained)
    notes = split.train.notes
    if overlap_count := count_training_overlap(is_trained):
        notes += (
            f"{overlap_count:,} of the {len(is_trained):,} test rows are excluded: a member was trained on them.",
        )
    split = replace(split, train=replace(split.train, notes=notes), holdout=split.holdout.take(holdout_indices))
    return AssemblySplit(
        training_indices=usable_indices, split=split, holdout_scores=_select_scores(members, holdout_indices)
    )


def _split_independent_holdout(
    data: Dataset, members: list[PretrainedPredictions], usable_indices: np.ndarray, holdout_row_count: float, seed: int
) -> AssemblySplit:
    """Return a split whose holdout has only rows that no member was trained or tuned on."""
    independent_indices = np.flatnonzero(np.all([member.availability.is_independent for member in members], axis=0))
    training_indices = np.setdiff1d(usable_indices, independent_indices)
    holdout_indices = independent_indices
    method = "the rows that no member was tuned on"
    if len(independent_indices) > 1.5 * holdout_row_count or (
        len(training_indices) < _MIN_ROW_COUNT and len(independent_indices) > holdout_row_count
    ):
        split, method = compute_holdout_indices(
            data.take(independent_indices), holdout_row_count / len(independent_indices), seed
        )
        training_indices = np.union1d(training_indices, independent_indices[split.train])
        holdout_indices = independent_indices[split.valid]
    if data.times is not None:  # weights that were fitted on later rows would leak into earlier ones
        holdout_indices = holdout_indices[
            data.times[holdout_indices] > np.delete(data.times, independent_indices).max(initial=-np.inf)
        ]
    holdout = data.take(holdout_indices) if len(holdout_indices) else None
    return AssemblySplit(
        training_indices=training_indices,
        split=TrainTestSplit(data.take(training_indices), holdout, method),
        holdout_scores=_select_scores(members, holdout_indices) if holdout else {},
    )


def _select_scores(members: list[PretrainedPredictions], row_indices: np.ndarray) -> dict[str, np.ndarray]:
    return {member.name: member.scores[row_indices] for member in members}


@document_options("assemble")
def assemble(
    data: Any = None, target: str | None = None, members: Any = None, *, verbose: bool = True, **arguments: Any
) -> RunResult:
    """Fit a vote over logged or registered models, score it and register it.

    Returns
    -------
    RunResult
        The same fields as `train` returns.
    """
    options = resolve_options("assemble", {"data": data, "target": target, "members": members, **arguments})
    options.require_options("data", "target", "members")
    with open_store() as client:
        table, read_context = load_table(options)
        options = pin_source_options(options, read_context)
        fetched_members = fetch_members(client, options.members or ())
        weights = resolve_explicit_weights(options, [member.pretrained_model.name for member in fetched_members])
        fetched_members = [
            member for member in fetched_members if weights is None or weights[member.pretrained_model.name] > 0
        ]
        members = [member.pretrained_model.match_column_names(list(table.columns)) for member in fetched_members]
        require_storable((member.name, member.model) for member in members if not isinstance(member.model, Ensemble))
        dataset = add_member_classes(_build_member_dataset(table, read_context, members, options), members)
        explicit_options = options
        options = inherit_decision_options(options, members, dataset.target)
        dataset, metric = apply_target_options(restore_source_indices(dataset, read_context), options)
        validate_output_for_task(options, dataset)
        members, exclusion_notes = _select_monotone_members(members, dataset.target)
        names = [member.name for member in members]
        fetched_members = [member for member in fetched_members if member.pretrained_model.name in names]
        weights = weights and {name: weights[name] for name in names}
        selection_result, train_test_split, holdout_scores = _fit_vote(
            group_duplicate_rows(dataset), members, metric, options, weights
        )
        run_inputs = _build_run_inputs(
            dataset,
            train_test_split,
            fetched_members,
            replace(options, weights=weights or options.weights),
            read_context,
        )
        result = _publish_assembly(
            client,
            options,
            run_inputs,
            members,
            replace(selection_result, notes=(*exclusion_notes, *selection_result.notes)),
            train_test_split,
            holdout_scores,
        )
        return print_result_if_verbose(promote_if_requested(result, client, explicit_options), verbose)


def _publish_assembly(
    client: TrackingClient,
    options: CommandOptions,
    run_inputs: RunInputs,
    members: list[PretrainedModel],
    selection_result: SelectionResult,
    train_test_split: TrainTestSplit,
    holdout_scores: list[np.ndarray] | None,
) -> RunResult:
    train = train_test_split.train
    holdout = train_test_split.holdout
    row_index = build_training_row_index(
        train,
        holdout,
        validation_indices=np.arange(len(train)),
        trained_dataset=train,
        trial_count=len(members),
        training_options=run_inputs.config,
        member_row_indexes=[member.provenance.row_index for member in members if member.provenance],
        unrecorded_members=tuple(member.name for member in members if not member.has_complete_provenance),
    )
    run, run_notes = open_run(client, "assemble", options, run_inputs)
    with run.manage_status():
        notes = [*train.notes, *run_notes, *selection_result.notes]
        report = build_training_report(
            selection_result, holdout, [], notes, train=train, holdout_member_scores=holdout_scores
        )
        return publish_run(
            RunPublisher(run=run, report=report, run_inputs=run_inputs, train=train),
            row_index,
            options,
            include_ensemble=True,
        )


def _stores_rows(member: PretrainedModel) -> bool:
    return isinstance(member.model, Ensemble) and member.model.stores_rows


def _select_monotone_members(members: list[PretrainedModel], target: Target) -> tuple[list[PretrainedModel], list[str]]:
    """Return the members that satisfy the monotone constraints, and a note for each excluded member."""
    notes = {
        member.name: f"{quote_value(member.name)} does not vote: it is not constrained in {format_values(columns)}."
        for member in members
        if (columns := member.find_unconstrained_columns(target))
    }
    if len(notes) == len(members):
        raise InputError(
            f"No member was trained with monotone constraints on {format_values(target.monotone)}. "
            "Train members with the same monotone option, or omit it."
        )
    return [member for member in members if member.name not in notes], list(notes.values())


def _fit_vote(
    data: Dataset,
    members: list[PretrainedModel],
    metric: Metric,
    options: CommandOptions,
    weights: dict[str, float] | None,
) -> tuple[SelectionResult, TrainTestSplit, list[np.ndarray] | None]:
    """Return the fitted vote, its split, and each candidate's out-of-sample scores on the holdout."""
    is_hard_voting = options.voting == "hard"
    example = build_input_example(data.schema, data.rows)

    def predict_members(table: Dataset) -> list[PretrainedPredictions]:
        return [
            predict_pretrained(
                member, table, example=example, is_hard_voting=is_hard_voting, group_column=options.group_column
            )
            for member in members
        ]

    member_predictions = predict_members(data)
    assembly_split = split_assembly_rows(data, predict_members, member_predictions, options)
    train = assembly_split.split.train
    preprocessed = preprocess_dataset(
        train,
        [],
        store_rows=options.store_rows,
        seed=options.seed,
        budget_seconds=_PREPROCESSING_BUDGET_SECONDS,
        n_jobs=options.n_jobs,
    )
    ground_truth = GroundTruth.from_dataset(train)
    candidates = [
        member.to_candidate(assembly_split.training_indices, ground_truth, is_hard_voting)
        for member in member_predictions
    ]
    selection_result = select_ensemble(
        candidates,
        train,
        row_indices=np.arange(len(train)),
        features=preprocessed.features,
        template_ensemble=build_template_ensemble(
            train, preprocessed, store_rows=options.store_rows or any(map(_stores_rows, members))
        ),
        metric=metric,
        objective=metric,
        settings=VoteSettings.from_options(options, weights=weights or options.weights),
    )
    holdout_scores = [
        member.member.link.transform_scores(assembly_split.holdout_scores[member.name])
        for member in selection_result.selector.candidates
        if assembly_split.holdout_scores
    ]
    notes = [*(note for member in member_predictions for note in member.notes), *selection_result.notes]
    return replace(selection_result, notes=tuple(notes)), assembly_split.split, holdout_scores or None


def _build_run_inputs(
    data: Dataset,
    train_test_split: TrainTestSplit,
    fetched_members: list[FetchedMember],
    options: CommandOptions,
    read_context: ReadContext,
) -> RunInputs:
    """Return the run's lineage inputs, which name each member by a fixed version and never by an alias."""
    sources = {member.pretrained_model.name: member.source for member in fetched_members}
    options = replace(options, members=tuple(f"{name}={source.uri}" for name, source in sources.items()))
    if isinstance(options.weights, dict):
        options = replace(options, weights={name: options.weights[name] for name in sources})
    families = {member.pretrained_model.name: member.family for member in fetched_members}
    return RunInputs(
        *describe_data(data, train_test_split, options, read_context),
        serialize_options("assemble", options),
        families,
        sources,
    )


def _build_member_dataset(
    table: pd.DataFrame, read_context: ReadContext, members: list[PretrainedModel], options: CommandOptions
) -> Dataset:
    """Return a dataset of the columns that the members use, with the types that they were trained on."""
    column_types: dict[str, str] = {}
    for member in members:
        if missing_names := [name for name in member.columns or () if name not in table]:
            raise InputError(
                f"The member {quote_value(member.name)} needs columns that the data lacks: "
                f"{format_values(missing_names)}."
            )
        columns = member.model.schema.columns if isinstance(member.model, Ensemble) else ()
        for name, column_type in [
            *((column.name, column.column_type) for column in columns),
            *((name, "category") for name in member.string_columns),
        ]:
            column_types[name] = (
                column_type if column_types.get(name, column_type) == column_type else "category"
            )  # members parse it
        for column in columns:
            options = replace(options, date_order=options.date_order or column.date_order)
            if column.is_numeric and column.has_missing_tokens and column.name in table:
                # The missing-value tokens of one column may be categories in another.
                raw_values = table[column.name]
                missing_tokens = [
                    value
                    for value in raw_values.unique()
                    if column.is_missing_token(value) and not any(map(str.isdigit, value))
                ]
                table = table.assign(**{column.name: raw_values.mask(raw_values.isin(missing_tokens))})
    required_names = {name for member in members for name in member.columns or table.columns}
    column_types |= {name: "ignored" for name in table if name not in required_names}
    task = next((member.task for member in members if member.task), None)
    ensembles = [member.model for member in members if isinstance(member.model, Ensemble)]
    member_columns = [column for ensemble in ensembles for column in ensemble.schema.columns]
    if options.features is not None:
        requested_types = resolve_column_types(table, options)
        used_names = [name for member in members for name in member.columns or ()]
        if excluded_names := {name for name in used_names if requested_types.get(name) == "ignored"}:
            raise InputError(
                f"The members use columns that features excludes: {format_values(sorted(excluded_names))}. "
                "Add them to features, or remove those members."
            )
    options = replace(options, kinds=column_types | (options.kinds or {}))
    return build_dataset(table, options, read_context, task, required_names, member_columns)[0]
