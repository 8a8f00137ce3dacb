"""A real vLLM, behind `aligner serve-generator`, on models that are as small as it can run."""

import json
import os
import urllib.error
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import psutil

from tests.support import runs, tiny
from tests.support.processes import ALIGNER, Child, wait_until

PROGRAM = os.environ.get("VLLM")
STEPS = 4
ROLLOUTS = 12
TEMPERATURE = 0.7
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "max_position_embeddings": 512}
SHARED_PREFIX = "a bad deed. " * 12  # over 128 tokens, which is one block of the prefix cache on a CPU


def save_models(folder):
    """The policy's LM head has three rows that belong to no token."""
    return SimpleNamespace(
        policy=tiny.save_model(folder / "policy", vocab_size=len(tiny.PIECES) + 3, **SIZES),
        reward=tiny.save_model(folder / "reward", labels=1, seed=1, vocab_size=len(tiny.PIECES) + 3, **SIZES),
        prompts=tiny.write_prompts(folder / "prompts.jsonl", [SHARED_PREFIX + prompt for prompt in tiny.PROMPTS]),
    )


SETTINGS = (
    f"trainer.ppo={{advantage_estimator:grpo,max_epochs:999,max_steps:{STEPS},train_on_unfinished:true}}",
    "model.optim={lr:0.003,sched:{name:Constant,warmup_steps:0}}",
    f"model.ppo={{num_rollout_samples:{ROLLOUTS},num_rollouts_per_prompt:4,generation:{{engine:vllm}}}}",
    f"model.ppo.sampling_params.temperature={TEMPERATURE}",
    "model.global_batch_size=6",
)


def run_settings(models, run_dir, judge):
    """For `aligner run`, with rewards that are random."""
    return [
        f"run_dir={run_dir}",
        f"generator.command={PROGRAM}",
        "generator.trainer.threads=1",
        *(f"reward.{setting}" for setting in judge.settings(repeatable=False)),
        "reward.reward_function_timeout_seconds=900",
        *(f"actor.{setting}" for setting in (*runs.actor_settings(models), *SETTINGS)),
    ]


def assert_on_schedule(actor, steps_ahead, steps=STEPS):
    """Every rollout was trained on once, and the weights that the config names sampled it."""
    dumps = [runs.dump(actor, step) for step in range(1, steps + 1)]
    assert [row["id"] for dump in dumps for row in dump] == list(range(steps * ROLLOUTS))
    versions = [{row["policy_version"] for row in dump} for dump in dumps]
    assert versions == [{max(0, step - steps_ahead)} for step in range(steps)]
    assert 0 < largest_gap(actor) < 1e-3


def largest_gap(actor):
    """Over every token whose log-prob the trainer recomputed. The metrics have only the mean."""
    files = [(kind, int(path.stem[5:])) for kind in ("rollouts", "validation") for path in (actor / kind).glob("*")]
    rows = [row for kind, step in files for row in runs.dump(actor, step, kind) if row["sampler_logprobs"]]
    return max(abs(a - b) for row in rows for a, b in zip(row["logprobs"], row["sampler_logprobs"], strict=True))


def call(url, route, body=None, token=None, headers=None):
    """The reply's status and text."""
    headers = {"Content-Type": "application/json"} | (headers or {})
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(url + route, None if body is None else json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


class Generator(Child):
    def __init__(self, model, folder, *overrides, token=None):
        self.folder = folder
        self.token = token
        settings = [f"pretrained_checkpoint.restore_from_path={model}", f"exp_manager.explicit_log_dir={folder}"]
        command = [*ALIGNER, "serve-generator", f"command={PROGRAM}", "trainer.threads=1", *settings, *overrides]
        super().__init__(command, folder / "output.log", {"ALIGNER_TOKEN": token} if token else {})

    @property
    def urls(self):
        return json.loads((self.folder / "address.json").read_text())["urls"]

    @property
    def setting(self):
        return f"model.ppo.generation.urls={json.dumps(self.urls)}"

    def ready(self):
        def answers():
            assert self.process.poll() is None, self.output
            with suppress(OSError):
                return all(call(url, "/is_sleeping", token=self.token)[0] == 200 for url in self.urls)

        wait_until(answers, 600, "vLLM")
        return self

    def server(self, replica):
        """The process of `vllm serve`. Its children run the model."""
        flag = f"--port={self.urls[replica].rpartition(':')[2]}"
        for parent in psutil.Process(self.process.pid).children():
            if flag in parent.cmdline():
                return parent.children()[0]
        raise AssertionError(f"replica {replica} is not running")
