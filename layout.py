"""A folder as someone downloaded, exported or rearranged it -> its annotations by split, and each frame's file.

No path is fixed. Splits and views come from the words in a path, and images are found by name below the root.
To read a new layout or format, add a function to READERS.
"""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import formats
from cli import Problem, some
from dataset import Annotations, Frame
from files import read_json

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
WORDS = {
    "split": {"train": "train", "training": "train", "test": "test", "testing": "test"}
    | dict.fromkeys(["val", "valid", "validation"], "val"),
    "view": dict.fromkeys(["aerial", "aerialview", "drone", "droneview", "uav"], "aerial")
    | dict.fromkeys(["ground", "groundview"], "ground"),
}
MAVREC_NAME = re.compile(r"scene_(\d+)_(.+)_(\d{6})\.\w+$", re.IGNORECASE)

Parts = tuple[str, ...]  # a path below the root


@cache
def meaning(kind: str, name: str) -> str | None:
    """The one split or view that a file's or a folder's name speaks of."""
    words = re.findall(r"[a-z]+", re.sub(r"ground.?truth", "", name.lower()))
    found = {WORDS[kind][word] for word in words if word in WORDS[kind]}
    return found.pop() if len(found) == 1 else None


def named(kind: str, parts: Sequence[str]) -> str | None:
    """The split or view of a path. The word nearest the file wins."""
    return next(filter(None, (meaning(kind, part) for part in reversed(parts))), None)


def fold(name: str) -> str:
    """Copying between systems changes a name's case and how its accents are stored."""
    return unicodedata.normalize("NFC", name).lower()


def walk(root: Path) -> Iterator[Parts]:
    """Every visible file below `root`, through links, in a fixed order."""
    above: dict[str, set[str]] = {str(root): set()}
    for folder, folders, files in os.walk(root, followlinks=True):
        ancestors = above.pop(folder)
        if (real := os.path.realpath(folder)) in ancestors:  # a link that loops
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        above |= {os.path.join(folder, name): ancestors | {real} for name in folders}
        prefix = Path(folder).relative_to(root).parts
        yield from ((*prefix, name) for name in sorted(files) if not name.startswith("."))


