"""Every parallel layout gives the numbers of one process. on_ranks.py has the checks that each rank runs."""

import json
import pickle
import sys
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file

from aligner.errors import UserError
from aligner.models.architectures import ARCHITECTURES
from tests.support import any_architecture, backends, tiny
from tests.support.mixtures import MIXTURES
from tests.support.processes import ROOT, Child, needs_devices

TP = "model.tensor_model_parallel_size="
PP = "model.pipeline_model_parallel_size="
CP = "model.context_parallel_size="
EP = "model.expert_model_parallel_size="
SP = "model.sequence_parallel=true"
GENERATION = "model.ppo.generation_tensor_parallel_size="
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 3.0}
MODELS = {  # a vocabulary of 17 divides by no parallel size
    "llama": {
        "vocab_size": 17,
        "num_hidden_layers": 6,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16},
    },
    "mistral": {},
    "qwen2": {"vocab_size": 17},
    "qwen3": {"tie_word_embeddings": True, "head_dim": 6},
    "gpt2": {},
    **MIXTURES,
}
full = pytest.mark.full


LAYOUT_CASES = [
    pytest.param(2, [f"qwen3 {TP}2 {SP} {GENERATION}2", f"llama {CP}2", f"qwen2 {TP}2"], id="TP2 and CP2"),
    pytest.param(
        2, [f"qwen3_moe {EP}2", f"glm4_moe {EP}2 {TP}2 {GENERATION}2", f"qwen2 {PP}2 LoRA"], id="EP2 and LoRA"
    ),
    pytest.param(
        2,
        [f"mixtral {EP}2 {CP}2", f"mixtral {TP}2 {GENERATION}2", "qwen3_moe", "qwen3_moe model.backend=megatron"],
        id="more mixtures",
        marks=full,
    ),
    pytest.param(
        2,
        [f"qwen2 {TP}2 LoRA", f"llama {TP}2 {SP} {GENERATION}2 LoRA", f"glm4_moe {EP}2 LoRA", f"mixtral {TP}2 LoRA"],
        id="more LoRA",
        marks=full,
    ),
    pytest.param(
        4,
        [f"glm4_moe {EP}2 {PP}2", f"qwen3_moe {EP}2 {TP}2", f"mixtral {EP}4 {CP}2", f"qwen3_moe {EP}2 {PP}2 LoRA"],
        id="products with experts",
        marks=full,
    ),
    pytest.param(3, [f"llama {PP}3", "gpt2"], id="PP3 and FSDP2"),
    pytest.param(
        2,
        [f"qwen2 {GENERATION}2", f"mistral {PP}2", "glm4_moe", "llama model.backend=megatron"],
        id="FSDP2, PP2 and DP2",
        marks=full,
    ),
    pytest.param(2, ["mistral3", "llama4", "gemma3"], id="multimodal wrappers on FSDP2", marks=full),
    pytest.param(
        4,
        [f"llama {TP}2 {PP}2 {SP} {GENERATION}2", f"qwen2 {CP}2", f"qwen3 {TP}2 {CP}2 {SP}", f"qwen3 {PP}2 {CP}2"],
        id="products",
        marks=full,
    ),
]


def test_every_megatron_architecture_has_a_case_above():
    cases = [case for parameters in LAYOUT_CASES for case in parameters.values[1]]
    tested = {case.split()[0] for case in cases if any(size in case for size in (TP, PP, CP, EP))}
    assert tested == {name for name, architecture in ARCHITECTURES.items() if architecture.megatron}


