import math
import re

import pytest

from aligner.errors import NonFinite, Paused
from aligner.rollouts.diagnosis import Diagnosis
from aligner.rollouts.summarize import without_rewards
from aligner.storage.full_disk import SpaceWait
from aligner.storage.metrics_writer import MetricsWriter
from aligner.storage.run_record import Change, Parent
from aligner.storage.run_status import RunStatus, status_kept, write_status
from tests.report.made_runs import healthy, healthy_rows, make_run, rollout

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


@pytest.mark.parametrize(
    ("error", "progress"),
    [(Paused("The time is up."), "Paused at step 25 of 100"), (NonFinite("A <b>NaN."), "Failed after step 25 of 100")],
)
def test_a_paused_or_failed_run_says_so_and_how_far_it_got(page, tmp_path, error, progress):
    run = make_run(tmp_path / "a", healthy_rows(25), finished_step=None)
    with pytest.raises(type(error)), status_kept(run, last_step=100):
        raise error
    page.show(run)
    assert page.table("#summary")[1][:2] == ["a", progress]
    assert page.texts(".finding") == [f"{progress}. {error}"]
    assert ("none of the known" in page.text("#findings")) == isinstance(error, Paused)


def test_a_running_run_and_one_that_stopped_early_say_so(page, tmp_path):
    running = make_run(tmp_path / "a", healthy_rows(2), finished_step=None)
    write_status(running, RunStatus("running", 9))
    early = make_run(tmp_path / "b", healthy_rows(3))
    write_status(early, RunStatus("finished", 9, "val/reward stopped improving."))
    page.show(running, early)
    assert [row[1] for row in page.table("#summary")[1:]] == ["Running at step 2 of 9", "Finished at step 3"]
    assert "b Finished at step 3. val/reward stopped improving." in page.texts("#findings p")


def test_the_all_clear_needs_enough_steps_and_finite_metrics(page, tmp_path):
    rows = healthy_rows(30)
    rows[11] |= {"actor/entropy": math.nan, "rollout/kl": math.inf}
    rows[12] |= {"rollout/kl": -math.inf}
    runs = {"short": healthy_rows(1), "nan": rows, "fine": healthy_rows(30)}
    page.show(*(make_run(tmp_path / name, rows) for name, rows in runs.items()))
    notices = page.texts("#findings p")
    assert [notice for notice in notices if "none of" in notice] == [
        "fine Its 30 steps show none of the known failures."
    ]
    assert notices[0] == "short Too short to judge. Some checks for known failures need 20 steps, and it has 1."
    assert notices[1].startswith("nan From step 12. Metrics are NaN or infinite at 2 steps: rollout/kl, actor/entropy.")
    assert "NaN or infinite at 1 step from step 12" in page.chart("Entropy per token", ".plot + .note").text
    page.point_at("Entropy per token", 12)
    assert page.readout()[1]["nan, training"] == "NaN"


def test_the_kl_warning_quotes_a_figure_that_its_chart_shows(page, tmp_path):
    page.show(make_run(tmp_path / "a", [row | {"rollout/kl": 1.15 ** row["step"]} for row in healthy_rows(30)]))
    figure, step = re.search(r"reached ([\d.]+) per response at step (\d+)", page.text(".finding")).groups()
    page.point_at("KL per response", int(step))
    heading, values = page.readout()
    assert (heading, f"{float(values['a, training']):.1f}") == (f"Step {step}", figure)


def test_a_check_that_was_turned_off_is_named_and_not_flagged(page, tmp_path):
    rows = [row | {"rollout/finished": 0} for row in healthy_rows(30)]
    page.show(make_run(tmp_path / "a", rows, ignored_failures=["truncation"]))
    assert page.texts("#findings p") == [
        "Its 30 steps show none of the failures that were checked.",
        "exp_manager.ignore_failures turned off these checks: truncation.",
    ]


def test_a_branch_names_its_parent_and_its_changes_and_offers_only_its_own_rollouts(page, tmp_path):
    history = {
        "parent": Parent("id", "runs/parent/actor", 4),
        "changes": [Change(4, {"model.optim.lr": 0.1}), Change(5, {"model.optim.lr": 0.2})],
        "settings": {"model.optim.lr": 0.3},
    }
    page.show(make_run(tmp_path / "a", healthy_rows(6), {5: [rollout(0, 1)], 6: [rollout(1, 2)]}, **history))
    branch, *changes = page.texts("#findings p")[:3]
    assert branch.startswith("Branched at step 4.") and "runs/parent/actor" in branch
    assert changes == [
        "Changed after step 4: model.optim.lr from 0.1 to 0.2.",
        "Changed after step 5: model.optim.lr from 0.2 to 0.3.",
    ]
    assert page.texts("#choice option")[2:] == ["Step 5", "Step 6"] and page.zoom_range() == [1, 6]
