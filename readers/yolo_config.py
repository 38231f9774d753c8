"""Reads a YOLO data set's splits and class names from Ultralytics' data.yaml or darknet's obj.data,
or its class names alone from classes.txt."""

import os
import posixpath
import re
from itertools import product
from pathlib import Path

import yaml

from readers.declarations import Declaration, Names
from readers.finder import Parts, around, nearest, shared_depth
from readers.layout import Tree, walk
from readers.words import SPLIT_WORDS, is_split_name
from runtime.cli import Problem
from runtime.files import read_text

CLASS_LIST_ENDINGS = ("classes.txt", ".names", ".labels")
USUAL_NAMES = ("data.yaml", "dataset.yaml")
EMPTY = ("", "null", "~")


def read_declaration(tree: Tree, source: Parts) -> Declaration:
    """Another program's file gives a declaration with neither names nor entries."""
    declaration = Declaration(source, scope=source[:-1])
    path = tree.path(source)
    if not re.search(r"^\W{0,2}(names|train)\W?\s*[:=]", read_text(path, "replace"), re.M | re.I):
        return declaration
    if path.suffix == ".data":
        content = dict(re.findall(r"^\s*(\w+)\s*=\s*(.*\S)", read_text(path), re.MULTILINE))
        names_file = locate(content.get("names", ""), [path.parent, tree.root])
        names = read_names(tree.path(tree.include(names_file))) if names_file else None
    else:  # BaseLoader reads every value as text, so a class `no` or `007` keeps its name
        content = next(yaml.load_all(read_text(path), yaml.BaseLoader))
        names = content.get("names")
    if isinstance(names, list | dict):
        for number, name in enumerate(names) if isinstance(names, list) else names.items():
            if not isinstance(name, str):
                raise ValueError(f"the class {number}'s name is not text")
            declaration.names[int(number)] = name

    entries = []
    for key, value in content.items():
        for written in value if isinstance(value, list) else [value]:
            if key.lower() in SPLIT_WORDS and isinstance(written, str) and written not in EMPTY:
                entries.append((key, written))
    places = locate_all(tree, path, [written for _, written in entries], content.get("path"))
    absent = []
    for (key, written), place in zip(entries, places, strict=True):
        if place is None:
            absent.append(f"{path}: its {key} path, {written}, does not exist in this data set")
        else:
            declaration.entries.setdefault(SPLIT_WORDS[key.lower()], []).append(tree.include(place))

    if "kpt_shape" in content:
        if declaration.entries or path.name in USUAL_NAMES:
            raise ValueError("these are pose labels, not boxes")
        declaration.names = {}
    if declaration.names or declaration.entries:
        tree.notes += absent
    return declaration


def resolved(folder: Path, written: object) -> Path:
    return Path(os.path.abspath(folder / str(written).strip().replace("\\", "/")))


def is_inside(path: Path, folders: list[Path]) -> bool:
    return any(path.is_relative_to(os.path.abspath(folder)) for folder in folders)


def locate(written: str, folders: list[Path]) -> Path | None:
    """Resolve a declared path, which may come from another machine, to the longest end of it that
    exists in one of `folders`. A split's folder, such as `val`, is never cut off."""
    pieces = written.strip().replace("\\", "/").split("/")
    found = []
    for start in range(len(pieces)):
        if pieces[start:] != [""] and not (start and is_split_name(pieces[start - 1])):
            found += [resolved(folder, "/".join(pieces[start:])) for folder in folders]
    found = list(filter(os.path.exists, found))
    # Roboflow's ../train means the one beside its data.yaml.
    return min(found, key=lambda path: not is_inside(path, folders), default=None)


def locate_all(tree: Tree, file: Path, paths: list[str], base: object) -> list[Path | None]:
    """A copied data set's yaml may still lead to the original, by its `path:`, which is `base`, or
    by each of its paths. If any of them is found in the copy, none is read from the original."""
    folders = [file.parent, tree.root]
    original = resolved(file.parent, base or "")
    if base and os.path.isdir(original):
        nearby = [*folders, resolved(file.parent, "..")] if tree.rules > 2 else []
        folders.insert(0, copy_of(original, paths, nearby))
        if not folders[0].samefile(original):
            tree.notes.append(f"{file}: the copy in {folders[0]} is read, and not {original}")
    places = [locate(written, folders) for written in paths]
    if tree.rules < 3:
        return places
    for place in places:
        if tree.yaml and place and place.is_file():  # the images of a list may lie anywhere
            lines = read_text(place).replace("\\", "/").splitlines()
            listed = {locate(each, folders) for each in set(map(posixpath.dirname, lines))}
            for folder in sorted({each or folders[0].absolute() for each in listed}):
                tree.include(folder)
    originals = []
    for number, (written, place) in enumerate(zip(paths, places, strict=True)):
        named = resolved(folders[0], written)
        if place and os.path.exists(named) and not named.samefile(place):
            if is_copy(place, named):
                shared = shared_depth(named.parts[::-1], place.parts[::-1])
                originals.append(named.parents[shared - 1])
            elif Path(written).is_absolute():  # `place` only has the same name
                places[number] = named
    for number, place in enumerate(places):
        if place and is_inside(place, originals) and not is_inside(place, folders):
            places[number] = None
    return places


def is_copy(path: Path, original: Path) -> bool:
    """Whether it is a list, or a folder with some of the original's file names."""
    return os.path.exists(path) and (path.is_file() or bool({*walk(path)} & {*walk(original)}))


def copy_of(original: Path, paths: list[str], folders: list[Path]) -> Path:
    """A folder whose path ends as that of `original` does, and which has a copy of a split."""
    targets = [resolved(original, written) for written in paths]
    targets = [each for each in targets if original in each.parents and os.path.exists(each)]
    for folder, start, target in product(folders, range(1, len(original.parts) + 1), targets):
        copy = folder.joinpath(*original.parts[start:])
        if is_copy(copy / target.relative_to(original), target):
            return copy
    return original


def read_names(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).rstrip().splitlines()]


class ClassLists:
    """The class names for labels that no declaration lists."""

    def __init__(self, tree: Tree, declarations: list[Declaration]) -> None:
        self.tree = tree
        self.declared = {each.source: each.names for each in declarations if each.names}
        self.sources = sorted([*tree.ending(*CLASS_LIST_ENDINGS), *self.declared])

    def names_in(self, source: Parts) -> Names:
        return self.declared.get(source) or dict(enumerate(read_names(self.tree.path(source))))

    def nearest_to(self, folder: Parts) -> Names:
        """A declaration in a folder above wins, and otherwise the nearest list."""

        def rank(source: Parts) -> tuple[int, bool, bool, int]:
            depth = shared_depth(source[:-1], folder)
            return depth, source[-1] in USUAL_NAMES, source in self.declared, -len(source)

        if not self.sources:
            raise ValueError("YOLO labels need their class names, in a data.yaml or a classes.txt")
        above = [source for source in self.declared if source[:-1] == folder[: len(source) - 1]]
        best, *others = nearest(above or next(around(self.sources, folder)), rank)
        for other in others:
            if self.names_in(other) != self.names_in(best):
                cause = "list different classes; move one away"
                raise Problem(f"{self.tree.path(best)} and {self.tree.path(other)} {cause}")
        return self.names_in(best)
