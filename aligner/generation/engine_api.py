"""What the actor asks of a generation engine."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from aligner.config.actor import SamplingConfig
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import FinishReason

Timer = Callable[[str], AbstractContextManager[None]]  # adds a block's seconds to the metric time/NAME


@dataclass(frozen=True, eq=False)
class GenerationRequest:
    prompt: np.ndarray
    seed: tuple[int, ...]  # all of the response's randomness comes from this
    group: int = 0  # shared by the requests of one prompt
    room: int | None = None  # the tokens that its episode has left, if it is a turn
    routed_tokens: int = 0  # the prompt's first tokens, whose experts its episode has from earlier turns

    def limit(self, max_length: int) -> int:
        return min(max_length, self.room or max_length)


@dataclass(frozen=True, eq=False)
class Completion:
    tokens: np.ndarray  # as sampled, with the token that ended the response
    logprobs: np.ndarray  # under softmax(logits / temperature), before top-k, top-p and penalties
    finish_reason: FinishReason  # eos, end_string or length
    # With replay_routing, as in a rollout: from the request's `routed_tokens` on, up to the last token but one.
    routed_experts: np.ndarray | None = None

    @property
    def finished(self) -> bool:
        return self.finish_reason != "length"


@dataclass(frozen=True)
class GenerationJob:
    requests: Sequence[GenerationRequest]
    policy_version: int  # how many steps the policy's current weights have taken
    max_rows: int | None  # the most responses that one copy of the model decodes at once
    deliver: Callable[[Mapping[int, Completion]], None]  # takes completions by the request's index, on any thread
    sampling: SamplingConfig | None = None  # draws the tokens in place of the run's, which still defines the log-probs


class Turns(Protocol):
    """An episode, as an engine sees it."""

    @property
    def group(self) -> int: ...

    def next_request(self, last: Completion | None) -> Future[GenerationRequest | None]:
        """Call it with None to start, and then once with each turn's completion. It gives None when it is over.

        A request's prompt is the whole episode so far. If the episode had to start again, it is a first prompt.
        """


@dataclass(frozen=True)
class EpisodeJob:
    episodes: Sequence[Turns]
    policy_version: int
    max_rows: int | None
    max_episodes: int  # under way at once. A further one does not start until another is over
    deliver: Callable[[Sequence[int]], None]  # takes the indices of episodes that are over, on any thread
    sampling: SamplingConfig | None = None


class Engine(Protocol):
    """An engine gets the policy's weights through `GenerationBackend`. Only the actor's main thread calls it."""

    @property
    def streams(self) -> bool:
        """Whether completions arrive a few at a time. If not, they arrive together, and depend on the whole job."""

    def submit(self, job: GenerationJob) -> Future[Metrics]:
        """Sample with the policy's current weights. Those may change once this returns.

        The future ends when every completion is delivered. Its result has the job's times.
        """

    def play(self, job: EpisodeJob) -> Future[Metrics]:
        """The same for episodes. One version of the weights samples all their turns."""

    def wait_for_devices(self) -> None:
        """Returns when the engine no longer holds memory that the policy needs."""

    def forget_weights(self) -> None:
        """The policy was restored, so a version that was handed over may not be what it will be next time."""

    def close(self) -> None:
        """Abandon the jobs that are under way."""
