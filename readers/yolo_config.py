"""What YOLO data says of itself: its splits and classes in Ultralytics' data.yaml or darknet's
obj.data or, failing those, its classes in classes.txt."""

import os
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import yaml

from readers.declarations import Declaration, Names
from readers.finder import Parts, nearest
from readers.layout import Tree
from readers.words import SPLIT_WORDS
from runtime.cli import Problem
from runtime.files import read_text

USUAL_NAMES = ("data.yaml", "dataset.yaml")
EMPTY = ("", "null", "~")


def read_declaration(tree: Tree, source: Parts) -> Declaration:
    """One with neither names nor entries is some other program's file."""
    declaration = Declaration(source, scope=source[:-1])
    path = tree.path(source)
    if not re.search(r"^\W{0,2}(names|train)\W?\s*[:=]", read_text(path, "replace"), re.M | re.I):
        return declaration
    folders = [path.parent, tree.root]
    if path.suffix == ".data":
        content = dict(re.findall(r"^\s*(\w+)\s*=\s*(.*\S)", read_text(path), re.MULTILINE))
        names_file = tree.locate(content.get("names", ""), folders)
        names = read_names(tree.path(names_file)) if names_file else None
    else:  # all as text, so that a class `no` or `007` stays so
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
    base = Path(os.path.abspath(path.parent / str(content.get("path", "")).replace("\\", "/")))
    if entries and os.path.isdir(base) and content.get("path"):
        nearby = [*folders, Path(os.path.abspath(path)).parent.parent] if tree.rules > 2 else []
        copy = copy_of(base, entries[0][1], nearby)
        if not copy.samefile(base):
            tree.notes.append(f"{path}: its path, {base}, is not read, since {copy} is a copy")
        folders.insert(0, copy)
    absent = []
    for key, written in entries:
        entry = tree.locate(written, folders)
        if entry is None:
            absent.append(f"{path}: its {key}, {written}, is not there")
        else:
            declaration.entries.setdefault(SPLIT_WORDS[key.lower()], []).append(entry)

    if "kpt_shape" in content:
        if declaration.entries or path.name in USUAL_NAMES:
            raise ValueError("these are pose labels, not boxes")
        declaration.names = {}
    if declaration.names or declaration.entries:
        tree.notes += absent
    return declaration


def copy_of(base: Path, entry: str, folders: list[Path]) -> Path:
    """A copied data set still has its original's `path:`, which is `base`. So a folder here that
    ends as that path does, and also has its `entry`, comes first."""
    target = Path(os.path.abspath(base / entry.replace("\\", "/")))
    if base in target.parents and os.path.exists(target):
        for folder in folders:
            for start in range(1, len(base.parts) + 1):
                copy = folder.joinpath(*base.parts[start:])
                if os.path.exists(copy / target.relative_to(base)):
                    return copy
    return base


def read_names(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).rstrip().splitlines()]


class ClassLists:
    """For the labels that no declaration lists: one in a folder above them, or else the nearest."""

    def __init__(self, tree: Tree, declarations: list[Declaration]) -> None:
        self.tree = tree
        self.names = {each.source: each.names for each in declarations if each.names}
        self.declared_in: dict[Parts, list[Parts]] = defaultdict(list)
        self.below: dict[Parts, list[Parts]] = defaultdict(list)
        for source in self.names:
            self.declared_in[source[:-1]].append(source)
        for source in [*self.names, *tree.ending("classes.txt", ".names", ".labels")]:
            for depth in range(len(source)):
                self.below[source[:depth]].append(source)
        self.agreed = cache(self.agreed_in)

    def near(self, label: Parts) -> Names:
        for lists in (self.declared_in, self.below):
            for depth in reversed(range(len(label))):
                if label[:depth] in lists:
                    return self.agreed(label[:depth], lists is self.declared_in)
        where = "listed in a data.yaml or a classes.txt"
        raise Problem(f"{self.tree.path(label)}: YOLO labels need their class names, {where}")

    def agreed_in(self, folder: Parts, declared: bool) -> Names:
        def rank(source: Parts) -> tuple[bool, bool, int]:
            return source[-1] in USUAL_NAMES, source in self.names, -len(source)

        def names_in(source: Parts) -> Names:
            return self.names.get(source) or dict(enumerate(read_names(self.tree.path(source))))

        best, *others = nearest((self.declared_in if declared else self.below)[folder], rank)
        for other in others:
            if names_in(other) != names_in(best):
                cause = "list different classes; move one away"
                raise Problem(f"{self.tree.path(best)} and {self.tree.path(other)} {cause}")
        return names_in(best)
