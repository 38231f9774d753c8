"""Each fast path on a GPU, against plain transformers. `python bench.py --check` runs these."""

import copy

import pytest
import torch
from helpers import (
    batches_of,
    fast_detector,
    generate,
    gradients,
    make_net,
    plain_constrained,
    plain_loss,
    random_examples,
    relative_error,
    tokens_of,
)

from config import Config
from data import Step
from fast.packing import Shapes
from model import Batch
from runtime.monitor import GPU_LAG, Monitor
from runtime.parallel import use_device
from runtime.run_folder import Run
from train import make_optimizer, train_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = Shapes(3, 100, (192,))


@pytest.fixture
def device():
    with use_device("cuda") as device:
        yield device


def flat_gradient(net, loss):
    net.zero_grad()
    (256 * loss).backward()
    return torch.cat([gradient.flatten() for gradient in gradients(net).values()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("compile", [False, True])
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


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("compile", [False, True])
def test_tokens_are_those_of_generate(compiler, device, trained, compile, dtype):
    florence, processor, pixels = trained
    if dtype != torch.float32:
        pixels = pixels[:6]  # which it has learned, so that rounding decides no token
    detector = fast_detector(copy.deepcopy(florence).to(device), processor, compile, dtype=dtype)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        expected, _ = plain_constrained(detector, processor, pixels)
    for _ in range(2):  # a second job has buffers of its own, which a replayed graph must use
        assert tokens_of(generate(detector, pixels, 4)) == expected
    assert not compiler.failures


def test_compiled_steps_with_dropout_learn_and_never_wait(compiler, device, tmp_path):
    net, processor = make_net(dropout=0.1)
    config = Config(lr=1e-2)
    (batch,) = batches_of(*random_examples(processor, [3, 0, 20]), 3)
    net.to(device).fast.check(batch.to(device), torch.float16)
    assert net.fast.compile(batch.to(device), SHAPES, torch.float16), compiler.failures
    optimizer, scaler = make_optimizer(net.parameters(), config), torch.amp.GradScaler(device.type)
    monitor = Monitor(Run(tmp_path), 0, 40, device, wandb=False)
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
