"""The sides of a training case. All run train.py's step on model.py's network."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from benchmark import workload
from benchmark.workload import NOT_FAST, Case, timed
from config import Config
from data import Step
from fast import speed_up_training
from model import Batch, CrossVL
from runtime.cli import Problem
from runtime.parallel import autocast
from train import make_optimizer, train_step

STEPS_ON_A_GPU = 10  # timed together, so that the host runs ahead as it does in training


def make_step(side: str, case: Case, config: Config) -> tuple[CrossVL, Callable[[], object]]:
    """Only our side carries CPA."""
    config = replace(config, method="cpa" if side == "ours" else "baseline")
    config.gradient_checkpointing = case.checkpointing
    config.given = {"batch_size"}  # so that the fast path keeps it
    net = workload.load_net(case, config).train()
    batch = workload.make_batch(case, net)

    if side == "ours":  # with the shapes that a whole data set of such images would get
        targets = workload.make_targets(workload.box_counts(1000, case.sparse), net.vocabulary)
        if not speed_up_training(net, lambda: batch, list(map(len, targets)), steps=1).path.on:
            raise Problem(NOT_FAST)
    elif case.checkpointing:
        with warnings.catch_warnings(action="ignore"):  # its newer name is not in older releases
            net.florence.gradient_checkpointing_enable()
    if side != "ours" and case.paper:
        padding = 0, net.max_length - batch.mask.shape[1]
        batch.targets, batch.mask = F.pad(batch.targets, padding), F.pad(batch.mask, padding)
    network = torch.compile(net, dynamic=False) if side == "compiled" else net

    repeats = case.accumulation
    step = Step(0, [batch] * repeats, repeats * case.batch, repeats * sum(batch.lengths))
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(net.florence.device.type)
    return net, partial(train_step, network, step, optimizer, scaler, config)


def time_side(side: str, case: Case, config: Config) -> dict[str, float]:
    """The seconds are for each micro-batch, with its share of the optimizer."""
    net, step = make_step(side, case, config)
    step()  # untimed: it compiles, makes Adam's moments, picks kernels and grows the heap
    steps = STEPS_ON_A_GPU if config.device.startswith("cuda") else 1
    seconds, _ = timed(lambda: [step() for _ in range(steps)], config.device)
    result = {"seconds": seconds / steps / case.accumulation}
    if side == "ours":
        result["cpa_seconds"] = cpa_seconds(net, workload.make_batch(case, net))
    return result


def cpa_seconds(net: CrossVL, batch: Batch) -> float:
    """Time CPA alone, without compiling. The difference between two whole steps would be noise."""
    device, width = net.florence.device, net.florence.config.text_config.d_model
    optimizer = make_optimizer(net.cpa.parameters(), net.config)
    shape = len(batch.lengths), net.processor.num_image_tokens, width
    visual = torch.randn(shape, device=device, requires_grad=True)
    text = torch.randn(*batch.mask.shape, width, device=device, requires_grad=True)
    mask = batch.mask.to(device)

    def step() -> None:
        with autocast(device, net.config.precision):
            out = net.cpa(visual, text, mask)
        (out["align"] + out["entropy"]).mean().backward()
        optimizer.step()

    return min(timed(step, device)[0] for _ in range(2))  # the first makes Adam's moments
