"""Every option, declared once with its type, default, commands and help, in the group of the stage that reads it.

The command line, config files, function signatures and docstrings are all generated from these declarations.
"""

# ruff: noqa: RUF009

import math
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, get_type_hints

from voting_mlflow.errors import InputError
from voting_mlflow.options import value_types as types

DEFAULT_TIME_BUDGET = 60.0  # seconds
DEFAULT_ALIAS = "champion"

# The commands that accept an option.
SEARCH_COMMANDS = ("train", "tune")
_VOTE_COMMANDS = ("train", "assemble")
_FIT_COMMANDS = ("train", "tune", "assemble")
_TYPE_INFERENCE_COMMANDS = (*_FIT_COMMANDS, "inspect")
_SCORE_COMMANDS = ("evaluate", "promote")
_READ_COMMANDS = (*_TYPE_INFERENCE_COMMANDS, *_SCORE_COMMANDS, "predict", "retrain")
_REGISTER_COMMANDS = (*_VOTE_COMMANDS, "retrain")
_PROMOTION_COMMANDS = (*_REGISTER_COMMANDS, "promote")
_RUN_COMMANDS = (*_FIT_COMMANDS, "retrain", "evaluate")
_WORKER_COMMANDS = (*SEARCH_COMMANDS, "retrain")


