"""Runs each workload with aligner and with TRL, one after the other on every core, and prints the ratios."""

import argparse
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from measuring import OutOfMemory, Result, peak_memory, prepare, silence_transformers, time_aligner
from workload import MODEL, ROLLOUTS, WORKLOADS

# aligner tunes malloc itself, so TRL gets the same settings.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62), "MALLOC_ARENA_MAX": "1"}
_TRL_MICRO_BATCHES = {"standard": [4, 8, 16], "grouped": [4, 8], "chat": [2, 4]}
_STEPS = {"standard": 3, "grouped": 3, "chat": 2}  # the first is a warm-up; a chat step takes TRL minutes
_STEPS_AHEAD = 4


def time_trl(
    python: str, folder: Path, name: str, steps: int, micro_batch: int, malloc: dict[str, str], model: str = MODEL
) -> Result:
    command = [python, str(Path(__file__).with_name("trl_peer.py")), str(folder), name]
    command += [f"--steps={steps}", f"--micro-batch={micro_batch}", f"--model={model}"]
    environment = malloc | {"TRL_EXPERIMENTAL_SILENCE": "1", "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    gib = peak_memory(command, folder / "trl.log", environment)
    measured = json.loads((folder / "trl.json").read_text())
    seconds = fmean(measured["seconds"][1:])
    response_tokens = fmean(measured["response_tokens"][1:])
    return Result(seconds, response_tokens, gib, phases={})


def compare(folder: Path, name: str, ours: Result, arguments: argparse.Namespace) -> None:
    steps = arguments.steps or _STEPS[name]
    theirs = {}
    for size in arguments.trl_micro_batches or _TRL_MICRO_BATCHES[name]:
        with suppress(OutOfMemory):
            theirs[size] = time_trl(arguments.trl_python, folder, name, steps, size, _MALLOC)
        print(f"{name}, TRL at micro-batch {size}: {theirs.get(size, 'out of memory')}", flush=True)
    ratio = ours.tokens_per_second / max(result.tokens_per_second for result in theirs.values())
    print(f"{name}: {ratio:.2f} times the response tokens per second of TRL at its best setting")
    if ROLLOUTS in theirs:  # the malloc settings cost memory, so compare with TRL's lower peak, with or without them
        untuned = time_trl(arguments.trl_python, folder, name, steps=2, micro_batch=ROLLOUTS, malloc={})
        print(f"{name}, TRL at micro-batch {ROLLOUTS} with malloc's defaults: {untuned}")
        share = ours.gib / min(untuned.gib, theirs[ROLLOUTS].gib)
        print(f"{name}: {share:.0%} of TRL's memory at micro-batch {ROLLOUTS}", flush=True)


def generate_ahead(folder: Path, every_step: Result) -> None:
    """Time generating for several steps at once. The first generation is the warm-up, and the second is measured."""
    prepare(folder, WORKLOADS["standard"], steps=_STEPS_AHEAD)
    setting = f"actor.model.ppo.buffer.generate_samples={_STEPS_AHEAD * ROLLOUTS}"
    ahead = time_aligner(
        folder, WORKLOADS["standard"], steps=2 * _STEPS_AHEAD, overrides=[setting], warm_up=_STEPS_AHEAD
    )
    saved = 1 - ahead.phases["generate"] / every_step.phases["generate"]
    print(f"standard, generating for {_STEPS_AHEAD} steps at a time: {ahead}")
    print(f"standard: generation time per rollout is down by {saved:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trl-python", help="the interpreter of an environment with TRL; without it, only aligner runs"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, help="the first is a warm-up, and is not counted")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+")
    parser.add_argument("--no-ahead", action="store_true", help="skip generating for several steps at a time")
    arguments = parser.parse_args()
    silence_transformers()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in arguments.workloads:
            prepare(folder, WORKLOADS[name])
            ours = time_aligner(folder, WORKLOADS[name], arguments.steps or _STEPS[name])
            print(f"{name}, aligner: {ours}", flush=True)
            if arguments.trl_python:
                compare(folder, name, ours, arguments)
            if name == "standard" and not arguments.no_ahead:
                generate_ahead(folder, ours)


if __name__ == "__main__":
    main()
