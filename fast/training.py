"""`CrossVL.forward` with the fast layers in place of transformers', compiled and checkpointed.

They are used only once they have given the plain losses and gradients on the first batch.
Shapes: B images, L tokens in the longest target, T target tokens in all, d features.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from decode.fast_path import Disagreement, FastPath, Override, overriding
from fast import agreement, compiling, layers, memory
from fast.agreement import run_pass
from fast.layers import Runner
from fast.packing import Grid, Shapes
from model import Batch, CrossVL
from runtime.cli import say
from runtime.parallel import WORLD_SIZE, compute_dtype

CHECKED_PIXELS = 128  # a side
LOSS_CHUNK = 512  # tokens whose logits exist at one time


def speed_up_training(
    net: CrossVL, first_batch: Callable[[], Batch], lengths: Sequence[int], steps: int
) -> "FastTraining":
    """`first_batch` loads the run's first micro-batch, `lengths` are those of all its targets, and
    `steps` remain. A setting that `net.config` leaves open is chosen here."""
    config, device = net.config, net.florence.device
    dtype = compute_dtype(config.precision, device)
    fast = FastTraining(net, on=config.fast)
    if config.fast:
        fast.check(sample_to_check(net, first_batch().to(device)), dtype)

    # A CPU always gets checkpointing: running out of memory there kills the process without a word.
    share = fit_the_card(net, first_batch, lengths) if device.type == "cuda" else math.inf
    checkpointing = config.gradient_checkpointing
    fast.checkpointing = share > 1 if checkpointing is None else checkpointing
    if checkpointing is None and fast.checkpointing and device.type == "cuda":
        say("note: gradient checkpointing is on, so that a step fits this GPU's memory")

    first = first_batch().to(device)
    compile = config.compile
    if compile is None:
        compile = compiling.repays(steps * config.global_batch // WORLD_SIZE, device)
    if compile and fast.path.on:
        say("compiling, which takes minutes the first time; --no-compile skips it")
        start = time.monotonic()
        if fast.compile(first, Shapes.for_targets(lengths, len(first.lengths)), dtype):
            say(f"compiled in {time.monotonic() - start:.0f} s, and it agrees with the plain pass")
    return fast


def sample_to_check(net: CrossVL, batch: Batch) -> Batch:
    """A CPU takes minutes over a whole micro-batch of large images, so it checks a corner of each
    image and an eighth of each target, unless a fork's network needs its own sizes."""
    if not batch.pixels.is_cpu or batch.pixels.shape[1] <= CHECKED_PIXELS:
        return batch
    lengths = [math.ceil(length / 8) for length in batch.lengths]
    targets = [row[:length].tolist() for row, length in zip(batch.targets, lengths, strict=True)]
    corners = batch.pixels[:, :CHECKED_PIXELS, :CHECKED_PIXELS]
    small = replace(Batch.of(corners, targets), views=batch.views, partners=batch.partners)
    try:
        with torch.no_grad():
            net.eval()(small)
    except Exception:  # a fork can fail in any way
        return batch
    return small


def fit_the_card(net: CrossVL, first_batch: Callable[[], Batch], lengths: Sequence[int]) -> float:
    """The share of the GPU's memory that a step needs without checkpointing. Until it fits, the
    micro-batch is halved, which recomputes nothing. It stays even, so that pairs stay together."""
    config, device = net.config, net.florence.device
    dtype = compute_dtype(config.precision, device)
    is_ours_to_choose = "batch_size" not in config.given and not config.gradient_checkpointing
    asked = config.batch_size
    while True:
        first = first_batch().to(device)
        most_tokens = Shapes.for_targets(lengths, len(first.lengths)).sizes[-1]
        share = memory.share_of_the_card(net, first, most_tokens, dtype)
        if share <= 1 or config.batch_size % 4 or not is_ours_to_choose:
            break
        config.batch_size //= 2
        config.accumulation *= 2
    if config.batch_size < asked:
        parts = f"{config.accumulation} micro-batches of {config.batch_size} images"
        say(f"note: each step runs as {parts}, so that it fits this GPU's memory")
    return share


