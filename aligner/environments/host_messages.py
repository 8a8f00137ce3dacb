"""What the actor and an environment's worker send each other, as JSON: one HostSettings, then any EpisodeCalls."""

from typing import Any, Literal, TypedDict

from aligner.workers.worker_messages import CallFailure

Observation = str | list[dict[str, Any]]  # text, or messages


class ToolCall(TypedDict, total=False):
    name: str
    arguments: dict[str, Any]
    id: str  # if the model wrote one
    problem: str  # if the call is malformed. It then has no arguments, and may have no name


class HostDescription(TypedDict, total=False):
    """The reply to HostSettings."""

    source: str  # a digest of the user's code
    tools: list[dict[str, Any]]  # their JSON schemas
    action_field: str | None  # of an OpenEnv server. None if a turn must be the whole action, as JSON
    failure: CallFailure


class HostSettings(TypedDict):
    environment: dict[str, Any]  # the config's section
    tools: list[str]
    use_threads: bool
    max_characters: int  # of an observation's text. The rest could not fit into an episode
    description: HostDescription | None  # what the run's first worker replied; None for that worker


class EpisodeCall(TypedDict, total=False):
    method: Literal["reset", "step", "close", "close_all"]
    episode: int  # but for close_all
    row: dict[str, Any]  # this and the next are for reset
    seed: int
    action: str | list[ToolCall]  # for step


class EpisodeReply(TypedDict, total=False):
    observation: Observation | None
    reward: float
    done: bool
    errors: int  # how many of the observation's messages report an error
    failure: CallFailure