@pytest.mark.parametrize(("ranks", "cases"), LAYOUT_CASES)
def test_every_rank_gets_the_numbers_of_one_process(tmp_path, ranks, cases):
    """The models are chosen to rule out these behaviours of megatron-core:

    - It pads the vocabulary, and the padding would take a share of the probability.
    - It hard-codes three of the four constants of Llama 3's RoPE scaling.
    - Version 0.16 scrambles the optimizer's checkpoint when embeddings are tied across pipeline stages.
    - Version 0.16 does not sum a gradient that is not contiguous over the tensor-parallel ranks.
    """
    needs_devices(ranks)
    for kind in {case.split()[0] for case in cases}:
        if kind in MODELS:
            tiny.save_model(tmp_path / kind, kind, **MODELS[kind])
        else:
            any_architecture.save_model(tmp_path / kind, kind)
    program = [sys.executable, "-m", "tests.backends.on_ranks", tmp_path]
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        children = [
            stack.enter_context(Child([*program, rank, ranks, *cases], tmp_path / f"{rank}.log", env, ROOT))
            for rank in range(ranks)
        ]
        codes = [child.wait(400) for child in children]
        assert codes == [0] * ranks, "\n".join(child.output[-3000:] for child in children)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", f"{TP}2", "take 2 ranks, and there are 1. Set trainer.devices=2"),
        ("llama", f"trainer.devices=2 {PP}2 model.backend=hf", "data parallel only"),
        ("llama", f"trainer.devices=4 {TP}4", "does not divide the 2 key heads.*These would: 1, 2"),
        ("llama", f"trainer.devices=3 {PP}3", "does not divide the 2 layers.*These would: 1, 2"),
        ("llama", f"trainer.devices=3 {GENERATION}2", "These would: 1, 3"),
        ("mixtral", f"trainer.devices=2 {EP}2", "does not divide the 3 experts.*These would: 1, 3"),
        ("mixtral", f"trainer.devices=4 {PP}2 {EP}3", "stage, which is 2. These would: 1, 2. Or set trainer.devices=6"),
        ("mixtral", f"trainer.devices=3 {EP}3 model.backend=hf", "data parallel only"),
        ("olmoe", f"trainer.devices=2 {EP}2", "it is a olmoe, and not one of .*qwen3_moe, mixtral, glm4_moe"),
        ("gpt2", "model.backend=megatron", "it is a gpt2.*model.backend=hf"),
        ("gpt2", f"trainer.devices=2 {GENERATION}2", "it is a gpt2.*Set it to 1"),
    ],
)
def test_an_impossible_layout_is_refused_before_any_weights_load(tmp_path, kind, settings, message):
    (tiny.save_model(tmp_path, kind) / "model.safetensors").unlink()
    with pytest.raises(UserError, match=message):
        backends.policy(tmp_path, *settings.split())


@pytest.mark.parametrize("settings", ["model.backend=megatron", f"trainer.devices=2 {GENERATION}2"])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [2.0, 4.0], "factor": 2.0},
    ],
)
def test_rope_that_depends_on_the_length_is_refused(tmp_path, rope, settings):
    """megatron-core is given one set of frequencies, which would be wrong for either the short or the long rows."""
    tiny.save_model(tmp_path, rope_parameters=rope | {"rope_theta": 100.0, "original_max_position_embeddings": 32})
    with pytest.raises(UserError, match=f"it has {rope['rope_type']} RoPE scaling"):
        backends.policy(tmp_path, *settings.split())


def test_checkpoint_metadata_may_name_only_plain_records(models, tmp_path):
    """megatron-core has torch read this file with plain pickle, which would run whatever it names."""
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/.metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match="refers to builtins.print"):
        backends.policy(models.policy, "model.backend=megatron").load(weights=None, optimizer=tmp_path)


def test_weights_that_megatron_would_misread_are_refused(tmp_path):
    """Rules out loading quantized weights without their scales."""
    path = tiny.save_model(tmp_path) / "model.safetensors"
    stored = load_file(path)
    save_file(stored | {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(1)}, path)
    with pytest.raises(UserError, match="weight_scale_inv, which megatron would ignore"):
        backends.policy(tmp_path, "model.backend=megatron")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="it is quantized"):
        backends.policy(tmp_path, "model.backend=megatron")
