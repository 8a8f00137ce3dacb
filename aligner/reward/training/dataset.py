"""Reads and checks the data that a reward model will train on, before any weights load."""

import logging
import math
from dataclasses import dataclass, field, replace

from aligner.config.data_sources import DataSource
from aligner.config.reward_training import RewardTrainingConfig
from aligner.data.columns import ColumnFinder
from aligner.data.first_rules import FirstRulesFinder, SampleUpdate, warn_of_differences
from aligner.data.folders import source_paths
from aligner.data.holdout import held_out_indices, warn_of_held_out
from aligner.data.preferences import (
    TextSample,
    TokenizedSample,
    read_labelled,
    read_pairs,
    samples_digest,
    tokenize_samples,
)
from aligner.data.run_start import RunStart
from aligner.errors import UserError
from aligner.models.ending import SampleEnding
from aligner.models.model_files import ModelFiles
from aligner.models.template_choice import install_chat_template, store_default_arguments

log = logging.getLogger(__name__)
_MAX_HELD_OUT = 1000


@dataclass(frozen=True)
class RewardData:
    train: list[TokenizedSample]
    validation: list[TokenizedSample]
    ending: SampleEnding
    is_chat_formatted: bool  # the chat template was applied, or every text came with the same special ending
    inputs: dict[str, str] = field(default_factory=dict)

    @property
    def num_attributes(self) -> int:
        """How many scores the model gives. Pairs have no labels, and need one score."""
        return len(self.train[0].labels) or 1

    def digests(self) -> dict[str, str]:
        """What run.json holds about the samples, and a resume compares."""
        return self.inputs


def read_reward_data(config: RewardTrainingConfig, files: ModelFiles, start: RunStart | None = None) -> RewardData:
    """This also gives the model's tokenizer the chat template that it is trained and saved with."""
    start = start or RunStart()
    if start.has_first_rules(config.model.data):
        return _read_for_first_rules_run(config, files, start)
    install_chat_template(files, config.model.data)
    data = _prepare(config, files, start, ColumnFinder)
    store_default_arguments(files.tokenizer, config.model.data.chat_template_kwargs)
    return data


def _prepare(config: RewardTrainingConfig, files: ModelFiles, start: RunStart, rules: type[ColumnFinder]) -> RewardData:
    train_texts, validation_texts = _read_splits(config, files, start, rules)
    _check_same_format(train_texts + validation_texts)

    first = train_texts[0]
    texts = [text for sample in train_texts for text in sample.texts]
    ending = SampleEnding.of(texts, files.tokenizer, first.conversation)
    log.info("%s %s, as the model sees it: %.1000r", first.path, first.place, ending(first.texts[0]))
    is_chat_formatted = bool(first.templated or ending.text)
    if not is_chat_formatted:
        _warn_if_template_is_unused(config, files)

    train, validation = _tokenize(train_texts, validation_texts, files, ending)
    if config.trainer.rm.val_check_interval and not validation_texts:
        train, validation = _hold_out(train, config.model.seed)
    validation = _limit_validation(config, validation)
    inputs = {"train": samples_digest(train), "validation": samples_digest(validation)}
    inputs |= start.new_inputs(files.tokenizer, first_rules=rules is FirstRulesFinder)
    data = RewardData(train, validation, ending, is_chat_formatted, inputs)
    _check_attributes(config, files, data.num_attributes)
    return data


def _read_for_first_rules_run(config: RewardTrainingConfig, files: ModelFiles, start: RunStart) -> RewardData:
    """The run keeps its records, their order and their digests. The current rules make the texts where they can."""
    for possible_start in start.possible_starts(files.tokenizer):
        data = _prepare(config, files, possible_start, FirstRulesFinder)
        if start.matches(data.inputs):
            break
    else:
        return data  # the resume is refused when the digests are compared

    try:
        train_texts, validation_texts = _read_splits(config, files, possible_start, ColumnFinder)
    except UserError as error:
        log.warning(
            "This run was started by an earlier release, and keeps its samples. A new run would stop: %s", error
        )
        return data
    update = SampleUpdate(files, data.ending)
    train = update.apply(data.train, train_texts)
    validation = update.apply(data.validation, validation_texts or train_texts)
    warn_of_differences("samples", update.changed, update.kept)
    return replace(data, train=train, validation=validation)


