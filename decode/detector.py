"""Images -> `sv.Detections`: tiles and batches, the network's `generate`, and the parse."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any, Literal

import numpy as np
import supervision as sv
import torch
from PIL import Image, ImageOps
from torch import Tensor

from . import cpu, tiles
from .fast_generate import FastGenerate
from .fast_path import FastPath, Override, overriding
from .loading import load_florence, recorded_settings
from .nms import nms
from .pixels import stack
from .stock import StockFlorence
from .token_loop import TokenLoop, rows_that_fit
from .vocabulary import Output

ENCODER_BATCH = 16  # images; more would add memory, and no speed

Picture = Image.Image | np.ndarray | str | Path  # an array is BGR, as in OpenCV and supervision
Size = tuple[float, float]  # width and height
Postprocess = Callable[[sv.Detections, "Detector"], sv.Detections]


class Detector:
    """Detects objects on the model's device. The model must be in eval mode.

    `Detector(net)` runs model.py's `CrossVL`, and returns the final boxes.
    `Detector(florence, processor)` runs a transformers model, and returns its boxes before NMS.
    `classes` defaults to the checkpoint's list; an untuned model writes its own names.
    `dtype` defaults to that of the caller's autocast. Boxes that score below `threshold` are
    dropped, and "best" is the threshold with the highest F1 on the run's validation split.
    `beams` and `pool_bins` override the checkpoint's decoding.
    """

    token_loop: Callable[..., TokenLoop] = TokenLoop

    def __init__(
        self,
        net: Any,
        processor: Any = None,
        classes: Sequence[str] | None = None,
        dtype: torch.dtype | None = None,
        fast: bool = True,
        threshold: float | Literal["best"] = 0.0,
        beams: int | None = None,
        pool_bins: bool | None = None,
    ) -> None:
        if isinstance(net, str | Path):
            raise TypeError("to load a checkpoint, use Detector.from_pretrained(PATH)")
        if processor is not None:
            refuse_fork(net)
            net = StockFlorence(net, processor, classes)
        settings = recorded_settings(net.florence)
        set_decoding(net, beams, pool_bins)
        self.net = net
        self.classes: list[str] | None = net.vocabulary.classes  # by class_id; None if untuned
        self.threshold = threshold_of(net.florence, threshold)
        self.beams = beams or 1
        self.dtype = dtype
        self.image_size: int = net.processor.image_processor.size["height"]
        self.tiles: int = settings["tiles"]
        self.nms_iou: float = settings["nms"]
        self.postprocess: Postprocess | None = default_nms if processor is None else None
        self.batch_size: int | None = None  # images decoded together; by default what fits
        self.fast = FastPath(net.florence, on=fast)
        self.lock = Lock()  # the fast path alters the network, so threads must take turns

    @classmethod
    def from_pretrained(
        cls, name: str | Path, device: str | None = None, **options: Any
    ) -> "Detector":
        """Load a run's folder, a checkpoint or a hub name, on the GPU if there is one. The boxes
        are those of detect.py. `options` go to the constructor, such as `threshold`."""
        florence, processor = load_florence(str(name))
        florence.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if florence.device.type == "cuda":
            options.setdefault("dtype", torch.float16)
        detector = cls(florence, processor, **options)
        detector.postprocess = default_nms
        return detector

    def __call__(self, images: Sequence[Picture]) -> list[sv.Detections]:
        """Pillow images, OpenCV frames or paths -> each one's boxes, in its upright pixels."""
        if isinstance(images, Image.Image | str | Path) or is_one_frame(images):
            images = [images]  # type: ignore[list-item]

        def parts() -> Iterator[tuple[np.ndarray, Size]]:
            for image in images:
                yield from tiles.resized(upright(image), self.tiles, self.image_size)

        return list(self.stream(parts(), len(images)))

    def stream(
        self, images: Iterator[tuple[np.ndarray, Size]], frames: int | None
    ) -> Iterator[sv.Detections]:
        """Yield each frame's boxes, in order. `images` has each frame and then its tiles, as uint8
        [H, W, 3] with the size to scale its boxes to. `frames` is their rough number, if known."""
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
            final = self.postprocess(joined, self) if self.postprocess else joined
            if self.threshold:
                final = final.select(np.asarray(final.confidence) >= self.threshold)
            yield final

    def generate(self, images: Iterator[np.ndarray], count: int | None) -> Iterator[Output]:
        """Pass about `count` images to the network's own `generate`, several batches at a time."""
        florence, dtype = self.net.florence, self.compute_dtype()
        autocast = torch.autocast(florence.device.type, dtype, enabled=dtype != florence.dtype)
        rows, overrides = self.fast_path(count)
        for first in images:
            batch_size, batches = self.call_size(rows)
            its_images = chain([first], islice(images, batch_size * batches - 1))
            with self.lock, autocast, overriding(overrides if self.fast.on else []):
                outputs = self.net.generate(in_batches(its_images, batch_size, florence.device))
            yield from outputs

    def fast_path(self, count: int | None) -> tuple[int, list[Override]]:
        """How many of `count` images to decode together, and the fast methods to use."""
        rows = self.most_rows()
        if count:
            rows = min(rows, count)
        overrides = cpu.linear_layers(self.net.florence)
        if self.beams == 1:  # the token loop is greedy
            generate = FastGenerate(self.fast, rows, self.compute_dtype(), self.token_loop)
            overrides.append(self.fast.override("", "generate", generate))
        return rows, overrides

    def most_rows(self) -> int:
        sources = self.net.processor.num_image_tokens + len(self.net.vocabulary.prompt)
        tokens = sources + self.net.max_length
        return self.batch_size or rows_that_fit(self.net.florence, tokens, self.compute_dtype())

    def call_size(self, rows: int) -> tuple[int, int]:
        """The batch size and the number of batches for one call of `generate`. transformers decodes
        all of its input at once, so it gets one batch. The token loop refills finished rows, so
        once it has passed its check, it gets several images for each row."""
        if not self.fast.on:
            return self.batch_size or ENCODER_BATCH, 1
        images = min(rows, ENCODER_BATCH)
        batch_size = self.encoder_batch(rows)
        if "generate" in self.fast.checked:
            images = rows * (8 if self.net.florence.device.type == "cuda" else 2)
        return batch_size, images // batch_size

    def encoder_batch(self, rows: int) -> int:
        if self.net.florence.device.type == "cpu":
            rows = min(rows, cpu.images_at_once(self.image_size))
        return min(rows, ENCODER_BATCH)

    def compute_dtype(self) -> torch.dtype:
        florence = self.net.florence
        if self.dtype is None and torch.is_autocast_enabled(florence.device.type):
            return torch.get_autocast_dtype(florence.device.type)
        return self.dtype or florence.dtype


