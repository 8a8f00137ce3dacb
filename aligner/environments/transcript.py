"""An episode as one sequence with a mask. Sampled ids are kept as they are, and only what is new is appended."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from aligner.data.prompts import Prompt
from aligner.environments.between_turns import TemplateGaps
from aligner.environments.context_encoder import ContextEncoder
from aligner.environments.host_messages import Observation, ToolCall
from aligner.generation.engine_api import Completion
from aligner.models.messages import Message, Messages, join_messages
from aligner.models.tokenizer import Tokenizer


@dataclass(frozen=True)
class TurnFormat:
    """How a policy's turns end. All episodes share it."""

    tokenizer: Tokenizer
    eos_tokens: Sequence[int]  # the model's own
    stop_tokens: Sequence[int]  # those, and the end strings that are tokens
    end_strings: Sequence[str]

    @cached_property
    def encoder(self) -> ContextEncoder:
        return ContextEncoder(self.tokenizer)

    @cached_property
    def turn_ends(self) -> dict[str, int]:
        """By their spelling. An end string such as </tool_call> belongs to the turn's text."""
        texts = {self.tokenizer.decode([token], special_tokens=True): token for token in self.stop_tokens}
        return {text: t for text, t in texts.items() if text and (t in self.eos_tokens or not text.startswith("</"))}


class Transcript:
    def __init__(self, turn_format: TurnFormat, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens: list[int] = prompt.tokens.tolist()
        self.mask: list[bool] = []  # this and the next have an entry for each token after the prompt
        self.logprobs: list[float] = []
        self.turn_lengths: list[int] = []
        self._routing: list[np.ndarray] = []  # each turn's, with that of the prompt or observation before it
        self._format = turn_format
        self._turn_texts: list[str] = []
        self._messages = list(prompt.messages or [])
        self._gaps = None
        if prompt.messages:
            ends = turn_format.turn_ends
            self._gaps = TemplateGaps(turn_format.tokenizer, ends, prompt.messages, prompt.template_arguments)

    def text_of(self, turn: Completion) -> str:
        """Of the turn that comes next, without its end token."""
        return self._format.tokenizer.decode_response(self.tokens, turn.tokens.tolist(), self._format.stop_tokens)

    def add_turn(self, turn: Completion, text: str, message: Message) -> None:
        self.tokens += turn.tokens.tolist()
        self.mask += [True] * len(turn.tokens)
        self.logprobs += turn.logprobs.tolist()
        self.turn_lengths.append(len(turn.tokens))
        if turn.routed_experts is not None:
            self._routing.append(turn.routed_experts)
        self._turn_texts.append(text)
        if self._messages and self._messages[-1]["role"] == "assistant":
            message = message | {"content": self._messages.pop()["content"] + message["content"]}
        self._messages.append(message)

    def add_observation(self, observation: Observation, calls: Sequence[ToolCall], max_tokens: int) -> bool:
        """Adds nothing, and returns false, if the episode would then have more than `max_tokens`."""
        messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
        if self._gaps is None:
            ids = self._format.encoder.encode_text(self.tokens, join_messages(messages))
        else:
            ids = self._encode_gap(self._gaps.after_turn(calls, self._with_control_tokens_hidden(messages)))
        if len(self.tokens) + len(ids) > max_tokens:
            return False
        self.tokens += ids
        self.mask += [False] * len(ids)
        self.logprobs += [0.0] * len(ids)
        self._messages += messages
        return True

    @property
    def response(self) -> str:
        """What a reward function gets as text. A conversation's observations are in its messages."""
        if self._gaps:
            return "\n\n".join(self._turn_texts)
        start = len(self.prompt.tokens)
        return self._format.tokenizer.decode_response(
            self.tokens[:start], self.tokens[start:], self._format.stop_tokens
        )

    @property
    def messages_json(self) -> str | None:
        return json.dumps(self._messages, ensure_ascii=False) if self._gaps else None

    @property
    def routed_tokens(self) -> int:
        """How many of the first tokens have their experts. They keep them, even if a later turn prefills them again."""
        return sum(map(len, self._routing))

    @property
    def routed_experts(self) -> np.ndarray | None:
        return np.concatenate(self._routing) if self._routing else None

    def token_array(self) -> np.ndarray:
        return np.array(self.tokens, np.int64)

    def _with_control_tokens_hidden(self, messages: Messages) -> Messages:
        """Every text is covered, since a tool's name comes from the policy."""
        hide = self._format.encoder.hide_control_tokens
        return [{key: hide(value) if isinstance(value, str) else value for key, value in m.items()} for m in messages]

    def _encode_gap(self, gap: str) -> list[int]:
        """The gap starts with the template's end of turn. That is left out if the policy has written an end itself."""
        encoder = self._format.encoder
        last = self.tokens[-1]
        eos_tokens = self._format.eos_tokens
        for text, token in self._format.turn_ends.items():
            if gap.lstrip().startswith(text) and (token == last or (token in eos_tokens and last in eos_tokens)):
                ids = encoder.encode_rendered(self.tokens[:-1], gap.lstrip())
                return ids[1:] if ids[0] == token else encoder.encode_rendered(self.tokens, gap.lstrip()[len(text) :])
        for text in self._format.end_strings:
            if gap.startswith(text) and self._turn_texts[-1].endswith(text):
                return encoder.encode_rendered(self.tokens, gap.removeprefix(text))
        return encoder.encode_rendered(self.tokens, gap)
