"""Detections to and from a COCO results file, which may be any detector's."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import supervision as sv

from readers import foreign_ids
from readers.box_checks import drop_empty_boxes
from readers.checks import reading
from readers.coco_file import Entries, Labels, look_up, read_boxes, read_coco, rows_of_each_image
from readers.folders import leave_out_unlabelled
from readers.frames import Annotations, Categories, Frame
from readers.ids import IdIndex, plain_id
from runtime.cli import Problem, say
from runtime.files import read_json

MARKS = ("cut_off", "looping")  # flags of an image's output, stored with each of its boxes
ENOUGH_BOXES = 10  # to tell their format from
BOX_KEYS = {  # none of them is a score
    "id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation", "attributes",
}  # fmt: skip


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
    """A file that a run stored, with the data's own ids -> the detections on each frame."""
    entries = read_json(path)
    with reading(path):
        images = look_up(entries, "image_id", IdIndex([each.id for each in frames], "images").find)
        classes = np.array([labels.find(entry["category_id"]) for entry in entries], dtype=int)
        return by_frame(entries, images, classes, len(frames))


def read_any_predictions(
    path: Path, frames: Sequence[Frame], labels: Labels, other_frames: Sequence[Frame] = ()
) -> list[sv.Detections]:
    """Images and classes may be given by id or by name. Boxes on `other_frames` are left out."""
    entries = read_json(path)
    with reading(path):
        names = {}
        if isinstance(entries, dict) and "annotations" in entries:  # a whole COCO file
            check_images(entries.get("images", []), frames)
            for category in entries.get("categories", []):
                names[plain_id(category["id"])] = str(category["name"])
            entries = entries["annotations"]
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise ValueError("expected a list of {image_id, category_id, bbox, score}")
        class_ids = [entry["category_id"] for entry in entries]
        class_ids = [names.get(plain_id(given), given) for given in class_ids]
        present = {label for frame in frames for label in frame.labels.tolist()}
        classes = foreign_ids.class_labels(class_ids, labels, present)
        image_ids = [entry["image_id"] for entry in entries]

        readings = {}
        for how, images in foreign_ids.image_indices(image_ids, frames, other_frames).items():
            readings[how] = by_frame(entries, images, classes, len(frames))
            if any(any(frame.file_size) and frame.file_size != frame.size for frame in frames):
                scaled = list(map(in_declared_size, frames, readings[how]))
                readings[f"{how}, and boxes in the pixels of the files"] = scaled
        detections, counts = best_reading(readings, frames, len(labels.categories))
        check_box_format(frames, detections)
        if any(isinstance(plain_id(given), int) for given in set(class_ids)):
            foreign_ids.check_class_numbers(counts, list(labels.categories))
    left_out = (classes >= 0).sum() - sum(map(len, detections))
    if left_out:
        say(f"note: {left_out:,} boxes are not scored: their images are in another split or view")
    return detections


def check_box_format(frames: Sequence[Frame], detections: Sequence[sv.Detections]) -> None:
    """Corners, when read as a width and height, would give a low but plausible mAP."""
    boxes = np.concatenate([found.xyxy for found in detections])
    if len(boxes) < ENOUGH_BOXES:
        return
    bboxes = sv.xyxy_to_xywh(boxes)
    need = "each bbox must be x, y, width and height, in pixels"
    if bboxes.max() <= 1.01:
        raise ValueError(f"its boxes look like fractions of the image; {need}")
    sizes = np.repeat([frame.size for frame in frames], list(map(len, detections)), axis=0)
    leave_the_image = (boxes[:, 2:] > 1.05 * sizes).any(1)
    if (bboxes[:, 2:] >= bboxes[:, :2]).all() and leave_the_image.mean() > 0.1:
        raise ValueError(f"its boxes look like corners (x1, y1, x2, y2); {need}")


def best_reading(
    readings: dict[str, list[sv.Detections]], frames: Sequence[Frame], classes: int
) -> tuple[list[sv.Detections], np.ndarray]:
    """The first reading, unless another matches over twice as many true boxes; and its counts."""
    counts = {how: foreign_ids.confusion(frames, readings[how], classes) for how in readings}
    first = next(iter(readings))
    best = max(counts, key=lambda how: counts[how].sum() * (2 if how == first else 1))
    if best != first:
        say(f"note: the predictions are read with {best}, which matches far more true boxes")
    return readings[best], counts[best]


def in_declared_size(frame: Frame, found: sv.Detections) -> sv.Detections:
    return replace(found, xyxy=found.xyxy * np.tile(np.divide(frame.size, frame.file_size), 2))


def by_frame(
    entries: Entries, images: np.ndarray, classes: np.ndarray, count: int
) -> list[sv.Detections]:
    """The detections on each of the first `count` images, in the file's order."""
    scores, boxes = read_scores(entries), read_boxes(entries)
    detections = []
    for rows in rows_of_each_image(images, count)[:count]:
        rows = rows[classes[rows] >= 0]
        found = sv.Detections(boxes[rows], confidence=scores[rows], class_id=classes[rows])
        for mark in MARKS:
            found.metadata[mark] = any(entries[row].get(mark) for row in rows[:1])
        detections.append(found)
    return detections


def check_images(theirs: Entries, frames: Sequence[Frame]) -> None:
    index = IdIndex([frame.id for frame in frames], "images")
    stems = [PureWindowsPath(frame.name).stem for frame in frames]
    known = set(stems)
    for image in theirs:
        place, stem = index.find(image["id"]), PureWindowsPath(str(image.get("file_name"))).stem
        if stem in known and (place < 0 or stems[place] != stem):
            raise ValueError(f"{image['file_name']} has another id in the annotations")


def read_scores(entries: Entries) -> np.ndarray:
    """Without scores all boxes get 1, unless an unknown key may be a score by another name."""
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
