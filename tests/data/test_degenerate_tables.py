"""Column type inference and training on degenerate tables: duplicate names, few rows, many columns and many classes."""

import numpy as np
import pandas as pd
import pytest
from samples import QUICK_OPTIONS, make_classifier, make_labeled_table, make_numeric_table, train_model

import voting_mlflow as vm


def infer_column_types(table, **options):
    return {column["name"]: column["kind"] for column in vm.inspect(table, **options).columns}


def test_column_types_are_inferred_noted_and_overridable():
    table = make_numeric_table(60).assign(
        user_id=range(60),
        ticket=[f"T-{index}" for index in range(60)],
        same=1,
        empty=None,
        grade=np.tile([1, 2, -200], 20),
        comment=[f"it was order number {index}" for index in range(60)],
        clock=[f"{index % 24:02}.00.00" for index in range(60)],
    )
    column_types = infer_column_types(table)
    assert [name for name in column_types if column_types[name] == "ignored"] == ["user_id", "ticket", "same", "empty"]
    assert (column_types["comment"], column_types["clock"]) == ("text", "date")
    assert all(name in " ".join(vm.inspect(table).notes) for name in ("user_id", "same", "empty", "comment", "clock"))
    overridden_types = infer_column_types(table, kinds="user_id=number,grade=category", drop="x0")
    assert (overridden_types["user_id"], overridden_types["grade"], overridden_types["x0"]) == (
        "number",
        "category",
        "ignored",
    )
    assert {column["name"]: column["missing"] for column in vm.inspect(table, missing="-200").columns}["grade"] == 20


def test_duplicate_column_name_is_renamed_unless_it_is_the_target(tmp_path):
    table = make_numeric_table().set_axis(["age", "age", "a", "b", "y"], axis=1)
    table.to_csv(tmp_path / "t.csv", index=False)
    for source in (table, tmp_path / "t.csv"):
        assert list(infer_column_types(source))[:2] == ["age", "age.1"]
        assert "age.1" in vm.inspect(source).notes[0]
        with pytest.raises(vm.InputError, match="Two columns have the target's name, 'age'"):
            vm.inspect(source, "age")


def test_missing_target_is_dropped_and_infinite_target_is_rejected(shared_store):
    table = make_labeled_table("spend")
    table.loc[4, "spend"] = np.nan
    result = train_model(table.assign(spend=table.spend.map("${:,.2f}".format, na_action="ignore")), "spend")
    assert (result.rows, result.task) == (299, "regression")
    assert "Dropped 1 rows with an empty target." in result.notes
    table.loc[9, "spend"] = np.inf
    with pytest.raises(vm.InputError, match="in row 10"):
        train_model(table, "spend")


def test_inspect_reports_target_leakage():
    table = make_labeled_table()
    notes = vm.inspect(table.assign(refund=np.where(table.churn == "yes", table.age, 0)), "churn").notes
    assert [note.split("'")[1] for note in notes if "leak" in note] == ["refund"]


def test_train_supports_few_rows_a_singleton_class_and_special_characters_in_names(shared_store):
    table = make_numeric_table(30).set_axis(["a:b", "x[0]", "p<5", "km, total", "y"], axis=1).set_axis(["same"] * 30)
    table.iloc[0, -1] = "lone"
    table.iloc[1, 0] = np.inf
    result = vm.train(table, "y", verbose=False, **QUICK_OPTIONS | {"folds": 5})
    assert len(result.member_uris) == 8
    assert np.isfinite([*result.holdout.values(), *result.out_of_fold.values()]).all()
    assert list(vm.load_model(result.model_uri).predict(table, "proba")) == ["a", "b", "lone"]


def test_classifier_fits_more_columns_than_rows():
    table = make_numeric_table(60, column_count=600)
    table["x0"] = np.where(table.y == "a", -1, 1) + table.x5 / 3
    assert (
        make_classifier(["linear", "lightgbm", "svm", "mlp"]).fit(table.drop(columns="y"), table.y).scores_["ensemble"]
        > 0.9
    )


def test_classifier_fits_200_classes_and_rejects_more_than_the_limit():
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(200), 6)
    X = pd.DataFrame(rng.normal(size=(200, 8))[y] + rng.normal(0, 0.2, (1200, 8)))
    assert make_classifier(["knn", "svm"], metric="accuracy", folds=3).fit(X, y).scores_["ensemble"] > 0.9
    with pytest.raises(vm.InputError, match="limit of 1,000"):
        make_classifier().fit(np.arange(4800.0)[:, None], np.arange(4800) // 4)


def test_category_matching_ignores_case():
    table = make_labeled_table()
    y = table.pop("churn")
    mixed_case_table = table.assign(color=table.color.mask((table.index % 5 == 0) & (table.color == "red"), "RED."))
    np.testing.assert_array_equal(
        *(make_classifier().fit(rows, y).predict_proba(table) for rows in (table, mixed_case_table))
    )


def test_dot_separated_times_are_parsed_in_training_and_prediction(shared_store):
    table = pd.DataFrame(
        {"clock": [f"{index % 24:02}.{index % 60:02}.00" for index in range(120)], "late": np.arange(120) % 24 > 17}
    )
    model = vm.load_model(train_model(table, "late").model_uri)
    assert model.predict([{"clock": "21.30.00"}, {"clock": "9:15 AM"}]).tolist() == [True, False]