class FastTraining:
    """It wraps `net.forward`, and the overrides are in place only while that runs."""

    def __init__(self, net: Any, on: bool = True, checkpointing: bool = False) -> None:
        self.net = net
        self.path = FastPath(net.florence, on)
        self.checkpointing = checkpointing
        self.shapes: Shapes | None = None  # of the micro-batches that run compiled
        self.loss_chunk = LOSS_CHUNK
        net.forward = partial(self.forward, net.forward)

    def forward(self, plain: Callable[[Batch], Any], batch: Batch) -> dict[str, Tensor]:
        overrides = []
        if self.checkpointing and torch.is_grad_enabled():
            overrides += memory.checkpointed_blocks(self.net)
        if self.path.on:
            overrides += self.overrides(batch)
        elif self.checkpointing:
            losses = partial(memory.checkpointed, self.net.florence.lm_head)
            overrides.append((self.net, "token_losses", losses))
        with overriding(overrides):
            return plain(batch)

    def overrides(self, batch: Batch) -> list[Override]:
        net, florence = self.net, self.net.florence
        shapes = self.shapes if torch.is_grad_enabled() else None
        grid = Grid.of(batch.lengths, shapes, florence.device)
        run = Runner(self.checkpointing, compile=grid.fixed)

        def tower(_plain: Any, images: Tensor) -> Any:
            return layers.vision_tower(florence, run, images)

        def encoder(_plain: Any, *, inputs_embeds: Tensor) -> Any:
            return layers.encoder(florence, run, inputs_embeds)

        def decoder(
            _plain: Any,
            *,
            input_ids: Tensor,
            attention_mask: Tensor,
            encoder_hidden_states: Tensor,
            use_cache: bool,
        ) -> Any:
            # The grid is of the batch's own lengths, since reading a mask would wait for the GPU.
            if attention_mask is not batch.mask or use_cache:
                raise Disagreement("the decoder has a cache, or a mask other than the batch's")
            return layers.decoder(florence, run, grid, input_ids, encoder_hidden_states)

        overrides: list[Override] = [
            self.path.override(layers.TOWER, "forward", tower),
            self.path.override(layers.ENCODER, "forward", encoder),
            self.path.override(layers.DECODER, "forward", decoder),
            (net, "token_losses", partial(self.token_losses, grid, run)),
        ]
        if run.compile:
            projector = florence.model.multi_modal_projector
            overrides.append((projector, "forward", partial(run, layers.call)))
        if run.compile and net.cpa is not None:
            overrides.append((net.cpa, "forward", partial(compiled_cpa, grid, run)))
        return overrides

    def token_losses(
        self, grid: Grid, run: Runner, plain: Any, *inputs: Any, **options: Any
    ) -> Any:
        """model.py's own function, in one of the compiled shapes or else in chunks, which keep the
        vocabulary-wide tensors small."""
        tokens = sum(grid.lengths)
        by_token = all(torch.is_tensor(each) and each.shape[:1] == (tokens,) for each in inputs)
        if options or not by_token or not self.path.on:
            return plain(*inputs, **options)
        if run.compile:
            return run(layers.call, plain, *map(grid.with_filler, inputs))[:tokens]
        chunks = zip(*(each.split(self.loss_chunk) for each in inputs), strict=True)
        return torch.cat([run(layers.call, plain, *chunk) for chunk in chunks])

    @contextmanager
    def comparing(self, batch: Batch) -> Iterator[None]:
        """With no dropout, whose draws differ, and with checkpointing, so that fp32 fits."""
        checkpointing = self.checkpointing
        self.net.eval()
        self.checkpointing = True
        self.loss_chunk = min(LOSS_CHUNK, sum(batch.lengths) // 2)  # so that chunks are tried too
        try:
            yield
        finally:
            self.net.train()
            self.checkpointing = checkpointing
            self.loss_chunk = LOSS_CHUNK

    def plain_pass(self, batch: Batch, dtype: torch.dtype) -> agreement.Pass:
        self.path.on = False
        try:
            return run_pass(self.net, batch, dtype)
        finally:
            self.path.on = True

    def check(self, first: Batch, dtype: torch.dtype) -> None:
        """In fp32, where a small difference shows, and then in the run's precision."""
        with self.comparing(first):
            out = agreement.forward(self.net, first, torch.float32)
            if not self.path.on:  # it has met an edited layer
                return
            ours = agreement.backward(self.net, first, out)
            exact = self.plain_pass(first, torch.float32)
            try:
                agreement.compare(ours, exact, exact, torch.float32)
                if dtype != torch.float32:
                    ours = run_pass(self.net, first, dtype)
                    agreement.compare(ours, self.plain_pass(first, dtype), exact, dtype)
            except Disagreement as cause:
                self.path.turn_off(cause)

    def compile(self, first: Batch, shapes: Shapes, dtype: torch.dtype) -> bool:
        """Check the first batch, and build every shape now, so that no later step can fail to."""
        if shapes.size_for(first.lengths) is None:
            shapes = replace(shapes, sizes=(*shapes.sizes, sum(first.lengths)))

        def build() -> None:
            with self.comparing(first):
                plain = exact = self.plain_pass(first, torch.float32)
                if dtype != torch.float32:
                    plain = self.plain_pass(first, dtype)
                agreement.compare(run_pass(self.net, first, dtype), plain, exact, dtype)
            # With dropout, these are other graphs, and have nothing to be compared with.
            if not run_pass(self.net, first, dtype).losses.isfinite().all():
                raise Disagreement("its losses with dropout are not finite")
            for size in shapes.sizes:
                run_pass(self.net, memory.with_tokens(first, size), dtype)

        self.shapes = shapes
        if not compiling.works("training", build):
            self.shapes = None
        return self.shapes is not None


def compiled_cpa(grid: Grid, run: Runner, plain: Any, *inputs: Tensor, **options: Any) -> Any:
    """cpa.py's own code, on text that is padded to the compiled length. Any other call is eager."""
    longest = max(grid.lengths)
    if options or len(inputs) != 3 or inputs[2].shape != (len(grid.lengths), longest):
        return plain(*inputs, **options)
    visual, text, mask = inputs
    padding = grid.mask.shape[1] - longest
    return run(
        layers.call, plain, visual, F.pad(text, (0, 0, 0, padding)), F.pad(mask, (0, padding))
    )
