"""A run's LoRA adapters as peft stores them, and their initial weights. These are the same on both back ends."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from aligner.backends.hf.lora_targets import linear_layers, target_layers
from aligner.config.sections import LoraTuningConfig
from aligner.models.model_files import ModelFiles
from aligner.models.peft_folder import STORED_PREFIX
from aligner.models.template_files import write_template
from aligner.tensor_files import NamedTensors, write_tensors

_NO_FILE_SIZE_LIMIT = 2**62  # peft reads an adapter from a single file


class AdapterFiles:
    """Weights are named as in `model.layers.0.mlp.up_proj.lora_A.weight`, and a critic's head is `score.weight`."""

    def __init__(self, model: PreTrainedModel, files: ModelFiles, lora: LoraTuningConfig) -> None:
        """`model` has no adapters yet, and needs no weights."""
        from peft import LoraConfig

        self.targets = target_layers(model, lora)
        self._tokenizer = files.tokenizer
        source = Path(files.whole_source)
        is_critic = files.purpose == "critic"
        self.config = LoraConfig(
            r=lora.adapter_dim,
            lora_alpha=lora.alpha or lora.adapter_dim,
            target_modules=self.targets,
            fan_in_fan_out=isinstance(model.get_submodule(self.targets[0]), Conv1D),
            task_type="SEQ_CLS" if is_critic else "CAUSAL_LM",
            modules_to_save=["score"] if is_critic else None,
            base_model_name_or_path=str(source.resolve()) if source.exists() else files.whole_source,
        )
        # peft has turned this into a set, whose order would differ from run to run.
        self.config.target_modules = sorted(self.targets)

    def write(self, weights: NamedTensors, folder: Path) -> None:
        """Write the files that `PeftModel.from_pretrained` reads."""
        stored = ((STORED_PREFIX + name, weight) for name, weight in weights)
        write_tensors(stored, folder, "adapter_model", file_bytes=_NO_FILE_SIZE_LIMIT)
        self.config.save_pretrained(str(folder))
        write_template(folder, self._tokenizer.template)  # the run may have replaced the base model's


def read_adapter_weights(folder: Path) -> dict[str, Tensor]:
    stored = load_file(folder / "adapter_model.safetensors")
    return {name.removeprefix(STORED_PREFIX): weight for name, weight in stored.items()}


def draw_initial_a(model: PreTrainedModel, lora: LoraTuningConfig, seed: int) -> dict[str, Tensor]:
    """Each layer's A. Layers that take no adapter draw one too, so that leaving them out changes no other."""
    generator = torch.Generator().manual_seed(seed)
    initial_a = {}
    for name, targets in linear_layers(model, lora.layer_selection).items():
        if targets.intersection(lora.target_modules):
            layer = model.get_submodule(name)
            inputs = layer.nx if isinstance(layer, Conv1D) else layer.in_features
            initial_a[name] = nn.init.xavier_normal_(torch.empty(lora.adapter_dim, inputs), generator=generator)
    return initial_a
