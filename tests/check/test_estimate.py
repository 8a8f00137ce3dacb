"""Compares the estimate with what the hf back end really allocates and writes, on one CPU rank."""

import gc
import json
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from aligner.backends.hf.cpu import kernels
from aligner.check.estimate import disk_bytes, peak_tensor_bytes
from aligner.check.inspection import inspect_roles
from aligner.check.memory import GenerationMemory, ScoringMemory, TargetDevice, TrainingMemory
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.models.model_files import open_model
from aligner.storage.checkpoints import CheckpointStore
from tests.support import backends, runs, tiny

# A Llama of about a million parameters: large enough that headers, indices and scalars do not count.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4}
WORKLOAD = Workload(steps=1, rollouts_per_step=8, mean_prompt_length=16, response_length=32, max_sequence_length=48)
# The rows start with different tokens, so that packing finds no prefix to share.
ROWS = [backends.row([first, *[11] * 47], prompt_length=16) for first in range(3, 11)]
DEVICE = TargetDevice("cpu")

BF16 = "trainer.precision=bf16"
SGD = "model.optim.name=sgd"
LORA = "model.peft.peft_scheme=lora"
CHECKPOINTING = "model.activations_checkpoint_granularity=full"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("policy"), **SIZES)


class Actor:
    """The estimate for some settings, and the real back ends for the same settings."""

    def __init__(self, folder, *overrides):
        self.folder = folder
        self.overrides = ["model.global_batch_size=8", "model.ppo.num_rollout_samples=8", *overrides]
        self.config = load_config(ActorConfig, self.overrides)
        files = open_model(str(folder), "policy", "policy", None)
        self.training = TrainingMemory(self.config, files, WORKLOAD, DEVICE)
        self.generation = GenerationMemory(self.config, files, WORKLOAD, DEVICE)
        self.peak = peak_tensor_bytes(self.config, files, WORKLOAD, DEVICE)
        self.compute = replace(backends.CPU, dtype=torch.bfloat16) if BF16 in self.overrides else backends.CPU
        # The estimate assumes the CPU's kernels. In bf16, a processor that has only AVX2 runs without them.
        self.has_kernels = kernels.available_on(self.compute)

    def backend(self, frozen=False):
        return backends.policy(self.folder, *self.overrides, compute=self.compute, frozen=frozen)

    def start_decoding(self, model):
        """Returns the decoder after its first step, which allocates the whole cache."""
        ppo = self.config.model.ppo
        decoder = model.decoder(ppo.buffer.generate_samples, WORKLOAD.max_sequence_length, ppo.rollout_micro_batch_size)
        decoder.step([], [np.array([3, 4])])
        return decoder


def train_step(backend):
    backend.train_step(ROWS, lambda outputs, rows: outputs.sum(), 1.0)


@dataclass
class Measured:
    bytes: int = 0


def storage_bytes(tensors):
    """Views of the same memory count once."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided and tensor.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def tensors_kept():
    """The size of the tensors that the block creates and leaves alive. It includes weights that are mapped files."""
    measured = Measured()
    gc.freeze()  # hides every older object from gc.get_objects
    try:
        yield measured
        gc.collect()
        measured.bytes = storage_bytes(item for item in gc.get_objects() if issubclass(type(item), torch.Tensor))
    finally:
        gc.unfreeze()


@contextmanager
def peak_allocated(tmp_path):
    """The most that the block has allocated at one time, as PyTorch's allocator reports it."""
    measured = Measured()
    gc.collect()  # or what earlier tests left would be freed in the block, and count against its allocations
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield measured
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    allocations = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    measured.bytes = np.cumsum([event["args"]["Bytes"] for event in allocations]).max()


