"""`mlflow server` on PostgreSQL with proxied artifacts, and its UI in a browser."""

import json
import os
import re
import shutil
import signal

import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from processes import find_free_port, skip_unless_available, start_model_server, start_postgres, start_tracking_server
from samples import QUICK_OPTIONS, make_labeled_table, train_model

import voting_mlflow as vm
from voting_mlflow.tracking.publishing import RunPublisher

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("team")
    with (
        start_postgres() as database_uri,
        start_tracking_server(database_uri, "--artifacts-destination", directory) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MLFLOW_TRACKING_URI", server.url)
        patch.setenv("VOTING_MLFLOW_CHECKPOINTS", str(directory / "checkpoints"))
        yield train_model(
            make_labeled_table(),
            "churn",
            ["linear", ("<i>a|b</i>", "tree")],
            weights="uniform",
            model_name="team churn",
        )


def test_assembled_champion_is_served_from_remote_store(result):
    tuned = vm.tune(make_labeled_table(), "churn", members="svm", verbose=False, **QUICK_OPTIONS)
    assembled = vm.assemble(
        make_labeled_table(), "churn", [result.model_uri, tuned.member_uris["svm"]], model_name="voted", promote=True
    )
    assert assembled.promotion["promoted"]
    model = vm.load_model("models:/voted@champion")
    with start_model_server("models:/voted@champion") as server:
        response = requests.post(
            f"{server.url}/invocations", json={"dataframe_records": [model.example], "params": {"output": "proba"}}
        )
    assert response.json()["predictions"] == model.predict(model.example, "proba").to_dict("records")


@pytest.fixture(scope="module")
def page():
    chromium = skip_unless_available(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page


def test_result_links_open_run_leaderboard_and_report(result, page):
    page.goto(result.links["run"])
    expect(page.get_by_role("link", name="Open the report")).to_be_visible()
    page.goto(result.links["members"])
    for text in ("weight", "holdout_roc_auc", "linear"):
        expect(page.get_by_text(text, exact=True).first).to_be_in_viewport()
    page.goto("about:blank")  # each link opens in a new tab, whereas the UI keeps its selected artifact within one
    page.goto(result.links["report"])
    expect(page.frame_locator("iframe").get_by_role("heading", name="Leaderboard")).to_be_visible()


def test_version_page_shows_summary_and_comparison_shows_data_digest(result, page):
    assert vm.promote(result.model_uri, make_labeled_table(seed=1)).promoted
    evaluation = vm.evaluate(result.model_uri, make_labeled_table(seed=1))
    page.goto(result.links["version"])
    for text in (f"roc_auc {result.holdout['ensemble']:.4f}", "Promoted on", "It is better", "digest"):
        expect(page.get_by_text(text).first).to_be_in_viewport()
    expect(page.get_by_role("cell", name="<i>a|b</i>", exact=True)).to_be_in_viewport()
    link = page.get_by_role("link", name="Open the evaluation")
    assert "machine_learning" in link.get_attribute("href")
    page.goto(link.evaluate("link => link.href"))
    expect(page.get_by_text(evaluation.run_id).first).to_be_visible()

    retrained = train_model(make_labeled_table(seed=2), "churn", ["linear"], model_name="team churn")
    runs = json.dumps({1: result.run_id, 2: retrained.run_id})
    page.goto(f'{os.environ["MLFLOW_TRACKING_URI"]}/#/compare-model-versions?name="team churn"&runs={runs}')
    expect(page.get_by_text("data.digest").first).to_be_in_viewport()


def test_run_resumes_after_server_is_killed_during_logging(store, tmp_path, monkeypatch):
    make_labeled_table().to_csv("data.csv", index=False)
    database_uri = os.environ["MLFLOW_TRACKING_URI"]
    port = find_free_port()
    log_ensemble = RunPublisher._log_ensemble
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    with start_tracking_server(database_uri, port=port) as server, monkeypatch.context() as patch:
        patch.setattr(
            RunPublisher,
            "_log_ensemble",
            lambda *arguments: os.killpg(server.pid, signal.SIGKILL) or log_ensemble(*arguments),
        )
        with pytest.raises(vm.TrainingError, match=r"It is saved in .* To finish the run") as error_info:
            train_model("data.csv", "churn")
    assert not store.search_model_versions()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database_uri)
    assert vm.train(resume=str(error_info.value).split()[-1], verbose=False).version == 1
