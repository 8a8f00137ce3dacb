import json
import shutil
from dataclasses import replace

from selenium.webdriver.common.keys import Keys

from aligner.cli import main
from aligner.storage.dumps import RolloutDumps
from benchmarks.report_size import write_long_run
from tests.report.made_runs import healthy, healthy_rows, make_run, rollout
from tests.support import runs
from tests.support.processes import ROOT

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- {{ 7*7 }} &amp;"


def test_the_page_overlays_real_runs_loads_nothing_and_keeps_users_text_as_text(unbroken, page, tmp_path):
    other = shutil.copytree(unbroken / "actor", tmp_path / "<b>other")
    for dumps in (RolloutDumps(other / "rollouts"), RolloutDumps(other / "validation")):
        for step in dumps.steps():
            dumps.write(step, [replace(each, prompt=MARKUP, response=MARKUP) for each in dumps.read(step)])
    rows = (healthy(step) | {"rollout/finished": 0, f"rollout/reward/{MARKUP}": 7} for step in range(1, 7))
    (other / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 7, "ro')
    (other / "config.yaml").write_text(json.dumps({"model": {"seed": MARKUP}}))
    assert main(["report", str(unbroken), str(other), "-o", str(page.path)]) == 0
    page.load()
    assert "<b>other From step 3. Most responses are cut off" in page.texts(".finding")[-1]
    assert "Generate" in page.text("#time")
    assert f"Reward: {MARKUP}" in page.titles() and MARKUP in page.texts("#settings td")

    page.select("choice", "Step 5")
    best = max(runs.dump(unbroken / "actor", 5), key=lambda row: row["reward"])
    assert len(page.texts("#rollouts article:first-child .token")) == len(best["advantages"])
    page.find("#rollouts .response").send_keys(Keys.HOME)
    assert f"advantage {best['advantages'][0]:.4g}," in page.text(".token-numbers")

    page.select("run", "<b>other")
    page.select("compared", "<b>other")
    assert set(page.texts("#rollouts .prompt")) == set(page.texts("#changes .text")) == {MARKUP}
    assert not page.texts("img") and page.browser.title != "ran"
    assert page.run("return performance.getEntriesByType('resource')") == []
    policy = page.find("meta[http-equiv]").get_attribute("content")
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy.partition("script-src")[2]


def test_a_report_of_10000_steps_is_under_10_mb_and_gives_any_steps_exact_values(page, tmp_path):
    run = tmp_path / "long"
    write_long_run(run, steps=10_000, rollouts=8, response_tokens=512)
    page.show(run)
    assert page.path.stat().st_size < 10_000_000
    rows = runs.metrics(run)
    assert len(rows[1]) > 50
    page.find("#values summary").click()
    for step in (0, 1, 4999, 7350, 10_000):
        page.type("step", step)
        heading, *values = page.table("#values table")
        assert heading[0] == f"Step {step}"
        assert {"step": step} | {name: float(text) for name, text in values} == rows[step]
    assert "A sample of 50 of the 10,000 steps" in page.text("#sample")


def test_controls_and_what_they_show_agree_after_back(page, tmp_path):
    batches = {step: [rollout(step, step)] for step in (1, 2, 3)}
    page.show(*(make_run(tmp_path / name, healthy_rows(30), batches) for name in "ab"))
    choices = {"run": "b", "choice": "Step 2", "colour": "KL", "smooth": "mean of 10 steps"}
    for name, label in choices.items():
        page.select(name, label)
    page.type("from", 10)
    page.find("#legend button").click()
    shown = page.find("#rollouts").get_attribute("innerHTML")
    page.run("window.beforeLeaving = true")
    (tmp_path / "elsewhere.html").write_text("<!doctype html>")
    page.browser.get((tmp_path / "elsewhere.html").as_uri())
    page.browser.back()
    page.wait_until_ready()
    assert page.run("return window.beforeLeaving") is None
    assert {name: page.text(f"#{name} option:checked") for name in choices} == choices
    assert page.find("#rollouts").get_attribute("innerHTML") == shown and page.text(".about").startswith("step 2 ")
    page.point_at("KL per response", 12)
    assert page.zoom_range() == [10, 30] and page.readout() == ("Step 12", {"b, training": "4 (mean 2.5)"})


def test_nothing_is_clipped_in_a_narrow_window(page, tmp_path):
    rows = [row | {"val/reward": 1 / 3, "val/reward_stderr": 0.01, "time/step": 1} for row in healthy_rows(30)]
    batch = [rollout(0, 1, "x" * 300, "y" * 300)]
    folders = [
        make_run(
            tmp_path / (name * 70), rows, {1: batch}, {0: batch, 30: batch}, settings={"a.long_key" * 6: name * 80}
        )
        for name in "ab"
    ]
    page.show(*folders)
    page.resize(360)
    clipped = """
        const width = document.documentElement.clientWidth;
        return [...document.querySelectorAll("body *:not(#values *)")]
          .filter(e => e.getBoundingClientRect().right > width || e.scrollWidth > e.clientWidth + 1 && e.matches("div"))
          .map(e => e.outerHTML.slice(0, 80))"""
    page.wait_for(lambda: page.find("canvas").size["width"] < 360)
    page.point_at("KL per response", 30)
    assert page.readout()[0] == "Step 30" and page.run(clipped) == []


def test_a_run_that_has_taken_no_step_has_a_report(page, tmp_path):
    page.show(make_run(tmp_path / "a", []))
    assert "No step has been taken" in page.text("#curves") and "none of" not in page.text("#findings")


def test_a_run_with_dumps_of_format_1_has_its_best_rollout(page):
    run = ROOT / "tests/fixtures/format_1/run/actor"
    dumps = RolloutDumps(run / "rollouts")
    best = max(each.reward for step in dumps.steps() for each in dumps.read(step))
    page.show(run)
    page.select("choice", "Best of the run")
    assert f"reward {best:.3f}" in page.texts(".about")[0]


def test_a_reward_model_run_has_its_curves_and_no_rollouts(page, tmp_path):
    rows = [{"step": step, "train/loss": 1 / step, "train/accuracy": 0.5, "time/step": 1} for step in (1, 2)]
    rows[1] |= {"val/loss": 0.625, "val/accuracy": 0.75}
    page.show(make_run(tmp_path / "a", rows))
    assert page.titles() == ["Loss", "Accuracy"] and page.text("#findings") == ""
    assert page.table("#validation table") == [["Run", "Step", "Accuracy", "Loss"], ["a", "2", "0.75", "0.625"]]
    assert not page.find("#browser").is_displayed() and not page.find("#before-and-after").is_displayed()
