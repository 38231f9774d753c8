"""Frames with their boxes drawn on, and sheets of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import supervision as sv
from PIL import Image, ImageDraw

from readers.frames import Dataset, Frame
from readers.images import decode_frame
from reporting.fonts import drawable, load_font

PANEL = 360  # pixels across
COLUMNS = 4  # panels across a sheet
MOST_NAMES = 15  # in a panel; more would hide the picture

Box = tuple[np.ndarray, str, Any]  # its corners, its name and its colour


def boxes_of(found: sv.Detections, names: Sequence[str]) -> list[Box]:
    """Each class has its own colour."""
    colours = [sv.ColorPalette.DEFAULT.by_idx(i).as_rgb() for i in np.asarray(found.class_id)]
    return list(zip(found.xyxy, names, colours, strict=True))


def write(image: Image.Image, text: str, corner: Any, size: int, fill: Any) -> None:
    """Write on a coloured patch whose lower left is at `corner`."""
    patch = patch_at(image, corner, patch_width(text, size), size)
    text, file = drawable(text)
    pen = ImageDraw.Draw(image)
    pen.rectangle(patch, fill)
    pen.text((patch[0] + 1, patch[1]), text, "black", load_font(file, size))


def patch_width(text: str, size: int) -> float:
    text, file = drawable(text)
    return load_font(file, size).getlength(text) + 2


def patch_at(image: Image.Image, corner: Any, width: float, size: int) -> list[float]:
    """The corners of a text's patch, which is moved inside the image if need be."""
    height = size + 3
    x = max(0, min(corner[0], image.width - width))
    y = max(0, min(corner[1], image.height) - height)
    return [x, y, x + width, y + height]


def overlap(a: list[float], b: list[float]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def annotate(image: Image.Image, boxes: Sequence[Box], most_names: float = math.inf) -> Image.Image:
    """Draw onto the image itself, since supervision's annotators would hold several copies of a
    large photo. A name goes at its box's top or bottom, where it hides no name or small box."""
    scale = max(1, max(image.size) / 1000)
    size = round(11 * scale)  # of the font
    taken = []
    for corners, _, colour in boxes:
        ImageDraw.Draw(image).rectangle(corners.tolist(), outline=colour, width=round(2 * scale))
        if corners[3] - corners[1] < 3 * size:
            taken.append(corners.tolist())

    written = 0
    for corners, name, colour in boxes:
        if written == most_names:
            break
        left, top, right, bottom = corners.tolist()
        width = patch_width(name, size)
        lefts = left, right - width  # in line with the box's left edge, or its right one
        bottoms = top, bottom + size + 5, top + size + 4, bottom  # outside first, then inside
        for corner in product(lefts, bottoms):
            patch = patch_at(image, corner, width, size)
            if not any(overlap(patch, other) for other in taken):
                write(image, name, corner, size, colour)
                taken.append(patch)
                written += 1
                break
    return image


def panel(
    frame: Frame, image: Image.Image, boxes: Sequence[Box], title: str, window: Any = None
) -> Image.Image:
    """A frame's image, or the part of it inside `window`, with its boxes and a title."""
    near, far = np.reshape([0, 0, *frame.size] if window is None else window, (2, 2))
    zoom = PANEL / (far - near).max()
    size = np.ceil(zoom * (far - near)).astype(int)
    image = image.crop(tuple(np.ravel([near, far] * np.divide(image.size, frame.size))))
    shown = []
    for corners, name, colour in boxes:
        points = zoom * (np.sort(corners.reshape(2, 2), axis=0) - near)
        if (points[1] > 0).all() and (points[0] < size).all():
            shown.append((points.ravel(), name, colour))

    page = Image.new("RGB", tuple(size + [0, 22]), "white")
    page.paste(annotate(image.resize(tuple(size)), shown, MOST_NAMES), (0, 22))
    write(page, title, (0, 19), 13, "white")
    return page


def grid(rows: Sequence[Sequence[Image.Image]], key: Mapping[str, Any]) -> Image.Image:
    """Panels in rows, and below them a key to the colours."""
    width, height = np.max([picture.size for row in rows for picture in row], axis=0) + 6
    across = max(width * max(map(len, rows)), PANEL)
    keys_in_a_row, bottom = across // 160, height * len(rows)
    page = Image.new("RGB", (across, bottom + 24 * math.ceil(len(key) / keys_in_a_row)), "white")
    for row, pictures in enumerate(rows):
        for column, picture in enumerate(pictures):
            page.paste(picture, (column * width + 3, row * height))
    for number, (meaning, colour) in enumerate(key.items()):
        row, column = divmod(number, keys_in_a_row)
        write(page, meaning[:18], (160 * column + 3, bottom + 24 * row + 20), 13, colour)
    return page


def true_boxes(frame: Frame) -> sv.Detections:
    return sv.Detections(frame.boxes, class_id=frame.labels)


def sheet(frames: Sequence[Frame], boxes_in: Callable[..., Any], dataset: Dataset) -> Image.Image:
    """Draw a row for each view, with the ground on top and the frames of a pair in one column."""
    rows: dict[str, list[Image.Image]] = {}
    key: dict[str, Any] = {}
    for frame in sorted(frames, key=lambda frame: frame.pair_key):
        found = boxes_in(frame)
        boxes = boxes_of(found, [dataset.classes[label] for label in found.class_id])
        key |= {name: colour for _, name, colour in boxes}
        view = "" if frame.view == "main" else f"{frame.view}:"
        title = f"{dataset.label} {view} {frame.path.name[-28:]}"
        rows.setdefault(frame.view, []).append(panel(frame, decode_frame(frame), boxes, title))
    return grid([rows[view] for view in sorted(rows, reverse=True)], dict(sorted(key.items())))
