"""The self-test passes on sound code, and a planted fault fails on its own row."""

from dataclasses import replace

import pytest
import torch

from aligner.backends.hf import model_runner, packed_decoder
from aligner.backends.hf.optimizer import NamedOptimizer
from aligner.backends.hf.training import ModelTrainer
from aligner.distributed.ranks import Ranks
from aligner.distributed.world import World
from aligner.selftest import results
from aligner.selftest.plan import layout_cases
from aligner.selftest.rank_program import check_layouts
from tests.support.backends import CPU


def checked(folder, layout=results.ONE_RANK):
    cases = [case for case in layout_cases("cpu", 1) if case.setup.layout == layout]
    return list(check_layouts(cases, Ranks(World(CPU)), folder))


@pytest.mark.parametrize("layout", [results.ONE_RANK, "experts, one rank"])
def test_sound_code_passes_in_both_precisions(tmp_path, layout):
    rows = checked(tmp_path, layout)
    assert [row.status for row in rows] == ["passed"] * 10
    float32, bf16 = (row.figure for row in rows if row.name == results.LOGPROBS.name)
    assert 0 < float32 < 1e-5 and bf16 > 1e-3  # so each really ran in its precision


def a_lost_micro_batch(monkeypatch):
    micro_batches = ModelTrainer._micro_batches
    forward = ModelTrainer._forward

    def detach_the_last(self, rows, members):
        result = forward(self, rows, members)
        is_last = members == micro_batches(self, rows)[-1]
        return replace(result, outputs=result.outputs.detach().requires_grad_()) if is_last else result

    monkeypatch.setattr(ModelTrainer, "_forward", detach_the_last)


def a_cache_that_is_not_compacted(monkeypatch):
    def keep_rows(self, rows):
        self._lengths = self._lengths[list(rows)]
        self._prompts = self._prompts[list(rows)]

    monkeypatch.setattr(packed_decoder.PackedDecoder, "keep_rows", keep_rows)


def an_optimizer_that_is_not_loaded(monkeypatch):
    monkeypatch.setattr(NamedOptimizer, "load", lambda *_: None)


def a_reference_in_pure_bf16(monkeypatch):
    monkeypatch.setattr(model_runner, "_round_linear_weights", lambda model, dtype: model.to(dtype))


@pytest.mark.parametrize(
    ("plant", "check", "precisions"),
    [
        (a_lost_micro_batch, results.UPDATE, ["float32", "bf16"]),
        (a_cache_that_is_not_compacted, results.GENERATOR, ["float32", "bf16"]),
        (an_optimizer_that_is_not_loaded, results.CHECKPOINT, ["float32", "bf16"]),
        (a_reference_in_pure_bf16, results.FIRST_KL, ["bf16"]),
    ],
)
def test_a_planted_fault_fails_on_its_own_row_alone(tmp_path, monkeypatch, plant, check, precisions):
    plant(monkeypatch)
    failed = [row for row in checked(tmp_path) if row.status != "passed"]
    assert [(row.name, row.precision) for row in failed] == [(check.name, precision) for precision in precisions]
    assert all(row.figure > row.limit for row in failed)


def test_an_error_fails_its_row_and_the_rows_that_needed_it_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(NamedOptimizer, "step", lambda *_: torch.zeros(2) + torch.zeros(3))
    rows = checked(tmp_path)[:5]
    assert [row.status for row in rows] == ["passed", "passed", "failed", "skipped", "skipped"]
    assert rows[2].reason.startswith("RuntimeError: The size") and rows[3].reason


@pytest.mark.parametrize("figure", [float("nan"), float("inf")])
def test_a_figure_that_is_not_finite_fails(figure):
    assert results.Setup("cpu", "bf16").planned(results.UPDATE).measured(figure).status == "failed"
