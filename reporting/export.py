"""Data sets for other programs: data.py's frames, and detect.py's images with a model's boxes."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import supervision as sv
import yaml
from PIL import Image

from readers.coco_file import DIFFICULT, IGNORED
from readers.frames import Categories, Dataset, Frame, box_areas, by_view
from readers.images import decode_frame, exif_of_copy
from readers.layout import EXPORT_MARK
from reporting import pictures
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
        if moment := re.fullmatch(r"scene (.+) frame (.+)", frame.moment):
            images[-1] |= {"scene": moment[1], "frameID": moment[2]}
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
        pictures.save(decode_frame(frame), path, exif=exif_of_copy(frame.path))
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(frame.path, path)


class Export:
    """detect.py's --export. Each image is copied upright as it comes, and the labels come last."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self.kind = kind
        self.found: dict[str, tuple[sv.Detections, tuple[int, int]]] = {}  # by the copy's name
        self.stems: set[str] = set()
        self.lock = Lock()

    def add(self, name: Path, image: Image.Image, found: sv.Detections, file: Path | None) -> None:
        """Both formats want one flat folder, in which no two images share a stem."""
        stem = "_".join(name.with_suffix("").parts)
        stem = stem.encode(errors="replace")[-200:].decode(errors="ignore")
        with self.lock:
            if not self.stems:
                write_text(self.folder / EXPORT_MARK, MARK)
            while stem.lower() in self.stems:
                stem += "_"
            self.stems.add(stem.lower())
        suffix = ".jpg" if name.suffix.lower() in (".jpg", ".jpeg") else ".png"
        exif = exif_of_copy(file) if file else Image.Exif()
        pictures.save(image, self.folder / "images" / f"{stem}{suffix}", exif=exif)
        self.found[f"{stem}{suffix}"] = found, image.size

    def finish(self, classes: Sequence[str] | None) -> None:
        """Without `classes`, the classes are the names that the model wrote."""
        names = {file: each.data.get("class_name", []) for file, (each, _) in self.found.items()}
        classes = list(classes or sorted(map(str, set().union(*names.values()))))
        frames = []
        for number, file in enumerate(sorted(self.found), start=1):
            found, size = self.found[file]
            boxes = found.xyxy.astype(float).round(2)
            labels = np.array([classes.index(name) for name in names[file]], dtype=int)
            crowd = np.zeros(len(boxes), dtype=bool)
            frame = Frame(number, file, size, boxes, labels, box_areas(boxes), crowd)
            frame.parts, frame.file_size = (file,), size
            frames.append(frame)
        if self.kind == "yolo":
            write_yolo(self.folder, frames, classes)
        else:
            coco = as_coco(frames, numbered(classes))
            coco["info"] = {"description": "labelled by a model"}
            write_json(self.folder / "images" / "annotations.json", coco, indent=None)


def write_yolo(folder: Path, frames: Sequence[Frame], classes: list[str]) -> None:
    """supervision's writer would decode every image again, which Ctrl-C should not wait for."""
    for frame in frames:
        rows = []
        for label, (x1, y1, x2, y2) in zip(frame.labels, frame.fractions(), strict=True):
            box = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            rows.append(f"{label} {' '.join(f'{value:.6f}' for value in box)}\n")
        write_text(folder / "labels" / Path(frame.name).with_suffix(".txt"), "".join(rows))
    keys = {"train": "images", "val": "images", "nc": len(classes), "names": classes}
    remark = "# val repeats train. CrossVL holds out its own; for other programs, give it one.\n"
    write_text(folder / "data.yaml", remark + yaml.safe_dump(keys, sort_keys=False))
