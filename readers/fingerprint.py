"""The hashes that a run records of its data, so that it never resumes on other data."""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from readers.frames import Dataset, Frame, by_view
from readers.ids import plain_id
from readers.seen import as_text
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


def data_record(dataset: Dataset) -> dict[str, Any]:
    return {
        "rules": dataset.reader_version,
        "label": dataset.label,
        "mavrec": all(MAVREC_NAME.search(frame.name) for frame in dataset.frames()),
        "classes": dataset.classes,
        "data": fingerprint(dataset),
        "held_out": {split: as_text(digests) for split, digests in dataset.held_out.items()},
    }
