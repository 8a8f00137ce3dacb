"""Reads and checks what the actor will train on, before any weights load."""

import logging
from dataclasses import dataclass, field, replace

from aligner.config.actor import ActorConfig
from aligner.config.data_sources import DataSource
from aligner.data.columns import ColumnFinder
from aligner.data.environment_rows import ENDLESS_ROLLOUTS, NoPromptFinder, RowFinder, empty_rows
from aligner.data.first_rules import FirstRulesFinder, PromptUpdate, warn_of_differences
from aligner.data.order import MixturePart, prompts_per_epoch
from aligner.data.prompt_dataset import PromptDataset, load_sources
from aligner.data.prompts import Prompt, PromptEncoder
from aligner.data.run_start import RunStart
from aligner.data.validation_sets import ValidationSets, sets_digest, validation_sets
from aligner.digests import digest
from aligner.errors import UserError, collect_problems, raise_problems
from aligner.models.messages import TemplateArguments
from aligner.models.model_files import ModelFiles
from aligner.models.template_choice import install_chat_template

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptData:
    train: PromptDataset  # an evaluation that has validation data reads no other, and has that here too
    validation_sets: ValidationSets
    max_new_tokens: int  # in one turn
    rollouts: int  # in all the epochs
    inputs: dict[str, str] = field(default_factory=dict)
    max_episode_tokens: int | None = None  # with its prompt. None in a run with no environment
    mixture: list[MixturePart] = field(default_factory=list)  # empty unless the sources have weights

    @property
    def validation(self) -> list[Prompt]:
        return [prompt for prompts in self.validation_sets.values() for prompt in prompts]

    @property
    def max_rollout_tokens(self) -> int:
        """The tokens in the longest rollout, prompt included. In a large file, this may miss the longest prompt."""
        return self.max_episode_tokens or len(self.train.longest()[0].tokens) + self.max_new_tokens

    def max_rollout_tokens_against(self, limit: int) -> int:
        """Like `max_rollout_tokens`, but certain to be above `limit` if any rollout can be longer than that."""
        if self.max_episode_tokens:
            return self.max_episode_tokens
        too_long = next(self.train.longer_than(limit - self.max_new_tokens), None)
        if too_long is None:
            return self.max_rollout_tokens
        return max(self.max_rollout_tokens, len(too_long.tokens) + self.max_new_tokens)

    def longest_and_validation(self) -> list[Prompt]:
        """The prompts whose lengths a server must take. Those that an environment will write are not known yet."""
        return [prompt for prompt in [*self.train.longest(), *self.validation] if prompt.text]

    def digests(self) -> dict[str, str]:
        """What run.json holds about the prompts, and a resume compares."""
        return self.inputs


def read_prompts(
    config: ActorConfig, policy: ModelFiles, start: RunStart | None = None, tools: list[TemplateArguments] | None = None
) -> PromptData:
    """This also gives the policy's tokenizer the chat template that it is trained and saved with.

    `tools` are the JSON schemas of `environment.tools`.
    """
    start = start or RunStart()
    if config.environment.is_set:
        install_chat_template(policy, config.model.data)
        return _read_for_episodes(config, policy, start, tools)
    if start.has_first_rules(config.model.data):
        data = _read_for_first_rules_run(config, policy, start)
    else:
        install_chat_template(policy, config.model.data)
        data = _read(config, policy, start, _make_encoder(config, policy, start, ColumnFinder))
    if policy.tokenizer.template and config.model.data.apply_chat_template is None:
        _warn_if_plain_text(data.train[0], policy)
    if config.model.data.chat_template_kwargs and data.train[0].messages is None:
        log.warning(
            "model.data.chat_template_kwargs does not apply to plain text, as in %s.", data.train[0].record.place
        )
    return data


def _read_for_episodes(
    config: ActorConfig, policy: ModelFiles, start: RunStart, tools: list[TemplateArguments] | None
) -> PromptData:
    row_finder = RowFinder if config.environment.use_record_prompts else NoPromptFinder
    encoder = _make_encoder(config, policy, start, ColumnFinder if tools else row_finder)
    if tools:
        finder = encoder.finder
        if not finder.has_template or finder.as_chat is False:
            raise UserError(
                "environment.tools need a chat template, which describes them and writes their results. "
                "Name one with model.data.chat_template, and do not set model.data.apply_chat_template=false."
            )
        finder = replace(finder, as_chat=True, default_arguments=finder.default_arguments | {"tools": tools})
        encoder = replace(encoder, finder=finder)
    data = _read(config, policy, start, encoder)
    # The records' prompts do not show how observations and an environment's own prompts are written.
    writing = [policy.tokenizer.template, config.model.data.chat_template_kwargs, encoder.finder.as_chat]
    inputs = data.inputs | {"train": digest([data.inputs["train"], *writing])}
    return replace(data, inputs=inputs, max_episode_tokens=policy.context_length)


