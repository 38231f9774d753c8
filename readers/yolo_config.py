"""Reads a YOLO data set's splits and class names from Ultralytics' data.yaml or darknet's obj.data,
or its class names alone from classes.txt."""

import re
from pathlib import Path

import yaml

from readers.declarations import Declaration, Names
from readers.declared_paths import locate, locate_splits
from readers.finder import Parts, around, nearest, shared_depth
from readers.layout import Tree
from readers.words import SPLIT_WORDS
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
    places = locate_splits(tree, path, [written for _, written in entries], content.get("path"))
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
