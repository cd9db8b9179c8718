"""How `assemble` and `promote` treat thresholds, costs and quantiles."""

import numpy as np
import pytest
from samples import make_numeric_table, train_model

import voting_mlflow as vm

COSTS = "fn=10,fp=1"
TRAINING_TABLE = make_numeric_table(400)
NEW_TABLE = make_numeric_table(1000, seed=1)


def train_linear(model_name="members", **options):
    return train_model(TRAINING_TABLE, "y", ["linear"], model_name=model_name, **options).model_uri


def assemble_members(member_uris, **options):
    return vm.assemble(TRAINING_TABLE, "y", member_uris, verbose=False, **options)


def compute_positive_rate(model_uri):
    return np.mean(vm.load_model(model_uri).predict(NEW_TABLE) == "b")


@pytest.mark.parametrize(
    "options", [{"costs": COSTS, "positive_label": "a"}, {"threshold": 0.1}, {"select_top": 0.1}, {"metric": "f1"}]
)
def test_assemble_inherits_shared_operating_point(shared_store, options):
    member_uris = [train_linear(seed=seed, **options) for seed in (0, 1)]
    result = assemble_members(member_uris)
    assert not result.operating_point["is_default"]
    assert compute_positive_rate(result.model_uri) == pytest.approx(compute_positive_rate(member_uris[0]), abs=0.1)


def test_assemble_inherits_shared_quantile(shared_store):
    table = TRAINING_TABLE.assign(y=TRAINING_TABLE.x0 + TRAINING_TABLE.x1).drop(columns="x1")
    member_uri = train_model(table, "y", ["linear"], metric="pinball", quantile=0.9).model_uri
    result = vm.assemble(table, "y", [member_uri], voting="stacked", verbose=False)
    assert np.mean(table.y < vm.load_model(result.model_uri).predict(table)) == pytest.approx(0.9, abs=0.05)


def test_assemble_requires_option_when_operating_points_differ(shared_store):
    member_uris = {"costly": train_linear(costs=COSTS), "default": train_linear()}
    with pytest.raises(vm.InputError, match=r"'costly' has costs=.*'default' has the default one. Pass costs"):
        assemble_members(member_uris)
    assert assemble_members(member_uris, threshold=0.3).operating_point["threshold"] == pytest.approx(0.3)


@pytest.mark.parametrize("options", [{"costs": COSTS}, {"threshold": 0.1}, {"select_top": 0.9}])
def test_promote_rejects_better_ranking_with_worse_decisions(shared_store, options):
    model_name = "_".join(options)
    train_linear(model_name, drop="x1", promote=True, **options)
    decision = vm.promote(train_linear(model_name), NEW_TABLE)
    assert decision.gain_low > 0
    assert not decision.promoted
    assert decision.reason.startswith("Its decisions are worse")
    assert vm.promote(train_linear(model_name, **options), NEW_TABLE).promoted


def test_promote_accepts_equal_ranking_with_better_decisions(shared_store):
    train_linear("retuned", promote=True)
    assert vm.promote(train_linear("retuned", costs=COSTS), NEW_TABLE).promoted
    challenger_uri = train_linear("retuned", costs="fn=1,fp=10")
    assert not vm.promote(challenger_uri, NEW_TABLE).promoted
    assert vm.promote(challenger_uri, NEW_TABLE, costs="fn=1,fp=10").promoted
