"""Sets one rank of the 8B and 70B layouts against the estimate. With -s, this prints docs/sizing.md's comparison."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, LlamaConfig

from aligner import tensor_files
from tests.backends.test_gpu_path import on_meta
from tests.support import tiny

SHAPES = {
    "8B": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32},
    "70B": {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
}
TP8_PP4 = "model={tensor_model_parallel_size:8,pipeline_model_parallel_size:4}"
OVERRIDES = {
    "8B": [],
    "70B": [
        *("actor.trainer.num_nodes=8", f"actor.{TP8_PP4}", "actor.model.ppo.generation_tensor_parallel_size=8"),
        *("critic.trainer.num_nodes=4", f"critic.{TP8_PP4}"),
    ],
}
full = pytest.mark.full


def save_sparse_model(folder, size, built_class):
    """Its files have their full size, and take no space."""
    config = LlamaConfig(
        **SHAPES[size], num_key_value_heads=8, vocab_size=128256, max_position_embeddings=8192, num_labels=1
    )
    with torch.device("meta"):
        model = built_class.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    weights = dict(model.named_parameters())
    files = []
    for number, group in enumerate(tensor_files._by_file(weights.items(), 5 * 10**9), start=1):
        path = tensor_files._numbered(folder, "model", number)
        tensor_files._write_header(path, group)
        files.append({name: weight.nbytes for name, weight in group.items()})
        os.truncate(path, path.stat().st_size + sum(files[-1].values()))
    tensor_files._name_or_index(folder, "model", files)


@pytest.mark.parametrize(
    ("size", "role", "rank"),
    [
        ("8B", "actor", 0),
        pytest.param("8B", "critic", 0, marks=full),
        pytest.param("70B", "actor", 0, marks=full),
        pytest.param("70B", "actor", -1, marks=full),
        pytest.param("70B", "critic", 0, marks=full),
    ],
)
def test_a_rank_takes_what_check_expects_on_its_device_and_its_host(tmp_path, size, role, rank):
    save_sparse_model(tmp_path / "policy", size, AutoModelForCausalLM)
    save_sparse_model(tmp_path / "reward", size, AutoModelForSequenceClassification)
    gib = {name: size / 2**30 for name, size in on_meta("memory", tmp_path, role, rank, *OVERRIDES[size]).items()}
    print(f"{size} {role}, rank {rank}:", ", ".join(f"{name} {size:.1f} GiB" for name, size in gib.items()))
    assert 0.85 * gib["device estimate"] < gib["device"] < 1.1 * gib["device estimate"]
    in_transit = 2 * 4 * 128256 * SHAPES[size]["hidden_size"] / 2**30  # the estimate allows two float32 embeddings
    assert 0 <= gib["host estimate"] - gib["host"] < in_transit + 0.1
