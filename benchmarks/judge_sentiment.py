"""Judges a run of the `sentiment` recipe with plain transformers.

python benchmarks/judge_sentiment.py RUN [--prompts FILE.jsonl]
"""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES = 512


@torch.no_grad()
def sample(policy: Any, reference: Any, tokenizer: Any, prompts: list[str], length: int) -> tuple[list[str], float]:
    """Whole texts, and their mean KL to the reference."""
    torch.manual_seed(0)
    texts, kl = [], 0.0
    for start in range(0, len(prompts), 64):
        inputs = tokenizer(prompts[start : start + 64], return_tensors="pt", padding=True)
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "pad_token_id": tokenizer.eos_token_id}
        ids = policy.generate(**inputs, **options)
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        if policy is not reference:
            new = ids[:, inputs.input_ids.shape[1] :]
            ends = (new == tokenizer.eos_token_id).long()
            live = ends.cumsum(1) - ends == 0
            mask = torch.cat([inputs.attention_mask, live], dim=1)
            places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
            for model, sign in ((policy, 1), (reference, -1)):
                logits = model(ids, **places, logits_to_keep=new.shape[1] + 1).logits[:, :-1]
                kl += sign * float((logits.log_softmax(-1).gather(2, new[..., None])[..., 0] * live).sum())
    return texts, kl / len(prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--prompts", type=Path, help="default: the run's validation prompts")
    parser.add_argument("--only-after", action="store_true")
    arguments = parser.parse_args()
    actor = arguments.run / "actor"
    config = yaml.safe_load((actor / "config.yaml").read_text())
    file = arguments.prompts or Path(config["model"]["data"]["data_prefix"]["validation"][0])
    prompts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
    prompts = (prompts * SAMPLES)[:SAMPLES]
    tokenizer = AutoTokenizer.from_pretrained(actor / "model", padding_side="left", pad_token="<|endoftext|>")
    first = AutoModelForCausalLM.from_pretrained(config["pretrained_checkpoint"]["restore_from_path"])
    judge = pipeline("text-classification", JUDGE, top_k=None, batch_size=64)
    policies = {"before": first, "after": AutoModelForCausalLM.from_pretrained(actor / "model")}
    for name, policy in list(policies.items())[arguments.only_after :]:
        texts, kl = sample(policy, first, tokenizer, prompts, config["model"]["ppo"]["length_params"]["max_length"])
        positive = sum(label["score"] for labels in judge(texts) for label in labels if label["label"] == "POSITIVE")
        responses = [text[len(prompt) :].split() for prompt, text in zip(prompts, texts, strict=True)]
        pairs = [pair for words in responses for pair in pairwise(words)]
        variety = len(set(pairs)) / len(pairs)
        print(f"{name}: P(positive) {positive / SAMPLES:.3f}, KL {kl:.2f}, distinct word pairs {variety:.0%}")


if __name__ == "__main__":
    main()
