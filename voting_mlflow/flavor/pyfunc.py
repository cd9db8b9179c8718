"""The model that `mlflow.pyfunc.load_model`, the scoring server and Spark call."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from voting_mlflow.errors import InputError, quote_value
from voting_mlflow.flavor.bundle import LOADER_MODULE
from voting_mlflow.flavor.signature import POSITIONAL_CALL_COLUMN, validate_positional_columns
from voting_mlflow.flavor.workarounds import buffer_piped_csv, find_csv_request, skip_value_enforcement
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.csv import parse_csv_text
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.parsing import is_missing
from voting_mlflow.runtime.schema import Schema, deduplicate_names
from voting_mlflow.runtime.serialization import load_ensemble

_PARAM_NAMES = ("output", "coverage", "top", "quantiles")


@dataclass(frozen=True)
class PyfuncWrapper:
    """An adapter from MLflow's pyfunc interface to `Ensemble`."""

    ensemble: Ensemble

    @classmethod
    def from_directory(cls, data_directory: Path) -> PyfuncWrapper:
        """Load the ensemble in `data_directory` and compile its kernels."""
        ensemble = load_ensemble(data_directory)
        ensemble.warm_up()
        buffer_piped_csv()
        skip_value_enforcement(LOADER_MODULE)
        return cls(ensemble)

    def get_raw_model(self) -> Ensemble:
        """Return the ensemble, for MLflow's `PyFuncModel.get_raw_model`."""
        return self.ensemble

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """Return `Ensemble.predict(data, **params)`. Invalid input raises an `MlflowException` with HTTP status 400."""
        explicit_params = {
            name: value
            for name, value in (params or {}).items()
            if name in _PARAM_NAMES and value is not None and not (isinstance(value, str) and not value)
        }
        try:
            return self.ensemble.predict(self._restore_request(data), **explicit_params)
        except InputError as error:  # the server hides the text of any other exception
            raise MlflowException.invalid_parameter_value(str(error)) from None

    def _restore_request(self, data: Any) -> Any:
        """Return the request as the client sent it, reverting MLflow's conversions."""
        if not isinstance(data, pd.DataFrame):
            return data
        text, is_wrapped = find_csv_request()
        if text is not None:
            return _restore_unchanged_columns(data, text, self.ensemble.schema) if is_wrapped else parse_csv_text(text)
        if POSITIONAL_CALL_COLUMN in data.columns:
            validate_positional_columns(data, self.ensemble)
        # MLflow converts column-oriented `inputs` to one row of lists if every column contains strings.
        if len(data) == 1 and data.shape[1] and isinstance(data.iat[0, 0], list | np.ndarray):
            columns = data.iloc[0].to_dict()
            if all(isinstance(values, list) or getattr(values, "ndim", 0) == 1 for values in columns.values()):
                return columns
        return data


def _restore_unchanged_columns(data: pd.DataFrame, text: str, schema: Schema) -> pd.DataFrame:
    """Return a wrapper's rows with the request's text in each column that the wrapper passed on unchanged."""
    texts = parse_csv_text(text)
    texts.columns = deduplicate_names(texts.columns)
    parsed = pd.read_csv(io.StringIO(text)).set_axis(texts.columns, axis=1)
    restored = data.set_axis(deduplicate_names(data.columns), axis=1)
    has_request_index = data.index.isin(texts.index).all()  # also after filtering or sorting
    for column in schema.columns:
        if column.name not in restored:
            continue
        # A column that the request lacks may be one that the wrapper renamed.
        for name in [column.name] if column.name in texts else texts.columns.difference(restored.columns):
            if has_request_index and all(
                _are_equal(value, parsed_value) or _are_equal(value, text_value)
                for value, parsed_value, text_value in zip(
                    restored[column.name], parsed[name][data.index], texts[name][data.index], strict=True
                )
            ):
                restored[column.name] = texts[name][data.index].to_numpy()
                break
            if name == column.name:
                _require_lossless_parse(column, texts[name], parsed[name])
    return restored


def _require_lossless_parse(column: Column, texts: pd.Series, parsed: pd.Series) -> None:
    """Raise `InputError` if pandas parsed any of `texts` to a different value than `column` does."""
    for row_index, (text, value) in enumerate(zip(texts, parsed, strict=True)):
        if column.column_type == "number" and "." not in text:
            continue
        expected = column.parse_value_in_row(text, row_index)
        actual = column.parse_value_in_row(value, row_index)
        # pandas' default float parser may differ from Python's in the last digit.
        if not (_are_equal(expected, actual) or (column.is_numeric and abs(expected - actual) <= 1e-9 * abs(expected))):
            raise InputError(
                f"Column {quote_value(column.name)}, row {row_index + 1}: MLflow parsed the CSV's "
                f"{quote_value(text)} as {quote_value(value)}, and the calling model then changed the column. "
                "Send the request as JSON."
            )


def _are_equal(first: Any, second: Any) -> bool:
    return is_missing(first) and is_missing(second) if is_missing(first) or is_missing(second) else first == second
