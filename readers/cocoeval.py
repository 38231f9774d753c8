"""Converts frames and their detections to COCOeval's input, with ids that it handles correctly.

Images and classes are numbered from 0 and boxes from 1, in the order given. `COCO` is the class of
pycocotools or of hotcoco.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import supervision as sv

from readers.frames import Frame

MAX_DETECTIONS = 100  # COCO's standard limit, for each image and class


def truth_as_coco(COCO: Any, frames: Sequence[Frame], classes: int) -> Any:
    boxes: list[dict[str, Any]] = []
    for image, frame in enumerate(frames):
        bboxes = sv.xyxy_to_xywh(frame.boxes).tolist()
        areas = np.where(frame.difficult, -1, frame.areas)  # COCOeval ignores a negative area
        columns = frame.labels.tolist(), bboxes, areas.tolist(), frame.crowd.astype(int).tolist()
        for label, bbox, area, crowd in zip(*columns, strict=True):
            box = {
                "id": len(boxes) + 1,  # an id of 0 would read as "not matched"
                "image_id": image,
                "category_id": label,
                "bbox": bbox,
                "area": area,
                "iscrowd": crowd,
            }
            boxes.append(box)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(frames))],
        "categories": [{"id": label, "name": str(label)} for label in range(classes)],
        "annotations": boxes,
    }
    coco.createIndex()
    return coco


def result_rows(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], kind: str
) -> np.ndarray:
    """What `COCO.loadRes` takes, [n, 7]: image, x, y, width, height, score and class. With the
    equal scores of `paper`, boxes rank by image, and then in the order of generation."""
    parts = []
    for image, (frame, found) in enumerate(zip(frames, detections, strict=True)):
        images = np.full(len(found), image)
        scores = np.ones(len(found)) if kind == "paper" else np.asarray(found.confidence)
        labels = np.asarray(found.class_id)
        rows = np.column_stack([images, sv.xyxy_to_xywh(found.xyxy), scores, labels])
        parts.append(rows[~frame.in_ignored_region(found.xyxy)])
    return np.concatenate(parts)
