"""The actor, from its checks to its final model. It checks what is cheap first, then loads weights, then connects."""

import logging
import math
from contextlib import ExitStack, closing

from aligner.actor.collector import Collector, ReplayCollector
from aligner.actor.connect import connect_critic, connect_reward
from aligner.actor.dynamic_sampling import DynamicSamplingCollector
from aligner.actor.engines import create_rollout_generator
from aligner.actor.estimator import AdvantageEstimator
from aligner.actor.loop import TrainingLoop
from aligner.actor.model_specs import policy_spec
from aligner.actor.policy import PolicyTrainer
from aligner.actor.policy_collector import PolicyCollector
from aligner.actor.recompute import LogprobRecomputer
from aligner.actor.recorder import StepRecorder
from aligner.actor.reference import load_reference
from aligner.actor.remote_critic import NoCritic, RemoteCritic
from aligner.actor.rollout_pipeline import RolloutPipeline, RolloutSources
from aligner.actor.rollout_scorer import RolloutScorer
from aligner.actor.save_restore import ActorCheckpointer, ActorState
from aligner.actor.step import PPOStep
from aligner.actor.step_dumps import StepDumps
from aligner.actor.timing import PhaseTimer, StepProfiler
from aligner.actor.validation import Validator
from aligner.algorithm.schedule import RunPlan
from aligner.backends.factory import create_backend
from aligner.check.algorithm_checks import AlgorithmFunctions
from aligner.check.inspection import inspect_roles
from aligner.config.actor import ActorConfig
from aligner.config.layout import layout_of
from aligner.context import RoleContext
from aligner.data.training_prompts import PromptData
from aligner.environments.arena import EpisodeArena
from aligner.environments.host_messages import HostDescription
from aligner.errors import raise_problems
from aligner.models.model_files import ModelFiles
from aligner.rollouts.buffer import RolloutBuffer
from aligner.storage.replay import ReplayData, dump_metadata
from aligner.storage.run_directory import RunDirectory
from aligner.storage.run_record import HAS_OPENENV, HAS_OTHER_REFERENCE
from aligner.storage.tracking import tracking

log = logging.getLogger(__name__)


def main(config: ActorConfig, context: RoleContext) -> None:
    with ExitStack() as resources:
        _train(config, context, resources)


def _train(config: ActorConfig, context: RoleContext, resources: ExitStack) -> None:
    run = RunDirectory(config)
    models, data, environment = _check_inputs(config, context)
    files = models["actor"]
    functions = AlgorithmFunctions.of(config)
    run.add_inputs(data.digests() | {"backend": layout_of(config).backend})
    run.add_derived_settings(_derived_settings(config, functions, environment))
    context.on_checked()
    arena = None
    if isinstance(data, PromptData) and environment is not None:
        arena = resources.enter_context(closing(EpisodeArena(config, files, data.train.encoder, environment)))
        arena.start_workers()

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
        reference = load_reference(config, models.get("reference", files), backend, context, run)
        critic_server = connect_critic(config, files, data, run)
        reward = connect_reward(config, files, data, run, critic_server)
        generator = create_rollout_generator(config, files, data, backend, context, timer, arena)
        resources.enter_context(closing(generator.engine))
        recompute = LogprobRecomputer.of(config, files, backend, context.ranks.world.compute.dtype, timer)
        scorer = RolloutScorer(reference, reward, context.pause, timer, generator.engine.streams)
        sources = RolloutSources(generator, recompute, scorer)
        pipeline = RolloutPipeline(buffer, config.model, data.train, sources, run.training)
        collector_class = DynamicSamplingCollector if config.trainer.ppo.dynamic_sampling else PolicyCollector
        collector = collector_class(config, buffer, data.rollouts, pipeline, run)
        if data.validation:
            validator = Validator(config, data.validation, sources, run.validation)

    last_step = collector.last_step(run.steps_done)
    if run.is_finished(last_step, data.rollouts):
        return
    dumps = StepDumps(run.training, plan, dump_metadata(config, files, plan))
    critic = RemoteCritic(critic_server, run, dumps) if critic_server else NoCritic()
    step = PPOStep(collector, estimator, policy, critic, dumps, context.pause, timer)
    checkpointer = ActorCheckpointer(config, run, state, collector, critic)
    profiler = StepProfiler(timer, config.trainer.profile, run.folder, run.steps_done, last_step)
    context.on_loaded()

    with tracking(config, run.record.run, context.on_step) as on_step, critic.attached(run.steps_done, context.pause):
        context.pause.listen(context.deadline(config))
        _warn_if_shortened(run.metrics.last_step, last_step)
        run.begin(keep_up_to=last_step)
        run.save_tokenizer(files.tokenizer)
        recorder = StepRecorder(run.metrics, validator, on_step, timer, config.has_rewards)
        loop = TrainingLoop(step, recorder, checkpointer, profiler, context.pause)
        last_step, model_folder = loop.run(run.steps_done)
    resources.close()  # so that no generation writes to the run while it is being finished
    prompts_ran_out = isinstance(data, PromptData) and last_step != config.trainer.ppo.max_steps
    run.finish(last_step, exhausted_rollouts=data.rollouts if prompts_ran_out else None)
    log.info("Done. The policy is in %s", model_folder)


def _warn_if_shortened(reached_step: int, last_step: int) -> None:
    if reached_step > last_step:
        log.warning(
            "The run had reached step %d, and max_steps and max_epochs now end it at step %d. "
            "The dumps and metrics of the later steps are deleted.",
            reached_step,
            last_step,
        )


def _check_inputs(
    config: ActorConfig, context: RoleContext
) -> tuple[dict[str, ModelFiles], PromptData | ReplayData, HostDescription | None]:
    """Under `aligner run`, the actor checks its servers' settings and models together with its own."""
    inspection = inspect_roles({**context.peers, "actor": config}, named=bool(context.peers))
    raise_problems(inspection.problems)
    assert inspection.data is not None
    return inspection.files, inspection.data, inspection.environment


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
            "trainer.ppo.max_steps=%d, but max_epochs=%d of these prompts last %d steps. Raise max_epochs for more.",
            ppo.max_steps,
            ppo.max_epochs,
            available_steps,
        )
    rollouts = min(available_rollouts, ppo.max_steps * per_step) if ppo.max_steps > 0 else available_rollouts
    return RunPlan(rollouts, per_step, ppo.num_inner_epochs, config.model.seed)
