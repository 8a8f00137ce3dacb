"""Trains the `sentiment` and `math` tasks with each engine, with and without running ahead, and prints a table.

python benchmarks/engine_learning.py VLLM FOLDER [TASK ...]

Runs that FOLDER already holds are not repeated.
"""

import argparse
import json
import math
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

TASKS = ["sentiment", "math"]
ENGINES = ["builtin", "vllm"]


def train(run: Path, task: str, *overrides: str) -> Path:
    if not (run / "actor/model").exists():
        command = ["run", "--config-name", task, f"run_dir='{run}'", *overrides]
        with (run.parent / f"{run.name}.log").open("w") as log:
            subprocess.run([sys.executable, "-m", "aligner", *command], stdout=log, stderr=log, check=True)
    return run / "actor"


def score(task: str, dump: Path) -> float:
    """P(positive), or the share of problems solved."""
    rewards = pq.read_table(dump)["reward"].to_pylist()
    return fmean(1 / (1 + math.exp(-2 * reward)) if task == "sentiment" else reward for reward in rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm")
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--steps-ahead", type=int, nargs="+", default=[0, 1])
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print("| Task | Engine | `steps_ahead` | Before | After | KL per response | Largest sampler's gap |")
    for task in arguments.tasks:
        for engine, steps_ahead in product(ENGINES, arguments.steps_ahead):
            actor = train(
                folder / f"{task}-{engine}-{steps_ahead}-{arguments.seed}",
                task,
                f"generator.command='{arguments.vllm}'",
                f"actor.model.seed={arguments.seed}",
                f"actor.model.ppo.generation.engine={engine}",
                f"actor.model.ppo.buffer.steps_ahead={steps_ahead}",
            )
            dumps = sorted((actor / "validation").glob("step_*.parquet"))
            rows = [json.loads(line) for line in (actor / "metrics.jsonl").read_text().splitlines()]
            gaps = [value for row in rows for name, value in row.items() if name.endswith("sampler_gap")]
            figures = [score(task, dumps[0]), score(task, dumps[-1]), rows[-1]["val/kl"]]
            cells = [task, engine, steps_ahead, *(f"{figure:.2f}" for figure in figures), f"{max(gaps or [0]):.0e}"]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
