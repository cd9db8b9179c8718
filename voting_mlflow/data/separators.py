"""Count the values of a column that indicate a decimal point or a decimal comma."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

OTHER_SEPARATOR = {".": ",", ",": "."}
SEPARATOR_NAMES = {".": "decimal point", ",": "decimal comma"}


@dataclass(frozen=True)
class SeparatorCounts:
    """The numbers of values in a column that indicate each decimal separator."""

    unambiguous_counts: Counter[str] = field(default_factory=Counter)  # values such as 0,5, by decimal separator
    ambiguous_counts: Counter[str] = field(default_factory=Counter)  # values such as 1.250, by the separator in them
    examples: dict[str, str] = field(default_factory=dict)  # an unambiguous value by separator, and an "ambiguous" one

    @classmethod
    def from_column(cls, raw_values: pd.Series) -> SeparatorCounts:
        """Count the separators in one column."""
        return cls.from_columns([raw_values])[0]

    @classmethod
    def from_columns(cls, columns: list[pd.Series]) -> list[SeparatorCounts]:
        """Count the separators in each column.

        The columns are concatenated, because Arrow compiles a pattern for each array, which takes longer than matching
        a sample.
        """
        string_arrays = [_convert_to_arrow_strings(raw_values) for raw_values in columns]
        texts = pa.chunked_array(
            [chunk for array in string_arrays for chunk in array.chunks], pa.large_string()
        ).combine_chunks()
        offsets = np.cumsum([0, *map(len, string_arrays)])
        results = [cls() for _ in string_arrays]

        def match_pattern(pattern: str) -> np.ndarray:
            return pc.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False).to_numpy(zero_copy_only=False)

        for separator, other_separator in OTHER_SEPARATOR.items():
            is_ambiguous = match_pattern(rf"[^0-9.,]*[1-9][0-9]{{0,2}}[{separator}][0-9]{{3}}[^0-9.,]*")
            decimal_pattern = rf"[^{separator}]*[{separator}][0-9][^.,]*"
            thousands_pattern = (
                rf"[^.,]*[0-9](?:[{other_separator}][0-9]{{2,3}})+[{other_separator}][0-9]{{3}}[^0-9.,]*"
            )
            is_unambiguous = match_pattern(f"{decimal_pattern}|{thousands_pattern}") & ~is_ambiguous
            for result, (start, end) in zip(results, pairwise(offsets), strict=True):
                for counts, mask, key in (
                    (result.unambiguous_counts, is_unambiguous, separator),
                    (result.ambiguous_counts, is_ambiguous, "ambiguous"),
                ):
                    if count := int(np.count_nonzero(mask[start:end])):
                        counts[separator] = count
                        result.examples[key] = texts[start + mask[start:end].argmax()].as_py()
        return results

    def __add__(self, other: SeparatorCounts) -> SeparatorCounts:
        return SeparatorCounts(
            self.unambiguous_counts + other.unambiguous_counts,
            self.ambiguous_counts + other.ambiguous_counts,
            other.examples | self.examples,
        )

    def is_dominant(self, separator: str) -> bool:
        """Return whether enough values indicate `separator` that an outlier cannot determine how the others are parsed.

        Of numbers rounded to three decimals, one in ten has fewer decimals and is unambiguous.
        """
        unambiguous_count = self.unambiguous_counts[separator]
        return (
            unambiguous_count > self.ambiguous_counts[OTHER_SEPARATOR[separator]]
            and 25 * unambiguous_count > self.ambiguous_counts[separator]
        )


def _convert_to_arrow_strings(raw_values: pd.Series) -> pa.ChunkedArray:
    texts = (
        raw_values[[isinstance(raw_value, str) for raw_value in raw_values]]
        if raw_values.dtype == object
        else raw_values
    )
    return pa.table({"cells": texts.astype("string[pyarrow]").array})["cells"].cast(pa.large_string())
