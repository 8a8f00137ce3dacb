"""The rules of one episode: what the policy sees next, what each turn earns, and when it is over."""

import asyncio
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from aligner.config.environment import EnvironmentConfig
from aligner.data.prompts import Prompt, PromptEncoder
from aligner.environments.host_messages import EpisodeReply, Observation, ToolCall
from aligner.environments.session import Diverged, EnvironmentSession
from aligner.environments.tool_calls import ParsedTurn, ToolCallParser
from aligner.environments.transcript import Transcript, TurnFormat
from aligner.environments.worker_slot import EnvironmentFailed
from aligner.generation.engine_api import Completion, GenerationRequest
from aligner.models.messages import Messages, message_text
from aligner.models.tokenizer import TemplateError
from aligner.rollouts.rollout import FinishReason, Rollout


@dataclass(frozen=True)
class EpisodeRules:
    """All episodes share them."""

    config: EnvironmentConfig
    prompts: PromptEncoder  # it has the limits on a turn's and an episode's tokens
    turn_format: TurnFormat
    parser: ToolCallParser | None  # None without tools
    loop: asyncio.AbstractEventLoop


@dataclass(frozen=True)
class EpisodeStart:
    id: int  # of its rollout
    group: int
    prompt: Prompt  # the record's own
    seed: tuple[int, ...]  # of the policy's draws


@dataclass
class _Tally:
    rewards: list[float] = field(default_factory=list)
    cut_turns: int = 0
    cut_observations: int = 0
    tool_calls: int = 0
    errors: int = 0


