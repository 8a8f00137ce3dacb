"""One rank of a Megatron layout, with no memory and no other ranks: python -m tests.backends.one_rank_on_meta ...

It runs on the meta device with torch's fake process group, and prints what it counted as JSON.
"""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from aligner import tensor_files
from aligner.actor.model_specs import policy_spec, reference_spec
from aligner.algorithm.objectives import ValueLoss
from aligner.algorithm.readout import HeadReadout
from aligner.backends import named_tensors
from aligner.backends.factory import local_backend
from aligner.backends.interfaces import Row
from aligner.backends.megatron import shims
from aligner.check.estimate import peak_host_tensor_bytes, peak_tensor_bytes
from aligner.check.memory import TargetDevice
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.layout import layout_of
from aligner.config.load import load_config
from aligner.config.run import RunConfig
from aligner.critic.spec import critic_spec
from aligner.distributed.world import World
from aligner.models.model_files import open_model
from tests.support import backends
from tests.support.meta import META, Counts, LiveBytes, counted

PROMPT = RESPONSE = 1024


def fake_world(rank, size):
    """The other ranks send nothing, and nothing is written but the files' headers."""
    named_tensors.placeholder = _disable_current_modes()(named_tensors.placeholder)  # it is not on the device
    shims._CPU = META.device
    shims.import_megatron(on_cpu=True)
    from aligner.backends.megatron.pipeline import PipelineRunner

    PipelineRunner.from_last_stage = lambda self, outputs: defaultdict(list, outputs)
    host_bytes = tensor_files.host_bytes
    tensor_files.host_bytes = lambda tensor: host_bytes(tensor)[:0]
    named_tensors.open_optimizer = lambda folder: SimpleNamespace(keys=lambda: ANY)  # rank 0 looks for every file
    for name in ("allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_"):  # torch has all the others
        torch.library.register_fake(f"c10d::{name}", lambda *_, **__: FakeWork().boxed())
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=size)
    return World(META, rank, size)


def policy_loss(rows):
    ones = [np.ones(row.num_outputs) for row in rows]
    return backends.objective(ones, ones)


def waits(model, rank, *overrides):
    """For each number of rows and of micro-batches, the counts of scoring and of an optimizer step."""
    world = fake_world(int(rank), layout_of(load_config(ActorConfig, overrides)).ranks)
    files = open_model(model, "policy", "policy", None)
    results = []
    for count, micro_batches in ((2, 1), (16, 1), (16, 4)):
        sizes = [f"model.{key}micro_batch_size={count // micro_batches}" for key in ("", "ppo.forward_")]
        backend = local_backend(policy_spec(load_config(ActorConfig, [*overrides, *sizes]), files), world)
        rows = [backends.row([1, 3 + i // 2 % 10, 4, 5, 6, *[3 + i % 2] * (2 + i % 3)], 5) for i in range(count)]
        step = counted(backend.train_step, rows, policy_loss(rows), 1.0)
        results.append({"micro_batches": micro_batches, "score": counted(backend.score, rows), "step": step})
    return results


def memory(folder, role, rank, *overrides):
    """The peaks on the device and on the host over a role's whole life, and what `aligner check` expects."""
    run = load_config(RunConfig, [f"reward.rm_model_file={folder}/reward", *overrides], "megatron_8b")
    config = getattr(run, role)
    layout = layout_of(config)
    world = fake_world(int(rank) % layout.ranks, layout.ranks)
    purpose, name = ("policy", "policy") if role == "actor" else ("critic", "reward")
    files = open_model(f"{folder}/{name}", role, purpose, None)
    work = Workload(100, run.actor.model.ppo.num_rollout_samples, PROMPT, RESPONSE, PROMPT + RESPONSE)
    # Enough full micro-batches to fill the pipeline. More would take no more memory.
    row_count = META.micro_batch_tokens // work.max_sequence_length * 2 * layout.pipeline
    sequences = np.random.default_rng(0).integers(1000, size=(row_count, work.max_sequence_length))
    with Counts(), LiveBytes() as live:
        backend = (actor_step if role == "actor" else critic_step)(config, files, world, sequences)
        backend.save_weights(Path(folder, "saved"))
        backend.save_optimizer(Path(folder, "saved"))
    gpu = TargetDevice("cuda")
    return {
        "device": live.peak["meta"],
        "device estimate": peak_tensor_bytes(config, files, work, gpu),
        "host": live.peak["cpu"],
        "host estimate": peak_host_tensor_bytes(config, files, work, gpu),
    }


def actor_step(config, files, world, sequences):
    policy = local_backend(policy_spec(config, files), world)
    reference = local_backend(reference_spec(config, files), world)
    policy.reference = reference  # it stays alive as long as the policy
    rows = [backends.row(tokens, PROMPT) for tokens in sequences]
    replicas = len(layout_of(config).generation_replicas)
    prompts = [sequences[0, :PROMPT] + i for i in range(math.ceil(config.model.ppo.num_rollout_samples / replicas))]
    with _disable_current_modes():  # its empty weights are allocated on the host, but never written
        assert policy._generation_replica
    with policy.generation_model() as replica:
        decoder = replica.decoder(len(prompts), sequences.shape[1], config.model.ppo.rollout_micro_batch_size)
        decoder.step([], prompts[: decoder.count_that_fit(prompts)])
        del decoder
    policy.precompute_first_forward(rows)
    reference.score(rows[:4])
    policy.train_step(rows, policy_loss(rows), 1.0)
    return policy


def critic_step(config, files, world, sequences):
    critic = local_backend(critic_spec(config, files), world)
    rows = [Row(tokens[:-1], PROMPT - 1) for tokens in sequences]
    ones = [np.ones(row.num_outputs) for row in rows]
    critic.train_step(rows, ValueLoss(ones, ones, ones, 0.2, HeadReadout(1, None, 0.0, 1.0)), 1.0)
    critic.offload_optimizer()
    return critic


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({"waits": waits, "memory": memory}[sys.argv[1]](*sys.argv[2:])))
