"""The checks of a back end that every rank runs: python -m tests.backends.on_ranks FOLDER RANK SIZE CASE...

Several layouts share one start-up. They are compared with plain transformers, or with the hf back end on one rank,
which other tests compare with plain transformers.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig

from aligner.actor.model_specs import policy_spec
from aligner.algorithm.objectives import ValueLoss
from aligner.algorithm.readout import HeadReadout
from aligner.backends.collective import CollectiveBackend
from aligner.backends.factory import local_backend
from aligner.backends.interfaces import Row, roll_back_on_error
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.critic.spec import critic_spec
from aligner.distributed.device import ComputeDevice
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World, broadcast
from aligner.errors import NonFinite
from aligner.generation.builtin.engine import generate_on_replicas
from aligner.generation.engine_api import GenerationRequest
from aligner.models.model_files import open_model
from tests.backends.test_scoring import SAMPLES
from tests.generation.test_engine import PROMPTS
from tests.support import any_architecture, backends, plain, tiny
from tests.support.meta import LiveBytes
from tests.support.mixtures import MIXTURES

# A large epsilon keeps rounding in gradients near 0 from becoming whole updates.
ADAM = ("model.optim={lr:0.01,eps:1e-4}", "trainer.ppo.gradient_clip_val=0.5")
SGD_WITH_RECOMPUTATION = (
    "model.optim={name:sgd,lr:0.1}",
    "model.activations_checkpoint_granularity=full",
    "model.micro_batch_size=2",
)
POLICY = (*ADAM, "model.ppo={entropy_bonus:0.1,sampling_params:{temperature:0.7}}")
LOSSES = (
    "loss_aggregation=sequence_mean kl_loss_coef=0.5",
    "policy_loss=gspo ratio_eps=0.05 loss_aggregation=sequence_mean",
    "policy_loss=cispo importance_correction=mask loss_aggregation=constant",
    "ratio_eps_high=0.28 dual_clip=1.3 positive_lm_coef=0.5 positive_lm_threshold=2",
)
FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = [backends.row(*sample) for sample in SAMPLES]
WHOLE_ROWS = [Row(np.array(tokens), start - 1) for tokens, start in SAMPLES]
CONFIG_AND_SPEC = {
    "policy": (ActorConfig, policy_spec),
    "critic": (CriticConfig, critic_spec),
    "reward": (RewardConfig, backends.reward_spec),
}


class BackendInLockstep(CollectiveBackend):
    """Every rank runs these checks, so all make each call themselves, and then get rank 0's result."""

    local = None

    def __init__(self, spec, world):
        super().__init__(Ranks(world), None, spec)
        self.local = local_backend(spec, world)
        self.named_weights = self.local.named_weights

    def on_every_rank(self, function):
        return broadcast(function(self.local), self.local.world.control_group, source=0)


class Case:
    """`text` is a model's name, then the layout's overrides. `main` takes a last word LoRA, for those checks."""

    def __init__(self, folder, world, text):
        model_name, *self.layout = text.split()
        self.world = world
        self.model = folder / model_name
        self.scratch = folder / "scratch" / text.replace(" ", "_")[:200]

    def backend(self, purpose, *settings, one_rank=False, source=None, layout=None, dtype=torch.float32):
        """With `one_rank`, every rank has the whole model on the hf back end."""
        config_class, make_spec = CONFIG_AND_SPEC[purpose]
        overrides = [] if one_rank else [f"trainer.devices={self.world.size}", *(layout or self.layout)]
        if purpose != "policy":
            overrides = [override for override in overrides if ".ppo." not in override]
        files = open_model(str(source or self.model), purpose, purpose, max_length=None)
        spec = make_spec(load_config(config_class, [*settings, *overrides]), files)
        self.world.compute = ComputeDevice(self.world.compute.device, dtype)
        return BackendInLockstep(spec, World(self.world.compute) if one_rank else self.world)

    def save(self, backend, name):
        """Returns the folders of the weights and of the optimizer."""
        weights = self.scratch / name / "model"
        optimizer = self.scratch / name / "resume"
        backend.export(weights)
        backend.save_optimizer(optimizer)
        self.world.barrier()
        return weights, optimizer


