"""What a model's config and tokenizer say about it. Nothing here loads weights, so mistakes show early."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from aligner.config.required import model_source
from aligner.config.value_types import Purpose
from aligner.errors import UserError, first_line
from aligner.models.architectures import NOT_TEXT_MODELS
from aligner.models.ending import SampleEnding
from aligner.models.peft_folder import StoredAdapter, merged_config, read_adapters
from aligner.models.repository import find_file
from aligner.models.template_files import read_template
from aligner.models.tokenizer import Tokenizer
from aligner.nemo.archive import is_nemo

_DEFAULT_CONTEXT_LENGTH = 4096  # for a model whose config states no limit
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "spm.model")
METADATA_VERSION = 1


@dataclass(frozen=True)
class ModelFiles:
    source: str  # the folder or Hub name to give to from_pretrained; for a peft adapter, its base model
    origin: str  # the config key that named the model, as key=value, for error messages
    purpose: Purpose
    config: PreTrainedConfig
    tokenizer: Tokenizer
    context_length: int  # the longest sequence allowed
    pair_input: bool | None = None  # a reward server's model.pair_input
    new_head_outputs: int = 1  # the number of outputs of the zero-initialized head that is put on a causal LM
    archive: Path | None = None  # a .nemo file whose weights have not been converted into `source` yet
    adapters: tuple[StoredAdapter, ...] = ()  # from peft, which are merged into the weights of `source` as they load
    base_config: PreTrainedConfig | None = None  # with adapters, the config of `source` before they are merged

    @property
    def whole_source(self) -> str:
        """The folder or Hub name of the model with its adapters."""
        return self.adapters[-1].source if self.adapters else self.source

    @property
    def default_context_length(self) -> int:
        """What `context_length` is unless model.encoder_seq_length is set."""
        return _position_limit(self.config, self.tokenizer) or _DEFAULT_CONTEXT_LENGTH

    @property
    def tokenizer_source(self) -> str:
        return _tokenizer_source(self.source, self.adapters)

    @property
    def metadata(self) -> dict[str, Any]:
        """What `train-reward` and `convert` store in config.json. docs/reward-models.md describes it."""
        return getattr(self.config, "aligner", None) or {}

    @property
    def ending(self) -> SampleEnding | None:
        stored = self.metadata.get("ending")
        if not stored:
            return None
        return SampleEnding(text=stored["text"], strays=tuple(stored["strays"]), before_reply=stored["before_reply"])

    @property
    def is_multimodal(self) -> bool:
        """Whether the text model is inside a wrapper, beside a vision tower or the like."""
        return self.config.get_text_config() is not self.config

    @property
    def is_decoder(self) -> bool:
        model_type = self.config.model_type
        if self.config.is_encoder_decoder or model_type in NOT_TEXT_MODELS:
            return False
        if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        if model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # such as BERT, which is causal only if its config says so
            return getattr(self.config, "is_decoder", False)
        return True

    @property
    def is_classifier(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.config.architectures or [])

    @property
    def num_attributes(self) -> int:
        """The number of scores that the head gives."""
        return self.config.num_labels if self.is_classifier else self.new_head_outputs

    @property
    def vocab_size(self) -> int:
        return self.config.get_text_config().vocab_size

    def end_tokens(self) -> list[int]:
        """The tokenizer's EOS, and any that the generation config adds, such as a chat model's end of turn."""
        try:
            configured = GenerationConfig.from_pretrained(self.source).eos_token_id
        except (OSError, ValueError):
            configured = getattr(self.config.get_text_config(), "eos_token_id", None)
        if not isinstance(configured, list):
            configured = [configured]
        ids = {self.tokenizer.hf.eos_token_id, *configured}
        return sorted(token_id for token_id in ids if token_id is not None and 0 <= token_id < self.vocab_size)


def open_model(name: str | None, key: str, purpose: Purpose, max_length: int | None) -> ModelFiles:
    """Read the config and tokenizer of the model that the config key `key` names, and check that it suits `purpose`."""
    return open_source(model_source(name, key), f"{key}={name}", purpose, max_length)


def open_source(source: str, origin: str, purpose: Purpose, max_length: int | None) -> ModelFiles:
    """The same for a folder, archive or Hub name that no config key gives. Error messages start with `origin`."""
    name = source
    archive = Path(source) if is_nemo(source) else None
    if archive:
        from aligner.nemo.convert import cached_conversion

        source = str(cached_conversion(archive, weights=False))
    adapters = read_adapters(source, origin)
    if adapters:
        source = adapters[0].base
    base_config = _open_config(source, origin)
    config = merged_config(base_config, adapters)
    tokenizer = _open_tokenizer(_tokenizer_source(source, adapters), base_config, origin)
    for adapter in adapters:  # one without a tokenizer may still have the template that it was trained with
        tokenizer.hf.chat_template = read_template(adapter.folder) or tokenizer.template
    limit = _position_limit(config, tokenizer)
    if max_length and limit and max_length > limit:
        raise UserError(f"model.encoder_seq_length={max_length} is beyond the {limit} tokens of {name}. Lower it.")
    files = ModelFiles(
        source=source,
        origin=origin,
        purpose=purpose,
        config=config,
        tokenizer=tokenizer,
        context_length=max_length or limit or _DEFAULT_CONTEXT_LENGTH,
        archive=archive,
        adapters=adapters,
        base_config=base_config if adapters else None,
    )
    if files.metadata.get("format_version", 1) > METADATA_VERSION:
        raise UserError(f"{origin} has format version {files.metadata['format_version']}. Upgrade aligner to read it.")
    if adapters and getattr(config, "quantization_config", None):
        raise UserError(
            f"{origin} is a peft adapter that cannot be merged into its quantized base model, {source}. Set "
            "base_model_name_or_path in its adapter_config.json to the model that the base was made from."
        )
    _check_purpose(files)
    return files


def check_weights_exist(files: ModelFiles) -> None:
    """Check a local folder, or the Hub's cache in offline mode. Weights that can be downloaded are not checked."""
    folder = Path(files.source)
    remedy = "Give a whole model."
    if not folder.is_dir() and constants.HF_HUB_OFFLINE:
        folder = Path(str(try_to_load_from_cache(files.source, "config.json"))).parent
        remedy = "It is not whole in the cache: run `aligner check --cluster` with the network and no HF_HUB_OFFLINE."
    if files.archive or not folder.is_dir():
        return
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("*.bin")):
        raise UserError(f"{files.origin} holds no weights. {remedy}")
    # There may be no index. A damaged one is reported when the weights load.
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        shards = set(index["weight_map"].values())
        missing = sorted(shard for shard in shards if not (folder / shard).is_file())
        if missing and not (folder / "model.safetensors").is_file():
            raise UserError(f"{files.origin} lacks {missing[0]}, which its index lists. {remedy}")


