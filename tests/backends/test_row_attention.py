"""What FlashAttention is told about a pack. It has no CPU kernel, so a plain one with its contract runs here."""

import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from aligner.backends import row_attention
from aligner.backends.interfaces import Row
from tests.backends.hf.test_training import SGD, raise_logprobs
from tests.support import backends, plain, tiny

SHARED = [1, 3, 4, 5, 6]
# The rows share prefixes, and one lies wholly inside another.
SAMPLES = [([*SHARED, 7, 8, 9], 5), ([*SHARED, 7, 8, 9], 6), ([*SHARED, 10, 3], 5), ([1, 9, 4], 1)]


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []

    def plain_varlen(query, key, value, query_starts, key_starts, max_q, max_k, scale, window_size, enable_gqa):
        assert query_starts.dtype == key_starts.dtype == torch.int32 and query_starts.diff().min() > 0
        assert (max_q, max_k) == (query_starts.diff().max(), key_starts.diff().max())
        assert (len(query), len(key)) == (query_starts[-1], key_starts[-1])
        calls.append(len(query_starts) - 1)
        group = query.shape[1] // key.shape[1] if enable_gqa else 1
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        query_rows = torch.searchsorted(query_starts, torch.arange(len(query)), right=True)
        key_rows = torch.searchsorted(key_starts, torch.arange(len(key)), right=True)
        visible = query_rows[:, None] == key_rows
        if window_size == (-1, 0):
            before_end = query_starts[query_rows] - torch.arange(len(query))
            visible &= before_end[:, None] <= key_starts[key_rows] - torch.arange(len(key))
        scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)

    monkeypatch.setattr(varlen, "varlen_attn", plain_varlen)
    monkeypatch.setattr(row_attention, "fits_flash_attention", lambda query: True)
    return calls


def test_an_update_equals_plain_autograd(models, flash_calls):
    backend = backends.policy(models.policy, *SGD, "model.ppo.entropy_bonus=0.1")
    backend.train_step([backends.row(*sample) for sample in SAMPLES], raise_logprobs, 0.5)
    reference = plain.causal(models.policy)
    sum(raise_logprobs(torch.stack(plain.logprobs(reference, *sample), 1), []) for sample in SAMPLES).backward()
    expected = {name: weight - 0.05 * weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(dict(backend.named_weights()), expected, atol=1e-6, rtol=0)
    assert flash_calls == [3, 3]


def test_generation_equals_plain_transformers(models, flash_calls):
    prompts = [SHARED, SHARED, [*SHARED, 7], [1, 9]]
    completions = backends.generate(backends.policy(models.policy), backends.rules(models.policy), prompts, max_rows=3)
    reference = plain.causal(models.policy).requires_grad_(False)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected, _ = plain.logprobs(reference, [*prompt, *completion.tokens.tolist()], len(prompt))
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-5)
    assert flash_calls


def test_an_encoder_equals_plain_transformers(tmp_path, flash_calls):
    backend = backends.reward(tiny.save_model(tmp_path, "bert", labels=1))
    scores = backend.score([Row(np.array(tokens), len(tokens) - 1) for tokens, _ in SAMPLES])
    reference = plain.classifier(tmp_path).requires_grad_(False)
    np.testing.assert_allclose(np.concatenate(scores), [plain.reward(reference, row) for row, _ in SAMPLES], atol=1e-5)
    assert flash_calls == [4, 4]
