"""The sides of a detection case, from images to boxes. Random weights never stop by themselves, so
both are made to write outputs as long as the case's targets."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from benchmark import workload
from benchmark.workload import NOT_FAST, Case, timed
from config import Config
from decode.detector import ENCODER_BATCH, Detector, in_batches
from decode.pixels import to_pixels
from decode.token_loop import TokenLoop
from decode.vocabulary import DONE, END
from evaluate import PredictOptions, make_detector
from model import CrossVL
from runtime.cli import Problem
from runtime.parallel import CORES, autocast, prefetch

# Takes images and their targets, and returns the token loop's seconds and its batch size.
Detect = Callable[[list[Image.Image], list[list[int]]], tuple[float, int]]


def generate(florence: Any, memory: Tensor, lengths: list[int], beams: int) -> Tensor:
    """Call transformers' cached `generate`, without the cost of our grammar and our scores."""
    eos = florence.generation_config.eos_token_id
    ends = torch.tensor(lengths, device=memory.device).repeat_interleave(beams)

    def end_on_time(ids: Tensor, scores: Tensor) -> Tensor:
        scores[:, eos] = torch.where(ends <= ids.shape[1], 1e4, -torch.inf)
        return scores

    encoded: Any = memory
    return florence.generate(
        encoder_outputs=BaseModelOutput(encoded), logits_processor=[end_on_time], num_beams=beams
    )


@torch.no_grad()
def plain(
    net: CrossVL, case: Case, images: list[Image.Image], targets: list[list[int]]
) -> tuple[float, int]:
    """Decode all images together and greedily or, as the paper does, singly with three beams."""
    florence, device = net.florence, net.florence.device
    at_once, beams = (1, 3) if case.paper else (len(images), 1)
    loop_seconds = 0.0
    for start in range(0, len(images), at_once):
        part = slice(start, start + at_once)
        pixels = prefetch(partial(to_pixels, size=case.size), images[part], CORES)
        lengths = [len(target) for target in targets[part]]
        with autocast(device, net.config.precision):
            batches = in_batches(pixels, ENCODER_BATCH, device)
            memory = torch.cat([net.encode(batch)[1] for batch in batches])
            seconds, outputs = timed(partial(generate, florence, memory, lengths, beams), device)
        loop_seconds += seconds
        for text in net.processor.batch_decode(outputs):
            net.processor.post_process_generation(text, task="<OD>", image_size=images[0].size)
    return loop_seconds, at_once


class ScriptedLoop(TokenLoop):
    """It does all of the token loop's work, but is forced to write the targets."""

    def __init__(self, targets: list[list[int]], seconds: list[float], *arguments: Any) -> None:
        super().__init__(*arguments)
        script = np.full((len(targets), self.max_length + 1), END)
        for row, target in zip(script, targets, strict=True):
            row[: len(target)] = [self.vocabulary.column_of[token] for token in target]
        self.script = nn.Buffer(self.ids.new_tensor(script))
        self.image = nn.Buffer(torch.zeros_like(self.written))  # of each row
        self.earlier = 0  # the images of earlier calls
        self.seconds = seconds  # of each call

    def outputs(self, memory: Tensor) -> list[Any]:
        seconds, outputs = timed(partial(super().outputs, memory), memory.device)
        self.seconds.append(seconds)
        self.earlier += len(memory)
        return outputs

    def close_gaps(self) -> None:
        super().close_gaps()
        numbers = [self.earlier + self.image_in.get(row, 0) for row in range(self.rows)]
        self.image.copy_(torch.tensor(numbers))

    def allowed(self, rows: Tensor, state: Tensor, written: Tensor) -> Tensor:
        wanted = torch.where(state == DONE, END, self.script[self.image[rows], written])
        scripted = torch.arange(len(self.ids), device=rows.device) == wanted[:, None]
        return super().allowed(rows, state, written) & scripted


def ours(
    detector: Detector, images: list[Image.Image], targets: list[list[int]]
) -> tuple[float, int]:
    seconds: list[float] = []
    detector.token_loop = partial(ScriptedLoop, targets, seconds)
    pixels = prefetch(partial(to_pixels, size=detector.image_size), images, CORES)
    list(detector.stream(((each, images[0].size) for each in pixels), len(images)))
    if not detector.fast.on:
        raise Problem(NOT_FAST)
    return sum(seconds), min(len(images), detector.most_rows())


def make_side(side: str, case: Case, config: Config) -> tuple[CrossVL, Detect]:
    net = workload.load_net(case, config).eval()
    if side == "baseline":
        return net, partial(plain, net, case)
    rows = None if case.best_batch else case.batch
    options = PredictOptions(batch_size=rows, precision=config.precision, compile=config.compile)
    return net, partial(ours, make_detector(net, options))


def time_side(side: str, case: Case, config: Config) -> dict[str, float]:
    net, detect = make_side(side, case, config)
    images, targets = workload.make_examples(case, net)
    warm_up = 2 * ENCODER_BATCH if config.device.startswith("cuda") or config.compile else 1
    detect(images[:warm_up], [[target[0], target[-1]] for target in targets[:warm_up]])

    tries: list[dict[str, float]] = []  # plain transformers' best batch may be a smaller one
    for parts in (8, 4, 2, 1) if case.best_batch and side == "baseline" else (1,):
        examples = workload.make_examples(replace(case, batch=case.batch // parts), net)
        with suppress(torch.OutOfMemoryError) if tries else nullcontext():
            seconds, (loop, batch) = timed(partial(detect, *examples), config.device)
            tries.append({"seconds": seconds * parts, "loop_seconds": loop * parts, "batch": batch})
    return min(tries, key=lambda times: times["seconds"])
