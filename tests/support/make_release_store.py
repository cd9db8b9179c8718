"""Run under a previous release: fill the store with versions, aliases, a finished run and a killed one."""

import json
import os
import signal
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient

import voting_mlflow as vm

OPTIONS = {"folds": 2, "n_jobs": 1, "verbose": False, "model_name": "churn"}
vm.train("old.csv", "churn", members="tree", drop="color,branch", max_trials=1, promote=True, **OPTIONS)
result = vm.train("old.csv", "churn", members="linear,knn", max_trials=1, metric="f1", **OPTIONS)
assert vm.promote(result.model_uri, "new.csv", metric="roc_auc").promoted
new_table = pd.read_csv("new.csv", dtype=str, keep_default_na=False)
results = {
    "run": result.run_id,
    "members": result.member_uris,
    "holdout": result.holdout,
    "probabilities": vm.load_model(result.model_uri).predict_proba(new_table).tolist(),
}
Path("results.json").write_text(json.dumps(results))

create_run = MlflowClient.create_run


def kill_before_first_child_run(client, experiment_id, *arguments, **options):
    if client.search_runs([experiment_id], "attributes.status = 'RUNNING'"):
        os.kill(os.getpid(), signal.SIGKILL)
    return create_run(client, experiment_id, *arguments, **options)


MlflowClient.create_run = kill_before_first_child_run
vm.train("ordered.csv", "churn", members="linear,tree", max_trials=3, **OPTIONS)
