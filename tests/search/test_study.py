"""Tests of the proposals of `MemberStudy`."""

import math

import pytest

from voting_mlflow.ensemble.candidates import Trial, TrialState
from voting_mlflow.families import FAMILIES
from voting_mlflow.families.base import DatasetMetadata
from voting_mlflow.families.specs import MemberSpec
from voting_mlflow.runtime.serialization import read_archive, write_archive
from voting_mlflow.search.costs import CostModel
from voting_mlflow.search.spaces import build_search_space
from voting_mlflow.search.study import MemberStudy

LOW_FIDELITY_SECONDS = 2.0
METADATA = DatasetMetadata(
    row_count=50_000,
    feature_count=30,
    pair_count=0,
    transform_feature_counts=dict.fromkeys(("squashed", "standard", "ranks", "ramps"), 30),
    level_counts=(),
    class_count=2,
    fit_budget_seconds=10 * LOW_FIDELITY_SECONDS,
)


def make_study_and_cost_model(name, user_space=()):
    family = FAMILIES[name]
    space = build_search_space(MemberSpec(name, name, space=dict(user_space)), family, METADATA, {})
    study = MemberStudy(name=name, family=family, space=space, seed=0, max_trials=math.inf, has_time_budget=True)
    return study, CostModel({name: family}, METADATA)


def finish_trial(study, proposal, *, seconds=LOW_FIDELITY_SECONDS, state=TrialState.COMPLETE, **fields):
    return study.finish_trial(
        Trial(
            member=proposal.member_name,
            number=proposal.number,
            from_portfolio=proposal.is_from_portfolio,
            state=state,
            params=proposal.params,
            seconds=seconds,
            fit_seconds=seconds,
            fit_budget_seconds=proposal.fit_budget_seconds,
            round_counts=(300,),
            row_count=int(min(proposal.max_row_count, METADATA.row_count)),
            source_trial_number=proposal.source_trial_number,
            **fields,
        )
    )


def count_different_params(proposal, trial):
    return sum(proposal.params[name] != value for name, value in trial.params.items())


def test_propose_trial_mutates_weighted_trial_instead_of_best_trial():
    study, cost_model = make_study_and_cost_model("mlp")
    trials = [
        finish_trial(study, study.propose_trial(cost_model, {}), loss=loss)
        for loss in range(len(study.space.portfolio))
    ]
    proposals = filter(None, (study.propose_trial(cost_model, {trials[-1].number: 1.0}) for _ in range(10)))
    nearest_trials = [min(trials, key=lambda trial: count_different_params(proposal, trial)) for proposal in proposals]
    assert nearest_trials.count(trials[-1]) >= 8


def test_propose_trial_scales_params_within_user_choices():
    study, cost_model = make_study_and_cost_model("lightgbm", {"learning_rate": [0.001, 0.002]})
    cost_model = cost_model.with_fit_budget(LOW_FIDELITY_SECONDS)
    proposals = filter(None, (study.propose_trial(cost_model, {}) for _ in range(30)))
    assert {proposal.params["learning_rate"] for proposal in proposals} == {0.001, 0.002}


@pytest.mark.parametrize("name", ["lightgbm", "mlp", "extra_trees", "svm"])
def test_propose_next_rung_uses_larger_budget_and_repeats_trial_once(name):
    study, cost_model = make_study_and_cost_model(name)
    first_rung_cost_model = cost_model.with_fit_budget(LOW_FIDELITY_SECONDS)
    first_proposal = study.propose_trial(first_rung_cost_model, {})
    seconds = first_rung_cost_model.estimate_fit_seconds(name, first_proposal.params, first_proposal.max_row_count)
    trial = finish_trial(study, first_proposal, loss=1.0, seconds=seconds)

    proposal = study.propose_next_rung(trial, cost_model)
    assert proposal.source_trial_number == trial.number
    next_rung_seconds = cost_model.estimate_fit_seconds(name, proposal.params, proposal.max_row_count)
    assert 2 * trial.fit_seconds < next_rung_seconds < 1.1 * METADATA.fit_budget_seconds

    finish_trial(study, proposal, loss=0.9)
    assert study.propose_next_rung(trial, cost_model) is None


@pytest.mark.parametrize("timed_out", [False, True])
def test_study_ends_after_one_failure_only_if_it_timed_out(timed_out):
    study, cost_model = make_study_and_cost_model("tree")
    assert len(study.space.portfolio) < 3  # fewer failures than `max_failure_count`
    for _ in study.space.portfolio:
        proposal = study.propose_trial(cost_model, {})
        finish_trial(study, proposal, state=TrialState.FAILED, error="a fit timed out", timed_out=timed_out)
    assert study.can_propose is not timed_out


def test_trial_state_and_timeout_survive_serialization(tmp_path):
    study, cost_model = make_study_and_cost_model("tree")
    trial = finish_trial(study, study.propose_trial(cost_model, {}), state=TrialState.FAILED, timed_out=True)
    write_archive(trial, tmp_path / "trial", compress=False)
    loaded_trial = read_archive(tmp_path / "trial")
    assert loaded_trial.state is TrialState.FAILED
    assert loaded_trial.timed_out
