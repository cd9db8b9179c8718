"""`fit_preprocessor`: no target leakage, no stored rare values, text in any script, and monotone constraints."""

import math
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.tseries.holiday import EasterMonday, Holiday, USMemorialDay, USThanksgivingDay
from samples import make_labeled_table
from sklearn.metrics import roc_auc_score

from voting_mlflow.data.dataset import Dataset
from voting_mlflow.errors import ModelFormatError
from voting_mlflow.families.base import DatasetMetadata, DataSubset, FitContext
from voting_mlflow.families.trees import build_tree_features
from voting_mlflow.features.pipeline import fit_preprocessor
from voting_mlflow.runtime.columns import Column
from voting_mlflow.runtime.ensemble import Target
from voting_mlflow.runtime.features.ngrams import WORD_NGRAMS, TextBatch, hash_ngrams, tokenize_text
from voting_mlflow.runtime.predictors.base import EncodedBatch
from voting_mlflow.runtime.schema import Schema
from voting_mlflow.runtime.serialization import read_archive, write_archive

SCRIPTS = {
    "english": (" ", ["terrible", "awful"], ["wonderful", "amazing"], ["the", "dress", "was", "and", "it", "came"]),
    "chinese": ("", ["很差", "失望"], ["很好", "满意"], ["酒店", "房间", "服务", "这个", "的", "了"]),
    "hindi": (" ", ["बुरा", "बेकार"], ["बढ़िया", "शानदार"], ["यह", "किताब", "है", "और", "बहुत", "था"]),
    "thai": ("", ["แย่", "ผิดหวัง"], ["ดี", "ชอบ"], ["ห้อง", "มาก", "อาหาร", "และ", "ที่", "นี่"]),
}


def make_dataset(table, y, time_column=None):
    column_types = {"M": "date", "b": "boolean", "i": "number", "f": "number"}
    columns = tuple(
        Column(name, "text" if name == "review" else column_types.get(table[name].dtype.kind, "category"))
        for name in table
    )
    schema = Schema(columns, tuple(table))
    y = np.asarray(y)
    rows = schema.parse_rows(table)
    classes = () if y.dtype.kind == "f" else tuple(range(y.max() + 1))
    data = Dataset(schema, rows, Target(Column("y", "number"), classes, "rmse"), y)
    if time_column is None:
        return data
    return replace(
        data,
        times=rows.numbers[:, schema.get_column_index(columns[list(table).index(time_column)])],
        time_column=time_column,
    )


def fit_features(data, folds=(), **options):
    return fit_preprocessor(
        data, folds, **{"store_rows": False, "monotone": {}, "seed": 0, "budget_seconds": math.inf} | options
    )


def make_shuffled_folds(row_count, fold_count):
    fold_indices = np.random.default_rng(0).permutation(row_count) % fold_count
    return [(np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold)) for fold in range(fold_count)]


def make_reviews(script="english", row_count=400, seed=0):
    separator, negative_words, positive_words, neutral_words = SCRIPTS[script]
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, row_count)
    texts = [
        separator.join(
            rng.permutation([rng.choice([negative_words, positive_words][label]), *rng.choice(neutral_words, 6)])
        )
        for label in y
    ]
    return pd.DataFrame({"review": texts}), y


def make_mixed_table(row_count=1200):
    """Return a table with a column for every block type, and a target."""
    table, sentiment = make_reviews(row_count=row_count)
    rng = np.random.default_rng(1)
    shop = rng.integers(0, 40, row_count)
    item = rng.integers(0, 4, row_count)
    table = table.assign(
        shop=[f"s{code}" for code in shop],
        item=[f"i{code}" for code in item],
        clerk=[f"c{code}" for code in rng.integers(0, 40, row_count)],
        band=[f"{index % 8}-{index % 8 + 2} years" for index in range(row_count)],
        price=rng.lognormal(size=row_count),
        size=rng.lognormal(size=row_count),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(row_count), unit="D"),
    )
    return table, sentiment + 2.0 * rng.normal(size=40)[shop] + item + rng.normal(size=row_count)


