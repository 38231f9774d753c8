"""Frames -> their tiles, as frames of their own, for --tiles."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from decode.tiles import Window, windows
from readers.frames import Frame, box_areas

VISIBLE = 0.3  # a crop keeps a box if this fraction of the box, or of the crop, is their overlap


def with_tiles(frames: Sequence[Frame], n: int) -> list[Frame]:
    """Each frame, followed by its n x n tiles. With n = 1, the frames alone."""
    result = []
    for frame in frames:
        result.append(frame)
        for number, window in enumerate(windows(n)[1:]):
            tile = cut_tile(frame, window)
            tile.pair_key = f"{frame.pair_key} #{number}"  # it pairs with the partner's same tile
            result.append(tile)
    return result


def cut_tile(frame: Frame, window: Window) -> Frame:
    edges = np.multiply(window, frame.size * 2)
    boxes, shown = clip_to(frame.boxes, edges)
    x1, y1, x2, y2 = edges.tolist()
    boxes -= [x1, y1, x1, y1]
    tile = replace(frame, size=(x2 - x1, y2 - y1), boxes=boxes, areas=box_areas(boxes), crop=window)
    tile.keep(shown)
    return tile


def clip_to(boxes: np.ndarray, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[n, 4] -> their parts inside the window, and which of them are visible enough to keep."""
    clipped = boxes.reshape(-1, 2, 2).clip(window[:2], window[2:]).reshape(-1, 4)
    smaller = np.minimum(box_areas(boxes), box_areas(window[None]))  # a close-up is no background
    return clipped, box_areas(clipped) >= VISIBLE * smaller
