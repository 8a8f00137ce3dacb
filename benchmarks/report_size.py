"""Measures the size of the report on a long run, and the time to write and to open it. Opening needs Chromium."""

import argparse
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from tokenizers import Tokenizer, models

from aligner.report.page import write_page
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps

_METRICS = {
    "rollout": "reward reward_std reward_per_token kl length finished sampler_gap shaped_reward dropped_share "
    "reward/answer reward/format reward_before_dropping reward_before_dropping/answer reward_before_dropping/format "
    "sampling_rounds reward_truncated tokens response_tokens",
    "actor": "loss grad_norm ratio_error entropy clip_fraction kl_loss kl_penalty lr optimizer_steps",
    "critic": "loss grad_norm lr explained_variance",
    "buffer": "generated generated_tokens staleness skipped_share",
    "time": "step generate wait_rollouts send_weights recompute reference wait_reward wait_values train save "
    "wait_critic_update weight_transfer tokens_per_second response_tokens_per_second generated_tokens_per_second",
}
_VALIDATION_METRICS = {"val": "reward reward_stderr reward_std kl length finished pass@1 pass@1_stderr"}
_VALIDATION_INTERVAL = 50
_VALIDATION_PROMPTS = 256
_PROMPT_TOKENS = 100
_VOCABULARY = 30_000
_DISTINCT_DUMPS = 53  # the others are links to these. It is more than a page offers, so no two on a page are alike
_OPENINGS = 3


def write_long_run(folder: Path, steps: int, rollouts: int, response_tokens: int) -> None:
    """Every metric, token and log-prob is random, so the page compresses worse than a real run's."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(_row(step, random)) + "\n" for step in range(steps + 1))
    letters = random.integers(ord("a"), ord("z") + 1, (_VOCABULARY, 5), np.uint8)
    words = list(dict.fromkeys(word.tobytes().decode() for word in letters))
    vocabulary = {word: index for index, word in enumerate(words)}
    Tokenizer(models.WordLevel(vocabulary, words[0])).save(str(folder / "tokenizer.json"))
    prompts = random.integers(len(words), size=(max(rollouts, _VALIDATION_PROMPTS), _PROMPT_TOKENS))

    def batch(count: int) -> list[Rollout]:
        return [_rollout(index, prompts[index], response_tokens, words, random) for index in range(count)]

    dumps = RolloutDumps(folder / "rollouts")
    for step in range(1, steps + 1):
        if step <= _DISTINCT_DUMPS:
            dumps.write(step, batch(rollouts))
        else:
            dumps.path(step).hardlink_to(dumps.path(1 + step % _DISTINCT_DUMPS))
    for step in (0, steps):
        RolloutDumps(folder / "validation").write(step, batch(_VALIDATION_PROMPTS))


def _row(step: int, random: np.random.Generator) -> Metrics:
    groups = (_METRICS if step else {}) | (_VALIDATION_METRICS if step % _VALIDATION_INTERVAL == 0 else {})
    names = [f"{group}/{name}" for group, names in groups.items() for name in names.split()]
    return {"step": step} | dict(zip(names, random.uniform(0.5, 1.5, len(names)).tolist(), strict=True))


def _rollout(index: int, prompt: np.ndarray, length: int, words: list[str], random: np.random.Generator) -> Rollout:
    response = random.integers(len(words), size=length)
    logprobs, ref_logprobs, advantages = random.normal(size=(3, length)).astype(np.float32)
    reward = random.normal()
    return Rollout(
        id=index,
        prompt=" ".join(words[token] for token in prompt.tolist()),
        response=" ".join(words[token] for token in response.tolist()),
        tokens=np.concatenate([prompt, response]),
        prompt_length=len(prompt),
        finished=True,
        policy_version=0,
        logprobs=-np.abs(logprobs),
        ref_logprobs=-np.abs(ref_logprobs),
        advantages=advantages,
        group=index,
        reward=reward,
        reward_parts={"answer": reward, "format": 0.0},
    )


def seconds_to_open(page: Path) -> list[float]:
    """From the start of loading until the first frame that has every chart, in a browser that is already running."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    flags = "headless window-size=1280,900 no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    seconds = []
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        for _ in range(_OPENINGS):
            browser.get("about:blank")
            browser.get(page.as_uri())
            ready = WebDriverWait(browser, 60).until(
                lambda _: browser.execute_script("return document.body.dataset.ready")
            )
            seconds.append(float(ready) / 1000)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--rollouts", type=int, default=64, help="in each step")
    parser.add_argument("--tokens", type=int, default=512, help="in each response")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        page = Path(folder, "report.html")
        write_long_run(run, arguments.steps, arguments.rollouts, arguments.tokens)
        print(
            f"{arguments.steps} steps, each with a dump of {arguments.rollouts} rollouts of {arguments.tokens} tokens"
        )
        start = time.perf_counter()
        write_page([run], page)
        print(f"written in {time.perf_counter() - start:.1f} s")
        print(f"size {page.stat().st_size / 1e6:.2f} MB")
        if not (shutil.which("chromium") and shutil.which("chromedriver")):
            print("not opened: that needs chromium and chromedriver")
            return
        seconds = seconds_to_open(page)
        print(f"opened in {median(seconds):.2f} s, the median of {', '.join(f'{each:.2f}' for each in seconds)}")


if __name__ == "__main__":
    main()
