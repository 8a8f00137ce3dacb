"""Checks an environment against the policy's chat template, and plays the episode that `aligner check` prints."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, replace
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
from aligner.environments.tool_calls import ToolCallParser, as_template_call
from aligner.environments.transcript import TurnFormat
from aligner.errors import UserError, counted
from aligner.generation.engine_api import Completion
from aligner.models.model_files import ModelFiles
from aligner.models.tokenizer import TemplateError
from aligner.rollouts.rollout import Rollout

log = logging.getLogger(__name__)
_PLACEHOLDER = "RESPONSE"
_MAX_TURNS_PLAYED = 3
_RESULT = "Is this written?"
_EXAMPLE_VALUES: dict[str, object] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def check_template_suits_tools(
    config: ActorConfig, policy: ModelFiles, prompt: Prompt, tools: list[dict[str, Any]]
) -> None:
    turn_format = turn_format_of(config, policy)
    _check_results_are_written(turn_format, prompt)
    trial = _TrialCall(turn_format, prompt, tools)
    written = trial.as_written()
    if written and not trial.is_parsed(written):
        log.warning(
            "The chat template writes a tool call as %.200r, which is not in Qwen's, Llama 3's or Mistral's format. "
            "Such a call would run no tool, and end its episode. Give the tokenizer a response_template for it.",
            written,
        )


def _check_results_are_written(turn_format: TurnFormat, prompt: Prompt) -> None:
    """Otherwise the policy would call its tools and never see what they return."""
    assert prompt.messages is not None
    gaps = TemplateGaps(turn_format.tokenizer, turn_format.turn_ends, prompt.messages, prompt.template_arguments)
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
    if rollout.errors and rollout.tool_calls:
        lines.append(
            "  The call gave an error. Its made-up arguments may be the cause. If the error is about threads, set "
            "environment.use_threads=false."
        )
    return [*lines, ""]


def _text(policy: ModelFiles, tokens: np.ndarray) -> str:
    return repr(policy.tokenizer.decode(tokens.tolist(), special_tokens=True))


def _play(config: ActorConfig, policy: ModelFiles, data: PromptData, description: HostDescription) -> Rollout:
    max_turns = min(config.environment.max_turns or _MAX_TURNS_PLAYED, _MAX_TURNS_PLAYED)
    config = replace(config, environment=replace(config.environment, max_turns=max_turns, retries=0))
    turn_format = turn_format_of(config, policy)
    prompt = data.train[0]
    texts = [_TrialCall(turn_format, prompt, description["tools"]).text] if config.environment.tools else []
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


@dataclass(frozen=True)
class _TrialCall:
    """A call to the first tool, as the first turn after `prompt`."""

    turn_format: TurnFormat
    prompt: Prompt
    tools: list[dict[str, Any]]

    @property
    def call(self) -> ToolCall:
        function = self.tools[0]["function"]
        parameters = function["parameters"]
        arguments = {
            name: _EXAMPLE_VALUES.get(str(parameters["properties"][name].get("type")), "1")
            for name in parameters.get("required", [])
        }
        return ToolCall(name=function["name"], arguments=arguments)

    @property
    def text(self) -> str:
        """As the template writes it or, if that would not run the tool, in Qwen's format."""
        written = self.as_written()
        return written if written and self.is_parsed(written) else f"<tool_call>\n{json.dumps(self.call)}\n</tool_call>"

    def as_written(self) -> str | None:
        """None if the chat template writes no calls."""
        prompt = self.prompt
        turn = {"role": "assistant", "content": "", "tool_calls": [as_template_call(self.call)]}
        try:
            whole = self.turn_format.tokenizer.render(
                [*(prompt.messages or []), turn], False, prompt.template_arguments
            )
        except TemplateError:
            return None
        written = whole.removeprefix(prompt.text) if whole.startswith(prompt.text) else ""
        for end in self.turn_format.turn_ends:
            written = written.partition(end)[0]
        return written if self.call["name"] in written else None

    def is_parsed(self, turn: str) -> bool:
        tokenizer = self.turn_format.tokenizer
        (tokens,) = tokenizer.encode_samples([turn], templated=True)
        calls = ToolCallParser(tokenizer, self.tools).parse(self.prompt.tokens.tolist(), tokens, turn).calls
        return [call.get("name") for call in calls] == [self.call["name"]]
