"""The critic's update: one optimizer step on the clipped value loss for each global batch of a step's rows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from statistics import fmean

import numpy as np

from aligner.algorithm.objectives import ValueLoss
from aligner.algorithm.schedule import RunPlan, global_batches, lr_factor, warn_if_no_decay
from aligner.backends.interfaces import Row, StepResult, TrainingBackend, roll_back_on_error
from aligner.config.critic import CriticConfig
from aligner.critic.progress import AppliedUpdate, CriticProgress, UpdateResult
from aligner.critic.value_targets import ValueBatch, ValueTargets
from aligner.distributed.device import uses_gpu
from aligner.errors import NonFinite, first_line
from aligner.serving.served_model import ServedModel
from aligner.storage.run_record import ACCEPT_CHANGES_HINT

log = logging.getLogger(__name__)
_OPTIMIZER_STEPS_WITH_NO_PLAN = 10_000  # the length of the learning-rate schedule, if nothing else gives it


class CriticTrainer:
    def __init__(
        self,
        backend: TrainingBackend,
        config: CriticConfig,
        progress: CriticProgress,
        value_model: ServedModel,
        discard_partial_update: Callable[[], None],
    ) -> None:
        """`discard_partial_update` is called when a failed update has changed weights that cannot be rolled back."""
        self._backend = backend
        self._model = config.model
        self._ppo = config.trainer.ppo
        undo = self._ppo.undo_failed_updates
        self._undoes_failed_updates = not uses_gpu(config.trainer) if undo is None else undo
        self._progress = progress
        self._value_model = value_model
        self._discard_partial_update = discard_partial_update

    def values_before_update(self, rows: list[Row]) -> list[np.ndarray]:
        """The values of the next update's rows. That update reuses the forward pass of the first micro-batch."""
        outputs = self._backend.precompute_first_forward(rows[: self._model.global_batch_size])
        remaining = [i for i in range(len(rows)) if i not in outputs]
        if remaining:
            remaining_outputs = self._value_model.backend.score([rows[i] for i in remaining])
            outputs.update(zip(remaining, remaining_outputs, strict=True))
        return self._value_model.read_out([outputs[i] for i in range(len(rows))])

    def train(self, batch: ValueBatch, plan: RunPlan | None) -> UpdateResult:
        """Take one PPO step. `plan` is None for NeMo-Aligner's client, which sends none."""
        try:
            result = self._update(batch, plan)
        except NonFinite as error:
            raise NonFinite(
                f"{first_line(error)}, so the critic was not updated. Lower its model.optim.lr. {ACCEPT_CHANGES_HINT}"
            ) from None
        self._progress.steps += 1
        self._progress.last_update = AppliedUpdate(batch.digest, result)
        self._backend.offload_optimizer()
        log.info("step %d: loss %.4g, gradient norm %.4g", self._progress.steps, result.loss, result.grad_norm)
        return result

    def _update(self, batch: ValueBatch, plan: RunPlan | None) -> UpdateResult:
        batches = self._global_batches(batch, plan)
        total_steps = self._total_optimizer_steps(plan)
        if self._progress.optimizer_steps == 0:
            warn_if_no_decay(self._model.optim, total_steps)
        # An optimizer step with a non-finite loss changes nothing, so an update of one step needs no snapshot.
        can_roll_back = len(batches) > 1 and self._undoes_failed_updates
        results: list[StepResult] = []
        factor = 0.0
        try:
            with roll_back_on_error(self._backend) if can_roll_back else nullcontext():
                for steps_done, rows in enumerate(batches, start=self._progress.optimizer_steps):
                    factor = lr_factor(self._model.optim, steps_done, total_steps)
                    if rows:
                        results.append(self._optimizer_step(rows, factor))
        except Exception:
            if results and not can_roll_back:
                self._discard_partial_update()
            raise
        self._progress.optimizer_steps += len(batches)  # a global batch with nothing to train on counts too
        return UpdateResult(
            loss=fmean([result.loss for result in results] or [0.0]),
            grad_norm=fmean([result.grad_norm for result in results] or [0.0]),
            lr=factor * self._model.optim.lr,
        )

    def _optimizer_step(self, rows: Sequence[ValueTargets], factor: float) -> StepResult:
        loss = ValueLoss(
            old_values=[row.old_values for row in rows],
            returns=[row.returns for row in rows],
            masks=[row.mask for row in rows],
            clip=self._model.loss_clip_val,
            readout=self._value_model.readout,
        )
        return self._backend.train_step([Row(row.tokens, row.first) for row in rows], loss, factor)

    def _global_batches(self, batch: ValueBatch, plan: RunPlan | None) -> list[list[ValueTargets]]:
        """The trainable rows of each optimizer step, shuffled as the actor shuffles its own."""
        inner_epochs = plan.inner_epochs if plan else 1
        seed = plan.seed if plan else 0
        step = self._progress.steps + 1
        return [
            batch.trainable_rows(members)
            for members in global_batches(len(batch.rows), self._model.global_batch_size, inner_epochs, seed, step)
        ]

    def _total_optimizer_steps(self, plan: RunPlan | None) -> int:
        if self._ppo.max_steps is not None and self._ppo.max_steps > 0:
            return self._ppo.max_steps
        return plan.optimizer_steps(self._model.global_batch_size) if plan else _OPTIMIZER_STEPS_WITH_NO_PLAN
