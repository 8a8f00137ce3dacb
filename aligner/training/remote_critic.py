"""The actor's side of the critic. Whenever the two are out of step, the critic is brought to where the actor is."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from aligner.algorithm.schedule import Plan
from aligner.backends.model_files import ModelFiles
from aligner.errors import RequestRefused, ServerError, UserError
from aligner.rollouts.dumps import Dumps
from aligner.rollouts.record import Rollout
from aligner.serving.critic_commands import Command, Update
from aligner.serving.protocol import (
    HEARTBEAT_SECONDS,
    ModelDescription,
    Options,
    OutOfStep,
    Tensors,
    Turn,
    text_column,
    token_inputs,
)
from aligner.training.actor_data import PromptData, ReplayData
from aligner.training.remote import Remote, reads_ids_of
from aligner.training.waiting import PauseRequest, in_background

log = logging.getLogger(__name__)
T = TypeVar("T")
_MOST_RECOVERIES = 20  # within one call


def check_critic(remote: Remote, policy: ModelFiles, rows: int, data: PromptData | ReplayData) -> None:
    """Refuse a critic that cannot take steps of `rows` rollouts from `data`."""
    server, longest = remote.connection, data.longest
    check_critic_model(remote.description.model, str(server), policy, data)
    if rows > remote.rows_per_request(max(longest, remote.config.pad_to_length or 0)):
        raise UserError(
            f"A step of {rows} rollouts is too large a request for {server}. "
            "Raise its trainer.ppo.max_request_rows and max_request_tokens."
        )


def check_critic_model(
    model: ModelDescription | None, server: str, policy: ModelFiles, data: PromptData | ReplayData | None
) -> None:
    if model is None or not reads_ids_of(model, policy):
        raise UserError(
            f"The tokenizer of {server} has another vocabulary than the policy's, so it cannot value the policy's "
            "tokens. Start the critic from the policy, or from a reward model with the policy's tokenizer."
        )
    if data and (longest := data.longest_beyond(model.context)) > model.context:
        raise UserError(
            f"The longest prompt and its response take {longest} tokens, and the limit of {server} is {model.context}. "
            f"Set the actor's model.encoder_seq_length={model.context} so that such prompts are skipped."
        )


class NoCritic:
    """Takes the critic's place under an estimator that needs none."""

    @contextmanager
    def attached(self, steps_done: int, pause: PauseRequest) -> Iterator[None]:
        yield

    def values(self, step: int, rollouts: Sequence[Rollout]) -> list[np.ndarray]:
        return []

    def train(self, step: int, rollouts: Sequence[Rollout]) -> dict[str, float]:
        return {}

    def order(self, action: Any, steps_done: int, whole: Sequence[int] = (), weights: Sequence[int] = ()) -> None:
        pass


