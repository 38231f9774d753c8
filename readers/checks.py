"""Checks of a data set, which run before any model is loaded. An error stops the command, and a
doubt is returned as a note."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np
from yaml import YAMLError

from decode.names import plain
from readers.frames import Annotations, Dataset, Frame, by_view
from readers.images import inspect
from runtime.cli import Problem, first_few, progress

MALFORMED = ValueError, TypeError, AttributeError, LookupError, OverflowError, SyntaxError
MAX_FAULTS = 20  # that one message lists


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    """Turn any error in a file's contents into one line that names the file."""
    try:
        yield
    except KeyError as error:
        raise Problem(f"{path}: an entry has no {error}") from error
    except (*MALFORMED, YAMLError) as error:
        raise Problem(f"{path}: {error}") from error


def check_images(sources: Sequence[Annotations]) -> None:
    """List every missing and unreadable image now, and not one at a time, hours into a run."""
    faults = []
    for annotations in sources:
        missing, used = [], set()
        for frame in progress(annotations.frames, "checking images"):
            if not frame.parts:
                missing.append(frame.name)
                continue
            if frame.path in used:
                cause = f"two of its images are the same file, {frame.path}"
                raise Problem(f"{annotations.path}: {cause}")
            used.add(frame.path)
            try:
                inspect(frame)
            except Problem as problem:
                faults.append(str(problem))
        if missing:
            cause = f"no image file for {first_few(missing, MAX_FAULTS)}"
            where = "JPEG, PNG, BMP, TIFF and WebP files outside other splits' and views' folders"
            faults.append(f"{annotations.path}: {cause} (looked for {where})")
    if faults:
        raise Problem(first_few(faults, MAX_FAULTS))


def check_classes(dataset: Dataset) -> list[str]:
    if "train" not in dataset.splits:
        return []
    labels = np.concatenate([frame.labels for frame in dataset.splits["train"]])
    trained = {dataset.classes[label] for label in np.unique(labels)}

    notes = []
    spellings: dict[str, str] = {}
    for name in dataset.classes:
        other = spellings.setdefault(plain(unicodedata.normalize("NFKC", name)), name)
        if other == name:
            continue
        both = f"{other!a} and {name!a}"
        if not trained.issuperset([other, name]):
            advice = f"merge them, as in --classes {other!r} {f'{name}={other}'!r}"
            cause = f"the splits spell one class differently: {both}"
            raise Problem(f"{cause}; {advice}, followed by the other classes to keep")
        notes.append(f"{both} are separate classes; give them one name if they are the same")

    unseen = [name for name in dataset.classes if name not in trained]
    if unseen:
        notes.append(f"no training box has the class {first_few(unseen)}")
    return notes


def check_views(dataset: Dataset) -> list[str]:
    views = sorted({view for _, view in dataset.category_ids})
    absent = []
    for split in dataset.splits:
        for view in views:
            if (split, view) not in dataset.category_ids:
                absent.append(f"the {view} view of {split}")
    return [f"found no annotations for {first_few(absent)}"] if absent else []


def check_pairs(frames: Sequence[Frame], pairs: Sequence[tuple[int, int]]) -> list[str]:
    """Pairs are found from file names alone, so show the user some of them."""
    if not pairs:
        return []
    examples = []
    for ground, aerial in pairs[:: math.ceil(len(pairs) / 3)]:
        examples.append(f"{'/'.join(frames[ground].parts)} with {'/'.join(frames[aerial].parts)}")
    notes = [f"frames are paired by their names, for example {'; '.join(examples)}"]
    counts = {view: len(group) for view, group in by_view(frames).items()}
    only_numbered = all(re.fullmatch(r"\D*\d+", frames[ground].pair_key) for ground, _ in pairs)
    if only_numbered and counts["ground"] != counts["aerial"]:
        notes.append(
            f"the {counts['ground']:,} ground and {counts['aerial']:,} aerial images are only "
            "numbered, so their names may match by chance. Look at some pairs with "
            "data.py --sheet; if they are not synchronized, use baseline or cpa"
        )
    return notes


def check_leaks(dataset: Dataset) -> list[str]:
    """Frames and clips that two splits share make held-out figures look better than they are."""
    notes = []
    for (first, earlier), (second, later) in combinations(dataset.splits.items(), 2):
        effect = f"which inflates the {second} scores"
        origins = {frame.origin for frame in earlier}
        pair_keys = {(frame.view, frame.pair_key) for frame in earlier if frame.scene}
        names = []
        for frame in later:
            if frame.origin in origins or (frame.view, frame.pair_key) in pair_keys:
                names.append(frame.name)
        if names:
            shared = f"share {len(names):,} frames, {effect}: {first_few(names, 3)}"
            notes.append(f"{first} and {second} {shared}")
        clips = {frame.scene for frame in earlier} & {frame.scene for frame in later} - {""}
        if clips:
            shared = f"take frames from the same {len(clips)} clips, {effect}"
            notes.append(f"{first} and {second} {shared}")
    return notes


def check_splits(dataset: Dataset) -> None:
    """Training needs a train split, and a validation split with boxes."""
    for split in ("train", "val"):
        if split in dataset.splits:
            continue
        causes = [f"no {split} split was read"]
        if split in dataset.lacking and "train" in dataset.splits:
            seen = sum(frame.origin in dataset.seen for frame in dataset.splits["train"])
            causes.append("there are too few images to hold some out and still train each class")
            if seen:
                causes.append(f"the model was already trained on {seen:,} of them")
        if dataset.unread:
            causes.append(f"not read, but may define it: {first_few(dataset.unread, 3)}")
        advice = f"it needs annotations in a folder or file named `{split}`, and their images"
        raise Problem(f"{dataset.source}: {'; '.join(causes)}; {advice}")
    views = by_view(dataset.splits["val"])
    view = min(views)
    if not any(frame.is_target.any() for frame in views[view]):
        cause = f"the {view} validation images have no box, so they cannot select an epoch"
        raise Problem(f"{dataset.source}: {cause}")
