"""Reads and checks the dumps of an earlier run, for `trainer.ppo.replay_from`."""

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from aligner.algorithm.schedule import RunPlan
from aligner.config.actor import ActorConfig
from aligner.errors import UserError, raise_problems
from aligner.models.model_files import ModelFiles
from aligner.rollouts.rollout import Rollout
from aligner.storage.dumps import RolloutDumps, read_rollouts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayData:
    """Takes the place of `PromptData` in a replay."""

    dumps: RolloutDumps
    steps: int
    rollouts: int  # how many the dumped run planned, so that the replay has the same learning-rate schedule
    max_rollout_tokens: int  # tokens in the longest rollout
    digest: str  # of the first step's tokens

    def max_rollout_tokens_against(self, limit: int) -> int:
        return self.max_rollout_tokens

    def digests(self) -> dict[str, str]:
        return {"train": self.digest}

    def read(self, step: int, config: ActorConfig) -> list[Rollout]:
        """A step's rollouts, in the config's groups, and without the reference or the rewards if it turns those off."""
        rollouts, metadata = read_rollouts(self.dumps.path(step))
        group_size = config.model.ppo.num_rollouts_per_prompt
        dumped_size = metadata.get("rollouts_per_prompt", group_size)
        if dumped_size != group_size and dumped_size % group_size == 0:
            rollouts = [replace(rollout, group=rollout.id // group_size) for rollout in rollouts]
        if not config.model.ppo.reference.enabled:
            rollouts = [replace(rollout, ref_logprobs=np.empty(0, np.float32)) for rollout in rollouts]
        if not config.has_rewards:
            no_turn_rewards = np.empty(0, np.float32)
            rollouts = [replace(r, reward=0.0, reward_parts={}, turn_rewards=no_turn_rewards) for r in rollouts]
        return rollouts


def dump_metadata(config: ActorConfig, policy: ModelFiles, plan: RunPlan) -> dict[str, object]:
    """The facts about a run that each of its dumps stores, for `read_replay`."""
    return {
        "vocabulary": policy.tokenizer.vocabulary.base,
        "temperature": config.model.ppo.sampling_params.temperature,
        "rollouts_per_step": plan.rollouts_per_step,
        "rollouts_per_prompt": config.model.ppo.num_rollouts_per_prompt,
        "planned_rollouts": plan.rollouts,
    }


def read_replay(config: ActorConfig, policy: ModelFiles, folder: Path) -> ReplayData:
    """Read every dump once, and refuse any that this config and policy could not train on."""
    dumps = RolloutDumps(folder)
    if folder.resolve() == Path(config.exp_manager.explicit_log_dir, "rollouts").resolve():
        raise UserError(f"{_setting(dumps)} is this run's own folder. Give the replay a new one.")
    steps = _count_steps(dumps)
    lengths = []
    has_rewards = False
    for step in range(1, steps + 1):
        rollouts, metadata = read_rollouts(dumps.path(step))
        _check_metadata(metadata, dumps, config, policy)
        _check_rollouts(rollouts, dumps.path(step), config, policy)
        lengths += [len(rollout.tokens) for rollout in rollouts]
        has_rewards |= any(rollout.has_reward for rollout in rollouts)
    if config.has_rewards and not has_rewards:
        raise UserError(
            f"{_setting(dumps)} holds no rewards, and a replay scores nothing. Give the dumps of a run with rewards, "
            "or replay these with recipe=distillation."
        )
    longest = max(lengths)
    if longest > policy.context_length:
        raise UserError(
            f"{_setting(dumps)} has rollouts of {longest} tokens. "
            f"Raise model.encoder_seq_length={policy.context_length}."
        )
    if reference := config.model.ppo.reference.restore_from_path:
        log.warning(
            "model.ppo.reference.restore_from_path=%s is not loaded: a replay takes the reference's log-probs from "
            "its dumps. To learn from another teacher, start a run that generates.",
            reference,
        )
    first_step_tokens = b"".join(rollout.tokens.tobytes() for rollout in dumps.read(1))
    return ReplayData(
        dumps=dumps,
        steps=steps,
        rollouts=max(len(lengths), metadata.get("planned_rollouts", 0)),
        max_rollout_tokens=longest,
        digest=hashlib.sha256(first_step_tokens).hexdigest()[:16],
    )


def _setting(dumps: RolloutDumps) -> str:
    return f"trainer.ppo.replay_from={dumps.folder}"


def _count_steps(dumps: RolloutDumps) -> int:
    """Refuses a folder whose steps do not run from 1 without a gap."""
    steps = dumps.steps()
    if not steps or steps != list(range(1, len(steps) + 1)):
        first_missing = min(set(range(1, len(steps) + 2)) - set(steps))
        raise UserError(
            f"{_setting(dumps)} has no {dumps.path(first_missing).name}. Give a run's actor/rollouts with every step."
        )
    return len(steps)


def _check_metadata(metadata: dict[str, Any], dumps: RolloutDumps, config: ActorConfig, policy: ModelFiles) -> None:
    ppo = config.model.ppo
    for name, description, value in (
        ("vocabulary", "the policy's tokenizer", policy.tokenizer.vocabulary.base),
        ("temperature", "model.ppo.sampling_params.temperature", ppo.sampling_params.temperature),
        ("rollouts_per_step", "model.ppo.num_rollout_samples", ppo.num_rollout_samples),
    ):
        if name in metadata and metadata[name] != value:
            raise UserError(
                f"{_setting(dumps)}: {description} was {metadata[name]} for those dumps, and is {value} here. "
                "Use the same."
            )
    dumped_size = metadata.get("rollouts_per_prompt", ppo.num_rollouts_per_prompt)
    if config.trainer.ppo.compares_groups and dumped_size % ppo.num_rollouts_per_prompt:
        raise UserError(
            f"{_setting(dumps)}: model.ppo.num_rollouts_per_prompt was {dumped_size} for those dumps, so groups of "
            f"{ppo.num_rollouts_per_prompt} would mix prompts. Use the same, or an estimator that compares no groups."
        )


def _check_rollouts(rollouts: list[Rollout], path: Path, config: ActorConfig, policy: ModelFiles) -> None:
    for rollout in rollouts:
        if not _is_complete(rollout) or rollout.tokens.min() < 0 or rollout.tokens.max() >= policy.vocab_size:
            raise UserError(
                f"{path}: rollout {rollout.id} is incomplete, or has tokens outside the policy's vocabulary. Fix it."
            )
    if not all(len(rollout.ref_logprobs) for rollout in rollouts):
        _refuse_kl_terms(path, config)
    if not 0 < len(rollouts) <= config.model.ppo.num_rollout_samples:
        raise UserError(f"{path} has {len(rollouts)} rollouts. Set model.ppo.num_rollout_samples to that.")


def _refuse_kl_terms(path: Path, config: ActorConfig) -> None:
    kl_terms = {
        "trainer.ppo.initial_policy_kl_penalty": config.trainer.ppo.initial_policy_kl_penalty,
        "model.ppo.kl_loss_coef": config.model.ppo.kl_loss_coef,
    }
    raise_problems(
        [
            f"{key}={value} needs the reference's log-probs, and {path} is from a run with no reference. Set it to 0."
            for key, value in kl_terms.items()
            if value
        ]
    )


def _is_complete(rollout: Rollout) -> bool:
    return (
        rollout.prompt_length > 0
        and rollout.response_length > 0
        and rollout.response_length == len(rollout.logprobs)
        and len(rollout.ref_logprobs) in (0, rollout.response_length)
        and rollout.response_length == len(rollout.sampled)
        and rollout.sampled_length > 0
        and rollout.reward is not None
        and (not rollout.is_episode or rollout.turn_lengths.sum() == rollout.sampled_length)
        and len(rollout.turn_rewards) in (0, len(rollout.turn_lengths))
    )
