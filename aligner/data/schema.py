"""The column names of NeMo-Aligner, TRL, verl, OpenRLHF, Alpaca and ShareGPT, and what each column is for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

VERBATIM_COLUMNS = ("text", "prompt", "prompts", "prompt_text")  # by default, their text gets no chat template
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "context_messages", "chat")
_QUESTION_COLUMNS = ("instruction", "question", "query", "problem")  # by default, their text is a user's turn
PROMPT_COLUMNS = VERBATIM_COLUMNS + _CONVERSATION_COLUMNS + _QUESTION_COLUMNS
OPENING_COLUMNS = ("prompt", "prompts")  # a conversation in these may end with the opening of the answer, as in TRL
LLAMA_FACTORY_COLUMNS = ("conversations", "conversation", *_QUESTION_COLUMNS)
SYSTEM_COLUMNS = ("system", "system_prompt")
_TOOLS_COLUMNS = ("functions", "tools")  # if both are filled, the last counts
ARGUMENTS_COLUMN = "chat_template_kwargs"
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")
# Other trainers, or the data sets' authors, put these into the prompt.
_UNREAD_COLUMNS = ("context", "documents", "system_message", *MEDIA_COLUMNS)
_CONTEXT_COLUMNS = (*SYSTEM_COLUMNS, *_TOOLS_COLUMNS, ARGUMENTS_COLUMN, *_UNREAD_COLUMNS, "input", "history")
RESPONSE_COLUMNS = ("response", "completion", "output")
ANSWER_COLUMNS = ("answer", "reply")  # a response too, except beside `text`, where they hold the correct answer
_PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("accepted", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
KNOWN_COLUMNS = (*PROMPT_COLUMNS, "input", *(name for pair in _PAIR_COLUMNS for name in pair))
REPLY_OR_LABEL = re.compile("label|rating|score|chosen|reject|accept|respon|completion|output|answer|reply")


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """The form in which column names are compared, so that case and spacing do not matter."""
    visible = re.sub(r"[\ufeff\u200b-\u200f]", "", name)
    return re.sub(r"[\s_-]+", "_", visible.strip().lower())


def unused_columns(prompt_column: str, is_user_turn: bool, is_conversation: bool, has_template: bool) -> set[str]:
    """The columns that could add to a prompt, but not to one of this kind.

    With `is_user_turn`, its text is made a user's message. With `is_conversation`, it ends up as messages.
    """
    unused = set(_UNREAD_COLUMNS)
    if not (is_user_turn and prompt_column == "instruction"):
        unused.add("input")
    if not is_user_turn:
        unused.add("history")
    if not (is_user_turn or is_conversation):
        unused.update(SYSTEM_COLUMNS)
    if not (is_conversation and has_template):
        unused.update((*_TOOLS_COLUMNS, ARGUMENTS_COLUMN))
    return unused - {prompt_column}


@dataclass(frozen=True)
class Schema:
    """What the fields of a record are for. Records that have the same field names share one schema."""

    field_names: dict[str, str]  # from each normalized name to the name as the record spells it
    prompt_fields: tuple[str, ...]  # all that could be the prompt
    system_fields: tuple[str, ...]
    tools_fields: tuple[str, ...]
    context_fields: tuple[str, ...]  # all that could add to the prompt
    pair_fields: tuple[str, str] | None  # the chosen and the rejected reply

    @classmethod
    def of(cls, names: Sequence[str]) -> "Schema":
        field_names = {normalize_name(name): name for name in names}

        prompt_fields = [name for name in names if normalize_name(name) in PROMPT_COLUMNS]
        if not prompt_fields:
            prompt_fields = [name for name in names if normalize_name(name) == "input"]

        system_fields = []
        for column in SYSTEM_COLUMNS:
            if column in field_names:
                system_fields.append(column if column in names else field_names[column])

        pair_fields = None
        for chosen, rejected in _PAIR_COLUMNS:
            if chosen in field_names and rejected in field_names:
                pair_fields = (field_names[chosen], field_names[rejected])
                break
        return cls(
            field_names=field_names,
            prompt_fields=tuple(prompt_fields),
            system_fields=tuple(system_fields),
            tools_fields=tuple(field_names[column] for column in _TOOLS_COLUMNS if column in field_names),
            context_fields=tuple(name for name in names if normalize_name(name) in _CONTEXT_COLUMNS),
            pair_fields=pair_fields,
        )
