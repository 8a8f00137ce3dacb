"""Lets megatron-core run on CPU, which it assumes away. None of its maths, schedules or collectives is replaced.

Its modules get a view of `torch` in which "cuda" means the CPU. Every other library keeps the real one.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import MagicMock

import torch

_CPU = torch.device("cpu")
_IMPORT_TRITON = ("paged_stash", "causal_conv1d_varlen")  # unused kernels, from 0.18; CPU torch has no triton


def import_megatron(on_cpu: bool) -> None:
    """Call this before anything else imports megatron."""
    if "megatron.core" in sys.modules:
        return
    if on_cpu:
        hidden: Any = dict.fromkeys(("transformer_engine", "apex"))  # or it takes their optimizers, which need CUDA
        sys.modules.update(hidden)
        _patch_tensor_methods()
        sys.meta_path.insert(0, _Finder(_cpu_view()))
    # It warns of every optional package that is missing, at import and at each use.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("megatron.core")


class _View(types.ModuleType):
    def __init__(self, real: types.ModuleType) -> None:
        super().__init__(real.__name__)
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _DeviceClass(type):
    """0.21's RoPE builds torch.device("cuda", ...)."""

    def __call__(cls, *args: Any, **options: Any) -> torch.device:
        return _CPU if args and str(args[0]).startswith("cuda") else torch.device(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.device)


def _cpu_view() -> Any:
    view: Any = _View(torch)
    view.cuda = _View(torch.cuda)
    view.cuda.is_available = lambda: False  # a role may be told to use the CPU of a machine that has a GPU
    view.cuda.current_device = lambda: _CPU
    view.cuda.synchronize = lambda device=None: None
    view.cuda.current_stream = torch.cpu.current_stream
    view.cuda.is_current_stream_capturing = lambda: False
    view.cuda.manual_seed = torch.default_generator.manual_seed
    view.cuda.get_rng_state = torch.get_rng_state
    view.device = _DeviceClass("device", (), {})
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(view, name, _on_cpu(getattr(torch, name)))
    return view


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **options: Any) -> torch.Tensor:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = _CPU
        options.pop("pin_memory", None)
        return factory(*args, **options)

    return create


def _patch_tensor_methods() -> None:
    """Methods cannot go in the view, so these two look at their caller."""
    tensor: Any = torch.Tensor
    real_cuda, real_type = tensor.cuda, tensor.type

    def called_by_megatron() -> bool:
        return str(sys._getframe(2).f_globals.get("__name__")).startswith("megatron.")

    def cuda(self: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        return self if called_by_megatron() else real_cuda(self, *args, **options)

    def type_(self: torch.Tensor, *args: Any, **options: Any) -> Any:  # its optimizers insist on torch.cuda.*
        result = real_type(self, *args, **options)
        return (
            result.replace("torch.", "torch.cuda.", 1) if isinstance(result, str) and called_by_megatron() else result
        )

    tensor.cuda, tensor.type = cuda, type_


class _Loader(importlib.machinery.SourceFileLoader):
    view: Any

    def exec_module(self, module: types.ModuleType) -> None:
        lacks_triton = module.__name__.endswith(_IMPORT_TRITON) and importlib.util.find_spec("triton") is None
        stand_ins = dict.fromkeys(("triton", "triton.language"), MagicMock(__version__="3.0.0")) if lacks_triton else {}
        sys.modules.update(stand_ins)
        try:
            super().exec_module(module)
        finally:
            for name in stand_ins:
                del sys.modules[name]
        members = vars(module)
        if members.get("torch") is torch:
            members["torch"] = self.view
        if module.__name__ == "megatron.core.tensor_parallel.random":  # recomputation forks the CUDA generator
            members["_get_cuda_rng_state"] = lambda *_, **__: torch.get_rng_state()
            members["_set_cuda_rng_state"] = lambda state, *_, **__: torch.set_rng_state(state)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, view: Any) -> None:
        self._view = view

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target) if name.startswith("megatron.") else None
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = loader = _Loader(name, spec.origin)
            loader.view = self._view
        return spec