def saved_for_backward(backend):
    """The bytes that the first micro-batch saves for its backward pass, in tensors that have a row per token."""
    saved = []

    def save(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        backend.precompute_first_forward(ROWS)
    weight_shapes = {tuple(sorted(weight.shape)) for _, weight in backend.named_weights()}
    return storage_bytes(tensor for tensor in saved if tuple(sorted(tensor.shape)) not in weight_shapes)


def assert_ratio(estimate, measured, low, high):
    assert low <= estimate / measured <= high, f"estimated {estimate:.0f} bytes, and measured {measured}"


@pytest.mark.parametrize(
    ("settings", "low"),
    # The estimate leaves out a copy of the initial adapters that the back end keeps. It matters only in a small model.
    [([], 0.99), ([BF16], 0.99), ([LORA], 0.9), ([LORA, BF16], 0.84)],
    ids=str,
)
def test_weights_match_what_the_backend_holds(policy, settings, low):
    actor = Actor(policy, *settings)
    with tensors_kept() as held:
        _backend = actor.backend()
    gradient_buffer = actor.training.gradient_buffer if actor.has_kernels else 0
    assert_ratio(actor.training.weights + gradient_buffer, held.bytes, low, 1.01)


@pytest.mark.parametrize("settings", [[], [BF16]], ids=str)
def test_the_frozen_copy_matches_the_reference_model(policy, settings):
    actor = Actor(policy, *settings)
    with tensors_kept() as held:
        _reference = actor.backend(frozen=True)
    assert_ratio(actor.training.frozen_copy, held.bytes, 0.99, 1.01)


@pytest.mark.parametrize("settings", [[], [SGD], [LORA], [LORA, SGD]], ids=str)
def test_gradients_and_optimizer_state_match_what_the_optimizer_holds(policy, settings):
    actor = Actor(policy, *settings)
    gradients = Measured()
    state = Measured()

    def measure(optimizer, *_):
        gradients.bytes = storage_bytes(weight.grad for group in optimizer.param_groups for weight in group["params"])
        state.bytes = storage_bytes(tensor for tensors in optimizer.state.values() for tensor in tensors.values())

    with register_optimizer_step_post_hook(measure):
        train_step(actor.backend())
    assert actor.training.gradients + actor.training.gradient_buffer == gradients.bytes
    assert actor.training.optimizer_state == pytest.approx(state.bytes, rel=0.001)  # Adam also counts its steps


@pytest.mark.parametrize(
    ("settings", "cpu_kernels", "low", "high"),
    [
        # One formula serves every kernel. The CPU's lean layers save less than it says.
        ([], True, 1.5, 1.7),
        (["model.micro_batch_size=2"], True, 1.5, 1.7),
        (["model.max_tokens_per_pass=144"], True, 1.5, 1.7),
        ([BF16], True, 1.1, 1.3),
        # transformers' layers, which a GPU runs, save more under autocast: the norms stay in float32, and each
        # projection casts its own input.
        ([BF16], False, 0.63, 0.75),
    ],
    ids=str,
)
def test_activations_stay_at_a_known_ratio_to_what_autograd_saves(
    policy, monkeypatch, settings, cpu_kernels, low, high
):
    monkeypatch.setattr("aligner.backends.hf.cpu.kernels.available_on", lambda compute: cpu_kernels)
    actor = Actor(policy, *settings)
    assert_ratio(actor.training.activations, saved_for_backward(actor.backend()), low, high)


def test_with_checkpointing_a_layer_adds_only_what_autograd_saves_for_it(policy, tmp_path):
    deep = Actor(policy, CHECKPOINTING)
    shallow = Actor(tiny.save_model(tmp_path, **SIZES | {"num_hidden_layers": 1}), CHECKPOINTING)
    estimate = deep.training.activations - shallow.training.activations
    measured = saved_for_backward(deep.backend()) - saved_for_backward(shallow.backend())
    assert_ratio(estimate, measured, 1.0, 1.03)  # a row's last token is only a target, so it has no activations


def test_with_checkpointing_the_activations_cover_the_layer_that_is_recomputed(policy, tmp_path):
    actor = Actor(policy, CHECKPOINTING, LORA, SGD)  # so that little but activations is allocated
    backend = actor.backend()
    with peak_allocated(tmp_path) as peak:
        train_step(backend)
    assert_ratio(actor.training.activations, peak.bytes, 1.5, 2.2)


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    # The gradient of the entropy needs the most copies of the logits. Without it, the CPU kernel works in place. The
    # ratio is then 1.88 on processors whose matrix multiplications use oneDNN, and over 2 on the others.
    [(["model.ppo.entropy_bonus=0.1"], 0.7, 1.0), ([], 1.8, 4.0)],
    ids=str,
)
def test_logits_stay_at_a_known_ratio_to_the_peak_with_a_large_vocabulary(tmp_path, settings, low, high):
    actor = Actor(tiny.save_model(tmp_path, vocab_size=8192), SGD, *settings)
    backend = actor.backend()
    with peak_allocated(tmp_path) as peak:
        train_step(backend)
    assert_ratio(actor.training.logits, peak.bytes, low, high)


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [BF16],
        ["model.ppo.rollout_micro_batch_size=3"],
        ["model.ppo.buffer.generate_samples=300"],  # more rows than are ever decoded at once
    ],
    ids=str,
)
def test_the_kv_cache_matches_what_the_decoder_allocates(policy, settings):
    actor = Actor(policy, *settings)
    with actor.backend().generation_model() as model:
        actor.start_decoding(model)  # some weights are rearranged on their first use
        with tensors_kept() as cache:
            _decoder = actor.start_decoding(model)
    rope = 768 if actor.has_kernels else 0  # the fused layers keep the last step's, for two tokens
    assert actor.generation.kv_cache == cache.bytes - rope


