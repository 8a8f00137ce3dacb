"""Plays episodes whose turns are scripted, with real workers and no weights."""

from contextlib import closing, contextmanager

import numpy as np

from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.data.training_prompts import read_prompts
from aligner.environments.arena import EpisodeArena
from aligner.environments.episode import EpisodeStart
from aligner.environments.worker_slot import describe_environment
from aligner.generation.engine_api import Completion
from aligner.models.model_files import open_model
from tests.support import chat, environments, tiny


def factory(name, **kwargs):
    arguments = ",".join(f"{key}:'{v}'" if isinstance(v, str) else f"{key}:{v}" for key, v in kwargs.items())
    return f"environment={{factory:'{environments.__file__}:{name}',kwargs:{{{arguments}}}}}"


def tools(*names):
    return f"environment.tools=[{','.join(repr(f'{environments.__file__}:{name}') for name in names)}]"


def plan_faults(folder, *kinds):
    """For `Letters`."""
    folder.mkdir()
    for i, kind in enumerate(kinds):
        (folder / f"{i}-{kind}.fault").touch()
    return str(folder)


def save_policy(folder, tokenizer=None, eos=None):
    tokenizer = tokenizer or chat.tokenizer(template=None)
    eos_token_id = tokenizer.convert_tokens_to_ids(eos) if eos else tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "eos_token_id": eos_token_id}
    return tiny.save_model(folder, tok=tokenizer, **sizes)


class Table:
    def __init__(self, arena, policy, data):
        self.arena = arena
        self.tokenizer = policy.tokenizer.hf
        self._end_tokens = policy.end_tokens()
        self._data = data

    def play(self, *turns, record=0):
        return self.play_together([turns], record=record)[0]

    def play_together(self, scripts, groups=None, record=0):
        """In rounds. A turn is its text, with its end token if it has one, or its ids."""
        prompt = self._data.train[record]
        groups = groups or range(len(scripts))
        episodes = [self.arena.episode(EpisodeStart(i, group, prompt, ()), (1, 3)) for i, group in enumerate(groups)]
        futures = {i: episode.next_request(None) for i, episode in enumerate(episodes)}
        while requests := {i: request for i, future in futures.items() if (request := future.result(120))}:
            futures = {i: episodes[i].next_request(self._turn(scripts[i], r)) for i, r in requests.items()}
        return [episode.rollout(policy_version=0) for episode in episodes]

    def text(self, rollout, mask=None):
        tokens = rollout.tokens if mask is None else rollout.tokens[rollout.prompt_length :][rollout.sampled == mask]
        return self.tokenizer.decode(tokens)

    def _turn(self, script, request):
        turn = script[request.seed[-1]]
        ids = self.tokenizer.encode(turn, add_special_tokens=False) if isinstance(turn, str) else turn
        limit = request.limit(self._data.max_new_tokens)
        reason = "length" if len(ids) > limit else "eos" if ids[-1] in self._end_tokens else "end_string"
        return Completion(np.array(ids[:limit]), -np.ones(len(ids[:limit]), np.float32), reason)


@contextmanager
def table(policy, folder, records, *overrides):
    prompts = tiny.write_prompts(folder / "records.jsonl", records)
    basics = f"model.data.data_prefix.train={prompts}", "trainer.ppo.val_check_interval=0", "environment.workers=1"
    config = load_config(ActorConfig, [*basics, *overrides])
    files = open_model(str(policy), "policy", "policy", config.model.encoder_seq_length)
    description = describe_environment(config, files.context_length)
    data = read_prompts(config, files, tools=description.get("tools"))
    with closing(EpisodeArena(config, files, data.train.encoder, description)) as arena:
        yield Table(arena, files, data)