@pytest.fixture(scope="module")
def fitted_mixed_dataset():
    data = make_dataset(*make_mixed_table(), time_column="day")
    return data, fit_features(data)


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_block_is_predictive_in_any_script(script):
    data = make_dataset(*make_reviews(script))
    test_table, y = make_reviews(script, seed=1)
    assert roc_auc_score(y, fit_features(data).preprocessor.transform(data.schema.parse_rows(test_table))[:, 0]) > 0.99


def test_tokenize_text_keeps_combining_marks_and_splits_unspaced_scripts():
    assert tokenize_text("किताब, Ｃａｆé! 很好ok") == ["किताब", "café", "很", "好", "ok"]


@given(st.text(st.characters(categories=["L", "M", "N"]) | st.just(" ")))
def test_hash_ngrams_agrees_with_tokenize_text(text):
    words = tokenize_text(text)
    word_hashes = hash_ngrams(TextBatch.from_strings(words, 1000), WORD_NGRAMS)[0][::2]
    assert len(word_hashes) == len(words)
    assert set(word_hashes) <= set(hash_ngrams(TextBatch.from_strings([text], 1000), WORD_NGRAMS)[0])


def test_multiword_category_gets_text_features():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 300)
    data = make_dataset(
        pd.DataFrame({"job": [f"{['junior', 'senior'][label]} clerk {index}" for index, label in enumerate(y)]}), y
    )
    preprocessor = fit_features(data).preprocessor
    scores = preprocessor.transform(data.schema.parse_rows({"job": ["Junior cook", "SENIOR cook"]}))[
        :, preprocessor.get_feature_indices("text")[0]
    ]
    assert scores[0] < 0 < scores[1]


@pytest.mark.parametrize("fold_count", [2, 5, 8])
def test_fold_features_are_independent_of_validation_targets(fold_count):
    table, y = make_mixed_table()
    y = (y > 0).astype(int)
    folds = make_shuffled_folds(len(y), fold_count)
    valid_indices = folds[1][1]
    permuted_y = y.copy()
    permuted_y[valid_indices] = np.random.default_rng(0).permutation(y[valid_indices])
    original = fit_features(make_dataset(table, y), folds)
    permuted = fit_features(make_dataset(table, permuted_y), folds)
    np.testing.assert_allclose(original.get_fold_features(1), permuted.get_fold_features(1), atol=1e-4)
    assert np.abs(original.get_fold_features(0) - permuted.get_fold_features(0)).max() > 0.1


def test_features_do_not_predict_random_target():
    table, _ = make_mixed_table()
    y = np.random.default_rng(5).integers(0, 2, len(table))
    features = np.nan_to_num(fit_features(make_dataset(table, y)).features)
    assert max(abs(roc_auc_score(y, feature) - 0.5) for feature in features.T) < 0.06


def test_time_ordered_features_are_independent_of_later_targets(fitted_mixed_dataset):
    data, original = fitted_mixed_dataset
    y = np.append(data.y[:700], data.y[700:][::-1])
    modified = fit_features(replace(data, y=y))
    np.testing.assert_allclose(original.features[:701], modified.features[:701], atol=1e-4)
    assert np.abs(np.nan_to_num(original.features - modified.features)).max() > 0.1


def test_cross_fitting_does_not_leak_target_within_group():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(100), 6)
    y = rng.integers(0, 2, 100)[groups]
    data = replace(make_dataset(pd.DataFrame({"review": [f"case{group}x" for group in groups]}), y), groups=groups)
    assert roc_auc_score(y, fit_features(data).features[:, 0]) < 0.65


def test_cross_block_learns_interaction_of_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 40, (16_000, 2))
    y = rng.integers(0, 2, (40, 40))[*codes.T]
    result = fit_features(make_dataset(pd.DataFrame(codes, columns=["a", "b"]).map("c{}".format), y))
    assert roc_auc_score(y, result.features[:, result.preprocessor.get_feature_indices("crosses")[0]]) > 0.95


def test_combination_index_treats_rare_combination_as_unknown():
    codes = np.random.default_rng(0).integers(0, 40, (1500, 2))
    table = pd.DataFrame(codes, columns=["a", "b"]).map("c{}".format)
    data = make_dataset(table, codes[:, 0] % 2)
    preprocessor = fit_features(data).preprocessor
    combination_ids = preprocessor.block_offsets[-1][0].combinations.find_combinations(
        preprocessor.transform(data.rows)
    )[:, 0]
    np.testing.assert_array_equal(combination_ids > 0, table.groupby(["a", "b"]).a.transform("size") >= 5)


