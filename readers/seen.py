"""A checkpoint's record of the images that it has seen, so that it is never scored on them.

An image is known by its bytes (`Frame.origin`). If it is resized or converted, it is known by its
name and boxes, since comparing pixels would mean decoding the whole data set.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import numpy as np

from readers.clips import clip_name, original_name
from readers.frames import Dataset, Frame

GRID = 50  # cells a side; a resize rounds a box by far less than one


def as_text(digests: Iterable[int]) -> str:
    """Images' digests as one string, which takes one line of a config.json."""
    return " ".join(f"{digest:x}" for digest in sorted(digests))


def digests_in(text: str) -> set[int]:
    return {int(digest, 16) for digest in text.split()}


def name_digest(frame: Frame) -> int:
    return zlib.crc32(ascii(original_name(frame)).encode())


def box_digests(frame: Frame, classes: Sequence[str]) -> Iterator[int]:
    """Of its boxes' classes and their mean corners. The corners are first rounded to the grid, and
    then in each other way, which is what a slight change could give."""
    names = zlib.crc32(ascii(sorted(classes[label] for label in frame.labels)).encode())
    mean = GRID * frame.boxes.sum(0) / max(1, len(frame.boxes)) / (frame.size * 2)
    nearest = mean.round()
    other = nearest + np.sign(mean - nearest)
    for corners in product(*np.column_stack([nearest, other]).astype(int).tolist()):
        yield zlib.crc32(bytes(corners), names)


def images_seen(dataset: Dataset, epochs: int) -> dict[str, str]:
    """For a checkpoint: the training and validation images of it and of its ancestors."""

    def digests_of(split: str) -> set[int]:
        digests = set()
        for frame in dataset.splits.get(split, []):
            digests.add(frame.origin)
            digests.add(name_digest(frame) << 32 | next(box_digests(frame, dataset.classes)))
        return digests

    return {
        "trained_on": as_text(dataset.seen | (digests_of("train") if epochs else set())),
        "selected_on": as_text(dataset.selected_on | digests_of("val")),
    }


def with_resaved(digests: set[int], dataset: Dataset) -> set[int]:
    """A checkpoint's digests, and the new origins of its images that were saved anew. A clip's
    known names count if most of them have their own boxes, and not another frame's too. A fixed
    camera's frames all have the same boxes, which then prove nothing."""
    if not digests:  # as for a pretrained model
        return digests
    names = {digest >> 32 for digest in digests}
    unknown = [frame for frame in dataset.frames() if frame.origin not in digests]
    unknown = [frame for frame in unknown if name_digest(frame) in names]
    uses = Counter(map(clip_name, unknown))
    clips = defaultdict(list)
    for frame in unknown:
        name = clip_name(frame)
        clips[frame.parts[:-1], name if uses[name] > 1 else ""].append(frame)

    def is_recorded(frame: Frame, name_of: Frame) -> bool:
        name = name_digest(name_of) << 32
        return any(name | boxes in digests for boxes in box_digests(frame, dataset.classes))

    resaved = set()
    for frames in clips.values():
        labelled = [frame for frame in frames if len(frame.boxes)]
        votes = 0
        for number, frame in enumerate(labelled):
            far_away = labelled[number - len(labelled) // 2]
            votes += is_recorded(frame, frame) and not is_recorded(frame, far_away)
        if 2 * votes > len(labelled):
            resaved |= {frame.origin for frame in frames}
    return digests | resaved
