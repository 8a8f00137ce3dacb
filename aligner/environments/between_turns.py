"""Finds what a chat template writes between the end of the policy's turn and the start of its next one.

Rendering the whole conversation again would not give the sampled ids: a template may drop earlier reasoning, or write a
call's arguments anew. So the template gets stand-ins for the policy's turns, and only what follows the last is used.
"""

import json
import os
from collections.abc import Collection, Iterator, Sequence

from aligner.environments.host_messages import ToolCall
from aligner.environments.tool_calls import as_template_call
from aligner.models.messages import Message, Messages, TemplateArguments
from aligner.models.tokenizer import TemplateError, Tokenizer


class TemplateGaps:
    """For one episode."""

    def __init__(
        self, tokenizer: Tokenizer, end_texts: Collection[str], opening: Messages, arguments: TemplateArguments
    ) -> None:
        """`end_texts` are the spellings of the tokens that may end a turn."""
        self._tokenizer = tokenizer
        self._end_texts = end_texts
        self._arguments = arguments
        # A final message of the assistant's is the start of the first turn.
        self._history = list(opening[:-1] if opening[-1]["role"] == "assistant" else opening)

    def after_turn(self, calls: Sequence[ToolCall], observation: Messages) -> str:
        """It starts with the template's end of turn. Raises TemplateError."""
        marker = "zqturnqz"
        while marker in json.dumps([self._history, observation, self._arguments, calls]):
            marker += "z"
        problem = "it leaves out the assistant's turn"
        for turn, past_turn in zip(_stand_ins(calls, marker), _stand_ins(calls, "a"), strict=True):
            try:
                gap = self._gap(turn, observation, marker)
            except TemplateError as error:
                problem = str(error)
                continue
            if gap is not None:
                self._history += [past_turn, *observation]
                return gap
        raise TemplateError(problem)

    def _gap(self, turn: Message, observation: Messages, marker: str) -> str | None:
        """None if this stand-in does not show where the turn ends."""
        text = self._tokenizer.render([*self._history, turn, *observation], True, self._arguments)
        _, found, rest = text.partition(marker)
        if not found or "tool_calls" not in turn:
            return rest if found else None
        # The rest of the call comes first. The end token must be the turn's own, and not one of the observation's.
        alone = self._tokenizer.render([*self._history, turn], False, self._arguments).partition(marker)[2]
        end = min((rest.index(end_text) for end_text in self._end_texts if end_text in rest), default=len(rest) + 1)
        return rest[end:] if end <= len(os.path.commonprefix([alone, rest])) else None


def _stand_ins(calls: Sequence[ToolCall], text: str) -> Iterator[Message]:
    """The most faithful first. Some templates write a result only after its call, and some allow only one call."""
    if calls:
        written = [as_template_call(call | ToolCall(arguments={})) for call in calls[:-1]]
        last = as_template_call(calls[-1] | ToolCall(arguments={"text": text}))
        yield {"role": "assistant", "content": "", "tool_calls": [*written, last]}
        if written:
            yield {"role": "assistant", "content": "", "tool_calls": [last]}
    yield {"role": "assistant", "content": text}
