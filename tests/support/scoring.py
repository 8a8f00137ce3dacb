"""A reward model's scoring service in this process, and transformers' own scores to compare it with."""

import torch
from transformers import AutoTokenizer

from aligner.check.inspection import checked_models
from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.serving.description import describe_server
from aligner.serving.model_loading import load_reward_model
from aligner.serving.scoring import ScoringService
from aligner.serving.served_model import Scorers
from tests.support import plain
from tests.support.backends import CPU


def service_of(folder, *overrides):
    config = load_config(RewardConfig, [f"rm_model_file={folder}", *overrides])
    files = checked_models("reward", config)["reward"]
    scorers = Scorers(reward_model=load_reward_model(config, config.inference, files, Ranks(World(CPU))))
    return ScoringService(config.inference, scorers, describe_server(config.inference, scorers))


def answer(service, request):
    (reply,) = service.answer([request])
    if isinstance(reply, Exception):
        raise reply
    return reply


class Transformers:
    """Scores one input at a time, as a model card does."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = plain.classifier(folder).requires_grad_(False)

    def of_conversation(self, messages, **arguments):
        inputs = self.tokenizer.apply_chat_template(messages, return_tensors="pt", **arguments)
        return self.model(**inputs).logits[0].tolist()

    def of_texts(self, *texts, **options):
        return self.model(**self.tokenizer(*texts, return_tensors="pt", **options)).logits[0].tolist()

    def of_ids(self, ids):
        return self.model(torch.as_tensor(ids)[None]).logits[0].tolist()
