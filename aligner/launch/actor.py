"""Puts the actor together: first what can be refused cheaply, then the weights, then the servers."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from aligner.backends.device import threads_per_rank
from aligner.backends.factory import create_backend
from aligner.backends.model_files import ModelFiles
from aligner.backends.protocol import Backend
from aligner.backends.ranks import Ranks
from aligner.config.layout import layout_of
from aligner.config.schema import ActorConfig, RoleConfig
from aligner.errors import refuse
from aligner.generation.engine import BackendEngine, DecodeRules, RanksEngine
from aligner.generation.protocol import Engine
from aligner.launch.inspection import inspect_roles
from aligner.launch.specs import policy_spec, reference_spec
from aligner.launch.start_up import deadline_of, end_start_up
from aligner.rollouts.buffer import Buffer
from aligner.rollouts.metrics_file import Metrics
from aligner.serving.protocol import REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE, access_token
from aligner.serving.transport import Connection
from aligner.training.actor_data import PromptData, ReplayData, dump_about, make_plan
from aligner.training.loop import Loop
from aligner.training.metrics import summarize
from aligner.training.policy import PolicyTrainer
from aligner.training.remote import Remote
from aligner.training.remote_critic import NoCritic, RemoteCritic, check_critic
from aligner.training.remote_reward import RemoteReward
from aligner.training.run_state import RunState
from aligner.training.saving import Saver, restore
from aligner.training.sources import Collector, GeneratedSource, ReplayedSource, Source
from aligner.training.timing import Stopwatch, Tracer
from aligner.training.tracking import tracking
from aligner.training.waiting import PauseRequest

log = logging.getLogger(__name__)


def train_actor(
    config: ActorConfig,
    on_step: Callable[[Metrics, int], None],
    pause: PauseRequest,
    ranks: Ranks,
    peers: Mapping[str, RoleConfig] | None = None,
    on_checked: Callable[[], None] = lambda: None,
) -> None:
    """`peers` are the configs of servers that are to be checked together with the actor."""
    ppo, run, timed = config.trainer.ppo, RunState(config), Stopwatch()
    found = inspect_roles({**(peers or {}), "actor": config}, named=bool(peers))
    refuse(found.problems)
    files, data = found.files["actor"], found.data
    assert data is not None
    run.add_inputs(data.digests() | {"backend": layout_of(config).backend})
    on_checked()
    plan = make_plan(config, data.rollouts)

    policy = PolicyTrainer(create_backend(policy_spec(config, files), ranks), config, plan)
    run.add_inputs({"reference": policy.backend.digest()})
    buffer = Buffer()
    if run.checkpoint:
        policy.backend.load(run.checkpoint.weights, run.checkpoint.resume)
        buffer, policy.counters = restore(run.checkpoint)
    parts = _Parts(config, files, ranks, run, pause, timed)
    reference = None if isinstance(data, ReplayData) else parts.reference()

    critic_server = parts.critic_server(data) if ppo.needs_critic else None
    source: Source
    validate = None
    if isinstance(data, PromptData):
        collector = parts.collector(data, policy.backend, reference, critic_server)
        source = GeneratedSource(collector, data.train, config.model, data.rollouts)
        validate = partial(parts.validate, collector, data) if data.validation else None
    else:
        source = ReplayedSource(data.dumps, data.steps)

    last_step = run.steps_done + source.steps_left(buffer, run.steps_done)
    last_step = min(last_step, ppo.max_steps) if ppo.max_steps > 0 else last_step
    if run.is_finished(last_step):
        return
    critic = RemoteCritic(critic_server, run.record.run, plan, run.dumps) if critic_server else NoCritic()
    saver = Saver(config, policy, critic, [run.dumps, run.validation_dumps])
    end_start_up()
    with tracking(config, run.record.run, on_step) as on_step, critic.attached(run.steps_done, pause):
        pause.arm()
        run.begin()
        run.keep_tokenizer(files.tokenizer)
        Loop(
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
            deadline=deadline_of(config),
            timed=timed,
            tracer=Tracer(config.trainer.profile, run.folder, run.steps_done),
            on_step=on_step,
            steps_done=run.steps_done,
            last_step=last_step,
        ).run()
        exported = saver.export(last_step)
    run.finish(last_step)
    log.info("Done. The policy is in %s", exported)


@dataclass(frozen=True)
class _Parts:
    config: ActorConfig
    files: ModelFiles
    ranks: Ranks
    run: RunState
    pause: PauseRequest
    timed: Stopwatch

    def reference(self) -> Backend | None:
        """None under LoRA, where the policy with its adapters off serves."""
        return (
            None if self.config.model.peft.lora else create_backend(reference_spec(self.config, self.files), self.ranks)
        )

    def critic_server(self, data: PromptData | ReplayData) -> Remote:
        remotes = self.config.remote_critic_rm
        connection = Connection("critic", remotes.critic.ip, remotes.critic.port, access_token(TOKEN_VARIABLE))
        server = Remote.connect(connection, remotes.critic.name.infer, remotes)
        check_critic(server, self.files, self.config.model.ppo.num_rollout_samples, data)
        self.run.add_inputs({f"critic {part}": value for part, value in server.description.identity.items()})
        return server

    def collector(
        self, data: PromptData, policy: Backend, reference: Backend | None, critic: Remote | None
    ) -> Collector:
        config, ppo = self.config, self.config.model.ppo
        server = self._reward_server(critic)
        self.run.add_inputs({f"reward {part}": value for part, value in server.description.identity.items()})
        reward = RemoteReward(server, self.files, config.trainer.deterministic)
        reward.check_lengths([*data.train.longest(), *data.validation], data.max_new_tokens)
        differs = layout_of(config).backend == "megatron" or self.ranks.world.compute.dtype.itemsize < 4
        recompute = differs if ppo.recompute_logprobs is None else ppo.recompute_logprobs
        return Collector(
            self._engine(policy, DecodeRules.of(ppo, self.files, data.max_new_tokens)),
            policy if recompute else None,
            reference.score if reference else policy.score_base,
            reward,
            self.files.tokenizer,
            self.pause,
            self.timed,
        )

    def validate(self, collector: Collector, data: PromptData, step: int) -> Metrics:
        rollouts, truncated = collector.validate(data.validation, self.config.model, step)
        self.run.validation_dumps.write(step, rollouts, {})
        return summarize("val", rollouts) | {"val/reward_truncated": truncated}

    def _reward_server(self, critic: Remote | None) -> Remote:
        remotes = self.config.remote_critic_rm
        if critic and remotes.combine_rm_and_critic_server is None and critic.description.reward_width:
            log.info("The critic is a combined server, so the rewards are its own.")
            return critic
        if critic and remotes.combine_rm_and_critic_server:
            return critic
        where, token = remotes.reward_model, access_token(REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE)
        return Remote.connect(Connection("reward", where.ip or "localhost", where.port, token), where.name, remotes)

    def _engine(self, policy: Backend, rules: DecodeRules) -> Engine:
        threads = threads_per_rank(self.config.trainer.generation_threads, self.ranks.world.compute.ranks_here)
        if self.ranks.world.size == 1:
            return BackendEngine(policy, rules, threads, self.pause.check)
        return RanksEngine(self.ranks, policy, rules, threads)
