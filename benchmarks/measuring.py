"""Runs `aligner run` on a workload, and measures a command's processes."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp

import psutil
from workload import LEARNING_RATE, MODEL, ROLLOUTS, Workload

_DEADLINE_SECONDS = 3600
_SPARE_BYTES = 2**29


class OutOfMemory(Exception):
    pass


@dataclass(frozen=True)
class Result:
    """Of the steps after the first, which is a warm-up."""

    seconds: float  # a step
    response_tokens: float  # a step
    gib: float
    phases: dict[str, float]

    def __str__(self) -> str:
        phases = "".join(f", {name} {seconds:.2f} s" for name, seconds in self.phases.items())
        return f"{self.seconds:.2f} s and {self.response_tokens:.0f} response tokens a step, {self.gib:.2f} GiB{phases}"

    @property
    def rate(self) -> float:
        return self.response_tokens / self.seconds


def quiet() -> None:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")


def prepare(folder: Path, workload: Workload, model: str = MODEL, steps: int = 1) -> None:
    """Writes distinct prompts for `steps`, and a reward model with a random head."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    (folder / "prompts.jsonl").write_text(
        "".join(json.dumps(record) + "\n" for record in workload.records(tokenizer, steps))
    )
    if not (folder / "reward").exists():
        torch.manual_seed(0)
        reward = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=torch.float32)
        for part in (reward, tokenizer):
            part.save_pretrained(folder / "reward")


def peak_memory(command: Sequence[str], log: Path, environment: dict[str, str]) -> float:
    """Runs the command, and returns the peak GiB (PSS) of all its processes, sampled every two seconds."""
    peak, deadline, ticks = 0, time.monotonic() + _DEADLINE_SECONDS, 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment)
    while process.poll() is None:
        with suppress(psutil.Error):
            if ticks % 10 == 0:
                peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        if time.monotonic() > deadline:
            process.kill()
        if psutil.virtual_memory().available < _SPARE_BYTES:
            process.kill()
            process.wait(60)
            raise OutOfMemory
        time.sleep(0.2)
        ticks += 1
    if process.returncode:
        sys.exit(f"{command[:4]} failed:\n{log.read_text()[-3000:]}")
    return peak / 2**30


def run_command(folder: Path, run: Path, workload: Workload, steps: int, model: str = MODEL) -> list[str]:
    # TRL computes on every position, ended or not, so outside chat no response may end early.
    shortest = 1 if workload.chat else workload.new_tokens
    settings = [
        f"run_dir={run}",
        f"reward.rm_model_file={folder}/reward",
        f"critic.pretrained_checkpoint.restore_from_path={folder}/reward",
        f"actor.pretrained_checkpoint.restore_from_path={model}",
        f"actor.model.data.data_prefix.train={folder}/prompts.jsonl",
        f"actor.trainer.ppo={{max_epochs:1000,max_steps:{steps},val_check_interval:0,save_interval:0}}",
        "actor.trainer.ppo.train_on_unfinished=true",  # as TRL does
        f"actor.model.global_batch_size={ROLLOUTS}",
        f"actor.model.ppo={{num_rollout_samples:{ROLLOUTS},num_rollouts_per_prompt:{workload.samples}}}",
        f"actor.model.ppo.length_params={{min_length:{shortest},max_length:{workload.new_tokens}}}",
        *(f"{role}.model.optim.lr={LEARNING_RATE}" for role in ("actor", "critic")),
        *(f"{role}.trainer.accelerator=cpu" for role in ("actor", "critic", "reward")),
    ]
    return [sys.executable, "-m", "aligner", "run", *settings]


def time_aligner(
    folder: Path, workload: Workload, steps: int, *overrides: str, warm_up: int = 1, model: str = MODEL
) -> Result:
    run = Path(mkdtemp(dir=folder))
    gib = peak_memory([*run_command(folder, run, workload, steps, model), *overrides], folder / "aligner.log", {})
    rows = [json.loads(line) for line in (run / "actor/metrics.jsonl").read_text().splitlines()][warm_up:]
    names = sorted({name for row in rows for name in row if name.startswith("time/") and "per_second" not in name})
    phases = {name[5:]: fmean(row.get(name, 0) for row in rows) for name in names}
    return Result(phases.pop("step"), fmean(row["rollout/response_tokens"] for row in rows), gib, phases)
