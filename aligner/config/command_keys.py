"""Spells any role's key for the user's command: `actor.model.seed` under `aligner run`, or else `model.seed`."""

import re
from dataclasses import dataclass

from aligner.config.actor import ActorConfig
from aligner.config.critic import CriticConfig
from aligner.config.dotted_keys import leaf_keys
from aligner.config.generator import GeneratorConfig
from aligner.config.reward import RewardConfig
from aligner.config.reward_training import RewardTrainingConfig

# Where several roles have a key, and the user named none of them, the first is meant.
COMMANDS: dict[str, tuple[str, type]] = {
    "actor": ("train-actor", ActorConfig),
    "critic": ("serve-critic", CriticConfig),
    "reward": ("serve-reward", RewardConfig),
    "rm": ("train-reward", RewardTrainingConfig),
    "generator": ("serve-generator", GeneratorConfig),
}
_ROLE_OF_SECTION = {
    "actor": "actor",
    "actor_rollout_ref": "actor",
    "critic": "critic",
    "generator": "generator",
    "reward": "reward",
    "reward_model": "reward",
}
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


@dataclass(frozen=True)
class CommandKeys:
    """The keys of the command that the user ran."""

    settings: list[str]
    roles: dict[str, str]  # by the prefix of their keys

    def split(self, key: str) -> tuple[str, str]:
        """The role that the user meant `key` for, and the key without the section that names that role."""
        for prefix, role in self.roles.items():
            if prefix and key.startswith(prefix):
                return role, key.removeprefix(prefix)
        section, _, inner_key = key.partition(".")
        if section in _ROLE_OF_SECTION and inner_key:
            return _ROLE_OF_SECTION[section], inner_key
        return self.roles.get("", "actor"), key

    def keys_of(self, role: str) -> list[str]:
        """Without the role's prefix."""
        prefix = self._prefix_of(role)
        if prefix is None:
            return leaf_keys(COMMANDS[role][1])
        return [key.removeprefix(prefix) for key in self.settings if key.startswith(prefix)]

    def keys_of_no_role(self) -> list[str]:
        """Such as `run_dir`."""
        return [key for key in self.settings if not key.startswith(tuple(self.roles))]

    def spell(self, role: str, key: str) -> str:
        prefix = self._prefix_of(role)
        return key if prefix is None else prefix + key

    def note_on_command(self, role: str) -> str:
        """A sentence to append, if the keys of `role` belong to another command."""
        if self._prefix_of(role) is not None:
            return ""
        return f" Set that in aligner {COMMANDS[role][0]}."

    def fill(self, text: str, role: str) -> str:
        """Replace each `{key}` in `text`, with that of `role` if it has the key, and otherwise with another role's.

        `{first|second}` is whichever of the two the role has. `{critic:key}` is always the critic's.
        """
        owners = []

        def spell_placeholder(match: re.Match[str]) -> str:
            choices = match[1].split("|")
            if choices[0] in self.keys_of_no_role():
                return choices[0]
            owner, key = self._find_owner(choices, role)
            owners.append(owner)
            return self.spell(owner, key)

        filled = PLACEHOLDER.sub(spell_placeholder, text)
        return filled + (self.note_on_command(owners[0]) if owners else "")

    def _find_owner(self, choices: list[str], role: str) -> tuple[str, str]:
        for owner in (role, *COMMANDS):
            keys = self.keys_of(owner)
            for choice in choices:
                key = choice.removeprefix(f"{owner}:")
                if key in keys:
                    return owner, key
        raise KeyError(f"No role has the key {' or '.join(choices)}.")

    def _prefix_of(self, role: str) -> str | None:
        """None if the role is not part of this command."""
        return next((prefix for prefix, name in self.roles.items() if name == role), None)
