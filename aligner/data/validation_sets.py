"""Chooses the prompts that a run validates on."""

import logging

from aligner.config.actor import ActorConfig
from aligner.data.holdout import held_out_indices, warn_of_held_out
from aligner.data.prompt_dataset import PromptDataset, prompts_digest
from aligner.data.prompts import Prompt
from aligner.digests import digest

log = logging.getLogger(__name__)
ValidationSets = dict[str | None, list[Prompt]]  # by name, or one set under None. No set is empty


def validation_sets(
    config: ActorConfig, candidates: PromptDataset, train: PromptDataset, has_no_data: bool
) -> ValidationSets:
    """`candidates` are the prompts of the validation data. If there are none, some are taken out of `train`."""
    if not config.validates:
        return {}
    ppo = config.model.ppo
    limit = ppo.num_val_samples or ppo.num_rollout_samples
    if not candidates:
        prompts = [train[0]] * limit if has_no_data else _split_off_validation(train, limit, config.model.seed)
        return {None: prompts} if prompts else {}
    if config.trainer.ppo.validate_only:
        limit = ppo.num_val_samples or len(candidates)
    names = [source.name for source in config.model.data.data_prefix.validation_sources]
    return {name: _first_prompts(candidates, name, limit) for name in names}


def sets_digest(sets: ValidationSets) -> str:
    if None in sets:
        return prompts_digest(sets[None])
    return digest([[name, prompts_digest(prompts)] for name, prompts in sets.items()])


def _first_prompts(candidates: PromptDataset, name: str | None, count: int) -> list[Prompt]:
    indices = range(len(candidates)) if name is None else candidates.indices_of(name)
    if count < len(indices):
        log.warning(
            "Validation%s uses only the first %d of its %d prompts, and none from %s on. "
            "Set model.ppo.num_val_samples=%d to use them all.",
            "" if name is None else f" on {name}",
            count,
            len(indices),
            candidates.record(indices[count]).place,
            len(indices),
        )
    return candidates.take(indices[:count])


def _split_off_validation(train: PromptDataset, max_prompts: int, seed: int) -> list[Prompt]:
    """Remove every record of the held-out prompts from `train`, and return each of those prompts once."""
    indices = held_out_indices(train.hashes, max_prompts, seed)
    warn_of_held_out(len(indices), len(train), "prompts")
    first_index_by_hash: dict[int, int] = {}
    for index in indices:
        first_index_by_hash.setdefault(train.hashes[index], index)
    validation = train.take(list(first_index_by_hash.values()))
    if len(validation) < len(indices):
        log.warning(
            "The %d held-out records repeat %d prompts, and validation uses each once.", len(indices), len(validation)
        )
    train.remove(indices)
    return validation
