"""Loads the models that a server scores with. A server that has only reward functions never imports this."""

import logging

from aligner.algorithm.readout import HeadReadout
from aligner.backends.factory import create_backend
from aligner.backends.spec import ModelSpec
from aligner.config.critic import CriticConfig
from aligner.config.layout import layout_of
from aligner.config.reward import RewardConfig
from aligner.config.server_sections import ServerConfig
from aligner.distributed.ranks import Ranks
from aligner.models.model_files import ModelFiles
from aligner.models.pairs import reads_pairs
from aligner.serving.served_model import ServedModel

log = logging.getLogger(__name__)


def scoring_spec(config: RewardConfig | CriticConfig, serving: ServerConfig, files: ModelFiles) -> ModelSpec:
    return ModelSpec(
        files=files,
        layout=layout_of(config),
        micro_batch_tokens=config.model.max_tokens_per_pass,
        micro_batch_rows=config.model.forward_micro_batch_size,
        width_multiple=serving.strip_sequence_length_to_multiple or 1,
    )


def load_reward_model(
    config: RewardConfig | CriticConfig, serving: ServerConfig, files: ModelFiles, ranks: Ranks
) -> ServedModel:
    """Load the frozen model of the reward server, or of a critic that gives rewards too."""
    readout = HeadReadout.of(config.model, files.num_attributes, files.metadata)
    if files.pair_input is None and reads_pairs(files):
        log.info(
            "The reward model is an encoder with one score, so it reads a prompt and its response as a pair. "
            "If it was trained on single texts, set model.pair_input=false."
        )
    return ServedModel(files, create_backend(scoring_spec(config, serving, files), ranks), readout)
