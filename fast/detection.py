"""`Detector` with the fast vision tower and encoder, and compiled for a large job on a GPU.

Shapes: R rows of the token loop.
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

CHECKED_PIXELS = 192  # a side; a corner of an image goes through every layer, at little cost
CHECKED_TOKENS = 64
WORTH_COMPILING = 500  # images
CACHE_LENGTHS = (256, 1024)  # a compiled step reads the first that is enough, or else all of it

Part = Callable[[Any, Runner, Tensor], Any]  # `layers.vision_tower` or `layers.encoder`


class FastDetector(Detector):
    compile: bool | None = None  # by default on CUDA, for a job that is large or of unknown size

    def fast_path(self, count: int | None) -> tuple[int, list[StandIn]]:
        compile = self.compile
        if compile is None:
            is_large = count is None or count >= WORTH_COMPILING
            compile = is_large and self.net.florence.device.type == "cuda"

        if compile:  # it keeps one shape, whatever the job
            rows = self.most_rows()
            generate = FastGenerate(self.fast, rows, self.compute_dtype(), self.token_loop)
            generate.advance = CompiledSteps()
            stand_ins = [self.fast.stand_in("", "generate", generate)]
        else:
            rows, stand_ins = super().fast_path(count)
        compiled_batch = min(rows, ENCODER_BATCH) if compile else None

        def tower(plain: Any, images: Tensor) -> Any:
            corner = images[:1, :, :CHECKED_PIXELS, :CHECKED_PIXELS]
            self.check("the vision tower", layers.vision_tower, plain, corner, compile=False)
            return run("the compiled vision tower", layers.vision_tower, plain, images)

        def encoder(plain: Any, *, inputs_embeds: Tensor) -> Any:
            def on_embeds(embeds: Tensor) -> Any:
                return plain(inputs_embeds=embeds)

            beginning = inputs_embeds[:1, :CHECKED_TOKENS]
            self.check("the encoder", layers.encoder, on_embeds, beginning, compile=False)
            return run("the compiled encoder", layers.encoder, on_embeds, inputs_embeds)

        def run(what: str, fast: Part, plain: Any, inputs: Tensor) -> Any:
            check = partial(self.check, what, fast, plain, inputs, compile=True)
            compile = len(inputs) == compiled_batch and compiling.works("detection", check)
            return fast(self.net.florence, Runner(compile=compile), inputs)

        stand_ins.append(self.fast.stand_in(layers.TOWER, "forward", tower))
        stand_ins.append(self.fast.stand_in(layers.ENCODER, "forward", encoder))
        return rows, stand_ins

    def check(self, what: str, fast: Part, plain: Any, inputs: Tensor, compile: bool) -> None:
        """The first time, compare the two on the first image of `inputs`."""
        if what not in self.fast.checked:
            florence = self.net.florence
            ours = fast(florence, Runner(compile=compile), inputs)[0]
            check_result(what, ours[:1], lambda: plain(inputs[:1].to(florence.dtype))[0])
            self.fast.checked.add(what)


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
