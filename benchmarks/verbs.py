"""Time each command from process start to exit, on the full table and a registered model."""

from mlflow import MlflowClient

from benchmarks.measuring import Workload, measure_command
from voting_mlflow.formatting import Table

_MODEL_URI = "models:/commands/1"
_EXPLAINED_ROW_COUNT = 20


def run_benchmark(workload: Workload) -> Table:
    workload.table.drop(columns=workload.target).to_csv("unlabelled.csv", index=False)
    workload.sample_rows(_EXPLAINED_ROW_COUNT).to_csv("few.csv", index=False)
    data_arguments = ("data.csv", f"--target={workload.target}")
    commands = {
        "inspect": ("inspect", *data_arguments),
        "train": ("train", *data_arguments, "--model-name=commands", f"--time-budget={workload.budget_seconds}"),
        "predict": ("predict", _MODEL_URI, "unlabelled.csv", "--out=out.csv"),
        f"reasons for {_EXPLAINED_ROW_COUNT} rows": (
            "predict",
            _MODEL_URI,
            "few.csv",
            "--out=out.csv",
            "--output=reasons",
        ),
        "evaluate": ("evaluate", _MODEL_URI, "data.csv"),
        "evaluate, without labels": ("evaluate", _MODEL_URI, "unlabelled.csv"),
        "promote": ("promote", _MODEL_URI, "data.csv"),
        "assemble": ("assemble", *data_arguments, f"--members={_MODEL_URI}", "--model-name=assembled"),
        "lineage": ("lineage", _MODEL_URI),
    }
    MlflowClient().search_experiments()  # create the store first, since that is a one-time cost of MLflow
    timings = {name: measure_command("voting-mlflow", *arguments) for name, arguments in commands.items()}
    return [
        {"command": name, "seconds": seconds, "peak MB": peak_mb} for name, (seconds, peak_mb, _) in timings.items()
    ]
