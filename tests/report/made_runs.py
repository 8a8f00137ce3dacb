"""Writes run folders with chosen metrics and rollouts, without training."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps
from aligner.storage.run_record import RunRecord

END = "</s>"


def byte_tokenizer():
    """One token for each byte, so a character outside ASCII takes several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer


TOKENIZER = byte_tokenizer()


def healthy(step):
    return {
        "step": step,
        "rollout/reward": step / 30,
        "rollout/reward_std": 0.5,
        "rollout/reward_per_token": 0.001,
        "rollout/length": 40 + step,
        "rollout/kl": step / 3,
        "rollout/finished": 0.9,
        "actor/entropy": 2 - step / 60,
        "actor/grad_norm": 0.0 if step == 9 else 0.3,  # with sparse rewards, a single step may have no gradient
        "critic/explained_variance": step / 60,
    }


def healthy_rows(steps):
    return [healthy(step) for step in range(1, steps + 1)]


def rollout(number, reward, response="fine", prompt="Say it.", **fields):
    """Its advantages run evenly from -1 to 1, and each token's KL is 0.25."""
    prompt_tokens = TOKENIZER.encode(prompt).ids
    response_tokens = TOKENIZER.encode(response + END).ids
    length = len(response_tokens)
    defaults = {
        "group": number,
        "logprobs": np.full(length, -0.5, np.float32),
        "ref_logprobs": np.full(length, -0.75, np.float32),
        "advantages": np.linspace(-1, 1, length, dtype=np.float32),
    }
    tokens = np.array(prompt_tokens + response_tokens)
    return Rollout(number, prompt, response, tokens, len(prompt_tokens), True, 0, reward=reward, **defaults | fields)


def make_run(run_dir, rows, rollouts=None, validations=None, **record):
    """`rollouts` and `validations` map steps to batches. `record` has fields of run.json."""
    folder = run_dir / "actor"
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    defaults = {"run": run_dir.name, "settings": {}, "inputs": {}, "finished_step": rows[-1]["step"] if rows else None}
    RunRecord(**defaults | record).write(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    for kind, batches in (("rollouts", rollouts), ("validation", validations)):
        for step, batch in (batches or {}).items():
            RolloutDumps(folder / kind).write(step, batch)
    return folder