def load_policy(folder):
    if AutoConfig.from_pretrained(folder).model_type == "mistral3":  # AutoModelForCausalLM does not load it
        return any_architecture.load(folder, "mistral3")
    return plain.causal(folder)


def policy_step(backend, rows=ROWS):
    random = np.random.default_rng(0)
    old_logprobs = [np.full(row.num_outputs, -3.0) for row in rows]
    advantages = [random.normal(size=row.num_outputs) for row in rows]
    loss = backends.objective(old_logprobs, advantages, "ratio_eps=10", "entropy_bonus=0.1")
    return backend.train_step(rows, loss, lr_factor=0.5)


def value_step(backend):
    ones = [np.ones(row.num_outputs) for row in WHOLE_ROWS]
    readout = HeadReadout(attributes=1, weights=None, mean=0.0, std=1.0)
    loss = ValueLoss(old_values=ones, returns=ones, masks=ones, clip=0.0, readout=readout)
    return backend.train_step(WHOLE_ROWS, loss, lr_factor=1.0)


def nan_step(backend):
    """Only the first row's loss is NaN."""
    ones = [np.ones(row.num_outputs) for row in WHOLE_ROWS]
    loss = ValueLoss(ones, [ones[0] * np.nan, *ones[1:]], ones, 0.0, HeadReadout(1, None, 0.0, 1.0))
    backend.train_step(WHOLE_ROWS, loss, lr_factor=1.0)


def generate(backend, rules, prompts):
    requests = [GenerationRequest(np.array(prompt), (i,)) for i, prompt in enumerate(prompts)]
    return generate_on_replicas(backend, rules, requests, max_rows=None, threads=1)


def assert_same_weights(a, b, tolerance=2e-5):
    torch.testing.assert_close(dict(a.named_weights()), dict(b.named_weights()), atol=tolerance, rtol=0)


