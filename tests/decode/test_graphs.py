"""The token loop's CUDA graphs, against an imitation that has their rules: recording
changes nothing, and a replay repeats the same operators on the same memory, with no Python."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import fast_detector, generate, tokens_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from decode import cuda, token_loop
from decode.token_loop import TokenLoop

CANNOT_BE_RECORDED = {"_local_scalar_dense", "nonzero", "lift_fresh"}  # they wait, or copy from the host


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in CANNOT_BE_RECORDED
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append(
                (operator, *tree_map_only(torch.Tensor, lambda each: each.data, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.calls:
                for kept, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if kept is not None:
                        kept.copy_(new)


def imitation(buffers=()):
    def record(function):
        before = [each.clone() for each in buffers]
        with torch.random.fork_rng(devices=[]), Tape() as tape:
            result = function()
        for each, old in zip(buffers, before, strict=True):
            each.copy_(old)
        return tape, result

    return SimpleNamespace(record=record)


@pytest.mark.parametrize("pool_bins", [False, True])
@pytest.mark.parametrize("fault", [None, "cannot record", "quantiles", "chances", "columns", "written"])
def test_replayed_token_steps_give_the_plain_outputs_or_are_dropped_alone(
    trained, monkeypatch, notes, fault, pool_bins
):
    monkeypatch.setattr(token_loop, "ROW_MULTIPLE", 2)
    monkeypatch.setattr(token_loop, "LENGTH_MULTIPLE", 16)
    loops = []

    def make_loop(*arguments):
        loop = TokenLoop(*arguments)

        def faulty(step):
            if fault == "cannot record":
                raise RuntimeError("operation not permitted when stream is capturing")
            logits = step()
            if fault:
                getattr(loop, fault).zero_()
            return logits

        record = imitation(list(loop.buffers())).record
        loop.recorder = SimpleNamespace(record=lambda step: record(lambda: faulty(step)))
        loops.append(loop)
        return loop

    expected = generate(fast_detector(*trained[:2], fast=False, pool_bins=pool_bins), trained[2])
    detector = fast_detector(*trained[:2], pool_bins=pool_bins)
    detector.token_loop = make_loop
    for rows in (5, 4):
        outputs = generate(detector, trained[2], rows)
        assert tokens_of(outputs) == tokens_of(expected) and detector.fast.on
        assert np.hstack([each.chances for each in outputs]) == pytest.approx(
            np.hstack([each.chances for each in expected]), abs=1e-3
        )
    assert ["without CUDA graphs" in note for note in notes()] == [True] * bool(fault)
    assert fault or len(loops[0].graphs) > 3


def test_the_call_of_flash_attention_fits_its_operator():
    keys, position = torch.empty(3, 4, 32, 8, device="meta").half(), torch.zeros(3, device="meta").long()
    assert cuda.attend_to_written(keys[:2, :, 0], keys[:2], keys[:2], position[:2]).shape == (2, 4, 8)
