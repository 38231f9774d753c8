"""Images -> `sv.Detections`: the encoder, the token loop, and the parse of each output.

Shapes: B images, N image tokens, S encoder tokens, d features.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv
import torch
from PIL import Image, ImageOps
from torch import Tensor

from . import tiles
from .loading import load_florence
from .nms import NMS_IOU, nms
from .pixels import normalize, stack
from .token_loop import TokenLoop
from .vocabulary import Output, Vocabulary

ENCODER_BATCH = 16  # images; more would add memory, and no speed
BYTES_ON_A_CPU = 2 * 10**9  # for the rows' keys and values
MOST_ROWS = 128  # by then a step is bound by reading its cache, and more rows gain little

Size = tuple[float, float]  # width and height


def recorded_settings(florence: Any) -> dict[str, Any]:
    """What train.py wrote into a checkpoint's config.json; nothing, for any other model."""
    return getattr(florence.config, "crossvl", {})


def plain_encode(florence: Any, images: Tensor, prompt: Tensor) -> tuple[Tensor, Tensor]:
    """transformers' own encoder: the image's tokens [B, N, d] and its output [B, S, d]."""
    visual = florence.get_image_features(images).pooler_output
    words = florence.get_input_embeddings()(prompt).expand(len(images), -1, -1)
    encoder = florence.model.language_model.encoder
    return visual, encoder(inputs_embeds=torch.cat([visual, words], 1))[0]


class Detector:
    """Detects `classes`: by default those that the checkpoint lists, or with none any name.
    It runs on the model's device, in `dtype` or else as the caller's autocast has it, and expects
    eval mode."""

    token_loop: Callable[..., TokenLoop] = TokenLoop  # a subclass may bring rules of its own

    def __init__(
        self,
        florence: Any,
        processor: Any,
        classes: Sequence[str] | None = None,
        encode: Callable[[Any, Tensor, Tensor], tuple[Tensor, Tensor]] = plain_encode,
        dtype: torch.dtype | None = None,
    ) -> None:
        trained = recorded_settings(florence)
        positions = florence.config.text_config.max_position_embeddings
        self.florence = florence
        self.device = florence.device
        self.encode = encode
        self.dtype = dtype
        self.vocabulary = Vocabulary(processor.tokenizer, classes or trained.get("classes"))
        self.image_size: int = processor.image_processor.size["height"]
        self.sources: int = processor.num_image_tokens + len(self.vocabulary.prompt)  # S
        self.max_length: int = trained.get("max_length", positions)
        self.tiles: int = trained.get("tiles", 1)
        self.pool_bins: bool = trained.get("pool_bins", False)
        self.nms_iou: float | None = None  # from_pretrained sets it
        self.prompt = torch.tensor(self.vocabulary.prompt, device=self.device)
        ids, table = self.vocabulary.grammar()
        self.ids = ids.to(self.device)
        self.table = table.to(self.device)

    @classmethod
    def from_pretrained(cls, name: str | Path, device: str | None = None) -> "Detector":
        """A run's folder, a checkpoint or a hub name. It gives detect.py's final boxes, on the GPU
        if there is one."""
        florence, processor = load_florence(str(name))
        florence.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        dtype = torch.float16 if florence.device.type == "cuda" else None
        detector = cls(florence, processor, dtype=dtype)
        detector.nms_iou = recorded_settings(florence).get("nms", NMS_IOU)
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

        rows = min(len(images) * len(tiles.windows(self.tiles)), self.rows_that_fit())
        detections = list(self.stream(parts(), max(1, rows)))
        if self.nms_iou is None:
            return detections
        return [nms(found, self.nms_iou, by_confidence=self.tiles > 1) for found in detections]

    def stream(
        self, images: Iterator[tuple[np.ndarray, Size]], rows: int, compile: bool = False
    ) -> Iterator[sv.Detections]:
        """Any number of uint8 [H, W, 3], each with the size to scale its boxes to and followed by
        its tiles -> each one's boxes, in order. `rows` are decoded at a time."""
        sizes: deque[Size] = deque()

        def memories() -> Iterator[Tensor]:
            while True:
                batch = list(islice(images, min(rows, ENCODER_BATCH)))
                if not batch:
                    return
                sizes.extend(size for _, size in batch)
                pixels = stack([pixels for pixels, _ in batch], self.device.type == "cuda")
                yield from self.read(pixels)

        outputs = self.generate(memories(), rows, compile)
        for output in outputs:
            size = sizes[0]
            parts = [output, *islice(outputs, len(tiles.windows(self.tiles)) - 1)]
            found = [self.vocabulary.parse(part, sizes.popleft()) for part in parts]
            yield tiles.join(found, size, self.tiles) if self.tiles > 1 else found[0]

    @torch.no_grad()
    def read(self, pixels: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] -> the encoder's output [B, S, d]."""
        images = normalize(pixels.to(self.device, non_blocking=True)).to(self.florence.dtype)
        dtype = self.compute_dtype()
        with torch.autocast(self.device.type, dtype, enabled=dtype != self.florence.dtype):
            return self.encode(self.florence, images, self.prompt)[1]

    def generate(
        self, memories: Iterable[Tensor], rows: int, compile: bool = False
    ) -> Iterator[Output]:
        """Each image's encoder output [S, d] -> its greedy output, in order."""
        memories = iter(memories)
        first = next(memories, None)
        if first is None:
            return
        shape = rows, len(first), self.max_length
        loop = self.token_loop(self.florence, (self.ids, self.table), shape, self.compute_dtype())
        loop.pool_bins = self.pool_bins
        early = {}  # outputs that finished before an earlier image's
        next_number = 0
        for number, output in loop.outputs(chain([first], memories), compile):
            early[number] = output
            while next_number in early:
                yield early.pop(next_number)
                next_number += 1

    def compute_dtype(self) -> torch.dtype:
        if self.dtype is None and torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return self.dtype or self.florence.dtype

    def rows_that_fit(self) -> int:
        """As many as have room for their keys and values: on a GPU, a quarter of its memory."""
        room = BYTES_ON_A_CPU
        if self.device.type == "cuda":
            room = torch.cuda.get_device_properties(self.device).total_memory // 4
        text = self.florence.config.text_config
        values = 2 * text.decoder_layers * text.d_model * (self.sources + self.max_length)
        return max(1, min(MOST_ROWS, room // (values * self.compute_dtype().itemsize)))
