"""`Detector` with the fast vision tower and encoder, and compiled for a large job on a GPU.

Shapes: B images, R rows of the token loop.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from decode.detector import ENCODER_BATCH, Detector
from decode.fast_generate import FastGenerate
from decode.fast_path import TOLERANCE, Disagreement, StandIn, check_close, check_result
from decode.token_loop import STEPS_BETWEEN_LOOKS, TokenLoop
from decode.vocabulary import DONE
from fast import compiling, layers
from fast.layers import Runner

WORTH_CHECKING = 4  # images; with fewer, comparing the fast encoder costs more than it saves
WORTH_COMPILING = 500  # images
CACHE_LENGTHS = (256, 1024)  # a compiled step reads the first that is enough, or else all of it


class FastDetector(Detector):
    compile: bool | None = None  # by default on CUDA, for a job that is large or of unknown size

    def fast_path(self, count: int | None) -> tuple[int, list[StandIn]]:
        compile = self.compile
        if compile is None:
            is_large = count is None or count >= WORTH_COMPILING
            compile = is_large and self.net.florence.device.type == "cuda"

        compiled_batch = None
        if compile:  # it keeps one shape, whatever the job
            rows = self.most_rows()
            generate = FastGenerate(self.fast, rows, self.compute_dtype(), self.token_loop)
            generate.advance = CompiledSteps()
            stand_ins = [self.fast.stand_in("", "generate", generate)]
            compiled_batch = min(rows, ENCODER_BATCH)
        else:
            rows, stand_ins = super().fast_path(count)
        if count is not None and count < WORTH_CHECKING:
            return rows, stand_ins

        tower = partial(self.run_tower, compiled_batch)
        encoder = partial(self.run_encoder, compiled_batch)
        stand_ins.append(self.fast.stand_in(layers.TOWER, "forward", tower))
        stand_ins.append(self.fast.stand_in(layers.ENCODER, "forward", encoder))
        return rows, stand_ins

    def run_tower(self, compiled_batch: int | None, plain: Any, images: Tensor) -> Any:
        fast = partial(layers.vision_tower, self.net.florence, images=images)
        compile = len(images) == compiled_batch
        return self.checked("the vision tower", fast, lambda: plain(images[:1])[0], compile)

    def run_encoder(self, compiled_batch: int | None, plain: Any, *, inputs_embeds: Tensor) -> Any:
        fast = partial(layers.encoder, self.net.florence, embeds=inputs_embeds)
        first = inputs_embeds[:1].to(self.net.florence.dtype)
        compile = len(inputs_embeds) == compiled_batch
        return self.checked("the encoder", fast, lambda: plain(inputs_embeds=first)[0], compile)

    def checked(
        self, what: str, fast: Callable[[Runner], Any], plain: Callable[[], Tensor], compile: bool
    ) -> Any:
        """Run `fast`. The first time, compare it with `plain`, which runs the first image alone."""

        def run(compile: bool) -> Any:
            out = fast(Runner(compile=compile))
            name = f"{what}, compiled," if compile else what
            if name not in self.fast.checked:
                check_result(name, out[0][:1], plain)
                self.fast.checked.add(name)
            return out

        if compile and not compiling.failures and f"{what}, compiled," not in self.fast.checked:
            compiling.works("detection", partial(run, True))
        return run(compile and not compiling.failures)


class CompiledSteps:
    """In place of `TokenLoop.advance`: steps of a fixed shape, on all R rows."""

    def __init__(self) -> None:
        self.works: bool | None = None

    def __call__(self, loop: TokenLoop) -> None:
        if self.works:
            needed = min(loop.longest + STEPS_BETWEEN_LOOKS, loop.max_length)
            length = min(length for length in cache_lengths(loop) if length >= needed)
            for _ in range(STEPS_BETWEEN_LOOKS):
                compiled_step(loop, length)
        else:
            loop.advance()
        if self.works is None:
            self.works = compiling.works("detection", partial(check_compiled_steps, loop))


def cache_lengths(loop: TokenLoop) -> list[int]:
    return [length for length in CACHE_LENGTHS if length < loop.max_length] + [loop.max_length]


def compiled_step(loop: TokenLoop, length: int) -> Tensor:
    step = compiling.compiled(type(loop).step, cuda_graphs=loop.ids.is_cuda)
    return step(loop, loop.rows, length)


def check_compiled_steps(loop: TokenLoop) -> None:
    """Take the next step both ways, for each length, and put the rows back as they were."""
    progress = loop.state, loop.token, loop.written
    before = torch.stack(progress)
    busy = loop.state != DONE

    def rewind() -> Tensor:
        after = torch.stack(progress)
        for buffer, old in zip(progress, before, strict=True):
            buffer.copy_(old)
        return after

    try:
        for length in cache_lengths(loop):
            for _ in range(3):  # a CUDA graph is warmed up, then recorded, then replayed
                rewind()
                logits = compiled_step(loop, length).clone()
            state, token, written = rewind()
            chances = loop.chances.clone()
            eager = loop.step(loop.rows, length)
            check_close("the logits", logits, eager, eager, TOLERANCE[loop.head.weight.dtype])
            # Rounding may tip a few rows to another token.
            alike = (token == loop.token) & (state == loop.state) & busy
            advances = torch.equal(written, loop.written) and 2 * alike.sum() >= busy.sum()
            if not advances or not torch.allclose(chances, loop.chances, atol=0.1):
                raise Disagreement("its rows advance otherwise than the eager ones")
    finally:
        rewind()
