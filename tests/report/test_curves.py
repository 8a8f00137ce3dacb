import math

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.keys import Keys

from tests.report.made_runs import healthy_rows, make_run


def jagged(step):
    return step * 37 % 101


@pytest.fixture
def long_run(tmp_path):
    rows = [{"step": step, "rollout/reward": jagged(step), "rollout/kl": step / 8} for step in range(1, 1001)]
    for row in rows[99::100]:
        row |= {"val/reward": row["rollout/reward"] + 0.5, "val/reward_stderr": 0.25}
    return make_run(tmp_path / "a", rows)


def test_past_400_steps_a_point_is_that_steps_own_value_and_a_mean_is_called_one(page, long_run):
    page.show(long_run)
    for near in (123, 456, 789):
        page.point_at("Reward", near)
        heading, values = page.readout()
        step = int(heading.removeprefix("Step "))
        assert abs(step - near) < 5 and values["a, training"] == str(jagged(step))
    page.select("smooth", "mean of 10 steps")
    page.chart("Reward").send_keys(Keys.END)
    mean = sum(map(jagged, range(991, 1001))) / 10
    assert page.readout()[1]["a, training"] == f"{jagged(1000)} (mean {mean:g})"


def test_a_readout_names_the_run_and_gives_training_beside_validation(page, long_run):
    page.show(long_run)
    page.point_at("Reward", 203)  # about a pixel away
    assert page.readout() == ("Step 200", {"a, training": "27", "a, validation": "27.5 ± 0.25"})
    page.type("from", 190)
    page.type("to", 210)
    page.point_at("Reward", 201)
    assert page.readout() == ("Step 201", {"a, training": "64", "a, validation": "27.5 ± 0.25 at step 200"})


def test_dragging_zooms_every_chart_and_they_share_the_cursor(page, long_run):
    page.show(long_run)
    start, end = (page.position(page.chart("Reward", ".u-over"), share) for share in (0.25, 0.5))
    page.mouse("mouseMoved", start)
    page.mouse("mousePressed", start, button="left", clickCount=1)
    page.mouse("mouseMoved", end, button="left", buttons=1)
    page.mouse("mouseReleased", end, button="left", clickCount=1)
    assert page.zoom_range() == pytest.approx([250, 500], abs=8)
    page.point_at("Reward", sum(page.zoom_range()) / 2)
    step = int(page.readout()[0].removeprefix("Step "))
    assert page.chart("KL per response", ".at-step").text == f"step {step} · training {step / 8:.4g}"
    area, cursor = (page.chart("KL per response", part).rect for part in (".u-over", ".u-cursor-x"))
    assert (cursor["x"] - area["x"]) / area["width"] == pytest.approx(0.5, abs=0.02)
    page.find("#reset").click()
    assert page.zoom_range() == [1, 1000]


def test_a_chart_can_be_read_and_zoomed_by_keyboard(page, long_run):
    page.show(long_run)
    page.run("document.getElementById('extra').focus()")
    ActionChains(page.browser).send_keys(Keys.TAB, Keys.TAB, Keys.HOME, Keys.RIGHT, Keys.RIGHT).perform()
    heading, values = page.readout()
    assert (heading, values["a, training"]) == ("Step 3", "10")
    assert ["rollout/kl", "0.375"] in page.table("#values table")
    ActionChains(page.browser).send_keys("+").perform()
    assert page.zoom_range() == [2, 502]
    ActionChains(page.browser).send_keys(Keys.END).perform()
    assert page.readout()[0] == "Step 1000" and page.zoom_range() == [750, 1000]


def test_a_chart_can_be_read_by_touch(page, tmp_path):
    page.show(make_run(tmp_path / "a", healthy_rows(11)))
    page.tap(page.chart("KL per response", ".u-over"))
    page.wait_for(lambda: page.find("#step").get_property("value") == "6")
    assert page.readout() == ("Step 6", {"a, training": "2"})


