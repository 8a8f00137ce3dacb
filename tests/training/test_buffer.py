import math
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aligner.config.load import load_config
from aligner.config.schema import ActorConfig
from aligner.errors import UserError
from aligner.rollouts.buffer import Buffer
from aligner.training.sources import GeneratedSource
from aligner.training.timing import Stopwatch


class Numbers(list):
    take = list


class CountingCollector:
    def __init__(self):
        self.entries, self.timed = 0, Stopwatch()

    def generate(self, prompts, key, steps_done, rows_at_once):
        self.entries += 1
        return [SimpleNamespace(id=i, policy_version=steps_done) for i in prompts]


def source(batch, bulk, total, staleness="null"):
    sizes = f"model.ppo={{num_rollout_samples:{batch},buffer:{{generate_samples:{bulk},max_staleness:{staleness}}}}}"
    collector = CountingCollector()
    return GeneratedSource(collector, Numbers(range(10)), load_config(ActorConfig, [sizes]).model, total), collector


@pytest.mark.parametrize(("waiting", "entries"), [(4, 0), (3, 1)])
def test_generation_mode_is_entered_only_with_less_than_a_batch_waiting(waiting, entries):
    rollouts, collector = source(4, 8, 100)
    rollouts.refill(Buffer([None] * waiting, generated=waiting), 1)
    assert collector.entries == entries


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(0, 9), st.integers(0, 5))
def test_every_rollout_is_used_once_in_order_and_the_staleness_bound_is_exact(batch, surplus, rest):
    bulk = batch + surplus
    total = 2 * math.lcm(batch, bulk) + rest
    (rollouts, _), buffer, used, staleness = source(batch, bulk, total), Buffer(), [], 0
    for done in range(rollouts.steps_left(buffer, 0)):
        rollouts.refill(buffer, done)
        taken = buffer.oldest(batch)
        used, staleness = used + [r.id for r in taken], max(staleness, done - taken[0].policy_version)
        buffer.drop(len(taken))
    assert used == list(range(total))
    source(batch, bulk, total, staleness)
    if staleness:
        with pytest.raises(UserError, match="would waste"):
            source(batch, bulk, total, staleness - 1)
