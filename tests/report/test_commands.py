import json
import shutil
from dataclasses import replace

import pytest
import torch

from aligner.cli import main
from aligner.report.rollout_text import before_and_after
from aligner.storage.dumps import RolloutDumps
from tests.support import plain, runs


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr("aligner.cli._set_up_logging", lambda: None)

    def run(*arguments):
        code = main([str(argument) for argument in arguments])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def edit(run, step, **changes):
    """Apply a function to each named field of the step's first rollout."""
    dumps = RolloutDumps(run / "actor/rollouts")
    first, *rest = dumps.read(step)
    changed_fields = {name: change(getattr(first, name)) for name, change in changes.items()}
    dumps.write(step, [replace(first, **changed_fields), *rest])


def test_compare_names_the_first_step_and_field(cli, unbroken, copy):
    assert cli("compare", unbroken, copy / "actor") == (0, "The runs are the same.\n")
    edit(copy, 5, reward=lambda reward: reward + 1e-5)
    edit(copy, 3, values=lambda values: values + 1e-5, advantages=lambda advantages: advantages + 1e-5)
    code, output = cli("compare", unbroken, copy)
    assert code == 1 and "step 3: rollouts field values of rollout 14 at index 0" in output
    assert cli("compare", unbroken, copy, "--tolerance", "1e-4")[0] == 0


def test_compare_reads_the_new_columns_where_both_runs_have_them(cli, unbroken, copy, tmp_path):
    edit(copy, 2, group=lambda _: None, source=lambda _: "renamed.jsonl", reward_parts=lambda _: {"a": 1.0, "b": 2.0})
    assert cli("compare", unbroken, copy)[0] == 0
    other = shutil.copytree(copy, tmp_path / "other")
    edit(other, 2, reward_parts=lambda _: {"b": 3.0})
    assert "field reward_parts of rollout 7, part b: 2.0 against 3.0" in cli("compare", copy, other)[1]
    edit(other, 1, mask=lambda mask: ~mask)
    assert "step 1: rollouts field mask of rollout 0" in cli("compare", copy, other)[1]
    assert "(a 1.000, b 2.000)" in cli("rollouts", copy, "--step", 2, "--id", 7)[1]


def test_compare_reports_different_weights_and_a_shorter_run(cli, unbroken, copy, models):
    shutil.copy(models.reward / "model.safetensors", copy / "critic/model")
    assert "the final critic: weight" in cli("compare", unbroken, copy)[1]
    lines = (copy / "actor/metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "actor/metrics.jsonl").write_text("".join(lines[:-1]))
    assert f"step 6: only {unbroken}/actor has it" in cli("compare", unbroken, copy)[1]


def test_rollouts_shows_the_best_worst_or_chosen_as_text(cli, copy):
    ranked = sorted(runs.dump(copy / "actor", 2), key=lambda row: row["reward"])
    for flag, row in (("--best", ranked[-1]), ("--worst", ranked[0])):
        output = cli("rollouts", copy, "--step", 2, flag, 1)[1]
        assert output.count("prompt ") == 1 and f"id {row['id']}: reward {row['reward']:.3f}" in output
    edit(copy, 6, response=lambda _: "\x1b[2J[bold]")
    assert "\\x1b[2J[bold]" in cli("rollouts", copy, "--id", 35)[1]
    assert "3 rollouts" in cli("rollouts", copy, "--validation")[1]
    assert cli("rollouts", copy, "--step", 9)[0] == cli("rollouts", copy, "--id", 0)[0] == 2


def test_export_writes_the_best_or_any_kept_step(cli, unbroken, tmp_path):
    scores = {row["step"]: row["val/reward"] for row in runs.metrics(unbroken / "actor")[1:] if "val/reward" in row}
    for name, step in (("best", max(scores, key=scores.get)), ("4", 4), ("last", 6)):
        assert cli("export", unbroken, tmp_path / name, "--step", name)[0] == 0
        expected = runs.weights(unbroken / f"actor/checkpoints/step_{step:06d}")
        torch.testing.assert_close(plain.causal(tmp_path / name).state_dict(), expected, atol=0, rtol=0)
    assert "is not empty" in cli("export", unbroken, tmp_path / "best")[1]
    assert "is not kept" in cli("export", unbroken, tmp_path / "new", "--step", 1)[1]


def test_the_final_model_is_a_kept_step_too(cli, copy, tmp_path):
    shutil.rmtree(copy / "actor/checkpoints/step_000006")
    assert "step 6" in cli("export", copy, tmp_path / "last", "--step", "last")[1]


@pytest.mark.parametrize(("start", "warns"), [(1e6, True), (-1e6, False)])
def test_export_warns_of_a_step_that_is_worse_than_the_start(cli, copy, tmp_path, caplog, start, warns):
    rows = runs.metrics(copy / "actor")
    rows[0]["val/reward"] = start
    (copy / "actor/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert cli("export", copy, tmp_path / "best")[0] == 0
    assert ("is worse than step 0" in caplog.text) == warns


def test_a_report_names_cut_off_dumps(cli, copy, caplog):
    cut_off = [copy / "actor/rollouts/step_000002.parquet", copy / "actor/validation/step_000006.parquet"]
    for path in cut_off:
        path.write_bytes(path.read_bytes()[:100])
    assert cli("report", copy)[0] == 0
    page = (copy / "report.html").read_text()
    assert all(str(path) in caplog.text and str(path) in page for path in cut_off)
    assert f"{runs.dump(copy / 'actor', 3, 'validation')[0]['reward']:+.2f}" in before_and_after(copy / "actor")
