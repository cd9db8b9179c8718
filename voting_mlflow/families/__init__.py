"""The built-in model families, by the names that the `members` option accepts."""

from voting_mlflow.families.base import ModelFamily
from voting_mlflow.families.catboost import CatBoostFamily
from voting_mlflow.families.forests import DecisionTreeFamily, ExtraTreesFamily, RandomForestFamily
from voting_mlflow.families.lightgbm import LightGBMFamily
from voting_mlflow.families.linear import LinearFamily
from voting_mlflow.families.mlp import MLPFamily
from voting_mlflow.families.neighbors import NearestNeighborsFamily
from voting_mlflow.families.svm import KernelSVMFamily
from voting_mlflow.families.xgboost import XGBoostFamily

FAMILIES: dict[str, ModelFamily] = {
    "linear": LinearFamily(),
    "knn": NearestNeighborsFamily(),
    "svm": KernelSVMFamily(),
    "tree": DecisionTreeFamily(),
    "random_forest": RandomForestFamily(),
    "extra_trees": ExtraTreesFamily(),
    "lightgbm": LightGBMFamily(),
    "catboost": CatBoostFamily(),
    "mlp": MLPFamily(),
    "xgboost": XGBoostFamily(),
}
