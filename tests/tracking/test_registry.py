"""Registry updates under concurrency and write failures. The decisions are stubbed, so that no model is trained."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from store_faults import REGISTRY_WRITES, inject_write_failures

import voting_mlflow as vm
from voting_mlflow.evaluation.comparison import PromotionDecision
from voting_mlflow.tracking import locks
from voting_mlflow.tracking.descriptions import remove_generated_text
from voting_mlflow.tracking.history import Event, EventType, decode_events, encode_events
from voting_mlflow.tracking.models import ModelSource
from voting_mlflow.tracking.promotion import promote_version, roll_back_champion
from voting_mlflow.tracking.runs import TrackedRun
from voting_mlflow.tracking.versions import parse_history, record_evaluation

MARKDOWN_TABLE = "| member | weight |\n|---|---|\n" + "\n".join(
    f"| member {index} {'x' * 80} | 0.1 |" for index in range(46)
)


class RegisteredModel:
    """A registered model whose versions improve with their number."""

    def __init__(self, client, version_count=3, champions=()):
        self.client = client
        self.name = uuid.uuid4().hex
        client.create_registered_model(self.name)
        for _ in range(version_count):
            client.create_model_version(self.name, "file:///model", description="The verdict.\n\nThe members.")
        for version in champions:
            self.promote_version(version)

    def copy_model(self):
        model_copy = RegisteredModel(self.client, version_count=0)
        for original in map(self.get_version, (1, 2, 3)):
            created = self.client.create_model_version(
                model_copy.name, original.source, None, original.tags, None, original.description
            )
            for alias in original.aliases:
                self.client.set_registered_model_alias(model_copy.name, alias, created.version)
        return model_copy

    def promote_version(self, version, on_comparison=lambda: None):
        def decide_promotion(champion):
            on_comparison()
            is_better = version > int(champion or 0)
            return PromotionDecision(is_better, f"It is {'better' if is_better else 'worse'} than {champion}.")

        return promote_version(self.client, self.name, str(version), decide_promotion)

    def roll_back(self):
        return roll_back_champion(self.client, self.name)

    def get_version(self, version):
        return self.client.get_model_version(self.name, str(version))

    @property
    def aliases(self):
        aliases = self.client.get_registered_model(self.name).aliases
        return tuple(aliases.get(alias) and int(aliases[alias]) for alias in ("champion", "previous_champion"))

    def get_statuses(self):
        return [self.get_version(version).tags.get("promotion", "").partition(" 2")[0] for version in (1, 2, 3)]


@pytest.mark.parametrize("pair_count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_concurrent_promotions_end_with_better_version_as_champion(shared_store, pair_count):
    initial_models = RegisteredModel(shared_store), RegisteredModel(shared_store, champions=[1])
    for pair_index in range(pair_count):
        model = initial_models[pair_index % 2].copy_model()
        comparison_barrier = threading.Barrier(2, timeout=60)

        def promote_concurrently(version, model=model, barrier=comparison_barrier):
            pending_waits = [barrier.wait]
            return model.promote_version(version, lambda: pending_waits and pending_waits.pop()())

        with ThreadPoolExecutor(2) as executor:
            worse_decision, better_decision = executor.map(promote_concurrently, (2, 3))
        assert better_decision.promoted
        assert model.aliases == (3, 2 if worse_decision.promoted else pair_index % 2 or None)
        assert (
            (better_decision.champion == 2)
            if worse_decision.promoted
            else (worse_decision.reason == "It is worse than 3.")
        )
        assert not shared_store.get_registered_model(model.name).tags


@pytest.mark.parametrize(
    ("champions", "operation", "is_applied", "expected_aliases", "expected_statuses"),
    [
        ([1], lambda model: model.promote_version(2), False, (2, 1), ["replaced by version", "promoted on", ""]),
        (
            [1, 2, 3],
            RegisteredModel.roll_back,
            False,
            (2, 1),
            ["replaced by version", "restored on", "rolled back to version"],
        ),
        pytest.param(
            *([1, 2], RegisteredModel.roll_back, True, (1, None), ["restored on", "rolled back to version 1 on", ""]),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["promote", "roll back", "roll back to the first, with a lost response"],
)
def test_retry_completes_alias_update_after_failure_at_any_write(
    shared_store, champions, operation, is_applied, expected_aliases, expected_statuses
):
    initial_model = RegisteredModel(shared_store, champions=champions)
    for first_failure_index in count():
        model = initial_model.copy_model()
        # This write and all later ones fail.
        with inject_write_failures(
            REGISTRY_WRITES,
            lambda index, first_failure_index=first_failure_index: index >= first_failure_index,
            is_applied,
        ) as failed_writes:
            try:
                decision = operation(model)
            except MlflowException:
                decision = None
        assert model.aliases[0] in (champions[-1], expected_aliases[0])
        if not decision:
            operation(model)
        assert (model.aliases, model.get_statuses()) == (expected_aliases, expected_statuses)
        history = parse_history(model.get_version(expected_aliases[0]))
        assert sum("Promoted" in entry for entry in history) == 1
        if not failed_writes:
            break
    assert first_failure_index >= 10


def test_rollback_reverts_promotion_interrupted_between_alias_writes(shared_store):
    model = RegisteredModel(shared_store, champions=[1, 2])
    with (
        inject_write_failures(["set_registered_model_alias"], lambda index: index == 1),
        pytest.raises(MlflowException),
    ):
        model.promote_version(3)
    assert model.aliases == (3, 1)
    model.roll_back()
    assert model.aliases == (2, 1)


def test_expired_lock_is_taken_over_and_cannot_be_renewed(shared_store, monkeypatch):
    model = RegisteredModel(shared_store)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    with locks.acquire_lock(shared_store, model.name) as stalled_lock:
        assert model.promote_version(1).promoted
        with pytest.raises(vm.TrainingError, match="expired"):
            stalled_lock.renew_lease()


def test_promote_version_compares_again_after_manual_alias_change(shared_store, monkeypatch):
    model = RegisteredModel(shared_store, champions=[1])
    set_alias = MlflowClient.set_registered_model_alias
    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", lambda *arguments: set_alias(*arguments[:3], "3"))
    assert model.promote_version(2).reason == "It is worse than 3."
    assert model.aliases == (3, None)


def test_version_records_history_and_reason_of_each_decision(shared_store):
    model = RegisteredModel(shared_store, champions=[1, 2])
    model.roll_back()
    assert "Restored on" in model.get_version(1).description
    model.promote_version(2)
    assert not model.promote_version(1).promoted
    assert model.get_statuses() == ["refused on", "promoted on", ""]
    verdict, _, promotion, *_ = model.get_version(2).description.split("\n\n")
    assert verdict == "The verdict."
    assert "Promoted on" in promotion and promotion.endswith("It is better than 1.")
    events = [entry.split(": ")[1].split()[0] for entry in parse_history(model.get_version(2))]
    assert [event for event in events if event != "Compared."][:2] == ["Promoted,", "Rolled"]


def test_format_1_tags_support_rollback_and_migrate_to_history(shared_store):
    model = RegisteredModel(shared_store)
    for version, replaced in ((2, 1), (3, 2)):
        format_1_fields = {
            "promoted": "true",
            "reason": "It was better.",
            "at": "2026-12-01T00:00:00+00:00",
            "replaced": replaced,
        }
        for key, value in format_1_fields.items():
            shared_store.set_model_version_tag(model.name, str(version), f"promotion.{key}", str(value))
    shared_store.set_registered_model_alias(model.name, "champion", "3")
    shared_store.set_registered_model_alias(model.name, "previous_champion", "2")
    model.roll_back()
    assert model.aliases == (2, 1)
    assert "promotion.promoted" not in model.get_version(3).tags
    assert parse_history(model.get_version(3))[0].endswith("It was better.")


def add_evaluation(model, index=0, summary="No column has drifted."):
    run = TrackedRun(model.client, f"{index:032x}", "0")
    source = ModelSource("", model.name, "1")
    record_evaluation(run, source, data_source="<b>[a](b)", row_count=9, scores={"rmse": 1.0}, summary=summary)
    assert run.id in model.get_version(1).tags["evaluation"]
    return run.id


@pytest.mark.parametrize("user_text_length", [4200, 4990])
def test_evaluations_keep_all_user_text_and_all_history_within_the_length_limit(shared_store, user_text_length):
    model = RegisteredModel(shared_store, version_count=1, champions=[1])
    user_text = f"The verdict.\n\nApproved by **Ann**.\n\n{MARKDOWN_TABLE}\n{MARKDOWN_TABLE}"[:user_text_length]
    shared_store.update_model_version(model.name, "1", user_text)
    run_ids = [add_evaluation(model, index, summary="*" * 999) for index in range(8)]
    version = model.get_version(1)
    assert len([key for key in version.tags if not key.startswith("mlflow.")]) == 3
    assert run_ids[-1] in version.tags["evaluation"]
    assert len(version.description) <= 5000
    assert user_text.removeprefix("The verdict.").rstrip("\n") in version.description
    assert (run_ids[-1] in version.description) == ("Promoted on" in version.description) == (user_text_length == 4200)
    assert "<b>" not in version.description and "[a](b)" not in version.description
    assert len(parse_history(version)) == 2 + len(run_ids)


@pytest.mark.parametrize("separator", [" ", "\n", "\r\n\r\n"])
def test_user_note_after_any_line_of_the_description_is_kept(shared_store, separator):
    model = RegisteredModel(shared_store, champions=[1])
    add_evaluation(model)
    lines = model.get_version(1).description.split("\n")
    notes = [f"Note {index} by Ann." if line else "" for index, line in enumerate(lines)]
    edited_description = "\n".join(line and line + separator + note for line, note in zip(lines, notes, strict=True))
    shared_store.update_model_version(model.name, "1", edited_description)
    add_evaluation(model, 1)
    model.promote_version(2)
    description = model.get_version(1).description
    assert all(description.count(note) == 1 for note in notes if note)
    assert all(description.count(heading) == 1 for heading in ("**Promotion", "**Latest evaluation", "# History"))


def test_long_evaluation_verdict_is_not_truncated(shared_store):
    model = RegisteredModel(shared_store, version_count=1)
    summary = "No column has drifted. " * 40 + "The answers have drifted."
    add_evaluation(model, summary=summary)
    assert summary in model.get_version(1).description


def test_version_metadata_never_states_current_alias(shared_store):
    model = RegisteredModel(shared_store, champions=[1, 2, 3])
    model.roll_back()
    model.promote_version(1)
    shared_store.set_registered_model_alias(model.name, "champion", "1")
    for version in map(model.get_version, (1, 2, 3)):
        assert "champion" not in (version.description + json.dumps(version.tags)).lower()


def test_history_of_release_0_2_is_migrated_with_user_text_and_without_alias_status(shared_store):
    model = RegisteredModel(shared_store)
    page = "#/experiments/0/runs/ff92?workflowType=machine_learning"
    stored_description = (
        "The verdict.\n\n"
        "**Promotion.** Champion since 2026-12-01, in place of [version 3](#/models/m/versions/3). It is better&#58; "
        "by 0.1. Signed off.\n\n"
        f"**Latest evaluation.** No drift. [Open the evaluation]({page}) of 2026-12-02, on new.csv.\nSeen by Ann.\n\n"
        "The members.\n\n#### History\n"
        "- 2026-12-01 10:00:00 UTC: Compared. It is better&#58; by 0.1.\n"
        "- 2026-12-01 10:00:00 UTC: Became the champion, in place of version 3.\n"
        f"- 2026-12-02 10:00:00 UTC: [Evaluated]({page}): rmse 1.000 on 9 rows.\n- Audited."
    )
    shared_store.update_model_version(model.name, "1", stored_description)
    shared_store.set_model_version_tag(model.name, "1", "promotion", "champion since 2026-12-01")
    expected_history = [
        "2026-12-01 10:00:00 UTC: Compared. It is better: by 0.1.",
        "2026-12-01 10:00:00 UTC: Promoted, in place of version 3.",
        f"2026-12-02 10:00:00 UTC: [Evaluated]({page}): rmse 1.000 on 9 rows.",
    ]
    assert parse_history(model.get_version(1)) == expected_history
    model.promote_version(2)
    version = model.get_version(1)
    assert parse_history(version) == expected_history
    assert version.tags["promotion"] == "promoted on 2026-12-01, in place of version 3"
    assert "champion" not in version.description.lower()
    assert f"No drift. [Open the evaluation]({page}) of 2026-12-02, on new.csv." in version.description
    user_text = remove_generated_text(version.description)
    assert user_text == "The verdict.\n\n Signed off.\n\nSeen by Ann.\n\nThe members.\n\n- Audited."


@given(st.lists(st.tuples(st.sampled_from(EventType), st.text(' a"{\\é', max_size=300)), max_size=40))
def test_history_round_trips_within_the_tag_limits_of_unity_catalog(entries):
    events = [Event(f"{index}", *entry) for index, entry in enumerate(entries)]
    tags = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlflow.get_registry_uri", lambda: "databricks-uc")
        for event in events:
            tags |= encode_events([*decode_events(tags), event], tags)
            assert decode_events(tags)[-1] == event
    assert len(tags) <= 30
    assert all(len(value) <= 256 and value == value.strip() for value in tags.values())
    assert decode_events(tags) == [event for event in events if event in decode_events(tags)]
