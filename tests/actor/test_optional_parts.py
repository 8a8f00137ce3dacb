"""Runs with no reference model, or with no rewards. What such a run lacks must appear nowhere, not even as 0."""

import base64
import re
import zlib

import pytest
import torch

from aligner.cli import main
from aligner.errors import UserError
from aligner.launch.display import Display
from aligner.report.rollout_text import before_and_after
from tests.support import recipes, runs

SHORT = (
    "trainer.ppo={advantage_estimator:grpo,max_steps:2,initial_policy_kl_penalty:0,train_on_unfinished:true}",
    "model.ppo={num_rollouts_per_prompt:2,num_rollout_samples:4,length_params:{max_length:4}}",
)
NO_REFERENCE = "model.ppo.reference.enabled=false"


def shown(run, capsys):
    """All that the terminal and the report's page say of a run. The page's fixed controls are left out."""
    display = Display()
    for row in runs.metrics(run):
        display.step(row, last_step=2)
    assert main(["rollouts", str(run)]) == main(["rollouts", str(run), "--validation"]) == 0
    assert main(["report", str(run), "-o", str(run / "page.html")]) == 0
    page = (run / "page.html").read_text().split("<body>")[1]
    description = zlib.decompress(base64.b64decode(page.split('id="description">')[1].split("</script>")[0]))
    charts = description.decode().replace('"time/wait_reward"', "")  # every run logs this timer
    texts = [capsys.readouterr().out, before_and_after(run), page.split('<p class="controls">')[0], charts]
    return "\n".join(texts).replace(str(run), "")


def names(rows):
    return {name for row in rows for name in row}


def test_a_run_with_no_reference_has_no_kl_and_the_same_weights(models, reward_server, tmp_path, capsys):
    def train(name, *settings):
        return runs.train(models, tmp_path / name, reward_server, None, *SHORT, *settings)

    lacking = names(train("with")) - names(train("without", NO_REFERENCE))
    assert lacking == {"rollout/kl", "val/kl", "val/kl_stderr", "time/reference"}
    assert "KL" in shown(tmp_path / "with", capsys) and "KL" not in shown(tmp_path / "without", capsys)
    assert {len(row["ref_logprobs"]) for row in runs.dump(tmp_path / "without", 2)} == {0}
    for source in ("with", "without"):
        rows = train(f"replay_{source}", NO_REFERENCE, f"trainer.ppo.replay_from={tmp_path / source}/rollouts")
        assert "rollout/kl" not in names(rows)
    for name in ("without", "replay_with", "replay_without"):
        torch.testing.assert_close(runs.weights(tmp_path / name), runs.weights(tmp_path / "with"), atol=0, rtol=0)
    with pytest.raises(UserError, match="kl_loss_coef=0.1 needs the reference's log-probs"):
        train("refused", "model.ppo.kl_loss_coef=0.1", f"trainer.ppo.replay_from={tmp_path}/without/rollouts")


def test_a_run_with_no_rewards_shows_none_and_ranks_by_the_kl_to_its_teacher(models, tmp_path, capsys, caplog):
    teacher = f"model.ppo.reference.restore_from_path={recipes.teacher_in(tmp_path)}"
    settings = "recipe=distillation", teacher, "trainer.ppo={val_check_interval:1,save_interval:6}"
    keep_best = "exp_manager.checkpoint_callback_params.save_top_k=2"
    rows = runs.train(models, run := tmp_path / "actor", None, None, *settings, keep_best)
    assert not [name for name in names(rows) if name.startswith(("rollout/reward", "val/reward"))]
    text = shown(run, capsys)
    assert not re.search(r"[Rr]eward\b", text) and "KL" in text
    assert "teaches nothing" not in caplog.text

    def kl_per_token(dumped):
        total = sum(sum(row["logprobs"]) - sum(row["ref_logprobs"]) for row in dumped)
        return total / sum(len(row["logprobs"]) for row in dumped)

    best = sorted(range(1, 7), key=lambda step: kl_per_token(runs.dump(run, step, "validation")))[:2]
    assert sorted(int(path.name[5:]) for path in (run / "checkpoints").iterdir()) == sorted({*best, 6})
    assert main(["export", str(run), str(tmp_path / "best")]) == 0
    assert f"step {best[0]}" in capsys.readouterr().out.lower()
    closest = min(runs.dump(run, 6), key=lambda row: kl_per_token([row]))
    assert f"Best\n  id {closest['id']}: KL" in text

    assert "is not loaded" not in caplog.text
    runs.train(models, tmp_path / "replay", None, None, *settings, f"trainer.ppo.replay_from={run}/rollouts")
    assert "a replay takes the reference's log-probs from its dumps" in caplog.text
    torch.testing.assert_close(runs.weights(tmp_path / "replay"), runs.weights(run), atol=0, rtol=0)
    with pytest.raises(UserError, match=r"replay_from=\S+ holds no rewards"):
        replay = "recipe=reinforce_plus_plus", f"trainer.ppo.replay_from={run}/rollouts"
        runs.train(models, tmp_path / "refused", None, None, *replay)