def test_the_generation_copy_matches_the_weights_that_are_cast_for_decoding(policy, tmp_path):
    actor = Actor(policy, BF16, "model.ppo.rollout_micro_batch_size=1")
    backend = actor.backend()
    with peak_allocated(tmp_path) as peak, backend.generation_model() as model:
        actor.start_decoding(model)
    assert_ratio(actor.generation.generation_copy + actor.generation.kv_cache, peak.bytes, 0.9, 1.1)


@pytest.mark.parametrize(
    "settings",
    [
        ["model.micro_batch_size=1"],
        ["model.micro_batch_size=1", LORA, BF16],
        [CHECKPOINTING, BF16],
        ["model.micro_batch_size=1", BF16, "model.ppo.buffer.generate_samples=200"],
    ],
    ids=["gradient accumulation", "lora", "one micro-batch", "generation is the peak"],
)
def test_the_terms_add_up_to_the_peak_of_generating_and_training(policy, tmp_path, monkeypatch, settings):
    monkeypatch.setattr("aligner.backends.hf.cpu.matmul._MIN_WEIGHTS", 2**13)  # a real model's layers are all prepacked
    actor = Actor(policy, *settings)
    if LORA in settings and not actor.has_kernels:  # the weights are in bf16 already, so decoding makes no copy
        monkeypatch.setattr(GenerationMemory, "generation_copy", 0)
        actor = Actor(policy, *settings)
    with tensors_kept() as held:
        backend = actor.backend()
        _reference = None if LORA in settings else actor.backend(frozen=True)
        train_step(backend)  # creates the optimizer's state
    with peak_allocated(tmp_path) as peak:
        with backend.generation_model() as model:
            actor.start_decoding(model)
        train_step(backend)
    assert_ratio(actor.peak, held.bytes + peak.bytes, 0.9, 1.15)


def test_a_reward_model_needs_its_weights_and_one_layer_of_activations(tmp_path):
    folder = tiny.save_model(tmp_path / "reward", labels=1, **SIZES)
    files = open_model(str(folder), "reward", "reward", None)
    estimate = ScoringMemory(load_config(RewardConfig, []), files, WORKLOAD, DEVICE)
    rows = [replace(row, first=len(row.tokens) - 1, targets=None) for row in ROWS]
    with tensors_kept() as held:
        backend = backends.reward(folder)
    assert_ratio(estimate.weights, held.bytes, 0.99, 1.01)
    backend.score(rows)  # some weights are rearranged on their first use
    with peak_allocated(tmp_path) as peak:
        backend.score(rows)
    assert_ratio(estimate.activations, peak.bytes, 1.0, 2.0)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("save_interval", "top_k", "settings", "low"),
    [
        pytest.param(1, 0, [], 0.99, id="a third checkpoint is being written"),
        pytest.param(4, -1, [], 0.99, id="every validated step keeps its weights"),
        pytest.param(4, 1, [SGD], 0.99, id="the best step keeps its weights, and SGD has no state"),
        # The estimate leaves out the copy of the adapters that is saved with the final model.
        pytest.param(1, 0, [LORA], 0.93, id="lora"),
    ],
)
def test_disk_matches_the_files_of_a_run(
    models, policy, reward_server, tmp_path, monkeypatch, save_interval, top_k, settings, low
):
    """The estimate is for the final model plus the checkpoints at their largest, which is just before a pruning."""
    sizes = []
    prune = CheckpointStore.prune

    def measure_and_prune(store, *args, **options):
        sizes.append(folder_bytes(tmp_path / "checkpoints"))
        prune(store, *args, **options)

    monkeypatch.setattr(CheckpointStore, "prune", measure_and_prune)
    models = SimpleNamespace(policy=policy, prompts=models.prompts)
    overrides = [
        "trainer.ppo.advantage_estimator=rloo",
        "model.ppo={num_rollouts_per_prompt:2,num_rollout_samples:4}",
        "model.ppo.length_params.max_length=2",
        "trainer.ppo.train_on_unfinished=true",  # so that Adam has a state from the first step
        f"trainer.ppo={{max_steps:4,val_check_interval:1,save_interval:{save_interval}}}",
        f"exp_manager.checkpoint_callback_params.save_top_k={top_k}",
        *settings,
    ]
    runs.train(models, tmp_path, reward_server, None, *overrides)

    config = load_config(ActorConfig, [*runs.actor_settings(models), *overrides])
    inspection = inspect_roles({"actor": config})
    estimate = disk_bytes(config, inspection.files["actor"], config, inspection.workload)
    assert_ratio(estimate, max(sizes) + folder_bytes(tmp_path / "model"), low, 1.0)
