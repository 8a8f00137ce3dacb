import numpy as np
import pytest

from aligner.backends.hf.cpu import kernels
from aligner.backends.packed_rows import PackedRows
from tests.backends.test_scoring import SAMPLES
from tests.support import backends, tiny


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_lm_head_sees_response_positions_only(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(kernels, "available_on", lambda compute: False)  # the kernels would bypass the hook
    backend = backends.policy(tiny.save_model(tmp_path, kind))
    seen = []
    lm_head = backend._runner.model.lm_head
    lm_head.register_forward_hook(lambda _, inputs, logits: seen.append(logits[..., 0].numel()))
    backend.score([backends.row(*sample) for sample in SAMPLES])
    assert sum(seen) == sum(len(tokens) - start for tokens, start in SAMPLES)


def test_a_shared_prompt_is_packed_once():
    rows = [np.array([1, 3, 4, 5, 6, last]) for last in (7, 8, 9)]
    assert PackedRows(rows).tokens.tolist() == [1, 3, 4, 5, 6, 7, 8, 9]
