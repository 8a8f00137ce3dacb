"""The meta device takes the GPU's branches and computes nothing. These modes count what it would have done."""

import weakref
from collections import Counter
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from aligner.distributed.device import ComputeDevice

aten = torch.ops.aten


class MetaDevice(ComputeDevice):
    micro_batch_tokens = 8192
    cache_bytes = 10 * 2**30  # an eighth of 80 GiB

    def autocast(self):
        return nullcontext()


META = MetaDevice(torch.device("meta"), torch.bfloat16)


class Counts(TorchDispatchMode):
    """A read from the device gives 3s. An operation whose shape depends on values, which is a read too, fails."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation is aten._local_scalar_dense.default and args[0].is_meta:
            self.counts["reads"] += 1
            return 3
        if operation is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.counts["reads"] += 1
            result = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            return result if result.numel() > 2**19 else result.fill_(3)  # pages that are never written take no memory
        if "varlen_attn" in str(operation):
            self.counts["backward attention" if "backward" in str(operation) else "attention"] += 1
        self.counts["operations"] += 1
        return operation(*args, **kwargs)


def counted(call, *args):
    with Counts() as mode:
        call(*args)
    return mode.counts


class LiveBytes(TorchDispatchMode):
    """The bytes of the tensors that operations have allocated and that are still alive, by the type of device."""

    def __init__(self):
        super().__init__()
        self.now = Counter()
        self.peak = Counter()
        self._known = set()

    def reset_peak(self):
        self.peak = self.now.copy()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view and not operation._schema.is_mutable:
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor:
                    self._add(tensor.untyped_storage(), tensor.device.type)
        return result

    def _add(self, storage, kind):
        if id(storage) not in self._known:
            self._known.add(id(storage))
            weakref.finalize(storage, self._remove, id(storage), kind, storage.nbytes())
            self.now[kind] += storage.nbytes()
            self.peak[kind] = max(self.peak[kind], self.now[kind])

    def _remove(self, key, kind, size):
        self._known.remove(key)
        self.now[kind] -= size