def _add_option(default: Any, commands: tuple[str, ...], help: str) -> Any:
    return field(default=default, metadata={"commands": commands, "help": help})


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """The base class of the options that one stage reads."""

    @classmethod
    def from_options(cls, options: OptionGroup, **overrides: Any) -> Self:
        """Return this group's part of `options`, with `overrides` applied."""
        names = [option.name for option in fields(cls) if option.name not in overrides]
        return cls(**{name: getattr(options, name) for name in names}, **overrides)

    def require_options(self, *names: str) -> None:
        """Raise `InputError` if one of the named options is unset."""
        for name in names:
            if getattr(self, name) is None:
                raise InputError(f"The option {name} is missing: {OPTIONS[name].metadata['help']}.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(OptionGroup):
    """How a table is read, typed and split."""

    data: types.TableSource = _add_option(
        None,
        _READ_COMMANDS,
        "the table: CSV, Parquet, Delta, Excel or JSON Lines, a URI, a database URL or a DataFrame",
    )
    query: types.Text | None = _add_option(None, _READ_COMMANDS, "the SQL query to run, if data is a database URL")
    table_version: types.Version | None = _add_option(
        None, _READ_COMMANDS, "the version of a Delta table (default: the latest)"
    )
    max_rows: types.Count | None = _add_option(
        None,
        (*_TYPE_INFERENCE_COMMANDS, "retrain", "promote"),
        "read a sample of this many rows (default: by the available memory)",
    )
    target: types.Text | None = _add_option(None, _TYPE_INFERENCE_COMMANDS + _SCORE_COMMANDS, "the column to predict")
    task: Annotated[str, types.allow_only("binary", "multiclass", "classification", "regression")] | None = _add_option(
        None,
        _TYPE_INFERENCE_COMMANDS,
        "binary, multiclass, classification or regression (default: inferred from the target)",
    )
    positive_label: types.Text | None = _add_option(None, _FIT_COMMANDS, "the positive class (default: the last)")
    holdout: types.HoldoutFraction | None = _add_option(
        None,
        (*_FIT_COMMANDS, "retrain"),
        "the fraction of rows held out for the final score (default: 0.2, up to 100,000 rows)",
    )
    test_data: types.TableSource = _add_option(
        None,
        (*_FIT_COMMANDS, "retrain", "promote"),
        "a table to score on instead of a holdout; for promote, rows that no compared version was trained on",
    )
    store_rows: types.Flag = _add_option(False, _FIT_COMMANDS, "allow members to store training rows and rare values")
    group_column: types.Text | None = _add_option(
        None,
        _TYPE_INFERENCE_COMMANDS + _SCORE_COMMANDS,
        "rows with the same value in this column stay in the same split",
    )
    time_column: types.Text | None = _add_option(
        None,
        _TYPE_INFERENCE_COMMANDS,
        "the column for chronological splits (default: a date column that orders the rows), or none",
    )
    weight_column: types.Text | None = _add_option(
        None, _TYPE_INFERENCE_COMMANDS + _SCORE_COMMANDS, "the column of sample weights"
    )
    exposure_column: types.Text | None = _add_option(
        None, _TYPE_INFERENCE_COMMANDS, "each row's exposure, for poisson and tweedie"
    )
    fold_column: types.Text | None = _add_option(
        None, (*SEARCH_COMMANDS, "inspect"), "a column of fold labels, which defines the cross-validation folds"
    )
    features: types.Names | None = _add_option(
        None, _TYPE_INFERENCE_COMMANDS, "comma-separated columns: the only ones that may be used"
    )
    drop: types.Names = _add_option((), _TYPE_INFERENCE_COMMANDS, "comma-separated columns to exclude")
    kinds: types.ColumnTypes | None = _add_option(
        None, _TYPE_INFERENCE_COMMANDS, "column types, such as zip=category,notes=text"
    )
    missing: types.Names = _add_option((), _TYPE_INFERENCE_COMMANDS, "additional missing-value tokens, such as -200")
    encoding: types.Text | None = _add_option(None, _READ_COMMANDS, "the encoding of a text file (default: detected)")
    sheet: types.Text | None = _add_option(None, _READ_COMMANDS, "the sheet of an Excel file")
    header: types.Flag | None = _add_option(
        None, _READ_COMMANDS, "false if the file has no header: columns are then named 0, 1, ..."
    )
    decimal: Annotated[str, types.allow_only(".", ",")] | None = _add_option(
        None, _READ_COMMANDS, "the decimal separator, if it is ambiguous"
    )
    date_order: Annotated[str, types.allow_only("dmy", "mdy", "ymd")] | None = _add_option(
        None, _READ_COMMANDS, "dmy, mdy or ymd, if the order is ambiguous"
    )

    def get_holdout_fraction(self, row_count: int) -> float:
        """Return the holdout fraction. The default is capped at 100,000 rows: more add cost but no precision."""
        return min(0.2, 100_000 / row_count) if self.holdout is None else self.holdout


@dataclass(frozen=True, kw_only=True)
class SearchOptions(OptionGroup):
    """Which members are tuned, on which metric and for how long."""

    time_budget: types.PositiveNumber | None = _add_option(
        None, SEARCH_COMMANDS, "seconds for the whole command (default: 60)"
    )
    max_trials: types.Count | None = _add_option(
        None, SEARCH_COMMANDS, "trials per family; disables the default time_budget"
    )
    metric: types.TextOrCallable = _add_option(
        None,
        (*_FIT_COMMANDS, *_SCORE_COMMANDS, "retrain"),
        "the metric to optimise (default: roc_auc, log_loss or rmse, by task)",
    )
    quantile: types.Fraction | None = _add_option(None, _FIT_COMMANDS, "the quantile level of the metric pinball")
    members: types.Items | None = _add_option(
        None, _FIT_COMMANDS, "comma-separated families or import paths; for assemble, model URIs"
    )
    preprocessor: types.Transformer = _add_option(
        None, SEARCH_COMMANDS, "a scikit-learn transformer or its import path; members are trained on its output"
    )
    monotone: types.Directions | None = _add_option(
        None, _FIT_COMMANDS, "monotonic constraints, such as tenure=-1,debt=1"
    )
    folds: types.FoldCount | None = _add_option(
        None, SEARCH_COMMANDS, "the number of cross-validation folds (default: by table size and budget)"
    )
    refit: types.Flag = _add_option(False, SEARCH_COMMANDS, "fit each member once on all rows: a smaller, faster model")
    train_on_holdout: types.Flag = _add_option(True, ("train", "retrain"), "after scoring, train on the holdout too")
    seed: types.Seed = _add_option(
        0, _FIT_COMMANDS + _SCORE_COMMANDS, "the random seed of the splits, search and members"
    )
    resume: types.Text | None = _add_option(None, SEARCH_COMMANDS, "the id of a run to continue or extend")

    @property
    def budget_seconds(self) -> float:
        """The time limit in seconds, which is infinite if only `max_trials` is set."""
        return self.time_budget or (math.inf if self.max_trials else DEFAULT_TIME_BUDGET)


@dataclass(frozen=True, kw_only=True)
class VoteOptions(OptionGroup):
    """How the members' predictions are combined."""

    voting: Annotated[str, types.allow_only("auto", "soft", "hard", "stacked")] = _add_option(
        "auto", _VOTE_COMMANDS, "auto, soft, hard or stacked"
    )
    weights: types.Weights = _add_option(
        "learned", _VOTE_COMMANDS, "learned, uniform, score, a list (2,1) or by name (a=2,b=1)"
    )
    ties: Annotated[str, types.allow_only("probability", "first", "random")] = _add_option(
        "probability", _VOTE_COMMANDS, "the tie-breaking rule: probability, first or random"
    )
    max_latency_ms: types.PositiveNumber | None = _add_option(None, _VOTE_COMMANDS, "the maximum one-row latency")
    bounds: types.Bounds | None = _add_option(
        None, _VOTE_COMMANDS, "the lower and upper bound of predictions, such as 0,100, or none"
    )
    costs: types.Costs | None = _add_option(
        None, (*_VOTE_COMMANDS, "promote"), "misclassification costs, such as fn=10,fp=1"
    )
    threshold: types.Fraction | None = _add_option(
        None, _VOTE_COMMANDS, "the probability above which a row is predicted positive"
    )
    select_top: types.Fraction | None = _add_option(None, _VOTE_COMMANDS, "the fraction of rows to predict positive")


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(OptionGroup):
    """Where fits run."""

    n_jobs: types.JobCount = _add_option(-1, _WORKER_COMMANDS, "the number of worker processes; -1 is all cores")
    fit_timeout: types.PositiveNumber = _add_option(3600.0, _WORKER_COMMANDS, "the timeout of one fit, in seconds")
    scheduler: types.Text | None = _add_option(None, _WORKER_COMMANDS, "a Dask scheduler, such as tcp://host:8786")


@dataclass(frozen=True, kw_only=True)
class RegistryOptions(OptionGroup):
    """Which model a command reads, and how it logs, registers and promotes one."""

    model_uri: types.Text | None = _add_option(
        None, (*_SCORE_COMMANDS, "retrain", "predict", "lineage", "export"), "the model, such as models:/churn/1"
    )
    compare: types.Text | None = _add_option(None, ("lineage",), "a second version to compare with")
    model_name: types.ModelName | None = _add_option(
        None, _REGISTER_COMMANDS, "the registered model's name (default: FILE-TARGET)"
    )
    experiment: types.Text | None = _add_option(None, _RUN_COMMANDS, "the MLflow experiment")
    run_name: types.Text | None = _add_option(None, _RUN_COMMANDS, "the name of the MLflow run")
    tags: types.Tags | None = _add_option(None, _RUN_COMMANDS, "tags of the run and the version, such as team=risk")
    register: types.Flag = _add_option(True, _REGISTER_COMMANDS, "register the logged model as a new version")
    promote: types.Flag = _add_option(False, _REGISTER_COMMANDS, "promote the new version if it passes the comparison")
    min_gain: types.NonNegativeNumber = _add_option(
        0.0, _PROMOTION_COMMANDS, "the minimum gain over the champion, in the metric's units"
    )
    latency_limit_ms: types.PositiveNumber | None = _add_option(
        None, _PROMOTION_COMMANDS, "the maximum one-row latency of a promoted model"
    )
    alias: types.Alias = _add_option(
        DEFAULT_ALIAS, _PROMOTION_COMMANDS, "the alias that a promotion compares with and moves"
    )
    dry_run: types.Flag = _add_option(False, ("promote",), "decide without writing to the registry")
    rollback: types.Flag = _add_option(False, ("promote",), "move the alias back to the previous champion")


@dataclass(frozen=True, kw_only=True)
class OutputOptions(OptionGroup):
    """What is predicted, evaluated and written."""

    output: (
        Annotated[
            str,
            types.allow_only(
                "prediction", "proba", "members", "details", "interval", "quantiles", "contributions", "reasons"
            ),
        ]
        | None
    ) = _add_option(
        None,
        (*_VOTE_COMMANDS, "predict"),
        "prediction, proba, members, details, interval, quantiles, contributions or reasons",
    )
    quantiles: types.QuantileLevels | None = _add_option(
        None, (*_VOTE_COMMANDS, "predict"), "the levels of output=quantiles (default: the model's, or 0.1,0.5,0.9)"
    )
    input_schema: types.InputSchema = _add_option(
        "any", _VOTE_COMMANDS, "the column types in the model's signature: any, typed or none"
    )
    out: types.Text | None = _add_option(
        None, ("predict", "export"), "the output file: .csv, .tsv, .jsonl or .parquet; for export, .onnx"
    )
    keep: types.Names = _add_option((), ("predict",), "input columns to copy to the output, such as an id")
    top: types.Count = _add_option(3, ("predict",), "the number of reasons per row")
    coverage: types.Fraction = _add_option(0.9, ("predict",), "the coverage probability of prediction intervals")
    by: types.Names = _add_option((), ("evaluate",), "columns to slice the scores by")
    labels: types.TableSource = _add_option(None, ("evaluate",), "a table of delayed labels")
    on: types.Names = _add_option((), ("evaluate",), "the key columns that join labels to data")


@dataclass(frozen=True, kw_only=True)
class CommandOptions(OutputOptions, RegistryOptions, ExecutionOptions, VoteOptions, SearchOptions, DataOptions):
    """The validated options of one command. Options that the command does not accept have their defaults."""

    config: types.Text | None = _add_option(None, (*_READ_COMMANDS, "export"), "a YAML file of these options")
    explicit_names: frozenset[str] = frozenset()  # the options set by an argument or by the config file

    def restrict_to_command(self, command: str, **overrides: Any) -> CommandOptions:
        """Return the options for running `command` as a step of this one, without validating them again."""
        return CommandOptions(**{name: getattr(self, name) for name in get_option_names(command)} | overrides)


OPTIONS = {option.name: option for option in fields(CommandOptions) if option.metadata}
PYTHON_TYPES = get_type_hints(CommandOptions)  # by option name, without the constraints


def get_option_names(command: str) -> list[str]:
    """Return the names of the options that `command` accepts."""
    return [name for name, option in OPTIONS.items() if command in option.metadata["commands"]]
