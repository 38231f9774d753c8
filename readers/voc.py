"""Pascal VOC: an XML file for each image."""

import re

from defusedxml import ElementTree
from supervision.dataset.formats.pascal_voc import detections_from_xml_obj

from readers.coco_file import DIFFICULT, Image
from readers.finder import Parts
from readers.frames import Annotations, around_rotated
from readers.label_files import read_label_files
from readers.layout import Tree
from runtime.files import read_text

ROTATION = "attributes/attribute[name='rotation']/value"  # as CVAT writes it


def find_voc(tree: Tree) -> list[Annotations]:
    def read_label(label: Parts, _: object) -> Image:
        root = ElementTree.parse(tree.path(label)).getroot()
        objects = root.findall("object")
        found, classes = detections_from_xml_obj(root, [], (1, 1))
        rotations = [float(each.findtext(ROTATION) or 0) for each in objects]
        boxes = []
        for row, corners in enumerate(around_rotated(found.xyxy, rotations).tolist()):
            name = classes[found.class_id[row]]  # type: ignore[index]
            difficult = objects[row].findtext("difficult", "").strip().lower() in ("1", "true")
            boxes.append({"category_id": name, "bbox": corners, DIFFICULT: difficult})
        size = {side: float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")}
        return size | {"annotations": boxes}

    labels = []
    for parts in tree.ending(".xml"):
        if re.search(r"<annotation\b", read_text(tree.path(parts), "replace")):
            labels.append(parts)
    return read_label_files(tree, labels, read_label)
