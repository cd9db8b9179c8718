"""Synthetic tables, and models with minimal search options."""

import sys

import numpy as np
import pandas as pd
import pytest

import voting_mlflow as vm

QUICK_OPTIONS = {"max_trials": 1, "folds": 2, "n_jobs": 1}


def is_family_available(family):
    """Return whether `family` can be installed. CatBoost has no build for Python 3.15."""
    return family != "catboost" or sys.version_info < (3, 15)


def skip_unless_installed(family):
    if not is_family_available(family):
        pytest.skip("CatBoost has no build for this Python version")


def make_customers(row_count=300, seed=0):
    """Return a table with mixed column types, missing values, and the targets `churn`, `plan` and `spend`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count),
            "income": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(50, 15, row_count).round(2)),
            "color": rng.choice(["red", "blue", "NA", "teal"], row_count),
            "branch": rng.choice(["007", "012", "100"], row_count),
            "member": rng.random(row_count) < 0.4,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, row_count), unit="D"),
        }
    )
    signal = (table.age - 49) / 12 + 1.5 * (table.color == "NA") - 1.5 * (table.branch == "007") + table.member
    noisy_signal = signal + rng.normal(0, 0.6, row_count)
    return table.assign(
        churn=np.where(noisy_signal > 0.3, "yes", "no"),
        plan=np.array(["basic", "plus", "top"])[np.digitize(noisy_signal, [-0.5, 1])],
        spend=(100 + 20 * noisy_signal).round(2),
    )


def make_labeled_table(target="churn", row_count=300, seed=0):
    """Return the table of `make_customers` without the other two targets."""
    table = make_customers(row_count, seed)
    return table.drop(columns=[name for name in ("churn", "plan", "spend") if name != target])


def make_features_and_target(target="churn", row_count=300, seed=0):
    table = make_labeled_table(target, row_count, seed)
    return table.drop(columns=target), table[target]


def make_numeric_table(row_count=200, seed=0, column_count=4):
    """Return normally distributed columns, and a binary target `y` that depends on `x0` and `x1`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        rng.normal(size=(row_count, column_count)).round(4), columns=[f"x{index}" for index in range(column_count)]
    )
    return table.assign(y=np.where(table.x0 + table.x1 + rng.normal(0, 0.7, row_count) > 0, "b", "a"))


def make_classifier(members=("linear", "tree"), **options):
    return vm.TunedVotingClassifier(list(members), **QUICK_OPTIONS | options)


def make_regressor(members=("linear", "tree"), **options):
    return vm.TunedVotingRegressor(list(members), **QUICK_OPTIONS | options)


def train_model(data, target, members=("linear", "tree"), **options):
    return vm.train(data, target, members=list(members), verbose=False, **QUICK_OPTIONS | options)
