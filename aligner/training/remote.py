"""A server as the actor uses it: awaited at the start, retried through outages, and held to one identity."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TypeVar

from aligner.backends.model_files import ModelFiles
from aligner.config.schema import Remotes
from aligner.errors import ServerError, UserError
from aligner.serving.protocol import Description, ModelDescription, Options, Tensors, text_column
from aligner.serving.transport import Connection, retrying

T = TypeVar("T")


@dataclass(frozen=True)
class Remote:
    connection: Connection
    model_name: str  # the one that scores
    config: Remotes
    description: Description

    @classmethod
    def connect(cls, connection: Connection, model_name: str, config: Remotes) -> "Remote":
        key = "remote_critic_rm." + ("critic" if connection.role == "critic" else "reward_model")
        remedy = (
            f"Start it with `aligner serve-{connection.role}`, correct {key}.ip and {key}.port, "
            "or raise remote_critic_rm.startup_seconds."
        )
        try:
            description = retrying(
                lambda: connection.describe(model_name),
                config.startup_seconds,
                remedy,
                quiet_seconds=5,
                about=connection.role,
            )
        except ServerError as error:
            raise UserError(str(error)) from None
        return cls(connection, model_name, config, description)

    def infer(self, model: str, inputs: Tensors) -> Tensors:
        return self._patiently(lambda: self.connection.infer(model, inputs, self.config.request_seconds))

    def score(self, inputs: Tensors, options: Options) -> Tensors:
        rows = len(next(iter(inputs.values())))
        reply = self.infer(self.model_name, inputs | {"options": text_column([json.dumps(asdict(options))] * rows)})
        if reply["identity"].flat[0].decode() != self.description.identity_digest:
            self.check_identity()
            raise ServerError(f"A different model answered as {self.connection}. Serve one model on that port.")
        return reply

    def check_identity(self) -> None:
        before = self.description.identity
        now = self._patiently(lambda: self.connection.describe(self.model_name)).identity
        if changed := [part for part in sorted(before | now) if before.get(part) != now.get(part)]:
            raise UserError(
                f"The {' and '.join(changed)} of {self.connection} changed during the run. "
                "Serve the original again, and run the same command to resume."
            )

    def rows_per_request(self, row_size: int) -> int:
        return max(1, min(self.description.max_request_rows, self.description.max_request_tokens // row_size))

    def _patiently(self, call: Callable[[], T]) -> T:
        remedy = "Start it again, or raise remote_critic_rm.outage_seconds."
        return retrying(call, self.config.outage_seconds, remedy, about=self.connection.role)


def reads_ids_of(model: ModelDescription, policy: ModelFiles) -> bool:
    """Whether every id that the policy can read or write is the same token to the server's model."""
    enough = model.embeddings >= min(policy.tokenizer.size, policy.embeddings)
    return enough and model.vocabulary.covers(policy.tokenizer.vocabulary)
