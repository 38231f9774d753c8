"""Another detector's results land on the right images and classes."""

import pytest
from helpers import coco_of, save_json

from readers.coco_file import read_coco
from readers.predictions import read_any_predictions
from runtime.cli import Problem


def labels_read(tmp_path, truth, predictions):
    annotations, labels = read_coco(tmp_path / "truth.json", truth)
    detections = read_any_predictions(save_json(tmp_path / "p.json", predictions), annotations.frames, labels)
    return [found.class_id.tolist() for found in detections], [frame.labels.tolist() for frame in annotations.frames]


def test_classes_that_are_named_by_digits_are_not_taken_for_ids(tmp_path):
    truth = coco_of(["a.png"], classes=["0", "1"])
    names = {category["id"]: category["name"] for category in truth["categories"]}
    rows = [box | {"category_id": names[box["category_id"]]} for box in truth["annotations"]]
    for predictions in (rows, truth["annotations"]):
        found, expected = labels_read(tmp_path, truth, predictions)
        assert found == expected == [[0, 1]]


def test_a_whole_coco_file_is_read_by_its_own_class_names(tmp_path):
    truth = coco_of(["a.png"])
    theirs = truth | {
        "categories": [category | {"id": 3 - category["id"]} for category in truth["categories"]],
        "annotations": [box | {"category_id": 3 - box["category_id"]} for box in truth["annotations"]],
    }
    found, expected = labels_read(tmp_path, truth, theirs)
    assert found == expected
    with pytest.raises(Problem, match="mostly not the data's"):
        labels_read(tmp_path, truth, coco_of(["a.png"], classes=["cat", "dog"]))
