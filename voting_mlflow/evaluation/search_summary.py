"""Tables that describe the hyperparameter search: its trials, the ranges tried, and the gain over the portfolio."""

import json
from typing import Any

from voting_mlflow.ensemble.candidates import Trial, TrialState
from voting_mlflow.evaluation.importance import compute_hyperparameter_importance
from voting_mlflow.formatting import Table
from voting_mlflow.metrics.scoring import Metric


def build_search_tables(trials: list[Trial], objective: Metric) -> dict[str, Table]:
    """Return the tables `searches`, `search_ranges` and `trials`. Some may be empty."""
    studies = group_trials_by_member(trials).values()
    return {
        "searches": [_summarize_study(study_trials, objective) for study_trials in studies],
        "search_ranges": [row for study_trials in studies for row in _build_range_table(study_trials)],
        "trials": build_trial_table(trials, objective),
    }


def group_trials_by_member(trials: list[Trial]) -> dict[str, list[Trial]]:
    """Return the trials of each member, in their original order."""
    studies: dict[str, list[Trial]] = {}
    for trial in trials:
        studies.setdefault(trial.member, []).append(trial)
    return studies


def build_trial_table(trials: list[Trial], objective: Metric) -> Table:
    """Return one row per trial, with its loss converted to a value of `objective`."""
    return [
        {
            "member": trial.member,
            "trial": trial.number,
            "chosen_by": "portfolio" if trial.from_portfolio else "optuna",
            "enlarges": trial.source_trial_number,
            "state": trial.state,
            f"oof_{objective.name}": objective.to_loss(trial.loss) if trial.state == TrialState.COMPLETE else None,
            "folds_run": len(trial.fold_losses),
            "seconds": round(trial.seconds, 3),
            "params": ", ".join(f"{name}={value}" for name, value in trial.params.items()),
            "error": trial.error,
        }
        for trial in trials
    ]


def format_hyperparameter(value: Any) -> str:
    """Return `value` as text, with at least three significant digits for a float."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"


def _find_best_trial(trials: list[Trial]) -> Trial | None:
    complete_trials = (trial for trial in trials if trial.state == TrialState.COMPLETE)
    return min(complete_trials, key=lambda trial: trial.loss, default=None)


def _summarize_study(trials: list[Trial], objective: Metric) -> dict[str, object]:
    top_parameters = list(compute_hyperparameter_importance(trials).items())[:3]
    best_trial = _find_best_trial(trials)
    portfolio_trial = _find_best_trial([trial for trial in trials if trial.from_portfolio])
    return {
        "member": trials[0].member,
        "trials": len(trials),
        "by_optuna": sum(not trial.from_portfolio for trial in trials),
        "pruned": sum(trial.state == TrialState.PRUNED for trial in trials),
        "failed": sum(trial.state == TrialState.FAILED for trial in trials),
        "seconds": sum(trial.seconds for trial in trials),
        "portfolio_score": objective.to_loss(portfolio_trial.loss) if portfolio_trial else None,
        "best_score": objective.to_loss(best_trial.loss) if best_trial else None,
        "tuning_gain": portfolio_trial.loss - best_trial.loss if portfolio_trial and best_trial else None,
        "what_mattered": ", ".join(f"{name} {fraction:.0%}" for name, fraction in top_parameters) or "too few trials",
    }


def _build_range_table(trials: list[Trial]) -> Table:
    """Return the values that Optuna proposed for each hyperparameter of one member, and the best trial's value."""
    best_values = best_trial.sampled_values if (best_trial := _find_best_trial(trials)) else {}
    proposals = [trial.sampled_params for trial in trials if not trial.from_portfolio]
    distributions = {name: distribution for params in proposals for name, (_, distribution) in params.items()}
    table = []
    for name, distribution in distributions.items():
        values = [params[name][0] for params in proposals if name in params]
        is_categorical = json.loads(distribution)["name"] == "CategoricalDistribution"
        labels = dict.fromkeys(map(format_hyperparameter, values if is_categorical else (min(values), max(values))))
        table.append(
            {
                "member": trials[0].member,
                "hyperparameter": name,
                "tried": (", " if is_categorical else " to ").join(labels),
                "in_best_trial": format_hyperparameter(best_values.get(name, "")),
            }
        )
    return table
