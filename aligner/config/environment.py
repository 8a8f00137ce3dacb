"""The actor's `environment` keys. Their defaults and meanings are in examples/conf/gpt_ppo_actor.yaml."""

from dataclasses import dataclass
from typing import Any

from aligner.config.on_resume import Tunable
from aligner.config.value_checks import KeyConflict
from aligner.config.value_types import Count, FunctionName, Natural, Seconds, Text, WebUrl

ENVIRONMENT_PART = "environment"  # the sum of an episode's turn rewards, among a rollout's `reward_parts`


@dataclass(frozen=True)
class EnvironmentConfig:
    """`environment`."""

    factory: Tunable[FunctionName | None]
    kwargs: Tunable[dict[str, Any]]
    tools: Tunable[list[FunctionName] | FunctionName | None]
    url: WebUrl | None
    action_field: Tunable[Text | None]
    observation_field: Tunable[Text | None]
    use_record_prompts: Tunable[bool]
    use_rewards: Tunable[bool]
    max_turns: Tunable[Count | None]
    max_observation_tokens: Tunable[Count | None]
    max_episodes: Count | None
    workers: Count
    use_threads: bool
    timeout_seconds: Seconds
    retries: Natural

    def __post_init__(self) -> None:
        ways_in = [key for key in ("factory", "tools", "url") if getattr(self, key)]
        if len(ways_in) > 1:
            raise KeyConflict(f"{ways_in[0]} and {ways_in[1]} each give the environment. Unset one of them.")
        for key in ("action_field", "observation_field"):
            if getattr(self, key) and not self.url:
                raise KeyConflict(f"{key} is for an OpenEnv server, and url is not set. Set that, or unset {key}.")
        if self.kwargs and not self.may_write_prompts:
            raise KeyConflict("kwargs go to a factory or an OpenEnv server. Set factory or url, or unset kwargs.")
        if not self.use_record_prompts and not self.may_write_prompts:
            raise KeyConflict(
                "use_record_prompts=false needs a factory or url that writes the prompts. Set it to true."
            )
        for key in ("max_turns", "max_observation_tokens", "max_episodes"):
            if getattr(self, key) and not ways_in:
                raise KeyConflict(f"{key} needs an environment. Set factory, tools or url, or unset {key}.")

    @property
    def tool_list(self) -> list[str]:
        return [self.tools] if isinstance(self.tools, str) else self.tools or []

    @property
    def is_set(self) -> bool:
        return bool(self.factory or self.tools or self.url)

    @property
    def may_write_prompts(self) -> bool:
        return bool(self.factory or self.url)

    @property
    def gives_rewards(self) -> bool:
        """Tools give none."""
        return self.may_write_prompts and self.use_rewards

    @property
    def label(self) -> str:
        """For messages."""
        if self.tools:
            return "environment.tools"
        return f"environment.factory={self.factory}" if self.factory else f"environment.url={self.url}"
