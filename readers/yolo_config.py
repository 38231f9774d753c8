"""Reads a YOLO data set's splits and class names from Ultralytics' data.yaml or darknet's obj.data,
or its class names alone from classes.txt."""

import os
import re
from pathlib import Path

import yaml

from readers.declarations import Declaration, Names
from readers.finder import Parts, nearest, shared_depth
from readers.layout import Tree
from readers.words import SPLIT_WORDS
from runtime.cli import Problem
from runtime.files import read_text

USUAL_NAMES = ("data.yaml", "dataset.yaml")
EMPTY = ("", "null", "~")


def read_declaration(tree: Tree, source: Parts) -> Declaration:
    """Another program's file gives a declaration with neither names nor entries."""
    declaration = Declaration(source, scope=source[:-1])
    path = tree.path(source)
    if not re.search(r"^\W{0,2}(names|train)\W?\s*[:=]", read_text(path, "replace"), re.M | re.I):
        return declaration
    folders = [path.parent, tree.root]
    if path.suffix == ".data":
        content = dict(re.findall(r"^\s*(\w+)\s*=\s*(.*\S)", read_text(path), re.MULTILINE))
        names_file = tree.locate(content.get("names", ""), folders)
        names = read_names(tree.path(names_file)) if names_file else None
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
    base = Path(os.path.abspath(path.parent / str(content.get("path", "")).replace("\\", "/")))
    if entries and os.path.isdir(base) and content.get("path"):
        nearby = [*folders, Path(os.path.abspath(path)).parent.parent] if tree.rules > 2 else []
        copy = copy_of(base, entries[0][1], nearby)
        if not copy.samefile(base):
            tree.notes.append(f"{path}: the copy in {copy} is read, and not its path, {base}")
        folders.insert(0, copy)
    absent = []
    for key, written in entries:
        entry = tree.locate(written, folders)
        if entry is None:
            absent.append(f"{path}: its {key} path, {written}, does not exist")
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
    """A copied data.yaml still has the original's `path:`, which is `base`. So prefer a folder
    below `folders` that ends as that path does and also contains the split `entry`."""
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


def nearest_class_list(tree: Tree, lists: dict[Parts, Names], folder: Parts) -> Names:
    """The class names for labels in `folder` that no declaration lists. A declaration in a folder
    above them wins, and otherwise the nearest list. `lists` has no names for a classes.txt."""

    def rank(source: Parts) -> tuple[bool, int, bool, bool, int]:
        depth, is_declared = shared_depth(source[:-1], folder), bool(lists[source])
        is_above = is_declared and depth == len(source) - 1
        return is_above, depth, source[-1] in USUAL_NAMES, is_declared, -len(source)

    def names_in(source: Parts) -> Names:
        return lists[source] or dict(enumerate(read_names(tree.path(source))))

    if not lists:
        raise ValueError("YOLO labels need their class names, in a data.yaml or a classes.txt")
    best, *others = nearest(list(lists), rank)
    for other in others:
        if names_in(other) != names_in(best):
            cause = "list different classes; move one away"
            raise Problem(f"{tree.path(best)} and {tree.path(other)} {cause}")
    return names_in(best)