def with_weights(files: ModelFiles) -> ModelFiles:
    """`files` with weights in `source`. A .nemo archive is converted here, into a cache that all runs share."""
    if files.archive is None:
        return files
    from aligner.nemo.convert import cached_conversion

    return replace(files, source=str(cached_conversion(files.archive, weights=True)), archive=None)


def _open_config(source: str, origin: str) -> PreTrainedConfig:
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        config.get_text_config()  # raises if the model has several text models
        return config
    except Exception as error:  # the Hub client, JSON and each config class raise their own kinds
        if Path(source).is_dir():
            problem = "cannot be read. Check its config.json."
        else:
            problem = "is not a folder, and the Hub did not provide it. Check the name, the network and HF_TOKEN."
        raise UserError(f"{origin} {problem} ({first_line(error)})") from None


def _position_limit(config: PreTrainedConfig, tokenizer: Tokenizer) -> int | None:
    """The longest sequence that the model has positions for, or None if it states no limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if not limit:
        return None
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        if "roberta" in config.model_type:  # these models number their positions from just after the pad id
            limit -= (config.pad_token_id or 0) + 1
        limit = min(limit, tokenizer.hf.model_max_length)
    return limit if limit > 0 else None


def _tokenizer_source(source: str, adapters: tuple[StoredAdapter, ...]) -> str:
    """An adapter's own tokenizer comes before its base model's."""
    for adapter in reversed(adapters):
        if any(find_file(adapter.source, name) for name in _VOCABULARY_FILES):
            return adapter.source
    return source


def _open_tokenizer(source: str, config: PreTrainedConfig, origin: str) -> Tokenizer:
    try:
        hf_tokenizer = AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=False)
        # With no files to read, transformers 5 builds a tokenizer of special tokens alone.
        ordinary_tokens = set(hf_tokenizer.get_vocab()) - set(hf_tokenizer.all_special_tokens) - {"▁"}
        if not ordinary_tokens:
            raise ValueError("it has no vocabulary")
        return Tokenizer(hf_tokenizer)
    except Exception as error:  # each tokenizer library raises its own kinds
        raise UserError(f"{origin}: no usable tokenizer ({first_line(error)}). Save one beside the model.") from None


def _check_purpose(files: ModelFiles) -> None:
    kind = ", ".join(files.config.architectures or [files.config.model_type])
    if files.config.model_type in NOT_TEXT_MODELS and files.purpose != "reward":
        raise UserError(
            f"{files.origin} is a {kind}, which {NOT_TEXT_MODELS[files.config.model_type]}. "
            "Give a causal language model."
        )
    if files.purpose == "reward" and not files.is_classifier:
        raise UserError(
            f"{files.origin} is a {kind}, not a reward model: its head would be random. "
            "Give a trained sequence classifier."
        )
    if files.purpose == "policy" and (files.is_classifier or not files.is_decoder):
        raise UserError(f"{files.origin} is a {kind}, which cannot be a policy. Give a causal language model.")
    if files.purpose == "critic" and not files.is_decoder:
        raise UserError(
            f"{files.origin} is a {kind}, which reads ahead and so cannot value a token by its past. "
            "Give a decoder reward model or a causal language model, such as the policy."
        )