def _read(config: ActorConfig, policy: ModelFiles, start: RunStart, encoder: PromptEncoder) -> PromptData:
    paths = config.model.data.data_prefix
    train_sources = paths.train_sources
    validation_sources = paths.validation_sources if config.validates else []
    has_no_data = not train_sources and config.environment.may_write_prompts
    needs_train = not (config.trainer.ppo.validate_only and validation_sources)

    problems: list[str] = []
    with collect_problems(problems):
        train = empty_rows(encoder) if has_no_data else load_sources(train_sources if needs_train else [], encoder)
    with collect_problems(problems):
        candidates = load_sources(validation_sources, encoder)
    raise_problems(problems)

    sets = validation_sets(config, candidates, train, has_no_data)
    if not needs_train:
        train = candidates
    rollouts = config.trainer.ppo.max_epochs * len(train) * config.model.ppo.num_rollouts_per_prompt
    if has_no_data:
        rollouts = ENDLESS_ROLLOUTS
    mixture = _mixture(train, train_sources) if needs_train else []
    inputs = {"train": train.digest()}
    if mixture:
        inputs["train"] = digest([inputs["train"], [len(part.indices) for part in mixture], prompts_per_epoch(mixture)])
    if sets:
        inputs["validation"] = sets_digest(sets)
    inputs |= start.new_inputs(policy.tokenizer, first_rules=isinstance(encoder.finder, FirstRulesFinder))
    return PromptData(train, sets, encoder.max_new_tokens, rollouts, inputs, mixture=mixture)


def _mixture(train: PromptDataset, sources: list[DataSource]) -> list[MixturePart]:
    mixture = []
    for source in sources:
        if source.name is not None and source.entry.weight is not None:
            mixture.append(MixturePart(train.indices_of(source.name), source.entry.weight))
            if not mixture[-1].indices:
                raise UserError(
                    f"model.data.data_prefix.{source.key}: all its prompts were held out for validation. Give "
                    "model.data.data_prefix.validation."
                )
    return mixture


def _read_for_first_rules_run(config: ActorConfig, policy: ModelFiles, start: RunStart) -> PromptData:
    """The run keeps its records, their order and their digests. The current rules make the prompts where they can."""
    for possible_start in start.possible_starts(policy.tokenizer):
        data = _read(config, policy, possible_start, _make_encoder(config, policy, possible_start, FirstRulesFinder))
        if start.matches(data.inputs):
            break
    else:
        return data  # the resume is refused when the digests are compared

    current = _make_encoder(config, policy, possible_start, ColumnFinder)
    update = PromptUpdate(_make_encoder(config, policy, possible_start, FirstRulesFinder), current)
    for index in range(len(data.train)):
        if prompt := update.new_prompt(data.train.record(index)):
            data.train.replace(index, current, tokens=len(prompt.tokens))
    sets = {
        name: [update.new_prompt(prompt.record) or prompt for prompt in prompts]
        for name, prompts in data.validation_sets.items()
    }
    warn_of_differences("prompts", update.changed, update.kept)
    return replace(data, validation_sets=sets)


def _make_encoder(config: ActorConfig, policy: ModelFiles, start: RunStart, rules: type[ColumnFinder]) -> PromptEncoder:
    lengths = config.model.ppo.length_params
    max_new_tokens = lengths.limit(policy.context_length)
    if not lengths.min_length <= max_new_tokens < policy.context_length:
        raise UserError(
            f"model.ppo.length_params.max_length={max_new_tokens} must be at least min_length, and leave room for a "
            f"prompt within encoder_seq_length={policy.context_length}. Change one of them."
        )
    add_bos = config.model.ppo.sampling_params.add_BOS
    if add_bos and policy.tokenizer.bos is None:
        raise UserError(
            "model.ppo.sampling_params.add_BOS=true, but the policy's tokenizer has no BOS token. Unset it."
        )
    finder = rules(
        prompt_key=config.model.data.prompt_key,
        as_chat=config.model.data.apply_chat_template,
        has_template=policy.tokenizer.template is not None,
        default_arguments=start.template_arguments(policy.tokenizer, config.model.data),
        trims_tables=not start.has_first_rules(config.model.data),
    )
    return PromptEncoder(
        tokenizer=policy.tokenizer,
        add_bos=add_bos,
        context_length=policy.context_length,
        max_new_tokens=max_new_tokens,
        finder=finder,
        vocab_size=policy.vocab_size,
    )


def _warn_if_plain_text(prompt: Prompt, policy: ModelFiles) -> None:
    """Text that holds a special token has probably been through the chat template already, and gets no warning."""
    if prompt.messages is None and not any(token in prompt.text for token in policy.tokenizer.hf.get_added_vocab()):
        log.warning(
            "The policy has a chat template, and %s is plain text, which is used as it stands. Set "
            "model.data.apply_chat_template to true to make it a user's turn, or to false to confirm.",
            prompt.record.place,
        )
