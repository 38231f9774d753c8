"""Detections and ground truth -> COCO mAP, by pycocotools, which is only ever handed clean ids."""

import io
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

import numpy as np
import supervision as sv
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from cli import figure, table
from dataset import Frame

FIGURES = ("mAP", "mAP50", "mAP75", "mAP_S", "mAP_M", "mAP_L")
KINDS = ("paper", "scored")
MAX_DETECTIONS = 100  # COCO's standard limit, for each image and class

Row = dict[str, Any]  # a box, as pycocotools takes it


def nms(found: sv.Detections, threshold: float, by_confidence: bool = False) -> sv.Detections:
    """Class-wise NMS that keeps the boxes' order. Of two that overlap, the earlier or the more confident stays."""
    if len(found) < 2:
        return found
    order = np.argsort(-np.asarray(found.confidence), kind="stable") if by_confidence else np.arange(len(found))
    # supervision breaks ties differently on different CPUs, so it gets strictly falling scores.
    ranked = replace(found, confidence=1 - np.argsort(order) / len(found), data={"row": np.arange(len(found))})
    kept: Any = found[np.sort(ranked.with_nms(threshold).data["row"])]
    return kept


def to_xywh(boxes: np.ndarray) -> list[list[float]]:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()


def regroup(truth: list[Row], guesses: list[Row]) -> tuple[list[Row], int]:
    """Split crowded images into small ones, with the same mAP. Returns the guesses that count, and the new image count.

    COCOeval tries every guess against every true box of its image and class, in Python, but boxes that overlap by
    less than a half can never match. So each new image holds a few clusters of boxes that can.
    """
    cells: dict[tuple[int, int], tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))
    for row in truth:
        cells[row["image_id"], row["category_id"]][0].append(row)
    for rank, row in enumerate(sorted(guesses, key=lambda row: -row["score"])):  # ties keep the order given
        cells[row["image_id"], row["category_id"]][1].append(row | {"score": -rank})

    images: Counter[int] = Counter()  # so far, for each class
    for (_, label), (true, guessed) in cells.items():
        del guessed[MAX_DETECTIONS:]
        parts = np.zeros(count := len(true) + len(guessed), dtype=int)
        if len(true) * len(guessed) > 100:
            overlaps = iou(*([row["bbox"] for row in rows] for rows in (guessed, true)), [r["iscrowd"] for r in true])
            guess, box = np.nonzero(overlaps > 0.49)
            links = coo_array((np.ones(len(box)), (box, len(true) + guess)), shape=(count, count))
            parts = connected_components(links, directed=False)[1] // 6
        for row, part in zip(true + guessed, parts.tolist(), strict=True):
            row["image_id"] = images[label] + part
        images[label] += int(parts.max()) + 1
    return [row for _, guessed in cells.values() for row in guessed], max(images.values(), default=1)


def as_coco(rows: list[Row], images: int, classes: int) -> COCO:
    for number, row in enumerate(rows, start=1):  # an id of 0 would read as "not matched"
        row["id"] = number
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(classes)],
        "annotations": rows,
    }
    coco.createIndex()
    return coco


def coco_map(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str], kind: str
) -> dict[str, Any]:
    """In percent, with None where there is no ground truth. `paper` gives every box the same score, so boxes rank in
    the order given, and `scored` ranks them by confidence."""
    truth = [
        {"image_id": image, "category_id": int(label), "bbox": box, "area": area, "iscrowd": int(crowd)}
        for image, frame in enumerate(frames)
        for box, label, area, crowd in zip(to_xywh(frame.boxes), frame.labels, frame.areas, frame.crowd, strict=True)
    ]
    guesses = [
        {"image_id": image, "category_id": int(label), "bbox": box, "area": box[2] * box[3], "score": score}
        for image, found in enumerate(detections)
        for box, label, score in zip(
            to_xywh(found.xyxy),
            np.asarray(found.class_id),
            np.ones(len(found)) if kind == "paper" else np.asarray(found.confidence),
            strict=True,
        )
    ]
    guesses, images = regroup(truth, guesses)
    with redirect_stdout(io.StringIO()):
        coco = COCOeval(*(as_coco(rows, images, len(classes)) for rows in (truth, guesses)), "bbox")
        coco.params.maxDets = [MAX_DETECTIONS]  # without the recall figures at 1 and 10
        coco.evaluate()
        coco.accumulate()
    precision = coco.eval["precision"][..., 0]  # [IoU thresholds, recalls, classes, sizes]; -1 is "no ground truth"

    def mean(values: np.ndarray) -> float | None:
        return 100 * float(values[values >= 0].mean()) if (values >= 0).any() else None

    overall = precision[..., 0]
    parts = overall, overall[0], overall[5], precision[..., 1], precision[..., 2], precision[..., 3]
    per_class = {name: mean(overall[..., label]) for label, name in enumerate(classes)}
    return dict(zip(FIGURES, map(mean, parts), strict=True)) | {"per_class": per_class}


def score(frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str]) -> dict[str, Any]:
    """Both kinds of mAP. `truth` tells sets of ground truth apart, so that report.py joins only figures on one."""
    truth = zlib.crc32(ascii([(frame.id, frame.signature) for frame in frames]).encode())
    figures = {kind: coco_map(frames, detections, classes, kind) for kind in KINDS}
    return figures | {"images": len(frames), "truth": f"{truth:08x}"}


def as_table(results: dict[str, dict[str, Any]]) -> str:
    rows = [
        [name, kind, *(figure(result[kind][key]) for key in FIGURES)]
        for name, result in results.items()
        for kind in KINDS
    ]
    return table([["", "", *FIGURES], *rows], labels=2)
