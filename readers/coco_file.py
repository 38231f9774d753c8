"""COCO -> frames with boxes. Every other format is converted to COCO and then read here."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from readers.checks import reading
from readers.frames import (
    MAX_BOXES,
    READER_VERSION,
    Annotations,
    Categories,
    Frame,
    around_rotated,
    box_areas,
    in_alphabetical_order,
)
from readers.ids import IdIndex, plain_id, written_id
from readers.words import MAVREC_NAME

Entries = Sequence[Mapping[str, Any]]  # boxes, as the file lists them
Image = dict[str, Any]  # an entry of `images`, which holds its own `annotations`
T = TypeVar("T")

# Our own keys, for what other formats record and COCO cannot.
DIFFICULT = "crossvl_difficult"  # on a box: it counts neither as a hit nor as a miss
IGNORED = "crossvl_ignored"  # on an image: the corners of its unlabelled regions
CORNERS = "crossvl_corners"  # on a file: its bboxes are x1, y1, x2, y2, to avoid rounding


class Labels:
    """Category ids -> indices into `categories`, which has each name once."""

    def __init__(self, listed: Entries, boxes: Entries = ()) -> None:
        for category in listed:
            if category["name"] is None or not str(category["name"]).strip():
                raise ValueError(f"the category {category['id']!r} has no name")
        distinct = dict.fromkeys((written_id(each["id"]), str(each["name"])) for each in listed)
        ids, names = [pair[0] for pair in distinct], [pair[1] for pair in distinct]
        self.index = IdIndex(ids, "categories")

        # Roboflow's empty parent category can have a real class's name. The id with boxes wins.
        used = {self.index.find(box["category_id"]) for box in boxes}
        self.categories: Categories = {}
        for place in sorted(range(len(ids)), key=lambda place: place in used):
            self.categories[names[place]] = ids[place]
        label_of = {name: label for label, name in enumerate(self.categories)}
        self.by_place = [label_of[name] for name in names] + [-1]

    def find(self, category_id: Any) -> int:
        """-1 for an id that is not listed."""
        return self.by_place[self.index.find(category_id)]


def to_coco(
    parts: Mapping[T, list[Image]], reader_version: int = READER_VERSION
) -> dict[T, dict[str, Any]]:
    """Each split's images -> its COCO. A box comes with corners, and its class's name as its
    `category_id`. Images and classes are numbered from 1, and all splits share the class ids."""
    cocos: dict[T, dict[str, Any]] = {}
    for part, images in parts.items():
        boxes = []
        for number, image in enumerate(images, start=1):
            image["id"] = number
            for box in image.pop("annotations"):
                box["image_id"] = number
                boxes.append(box)
        cocos[part] = {"images": images, "annotations": boxes, CORNERS: True}

    classes = {box["category_id"] for coco in cocos.values() for box in coco["annotations"]}
    ids = {name: number for number, name in enumerate(in_alphabetical_order(classes), start=1)}
    for coco in cocos.values():
        if reader_version < 3:  # a stored run numbers the classes in order of appearance
            names = dict.fromkeys(box["category_id"] for box in coco["annotations"])
            ids = {name: number for number, name in enumerate(names)}
        coco["categories"] = [{"id": number, "name": name} for name, number in ids.items()]
        for box in coco["annotations"]:
            box["category_id"] = ids[box["category_id"]]
    return cocos


def is_coco(content: Any) -> bool:
    keys = ("images", "annotations", "annotation")
    return isinstance(content, dict) and any(isinstance(content.get(key), list) for key in keys)


def read_coco(path: Path, coco: Any) -> tuple[Annotations, Labels]:
    """Returns the file's frames, and the mapping from its category ids to their labels."""
    with reading(path):
        if not is_coco(coco):
            raise ValueError("not a COCO file: it has no 'images' and 'annotations'")
        coco.setdefault("annotations", coco.get("annotation"))  # HIT-UAV's spelling
        for key in ("images", "annotations", "categories"):
            if not isinstance(coco.get(key), list):
                raise ValueError(f"it has no list of '{key}'")
        labels = Labels(coco["categories"], coco["annotations"])
        frames = read_frames(coco, labels)
    demo = isinstance(coco.get("info"), dict) and "crossvl_demo" in coco["info"]
    return Annotations(path, frames, labels.categories, demo=demo), labels


