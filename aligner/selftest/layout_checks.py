"""The checks of one layout. They build the policy and the reference as the actor does."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aligner.actor.model_specs import policy_spec, reference_spec
from aligner.actor.policy_rows import response_logprobs
from aligner.algorithm.policy_losses import ppo
from aligner.algorithm.policy_objective import PolicyObjective, PolicyTargets
from aligner.backends.collective import CollectiveBackend
from aligner.backends.factory import create_backend
from aligner.backends.interfaces import RankBackend, Row
from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.generation.builtin.decode_loop import DecodeRules
from aligner.generation.builtin.engine import generate_on_replicas
from aligner.generation.engine_api import GenerationRequest
from aligner.models.model_files import open_model
from aligner.selftest import results
from aligner.selftest.plain import LEARNING_RATE, RATIO_EPS, TEMPERATURE, PlainStep
from aligner.selftest.plan import LayoutCase
from aligner.selftest.results import Check
from aligner.selftest.tiny_models import LAYERS, TinyModels

Weights = dict[str, Tensor]
_SGD = (f"model.optim={{name:sgd,lr:{LEARNING_RATE},weight_decay:0}}", "trainer.ppo.gradient_clip_val=0")
_COMMON = (
    f"model.ppo.sampling_params.temperature={TEMPERATURE}",
    f"model.ppo.ratio_eps={RATIO_EPS}",
    "model.ppo.sampling_params.end_strings=[a,e,i,o,u]",  # so that responses end raggedly
    "model.micro_batch_size=4",
)
_NEW_TOKENS = 8


class LayoutChecks:
    def __init__(self, case: LayoutCase, ranks: Ranks, models: TinyModels, plain: PlainStep) -> None:
        """The ranks must be set to the case's precision."""
        self._case = case
        self._ranks = ranks
        self._models = models
        self._plain = plain
        self._files = open_model(
            str(models.mixture if case.has_experts else models.policy), "the self-test's policy", "policy", None
        )
        # A mixture replays transformers' routing. In bf16 it would choose other experts for some tokens.
        self._rows = [_row(sample.tokens, sample.prompt_length, sample.routed_experts) for sample in plain.samples]
        self._settings = (*_COMMON, *case.settings, f"trainer.devices={ranks.world.size}")
        self._config = load_config(ActorConfig, [*self._settings, *_SGD])

    def figures(self) -> Iterator[tuple[Check, float]]:
        """In the order of the case's `checks`."""
        policy = self._policy(self._config, self._ranks)
        logprobs = _logprobs(policy, self._rows)
        yield results.LOGPROBS, _largest_gap(logprobs, [sample.logprobs for sample in self._plain.samples])

        reference = create_backend(reference_spec(self._config, self._files), self._ranks)
        yield results.FIRST_KL, _largest_gap(logprobs, _logprobs(reference, self._rows))

        update = self._update(policy)
        yield results.UPDATE, _relative_error(update, self._plain.update)

        if results.AGAINST_ONE_RANK in self._case.checks:
            alone = self._policy(load_config(ActorConfig, [*_COMMON, *_SGD]), Ranks(World(self._ranks.world.compute)))
            yield results.AGAINST_ONE_RANK, _relative_error(update, self._update(alone))

        yield results.GENERATOR, self._generator_gap(policy)
        yield results.CHECKPOINT, self._checkpoint_gap()

    def _policy(self, config: ActorConfig, ranks: Ranks) -> CollectiveBackend:
        return create_backend(policy_spec(config, self._files), ranks)

    def _step(self, policy: CollectiveBackend) -> None:
        targets = [
            PolicyTargets(np.ones(len(sample.logprobs), bool), sample.old_logprobs, sample.advantages)
            for sample in self._plain.samples
        ]
        objective = PolicyObjective(targets, self._config.model.ppo, ppo, max_length=_NEW_TOKENS, step=1)
        policy.train_step(self._rows, objective, lr_factor=1.0)

    def _update(self, policy: CollectiveBackend) -> Weights:
        self._step(policy)
        return {name: weight - self._plain.weights[name] for name, weight in policy.on_every_rank(_weights).items()}

    def _generator_gap(self, policy: CollectiveBackend) -> float:
        """The policy has been updated, so a generator with stale weights fails."""
        rules = DecodeRules.of(self._config.model.ppo, self._files, _NEW_TOKENS)
        prompts = [sample.tokens[: sample.prompt_length] for sample in self._plain.samples]
        requests = [GenerationRequest(prompt, (i,)) for i, prompt in enumerate(prompts)]
        # With few rows at a time, so that prompts join while other rows decode.
        completions = generate_on_replicas(policy, rules, requests, max_rows=3, threads=1)
        rows = [
            _row(np.concatenate([prompt, completion.tokens]), len(prompt), completion.routed_experts)
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        return _largest_gap([completion.logprobs for completion in completions], _logprobs(policy, rows))

    def _checkpoint_gap(self) -> float:
        """With Adam. It is 0 only if the whole state is saved, and the kernels are deterministic."""
        config = load_config(ActorConfig, [*self._settings, "model.optim.lr=0.01"])
        unbroken = self._policy(config, self._ranks)
        loaded = self._policy(config, self._ranks)
        self._step(unbroken)
        with tempfile.TemporaryDirectory(dir=self._models.folder) as folder:
            unbroken.save_weights(Path(folder, "model"))
            unbroken.save_optimizer(Path(folder, "resume"))
            loaded.load(Path(folder, "model"), Path(folder, "resume"))
            self._step(loaded)  # once this returns, every rank has read the files
        self._step(unbroken)
        ours = loaded.on_every_rank(_weights)
        theirs = unbroken.on_every_rank(_weights)
        return _largest_gap([ours[name].numpy() for name in theirs], [weight.numpy() for weight in theirs.values()])


def use_dtype(dtype: torch.dtype, world: World) -> None:
    world.compute = replace(world.compute, dtype=dtype)


def _row(tokens: np.ndarray, prompt_length: int, routed_experts: np.ndarray | None) -> Row:
    by_layer = None if routed_experts is None else routed_experts.reshape(len(tokens) - 1, LAYERS, -1)
    return Row(tokens[:-1], prompt_length - 1, tokens[prompt_length:], routed_experts=by_layer)


def _logprobs(model: CollectiveBackend, rows: Sequence[Row]) -> list[np.ndarray]:
    return [response_logprobs(outputs) for outputs in model.score(rows)]


def _weights(backend: RankBackend) -> Weights:
    return {name: weight.to("cpu", torch.float32, copy=True) for name, weight in backend.named_weights()}


def _largest_gap(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    return float(np.max([np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True)]))


def _relative_error(ours: Weights, theirs: Weights) -> float:
    """Over all weights together."""
    error = torch.cat([(ours[name] - weight).flatten() for name, weight in theirs.items()])
    return float(error.norm() / torch.cat([weight.flatten() for weight in theirs.values()]).norm())
