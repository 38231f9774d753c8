"""Beyond the paper: mosaics, flips and zooms.

They are drawn on the CPU, which moves the boxes to match. A mosaic is copied together from cached
pixels, and the rest is done on the device. Shapes: B images, n boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from decode.tiles import WHOLE
from readers.frames import Frame, by_view
from readers.images import FrameCache
from readers.tiling import clip_to

GREY = 114  # of what a zoom leaves empty


class Piece(NamedTuple):
    """A mosaic's quarter. Both windows are x1 y1 x2 y2, in cached pixels."""

    frame: Frame
    source: np.ndarray
    target: np.ndarray


@dataclass
class Variant:
    """An image as one step sees it."""

    boxes: np.ndarray  # [n, 4], as fractions of the image
    labels: np.ndarray
    change: np.ndarray  # the x and y scale, and the x and y shift
    pieces: list[Piece]  # none, unless it is a mosaic


class Augmentation:
    def __init__(
        self,
        frames: Sequence[Frame],
        cache: FrameCache,
        mosaic: float = 0.0,
        flip: float = 0.0,
        zoom: float = 0.0,
        max_length: int = 1024,
    ) -> None:
        self.frames_of = by_view(frames)
        self.cache = cache
        self.mosaic = mosaic
        self.flip = flip
        self.zoom = zoom
        self.most_boxes = max_length // 5  # four tokens each, and room for the names

    def draw(self, seed: Sequence[int], frames: Sequence[Frame]) -> list[Variant]:
        rng = np.random.default_rng([*seed, 2])  # apart from the curriculum's draws
        variants = []
        for frame, change in zip(frames, self.draw_changes(rng, len(frames)), strict=True):
            pieces, boxes, labels = self.draw_content(rng, frame)
            boxes, shown = move_boxes(boxes, change)
            variants.append(Variant(boxes[shown], labels[shown], change, pieces))
        return variants

    def draw_content(
        self, rng: np.random.Generator, frame: Frame
    ) -> tuple[list[Piece], np.ndarray, np.ndarray]:
        """A mosaic's pieces, or none for the frame as it is; and the boxes and labels."""
        if rng.random() < self.mosaic:
            pieces = self.draw_pieces(rng, frame)
            boxes, labels = mosaic_boxes(pieces, self.cache.size)
            if len(boxes) <= self.most_boxes:  # any more would be taught as background
                return pieces, boxes, labels
        return [], frame.fractions(), frame.labels[frame.is_target]

    def draw_changes(self, rng: np.random.Generator, count: int) -> np.ndarray:
        larger = (1 + self.zoom) ** rng.uniform(-1, 1, (count, 1))
        scales = larger * (1 + self.zoom / 3) ** rng.uniform(-0.5, 0.5, (count, 2))
        shifts = (abs(scales - 1) / 2 + self.zoom / 4) * rng.uniform(-1, 1, (count, 2))
        scales[rng.random(count) < self.flip, 0] *= -1
        return np.hstack([scales, shifts])

    def draw_pieces(self, rng: np.random.Generator, frame: Frame) -> list[Piece]:
        """From this frame and three others of its view, each cut out near one of its objects."""
        side = self.cache.size
        x, y = (side * rng.uniform(0.3, 0.7, 2)).astype(int)
        quarters = np.array([[0, 0, x, y], [x, 0, side, y], [0, y, x, side], [x, y, side, side]])
        others = self.frames_of[frame.view]
        pieces = []
        for target in rng.permutation(quarters):
            boxes = frame.fractions()
            centre = rng.choice(boxes).reshape(2, 2).mean(0) if len(boxes) else rng.random(2)
            size = target[2:] - target[:2]
            corner = side * centre - size * rng.uniform(0.25, 0.75, 2)
            corner = corner.clip(0, side - size).astype(int)
            pieces.append(Piece(frame, np.concatenate([corner, corner + size]), target))
            frame = others[rng.integers(len(others))]
        return pieces

    def apply(self, variants: Sequence[Variant], pixels: Tensor) -> Tensor:
        """Copy the mosaics into uint8 [B, H, W, 3]. Returns what is left to do, as [B, 4]."""
        for variant, image in zip(variants, pixels.numpy(), strict=True):
            for number, (frame, source, target) in enumerate(variant.pieces):
                whole = image if number == 0 else self.cache.load(frame)  # its own comes first
                crop(image, target)[:] = crop(whole, source)
        return torch.from_numpy(np.stack([variant.change for variant in variants])).float()


def crop(pixels: np.ndarray, window: np.ndarray) -> np.ndarray:
    x1, y1, x2, y2 = window
    return pixels[y1:y2, x1:x2]


def mosaic_boxes(pieces: Sequence[Piece], side: int) -> tuple[np.ndarray, np.ndarray]:
    """With their labels."""
    all_boxes, all_labels = [], []
    for frame, source, target in pieces:
        boxes, shown = clip_to(frame.fractions() + (target - source) / side, target / side)
        all_boxes.append(boxes[shown])
        all_labels.append(frame.labels[frame.is_target][shown])
    return np.concatenate(all_boxes), np.concatenate(all_labels)


def move_boxes(boxes: np.ndarray, change: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[n, 4] -> where they now lie, and which of them still show."""
    corners = (boxes.reshape(-1, 2, 2) - 0.5) * change[:2] + 0.5 + change[2:]
    return clip_to(np.sort(corners, axis=1).reshape(-1, 4), np.array(WHOLE))


def change_pixels(pixels: Tensor, changes: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float, from 0 to 255."""
    images = pixels.permute(0, 3, 1, 2).float()

    # Where each new pixel comes from, from -1 to 1. Under autocast, affine_grid would round.
    side = images.shape[-1]
    centres = (2 * torch.arange(side, device=images.device) + 1) / side - 1
    x, y = ((centres - 2 * changes[:, 2:, None]) / changes[:, :2, None]).unbind(1)  # [B, side]
    sources = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    images = F.grid_sample(images - GREY, sources, align_corners=False) + GREY
    return images.permute(0, 2, 3, 1).contiguous()
