"""Gradient checkpointing: whether a step needs it, and how transformers' own layers get it."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from decode.fast_path import Override, hook_count
from model import Batch, CrossVL
from runtime.cli import Problem
from runtime.parallel import WORLD_SIZE

# transformers' own checkpointing leaves out the first three, which hold most of the activations.
BLOCKS = {
    "Florence2VisionConvEmbed",
    "Florence2VisionSpatialBlock",
    "Florence2VisionChannelBlock",
    "BartEncoderLayer",
    "BartDecoderLayer",
}
FRAGMENTATION = 1.1
SPARE_BYTES = 10**9  # for what lives only within a layer, and for the libraries' workspaces


def with_tokens(batch: Batch, count: int) -> Batch:
    """The same images with dummy targets of `count` tokens in all, to try a size."""
    dummy = Batch.of(batch.pixels, np.array_split(np.zeros(count), len(batch.lengths)))
    changed = replace(batch, targets=dummy.targets, mask=dummy.mask, lengths=dummy.lengths)
    return changed.to(batch.pixels.device)


def activation_bytes(net: CrossVL, batch: Batch, dtype: torch.dtype) -> int:
    """What the forward pass would keep for the backward one. It is counted, and not kept."""
    seen = weakref.WeakSet(parameter.untyped_storage() for parameter in net.parameters())
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        if tensor.untyped_storage() not in seen:
            seen.add(tensor.untyped_storage())
            total += tensor.untyped_storage().nbytes()

    with (
        torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)),
        torch.autocast(net.florence.device.type, dtype, enabled=dtype != torch.float32),
    ):
        net(batch)
    return total


def step_bytes(net: CrossVL, fullest: Batch, dtype: torch.dtype) -> float:
    """Weights, activations, gradients, Adam's two moments, and DDP's copy of the gradients."""
    weights = sum(parameter.nbytes for parameter in net.parameters())
    trained = sum(parameter.nbytes for parameter in net.parameters() if parameter.requires_grad)
    copies = 4 if WORLD_SIZE > 1 else 3
    activations = FRAGMENTATION * activation_bytes(net, fullest, dtype)
    return weights + activations + copies * trained + SPARE_BYTES


def share_of_the_card(net: CrossVL, first: Batch, tokens: int, dtype: torch.dtype) -> float:
    """Of the memory that this process can have, for a step on micro-batches of `tokens`."""
    device = net.florence.device
    needed = step_bytes(net, with_tokens(first, tokens), dtype)
    free, _ = torch.cuda.mem_get_info(device)
    return needed / (free + torch.cuda.memory_reserved(device))


def checkpointed_blocks(net: CrossVL) -> list[Override]:
    overrides: list[Override] = []
    for module in net.modules():
        if type(module).__name__ in BLOCKS:
            overrides.append((module, "forward", partial(checkpointed, module)))
    return overrides


def checkpointed(block: nn.Module, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The backward pass runs the block again, which must then still have the same hooks."""
    hooks = sum(map(hook_count, block.modules()))

    def run(*args: Any) -> Any:
        if sum(map(hook_count, block.modules())) != hooks:
            advice = "register it in CrossVL.__init__, or give --no-gradient-checkpointing"
            raise Problem(f"a hook was removed before the backward pass reran its layer; {advice}")
        return plain(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
