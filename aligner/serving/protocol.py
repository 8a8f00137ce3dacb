"""What servers and clients agree on, beyond NeMo-Aligner's tensors. docs/servers.md describes it for users.

The dataclasses here are sent as JSON, so their field names are part of the protocol.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, TypeVar

import numpy as np

from aligner.digests import digest
from aligner.errors import RequestRefused
from aligner.models.vocabulary import Vocabulary
from aligner.workers.function_form import FunctionForm

Tensors = dict[str, np.ndarray]

DESCRIPTION_PARAMETER = "aligner"  # the parameter of a Triton model's config that holds the ServerDescription
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 6.0  # an actor that has not been heard for this long is taken to be gone


class OutOfStep(RequestRefused):
    """The critic is not at the actor's step, as after a restart of either. The actor can catch it up."""

    PREFIX = "out of step: "  # a client recognises this error by the start of its message


@dataclass(frozen=True)
class ModelDescription:
    vocabulary: Vocabulary
    embeddings: int  # the number of token ids that the model accepts
    context: int  # the most tokens in a row
    is_decoder: bool
    template: str | None  # digest of the chat template
    retokenizes: bool  # aligner trained it, so the server encodes every row as that training did
    # A server of an earlier version does not send the fields below.
    reads_pairs: bool = False  # a prompt and its response are encoded as a pair of texts
    takes_template_arguments: bool = False  # a row of `messages` may be an object that holds them too


@dataclass(frozen=True)
class ServedFunction:
    """What an actor needs to check its data against one reward function, and to send what that function takes."""

    key: str  # in the server's config: reward_function, or reward_functions.NAME
    form: FunctionForm
    # Only for a function of aligner.rewards. A user's own kwargs may hold a key, and anyone can read a description.
    shipped_function: str | None = None
    shipped_function_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class ServerDescription:
    """What a server says about itself, as JSON in its Triton model config."""

    model: ModelDescription | None  # None if there is only a reward function
    reward_width: int  # rewards per row; 0 for a critic that gives no rewards
    has_function: bool
    max_request_rows: int
    max_request_tokens: int
    identity: dict[str, str]  # digests of the weights, tokenizer, standardization and function
    # A server of an earlier version does not send the fields below.
    function_seconds: float = 0.0  # the longest that a call to a reward function may take, with its retries
    function_row_seconds: float = 0.0  # what each row may add to that, if a request takes several calls of a worker
    functions: tuple[ServedFunction, ...] = ()  # if there are any, the server takes the input `context`
    function_workers: int = 1  # of the function that has the most. With more than 1, requests overlap
    # As in `functions`, for actors of an earlier version, which know only of one function.
    shipped_function: str | None = None
    shipped_function_kwargs: dict[str, Any] | None = None

    @property
    def identity_digest(self) -> str:
        return digest(self.identity)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "ServerDescription":
        model = data["model"]
        if model is not None:
            vocabulary = _from_known_fields(Vocabulary, model["vocabulary"])
            model = _from_known_fields(ModelDescription, model | {"vocabulary": vocabulary})
        functions = tuple(
            _from_known_fields(ServedFunction, function | {"form": _from_known_fields(FunctionForm, function["form"])})
            for function in data.get("functions", ())
        )
        return _from_known_fields(ServerDescription, data | {"model": model, "functions": functions})


@dataclass(frozen=True)
class ActorProgress:
    """Which actor sent a request, and how many steps the critic must have taken before it."""

    run: str
    session: str  # identifies one launch of the actor
    steps_done: int


@dataclass(frozen=True)
class ScoringOptions:
    """The `options` input of `reward_model` and `critic_infer`."""

    exclusive: bool = False  # share no micro-batch with another request, so that results do not depend on timing
    overlong: Literal["refuse", "keep_end", "keep_start"] = "refuse"
    outputs: Literal["all", "rewards", "values", "token_counts"] = "all"
    turn: ActorProgress | None = None  # if it is given, a critic answers only when it is at that step


_Description = TypeVar("_Description", ServerDescription, ModelDescription, Vocabulary, ServedFunction, FunctionForm)


def _from_known_fields(kind: type[_Description], data: dict[str, Any]) -> _Description:
    """Ignores the fields that a later version of aligner has added. One that has a default may be missing."""
    wanted = [field.name for field in fields(kind) if field.name in data or field.default is MISSING]
    return kind(**{name: data[name] for name in wanted})


def has_score(parts: Mapping[str, float]) -> bool:
    """Whether anything applied to the row with these parts. A part NAME/KEY is only logged."""
    return any("/" not in name for name in parts)


def text_column(texts: list[str]) -> np.ndarray:
    """The texts as bytes, [B, 1]. The dtype is object, since numpy's own string types drop trailing NULs."""
    column = np.empty((len(texts), 1), object)
    column[:, 0] = [text.encode(errors="surrogatepass") for text in texts]
    return column


def padded(rows: list[np.ndarray], width: int, dtype: type) -> np.ndarray:
    """[B, width], with zeros on the right."""
    table: np.ndarray = np.zeros((len(rows), width), dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def token_inputs(rows: list[np.ndarray], width: int | None = None) -> Tensors:
    """A request's `tokens` and `sequence_lengths`. The rows are padded to at least `width`."""
    lengths = np.array([len(row) for row in rows], np.int64)
    tokens = padded(rows, max(width or 1, lengths.max()), np.int64)
    return {"tokens": tokens, "sequence_lengths": lengths[:, None]}
