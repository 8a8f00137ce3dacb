import numpy as np
import pytest
import torch

from aligner.errors import NonFinite
from aligner.generation.builtin.sampling import _draw, fixed_point_cumsum, read_samples
from tests.support import backends


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("top_k:0", [0.1, 0.4, 0.2, 0.3]),
        ("top_k:2", [0, 4 / 7, 0, 3 / 7]),
        ("top_p:0.8", [0, 4 / 9, 2 / 9, 3 / 9]),
        ("temperature:0.5", [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(models, settings, expected):
    sampler = backends.rules(models.policy, f"sampling_params={{{settings}}}").sampler
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3] + [0] * 12 + [5.0]] * 1000).log()  # the last id has no token
    uniforms = np.linspace(0, 1, 1000, endpoint=False)
    tokens, _ = read_samples(sampler(logits, uniforms, may_end=[True] * 1000, seen=[[]] * 1000))
    np.testing.assert_allclose(np.bincount(tokens) / 1000, expected, atol=2e-3)


@pytest.mark.parametrize(
    "logits", [[torch.nan] * 16, [0] * 15 + [torch.inf], [0] * 16 + [torch.inf], [-torch.inf] * 16]
)
def test_non_finite_logits_stop_the_run(models, logits):
    sampler = backends.rules(models.policy).sampler
    with pytest.raises(NonFinite):
        read_samples(sampler(torch.tensor([logits]), uniforms=[0.5], may_end=[True], seen=[[]]))


def test_the_running_sum_of_gpus_equals_that_of_cpus_and_keeps_the_long_tail():
    probabilities = (4 * torch.randn(4, 150_000, generator=torch.Generator().manual_seed(0))).softmax(-1)
    expected = probabilities.cumsum(-1, dtype=torch.float64)
    torch.testing.assert_close(fixed_point_cumsum(probabilities), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("vocabulary", [5, 256, 1000, 50_257])
def test_drawing_by_blocks_gives_the_tokens_of_one_running_sum_and_none_that_has_no_probability(vocabulary):
    random = np.random.default_rng(0)
    probabilities = torch.tensor(4 * random.standard_normal((200, vocabulary)), dtype=torch.float32).softmax(-1)
    probabilities[:, : vocabulary // 3] = probabilities[:, -vocabulary // 3 :] = 0
    uniforms = [0, 1 - 2**-53, *random.random(198)]
    tokens = _draw(probabilities, uniforms).numpy()
    cumulative = probabilities.double().cumsum(-1).numpy()
    expected = [
        np.searchsorted(row, uniform * row[-1], "right") for row, uniform in zip(cumulative, uniforms, strict=True)
    ]
    np.testing.assert_array_equal(tokens[2:], expected[2:])
    assert (probabilities[np.arange(200), tokens] > 0).all()
