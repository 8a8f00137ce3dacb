"""What a reward function can be told about some rows, whatever its form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

MessageList = list[dict[str, Any]]
_PER_ROW = (
    "prompts",
    "responses",
    "rows",
    "prompt_messages",
    "turn_messages",
    "messages",
    "tokens",
    "finished",
    "groups",
)


@dataclass(frozen=True)
class FunctionInput:
    prompts: list[str]
    responses: list[str]
    rows: list[dict[str, Any]]  # each prompt's record in the data
    # The fields below are None if the request does not say.
    prompt_messages: list[MessageList | None] | None = None  # an entry is None for a prompt of plain text
    turn_messages: list[MessageList | None] | None = None  # an episode's messages after its prompt
    messages: list[MessageList | None] | None = None  # the prompt's, with the response or the turns
    tokens: list[list[int] | None] | None = None  # of the response
    finished: list[bool] | None = None
    groups: list[int | None] | None = None  # the rows of a group are adjacent
    step: int | None = None
    max_steps: int | None = None
    validation: bool = False
    columns: list[str] | None = None  # of the whole data, including those that these rows lack

    def __len__(self) -> int:
        return len(self.prompts)

    def select(self, indices: Sequence[int]) -> "FunctionInput":
        per_row: dict[str, Any] = {name: getattr(self, name) for name in _PER_ROW}
        selected: dict[str, Any] = {name: values and [values[i] for i in indices] for name, values in per_row.items()}
        return replace(self, **selected)

    def with_all_columns(self) -> "FunctionInput":
        """So that the columns that a call gets do not depend on which of the rows it holds."""
        names = [*(self.columns or []), *(name for row in self.rows for name in row)]
        return replace(self, columns=list(dict.fromkeys(names)))
