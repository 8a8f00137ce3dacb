"""Measures the launch time, and how time and memory grow with ten times the rollouts, length or prompts."""

import argparse
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from measuring import peak_memory, prepare, run_command, silence_transformers, time_aligner, write_jsonl
from workload import MODEL, ROLLOUTS, TEXT, WORKLOADS

SMALL_MODEL = "distilbert/distilgpt2"
TESTS_MODELS = Path(__file__).resolve().parents[1] / "tests/fixtures/format_1"
_LAUNCHES = 3


def random_model(folder: Path, **sizes: int) -> str:
    """Save a small random model with a real tokenizer, and return its path."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(MODEL, num_attention_heads=4, num_key_value_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "tiny")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "tiny")
    return str(folder / "tiny")


def seconds_to_first_step(folder: Path, model: str) -> float:
    """The time from starting `aligner run` until it writes the metrics of its first step."""
    run = Path(tempfile.mkdtemp(dir=folder))
    start = time.time()
    command = run_command(folder, run, WORKLOADS["standard"], steps=1, model=model)
    subprocess.run(command, check=True, capture_output=True, timeout=900)
    return (run / "actor/metrics.jsonl").stat().st_mtime - start


def measure_launch(folder: Path) -> None:
    for name in ("reward", "prompts.jsonl"):
        (folder / name).symlink_to(TESTS_MODELS / name)
    seconds = [round(seconds_to_first_step(folder, str(TESTS_MODELS / "policy")), 1) for _ in range(_LAUNCHES)]
    print(f"launch to the end of the first step, tiny models: {median(seconds)} s, of {seconds}", flush=True)


def measure_many_prompts(folder: Path) -> None:
    model = random_model(folder, hidden_size=16, intermediate_size=32, num_hidden_layers=2, head_dim=4)
    words = TEXT.split()
    prompt_file = folder / "prompts.jsonl"
    prepare(folder, WORKLOADS["standard"], model)
    for count in (100_000, 1_000_000):
        texts = (f"{i}. " + " ".join(words[i % 200 :][:30]) for i in range(count))
        write_jsonl(prompt_file, ({"text": text} for text in texts))
        seconds = seconds_to_first_step(folder, model)
        command = run_command(folder, folder / str(count), WORKLOADS["standard"], steps=5, model=model)
        gib = peak_memory(command, folder / "log", environment={})
        size = prompt_file.stat().st_size / 2**30
        print(
            f"{count} prompts in {size:.2f} GiB: the first step ends after {seconds:.1f} s; {gib:.2f} GiB", flush=True
        )


def measure_larger_steps(folder: Path) -> None:
    standard = WORKLOADS["standard"]
    prepare(folder, standard, SMALL_MODEL)
    result = time_aligner(folder, standard, steps=3, model=SMALL_MODEL)
    print(f"distilgpt2, standard: {result}", flush=True)

    longer = replace(standard, new_tokens=10 * standard.new_tokens)
    result = time_aligner(folder, longer, steps=2, model=SMALL_MODEL)
    print(f"ten times the response length: {result}", flush=True)

    prepare(folder, standard, SMALL_MODEL, steps=10)
    rollouts = 10 * ROLLOUTS
    overrides = [f"actor.model.ppo.num_rollout_samples={rollouts}", f"actor.model.global_batch_size={rollouts}"]
    result = time_aligner(folder, standard, steps=2, overrides=overrides, model=SMALL_MODEL)
    print(f"ten times the rollouts: {result}", flush=True)


def measure_long_sequences(folder: Path) -> None:
    """GRPO on two samples of one prompt, with a small random model that has a large vocabulary."""
    from transformers import AutoTokenizer

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
    model = random_model(folder, **sizes, vocab_size=150_000)
    for tokens in (819, 4096, 8192):
        work = replace(WORKLOADS["reasoning"], new_tokens=tokens - 64, samples_per_prompt=2, rollouts=2)
        write_jsonl(folder / "prompts.jsonl", WORKLOADS["standard"].records(AutoTokenizer.from_pretrained(model))[-1:])
        print(f"{tokens} tokens a sequence: {time_aligner(folder, work, steps=2, model=model)}", flush=True)


def main() -> None:
    measurements = {
        "launch": measure_launch,
        "prompts": measure_many_prompts,
        "sizes": measure_larger_steps,
        "long": measure_long_sequences,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    arguments = parser.parse_args()
    silence_transformers()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            measurements[name](Path(scratch))


if __name__ == "__main__":
    main()
