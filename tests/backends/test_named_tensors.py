from dataclasses import replace

import pytest
import torch

from aligner.backends.named_tensors import open_optimizer, write_optimizer
from aligner.distributed.world import World
from aligner.errors import UserError
from tests.support.backends import CPU


def test_a_save_fails_unless_rank_0_sees_every_ranks_file(tmp_path, monkeypatch):
    """The manifest lists only the files that rank 0 sees, so it would not notice."""
    monkeypatch.setattr(World, "barrier", lambda _: None)
    state = {f"{name}/exp_avg": torch.full((2,), float(i)) for i, name in enumerate("abcde")}
    first = World(CPU, rank=0, size=2)
    with pytest.raises(UserError, match="cannot see what the other ranks wrote"):
        write_optimizer(state.items(), state, tmp_path, first)
    for world in (replace(first, rank=1), first):
        write_optimizer(state.items(), state, tmp_path, world)
    torch.testing.assert_close({name: stored[...] for name, stored in open_optimizer(tmp_path).items()}, state)
