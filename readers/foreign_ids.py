"""Works out which image and class another detector means by each `image_id` and `category_id`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
import supervision as sv
from scipy.optimize import linear_sum_assignment

from decode.names import plain
from readers.coco_file import Labels
from readers.frames import Frame
from readers.ids import IdIndex, plain_id
from runtime.cli import first_few, say

SAMPLE = 200  # images on which detections are compared with the true boxes
MIN_MATCHES = 20  # fewer matched boxes cannot show that the classes are numbered differently
USE_NAMES = "give each class's name as its category_id"


def class_labels(ids: Sequence[Any], labels: Labels, present: set[int]) -> np.ndarray:
    """Each box's `category_id`, which is a class's id or name -> its label, or -1. The labels that
    are `present` have true boxes, and if one is never predicted, an unknown number may mean it."""
    exact = {name: label for label, name in enumerate(labels.categories)}
    if set(ids) <= exact.keys():  # so that a class named "1" is not taken for the id 1
        return np.array([exact[given] for given in ids], dtype=int)

    loose = {plain(name): label for name, label in exact.items()}
    label_of = {}
    for given in dict.fromkeys(ids):
        label_of[given] = labels.find(given)
        if label_of[given] < 0 and isinstance(given, str):
            label_of[given] = exact.get(given, loose.get(plain(given), -1))
    classes = np.array([label_of[given] for given in ids], dtype=int)

    unknown = [given for given, label in label_of.items() if label < 0]
    unknown_numbers = [given for given in unknown if isinstance(plain_id(given), int)]
    left_out = int((classes < 0).sum())
    # Some of another data set's numbers match ours by chance, so count the distinct ones too.
    is_one_unused = not present <= set(label_of.values())
    stand_for_ours = unknown_numbers and is_one_unused and 10 * left_out > len(ids)
    if 2 * left_out > len(ids) or 2 * len(unknown_numbers) > len(label_of) or stand_for_ours:
        ours = first_few([f"{id} {name}" for name, id in labels.categories.items()])
        cause = f"its categories are mostly not the data's: {first_few(unknown)}"
        raise ValueError(f"{cause} are not among {ours}; {USE_NAMES}, and drop other classes")
    numbers: list[Any] = [plain_id(given) for given in label_of]
    if unknown_numbers and all(isinstance(number, int) for number in numbers):
        for shift in (1, -1):
            if all(labels.find(number + shift) >= 0 for number in numbers):
                cause = f"it has the category {unknown[0]}, so its numbers seem to be off by one"
                raise ValueError(f"{cause}; {USE_NAMES}")
    if unknown:
        say(f"note: {left_out:,} boxes are not scored: no category is {first_few(unknown)}")
    return classes


def spellings(name: Any) -> list[Any]:
    """`val/007.jpg` -> itself, `007.jpg`, `007` and 7, with the most exact first."""
    path = PureWindowsPath(str(name))
    endings = ["/".join(path.parts[start:]) for start in range(len(path.parts))]
    return [*endings, path.stem, plain_id(path.stem)]


def indices_by_name(ids: Sequence[Any], frames: Sequence[Frame]) -> np.ndarray:
    """Each id's index among the frames, or -1 unless exactly one frame has that name."""
    indices = defaultdict(set)
    for index, frame in enumerate(frames):
        for spelling in spellings(frame.name) + spellings(frame.path):
            indices[spelling].add(index)
    index_of = {}
    for given in set(ids):
        matches = next((indices[each] for each in spellings(given) if each in indices), set())
        index_of[given] = min(matches) if len(matches) == 1 else -1
    return np.array([index_of[given] for given in ids], dtype=int)


def image_indices(
    ids: Sequence[Any], frames: Sequence[Frame], others: Sequence[Frame]
) -> dict[str, np.ndarray]:
    """Each box's index among `frames` and then `others`, for each reading of `image_id` that fits
    every box. There can be two, since the number 7 may be an id or stand for 007.jpg."""
    known = [frame.id for frame in [*frames, *others]]
    if len(set(known)) < len(known):  # each split or view numbers its own images
        known = known[: len(frames)]
    by_id = IdIndex(known, "images").find_all(ids)
    among_all = indices_by_name(ids, [*frames, *others])
    by_name = np.where(among_all >= len(frames), among_all, indices_by_name(ids, frames))

    readings = {}
    for how, indices in {"an id": by_id, "a file's name": by_name}.items():
        if not ids or 0 <= indices.min() < len(frames):
            readings[f"image_id as {how}"] = indices
    if not readings:
        closest = min(by_id, by_name, key=lambda indices: (indices < 0).sum())
        unknown = ids[int(closest.argmin())]
        cause = f"the image_id {unknown!r} does not identify one of the images to score"
        raise ValueError(f"{cause}; keep only the boxes of this split and view")
    return readings


def confusion(
    frames: Sequence[Frame], detections: Sequence[sv.Detections], classes: int
) -> np.ndarray:
    """Counts [detected class, true class], on a sample of the frames. Each true box is matched
    with the highest-scoring detection that overlaps it."""
    counts = np.zeros((classes, classes), dtype=int)
    step = math.ceil(len(frames) / SAMPLE)
    for frame, found in zip(frames[::step], detections[::step], strict=True):
        if len(found) and len(frame.boxes):
            overlaps = sv.box_iou_batch(frame.boxes, found.xyxy) >= 0.5  # [true, detected]
            best = np.where(overlaps, np.asarray(found.confidence), -np.inf).argmax(1)
            np.add.at(counts, (np.asarray(found.class_id)[best], frame.labels), overlaps.any(1))
    return counts


def check_class_numbers(counts: np.ndarray, classes: Sequence[str]) -> None:
    """Refuse category numbers that exist in the data, but clearly stand for other classes."""
    detected, true = linear_sum_assignment(counts, maximize=True)
    renumbered, matches = counts[detected, true], counts.sum()
    # A weak model may give every object the same class, so at least two classes must show it.
    if matches < MIN_MATCHES or np.count_nonzero(renumbered) < 2:
        return
    if renumbered.sum() >= 0.8 * matches and 2 * counts.trace() < matches:
        worst = np.argmax(renumbered * (detected != true))
        example = f"its {classes[detected[worst]]} boxes lie on {classes[true[worst]]} objects"
        raise ValueError(f"its category numbers differ from the data's ({example}); {USE_NAMES}")
