"""Real PPO steps on SmolLM2-135M-Instruct under several layouts: each actor rank's peak memory, and the export."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import workload

LAYOUTS = {
    "one rank": ["model.backend=megatron"],
    "PP2": ["trainer.devices=2", "model.pipeline_model_parallel_size=2"],
    "TP3": ["trainer.devices=3", "model.tensor_model_parallel_size=3"],
}
QUESTIONS = ["Name a river.", "What is tea made from?", "Why is the sky blue?", "Give me a word for fast."]


def word_count(prompts: Sequence[str], responses: Sequence[str], rows: Sequence[object]) -> list[float]:
    return [len(response.split()) for response in responses]


def peaks(folder: Path, layout: list[str]) -> list[float]:
    """Each rank's peak resident GiB, as the kernel recorded it."""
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
    run = psutil.Popen([sys.executable, "-m", "aligner", "run", *settings], stdout=subprocess.DEVNULL)
    highest, deadline = {}, time.monotonic() + 1800
    while run.poll() is None and time.monotonic() < deadline:
        with suppress(psutil.Error, OSError, IndexError):
            for rank in (process for process in run.children(recursive=True) if "train-actor" in process.cmdline()):
                highest[rank.pid] = int(Path(f"/proc/{rank.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        time.sleep(0.25)
    if run.poll() != 0:
        run.kill()
        sys.exit("The run failed.")
    return [round(kib / 2**20, 2) for kib in highest.values()]


def main() -> None:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    import torch
    from transformers import AutoModelForCausalLM

    def largest_gap(a: dict[str, torch.Tensor], b: dict[str, torch.Tensor]) -> str:
        return f"{max(float((a[name] - b[name]).abs().max()) for name in a):.1e}"

    first, exports = AutoModelForCausalLM.from_pretrained(workload.MODEL, dtype=torch.float32).state_dict(), []
    with tempfile.TemporaryDirectory() as scratch:
        records = ({"messages": [{"role": "user", "content": question}]} for question in QUESTIONS)
        Path(scratch, "prompts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        for name, layout in LAYOUTS.items():
            memory = peaks(folder := Path(scratch, name.replace(" ", "-")), layout)
            exports.append(AutoModelForCausalLM.from_pretrained(folder / "actor/model").state_dict())
            moved, apart = largest_gap(exports[-1], first), largest_gap(exports[-1], exports[0])
            print(f"{name}: {memory} GiB; weights moved by {moved}, and are within {apart} of one rank's", flush=True)


if __name__ == "__main__":
    main()
