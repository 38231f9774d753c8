"""Finds the folders and lists that a data.yaml names. The data set may have been moved or copied
since, and a copy is never read from its original."""

import os
import posixpath
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from readers.finder import shared_depth
from readers.layout import Tree, walk
from readers.words import is_split_name
from runtime.files import read_text


def resolved(folder: Path, written: object) -> Path:
    return Path(os.path.abspath(folder / str(written).strip().replace("\\", "/")))


def is_inside(path: Path, folders: Iterable[Path]) -> bool:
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


def locate_splits(tree: Tree, file: Path, paths: list[str], base: object) -> list[Path | None]:
    """Where each of the yaml's `paths` lies, if anywhere. `base` is the value of its `path:`."""
    folders = [file.parent, tree.root]
    original = resolved(file.parent, base or "")
    if base and os.path.isdir(original):
        nearby = [*folders, resolved(file.parent, "..")] if tree.reader_version > 2 else []
        folders.insert(0, copy_of(original, paths, nearby))
        if not folders[0].samefile(original):
            tree.notes.append(f"{file}: the copy in {folders[0]} is read, and not {original}")
    if tree.reader_version < 3:
        return [locate(written, folders) for written in paths]

    places = locate_together(paths, folders)
    listed = set()  # the folders of the lists' images, which may lie anywhere
    for place in places:
        if tree.yaml and place and place.is_file():
            listed |= set(map(posixpath.dirname, read_text(place).replace("\\", "/").splitlines()))
    found = locate_together(sorted(listed), folders)
    for folder in sorted({each or folders[0].absolute() for each in found}):
        tree.include(folder)
    return places


def locate_together(paths: list[str], folders: list[Path]) -> list[Path | None]:
    """If one of these paths leads to an original whose copy is here, none is followed there."""
    places, originals = [], set()
    for written in paths:
        place, named = locate(written, folders), resolved(folders[0], written)
        if place and os.path.exists(named) and not named.samefile(place):
            if is_copy(place, named):
                shared = shared_depth(named.parts[::-1], place.parts[::-1])
                originals.add(named.parents[shared - 1])
            elif Path(written).is_absolute():  # `place` only has the same name
                place = named
        places.append(place)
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
