"""Tuned voting ensembles for tables: trained, tracked, registered and served with MLflow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from voting_mlflow.errors import InputError, ModelFormatError, TrainingError

if TYPE_CHECKING:
    from voting_mlflow.commands.assemble import assemble
    from voting_mlflow.commands.evaluate import evaluate
    from voting_mlflow.commands.export import export_model
    from voting_mlflow.commands.inspect import inspect
    from voting_mlflow.commands.lineage import lineage, load_studies
    from voting_mlflow.commands.predict import predict
    from voting_mlflow.commands.promote import promote
    from voting_mlflow.commands.retrain import retrain_model
    from voting_mlflow.commands.train import train, tune
    from voting_mlflow.estimators import TunedVotingClassifier, TunedVotingRegressor
    from voting_mlflow.flavor import load_model, log_model, save_model

__version__ = "0.3.0"

__all__ = [
    "InputError",
    "ModelFormatError",
    "TrainingError",
    "TunedVotingClassifier",
    "TunedVotingRegressor",
    "assemble",
    "evaluate",
    "export_model",
    "inspect",
    "lineage",
    "load_model",
    "load_studies",
    "log_model",
    "predict",
    "promote",
    "retrain_model",
    "save_model",
    "train",
    "tune",
]

# Imported on first use: serving has no training library, and `--help` must start quickly.
_NAMES_BY_MODULE = {
    "estimators": ("TunedVotingClassifier", "TunedVotingRegressor"),
    "flavor": ("load_model", "log_model", "save_model"),
    "commands.assemble": ("assemble",),
    "commands.inspect": ("inspect",),
    "commands.evaluate": ("evaluate",),
    "commands.export": ("export_model",),
    "commands.promote": ("promote",),
    "commands.lineage": ("lineage", "load_studies"),
    "commands.predict": ("predict",),
    "commands.retrain": ("retrain_model",),
    "commands.train": ("train", "tune"),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            from voting_mlflow.flavor.workarounds import repair_import_hook

            repair_import_hook()
            module = import_module(f"{__name__}.{module_name}")
            repair_import_hook()  # the import may have been MLflow's first
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
