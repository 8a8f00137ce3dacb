"""One rank's back ends, built as the roles build them."""

from functools import cache

import numpy as np
import torch

from aligner.actor.model_specs import policy_spec, reference_spec
from aligner.algorithm.policy_objective import PolicyObjective, PolicyTargets
from aligner.backends.factory import create_backend
from aligner.backends.interfaces import Row
from aligner.check.algorithm_checks import AlgorithmFunctions
from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.critic.spec import critic_spec
from aligner.distributed.device import ComputeDevice
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.generation.builtin.decode_loop import DecodeRules
from aligner.generation.builtin.engine import generate_on_this_rank
from aligner.generation.engine_api import GenerationRequest
from aligner.models.model_files import open_model
from aligner.serving.model_loading import scoring_spec

CPU = ComputeDevice(torch.device("cpu"), torch.float32)


def policy(folder, *overrides, **options):
    return collective_policy(folder, *overrides, **options).local


def collective_policy(folder, *overrides, compute=CPU, frozen=False):
    config = load_config(ActorConfig, overrides)
    files = open_model(str(folder), "policy", "policy", None)
    return create_backend((reference_spec if frozen else policy_spec)(config, files), Ranks(World(compute)))


def critic(folder, *overrides):
    files = open_model(str(folder), "critic", "critic", None)
    return create_backend(critic_spec(load_config(CriticConfig, overrides), files), Ranks(World(CPU))).local


def reward_spec(config, files):
    return scoring_spec(config, config.inference, files)


def reward(folder, *overrides):
    config = load_config(RewardConfig, overrides)
    files = open_model(str(folder), "reward", "reward", None)
    return create_backend(reward_spec(config, files), Ranks(World(CPU))).local


def rules(folder, *overrides, max_length=8):
    config = load_config(ActorConfig, [f"model.ppo.{override}" for override in overrides])
    return DecodeRules.of(config.model.ppo, open_model(str(folder), "policy", "policy", None), max_length)


def generate(backend, decode_rules, prompts, max_rows=None, keys=None):
    requests = [
        GenerationRequest(np.array(prompt), (key,))
        for prompt, key in zip(prompts, keys or range(len(prompts)), strict=True)
    ]
    return generate_on_this_rank(backend, decode_rules, requests, max_rows, threads=1)


def row(tokens, prompt_length):
    return Row(np.array(tokens[:-1]), prompt_length - 1, np.array(tokens[prompt_length:]))


def objective(old_logprobs, advantages, *overrides, **columns):
    """The policy's loss. Each override is of a key in model.ppo, and each column has an entry for each response."""
    config = _ppo_config(overrides)
    responses = [
        PolicyTargets(np.ones(len(old), bool), old, advantages[i], **{name: own[i] for name, own in columns.items()})
        for i, old in enumerate(old_logprobs)
    ]
    return PolicyObjective(
        responses, config.model.ppo, AlgorithmFunctions.of(config).policy_loss, max_length=16, step=1
    )


@cache
def _ppo_config(overrides):
    return load_config(ActorConfig, [f"model.ppo.{override}" for override in overrides])
