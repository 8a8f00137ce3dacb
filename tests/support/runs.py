"""Small runs, and what they leave behind."""

import json
import shutil
import signal
from unittest import mock

import pyarrow.parquet as pq
from safetensors.torch import load_file

from aligner.actor.main import main as train_actor
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.context import RoleContext
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.pause import PauseRequest
from tests.support.backends import CPU

BUFFERED = ["model.ppo.buffer.generate_samples=17", "trainer.ppo.num_inner_epochs=2"]


def actor_settings(models):
    """Six steps of ragged responses, with sizes that do not divide."""
    return [
        f"pretrained_checkpoint.restore_from_path={models.policy}",
        f"model.data.data_prefix={{train:[{models.prompts}],validation:[{models.prompts}]}}",
        "trainer.threads=1",
        "trainer.ppo.max_epochs=10",
        "trainer.ppo.max_steps=6",
        "trainer.ppo.val_check_interval=3",
        "trainer.ppo.save_interval=2",
        "model.global_batch_size=4",
        "model.optim.lr=0.01",
        "model.optim.sched.warmup_steps=1",
        "model.ppo.num_rollout_samples=7",
        "model.ppo.num_val_samples=3",
        "model.ppo.length_params.max_length=16",
    ]


def critic_settings(models):
    return [
        f"pretrained_checkpoint.restore_from_path={models.reward}",
        "model.global_batch_size=4",
        "model.optim.lr=0.01",
        "model.optim.sched.warmup_steps=1",
        "trainer.ppo.max_steps=null",
    ]


def run_settings(models, run_dir):
    return [
        f"run_dir={run_dir}",
        f"reward.rm_model_file={models.reward}",
        "reward.trainer.threads=1",
        "critic.trainer.threads=1",
        *(f"critic.{setting}" for setting in critic_settings(models)),
        *(f"actor.{setting}" for setting in actor_settings(models) + BUFFERED),
    ]


def addresses(folder, reward, critic):
    servers = {"reward_model": reward, "critic": critic}
    ports = [f"remote_critic_rm.{name}.port={server.port}" for name, server in servers.items() if server]
    return [f"exp_manager.explicit_log_dir={folder}", *ports]


def train(models, folder, reward, critic, *overrides, on_step=lambda row, pause: None):
    """The actor in this process, which saves the seconds that a new one spends on imports. Returns its metrics."""
    config = load_config(ActorConfig, [*actor_settings(models), *addresses(folder, reward, critic), *overrides])
    pause = PauseRequest()
    with mock.patch.object(signal, "signal"):  # pytest keeps its own Ctrl-C
        train_actor(config, RoleContext(Ranks(World(CPU)), pause, on_step=lambda row, _: on_step(row, pause)))
    return metrics(folder)


class Killed(BaseException):
    """Ends an actor in this process as SIGKILL would, with nothing saved."""


def kill_after(step):
    def on_step(row, pause):
        if row["step"] == step:
            raise Killed

    return on_step


def keep_policies(folder, policies):
    """An `on_step` that copies the weights after each step to `policies`/STEP. The run must save at every step."""

    def on_step(row, pause):
        for checkpoint in (folder / "checkpoints").glob("step_*"):
            if not (copy := policies / str(int(checkpoint.name[5:]))).exists():
                shutil.copytree(checkpoint / "model", copy)

    return on_step


def pause_after(step):
    return lambda row, pause: pause.request("the test") if row["step"] == step else None


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def dump(folder, step, kind="rollouts"):
    return pq.read_table(folder / kind / f"step_{step:06d}.parquet").to_pylist()


def weights(folder):
    return weights_of(folder / "model")


def weights_of(model):
    return load_file(model / "model.safetensors")


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log" and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def assert_same_run(a, b):
    """Metrics (times aside), dumps, weights and the last optimizer states are equal to the bit."""

    def timeless(run):
        return [{k: v for k, v in row.items() if not k.startswith("time/")} for row in metrics(run / "actor")]

    def files(run):
        last = f"*/checkpoints/step_{timeless(run)[-1]['step']:06d}/**/*.safetensors"
        patterns = ("actor/rollouts/*", "actor/validation/*", "*/model/*.safetensors", last)
        return {str(path.relative_to(run)): path.read_bytes() for pattern in patterns for path in run.glob(pattern)}

    assert timeless(a) == timeless(b)
    ours = files(a)
    theirs = files(b)
    assert sorted(ours) == sorted(theirs) and "critic/model/model.safetensors" in ours
    assert [name for name in ours if ours[name] != theirs[name]] == []
