"""An endpoint is what Triton calls a model: typed tensors, and a callable that answers a batch of requests."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aligner.errors import AlignerError, first_line
from aligner.serving.protocol import ServerDescription, Tensors

log = logging.getLogger(__name__)

# A failure is returned in place of a reply, not raised, so that the other requests of its batch are still answered.
Reply = Tensors | AlignerError
Signature = dict[str, tuple[type, tuple[int, ...]]]  # each tensor's dtype and shape, where -1 is any size


@dataclass(frozen=True)
class Endpoint:
    name: str
    answer: Callable[[Sequence[Tensors]], list[Reply]]
    inputs: Signature
    optional: tuple[str, ...]  # the inputs that a request may leave out
    outputs: Signature  # every endpoint also has the output `error`
    batching: bool  # whether Triton merges requests; if so, the shapes leave out the batch dimension
    description: ServerDescription

    @property
    def overlaps_requests(self) -> bool:
        """Whether `answer` is called on several threads, so that spare workers can start on another request."""
        return self.description.function_workers > 1


def as_failure(error: Exception) -> AlignerError:
    """The error that the client is sent. The traceback of an unforeseen failure stays in the server's log."""
    if isinstance(error, AlignerError):
        return error
    log.error("A request failed", exc_info=error)
    return AlignerError(f"the server failed with {type(error).__name__}: {first_line(error)}")


def one_by_one(answer: Callable[[Tensors], Tensors]) -> Callable[[Sequence[Tensors]], list[Reply]]:
    """Turn a function that answers one request, or raises, into an endpoint's `answer`."""

    def answer_each(requests: Sequence[Tensors]) -> list[Reply]:
        replies: list[Reply] = []
        for request in requests:
            try:
                replies.append(answer(request))
            except Exception as error:
                replies.append(as_failure(error))
        return replies

    return answer_each
