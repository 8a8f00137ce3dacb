"""The compute floor: how long a step's arithmetic would take at the best rate that a matrix product reaches here.

`python benchmarks/floor.py DTYPE [DEVICE]` prints that rate, in FLOP/s.
"""

import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from workload import Workload

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def step_flops(model: "PreTrainedConfig", work: Workload, prompts: Sequence[int], responses: Sequence[int]) -> float:
    """For a Llama-like model, given the lengths of the step's distinct prompts, and of all its responses.

    A backward pass counts as two forward passes, and a group's prompt counts once in each. The policy generates and
    trains, which makes four passes. PPO adds three for the critic, and one each for the reference and the reward model.
    Only the policy's and the reference's passes apply an LM head, and only at the responses' positions.
    """
    width = model.hidden_size
    key_width = width * model.num_key_value_heads // model.num_attention_heads
    weights_per_layer = 2 * width * (width + key_width) + 3 * width * model.intermediate_size

    def through_layers(tokens: int) -> int:
        return model.num_hidden_layers * (2 * weights_per_layer * tokens + 2 * width * tokens * (tokens + 1))

    layers = sum(map(through_layers, prompts))
    for i, response in enumerate(responses):  # the last token need not go through the model
        prompt = prompts[i // work.samples_per_prompt]
        layers += through_layers(prompt + response - 1) - through_layers(prompt)
    lm_head = 2 * width * model.vocab_size * sum(responses)
    return 4 * (layers + lm_head) if work.reasoning else 9 * layers + 5 * lm_head


def best_rate(work: Workload) -> float:
    """In a process of its own, so that this one holds no memory of a GPU, and no threads."""
    arguments = ["bfloat16" if work.bf16 else "float32", "cuda" if work.on_gpu else "cpu"]
    return float(subprocess.check_output([sys.executable, __file__, *arguments]))


def _measure_rate(dtype: str, device: str = "cpu") -> float:
    """The best over the sizes, and on a CPU over both of PyTorch's libraries."""
    import torch
    from torch.utils.benchmark import Timer

    from aligner.backends.cpu_products import onednn_linear

    rates = []
    for size in (1024, 2048) if device == "cpu" else (8192,):
        matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)
        for product in (torch.mm, onednn_linear) if device == "cpu" else (torch.mm,):
            timer = Timer("f(a, a)", globals={"f": product, "a": matrix}, num_threads=torch.get_num_threads())
            rates.append(2 * size**3 / timer.blocked_autorange(min_run_time=0.5).median)
    return max(rates)


if __name__ == "__main__":
    print(_measure_rate(*sys.argv[1:]))
