"""The actor, from its checks to its final model. It checks what is cheap first, then loads weights, then connects."""

import logging
import math
from contextlib import ExitStack

from aligner.actor.branch import start_branch
from aligner.actor.collector import Collector, ReplayCollector
from aligner.actor.connect import connect_critic
from aligner.actor.dynamic_sampling import DynamicSamplingCollector
from aligner.actor.early_stopping import EarlyStopping
from aligner.actor.estimator import AdvantageEstimator
from aligner.actor.evaluation import evaluate
from aligner.actor.loop import TrainingLoop
from aligner.actor.model_specs import policy_spec
from aligner.actor.policy import PolicyTrainer
from aligner.actor.policy_collector import PolicyCollector
from aligner.actor.recorder import StepRecorder
from aligner.actor.reference import load_reference
from aligner.actor.remote_critic import NoCritic, RemoteCritic
from aligner.actor.rollout_pipeline import RolloutPipeline
from aligner.actor.save_restore import ActorCheckpointer, ActorState
from aligner.actor.sources import SourcesBuilder
from aligner.actor.step import PPOStep
from aligner.actor.step_dumps import StepDumps
from aligner.actor.timing import PhaseTimer, StepProfiler
from aligner.actor.validation import Validator
from aligner.algorithm.schedule import RunPlan
from aligner.backends.factory import create_backend
from aligner.check.algorithm_checks import AlgorithmFunctions
from aligner.check.inspection import Inspection, inspect_roles
from aligner.config.actor import ActorConfig
from aligner.config.layout import layout_of
from aligner.config.run import log_dir, without_adapters
from aligner.context import RoleContext
from aligner.data.training_prompts import PromptData
from aligner.environments.host_messages import HostDescription
from aligner.errors import counted, raise_problems
from aligner.rollouts.buffer import RolloutBuffer
from aligner.storage.branch_point import pending_branch
from aligner.storage.replay import ReplayData, dump_metadata
from aligner.storage.run_directory import RunDirectory
from aligner.storage.run_record import HAS_OPENENV, HAS_OTHER_REFERENCE, open_run
from aligner.storage.run_start import has_results
from aligner.storage.run_status import RunStatus, status_kept, write_status
from aligner.storage.tracking import tracking

log = logging.getLogger(__name__)


def main(config: ActorConfig, context: RoleContext) -> None:
    if config.trainer.ppo.validate_only:
        config = without_adapters(config)
    folder = log_dir(config)
    branch_point = pending_branch(config.exp_manager)
    open_run(folder, config, has_results(folder))  # this refuses a wrong folder before the data is read
    inspection = _check_inputs(config, context)
    assert inspection.data is not None
    if branch_point:
        context.on_checked()  # the critic rebuilds itself meanwhile
        if config.trainer.ppo.max_steps != branch_point.step:
            branch_point.warn_of_other_schedule(_planned_rollouts(config, inspection.data.rollouts))
        start_branch(branch_point, config, inspection.files["actor"], inspection.data.rollouts, context.ranks)

    run = RunDirectory(config)
    functions = AlgorithmFunctions.of(config)
    run.add_inputs(inspection.data.digests() | {"backend": layout_of(config).backend})
    run.add_derived_settings(_derived_settings(config, functions, inspection.environment))
    context.on_checked()
    with ExitStack() as resources:
        if config.trainer.ppo.validate_only:
            evaluate(config, context, inspection, run, resources)
        else:
            _train(config, context, inspection, run, functions, resources)