def test_a_chart_can_be_read_as_a_table(page, long_run):
    page.show(long_run)
    page.type("from", 101)
    page.chart("Reward", "button").send_keys(Keys.ENTER)
    heading, *rows = page.table("dialog table")
    assert heading == ["Step", "a, training", "a, validation"] and "Rows 1 to 100 of 900" in page.text("dialog")
    assert [row[:2] for row in rows] == [[str(step), str(jagged(step))] for step in range(101, 201)]
    assert [row[2] for row in rows[-2:]] == ["", "27.5 ± 0.25"]
    page.find("dialog button:last-of-type").click()
    assert page.table("dialog table")[1][0] == "201"


def test_charts_with_nothing_to_draw_raise_no_error_and_recover(page, tmp_path):
    rows = [row | {"actor/entropy": math.nan} for row in healthy_rows(30)]
    rows[0]["val/reward"] = 0.5
    page.show(*(make_run(tmp_path / name, rows) for name in "ab"))
    page.type("from", 20)
    page.point_at("Reward (validation)", 25)
    assert page.readout() == ("Step 1", {"a, validation": "0.5", "b, validation": "0.5"})
    for number in (1, 2, 1):
        page.find(f"#legend button:nth-child({number})").click()
    page.select("smooth", "mean of 100 steps")
    page.point_at("Entropy per token", 25)
    assert page.readout() == ("Step 25", {"a, training": "NaN"})


def test_each_part_of_the_reward_has_a_curve_of_all_the_groups_that_were_scored(page, tmp_path):
    parts = {"rollout/reward/math": 0.5, "rollout/reward_before_dropping/math": 0.125, "val/reward/<b>/key": 3}
    others = {"rollout/shaped_reward": 1, "rollout/dropped_share": 0.5, "actor/kl_loss": 1, "actor/kl_penalty": 1}
    rows = [
        {"step": 1, "rollout/reward": 0.5, "rollout/reward_before_dropping": 0.25} | parts | others,
        {"step": 2, "rollout/reward": 2, "rollout/reward/total": 2},
    ]
    page.show(make_run(tmp_path / "a", rows))
    page.chart("Reward").send_keys(Keys.HOME)
    assert dict(zip(page.titles(), page.texts(".at-step"), strict=True)) == {
        "Reward": "step 1 · training 0.25",
        "Reward: <b>/key": "step 1 · validation 3",
        "Reward: math": "step 1 · training 0.125",
        "Reward after shaping": "step 1 · training 1",
        "Share of groups dropped": "step 1 · training 0.5",
        "KL loss per token": "step 1 · training 1",
        "KL penalty": "step 1 · training 1",
    }
    assert ["rollout/reward", "0.5"] in page.table("#values table")


def test_sets_have_their_own_charts_and_standard_errors_are_not_taken_for_parts(page, tmp_path):
    row = {"step": 1, "val/reward": 1, "val/reward/math": 2, "val/reward/math_stderr": 0.5, "val/pass@1": 1}
    row |= {"val/gsm8k.v2/reward": 3, "val/gsm8k.v2/reward/style": 4, "rollout/chat/share": 0.25}
    page.show(make_run(tmp_path / "a", [row]))
    page.chart("Reward").send_keys(Keys.HOME)
    assert dict(zip(page.titles(), page.texts(".at-step"), strict=True)) == {
        "Reward": "step 1 · validation 1",
        "Reward: math": "step 1 · validation 2",
        "chat · Share of the step": "step 1 · training 0.25",
        "gsm8k.v2 · Reward": "step 1 · validation 3",
        "gsm8k.v2 · Reward: style": "step 1 · validation 4",
    }
    page.select("extra", "val/pass@1")
    assert page.titles()[0] == "val/pass@1"
    page.show(make_run(tmp_path / "b", [row | {"val/pass@16": 1, "val/pass@4": 1}]))
    assert page.titles()[2:5] == ["pass@1", "pass@4", "pass@16"]
