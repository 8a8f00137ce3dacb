"""Puts the actor together: first what can be refused cheaply, then the weights, then the servers."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from aligner.backends.device import threads_per_rank
from aligner.backends.factory import create_backend
from aligner.backends.model_files import open_model
from aligner.backends.protocol import Backend
from aligner.backends.ranks import Ranks
from aligner.config.layout import layout_of
from aligner.config.required import MODEL_KEY
from aligner.config.schema import ActorConfig, Remotes, seconds_of
from aligner.generation.engine import BackendEngine, DecodeRules, RanksEngine
from aligner.generation.protocol import Engine
from aligner.launch.events import EVENTS_VARIABLE
from aligner.launch.specs import policy_spec, reference_spec
from aligner.launch.start_up import end_start_up
from aligner.rollouts.buffer import Buffer
from aligner.rollouts.metrics_file import Metrics
from aligner.serving.protocol import REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE, access_token
from aligner.serving.transport import Connection
from aligner.training.actor_data import PromptData, dump_about, make_plan, read_prompts, read_replay
from aligner.training.loop import Loop
from aligner.training.metrics import summarize
from aligner.training.policy import PolicyTrainer
from aligner.training.remote import Remote
from aligner.training.remote_critic import RemoteCritic, check_critic
from aligner.training.remote_reward import RemoteReward
from aligner.training.run_state import RunState
from aligner.training.saving import Saver, restore
from aligner.training.sources import Collector, GeneratedSource, ReplayedSource, Source
from aligner.training.timing import Stopwatch
from aligner.training.waiting import PauseRequest

log = logging.getLogger(__name__)


def train_actor(
    config: ActorConfig, on_step: Callable[[Metrics, int], None], pause: PauseRequest, ranks: Ranks
) -> None:
    ppo, model, remotes = config.trainer.ppo, config.model, config.remote_critic_rm
    layout, run, timed = layout_of(config), RunState(config), Stopwatch()
    files = open_model(config.pretrained_checkpoint.restore_from_path, MODEL_KEY, "policy", model.encoder_seq_length)
    data = read_replay(config, files, Path(ppo.replay_from)) if ppo.replay_from else read_prompts(config, files)
    run.add_inputs(data.digests() | {"backend": layout.backend})
    plan = make_plan(config, data.rollouts)

    policy = PolicyTrainer(create_backend(policy_spec(config, files), ranks), config, plan)
    run.add_inputs({"reference": policy.backend.digest()})
    buffer = Buffer()
    if run.checkpoint:
        policy.backend.load(run.checkpoint.weights, run.checkpoint.resume)
        buffer, policy.counters = restore(run.checkpoint)
    reference = create_backend(reference_spec(config, files), ranks) if isinstance(data, PromptData) else None

    critic_server = _connect_critic(remotes)
    check_critic(critic_server, files, plan.rollouts_per_step, data.longest)
    run.add_inputs({f"critic {part}": value for part, value in critic_server.description.identity.items()})
    source: Source
    validate = None
    if isinstance(data, PromptData):
        assert reference is not None
        reward_server = critic_server if remotes.combine_rm_and_critic_server else _connect_reward(remotes)
        run.add_inputs({f"reward {part}": value for part, value in reward_server.description.identity.items()})
        reward = RemoteReward(reward_server, files, config.trainer.deterministic)
        reward.check_lengths(data.train + data.validation, data.max_new_tokens)
        rules = DecodeRules.of(model.ppo, files, data.max_new_tokens)
        engine = _engine(config, ranks, policy.backend, rules, pause)
        differs = layout.backend == "megatron" or ranks.world.compute.dtype.itemsize < 4
        recompute = differs if model.ppo.recompute_logprobs is None else model.ppo.recompute_logprobs
        collector = Collector(
            engine, policy.backend if recompute else None, reference, reward, files.tokenizer, pause, timed
        )
        source = GeneratedSource(collector, data.train, model, data.rollouts)
        validate = partial(_validate, collector, data, config, run) if data.validation else None
    else:
        source = ReplayedSource(data.dumps, data.steps)

    last_step = run.steps_done + source.steps_left(buffer, run.steps_done)
    last_step = min(last_step, ppo.max_steps) if ppo.max_steps > 0 else last_step
    if run.is_finished(last_step):
        log.warning("%s holds a finished run, so nothing was done. Extend it, or give a new folder.", run.folder)
        return
    critic = RemoteCritic(critic_server, run.record.run, plan, run.dumps)
    saver = Saver(config, policy, critic, [run.dumps, run.validation_dumps])
    loop = Loop(
        config=config,
        source=source,
        buffer=buffer,
        policy=policy,
        critic=critic,
        validate=validate,
        dumps=run.dumps,
        about=dump_about(config, files, plan),
        metrics=run.metrics,
        saver=saver,
        pause=pause,
        deadline=_deadline(config),
        timed=timed,
        on_step=on_step,
        steps_done=run.steps_done,
        last_step=last_step,
    )
    end_start_up()
    with critic.attached(run.steps_done, pause):
        pause.arm()
        run.begin()
        loop.run()
        exported = saver.export(last_step)
    run.finish(last_step)
    log.info("Done. The policy is in %s", exported)


def _connect_critic(remotes: Remotes) -> Remote:
    server = Connection("critic", remotes.critic.ip, remotes.critic.port, access_token(TOKEN_VARIABLE))
    return Remote.connect(server, remotes.critic.name.infer, remotes)


def _connect_reward(remotes: Remotes) -> Remote:
    where, token = remotes.reward_model, access_token(REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE)
    return Remote.connect(Connection("reward", where.ip or "localhost", where.port, token), where.name, remotes)


def _engine(config: ActorConfig, ranks: Ranks, policy: Backend, rules: DecodeRules, pause: PauseRequest) -> Engine:
    threads = threads_per_rank(config.trainer.generation_threads, ranks.world.compute.ranks_here)
    if ranks.world.size == 1:
        return BackendEngine(policy, rules, threads, pause.check)
    return RanksEngine(ranks, policy, rules, threads)


def _validate(collector: Collector, data: PromptData, config: ActorConfig, run: RunState, step: int) -> Metrics:
    rollouts, truncated = collector.validate(data.validation, config.model, step)
    run.validation_dumps.write(step, rollouts, {})
    return summarize("val", rollouts) | {"val/reward_truncated": truncated}


def _deadline(config: ActorConfig) -> float:
    """Under `aligner run` the launch is the supervisor's, so that a restart of the actor does not reset the clock."""
    age = time.time() - psutil.Process(os.getppid() if EVENTS_VARIABLE in os.environ else None).create_time()
    return time.monotonic() - age + min(map(seconds_of, (config.trainer.max_time, config.exp_manager.max_time_per_run)))
