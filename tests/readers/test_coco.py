"""COCO as people save it gives the same boxes as a clean copy, or one line that says why not."""

import json
import shutil

import pytest
from helpers import BOXES, call, coco_of, contents, refusal, save_image, save_json, write_split
from PIL import Image

from data import load_dataset
from readers.coco_file import read_coco
from readers.folders import class_names


def edit(path, change):
    coco = json.loads(path.read_bytes())
    change(coco)
    save_json(path, coco)


@pytest.mark.parametrize(
    "name, counts",
    [
        ("cvat_video_traffic", (463, 6355, 4)),
        ("roboflow_traffic", (91, 426, 2)),
        ("labelme2coco_cloth", (200, 404, 4)),
        ("hit_uav_original", (20, 178, None)),
    ],
)
def test_real_exports(samples, name, counts):
    path = samples / f"data/exports/{name}.json"
    read, _ = read_coco(path, json.loads(path.read_bytes()))
    assert (len(read.frames), sum(len(frame.boxes) for frame in read.frames)) == counts[:2]
    assert counts[2] in (None, len(class_names([read])))


def renumber(coco, new):
    for key, field in (("images", "image_id"), ("categories", "category_id"), ("annotations", None)):
        for entry in coco[key]:
            entry["id"] = new(entry["id"])
        for box in coco["annotations"] if field else []:
            box[field] = new(box[field])


def each(key, change):
    return lambda coco: [change(entry) for entry in coco[key]]


