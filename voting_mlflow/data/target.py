"""Parse the target column, and infer the task and the classes from it."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from voting_mlflow.data.schema_inference import ParsedColumn, get_sentinels, parse_column
from voting_mlflow.data.sentinels import NO_SENTINELS, format_sentinel
from voting_mlflow.data.type_inference import ParseOptions
from voting_mlflow.errors import InputError, format_values, quote_value
from voting_mlflow.io.layout import is_blank
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.features.categorical import CategoryEncoder
from voting_mlflow.runtime.parsing import MISSING_VALUE_TOKENS, parse_category, parse_level

MAX_CLASS_COUNT = 1000
_MAX_INFERRED_CLASS_COUNT = 20
_MAX_SENTINEL_AMONG_CLASSES = -99  # -1 and 99 are common class labels
_MIN_ROW_COUNT_FOR_NEW_SENTINELS = 50  # in fewer rows, gaps occur by chance
_INTEGER = re.compile(r"([-+]?(?:0|[1-9][0-9]*))(?:[.,]0+)?")


class UnknownClassError(InputError):
    """Labeled rows contain a class that the model was not trained on."""


def parse_target(
    name: str,
    raw_values: pd.Series,
    parse_options: ParseOptions,
    task: str | None,
    is_text_source: bool,
    notes: list[str],
) -> tuple[Target, np.ndarray]:
    """Return the target's description, and each row's class index or value: shape (row_count,), NaN if missing."""
    parse_options = resolve_target_parse_options(name, raw_values, parse_options, notes)
    parsed_column = parse_column(name, raw_values, parse_options, "number" if task == "regression" else None)
    if parsed_column.is_missing.all() and task != "regression":  # the classes may be `None` and `Missing`
        parsed_column = parse_column(name, raw_values, parse_options, "category")
    if parsed_column.is_missing.all():
        raise InputError(f"The target {quote_value(name)} is empty in every row. Choose another column.")
    if parsed_column.column.column_type == "date":
        raise InputError(
            f"The target {quote_value(name)} contains dates. Convert them to numbers, such as a count of days."
        )
    if parsed_column.column.column_type == "number":
        _validate_finite(parsed_column)
        is_regression = _is_regression_target(parsed_column, task, notes)
        for sentinel in get_sentinels(parsed_column) if is_regression or not task else ():
            if is_regression or sentinel <= _MAX_SENTINEL_AMONG_CLASSES:
                raise InputError(
                    f"{_describe_sentinel(parsed_column, sentinel)} If it denotes a missing value, pass "
                    f"--missing={format_sentinel(sentinel, parsed_column.column.decimal_separator)}. "
                    f"If it is a real value, pass --missing={NO_SENTINELS}."
                )
        if is_regression:
            _validate_not_constant(name, pd.unique(parsed_column.values[~parsed_column.is_missing])[:2].tolist())
            return Target(parsed_column.column, (), ""), parsed_column.values
    has_strings = pd.api.types.infer_dtype(raw_values) == "string"
    # In classification, a word such as `other` among numbers is another class.
    has_words = (
        len(parsed_column.column.missing_tokens) > len(parse_options.missing_tokens)
        or parsed_column.column.missing_token_hashes
    )
    if parsed_column.column.is_numeric and (has_words or (has_strings and not is_text_source)):
        parsed_column = parse_column(name, raw_values, parse_options, "category")  # a DataFrame's "1" remains a string
    label_indices, labels = _factorize_labels(parsed_column, raw_values, task, notes)
    classes = sorted({label for label in labels if label is not None})
    validate_classes(name, classes, task)
    class_indices = {label: float(code) for code, label in enumerate(classes)}
    codes = np.array([class_indices.get(label, np.nan) for label in labels])[label_indices]
    return Target(parsed_column.column, tuple(classes), ""), codes


def resolve_target_parse_options(
    name: str, raw_values: pd.Series, parse_options: ParseOptions, notes: list[str]
) -> ParseOptions:
    """Return the target's parse options. The option `missing` applies unless it would leave a single class.

    For example, 0 may denote a missing feature value, and also be one of two classes.
    """
    if parse_options.missing_tokens and len(values := raw_values[~is_blank(raw_values)].unique()) <= 2:
        classes = set(map(parse_level, values))
        return replace(
            parse_options, missing_tokens=tuple(token for token in parse_options.missing_tokens if token not in classes)
        )
    if missing_count := np.count_nonzero(find_missing_tokens(raw_values, parse_options)):
        notes.append(f"The option missing matches {missing_count:,} values of the target {quote_value(name)}.")
    return parse_options


def find_missing_tokens(raw_values: pd.Series, parse_options: ParseOptions) -> np.ndarray:
    """Return a mask of the values that the option `missing` lists."""
    if not parse_options.missing_tokens:
        return np.zeros(len(raw_values), dtype=bool)
    codes, levels = Column(str(raw_values.name), "category").parse_categorical(raw_values)
    return np.array([level in parse_options.missing_tokens for level in levels])[codes]


def encode_target(target: Target, raw_values: pd.Series) -> np.ndarray:
    """Return each row's class index or value under a trained model's `target`: shape (row_count,), NaN if missing."""
    name = target.column.name
    parse_options = ParseOptions(target.column.decimal_separator, missing_tokens=target.column.missing_tokens)
    if not target.classes:
        try:
            parsed_column = ParsedColumn(
                target.column, replace(target.column, column_type="number").parse_numeric(raw_values), []
            )
        except InputError:
            if target.column.is_duration:
                raise
            parsed_column = parse_column(name, raw_values, parse_options, "number")  # new rows may have new tokens
        _validate_finite(parsed_column)
        if len(raw_values) >= _MIN_ROW_COUNT_FOR_NEW_SENTINELS and (sentinels := get_sentinels(parsed_column)):
            raise InputError(
                f"{_describe_sentinel(parsed_column, sentinels[0])} "
                "The model was trained without that missing-value token. "
                "Leave those values empty, or train with the option missing."
            )
        return parsed_column.values
    parsed_column = parse_column(name, raw_values, parse_options, "category")
    encoder = CategoryEncoder(0, tuple(map(parse_category, target.classes)))
    are_numbers = not isinstance(target.classes[0], str)
    levels = [
        parse_level(level.replace(",", ".").removeprefix("+")) if level and are_numbers else level
        for level in parsed_column.levels
    ]
    codes = np.array(encoder.encode_levels(levels))
    codes[[level is None for level in parsed_column.levels]] = np.nan
    if unknown_classes := [
        level
        for level, code in zip(parsed_column.levels, codes, strict=True)
        if level and np.isnan(code) and level.lower() not in MISSING_VALUE_TOKENS
    ]:
        raise UnknownClassError(
            f"The target {quote_value(name)} has classes that the model was not trained on: "
            f"{format_values(unknown_classes)}. Its classes are {format_values(target.classes)}."
        )
    return codes[parsed_column.values]


def validate_classes(name: str, classes: list[Any], task: str | None) -> None:
    """Raise `InputError` unless the class count is from 2 to `MAX_CLASS_COUNT`, and exactly 2 for a binary task."""
    _validate_not_constant(name, classes)
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"The target {quote_value(name)} has {len(classes):,} classes, above the limit of {MAX_CLASS_COUNT:,}. "
            "Merge rare classes, or pass --task regression if it is continuous."
        )
    if task == "binary" and len(classes) != 2:
        raise InputError(
            f"The task is binary, but the target {quote_value(name)} has the classes {format_values(classes)}."
        )


def _validate_not_constant(name: str, values: list[Any]) -> None:
    if len(values) < 2:
        raise InputError(
            f"The target {quote_value(name)} has only one value (one class), {format_values(values)}. "
            "Choose another column, or add rows with other values."
        )


def _validate_finite(parsed_column: ParsedColumn) -> None:
    if (is_too_large := np.abs(parsed_column.values) > 1e100).any():
        raise InputError(
            f"The target {quote_value(parsed_column.column.name)} is infinite or too large in row "
            f"{int(is_too_large.argmax()) + 1}. Correct the value or leave it empty."
        )


def _describe_sentinel(parsed_column: ParsedColumn, sentinel: float) -> str:
    return (
        f"The target {quote_value(parsed_column.column.name)} is {format_sentinel(sentinel, '.')} in "
        f"{np.count_nonzero(parsed_column.values == sentinel):,} rows, far from its other values."
    )


def _is_regression_target(parsed_column: ParsedColumn, task: str | None, notes: list[str]) -> bool:
    if task:
        return task == "regression"
    values = parsed_column.values[~parsed_column.is_missing]
    distinct_values = pd.unique(values)
    if len(distinct_values) <= 2:
        return False
    if (distinct_values != np.round(distinct_values)).any():
        return True
    is_classification = len(distinct_values) <= min(_MAX_INFERRED_CLASS_COUNT, len(values) / 5)
    if (
        len(distinct_values) <= min(MAX_CLASS_COUNT, len(values) / 2)
        and np.ptp(distinct_values) < 2 * len(distinct_values)
    ) or is_classification:
        notes.append(
            f"The target's {len(distinct_values)} distinct integers are read as "
            f"{'classes' if is_classification else 'continuous'}. "
            f"Pass --task {'regression' if is_classification else 'multiclass'} to change that."
        )
    return not is_classification


def _factorize_labels(
    parsed_column: ParsedColumn, raw_values: pd.Series, task: str | None, notes: list[str]
) -> tuple[np.ndarray, list[Any]]:
    """Return each row's index into a list of labels, and that list. Labels have one Python type, or are None."""
    if parsed_column.column.column_type == "boolean":
        codes, booleans = pd.factorize(parsed_column.values, use_na_sentinel=False)
        return codes, [None if boolean != boolean else bool(boolean) for boolean in booleans]
    if parsed_column.column.is_numeric:
        return _factorize_numeric_labels(parsed_column, raw_values)
    if parsed_column.column.is_pandas_categorical and raw_values.cat.categories.dtype.kind in "iufb":
        labels_by_level = {parse_category(label): label for label in raw_values.cat.categories.tolist()}
        return parsed_column.values, [labels_by_level.get(level) for level in parsed_column.levels]
    labels = parsed_column.levels
    notes += [
        f"The target {quote_value(label)} is read as a class. "
        f"If it marks a missing value, pass --missing {quote_value(label)}."
        for label in labels
        if label and label.lower() in MISSING_VALUE_TOKENS
    ]
    present_labels = [label for label in labels if label]
    folded_labels = [label.casefold() for label in present_labels]
    if task != "multiclass" and len(set(folded_labels)) < len(folded_labels) <= MAX_CLASS_COUNT:
        case_variants = sorted(label for label in present_labels if folded_labels.count(label.casefold()) > 1)
        raise InputError(
            f"The target's labels {format_values(case_variants)} differ only in letter case. Use one form, "
            "or pass --task multiclass if they are different classes."
        )
    if len(present_labels) > max(_MAX_INFERRED_CLASS_COUNT, 0.9 * len(parsed_column.values)):
        raise InputError(
            f"The target {quote_value(parsed_column.column.name)} has a unique value in almost every row. "
            "Choose another column."
        )
    first_raw_values = raw_values.iloc[_find_first_occurrences(parsed_column.values)].tolist()
    return parsed_column.values, [
        label and _restore_decimal_text(label, raw_value)
        for label, raw_value in zip(labels, first_raw_values, strict=True)
    ]


