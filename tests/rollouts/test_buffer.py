import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aligner.config.actor import ActorConfig
from aligner.config.load import load_config
from aligner.errors import UserError
from aligner.rollouts.buffer import RolloutBuffer


def config_with(batch, bulk, ahead, staleness):
    buffer = f"{{generate_samples:{bulk},steps_ahead:{ahead},max_staleness:{staleness}}}"
    return load_config(ActorConfig, [f"model.ppo={{num_rollout_samples:{batch},buffer:{buffer}}}"])


@pytest.mark.parametrize(("surplus", "generated"), [(4, 0), (3, 8)])
def test_rollouts_are_generated_only_with_less_than_a_batch_waiting(surplus, generated):
    buffer = RolloutBuffer(surplus=list(range(surplus)), generated=surplus)
    buffer.assign(2, count=4, spare=4, available=100)
    assert (buffer.plans[2].ids, len(buffer.plans[2].generated)) == ([0, 1, 2, 3], generated)


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(0, 9), st.integers(0, 5), st.integers(0, 3))
def test_every_rollout_is_used_once_in_order_and_the_staleness_bound_is_exact(batch, spare, rest, ahead):
    total = (2 + ahead) * math.lcm(batch, batch + spare) + rest
    buffer = RolloutBuffer()
    versions = {}
    used = []
    staleness = 0
    for step in range(1, math.ceil(total / batch) + 1):
        for later in range(step, step + ahead + 1):
            if later not in buffer.plans:
                buffer.assign(later, batch, spare, total)
        versions = dict.fromkeys(range(buffer.generated), step - 1) | versions
        ids = buffer.plans[step].ids
        used += ids
        staleness = max(staleness, step - 1 - versions[ids[0]])
        buffer.rollouts = dict.fromkeys(ids)
        buffer.finish(step)
    assert used == list(range(total)) and buffer.used == total
    config_with(batch, batch + spare, ahead, staleness)
    if staleness:
        with pytest.raises(UserError, match="would waste"):
            config_with(batch, batch + spare, ahead, staleness - 1)
