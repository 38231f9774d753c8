"""Images -> `sv.Detections`: tiles and batches, the network's `generate`, and the parse."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import supervision as sv
import torch
from PIL import Image, ImageOps
from torch import Tensor

from . import tiles
from .fast_generate import FastGenerate
from .fast_path import FastPath, StandIn, standing_in
from .loading import load_florence, recorded_settings
from .nms import nms
from .pixels import stack
from .stock import StockFlorence
from .token_loop import TokenLoop, rows_that_fit
from .vocabulary import Output

ENCODER_BATCH = 16  # images; more would add memory, and no speed

Size = tuple[float, float]  # width and height
Postprocess = Callable[[sv.Detections, "Detector"], sv.Detections]


class Detector:
    """It runs on the model's device, and expects eval mode.

    `Detector(net)` runs model.py's `CrossVL`, and gives the final boxes.
    `Detector(florence, processor)` runs a transformers model, and gives its boxes before NMS. It
    detects `classes`: by default those that the checkpoint lists, or with none any name.
    The precision is `dtype`, or else that of the caller's autocast.
    """

    token_loop: Callable[..., TokenLoop] = TokenLoop

    def __init__(
        self,
        net: Any,
        processor: Any = None,
        classes: Sequence[str] | None = None,
        dtype: torch.dtype | None = None,
        fast: bool = True,
    ) -> None:
        if processor is not None:
            refuse_a_fork(net)
            net = StockFlorence(net, processor, classes)
        settings = recorded_settings(net.florence)
        self.net = net
        self.dtype = dtype
        self.image_size: int = net.processor.image_processor.size["height"]
        self.tiles: int = settings["tiles"]
        self.nms_iou: float = settings["nms"]
        self.postprocess: Postprocess | None = default_nms if processor is None else None
        self.batch_size: int | None = None  # images decoded together; by default what fits
        self.fast = FastPath(net.florence, on=fast)
        self.lock = Lock()  # stand-ins are set on the network, so threads must take turns

    @classmethod
    def from_pretrained(cls, name: str | Path, device: str | None = None) -> "Detector":
        """A run's folder, a checkpoint or a hub name. It gives detect.py's final boxes, on the GPU
        if there is one."""
        florence, processor = load_florence(str(name))
        florence.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        dtype = torch.float16 if florence.device.type == "cuda" else None
        detector = cls(florence, processor, dtype=dtype)
        detector.postprocess = default_nms
        return detector

    def __call__(self, images: Sequence[Image.Image | str | Path]) -> list[sv.Detections]:
        """Pillow images or their paths -> each one's boxes, in its upright pixels."""
        if isinstance(images, Image.Image | str | Path):
            images = [images]

        def parts() -> Iterator[tuple[np.ndarray, Size]]:
            for image in images:
                if isinstance(image, Image.Image):
                    upright = ImageOps.exif_transpose(image)
                else:
                    with Image.open(image) as opened:
                        upright = ImageOps.exif_transpose(opened)
                yield from tiles.resized(upright, self.tiles, self.image_size)

        return list(self.stream(parts(), len(images)))

    def stream(
        self, images: Iterator[tuple[np.ndarray, Size]], frames: int | None
    ) -> Iterator[sv.Detections]:
        """Each frame as uint8 [H, W, 3] with the size to scale its boxes to, followed by its tiles
        -> its boxes, in order. `frames` is about how many there are, if it is known."""
        sizes: deque[Size] = deque()
        per_frame = len(tiles.windows(self.tiles))

        def pixels() -> Iterator[np.ndarray]:
            for image, size in images:
                sizes.append(size)
                yield image

        outputs = self.generate(pixels(), None if frames is None else frames * per_frame)
        for output in outputs:
            size = sizes[0]
            parts = [output, *islice(outputs, per_frame - 1)]
            found = [self.net.vocabulary.parse(part, sizes.popleft()) for part in parts]
            joined = tiles.join(found, size, self.tiles) if self.tiles > 1 else found[0]
            yield self.postprocess(joined, self) if self.postprocess else joined

    def generate(self, images: Iterator[np.ndarray], count: int | None) -> Iterator[Output]:
        """Hand about `count` images to the network's own `generate`, some batches at a time."""
        florence, dtype = self.net.florence, self.compute_dtype()
        autocast = torch.autocast(florence.device.type, dtype, enabled=dtype != florence.dtype)
        rows, stand_ins = self.fast_path(count)
        for first in images:
            batch_size, batches = self.size_of_a_call(rows)
            its_images = chain([first], islice(images, batch_size * batches - 1))
            with self.lock, autocast, standing_in(stand_ins):
                outputs = self.net.generate(in_batches(its_images, batch_size, florence.device))
            yield from outputs

    def fast_path(self, count: int | None) -> tuple[int, list[StandIn]]:
        """How many of `count` images to decode together, and what stands in for transformers."""
        rows = self.most_rows()
        if count:
            rows = min(rows, count)
        generate = FastGenerate(self.fast, rows, self.compute_dtype(), self.token_loop)
        return rows, [self.fast.stand_in("", "generate", generate)]

    def most_rows(self) -> int:
        sources = self.net.processor.num_image_tokens + len(self.net.vocabulary.prompt)
        tokens = sources + self.net.max_length
        return self.batch_size or rows_that_fit(self.net.florence, tokens, self.compute_dtype())

    def size_of_a_call(self, rows: int) -> tuple[int, int]:
        """The images in a batch, and the batches. transformers decodes all that it is given at
        once, so it gets one batch. The token loop gives a finished row the next image, so it gets
        several images for each row, once it is known to be in use."""
        if not self.fast.on:
            return self.batch_size or ENCODER_BATCH, 1
        batch_size = min(rows, ENCODER_BATCH)
        if "generate" not in self.fast.checked:
            return batch_size, 1
        images_a_row = 8 if self.net.florence.device.type == "cuda" else 2
        return batch_size, images_a_row * rows // batch_size

    def compute_dtype(self) -> torch.dtype:
        florence = self.net.florence
        if self.dtype is None and torch.is_autocast_enabled(florence.device.type):
            return torch.get_autocast_dtype(florence.device.type)
        return self.dtype or florence.dtype


def default_nms(found: sv.Detections, detector: Detector) -> sv.Detections:
    return nms(found, detector.nms_iou, by_confidence=detector.tiles > 1)


def in_batches(images: Iterator[np.ndarray], size: int, device: torch.device) -> Iterator[Tensor]:
    on_gpu = device.type == "cuda"
    for first in images:
        pixels = stack([first, *islice(images, size - 1)], pin_memory=on_gpu)
        yield pixels.to(device, non_blocking=on_gpu)


def refuse_a_fork(florence: Any) -> None:
    if recorded_settings(florence)["fork"]:
        raise OSError(
            f"{florence.name_or_path}: an edited model.py trained it, and detects otherwise than "
            "unmodified Florence-2. With that code, use evaluate.load_detector(PATH)"
        )
