"""The actor's side of the critic. If the critic is at another step, as after a restart, the actor catches it up."""

import json
import logging
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from aligner.actor.remote_server import RemoteServer
from aligner.actor.step_dumps import StepBatch, StepDumps
from aligner.background import completed, in_background
from aligner.errors import RequestRefused, ServerError, UserError
from aligner.files import NO_SPACE_REMEDY, DiskFull, is_out_of_space
from aligner.pause import PauseRequest
from aligner.rollouts.metrics import Metrics
from aligner.rollouts.rollout import Rollout
from aligner.serving.critic_commands import CriticAction, CriticCommand, CriticUpdate, training_inputs, value_positions
from aligner.serving.protocol import (
    HEARTBEAT_SECONDS,
    ActorProgress,
    OutOfStep,
    ScoringOptions,
    Tensors,
    text_column,
    token_inputs,
)
from aligner.storage.dumps import DamagedDump
from aligner.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)
T = TypeVar("T")
_MAX_ATTEMPTS = 20  # at one call, each after catching the critic up
_DETACH_SECONDS = 2


class CriticCannotCatchUp(UserError):
    """The critic needs the dump of `step`, which is missing or damaged."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(f"{cause} Start the critic on the exp_manager.explicit_log_dir that holds its checkpoints.")
        self.step = step
        self.cause = cause


class RemoteCritic:
    """A method that returns a Future runs in the background, so that the critic and the actor work at the same time."""

    def __init__(self, server: RemoteServer, run: RunDirectory, dumps: StepDumps) -> None:
        self._server = server
        self._run = run
        self._dumps = dumps
        self._model_names = server.config.critic.name
        self._session = uuid.uuid4().hex  # tells this launch of the actor from earlier ones
        self._lock = threading.Lock()  # a call that a pause has abandoned may still be running

    @contextmanager
    def attached(self, steps_done: int, pause: PauseRequest) -> Iterator[None]:
        """Take control of the critic for this launch. If it gets SIGTERM, it waits for the end of the block to stop."""
        detaching = threading.Event()
        heartbeats = in_background(self._send_heartbeats, detaching, pause)
        try:
            pause.wait_for(in_background(self._attach, steps_done))
            yield
        finally:
            detaching.set()
            with suppress(ServerError, TimeoutError):
                heartbeats.result(_DETACH_SECONDS)
                self._server.connection.infer(self._model_names.save, self._command("detach", 0), _DETACH_SECONDS)

    def answers(self) -> bool:
        """Whether the critic is there at this moment. Any other call would wait for it through an outage."""
        try:
            self._server.connection.describe(self._model_names.infer)
        except ServerError:
            return False
        return True

    def request_values(self, step: int, rollouts: Sequence[Rollout]) -> Future[list[np.ndarray]]:
        """Each rollout's values. Value i is read at the token before response token i."""
        return in_background(self._at_step, step - 1, lambda: self._get_values(step, rollouts))

    def train(self, step: int, batch: StepBatch) -> Future[Metrics]:
        return in_background(self._at_step, step - 1, lambda: self._send_update(step, batch))

    def save(self, steps_done: int, resumable: bool) -> Future[None]:
        return in_background(self._send_command, "save" if resumable else "save_weights", steps_done)

    def export(self, steps_done: int) -> Future[None]:
        return in_background(self._send_command, "export", steps_done)

    def prune(self, steps_done: int, resumable_steps: Sequence[int], best_steps: Sequence[int]) -> None:
        """Keep the checkpoints of `resumable_steps`, and only the weights of `best_steps`."""
        self._send_command("prune", steps_done, resumable_steps, best_steps)

    def _attach(self, steps_done: int) -> None:
        try:
            reply = self._infer(self._model_names.save, self._command("attach", steps_done))
        except RequestRefused as error:
            raise UserError(str(error)) from None
        self._run.add_critic_settings(_command_result(reply).get("settings", {}))

    def _infer(self, model: str, inputs: Tensors) -> Tensors:
        """For a call that may make the critic write. It is repeated while the critic's disk is full."""

        def attempt() -> Tensors:
            try:
                return self._server.infer(model, inputs)
            except RequestRefused as error:
                if is_out_of_space(error):
                    raise DiskFull(str(error).removesuffix(NO_SPACE_REMEDY).strip()) from None
                raise

        return self._run.space.retry(attempt)

    def _at_step(self, steps_done: int, call: Callable[[], T]) -> T:
        """Make `call`, which the critic refuses unless it has taken exactly `steps_done` steps."""
        with self._lock:
            for attempt in range(_MAX_ATTEMPTS):
                with suppress(OutOfStep):
                    if attempt:
                        self._catch_up(steps_done)
                    return call()
        raise ServerError(
            f"{_MAX_ATTEMPTS} times in a row, {self._server.connection} was at the wrong step. See its log."
        )

    def _catch_up(self, steps_done: int) -> None:
        """The critic loads its newest checkpoint, and trains again on the dumps of the steps after it."""
        self._server.check_identity()
        reply = self._infer(self._model_names.save, self._command("reattach", steps_done))
        critic_step = _command_result(reply)["steps_done"]
        if critic_step < steps_done:
            log.info("The critic is at step %d. Sending it the steps up to %d again.", critic_step, steps_done)
        for step in range(critic_step + 1, steps_done + 1):
            try:
                batch = self._dumps.read(step)
            except DamagedDump as problem:
                cause = f"The newest checkpoint of {self._server.connection} is of step {critic_step}, and {problem}"
                if (parent := self._run.record.parent) and step <= parent.step:
                    cause += " A branch's critic needs the actor's exp_manager.resume_from_checkpoint and its step."
                raise CriticCannotCatchUp(step, cause) from None
            self._send_update(step, batch)

    def _get_values(self, step: int, rollouts: Sequence[Rollout]) -> list[np.ndarray]:
        inputs = token_inputs([rollout.tokens[:-1] for rollout in rollouts], self._server.config.pad_to_length)
        inputs["prompt_lengths"] = np.array([[rollout.prompt_length] for rollout in rollouts], np.int64)
        options = ScoringOptions(exclusive=True, outputs="values", turn=self._progress(step - 1))
        values = self._server.score(inputs, options)["values"]
        return [row[value_positions(rollout)] for row, rollout in zip(values, rollouts, strict=True)]

    def _send_update(self, step: int, batch: StepBatch) -> Metrics:
        update = _json_input(CriticUpdate(self._progress(step - 1), batch.plan))
        reply = self._infer(self._model_names.train, training_inputs(batch.rollouts) | {"update": update})
        return {
            "critic/loss": float(reply["loss_mean"][0]),
            "critic/grad_norm": float(reply["grad_norm"][0]),
            "critic/lr": float(reply["lr"][0]),
        }

    def _send_command(
        self, action: CriticAction, steps_done: int, resumable_steps: Sequence[int] = (), best_steps: Sequence[int] = ()
    ) -> None:
        inputs = self._command(action, steps_done, resumable_steps, best_steps)
        self._at_step(steps_done, lambda: self._infer(self._model_names.save, inputs))

    def _send_heartbeats(self, detaching: threading.Event, pause: PauseRequest) -> None:
        """The reply to a heartbeat says whether the critic has been asked to stop. If so, the run pauses."""
        heartbeat = self._command("heartbeat", 0)
        seconds = self._server.config.request_seconds
        while not detaching.wait(HEARTBEAT_SECONDS):
            with suppress(ServerError):
                reply = self._server.connection.infer(self._model_names.save, heartbeat, seconds)
                if _command_result(reply)["stopping"]:
                    pause.request("a signal to the critic")

    def _progress(self, steps_done: int) -> ActorProgress:
        return ActorProgress(self._run.record.run, self._session, steps_done)

    def _command(
        self, action: CriticAction, steps_done: int, resumable_steps: Sequence[int] = (), best_steps: Sequence[int] = ()
    ) -> Tensors:
        command = CriticCommand(action, self._progress(steps_done), list(resumable_steps), list(best_steps))
        return {"dummy_var": np.zeros(1, np.int64), "command": _json_input(command)}


class NoCritic:
    """Takes the critic's place under an advantage estimator that needs none."""

    @contextmanager
    def attached(self, steps_done: int, pause: PauseRequest) -> Iterator[None]:
        yield

    def answers(self) -> bool:
        return True

    def request_values(self, step: int, rollouts: Sequence[Rollout]) -> Future[list[np.ndarray]]:
        return completed([])

    def train(self, step: int, batch: StepBatch) -> Future[Metrics]:
        return completed({})

    def save(self, steps_done: int, resumable: bool) -> Future[None]:
        return completed(None)

    def export(self, steps_done: int) -> Future[None]:
        return completed(None)

    def prune(self, steps_done: int, resumable_steps: Sequence[int], best_steps: Sequence[int]) -> None:
        pass


Critic = RemoteCritic | NoCritic


def _json_input(message: CriticUpdate | CriticCommand) -> np.ndarray:
    return text_column([json.dumps(asdict(message))])[0]


def _command_result(reply: Tensors) -> dict[str, Any]:
    return json.loads(reply["result"][0])
