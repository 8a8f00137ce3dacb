import json

import pytest
import torch
from safetensors.torch import load_file

from aligner import tensor_files
from tests.support import backends, plain, tiny


def test_a_large_model_is_written_in_several_files(models, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "_MAX_FILE_BYTES", 5000)
    expected = plain.causal(models.policy)
    tensor_files.write_tensors(expected.named_parameters(), tmp_path, "model")
    expected.config.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    torch.testing.assert_close(plain.causal(tmp_path).state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert backends.policy(tmp_path, "model.backend=megatron").digest() == backends.policy(models.policy).digest()


@pytest.mark.parametrize("file_bytes", [None, 30])
def test_streamed_files_hold_what_safetensors_would_write(tmp_path, file_bytes):
    """With tensors that come in another order than their placeholders, and odd sizes that could misalign the next."""
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.arange(5, dtype=torch.bfloat16),
        "scalar": torch.tensor(7),
        "transposed é": torch.arange(6.0).view(2, 3).T,
        "empty": torch.empty(0, 4),
    }
    placeholders = {name: tensor.to("meta") for name, tensor in tensors.items()}
    tensor_files.stream_tensors(reversed(tensors.items()), placeholders, tmp_path / "a", "model", file_bytes)
    tensor_files.write_tensors(tensors.items(), tmp_path / "b", "model", file_bytes)
    names = sorted(path.name for path in (tmp_path / "b").iterdir())
    assert names == sorted(path.name for path in (tmp_path / "a").iterdir()) and len(names) == (3 if file_bytes else 1)
    read = {}
    for name in names:
        if name.endswith(".json"):
            assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()
        else:
            read |= load_file(tmp_path / "a" / name)
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)
