"""Connects to the critic and the reward server, and checks that they fit this run."""

import logging

from aligner.actor.remote_reward import RemoteReward
from aligner.actor.remote_server import RemoteServer
from aligner.actor.reward_context import RewardContext
from aligner.actor.rollout_scorer import NoReward
from aligner.check.compatibility import check_critic_model
from aligner.check.function_checks import check_answers, check_columns, data_columns
from aligner.check.workload import Workload
from aligner.config.actor import ActorConfig
from aligner.data.training_prompts import PromptData
from aligner.errors import UserError, collect_problems, raise_problems
from aligner.models.model_files import ModelFiles
from aligner.serving.access import REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE, access_token
from aligner.serving.connection import Connection
from aligner.serving.protocol import ServerDescription
from aligner.storage.replay import ReplayData
from aligner.storage.run_directory import RunDirectory
from aligner.storage.run_record import with_absent_reward_parts

log = logging.getLogger(__name__)


def connect_critic(
    config: ActorConfig, policy: ModelFiles, data: PromptData | ReplayData, run: RunDirectory
) -> RemoteServer | None:
    """None if the advantage estimator needs no critic."""
    if not config.trainer.ppo.needs_critic:
        return None
    remotes = config.remote_critic_rm
    token = access_token(TOKEN_VARIABLE)
    connection = Connection("critic", remotes.critic.ip, remotes.critic.port, token, config.trainer.stall_seconds)
    server = RemoteServer.connect(connection, remotes.critic.name.infer, remotes)
    check_critic_model(server.description.model, str(connection), policy, data)
    batch_size = config.model.ppo.num_rollout_samples
    width = max(data.max_rollout_tokens, remotes.pad_to_length or 0)
    if batch_size > server.rows_per_request(width):
        raise UserError(
            f"A step of {batch_size} rollouts is too large a request for {connection}. "
            "Raise its trainer.ppo.max_request_rows and max_request_tokens."
        )
    _record_identity(run, "critic", server)
    return server


def connect_reward(
    config: ActorConfig, policy: ModelFiles, data: PromptData, run: RunDirectory, critic: RemoteServer | None
) -> RemoteReward | NoReward:
    if not config.remote_critic_rm.reward_model.enabled:
        return NoReward()
    server = _server_that_gives_rewards(config, critic)
    _record_identity(run, "reward", server)
    _check_data_suits_functions(server.description, data)
    context = _reward_context(server.description, config, data)
    reward = RemoteReward(server, policy, exclusive=config.trainer.deterministic, context=context)
    reward.check_lengths(data.longest_and_validation(), data.max_new_tokens)
    return reward


def _check_data_suits_functions(description: ServerDescription, data: PromptData) -> None:
    if not description.functions and (shipped := description.shipped_function):  # a server of an earlier version
        check_answers(f"reward_function={shipped}", shipped, description.shipped_function_kwargs or {}, data)
    problems: list[str] = []
    for function in description.functions:
        with collect_problems(problems):
            if shipped := function.shipped_function:
                check_answers(f"{function.key}={shipped}", shipped, function.shipped_function_kwargs or {}, data)
            check_columns(f"The reward server's {function.key}", function.form, data)
    raise_problems(problems)


def _reward_context(description: ServerDescription, config: ActorConfig, data: PromptData) -> RewardContext | None:
    functions = description.functions
    if not functions:
        return None
    takes_columns = any(function.form.name == "trl" for function in functions)
    return RewardContext(functions, Workload.of(config, data).steps, data_columns(data) if takes_columns else [])


def _server_that_gives_rewards(config: ActorConfig, critic: RemoteServer | None) -> RemoteServer:
    remotes = config.remote_critic_rm
    if critic and remotes.combine_rm_and_critic_server:
        return critic
    if critic and remotes.combine_rm_and_critic_server is None and critic.description.reward_width:
        log.info("The critic is a combined server, so it gives the rewards too.")
        return critic
    address = remotes.reward_model
    token = access_token(REWARD_TOKEN_VARIABLE, TOKEN_VARIABLE)
    connection = Connection("reward", address.ip or "localhost", address.port, token, config.trainer.stall_seconds)
    return RemoteServer.connect(connection, address.name, remotes)


def _record_identity(run: RunDirectory, role: str, server: RemoteServer) -> None:
    """A resume is refused if the server's weights, tokenizer or function are not those that the run started with."""
    inputs = {f"{role} {part}": digest for part, digest in server.description.identity.items()}
    run.add_inputs(with_absent_reward_parts(inputs))
