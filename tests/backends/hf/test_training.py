import weakref

import numpy as np
import pytest
import torch

from aligner.algorithm.objectives import ValueLoss
from aligner.algorithm.readout import HeadReadout
from aligner.backends import chunks
from aligner.backends.interfaces import Row, roll_back_on_error
from aligner.distributed.device import ComputeDevice
from aligner.errors import NonFinite
from tests.backends.test_scoring import SAMPLES
from tests.support import backends, plain, tiny

SGD = ("model.optim={name:sgd,lr:0.1,weight_decay:0}", "trainer.ppo.gradient_clip_val=0")
ROWS = [backends.row(*sample) for sample in SAMPLES]


def raise_logprobs(outputs, rows):
    return -(outputs[:, 0] + 0.1 * outputs[:, 1]).sum() / 20


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize(
    "setting",
    [
        "model.seed=1",
        "model.micro_batch_size=1",
        "model.max_tokens_per_pass=12",
        "model.activations_checkpoint_granularity=full",
    ],
)
def test_an_update_equals_plain_autograd_whatever_the_micro_batches(tmp_path, monkeypatch, kind, setting):
    monkeypatch.setattr(chunks, "LOGITS_AT_ONCE", 5 * len(tiny.PIECES))
    backend = backends.policy(tiny.save_model(tmp_path, kind), *SGD, setting, "model.ppo.entropy_bonus=0.1")
    backend.train_step(ROWS, raise_logprobs, 0.5)
    reference = plain.causal(tmp_path)
    sum(raise_logprobs(torch.stack(plain.logprobs(reference, *sample), 1), []) for sample in SAMPLES).backward()
    expected = {name: weight - 0.05 * weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(dict(backend.named_weights()), expected, atol=1e-6, rtol=0)


def test_activation_checkpointing_recomputes_each_layer(models):
    backend = backends.policy(models.policy, "model.activations_checkpoint_granularity=full")
    calls = []
    backend._runner.model.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    backend.train_step(ROWS, raise_logprobs, 1.0)
    assert len(calls) == 2


@pytest.mark.parametrize("size", [1, 2])
def test_the_loss_is_a_mean_over_the_global_batchs_tokens(models, size):
    """Rules out a mean of rows' or micro-batches' means: one token with loss 10 and nine with loss 0 give 1."""
    backend = backends.policy(models.policy, f"model.micro_batch_size={size}")
    rows = [backends.row([1, 3], 1), backends.row([1] + [4] * 9, 1)]
    old = [outputs[:, 0] for outputs in backend.score(rows)]
    loss = backends.objective(old, [np.array([-10.0]), np.zeros(9)])
    assert backend.train_step(rows, loss, 1.0).loss == pytest.approx(1.0, abs=1e-5)


def test_bf16_keeps_float32_weights_only_for_what_trains(models):
    bf16 = ComputeDevice(torch.device("cpu"), torch.bfloat16)
    trained = backends.policy(models.policy, compute=bf16)
    frozen = backends.policy(models.policy, compute=bf16, frozen=True)
    exact = np.concatenate(backends.policy(models.policy).score(ROWS))[:, 0]
    for backend, dtype in ((trained, torch.float32), (frozen, torch.bfloat16)):
        assert {weight.dtype for name, weight in backend.named_weights() if "_proj" in name} == {dtype}
        assert 1e-5 < np.abs(np.concatenate(backend.score(ROWS))[:, 0] - exact).max() < 0.1
    before = trained.digest()
    trained.train_step(ROWS, raise_logprobs, 1.0)
    assert trained.digest() != before
    assert len(backends.generate(trained, backends.rules(models.policy), [[1, 3], [1, 4, 5]])) == 2


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "opt", "bloom", "glm4_moe", "mamba"])
def test_in_bf16_the_reference_gives_exactly_the_initial_policys_logprobs(tmp_path, kind):
    """Rules out a KL at step 1, which as an absolute value would penalize length."""
    bf16 = ComputeDevice(torch.device("cpu"), torch.bfloat16)
    folder = tiny.save_model(tmp_path, kind, vocab_size=17)
    policy, reference = (backends.policy(folder, compute=bf16, frozen=frozen).score(ROWS) for frozen in (False, True))
    np.testing.assert_array_equal(np.concatenate(policy)[:, 0], np.concatenate(reference)[:, 0])


@pytest.mark.parametrize("kind", ["gpt2", "cohere"])  # transformers has no classifier for the second
def test_a_zero_head_has_its_own_learning_rate_and_survives_a_checkpoint(tmp_path, kind):
    backend = backends.critic(tiny.save_model(tmp_path / "lm", kind), "model.optim={lr:1e-4,weight_decay:0}")
    rows = [Row(np.array([1, 3, 4]), first=0)]
    ones = [np.ones(3)]
    assert not backend.score(rows)[0].any()
    backend.train_step(rows, ValueLoss([np.zeros(3)], ones, ones, 0.2, HeadReadout(1, None, 0.0, 1.0)), 1.0)
    assert dict(backend.named_weights())["score.weight"].abs().max().item() == pytest.approx(2e-3, rel=1e-3)
    trained = backend.score(rows)[0]
    backend.export(tmp_path / "out")
    backend.load(weights=None, optimizer=None)
    assert not backend.score(rows)[0].any()
    backend.load(tmp_path / "out", optimizer=None)
    np.testing.assert_array_equal(backend.score(rows)[0], trained)
    np.testing.assert_array_equal(backends.critic(tmp_path / "out").score(rows)[0], trained)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_loaded_model_continues_bit_for_bit(tmp_path, kind):
    folder = tiny.save_model(tmp_path / "lm", kind)
    first = backends.policy(folder, "model.optim.lr=0.01")
    second = backends.policy(folder, "model.optim.lr=0.01")
    first.train_step(ROWS, raise_logprobs, 1.0)
    first.export(tmp_path / "weights")
    first.save_optimizer(tmp_path / "optimizer")
    second.load(tmp_path / "weights", tmp_path / "optimizer")
    for backend in (first, second):
        backend.train_step(ROWS[:3], raise_logprobs, 1.0)
    assert first.digest() == second.digest()


def test_a_non_finite_loss_changes_nothing_and_earlier_steps_can_be_undone(models):
    failing = backends.policy(models.policy, "model.optim.lr=0.01")
    unbroken = backends.policy(models.policy, "model.optim.lr=0.01")
    with pytest.raises(NonFinite), roll_back_on_error(failing):
        failing.train_step(ROWS[:2], raise_logprobs, 1.0)
        before = failing.digest()
        try:
            failing.train_step(ROWS, lambda outputs, rows: outputs.sum() * torch.nan, 1.0)
        finally:
            assert failing.digest() == before
    for backend in (failing, unbroken):
        backend.train_step(ROWS, raise_logprobs, 1.0)
    assert failing.digest() == unbroken.digest()


def test_a_micro_batchs_graph_is_gone_before_the_next_forward_pass(models):
    """Its nodes would split the heap's free space, and the process would grow by half of the activations."""
    backend = backends.policy(models.policy, "model.micro_batch_size=1")
    nodes = []
    still_alive = []
    model = backend._runner.model.base_model
    model.register_forward_pre_hook(lambda *_: still_alive.append(sum(node() is not None for node in nodes)))
    model.norm.register_forward_hook(lambda _, inputs, output: nodes.append(weakref.ref(output.grad_fn)))
    backend.train_step(ROWS, raise_logprobs, 1.0)
    assert still_alive == [0] * len(ROWS)
