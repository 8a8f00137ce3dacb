"""`aligner eval`: one validation of a frozen model, with no critic and no optimizer."""

import logging
from contextlib import ExitStack

from aligner.actor.model_specs import frozen_policy_spec
from aligner.actor.recorder import StepRecorder
from aligner.actor.reference import load_reference
from aligner.actor.sources import SourcesBuilder
from aligner.actor.timing import PhaseTimer
from aligner.actor.validation import Validator
from aligner.backends.factory import create_backend
from aligner.check.inspection import Inspection
from aligner.config.actor import ActorConfig
from aligner.context import RoleContext
from aligner.data.training_prompts import PromptData
from aligner.errors import Paused, counted
from aligner.storage.run_directory import RunDirectory
from aligner.storage.run_status import status_kept
from aligner.storage.tracking import tracking

log = logging.getLogger(__name__)


def evaluate(
    config: ActorConfig, context: RoleContext, inspection: Inspection, run: RunDirectory, resources: ExitStack
) -> None:
    data = inspection.data
    assert isinstance(data, PromptData)
    files = inspection.files["actor"]
    builder = SourcesBuilder(config, context, files, data, resources)
    builder.start_environment(inspection.environment)
    backend = create_backend(frozen_policy_spec(config, files), context.ranks)
    run.add_inputs({"reference": backend.digest()})
    reference = load_reference(config, inspection.files.get("reference", files), backend, context, run)
    timer = PhaseTimer()
    sources = builder.connect(backend, reference, None, run, timer)
    validator = Validator(config, data.validation_sets, sources, run.validation)
    context.on_loaded()

    with tracking(config, run.record.run, context.on_step) as on_step:
        context.pause.listen(context.deadline(config))
        run.begin(keep_up_to=0, servers=context.peers)
        run.save_tokenizer(files.tokenizer)
        log.info(
            "Evaluating %s on %s.",
            config.pretrained_checkpoint.restore_from_path,
            counted(len(data.validation), "prompt"),
            extra={"about": "run"},
        )
        with status_kept(run.folder, last_step=0):
            try:
                StepRecorder(run.metrics, validator, on_step, timer, config.has_rewards).add_missing_validation(0, 0)
            except Paused as reason:
                raise Paused(f"Paused by {reason}. Run the same command to carry on.") from None
    resources.close()
    run.finish(0)
