"""Counts what makes a GPU wait. The meta device takes the GPU's branches, and computes nothing."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support import backends, tiny
from tests.support.meta import META, counted
from tests.support.processes import ROOT

LAYERS = 2
# Without autocast, which the meta device lacks, only a model under LoRA computes in bf16.
LORA = "model.peft={peft_scheme:lora,lora_tuning:{adapter_dim:2}}", "model.optim.name=sgd"


def on_meta(*arguments):
    """In a process of its own, because megatron-core is set up for one device for good."""
    command = [sys.executable, "-m", "tests.backends.one_rank_on_meta", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), head_dim=8)


def policy(model, *settings):
    return backends.policy(model, *LORA, *settings, compute=META)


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


def test_megatron_makes_one_attention_call_for_each_micro_batch_and_layer_and_one_read(model):
    """On the last of 16 ranks, with every kind of parallelism. Its stage has one layer."""
    sizes = ",".join(f"{kind}_parallel_size:2" for kind in ("tensor_model", "pipeline_model", "context"))
    for result in on_meta("waits", model, 15, "trainer.devices=16", f"model={{{sizes},sequence_parallel:true}}"):
        score, step = result["score"], result["step"]
        assert score["attention"] == step["attention"] == step["backward attention"] == result["micro_batches"]
        assert score["reads"] == step["reads"] == 1


def test_decoding_reads_once_a_token_and_its_operations_do_not_grow_with_the_rows(model):
    sampling = "sampling_params={top_k:5,top_p:0.9,repetition_penalty:1.2,temperature:0.7}"
    rules = backends.rules(model, sampling, "length_params.min_length=2", max_length=6)
    few, many = (counted(backends.generate, policy(model), rules, sequences(count)) for count in (4, 16))
    assert (few["reads"], few["attention"]) == (many["reads"], many["attention"]) == (6, LAYERS)
    assert many["operations"] <= few["operations"]
