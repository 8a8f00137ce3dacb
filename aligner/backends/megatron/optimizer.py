"""megatron-core's DDP and distributed optimizer.

A *main* parameter is megatron-core's name for the float32 weights, or the shard of them, that the optimizer updates.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, ParamKey, get_megatron_optimizer, get_standard_config_overrides
from megatron.core.optimizer.optimizer import ChainedOptimizer, MegatronOptimizer
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from aligner.backends.megatron.dist_checkpoint import load_dist_checkpoint
from aligner.backends.megatron.model import MegatronModel
from aligner.backends.named_tensors import host_copy
from aligner.backends.spec import TrainingSpec

_USUAL_BUCKET_SIZE = 40_000_000  # megatron-core's: the parameters that are reduced or gathered in one message
_MAIN = "main"


@dataclass(frozen=True)
class RankSnapshot:
    """A copy, in host memory, of everything that an optimizer step changes on this rank."""

    tensors: dict[str, Tensor]
    group_steps: list[int]  # Transformer Engine's Adam counts its steps in the parameter groups


class DistributedOptimizer:
    def __init__(
        self, model: MegatronModel, groups: ProcessGroupCollection, training: TrainingSpec, has_head: bool
    ) -> None:
        """Collective."""
        self._model = model
        self._groups = groups
        self._training = training
        quarter = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) // 4
        overlaps = groups.dp_cp.size() > 1
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=self.is_adam,  # megatron-core shards only Adam over the data-parallel ranks
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlaps,  # with the last micro-batch's backward pass
            overlap_param_gather=overlaps and self.is_adam,  # with the next forward pass
            bucket_size=quarter if quarter < _USUAL_BUCKET_SIZE else None,  # one bucket would overlap with nothing
        )
        self.ddp = DistributedDataParallel(model.config, ddp_config, model, pg_collection=groups)
        model.config.no_sync_func = self.ddp.no_sync
        # megatron-core nests three optimizers. A chain holds a wrapper for the experts, if there are any, and one for
        # the other parameters. Each wrapper holds a plain Adam or SGD.
        self._chain = self._build_chain(has_head)
        self._wrappers = self._chain.chained_optimizers
        self._inners: list[torch.optim.Optimizer] = [wrapper.optimizer for wrapper in self._wrappers]
        self.reset()

    @property
    def is_adam(self) -> bool:
        return self._training.optim.name != "sgd"

    def reset(self) -> None:
        """Start again from the model's current weights, with a new optimizer state."""
        self._chain.reload_model_params()
        for inner in self._inners:
            inner.state.clear()
            for group in inner.param_groups:
                group.pop("step", None)
                if self.is_adam:  # so that there is a state to save, or to load into, before the first step
                    inner.state.update({main: self._new_adam_state(main) for main in group["params"]})

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self._chain.zero_grad()

    def wait_for_weights(self) -> None:
        """Collective. After a step, a rank has new weights only for its own shard, until the others' are gathered."""
        if self.ddp.ddp_config.overlap_param_gather:
            for bucket_groups in (self.ddp.bucket_groups, self.ddp.expert_parallel_bucket_groups):
                for bucket_group in reversed(bucket_groups):  # in the order of the forward pass
                    bucket_group.finish_param_sync()

    @torch.no_grad()
    def own_squared_norm(self) -> Tensor:
        """Call this before `step`. Its sum over all ranks is the gradient's squared norm. It stays on the device."""
        self._chain.prepare_grads()
        gradients = [
            main.grad
            for group in self._parameter_groups()
            for main in group["params"]
            if self._counts_once(main, is_expert=group["is_expert_parallel"])
        ]
        return torch.nn.utils.get_total_norm(cast(list[Tensor], gradients)).double().square()

    @torch.no_grad()
    def step(self, grad_norm: float, lr_factor: float) -> None:
        """Collective."""
        self._set_hyperparameters(lr_factor)
        max_norm = self._training.gradient_clip
        if max_norm and grad_norm > max_norm:
            for main in self._main_parameters():
                assert main.grad is not None
                main.grad.mul_(max_norm / (grad_norm + 1e-6))
        self._undo_offload()
        self._chain.step_with_ready_grads()

    def offload(self) -> None:
        """Move Adam's moments to host memory. They move back when they are next needed."""
        for state in self._states().values():
            _move_moments(state, torch.device("cpu"))

    def snapshot(self) -> RankSnapshot:
        self.wait_for_weights()
        group_steps = [group.get("step", 0) for group in self._parameter_groups()]
        return RankSnapshot(host_copy(self._tensors_changed_by_a_step()), group_steps)

    def restore(self, snapshot: RankSnapshot) -> None:
        for name, tensor in self._tensors_changed_by_a_step().items():
            tensor.copy_(snapshot.tensors.get(name, torch.zeros(())))  # state created since the snapshot becomes 0
        for group, step in zip(self._parameter_groups(), snapshot.group_steps, strict=True):
            group["step"] = step

    @property
    def state_kinds(self) -> tuple[str, ...]:
        """The float32 tensors that there are for each parameter. SGD's only state is its copy of bf16 weights."""
        if self.is_adam:
            return (_MAIN, "exp_avg", "exp_avg_sq")
        return (_MAIN,) if self._model.config.bf16 and not self._training.lora else ()

    @property
    def steps(self) -> int:
        """Collective."""
        counters = [*self._states().values(), *self._parameter_groups()]
        own = max(int(counter.get("step", 0)) for counter in counters)
        everywhere = torch.tensor(own, device=next(self._model.parameters()).device)  # a rank may have no adapter
        dist.all_reduce(everywhere, dist.ReduceOp.MAX, group=self._groups.intra_dist_opt)
        return int(everywhere)

    def set_steps(self, steps: int) -> None:
        if self._counts_steps_by_parameter:
            for state in self._states().values():
                state["step"].fill_(steps)
        else:
            for group in self._parameter_groups():
                group["step"] = steps

    def updates(self, parameter: Tensor) -> bool:
        """Whether this rank updates any part of it."""
        return not self.is_adam or self._wrapper_of(parameter) is not None

    def gather_state(self, kind: str, parameter: Tensor) -> Tensor:
        """Collective over the ranks that hold the parameter. The result has the parameter's shape."""
        whole = torch.zeros_like(parameter, dtype=torch.float32)
        if own := self._own_state(kind, parameter):
            span, part = own
            whole.view(-1)[span] = part
        if self.is_adam:  # as integers, the sum keeps the sign of a zero
            is_expert = not getattr(parameter, "allreduce", True)
            dist.all_reduce(whole.view(torch.int32), group=self._copies_of(is_expert))
        return whole

    def set_state(self, kind: str, parameter: Tensor, whole: Tensor) -> None:
        if own := self._own_state(kind, parameter):
            span, part = own
            part.copy_(whole.view(-1)[span])

    def load_format_1(self, folder: Path) -> None:
        """Collective."""
        self._undo_offload()
        load_dist_checkpoint(self._chain, self.ddp, folder)

    def _own_state(self, kind: str, parameter: Tensor) -> tuple[slice, Tensor] | None:
        """The span of the flattened parameter that this rank updates, if any, and a view of its state there."""
        if not self.is_adam:
            return slice(None), vars(parameter)["main_param"].detach().view(-1)
        wrapper = self._wrapper_of(parameter)
        if wrapper is None:
            return None
        span = wrapper._get_model_param_range_map(parameter)["param"]
        state = wrapper._get_main_param_and_optimizer_states(parameter)
        return slice(span.start, span.end), state["param" if kind == _MAIN else kind].detach()

    def _wrapper_of(self, parameter: Tensor) -> MegatronOptimizer | None:
        return next((wrapper for wrapper in self._wrappers if parameter in wrapper.model_param_gbuf_map), None)

    def _copies_of(self, is_expert: bool) -> dist.ProcessGroup:
        """The ranks that hold the same shard of a parameter, and divide its Adam state among them."""
        return self._groups.expt_dp if is_expert else self._groups.dp_cp

    @property
    def _counts_steps_by_parameter(self) -> bool:
        """torch's Adam does. Transformer Engine's counts them for each group of parameters."""
        return isinstance(self._inners[0], torch.optim.Adam)

    def _new_adam_state(self, main: Tensor) -> dict[str, Tensor]:
        step = {"step": torch.tensor(0.0)} if self._counts_steps_by_parameter else {}
        return step | {"exp_avg": torch.zeros_like(main), "exp_avg_sq": torch.zeros_like(main)}

    def _build_chain(self, has_head: bool) -> ChainedOptimizer:
        optim = self._training.optim
        config = OptimizerConfig(
            optimizer="adam" if self.is_adam else "sgd",
            lr=optim.lr,
            adam_beta1=optim.betas[0],
            adam_beta2=optim.betas[1],
            adam_eps=optim.eps,
            sgd_momentum=0.0,
            bf16=self._model.config.bf16,
            params_dtype=self._model.config.params_dtype,
            use_distributed_optimizer=self.is_adam,
        )
        overrides = get_standard_config_overrides(config)
        if has_head:
            # Checkpoints tell the head's parameter group apart by this flag. Its learning rate is set at each step.
            overrides[ParamKey(name="*output_layer.weight")] = {"is_decoupled_lr": True}
        return get_megatron_optimizer(
            config, [self.ddp], overrides, use_gloo_process_groups=False, pg_collection=self._groups
        )

    def _set_hyperparameters(self, lr_factor: float) -> None:
        """All of them are set at every step, because loading a checkpoint brings back those that it was saved with."""
        optim = self._training.optim
        for group in self._parameter_groups():
            lr = self._training.head_lr if group["is_decoupled_lr"] else optim.lr
            group["lr"] = lr * lr_factor
            group["weight_decay"] = optim.weight_decay * group["wd_mult"]
            group["betas"] = tuple(optim.betas)
            group["eps"] = optim.eps

    def _counts_once(self, main: Tensor, is_expert: bool) -> bool:
        """False for the last stage's copy of tied embeddings, and for later copies of a weight that is not split."""
        if not self.is_adam and self._copies_of(is_expert).rank() > 0:
            return False
        is_split = is_expert or getattr(main, "tensor_model_parallel", False)
        return not getattr(main, "shared", False) and (is_split or self._groups.tp.rank() == 0)

    def _undo_offload(self) -> None:
        for main, state in self._states().items():
            _move_moments(state, main.device)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        return [group for inner in self._inners for group in inner.param_groups]

    def _states(self) -> dict[Tensor, dict[str, Tensor]]:
        return {main: state for inner in self._inners for main, state in inner.state.items()}

    def _main_parameters(self) -> list[Tensor]:
        return [main for group in self._parameter_groups() for main in group["params"]]

    def _tensors_changed_by_a_step(self) -> dict[str, Tensor]:
        tensors = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        states = self._states()
        for i, main in enumerate(self._main_parameters()):
            tensors[f"{i}/main"] = main
            for name, tensor in states.get(main, {}).items():
                tensors[f"{i}/{name}"] = tensor
        return {name: tensor.detach() for name, tensor in tensors.items() if tensor is not None}


def _move_moments(state: dict[str, Tensor], device: torch.device) -> None:
    state.update({name: value.to(device) for name, value in state.items() if name != "step"})
