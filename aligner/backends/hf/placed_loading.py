"""Lets a rank put each weight where it belongs as soon as that is read, so that the host never holds a whole model.

from_pretrained still does the reading, since it knows how each architecture is named, fused and quantized on disk.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import PreTrainedModel

# Returns what the model is to hold instead of the weight that was read.
Place = Callable[[nn.Parameter], nn.Parameter]


@contextmanager
def placing_weights(place: Place, empty_model: PreTrainedModel) -> Iterator[None]:
    """Applies to the matrices that from_pretrained reads on this thread, for a model like `empty_model`.

    Tied weights stay as they were read, because transformers compares their values. So does a head, which may be reset.
    """
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # otherwise transformers reads ahead without limit
    tied = {name for pair in empty_model.all_tied_weights_keys.items() for name in pair}
    parameters = empty_model.named_parameters(remove_duplicate=False)
    kept_shapes = {weight.shape for name, weight in parameters if name in tied or name.startswith("score.")}
    thread = threading.current_thread()

    def on_assignment(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
        was_read = threading.current_thread() is thread and getattr(weight, "_is_hf_initialized", False)
        if not was_read or type(weight) is not nn.Parameter or weight.ndim < 2 or weight.shape in kept_shapes:
            return None
        placed = place(weight)
        vars(placed)["_is_hf_initialized"] = True
        return placed

    with register_module_parameter_registration_hook(on_assignment):  # type: ignore[arg-type]
        yield
