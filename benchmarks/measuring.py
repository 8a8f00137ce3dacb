"""Runs `aligner run` on a workload, and measures the time and memory of a command's processes."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp

import psutil
from workload import LEARNING_RATE, MODEL, Workload

from aligner import open_run

_DEADLINE_SECONDS = 3600
_MIN_FREE_BYTES = 2**29  # a command that leaves the machine less memory than this is killed
# aligner tunes malloc itself, so its peers get the same settings.
MALLOC_SETTINGS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**62),
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
GRPO_SETTINGS = [
    f"reward.reward_function={Path(__file__).with_name('workload.py')}:length_reward",
    "actor.trainer.ppo={advantage_estimator:grpo,initial_policy_kl_penalty:0}",
    "actor.model.ppo.reference.enabled=false",
]


class OutOfMemory(Exception):
    pass


@dataclass(frozen=True)
class Result:
    """Times and tokens are means per step, excluding the warm-up steps."""

    seconds: float
    gib: float  # peak memory
    phases: dict[str, float]  # seconds for each phase of a step
    lengths: list[list[int]]  # of each step's responses, in the order of their prompts

    def __str__(self) -> str:
        phases = "".join(f", {name} {seconds:.2f} s" for name, seconds in self.phases.items())
        return f"{self.seconds:.2f} s and {self.response_tokens:.0f} response tokens a step, {self.gib:.2f} GiB{phases}"

    @property
    def response_tokens(self) -> float:
        return fmean(map(sum, self.lengths))

    @property
    def tokens_per_second(self) -> float:
        return self.response_tokens / self.seconds


def silence_transformers() -> None:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")


def write_jsonl(path: Path, records: Iterable[object]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def prepare(folder: Path, workload: Workload, model: str = MODEL, steps: int = 1) -> None:
    """Write distinct prompts for that many steps, and for PPO a reward model with a random head."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    write_jsonl(folder / "prompts.jsonl", workload.records(tokenizer, steps))
    if not workload.reasoning and not (folder / "reward").exists():
        torch.manual_seed(0)
        reward = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=torch.float32)
        reward.save_pretrained(folder / "reward")
        tokenizer.save_pretrained(folder / "reward")


def peak_memory(command: Sequence[str], log: Path, environment: dict[str, str]) -> float:
    """Run the command, and return the peak GiB (PSS) of all its processes, sampled every two seconds."""
    peak = 0
    ticks = 0
    deadline = time.monotonic() + _DEADLINE_SECONDS
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment)
    while process.poll() is None:
        with suppress(psutil.Error):
            if ticks % 10 == 0:
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in processes))
        if time.monotonic() > deadline:
            process.kill()
        if psutil.virtual_memory().available < _MIN_FREE_BYTES:
            process.kill()
            process.wait(60)
            raise OutOfMemory
        time.sleep(0.2)
        ticks += 1
    if process.returncode:
        sys.exit(f"{command[:4]} failed:\n{log.read_text()[-3000:]}")
    return peak / 2**30


def run_command(folder: Path, run: Path, workload: Workload, steps: int, model: str = MODEL) -> list[str]:
    device = "device_ids:[0]" if workload.on_gpu else "accelerator:cpu"
    hardware = f"{{{device},precision:{'bf16' if workload.bf16 else 'auto'}}}"
    lengths = f"{{min_length:{workload.fewest_new_tokens},max_length:{workload.new_tokens}}}"
    scoring = [
        f"reward.rm_model_file={folder}/reward",
        f"critic.pretrained_checkpoint.restore_from_path={folder}/reward",
    ]
    settings = [
        f"run_dir={run}",
        *(GRPO_SETTINGS if workload.reasoning else scoring),
        f"actor.pretrained_checkpoint.restore_from_path={model}",
        f"actor.model.data.data_prefix.train={folder}/prompts.jsonl",
        f"actor.trainer.ppo={{max_epochs:1000,max_steps:{steps},val_check_interval:0,save_interval:0}}",
        "actor.trainer.ppo.train_on_unfinished=true",  # as TRL does
        f"actor.model.global_batch_size={workload.rollouts}",
        f"actor.model.ppo={{num_rollout_samples:{workload.rollouts},num_rollouts_per_prompt:{workload.samples_per_prompt}}}",
        f"actor.model.ppo.length_params={lengths}",
        *(f"{role}.model.optim.lr={LEARNING_RATE}" for role in ("actor", "critic")),
        *(f"{role}.trainer={hardware}" for role in ("actor", "critic", "reward")),
    ]
    return [sys.executable, "-m", "aligner", "run", *settings]


def time_aligner(
    folder: Path,
    workload: Workload,
    steps: int,
    overrides: Sequence[str] = (),
    warm_up: int = 1,
    model: str = MODEL,
    cool_down: int = 0,
) -> Result:
    """The first `warm_up` and the last `cool_down` steps are not timed."""
    run = Path(mkdtemp(dir=folder))
    command = [*run_command(folder, run, workload, steps, model), *overrides]
    gib = peak_memory(command, folder / "aligner.log", environment={})
    lines = (run / "actor/metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[warm_up : len(lines) - cool_down]]
    names = {name for row in rows for name in row if name.startswith("time/") and "per_second" not in name}
    phases = {name.removeprefix("time/"): fmean(row.get(name, 0) for row in rows) for name in sorted(names)}
    seconds = phases.pop("step")
    dumps = [open_run(run).rollouts(row["step"]).sort_by("row").to_pylist() for row in rows]
    lengths = [[len(rollout["logprobs"]) for rollout in dump] for dump in dumps]
    shutil.rmtree(run)
    return Result(seconds, gib, phases, lengths)
