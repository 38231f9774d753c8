"""YOLO: a text file for each image, with a row for each box, in fractions of the image."""

import re
from functools import cache
from typing import Any

import numpy as np
from supervision.dataset.formats.yolo import yolo_annotations_to_detections

from readers import visdrone
from readers.checks import reading
from readers.coco_file import IGNORED, Image
from readers.declarations import Names, key_of
from readers.finder import Parts
from readers.frames import FRACTIONS, Annotations
from readers.label_files import read_label_files
from readers.layout import DECLARATION_SUFFIXES, IMAGE_SUFFIXES, Tree
from readers.yolo_config import ClassLists, read_declaration
from runtime.files import read_text

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def find_yolo(tree: Tree) -> list[Annotations]:
    declarations = []
    for parts in [(tree.yaml,)] if tree.yaml else tree.ending(*DECLARATION_SUFFIXES):
        with reading(tree.path(parts)):
            declarations.append(read_declaration(tree, parts))
    declarations = [each for each in declarations if each.names or each.entries]
    if tree.yaml and not any(each.entries for each in declarations):  # it has only the names
        tree.include(tree.root.absolute())

    images = set(map(key_of, tree.ending(*IMAGE_SUFFIXES)))
    image_folders = {key[:-1] for key in images}
    rows: dict[Parts, list[list[str]]] = {}
    for parts in tree.ending(".txt"):
        text = read_text(tree.path(parts), "replace")
        its_rows = [row for row in map(fields_of, text.splitlines()) if row != [""]]
        if key_of(parts) in images:
            is_label = "labels" in parts or not its_rows  # as opposed to a caption
        else:
            is_label = not its_rows and key_of(parts)[:-1] not in image_folders
        if (is_label or any(map(is_box, its_rows))) and not visdrone.ROW.match(text):
            rows[parts] = its_rows
    lengths = [len(row) for its_rows in rows.values() for row in its_rows]
    if not lengths:
        if rows and declarations:
            tree.notes.append("its YOLO label files are all empty")
        return []
    has_polygons = sum(length >= 9 for length in lengths) > lengths.count(7)
    class_list = cache(ClassLists(tree, declarations).nearest_to)

    def read_label(label: Parts, declared: Names) -> Image:
        boxes = read_boxes(rows[label], declared or class_list(label[:-1]), has_polygons)
        image: Image = {"width": 1, "height": 1, "annotations": boxes}
        original = tree.path(label).parent.parent / "annotations" / label[-1]
        if tree.reader_version > 2 and visdrone.is_visdrone(original):
            # Converters drop the ignored regions.
            image[IGNORED] = visdrone.read_file(original)[IGNORED]
        return image

    files = sorted(rows, key=lambda parts: bool(rows[parts]))  # an empty duplicate is overridden
    return read_label_files(tree, files, read_label, declarations, backgrounds=True)


def fields_of(line: str) -> list[str]:
    """A spreadsheet separates them with tabs, semicolons or commas, and may write 0,5 for 0.5."""
    fields = re.split(r",?[\s;]+", line.replace('","', " ").replace('"', "").strip().strip(",; \t"))
    if len(fields) == 1:
        return fields[0].split(",")
    return [field.replace(",", ".") for field in fields]


def is_box(row: list[str]) -> bool:
    """True for a malformed box too, so that its file is refused and not skipped as prose."""
    numbers = sum(bool(NUMBER.fullmatch(field)) for field in row)
    return numbers >= 3 and numbers >= len(row) - 2


def read_boxes(rows: list[list[str]], names: Names, has_polygons: bool) -> list[dict[str, Any]]:
    """A polygon gives its bounding box. Seven values are a triangle only among other polygons."""
    classes = []
    for row in rows:
        if not all(map(NUMBER.fullmatch, row)):
            raise ValueError(f"the row '{' '.join(row)[:40]}' is not all numbers")
        if len(row) < 5 or len(row) % 2 == 0 or (len(row) == 7 and not has_polygons):
            advice = "remove any column for a confidence or a track"
            raise ValueError(f"a row has {len(row)} values, but a box has 5; {advice}")
        if float(row[0]) not in names:
            raise ValueError(f"the class {row[0]} has no name in the class list")
        classes.append(names[int(float(row[0]))])
    lines = [" ".join(["0", *row[1:]]) for row in rows]
    boxes = yolo_annotations_to_detections(lines, FRACTIONS, with_masks=False).xyxy
    if np.abs(boxes).max(initial=0) > 2:
        raise ValueError("its coordinates are not fractions of the image")
    named = zip(classes, boxes.tolist(), strict=True)
    return [{"category_id": name, "bbox": corners} for name, corners in named]