def is_one_frame(images: Any) -> bool:
    return isinstance(images, np.ndarray) and images.ndim <= 3


def upright(image: Picture) -> Image.Image:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,)):
            expected = "an array must be uint8, as BGR [H, W, 3] or grey [H, W]"
            raise ValueError(f"{expected}; got {image.dtype} {list(image.shape)}")
        return Image.fromarray(image[..., ::-1] if image.ndim == 3 else image)
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image)
    if image is None:
        raise ValueError("an image is None, which cv2.imread returns for a file it cannot read")
    with Image.open(image) as opened:
        return ImageOps.exif_transpose(opened)


def set_decoding(net: Any, beams: int | None, pool_bins: bool | None) -> None:
    """None keeps a setting. Pooling allows only one token a step, so beam search turns it off."""
    if beams is not None:
        if beams < 1 or (beams > 1 and pool_bins):
            raise ValueError("beams must be at least 1, and more than 1 only without pool_bins")
        net.florence.generation_config.num_beams = beams
        net.pool_bins = net.pool_bins and beams == 1
    if pool_bins is not None:
        net.pool_bins = pool_bins


def threshold_of(florence: Any, threshold: float | str) -> float:
    if threshold != "best":
        if isinstance(threshold, str) or not 0 <= threshold <= 1:
            raise ValueError(f'threshold is {threshold!r}, and must be from 0 to 1, or "best"')
        return threshold
    best = recorded_settings(florence)["best_threshold"]
    if best is None:
        raise OSError(
            f"{florence.name_or_path}: it records no best threshold; give a number, such as the "
            "one that evaluate.py prints for the validation split"
        )
    return best


def default_nms(found: sv.Detections, detector: Detector) -> sv.Detections:
    return nms(found, detector.nms_iou, by_confidence=detector.tiles > 1)


def in_batches(images: Iterator[np.ndarray], size: int, device: torch.device) -> Iterator[Tensor]:
    on_gpu = device.type == "cuda"
    for first in images:
        pixels = stack([first, *islice(images, size - 1)], pin_memory=on_gpu)
        yield pixels.to(device, non_blocking=on_gpu)


def refuse_fork(florence: Any) -> None:
    if recorded_settings(florence)["fork"]:
        raise OSError(
            f"{florence.name_or_path}: it was trained with an edited model.py, so plain Florence-2 "
            "would give other boxes. Load it with that code, by evaluate.load_detector(PATH)"
        )
