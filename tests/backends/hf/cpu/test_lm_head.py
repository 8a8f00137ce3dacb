import pytest
import torch

from aligner.backends.hf.cpu import kernels, lm_head
from aligner.distributed.device import ComputeDevice

HAS_BF16 = kernels.available_on(ComputeDevice(torch.device("cpu"), torch.bfloat16))


@pytest.mark.parametrize("kept_logits", [0, 30 * 2000, 2**26], ids=["recomputed", "first block kept", "kept"])
@pytest.mark.parametrize("temperature", [1, 0.6])
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=pytest.mark.skipif(not HAS_BF16, reason="no bf16"))])
def test_the_blocked_head_equals_a_plain_one(monkeypatch, kept_logits, temperature, bf16):
    """Some targets are nearly certain, some lie at the ends of blocks, and every logit is far from 0."""
    monkeypatch.setattr(lm_head, "_KEPT_LOGITS", kept_logits)
    torch.manual_seed(0)
    # Eighths, whose products bf16 rounds alike in whatever order they are summed.
    hidden = (torch.randn(30, 16) * 8).round().div(8).index_fill(1, torch.tensor(0), 10).requires_grad_()
    weight = (torch.randn(4000, 16) * 8).round().div(8).index_fill(1, torch.tensor(0), 10).requires_grad_()
    targets = torch.cat([(hidden @ weight.T).argmax(1)[:25], torch.tensor([0, 1919, 1920, 3840, 3999])])
    with torch.autocast("cpu", enabled=bf16):
        fast = lm_head.logprob_and_entropy(hidden, weight, targets, temperature, entropy=True)
        logits = hidden @ weight.T
    policy = torch.distributions.Categorical(logits=logits.double() / temperature)
    torch.testing.assert_close(
        fast.T.double(), torch.stack([policy.log_prob(targets), policy.entropy()]), atol=5e-5, rtol=0
    )
    scales = torch.randn(30)
    gradients = [
        torch.autograd.grad(own @ scales, (hidden, weight)) for own in (fast[:, 0], policy.log_prob(targets).float())
    ]
    for ours, plain in zip(*gradients, strict=True):
        assert (ours - plain).norm() < (2e-2 if bf16 else 1e-4) * plain.norm()
