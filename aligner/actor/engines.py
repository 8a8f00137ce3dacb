"""Creates the generation engine that the config names."""

from pathlib import Path

from aligner.actor.rollout_generator import RolloutGenerator
from aligner.actor.timing import PhaseTimer
from aligner.backends.collective import CollectiveBackend
from aligner.config.actor import ActorConfig
from aligner.context import RoleContext
from aligner.data.training_prompts import PromptData
from aligner.digests import digest
from aligner.distributed.device import threads_per_rank
from aligner.environments.arena import EpisodeArena
from aligner.generation.builtin.decode_loop import DecodeRules
from aligner.generation.builtin.engine import BuiltinEngine
from aligner.generation.engine_api import Engine
from aligner.models.model_files import ModelFiles
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.storage.rollout_store import PENDING_FOLDER


def create_rollout_generator(
    config: ActorConfig,
    files: ModelFiles,
    data: PromptData,
    policy: CollectiveBackend,
    context: RoleContext,
    timer: PhaseTimer,
    arena: EpisodeArena | None,
) -> RolloutGenerator:
    """The caller must close its engine."""
    ppo = config.model.ppo
    compute = context.ranks.world.compute
    rules = DecodeRules.of(ppo, files, data.max_new_tokens)
    engine: Engine
    if ppo.generation.engine == "builtin":
        threads = threads_per_rank(config.trainer.generation_threads, compute.local_ranks)
        engine = BuiltinEngine(policy, rules, threads, context.pause, timer)
    else:
        # At the top, these imports would delay every run.
        from aligner.generation.vllm.engine import ActorSide, VllmEngine
        from aligner.generation.vllm.fit import GeneratorFit
        from aligner.generation.vllm.sampling import VllmSampler

        run_folder = Path(config.exp_manager.explicit_log_dir).resolve()
        weights_folder = _weights_folder(ppo.generation.weights_dir, run_folder)
        token = access_token(TOKEN_VARIABLE)
        actor = ActorSide(policy, compute.device, run_folder, weights_folder, token, context.pause, timer)
        sampler = VllmSampler.of(ppo, files, rules.stop, data.max_new_tokens)
        engine = VllmEngine(actor, sampler, GeneratorFit(config, files, data.max_rollout_tokens))
    return RolloutGenerator(engine, files.tokenizer, rules.stop.end_tokens, arena)


def _weights_folder(weights_dir: str | None, run_folder: Path) -> Path:
    """Runs may share `weights_dir`, so each has a folder of its own there."""
    if weights_dir is None:
        return run_folder / PENDING_FOLDER / "weights"
    return Path(weights_dir).expanduser().resolve() / f"aligner-{digest(str(run_folder))[:12]}"
