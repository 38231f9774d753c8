"""Detections to and from a COCO results file, which may be any detector's."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import supervision as sv

from readers import foreign_ids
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
from runtime.cli import Problem, say
from runtime.files import read_json

MARKS = ("cut_off", "looping")  # of an image's output, which each of its boxes carries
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
    detections = read_any_predictions(path, truth.frames, labels)
    detections = list(compress(detections, [frame.labelled for frame in truth.frames]))
    for note in leave_out_unlabelled(truth) + drop_empty_boxes(truth):
        say(f"note: {note}")
    return truth, detections


def labels_of(classes: Sequence[str], ids: Categories) -> Labels:
    return Labels([{"id": ids.get(name, f"no id for {name}"), "name": name} for name in classes])


def read_predictions(path: Path, frames: Sequence[Frame], labels: Labels) -> list[sv.Detections]:
    """A file that a run stored, which has the data's own ids -> the detections on each frame."""
    entries = read_json(path)
    with reading(path):
        return on_each_frame(entries, [frame.id for frame in frames], labels.of(entries))


def read_any_predictions(
    path: Path, frames: Sequence[Frame], labels: Labels, other_frames: Sequence[Frame] = ()
) -> list[sv.Detections]:
    """Its images and classes may go by their names. Boxes on `other_frames` are left out."""
    entries = read_json(path)
    with reading(path):
        if isinstance(entries, dict) and "annotations" in entries:  # inside a whole COCO file
            check_categories(entries.get("categories", []), labels)
            check_images(entries.get("images", []), frames)
            entries = entries["annotations"]
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("expected a list of {image_id, category_id, bbox, score}")
        classes = foreign_ids.classes_of(entries, labels)
        image_ids = list(dict.fromkeys(entry["image_id"] for entry in entries))
        found = dict(zip(image_ids, on_each_frame(entries, image_ids, classes), strict=True))
        detections = foreign_ids.on_frames(found, frames, other_frames)
        if not all(entry["category_id"] in labels.categories for entry in entries):
            foreign_ids.check_class_numbers(frames, detections, list(labels.categories))
    return detections


def on_each_frame(entries: Entries, ids: Sequence[Any], classes: np.ndarray) -> list[sv.Detections]:
    """The detections on each of the image `ids`, in the file's order."""
    scores = read_scores(entries)
    boxes = around_rotated(read_boxes(entries), [rotation_of(entry) for entry in entries])
    detections = []
    for rows in rows_of_each_image(entries, ids):
        rows = rows[classes[rows] >= 0]
        found = sv.Detections(boxes[rows], confidence=scores[rows], class_id=classes[rows])
        for mark in MARKS:
            found.metadata[mark] = any(entries[row].get(mark) for row in rows[:1])
        detections.append(found)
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
                where |= {mark: True for mark in MARKS if found.metadata.get(mark)}
                results.append({**where, "bbox": box, "score": score})
    return results
