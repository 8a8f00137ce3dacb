"""Lets megatron-core run on CPU, although it assumes CUDA. None of its maths, schedules or collectives is replaced.

Its modules get a proxy of `torch` in which "cuda" means the CPU. Every other library keeps the real `torch`.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any
from unittest.mock import MagicMock

import torch

_CPU = torch.device("cpu")
# From megatron-core 0.18, these modules import triton for kernels that we never use. CPU builds of torch lack triton.
_MODULES_THAT_IMPORT_TRITON = ("paged_stash", "causal_conv1d_varlen")


def import_megatron(on_cpu: bool) -> None:
    """Call this before anything else imports megatron."""
    if "megatron.core" in sys.modules:
        return
    if on_cpu:
        for name in ("transformer_engine", "apex"):  # megatron-core would take their optimizers, which need CUDA
            sys.modules[name] = None  # type: ignore[assignment]  # None makes the import fail
        _patch_tensor_methods()
        sys.meta_path.insert(0, _MegatronFinder(_cpu_torch()))
    # megatron-core warns of every optional package that is missing, both at import and at each use.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
    logging.getLogger("megatron").setLevel(logging.ERROR)  # 0.21 logs deprecations, which no user can act on
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("megatron.core")


class _ModuleProxy(types.ModuleType):
    """Has the attributes of the real module, except for those that are overridden."""

    def __init__(self, real: types.ModuleType, **overrides: object) -> None:
        super().__init__(real.__name__)
        self._real = real
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


class _CpuDeviceMeta(type):
    """The metaclass of the proxy's `torch.device`. The RoPE of megatron-core 0.21 builds torch.device("cuda", ...)."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        if args and str(args[0]).startswith("cuda"):
            return _CPU
        return torch.device(*args, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


class _NoStream:
    """Stands for a CUDA stream or event. The dispatcher of tokens to experts waits on both, and a CPU never has to."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def wait_stream(self, other: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def record_event(self) -> "_NoStream":
        return self


def _cpu_torch() -> _ModuleProxy:
    cuda = _ModuleProxy(
        torch.cuda,
        is_available=lambda: False,  # a role may be told to use the CPU of a machine that has a GPU
        current_device=lambda: _CPU,
        synchronize=lambda device=None: None,
        Stream=_NoStream,
        current_stream=_NoStream,
        stream=lambda stream: nullcontext(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=torch.get_rng_state,
    )
    return _ModuleProxy(
        torch,
        cuda=cuda,
        device=_CpuDeviceMeta("device", (), {}),
        tensor=_creating_on_cpu(torch.tensor),
        zeros=_creating_on_cpu(torch.zeros),
        ones=_creating_on_cpu(torch.ones),
        empty=_creating_on_cpu(torch.empty),
    )


def _creating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: object, **kwargs: object) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _patch_tensor_methods() -> None:
    """The proxy cannot override a tensor's methods. So these two are patched for everyone, and check their caller."""
    real_cuda: Callable[..., torch.Tensor] = torch.Tensor.cuda
    real_type: Callable[..., torch.Tensor | str] = torch.Tensor.type

    def called_by_megatron() -> bool:
        caller = sys._getframe(2)  # frame 1 is the patched method
        return str(caller.f_globals.get("__name__")).startswith("megatron.")

    def cuda(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        if called_by_megatron():
            return self
        return real_cuda(self, *args, **kwargs)

    def type_(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor | str:
        result = real_type(self, *args, **kwargs)
        if isinstance(result, str) and called_by_megatron():  # its optimizers accept only the torch.cuda.* types
            return "torch.cuda." + result.rpartition(".")[2]
        return result

    torch.Tensor.cuda = cuda  # type: ignore[method-assign, assignment]
    torch.Tensor.type = type_  # type: ignore[method-assign, assignment]


class _MegatronLoader(importlib.machinery.SourceFileLoader):
    """Runs one of megatron's modules, then replaces its `torch` by the proxy."""

    def __init__(self, name: str, path: str, cpu_torch: _ModuleProxy) -> None:
        super().__init__(name, path)
        self._cpu_torch = cpu_torch

    def exec_module(self, module: types.ModuleType) -> None:
        mocks = {}
        if module.__name__.endswith(_MODULES_THAT_IMPORT_TRITON) and importlib.util.find_spec("triton") is None:
            mocks = dict.fromkeys(("triton", "triton.language"), MagicMock(__version__="3.0.0"))
        sys.modules.update(mocks)
        try:
            super().exec_module(module)
        finally:
            for name in mocks:
                del sys.modules[name]
        members = vars(module)
        if members.get("torch") is torch:
            members["torch"] = self._cpu_torch
        if module.__name__ == "megatron.core.tensor_parallel.random":  # recomputation forks the CUDA generator
            members["_get_cuda_rng_state"] = lambda *_, **__: torch.get_rng_state()
            members["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)
        if module.__name__ == "megatron.core.transformer.moe.token_dispatcher":
            members["maybe_move_tensor_to_cpu"] = _on_host


def _on_host(value: object, as_numpy: bool = False, **_: object) -> object:
    """The dispatcher's own function converts only a tensor that it copies from a GPU."""
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value


class _MegatronFinder(importlib.abc.MetaPathFinder):
    """Makes Python load megatron's source files with `_MegatronLoader`."""

    def __init__(self, cpu_torch: _ModuleProxy) -> None:
        self._cpu_torch = cpu_torch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("megatron."):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _MegatronLoader(name, spec.origin, self._cpu_torch)
        return spec
