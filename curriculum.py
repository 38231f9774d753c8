"""Paired Curriculum Learning (paper, Section 3.5): which images share an optimizer step.

No loss links the two views. Every method sees each image equally often, and they differ in order
alone. This file imports no sibling; copy it anywhere.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


def p_pair(t: float, t1: float = 0.3, t2: float = 0.7) -> float:
    """Eq. 3: the chance of drawing a synchronized pair at training progress t, from 0 to 1."""
    if t < t1:
        return 1.0
    if t >= t2:
        return 0.0
    return (t2 - t) / (t2 - t1)


def one_pass(
    count: int,
    pairs: Sequence[tuple[int, int]],
    chances: Sequence[float],
    batch: int,
    rng: np.random.Generator,
) -> list[list[int]]:
    """Images 0 to count - 1, once each, as steps of `batch` images; the last may be short.

    A step is made of slots of two images. In step s a slot holds one of `pairs` with probability
    chances[s], and else two unrelated images. With no pairs this is a plain shuffle.
    """
    slots = count // 2
    step_of_slot = 2 * np.arange(slots) // batch
    wants_pair = np.flatnonzero(rng.random(slots) < np.asarray(chances)[step_of_slot])
    # Where many frames have no partner the pairs run short, and are spread over the whole epoch.
    paired_slots = rng.permutation(wants_pair)[: len(pairs)]
    chosen = rng.permutation(np.array(pairs, dtype=int).reshape(-1, 2))[: len(paired_slots)]

    order = np.full(count, -1)
    order[2 * paired_slots] = chosen[:, 0]
    order[2 * paired_slots + 1] = chosen[:, 1]
    order[order < 0] = rng.permutation(np.setdiff1d(np.arange(count), chosen))
    return [order[start : start + batch].tolist() for start in range(0, count, batch)]


def random_partners(
    pairs: Sequence[tuple[int, int]], seed: int, draw: int
) -> list[tuple[int, int]]:
    """A control: steps still balance the views, but partners no longer show the same moment."""
    shuffled = np.random.default_rng([seed, draw, 1]).permutation(len(pairs))
    return [(ground, pairs[other][1]) for (ground, _), other in zip(pairs, shuffled, strict=True)]


def epoch_steps(
    count: int,
    pairs: Sequence[tuple[int, int]],
    chances: Sequence[float],
    batch: int,
    seed: int,
    epoch: int,
    passes: int = 1,
    shuffle_partners: bool = False,
) -> list[list[int]]:
    """An epoch is one pass over the images, as in the paper, or several where data is small."""
    steps = []
    for number, its_chances in enumerate(np.reshape(chances, (passes, -1)).tolist(), start=1):
        draw = (epoch - 1) * passes + number  # counts the whole run's passes
        its_pairs = random_partners(pairs, seed, draw) if shuffle_partners else pairs
        steps += one_pass(count, its_pairs, its_chances, batch, np.random.default_rng([seed, draw]))
    return steps


def pair_share(step: Sequence[int], pairs: set[tuple[int, int]]) -> float:
    """The share of a step's slots that hold a synchronized pair: what p_pair came to in fact."""
    slots = list(zip(step[::2], step[1::2], strict=False))
    return sum(slot in pairs for slot in slots) / max(len(slots), 1)


@dataclass
class Curriculum:
    """A whole run's order. It is a function of the step's number, so resuming needs no state."""

    images: int
    pairs: list[tuple[int, int]]  # each (ground, aerial), as indices of images
    batch: int  # images in a step
    epochs: int
    seed: int
    t1: float = 0.3
    t2: float = 0.7
    chances: tuple[float, float] = (1.0, 0.0)  # of a pair, before t1 and after t2
    shuffle_partners: bool = False
    passes: int = 1  # over the images, in an epoch

    def __post_init__(self) -> None:
        self.steps_per_epoch = self.passes * math.ceil(self.images / self.batch)
        self.total_steps = self.epochs * self.steps_per_epoch

    def epoch(self, step: int) -> int:
        """Steps count from 0, and epochs from 1."""
        return step // self.steps_per_epoch + 1

    def chance(self, step: int) -> float:
        first, last = self.chances
        return last + (first - last) * p_pair(step / self.total_steps, self.t1, self.t2)

    def steps(self, start: int = 0) -> Iterator[tuple[int, list[int]]]:
        """Each step's number and its images, from step `start` on."""
        for epoch in range(self.epoch(start), self.epochs + 1):
            numbers = range((epoch - 1) * self.steps_per_epoch, epoch * self.steps_per_epoch)
            chances = [self.chance(number) for number in numbers]
            steps = epoch_steps(
                self.images,
                self.pairs,
                chances,
                self.batch,
                self.seed,
                epoch,
                self.passes,
                self.shuffle_partners,
            )
            for number, images in zip(numbers, steps, strict=True):
                if number >= start:
                    yield number, images
