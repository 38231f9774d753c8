"""Frames with their boxes drawn on, and sheets of them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv
from PIL import Image, ImageDraw

from readers.frames import Frame
from readers.images import decode_frame
from reporting.fonts import drawable
from runtime.cli import Problem
from runtime.files import atomic_write

PANEL = 320  # pixels across
COLUMNS = 4  # panels across a sheet
MOST_LABELS = 15  # in a panel; more would hide the picture


def colour_of(label: int) -> tuple[int, int, int]:
    return sv.ColorPalette.DEFAULT.by_idx(label).as_rgb()


def annotate(image: Image.Image, found: sv.Detections, labels: Sequence[str] | None) -> Image.Image:
    """Draw boxes, coloured by class, and their labels onto the RGB image itself: supervision's
    annotators would hold several copies of a large photo."""
    scale = max(image.size) / 1000
    pen = ImageDraw.Draw(image)
    boxes = found.xyxy.round().tolist()
    colours = [colour_of(label) for label in np.asarray(found.class_id)]
    for box, colour in zip(boxes, colours, strict=True):
        pen.rectangle(box, outline=colour, width=max(2, round(2 * scale)))
    for label, box, colour in zip(labels or [], boxes, colours, strict=False):
        write_label(image, label, box, colour, size=max(11, round(12 * scale)))
    return image


def label_area(image: Image.Image, label: str, box: list[float], size: int) -> list[float]:
    """Place a label above its box, but inside the picture."""
    text, font = drawable(label, size)
    _, _, width, height = font.getbbox(text)
    x, y = max(0, min(box[0], image.width - width - 2)), max(0, box[1] - height - 2)
    return [x, y, x + width + 2, y + height + 2]


def write_label(image: Image.Image, label: str, box: list[float], colour: Any, size: int) -> None:
    pen = ImageDraw.Draw(image)
    area = label_area(image, label, box, size)
    text, font = drawable(label, size)
    pen.rectangle(area, fill=colour)
    pen.text((area[0] + 1, area[1]), text, "black", font)


def true_boxes(frame: Frame) -> sv.Detections:
    return sv.Detections(frame.boxes, class_id=frame.labels)


def panel(frame: Frame, found: sv.Detections, classes: Sequence[str], title: str) -> Image.Image:
    image = decode_frame(frame)
    height = max(1, round(PANEL * image.height / image.width))
    image = image.resize((PANEL, height), Image.Resampling.BICUBIC)
    scale = np.tile(np.divide(image.size, frame.size), 2)
    labels = np.asarray(found.class_id)
    names = [classes[label] for label in labels] if len(found) <= MOST_LABELS else None
    return titled(annotate(image, sv.Detections(found.xyxy * scale, class_id=labels), names), title)


def titled(picture: Image.Image, title: str) -> Image.Image:
    page = Image.new("RGB", (picture.width, picture.height + 22), "white")
    page.paste(picture, (0, 22))
    text, font = drawable(title, 14)
    ImageDraw.Draw(page).text((0, 3), text, "black", font)
    return page


def grid(rows: Sequence[Sequence[Image.Image]], gap: int = 6) -> Image.Image:
    width = gap + max(picture.width for row in rows for picture in row)
    heights = [gap + max(picture.height for picture in row) for row in rows]
    page = Image.new("RGB", (gap + width * max(map(len, rows)), gap + sum(heights)), "white")
    top = gap
    for row, height in zip(rows, heights, strict=True):
        for column, picture in enumerate(row):
            page.paste(picture, (gap + column * width, top))
        top += height
    return page


def with_key(picture: Image.Image, colours: Mapping[str, Any]) -> Image.Image:
    """Add a legend of the colours below the picture."""
    across = max(1, picture.width // 160)
    height = picture.height + 24 * math.ceil(len(colours) / across)
    page = Image.new("RGB", (picture.width, height), "white")
    page.paste(picture)
    pen = ImageDraw.Draw(page)
    for number, (meaning, colour) in enumerate(colours.items()):
        x, y = 6 + 160 * (number % across), picture.height + 24 * (number // across)
        pen.rectangle([x, y + 2, x + 14, y + 16], fill=colour, outline="black")
        text, font = drawable(meaning[:18], 14)
        pen.text((x + 20, y), text, "black", font)
    return page


def sheet(
    frames: Sequence[Frame],
    detections: Sequence[sv.Detections],
    classes: Sequence[str],
    label: str = "",
) -> Image.Image:
    """Draw a row for each view, with the ground on top and the frames of a pair in one column."""
    rows: dict[str, list[Image.Image]] = {}
    by_moment = sorted(zip(frames, detections, strict=True), key=lambda item: item[0].moment)
    for frame, found in by_moment:
        name = frame.path.name[-24:] if label else frame.path.name[-32:]
        title = f"{label} {name}" if frame.view == "main" else f"{label} {frame.view}: {name}"
        rows.setdefault(frame.view, []).append(panel(frame, found, classes, title.strip()))
    labels = np.unique(np.concatenate([np.asarray(found.class_id) for found in detections]))
    key = {classes[label]: colour_of(label) for label in labels.tolist()}
    return with_key(grid([rows[view] for view in sorted(rows, reverse=True)]), key)


def save(picture: Image.Image, path: Path, **options: Any) -> None:
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in Image.SAVE:
        raise Problem(f"{path}: a picture's name must end in .png, .jpg or the like")
    with atomic_write(path) as scratch:
        picture.save(scratch, image_format, quality=92, **options)
