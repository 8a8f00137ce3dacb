import json
import os
import re
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from aligner.cli import main
from aligner.report.page import write_page
from aligner.rollouts.diagnosis import Diagnosis
from aligner.rollouts.summarize import without_rewards
from aligner.storage.dumps import RolloutDumps
from aligner.storage.full_disk import SpaceWait
from aligner.storage.metrics_writer import MetricsWriter
from tests.support import runs

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{ 7*7 }} &amp;"


def healthy(step):
    return {
        "step": step,
        "rollout/reward": step / 30,
        "rollout/reward_std": 0.5,
        "rollout/reward_per_token": 0.001,
        "rollout/length": 40 + step,
        "rollout/kl": step / 3,
        "rollout/finished": 0.9,
        "actor/entropy": 2 - step / 60,
        "actor/grad_norm": 0.0 if step == 9 else 0.3,  # with sparse rewards, a single step may have no gradient
        "critic/explained_variance": step / 60,
    }


FAILURES = {
    "with length alone": lambda step: {"rollout/reward_per_token": 1 / 30},
    "KL is running away": lambda step: {"rollout/kl": 1.15**step},
    "entropy has collapsed": lambda step: {"actor/entropy": 2 * 0.85**step},
    "critic explains nothing": lambda step: {"critic/explained_variance": 0.01},
    "Most responses are cut off": lambda step: {"rollout/finished": 0.2},
    "Most episodes are cut off": lambda step: {"rollout/finished": 0.2, "rollout/turns": 3.0},
    "Every tool call fails": lambda step: {"rollout/valid_calls": 0.0},
    "gets no gradient": lambda step: {"actor/grad_norm": 1e-9},
    "the reward teaches nothing": lambda step: {"rollout/reward_std": 0.0},
}


@pytest.mark.parametrize("failure", [None, *FAILURES])
def test_each_failure_is_reported_once_in_the_log_and_the_report_with_no_false_alarm(tmp_path, caplog, failure):
    diagnosis = Diagnosis()
    writer = MetricsWriter(tmp_path, SpaceWait(0))
    writer.rewind(-1)
    for step in range(1, 31):
        row = healthy(step)
        if failure:
            row |= FAILURES[failure](step)
        diagnosis.add(row)
        writer.add(row)
    for messages in (caplog.messages, [finding.message for finding in diagnosis.findings.values()]):
        assert [failure in message for message in messages] == ([True] if failure else [])


@pytest.mark.parametrize(("slope", "expected"), [(-0.1, []), (0.2, ["leaving_the_teacher"])])
def test_with_no_rewards_a_distant_and_sharp_teacher_is_no_failure_but_leaving_it_is(slope, expected):
    diagnosis = Diagnosis()
    for step in range(1, 31):
        kl = {"rollout/kl": 40 * (4 + slope * step), "rollout/length": 40}
        diagnosis.add(without_rewards(healthy(step)) | kl | {"actor/entropy": 2 * 0.85**step})
    assert list(diagnosis.findings) == expected


def test_each_part_of_the_reward_has_a_curve_of_all_the_groups_that_were_scored(tmp_path):
    parts = {"rollout/reward/math": 0.5, "rollout/reward_before_dropping/math": 0.125, "val/reward/<b>/key": 3}
    others = {"rollout/shaped_reward": 1, "rollout/dropped_share": 0.5, "actor/kl_loss": 1, "actor/kl_penalty": 1}
    rows = [
        {"step": 1, "rollout/reward": 0.5, "rollout/reward_before_dropping": 0.25} | parts | others,
        {"step": 2, "rollout/reward": 2, "rollout/reward/total": 2},
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_page([tmp_path], tmp_path / "page.html")
    figures = re.findall(r"<figcaption>(.*?)<.*?<title>(.*?)<", (tmp_path / "page.html").read_text(), re.DOTALL)
    assert dict(figures) == {
        "Reward": "step 1: 0.25",
        "Reward: &lt;b&gt;/key": "step 1: 3",
        "Reward: math": "step 1: 0.125",
        "Reward after shaping": "step 1: 1",
        "Share of groups dropped": "step 1: 0.5",
        "KL loss per token": "step 1: 1",
        "KL penalty": "step 1: 1",
    }


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page_overlays_runs_and_keeps_model_text_as_text(unbroken, browser, tmp_path):
    other = shutil.copytree(unbroken / "actor", tmp_path / "<b>other")
    for dumps in (RolloutDumps(other / "rollouts"), RolloutDumps(other / "validation")):
        dumps.write(6, [replace(rollout, prompt=MARKUP, response=MARKUP) for rollout in dumps.read(6)])
    rows = (healthy(step) | {"rollout/finished": 0} for step in range(1, 7))
    (other / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 7, "ro')
    assert main(["report", str(unbroken), str(other), "-o", str(tmp_path / "page.html")]) == 0
    browser.get((tmp_path / "page.html").as_uri())

    def texts(selector):
        return [element.get_property("textContent") for element in browser.find_elements(By.CSS_SELECTOR, selector)]

    assert len(texts("figure")) == 6 and len(texts("figure:first-child polyline")) == 2
    assert "<b>other From step 3. Most responses are cut off" in texts(".finding")[-1]
    assert "Generate" in texts("#time")[0] and MARKUP in texts("#before-and-after .text")

    Select(browser.find_element(By.ID, "step")).select_by_visible_text("5")
    best = max(runs.dump(unbroken / "actor", 5), key=lambda row: row["reward"])
    tokens = texts("article:first-child .token")
    assert len(tokens) == len(best["advantages"])
    assert "".join(tokens).removesuffix("</s>").endswith(best["response"][-1:])
    tooltip = browser.find_element(By.CSS_SELECTOR, "article:first-child .token").get_attribute("title")
    assert f"advantage {round(best['advantages'][0], 3)}," in tooltip
    colours = browser.find_element(By.ID, "rollouts").get_attribute("innerHTML")
    Select(browser.find_element(By.ID, "colour")).select_by_value("kl")
    assert browser.find_element(By.ID, "rollouts").get_attribute("innerHTML") != colours
    Select(browser.find_element(By.ID, "run")).select_by_index(1)
    assert set(texts("article .prompt")) == {MARKUP} and not texts("img") and browser.title != "ran"
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_run_that_has_taken_no_step_has_a_report(unbroken, tmp_path):
    shutil.copy(unbroken / "actor/run.json", tmp_path)
    (tmp_path / "metrics.jsonl").touch()
    assert main(["report", str(tmp_path)]) == 0 and "No step has been taken" in (tmp_path / "report.html").read_text()
