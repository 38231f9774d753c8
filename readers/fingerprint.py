"""The hashes that a run records of its data, so that it never resumes on other data and is never
scored on its training images."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from readers.frames import Dataset, Frame, by_view
from readers.ids import plain_id
from readers.words import MAVREC_NAME


def fingerprint(dataset: Dataset) -> dict[str, str]:
    """A hash for each split and view. Moving or copying the data leaves it as it is."""
    hashes = {}
    for split, frames in dataset.splits.items():
        for view, group in by_view(frames).items():
            digest = hashlib.sha256(ascii(dataset.classes).encode())
            for frame in group:
                image = frame.pair_key, frame.digest, float(frame.size[0]), float(frame.size[1])
                flags = frame.crowd + 2 * frame.difficult
                boxes = np.column_stack([frame.boxes, frame.labels, frame.areas, flags])
                digest.update(ascii(image).encode())
                digest.update(boxes.tobytes() + frame.ignored.tobytes())
            hashes[f"{split} {view}"] = digest.hexdigest()[:16]
    return hashes


def truth_of(frames: Sequence[Frame]) -> dict[str, str]:
    """Hashes of the boxes and of their classes. report.py compares figures only if both match."""
    boxes = ascii([(plain_id(frame.id), frame.signature) for frame in frames])
    labels = ascii([frame.label_signature for frame in frames])
    return {
        "truth": f"{zlib.crc32(boxes.encode()):08x}",
        "labels": f"{zlib.crc32(labels.encode()):08x}",
    }


def as_text(digests: Iterable[int]) -> str:
    """Images' digests as one string, which takes one line of a config.json."""
    return " ".join(f"{digest:x}" for digest in sorted(digests))


def digests_in(text: str) -> set[int]:
    return {int(digest, 16) for digest in text.split()}


def label_digest(frame: Frame) -> int:
    """Of its name and boxes, which stay the same when its image is resized or converted."""
    return zlib.crc32(ascii(frame.path.stem).encode()) << 32 | frame.signature


def images_seen(dataset: Dataset, epochs: int) -> dict[str, str]:
    """For a checkpoint: the training and validation images of it and of its ancestors."""
    uses = Counter(frame.signature for frame in dataset.frames())

    def digests_of(split: str) -> set[int]:
        digests = set()
        for frame in dataset.splits.get(split, []):
            digests.add(frame.origin)
            if frame.signature and uses[frame.signature] == 1:  # shared boxes identify no image
                digests.add(label_digest(frame))
        return digests

    return {
        "trained_on": as_text(dataset.seen | (digests_of("train") if epochs else set())),
        "selected_on": as_text(dataset.selected_on | digests_of("val")),
    }


def with_resaved(digests: set[int], dataset: Dataset) -> set[int]:
    """A checkpoint's digests, and the new origins of those images that were saved anew since."""
    return digests | {frame.origin for frame in dataset.frames() if label_digest(frame) in digests}


def data_record(dataset: Dataset) -> dict[str, Any]:
    return {
        "rules": dataset.reader_version,
        "label": dataset.label,
        "mavrec": all(MAVREC_NAME.search(frame.name) for frame in dataset.frames()),
        "classes": dataset.classes,
        "data": fingerprint(dataset),
        "held_out": {split: as_text(digests) for split, digests in dataset.held_out.items()},
    }
