"""The critic server, from its checks to its shutdown. It gives values, and trains and saves when the actor asks.

critic_infer   serving/scoring.py
critic_train   training_endpoints.py -> controller.py -> trainer.py, which has the value loss
critic_save    training_endpoints.py -> controller.py -> save_restore.py
"""

from aligner.algorithm.readout import HeadReadout
from aligner.backends.collective import CollectiveBackend
from aligner.backends.factory import create_backend
from aligner.check.inspection import checked_models
from aligner.config.critic import CriticConfig
from aligner.config.layout import layout_of
from aligner.config.run import log_dir
from aligner.context import RoleContext
from aligner.critic.branch import start_critic_branch
from aligner.critic.controller import CriticController
from aligner.critic.ownership import Ownership
from aligner.critic.progress import CriticProgress
from aligner.critic.save_restore import CriticCheckpointer
from aligner.critic.shutdown import CriticShutdown
from aligner.critic.spec import critic_spec
from aligner.critic.trainer import CriticTrainer
from aligner.critic.training_endpoints import TrainingEndpoints
from aligner.distributed.ranks import Ranks
from aligner.models.model_files import ModelFiles
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.serving.description import describe_server
from aligner.serving.model_loading import load_reward_model
from aligner.serving.scoring import CriticHooks, ScoringService
from aligner.serving.served_model import Scorers, ServedModel
from aligner.serving.triton.pytriton_fixes import libpython_dir
from aligner.serving.triton.requirements import check_triton_can_serve
from aligner.serving.triton.server import TritonServer
from aligner.serving.triton.statistics import StatisticsLogger
from aligner.storage.branch_point import pending_branch
from aligner.storage.run_record import NO_RUN_YET, open_run

_SCORING_ENDPOINT = "critic_infer"


def main(config: CriticConfig, context: RoleContext) -> None:
    # Check everything that can be checked before any weights load.
    libpython_dir()  # raises if Triton could not start
    check_triton_can_serve("critic")
    layout = layout_of(config)
    record = open_run(log_dir(config), config)
    models = checked_models("critic", config)
    if branch_point := pending_branch(config.exp_manager):
        start_critic_branch(branch_point, config, models["critic"], context.ranks)
        record = open_run(log_dir(config), config)

    # Load the initial weights. They identify this critic, whichever checkpoint it restores later.
    backend, scorers = _load_models(config, models, context.ranks)
    description = describe_server(config.trainer.ppo, scorers)
    run_inputs = description.identity | {"backend": layout.backend}

    # Build the parts that train and save, and the controller through which the actor drives them.
    progress = CriticProgress()
    ownership = Ownership(run=record.run if record and record.run != NO_RUN_YET else None)
    checkpointer = CriticCheckpointer(backend, config, progress, run_inputs)
    assert scorers.value_model is not None
    trainer = CriticTrainer(backend, config, progress, scorers.value_model, checkpointer.discard_partial_update)
    controller = CriticController(trainer, checkpointer, progress, ownership)
    if record:
        controller.resume(record)

    # Serve until a signal to stop.
    hooks = CriticHooks(check_in_step=controller.check_in_step, values_before_update=trainer.values_before_update)
    scoring = ScoringService(config.trainer.ppo, scorers, description, hooks)
    shutdown = CriticShutdown(ownership, scoring.lock, config.trainer.ppo.shutdown_seconds)
    _serve(config, context, scoring, controller, shutdown)


def _load_models(
    config: CriticConfig, models: dict[str, ModelFiles], ranks: Ranks
) -> tuple[CollectiveBackend, Scorers]:
    """The back end that trains, and the models that score. A combined server also has a frozen reward model."""
    reward_model = None
    if "reward" in models:
        reward_model = load_reward_model(config, config.trainer.ppo, models["reward"], ranks)
    files = models["critic"]
    readout = HeadReadout.of(config.model, files.num_attributes, files.metadata)
    backend = create_backend(critic_spec(config, files), ranks)
    return backend, Scorers(reward_model=reward_model, value_model=ServedModel(files, backend, readout))


def _serve(
    config: CriticConfig,
    context: RoleContext,
    scoring: ScoringService,
    controller: CriticController,
    shutdown: CriticShutdown,
) -> None:
    serving = config.trainer.ppo
    training = TrainingEndpoints(controller, shutdown, scoring.lock, serving, scoring.description)
    endpoints = [scoring.endpoint(_SCORING_ENDPOINT), training.train_endpoint(), training.save_endpoint()]
    statistics = StatisticsLogger(_SCORING_ENDPOINT, scoring, serving.log_interval_seconds)
    context.on_loaded()
    token = access_token(TOKEN_VARIABLE)
    replicas = layout_of(config).data
    server = TritonServer("critic", serving, token, log_dir(config), replicas, config.trainer.stall_seconds)
    server.serve(endpoints, statistics, delay_stop=shutdown.should_wait_for_actor_save)
