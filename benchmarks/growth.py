"""How time and memory grow with the job: the launch, and ten times the rollouts, the response length or the prompts."""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from measuring import peak_memory, prepare, quiet, run_command, time_aligner
from workload import MODEL, ROLLOUTS, TEXT, WORKLOADS

SMALL_MODEL = "distilbert/distilgpt2"
TESTS_MODELS = Path(__file__).resolve().parents[1] / "tests/fixtures/format_1"
_LAUNCHES = 3


def tiny_model(folder: Path) -> str:
    """With a real tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 4}
    config = AutoConfig.from_pretrained(MODEL, num_attention_heads=4, num_key_value_heads=2, **sizes)
    for part in (AutoModelForCausalLM.from_config(config), AutoTokenizer.from_pretrained(MODEL)):
        part.save_pretrained(folder / "tiny")
    return str(folder / "tiny")


def seconds_to_first_step(folder: Path, model: str) -> float:
    """From the start of `aligner run` to the metrics of its first step."""
    run, start = Path(tempfile.mkdtemp(dir=folder)), time.time()
    command = run_command(folder, run, WORKLOADS["standard"], 1, model)
    subprocess.run(command, check=True, capture_output=True, timeout=900)
    return (run / "actor/metrics.jsonl").stat().st_mtime - start


def launch(folder: Path) -> None:
    for name in ("reward", "prompts.jsonl"):
        (folder / name).symlink_to(TESTS_MODELS / name)
    seconds = [round(seconds_to_first_step(folder, str(TESTS_MODELS / "policy")), 1) for _ in range(_LAUNCHES)]
    print(f"launch to the end of the first step, tiny models: {median(seconds)} s, of {seconds}", flush=True)


def prompts(folder: Path) -> None:
    model, words = tiny_model(folder), TEXT.split()
    prepare(folder, WORKLOADS["standard"], model)
    for count in (100_000, 1_000_000):
        with (folder / "prompts.jsonl").open("w") as file:
            file.writelines(
                json.dumps({"text": f"{i}. " + " ".join(words[i % 200 :][:30])}) + "\n" for i in range(count)
            )
        seconds = seconds_to_first_step(folder, model)
        command = run_command(folder, folder / str(count), WORKLOADS["standard"], 5, model)
        gib, size = peak_memory(command, folder / "log", {}), (folder / "prompts.jsonl").stat().st_size / 2**30
        print(
            f"{count} prompts in {size:.2f} GiB: the first step ends after {seconds:.1f} s; {gib:.2f} GiB", flush=True
        )


def sizes(folder: Path) -> None:
    standard = WORKLOADS["standard"]
    prepare(folder, standard, SMALL_MODEL)
    print(f"distilgpt2, standard: {time_aligner(folder, standard, 3, model=SMALL_MODEL)}", flush=True)
    longer = replace(standard, new_tokens=10 * standard.new_tokens)
    print(f"ten times the response length: {time_aligner(folder, longer, 2, model=SMALL_MODEL)}", flush=True)
    prepare(folder, standard, SMALL_MODEL, steps=10)
    more = f"actor.model.ppo.num_rollout_samples={10 * ROLLOUTS}", f"actor.model.global_batch_size={10 * ROLLOUTS}"
    print(f"ten times the rollouts: {time_aligner(folder, standard, 2, *more, model=SMALL_MODEL)}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (launch, prompts, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    quiet()
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