class Episode:
    """Implements `Turns`. Its work is done on the rules' event loop."""

    _transcript: Transcript

    def __init__(self, rules: EpisodeRules, start: EpisodeStart, session: EnvironmentSession) -> None:
        self.group = start.group
        self._rules = rules
        self._start = start
        self._session = session
        self._tally = _Tally()
        self._finish_reason: FinishReason | None = None

    def next_request(self, last: Completion | None) -> Future[GenerationRequest | None]:
        return asyncio.run_coroutine_threadsafe(self._advance(last), self._rules.loop)

    def rollout(self, policy_version: int) -> Rollout:
        """Once it is over."""
        transcript = self._transcript
        record = self._start.prompt.record
        has_tools = self._rules.parser is not None
        return Rollout(
            id=self._start.id,
            prompt=transcript.prompt.text,
            response=transcript.response,
            tokens=transcript.token_array(),
            prompt_length=len(transcript.prompt.tokens),
            finished=self._finish_reason != "length",
            policy_version=policy_version,
            logprobs=np.array(transcript.logprobs, np.float32),
            group=self.group,
            source=record.dataset,
            row=record.index if record.dataset else None,
            finish_reason=self._finish_reason,
            mask=np.array(transcript.mask, bool),
            turns=len(transcript.turn_lengths),
            turn_rewards=np.array(self._tally.rewards, np.float32),
            routed_experts=transcript.routed_experts,
            turn_lengths=np.array(transcript.turn_lengths, np.int64),
            messages=transcript.messages_json,
            cut_turns=self._tally.cut_turns,
            cut_observations=self._tally.cut_observations,
            tool_calls=self._tally.tool_calls if has_tools else None,
            errors=self._tally.errors,
        )

    async def _advance(self, last: Completion | None) -> GenerationRequest | None:
        try:
            if last is None:
                await self._begin()
            else:
                self._finish_reason = await self._take_turn(last)
        except Diverged:
            await self._begin()
        if self._finish_reason:
            await self._session.close()
            return None
        transcript = self._transcript
        seed = (*self._start.seed, len(transcript.turn_lengths))
        return GenerationRequest(transcript.token_array(), seed, self.group, self._room, transcript.routed_tokens)

    @property
    def _room(self) -> int:
        return self._rules.prompts.context_length - len(self._transcript.tokens)

    async def _begin(self) -> None:
        opening = (await self._session.reset())["observation"]
        prompt = self._start.prompt
        if isinstance(opening, str) and self._rules.config.url and prompt.text:  # a server cannot ask to keep it
            opening = _after_prompt(prompt, opening)
        if opening is not None:
            prompt = self._rules.prompts.with_content(prompt.record, opening)
        self._transcript = Transcript(self._rules.turn_format, prompt)
        self._tally = _Tally()
        subject = f"{self._rules.config.label}, for {prompt.record.place},"
        if not len(prompt.tokens) or (opening is None and not prompt.text):
            raise EnvironmentFailed(
                f"{subject} gave no prompt from reset, and the record has none. Return text or messages from reset, or "
                "give the data a prompt column."
            )
        if self._room < 1:
            raise EnvironmentFailed(
                f"{subject} gave a prompt of {len(prompt.tokens)} tokens, which leaves no room for a turn. Shorten it, "
                f"or raise model.encoder_seq_length={self._rules.prompts.context_length}."
            )

    async def _take_turn(self, turn: Completion) -> FinishReason | None:
        """None if the episode goes on."""
        transcript = self._transcript
        parser = self._rules.parser
        text = transcript.text_of(turn)
        parsed = parser.parse(transcript.tokens, turn.tokens.tolist(), text) if parser else ParsedTurn(text, text, [])
        transcript.add_turn(turn, text, parsed.message())
        self._tally.cut_turns += not turn.finished
        ran_out_of_room = not turn.finished and len(turn.tokens) < self._rules.prompts.max_new_tokens
        is_last_turn = len(transcript.turn_lengths) == self._rules.config.max_turns

        reply = EpisodeReply()
        if parser is None:
            reply = await self._session.step(text)
            if self._rules.config.gives_rewards:
                self._tally.rewards.append(reply["reward"])
        elif parsed.calls and not (is_last_turn or ran_out_of_room):  # otherwise no turn would read the results
            reply = await self._session.step(parsed.calls)
            self._tally.tool_calls += len(parsed.calls)
        self._tally.errors += reply.get("errors", 0)

        if ran_out_of_room:
            return "length"
        if parser and not parsed.calls:
            return turn.finish_reason if turn.finished else "environment"
        if reply.get("done"):
            return "environment"
        if is_last_turn:
            return "max_turns"
        assert reply["observation"] is not None
        return None if self._observe(reply["observation"], parsed.calls) else "length"

    def _observe(self, observation: Observation, calls: list[ToolCall]) -> bool:
        """Whether there is room for it, and for a token after it."""
        if isinstance(observation, str):
            observation = self._cut(observation)
        else:
            observation = [message | {"content": self._cut(message["content"])} for message in observation]
            observation = _with_call_names(observation, calls) if calls else observation
        try:
            return self._transcript.add_observation(observation, calls, self._rules.prompts.context_length - 1)
        except TemplateError as error:
            raise EnvironmentFailed(
                f"The chat template refuses the observation {observation!r:.200} of {self._rules.config.label}: "
                f"{error}. Give other messages, or name another template with model.data.chat_template."
            ) from None

    def _cut(self, text: str) -> str:
        limit = self._rules.config.max_observation_tokens
        shown = text if limit is None else self._rules.turn_format.encoder.cut(text, limit)
        self._tally.cut_observations += shown != text
        return shown


def _after_prompt(prompt: Prompt, text: str) -> Observation:
    if prompt.messages is None:
        return f"{prompt.text}\n\n{text}"
    last = prompt.messages[-1]
    if last["role"] != "user":
        return [*prompt.messages, {"role": "user", "content": text}]
    return [*prompt.messages[:-1], last | {"content": f"{message_text(last)}\n\n{text}"}]


def _with_call_names(results: Messages, calls: list[ToolCall]) -> Messages:
    return [
        result | {"name": call.get("name", "unknown")} | ({"tool_call_id": call["id"]} if "id" in call else {})
        for result, call in zip(results, calls, strict=True)
    ]
