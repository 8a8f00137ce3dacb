"""The CPU kernels run where the table of architectures says so, and change results only by rounding."""

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from aligner.backends import cpu_attention, cpu_products
from aligner.backends.hf.cpu import (
    cache_attention,
    decode_layers,
    kernels,
    lean_attention,
    lean_layers,
    lm_head,
    matmul,
)
from aligner.distributed.device import ComputeDevice
from aligner.models.architectures import ARCHITECTURES
from tests.backends.test_scoring import PACKABLE, SAMPLES
from tests.support import backends, plain, tiny

ROWS = [backends.row(tokens, 2) for tokens in ([1, 3, 4, 5, 2], [1, 6, 7, 2], [1, 8, 9, 10, 11, 2])]
LOSS = backends.objective(
    [np.full(row.num_outputs, -2.5) for row in ROWS],
    [np.ones(row.num_outputs) for row in ROWS],
    "ratio_eps=10",
)
LORA = "model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all]}}"
LAYERS = tiny.SIZES["num_hidden_layers"]


def save_model_with_random_norms(folder, kind):
    """Norms of all ones and biases of all zeros would hide a mix-up. Giving a vocabulary size makes them random."""
    return tiny.save_model(folder, kind, vocab_size=len(tiny.PIECES))


def record_calls(monkeypatch, owner, name):
    """Returns a list that grows by one item with each call of that method."""
    calls = []
    method = getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return calls


