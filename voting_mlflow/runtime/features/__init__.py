"""Fitted feature encoders: from parsed rows to the feature matrix that members share, and its transforms."""

# Importing a block's module registers its classes with the serializer.
from voting_mlflow.runtime.features import (
    categorical,  # noqa: F401
    numeric,  # noqa: F401
    temporal,  # noqa: F401
    text,  # noqa: F401
)
