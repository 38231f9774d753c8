"""Four short cuts for a CPU with no compiler. A GPU takes none of them.

Each computes what the plain line beside it in layers.py does. docs/speed.md has what each is worth.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.cached_layer import weight_of
from decode.cpu import images_at_once


def on_plain_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def few_images_at_a_time(tower: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([tower(few) for few in images.split(images_at_once(images.shape[-1]))])


def can_fold(x: Tensor) -> bool:
    """Folding pays when positions outnumber channels. Its sums need more than half precision."""
    in_fp32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return on_plain_cpu(x) and in_fp32 and x.shape[1] > 2 * x.shape[2]


def folded_channel_attention(attention: Any, x: Tensor) -> Tensor:
    """The same result from two products over the positions instead of four. QᵀK = Wq (XᵀX) Wkᵀ
    needs only X's second moments, and the rest then folds into one C x C matrix an image."""
    _, positions, channels = x.shape
    groups = attention.groups
    wq, wk, wv = weight_of(attention.qkv).view(3, groups, -1, channels)  # [groups, C / groups, C]
    bq, bk, bv = attention.qkv.bias.view(3, groups, -1, 1)

    mean = x.mean(1, keepdim=True)  # [B, 1, C]
    covariance = x.mT @ x / positions - mean.mT * mean
    mean_q = F.linear(mean, wq.flatten(0, 1)).view(-1, *bq.shape) + bq
    mean_k = F.linear(mean, wk.flatten(0, 1)).view(-1, *bk.shape) + bk
    q_covariance = F.linear(covariance, wq.flatten(0, 1)).mT.unflatten(1, wq.shape[:2])
    moments = q_covariance @ wk.mT + mean_q * mean_k.mT
    weights = (moments * positions**0.5).softmax(-1)  # [B, groups, C / groups, C / groups]

    matrix = F.linear((weights @ wv).flatten(1, 2).mT, weight_of(attention.proj))  # [B, C, C]
    bias = attention.proj((weights @ bv).flatten(1))
    return torch.baddbmm(bias[:, None], x, matrix)


def dropout(x: Tensor, chance: float) -> Tensor:
    """torch draws one number for each element, on one thread. Here a 64-bit draw serves four."""
    draws = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    bits = draws.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = bits < round(chance * 2**16) - 2**15
    return torch.where(dropped, 0, x).div_(1 - chance)


def attend_with_dropout(
    q: Tensor, k: Tensor, v: Tensor, chance: float, causal: bool, lengths: Sequence[int] | None
) -> Tensor:
    """A CPU has no fused kernel for this, and torch's fallback works on the padding too. This
    takes each image's real tokens alone. q, k and v are [B, heads, tokens, d / heads]."""
    tokens = q.shape[2]
    outputs = []
    for length, query, key, value in zip(lengths or [tokens] * len(q), q, k, v, strict=True):
        if causal:
            key, value = key[:, :length], value[:, :length]
        scores = query[:, :length] * q.shape[-1] ** -0.5 @ key.mT
        if causal:
            scores += torch.full((length, length), -torch.inf).triu(1)
        out = dropout(scores.softmax(-1), chance) @ value
        outputs.append(F.pad(out, (0, 0, 0, tokens - length)))
    return torch.stack(outputs)
