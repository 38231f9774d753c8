"""As much of the GPU path as runs without one. Tensors on the meta device take the branches that a
GPU takes, and refuse to be read, which is what makes a CPU wait."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import batches_of, detect, fast_detector, generate, make_net, random_examples, small_florence, tokens_of

from config import Config
from data import Step
from decode import token_loop
from decode.token_loop import TokenLoop
from train import train_step


@pytest.fixture(autouse=True)
def no_autocast(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # the meta device has none


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_off_the_cpu_mixes_no_devices_and_never_waits(checkpointing):
    net, processor = make_net(dropout=0.1, checkpointing=checkpointing)
    net.to("meta").florence.tie_weights()  # a move to this device, alone among devices, unties them
    batches = batches_of(*random_examples(processor, [3, 0, 9]), 2)
    step = Step(0, batches, 3, sum(sum(batch.lengths) for batch in batches))
    optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler(enabled=False)
    outputs, norm = train_step(net, step, optimizer, scaler, Config(precision="fp32"))
    assert len(outputs) == 2 and norm.is_meta and all(parameter.grad.is_meta for parameter in net.parameters())


def test_decoding_off_the_cpu_waits_only_every_16_tokens(monkeypatch):
    florence, processor = small_florence()
    detector, steps, real = fast_detector(florence.to("meta"), processor, dtype=torch.float32), [], TokenLoop.step
    detector.fast.checked |= {"the vision tower", "the encoder", "generate"}  # comparing waits, once
    monkeypatch.setattr(TokenLoop, "step", lambda *args: steps.append(real(*args)))
    with pytest.raises(NotImplementedError, match="meta"):
        detect(detector, random_examples(processor, [0] * 4)[0], [(64, 64)] * 4)
    assert len(steps) == 16


class Recorder:
    """In place of a GPU's: a replay runs the function again, into the same result."""

    def __init__(self, fault):
        self.fault = fault

    def record(self, step):
        loop, result = step.func.__self__, torch.empty(step.args[0], len(step.func.__self__.ids))
        if self.fault == "cannot record":
            raise RuntimeError("operation not permitted when stream is capturing")

        def replay():
            result.copy_(step())
            if self.fault:
                getattr(loop, self.fault).zero_()

        return SimpleNamespace(replay=replay), result


@pytest.mark.parametrize("pool_bins", [False, True])
@pytest.mark.parametrize("fault", [None, "cannot record", "quantiles", "chances", "columns", "written"])
def test_replayed_steps_of_rounded_shapes_give_the_same_outputs_or_are_dropped_alone(
    trained, monkeypatch, notes, fault, pool_bins
):
    monkeypatch.setattr(token_loop, "ROW_MULTIPLE", 2)
    monkeypatch.setattr(token_loop, "LENGTH_MULTIPLE", 16)
    loops = []

    def make_loop(*arguments):
        loops.append(TokenLoop(*arguments))
        loops[-1].recorder = Recorder(fault)
        return loops[-1]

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
