"""Environments and tools for the tests. Workers import this file, so it imports little."""

import asyncio
import os
import random
import signal
import threading
import time
import uuid
from functools import cache
from pathlib import Path
from random import randint

import numpy as np


class Letters:
    """Its observations are random, and spell only what the tiny tokenizer can. Each g in a turn earns 1."""

    def __init__(self, turns=3, faults=None):
        self.turns = turns
        self.faults = faults
        self.turn = 0

    def reset(self, row, seed):
        return None

    def step(self, action):
        self.turn += 1
        if self.faults and self.turn == 2:
            _meet_a_fault(Path(self.faults))
        observation = ":" + "".join(random.choices("abefh", k=randint(1, 2)))
        return observation, reward_of(action), self.turn == self.turns or action.startswith("b")


class Opening(Letters):
    def reset(self, row, seed):
        return "abc"[seed % 3]


def reward_of(action):
    return action.count("g") - 0.25 * action.count("a")


def _meet_a_fault(folder):
    """Each file in the folder is a fault that happens once. It is renamed first, which is the proof."""
    for path in sorted(folder.glob("*.fault"))[:1]:
        try:
            path.rename(path.with_suffix(".fired"))
        except FileNotFoundError:  # another episode has it
            return
        {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
            "exit": lambda: os._exit(1),
            "hang": lambda: time.sleep(3600),
            "raise": lambda: 1 / 0,
        }[path.stem.partition("-")[2]]()


class Steady:
    def reset(self, row, seed):
        return None

    def step(self, action):
        return "h:", 0.0, False


class Scripted:
    """The record says what it does."""

    def reset(self, row, seed):
        self.results = iter(row["results"])
        return row.get("opening")

    def step(self, action):
        return next(self.results)


class AsyncScripted(Scripted):
    async def reset(self, row, seed):
        await asyncio.sleep(0)
        return super().reset(row, seed)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class Gymnasium:
    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return f"seed {seed}", {}

    def step(self, action):
        self.turn += 1
        return action.upper(), np.float32(0.5), False, np.bool_(self.turn == 2), {}


class GlobalDraws:
    """As GEM does, it seeds the global generators."""

    def reset(self, row, seed):
        random.seed(seed)
        np.random.seed(seed)
        return f"{seed} "

    def step(self, action):
        return f"{randint(0, 999)},{np.random.randint(999)} ", 0, False


class NeverTheSame(Letters):
    def step(self, action):
        return (f"{time.time_ns()}", *super().step(action)[1:])


class Noisy(Steady):
    """It never repeats itself, and always fails on its second turn."""

    turn = 0

    def step(self, action):
        self.turn += 1
        return f"{time.time_ns() // (2 - self.turn)}", 0, False


class Outage(Steady):
    """Every call fails for half a second."""

    since = None

    def step(self, action):
        Outage.since = Outage.since or time.monotonic()
        if time.monotonic() < Outage.since + 0.5:
            raise ConnectionError("429")
        return "", 1, True


class Tidy(Letters):
    """It has a file in `folder` while it is open."""

    def __init__(self, folder, faults=None):
        super().__init__(faults=faults)
        self.file = Path(folder, uuid.uuid4().hex)
        self.file.touch()

    def close(self):
        self.file.unlink()


class Broken:
    def __init__(self, how):
        self.how = how

    def reset(self, row, seed):
        return None

    def step(self, action):
        if action == "bad" and self.how == "raise":
            raise KeyError("lost")
        if action == "bad" and self.how == "exit":
            os._exit(3)
        if action == "bad" and self.how == "hang":
            time.sleep(3600)
        return "fine", 1.0, True


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, shout: bool = False):
    return text.upper() if shout else text


def divide(a: float, b: float):
    return {"quotient": a / b}


@cache
def facts(kind: str):
    """Gives a result of that kind."""
    if kind == "error":
        raise RuntimeError("Command failed:\nNameError: x")
    return {"numpy": {"n": np.int64(3), "all": np.arange(2) > 0}, "generator": (n for n in "ab"), "set": {1}}[kind]


_meeting = threading.Barrier(32)


def meet():
    """It returns only if 32 calls are under way in this process at once."""
    _meeting.wait(60)
    return "met"
