import json

import pytest

from aligner.config.load import load_config
from aligner.config.reward import RewardConfig
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.models.model_files import open_model
from aligner.serving.description import describe_server
from aligner.serving.model_loading import load_reward_model
from aligner.serving.protocol import text_column
from aligner.serving.scoring import ScoringService
from aligner.serving.served_model import Scorers
from tests.support.backends import CPU


@pytest.mark.parametrize(("exclusive", "micro_batches"), [([], 1), ([1], 2), ([0, 2], 3)])
def test_an_exclusive_request_shares_no_micro_batch(models, exclusive, micro_batches):
    """A batch's shape changes the rounding, so otherwise an actor's rewards would depend on other clients' timing."""
    config = load_config(RewardConfig)
    files = open_model(str(models.reward), "rm_model_file", "reward", None)
    scorers = Scorers(reward_model=load_reward_model(config, config.inference, files, Ranks(World(CPU))))
    service = ScoringService(config.inference, scorers, describe_server(config.inference, scorers))
    requests = [
        {"sentences": text_column([text]), "options": text_column([json.dumps({"exclusive": i in exclusive})])}
        for i, text in enumerate(["a", "bad cab", "egg", "face"])
    ]
    assert [reply["rewards"].shape for reply in service.answer(requests)] == [(1, 1)] * 4
    assert service.micro_batches_scored() == micro_batches