@pytest.mark.parametrize("onednn", [False, True], ids=["MKL", "oneDNN"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ["model.ppo.sampling_params.temperature=0.7"]),
        ("llama", ["model.activations_checkpoint_granularity=full", "model.peft.peft_scheme=lora"]),
        ("llama", ["model.peft={peft_scheme:lora,lora_tuning:{target_modules:[attention_dense]}}"]),
        ("qwen2", []),
        ("qwen3", []),
        ("qwen3", [LORA]),
        ("gpt2", []),
        ("gpt2", [LORA]),
        ("opt", []),
        ("mixtral", []),
    ],
)
def test_the_cpu_kernels_agree_with_plain_transformers(tmp_path, monkeypatch, kind, settings, onednn):
    monkeypatch.setattr(matmul, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: onednn)
    monkeypatch.setattr(cpu_products, "_MIN_ELEMENTS_TO_SHUFFLE", 1)
    monkeypatch.setattr(cpu_attention, "_MIN_SCORES", 12)
    monkeypatch.setattr(cache_attention, "_BLOCK", 2)
    monkeypatch.setattr(lm_head, "_VOCABULARY_BLOCK", 5)
    monkeypatch.setattr(lm_head, "_KEPT_LOGITS", 100)
    monkeypatch.setattr("aligner.backends.chunks.LOGITS_AT_ONCE", 100)
    folder = save_model_with_random_norms(tmp_path / "model", kind)
    settings = [*settings, "model.optim={name:sgd,lr:1}"]
    fast = backends.policy(folder, *settings)
    frozen = backends.policy(folder, *settings, frozen=True)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "available_on", lambda compute: False)
        usual = backends.policy(folder, *settings)
    np.testing.assert_allclose(frozen.score(ROWS)[2][:, 0], usual.score(ROWS)[2][:, 0], atol=1e-5)
    np.testing.assert_allclose(fast.score(ROWS)[2], usual.score(ROWS)[2], atol=1e-5)
    for backend in (fast, usual) * 2:
        backends.generate(backend, backends.rules(folder), [[1, 3]])  # it must leave no prepacked weights behind
        backend.train_step(ROWS, LOSS, 1.0)
    torch.testing.assert_close(dict(fast.named_weights()), dict(usual.named_weights()), atol=1e-5, rtol=0)
    fast.export(tmp_path / "trained")
    for completion in backends.generate(fast, backends.rules(folder), [[1, 3]] * 3):
        expected = plain.logprobs(plain.causal(tmp_path / "trained"), [1, 3, *completion.tokens], 2)[0]
        np.testing.assert_allclose(completion.logprobs, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("kind", PACKABLE)
def test_lean_layers_run_where_the_table_says_and_give_the_plain_gradients(tmp_path, monkeypatch, kind):
    norm_calls = record_calls(monkeypatch, lean_layers._RMSNorm, "backward")
    mlp_calls = record_calls(monkeypatch, lean_layers._SwiGLUAndDownProjection, "backward")
    rope_calls = record_calls(monkeypatch, lean_attention._Rope, "backward")
    folder = save_model_with_random_norms(tmp_path, kind)
    backend = backends.policy(folder, "model.optim={name:sgd,lr:1,weight_decay:0}", "trainer.ppo.gradient_clip_val=0")
    rows = [backends.row(*sample) for sample in SAMPLES]
    result = backend.train_step(rows, lambda outputs, _: outputs[:, 0].sum() / 20, 1.0)

    reference = plain.causal(folder)
    if ARCHITECTURES[kind].lean_layers:
        norms = [name for name, _ in reference.named_modules() if name.endswith("norm")]
        assert len(norm_calls) == len(norms) > 0
        assert len(mlp_calls) == LAYERS
    else:
        assert norm_calls == mlp_calls == []
    assert len(rope_calls) == (2 * LAYERS if ARCHITECTURES[kind].fast_decoding else 0)
    logprobs = torch.cat([plain.logprobs(reference, *sample)[0] for sample in SAMPLES])
    np.testing.assert_allclose(np.concatenate(result.outputs)[:, 0], logprobs.detach(), atol=2e-5)
    (logprobs.sum() / 20).backward()
    expected = {name: weight - weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(dict(backend.named_weights()), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "smollm3"])
def test_in_bf16_the_kernels_gradients_are_about_as_exact_as_plain_autocasts(tmp_path, kind):
    folder = save_model_with_random_norms(tmp_path, kind)
    settings = "model.optim={name:sgd,lr:1,weight_decay:0}", "trainer.ppo.gradient_clip_val=0"
    backend = backends.policy(folder, *settings, compute=ComputeDevice(torch.device("cpu"), torch.bfloat16))
    rows = [backends.row(*sample) for sample in SAMPLES]
    scores = backend.score(rows)
    result = backend.train_step(rows, lambda outputs, _: outputs[:, 0].sum(), 1.0)
    np.testing.assert_array_equal(np.concatenate(result.outputs), np.concatenate(scores))

    def plain_step(autocast):
        model = plain.causal(folder)
        with torch.autocast("cpu", enabled=autocast):
            loss = torch.cat([plain.logprobs(model, *sample)[0] for sample in SAMPLES]).sum()
        loss.backward()
        return {name: weight - weight.grad for name, weight in model.named_parameters()}

    exact, rounded = plain_step(autocast=False), plain_step(autocast=True)
    errors = {name: (weight - exact[name]).norm() for name, weight in backend.named_weights()}
    ratios = [(error / (rounded[name] - exact[name]).norm()).item() for name, error in errors.items()]
    assert np.median(ratios) < 2
    assert max(ratios) < 5  # the error in a vector of eight numbers varies widely


@pytest.mark.parametrize("kind", PACKABLE)
@torch.no_grad()
def test_fused_layers_decode_where_the_table_says_and_give_the_plain_logprobs(tmp_path, monkeypatch, kind):
    fused_calls = record_calls(monkeypatch, decode_layers._FusedLayer, "__call__")
    folder = save_model_with_random_norms(tmp_path, kind)
    prompts = [[1, 3], [1, 4, 5, 6, 7], [1, 4, 5, 6, 8]]
    rules = backends.rules(folder, "length_params.min_length=4")
    completions = backends.generate(backends.policy(folder), rules, prompts)

    steps = max(len(completion.tokens) for completion in completions)
    assert len(fused_calls) == (steps * LAYERS if ARCHITECTURES[kind].fast_decoding else 0)
    reference = plain.causal(folder)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain.logprobs(reference, [*prompt, *completion.tokens], len(prompt))[0]
        np.testing.assert_allclose(completion.logprobs, expected, atol=5e-5)


@pytest.mark.parametrize("settings", [[], [LORA]], ids=["all weights", "LoRA"])
def test_decoding_in_bf16_casts_no_weight_again_for_each_token(tmp_path, settings):
    folder = tiny.save_model(tmp_path)
    backend = backends.policy(folder, *settings, compute=ComputeDevice(torch.device("cpu"), torch.bfloat16))

    def casts_of_weights(tokens):
        rules = backends.rules(folder, f"length_params.min_length={tokens}", max_length=tokens)
        with torch.profiler.profile(record_shapes=True) as profile:
            backends.generate(backend, rules, [[1, 3]])
        shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
        return sum(len(shape) == 2 and shape[0] > 2 for shape in shapes)  # activations have two rows at most

    assert casts_of_weights(3) == casts_of_weights(6) > 0


@pytest.mark.parametrize("small", [1e-6, 0.0])
def test_a_norm_with_a_tiny_weight_has_the_plain_gradients(small):
    torch.manual_seed(0)
    norm = torch.nn.RMSNorm(8, 1e-5)
    norm.weight.data[3] = small
    norm.variance_epsilon = 1e-5  # transformers' name for it
    hidden = torch.randn(1, 5, 8, requires_grad=True)
    gradient = torch.randn(1, 5, 8)
    fast = torch.autograd.grad(lean_layers._norm_forward(norm, hidden), (hidden, norm.weight), gradient)
    usual = torch.autograd.grad(norm(hidden), (hidden, norm.weight), gradient)
    torch.testing.assert_close(fast, usual)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@torch.no_grad()
def test_rows_that_read_one_copy_of_their_prompt_give_the_plain_logprobs(tmp_path, monkeypatch, kind, dtype, tolerance):
    """Rows end raggedly, so the copy's owner leaves, its slot is reused, and rows of its prompt join later."""
    monkeypatch.setattr(cache_attention, "_BLOCK", 4)
    folder = save_model_with_random_norms(tmp_path, kind)
    prompts = [[1, 3, 4, 5, 6, 7, 8, 9, 10]] * 7 + [[1, 3, 4, 5, 6, 7, 8, 9]] * 6 + [[1, 5]] * 2
    backend = backends.policy(folder, compute=ComputeDevice(torch.device("cpu"), dtype))
    rules = backends.rules(folder, "sampling_params.end_strings=[d,e]", max_length=20)
    completions = backends.generate(backend, rules, prompts, max_rows=5)
    assert len({len(completion.tokens) for completion in completions}) > 3
    reference = plain.causal(folder)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = plain.logprobs(reference, [*prompt, *completion.tokens], len(prompt))[0]
        np.testing.assert_allclose(completion.logprobs, expected, atol=tolerance)


def test_a_row_reads_its_prompt_from_the_first_row_that_has_it():
    keys, values = cache_attention.new_cache(slots=2, kv_heads=1, length=100, head_size=8)
    for states in (keys, values):
        states.copy_(torch.randn(states.shape[1:], generator=torch.Generator().manual_seed(0)))
        states[1, :, :64] = torch.nan
    attention = cache_attention.CacheAttention(keys, 2, np.array([90, 90]), np.array([0, 0]), np.array([70, 70]))
    first, second = attention(torch.ones(1, 2, 2, 8), keys, values, None)[0]
    assert torch.equal(first, second)


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_keep_their_addresses_and_nothing_of_the_last_step(tmp_path, monkeypatch, tied):
    folder = tiny.save_model(tmp_path, tie_word_embeddings=tied)
    settings = "model.optim={name:sgd,lr:1}", "model.micro_batch_size=1"
    fast = backends.policy(folder, *settings)
    addresses = []
    with register_optimizer_step_post_hook(
        lambda *_: addresses.append([weight.grad.data_ptr() for weight in fast._runner.model.parameters()])
    ):
        for rows in (ROWS, ROWS[:1]):
            fast.train_step(rows, LOSS, 1.0)
    assert addresses[0] == addresses[1]
    monkeypatch.setattr(kernels, "available_on", lambda compute: False)
    usual = backends.policy(folder, *settings)
    for rows in (ROWS, ROWS[:1]):
        usual.train_step(rows, LOSS, 1.0)
    torch.testing.assert_close(dict(fast.named_weights()), dict(usual.named_weights()), atol=1e-5, rtol=0)