@pytest.mark.parametrize("format_shop", [int, "shop {}".format])
def test_seasonal_block_forecasts_each_series_months_ahead(format_shop):
    rng = np.random.default_rng(0)
    week, shop, item = np.indices((130, 8, 6)).reshape(3, -1)
    expected = rng.uniform(50, 150, (8, 6))[shop, item] * (1 + 0.4 * np.sin(2 * np.pi * week / 52.18 + item))
    table = pd.DataFrame({"shop": list(map(format_shop, shop)), "item": list(map("i{}".format, item))})
    table["day"] = pd.Timestamp("2020-01-03") + pd.to_timedelta(7 * week, unit="D")
    data = make_dataset(table, expected + rng.normal(0, 3, len(week)), time_column="day")
    preprocessor = fit_features(data.take(np.flatnonzero(week < 105))).preprocessor
    forecast = preprocessor.transform(data.rows)[week >= 105, preprocessor.get_feature_indices("seasons")[0]]
    assert np.corrcoef(forecast, expected[week >= 105])[0, 1] > 0.98


def make_daily_sales(year_count, shop_count, holiday_drop=6.0):
    """Return sales that drop on Christmas Day, Thanksgiving, Memorial Day, Easter Monday and one arbitrary day."""
    days = pd.date_range("2010-01-01", f"{2009 + year_count}-12-31").repeat(shop_count)
    rules = [USThanksgivingDay, USMemorialDay, EasterMonday, Holiday("Christmas", month=12, day=25)]
    is_closed = days.isin(np.concatenate([rule.dates(days[0], days[-1]) for rule in rules]))
    baseline = 10 + 2 * np.sin(days.day_of_year / 58) - 2 * (days.day_of_week > 4) + np.arange(len(days)) / len(days)
    y = (
        baseline
        - holiday_drop * is_closed
        - 6 * (days == "2012-02-09")
        + np.random.default_rng(0).normal(0, 0.5, len(days))
    )
    return make_dataset(pd.DataFrame({"day": days}), np.asarray(y), time_column="day"), days, is_closed


def test_holiday_block_predicts_movable_holidays_in_next_year(tmp_path):
    data, days, is_closed = make_daily_sales(year_count=8, shop_count=1)
    write_archive(
        fit_features(data.take(np.flatnonzero(days.year < 2017))).preprocessor, tmp_path / "saved.zip", compress=False
    )
    preprocessor = read_archive(tmp_path / "saved.zip")
    preprocessor.validate_fields(1, 0)
    (index,) = preprocessor.get_feature_indices("holidays")
    np.testing.assert_array_equal(
        preprocessor.transform(data.rows)[days.year == 2017, index] < -1, is_closed[days.year == 2017]
    )
    assert not preprocessor.transform(data.schema.parse_rows({"day": [None, "2999-12-25"]}))[:, index].any()


def test_holiday_features_use_only_previous_years():
    data, days, is_closed = make_daily_sales(year_count=4, shop_count=5)
    result = fit_features(data)
    (feature,) = result.features.T[result.preprocessor.get_feature_indices("holidays")]
    assert not feature[days.year == 2010].any()
    assert (feature[(days.year == 2013) & is_closed] < -1).all()


@pytest.mark.parametrize(("year_count", "holiday_drop"), [(8, 0.0), (4, 6.0)])
def test_holiday_block_is_omitted_for_noise_or_below_min_group_size(year_count, holiday_drop):
    assert not fit_features(
        make_daily_sales(year_count, shop_count=1, holiday_drop=holiday_drop)[0]
    ).preprocessor.get_feature_indices("holidays")


@pytest.mark.parametrize(
    ("template", "new_level", "expected"),
    [
        ("{0}-{1} yrs", "4-11 yrs", [4, 11]),
        ("${0},000 to ${1},999", "$4,500 to $7,250", [4500, 7250]),
        ("{0},5 kg", "2,25 kg", [2.25]),
        ("{0}~{1}岁", "3~9岁", [3, 9]),
        ("A{0}", "A3", []),
        ("00{0}", "003", []),
    ],
)
def test_quantity_block_parses_unseen_ranges_and_ignores_identifiers(template, new_level, expected):
    lower_bounds = 1 + np.arange(200) % 8
    data = make_dataset(
        pd.DataFrame({"band": [template.format(lower_bound, lower_bound + 2) for lower_bound in lower_bounds]}),
        lower_bounds * 1.0,
    )
    preprocessor = fit_features(data).preprocessor
    assert (
        preprocessor.transform(data.schema.parse_rows({"band": new_level}))[
            0, preprocessor.get_feature_indices("quantities")
        ].tolist()
        == expected
    )


