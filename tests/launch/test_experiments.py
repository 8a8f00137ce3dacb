"""`aligner eval`, a branch and a sweep, as a user types them."""

import csv
import re
import signal

import pytest

from aligner.config.run import log_dir
from aligner.config.sweep import load_sweep
from aligner.launch.display import Display
from aligner.launch.sweep import _warn_of_other_prompts
from aligner.report.figures import with_error
from aligner.storage.run_record import RunRecord
from aligner.storage.run_status import read_status
from tests.support import runs
from tests.support.processes import ALIGNER, Child, aligner, wait_until


def standing(server):
    remote = "actor.remote_critic_rm.reward_model"
    return "reward.rm_model_file=null", f"{remote}.ip=127.0.0.1", f"{remote}.port={server.port}"


def test_the_line_of_a_step(capsys):
    display = Display()
    row = {"rollout/reward": -1e-5, "rollout/kl": -1e-7, "rollout/length": 12, "actor/entropy": 3.214, "time/step": 4}
    display.step(row | {"step": 1, "time/validation": 2}, 1001)
    display.step({"step": 0, "val/reward": -1e-5, "val/reward_stderr": 0.1, "val/kl": -1e-9, "val/length": 3}, 1001)
    assert capsys.readouterr().out.splitlines() == [
        "step 1/1001  reward 0.000  KL 0.00  length 12.0  entropy 3.21  4.0 s/step  1:40:00 left",
        "validation at step 0: reward 0.000 (SE 0.100)  KL 0.00  length 3.0",
    ]


def test_a_branch_with_no_checkpoint_and_then_an_evaluation(models, unbroken, reward_server, tmp_path):
    settings = *runs.run_settings(models, tmp_path / "branch"), *standing(reward_server)
    point = f"actor.exp_manager={{resume_from_checkpoint:{unbroken},resume_from_step:3}}"
    result = aligner("run", *settings, point)
    assert result.returncode == 0 and "Branching from step 3" in result.stdout, result.stdout + result.stderr
    assert aligner("compare", unbroken, tmp_path / "branch").stdout == "The runs are the same.\n"

    model = f"actor.pretrained_checkpoint.restore_from_path={tmp_path}/branch"
    combined = "critic.trainer.ppo.combine_rm_and_critic_server=true"  # so a reward server must take its model
    result = aligner("eval", *runs.run_settings(models, tmp_path / "eval"), model, combined)
    assert result.returncode == 0 and "Starting actor, reward." in result.stdout, result.stdout + result.stderr
    last = runs.metrics(unbroken / "actor")[-1]
    assert re.search(f"reward +{with_error(last, 'val/reward')}", result.stdout)
    ours = runs.dump(tmp_path / "eval/actor", 0, "validation")
    theirs = runs.dump(unbroken / "actor", 6, "validation")
    assert [(row["tokens"], row["reward"]) for row in ours] == [(row["tokens"], row["reward"]) for row in theirs]
    assert "Step 0: 3 rollouts" in aligner("rollouts", tmp_path / "eval").stdout
    assert (tmp_path / "eval/report.html").exists() and not (tmp_path / "eval/critic").exists()


def test_a_sweep_resumes_after_ctrl_c_and_goes_on_past_a_failed_run(models, reward_server, tmp_path):
    root = tmp_path / "sweep"
    steps = "advantage_estimator:reinforce_plus_plus,max_steps:25,max_epochs:99,train_on_unfinished:true"
    settings = *runs.run_settings(models, root), *standing(reward_server), f"actor.trainer.ppo={{{steps}}}"
    command = [*ALIGNER, "run", "-m", *settings, "actor.model.optim.lr=0.01,1e30,0.02"]
    with Child(command, tmp_path / "first.log") as child:
        wait_until(lambda: "step 1/25" in child.output or child.process.poll() is not None)
        child.process.send_signal(signal.SIGINT)
        assert child.wait() == 75 and "Paused by Ctrl-C" in child.output and "Run 2 of 3" not in child.output
        assert not child.family()
    assert read_status(root / "lr=0.01/actor").state == "paused" and (root / "lr=0.01/report.html").exists()

    with Child(command, tmp_path / "second.log") as child:
        assert child.wait() == 1 and "Resuming" in child.output and "1 of the sweep's 3 runs failed" in child.output
    table = list(csv.DictReader((root / "results.csv").open()))
    assert [row["state"] for row in table] == ["finished", "failed", "finished"]
    for row in table[::2]:
        last = runs.metrics(root / row["run"] / "actor")[-1]
        assert float(row["val/reward"]) == last["val/reward"] and row["step"] == "25"
        assert re.search(
            rf"{row['actor.model.optim.lr']} +finished +25 +{with_error(last, 'val/reward')}", child.output
        )
    assert all(row["run"] in (root / "report.html").read_text() for row in table)

    single = aligner("run", *settings)
    assert single.returncode == 2 and "holds a sweep" in single.stderr and not (root / "actor").exists()


@pytest.mark.parametrize(("digests", "warns"), [("ab", True), ("aa", False)])
def test_a_sweep_warns_if_its_runs_held_out_different_prompts(tmp_path, capsys, digests, warns):
    members = load_sweep([f"run_dir={tmp_path}", "actor.model.seed=1,2"]).runs
    for member, digest in zip(members, digests, strict=True):
        RunRecord(run=member.name, settings={}, inputs={"validation": digest}).write(log_dir(member.config.actor))
    _warn_of_other_prompts(members, Display())
    assert ("held out different prompts" in "".join(capsys.readouterr())) == warns


@pytest.mark.full
@pytest.mark.parametrize(
    "layout",
    ["trainer.devices=2", "trainer.devices=2 model.pipeline_model_parallel_size=2"],
    ids=["FSDP2", "megatron"],
)
def test_a_branch_and_an_evaluation_on_several_ranks(models, reward_server, tmp_path, layout):
    if "pipeline" in layout:
        pytest.importorskip("megatron.core")

    def launch(command, name, *overrides):
        ranks = [f"{role}.{setting}" for role in ("actor", "critic") for setting in layout.split()]
        settings = *runs.run_settings(models, tmp_path / name), *standing(reward_server), *ranks
        result = aligner(command, *settings, "actor.trainer.ppo={max_steps:3,save_interval:0}", *overrides)
        assert result.returncode == 0, result.stdout + result.stderr
        return tmp_path / name

    parent = launch("run", "parent")
    branch = launch("run", "branch", f"actor.exp_manager={{resume_from_checkpoint:{parent},resume_from_step:2}}")
    assert aligner("compare", parent, branch).stdout == "The runs are the same.\n"
    evaluation = launch("eval", "eval", f"actor.pretrained_checkpoint.restore_from_path={parent}")
    ours = runs.dump(evaluation / "actor", 0, "validation")
    theirs = runs.dump(parent / "actor", 3, "validation")
    assert [(row["tokens"], row["reward"]) for row in ours] == [(row["tokens"], row["reward"]) for row in theirs]
