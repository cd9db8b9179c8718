"""Option validation, config files and command-line parsing."""

import inspect
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import voting_mlflow as vm
from voting_mlflow import InputError
from voting_mlflow.cli import COMMANDS, main, parse_arguments
from voting_mlflow.options import OPTIONS, get_option_names, inherit_options, resolve_options
from voting_mlflow.uris import get_sqlite_path, redact_credentials

NESTED_ALIASES = "[&a0 [x], " + ", ".join(f"&a{index + 1} [{f'*a{index}, ' * 9}]" for index in range(12)) + "]"


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "config.yaml"


def test_resolve_prefers_argument_then_config_file_then_default(config_path):
    config_path.write_text("data: train.csv\ntime_budget: 5\nseed: 3\n")
    options = resolve_options("train", {"config": config_path, "seed": "4", "time_budget": ""})
    assert options.seed == 4
    assert options.budget_seconds == 5  # an empty argument is treated as unset
    assert options.voting == "auto"
    assert options.data == str(config_path.parent / "train.csv")


def test_config_file_preserves_text_options_as_strings(config_path):
    config_path.write_text("target: no\npositive_label: 01\nmissing: [NO, 9.90]\non: id\n")
    options = resolve_options("train", {"config": config_path})
    assert options.target == "no"
    assert options.positive_label == "01"
    assert options.missing == ("NO", "9.90")
    assert resolve_options("evaluate", {"config": config_path}).on == ("id",)


def test_names_that_resemble_numbers_or_uris_remain_strings(config_path):
    config_path.write_text("model_name: 1.10\nkinds: {010: text, no: number}\ndata: rows_10:30.csv\n")
    options = resolve_options("train", {"config": config_path, "missing": "[010, no, 1.50]"})
    assert options.model_name == "1.10"
    assert list(options.kinds) == ["010", "no"]
    assert options.missing == ("010", "no", "1.50")
    assert options.data == str(config_path.parent / "rows_10:30.csv")


@pytest.mark.parametrize(
    "text",
    [NESTED_ALIASES, "[" * 5000 + "]" * 5000, "[&a [*a]]", "[2024-13-45]"],
    ids=["alias_expansion", "deep_nesting", "cycle", "invalid_date"],
)
def test_oversized_or_invalid_yaml_raises(config_path, text):
    config_path.write_text(f"members: {text}")
    for arguments in ({"config": config_path}, {"members": text}):
        with pytest.raises(InputError, match=r"cannot be read|valid YAML"):
            resolve_options("train", arguments)


@pytest.mark.parametrize("command", COMMANDS)
def test_function_signature_lists_options_with_defaults_and_help(command):
    function = getattr(vm, COMMANDS[command][0])
    parameters = inspect.signature(function).parameters
    assert set(parameters) - {"verbose"} == set(get_option_names(command))
    for name in get_option_names(command):
        assert parameters[name].default == OPTIONS[name].default
        assert f"\n{name} : " in function.__doc__
        assert OPTIONS[name].metadata["help"] in function.__doc__


def test_max_trials_disables_only_the_default_time_budget():
    assert resolve_options("train", {}).budget_seconds == 60
    assert resolve_options("train", {"max_trials": 2}).budget_seconds == float("inf")
    assert resolve_options("train", {"max_trials": 2, "time_budget": 9}).budget_seconds == 9


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("time_budget", 300, 300.0),
        ("max_trials", "1e3", 1000),
        ("seed", np.int64(3), 3),
        ("refit", np.True_, True),
        ("positive_label", True, "True"),
        ("weights", np.array([2, 1]), (2.0, 1.0)),
        ("weights", "a=2, b=1", {"a": 2.0, "b": 1.0}),
        ("monotone", "{01: -1}", {"01": -1}),
        ("bounds", "0,none", (0.0, float("inf"))),
    ],
)
def test_value_is_converted_to_the_declared_type(name, value, expected):
    # Resuming compares digests of the repr, so 300 and 300.0 are different values.
    assert repr(getattr(resolve_options("train", {name: value}), name)) == repr(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time_budgt": 3}, "Did you mean 'time_budget'"),
        ({"time_budget": "soon"}, "a number above 0"),
        ({"folds": 2.5}, "an integer"),
        ({"n_jobs": 0}, "other than 0"),
        ({"voting": "sfot"}, "voting must be one of 'auto', 'soft', 'hard', 'stacked', but it is 'sfot'"),
        ({"weights": "1,-1"}, "weights from 0"),
        ({"costs": "fn=1"}, "fn=10,fp=1"),
        ({"model_name": "a/b"}, "none of"),
        ({"kinds": "a=colour"}, "one of 'number'"),
        ({"config": "missing.yaml"}, "cannot be read"),
    ],
)
def test_invalid_option_raises_one_line_error(arguments, message):
    with pytest.raises(InputError, match=message) as error:
        resolve_options("train", arguments)
    assert "\n" not in str(error.value)


