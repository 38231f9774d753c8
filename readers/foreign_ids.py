"""Which image and which class another detector means by each `image_id` and `category_id`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import supervision as sv
from scipy.optimize import linear_sum_assignment

from decode.names import plain
from readers.coco_file import Entries, Labels
from readers.frames import Frame
from readers.ids import IdIndex, plain_id
from runtime.cli import first_few, say

SAMPLE = 200  # images, on which detections are laid over the true boxes
ENOUGH_BOXES = 20  # that lie on objects, to show that the classes are numbered otherwise
USE_NAMES = "give each class's name as its category_id"


def classes_of(entries: Entries, labels: Labels) -> np.ndarray:
    """Each box's label, by its class's id or else its name, or -1."""
    names = list(labels.categories)
    by_name = {plain(name): label for label, name in enumerate(names)}
    by_name |= {name: label for label, name in enumerate(names)}
    label_of = {}
    for given in dict.fromkeys(entry["category_id"] for entry in entries):
        (label,) = labels.of([{"category_id": given}])
        if label < 0 and isinstance(given, str):
            label = by_name.get(given, by_name.get(plain(given), -1))
        label_of[given] = label
    classes = np.array([label_of[entry["category_id"]] for entry in entries], dtype=int)

    unknown = [given for given, label in label_of.items() if label < 0]
    numbers = [given for given in unknown if isinstance(plain_id(given), int)]
    left_out = int((classes < 0).sum())
    # Another data set's numbers fit some classes by chance, which its names cannot.
    if 2 * left_out > len(entries) or 2 * len(numbers) > len(label_of):
        ours = first_few([f"{id} {name}" for name, id in labels.categories.items()])
        cause = f"its categories are mostly not the data's: {first_few(unknown)}"
        raise ValueError(f"{cause} are not among {ours}; {USE_NAMES}, and drop other classes")
    if unknown:
        say(f"note: {left_out:,} boxes are not scored: no category is {first_few(unknown)}")
    return classes


def spellings(name: Any) -> list[Any]:
    """`val/007.jpg` -> itself, `007.jpg`, `007` and 7: the most exact comes first."""
    path = PureWindowsPath(str(name))
    endings = ["/".join(path.parts[start:]) for start in range(len(path.parts))]
    return [*endings, path.stem, plain_id(path.stem)]


def places_by_name(ids: Sequence[Any], frames: Sequence[Frame]) -> list[int]:
    """Each id's place among the frames, or -1 if no one frame has that name."""
    places: dict[Any, set[int]] = {}
    for place, frame in enumerate(frames):
        for spelling in spellings(frame.name) + spellings(frame.path):
            places.setdefault(spelling, set()).add(place)
    result = []
    for given in ids:
        fitting = next((places[each] for each in spellings(given) if each in places), set())
        result.append(min(fitting) if len(fitting) == 1 else -1)
    return result


def on_frames(
    found: Mapping[Any, sv.Detections], frames: Sequence[Frame], other_frames: Sequence[Frame]
) -> list[sv.Detections]:
    """Detections by `image_id` -> those on each frame. The number 7 can be an id or 007.jpg, and
    a file can be larger than its declared size. The reading that meets the true boxes wins."""
    ids = list(found)
    known = [frame.id for frame in [*frames, *other_frames]]
    if len(set(known)) < len(known):  # each split or view has numbers of its own
        known = known[: len(frames)]
    index = IdIndex(known, "images")
    by_id = [index.find(given) for given in ids]
    by_name = places_by_name(ids, frames)
    for number, place in enumerate(places_by_name(ids, [*frames, *other_frames])):
        if place >= len(frames):
            by_name[number] = place

    readings = {}
    for how, places in {"an id": by_id, "a file's name": by_name}.items():
        if -1 not in places and (not places or min(places) < len(frames)):
            parts: list[list[sv.Detections]] = [[] for _ in [*frames, *other_frames]]
            for place, given in zip(places, ids, strict=True):
                parts[place].append(found[given])
            detections = [joined(each) for each in parts[: len(frames)]]
            readings[f"image_id as {how}"] = detections
            if any(any(frame.file_size) and frame.file_size != frame.size for frame in frames):
                scaled = list(map(in_declared_size, frames, detections))
                readings[f"image_id as {how}, and boxes in the pixels of the files"] = scaled
    if not readings:
        places = min(by_id, by_name, key=lambda places: places.count(-1))
        unknown = ids[places.index(-1) if -1 in places else 0]
        raise ValueError(f"the image_id {unknown!r} is not the id or name of one image to score")

    first, *others = readings
    best = first
    if others:
        met = {how: len(class_pairs(frames, readings[how])) for how in readings}
        met[first] *= 2  # it is COCO's own, so another must be clearly better
        best = max(met, key=lambda how: met[how])
    if best != first:
        say(f"note: the predictions fit the true boxes with {best}, so they are read so")
    left_out = sum(map(len, found.values())) - sum(map(len, readings[best]))
    if left_out:
        say(f"note: {left_out:,} boxes are not scored: their images are in another split or view")
    return readings[best]


def joined(parts: Sequence[sv.Detections]) -> sv.Detections:
    return parts[0] if len(parts) == 1 else sv.Detections.merge(list(parts))


def in_declared_size(frame: Frame, found: sv.Detections) -> sv.Detections:
    return replace(found, xyxy=found.xyxy * np.tile(np.divide(frame.size, frame.file_size), 2))


def class_pairs(frames: Sequence[Frame], detections: Sequence[sv.Detections]) -> np.ndarray:
    """[n, 2]: for each true box of a sample that a detection meets, that one's label and its own.
    Where several meet it, the best scored counts."""
    pairs: list[tuple[int, int]] = []
    step = math.ceil(len(frames) / SAMPLE)
    for frame, found in zip(frames[::step], detections[::step], strict=True):
        if len(found) and len(frame.boxes):
            meets = sv.box_iou_batch(frame.boxes, found.xyxy) >= 0.5  # [true, detected]
            best = np.where(meets, np.asarray(found.confidence), -np.inf).argmax(1)
            is_met = meets.any(1)
            pairs += zip(
                np.asarray(found.class_id)[best[is_met]], frame.labels[is_met], strict=True
            )
    return np.array(pairs, dtype=int).reshape(-1, 2)


def check_class_numbers(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: Sequence[str]
) -> None:
    """Refuse numbers that are the data's, but clearly stand for other classes."""
    pairs = class_pairs(frames, detections)
    counts = np.zeros((len(classes), len(classes)), dtype=int)  # [detected, true]
    np.add.at(counts, tuple(pairs.T), 1)
    detected, true = linear_sum_assignment(counts, maximize=True)
    renumbered = counts[detected, true]
    # A weak model may give every object one class, so two classes must show it.
    if len(pairs) < ENOUGH_BOXES or np.count_nonzero(renumbered) < 2:
        return
    if renumbered.sum() >= 0.8 * len(pairs) and 2 * counts.trace() < len(pairs):
        worst = np.argmax(renumbered * (detected != true))
        example = f"its {classes[detected[worst]]} boxes lie on {classes[true[worst]]} objects"
        raise ValueError(
            f"it numbers the categories otherwise than the data ({example}); {USE_NAMES}"
        )
