"""Reads one folder, or a ground and an aerial one, as a data set of checked frames.

A reader turns its format into COCO for each split and view. To add one, put it into READERS.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from readers.box_checks import check_boxes, check_sizes, clip_boxes, drop_empty_boxes
from readers.checks import check_images
from readers.classes import class_names
from readers.clips import name_folders
from readers.coco import find_coco
from readers.frames import READER_VERSION, SPLITS, Annotations, Dataset, Frame
from readers.jsonl import find_jsonl
from readers.layout import DECLARATION_SUFFIXES, IMAGE_SUFFIXES, Tree
from readers.visdrone import find_visdrone
from readers.voc import find_voc
from readers.words import is_split_name, split_of, split_of_root, view_of
from readers.yolo import find_yolo
from runtime.cli import Problem, first_few

READERS = [find_visdrone, find_coco, find_voc, find_yolo, find_jsonl]  # in order of precedence
INPUT_SUFFIXES = (".txt", ".xml", ".names", *DECLARATION_SUFFIXES, *IMAGE_SUFFIXES)


def read_folders(
    roots: Sequence[Path], needed: Collection[str] = SPLITS, reader_version: int = READER_VERSION
) -> Dataset:
    """Only the images of the `needed` splits are opened, so the others' may be absent."""
    dataset = Dataset([], {}, {}, source=" ".join(map(str, roots)), reader_version=reader_version)
    sources: list[Annotations] = []
    for root, view in zip(roots, views_of_roots(roots), strict=True):
        sources += read_tree(dataset, Tree(root, reader_version), view)

    dataset.classes = class_names(sources)
    given = {annotations.split for annotations in sources}
    if "val" not in given:  # readers/holdout.py then takes them from train
        dataset.lacking = {"val", "test"} if given == {None} else {"val"}
        needed = SPLITS
        if dataset.unread:
            unread = first_few(dataset.unread, 3)
            dataset.notes.append(f"not read, but may define a split: {unread}")
    if any(annotations.demo for annotations in sources):
        dataset.label = "[demo]"
        dataset.notes.append("these are the demo's drawn scenes, and not MAVREC")

    downloaded = [each for each in sources if any(frame.parts for frame in each.frames)]
    kept = []
    for annotations in sources:
        annotations.split = annotations.split or "train"
        if downloaded and annotations not in downloaded:  # if none is, check_images names them
            dataset.notes.append(f"{annotations.path}: its images are absent, so it is left out")
        elif annotations.split in needed:
            kept.append(annotations)
            dataset.notes += leave_out_unlabelled(annotations, reader_version)

    check_images(kept)
    for annotations in sorted(kept, key=lambda each: SPLITS.index(each.split)):
        add_frames(dataset, annotations)
    for frames in dataset.splits.values():
        name_folders(frames, reader_version)
    return dataset


def views_of_roots(roots: Sequence[Path]) -> list[str | None]:
    """Two folders are the two views. One folder's own paths say which views it holds."""
    if len(roots) == 1:
        return [None]
    if len(roots) > 2:
        raise Problem("give one data folder, or two: the ground one and then the aerial one")
    first, second = roots
    if view_of(first.resolve().name) == "aerial" or view_of(second.resolve().name) == "ground":
        raise Problem(f"{first} {second}: give the ground folder first and the aerial one second")
    if len({split_of_root(first), split_of_root(second)} - {None}) == 2:
        advice = "if these are splits, give the folder that holds both"
        raise Problem(f"{first} {second}: two folders are read as two views; {advice}")
    return ["ground", "aerial"]


def read_tree(dataset: Dataset, tree: Tree, view: str | None) -> list[Annotations]:
    """Read one folder's annotations, and set each frame's view, to `view` if that is given."""
    sources = best_format(tree)
    if tree.reader_version > 2:
        sources = [part for annotations in sources for part in divide(annotations)]
    notes = list(dict.fromkeys(tree.notes))
    if not sources:
        cause = "found no COCO, YOLO, Pascal VOC, VisDrone or Florence-2 annotations with images"
        nearest = [f"the closest candidate is {path}" for path in tree.unread(labels_too=True)[:1]]
        raise Problem("; ".join([f"{tree.root}: {cause}", *nearest, *notes]))
    dataset.notes += notes
    used = {frame.parts for frame in frames_in(sources)}
    unused = ["/".join(image) for image in tree.ending(*IMAGE_SUFFIXES) if image not in used]
    if unused:
        cause = f"{len(unused):,} images have no labels or are in no split, and are left out"
        dataset.notes.append(f"{cause}: {first_few(unused, 3)}")
    dataset.files += [*map(tree.path, tree.ending(*INPUT_SUFFIXES) + tree.coco_files), *tree.read]
    if not {"train", "val"} <= {annotations.split for annotations in sources}:
        dataset.unread += tree.unread(labels_too=False)

    kept = []
    for annotations in sources:
        if not tree.is_export:  # an export's folder may have any name, such as `test`
            annotations.split = annotations.split or split_of_root(tree.root)
        set_views(annotations.frames, tree, view)
        if annotations.split != "test" or images_with_boxes([annotations]):
            kept.append(annotations)
        else:  # a benchmark often publishes its test images alone
            dataset.notes.append(f"{annotations.path}: it has no boxes, so it is left out")
    return kept


