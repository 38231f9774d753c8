"""Our side of bench.py: the functions that train.py and evaluate.py call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmark.workload import Case, Setup, Work, box_counts, make_targets, timed
from config import Config
from cpa import CPA
from data import Step
from decode.detector import Detector, Size
from decode.fast_path import standing_in
from decode.pixels import to_pixels
from decode.token_loop import TokenLoop
from decode.vocabulary import BINS, DONE, END
from evaluate import PredictOptions, make_detector
from fast import speed_up_training
from model import Batch, CrossVL
from runtime.cli import Problem
from runtime.parallel import autocast, prefetch
from train import make_optimizer, train_step

NOT_FAST = "our side did not take the fast path, for the reason above"


def training(
    case: Case, setup: Setup, florence: Any, processor: Any, batch: Batch
) -> Callable[[], object]:
    """An optimizer step, with the shapes that a whole data set of such images would get."""
    config = Config(precision=setup.precision, compile=setup.compile)
    config.gradient_checkpointing = case.checkpointing
    net = CrossVL(florence, processor, config).to(setup.device).train()
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(setup.device.type)
    lengths = list(map(len, make_targets(box_counts(1000, case.sparse), net.vocabulary)))
    if not speed_up_training(net, batch, lengths).path.on:
        raise Problem(NOT_FAST)

    images = case.accumulation * len(batch.lengths)
    tokens = case.accumulation * sum(batch.lengths)
    step = Step(0, [batch] * case.accumulation, images, tokens)
    return partial(train_step, net, step, optimizer, scaler, config)


def cpa_seconds(setup: Setup, florence: Any, processor: Any, lengths: list[int]) -> float:
    """CPA's part of a step, eager and alone: a difference of two whole steps would be noise."""
    width = florence.config.text_config.d_model
    cpa = CPA(width).to(setup.device)
    optimizer = make_optimizer(cpa.parameters(), Config())
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(setup.device)
    shape = len(lengths), processor.num_image_tokens, width
    visual = torch.randn(shape, device=setup.device, requires_grad=True)
    text = torch.randn(*mask.shape, width, device=setup.device, requires_grad=True)

    def step() -> None:
        with autocast(setup.device, setup.precision):
            out = cpa(visual, text, mask)
        (out["align"] + out["entropy"]).mean().backward()
        optimizer.step()

    step()  # makes Adam's moments
    return timed(step, setup.device)[0]


class ScriptedLoop(TokenLoop):
    """Random weights never stop by themselves, so this writes outputs in the pattern of a script,
    [images, tokens]: the same names and length, with boxes of the model's choice."""

    def __init__(self, script: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.script = nn.Buffer(script)
        self.image = nn.Buffer(torch.zeros_like(self.written))
        self.earlier = 0  # the images of earlier calls

    def outputs(self, memory: Tensor, *arguments: Any) -> list[Any]:
        outputs = super().outputs(memory, *arguments)
        self.earlier += len(memory)
        return outputs

    def start(self, free: list[int], memories: dict[int, Tensor]) -> None:
        super().start(free, memories)
        self.note_images()

    def close_gaps(self) -> None:
        super().close_gaps()
        self.note_images()

    def note_images(self) -> None:
        numbers = [self.earlier + self.image_in.get(row, 0) for row in range(self.rows)]
        self.image.copy_(torch.tensor(numbers), non_blocking=True)

    def allowed(self, rows: Tensor, state: Tensor, written: Tensor) -> Tensor:
        wanted = torch.where(state == DONE, END, self.script[self.image[rows], written])
        columns = torch.arange(len(self.ids), device=rows.device)
        scripted = columns.clamp(min=BINS - 1) == wanted[:, None].clamp(min=BINS - 1)  # any bin
        return super().allowed(rows, state, written) & scripted


def follow(detector: Detector, targets: Sequence[Sequence[int]]) -> None:
    net = detector.net
    script = torch.full((len(targets), net.max_length + 1), END)
    for row, target in enumerate(targets):
        columns = [net.vocabulary.column_of[token] for token in target]
        script[row, : len(target)] = torch.tensor(columns)
    detector.token_loop = partial(ScriptedLoop, script.to(net.florence.device))


def detection(case: Case, setup: Setup, florence: Any, processor: Any) -> Work:
    rows = None if case.best_batch else case.batch
    options = PredictOptions(batch_size=rows, precision=setup.precision, compile=setup.compile)
    net = CrossVL(florence, processor, Config(method="baseline")).to(setup.device).eval()
    detector = make_detector(net, options)

    def resize(image: Image.Image) -> tuple[np.ndarray, Size]:
        return to_pixels(image, case.size), image.size

    def work(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        encoder_seconds = []

        def timed_encode(encode: Callable[[Tensor], Any], pixels: Tensor) -> Any:
            seconds, result = timed(partial(encode, pixels), setup.device)
            encoder_seconds.append(seconds)
            return result

        follow(detector, targets)
        detections = detector.stream(prefetch(resize, images, options.workers), len(images))
        with standing_in([(net, "encode", timed_encode)]):
            seconds, _ = timed(lambda: list(detections), setup.device)
        if not detector.fast.on:
            raise Problem(NOT_FAST)
        return {
            "seconds": seconds,
            "loop_seconds": seconds - sum(encoder_seconds),
            "batch": min(len(images), detector.most_rows()),
        }

    return work
