"""Roboflow's JSONL for Florence-2, which maestro trains on. A line is an image, as in
{"image": "a.jpg", "prefix": "<OD>", "suffix": "car<loc_12><loc_40><loc_310><loc_522>"}"""

import json
import re
from typing import Any

import numpy as np

from decode.vocabulary import from_bins
from readers.checks import reading
from readers.coco import one_for_each_split
from readers.coco_file import Image, to_coco
from readers.finder import Parts
from readers.frames import FRACTIONS, Annotations
from readers.layout import Tree
from runtime.files import read_text

BOX = re.compile(r"([^<]*)" + r"<loc_(\d+)>\s*" * 4)


def find_jsonl(tree: Tree) -> list[Annotations]:
    images: dict[Parts, list[Image]] = {}
    for source in tree.ending(".jsonl"):
        if '"suffix"' in read_text(tree.path(source), "replace"):
            for number, line in enumerate(read_text(tree.path(source)).split("\n"), start=1):
                with reading(f"{tree.path(source)}, line {number}"):
                    row = json.loads(line) if line.strip() else {"prefix": ""}
                    if row["prefix"].strip() == "<OD>":  # and no caption or other task
                        images.setdefault(source, []).append(read_row(row))
    return one_for_each_split(tree, to_coco(images), [])


def read_row(row: dict[str, Any]) -> Image:
    answer = re.sub(r"</?s>|<pad>", "", row["suffix"])
    if BOX.sub("", answer).strip():
        raise ValueError("its suffix is not class names that each have four <loc_N> tokens")
    name, boxes = "", []
    for written, *bins in BOX.findall(answer):
        name = written.strip() or name  # one name may stand before several boxes
        corners = from_bins(np.array([bins], dtype=int).clip(max=999), FRACTIONS)
        if not name or max(map(int, bins)) > 1000:
            raise ValueError("a box has no class name, or a <loc_N> past 1000")
        boxes.append({"category_id": name, "bbox": corners[0].tolist()})
    return {"file_name": row["image"], "width": 1, "height": 1, "annotations": boxes}
