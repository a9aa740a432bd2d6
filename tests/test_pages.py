"""The pages in a real browser, and runs in other people's viewers."""

import os
import shutil

import pytest
from conftest import events_of, run_digits

from fs_stepwise.cli import main

NAME = "_é <img src=x onerror=alert(1)> $a$"


@pytest.fixture(scope="module")
def browser():
    paths = shutil.which("chromium"), shutil.which("chromedriver")
    if not all(paths):
        pytest.skip("chromium and chromedriver are not on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = paths[0]
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = ("background-networking", "component-update", "sync", "quic", "gpu")
    for flag in ("headless", "no-first-run", *(f"disable-{name}" for name in quiet)):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(paths[1])) as driver:
        yield driver


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [
        run_digits(folder, expname=name, stepwise__policy=policy)[0]
        for name, policy in ((NAME, "auto"), ("plain", "fixed"))
    ]


def visit(browser, page):
    browser.get(page.as_uri())
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not browser.find_elements("tag name", "img")
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    return [plot.size["height"] for plot in browser.find_elements("tag name", "svg")]


def column(browser, number):
    table = browser.find_element("css selector", ".sortable")
    return [cell.text for cell in table.find_elements("css selector", f"td:nth-child({number})")]


def test_a_runs_page(browser, runs):
    heights = visit(browser, runs[0] / "report.html")
    assert len(heights) == 4
    assert min(heights) > 100
    assert browser.find_element("tag name", "h1").text == NAME


def test_a_comparison(browser, runs, tmp_path):
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "both.html")]) == 0
    assert len(visit(browser, tmp_path / "both.html")) == 1
    assert column(browser, 1) == [NAME, "plain"]
    assert NAME in browser.find_element("tag name", "svg").get_attribute("textContent")
    assert "stepwise.policy" in browser.find_element("tag name", "body").text


def test_a_leaderboard_sorts(browser, tmp_path):
    words = ["--tasks", "gcn", "--seeds", "2", "--workers", "1", "--out", str(tmp_path)]
    assert main(["leaderboard", *words]) == 0
    (tmp_path / "report.html").unlink()
    assert main(["report", str(tmp_path)]) == 0
    assert len(visit(browser, tmp_path / "report.html")) == 2
    heads = browser.find_elements("css selector", ".sortable th button")
    heads[0].click()
    assert column(browser, 1) == ["auto", "grid", "halving", "hb", "rs"]
    for descending in (False, True):
        heads[2].click()
        ranks = [float(text.split()[0]) for text in column(browser, 3)]
        assert ranks == sorted(ranks, reverse=descending)


def test_a_run_opens_in_optuna_and_tensorboard(runs, tmp_path):
    import optuna

    words = ["--optuna", str(tmp_path / "o.db"), "--tensorboard", str(tmp_path / "t")]
    assert [main(["export", str(run), *words]) for run in (*runs, runs[0])] == [0, 0, 1]
    losses = [event["val_loss"] for event in events_of(runs[0], "evaluation")]
    study = optuna.load_study(study_name=NAME, storage=f"sqlite:///{tmp_path / 'o.db'}")
    assert [trial.value for trial in study.trials] == losses
    assert "train.optimizer.lr" in study.best_params
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = reader.EventAccumulator(str(tmp_path / "t" / NAME)).Reload().Scalars("val/loss")
    assert [entry.value for entry in logged] == pytest.approx(losses)
