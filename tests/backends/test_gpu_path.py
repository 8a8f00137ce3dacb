"""Counts what makes a GPU wait. The meta device takes the GPU's branches, and computes nothing."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from aligner.distributed.device import ComputeDevice
from tests.support import backends, tiny

LAYERS = 2
# Without autocast, which the meta device lacks, only a model under LoRA computes in bf16.
LORA = "model.peft={peft_scheme:lora,lora_tuning:{adapter_dim:2}}", "model.optim.name=sgd"
aten = torch.ops.aten


class MetaDevice(ComputeDevice):
    micro_batch_tokens = 8192
    cache_bytes = 2**30

    def autocast(self):
        return nullcontext()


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
            return torch.full(args[0].shape, 3, dtype=kwargs.get("dtype") or args[0].dtype)
        if "varlen_attn" in str(operation):
            self.counts["backward attention" if "backward" in str(operation) else "attention"] += 1
        self.counts["operations"] += 1
        return operation(*args, **kwargs)


def counted(call, *args):
    with Counts() as mode:
        call(*args)
    return mode.counts


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), head_dim=8)


def policy(model, *settings):
    return backends.policy(model, *LORA, *settings, compute=MetaDevice(torch.device("meta"), torch.bfloat16))


def sequences(count):
    """Pairs share their first five tokens."""
    return [[1, 3 + i // 2 % 10, 4, 5, 6, *[3 + i % 2] * (2 + i % 3)] for i in range(count)]


@pytest.mark.parametrize(("count", "micro_batches"), [(2, 1), (16, 1), (16, 4)])
def test_scoring_makes_one_attention_call_for_each_micro_batch_and_layer_and_one_read(model, count, micro_batches):
    backend = policy(model, f"model.ppo.forward_micro_batch_size={count // micro_batches}")
    counts = counted(backend.score, [backends.row(tokens, 5) for tokens in sequences(count)])
    assert (counts["attention"], counts["reads"]) == (LAYERS * micro_batches, 1)


@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize(("count", "micro_batches"), [(2, 1), (16, 1), (16, 4)])
def test_an_optimizer_step_reads_once(model, count, micro_batches, is_stale):
    rows = [backends.row(tokens, 5) for tokens in sequences(count)]
    ones = [np.ones(row.num_outputs) for row in rows]
    loss = backends.objective(ones, ones, "kl_loss_coef=0.1", ref_logprobs=ones, awaits_old_logprobs=[is_stale] * count)
    counts = counted(policy(model, f"model.micro_batch_size={count // micro_batches}").train_step, rows, loss, 1.0)
    assert counts["attention"] == counts["backward attention"] == LAYERS * micro_batches
    assert counts["reads"] == 1


def test_decoding_reads_once_a_token_and_its_operations_do_not_grow_with_the_rows(model):
    sampling = "sampling_params={top_k:5,top_p:0.9,repetition_penalty:1.2,temperature:0.7}"
    rules = backends.rules(model, sampling, "length_params.min_length=2", max_length=6)
    few, many = (counted(backends.generate, policy(model), rules, sequences(count)) for count in (4, 16))
    assert (few["reads"], few["attention"]) == (many["reads"], many["attention"]) == (6, LAYERS)
    assert many["operations"] <= few["operations"]
