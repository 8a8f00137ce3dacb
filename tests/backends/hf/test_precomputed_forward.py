from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aligner.backends import chunks
from aligner.backends.hf.cpu import kernels
from aligner.distributed.device import ComputeDevice
from tests.support import backends, tiny

ROWS = [backends.row(tokens, 2) for tokens in ([1, 3, 4, 5, 2], [1, 6, 7, 2], [1, 8, 9, 10, 11, 2])]
LOSS = backends.objective(
    [np.full(row.num_outputs, -2.5) for row in ROWS],
    [np.ones(row.num_outputs) for row in ROWS],
    "ratio_eps=10",
)


@pytest.mark.parametrize(
    ("precomputed_rows", "forward_passes"), [(ROWS, 2), (ROWS[1:], 3)], ids=["the same rows", "other rows"]
)
def test_a_precomputed_forward_pass_changes_no_bit_and_is_not_repeated(models, precomputed_rows, forward_passes):
    settings = "model={micro_batch_size:2,optim:{lr:0.1}}"
    usual = backends.policy(models.policy, settings)
    ahead = backends.policy(models.policy, settings)
    calls = []
    ahead._runner.model.base_model.register_forward_hook(lambda *_: calls.append(1))
    with ThreadPoolExecutor(1) as other_thread:
        outputs = other_thread.submit(ahead.precompute_first_forward, precomputed_rows).result()
    np.testing.assert_allclose(outputs[0], usual.score(precomputed_rows)[0], atol=1e-5)
    assert ahead.train_step(ROWS, LOSS, 1.0).grad_norm == usual.train_step(ROWS, LOSS, 1.0).grad_norm
    assert ahead.digest() == usual.digest()
    assert len(calls) == forward_passes


def test_in_bf16_the_references_timing_changes_no_bit(models, monkeypatch):
    """The LM head runs once for each chunk. The reference ends before the policy's pass, or between two chunks."""
    monkeypatch.setattr(kernels, "available_on", lambda compute: False)  # as on a GPU
    monkeypatch.setattr(chunks, "LOGITS_AT_ONCE", 2 * len(tiny.PIECES))
    bf16 = ComputeDevice(torch.device("cpu"), torch.bfloat16)
    reference = backends.policy(models.policy, compute=bf16, frozen=True)
    after = backends.policy(models.policy, "model.optim.lr=0.1", compute=bf16)
    during = backends.policy(models.policy, "model.optim.lr=0.1", compute=bf16)
    interruptions = []

    def run_reference(*_):
        with ThreadPoolExecutor(1) as other_thread:
            interruptions.append(other_thread.submit(reference.score, ROWS).result())

    run_reference()
    after.precompute_first_forward(ROWS)
    with during._runner.model.lm_head.register_forward_hook(run_reference):
        during.precompute_first_forward(ROWS)
    assert len(interruptions) > 2
    assert during.train_step(ROWS, LOSS, 1.0).grad_norm == after.train_step(ROWS, LOSS, 1.0).grad_norm
    assert during.digest() == after.digest()


def test_loading_weights_drops_the_precomputed_forward_pass(models):
    backend = backends.policy(models.policy, "model.optim.lr=0.1")
    first = backend.train_step(ROWS, LOSS, 1.0)
    backend.precompute_first_forward(ROWS)
    backend.load(weights=None, optimizer=None)
    assert backend.train_step(ROWS, LOSS, 1.0).loss == first.loss