HARMLESS = {
    "ids from 0": lambda coco: renumber(coco, lambda n: n - 1),
    "ids as strings": lambda coco: renumber(coco, str),
    "ids as words": lambda coco: renumber(coco, lambda n: f"id-{n}"),
    "other class ids": lambda coco: renumber(coco, lambda n: 10 - n),
    "mixed id types": each("annotations", lambda b: b.update(image_id=str(b["image_id"]))),
    "bare boxes": each("annotations", lambda box: [box.pop(key) for key in ("id", "area", "iscrowd")]),
    "numbers as text": each("annotations", lambda box: box.update(bbox=list(map(str, box["bbox"])), iscrowd="0")),
    "no sizes": each("images", lambda image: [image.pop("width"), image.pop("height")]),
    "null sizes": each("images", lambda image: image.update(width=None, height=0)),
    "windows paths": each("images", lambda image: image.update(file_name="C:\\me\\" + image["file_name"].upper())),
    "label studio paths": each("images", lambda image: image.update(file_name="/data/upload/1/" + image["file_name"])),
    "parent category": lambda coco: coco["categories"].insert(0, {"id": 0, "name": "things"}),
    "parent of the same name": lambda coco: coco["categories"].append({"id": 0, "name": "car"}),
    "hit-uav keys": lambda coco: coco.update(annotation=coco.pop("annotations")),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_an_export_reads_as_a_clean_file(tmp_path, change):
    write_split(tmp_path / "train")
    path = write_split(tmp_path / "valid")
    edit(path, HARMLESS[change])
    path.write_text(path.read_text(), encoding="utf-8-sig")
    loaded = load_dataset([tmp_path])
    assert contents(loaded) == {(split, name): BOXES for split in ("train", "val") for name in "ab"}
    assert all(f.size == (64, 48) and not f.crowd.any() and f.path.parent.name == "valid" for f in loaded.splits["val"])
    assert loaded.classes == ["car", "person"]
    assert loaded.category_ids["val", "main"]["car"] == (json.loads(path.read_bytes()).popitem()[1][0]["category_id"])


FAULTS = {
    "no list of 'annotations'": lambda coco: coco.pop("annotations"),
    "no boxes": lambda coco: coco["annotations"].clear(),
    "has no 'bbox'": each("annotations", lambda box: box.pop("bbox")),
    "two images have the id": each("images", lambda image: image.update(id=1)),
    "two categories": each("categories", lambda category: category.update(id=1)),
    "category_id 7": each("annotations", lambda box: box.update(category_id=7)),
    "not finite": each("annotations", lambda box: box.update(bbox=[1, 2, None, 4])),
    "fractions": each("annotations", lambda box: box.update(bbox=[0.1, 0.1, 0.5, 0.5])),
    "outside their image": each("annotations", lambda box: box.update(bbox=[100, 100, 5, 5])),
    "corners": each("annotations", lambda box: box.update(bbox=[30, 20, 46, 32])),
    "another aspect ratio": each("images", lambda image: image.update(width=64, height=64)),
    "every box fits the file": each("images", lambda image: image.update(width=128, height=96)),
    "are the same file": each("images", lambda image: image.update(file_name="a.png")),
    "limit is 10,000": lambda coco: coco["annotations"].extend(coco["annotations"][:1] * 10_000),
    "over 200 characters": each("categories", lambda category: category.update(name="x" * 201)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_file_that_cannot_be_read_for_certain_is_named(tmp_path, cause):
    edit(path := write_split(tmp_path / "train"), FAULTS[cause])
    message = refusal(call, "data", tmp_path)
    assert str(path) in message and cause in message


def test_broken_json_and_rival_files_are_named(tmp_path):
    path = write_split(tmp_path / "train")
    shutil.copy(path, rival := tmp_path / "train/copy.json")
    assert len(load_dataset([tmp_path]).splits["train"]) == 2
    edit(rival, lambda coco: coco["annotations"].pop())
    assert "copy.json differ" in refusal(call, "data", tmp_path)
    path.write_text(path.read_text()[:-9])
    assert f"{path}: not valid JSON" in refusal(call, "data", tmp_path)


def test_overhanging_boxes_are_clipped_and_crowds_kept(tmp_path):
    path = write_split(tmp_path / "train")
    edit(path, lambda coco: coco["annotations"][0].update(bbox=[-5, 40, 20, 20], area=400, iscrowd=1))
    frame = load_dataset([tmp_path]).splits["train"][0]
    assert (frame.boxes[0].tolist(), frame.areas[0], frame.crowd.tolist()) == ([0, 40, 15, 48], 120, [True, False])


def test_a_scaled_copy_is_read_in_its_declared_size_with_a_note(tmp_path):
    path = write_split(tmp_path / "train", size=(128, 96))
    edit(path, lambda coco: coco["annotations"][0].update(bbox=[100, 70, 20, 20]))
    loaded = load_dataset([tmp_path])
    assert loaded.splits["train"][0].size == (128, 96) and "declared size is 128x96" in loaded.notes[0]


@pytest.mark.parametrize(
    "degrees, box", [(0, [8, 6, 24, 18]), (90, [10, 4, 22, 20]), (180, [8, 6, 24, 18]), (45, [6.1, 2.1, 25.9, 21.9])]
)
def test_cvats_rotated_box_becomes_the_upright_one_around_it(tmp_path, degrees, box):
    edit(write_split(tmp_path / "train"), each("annotations", lambda box: box.update(attributes={"rotation": degrees})))
    assert load_dataset([tmp_path]).splits["train"][0].boxes[0] == pytest.approx(box, abs=0.01)


@pytest.mark.parametrize(
    "declared, box", [((64, 48), [4, 44, 10, 16]), ((48, 64), [44, 4, 16, 10]), ((0, 0), [44, 4, 16, 10])]
)
def test_a_phone_photo_whose_boxes_fit_only_the_other_way_up_is_named(tmp_path, declared, box):
    path, exif = write_split(tmp_path / "train", ["a.jpg"], size=declared), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (64, 48)).save(tmp_path / "train/a.jpg", exif=exif)
    edit(path, lambda coco: coco["annotations"][0].update(bbox=box))
    assert "EXIF rotation" in refusal(call, "data", tmp_path)


def test_files_of_other_tasks_are_passed_over(tmp_path):
    path = write_split(tmp_path / "train2017")
    coco = json.loads(path.read_bytes())
    path.rename(tmp_path / "instances_train2017.json")
    people = [box | {"keypoints": [1, 1, 2]} for box in coco["annotations"][:1]]
    save_json(tmp_path / "a_pose_train2017.json", coco | {"annotations": people})
    save_json(tmp_path / "a_train_texts.json", coco | {"annotations": [{"image_id": 1, "caption": "A car."}]})
    save_json(tmp_path / "stuff_train2017.json", coco | {"annotations": coco["annotations"][:1]})
    save_json(tmp_path / "image_info_test2017.json", {"images": coco["images"]})
    assert contents(load_dataset([tmp_path])) == {("train", name): BOXES for name in "ab"}


def test_one_folder_parted_by_its_files_and_trainval(tmp_path):
    write_split(tmp_path / "train", ["a.png", "b.png", "c.png"]).unlink()
    save_json(tmp_path / "trainval.json", coco_of(["a.png", "b.png"]))
    save_json(tmp_path / "instances_test.json", coco_of(["c.png"]))
    assert list(contents(load_dataset([tmp_path]))) == [("train", "a"), ("train", "b"), ("test", "c")]
    for name in ("unlabelled.png", "merged/train.json"):
        save_json(tmp_path / name, coco_of(["a.png"])) if name.endswith("json") else save_image(tmp_path / name)
    files = load_dataset([tmp_path]).files  # which no output may replace
    assert {tmp_path / "unlabelled.png", tmp_path / "trainval.json", tmp_path / "merged/train.json"} <= set(files)