def read_frames(coco: Any, labels: Labels) -> list[Frame]:
    """In order of id, which is how pycocotools ranks equal scores."""
    for image in coco["images"]:
        image.setdefault("file_name", image.get("filename"))
        image["id"] = written_id(image.get("id", image["file_name"]))

    def numbers_first(image: Any) -> tuple[bool, Any]:
        plain = plain_id(image["id"])
        return isinstance(plain, str), plain

    images = sorted(coco["images"], key=numbers_first)
    entries = coco["annotations"]
    boxes = read_boxes(entries, CORNERS in coco)
    classes = look_up(entries, "category_id", labels.find)
    areas = np.array([entry.get("area") or 0 for entry in entries], dtype=float)
    areas = np.where(areas > 0, areas, box_areas(boxes))
    crowd = np.array([int(entry.get("iscrowd") or 0) for entry in entries], dtype=bool)
    difficult = np.array([entry.get(DIFFICULT, False) for entry in entries], dtype=bool)
    crowd &= ~difficult  # an export marks them as crowds too, for other scorers

    frames = []
    indices = look_up(entries, "image_id", IdIndex([each["id"] for each in images], "images").find)
    for image, rows in zip(images, rows_of_each_image(indices, len(images)), strict=True):
        name = str(image["file_name"] or "")
        size = float(image.get("width") or 0), float(image.get("height") or 0)
        frame = Frame(image["id"], name, size, boxes[rows], classes[rows], areas[rows], crowd[rows])
        frame.difficult = difficult[rows]
        frame.ignored = np.array(image.get(IGNORED, []), dtype=float).reshape(-1, 4)
        if "scene" in image and "frameID" in image:  # MAVREC's test files say which frames pair
            frame.pair_key = f"scene {plain_id(image['scene'])} frame {plain_id(image['frameID'])}"
        # MAVREC's streets are never empty, and its authors drop the frames that have no box.
        frame.labelled = bool(len(rows)) or not MAVREC_NAME.search(name)
        frames.append(frame)
    return frames


def rotation_of(entry: Mapping[str, Any]) -> float:
    """In degrees. CVAT writes a rotated box as it was before the rotation."""
    attributes = entry.get("attributes")
    return float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0.0


def read_boxes(entries: Entries, are_corners: bool = False) -> np.ndarray:
    """COCO's x, y, width, height -> x1, y1, x2, y2. A negative side stays, as in pycocotools."""

    def fault(entry: Mapping[str, Any], cause: str) -> ValueError:
        return ValueError(f"the bbox {entry['bbox']!r} of image {entry['image_id']!r} {cause}")

    for entry in entries:
        if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
            raise fault(entry, "is not four numbers")
    boxes = np.array([entry["bbox"] for entry in entries], dtype=float).reshape(-1, 4)
    bad = ~np.isfinite(boxes).all(1)
    if bad.any():
        raise fault(entries[int(bad.argmax())], "is not finite")
    if not are_corners:
        boxes[:, 2:] += boxes[:, :2]
    return around_rotated(boxes, [rotation_of(entry) for entry in entries])


def look_up(entries: Entries, key: str, find: Callable[[Any], int]) -> np.ndarray:
    """The index that `find` gives for each box's `key`. An unknown value is an error."""
    indices = np.array([find(entry[key]) for entry in entries], dtype=int)
    if (indices < 0).any():
        unknown = entries[int(indices.argmin())][key]
        raise ValueError(f"a box has the {key} {unknown!r}, which the annotations do not list")
    return indices


def rows_of_each_image(images: np.ndarray, count: int) -> list[np.ndarray]:
    """Each box's image index -> the indices of each image's boxes, in the file's order."""
    counts = np.bincount(images, minlength=count)
    if counts.max(initial=0) > MAX_BOXES:
        raise ValueError(f"an image has {counts.max():,} boxes, and the limit is {MAX_BOXES:,}")
    return np.split(np.argsort(images, kind="stable"), counts.cumsum())[:-1]
