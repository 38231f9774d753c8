"""A data set's frames as clean COCO again, which `data.py --export` writes for other detectors."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv

from readers.coco_file import DIFFICULT, IGNORED
from readers.frames import Categories, Dataset, Frame, by_view
from readers.images import decode_frame, exif_of_copy, save_image
from readers.layout import EXPORT_MARK
from runtime.cli import progress
from runtime.files import atomic_write, write_json, write_text

MARK = "CrossVL exported this folder, and reads it only if you give it as the data.\n"


def numbered(classes: Sequence[str]) -> Categories:
    return {name: number for number, name in enumerate(classes, start=1)}


def as_coco(frames: Sequence[Frame], ids: Categories) -> dict[str, Any]:
    """Boxes are in the pixels of the image files, and paths are relative to the folder that the
    images share. `ids` holds each class's category id, in the order of the labels."""
    shared = len(os.path.commonprefix([frame.parts[:-1] for frame in frames]))
    image_ids = [frame.id for frame in frames]
    if len({each for each in image_ids if isinstance(each, int)}) < len(frames):
        image_ids = list(range(1, len(frames) + 1))
    category_ids = list(ids.values())

    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    for image_id, frame in zip(image_ids, frames, strict=True):
        name = "/".join(part.strip("/\\:") for part in frame.parts[shared:]).lstrip("/")
        width, height = map(int, frame.file_size)
        images.append({"id": image_id, "file_name": name, "width": width, "height": height})
        scale = np.tile(np.divide(frame.file_size, frame.size), 2)
        if len(frame.ignored):
            images[-1][IGNORED] = (frame.ignored * scale).tolist()
        if mavrec := re.fullmatch(r"scene (.+) frame (.+)", frame.pair_key):
            images[-1] |= {"scene": mavrec[1], "frameID": mavrec[2]}
        for row, bbox in enumerate(sv.xyxy_to_xywh(frame.boxes * scale).tolist()):
            box = {"id": len(boxes) + 1, "image_id": image_id, "bbox": bbox, "segmentation": []}
            box["category_id"] = category_ids[frame.labels[row]]
            box["area"] = frame.areas[row].item()  # unscaled, so that small objects stay small
            box["iscrowd"] = int(frame.crowd[row] or frame.difficult[row])
            boxes.append(box | {DIFFICULT: True} if frame.difficult[row] else box)
    categories = [{"id": ids[name], "name": name, "supercategory": "object"} for name in ids]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    return {"info": {}, "licenses": [], **coco}


def shared_ids(dataset: Dataset) -> Categories:
    """Other detectors need the same ids in every split. The data's own stay if they agree."""
    own = {}
    for name in dataset.classes:
        ids = {part[name] for part in dataset.category_ids.values() if name in part}
        if len(ids) == 1 and isinstance(min(ids), int):
            own[name] = min(ids)
    return own if len(set(own.values())) == len(dataset.classes) else numbered(dataset.classes)


def write_dataset(dataset: Dataset, out: Path) -> None:
    """Write copies of the images and an annotations.json into each OUT/SPLIT/VIEW, atomically."""
    with atomic_write(out.resolve()) as scratch:
        write_text(scratch / EXPORT_MARK, MARK)
        for split, frames in dataset.splits.items():
            for view, group in by_view(frames).items():
                folder = scratch / split if view == "main" else scratch / split / view
                coco = as_coco(group, shared_ids(dataset))
                if dataset.label == "[demo]":
                    coco["info"] = {"crossvl_demo": True}
                write_json(folder / "annotations.json", coco, indent=None)
                for frame, image in zip(progress(group, split), coco["images"], strict=True):
                    copy(frame, folder / image["file_name"])


def copy(frame: Frame, path: Path) -> None:
    if frame.apply_exif or frame.sideways:  # other programs differ on EXIF rotation
        save_image(decode_frame(frame), path, exif=exif_of_copy(frame.path))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(frame.path, path)