class Tree:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise Problem(f"{root}: not a folder")
        self.root, self.files = root, list(walk(root))
        self.notes: list[str] = []
        self.images: dict[Parts, list[Parts]] = defaultdict(list)  # by every ending of their path
        for parts in self.ending(*IMAGE_SUFFIXES):
            folded = tuple(map(fold, parts))
            for start in range(len(parts)):
                self.images[folded[start:]].append(parts)

    def ending(self, *suffixes: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower().endswith(suffixes)]

    def path(self, parts: Parts) -> Path:
        return self.root.joinpath(*parts)

    def find_image(self, name: str, source: Parts) -> Parts | None:
        """The file that the annotation file `source` means by `name`: the longest match of its path, never in a
        folder of another split or view unless `name` says so, and then the nearest to `source`."""
        written = tuple(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
        wanted = tuple(map(fold, written))

        def fits(parts: Parts, kind: str) -> bool:
            found, own = named(kind, parts[:-1]), named(kind, source)
            return found is None or own is None or found in (own, named(kind, wanted[:-1]))

        def closeness(parts: Parts) -> tuple[int, int, bool, bool]:
            shared = len(os.path.commonprefix([parts, source]))
            agreed = sum(named(kind, parts[:-1]) == named(kind, source) for kind in WORDS)
            return agreed, shared, len(parts) == shared + len(wanted), parts[-1] == written[-1]

        for start in range(len(wanted)):
            found = [parts for parts in self.images.get(wanted[start:], ()) if all(fits(parts, k) for k in WORDS)]
            if len(found) > 1:
                best = max(map(closeness, found))
                found = [parts for parts in found if closeness(parts) == best]
            for other in found[1:]:
                if not filecmp.cmp(self.path(found[0]), self.path(other), shallow=False):
                    both = f"{'/'.join(found[0])} or {'/'.join(other)}"
                    raise Problem(f"{self.path(source)}: '{name}' could be {both}; put its folder in its file_name")
            if found:
                return found[0]
        return None

    def attach(self, frame: Frame, image: Parts, source: Parts) -> None:
        """Give a frame its file, its view, and its moment if its name is MAVREC's."""
        frame.path = self.path(image)
        frame.view = named("view", source) or named("view", image[:-1]) or ""
        if match := MAVREC_NAME.search(image[-1]):
            frame.moment = f"scene {int(match[1])} frame {int(match[3])}"
            frame.view = frame.view or meaning("view", match[2]) or ""

    def read_coco(self, source: Parts, content: Any) -> Annotations:
        """The COCO content of the file `source` -> frames with their files. data.py lists those that have none."""
        annotations, _ = formats.read_coco(self.path(source), content)
        for frame in annotations.frames:
            if not frame.name:
                raise Problem(f"{annotations.path}: the image {frame.id!r} has no file_name")
            if image := self.find_image(frame.name, source):
                self.attach(frame, image, source)
        return annotations


def coco_files(tree: Tree) -> Iterator[tuple[str | None, Annotations]]:
    candidates = tree.ending(".json")
    with_split = [parts for parts in candidates if named("split", parts)]
    seen: dict[tuple[str | None, str | None], Path] = {}
    passed_over = []
    for group in (with_split, [parts for parts in candidates if not named("split", parts)]):
        if seen:  # files with no split in their path are read only where no file has one
            break
        for source in group:
            path, place = tree.path(source), (named("split", source), named("view", source))
            if not formats.is_coco(content := read_json(path)):
                passed_over.append("/".join(source))
            elif (first := seen.setdefault(place, path)) == path:
                yield place[0], tree.read_coco(source, content)
            elif not filecmp.cmp(first, path, shallow=False):
                raise Problem(f"{first} and {path} differ, and annotate the same split and view; move one away")
    if passed_over:
        tree.notes.append(f"not COCO annotations, and so not read: {some(passed_over)}")


def label_key(parts: Parts) -> Parts:
    """What an image and its label file share, when they lie side by side or in twin folders."""
    twins = ("images", "labels", "annotations", "jpegimages")
    return *(fold(part) for part in parts[:-1] if part.lower() not in twins), fold(Path(parts[-1]).stem)


def is_split_list(parts: Parts) -> bool:
    return Path(parts[-1]).stem.lower() in WORDS["split"]


def listed_splits(tree: Tree) -> dict[tuple[str | None, str], set[str | None]]:
    """From VOC's ImageSets/Main/train.txt or YOLO's train.txt: the splits that list each (view, image's stem)."""
    listed = defaultdict(set)
    for parts in filter(is_split_list, tree.ending(".txt")):
        if not {"Layout", "Segmentation", "Action"} & set(parts):  # VOC's other tasks
            with formats.reading(path := tree.path(parts)):
                lines = path.read_text(encoding="utf-8-sig").splitlines()
            for name in (fold(PureWindowsPath(line.strip()).name) for line in lines):
                stem = Path(name).stem if name.endswith(IMAGE_SUFFIXES) else name
                listed[named("view", parts), stem].add(named("split", parts))
    return listed


def labelled_images(
    tree: Tree, files: Sequence[Parts], read: Callable[[Parts, dict[str, int | str]], Frame], backgrounds: bool
) -> Iterator[tuple[str | None, Annotations]]:
    """For formats with a label file an image. With `backgrounds`, an image without one is read as having no boxes."""
    labels, images = {label_key(parts): parts for parts in files}, dict[Parts, Parts]()
    for parts in tree.ending(*IMAGE_SUFFIXES):
        if images.setdefault(key := label_key(parts), parts) != parts and key in labels:
            raise Problem(f"{tree.path(labels[key])}: two images have this name, so it could label either")
    folders = {key[:-1] for key in labels.keys() & images.keys()}
    if not folders:
        return
    folders |= {key[:-1] for key, parts in labels.items() if named("split", parts[:-1]) and "ImageSets" not in parts}
    keys = {key for key in [*labels, *(images if backgrounds else ())] if key[:-1] in folders}
    if unlabelled := ["/".join(parts) for key, parts in images.items() if key not in keys]:
        tree.notes.append(f"images with no labels, and so left out: {some(unlabelled)}")

    listed, splits = listed_splits(tree), dict[str | None, Annotations]()
    for key in sorted(keys):
        label, image = labels.get(key) or images[key], images.get(key) or labels[key]
        lists = listed.get((named("view", image[:-1]), key[-1])) or listed.get((None, key[-1]), set())
        split = named("split", image[:-1]) or (next(iter(lists)) if len(lists) == 1 else None)
        annotations = splits.setdefault(split, Annotations(tree.path(label[:-1]), [], {}))
        annotations.frames.append(frame := read(label, annotations.categories))
        frame.id, frame.name = len(annotations.frames), "/".join(image)
        if key in images:
            tree.attach(frame, image, ())
    if len(splits) > 1 and (unplaced := splits.pop(None, None)):
        tree.notes.append(f"in no split, or in two, and so left out: {some([f.name for f in unplaced.frames])}")
    yield from splits.items()


def voc_files(tree: Tree) -> Iterator[tuple[str | None, Annotations]]:
    return labelled_images(tree, tree.ending(".xml"), lambda parts, ids: formats.read_voc(tree.path(parts), ids), False)


def yolo_files(tree: Tree) -> Iterator[tuple[str | None, Annotations]]:
    class_lists = tree.ending("data.yaml", "dataset.yaml") or tree.ending(".yaml", ".yml", "classes.txt", ".names")
    names_in = cache(lambda parts: formats.read_yolo_names(tree.path(parts)))

    def read(label: Parts, categories: dict[str, int | str]) -> Frame:
        if not class_lists:
            raise Problem(f"{tree.root}: YOLO labels need their class names, in a data.yaml or a classes.txt")
        names = names_in(max(class_lists, key=lambda parts: len(os.path.commonprefix([parts, label]))))
        return formats.read_yolo(tree.path(label) if label[-1].lower().endswith(".txt") else None, names, categories)

    others = re.compile(r"(readme|licen[cs]e|classes|notes)\b", re.IGNORECASE)
    labels = [parts for parts in tree.ending(".txt") if not is_split_list(parts) and not others.match(parts[-1])]
    return labelled_images(tree, labels, read, backgrounds=True)


READERS = [coco_files, voc_files, yolo_files]


def read_folder(root: Path) -> tuple[list[tuple[str, Annotations]], list[str]]:
    """Each split's annotations, from the first reader that finds any, and notes on what was passed over."""
    tree = Tree(root)
    default = WORDS["split"].get(root.resolve().name.lower(), "train")
    for reader in READERS:
        if found := [(split or default, annotations) for split, annotations in reader(tree)]:
            return found, tree.notes
    raise Problem("; ".join([f"{root}: found no COCO, YOLO or Pascal VOC annotations with images", *tree.notes]))
