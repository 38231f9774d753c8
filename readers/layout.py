"""Lists the files of a data set, without our own runs and exports."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from readers.finder import Finder, Parts
from readers.frames import READER_VERSION
from readers.words import fold, stem_of
from runtime.cli import Problem

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
DECLARATION_SUFFIXES = (".yaml", ".yml", ".data")
LABEL_SUFFIXES = (  # of the formats that we read, and of others that an error should name
    ".json", ".jsonl", ".ndjson", ".xml", ".txt", ".csv", ".tsv", ".xlsx", ".lst", ".list",
    ".parquet", ".tfrecord", ".record", ".mat", ".pkl", ".zip", ".tar", ".gz",
)  # fmt: skip
SPLIT_WORD = re.compile(r"(?<![a-z])(val|valid|validation|test|splits?)(?![a-z])", re.IGNORECASE)
EXPORT_MARK = "crossvl-export.txt"


def walk(
    folder: Path, skip: Callable[[Path], bool] | None = None, ancestors: tuple[str, ...] = ()
) -> Iterator[Parts]:
    """Every visible file below `folder`, in a fixed order. Links are followed."""
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that loops
        return
    _, folders, files = next(os.walk(folder), ("", [], []))
    for name in sorted(files):
        if not name.startswith("."):
            yield (name,)
    for name in sorted(folders):
        if not (name.startswith(".") or name == "__MACOSX" or (skip and skip(folder / name))):
            for parts in walk(folder / name, skip, (*ancestors, real)):
                yield (name, *parts)


def head_of(path: Path) -> str:
    """The first 64 kB of a file as text, or "" if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(1 << 16).decode(errors="ignore").replace("\0", "")
    return ""


def output_marks(folder: Path) -> list[str]:
    """The files that mark this folder as an export or an output of detect.py."""
    marks = [EXPORT_MARK] if head_of(folder / EXPORT_MARK) else []
    if re.match(r'\[\r?\n(\{"file": .*"cut_off"|\])', head_of(folder / "detections.json")):
        marks.append("detections.json")
        marks += [f"dataset/{mark}" for mark in output_marks(folder / "dataset")]
    return marks


class Tree:
    """All files below a folder. Given a data.yaml, the files beside it and those that it names."""

    def __init__(self, given: Path, reader_version: int = READER_VERSION) -> None:
        self.reader_version = reader_version
        self.notes: list[str] = []  # on what was skipped
        self.coco_files: list[Parts] = []  # whether they were used or not
        self.read: set[Path] = set()  # the COCO files, declarations and lists that were used
        self.yaml = given.name if given.is_file() else ""
        self.root = given.parent if self.yaml else given
        if not given.exists():
            raise Problem(f"{given}: it does not exist; give a data set's folder, or its data.yaml")
        if not given.is_dir() and not self.yaml.lower().endswith(DECLARATION_SUFFIXES):
            raise Problem(f"{given}: give a data set's folder, or its data.yaml")
        self.is_export = reader_version > 2 and bool(output_marks(self.root))
        self.files = dict.fromkeys(walk(self.root, lambda path: bool(self.yaml) or self.skip(path)))

    def skip(self, folder: Path) -> bool:
        """Our own runs and exports are not read when they merely lie inside the data."""
        is_given = self.is_export and folder == self.root / "dataset"  # detect.py's own export
        marks = [] if is_given or self.reader_version < 3 else output_marks(folder)
        if marks:
            advice = f"to read it, give it as the data, or delete its {' and '.join(marks)}"
            self.notes.append(f"{folder} was written by CrossVL, so it is not read; {advice}")
        is_run = all(os.path.isfile(folder / name) for name in ("log.jsonl", "config.json"))
        return bool(marks) or is_run

    def ending(self, *suffixes: str) -> list[Parts]:
        return [parts for parts in self.files if parts[-1].lower().endswith(suffixes)]

    def path(self, parts: Parts) -> Path:
        return self.root.joinpath(*parts)

    @cached_property
    def images(self) -> Finder:
        images = self.ending(*IMAGE_SUFFIXES)
        return Finder([(tuple(map(fold, image)), image) for image in images], self.reader_version)

    def include(self, path: Path) -> Parts:
        """Add the files of a declared folder, or of a list's folder, and their labels."""
        images = path if path.is_dir() else path.parent
        labels = Path("/labels/".join(f"{images.as_posix()}/".rsplit("/images/", 1)))
        for folder in sorted({images, labels}):
            above = self.parts_of(folder)
            self.files |= dict.fromkeys(above + parts for parts in walk(folder, self.skip))
        return self.parts_of(path)

    def parts_of(self, path: Path) -> Parts:
        """The path relative to the root, or the whole path if it lies outside the root."""
        for absolute in (os.path.abspath, os.path.realpath):
            if Path(absolute(path)).is_relative_to(absolute(self.root)):
                return Path(absolute(path)).relative_to(absolute(self.root)).parts
        return path.parts

    def unread(self, labels_too: bool) -> list[Path]:
        """Unused files that may hold splits, or labels too. Those that name the most images or
        mention a split come first."""
        images = {stem_of(parts[-1]) for parts in self.ending(*IMAGE_SUFFIXES)}
        ranked = []
        for parts in self.ending(*LABEL_SUFFIXES, *DECLARATION_SUFFIXES):
            is_skipped = "readme" in parts[-1].lower() or self.path(parts) in self.read
            if is_skipped or (stem_of(parts[-1]) in images and not labels_too):
                continue
            start = head_of(self.path(parts))
            names = [parts[-1], *re.findall(r"[^\s\"',;:<>/\\]+", start)]
            named = images.intersection(map(stem_of, names))
            has_split = bool(SPLIT_WORD.search(" ".join([*parts, start])))
            if named or has_split or labels_too:
                ranked.append((-len(named), not has_split, -len(start), self.path(parts)))
        return [path for *_, path in sorted(ranked)]
