"""Frames with their true boxes beside each model's, zoomed in where a frame is crowded."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import supervision as sv

from readers.images import inspect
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


def coloured(matches: Matches, number: int, groups: Mapping[str, np.ndarray]) -> list[pictures.Box]:
    """One frame's boxes among `groups`, which is keyed like COLOURS."""
    boxes = []
    for meaning, group in groups.items():
        group = group[group["frame"] == number]
        for corners, label in zip(sv.xywh_to_xyxy(group["bbox"]), group["label"], strict=True):
            boxes.append((corners, matches.classes[label], COLOURS[meaning]))
    return boxes


def save(models: Mapping[str, Matches], numbers: Sequence[int], least: float, path: Path) -> None:
    """Draw a row for each of these frames, with the detections that score at least `least`."""
    first = next(iter(models.values()))
    rows = []
    for number in numbers:
        frame, true = first.frames[number], first.true[first.true["frame"] == number]
        if not frame.digest:  # it came with a predictions file
            inspect(frame)
        title, window = frame.name[-30:], None
        if len(true) > pictures.MOST_NAMES:
            title += ", zoomed in"
            window = busiest_window(true["bbox"], np.array(frame.size))
        row = [pictures.panel(frame, coloured(first, number, {"true box": true}), title, window)]
        for name, matches in models.items():
            kept = matches.detected[matches.detected["score"] >= least]
            groups = {
                "not found": matches.true[matches.true["found_at"] < least],
                "wrong": kept[~kept["correct"]],
                "correct": kept[kept["correct"]],  # last, so that nothing hides them
            }
            row.append(pictures.panel(frame, coloured(matches, number, groups), name, window))
        rows.append(row)
    for suffix in (".png", ".pdf"):
        pictures.save(pictures.grid(rows, COLOURS), path.with_suffix(suffix))
