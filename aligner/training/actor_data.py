"""Reads and checks what the actor will train on, before any weights load."""

import hashlib
import logging
import math
from dataclasses import dataclass
from pathlib import Path

from aligner.algorithm.schedule import Plan
from aligner.backends.model_files import ModelFiles
from aligner.config.required import as_list
from aligner.config.schema import ActorConfig
from aligner.data.content import Finder
from aligner.data.prompts import Prompt, PromptRules, Prompts, held_out, load_prompts, prompts_digest, warn_of_held_out
from aligner.errors import UserError, noting, refuse
from aligner.rollouts.dumps import Dumps, read_rollouts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptData:
    train: Prompts
    validation: list[Prompt]
    max_new_tokens: int
    rollouts: int  # in all the epochs

    @property
    def longest(self) -> int:
        return len(self.train.longest()[0].tokens) + self.max_new_tokens

    def longest_beyond(self, limit: int) -> int:
        """`longest` may miss the longest of a large file. This is above `limit` exactly if any rollout can be."""
        over = next(self.train.over(limit - self.max_new_tokens), None)
        return max(self.longest, len(over.tokens) + self.max_new_tokens if over else 0)

    def digests(self) -> dict[str, str]:
        return {"train": self.train.digest()} | (
            {"validation": prompts_digest(self.validation)} if self.validation else {}
        )


@dataclass(frozen=True)
class ReplayData:
    dumps: Dumps
    steps: int
    rollouts: int  # that the dumped run planned, so that the learning rates are the same
    longest: int
    digest: str

    def longest_beyond(self, limit: int) -> int:
        return self.longest

    def digests(self) -> dict[str, str]:
        return {"train": self.digest}


def make_plan(config: ActorConfig, rollouts: int) -> Plan:
    ppo, per_step = config.trainer.ppo, config.model.ppo.num_rollout_samples
    if ppo.max_steps > math.ceil(rollouts / per_step) and ppo.replay_from is None:
        log.warning(
            "trainer.ppo.max_steps=%d, but max_epochs=%d of these prompts last %d steps. Raise max_epochs for more.",
            *(ppo.max_steps, ppo.max_epochs, math.ceil(rollouts / per_step)),
        )
    total = min(rollouts, ppo.max_steps * per_step) if ppo.max_steps > 0 else rollouts
    return Plan(total, per_step, ppo.num_inner_epochs, config.model.seed)


def read_prompts(config: ActorConfig, policy: ModelFiles) -> PromptData:
    ppo, files = config.model.ppo, config.model.data.data_prefix
    max_new_tokens = ppo.length_params.max_length or policy.context // 2
    if not ppo.length_params.min_length <= max_new_tokens < policy.context:
        raise UserError(
            f"model.ppo.length_params.max_length={max_new_tokens} must be at least min_length, and leave room for a "
            f"prompt within encoder_seq_length={policy.context}. Change one of them."
        )
    if ppo.sampling_params.add_BOS and policy.tokenizer.bos is None:
        raise UserError(
            "model.ppo.sampling_params.add_BOS=true, but the policy's tokenizer has no BOS token. Unset it."
        )
    data, tokenizer = config.model.data, policy.tokenizer
    finder = Finder(data.prompt_key, data.apply_chat_template, tokenizer.template is not None)
    rules = PromptRules(
        tokenizer, ppo.sampling_params.add_BOS, policy.context, max_new_tokens, finder, policy.embeddings
    )
    problems: list[str] = []
    validation: list[Prompt] = []
    with noting(problems):
        train = load_prompts(as_list(files.train), rules)
    with noting(problems):
        if config.trainer.ppo.val_check_interval and files.validation:
            validation = load_prompts(as_list(files.validation), rules)[: ppo.num_val_samples]
    refuse(problems)
    if config.trainer.ppo.val_check_interval and not files.validation:
        chosen = held_out(train.hashes, ppo.num_val_samples, config.model.seed)
        warn_of_held_out(len(chosen), len(train), "prompts")
        validation = train.take(sorted({train.hashes[i]: i for i in reversed(chosen)}.values()))
        train.remove(chosen)
    if tokenizer.template and data.apply_chat_template is None:
        _warn_if_plain(train[0], policy)
    rollouts = config.trainer.ppo.max_epochs * len(train) * ppo.num_rollouts_per_prompt
    return PromptData(train, validation, max_new_tokens, rollouts)


def _warn_if_plain(prompt: Prompt, policy: ModelFiles) -> None:
    if prompt.messages is None and not any(token in prompt.text for token in policy.tokenizer.hf.get_added_vocab()):
        log.warning(
            "The policy has a chat template, and %s is plain text, which is used as it stands. Set "
            "model.data.apply_chat_template to true to make it a user's turn, or to false to confirm.",
            prompt.record.place,
        )


def dump_about(config: ActorConfig, policy: ModelFiles, plan: Plan) -> dict[str, object]:
    """What a dump says about its run, for `read_replay`."""
    return {
        "vocabulary": policy.tokenizer.vocabulary.base,
        "temperature": config.model.ppo.sampling_params.temperature,
        "rollouts_per_step": plan.rollouts_per_step,
        "planned_rollouts": plan.rollouts,
    }


def read_replay(config: ActorConfig, policy: ModelFiles, folder: Path) -> ReplayData:
    origin, dumps, ppo = f"trainer.ppo.replay_from={folder}", Dumps(folder), config.model.ppo
    if folder.resolve() == Path(config.exp_manager.explicit_log_dir, "rollouts").resolve():
        raise UserError(f"{origin} is this run's own folder. Give the replay a new one.")
    steps = dumps.steps()
    if not steps or steps != list(range(1, len(steps) + 1)):
        missing = min(set(range(1, len(steps) + 2)) - set(steps))
        raise UserError(f"{origin} has no {dumps.path(missing).name}. Give a run's actor/rollouts with every step.")
    wanted = {
        "vocabulary": ("the policy's tokenizer", policy.tokenizer.vocabulary.base),
        "temperature": ("model.ppo.sampling_params.temperature", ppo.sampling_params.temperature),
        "rollouts_per_step": ("model.ppo.num_rollout_samples", ppo.num_rollout_samples),
    }
    longest = count = 0
    for step in steps:
        rollouts, about = read_rollouts(dumps.path(step))
        for name, (key, value) in wanted.items():
            if about.get(name, value) != value:
                raise UserError(
                    f"{origin}: {key} was {about[name]} for those dumps, and is {value} here. Use the same."
                )
        for r in rollouts:
            whole = r.prompt_length > 0 and 0 < r.response_length == len(r.logprobs) == len(r.ref_logprobs)
            if not whole or r.reward is None or not 0 <= r.tokens.min() <= r.tokens.max() < policy.embeddings:
                raise UserError(f"{dumps.path(step)}: rollout {r.id} is incomplete, or has foreign tokens. Mend it.")
        if not 0 < len(rollouts) <= ppo.num_rollout_samples:
            raise UserError(
                f"{dumps.path(step)} has {len(rollouts)} rollouts. Set model.ppo.num_rollout_samples to that."
            )
        longest, count = max(longest, *(len(r.tokens) for r in rollouts)), count + len(rollouts)
    if longest > policy.context:
        raise UserError(f"{origin} has rollouts of {longest} tokens. Raise model.encoder_seq_length={policy.context}.")
    digest = hashlib.sha256(b"".join(r.tokens.tobytes() for r in dumps.read(1))).hexdigest()[:16]
    return ReplayData(dumps, len(steps), max(count, about.get("planned_rollouts", 0)), longest, digest)
