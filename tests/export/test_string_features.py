"""The graph's handling of category values that the model does not store, against the runtime's."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")

from voting_mlflow.export.features import convert_encoder
from voting_mlflow.export.graph import GraphBuilder
from voting_mlflow.export.inputs import SymbolicRows
from voting_mlflow.export.verification import create_session
from voting_mlflow.features.text import fit_ngram_vocabulary
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.features.categorical import CategoricalBlock, CategoryEncoder
from voting_mlflow.runtime.features.ngrams import CHARACTER_NGRAMS, WORD_NGRAMS, TextBatch
from voting_mlflow.runtime.features.numeric import NumericBlock, QuantityBlock
from voting_mlflow.runtime.features.preprocessor import Preprocessor
from voting_mlflow.runtime.features.text import TextBlock
from voting_mlflow.runtime.schema import Schema

LEVELS = ("red", "a", "A", "7", "1.5", "yes", "NA", "Straße 5", "東京", "x" * 80)
FRAGMENTS = [*LEVELS[:-1], *" \t\xa0.,'-0059", "000", "234", "RED", "TRUE", "n/a", "½", "Ünï", "Москва", "senior nurse"]


def compile_encoder(column, encoder):
    """Return a function from a column's values to the features of the graph and of the runtime."""
    schema = Schema((column,), (column.name,))
    dtype = np.float64 if column.is_numeric else object
    graph = GraphBuilder()
    rows = SymbolicRows(schema, {column.name: graph.add_input(column.name, dtype)}, encoder.category_encoders)
    model = graph.build_model({"features": (convert_encoder(encoder, rows), ["row_count", encoder.feature_count])})
    session = create_session(model.SerializeToString())

    def encode_strings(values):
        array = np.array(values, dtype=dtype).reshape(-1, 1)
        return session.run(None, {column.name: array})[0], encoder.transform(schema.parse_rows(array))

    return encode_strings


def build_unscaled_numbers(feature_count, dates=()):
    bounds = np.tile([-1e30, 1e30, np.nan, 0, 1], (feature_count, 1))
    return NumericBlock(np.array(dates, dtype=np.int32), np.arange(feature_count, dtype=np.int32), bounds)


@pytest.fixture(scope="module")
def encode_strings():
    texts = TextBatch.from_strings(
        FRAGMENTS + [f"{first} {second}" for first in FRAGMENTS for second in FRAGMENTS], 200
    )
    words = fit_ngram_vocabulary(texts, WORD_NGRAMS, min_group_size=1)
    characters = fit_ngram_vocabulary(texts, CHARACTER_NGRAMS, min_group_size=1)
    coefficients = np.random.default_rng(0).normal(size=(len(words) + len(characters), 2)).astype(np.float16)
    blocks = (
        CategoricalBlock((CategoryEncoder(0, LEVELS), CategoryEncoder(0, LEVELS, tuple(range(0, 2**32, 2**22))))),
        QuantityBlock(0, build_unscaled_numbers(2)),
        TextBlock(0, 30, words, characters, coefficients, np.empty((0, 0), dtype=np.float16)),
    )
    return compile_encoder(Column("value", "category"), Preprocessor(blocks))


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=7).map("".join), min_size=1, max_size=40))
@example([""])
@example([*LEVELS, " a ", "Red.", "007", "7.0", "7.0.", "1.50", "000", "True", " N/A ", "STRASSE  5", "東京 2"])
@example(["1,234,5678", "0,234", "1.234.567,89 to 5", "12 345", "1234,567", "5-7 years", "1.5.6", "no no no no"])
def test_string_features_equal_those_of_the_runtime(encode_strings, values):
    actual, expected = encode_strings(values)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def test_characters_outside_the_alphabet_are_read_as_the_replacement_character(encode_strings):
    actual, _ = encode_strings(["大阪 12", "z" * 70 + " 3"])
    _, expected = encode_strings(["\ufffd\ufffd 12", "z" * 64 + " 3"])
    np.testing.assert_allclose(actual, expected, atol=1e-5)
