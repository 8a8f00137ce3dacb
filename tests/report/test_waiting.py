import pytest

from aligner.report.waiting import describe_waits

ROWS = [
    {"step": 0, "time/validation": 9},
    {"step": 1, "time/step": 8, "time/wait_rollouts": 3, "time/generator_wait_weights": 4, "time/weight_transfer": 0.1},
    {
        "step": 2,
        "time/step": 12,
        "time/wait_rollouts": 5,
        "time/generator_wait_weights": 6,
        "time/weight_transfer": 0.3,
    },
]


@pytest.mark.parametrize(("steps_ahead", "key"), [(0, "model.ppo.buffer.steps_ahead=1"), (1, "trainer.devices")])
def test_each_long_wait_names_the_setting_that_would_shorten_it(steps_ahead, key):
    settings = {"model.ppo.generation.engine": "vllm", "model.ppo.buffer.steps_ahead": steps_ahead}
    rollouts, weights, transfer = describe_waits(ROWS, settings)
    assert (rollouts.seconds, rollouts.share, weights.seconds, weights.share) == (4, 0.4, 5, 0.5)
    assert key in rollouts.advice and key in weights.advice
    assert transfer.seconds == pytest.approx(0.2) and transfer.advice == ""


def test_a_slow_reward_or_one_outage_is_not_blamed_on_the_split_of_devices():
    usual = {"time/step": 10, "time/wait_rollouts": 0, "time/wait_reward": 5, "time/generator_wait_weights": 5.3}
    rows = [usual, usual | {"time/step": 100, "time/wait_rollouts": 90}, usual]
    settings = {"model.ppo.generation.engine": "vllm", "model.ppo.buffer.steps_ahead": 1}
    rollouts, rewards, weights = describe_waits(rows, settings)
    assert rollouts.share == 0.75 and rollouts.advice == weights.advice == ""
    assert "reward_function_workers" in rewards.advice
