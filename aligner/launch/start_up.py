"""Holds the garbage collector back while a role imports and loads, where it would run often and find nothing."""

import gc

_USUAL = gc.get_threshold()


def begin_start_up() -> None:
    gc.set_threshold(100_000, 20, 20)


def end_start_up() -> None:
    gc.freeze()  # or every full collection would walk through all of torch and transformers again
    gc.set_threshold(*_USUAL)
