"""torch.compile, one small function at a time, and only where it is seen to work."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from decode.fast_path import note, one_line

BACKEND = "inductor"

failures: list[str] = []  # after the first, this process compiles nothing more


@cache
def compiled(function: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    """Modules go in as arguments, so all blocks of one shape share their compiled code."""
    import torch._dynamo.config as dynamo
    import torch._functorch.config as functorch

    dynamo.recompile_limit = 128  # a function is compiled for each shape, and has more than 8
    dynamo.optimize_ddp = False  # it would cut a block's graph at each of DDP's buckets
    functorch.backward_pass_autocast = "off"  # as in train.py
    mode = "reduce-overhead" if cuda_graphs else None
    return torch.compile(function, fullgraph=True, dynamic=False, mode=mode, backend=BACKEND)


def works(what: str, check: Callable[[], None]) -> bool:
    """`check` builds the compiled code and compares its results. If it fails, say so in a line."""
    if failures:
        return False
    try:
        check()
    except Exception as error:  # a compiler, or the lack of one, can fail in any way
        failures.append(f"{type(error).__name__}: {one_line(error)}")
        note(f"{what}, and all that follows, goes on without torch.compile", failures[-1])
        return False
    return True
