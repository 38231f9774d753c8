"""Detections to and from a COCO results file."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import supervision as sv

from readers.box_checks import drop_empty_boxes
from readers.checks import reading
from readers.coco_file import (
    Entries,
    Labels,
    read_boxes,
    read_coco,
    rotation_of,
    rows_of_each_image,
)
from readers.folders import leave_out_unlabelled
from readers.frames import Annotations, Categories, Frame, around_rotated
from readers.ids import IdIndex
from runtime.cli import Problem, first_few, say
from runtime.files import read_json

BOX_KEYS = {
    "id",
    "image_id",
    "category_id",
    "bbox",
    "area",
    "iscrowd",
    "segmentation",
    "attributes",
}


def read_with_truth(path: Path, annotations: Path) -> tuple[Annotations, list[sv.Detections]]:
    """The labelled frames of a COCO file, and a results file's detections on each."""
    truth, labels = read_coco(annotations, read_json(annotations))
    if not any(len(frame.boxes) for frame in truth.frames):
        raise Problem(f"{annotations}: it has no boxes")
    detections = read_predictions(path, truth.frames, labels)
    detections = list(compress(detections, [frame.labelled for frame in truth.frames]))
    for note in leave_out_unlabelled(truth) + drop_empty_boxes(truth):
        say(f"note: {note}")
    return truth, detections


def read_predictions(path: Path, frames: Sequence[Frame], labels: Labels) -> list[sv.Detections]:
    """A COCO results file -> the detections on each frame, in the file's order."""
    entries = read_json(path)
    with reading(path):
        if isinstance(entries, dict) and "annotations" in entries:  # inside a whole COCO file
            check_categories(entries.get("categories", []), labels)
            check_images(entries.get("images", []), frames)
            entries = entries["annotations"]
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("expected a list of {image_id, category_id, bbox, score}")
        scores, classes = read_scores(entries), labels.of(entries)
        boxes = around_rotated(read_boxes(entries), [rotation_of(entry) for entry in entries])
        detections = []
        for rows in rows_of_each_image(entries, [frame.id for frame in frames]):
            rows = rows[classes[rows] >= 0]
            found = sv.Detections(boxes[rows], confidence=scores[rows], class_id=classes[rows])
            found.metadata["cut_off"] = any(entries[row].get("cut_off") for row in rows[:1])
            detections.append(found)

    unlisted = [entries[row]["category_id"] for row in np.flatnonzero(classes < 0)]
    if unlisted:
        ids = first_few(list(dict.fromkeys(unlisted)))
        say(f"note: {len(unlisted):,} boxes are not scored: the annotations list no category {ids}")
    return detections


def check_categories(theirs: Entries, labels: Labels) -> None:
    names = list(labels.categories)
    for category in theirs:
        (label,) = labels.of([{"category_id": category["id"]}])
        name = str(category["name"])
        if (names[label] != name) if label >= 0 else (name in labels.categories):
            raise ValueError(f"its category {category['id']!r} is another in the annotations")


def check_images(theirs: Entries, frames: Sequence[Frame]) -> None:
    index = IdIndex([frame.id for frame in frames], "images")
    stems = [PureWindowsPath(frame.name).stem for frame in frames]
    known = set(stems)
    for image in theirs:
        place, stem = index.find(image["id"]), PureWindowsPath(str(image.get("file_name"))).stem
        if stem in known and (place < 0 or stems[place] != stem):
            raise ValueError(f"{image['file_name']} has another id in the annotations")


def read_scores(entries: Entries) -> np.ndarray:
    """Boxes that have nothing that could be a score all get the same one."""
    values = []
    for entry in entries:
        attributes = entry.get("attributes")  # where CVAT keeps it
        fields = (attributes if isinstance(attributes, dict) else {}) | dict(entry)
        values.append(fields.get("score", fields.get("confidence")))
    if values.count(None) == len(values) and all(entry.keys() <= BOX_KEYS for entry in entries):
        return np.ones(len(entries))
    if None in values:
        raise KeyError("score")
    scores = np.array(values, dtype=float)
    if not np.isfinite(scores).all():
        raise ValueError("a score is not a finite number")
    return scores


def as_results(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], ids: Categories
) -> list[dict[str, Any]]:
    """In the annotation file's own ids. A class that the file lacks has no id, and no AP."""
    results = []
    for frame, found in zip(frames, detections, strict=True):
        boxes = sv.xyxy_to_xywh(found.xyxy).tolist()
        names = found.data.get("class_name", [])
        scores = np.asarray(found.confidence).tolist()
        for box, name, score in zip(boxes, names, scores, strict=True):
            if name in ids:
                where = {"image_id": frame.id, "category_id": ids[name]}
                if found.metadata.get("cut_off"):
                    where["cut_off"] = True
                results.append({**where, "bbox": box, "score": score})
    return results
