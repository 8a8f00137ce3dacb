"""A branch starts from another run's step, whether or not that has a checkpoint."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch

from aligner.cli import main
from aligner.errors import Paused, UserError
from aligner.storage.run_record import read_run_record
from tests.support import runs
from tests.support.episodes import factory
from tests.support.processes import ROOT, Server

GRPO = "trainer.ppo.advantage_estimator=grpo", "model.ppo={num_rollout_samples:8,num_rollouts_per_prompt:2}"
NO_CHECKPOINTS = "trainer.ppo.save_interval=0"
OWN_LOSS = "def loss(x):\n    return -x.advantages * (x.logprobs - x.old_logprobs).exp() * {}\n"


def at(parent, step):
    return f"exp_manager.resume_from_checkpoint={parent}", f"exp_manager.resume_from_step={step}"


def timeless(folder):
    return [{name: value for name, value in row.items() if "time/" not in name} for row in runs.metrics(folder)]


def assert_same_end(parent, branch):
    assert timeless(branch) == timeless(parent)
    assert (branch / "model/model.safetensors").read_bytes() == (parent / "model/model.safetensors").read_bytes()
    assert main(["compare", str(parent), str(branch)]) == 0


@pytest.fixture
def train(models, reward_server, tmp_path):
    def train(name, *overrides, **options):
        runs.train(models, tmp_path / name, reward_server, None, *GRPO, *overrides, **options)
        return tmp_path / name

    return train


@pytest.fixture(scope="module")
def parent(models, reward_server, tmp_path_factory):
    """It has checkpoints of steps 4 and 6, and rollouts that wait after each odd step."""
    folder = tmp_path_factory.mktemp("parent")
    runs.train(models, folder, reward_server, None, *GRPO, "model.ppo.buffer.generate_samples=16")
    return folder


@pytest.fixture
def branch(train, parent):
    def branch(name, step, *overrides, **options):
        return train(name, "model.ppo.buffer.generate_samples=16", *at(parent, step), *overrides, **options)

    return branch


@pytest.mark.parametrize(
    "step", [3, 5, pytest.param(4, marks=pytest.mark.full)], ids=["from the first weights", "from step 4", "copied"]
)
def test_with_a_critic_it_ends_as_its_parent_did(
    models, reward_server, unbroken, start_critic, tmp_path, generations, caplog, step
):
    before = runs.snapshot(unbroken)
    critic = start_critic(*at(unbroken, step)).ready()
    runs.train(models, tmp_path / "actor", reward_server, critic, *runs.BUFFERED, *at(unbroken, step))
    assert_same_end(unbroken / "actor", tmp_path / "actor")
    torch.testing.assert_close(runs.weights(tmp_path / "critic"), runs.weights(unbroken / "critic"), atol=0, rtol=0)
    assert runs.snapshot(unbroken) == before
    rows = runs.metrics(unbroken / "actor")[step + 1 :]
    assert [size for size in generations if size != 3] == [n for row in rows if (n := row["buffer/generated"])]
    assert "not the parent's" not in caplog.text + critic.output
    named = read_run_record(tmp_path / "actor").parent
    assert (named.run, named.folder, named.step) == (
        read_run_record(unbroken / "actor").run,
        str(unbroken / "actor"),
        step,
    )


VARIANTS = {
    "ahead": ["model.ppo.buffer={steps_ahead:2,generate_samples:12}"],
    "dropping and ahead": [
        "model.ppo.buffer.steps_ahead=1",
        "trainer.ppo={dynamic_sampling:true}",
        "model.ppo.length_params.max_length=1",
    ],
    "adaptive KL": ["trainer.ppo={kl_target:0.01,kl_horizon:8,num_inner_epochs:2}"],
    "LoRA": ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.adapter_dim=2"],
    "episodes": [factory("Letters"), "environment.workers=1", "model.ppo.length_params.max_length=5"],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_run_is_rebuilt_to_the_bit(train, variant):
    settings = NO_CHECKPOINTS, "trainer.ppo.train_on_unfinished=true", *VARIANTS[variant]
    if "dropping" in variant:
        settings += ("model.ppo.sampling_params.top_k=2",)
    parent = train("parent", *settings)
    assert_same_end(parent, train("branch", *settings, *at(parent, 2)))
    assert "dropping" not in variant or any(row.get("rollout/dropped_share") for row in runs.metrics(parent)[:3])


def test_the_rebuild_has_the_parents_settings_and_later_steps_the_branchs(train, caplog):
    changes = "model.optim={lr:0.03,weight_decay:0.5,betas:[0.5,0.6]}", "model.global_batch_size=8"
    with pytest.raises(Paused):
        train("resumed", on_step=runs.pause_after(3))
    resumed = train("resumed", *changes, "exp_manager.accept_changes=true")
    with caplog.at_level(logging.INFO, "aligner"):
        branch = train("branch", *changes, *at(train("parent", NO_CHECKPOINTS), 3))
    assert_same_end(resumed, branch)
    assert timeless(branch)[4] != timeless(branch.with_name("parent"))[4]
    assert "model.optim.lr from 0.01 to 0.03" in caplog.text


def test_a_checkpoint_is_copied_and_the_branch_then_needs_no_parent(train, parent, tmp_path):
    moved = shutil.copytree(parent, tmp_path / "moved")
    settings = (
        "model.ppo.buffer.generate_samples=16",
        f"exp_manager.resume_from_checkpoint={moved}/checkpoints/step_000004",
    )
    shutil.rmtree(moved / "rollouts")
    with pytest.raises(runs.Killed):
        train("branch", *settings, on_step=runs.kill_after(5))
    shutil.rmtree(moved)
    assert_same_end(parent, train("branch", *settings))


def test_a_branch_that_lost_its_checkpoints_rebuilds_them_and_keeps_its_steps(branch, parent, tmp_path, generations):
    with pytest.raises(runs.Killed):
        branch("branch", 3, on_step=runs.kill_after(5))
    shutil.rmtree(tmp_path / "branch/checkpoints")
    generations.clear()
    assert_same_end(parent, branch("branch", 3))
    assert generations == [3]  # the last validation


def test_settings_may_change_until_the_branch_takes_a_step(branch):
    branch("branch", 3, "trainer.ppo.max_steps=3")
    folder = branch("branch", 3, "model.optim.lr=0.02")
    assert [(change.step, change.before) for change in read_run_record(folder).changes] == [
        (3, {"model.optim.lr": 0.01})
    ]
    with pytest.raises(UserError, match="model.optim.lr=0.02.*accept_changes"):
        branch("branch", 3, "model.optim.lr=0.03")
    with pytest.raises(UserError, match="holds a branch from step 3"):
        branch("branch", 2, "model.optim.lr=0.02")


def test_a_shorter_branch_is_told_that_its_learning_rates_differ(branch, caplog):
    branch("branch", 3, "trainer.ppo.max_steps=4")
    assert "schedule spans 32 rollouts, and its parent's spanned 48 at step 3" in caplog.text


def test_another_seed_takes_none_of_the_waiting_rollouts(branch, train):
    rows = runs.dump(branch("branch", 3, "model.seed=7"), 4)
    assert {row["policy_version"] for row in rows} == {3}
    same_seed = runs.dump(train("from the start", "model.seed=7", "trainer.ppo.max_steps=4"), 4)
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in same_seed]


def test_the_parents_validations_are_left_out_if_the_branch_validates_otherwise(branch):
    folder = branch("branch", 3, "model.ppo.num_val_samples=2")
    assert [row["step"] for row in runs.metrics(folder) if "val/reward" in row] == [3, 6]
    assert len(runs.dump(folder, 3, "validation")) == 2 and not (folder / "validation/step_000000.parquet").exists()


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (7, [], "has taken only 6 steps"),
        (3, ["trainer.ppo.max_steps=2"], "max_steps=2 is before step 3"),
        (3, ["model.ppo.num_rollouts_per_prompt=4"], "num_rollouts_per_prompt=4: the parent has 2"),
        (3, ["model.data.data_prefix.validation=null"], "cannot change the prompts.* holds prompts out"),
        (3, ["trainer.ppo.advantage_estimator=gae"], "needs the parent's critic"),
        (3, ["trainer.precision=bf16"], "must be rebuilt with trainer.precision=auto"),
        (3, ["exp_manager.resume_from_checkpoint=nowhere"], "nowhere holds no run"),
    ],
)
def test_what_a_branch_cannot_do_is_refused_before_anything_is_written(branch, tmp_path, step, overrides, message):
    with pytest.raises(UserError, match=message):
        branch("branch", step, *overrides)
    assert not (tmp_path / "branch").exists()


def test_another_first_model_is_refused_and_leaves_no_checkpoint(branch, parent, tmp_path):
    with pytest.raises(UserError, match="cannot change the reference model or initial weights"):
        branch("branch", 3, f"pretrained_checkpoint.restore_from_path={parent}")
    assert_same_end(parent, branch("branch", 3))


def test_the_parent_cannot_be_its_own_branch(models, reward_server, parent):
    before = runs.snapshot(parent)
    with pytest.raises(UserError, match="holds a run already"):
        runs.train(models, parent, reward_server, None, *GRPO, *at(parent, 3))
    assert runs.snapshot(parent) == before


def test_pruned_dumps_are_named(train):
    parent = train("parent", "exp_manager.keep_dumps=1")
    with pytest.raises(UserError, match=r"dump of step 1 was pruned \(exp_manager.keep_dumps\).*are: 4, 6"):
        train("branch", *at(parent, 3))


def test_a_change_on_the_way_is_named_and_one_after_the_step_is_undone(train):
    unchanged = train("unchanged")
    with pytest.raises(Paused):
        train("parent", on_step=runs.pause_after(2))
    parent = train("parent", "model.ppo.ratio_eps=0.01", "exp_manager.accept_changes=true")
    with pytest.raises(UserError, match="model.ppo.ratio_eps.* changed after step 2"):
        train("branch", *at(parent, 3))
    assert_same_end(unchanged, train("branch", *at(parent, 1)))


@pytest.mark.parametrize("schedule", ["CosineAnnealing", "Constant"])
def test_an_extension_on_the_way_is_refused_if_it_changed_the_learning_rates(train, schedule):
    train("parent", f"model.optim.sched.name={schedule}", "trainer.ppo.max_steps=2")
    parent = train("parent", f"model.optim.sched.name={schedule}")
    if schedule == "Constant":
        assert_same_end(parent, train("branch", "model.optim.sched.name=Constant", *at(parent, 3)))
        return
    with pytest.raises(UserError, match="learning-rate schedule changed after step 2"):
        train("branch", *at(parent, 3))


def test_a_users_loss_is_known_by_its_code(train, tmp_path):
    (tmp_path / "own.py").write_text(OWN_LOSS.format(2))
    loss = f"model.ppo.policy_loss={tmp_path}/own.py:loss"
    parent = train("parent", loss, NO_CHECKPOINTS)
    assert_same_end(parent, train("same", loss, *at(parent, 3)))
    assert timeless(train("built in", *at(parent, 3)))[:4] == timeless(parent)[:4]
    (tmp_path / "own.py").write_text(OWN_LOSS.format(3))
    with pytest.raises(UserError, match="own.py:loss, whose code has changed"):
        train("edited", loss, *at(parent, 3))


def test_a_run_of_format_1_is_rebuilt_and_a_change_that_it_did_not_record_is_noticed(tmp_path):
    fixture = ROOT / "tests/fixtures/format_1"
    parent = shutil.copytree(fixture / "run", tmp_path / "parent")
    for role in ("actor", "critic"):
        shutil.rmtree(parent / role / "checkpoints")
    models = SimpleNamespace(policy=fixture / "policy", reward=fixture / "reward", prompts=fixture / "prompts.jsonl")
    settings = *runs.BUFFERED, "model.optim.eps=1e-4", "trainer.ppo.max_steps=3", *at(parent, 2)
    with (
        Server("reward", tmp_path / "reward", f"rm_model_file={models.reward}") as reward,
        Server(
            "critic", tmp_path / "critic", *runs.critic_settings(models), "model.optim.eps=1e-4", *at(parent, 2)
        ) as critic,
    ):
        runs.train(models, tmp_path / "actor", reward.ready(), critic.ready(), *settings)
        for role in ("actor", "critic"):  # other processors round differently
            rebuilt = runs.weights_of(tmp_path / role / "checkpoints/step_000002/model")
            stored = runs.weights_of(fixture / "run" / role / "checkpoints/step_000002/model")
            torch.testing.assert_close(rebuilt, stored, atol=1e-4, rtol=0)

        record = json.loads((parent / "actor/run.json").read_text())
        record["settings"]["model.ppo.entropy_bonus"] = 5.0
        (parent / "actor/run.json").write_text(json.dumps(record))
        with pytest.raises(UserError, match="in step 1, actor/grad_norm is .* changed on the way"):
            runs.train(models, tmp_path / "other", reward, critic, *settings)
