"""Checks an environment against the policy's chat template, and plays the episode that `aligner check` prints."""

import json
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from aligner.config.actor import ActorConfig
from aligner.config.environment import ENVIRONMENT_PART
from aligner.config.reward import RewardConfig
from aligner.data.prompts import Prompt
from aligner.data.training_prompts import PromptData
from aligner.environments.arena import EpisodeArena, turn_format_of
from aligner.environments.between_turns import TemplateGaps
from aligner.environments.episode import EpisodeStart
from aligner.environments.host_messages import HostDescription, ToolCall
from aligner.environments.tool_calls import as_template_call
from aligner.environments.transcript import TurnFormat
from aligner.errors import UserError, counted
from aligner.generation.engine_api import Completion
from aligner.models.model_files import ModelFiles
from aligner.models.tokenizer import TemplateError
from aligner.rollouts.rollout import Rollout

_PLACEHOLDER = "RESPONSE"
_MAX_TURNS_PLAYED = 3
_RESULT = "Is this written?"
_EXAMPLE_VALUES: dict[str, object] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def check_template_writes_results(config: ActorConfig, policy: ModelFiles, prompt: Prompt) -> None:
    """Otherwise the policy would call its tools and never see what they return."""
    assert prompt.messages is not None
    gaps = TemplateGaps(
        policy.tokenizer, turn_format_of(config, policy).turn_ends, prompt.messages, prompt.template_arguments
    )
    try:
        result = {"role": "tool", "name": "tool", "content": _RESULT}
        if _RESULT in gaps.after_turn([ToolCall(name="tool", arguments={})], [result]):
            return
        problem = "leaves out a tool's result"
    except TemplateError as error:
        problem = f"refuses a tool's result ({error})"
    raise UserError(f"environment.tools: the chat template {problem}. Name another with model.data.chat_template.")


def check_reward_names(config: ActorConfig, reward: RewardConfig) -> None:
    if config.environment.gives_rewards and any(function.name == ENVIRONMENT_PART for function in reward.functions):
        raise UserError(f"A reward function is named {ENVIRONMENT_PART}, as the environment's reward is. Rename it.")


def describe_episode(
    config: ActorConfig, policy: ModelFiles, data: PromptData, description: HostDescription
) -> list[str]:
    """No weights are loaded, so the turns are made up."""
    rollout = _play(config, policy, data, description)
    prompt = rollout.tokens[: rollout.prompt_length]
    lines = [
        f"One episode of {config.environment.label}, with made-up turns. Only tokens with the mask 1 are trained on:",
        f"  mask 0 ({counted(len(prompt), 'token')}): {_text(policy, prompt)}",
    ]
    turns = np.cumsum(np.isin(np.cumsum(rollout.sampled), np.cumsum(rollout.turn_lengths[:-1]) + 1) & rollout.sampled)
    parts = zip(rollout.sampled.tolist(), turns.tolist(), rollout.tokens[rollout.prompt_length :], strict=True)
    for (sampled, turn), members in groupby(parts, key=lambda part: part[:2]):
        tokens = np.array([token for _, _, token in members])
        reward = f", reward {rollout.turn_rewards[turn]:g}" if sampled and len(rollout.turn_rewards) else ""
        lines.append(f"  mask {sampled:d} ({counted(len(tokens), 'token')}{reward}): {_text(policy, tokens)}")
    is_cut_here = rollout.finish_reason == "max_turns" and rollout.turns != config.environment.max_turns
    lines.append("  It would go on." if is_cut_here else f"  Its finish reason is {rollout.finish_reason}.")
    return [*lines, ""]


def _text(policy: ModelFiles, tokens: np.ndarray) -> str:
    return repr(policy.tokenizer.decode(tokens.tolist(), special_tokens=True))


def _play(config: ActorConfig, policy: ModelFiles, data: PromptData, description: HostDescription) -> Rollout:
    max_turns = min(config.environment.max_turns or _MAX_TURNS_PLAYED, _MAX_TURNS_PLAYED)
    config = replace(config, environment=replace(config.environment, max_turns=max_turns))
    turn_format = turn_format_of(config, policy)
    prompt = data.train[0]
    texts = [_made_up_call(turn_format, prompt, description["tools"][0])] if config.environment.tools else []
    with closing(EpisodeArena(config, policy, data.train.encoder, description)) as arena:
        episode = arena.episode(EpisodeStart(id=0, group=0, prompt=prompt, seed=()), run_seed=(config.model.seed, 0))
        turn = None
        while request := episode.next_request(turn).result():
            text = texts.pop() if texts else _PLACEHOLDER
            turn = _completion(turn_format, text, request.limit(data.max_new_tokens))
        return episode.rollout(policy_version=0)


def _completion(turn_format: TurnFormat, text: str, max_length: int) -> Completion:
    tokenizer = turn_format.tokenizer
    (ids,) = tokenizer.encode_samples([text], templated=True)
    if not ids or tokenizer.hf.unk_token_id in ids:  # a small vocabulary cannot spell it
        ids = [min(set(range(len(tokenizer.hf))) - set(tokenizer.hf.all_special_ids))]
    in_template = [token for end, token in turn_format.turn_ends.items() if tokenizer.template_mentions(end)]
    ends = [*in_template, *turn_format.eos_tokens][:1]
    tokens = np.array([*ids, *ends][:max_length], np.int64)
    return Completion(tokens, np.zeros(len(tokens), np.float32), "eos" if len(ids) < len(tokens) else "length")


def _made_up_call(turn_format: TurnFormat, prompt: Prompt, tool: dict[str, Any]) -> str:
    """As the template writes a call or, if it writes none, in Qwen's format."""
    parameters = tool["function"]["parameters"]
    arguments = {
        name: _EXAMPLE_VALUES.get(str(parameters["properties"][name].get("type")), "1")
        for name in parameters.get("required", [])
    }
    call = ToolCall(name=tool["function"]["name"], arguments=arguments)
    turn = {"role": "assistant", "content": "", "tool_calls": [as_template_call(call)]}
    try:
        whole = turn_format.tokenizer.render([*(prompt.messages or []), turn], False, prompt.template_arguments)
    except TemplateError:
        whole = ""
    written = whole.removeprefix(prompt.text) if whole.startswith(prompt.text) else ""
    for end in turn_format.turn_ends:
        written = written.partition(end)[0]
    return written if call["name"] in written else f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
