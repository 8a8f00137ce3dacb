"""Puts `aligner train-reward` together."""

import logging
from collections.abc import Callable
from dataclasses import replace

from aligner.backends.architectures import check_layout
from aligner.backends.factory import create_backend
from aligner.backends.model_files import open_model
from aligner.backends.ranks import Ranks
from aligner.checkpoint.reward_export import finish_reward_model
from aligner.config.layout import layout_of
from aligner.config.required import MODEL_KEY
from aligner.config.schema import RewardTrainingConfig
from aligner.errors import noting, refuse
from aligner.files import replacing
from aligner.launch.specs import reward_training_spec
from aligner.launch.start_up import deadline_of, end_start_up
from aligner.rollouts.metrics_file import Metrics
from aligner.training.reward_data import read_reward_data
from aligner.training.reward_model import RewardLoop, last_step_of
from aligner.training.run_state import RunState
from aligner.training.tracking import tracking
from aligner.training.waiting import PauseRequest

log = logging.getLogger(__name__)


def train_reward_model(
    config: RewardTrainingConfig, on_step: Callable[[Metrics, int], None], pause: PauseRequest, ranks: Ranks
) -> None:
    run, layout = RunState(config), layout_of(config)
    # To a back end it is a critic: a decoder with a head, which here is read at the last token.
    files = open_model(
        config.pretrained_checkpoint.restore_from_path, MODEL_KEY, "critic", config.model.encoder_seq_length
    )
    problems: list[str] = []
    with noting(problems):
        check_layout(files, layout)
    with noting(problems):
        data = read_reward_data(config, files)
    refuse(problems)
    files, last_step = replace(files, new_head=data.attributes), last_step_of(config, data)
    run.add_inputs(data.digests() | {"backend": layout.backend})
    if run.is_finished(last_step):
        return
    log.info("%d training and %d validation samples, in %d steps.", len(data.train), len(data.validation), last_step)

    backend = create_backend(reward_training_spec(config, files), ranks)
    run.add_inputs({"reference": backend.digest()})
    if run.checkpoint:
        backend.load(run.checkpoint.weights, run.checkpoint.resume)
    end_start_up()
    with tracking(config, run.record.run, on_step) as on_step:
        pause.arm()
        run.begin()
        loop = RewardLoop(config, backend, data, run, pause, deadline_of(config), on_step)
        loop.train()
    statistics = loop.statistics()
    with replacing(run.folder / "model") as draft:
        backend.export(draft)
        finish_reward_model(draft, files, data.ending, data.templated, statistics)
    run.finish(last_step)
    if "val/accuracy" in (row := run.metrics.rows[-1]):
        line = 'It ranks %.1f%% of %d validation pairs rightly. "The longer reply wins" gets %.1f%%.'
        log.info(line, 100 * row["val/accuracy"], len(data.validation), 100 * row["val/longer_wins"])
    log.info("Done. The reward model is in %s", run.folder / "model")