def _train(
    config: ActorConfig,
    context: RoleContext,
    inspection: Inspection,
    run: RunDirectory,
    functions: AlgorithmFunctions,
    resources: ExitStack,
) -> None:
    data = inspection.data
    assert data is not None
    files = inspection.files["actor"]
    if isinstance(data, PromptData):
        builder = SourcesBuilder(config, context, files, data, resources)
        builder.start_environment(inspection.environment)

    plan = _plan_run(config, data.rollouts)
    backend = create_backend(policy_spec(config, files), context.ranks)
    max_length = config.max_sampled_tokens(files.context_length)
    policy = PolicyTrainer(backend, config, plan, functions.policy_loss, max_length)
    estimator = AdvantageEstimator(config, functions.estimator, max_length)
    run.add_inputs({"reference": backend.digest()})
    buffer = RolloutBuffer()
    state = ActorState(backend, policy, estimator, buffer)
    if run.checkpoint:
        state.restore(run.checkpoint)

    timer = PhaseTimer()
    collector: Collector
    validator = None
    if isinstance(data, ReplayData):
        critic_server = connect_critic(config, files, data, run)
        collector = ReplayCollector(config, data)
    else:
        reference = load_reference(config, inspection.files.get("reference", files), backend, context, run)
        critic_server = connect_critic(config, files, data, run)
        sources = builder.connect(backend, reference, critic_server, run, timer)
        pipeline = RolloutPipeline(buffer, config.model, data, sources, run.training)
        collector_class = DynamicSamplingCollector if config.trainer.ppo.dynamic_sampling else PolicyCollector
        collector = collector_class(config, buffer, data.rollouts, pipeline, run)
        if data.validation_sets:
            validator = Validator(config, data.validation_sets, sources, run.validation)

    early_stopping = EarlyStopping(config, run.metrics)
    last_step = collector.last_step(run.steps_done)
    if run.is_finished(min(last_step, early_stopping.step() or last_step), data.rollouts):
        return
    dumps = StepDumps(run.training, plan, dump_metadata(config, files, plan), buffer)
    critic = RemoteCritic(critic_server, run, dumps) if critic_server else NoCritic()
    source_names = [source.name for source in config.model.data.data_prefix.train_sources if source.name]
    step = PPOStep(collector, estimator, policy, critic, dumps, context.pause, timer, source_names)
    checkpointer = ActorCheckpointer(config, run, state, collector, critic)
    profiler = StepProfiler(timer, config.trainer.profile, run.folder, run.steps_done, last_step)
    context.on_loaded()

    with tracking(config, run.record.run, context.on_step) as on_step, critic.attached(run.steps_done, context.pause):
        context.pause.listen(context.deadline(config))
        _warn_if_shortened(run.metrics.last_step, last_step)
        run.begin(keep_up_to=last_step, servers=context.peers)
        run.save_tokenizer(files.tokenizer)
        recorder = StepRecorder(run.metrics, validator, on_step, timer, config.has_rewards)
        loop = TrainingLoop(step, recorder, checkpointer, profiler, context.pause, early_stopping.step)
        with status_kept(run.folder, last_step):
            final_step, model_folder = loop.run(run.steps_done)
    reason = early_stopping.reason() if final_step < collector.last_step(final_step) else None
    if reason:
        log.info("%s", reason, extra={"about": "run"})
        collector.reset()  # later steps may be under way
    resources.close()  # so that no generation writes to the run while it is being finished
    prompts_ran_out = isinstance(data, PromptData) and final_step != config.trainer.ppo.max_steps and not reason
    run.finish(final_step, exhausted_rollouts=data.rollouts if prompts_ran_out else None)
    write_status(run.folder, RunStatus("finished", final_step, reason or ""))
    log.info("Done. The policy is in %s", model_folder)


def _warn_if_shortened(reached_step: int, last_step: int) -> None:
    if reached_step > last_step:
        log.warning(
            "The run had reached step %d, and max_steps and max_epochs now end it at step %d. "
            "The dumps and metrics of the later steps are deleted.",
            reached_step,
            last_step,
        )


def _check_inputs(config: ActorConfig, context: RoleContext) -> Inspection:
    """Under `aligner run`, the actor checks its servers' settings and models together with its own."""
    inspection = inspect_roles({**context.peers, "actor": config}, named=bool(context.peers))
    raise_problems(inspection.problems)
    return inspection


def _derived_settings(
    config: ActorConfig, functions: AlgorithmFunctions, environment: HostDescription | None
) -> dict[str, object]:
    settings: dict[str, object] = {
        f"The code that {key} names": digest for key, digest in functions.source_digests().items()
    }
    if environment is not None:
        settings["The code of the environment"] = environment["source"]
        settings["model.encoder_seq_length, which ends an episode,"] = config.model.encoder_seq_length
    has_other_reference = config.model.ppo.reference.restore_from_path is not None
    return {**settings, HAS_OTHER_REFERENCE: has_other_reference, HAS_OPENENV: config.environment.url is not None}


def _plan_run(config: ActorConfig, available_rollouts: int) -> RunPlan:
    ppo = config.trainer.ppo
    per_step = config.model.ppo.num_rollout_samples
    available_steps = math.ceil(available_rollouts / per_step)
    if ppo.max_steps > available_steps and ppo.replay_from is None:
        log.warning(
            "trainer.ppo.max_steps=%d, but max_epochs=%d of these prompts last %s. Raise max_epochs for more.",
            ppo.max_steps,
            ppo.max_epochs,
            counted(available_steps, "step"),
        )
    return RunPlan(_planned_rollouts(config, available_rollouts), per_step, ppo.num_inner_epochs, config.model.seed)


def _planned_rollouts(config: ActorConfig, available: int) -> int:
    max_steps = config.trainer.ppo.max_steps
    return min(available, max_steps * config.model.ppo.num_rollout_samples) if max_steps > 0 else available