class RemoteCritic:
    def __init__(self, remote: Remote, run: str, plan: Plan, dumps: Dumps) -> None:
        self._remote, self._run, self._plan, self._dumps = remote, run, plan, dumps
        self._names = remote.config.critic.name
        self._session = uuid.uuid4().hex
        self._lock = threading.Lock()  # an abandoned call may still be under way

    @contextmanager
    def attached(self, steps_done: int, pause: PauseRequest) -> Iterator[None]:
        """Take the critic over for this launch. It waits for the end of the block before it obeys a SIGTERM."""
        done = threading.Event()
        heartbeats = in_background(self._send_heartbeats, done, pause)
        try:
            pause.result(in_background(self._attach, steps_done))
            yield
        finally:
            done.set()
            with suppress(ServerError, TimeoutError):
                heartbeats.result(2)
                self._remote.connection.infer(self._names.save, self._command("detach", 0), 2)

    def values(self, step: int, rollouts: Sequence[Rollout]) -> list[np.ndarray]:
        """For step `step`: value i of a rollout is read at the token before its response token i."""
        inputs = token_inputs([rollout.tokens[:-1] for rollout in rollouts], self._remote.config.pad_to_length)
        inputs["prompt_lengths"] = np.array([[rollout.prompt_length] for rollout in rollouts], np.int64)
        options = Options(exclusive=True, outputs="values", turn=self._turn(step - 1))
        table = self._after(step - 1, lambda: self._remote.score(inputs, options))["values"]
        return [row[r.prompt_length - 1 : len(r.tokens) - 1] for row, r in zip(table, rollouts, strict=True)]

    def train(self, step: int, rollouts: Sequence[Rollout]) -> dict[str, float]:
        reply = self._after(step - 1, lambda: self._send_update(step, rollouts))
        names = {"critic/loss": "loss_mean", "critic/grad_norm": "grad_norm", "critic/lr": "lr"}
        return {metric: float(reply[output][0]) for metric, output in names.items()}

    def order(self, action: Any, steps_done: int, whole: Sequence[int] = (), weights: Sequence[int] = ()) -> None:
        inputs = self._command(action, steps_done, whole, weights)
        self._after(steps_done, lambda: self._remote.infer(self._names.save, inputs))

    def _attach(self, steps_done: int) -> None:
        try:
            self._remote.infer(self._names.save, self._command("attach", steps_done))
        except RequestRefused as error:
            raise UserError(str(error)) from None

    def _after(self, steps_done: int, call: Callable[[], T]) -> T:
        """Make `call` on a critic that has taken exactly `steps_done` steps."""
        with self._lock:
            for attempt in range(_MOST_RECOVERIES):
                with suppress(OutOfStep):
                    if attempt:
                        self._bring_to(steps_done)
                    return call()
        raise ServerError(f"{_MOST_RECOVERIES} times in a row, {self._remote.connection} lost its place. See its log.")

    def _bring_to(self, steps_done: int) -> None:
        self._remote.check_identity()
        reply = self._remote.infer(self._names.save, self._command("reattach", steps_done))
        reached = json.loads(reply["result"][0])["steps_done"]
        if reached < steps_done:
            log.info("The critic is at step %d. Sending it the steps up to %d again.", reached, steps_done)
        for step in range(reached + 1, steps_done + 1):
            if not self._dumps.path(step).exists():
                raise UserError(
                    f"The newest checkpoint of {self._remote.connection} is of step {reached}, and the dump of step "
                    f"{step} is gone. Start the critic on the exp_manager.explicit_log_dir that holds its checkpoints."
                )
            self._send_update(step, self._dumps.read(step))

    def _send_update(self, step: int, rollouts: Sequence[Rollout]) -> Tensors:
        tokens = token_inputs([rollout.tokens for rollout in rollouts])["tokens"]
        returns, values, mask = np.zeros((3, len(tokens), tokens.shape[1] - 1), np.float32)
        for i, rollout in enumerate(rollouts):
            span = i, slice(rollout.prompt_length - 1, len(rollout.tokens) - 1)
            returns[span], values[span], mask[span] = rollout.returns, rollout.values, 1
        update = _json(Update(self._turn(step - 1), self._plan))
        inputs = {"tokens": tokens, "returns": returns, "prev_values": values, "mask": mask, "update": update}
        return self._remote.infer(self._names.train, inputs)

    def _send_heartbeats(self, done: threading.Event, pause: PauseRequest) -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            with suppress(ServerError):
                inputs, seconds = self._command("heartbeat", 0), self._remote.config.request_seconds
                if json.loads(self._remote.connection.infer(self._names.save, inputs, seconds)["result"][0])[
                    "stopping"
                ]:
                    pause.make("a signal to the critic")

    def _turn(self, steps_done: int) -> Turn:
        return Turn(self._run, self._session, steps_done)

    def _command(self, action: Any, steps_done: int, whole: Sequence[int] = (), weights: Sequence[int] = ()) -> Tensors:
        command = Command(action, self._turn(steps_done), list(whole), list(weights))
        return {"dummy_var": np.zeros(1, np.int64), "command": _json(command)}


Critic = RemoteCritic | NoCritic


def _json(message: Any) -> np.ndarray:
    return text_column([json.dumps(asdict(message))])[0]
