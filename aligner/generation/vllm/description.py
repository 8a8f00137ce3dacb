"""What a generator says about itself, and whether it suits a policy. aligner/generator/plugin/ serves its routes."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from aligner.errors import UserError
from aligner.models.model_files import ModelFiles

MODEL_NAME = "policy"  # in requests to vLLM
STATE_ROUTE = "/aligner/state"
# The keys of a model's config that do not change its outputs.
_IRRELEVANT_KEY = re.compile(
    r"_.*|.*(_token_id|drop|dropout|dtype|label)|label2id|architectures|transformers_version|use_cache|"
    r"initializer_range|task_specific_params|aligner"
)


@dataclass(frozen=True)
class GeneratorDescription:
    model: str  # from `model_location`
    architecture: dict[str, Any]  # from `architecture_of`
    dtype: str  # float32 or bfloat16
    lora_rank: int  # 0 if it takes no adapters
    takes_nccl: bool
    shares_gpus: bool
    devices: int  # of one replica
    why_no_adapters: str = ""  # if it was asked to take them, and cannot
    returns_routing: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "GeneratorDescription":
        """Ignores the fields that a later version of aligner has added. An earlier one lacks those with defaults."""
        return cls(**{field.name: data[field.name] for field in fields(cls) if field.name in data})


def model_location(files: ModelFiles) -> str:
    """The full path or the Hub name of the weights that vLLM starts with."""
    path = files.archive or Path(files.source)
    return str(path.resolve()) if path.exists() else files.source


def architecture_of(config: PreTrainedConfig) -> dict[str, Any]:
    values = json.loads(config.get_text_config().to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if not _IRRELEVANT_KEY.fullmatch(key)}


def check_same_architecture(served: dict[str, Any], policy: ModelFiles, subject: str) -> None:
    """The actor sends only weights, so vLLM would use them with another model's settings, in silence."""
    own = architecture_of(policy.config)
    for key in sorted(own.keys() & served.keys(), key=lambda key: (key != "model_type", key)):
        if own[key] != served[key]:
            remedy = "Start the generator on the policy's model."
            if policy.adapters:
                remedy = "The policy is a peft adapter that changes its base model's config. Give a merged model."
            raise UserError(f"{subject} has {key}={served[key]}, and the policy has {own[key]}. {remedy}")