def set_views(frames: list[Frame], tree: Tree, given: str | None) -> None:
    """A view comes from the command line, the file names, the folders or the root's name. A word
    that only some of the frames have is a class's name, such as `drone`, and no view."""
    views = [view_of(frame.path.name) or "" for frame in frames]
    if given or set(views) != {"aerial", "ground"} or tree.reader_version < 3:
        views = [given or frame.view for frame in frames]
    if not all(views):
        views = [view_of(tree.root.resolve().name) or "main"] * len(frames)
    for frame, view in zip(frames, views, strict=True):
        frame.view = view


def best_format(tree: Tree) -> list[Annotations]:
    """Read the first format that has a train split, or else the one with the most labelled images,
    since data sets are often converted only in part."""
    readers = [find_yolo] if tree.yaml else READERS
    if tree.reader_version < 3:
        readers = sorted(readers, key=lambda reader: reader is find_visdrone)
    best: list[Annotations] = []
    others: list[Annotations] = []
    for reader in readers:
        earlier_notes = len(tree.notes)
        try:
            sources = reader(tree)
        except Problem as problem:
            if not best:
                raise
            tree.notes[earlier_notes:] = [f"not read: {problem}"]
            continue
        if tree.reader_version < 3 and not best and any(each.split is None for each in sources):
            return sources
        if not best or is_better(sources, best):
            best, others = sources, others + best
        else:
            others += sources
            del tree.notes[earlier_notes:]
        has_most_images = 2 * len(frames_in(best)) >= len(tree.ending(*IMAGE_SUFFIXES))
        if has_train(best) and (has_most_images or tree.reader_version < 3):
            break
    if others:
        tree.notes.append(f"{others[0].path}: its labels in a second format are not read")
    if tree.reader_version > 2:
        tree.notes += check_background(best, others)
    return best


def check_background(best: list[Annotations], others: list[Annotations]) -> list[str]:
    """An image without a label file is no background if another format has boxes on it."""
    labelled_elsewhere = {frame.path for frame in frames_in(others) if len(frame.boxes)}
    names = []
    for annotations in best:
        for frame in annotations.background:
            frame.labelled = frame.path not in labelled_elsewhere
            if frame.labelled:
                names.append(frame.name)
    cause = f"{len(names):,} images have no label file, so they count as background"
    return [f"{cause}: {first_few(names, 3)}"] if names else []


def is_better(later: list[Annotations], best: list[Annotations]) -> bool:
    """A train split gives way only to one with the same images and far more labelled ones."""
    count, to_beat = images_with_boxes(later), len(frames_in(best))
    if not has_train(best):
        return has_train(later) or count > to_beat
    missing = {frame.path for frame in frames_in(best)} - {frame.path for frame in frames_in(later)}
    return has_train(later) and not missing and count > 2 * to_beat


def divide(annotations: Annotations) -> list[Annotations]:
    """A file with no split of its own may hold several, if every image's folder names one."""
    if annotations.split:
        return [annotations]
    frames_of = defaultdict(list)
    for frame in annotations.frames:
        folders = [re.sub("(?<=[a-z])(?=[A-Z])", " ", folder) for folder in frame.parts[:-1]]
        frames_of[split_of(*filter(is_split_name, folders))].append(frame)
    if None in frames_of or "train" not in frames_of or len(frames_of) < 2:
        return [annotations]
    return [replace(annotations, frames=its, split=split) for split, its in frames_of.items()]


def has_train(sources: list[Annotations]) -> bool:
    return any(annotations.split == "train" for annotations in sources)


def frames_in(sources: list[Annotations]) -> list[Frame]:
    return [frame for annotations in sources for frame in annotations.frames]


def images_with_boxes(sources: list[Annotations]) -> int:
    return sum(len(frame.boxes) > 0 for frame in frames_in(sources))


def leave_out_unlabelled(
    annotations: Annotations, reader_version: int = READER_VERSION
) -> list[str]:
    count = sum(not frame.labelled for frame in annotations.frames)
    if not count or reader_version == 1:
        return []
    share = f"{count:,} of its {len(annotations.frames):,} images"
    annotations.frames = [frame for frame in annotations.frames if frame.labelled]
    return [f"{annotations.path}: {share} are unlabelled, and left out of training and scoring"]


def add_frames(dataset: Dataset, annotations: Annotations) -> None:
    """Check and clip the boxes, renumber the labels as the data set's, and add the frames."""
    if dataset.reader_version == 1:  # those runs counted difficult objects like any other
        for frame in annotations.frames:
            frame.difficult[:] = False
    else:
        dataset.notes += check_sizes(annotations, dataset.reader_version)
        check_boxes(annotations)
    dataset.notes += clip_boxes(annotations) + drop_empty_boxes(annotations)

    split = str(annotations.split)
    label_of = {name: label for label, name in enumerate(dataset.classes)}
    new_labels = np.array([label_of.get(name, -1) for name in annotations.categories], dtype=int)
    frames = dataset.splits.setdefault(split, [])
    for frame in annotations.frames:
        frame.labels = new_labels[frame.labels]
        dataset.category_ids[split, frame.view] = annotations.categories
        frames.append(frame)
    frames.sort(key=lambda frame: frame.view)
