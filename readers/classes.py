"""Collects a data set's class names, and applies --classes to keep, rename or merge them."""

import zlib
from collections.abc import Sequence

import numpy as np

from readers.frames import Annotations, Categories, Dataset, in_alphabetical_order
from runtime.cli import Problem, first_few, say

MAX_CLASSES = 2000
MAX_NAME_LENGTH = 200


def class_names(sources: Sequence[Annotations]) -> list[str]:
    """The names that have a box anywhere, in alphabetical order. Ids differ between files."""
    names: set[str] = set()
    for annotations in sources:
        path = annotations.path
        labels = {label for frame in annotations.frames for label in frame.labels.tolist()}
        if not labels:
            raise Problem(f"{path}: it has no boxes; if this split is unlabelled, move it away")
        listed = list(annotations.categories)
        names.update(listed[label] for label in labels)
        longest = max(names, key=len)
        if len(longest) > MAX_NAME_LENGTH:
            cause = f"the class name '{longest[:30]}' is over {MAX_NAME_LENGTH} characters"
            raise Problem(f"{path}: {cause}")
        if len(names) > MAX_CLASSES:
            raise Problem(f"{path}: {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
    return in_alphabetical_order(names)


def new_names(choices: Sequence[str], classes: Sequence[str], strict: bool) -> dict[str, str]:
    """`car` keeps a class, and `van=car` renames one. Choices that come from a checkpoint are not
    `strict`, since other data may lack a class or already use its new name."""
    names: dict[str, str] = {}
    absent = []
    for choice in choices:
        old, _, new = choice.rpartition("=")
        if choice in classes or not old:
            old = new = choice
        if old not in classes and strict:
            raise Problem(f"--classes: the data has no {old!r}; it has {first_few(classes, 30)}")
        if old not in classes:
            absent.append(new)
        elif not new.strip() or names.setdefault(old, new) != new:
            raise Problem(f"--classes: give {old!r} one name")
    for new in absent:
        if new in classes and new not in names.values():
            names.setdefault(new, new)
    return names


def choose_classes(dataset: Dataset, choices: Sequence[str], strict: bool) -> None:
    """The objects of any other class become background."""
    names = new_names(choices, dataset.classes, strict)
    if not names:
        return
    others = [name for name in dataset.classes if name not in names]
    if others:
        dataset.notes.append(f"--classes leaves out {first_few(others)}, as background")
    classes = in_alphabetical_order(set(names.values()))
    label_of = {old: classes.index(new) for old, new in names.items()}
    new_labels = np.array([label_of.get(name, -1) for name in dataset.classes])
    for frame in dataset.frames():
        frame.labels = new_labels[frame.labels]
        frame.keep(frame.labels >= 0)
        frame.label_signature ^= zlib.crc32(ascii(sorted(names.items())).encode())

    for part, ids in dataset.category_ids.items():  # merged classes take the first one's id
        kept: Categories = {}
        for old, new in names.items():
            if old in ids:
                kept.setdefault(new, ids[old])
        dataset.category_ids[part] = kept
    dataset.classes = classes


def add_learned_classes(dataset: Dataset, learned: Sequence[str], model: str) -> None:
    """Append the classes that the model learned and this data lacks, since it may predict them."""
    unknown = [name for name in dataset.classes if name not in learned]
    if unknown == dataset.classes:
        cause = f"the data has none of them: it has {first_few(unknown)}. Names must match exactly"
        raise Problem(f"{model} knows {first_few(learned)}, but {cause}")
    if unknown:
        say(f"note: the checkpoint was not trained on {first_few(unknown)}, which will score 0")
    dataset.classes += [name for name in learned if name not in dataset.classes]
