"""Paired Curriculum Learning (paper, Section 3.5): which images share an optimizer step.

No loss links the two views. Every method sees each image once an epoch, and they differ in order alone.
This file imports no sibling; copy it anywhere.
"""

from collections.abc import Sequence

import numpy as np


def p_pair(t: float, t1: float = 0.3, t2: float = 0.7) -> float:
    """Eq. 3: the chance of drawing a synchronized pair at training progress t, from 0 to 1."""
    if t < t1:
        return 1.0
    if t >= t2:
        return 0.0
    return (t2 - t) / (t2 - t1)


def epoch_steps(
    count: int, pairs: Sequence[tuple[int, int]], chances: Sequence[float], batch: int, seed: int, epoch: int
) -> list[list[int]]:
    """One epoch over images 0 to count - 1, as a list of steps of `batch` images; the last may be short.

    A step is made of slots of two places. In step s a slot holds one of `pairs` with probability chances[s], and
    else two unrelated images. With no pairs this is a plain shuffle.
    """
    rng = np.random.default_rng([seed, epoch])
    slots = count // 2
    wants_pair = np.flatnonzero(rng.random(slots) < np.asarray(chances)[2 * np.arange(slots) // batch])
    # Where many frames have no partner the pairs run short, and those there are spread over the whole epoch.
    paired = rng.permutation(wants_pair)[: len(pairs)]
    chosen = rng.permutation(np.array(pairs, dtype=int).reshape(-1, 2))[: len(paired)]

    order = np.full(count, -1)
    order[2 * paired], order[2 * paired + 1] = chosen.T
    order[order < 0] = rng.permutation(np.setdiff1d(np.arange(count), chosen))
    return [order[start : start + batch].tolist() for start in range(0, count, batch)]


def random_partners(pairs: Sequence[tuple[int, int]], seed: int, epoch: int) -> list[tuple[int, int]]:
    """A control for the curriculum: steps still balance the views, but partners no longer show the same moment."""
    shuffled = np.random.default_rng([seed, epoch, 1]).permutation(len(pairs))
    return [(ground, pairs[other][1]) for (ground, _), other in zip(pairs, shuffled, strict=True)]


def pair_share(step: Sequence[int], pairs: set[tuple[int, int]]) -> float:
    """The share of a step's slots that hold a synchronized pair: what p_pair came to in fact."""
    return sum(slot in pairs for slot in zip(step[::2], step[1::2], strict=False)) / max(len(step) // 2, 1)