def assert_same_step(a, b):
    np.testing.assert_allclose([a.loss, a.grad_norm], [b.loss, b.grad_norm], rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(np.concatenate(a.outputs), np.concatenate(b.outputs), atol=1e-4)


def check_policy(case):
    parallel = case.backend("policy", *POLICY)
    single = case.backend("policy", *POLICY, one_rank=True)
    assert parallel.digest() == single.digest()
    check_policy_scores(case, parallel)
    check_policy_steps(parallel, single)
    check_generation(case, parallel, single)
    check_policy_checkpoint(case, parallel)


def check_policy_scores(case, parallel):
    """megatron-core has outputs only on the last pipeline stage. Every rank must get them, a middle stage too."""
    reference = load_policy(case.model).requires_grad_(False)
    for sample, outputs in zip(SAMPLES, parallel.score(ROWS), strict=True):
        np.testing.assert_allclose(outputs, torch.stack(plain.logprobs(reference, *sample, 0.7), 1), atol=5e-5)


def check_policy_steps(parallel, single):
    """Rules out a mean of each rank's or micro-batch's own mean, and a hang when a rank has fewer rows, or none."""
    for rows in (ROWS, ROWS[1:2], ROWS[2:]):
        assert_same_step(policy_step(parallel, rows), policy_step(single, rows))
    assert_same_weights(parallel, single)


def check_first_forward(case):
    """The step reuses the pass and gives the same bits, whatever runs between the two. A stale pass is not reused."""
    with_it = case.backend("policy", *POLICY, "model.micro_batch_size=2")
    without = case.backend("policy", *POLICY, "model.micro_batch_size=2")
    for precomputed, trained in ((ROWS, ROWS), (ROWS, ROWS), (ROWS, ROWS[1:]), (ROWS[:1], ROWS[:1])):
        early = with_it.precompute_first_forward(precomputed)
        with_it.score(ROWS[:2])
        with_it.digest()
        with Embeddings() as fewer:
            result = policy_step(with_it, trained)
        with Embeddings() as more:
            assert policy_step(without, trained).grad_norm == result.grad_norm
        if precomputed == trained:
            assert early and all(np.array_equal(output, result.outputs[i]) for i, output in early.items())
            assert fewer.count < more.count or more.count == 0  # a later pipeline stage has no embedding
    assert with_it.digest() == without.digest()


class Embeddings(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation is torch.ops.aten.embedding.default
        return operation(*args, **(kwargs or {}))


def check_own_rows_only(case):
    """Rules out sending every rank the whole batch, or the whole batch's advantages."""
    backend = case.backend("policy")
    real_step = backend.local.train_step
    received = []
    backend.local.train_step = lambda rows, loss, lr: received.append((rows, loss)) or real_step(rows, loss, lr)
    policy_step(backend, ROWS[:1] * 12)
    ((rows, loss),) = received
    assert len(rows) == len(loss.responses) == 12 // backend.layout.data


def check_lora_in_bf16(case):
    """The generator follows an update that merging into the bf16 weights would round away."""
    lora = "model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all],adapter_dim:2}}"
    backend = case.backend("policy", lora, "model.optim={name:sgd,lr:1}", dtype=torch.bfloat16)
    prompt = np.array(PROMPTS[1])

    def first_layer_of_kind(name):
        """With its weight zeroed, the layer's output shows only an update that is kept apart."""
        with backend.local.generation_model() as replica:
            layer = next(module for own, module in replica._model.named_modules() if own.endswith(name))
            layer.weight.zero_()
            width = layer.nx if hasattr(layer, "nx") else layer.weight.shape[1]
            return layer(torch.ones(1, width, dtype=torch.bfloat16, device=layer.weight.device)).float()

    name = "c_attn" if case.model.name == "gpt2" else "q_proj"
    before = first_layer_of_kind(name)
    policy_step(backend)
    assert (first_layer_of_kind(name) != before).any()
    (completion,) = generate(backend, backends.rules(case.model), [prompt])
    (scored,) = backend.score([backends.row([*prompt, *completion.tokens], len(prompt))])
    (unadapted,) = backend.score_without_adapters([backends.row([*prompt, *completion.tokens], len(prompt))])
    assert np.abs(completion.logprobs - scored[:, 0]).max() < 0.2 * np.abs(unadapted - scored)[:, 0].max()


def check_lora(case):
    """A fused layer may have adapters on only some of its parts, and a pipeline stage may have none."""
    for tuning, optim in (
        ("target_modules:[all],adapter_dim:2,alpha:3", ADAM),
        ("target_modules:[v_proj,up_proj,o_proj],adapter_dim:3,layer_selection:[1]", SGD_WITH_RECOMPUTATION),
        ("target_modules:[k_proj],adapter_dim:2,layer_selection:[2]", ADAM),
    ):
        if "up_proj" in tuning and case.model.name == "mixtral":
            continue  # it has only experts there
        settings = (f"model.peft={{peft_scheme:lora,lora_tuning:{{{tuning}}}}}", *optim)
        parallel = case.backend("policy", *settings)
        single = case.backend("policy", *settings, one_rank=True)
        initial = np.concatenate(parallel.score(ROWS))
        check_policy_steps(parallel, single)
        assert np.array_equal(np.concatenate(parallel.score_without_adapters(ROWS)), initial)
        assert np.abs(np.concatenate(parallel.score(ROWS)) - initial).max() > 1e-3
        check_generation(case, parallel, single)
        check_lora_checkpoint(case, parallel, settings)
    settings = ("model.peft={peft_scheme:lora,lora_tuning:{target_modules:[all],adapter_dim:2}}", *ADAM)
    parallel = case.backend("critic", *settings)
    single = case.backend("critic", *settings, one_rank=True)
    initial_digest = parallel.digest()
    for _ in range(2):
        assert_same_step(value_step(parallel), value_step(single))
    assert_same_weights(parallel, single)
    parallel.load(weights=None, optimizer=None)
    assert parallel.digest() == initial_digest


def check_lora_checkpoint(case, parallel, settings):
    """peft reads the adapter, and it computes what the merged export and the policy do."""
    weights, optimizer = case.save(parallel, f"lora{len(str(settings))}")
    scores = parallel.score(ROWS)
    for model in (PeftModel.from_pretrained(plain.causal(case.model), weights / "adapter"), plain.causal(weights)):
        for sample, outputs in zip(SAMPLES, scores, strict=True):
            np.testing.assert_allclose(outputs[:, 0], plain.logprobs(model, *sample)[0].detach(), atol=5e-5)
    resumed = case.backend("policy", *settings)
    resumed.load(weights / "adapter", optimizer)
    for backend in (parallel, resumed):
        policy_step(backend)
    assert resumed.digest() == parallel.digest()


def check_routing(case):
    """Replay, the counts and the balancing loss. In the last step, the first rank's experts get every token."""
    settings = (*POLICY, "model.moe_aux_loss_coeff=0.5", "model.micro_batch_size=2")
    parallel = case.backend("policy", *settings)
    single = case.backend("policy", *settings, one_rank=True)
    mixture = parallel.mixture
    random = np.random.default_rng(0)

    def routed_among(count, rows):
        scores = [random.random((len(row.tokens), len(mixture.layers), count)) for row in rows]
        experts = [own.argsort()[..., : mixture.choices] for own in scores]
        return [replace(row, routed_experts=own) for row, own in zip(rows, experts, strict=True)]

    anywhere = routed_among(mixture.experts, ROWS)
    for rows in (ROWS, anywhere, anywhere[:1], routed_among(mixture.choices, ROWS)):
        parallel.precompute_first_forward(rows)
        ours = policy_step(parallel, rows)
        theirs = policy_step(single, rows)
        assert_same_step(ours, theirs)
        assert np.array_equal(ours.routing.load, theirs.routing.load)
        assert (ours.routing.replayed, ours.routing.differing) == (theirs.routing.replayed, theirs.routing.differing)
        assert ours.routing.balancing_loss == pytest.approx(theirs.routing.balancing_loss, rel=1e-5)
    assert not ours.routing.load[:, mixture.experts // 2 + 1 :].any()
    assert_same_weights(parallel, single)
    rules = backends.rules(case.model, "replay_routing=true")
    for ours, theirs in zip(generate(parallel, rules, PROMPTS), generate(single, rules, PROMPTS), strict=True):
        assert np.array_equal(ours.routed_experts, theirs.routed_experts)


def check_share_of_experts(case):
    """A rank holds its share of the experts' weights and gradients. No two ranks hold the same optimizer state."""
    backend = case.backend("policy", *ADAM)
    layout = backend.layout
    if layout.backend != "megatron" or layout.pipeline > 1:
        return
    policy_step(backend)
    whole = sum(weight.numel() for name, weight in backend.named_weights() if ".experts." in name)
    own = [weight for name, weight in backend.local._weights.base.parameters.items() if ".experts." in name]
    assert sum(weight.numel() for weight in own) == sum(w.main_grad.numel() for w in own) == whole // layout.expert
    optimizer = backend.local._optimizer
    moments = sum(part[1].numel() for weight in own if (part := optimizer._own_state("exp_avg", weight)))
    assert sum(case.world.all_gather_dicts({case.world.rank: moments}).values()) == whole
    assert moments <= whole // layout.expert


def check_losses(case):
    """Rules out a response's mean over one context-parallel rank's tokens, and a count of one rank's responses."""
    parallel = case.backend("policy", "model.optim={name:sgd,lr:0.1}", "model.micro_batch_size=2")
    single = case.backend("policy", "model.optim={name:sgd,lr:0.1}", one_rank=True)
    random = np.random.default_rng(0)

    def near(arrays):
        return [array + random.normal(scale=0.3, size=len(array)) for array in arrays]

    for settings in LOSSES:
        logprobs = [output[:, 0] for output in single.score(ROWS)]
        advantages = [random.normal(size=row.num_outputs) for row in ROWS]
        columns = {"ref_logprobs": near(logprobs), "sampler_logprobs": near(logprobs), "reward": range(len(ROWS))}
        loss = backends.objective(near(logprobs), advantages, *settings.split(), **columns)
        assert_same_step(parallel.train_step(ROWS, loss, 1.0), single.train_step(ROWS, loss, 1.0))
    assert_same_weights(parallel, single)


def check_generation(case, parallel, single):
    """Generation uses the updated weights, and frees its copy of them afterwards."""
    rules = backends.rules(case.model, "sampling_params.temperature=0.7")
    for prompts in (PROMPTS[:5], PROMPTS[:1]):
        completions = generate(parallel, rules, prompts)
        expected_completions = generate(single, rules, prompts)
        for completion, expected in zip(completions, expected_completions, strict=True):
            assert completion.tokens.tolist() == expected.tokens.tolist()
            np.testing.assert_allclose(completion.logprobs, expected.logprobs, atol=1e-4)
    with parallel.local.generation_model() as replica:
        assert sum(weight.numel() for weight in replica._model.parameters()) > 0
    assert sum(weight.numel() for weight in replica._model.parameters()) == 0


def check_policy_checkpoint(case, parallel):
    """Rules out the faults of megatron-core 0.16 on resume: scrambled buckets, and one step count for all weights."""
    weights, optimizer = case.save(parallel, "policy")
    resumed = case.backend("policy", *POLICY)
    device = case.world.compute.device
    exported = {name: weight.to(device) for name, weight in load_policy(weights).named_parameters()}
    torch.testing.assert_close(exported, dict(parallel.named_weights()), atol=0, rtol=0)
    resumed.load(weights, optimizer)
    # The same back end under another layout: megatron with only data parallelism, or hf on one rank.
    is_megatron = parallel.layout.backend == "megatron"
    resharded = case.backend("policy", *POLICY, layout=["model.backend=megatron"], one_rank=not is_megatron)
    resharded.load(weights, optimizer)
    for _ in range(2):
        for backend in (parallel, resumed, resharded):
            policy_step(backend)
    assert resumed.digest() == parallel.digest()
    assert_same_weights(resharded, parallel)


def check_stored_optimizer_states(case):
    """Both fixtures hold one Adam state. The first release saved it under two pipeline stages, in format 1."""
    model = FIXTURES / "format_1_megatron/model"
    expected = load_file(model.with_name("after_next_step.safetensors"), str(case.world.compute.device))
    for name in ("format_1_megatron", "format_2_megatron"):
        backend = case.backend("policy", *POLICY, source=model, layout=["model.backend=megatron"])
        backend.load(model, FIXTURES / name / "resume")
        policy_step(backend)
        torch.testing.assert_close(dict(backend.named_weights()), expected, atol=2e-5, rtol=0)


def check_no_rank_holds_a_whole_model(case):
    """The source is in bf16, so that a rank could not just map its float32 weights from the file."""
    source = case.scratch / "deep"
    if case.world.rank == 0:
        plain.causal(tiny.save_model(source, num_hidden_layers=24)).bfloat16().save_pretrained(source)
    case.world.barrier()
    whole = 2 * sum(weight.nbytes for weight in load_file(source / "model.safetensors").values())
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # only this thread's tensors are counted
    for name in ("hf", "megatron"):
        with LiveBytes() as live:
            backend = case.backend("policy", source=source, layout=[f"model.backend={name}"])
        # A rank keeps a third. While FSDP pads the last rank's shorter shards, that one holds its own twice.
        assert name == "megatron" or 0 < live.peak[case.world.compute.device.type] < 0.7 * whole
        policy_step(backend)
        with LiveBytes() as live:
            case.save(backend, name)
            backend.digest()
        assert 0 < live.peak[case.world.compute.device.type] < 0.2 * whole


def check_critic(case):
    parallel = case.backend("critic", *ADAM)
    single = case.backend("critic", *ADAM, one_rank=True)
    initial_digest = parallel.digest()
    # A NaN on one rank raises on all of them, and the step before it is rolled back.
    with pytest.raises(NonFinite), roll_back_on_error(parallel):
        value_step(parallel)
        nan_step(parallel)
    assert parallel.digest() == initial_digest
    for _ in range(3):
        assert_same_step(value_step(parallel), value_step(single))
    assert_same_weights(parallel, single)

    weights, optimizer = case.save(parallel, "critic")
    saved_digest = parallel.digest()
    value_step(parallel)
    next_step_digest = parallel.digest()
    parallel.load(weights=None, optimizer=None)
    assert parallel.digest() == initial_digest
    parallel.load(weights, optimizer)
    assert parallel.digest() == saved_digest
    value_step(parallel)
    assert parallel.digest() == next_step_digest

    # transformers can load the export only if it has a classifier for this architecture.
    if type(parallel.local._spec.files.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        check_export_serves_as_reward_model(case, weights)


def check_export_serves_as_reward_model(case, folder):
    rows = [Row(row.tokens, first=len(row.tokens) - 1) for row in WHOLE_ROWS]
    scores = case.backend("reward", source=folder).score(rows)
    reference = plain.classifier(folder).requires_grad_(False)
    expected = [plain.reward(reference, tokens).numpy() for tokens, _ in SAMPLES]
    np.testing.assert_allclose(np.concatenate(scores), expected, atol=5e-5)


def check_sgd_with_recomputation(case):
    parallel = case.backend("policy", *SGD_WITH_RECOMPUTATION)
    single = case.backend("policy", *SGD_WITH_RECOMPUTATION, one_rank=True)
    for _ in range(2):
        assert_same_step(policy_step(parallel), policy_step(single))
    assert_same_weights(parallel, single)


def check_bf16(case):
    """Rules out arithmetic that stays in float32, and a resume that loses the float32 copy of the weights."""
    float32_outputs = np.concatenate(case.backend("policy", one_rank=True).score(ROWS))
    for name, settings in (("adam", ADAM), ("sgd", SGD_WITH_RECOMPUTATION)):
        parallel = case.backend("policy", *settings, dtype=torch.bfloat16)
        resumed = case.backend("policy", *settings, dtype=torch.bfloat16)
        outputs = np.concatenate(policy_step(parallel).outputs)
        assert 1e-5 < np.abs(outputs - float32_outputs).max() < 0.3
        resumed.load(*case.save(parallel, name))
        for _ in range(2):
            policy_step(parallel)
            policy_step(resumed)
        assert resumed.digest() == parallel.digest()
    assert len(generate(parallel, backends.rules(case.model), PROMPTS)) == len(PROMPTS)


def main(folder, rank, size, *cases):
    torch.set_num_threads(1)
    device = torch.device("cuda", int(rank)) if os.environ.get("TEST_ON_GPU") else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    compute = ComputeDevice(device, torch.float32)
    ranks = Ranks.join(compute, int(rank), int(size), f"file://{folder}/store", end_process=lambda _: os._exit(3))
    for i, text in enumerate(cases):
        checks = [check_policy, check_first_forward, check_own_rows_only, check_losses, check_critic]
        if i == 0:
            checks += [check_sgd_with_recomputation, check_bf16, check_stored_optimizer_states]
        if text == "gpt2":
            checks.append(check_no_rank_holds_a_whole_model)
        if text == "gpt2" or text.startswith("qwen2 model.ppo.generation"):
            checks.append(check_lora_in_bf16)
        if text.split()[0] in MIXTURES:
            checks += [check_routing, check_share_of_experts]
        if text.endswith(" LoRA"):
            text = text.removesuffix(" LoRA")
            checks = [check_lora, check_lora_in_bf16]
        for check in checks:
            print(check.__name__, text, flush=True)
            check(Case(Path(folder), ranks.world, text))
    if "megatron.core" in sys.modules:  # its global process groups would allow only one layout per process
        assert not sys.modules["megatron.core"].parallel_state.model_parallel_is_initialized()
    if ranks.world.rank == 0:
        ranks.stop_followers()
    else:
        ranks.follow()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
