"""RMSNorms and gated MLPs that keep fewer activations for the backward pass, and read their data fewer times."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers import PreTrainedModel

from aligner.backends.cpu_products import product, weight_gradient
from aligner.backends.hf.cpu.lean_attention import attention_forward
from aligner.backends.hf.cpu.matmul import project
from aligner.models.architectures import architecture_of

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def install(model: PreTrainedModel, packed: bool) -> None:
    """Replace the forward methods of the model's norms, MLPs and attention, as far as its architecture allows."""
    architecture = architecture_of(model.config)
    if not architecture.lean_layers:
        return
    for module in model.modules():
        class_name = type(module).__name__
        if class_name.endswith("RMSNorm"):
            module.forward = partial(_norm_forward, module)
        elif class_name.endswith("MLP") and model.config.hidden_act == "silu":
            module.forward = partial(_mlp_forward, module)
        elif class_name.endswith("Attention") and packed and architecture.fast_decoding:
            module.forward = partial(attention_forward, module)


def inverse_rms(hidden: Tensor, epsilon: float) -> Tensor:
    """1 / sqrt(mean(hidden²) + epsilon) over the last dimension, with no temporary as large as `hidden`."""
    norm = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True)
    return norm.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()


def _norm_forward(norm: "LlamaRMSNorm", hidden: Tensor) -> Tensor:
    if not hidden.dtype == norm.weight.dtype == torch.float32:  # an output in bf16 cannot stand for the input
        return type(norm).forward(norm, hidden)
    return _RMSNorm.apply(hidden, norm.weight, norm.variance_epsilon)


def _mlp_forward(mlp: "LlamaMLP", hidden: Tensor) -> Tensor:
    gate, up = project(hidden, mlp.gate_proj, mlp.up_proj)
    down_proj = mlp.down_proj
    if torch.is_grad_enabled() and type(down_proj) is nn.Linear and down_proj.bias is None:
        return _SwiGLUAndDownProjection.apply(gate, up, down_proj.weight.to(gate.dtype))
    return down_proj(_SwiGLU.apply(gate, up))


class _RMSNorm(torch.autograd.Function):
    """Saves its output in place of its input, because the next layer saves that output anyway.

    The backward pass then divides by the weight. If a weight is too small for that, the input is saved after all.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = inverse_rms(hidden, epsilon)
        output = (hidden * scale).mul_(weight)
        ctx.saved_output = any(ctx.needs_input_grad) and bool(weight.abs().min() > 1e-8)
        ctx.save_for_backward(output if ctx.saved_output else hidden, weight, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        saved, weight, scale = ctx.saved_tensors
        normalized = saved / weight if ctx.saved_output else saved * scale
        grad_weight_per_token = grad_output * normalized
        # Scaling the input changes nothing, so the part of the gradient that lies along `normalized` is removed.
        correction = (grad_weight_per_token @ weight)[..., None] / -len(weight)
        grad_hidden = (grad_output * weight).addcmul_(normalized, correction).mul_(scale)
        grad_weight = grad_weight_per_token.flatten(0, -2).sum(0)
        return grad_hidden, grad_weight, None


class _SwiGLU(torch.autograd.Function):
    """silu(gate) * up. The backward pass recomputes silu(gate), so that is not saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad_output * up, gate)
        grad_up = silu(gate).mul_(grad_output)
        return grad_gate, grad_up


class _SwiGLUAndDownProjection(torch.autograd.Function):
    """The projection's input is not saved either. The backward pass recomputes it, as it needs silu(gate) anyway."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activated = silu(gate)
        grad_swiglu = product(grad_output, weight)
        grad_weight = None
        if ctx.needs_input_grad[2]:
            grad_weight = weight_gradient(grad_output, activated * up)
        # These overwrite `activated` and then `grad_swiglu`, so their order matters.
        grad_up = activated.mul_(grad_swiglu)
        grad_gate = torch.ops.aten.silu_backward(grad_swiglu.mul_(up), gate)
        return grad_gate, grad_up, grad_weight
