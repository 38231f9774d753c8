"""Each fast path on a GPU, against plain transformers. `python bench.py --check` runs these."""

import copy
import itertools
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import (
    batches_of,
    fast_detector,
    generate,
    gradients,
    make_net,
    plain_loss,
    random_examples,
    relative_error,
    tokens_of,
)

from config import Config
from data import Step
from decode import token_loop
from fast import speed_up_training
from fast.packing import Shapes
from model import Batch
from runtime.monitor import GPU_LAG, Monitor
from runtime.parallel import use_device
from runtime.run_folder import Run
from train import main, make_optimizer, train_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
DTYPES = [torch.float32, torch.float16]
if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False):
    DTYPES.append(torch.bfloat16)
SHAPES = Shapes(3, 100, (192,))


@pytest.fixture
def device():
    with use_device("cuda") as device:
        yield device


def flat_gradient(net, loss):
    net.zero_grad()
    (256 * loss).backward()
    return torch.cat([gradient.flatten() for gradient in gradients(net).values()])


@pytest.mark.parametrize("dtype, compile", [*((dtype, False) for dtype in DTYPES), (torch.float16, True)])
def test_losses_and_gradients_are_as_near_to_fp32_as_those_of_transformers(compiler, device, compile, dtype):
    net, processor = make_net(cpa=False, checkpointing=dtype == torch.bfloat16, lora=dtype == torch.bfloat16)
    net.to(device)
    net.fast.shapes = SHAPES if compile else None
    pixels, targets = random_examples(processor, [3, 0, 20])
    exact = plain_loss(net, pixels, targets)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        plain, ours = plain_loss(net, pixels, targets), net(Batch.of(pixels, targets).to(device))["detection"].mean()
    assert abs(ours - exact) <= 3 * abs(plain - exact) + 4 * torch.finfo(dtype).eps + 1e-4
    exact, plain, ours = (flat_gradient(net, loss) for loss in (exact, plain, ours))
    assert relative_error(ours, exact) <= 3 * relative_error(plain, exact) + 1e-3


@pytest.mark.parametrize("dtype, compile", [*((dtype, False) for dtype in DTYPES), (torch.float16, True)])
def test_tokens_and_scores_are_those_of_generate(compiler, device, trained, monkeypatch, compile, dtype):
    monkeypatch.setattr(token_loop, "ROW_MULTIPLE", 2)  # so that several graphs take turns
    monkeypatch.setattr(token_loop, "LENGTH_MULTIPLE", 16)
    florence, processor, pixels = trained
    if dtype != torch.float32:
        pixels = pixels[:6]  # which it has learned, so that rounding decides no token
    florence = copy.deepcopy(florence).to(device)
    expected = generate(fast_detector(florence, processor, dtype=dtype, fast=False), pixels)
    detector = fast_detector(florence, processor, compile, dtype=dtype)
    for rows in (4, 1, 5):  # each job has buffers of its own, which its graphs must use
        outputs = generate(detector, pixels, rows)
        assert tokens_of(outputs) == tokens_of(expected)
        for ours, plain in zip(outputs, expected, strict=True):
            assert ours.chances == pytest.approx(plain.chances, abs=1e-3 + 8 * torch.finfo(dtype).eps)
            assert np.mean((ours.quantiles == plain.quantiles)[plain.chances > 0.5].flatten().tolist() or 1) > 0.9


def test_detecting_again_takes_no_more_memory(device, trained):
    florence, processor, pixels = trained
    detector = fast_detector(copy.deepcopy(florence).to(device), processor, dtype=torch.float16)
    reserved = []
    for _ in range(80):
        generate(detector, pixels[:1])
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[2] < 50e6


@pytest.mark.parametrize("compile", [False, True])
def test_steps_with_dropout_learn_and_never_wait(compiler, device, tmp_path, compile):
    net, processor = make_net(dropout=0.1)
    config = net.config = Config(lr=1e-2, compile=compile)
    (batch,) = batches_of(*random_examples(processor, [3, 0, 20]), 3)
    del net.forward  # make_net's fast path
    fast = speed_up_training(net.to(device), lambda: batch, [max(batch.lengths)], steps=40)
    assert (fast.shapes is not None) == compile
    optimizer, scaler = make_optimizer(net.parameters(), config), torch.amp.GradScaler(device.type)
    monitor = Monitor(Run(tmp_path), 0, 40, device, wandb=None)
    try:
        for number in range(40):
            torch.cuda.set_sync_debug_mode("error" if number > GPU_LAG else "default")
            step = Step(number, [batch], 3, sum(batch.lengths))
            logged, grad_norm = train_step(net, step, optimizer, scaler, config)
            monitor.log_step({"step": number, "epoch": 1, "grad_norm": grad_norm}, logged, ["aerial"] * 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    monitor.flush()
    losses = [line["loss"] for line in Run(tmp_path).read_log()]
    assert len(losses) == 40 and losses[-1] < losses[0] - 1


def test_the_demo_stops_resumes_and_learns(tmp_path, monkeypatch):
    command = ["--method", "both", "--out", str(tmp_path), "--device", "cuda"]
    monkeypatch.setattr(sys, "argv", ["train.py", *command])
    steps = itertools.count()
    with monkeypatch.context() as first, pytest.raises(SystemExit, match="143"):
        first.setattr("runtime.monitor.stop_requests", lambda: nullcontext(lambda: 15 * (next(steps) > 100)))
        main()
    main()
    assert Run(tmp_path).result()["test"]["aerial"]["scored"]["mAP50"] > 50
