"""VisDrone's detection download: a text file for each image, whose rows are
left, top, width, height, counts (0 or 1), category, truncation, occlusion."""

import re
from pathlib import Path

from readers.coco_file import DIFFICULT, IGNORED, Image
from readers.frames import Annotations
from readers.label_files import read_label_files
from readers.layout import Tree
from runtime.files import read_text

CLASSES = {
    1: "pedestrian", 2: "people", 3: "bicycle", 4: "car", 5: "van",
    6: "truck", 7: "tricycle", 8: "awning-tricycle", 9: "bus", 10: "motor",
}  # fmt: skip
IGNORED_REGION, OTHERS = 0, 11  # the benchmark has no class for the others
ROW = re.compile(r"\s*(-?\d+,){7}\d+,?\s*(\n|$)")


def is_visdrone(path: Path) -> bool:
    return path.is_file() and bool(ROW.match(read_text(path, "replace")))


def read_file(path: Path) -> Image:
    boxes, regions = [], []
    for line in read_text(path).split():
        if not ROW.match(line):
            raise ValueError("a row is not VisDrone's eight whole numbers")
        x, y, width, height, counts, category = map(int, line.split(",")[:6])
        corners = [x, y, x + width, y + height]
        if category in CLASSES:
            boxes.append({"category_id": CLASSES[category], "bbox": corners, DIFFICULT: not counts})
        elif category == IGNORED_REGION:
            regions.append(corners)
        elif category != OTHERS:
            raise ValueError(f"VisDrone's categories are 0 to {OTHERS}")
    return {"annotations": boxes, IGNORED: regions}


def find_visdrone(tree: Tree) -> list[Annotations]:
    files = [parts for parts in tree.ending(".txt") if parts[-2:-1] == ("annotations",)]
    if not any(is_visdrone(tree.path(parts)) for parts in files):
        return []
    sources = read_label_files(tree, files, lambda label, _: read_file(tree.path(label)))
    for annotations in sources:
        for frame in annotations.frames:
            frame.view = "aerial"
    return sources
