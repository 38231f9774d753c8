"""One frame's true boxes beside each model's, zoomed in where the frame is crowded."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import supervision as sv
from PIL import Image, ImageDraw, ImageEnhance

from readers.frames import box_areas
from readers.images import decode_frame, inspect
from reporting import pictures
from reporting.errors import Matches

# In the order of drawing, so that nothing hides a correct box.
COLOURS = {"true box": "white", "not found": "yellow", "wrong": "tomato", "correct": "lime"}
WIDTH = 400  # of a panel
CROWDED = 15  # objects, above which a frame is zoomed in on


def busiest_window(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the square, about eight objects wide, that holds the most of these xywh boxes."""
    side = np.clip(8 * np.median(boxes[:, 2:]), 0.05 * size.min(), size.min())
    lefts, tops = np.linspace(0, size - side, 30).T
    corners = np.array(list(product(lefts, tops)))[:, None]  # [900, 1, 2]
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    inside = (centres >= corners) & (centres <= corners + side)
    corner = corners[inside.all(2).sum(1).argmax(), 0]
    return np.concatenate([corner, corner + side])


def panel(
    crop: Image.Image, window: np.ndarray, groups: Mapping[str, np.ndarray], classes: Sequence[str]
) -> Image.Image:
    """Draw boxes on `crop`, which shows the frame's `window`. `groups` is keyed like COLOURS."""
    zoom = WIDTH / (window[2:] - window[:2]).max()
    size = np.ceil(zoom * (window[2:] - window[:2])).astype(int)
    picture = crop.resize(tuple(size))
    picture = ImageEnhance.Color(picture).enhance(0.35)  # so that the boxes stand out
    shown = []
    for meaning in filter(groups.__contains__, COLOURS):
        for box in groups[meaning][::-1]:
            points = sv.xywh_to_xyxy(box["bbox"][None]).reshape(2, 2)
            near, far = zoom * (np.sort(points, axis=0) - window[:2])
            if (far > 0).all() and (near < size).all():
                shown.append(([*near, *far], classes[box["label"]], COLOURS[meaning]))
    for corners, _, colour in shown:
        ImageDraw.Draw(picture).rectangle(corners, outline=colour, width=2)

    taken = [corners for corners, _, _ in shown]
    for number, (corners, name, colour) in enumerate(shown):  # a name must hide no other box
        area = pictures.label_area(picture, name, corners, size=11)
        others = np.array(taken)
        overlaps = np.minimum(others[:, 2:], area[2:]) - np.maximum(others[:, :2], area[:2])
        covered = overlaps.clip(0).prod(1) / box_areas(others).clip(1)
        covered[number] = 0
        if covered.max() < 0.15:
            pictures.write_label(picture, name, corners, colour, size=11)
            taken.append(area)
    return picture


def panels(models: Mapping[str, Matches], number: int, threshold: float) -> list[Image.Image]:
    """Return one frame with its true boxes, and then with each model's detections."""
    first = next(iter(models.values()))
    frame = first.frames[number]
    if not frame.digest:  # it came with a predictions file
        inspect(frame)
    true = first.true[first.true["frame"] == number]
    title = frame.name[-30:]
    window = np.array([0, 0, *frame.size])
    if len(true) > CROWDED:
        window = busiest_window(true["bbox"], np.array(frame.size))
        title += ", zoomed in"
    image = decode_frame(frame)
    crop = image.crop(tuple(window * np.tile(np.divide(image.size, frame.size), 2)))

    row = [pictures.titled(panel(crop, window, {"true box": true}, first.classes), title)]
    for name, matches in models.items():
        true, detected = matches.true, matches.detected
        detected = detected[(detected["frame"] == number) & (detected["score"] >= threshold)]
        groups = {
            "not found": true[(true["frame"] == number) & (true["found_at"] < threshold)],
            "wrong": detected[~detected["correct"]],
            "correct": detected[detected["correct"]],
        }
        row.append(pictures.titled(panel(crop, window, groups, first.classes), name))
    return row


def save(rows: Sequence[Sequence[Image.Image]], path: Path) -> None:
    picture = pictures.with_key(pictures.grid(rows), COLOURS)
    pictures.save(picture, path)
    pictures.save(picture, path.with_suffix(".pdf"))
