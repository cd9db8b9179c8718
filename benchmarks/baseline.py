"""The baseline for serving: the same fitted members, predicting through their native libraries."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlflow.pyfunc
import numpy as np
from mlflow.models import Model

from benchmarks.measuring import Workload
from voting_mlflow.data.dataset import build_dataset
from voting_mlflow.data.splits import TrainTestSplit, group_duplicate_rows
from voting_mlflow.execution.tasks import REFIT_FOLD, FitTask
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import normalize_column_names
from voting_mlflow.metrics.resolution import apply_target_options
from voting_mlflow.options import CommandOptions
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.training.problem import prepare_problem
from voting_mlflow.training.settings import build_training_settings


@dataclass
class NativePredictor:
    references: list[Any]
    transform_name: str

    def predict(self, batch: EncodedBatch) -> np.ndarray:
        return np.mean(
            [np.reshape(predict_reference(batch), (len(batch.rows), -1)) for predict_reference in self.references],
            axis=0,
        )


class BaselineModel(mlflow.pyfunc.PythonModel):
    """A conventional pyfunc model. Without an ensemble it returns zeros, which measures MLflow's overhead."""

    def __init__(self, ensemble: Ensemble | None) -> None:
        self.ensemble = ensemble

    def predict(self, context, model_input, params=None):  # MLflow would take type hints as a signature
        return self.ensemble.predict(model_input) if self.ensemble else np.zeros(len(model_input))


def save_baseline_model(ensemble: Ensemble | None, path: str) -> None:
    signature = Model.load("model").signature
    mlflow.pyfunc.save_model(path, python_model=BaselineModel(ensemble), signature=signature, pip_requirements=[])


def build_equivalent_ensembles(workload: Workload) -> tuple[Ensemble, Ensemble]:
    """Refit the default run's members, and return them as a runtime ensemble and as a native-library one.

    A run stores no library objects, so both come from new fits with the same parameters and round counts. Both use this
    package's parsing, encoding and threading, which favors the baseline.
    """
    model = workload.estimator
    options = CommandOptions(target=workload.target)
    dataset, metric = apply_target_options(
        build_dataset(normalize_column_names(workload.table, ReadContext()), options, ReadContext())[0], options
    )
    problem = prepare_problem(
        TrainTestSplit(group_duplicate_rows(dataset), None, "none"),
        metric,
        build_training_settings(options),
        budget_seconds=workload.budget_seconds,
    )
    runtime_members = []
    native_members = []
    for member in model.ensemble_.members:
        study_name = member.name if member.name in problem.spaces else member.name.rpartition("_")[0]
        complete_trials = [trial for trial in model.trials_ if trial.member == study_name and math.isfinite(trial.loss)]
        trial = next(
            (candidate for candidate in complete_trials if member.name == f"{study_name}_{candidate.number}"),
            min(complete_trials, key=lambda candidate: candidate.loss),
        )
        folds = range(len(trial.fold_losses)) if problem.job.families[study_name].averages_folds else [REFIT_FOLD]
        tasks = [
            FitTask(
                member_name=study_name,
                trial_number=0,
                fold=fold,
                params=trial.params,
                seed=fold + 1,
                max_row_count=trial.row_count,
                round_count=trial.round_counts[fold] if trial.round_counts else None,
            )
            for fold in folds
        ]
        outputs = [problem.job.fit(task)[1] for task in tasks]
        predictors = [output.predictor for output in outputs]
        runtime_members.append(
            replace(
                member,
                predictor=predictors[0] if len(predictors) == 1 else type(predictors[0]).from_average(predictors),
            )
        )
        native_members.append(
            replace(
                member,
                predictor=NativePredictor(
                    [output.predict_reference for output in outputs], predictors[0].transform_name
                ),
            )
        )
    template = problem.template_ensemble
    return template.with_members(runtime_members, model.ensemble_.vote), template.with_members(
        native_members, model.ensemble_.vote
    )
