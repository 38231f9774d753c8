"""The description of a data set that `python data.py` prints."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import supervision as sv
from scipy.spatial import KDTree

from decode.vocabulary import BINS, from_bins
from model import to_bins
from readers.frames import Dataset, Frame, box_areas, by_view
from reporting.bootstrap import weighted_maps
from reporting.experiments import split_and_view
from runtime.cli import table, two_decimals

BOXES_THAT_FIT = 250  # about, in 1,024 positions; train.py counts exactly, with the tokenizer
GEOMETRY = ["objects", "box_area", "coverage", "spread", "nearest"]
SAMPLE = 500  # images, on which the mAP ceiling and the geometry are measured
GRID = 500  # cells a side, on which coverage is measured
COUNTS = ["images", "boxes", "pairs", "no_partner", "no_boxes", "most_boxes", "too_many_boxes"]
COUNTS_KEY = f"""`too many boxes` counts the images with more than {BOXES_THAT_FIT}.
`box side` is in pixels, at the 10th, 50th and 90th percentile.
`mAP ceiling` is a perfect model's mAP, given that coordinates come in {BINS:,} bins."""
GEOMETRY_KEY = """These are means over images, with areas and distances in percent of the image.
`coverage` is the area under any box, `spread` is the deviation of the boxes' centres, and
`nearest` is the distance from a centre to the closest other one."""


def best_possible_map(frames: Sequence[Frame], classes: int) -> float | None:
    """Score a perfect model, whose only error is that its coordinates come in bins."""
    frames = frames[:: math.ceil(len(frames) / SAMPLE)]
    perfect = []
    for frame in frames:
        boxes = from_bins(to_bins(frame.boxes[frame.is_target], frame.size), frame.size)
        perfect.append(sv.Detections(boxes, class_id=frame.labels[frame.is_target]))
    (mean_ap,) = weighted_maps(frames, perfect, classes, np.ones((1, len(frames))))
    return None if np.isnan(mean_ap) else float(mean_ap)


def geometry(frames: Sequence[Frame]) -> dict[str, float | None]:
    """Measure what the paper's Figure 1 compares between the views, as means over images."""
    values: dict[str, list[float]] = {key: [] for key in GEOMETRY}
    for frame in frames[:: math.ceil(len(frames) / SAMPLE)]:
        boxes = frame.fractions()
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        covered = np.zeros((GRID, GRID), dtype=bool)
        for x1, y1, x2, y2 in (boxes * GRID).round().astype(int).tolist():
            covered[y1:y2, x1:x2] = True
        values["objects"].append(len(boxes))
        values["coverage"].append(100 * covered.mean())
        if len(boxes):
            values["box_area"].append(100 * box_areas(boxes).mean())
        if len(boxes) > 1:
            values["spread"].append(100 * np.sqrt(centres.var(0).sum()))
            values["nearest"].append(100 * KDTree(centres).query(centres, k=[2])[0].mean())
    return {key: float(np.mean(each)) if each else None for key, each in values.items()}


def summarize_view(frames: Sequence[Frame], classes: Sequence[str], pairs: int) -> dict[str, Any]:
    counts = np.array([len(frame.boxes) for frame in frames])
    boxes = np.concatenate([frame.boxes for frame in frames])
    labels = np.concatenate([frame.labels for frame in frames])
    sides = np.sqrt(box_areas(boxes))
    per_class = np.bincount(labels, minlength=len(classes)).tolist()
    return {
        "images": len(frames),
        "boxes": len(boxes),
        "pairs": pairs,
        "no_partner": len(frames) - pairs,
        "no_boxes": int((counts == 0).sum()),
        "most_boxes": int(counts.max()),
        "too_many_boxes": int((counts > BOXES_THAT_FIT).sum()),
        "box_side": np.percentile(sides, [10, 50, 90]).round(1).tolist() if len(sides) else None,
        "mAP_ceiling": best_possible_map(frames, len(classes)),
        "per_class": dict(zip(classes, per_class, strict=True)),
    }


def summarize(dataset: Dataset, pairs: dict[str, int]) -> dict[str, Any]:
    """`pairs` holds the number of pairs in each split."""
    splits: dict[str, Any] = {split: {} for split in dataset.splits}
    for split, frames in dataset.splits.items():
        for view, group in by_view(frames).items():
            its_pairs = 0 if view == "main" else pairs[split]
            splits[split][view] = summarize_view(group, dataset.classes, its_pairs)
    return {
        "images": len(dataset.frames()),
        "boxes": sum(len(frame.boxes) for frame in dataset.frames()),
        "pairs": sum(pairs.values()),
        "classes": dataset.classes,
        "splits": splits,
        "notes": dataset.notes,
        "geometry": {view: geometry(frames) for view, frames in by_view(dataset.frames()).items()},
    }


def as_text(summary: dict[str, Any]) -> str:
    one_view = len(summary["geometry"]) == 1
    keys = [key for key in COUNTS if not (one_view and key in ("pairs", "no_partner"))]
    rows = [["", *(key.replace("_", " ") for key in keys), "box side", "mAP ceiling"]]
    per_class: Counter[str] = Counter()
    for split, views in summary["splits"].items():
        for view, row in views.items():
            counts = [f"{row[key]:,}" for key in keys]
            sides = "/".join(f"{side:.0f}" for side in row["box_side"] or [])
            ceiling = two_decimals(row["mAP_ceiling"])
            rows.append([split_and_view(split, view), *counts, sides, ceiling])
            per_class.update(row["per_class"])
    shapes = [["", *(key.replace("_", " ") for key in GEOMETRY)]]
    for view, figures in summary["geometry"].items():
        shapes.append(["all" if view == "main" else view, *map(two_decimals, figures.values())])

    totals = f"{summary['images']:,} images, {summary['boxes']:,} boxes"
    if not one_view:
        totals += f", {summary['pairs']:,} pairs"
    classes = ", ".join(f"{name} ({per_class[name]:,})" for name in summary["classes"])
    parts = [f"{totals}\nclasses: {classes}", table(rows), COUNTS_KEY, table(shapes), GEOMETRY_KEY]
    return "\n".join(["\n\n".join(parts), *(f"note: {note}" for note in summary["notes"])])
