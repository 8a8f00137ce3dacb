"""Sorts the keys that a user gave into settings, keys with no meaning here, and mistakes."""

import difflib
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from aligner.config.nemo_keys import ACTOR_GOVERNS, NO_MEANING, NOT_BUILT
from aligner.errors import UserError

log = logging.getLogger(__name__)


def flatten(data: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in data.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def check_keys(data: dict[Any, Any], settings: Iterable[str], roles: dict[str, str]) -> None:
    """Refuse every key of `data` that would otherwise be ignored. `roles` maps a key prefix to the role under it."""
    settings = list(settings)
    not_built = {prefix + key: fine for prefix, role in roles.items() for key, fine in NOT_BUILT[role].items()}
    no_meaning = [prefix + key for prefix in roles for key in NO_MEANING]
    no_meaning += [prefix + key for prefix, role in roles.items() if role == "critic" for key in ACTOR_GOVERNS]
    noticed = []
    for key, value in flatten(data):
        if covering(key, settings) or any(setting.startswith(f"{key}.") for setting in settings):
            continue
        if known := covering(key, not_built):
            if value is not None and value not in not_built[known]:
                remedy = f"Set it to {str(not_built[known][0]).lower()}, or leave" if not_built[known] else "Leave"
                raise UserError(f"{key}={value}: this version does not support that yet. {remedy} it out.")
        elif covering(key, no_meaning):
            noticed.append(key)
        else:
            raise UserError(f"{key}: there is no such key. Did you mean {_nearest(key, [*settings, *not_built])}?")
    if noticed:
        log.warning("These NeMo-Aligner keys have no meaning here and change nothing: %s", ", ".join(noticed))


def covering(key: str, known: Iterable[str]) -> str | None:
    return next((name for name in known if key == name or key.startswith(f"{name}.")), None)


def _nearest(key: str, known: list[str]) -> str:
    """The best match on the whole key and on its last part, which finds a right name in the wrong section too."""

    def likeness(candidate: str) -> float:
        pairs = [(key, candidate), (key.rpartition(".")[2], candidate.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs)

    return max(known, key=likeness)
