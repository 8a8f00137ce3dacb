"""Records for an environment that may write each episode's prompt itself. Such a run may also have no data at all."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from aligner.data.columns import ColumnFinder
from aligner.data.conversations import Content
from aligner.data.prompt_dataset import PromptDataset
from aligner.data.prompts import ROWS_ONLY_HINT, PromptEncoder
from aligner.data.record import Record
from aligner.errors import UserError

ENDLESS_ROLLOUTS = 2**48  # what a run with no data may generate. trainer.ppo.max_steps ends it


@dataclass(frozen=True)
class RowFinder(ColumnFinder):
    """A record with no prompt column has the empty prompt."""

    warns: ClassVar[bool] = False  # of unused columns, which the environment gets
    prompt_is_optional: ClassVar[bool] = True

    def prompt(self, record: Record) -> Content:
        try:
            prompt = self._read_prompt_column(record) if record.fields else None
            return "" if prompt is None else super().prompt(record)
        except UserError as error:
            raise UserError(f"{error} {ROWS_ONLY_HINT}") from None

    def identity(self, record: Record) -> str:
        """Records may share a prompt, and differ in what the environment hides."""
        return record.source


@dataclass(frozen=True)
class NoPromptFinder(RowFinder):
    """For environment.use_record_prompts=false."""

    def prompt(self, record: Record) -> Content:
        return ""


def empty_rows(encoder: PromptEncoder) -> PromptDataset:
    """One record with no fields. Its episodes differ by their seeds."""
    rows = PromptDataset(encoder)
    rows.add(Record.of(Path("an empty record,"), 1, {}, unit="number"), dataset=None, index_in_file=0, token_bound=1)
    return rows