def test_calendar_part_requires_full_cycle_when_time_ordered():
    table = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200)})
    assert fit_features(make_dataset(table, np.arange(200.0), time_column="day")).feature_names == (
        "day",
        "day_day",
        "day_weekday",
    )
    assert "day_month" in fit_features(make_dataset(table, np.arange(200.0))).feature_names


@pytest.mark.parametrize("row_count", [3, 12, 250, 1100])
@pytest.mark.parametrize("time_column", [None, "day"])
def test_transforms_are_finite_for_degenerate_columns(row_count, time_column):
    table = make_mixed_table(1100)[0][:row_count].assign(price=np.nan, day=pd.Timestamp("2020-01-01"))
    table.loc[0, ["price", "day"]] = 1e300, pd.Timestamp("2019-01-01")
    table["review"] = (["\ud7ff\U0010ffff", None, "   ", "x" * 30_000] + [None] * row_count)[:row_count]
    data = make_dataset(table, np.ones(row_count), time_column=time_column)
    result = fit_features(data, make_shuffled_folds(row_count, 2), budget_seconds=1)
    result.preprocessor.validate_fields(len(data.schema.numeric_columns), len(data.schema.categorical_columns))
    for features in (result.get_fold_features(0), result.preprocessor.transform(data.rows)):
        assert all(np.isfinite(transform.transform(features)).all() for transform in result.transforms.values())


def test_preprocessor_does_not_store_rare_values():
    table, y = make_mixed_table()
    table.loc[:3, "shop"] = "Zebediah"
    table.loc[:3, "review"] += " quixotic"
    table.loc[0, "price"] = 987654.0
    data = make_dataset(table, y)
    word_hash = hash_ngrams(TextBatch.from_strings(["quixotic"], 99), WORD_NGRAMS)[0][0]
    for store_rows in (False, True):
        result = fit_features(data, store_rows=store_rows)
        stored_bytes = pickle.dumps(([replace(block) for block in result.preprocessor.blocks], result.example))
        assert (b"Zebediah" in stored_bytes) == store_rows
        assert (word_hash.tobytes() in stored_bytes) == store_rows
        assert b"quixotic" not in stored_bytes
    numbers = [result.preprocessor.blocks[0].bounds[0], *(transform.knots for transform in result.transforms.values())]
    numbers += [transform.steps[field] for transform in result.transforms.values() for field in ("shift", "gap")]
    assert not np.isclose(np.concatenate(numbers, axis=None)[:, None], [987654.0, table.price.min()], rtol=1e-3).any()


def test_stored_statistics_do_not_reveal_extreme_value():
    values = np.random.default_rng(0).normal(size=200)

    def get_stored_bytes(extreme):
        result = fit_features(make_dataset(pd.DataFrame({"x": np.append(values, extreme)}), np.zeros(201)))
        return result.preprocessor.blocks[0].bounds.tobytes(), [
            transform.steps.tobytes() for transform in result.transforms.values()
        ]

    # Quantization has boundaries, but most of these values are indistinguishable.
    assert len({repr(get_stored_bytes(extreme)) for extreme in np.linspace(100, 102, 20)}) <= 4


def test_recurring_rare_levels_are_hashed_into_buckets_of_min_group_size():
    data = make_dataset(pd.DataFrame({"code": [f"c{index // 3}" for index in range(30)]}), np.arange(30.0))
    result = fit_features(data)
    assert result.preprocessor.category_encoders[0].levels == ()
    assert np.bincount(result.features[:, 0].astype(int)).tolist() == [6] * 5
    assert result.example == {"code": "text"}
    assert np.isnan(result.preprocessor.encode_categories(data.rows)).all()


