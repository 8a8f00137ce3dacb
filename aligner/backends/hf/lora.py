"""LoRA through peft, configured by NeMo-Aligner's keys. The model gets its adapters in place, and keeps its class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from aligner.backends.hf.adapter_files import AdapterFiles, draw_initial_a, read_adapter_weights
from aligner.backends.hf.loading import load_model
from aligner.backends.hf.model_writer import ModelWriter
from aligner.backends.named_tensors import help_to_gather
from aligner.config.sections import LoraTuningConfig
from aligner.models.model_files import ModelFiles, open_source

# Gives the whole of a tensor that may be sharded. Every rank must call it.
Gather = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class LowRankUpdate:
    """An adapter adds scale * b @ a to its layer's weight."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class Adapters:
    """Adds adapters to `model`, which change nothing until they are trained. Only they and a critic's head train."""

    def __init__(self, model: PreTrainedModel, files: ModelFiles, lora: LoraTuningConfig, seed: int) -> None:
        from peft import inject_adapter_in_model

        self._model = model
        self._files = AdapterFiles(model, files, lora)
        initial_a = draw_initial_a(model, lora, seed)
        config = deepcopy(self._files.config)
        config.target_modules = set(self._files.targets)
        config.modules_to_save = None  # peft would put a copy in the head's place
        inject_adapter_in_model(config, model)
        del model.peft_config  # the model is exported with merged weights, as a plain model
        self._layers = {name: model.get_submodule(name) for name in self._files.targets}
        if files.purpose == "critic":
            model.score.requires_grad_(True)
        self._initialize(initial_a)
        self._initial_weights = {name: parameter.detach().clone() for name, parameter in self._trainable_parameters()}
        model.eval()

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """peft's public `enable_adapters` would also change `requires_grad`, which FSDP does not expect."""
        try:
            for layer in self._layers.values():
                layer._disable_adapters = True
            yield
        finally:
            for layer in self._layers.values():
                layer._disable_adapters = False

    def merged_weights(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """The weights of a model without adapters that computes the same function.

        They are in float32, since bf16 would round a small update away. peft's own merge would change the model in
        place, and cannot gather shards.
        """
        for name, weight in self.base_weights(gather):
            layer_name = name.removesuffix(".weight")
            if layer_name in self._layers:
                yield name, weight.float() + self._weight_update(layer_name, gather)
            else:
                yield name, weight.float()

    def base_weights(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """The weights under the names that they have without adapters, and with none merged into them."""
        for name, parameter in self._model.named_parameters():
            if ".lora_" not in name:
                yield name.replace(".base_layer.", "."), gather(parameter.detach())

    def updates(self, gather: Gather) -> dict[str, LowRankUpdate]:
        """By the name of the layer."""
        return {name: self._update(name, gather) for name in self._layers}

    def save(self, folder: Path, gather: Gather, is_writer: bool) -> None:
        """Write the files that `PeftModel.from_pretrained` reads. A rank that does not write still helps to gather."""
        tensors = ((_stored_name(name), gather(parameter.detach())) for name, parameter in self._trainable_parameters())
        if is_writer:
            self._files.write(tensors, folder)
        else:
            help_to_gather(tensors)

    def read(self, folder: Path | None) -> dict[str, Tensor]:
        """The weights that `save` wrote, by parameter name. Without a folder, the initial weights."""
        if folder is None:
            return self._initial_weights
        stored = read_adapter_weights(folder)
        return {name: stored[_stored_name(name)] for name in self._initial_weights}

    def _initialize(self, initial_a: dict[str, Tensor]) -> None:
        """What trains is kept in float32. Each B is zero. A and B are replaced, as they may be on the meta device."""
        for name, layer in self._layers.items():
            layer.lora_A["default"].weight = nn.Parameter(initial_a[name])
            layer.lora_B["default"].weight = nn.Parameter(torch.zeros(layer.lora_B["default"].weight.shape))
        for _, parameter in self._trainable_parameters():
            parameter.data = parameter.data.float()

    def _update(self, layer_name: str, gather: Gather) -> LowRankUpdate:
        layer = self._layers[layer_name]
        a = gather(layer.lora_A["default"].weight.detach())
        b = gather(layer.lora_B["default"].weight.detach())
        return LowRankUpdate(a, b, layer.scaling["default"])

    def _weight_update(self, layer_name: str, gather: Gather) -> Tensor:
        update = self._update(layer_name, gather)
        product = update.b @ update.a * update.scale
        return product.T if self._layers[layer_name].fan_in_fan_out else product

    def _trainable_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, parameter) for name, parameter in self._model.named_parameters() if parameter.requires_grad)


def write_merged(adapter: Path, folder: Path) -> None:
    """Merge a saved adapter into its base model, and write the resulting policy to `folder`."""
    files = open_source(str(adapter), f"The checkpoint {adapter}", "policy", max_length=None)
    model = load_model(files, torch.float32, attention=None)
    weights = ((name, parameter.detach()) for name, parameter in model.named_parameters())
    ModelWriter(model, files).write(weights, folder)


def _stored_name(name: str) -> str:
    return name.replace(".default.", ".")
