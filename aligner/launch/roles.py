"""The table of roles. No other file in launch/ names a role. docs/development.md says how to add one."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aligner.serving.access import REWARD_TOKEN_VARIABLE

if TYPE_CHECKING:  # the command line reads this table for its help, which must not wait for these imports
    from aligner.config.run import ProgramConfig
    from aligner.context import RoleContext


@dataclass(frozen=True)
class ServerInfo:
    """What a launch must know in order to connect the driver to a server."""

    section: str  # of the server's config, with its `host` and `port`
    client_section: str  # of the driver's config, with the server's `ip` and `port`
    log_file: str  # the server writes this in its folder, so a launch checks that it can
    name_key: str | None = None  # a key of the server's whose value the driver needs as `name`
    # Set if a run can use a standing server in place of its own: the variable that holds that server's token.
    standing_token_variable: str | None = None
    needs_token: bool = False  # on any address but loopback; without this, a missing token is only warned of
    # If so, it listens on `replicas` ports in a row on each of its nodes, and the driver gets them all as `urls`.
    has_replicas: bool = False

    def port_count(self, config: "ProgramConfig") -> int:
        return getattr(config, "replicas", 1)


@dataclass(frozen=True)
class Role:
    name: str  # in messages, and as its section of `aligner run`'s config
    command: str
    summary: str  # for --help
    config: str  # module:class
    main: str  # module:function; rank 0 calls it with the config and a RoleContext
    trains: bool  # if so, its folder is locked, a restart resumes from there, and a save needs it to be running
    server: ServerInfo | None = None
    in_run: bool = True  # whether `aligner run` may start it
    has_ranks: bool = True  # if not, it is one process on each node, which starts what it needs there

    def load_config_class(self) -> "type[ProgramConfig]":
        return pkgutil.resolve_name(self.config)

    def load_main(self) -> "Callable[[ProgramConfig, RoleContext], None]":
        """This imports torch, which takes seconds."""
        return pkgutil.resolve_name(self.main)


_TABLE = (
    Role(
        name="reward",
        command="serve-reward",
        summary="serve a reward model or a reward function",
        config="aligner.config.reward:RewardConfig",
        main="aligner.reward.main:main",
        trains=False,
        server=ServerInfo(
            section="inference",
            client_section="remote_critic_rm.reward_model",
            log_file="triton.log",
            name_key="inference.model_name",
            standing_token_variable=REWARD_TOKEN_VARIABLE,
        ),
    ),
    Role(
        name="critic",
        command="serve-critic",
        summary="serve and train a critic",
        config="aligner.config.critic:CriticConfig",
        main="aligner.critic.main:main",
        trains=True,
        server=ServerInfo(section="trainer.ppo", client_section="remote_critic_rm.critic", log_file="triton.log"),
    ),
    Role(
        name="generator",
        command="serve-generator",
        summary="run vLLM, which generates for an actor",
        config="aligner.config.generator:GeneratorConfig",
        main="aligner.generator.main:main",
        trains=False,
        server=ServerInfo(
            section="inference",
            client_section="model.ppo.generation",
            log_file="vllm_0.log",
            needs_token=True,
            has_replicas=True,
        ),
        has_ranks=False,
    ),
    Role(
        name="actor",
        command="train-actor",
        summary="train a policy against those servers",
        config="aligner.config.actor:ActorConfig",
        main="aligner.actor.main:main",
        trains=True,
    ),
    Role(
        name="rm",
        command="train-reward",
        summary="train a reward model on pairs or labelled texts",
        config="aligner.config.reward_training:RewardTrainingConfig",
        main="aligner.reward.training.main:main",
        trains=True,
        in_run=False,
    ),
)

ROLES = {role.name: role for role in _TABLE}
RUN_ROLES = {role.name: role for role in _TABLE if role.in_run}  # `aligner run` gives out GPUs from the last of these
SERVERS = {role.name: role.server for role in _TABLE if role.server}
# The role that drives a run. It checks the other roles and calls them, and the run is over when it is done.
DRIVER = ROLES["actor"]