def test_frequent_level_gets_indicator_in_small_table():
    result = fit_features(make_dataset(pd.DataFrame({"color": ["red"] * 6 + ["blue"] * 4}), np.arange(10.0)))
    assert result.transforms["standard"].transform(result.features)[:, 0].tolist() == [1] * 6 + [0] * 4


def test_loaded_preprocessor_transforms_single_row_as_in_batch(fitted_mixed_dataset, tmp_path):
    data, result = fitted_mixed_dataset
    write_archive(result.preprocessor, tmp_path / "saved.zip", compress=False)
    loaded = read_archive(tmp_path / "saved.zip")
    batch = result.preprocessor.transform(data.rows)
    loaded.validate_fields(len(data.schema.numeric_columns), len(data.schema.categorical_columns))
    for row in (0, 300, 1199):
        np.testing.assert_array_equal(loaded.transform(data.rows.take(slice(row, row + 1))), batch[row : row + 1])
    assert loaded.transform(data.rows.take(slice(0))).shape == (0, loaded.feature_count)
    with pytest.raises(ModelFormatError):
        loaded.validate_fields(len(data.schema.numeric_columns), 0)


def test_every_feature_has_source_columns_and_unique_name(fitted_mixed_dataset):
    data, result = fitted_mixed_dataset
    sources = result.preprocessor.sources(data.schema)
    assert [block.name for block in result.preprocessor.blocks] == [
        "numbers",
        "categories",
        "quantities",
        "text",
        "crosses",
        "seasons",
        "pairs",
    ]
    assert len(sources) == result.preprocessor.feature_count
    assert {sources[index] for index in result.preprocessor.get_feature_indices("text")} == {("review",)}
    assert {sources[index] for index in result.preprocessor.get_feature_indices("pairs")} == {("price", "size")}
    names = result.get_column_names("standard")
    assert len(set(names)) == len(result.transforms["standard"].steps)
    assert {"price", "day_weekday", "item_i0", "review_text_0"} <= set(names)


def make_fit_context(data, result, y, cache):
    subset = DataSubset(
        EncodedBatch(data.schema, data.rows, result.features, result.transforms), np.arange(len(y)), y, np.ones(len(y))
    )
    metadata = DatasetMetadata(
        row_count=len(y),
        feature_count=result.preprocessor.feature_count - result.pair_count,
        pair_count=result.pair_count,
        transform_feature_counts={},
        level_counts=result.level_counts,
        class_count=0,
        fit_budget_seconds=math.inf,
        monotone=result.monotone,
    )
    return FitContext(train=subset, valid=None, metadata=metadata, seed=0, cache=cache)


def test_monotone_column_yields_one_increasing_feature_in_monotone_transforms_only(fitted_mixed_dataset):
    data, _ = fitted_mixed_dataset
    result = fit_features(data, monotone={"price": -1, "day": 1})
    sources = result.preprocessor.sources(data.schema)
    assert [index for index, names in enumerate(sources) if {"price", "day"} & set(names)] == [0, 2]
    assert result.monotone == {0: -1, 2: 1}
    for name, transform in result.transforms.items():
        assert {0, 2} & set(transform.steps["source"]) == ({0, 2} if name.startswith("monotone") else set())
    rows = data.rows.take(np.zeros(99, dtype=int))
    rows.numbers[:, 0] = np.sinh(np.linspace(-50, 50, 99))
    assert (np.diff(result.preprocessor.transform(rows)[:, 0]) >= 0).all()
    context = make_fit_context(data, result, data.y, {})
    constrained = build_tree_features(context, native_categories=True)
    assert constrained.get_monotone_constraints(context)[:3] == [-1, 0, 1]
    low_cardinality_indices = [feature for feature, _ in (result.level_counts[1], result.level_counts[3])]
    assert constrained.feature_indices[constrained.categorical_indices].tolist() == low_cardinality_indices


def test_target_mean_cache_is_keyed_by_target():
    table = make_labeled_table("spend")
    data = make_dataset(table.drop(columns="spend"), table.spend)
    cache = {}
    result = fit_features(data)
    build_tree_features(make_fit_context(data, result, data.y, cache), native_categories=False)
    cached, uncached = (
        build_tree_features(make_fit_context(data, result, np.log(data.y), context_cache), native_categories=False)
        for context_cache in (cache, {})
    )
    np.testing.assert_array_equal(cached.target_means, uncached.target_means)
