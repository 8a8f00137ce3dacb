"""The CPU's attention for long rows, against the formula in float64."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from aligner.backends import cpu_attention, cpu_products
from aligner.backends.row_attention import RowAttention


def states(queries, keys, heads=6, kv_heads=2, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(1, *shape, 8).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def formula(query, key, value, scale):
    key, value = (own.double().repeat_interleave(query.shape[1] // own.shape[1], 1) for own in (key, value))
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    return ((query.double() @ key.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1) @ value).to(query.dtype)


@pytest.mark.parametrize("onednn", [False, True], ids=["MKL", "oneDNN"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads"), [(1, 9, 2), (256, 256, 6), (257, 300, 1), (600, 601, 2), (20, 1000, 3)]
)
def test_outputs_and_gradients_equal_the_formulas(monkeypatch, queries, keys, kv_heads, dtype, tolerance, onednn):
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: onednn)
    inputs = states(queries, keys, kv_heads=kv_heads, dtype=dtype)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        fast = cpu_attention.causal_attention(*inputs, scale=0.3)
    expected = formula(*inputs, scale=0.3)
    gradient = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, inputs, gradient)) for output in (fast, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("onednn", [False, True], ids=["MKL", "oneDNN"])
@pytest.mark.parametrize("prefix_share", [0, 0.5])
def test_what_the_backward_pass_keeps_grows_no_faster_than_the_tokens(monkeypatch, prefix_share, onednn):
    """Rules out a mask of queries by keys, which a row had kept in every layer after a shared prompt."""
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: onednn)

    def saved_bytes(keys):
        queries = round(keys * (1 - prefix_share))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            RowAttention([queries], [keys], True, torch.device("cpu"))(*states(queries, keys), None)
        return sum(sizes)

    assert 0 < saved_bytes(2000) <= 10 * saved_bytes(200)


def test_a_call_on_another_thread_leaves_this_threads_autocast_as_it_was(monkeypatch):
    """The reference runs beside the policy. Its setting of autocast's cache would change the policy's rounding."""
    blocks = cpu_attention._blocks

    def after_another_threads_call(*arguments):
        monkeypatch.setattr(cpu_attention, "_blocks", blocks)
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(cpu_attention.causal_attention, *states(2, 3), None).result()
        return blocks(*arguments)

    monkeypatch.setattr(cpu_attention, "_blocks", after_another_threads_call)
    with torch.autocast("cpu", cache_enabled=False):
        cpu_attention.causal_attention(*states(2, 3), None)
        assert torch.is_autocast_enabled("cpu") and not torch.is_autocast_cache_enabled()
