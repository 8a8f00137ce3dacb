"""A back end's scores equal those of plain transformers on one unpadded row at a time."""

import numpy as np
import pytest
import torch

from aligner.backends import chunks
from aligner.backends.interfaces import Row
from aligner.models.architectures import ARCHITECTURES
from tests.support import backends, plain, tiny

PACKABLE = tuple(name for name, row in ARCHITECTURES.items() if row.packing == "causal")
PACKABLE_ENCODERS = tuple(name for name, row in ARCHITECTURES.items() if row.packing == "bidirectional")
PADDED = ("gemma2", "cohere", "opt", "bloom", "olmoe", "mamba")  # some architectures with no row in the table
LONG = [1, 5, 2, 6, 7, 8, 9, 3, 2]
# Tokens and prompt lengths. The first four rows have lengths 9, 2, 7 and 3. Of the other three, one shares a prefix
# with the first row, one lies inside it, and one equals it.
SAMPLES = [
    (LONG, 4),
    ([1, 2], 1),
    ([1, 4, 4, 9, 3, 5, 6], 6),
    ([1, 7, 8], 1),
    ([*LONG[:6], 4, 4], 4),
    (LONG[:6], 2),
    (LONG, 5),
]


@pytest.mark.parametrize("kind", PACKABLE + PADDED)
@pytest.mark.parametrize("limit", ["model.max_tokens_per_pass=100", "model.ppo.forward_micro_batch_size=2"])
@torch.no_grad()
def test_each_row_gets_the_logprobs_of_plain_transformers(tmp_path, monkeypatch, kind, limit):
    """Rules out scores that depend on padding or on a row's neighbours, and outputs that go to the wrong row."""
    monkeypatch.setattr(chunks, "LOGITS_AT_ONCE", 5 * len(tiny.PIECES))
    backend = backends.policy(tiny.save_model(tmp_path, kind), limit, "model.ppo.sampling_params.temperature=0.5")
    reference = plain.causal(tmp_path)
    for sample, outputs in zip(SAMPLES, backend.score([backends.row(*sample) for sample in SAMPLES]), strict=True):
        np.testing.assert_allclose(outputs, torch.stack(plain.logprobs(reference, *sample, 0.5), 1), atol=2e-5)


@pytest.mark.parametrize(
    ("kind", "pad"),
    [
        ("gpt2", None),
        ("llama", tiny.EOS),
        ("opt", None),
        ("bert", None),
        ("albert", 0),
        *((kind, 2) for kind in PACKABLE_ENCODERS),
    ],
)
@torch.no_grad()
def test_rewards_are_read_at_the_last_token_whatever_the_pad(tmp_path, kind, pad):
    """Rules out taking an EOS for padding when both have one id, and padding that shifts learned positions."""
    backend = backends.reward(tiny.save_model(tmp_path, kind, labels=3, pad_token_id=pad))
    reference = plain.classifier(tmp_path)
    reference.config.pad_token_id = None
    scores = backend.score([Row(np.array(tokens), len(tokens) - 1) for tokens, _ in SAMPLES])
    expected = [plain.reward(reference, tokens).numpy() for tokens, _ in SAMPLES]
    np.testing.assert_allclose(np.concatenate(scores), expected, atol=1e-5)
