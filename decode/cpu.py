"""Two optimizations for detection on a CPU. docs/speed.md has their measured gains."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .fast_path import Override, is_stock_method

PIXELS_AT_ONCE = 2**18
SMALLEST_SIDE = 128  # of a weight matrix; below it, calling oneDNN costs more than it saves
IS_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")


def images_at_once(side: int) -> int:
    """A small batch reuses freed memory, while a large one needs new pages each time."""
    return max(1, PIXELS_AT_ONCE // side**2)


def suits_onednn(weight: Tensor) -> bool:
    has_onednn = IS_X86 and torch.backends.mkldnn.is_available() and weight.is_cpu
    return has_onednn and weight.dtype == torch.float32 and min(weight.shape) >= SMALLEST_SIDE


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear through oneDNN, with the operator that torch.compile uses. torch's default, MKL, is
    half as fast on an AMD CPU with AVX-512, and uses one thread when there are few rows."""
    is_plain_inference = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    if is_plain_inference and suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def linear_layers(florence: Any) -> list[Override]:
    """`linear` for each unmodified linear layer that gains by it."""

    def forward(layer: nn.Linear, _plain: Callable[..., Tensor], x: Tensor) -> Tensor:
        return linear(x, layer.weight, layer.bias)

    overrides: list[Override] = []
    for layer in florence.modules():
        is_stock = type(layer) is nn.Linear and is_stock_method(layer, "forward")
        if is_stock and suits_onednn(layer.weight):
            overrides.append((layer, "forward", partial(forward, layer)))
    return overrides
