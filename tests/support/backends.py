"""Back ends and generators as the roles build them."""

import numpy as np
import torch

from aligner.backends.device import Compute
from aligner.backends.factory import create_backend
from aligner.backends.model_files import open_model
from aligner.backends.protocol import Row
from aligner.backends.ranks import Ranks
from aligner.backends.world import World
from aligner.config.load import load_config
from aligner.config.schema import ActorConfig, CriticConfig, RewardConfig
from aligner.generation.engine import BackendEngine, DecodeRules
from aligner.generation.protocol import Request
from aligner.launch import specs

CPU = Compute(torch.device("cpu"), torch.float32)


def policy(folder, *overrides, compute=CPU, frozen=False):
    config, files = load_config(ActorConfig, overrides), open_model(str(folder), "policy", "policy", None)
    return create_backend((specs.reference_spec if frozen else specs.policy_spec)(config, files), Ranks(World(compute)))


def critic(folder, *overrides):
    files = open_model(str(folder), "critic", "critic", None)
    return create_backend(specs.critic_spec(load_config(CriticConfig, overrides), files), Ranks(World(CPU)))


def reward(folder, *overrides):
    config, files = load_config(RewardConfig, overrides), open_model(str(folder), "reward", "reward", None)
    return create_backend(specs.reward_spec(config, files), Ranks(World(CPU)))


def rules(folder, *overrides, max_length=8):
    config = load_config(ActorConfig, [f"model.ppo.{override}" for override in overrides])
    return DecodeRules.of(config.model.ppo, open_model(str(folder), "policy", "policy", None), max_length)


def generate(backend, decode_rules, prompts, rows_at_once=None, keys=None):
    requests = [
        Request(np.array(prompt), (key,)) for prompt, key in zip(prompts, keys or range(len(prompts)), strict=True)
    ]
    with BackendEngine(backend, decode_rules, 1, lambda: None).generating() as generator:
        return generator.generate(requests, rows_at_once)


def row(tokens, prompt_length):
    return Row(np.array(tokens[:-1]), prompt_length - 1, np.array(tokens[prompt_length:]))
