"""CUDA graphs and flash attention for the token loop, on an NVIDIA GPU.

Shapes: R rows, H heads, L tokens of a cache, D features of a head.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

T = TypeVar("T")


class Recorder:
    """Records CUDA graphs. A graph replays all the kernels of a function with one launch, on the
    same tensors each time. A recorder's graphs share their memory, so they must take turns."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, function: Callable[[], T]) -> tuple[torch.cuda.CUDAGraph, T]:
        """`function` must have run before, and does not run now: each replay fills its result.
        `torch.cuda.graph` would also wait for the GPU, and empty the allocator's caches."""
        with torch.cuda.stream(self.stream):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()


def has_flash_attention(cache: Tensor) -> bool:
    """It needs half precision, and a card from Ampere on."""
    if not cache.is_cuda:
        return False
    return can_use_flash_attention(SDPAParams(cache, cache, cache, None, 0.0, False, False))


def attend_to_written(query: Tensor, keys: Tensor, values: Tensor, position: Tensor) -> Tensor:
    """[R, H, D] attends to each cache [R, H, L, D] up to its row's `position` [R], and reads no
    further. Each head goes in as a sequence of its own. torch 2.13 calls this `varlen_attn`."""
    rows, heads, length, width = keys.shape
    starts = torch.arange(rows * heads + 1, dtype=torch.int32, device=query.device)
    attended, *_ = torch.ops.aten._flash_attention_forward(
        query.reshape(-1, 1, width),
        keys.view(-1, 1, width),
        values.view(-1, 1, width),
        cum_seq_q=starts,
        cum_seq_k=starts * length,
        max_q=1,
        max_k=length,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        seqused_k=(position + 1).int().repeat_interleave(heads),
    )
    return attended.view(rows, heads, width)
