"""Builds what makes rollouts, for training and for an evaluation alike."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from aligner.actor.connect import connect_reward
from aligner.actor.engines import create_rollout_generator
from aligner.actor.recompute import LogprobRecomputer
from aligner.actor.reference import ReferenceModel
from aligner.actor.remote_server import RemoteServer
from aligner.actor.rollout_pipeline import RolloutSources
from aligner.actor.rollout_scorer import RolloutScorer
from aligner.actor.timing import PhaseTimer
from aligner.backends.collective import CollectiveBackend
from aligner.config.actor import ActorConfig
from aligner.context import RoleContext
from aligner.data.training_prompts import PromptData
from aligner.environments.arena import EpisodeArena
from aligner.environments.host_messages import HostDescription
from aligner.models.model_files import ModelFiles
from aligner.storage.run_directory import RunDirectory


@dataclass
class SourcesBuilder:
    config: ActorConfig
    context: RoleContext
    files: ModelFiles
    data: PromptData
    resources: ExitStack  # it closes what is started here
    _arena: EpisodeArena | None = None

    def start_environment(self, description: HostDescription | None) -> None:
        """Its workers start in the background, so call this before the weights load."""
        if description is not None:
            arena = EpisodeArena(self.config, self.files, self.data.train.encoder, description)
            self._arena = self.resources.enter_context(closing(arena))
            self._arena.start_workers()

    def connect(
        self,
        policy: CollectiveBackend,
        reference: ReferenceModel | None,
        critic: RemoteServer | None,
        run: RunDirectory,
        timer: PhaseTimer,
    ) -> RolloutSources:
        config = self.config
        context = self.context
        reward = connect_reward(config, self.files, self.data, run, critic)
        generator = create_rollout_generator(config, self.files, self.data, policy, context, timer, self._arena)
        self.resources.enter_context(closing(generator.engine))
        recompute = LogprobRecomputer.of(config, self.files, policy, context.ranks.world.compute.dtype, timer)
        scorer = RolloutScorer(reference, reward, context.pause, timer, generator.engine.streams)
        return RolloutSources(generator, recompute, scorer)
