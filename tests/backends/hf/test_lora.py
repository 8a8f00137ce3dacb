import pytest
import torch
from transformers import AutoModelForCausalLM

from aligner.backends.hf.lora_targets import target_layers
from aligner.backends.hf.model_classes import empty_model
from aligner.config.sections import LoraTuningConfig
from aligner.distributed.device import ComputeDevice
from aligner.errors import UserError
from aligner.models.model_files import open_model
from tests.backends.test_scoring import PACKABLE
from tests.support import backends, tiny

# For each architecture: where its transformer layers are, and the linear layers in each that NeMo's targets select.
LIKE_LLAMA = (
    "model.layers",
    {
        "attention_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attention_dense": ["self_attn.o_proj"],
        "mlp_fc1": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp_fc2": ["mlp.down_proj"],
    },
)
LLAMA_ATTENTION = {target: paths for target, paths in LIKE_LLAMA[1].items() if target.startswith("attention")}
EXPECTED_TARGETS = {
    "llama": LIKE_LLAMA,
    "mistral": LIKE_LLAMA,
    "qwen2": LIKE_LLAMA,
    "qwen3": LIKE_LLAMA,
    "smollm3": LIKE_LLAMA,
    "gemma": LIKE_LLAMA,
    "olmo2": LIKE_LLAMA,
    **dict.fromkeys(("qwen3_moe", "mixtral"), ("model.layers", LLAMA_ATTENTION)),  # routed experts take no adapter
    "glm4_moe": (
        "model.layers",
        {
            **LLAMA_ATTENTION,
            "mlp_fc1": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
            "mlp_fc2": ["mlp.shared_experts.down_proj"],
        },
    ),
    "gpt2": (
        "transformer.h",
        {
            "attention_qkv": ["attn.c_attn"],
            "attention_dense": ["attn.c_proj"],
            "mlp_fc1": ["mlp.c_fc"],
            "mlp_fc2": ["mlp.c_proj"],
        },
    ),
    "gpt_neox": (
        "gpt_neox.layers",
        {
            "attention_qkv": ["attention.query_key_value"],
            "attention_dense": ["attention.dense"],
            "mlp_fc1": ["mlp.dense_h_to_4h"],
            "mlp_fc2": ["mlp.dense_4h_to_h"],
        },
    ),
}


@pytest.mark.parametrize("kind", PACKABLE)
def test_each_of_nemos_four_targets_selects_the_right_layers(tmp_path, kind):
    """A new causal row in the table of architectures fails here until its layers are written out above."""
    prefix, paths_by_target = EXPECTED_TARGETS[kind]
    model = empty_model(open_model(str(tiny.save_model(tmp_path, kind)), "policy", "policy", None))
    for target in ("attention_qkv", "attention_dense", "mlp_fc1", "mlp_fc2"):
        lora = LoraTuningConfig(target_modules=[target], adapter_dim=2, alpha=None, layer_selection=None)
        if target not in paths_by_target:
            with pytest.raises(UserError, match=f"the model has no {target}"):
                target_layers(model, lora)
            continue
        expected = [f"{prefix}.{layer}.{path}" for layer in (0, 1) for path in paths_by_target[target]]
        assert sorted(target_layers(model, lora)) == sorted(expected), target


def test_a_small_lora_update_in_bf16_survives_the_export(models, tmp_path):
    settings = ("model.peft.peft_scheme=lora", "model.optim.lr=1e-5")
    backend = backends.policy(models.policy, *settings, compute=ComputeDevice(torch.device("cpu"), torch.bfloat16))
    backend.export(tmp_path / "before")
    backend.train_step([backends.row([1, 3, 4, 5, 2], 2)], lambda outputs, _: outputs[:, 0].sum(), 1.0)
    backend.export(tmp_path / "after")
    before = AutoModelForCausalLM.from_pretrained(tmp_path / "before").model.layers[0]
    after = AutoModelForCausalLM.from_pretrained(tmp_path / "after").model.layers[0]
    assert (before.self_attn.v_proj.weight != after.self_attn.v_proj.weight).float().mean() > 0.9
