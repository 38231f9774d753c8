"""A micro-batch's targets lie end to end as [T, d], so that no linear layer works on padding. For
attention alone they are spread over a grid [B, L, d], a row for each image.

A compiled block needs fixed shapes. So L is then the longest target in the data, and filler
tokens round T up to one of a few sizes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runtime.parallel import send

SIZES = 6  # each costs a compile of the decoder; with fewer, filler passes 15% of the tokens
MULTIPLE = 64  # of tokens


@dataclass(frozen=True)
class Shapes:
    """The micro-batches that run compiled. Any other, such as an epoch's last, runs eagerly."""

    images: int  # B
    longest: int  # L
    sizes: tuple[int, ...]  # T, rising

    @classmethod
    def for_targets(cls, lengths: Sequence[int], images: int) -> "Shapes":
        """Sizes in equal ratios, from a light micro-batch to the fullest in a thousand."""
        totals = np.random.default_rng(0).choice(lengths, (10_000, images)).sum(1)
        light, full = np.quantile(totals, [0.2, 0.999])
        sizes = set()
        for size in np.geomspace(light, full, SIZES):
            rounded = MULTIPLE * math.ceil(size / MULTIPLE)
            sizes.add(min(rounded, images * max(lengths)))
        return cls(images, max(lengths), tuple(sorted(sizes)))

    def size_for(self, lengths: Sequence[int]) -> int | None:
        if len(lengths) == self.images and max(lengths) <= self.longest:
            for size in self.sizes:
                if size >= sum(lengths):
                    return size
        return None


@dataclass
class Grid:
    cells: Tensor  # [T]: where each token lies in the flattened grid
    mask: Tensor  # [B, L]: true on real tokens
    lengths: Sequence[int]
    fixed: bool  # whether it has one of the Shapes

    @classmethod
    def of(cls, lengths: Sequence[int], shapes: Shapes | None, device: torch.device) -> "Grid":
        size = shapes.size_for(lengths) if shapes else None
        longest = shapes.longest if shapes and size else max(lengths)
        mask = np.arange(longest) < np.array(lengths)[:, None]
        # Filler lies behind a row's real tokens, which causal attention keeps from seeing it.
        cells = np.concatenate([np.flatnonzero(mask), np.flatnonzero(~mask)])
        cells = cells[: size or sum(lengths)]
        on_cpu = torch.from_numpy(cells), torch.from_numpy(mask)
        return cls(send(on_cpu[0], device), send(on_cpu[1], device), lengths, size is not None)

    def with_filler(self, real: Tensor) -> Tensor:
        """The real tokens' values, followed by zeros up to [T, ...]."""
        return torch.cat([real, real.new_zeros(len(self.cells) - len(real), *real.shape[1:])])

    def positions(self) -> Tensor:  # [T]
        return self.cells % self.mask.shape[1]

    def spread(self, packed: Tensor) -> Tensor:  # [T, d] -> [B, L, d]
        empty = packed.new_zeros(self.mask.numel(), packed.shape[1])
        return empty.index_copy(0, self.cells, packed).unflatten(0, self.mask.shape)

    def pack(self, spread: Tensor) -> Tensor:  # [B, L, d] -> [T, d]
        return spread.flatten(0, 1).index_select(0, self.cells)
