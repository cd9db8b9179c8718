"""Add small models in the current format, with their predictions. Run it for each new format or record type."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import voting_mlflow as vm
from voting_mlflow.runtime.serialization import FORMAT_VERSION

sys.path.append(str(Path(__file__).parents[1] / "support"))
from samples import make_classifier, make_features_and_target, make_regressor

SMALL_ENSEMBLE_PARAMS = {"n_estimators": 4}
MEMBERS = [
    "linear",
    "knn",
    ("svm", {"distance": "rotated"}),
    ("extra_trees", SMALL_ENSEMBLE_PARAMS),
    ("lightgbm", SMALL_ENSEMBLE_PARAMS),
    ("catboost", SMALL_ENSEMBLE_PARAMS),
    ("mlp", {"width": 8}),
]
MODELS = {
    "binary": (
        "churn",
        make_classifier(MEMBERS, weights="uniform", metric="f1"),
        ["prediction", "proba", "details", "contributions"],
    ),
    "multiclass": (
        "plan",
        make_classifier(MEMBERS, weights="uniform", voting="stacked"),
        ["prediction", "proba", "members"],
    ),
    "regression": (
        "spend",
        make_regressor([*MEMBERS, ("tree", {"trend": True})], weights="uniform", time_column="joined"),
        ["prediction", "members", "interval"],
    ),
    "daily": (None, make_regressor(["linear"], time_column="day"), ["prediction"]),
}


def make_text_table(target):
    X, y = make_features_and_target(target, row_count=90)
    return X.assign(
        comment=[f"order {index} came {('late and broken', 'in good time')[index % 2]}" for index in range(90)]
    ), y


def make_daily_table():
    """Return a table with holidays, series and ranges, to cover the feature blocks that the other tables do not."""
    days = pd.date_range("2020-01-01", "2022-12-31").repeat(6)
    X = pd.DataFrame({"day": days, "color": [f"{index % 6}-{index % 6 + 2} kg" for index in range(len(days))]})
    y = pd.Series(np.arange(len(X)) % 6 + np.sin(np.arange(len(X))) - 5.0 * (days.day_of_year == 1), name="sales")
    return X, y


for task, (target, model, outputs) in MODELS.items():
    model_directory = Path(__file__).parent / f"format_{FORMAT_VERSION}" / task
    if model_directory.exists():
        continue
    X, y = make_daily_table() if target is None else make_text_table(target)
    vm.save_model(model.fit(X, y), model_directory)
    shutil.rmtree(model_directory / "code")
    for path in model_directory.glob("*.*"):
        path.unlink()
    colors = ["red", None, "green", "NA"] if target else ["0-2 kg", None, "1-7 kg", "NA"]
    rows = json.loads(X[:4].assign(color=colors).to_json(orient="records", date_format="iso"))
    predictions = {output: pd.DataFrame(model.ensemble_.predict(rows, output)).to_dict("list") for output in outputs}
    (model_directory / "expected.json").write_text(json.dumps({"rows": rows, "answers": predictions}))
