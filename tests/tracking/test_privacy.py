"""With default options, no stored file contains a training row or a rare value."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from samples import make_classifier, make_labeled_table, train_model

import voting_mlflow as vm
from voting_mlflow.families import FAMILIES
from voting_mlflow.runtime.predictors.distances import NeighborsPredictor

SENTINEL_WORDS = ["Zyxwvutsky", "Quillfeather", "Marmaduke"]
SENTINEL_NUMBERS = [987654.3125, -765432.1875, 45678.90625]  # exact in float32
MEMBERS = [
    (name, {"max_steps": 40} if name == "mlp" else {}) for name, family in FAMILIES.items() if not family.install_extra
]


def make_table_with_sentinels():
    table = make_labeled_table("spend")
    table["remark"] = [
        f"order {index % 7} came {('late and broken', 'in good time')[index % 2]} to shop {index}"
        for index in table.index
    ]
    table["color"] = table.color.astype(object)
    for row in range(4):  # so that some are training rows for any holdout
        table.loc[row, "color"] = SENTINEL_WORDS[0]
        table.loc[row, "remark"] = f"ask for {SENTINEL_WORDS[1]} at {SENTINEL_WORDS[2]} Lane {row}"
    table.loc[5, "income"], table.loc[6, "income"], table.loc[7, "spend"] = SENTINEL_NUMBERS
    return table


def extract_files(name, content):
    yield name, content
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for entry_name in archive.namelist():
                yield from extract_files(f"{name}/{entry_name}", archive.read(entry_name))


def find_sentinels(directory):
    """Return (sentinel, file name) for each sentinel that occurs in a file, as text or as a binary float."""
    encodings = {word: [word.lower().encode()] for word in SENTINEL_WORDS}
    encodings |= {
        number: [
            str(abs(number))[:8].encode(),
            *(dtype(number).tobytes().lower() for dtype in (np.float32, np.float64)),
        ]
        for number in SENTINEL_NUMBERS
    }
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {
        (sentinel, name)
        for path in paths
        for name, content in extract_files(path.name, path.read_bytes())
        for sentinel, byte_strings in encodings.items()
        if any(map(content.lower().__contains__, byte_strings))
    }


def count_stored_points(result):
    model = vm.load_model(result.member_uris["knn"])
    assert isinstance(model.members[0].predictor, NeighborsPredictor)
    return len(model.members[0].predictor.output_indices)


@pytest.fixture(autouse=True)
def use_temporary_artifact_root(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.create_experiment("private", str(tmp_path / "artifacts")))


def test_store_contains_no_training_rows_or_rare_values_by_default(store, tmp_path):
    table = make_table_with_sentinels()
    result = train_model(table, "spend", MEMBERS, weights="uniform", model_name="m")
    vm.assemble(table, "spend", [result.member_uris["knn"], result.member_uris["svm"]], verbose=False)
    vm.evaluate(result.model_uri, table)
    assert find_sentinels(tmp_path) == set()
    assert count_stored_points(result) <= len(table) / 5


def test_store_rows_option_stores_rows_and_tags_version(store, tmp_path):
    result = train_model(make_table_with_sentinels(), "spend", ["knn"], store_rows=True, model_name="m")
    assert SENTINEL_WORDS[0] in {sentinel for sentinel, _ in find_sentinels(tmp_path)}
    assert count_stored_points(result) == pytest.approx(300)
    assert store.get_model_version("m", "1").tags["store_rows"] == "true"
    assembled = vm.assemble(make_table_with_sentinels(), "spend", [result.model_uri], model_name="a", verbose=False)
    assert store.get_model_version("a", str(assembled.version)).tags["store_rows"] == "true"


@pytest.mark.parametrize("family", ["extra_trees", "random_forest"])
def test_forests_do_not_reproduce_noisy_training_labels(family):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, 5))
    labels = (features[:, 0] > 0) ^ (rng.random(600) < 0.3)
    model = make_classifier([family]).fit(features, labels)
    assert model.trials_[0].params["min_samples_leaf"] >= 5
    assert model.score(features, labels) < 0.88
