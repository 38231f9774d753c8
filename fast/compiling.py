"""torch.compile, one small function at a time, and only where it is seen to work."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from decode.fast_path import note, one_line

BACKEND = "inductor"
WORTH_COMPILING = 20_000  # images; this is an estimate, since no GPU has timed it

failures: dict[str, str] = {}  # what this process does not try again, and why


def repays(images: int, device: torch.device) -> bool:
    return device.type == "cuda" and images >= WORTH_COMPILING


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Modules go in as arguments, so all blocks of one shape share their compiled code."""
    import torch._dynamo.config as dynamo
    import torch._functorch.config as functorch
    import torch._inductor.config as inductor

    dynamo.recompile_limit = 128  # a function is compiled for each shape, and has more than 8
    dynamo.optimize_ddp = False  # it would cut a block's graph at each of DDP's buckets
    functorch.backward_pass_autocast = "off"  # as in train.py
    inductor.layout_optimization = False  # it takes DaViT's [B, H, W, C] for NCHW, and reorders it
    return torch.compile(function, fullgraph=True, dynamic=False, backend=BACKEND)


def works(what: str, check: Callable[[], None]) -> bool:
    """`check` builds the fast code and compares its results. If it fails, say so in a line."""
    part = f"{what} goes on without torch.compile"
    if part in failures:
        return False
    try:
        check()
    except Exception as error:  # a compiler, or the lack of one, can fail in any way
        failures[part] = f"{type(error).__name__}: {one_line(error)}"
        note(part, failures[part])
        return False
    return True
