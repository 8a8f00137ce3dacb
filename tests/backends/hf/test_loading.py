import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from aligner.errors import UserError
from aligner.models.model_files import open_model
from tests.support import backends, tiny


@pytest.mark.parametrize(
    ("kind", "labels", "purpose", "message"),
    [
        ("llama", None, "reward", "head would be random"),  # a plain language model, served as a reward model
        ("llama", 1, "policy", "cannot be a policy"),
        ("bert", 1, "critic", "reads ahead"),
    ],
)
def test_a_model_of_the_wrong_kind_is_refused(tmp_path, kind, labels, purpose, message):
    with pytest.raises(UserError, match=message):
        open_model(str(tiny.save_model(tmp_path, kind, labels)), "key", purpose, None)


def test_a_language_model_that_calls_itself_a_classifier_is_refused(tmp_path):
    config = tiny.save_model(tmp_path) / "config.json"
    config.write_text(config.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(UserError, match=r"no weights for score.weight"):
        backends.reward(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "message"), [("tokenizer*", "no usable tokenizer"), ("model*", "cannot load its weights")]
)
def test_an_incomplete_folder_is_refused(tmp_path, pattern, message):
    for path in tiny.save_model(tmp_path, "gpt2").glob(pattern):
        path.unlink()
    with pytest.raises(UserError, match=message):
        backends.policy(tmp_path)


def test_fp8_weights_are_expanded_even_where_a_gpu_could_keep_them(tmp_path, monkeypatch):
    path = tiny.save_model(tmp_path) / "model.safetensors"
    stored = load_file(path)
    for name in [name for name in stored if "_proj" in name]:
        stored |= {name: stored[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 2.0)}
    save_file(stored, path)
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # This check is what turns the expansion on where there is no GPU.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(dict(backends.policy(tmp_path).named_weights())[name], 2 * stored[name].float())
