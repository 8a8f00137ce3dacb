"""Runs the standard workload with aligner and with TRL, one after the other on every core, and prints the ratio."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import psutil
import workload

# aligner tunes malloc itself, so TRL gets the same help.
_TRL_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "TRL_EXPERIMENTAL_SILENCE": "1"}
_DEADLINE_SECONDS = 3600


def prepare(folder: Path) -> None:
    """Writes the prompts, and a reward model with a random head."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    reward = AutoModelForSequenceClassification.from_pretrained(workload.MODEL, num_labels=1, dtype=torch.float32)
    for part in (reward, tokenizer):
        part.save_pretrained(folder / "reward")
    ids = tokenizer(" ".join([workload.TEXT] * 2)).input_ids
    texts = [tokenizer.decode(ids[5 * i : 5 * i + length]) for i, length in enumerate(workload.PROMPT_LENGTHS)]
    assert [len(row) for row in tokenizer(texts).input_ids] == workload.PROMPT_LENGTHS
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def measure(command: list[str], log: Path, environment: dict[str, str]) -> float:
    """Runs the command, and returns the peak GiB (PSS) of all its processes, sampled every two seconds."""
    peak, deadline = 0, time.monotonic() + _DEADLINE_SECONDS
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_full_info().pss for p in [process, *process.children(recursive=True)]))
        if time.monotonic() > deadline:
            process.kill()
        time.sleep(2)
    if process.returncode:
        sys.exit(f"{command[:4]} failed:\n{log.read_text()[-3000:]}")
    return peak / 2**30


def time_aligner(folder: Path, steps: int) -> tuple[float, float]:
    settings = [
        f"run_dir={folder}/run",
        f"reward.rm_model_file={folder}/reward",
        f"critic.pretrained_checkpoint.restore_from_path={folder}/reward",
        f"actor.pretrained_checkpoint.restore_from_path={workload.MODEL}",
        f"actor.model.data.data_prefix.train={folder}/prompts.jsonl",
        f"actor.trainer.ppo={{max_epochs:{steps},val_check_interval:0,save_interval:0,train_on_unfinished:true}}",
        f"actor.model.global_batch_size={workload.ROLLOUTS}",
        f"actor.model.ppo.num_rollout_samples={workload.ROLLOUTS}",
        # TRL computes on every position, ended or not, so no response may end early here.
        f"actor.model.ppo.length_params={{min_length:{workload.NEW_TOKENS},max_length:{workload.NEW_TOKENS}}}",
        *(f"{role}.model.optim.lr={workload.LEARNING_RATE}" for role in ("actor", "critic")),
        *(f"{role}.trainer.accelerator=cpu" for role in ("actor", "critic", "reward")),
    ]
    memory = measure([sys.executable, "-m", "aligner", "run", *settings], folder / "aligner.log", {})
    rows = [json.loads(line) for line in (folder / "run/actor/metrics.jsonl").read_text().splitlines()][1:]
    phases = {name[5:]: round(fmean(row[name] for row in rows), 2) for name in rows[0] if name.startswith("time/")}
    print(f"aligner: {phases['step']:.1f} s a step, {memory:.1f} GiB; seconds by phase: {phases}", flush=True)
    return phases["step"], memory


def time_trl(python: str, folder: Path, steps: int, micro_batch: int) -> float:
    command = [python, str(Path(__file__).with_name("trl_peer.py")), str(folder)]
    environment = _TRL_ENVIRONMENT | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    memory = measure([*command, f"--steps={steps}", f"--micro-batch={micro_batch}"], folder / "trl.log", environment)
    seconds = fmean(json.loads((folder / "trl.json").read_text())[1:])
    print(f"TRL, micro-batch {micro_batch}: {seconds:.1f} s a step, {memory:.1f} GiB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the interpreter of an environment with TRL")
    parser.add_argument("--steps", type=int, default=3, help="the first is a warm-up, and is not counted")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", default=[4, 8, 16])
    arguments = parser.parse_args()
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as scratch:
        prepare(folder := Path(scratch))
        ours, _ = time_aligner(folder, arguments.steps)
        best = min(
            time_trl(arguments.trl_python, folder, arguments.steps, size) for size in arguments.trl_micro_batches
        )
    print(f"aligner makes {best / ours:.2f} times the steps per second of TRL at its best setting")


if __name__ == "__main__":
    main()
