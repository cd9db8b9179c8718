"""`predict`: write predictions for a table of any size, in row order."""

import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from voting_mlflow import flavor
from voting_mlflow.commands.export import resolve_version_uri
from voting_mlflow.commands.inputs import apply_source_options, open_data_source, prefix_errors_with_path
from voting_mlflow.commands.signals import exit_on_termination
from voting_mlflow.data.alignment import FormatDetector, adapt_schema_to_table, build_read_context
from voting_mlflow.errors import InputError, format_values
from voting_mlflow.io.layout import ReadContext
from voting_mlflow.io.readers import find_column, read_chunks
from voting_mlflow.io.writers import validate_output_path, write_table
from voting_mlflow.options import CommandOptions, document_options, resolve_options
from voting_mlflow.runtime.ensemble import Ensemble
from voting_mlflow.runtime.quantiles import DEFAULT_QUANTILES
from voting_mlflow.uris import get_sqlite_path


@dataclass(frozen=True)
class PredictionResult:
    """The result of `predict`.

    Attributes
    ----------
    out : str or None
        The absolute path of the output file.
    rows : int
        The number of rows that were predicted.
    notes : list of str
        Notes on how the input was parsed.
    frame : pandas.DataFrame or None
        The predictions, if `out` is None. If the input is a pandas DataFrame, they have its index.
    """

    out: str | None
    rows: int
    notes: list[str]
    frame: pd.DataFrame | None = field(default=None, repr=False, compare=False)


@document_options("predict")
def predict(model_uri: Any = None, data: Any = None, out: Any = None, **options: Any) -> PredictionResult:
    """Predict each row of a file or table, and write the predictions to `out` or return them.

    Returns
    -------
    PredictionResult
        The number of `rows`, the `notes` on parsing, and the path `out`. Without `out`, `frame` contains the
        predictions, with the index of an input pandas DataFrame.
    """
    return run_prediction(resolve_options("predict", {"model_uri": model_uri, "data": data, "out": out, **options}))


def run_prediction(options: CommandOptions) -> PredictionResult:
    """Run `predict` with `options` that are already validated."""
    options.require_options("model_uri", "data")
    if output_path := None if options.out is None else Path(options.out).expanduser():
        validate_output_path(output_path)
    with exit_on_termination(), open_data_source(options.data, options.query) as source:
        input_path = get_sqlite_path(source) if options.query else source
        if output_path and isinstance(input_path, str | Path):
            _reject_overwriting_input(output_path, Path(input_path).expanduser(), is_download=source != options.data)
        uri = str(options.model_uri)
        # Unity Catalog cannot resolve `latest`. Other URIs are loaded without opening the tracking store.
        with flavor.open_model_directory(resolve_version_uri(uri) if uri.lower().endswith("/latest") else uri) as path:
            ensemble = flavor.load_model_directory(path)
            default_params = flavor.read_default_params(path)
        output = options.output or default_params["output"]
        options = replace(options, quantiles=options.quantiles or default_params.get("quantiles"))
        ensemble.validate_output(output)
        context = replace(build_read_context(ensemble.schema, options), redact_values=False, keep_empty_rows=True)
        context = apply_source_options(context, options)
        chunks = _predict_chunks(ensemble, output, read_chunks(source, context), options, context)
        if output_path:
            return PredictionResult(
                str(output_path.absolute()), write_table(chunks, output_path, context.notes), context.notes
            )
        frame = pd.concat(chunks, ignore_index=True)
    if isinstance(options.data, pd.DataFrame):
        frame.index = options.data.index
    return PredictionResult(None, len(frame), context.notes, frame)


def _reject_overwriting_input(output_path: Path, input_path: Path, *, is_download: bool) -> None:
    """Raise `InputError` if writing would modify the input. A downloaded input can only be compared by content."""
    if input_path.is_dir() and output_path.resolve().is_relative_to(input_path.resolve()):
        raise InputError(
            f"out={output_path} is inside the input directory, and would become part of the input. "
            "Write to another directory."
        )
    if output_path.is_file() and any(
        filecmp.cmp(output_path, path, shallow=False) if is_download else output_path.samefile(path)
        for path in (input_path.rglob(f"*{output_path.suffix}") if input_path.is_dir() else [input_path])
        if path.exists()
    ):
        raise InputError(f"out={output_path} is the input file, which would be overwritten. Write to another file.")


def _predict_chunks(
    ensemble: Ensemble, output: str, chunks: Iterator[pd.DataFrame], options: CommandOptions, context: ReadContext
) -> Iterator[pd.DataFrame]:
    """Yield, for each chunk, the columns in `options.keep` followed by the predictions."""
    format_detector = FormatDetector(options, context)
    row_offset = 0
    with prefix_errors_with_path(options.data):
        for chunk in chunks:
            schema = adapt_schema_to_table(ensemble.schema, chunk, options, context, format_detector)
            rows = schema.parse_rows(chunk, row_offset)
            result = ensemble.predict_rows(
                rows, output, options.coverage, options.top, options.quantiles or DEFAULT_QUANTILES
            )
            predictions = result if isinstance(result, pd.DataFrame) else pd.DataFrame({"prediction": result})
            passthrough = _select_passthrough_columns(chunk, options.keep)
            if conflicting_names := [name for name in passthrough if name in predictions]:
                raise InputError(
                    f"The column {format_values(conflicting_names)} in the option keep cannot be kept, because an "
                    "output column has the same name. Rename the input column."
                )
            yield pd.concat([passthrough.reset_index(drop=True), predictions], axis=1)
            row_offset += len(chunk)


def _select_passthrough_columns(chunk: pd.DataFrame, names: tuple[str, ...]) -> pd.DataFrame:
    """Return the named columns. A workbook stores all numbers as floats, so an id such as 1001.0 becomes 1001."""
    columns = chunk[
        list(dict.fromkeys(find_column(name, list(chunk.columns), "column to keep") for name in names))
    ].copy()
    for name, raw_values in columns.items():
        if raw_values.dtype == object:
            values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in raw_values]
            columns[name] = pd.Series(values, index=raw_values.index, dtype=object)
    return columns
