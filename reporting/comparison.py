"""Frames with their true boxes beside each model's, zoomed in where a frame is crowded."""

from collections.abc import Mapping, Sequence
from itertools import product, repeat
from pathlib import Path

import numpy as np
import supervision as sv

from readers.images import decode_frame, inspect, save_image
from reporting import pictures
from reporting.errors import Matches

COLOURS = {"true box": "cyan", "not found": "yellow", "wrong": "tomato", "correct": "lime"}


def busiest_window(boxes: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the square, about eight objects wide, that holds the most of these xywh boxes."""
    side = np.clip(8 * np.median(boxes[:, 2:]), 0.05 * size.min(), size.min())
    lefts, tops = np.linspace(0, size - side, 30).T
    corners = np.array(list(product(lefts, tops)))[:, None]  # [900, 1, 2]
    centres = boxes[:, :2] + boxes[:, 2:] / 2
    inside = (centres >= corners) & (centres <= corners + side)
    corner = corners[inside.all(2).sum(1).argmax(), 0]
    return np.concatenate([corner, corner + side])


def by_meaning(matches: Matches, number: int, least: float) -> dict[str, np.ndarray]:
    """One frame's boxes, keyed like COLOURS. The correct ones come last, so nothing hides them."""
    true = matches.true[matches.true["frame"] == number]
    kept = matches.detected[matches.detected["frame"] == number]
    kept = kept[kept["score"] >= least]
    return {
        "not found": true[true["found_at"] < least],
        "wrong": kept[~kept["correct"]],
        "correct": kept[kept["correct"]],
    }


def save(models: Mapping[str, Matches], numbers: Sequence[int], least: float, path: Path) -> None:
    """Draw a row for each of these frames, with the detections that score at least `least`."""
    first = next(iter(models.values()))
    rows = []
    for number in numbers:
        frame, true = first.frames[number], first.true[first.true["frame"] == number]
        if not frame.digest:  # it came with a predictions file
            inspect(frame)
        image = decode_frame(frame)
        panels = {name: by_meaning(each, number, least) for name, each in models.items()}
        title, window = frame.name[-30:], None
        if len(true) > pictures.MOST_NAMES:  # zoom in on one model's errors, but favour no model
            unfound, wrong, _ = next(iter(panels.values())).values()
            errors = np.concatenate([unfound["bbox"], wrong["bbox"]])
            focus = errors if len(errors) and len(models) == 1 else true["bbox"]
            title, window = f"{title}, zoomed in", busiest_window(focus, np.array(frame.size))
        row = []
        for name, groups in ({title: {"true box": true}} | panels).items():
            boxes: list[pictures.Box] = []
            for meaning, group in groups.items():
                names = [first.classes[label] for label in group["label"]]
                boxes += zip(sv.xywh_to_xyxy(group["bbox"]), names, repeat(COLOURS[meaning]))
            row.append(pictures.panel(frame, image, boxes, name, window))
        rows.append(row)
    picture = pictures.grid(rows, COLOURS)
    for suffix in (".png", ".pdf"):
        save_image(picture, path.with_suffix(suffix))
