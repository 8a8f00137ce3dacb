"""Architectures with unusual layers, and text models inside multimodal wrappers, train and export rightly."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from aligner.backends.hf.loading import load_model
from aligner.backends.hf.lora import write_merged
from aligner.backends.interfaces import Row
from aligner.check.model_size import ParameterCounts
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.errors import UserError
from aligner.models.model_files import open_model
from tests.support import any_architecture, backends, plain, tiny

SAMPLES = [([1, 5, 6, 7, 8, 9, 3, 2], 3), ([1, 4, 9, 3], 1)]
ROWS = [backends.row(*sample) for sample in SAMPLES]
LORA = ("model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all],adapter_dim:2}}", "model.optim.lr=0.01")


def kinds(default, full):
    return [*default.split(), *(pytest.param(kind, marks=pytest.mark.full) for kind in full.split())]


WRAPPERS = kinds("mistral3 llama4", "qwen2_vl gemma3 llava qwen2_5_vl qwen3_vl qwen3_5 mllama idefics3 gemma4")
UNUSUAL = kinds("falcon_h1 llama4 mistral3", "mamba mamba2 falcon_mamba jamba zamba laguna nemotron_h phimoe gpt2")


@torch.no_grad()
def plain_logprobs(folder, kind):
    model = any_architecture.load(folder, kind)
    return np.concatenate([plain.logprobs(model, *sample)[0] for sample in SAMPLES])


def logprobs(backend):
    return np.concatenate(backend.score(ROWS))[:, 0]


def train(backend):
    backend.train_step(ROWS, lambda outputs, _: outputs[:, 0].sum(), 1.0)
    return backend


def assert_same_form(export, source):
    """Also, what text does not train is unchanged."""
    weights = load_file(export / "model.safetensors")
    original = load_file(source / "model.safetensors")
    assert sorted(weights) == sorted(original)
    assert all(torch.equal(weights[name], original[name]) for name in original if "vision" in name or "visual" in name)
    assert json.loads((export / "config.json").read_text()) == json.loads((source / "config.json").read_text())


@pytest.mark.parametrize("kind", UNUSUAL)
def test_lora_on_all_layers_trains_every_adapter_and_merges_to_the_same_logprobs(tmp_path, kind):
    source = any_architecture.save_model(tmp_path / "source", kind)
    policy = train(backends.policy(source, *LORA))
    policy.export(tmp_path / "final")
    write_merged(tmp_path / "final/adapter", tmp_path / "export")
    assert all(weight.any() for weight in load_file(tmp_path / "final/adapter/adapter_model.safetensors").values())
    for folder in (tmp_path / "final", tmp_path / "export"):
        np.testing.assert_allclose(plain_logprobs(folder, kind), logprobs(policy), atol=1e-4)
        assert_same_form(folder, source)


@pytest.mark.parametrize(("kind", "target"), [("mamba", "dt_proj"), ("llama4_text", "router")])
def test_a_lora_target_that_cannot_take_an_adapter_is_refused(tmp_path, kind, target):
    source = any_architecture.save_model(tmp_path, kind)
    with pytest.raises(UserError, match=f"{target} cannot take an adapter. Choose from all"):
        backends.policy(source, *LORA, f"model.peft.lora_tuning.target_modules=[{target}]")


@pytest.mark.parametrize(
    "kind", kinds("mixtral gpt2 llama4", "jamba zamba2 qwen3_5 gemma3 gemma4 mamba nemotron_h rwkv")
)
@pytest.mark.parametrize("purpose", ["policy", "critic"])
def test_weights_that_are_placed_as_they_are_read_are_those_of_a_plain_load(tmp_path, kind, purpose):
    """As under FSDP, the model gets weights on the meta device. Ties, buffers and a new head must not suffer."""
    files = open_model(str(any_architecture.save_model(tmp_path, kind)), purpose, purpose, None)

    def place(weight):
        empty = torch.nn.Parameter(weight.to("meta"))
        empty.content = weight.detach()
        return empty

    placed = load_model(files, torch.float32, None, place=place)
    whole = load_model(files, torch.float32, None)
    assert sum(weight.is_meta for weight in placed.parameters()) >= 8
    values = {name: weight.content if weight.is_meta else weight for name, weight in placed.named_parameters()}
    torch.testing.assert_close(values, dict(whole.named_parameters()), atol=0, rtol=0)
    torch.testing.assert_close(dict(placed.named_buffers()), dict(whole.named_buffers()), atol=0, rtol=0)


def test_tied_weights_that_are_both_stored_stay_tied_when_weights_are_placed(tmp_path):
    path = tiny.save_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    stored = load_file(path)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, path)
    files = open_model(str(tmp_path), "policy", "policy", None)
    model = load_model(files, torch.float32, None, place=lambda weight: torch.nn.Parameter(weight.to("meta")))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_an_rwkv_is_not_exported_with_its_weights_rescaled(tmp_path):
    source = tiny.save_model(tmp_path / "source", "rwkv", rescale_every=1, attention_hidden_size=16)
    policy = backends.policy(source)
    logprobs(policy)
    policy.export(tmp_path / "export")
    exported = load_file(tmp_path / "export/model.safetensors")
    torch.testing.assert_close(exported, load_file(source / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapped_text_model_samples_trains_resumes_and_exports(tmp_path, kind):
    source = any_architecture.save_model(tmp_path / "source", kind)
    reference = backends.policy(source, frozen=True)
    np.testing.assert_allclose(logprobs(reference), plain_logprobs(source, kind), atol=1e-4)

    policy = train(backends.policy(source, "model.optim.lr=0.01"))
    policy.save_weights(tmp_path / "weights")
    policy.save_optimizer(tmp_path / "optimizer")
    np.testing.assert_allclose(plain_logprobs(tmp_path / "weights", kind), logprobs(policy), atol=1e-4)
    assert_same_form(tmp_path / "weights", source)

    prompts = [[1, 4, 5, 6], [1]]
    exported = any_architecture.load(tmp_path / "weights", kind).requires_grad_(False)
    for prompt, completion in zip(prompts, backends.generate(policy, backends.rules(source), prompts), strict=True):
        expected = plain.logprobs(exported, [*prompt, *completion.tokens], len(prompt))[0]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4)

    resumed = backends.policy(source, "model.optim.lr=0.01")
    resumed.load(tmp_path / "weights", tmp_path / "optimizer")
    assert train(resumed).digest() == train(policy).digest() != reference.digest()


@pytest.mark.parametrize("kind", WRAPPERS)
@pytest.mark.parametrize("settings", [(), LORA], ids=["full", "lora"])
def test_a_wrapped_text_model_is_a_critic(tmp_path, kind, settings):
    source = any_architecture.save_model(tmp_path / "source", kind)
    tokens = SAMPLES[0][0]
    rows = [Row(np.array(tokens), 0)]
    critic = backends.critic(source, *settings)
    critic.train_step(rows, lambda outputs, _: outputs.sum(), 1.0)  # the head is zero, so only the head gets a gradient
    head = dict(critic.named_weights())["score.weight"]
    with torch.no_grad():
        hidden = any_architecture.load(source, kind)(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(critic.score(rows)[0], hidden[-1][0] @ head.T, rtol=1e-3, atol=1e-7)
    assert head.any()

    critic.train_step(rows, lambda outputs, _: outputs.sum(), 1.0)
    critic.save_weights(tmp_path / "weights")
    resumed = backends.critic(source, *settings)
    resumed.load(tmp_path / "weights", None)
    assert resumed.digest() == critic.digest()


def test_the_estimate_counts_no_optimizer_state_for_a_vision_tower(tmp_path):
    source = any_architecture.save_model(tmp_path, "mistral3")
    counts = ParameterCounts.of(load_config(ActorConfig, []), open_model(str(source), "policy", "policy", None))
    model = any_architecture.load(source, "mistral3")
    assert counts.total == counts.saved == model.num_parameters()
    assert counts.total - counts.trainable == model.model.vision_tower.num_parameters()


@pytest.mark.parametrize(("kind", "reason"), [("blip-2", "needs an image"), ("paligemma", "attend to later ones")])
def test_a_multimodal_model_that_is_no_causal_lm_is_refused_for_the_true_reason(tmp_path, kind, reason):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=reason):
        open_model(str(tmp_path), "policy", "policy", None)
