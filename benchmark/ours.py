"""Our side of bench.py: the functions that train.py and evaluate.py call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from backbone.packing import Grid
from backbone.tuning import fit_to_device
from benchmark.workload import CLASSES, Case, Setup, Work, box_counts, make_targets, timed
from config import Config
from cpa import CPA
from data import Step
from decode.detector import Detector, Size
from decode.pixels import to_pixels
from decode.token_loop import TokenLoop
from decode.vocabulary import BINS, DONE, END, Vocabulary
from evaluate import PredictOptions, Predictor
from model import Batch, CrossVL
from runtime.parallel import autocast, compute_dtype, prefetch
from train import make_optimizer, train_step


def training(
    case: Case, setup: Setup, florence: Any, processor: Any, batch: Batch
) -> Callable[[], object]:
    """An optimizer step, with the shapes that a whole data set of such images would get."""
    config = Config(precision=setup.precision)
    vocabulary = Vocabulary(processor.tokenizer, CLASSES)
    cpa = CPA(florence.config.text_config.d_model)
    net = CrossVL(florence, cpa, vocabulary.prompt).to(setup.device).train()
    optimizer = make_optimizer(net.parameters(), config)
    scaler = torch.amp.GradScaler(setup.device.type)

    lengths = list(map(len, make_targets(box_counts(1000, case.sparse), vocabulary)))
    dtype = compute_dtype(setup.precision, setup.device)
    weights = config.loss_weights
    fit_to_device(net, batch, lengths, dtype, weights, case.checkpointing, setup.compile)

    images = case.accumulation * len(batch.lengths)
    tokens = case.accumulation * len(batch.targets)
    step = Step(0, [batch] * case.accumulation, images, tokens)
    return partial(train_step, net, step, optimizer, scaler, config)


def cpa_seconds(setup: Setup, florence: Any, processor: Any, lengths: list[int]) -> float:
    """CPA's part of a step, eager and alone: a difference of two whole steps would be noise."""
    width = florence.config.text_config.d_model
    cpa = CPA(width).to(setup.device)
    optimizer = make_optimizer(cpa.parameters(), Config())
    grid = Grid.of(lengths, None, setup.device)
    shape = len(lengths), processor.num_image_tokens, width
    visual = torch.randn(shape, device=setup.device, requires_grad=True)
    text = torch.randn(sum(lengths), width, device=setup.device, requires_grad=True)

    def step() -> None:
        with autocast(setup.device, setup.precision):
            out = cpa(visual, grid.spread(text), grid.mask)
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

    def start(self, free: list[int], memories: dict[int, Tensor]) -> None:
        super().start(free, memories)
        self.note_images()

    def close_gaps(self) -> None:
        super().close_gaps()
        self.note_images()

    def note_images(self) -> None:
        numbers = [self.image_in.get(row, 0) for row in range(self.rows)]
        self.image.copy_(torch.tensor(numbers), non_blocking=True)

    def allowed(self, rows: Tensor, state: Tensor, written: Tensor) -> Tensor:
        wanted = torch.where(state == DONE, END, self.script[self.image[rows], written])
        columns = torch.arange(len(self.ids), device=rows.device)
        scripted = columns.clamp(min=BINS - 1) == wanted[:, None].clamp(min=BINS - 1)  # any bin
        return super().allowed(rows, state, written) & scripted


class ScriptedDetector(Detector):
    encoder_seconds = 0.0

    def follow(self, targets: Sequence[Sequence[int]]) -> None:
        column_of = {token: column for column, token in enumerate(self.ids.tolist())}
        script = torch.full((len(targets), self.max_length + 1), END)
        for row, target in enumerate(targets):
            script[row, : len(target)] = torch.tensor([column_of[token] for token in target])
        self.token_loop = partial(ScriptedLoop, script.to(self.device))
        self.encoder_seconds = 0.0

    def read(self, pixels: Tensor) -> Tensor:
        seconds, memory = timed(partial(super().read, pixels), self.device)
        self.encoder_seconds += seconds
        return memory


def detection(case: Case, setup: Setup, florence: Any, processor: Any) -> Work:
    rows = None if case.best_batch else case.batch
    options = PredictOptions(batch_size=rows, precision=setup.precision, compile=setup.compile)
    predictor = Predictor(florence, processor, options, cache=False, classes=CLASSES)
    detector = ScriptedDetector(florence, processor, CLASSES, dtype=predictor.detector.dtype)
    predictor.detector = detector

    def resize(image: Image.Image) -> tuple[np.ndarray, Size]:
        return to_pixels(image, case.size), image.size

    def work(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        detector.follow(targets)
        detections = predictor.stream(prefetch(resize, images, options.workers), len(images))
        seconds, _ = timed(lambda: list(detections), setup.device)
        return {
            "seconds": seconds,
            "loop_seconds": seconds - detector.encoder_seconds,
            "batch": rows or min(len(images), detector.rows_that_fit()),
        }

    return work
