"""When things happen in a run. Everything is a function of the step's number, from 0, so nothing needs saving."""

import math
from collections.abc import Iterator, Sequence

import curriculum
from config import Config


class Schedule:
    def __init__(self, config: Config, images: int) -> None:
        self.config, self.images = config, images
        self.per_epoch = math.ceil(images / config.global_batch)  # an epoch's last step may be short
        self.steps = config.epochs * self.per_epoch
        self.warmup = min(config.warmup_steps, self.steps // 10)  # so that a small data set still trains
        self.kept_epochs = list(range(1, config.epochs + 1))[-config.keep :] or [0]

    def __str__(self) -> str:
        length = f"{self.config.epochs} epochs, {self.steps:,} steps of {self.config.global_batch} images"
        why = "" if self.warmup == self.config.warmup_steps else ", a tenth of the run"
        return f"{length}; warm-up is {self.warmup} steps{why}"

    def epoch(self, step: int) -> int:
        """From 1."""
        return step // self.per_epoch + 1

    def lr(self, step: int) -> float:
        if step < self.warmup:
            return self.config.lr * (step + 1) / self.warmup
        if self.config.scheduler == "constant":
            return self.config.lr
        return self.config.lr * (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2

    def p_pair(self, step: int) -> float:
        if not self.config.uses_curriculum:
            return 0.0
        first, last = self.config.pair_probability
        return last + (first - last) * curriculum.p_pair(step / self.steps, self.config.t1, self.config.t2)

    def order(self, pairs: Sequence[tuple[int, int]], start: int) -> Iterator[tuple[int, list[int]]]:
        """Each step's number and images, from step `start` on."""
        seed, batch = self.config.seed, self.config.global_batch
        for epoch in range(self.epoch(start), self.config.epochs + 1):
            numbers = range((epoch - 1) * self.per_epoch, epoch * self.per_epoch)
            partners = curriculum.random_partners(pairs, seed, epoch) if self.config.random_partners else pairs
            steps = curriculum.epoch_steps(self.images, partners, list(map(self.p_pair, numbers)), batch, seed, epoch)
            yield from ((number, places) for number, places in zip(numbers, steps, strict=True) if number >= start)