def test_resolved_options_are_immutable():
    with pytest.raises(FrozenInstanceError):
        resolve_options("train", {}).seed = 1


def test_resumed_run_inherits_only_unset_options():
    stored_options = {"seed": 3, "n_jobs": 2, "time_budget": 9}
    options = inherit_options("train", resolve_options("train", {"n_jobs": -1}), stored_options)
    assert options.seed == 3
    assert options.n_jobs == -1  # explicit, although it equals the default
    assert options.time_budget == 9
    assert inherit_options("train", resolve_options("train", {"max_trials": 2}), stored_options).time_budget is None


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("train --refit a.csv", {"refit": True, "data": "a.csv"}),
        ("train a.csv --store_rows", {"store_rows": True, "data": "a.csv"}),
        ("train --train-on-holdout False --promote --seed 1", {"train_on_holdout": False, "promote": True, "seed": 1}),
        ("train --missing -200,-999 --n-jobs -2", {"missing": ("-200", "-999"), "n_jobs": -2}),
        ("train --data=a_b.csv --target= --max_trials 2", {"data": "a_b.csv", "target": None, "max_trials": 2}),
        ("inspect --json a.csv --no-header", {"data": "a.csv", "header": False}),
        ("predict --model-uri model a.csv", {"model_uri": "model", "data": "a.csv"}),
        ("lineage first second", {"model_uri": "first", "compare": "second"}),
    ],
)
def test_command_line_accepts_equivalent_option_forms(command_line, expected):
    command, arguments = parse_arguments(command_line.split())
    options = resolve_options(command, {name: value for name, value in arguments.items() if name in OPTIONS})
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "Missing command"),
        ("trian", "'trian'"),
        ("train --time-budgt 3", "--time-budget"),
        ("train a.csv --model-name --json", "'--model-name' requires an argument"),
        ("train a.csv b.csv", "'b.csv'"),
        ("inspect a.csv --json=maybe", "'maybe'"),
    ],
)
def test_usage_error_exits_with_status_2_and_one_line(capsys, command_line, message):
    assert main(command_line.split()) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("\n") == 1
    assert message in output.err


def test_version_option_prints_only_the_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{vm.__version__}\n"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("postgresql://me:p@ss@db:5432/x?password=y", "postgresql://db:5432/x"),
        ("no https://key:se/cret@host/a.csv?sig=1 here", "no https://host/a.csv here"),
        ("https://h/f.csv?user=a@b.com&token=secret", "https://h/f.csv"),
        ("s3://bucket/data@2024/x.csv", "s3://bucket/data@2024/x.csv"),
        ("abfss://box@account/x.csv", "abfss://box@account/x.csv"),
        ("mysql://me:pa?ss@db/x", "mysql://db/x"),
        ("models:/churn@champion", "models:/churn@champion"),
        ("file:///home/a@b/t.csv", "file:///home/a@b/t.csv"),
    ],
)
def test_redaction_removes_credentials(uri, expected):
    assert redact_credentials(uri) == expected


def test_sqlite_path_is_none_for_memory_and_http_stores():
    assert get_sqlite_path("sqlite:///my%20runs.db?timeout=9").name == "my runs.db"
    assert get_sqlite_path("sqlite:///:memory:") is None
    assert get_sqlite_path("http://127.0.0.1:5000") is None