def _read_splits(
    config: RewardTrainingConfig, files: ModelFiles, start: RunStart, rules: type[ColumnFinder]
) -> tuple[list[TextSample], list[TextSample]]:
    """The samples of the training files, and those of any validation files that are used."""
    data = config.model.data
    finder = rules(
        prompt_key=data.prompt_key,
        as_chat=data.apply_chat_template,
        has_template=files.tokenizer.template is not None,
        default_arguments=start.template_arguments(files.tokenizer, data),
        trims_tables=not start.has_first_rules(data),
    )
    train = _read_samples(config, files, finder, data.data_prefix.train_sources)
    if not (config.trainer.rm.val_check_interval and data.data_prefix.validation_sources):
        return train, []
    return train, _read_samples(config, files, finder, data.data_prefix.validation_sources)


def _read_samples(
    config: RewardTrainingConfig, files: ModelFiles, finder: ColumnFinder, sources: list[DataSource]
) -> list[TextSample]:
    paths = [path for source in sources for path in source_paths(source)]
    model = config.model
    tokenizer = files.tokenizer
    if model.reward_model_type == "regression":
        samples = list(read_labelled(paths, finder, tokenizer, model.data.label_key, model.regression.loss_mask_val))
    else:
        samples = list(read_pairs(paths, finder, tokenizer))
    if not samples:
        raise UserError(f"{', '.join(map(str, paths))}: there is no sample in it. Add some.")
    return samples


def _check_same_format(samples: list[TextSample]) -> None:
    first = samples[0]
    for sample in samples:
        if sample.templated != first.templated or len(sample.labels) != len(first.labels):
            raise UserError(
                f"{sample.path} {sample.place} differs in format from {first.path} {first.place}. Give every sample as "
                "text or every one as messages, and give them all the same number of labels."
            )


def _warn_if_template_is_unused(config: RewardTrainingConfig, files: ModelFiles) -> None:
    if config.model.data.chat_template_kwargs:
        log.warning("model.data.chat_template_kwargs does not apply, since no chat template does.")
    if files.tokenizer.template and config.model.data.apply_chat_template is None:
        log.warning(
            "The model has a chat template, but the data is plain text, so the template is not applied. If PPO's "
            "prompts will be conversations, set model.data.apply_chat_template to true. Otherwise set it to false."
        )


def _tokenize(
    train_texts: list[TextSample], validation_texts: list[TextSample], files: ModelFiles, ending: SampleEnding
) -> tuple[list[TokenizedSample], list[TokenizedSample]]:
    """Samples that are too long for the model are dropped."""
    train = tokenize_samples(train_texts, files.tokenizer, ending, files.context_length)
    validation = tokenize_samples(validation_texts, files.tokenizer, ending, files.context_length)
    if not train or (validation_texts and not validation):
        raise UserError(
            f"Every sample of a split is longer than model.encoder_seq_length={files.context_length}. Raise it."
        )
    highest_token = max(int(row.max()) for sample in train + validation for row in sample.rows)
    if highest_token >= files.vocab_size:
        raise UserError(f"{files.origin} has no embedding for token {highest_token}, which is in the data. Remove it.")
    return train, validation


def _hold_out(samples: list[TokenizedSample], seed: int) -> tuple[list[TokenizedSample], list[TokenizedSample]]:
    """Split the samples into training and validation data. Samples with the same prompt stay on the same side."""
    indices = held_out_indices([hash(sample.prompt) for sample in samples], _MAX_HELD_OUT, seed)
    validation = {index: samples[index] for index in indices}
    warn_of_held_out(len(validation), len(samples), "samples")
    train = [sample for index, sample in enumerate(samples) if index not in validation]
    return train, list(validation.values())


def _limit_validation(config: RewardTrainingConfig, samples: list[TokenizedSample]) -> list[TokenizedSample]:
    """Up to 1, `limit_val_batches` is a fraction of the samples. Above 1, it is a number of batches."""
    limit = config.trainer.rm.limit_val_batches
    count = math.ceil(limit * len(samples)) if limit <= 1 else int(limit) * config.model.global_batch_size
    if count < len(samples):
        log.warning(
            "Validation uses only the first %d of its %d samples. Set trainer.rm.limit_val_batches=1.0 for all.",
            count,
            len(samples),
        )
    return samples[:count]


def _check_attributes(config: RewardTrainingConfig, files: ModelFiles, attributes: int) -> None:
    configured = config.model.regression.num_attributes
    if configured not in (None, attributes):
        raise UserError(f"model.regression.num_attributes={configured}: the data has {attributes}.")
    if files.is_classifier and files.num_attributes != attributes:
        raise UserError(
            f"{files.origin} has a head of {files.num_attributes} attributes, and the data needs {attributes}. "
            "Start from a causal language model."
        )
