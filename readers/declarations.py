"""Assigns each image to a split, in the formats that have one label file for each image.

data.yaml or obj.data decides first, then lists such as VOC's ImageSets, and last the folder names.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from readers.finder import Finder, Key, Parts, nearest, split_path
from readers.layout import IMAGE_SUFFIXES, Tree, walk
from readers.words import SPLIT_WORDS, fold, split_of, stem_of, view_of
from runtime.cli import Problem, first_few
from runtime.files import read_text

PARALLEL_FOLDERS = ("images", "labels", "annotations", "jpegimages")
OTHER_VOC_TASKS = {"Layout", "Segmentation", "Action"}
LIST_NAMES = SPLIT_WORDS | {"trainval": "trainval"}

Names = dict[int, str]  # of the classes, by number


@dataclass
class Declaration:
    source: Parts  # a data.yaml or obj.data, or a folder of lists
    scope: Parts  # the folder to which it applies
    entries: dict[str, list[Parts]] = field(default_factory=dict)  # each split's folders and lists
    names: Names = field(default_factory=dict)


def key_of(parts: Parts) -> Key:
    """The key that an image shares with its label file, as in images/a.jpg and labels/a.txt."""
    folders = [fold(part) for part in parts[:-1] if part.lower() not in PARALLEL_FOLDERS]
    return *folders, stem_of(parts[-1])


class Splits:
    """`files` maps each key to its image, or to its label file if the image is missing."""

    def __init__(self, tree: Tree, files: dict[Key, Parts], yamls: Sequence[Declaration]) -> None:
        self.tree = tree
        self.files = files
        self.keys = {parts: key for key, parts in files.items()}
        self.finder = Finder(files.items(), tree.reader_version)
        self.found: dict[Key, tuple[str, Declaration]] = {}
        self.declared: set[tuple[Parts, str]] = set()  # the splits that are declared in each scope
        self.apply(yamls)
        self.apply(self.lists())

    def of(self, key: Key, label: Parts) -> str | None:
        if key in self.found:
            return self.found[key][0]
        split = split_of(*self.files[key][:-1]) or split_of(*label[:-1])
        return None if self.is_declared(self.files[key], split) else split

    def class_names(self, key: Key) -> Names:
        return self.found[key][1].names if key in self.found else {}

    def is_declared(self, parts: Parts, split: str | None) -> bool:
        return any((parts[:depth], split) in self.declared for depth in range(len(parts) + 1))

    def lists(self) -> list[Declaration]:
        """Lists such as train.txt, for the splits that are not declared yet."""
        by_folder: dict[Parts, Declaration] = {}
        for parts in self.tree.ending(".txt"):
            folder = parts[:-1]
            split = LIST_NAMES.get(Path(parts[-1]).stem.lower().removeprefix("autosplit_"))
            if not split or key_of(parts) in self.files or OTHER_VOC_TASKS.intersection(folder):
                continue
            if not self.is_declared(folder, split):
                scope = folder[: folder.index("ImageSets")] if "ImageSets" in folder else folder
                declaration = by_folder.setdefault(folder, Declaration(folder, scope))
                declaration.entries.setdefault(split, []).append(parts)
        return list(by_folder.values())

    def apply(self, declarations: Sequence[Declaration]) -> None:
        """These declarations must agree with each other. Those of an earlier call override them."""
        for declaration in declarations:
            self.tree.read.add(self.tree.path(declaration.source))
            for entries in declaration.entries.values():
                for entry in entries:
                    self.finder.claim(self.paths_in(entry))
        found: dict[Key, tuple[str, Declaration]] = {}
        for declaration in declarations:
            for key, split in self.read(declaration).items():
                other_split, other = found.setdefault(key, (split, declaration))
                both_name = other.names and declaration.names
                if other_split != split or (both_name and other.names != declaration.names):
                    both = " and ".join(str(self.tree.path(d.source)) for d in (other, declaration))
                    what = "classes" if split == other_split else "split"
                    cause = f"disagree on the {what} of {'/'.join(self.files[key])}"
                    raise Problem(f"{both} {cause}; move one away")
                self.declared.add((declaration.scope, split))
        self.found = found | self.found

    def read(self, declaration: Declaration) -> dict[Key, str]:
        """An image that is in train and another split leaves train, unless that would empty it."""
        keys: dict[str, set[Key]] = defaultdict(set)
        for split, entries in declaration.entries.items():
            for entry in entries:
                keys[split] |= self.keys_in(entry)
        if not keys["train"]:
            keys["train"] = keys["trainval"] - keys["val"]
        if not keys["val"]:
            keys["val"] = keys["trainval"] - keys["train"]
        if self.tree.is_export and keys["val"] == keys["train"] and not keys["test"]:
            return {}  # an export with no splits has these keys only because Ultralytics needs them

        splits = dict.fromkeys(keys["train"], "train")
        for split in ("test", "val"):
            twice = len(keys[split] & splits.keys())
            choice = "train" if keys["train"] and keys[split] >= keys["train"] else split
            if choice == split:
                splits |= dict.fromkeys(keys[split], split)
            if twice:
                note = f"{twice:,} {split} images are in two splits, and are read only as {choice}"
                self.tree.notes.append(f"{self.tree.path(declaration.source)}: {note}")
        return splits

    def paths_in(self, entry: Parts) -> list[Parts]:
        """A folder's files, or the lines of a list."""
        if self.tree.path(entry).is_dir():
            return [entry + parts for parts in walk(self.tree.path(entry))]
        paths = []
        for line in read_text(self.tree.path(entry)).splitlines():
            name = line.strip().strip('"')
            if name:
                suffix = "" if name.lower().endswith(IMAGE_SUFFIXES) else ".jpg"
                paths.append(split_path(name + suffix))
        return paths

    def keys_in(self, entry: Parts) -> set[Key]:
        path = self.tree.path(entry)
        if path.is_dir():
            return set(map(key_of, self.paths_in(entry))) & self.files.keys()
        keys: set[Key] = set()
        absent = []
        for written in self.paths_in(entry):
            matches = self.resolve(written, entry)
            keys.update(self.keys[parts] for parts in matches)
            if not matches:
                absent.append("/".join(written))
        if keys:
            self.tree.read.add(path)
        if absent and not keys and split_of(entry[-1]) == "train":
            raise Problem(f"{path}: none of its lines is a labelled image: {first_few(absent, 3)}")
        if absent:
            cause = f"lists {len(absent):,} images that are absent or unlabelled"
            self.tree.notes.append(f"{path} {cause}: {first_few(absent, 3)}")
        return keys

    def resolve(self, written: Parts, source: Parts) -> list[Parts]:
        """For each view, the image that matches most of the path and is nearest to the list."""
        matches = self.finder.find(written, key_of(written), source, source[:-1], bool)
        matches = nearest(matches, lambda file: split_of(*file[:-1]) == split_of(source[-1]))
        if len({view_of(*file[:-1]) for file in matches}) < len(matches):
            line, both = "/".join(written), " or ".join(map("/".join, matches[:2]))
            raise Problem(f"{self.tree.path(source)}: '{line}' could be {both}; give its folder")
        return matches
