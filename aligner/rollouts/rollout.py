"""One sampled response or episode, from generation to the update."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from aligner.models.messages import Messages

FinishReason = Literal["eos", "end_string", "length", "environment", "max_turns"]


def _empty(dtype: type = np.float32) -> np.ndarray:
    return np.empty(0, dtype)


@dataclass(frozen=True, eq=False)
class Rollout:
    id: int
    prompt: str
    response: str
    tokens: np.ndarray  # int64: the prompt, then the response as sampled
    prompt_length: int
    finished: bool  # not cut off: a response by max_length, or an episode by encoder_seq_length
    policy_version: int  # how many steps had been taken when it was generated
    # The arrays below are float32, with one entry per response token.
    logprobs: np.ndarray  # under the weights that sampled it
    # Of these, a rollout from a dump of format 1 has None for what that format does not say.
    group: int | None = None  # shared by the rollouts of one prompt
    source: str | None = None  # the name of the prompt's data set
    row: int | None = None  # the index of the prompt's record there, from 0
    finish_reason: FinishReason | None = None
    mask: np.ndarray | None = None  # bool, per response token: whether the policy sampled it. None if it sampled all
    turns: int = 1  # how many turns the policy took
    turn_rewards: np.ndarray = field(default_factory=_empty)  # an environment's reward for each turn
    # With replay_routing, the experts that sampled it: [tokens - 1, layers * choices]. The last token is not routed.
    routed_experts: np.ndarray | None = None
    # Only an episode has these:
    turn_lengths: np.ndarray = field(default_factory=lambda: _empty(np.int64))  # the sampled tokens of each turn
    messages: str | None = None  # the whole conversation, prompt included, as JSON. None for plain text
    cut_turns: int | None = None  # those that reached a length limit
    cut_observations: int | None = None  # by max_observation_tokens
    tool_calls: int | None = None  # those that were answered, malformed ones too. None without environment.tools
    errors: int | None = None  # the calls or actions whose observation was an error
    # Filled in by scoring:
    reward: float | None = None  # the weighted sum of the parts, before any shaping
    reward_parts: dict[str, float] | None = None  # by NAME or NAME/KEY, unweighted; a part that did not apply is absent
    ref_logprobs: np.ndarray = field(default_factory=_empty)  # stays empty in a run with no reference model
    # Filled in by the step that trains on it:
    values: np.ndarray = field(default_factory=_empty)
    returns: np.ndarray = field(default_factory=_empty)
    advantages: np.ndarray = field(default_factory=_empty)
    # The generator's own log-probs. Filled in only if the trainer recomputed `logprobs`.
    sampler_logprobs: np.ndarray = field(default_factory=_empty)

    @property
    def response_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def sampled(self) -> np.ndarray:
        """The mask. Losses, KL, advantages and lengths see only these tokens of the response; the rest is context."""
        return np.ones(self.response_length, bool) if self.mask is None else self.mask

    @property
    def sampled_length(self) -> int:
        return self.response_length if self.mask is None else int(self.mask.sum())

    @property
    def is_episode(self) -> bool:
        return len(self.turn_lengths) > 0

    def split_messages(self) -> tuple[Messages, Messages] | None:
        """An episode's messages before its first turn, and those from there on. None if it is no conversation."""
        if self.messages is None:
            return None
        messages = json.loads(self.messages)
        first_turn = [i for i, message in enumerate(messages) if message["role"] == "assistant"][-self.turns]
        return messages[:first_turn], messages[first_turn:]

    @property
    def has_reward(self) -> bool:
        """False in a run with no rewards, and where no reward function applied. `reward` is then 0."""
        return self.reward is not None and self.reward_parts != {}

    @property
    def kl(self) -> float | None:
        """The signed log-ratio to the reference, summed over the sampled tokens. None if there is no reference."""
        if not len(self.ref_logprobs):
            return None
        return float((self.logprobs - self.ref_logprobs)[self.sampled].sum(dtype=np.float64))

    def as_generated(self) -> "Rollout":
        """Without what scoring and training have filled in."""
        unscored = replace(self, reward=None, reward_parts=None, ref_logprobs=_empty())
        return replace(unscored, values=_empty(), returns=_empty(), advantages=_empty())
