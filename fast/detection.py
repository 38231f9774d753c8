"""`Detector` with the fast vision tower and encoder, which a large job on a GPU compiles."""

from functools import partial
from typing import Any

from torch import Tensor

from decode.detector import Detector
from decode.fast_path import Override, check_result
from fast import compiling, layers
from fast.layers import Part, Runner

CHECKED_PIXELS = 192  # a side; a corner of an image goes through every layer, at little cost
CHECKED_TOKENS = 64


class FastDetector(Detector):
    compile: bool | None = None  # by default only if the job repays it

    def fast_path(self, count: int | None) -> tuple[int, list[Override]]:
        rows, overrides = super().fast_path(count)
        compile = self.compile
        if compile is None:
            compile = compiling.repays(count or 0, self.net.florence.device)
        compiled_batch = self.encoder_batch(rows) if compile else None
        if compile:  # the compiler chooses its own products
            overrides = [each for each in overrides if each[1] == "generate"]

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

        overrides.append(self.fast.override(layers.TOWER, "forward", tower))
        overrides.append(self.fast.override(layers.ENCODER, "forward", encoder))
        return rows, overrides

    def check(self, what: str, fast: Part, plain: Any, inputs: Tensor, compile: bool) -> None:
        """The first time, compare the two on the first image of `inputs`."""
        if what not in self.fast.checked:
            florence = self.net.florence
            ours = fast(florence, Runner(compile=compile), inputs)[0]
            check_result(what, ours[:1], lambda: plain(inputs[:1].to(florence.dtype))[0])
            self.fast.checked.add(what)
