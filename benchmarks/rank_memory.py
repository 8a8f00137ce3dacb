"""Measures each actor rank's peak memory on SmolLM2-135M-Instruct under several layouts, and compares the exports."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import workload
from measuring import silence_transformers, write_jsonl

if TYPE_CHECKING:  # the reward function's process imports this file for word_count, and needs no torch
    from torch import Tensor

LAYOUTS = {
    "one rank": ["model.backend=megatron"],
    "PP2": ["trainer.devices=2", "model.pipeline_model_parallel_size=2"],
    "TP3": ["trainer.devices=3", "model.tensor_model_parallel_size=3"],
}
QUESTIONS = ["Name a river.", "What is tea made from?", "Why is the sky blue?", "Give me a word for fast."]


def word_count(prompts: Sequence[str], responses: Sequence[str], rows: Sequence[object]) -> list[float]:
    return [len(response.split()) for response in responses]


def peak_resident_kib(pid: int) -> int:
    """The high-water mark that the kernel has recorded for the process."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0])


def peak_gib_per_rank(folder: Path, layout: list[str]) -> list[float]:
    """Run two PPO steps, and return the peak resident memory of each of the actor's ranks."""
    settings = [
        f"run_dir={folder}",
        f"reward.reward_function={__file__}:word_count",
        *(f"{role}.pretrained_checkpoint.restore_from_path={workload.MODEL}" for role in ("actor", "critic")),
        *(f"{role}.trainer.accelerator=cpu" for role in ("actor", "critic")),
        f"actor.model.data.data_prefix.train={folder.parent}/prompts.jsonl",
        "actor.trainer.ppo={max_epochs:2,val_check_interval:0,save_interval:0,train_on_unfinished:true}",
        "actor.model={optim:{lr:1e-5},ppo:{num_rollout_samples:4,length_params:{max_length:8}}}",
        *(f"actor.{setting}" for setting in layout),
    ]
    return peak_gib_of_actor_ranks([sys.executable, "-m", "aligner", "run", *settings])


def peak_gib_of_actor_ranks(command: list[str]) -> list[float]:
    run = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak_kib = {}
    deadline = time.monotonic() + 1800
    while run.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error, OSError, IndexError):
            for process in run.children(recursive=True):
                if "train-actor" in process.cmdline():
                    peak_kib[process.pid] = peak_resident_kib(process.pid)
        time.sleep(0.25)
    if run.poll() != 0:
        run.kill()
        sys.exit("The run failed.")
    return [round(kib / 2**20, 2) for kib in peak_kib.values()]


def largest_difference(a: dict[str, "Tensor"], b: dict[str, "Tensor"]) -> float:
    return max(float((a[name] - b[name]).abs().max()) for name in a)


def main() -> None:
    silence_transformers()
    import torch
    from transformers import AutoModelForCausalLM

    initial = AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32).state_dict()
    exports = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_jsonl(Path(scratch, "prompts.jsonl"), [workload.user_message(question) for question in QUESTIONS])
        for name, layout in LAYOUTS.items():
            folder = Path(scratch, name.replace(" ", "-"))
            memory = peak_gib_per_rank(folder, layout)
            exports[name] = AutoModelForCausalLM.from_pretrained(folder / "actor/model").state_dict()
            moved = largest_difference(exports[name], initial)
            apart = largest_difference(exports[name], exports["one rank"])
            print(
                f"{name}: {memory} GiB; weights moved by {moved:.1e}, and are within {apart:.1e} of one rank's",
                flush=True,
            )


if __name__ == "__main__":
    main()
