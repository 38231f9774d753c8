"""Beyond the paper: look at a frame whole and as n x n overlapping tiles, so that small objects
get more pixels, finer bins and more room in the decoder."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import supervision as sv
from PIL import Image

from .pixels import to_pixels, to_rgb

Window = tuple[float, float, float, float]  # x1 y1 x2 y2, as fractions of the frame

WHOLE = (0.0, 0.0, 1.0, 1.0)
MAX_TILES = 16  # a side
OVERLAP = 0.25  # of a tile's side; an object smaller than this is whole in some tile
EDGE = 0.02  # of a tile's side; a box that ends this near an inner edge may be truncated


def windows(n: int) -> list[Window]:
    """The whole frame and then its tiles, row by row. n = 1 is the whole frame alone."""
    result = [WHOLE]
    if n == 1:
        return result
    side = 1 / (n - (n - 1) * OVERLAP)
    starts = np.linspace(0, 1 - side, n).tolist()
    for top in starts:
        for left in starts:
            result.append((left, top, min(left + side, 1.0), min(top + side, 1.0)))
    return result


def crop(image: Image.Image, window: Window) -> Image.Image:
    if window == WHOLE:
        return image
    return image.crop(tuple(np.multiply(window, image.size * 2)))


def resized(image: Image.Image, n: int, side: int) -> list[tuple[np.ndarray, tuple[float, float]]]:
    """Each window's pixels for the model, and its size in the image."""
    image = to_rgb(image)  # so that a 16-bit image's tiles share one stretch
    parts = []
    for x1, y1, x2, y2 in windows(n):
        pixels = to_pixels(crop(image, (x1, y1, x2, y2)), side)
        parts.append((pixels, ((x2 - x1) * image.width, (y2 - y1) * image.height)))
    return parts


def inside_tile(
    boxes: np.ndarray, tile: np.ndarray, size: tuple[float, float], margin: float
) -> np.ndarray:
    """Which boxes lie in the tile, at least `margin` of its side from each of its inner edges."""
    inset = np.tile(tile[2:] - tile[:2], 2) * margin * [1, 1, -1, -1]
    is_frames_edge = np.isclose(tile, [0, 0, *size])
    limits = np.where(is_frames_edge, [-np.inf, -np.inf, np.inf, np.inf], tile + inset)
    inside = (boxes[:, :2] >= limits[:2]) & (boxes[:, 2:] <= limits[2:])
    return np.asarray(inside.all(1))


def join(parts: Sequence[sv.Detections], size: tuple[float, float], n: int) -> sv.Detections:
    """The detections on each of a frame's windows -> the frame's own, before NMS.

    A tile contributes the boxes that lie wholly inside it. The whole frame contributes those that
    lie safely inside no tile.
    """
    whole = replace(parts[0], metadata={})
    in_some_tile = np.zeros(len(whole), dtype=bool)
    kept: list[Any] = []
    for found, window in zip(parts[1:], windows(n)[1:], strict=True):
        tile = np.multiply(window, size * 2)
        moved = replace(found, xyxy=found.xyxy + np.tile(tile[:2], 2), metadata={})
        kept.append(moved[inside_tile(moved.xyxy, tile, size, EDGE)])
        in_some_tile |= inside_tile(whole.xyxy, tile, size, 2 * EDGE)
    kept.insert(0, whole[~in_some_tile])

    joined = sv.Detections.merge(kept)
    if parts[0].metadata.get("own_names") and len(joined):  # each part had a class list of its own
        joined.class_id = np.unique(np.asarray(joined["class_name"]), return_inverse=True)[1]
    joined.metadata = {"cut_off": any(part.metadata.get("cut_off") for part in parts)}
    return joined
