"""As much of the GPU path as runs without one. Tensors on the meta device take the branches that a
GPU takes, and refuse to be read, which is what makes a CPU wait."""

from contextlib import nullcontext

import pytest
import torch
from helpers import batches_of, detect, fast_detector, make_net, random_examples, small_florence

from config import Config
from data import Step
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
