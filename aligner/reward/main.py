"""The reward server, from its checks to its shutdown. It scores with a reward model, reward functions, or both."""

from collections.abc import Callable
from contextlib import closing, nullcontext

from aligner.config.layout import layout_of
from aligner.config.reward import RewardConfig
from aligner.config.run import log_dir
from aligner.context import RoleContext
from aligner.serving.access import TOKEN_VARIABLE, access_token
from aligner.serving.description import describe_server
from aligner.serving.scoring import ScoringService
from aligner.serving.served_model import Scorers, ServedModel
from aligner.serving.triton.pytriton_fixes import libpython_dir
from aligner.serving.triton.requirements import check_triton_can_serve
from aligner.serving.triton.server import TritonServer
from aligner.serving.triton.statistics import StatisticsLogger
from aligner.workers.function_sum import FunctionSum


def main(config: RewardConfig, context: RoleContext) -> None:
    serving = config.inference

    # Check everything that can be checked before any weights load.
    libpython_dir()  # raises if Triton could not start
    check_triton_can_serve("reward")
    config.check_head_settings()
    load_model = _checked_model_loader(config, context) if config.rm_model_file else None

    # Start the functions' workers, and load the model.
    functions = FunctionSum(config) if config.has_function else None
    model = load_model() if load_model else None
    scorers = Scorers(reward_model=model, model_weight=config.rm_model_weight, reward_functions=functions)

    # Serve until a signal to stop.
    scoring = ScoringService(serving, scorers, describe_server(serving, scorers))
    statistics = StatisticsLogger(serving.model_name, scoring, serving.log_interval_seconds)
    token = access_token(TOKEN_VARIABLE)
    replicas = layout_of(config).data
    server = TritonServer("reward", serving, token, log_dir(config), replicas, config.trainer.stall_seconds)
    context.on_loaded()
    with closing(functions) if functions else nullcontext():
        server.serve([scoring.endpoint(serving.model_name)], statistics)


def _checked_model_loader(config: RewardConfig, context: RoleContext) -> Callable[[], ServedModel]:
    # These import torch and transformers, which would be most of the memory of a server that has only functions.
    from aligner.check.inspection import checked_models
    from aligner.serving.model_loading import load_reward_model

    files = checked_models("reward", config)["reward"]
    return lambda: load_reward_model(config, config.inference, files, context.ranks)
