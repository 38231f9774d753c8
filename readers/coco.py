"""Finds a folder's COCO files, and the images that they refer to."""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from readers.checks import reading
from readers.coco_file import is_coco, read_coco
from readers.finder import Parts, nearest, shared_depth, split_path
from readers.frames import Annotations, Frame
from readers.layout import Tree
from readers.words import MAVREC_NAME, fold, is_split_name, split_of, view_of, words_in
from runtime.cli import Problem, first_few
from runtime.files import read_json

OTHER_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")  # in COCO's own download


def find_coco(tree: Tree) -> list[Annotations]:
    files, skipped = {}, []
    for source in tree.ending(".json"):
        try:
            content = None if source[-1].startswith(OTHER_TASKS) else read_json(tree.path(source))
        except Problem as problem:
            if split_of(*source):
                raise
            skipped.append(str(problem))
            continue
        if is_coco(content) and first_box(content).keys() & {"caption", "bbox"} != {"caption"}:
            files[source] = content
        else:
            skipped.append(f"{'/'.join(source)} (not COCO boxes)")
    return one_for_each_split(tree, files, skipped)


def first_box(coco: Any) -> dict[str, Any]:
    match coco.get("annotations"):
        case [dict() as first, *_]:
            return first
    return {}


def one_for_each_split(
    tree: Tree, files: dict[Parts, Any], skipped: list[str]
) -> list[Annotations]:
    """Read one of `files`, which are already parsed as COCO, for each split and view."""
    names = {}
    for source, coco in files.items():
        with reading(tree.path(source)):
            paths = [split_path(str(image.get("file_name"))) for image in coco.get("images", [])]
        tree.images.claim(paths)
        tree.coco_files.append(source)
        names[source] = {path[-1:] for path in paths}

    def is_fallback(source: Parts) -> bool:
        is_merged = any("merged" in words_in(part) for part in source)
        return is_merged or bool(first_box(files[source]).get("keypoints"))

    def precedence(source: Parts) -> tuple[bool, ...]:
        return not split_of(*source), is_fallback(source), not view_of(*source)

    found: dict[tuple[str | None, str | None], Annotations] = {}
    names_read: dict[str | None, set[Parts]] = defaultdict(set)  # in each split
    for source in sorted(files, key=precedence):
        path, split, view = tree.path(source), split_of(*source), view_of(*source)
        is_trainval = not split and "trainval" in words_in(source[-1]) and not names_read["val"]
        split = "train" if is_trainval else split
        earlier = found.get((split, view))
        may_repeat = is_trainval or is_fallback(source) or not (view or earlier)
        if not split and any(annotations.split for annotations in found.values()):
            skipped.append(f"{'/'.join(source)} (no split in its path)")
        elif may_repeat and names[source] & names_read[split]:
            skipped.append(f"{'/'.join(source)} (other files annotate its images)")
        elif not earlier:
            found[split, view] = read_with_images(tree, source, files[source])
            found[split, view].split = split
            names_read[split] |= names[source]
        elif not filecmp.cmp(earlier.path, path, shallow=False):
            cause = "differ, but annotate the same split and view; move one away"
            raise Problem(f"{earlier.path} and {path} {cause}")
    if skipped:
        tree.notes.append(f"not read: {first_few(skipped)}")
    for annotations in found.values():
        look_in_other_splits(tree, annotations, list(found.values()))
    return list(found.values())


def read_with_images(tree: Tree, source: Parts, content: Any) -> Annotations:
    """The COCO `content` of the file `source` -> frames, each with its image file if it exists."""
    annotations, _ = read_coco(tree.path(source), content)
    annotations.split = split_of(*source)
    tree.read.add(annotations.path)
    for frame in annotations.frames:
        if not frame.name:
            raise Problem(f"{annotations.path}: the image {frame.id!r} has no file_name")
        image = find_image(tree, frame.name, source)
        if image:
            attach(tree, frame, image, source)
    return annotations


def attach(tree: Tree, frame: Frame, image: Parts, source: Parts = ()) -> None:
    """Set a frame's image file, and its view from the annotation file, folder or file name."""
    frame.path, frame.parts = tree.path(image), image
    mavrec = MAVREC_NAME.search(image[-1])
    clip = mavrec["clip"] if mavrec else ""
    frame.view = view_of(*source) or view_of(*image[:-1]) or view_of(clip) or ""


def find_image(tree: Tree, name: str, source: Parts) -> Parts | None:
    """The image that the annotation file `source` means by `name`. The longest match of the path
    wins, and then the image nearest to `source`."""
    written = split_path(name)

    def is_allowed(image: Parts) -> bool:
        """Never an image of another split or view, unless the name itself says so."""
        for meaning_of in (split_of, view_of):
            images, sources = meaning_of(*image[:-1]), meaning_of(*source)
            if images and sources and images not in (sources, meaning_of(*written[:-1])):
                return False
        return True

    def closeness(image: Parts) -> tuple[int, int, bool, bool]:
        same_split = split_of(*image[:-1]) == split_of(*source)
        same_view = view_of(*image[:-1]) == view_of(*source)
        depth = shared_depth(image, source)
        directly_below = len(image) == depth + len(written)
        same_case = image[-1] == written[-1]
        return same_split + same_view, depth, directly_below, same_case

    key = tuple(map(fold, written))
    images = nearest(tree.images.find(written, key, source, (), is_allowed), closeness)
    for other in images[1:]:
        if not filecmp.cmp(tree.path(images[0]), tree.path(other), shallow=False):
            cause = f"'{name}' could be {'/'.join(images[0])} or {'/'.join(other)}"
            raise Problem(f"{tree.path(source)}: {cause}; put its folder in its file_name")
    return images[0] if images else None


def look_in_other_splits(tree: Tree, annotations: Annotations, others: list[Annotations]) -> None:
    """The images of val.json may lie in train/. Use them if no other annotation file does."""
    if any(frame.parts for frame in annotations.frames):
        return
    source = tree.parts_of(annotations.path)
    view = (view_of(*source) or "",)
    used = {frame.parts for other in others for frame in other.frames}
    with suppress(Problem):  # a name that could be two files
        images = [find_image(tree, frame.name, view) or () for frame in annotations.frames]
        if all(images) and used.isdisjoint(images):
            for frame, image in zip(annotations.frames, images, strict=True):
                attach(tree, frame, image, source)


def find_images_for(annotations: Annotations, folders: Sequence[Path]) -> None:
    """Find the images of a single COCO file, beside it or below `folders`. Some may be absent."""
    trees = [Tree(folder) for folder in folders]
    *folders_above, name = annotations.path.resolve().parts
    source = (*filter(is_split_name, folders_above[-2:]), name)
    for frame in annotations.frames:
        beside = annotations.path.parent / frame.name.replace("\\", "/")
        if beside.is_file():
            frame.path = beside
        for tree in trees:
            with suppress(Problem):  # a name that could be two files
                image = find_image(tree, frame.name, source)
                frame.path = tree.path(image) if image else frame.path
