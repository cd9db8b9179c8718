"""Tests of training with members that fail or are slow. No test measures time: a hanging member sleeps for 600 s."""

import tempfile

import pytest
from samples import make_classifier, make_features_and_target, make_numeric_table, train_model
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier
from stub_estimators import FaultyClassifier, LoggingClassifier

import voting_mlflow as vm

TABLE = make_numeric_table()
X = TABLE.drop(columns="y")
Y = TABLE.y


def test_failing_members_are_excluded_and_reported_in_notes():
    expected_messages = {
        "raises": "broken on purpose",
        "nan": "NaN",
        "crashes": "crashed",
        "memory": "MemoryError",
        "hangs": "timed out",
    }
    members = [*((failure_mode, FaultyClassifier(failure_mode)) for failure_mode in expected_messages), "linear"]
    model = make_classifier(members, fit_timeout=8, n_jobs=2).fit(X, Y)
    assert model.weights_ == {"linear": 1.0}
    for failure_mode, message in expected_messages.items():
        assert any(f"'{failure_mode}'" in note and message in note for note in model.notes_)
    assert [trial.member for trial in model.trials_ if trial.timed_out] == ["hangs"]


def test_time_budget_stops_hanging_member():
    model = make_classifier([("slow", FaultyClassifier("hangs")), "linear"], time_budget=5, refit=True).fit(X, Y)
    assert list(model.weights_) == ["linear"]


def test_failing_member_with_explicit_weights_raises():
    with pytest.raises(vm.TrainingError, match=r"need every member.*broken on purpose"):
        make_classifier([("failing", FaultyClassifier()), "linear"], weights=[1, 1]).fit(X, Y)


def test_search_ends_when_space_is_exhausted(tmp_path):
    member = ("grid", LoggingClassifier(str(tmp_path / "fits.log")), {"C": [0.1, 1.0, 10.0]})
    model = make_classifier([member], max_trials=None, time_budget=10**6).fit(X, Y)
    assert sorted(trial.params["C"] for trial in model.trials_) == [0.1, 1.0, 10.0]


def test_search_records_trials_for_mixed_type_stepped_and_tuple_choices(shared_store):
    def suggest_mlp_params(trial):
        layer_sizes = trial.suggest_categorical("sizes", [(3,), (3, 3)])
        return {"hidden_layer_sizes": layer_sizes, "alpha": trial.suggest_float("alpha", 0.1, 1)}

    members = [
        ("mixed", DecisionTreeClassifier(), {"max_features": [1, 1.0]}),
        ("stepped", LogisticRegression(), {"alpha": {"low": 0.1, "high": 0.3, "step": 0.1}, "tol": (1e-4, 1e-2)}),
        ("tuples", MLPClassifier(max_iter=5), suggest_mlp_params),
    ]
    lineage = vm.lineage(train_model(TABLE, "y", members, max_trials=8).model_uri)
    trial_counts = {member["study"]: len(member["trials"]) for member in lineage["members"]}
    assert trial_counts == {"mixed": 2, "stepped": 8, "tuples": 8}


def test_max_latency_ms_excludes_slow_member():
    members = [("forest", RandomForestClassifier(150)), "tree"]
    unlimited_model = make_classifier(members, max_latency_ms=None).fit(*make_features_and_target())
    limited_model = make_classifier(members, max_latency_ms=2).fit(*make_features_and_target())
    assert "forest" in unlimited_model.weights_
    assert list(limited_model.weights_) == ["tree"]


def test_os_error_in_refit_keeps_validated_model(store, monkeypatch):
    create_directory = tempfile.mkdtemp
    job_directory_prefixes = []

    def fail_after_first_job(*args, **kwargs):
        if "job" in kwargs.get("prefix", ""):
            job_directory_prefixes.append(kwargs["prefix"])
            if len(job_directory_prefixes) > 1:
                raise OSError("No space left on device")
        return create_directory(*args, **kwargs)

    monkeypatch.setattr(tempfile, "mkdtemp", fail_after_first_job)
    result = train_model(TABLE, "y", ["linear"])
    assert result.version == 1
    assert any("No space left on device" in note for note in result.notes)


def test_studies_record_trial_timestamps(tmp_path):
    member = ("slow", LoggingClassifier(str(tmp_path / "fits.log"), sleep_seconds=0.05), {"C": [0.1, 1.0]})
    first_trial, second_trial = make_classifier([member], max_trials=2).fit(X, Y).studies_["slow"].trials
    assert first_trial.duration.total_seconds() >= 0.1
    assert first_trial.datetime_complete <= second_trial.datetime_start