def _factorize_numeric_labels(parsed_column: ParsedColumn, raw_values: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Factorize the labels as numbers if all round-trip to their raw text, otherwise as strings, as for 01 or 4.10."""
    codes, distinct_values = pd.factorize(raw_values, use_na_sentinel=False)
    values = parsed_column.values[_find_first_occurrences(codes)].tolist()
    present_labels = {
        code: raw_value for code, raw_value in enumerate(distinct_values.tolist()) if values[code] == values[code]
    }
    labels: dict[int, Any] = {
        code: _parse_exact_number(raw_value, values[code]) for code, raw_value in present_labels.items()
    }
    if None in labels.values():
        texts_by_level: dict[str | None, str] = {}  # 4 and 4.0 stay one class, as they are in every later file
        labels = {
            code: texts_by_level.setdefault(parse_level(raw_value), str(raw_value).strip())
            for code, raw_value in present_labels.items()
        }
    elif not all(isinstance(label, int) for label in labels.values()):
        labels = {code: float(label) for code, label in labels.items()}
    return codes, [labels.get(code) for code in range(len(distinct_values))]


def _parse_exact_number(raw_value: Any, value: float) -> int | float | None:
    if isinstance(raw_value, int | np.integer):
        return int(raw_value)
    if isinstance(raw_value, str):
        text = raw_value.strip().replace("−", "-")
        if integer_match := _INTEGER.fullmatch(text):
            return int(integer_match[1]) if float(integer_match[1]) == value else None
        if text.replace(",", ".") != repr(value) and not re.search("[eE][-+]", text):
            return None
    return int(value) if value.is_integer() else value


def _restore_decimal_text(level: str, raw_value: Any) -> str:
    """Return the raw text of a decimal number, because parsing normalizes the level 4.0 to 4."""
    return (
        raw_value.strip()
        if isinstance(raw_value, str) and re.fullmatch(r"\s*-?[0-9]+\.[0-9]+\s*", raw_value)
        else level
    )


def _find_first_occurrences(codes: np.ndarray) -> np.ndarray:
    """Return the first row index of each code. The codes must be numbered in order of first occurrence."""
    return np.searchsorted(np.maximum.accumulate(codes), np.arange(codes.max() + 1, dtype=codes.dtype))
