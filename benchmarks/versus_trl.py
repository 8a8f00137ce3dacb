"""Runs aligner and TRL in turns, each on every core, and prints the median ratio of their speeds, with its range."""

import argparse
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from floor import best_rate, step_flops
from measuring import MALLOC_SETTINGS, OutOfMemory, Result, peak_memory, prepare, silence_transformers, time_aligner
from workload import GPU_WORKLOADS, MODEL, WORKLOADS, tokens_of

ROOT = Path(__file__).resolve().parents[1]
# docs/performance.md says which other sizes were tried.
_TRL_MICRO_BATCH = {"reasoning": 4, "natural": 2, "bf16": 4, "standard": 8, "grouped": 8, "chat": 4}


@dataclass(frozen=True)
class Round:
    ours: Result
    theirs: Result
    floor_seconds: float  # for aligner's responses


@dataclass(frozen=True)
class TrlSettings:
    python: str  # of an environment with TRL
    micro_batch: int
    steps: int
    warm_up: int = 1  # steps that are not timed
    seed: int = 0
    tunes_malloc: bool = False


def time_trl(folder: Path, name: str, settings: TrlSettings, model: str = MODEL) -> Result:
    script = "trl_grpo.py" if (WORKLOADS | GPU_WORKLOADS)[name].reasoning else "trl_ppo.py"
    command = [settings.python, str(Path(__file__).with_name(script)), str(folder), name, f"--model={model}"]
    command += [f"--steps={settings.steps}", f"--micro-batch={settings.micro_batch}", f"--seed={settings.seed}"]
    environment = {"TRL_EXPERIMENTAL_SILENCE": "1", "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    gib = peak_memory(command, folder / "trl.log", environment | (MALLOC_SETTINGS if settings.tunes_malloc else {}))
    measured = json.loads((folder / "trl.json").read_text())
    timed = slice(settings.warm_up, None)
    return Result(fmean(measured["seconds"][timed]), gib, phases={}, lengths=measured["lengths"][timed])


class Comparison:
    def __init__(self, folder: Path, name: str, arguments: argparse.Namespace) -> None:
        from transformers import AutoConfig, AutoTokenizer

        self._folder = folder
        self._name = name
        self._work = WORKLOADS[name]
        # Adam's state appears at the end of step 1, so step 2 still pays for new memory. A long step hardly notices.
        self._warm_up = 1 if self._work.may_end else 2
        self._steps = self._warm_up + arguments.timed_steps
        self._micro_batches = arguments.trl_micro_batches or [_TRL_MICRO_BATCH[name]]
        self._tunes_malloc = not arguments.default_malloc
        self._model = AutoConfig.from_pretrained(MODEL)
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._prompt_lengths = [len(tokens_of(record, tokenizer)) for record in self._work.records(tokenizer)]
        prepare(folder, self._work)

    def round(self, seed: int) -> Round:
        # In bf16, aligner would by default run one more forward pass than TRL does, to correct for the sampler.
        overrides = [f"actor.model.seed={seed}", "actor.model.ppo.recompute_logprobs=false"]
        ours = time_aligner(self._folder, self._work, self._steps, overrides, self._warm_up)
        flops = fmean(step_flops(self._model, self._work, self._prompt_lengths, step) for step in ours.lengths)
        rate = best_rate(self._work)
        print(f"{self._name}, aligner: {ours}; {flops / 1e12:.2f} TFLOP, at best {rate / 1e9:.0f} GFLOP/s", flush=True)
        return Round(ours, self._fastest_of_trl(seed), flops / rate)

    def _fastest_of_trl(self, seed: int) -> Result:
        """Later rounds use only the micro-batch size that was fastest."""
        python = str(ROOT / f".venv-trl-{'grpo' if self._work.reasoning else 'ppo'}/bin/python")
        results = {}
        for size in self._micro_batches:
            settings = TrlSettings(python, size, self._steps, self._warm_up, seed, self._tunes_malloc)
            with suppress(OutOfMemory):
                results[size] = time_trl(self._folder, self._name, settings)
            print(f"{self._name}, TRL at micro-batch {size}: {results.get(size, 'out of memory')}", flush=True)
        fastest = max(results, key=lambda size: results[size].tokens_per_second)
        self._micro_batches = [fastest]
        return results[fastest]


def table_row(name: str, rounds: list[Round]) -> str:
    ratios = [own.ours.tokens_per_second / own.theirs.tokens_per_second for own in rounds]
    cells = [name]
    for results in ([own.ours for own in rounds], [own.theirs for own in rounds]):
        speed = median(result.tokens_per_second for result in results)
        cells.append(f"{speed:.1f} tokens/s, {median(result.gib for result in results):.1f} GiB")
    cells.append(f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})")
    cells.append(f"{median(own.ours.gib / own.theirs.gib for own in rounds):.0%}")
    cells.append(f"{median(own.floor_seconds / own.ours.seconds for own in rounds):.0%}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="in each, both sides run once, with the round's own seed")
    parser.add_argument("--timed-steps", type=int, default=1, help="in each run, after the warm-up")
    parser.add_argument("--trl-micro-batches", type=int, nargs="+", help="the sizes to try in the first round")
    parser.add_argument("--default-malloc", action="store_true", help="do not give TRL aligner's malloc settings")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no workload is named {min(unknown)}. Choose from {', '.join(WORKLOADS)}")
    silence_transformers()
    rows = []
    for name in arguments.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            comparison = Comparison(Path(scratch), name, arguments)
            rows.append(table_row(name, [comparison.round(seed) for seed in range(arguments.rounds)]))
    print("| Workload | aligner | TRL | Speed-up: median (range) | Share of TRL's memory | Share of the floor |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
