"""Decodes the reasoning workload with the built-in engine and with vLLM, in turns and on the same cores.

python benchmarks/decoding.py VLLM
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from measuring import MALLOC_SETTINGS, silence_transformers
from workload import MODEL, WORKLOADS, tokens_of

WORKLOAD = WORKLOADS["reasoning"]
Prompts = list[list[int]]


def builtin_engine() -> Callable[[Prompts], float]:
    """A function that gives the seconds of one generation. They include rearranging the weights, as after an update."""
    import numpy as np

    from aligner.actor.model_specs import frozen_policy_spec
    from aligner.backends.factory import create_backend
    from aligner.config.actor import ActorConfig
    from aligner.config.load import load_config
    from aligner.distributed.device import all_cores, set_up_device
    from aligner.distributed.ranks import Ranks
    from aligner.distributed.world import World
    from aligner.generation.builtin.decode_loop import DecodeRules
    from aligner.generation.builtin.engine import generate_on_replicas
    from aligner.generation.engine_api import GenerationRequest
    from aligner.models.model_files import open_model

    config = load_config(
        ActorConfig, ["trainer.accelerator=cpu", f"model.ppo.length_params.min_length={WORKLOAD.new_tokens}"]
    )
    files = open_model(MODEL, "policy", "policy", None)
    policy = create_backend(frozen_policy_spec(config, files), Ranks(World(set_up_device(config.trainer, 0, 1))))
    rules = DecodeRules.of(config.model.ppo, files, WORKLOAD.new_tokens)

    def seconds(prompts: Prompts) -> float:
        requests = [GenerationRequest(np.array(prompt), (i,)) for i, prompt in enumerate(prompts)]
        start = time.perf_counter()
        completions = generate_on_replicas(policy, rules, requests, max_rows=None, threads=all_cores())
        assert all(len(completion.tokens) == WORKLOAD.new_tokens for completion in completions)
        return time.perf_counter() - start

    return seconds


def vllm_seconds(peer: "subprocess.Popen[str]", log: Path, prompts: Prompts) -> float:
    assert peer.stdin and peer.stdout
    print(json.dumps(prompts), file=peer.stdin, flush=True)
    for line in peer.stdout:
        if line.startswith("seconds "):
            return float(line.split()[1])
    raise SystemExit(f"vLLM failed:\n{log.read_text()[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vllm", type=Path, help="the vLLM program, beside the python of its environment")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--compile", action="store_true", help="let vLLM compile the model, which needs g++")
    arguments = parser.parse_args()
    silence_transformers()
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    questions = [tokens_of(record, tokenizer) for record in WORKLOAD.records(tokenizer)]
    command = [arguments.vllm.with_name("python"), Path(__file__).with_name("vllm_peer.py"), MODEL]
    command += [str(WORKLOAD.new_tokens), "compile" if arguments.compile else "eager"]
    environment = os.environ | MALLOC_SETTINGS | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    pipe = subprocess.PIPE
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True, env=environment) as peer,
    ):
        engines = builtin_engine(), partial(vllm_seconds, peer, Path(log.name))
        print("| Rows | Built-in, tokens/s | vLLM, tokens/s | Speed-up: median (range) |\n|---|---|---|---|")
        for rows in arguments.rows:
            prompts = [question for question in questions for _ in range(rows // len(questions))]
            _warm_up, *rounds = [[seconds(prompts) for seconds in engines] for _ in range(1 + arguments.rounds)]
            ours, theirs = (len(prompts) * WORKLOAD.new_tokens / median(times) for times in zip(*rounds, strict=True))
            ratios = [other / own for own, other in rounds]
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {rows} | {ours:.0f} | {theirs:.0f} | **{median(ratios):.2f}** {spread} |", flush=True)


if __name__ == "__main__":
    main()
