"""The weights that go to vLLM are those of an export, under the same names, and are never all held at once."""

import weakref

import pytest
import torch

from aligner.backends.hf.weights import ModelWeights
from aligner.generation.vllm import transfer
from aligner.storage.full_disk import SpaceWait
from aligner.tensor_files import open_tensors
from tests.support import backends, runs, tiny

LORA = "model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all]}}"


def send(backend, folder, dtype=torch.float32):
    transfer.FileTransfer(backend, folder, dtype, SpaceWait(0)).send("v")
    return {name: tensor[:] for name, tensor in open_tensors((folder / "v").glob("*.safetensors")).items()}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", []), ("gpt_neox", []), ("mixtral", []), ("glm4_moe", []), ("llama", [LORA])],
    ids=["tied", "renamed", "fused experts", "a buffer", "merged LoRA"],
)
def test_the_files_hold_what_an_export_holds(tmp_path, kind, settings):
    backend = backends.collective_policy(tiny.save_model(tmp_path / "source", kind), *settings)
    backend.export(tmp_path / "export")
    torch.testing.assert_close(send(backend, tmp_path), runs.weights_of(tmp_path / "export"), atol=0, rtol=0)


def test_only_a_few_layers_are_gathered_at_a_time(tmp_path, monkeypatch):
    backend = backends.collective_policy(tiny.save_model(tmp_path / "source", num_hidden_layers=20))
    gathered = ModelWeights.gathered
    alive = weakref.WeakValueDictionary()
    counts = []

    def as_if_sharded(self):
        for name, weight in gathered(self):
            alive[name] = copy = weight.clone()
            counts.append(len(alive))
            yield name, copy

    monkeypatch.setattr(ModelWeights, "gathered", as_if_sharded)
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4096)
    sent = send(backend, tmp_path, torch.bfloat16)
    assert len(sent) == len(counts) == 20 * 9 + 3 and max(counts) <= 3 * 9
    assert sent["lm_head.weight"].dtype == torch.bfloat16 and len(list((tmp_path / "v").iterdir())) > 20
