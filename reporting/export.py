"""detect.py's --export: images with a model's boxes, as a COCO or YOLO data set."""

from collections.abc import Sequence
from pathlib import Path
from threading import Lock

import numpy as np
import supervision as sv
import yaml
from PIL import Image

from readers.export import MARK, as_coco, numbered
from readers.frames import Frame, box_areas
from readers.images import exif_of_copy, save_image
from readers.layout import EXPORT_MARK
from runtime.files import write_json, write_text


class Export:
    """Each image is copied upright as it comes, and the labels come last."""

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
        save_image(image, self.folder / "images" / f"{stem}{suffix}", exif=exif)
        self.found[f"{stem}{suffix}"] = found, image.size

    def finish(self, classes: Sequence[str] | None) -> None:
        """Without `classes`, the classes are the names that the model wrote."""
        names = {file: each.data.get("class_name", []) for file, (each, _) in self.found.items()}
        classes = list(classes or sorted(map(str, set().union(*names.values()))))
        label_of = {name: label for label, name in enumerate(classes)}
        frames = []
        for number, file in enumerate(sorted(self.found), start=1):
            found, size = self.found[file]
            boxes = found.xyxy.astype(float).round(2)
            labels = np.array([label_of[name] for name in names[file]], dtype=int)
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
