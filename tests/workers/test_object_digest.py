"""A function object must keep its digest from one process to the next, and lose it with any edit that matters."""

import os
import subprocess
import sys

import pytest

from aligner.errors import UserError
from aligner.workers.object_digest import object_digest
from aligner.workers.pickled_code import store_code

SOURCE = """
import dataclasses, functools, re
import numpy as np

WORDS = {"good", "great", "fine"}
PATTERN = re.compile("a+")
WEIGHTS = np.arange(3)
score = "unrelated"

@dataclasses.dataclass
class Bonus:
    size: float = 0.5
    @staticmethod
    def sign():
        return +1
    def __call__(self):
        return self.size * self.sign()

@functools.cache
def count(text):
    return count(text[1:]) + 2 if text else 0

def make(offset):
    def reward(prompts, responses, rows, scale=3):
        return [scale * (r.score in WORDS) + PATTERN.match(r) + count(r) + WEIGHTS[0] + offset() for r in responses]
    return reward

reward = make(Bonus(size=0.25))
"""


def digest_of(source, file="cell.py"):
    names = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), names)
    return object_digest(names["reward"])


def test_the_digest_is_the_same_in_other_processes_and_cells():
    program = f"{SOURCE}\nfrom aligner.workers.object_digest import object_digest\nprint(object_digest(reward))"
    digests = {
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert len(digests) == 1
    assert digest_of(SOURCE) == digest_of("\n\n" + SOURCE.replace("unrelated", "other"), "another_cell.py")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("fine", "nice"),
        ("a+", "b+"),
        ("arange(3)", "arange(4)"),
        ("+1", "-1"),
        ("+ 2", "+ 3"),
        ("scale=3", "scale=4"),
        ("0.25", "0.75"),
        ("scale *", "scale -"),
    ],
)
def test_an_edit_to_anything_that_the_function_uses_changes_it(old, new):
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


def test_a_function_that_cannot_be_pickled_is_named(tmp_path):
    generator = (i for i in range(3))
    with pytest.raises(UserError, match="the.key: function cannot be sent to another process .*generator"):
        store_code(lambda: next(generator), "the.key", tmp_path)
