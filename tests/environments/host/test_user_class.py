import pytest

from aligner.environments.host.user_class import UserEnvironment

ROW = {"level": 1}


@pytest.mark.parametrize(
    ("reset", "expected"),
    [
        (lambda row, seed: [row, seed], [ROW, 7]),
        (lambda seed, row: [row, seed], [ROW, 7]),
        (lambda a, b, /: [a, b], [ROW, 7]),
        (lambda seed, task: [task, seed], [ROW, 7]),
        (lambda record=None, seed=None: [record, seed], [ROW, 7]),
        (lambda task, rng_seed=0: [task, rng_seed], [ROW, 7]),
        (lambda task: [task], [ROW]),
        (lambda random_seed: [random_seed], [7]),
        (lambda seed=None, idx=None: [seed, idx], [7, None]),  # as in GEM
        (lambda *, seed=None, options=None: [seed, options], [7, None]),
        (lambda **kwargs: [kwargs], [{"seed": 7}]),  # as in a wrapper, which passes them on
        (lambda: [], []),
    ],
)
def test_reset_gets_the_row_and_the_seed_whatever_it_calls_them(reset, expected):
    methods = {"reset": staticmethod(reset), "step": print}
    environment = UserEnvironment(type("Game", (), methods), {})
    assert environment.reset(ROW, 7)["observation"] == expected
