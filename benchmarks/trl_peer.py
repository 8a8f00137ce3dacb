"""What trl_ppo.py and trl_grpo.py share. They run in TRL's environments, and write their steps to trl.json."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from transformers import TrainerCallback, TrainerControl
from workload import GPU_WORKLOADS, WORKLOADS, PromptRecord, Workload


@dataclass(frozen=True)
class PeerRun:
    folder: Path  # holds prompts.jsonl, and for PPO reward/
    model: str
    work: Workload
    steps: int
    micro_batch: int
    seed: int

    def records(self) -> list[PromptRecord]:
        return [json.loads(line) for line in (self.folder / "prompts.jsonl").read_text().splitlines()]


class StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_step_end(self, args: object, state: object, control: TrainerControl, **_: object) -> None:
        self.times.append(time.perf_counter())
        control.should_save = False


def main(train: Callable[[PeerRun, StepClock], list[list[int]]]) -> None:
    """`train` returns the lengths of each step's responses."""
    workloads = WORKLOADS | GPU_WORKLOADS
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("--model", required=True)
    for flag in ("--steps", "--micro-batch", "--seed"):
        parser.add_argument(flag, type=int, required=True)
    arguments = vars(parser.parse_args())
    run = PeerRun(work=workloads[arguments.pop("workload")], **arguments)
    clock = StepClock()
    lengths = train(run, clock)
    seconds = [end - start for start, end in pairwise(clock.times)]
    assert len(lengths) == len(seconds) and all(len(step) == run.work.rollouts for step in lengths)
    (run.folder / "trl.json").write_text(json.dumps({"seconds": seconds, "lengths": lengths}))
