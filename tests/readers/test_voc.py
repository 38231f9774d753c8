import numpy as np
import pytest
import supervision as sv
from helpers import BOXES, call, contents, refusal, save_image

from data import load_dataset
from evaluate import coco_map


@pytest.mark.parametrize("classic", [True, False])
def test_pascal_voc(tmp_path, classic):
    objects = "".join(
        f"<object><name>{name}</name><bndbox>"
        f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>"
        for name, (x1, y1, x2, y2) in BOXES
    )
    for split, name in (("train", "a"), ("val", "b")):
        save_image(tmp_path / ("JPEGImages" if classic else split) / f"{name}.jpg", (128, 96))
        (label := tmp_path / ("Annotations" if classic else split) / f"{name}.xml").parent.mkdir(exist_ok=True)
        label.write_text(f"<annotation><size><width>64</width><height>48</height></size>{objects}</annotation>")
        if classic:
            (tmp_path / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
            (tmp_path / f"ImageSets/Main/{split}.txt").write_text(f"{name}\n")
    loaded = load_dataset([tmp_path])
    assert contents(loaded) == {("train", "a"): BOXES, ("val", "b"): BOXES}
    assert loaded.splits["val"][0].size == (64, 48)


def write_voc(root, stem, more=""):
    save_image(root / f"JPEGImages/{stem}.jpg")
    box = "<bndbox><xmin>9</xmin><ymin>7</ymin><xmax>24</xmax><ymax>18</ymax></bndbox>"
    (root / "Annotations").mkdir(exist_ok=True)
    objects = f"<object><name>car</name>{box}</object>" + (f"<object><name>car</name>{more}</object>" if more else "")
    (root / f"Annotations/{stem}.xml").write_text(f"<annotation>{objects}</annotation>")


@pytest.mark.parametrize(
    "lists, expected",
    [
        ("train val trainval test", {"train": "ab", "val": "c", "test": "d"}),
        ("trainval val test", {"train": "ab", "val": "c", "test": "d"}),
        ("trainval train test", {"train": "ab", "val": "c", "test": "d"}),
        ("trainval test", {"train": "abc", "test": "d"}),
    ],
)
def test_image_sets_decide_in_each_year_and_trainval_is_no_split(tmp_path, lists, expected):
    stems = {"train": "ab", "val": "c", "trainval": "abc", "test": "d"}
    for year in ("VOC2007", "test_VOC2012"):
        (sets := tmp_path / year / "ImageSets/Main").mkdir(parents=True)
        for stem in "abcd":
            write_voc(tmp_path / year, stem)
        for name in lists.split():
            (sets / f"{name}.txt").write_text("\r\n".join(stems[name]), encoding="utf-16")
        (sets / "train_val.txt").write_text("d 1")  # the class `train`, in val
    (tmp_path / "VOC2007/JPEGImages/a.xml").write_text("<camera/>")
    splits = load_dataset([tmp_path]).splits
    assert {split: "".join(frame.path.stem for frame in frames) for split, frames in splits.items()} == {
        split: 2 * names for split, names in expected.items()
    }


def test_a_difficult_object_counts_neither_for_nor_against(tmp_path):
    hard = "<difficult>1</difficult><bndbox><xmin>31</xmin><ymin>21</ymin><xmax>60</xmax><ymax>44</ymax></bndbox>"
    write_voc(tmp_path / "val", "a", hard)
    (frame,) = load_dataset([tmp_path]).splits["val"]
    assert frame.is_target.tolist() == [True, False]
    easy, hard, inside_it = [8, 6, 24, 18], [30, 20, 60, 44], [31, 21, 36, 26]
    for boxes, expected in (([easy], 100), ([hard, easy], 100), ([hard], 0), ([inside_it, easy], 50)):
        found = sv.Detections(np.array(boxes, dtype=float), class_id=np.zeros(len(boxes), dtype=int))
        assert coco_map([frame], [found], ["car"], "paper")["mAP"] == pytest.approx(expected)


def test_cvats_rotation(tmp_path):
    turned = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    write_voc(tmp_path, "a", f"<bndbox><xmin>9</xmin><ymin>7</ymin><xmax>24</xmax><ymax>18</ymax></bndbox>{turned}")
    assert load_dataset([tmp_path]).splits["train"][0].boxes[1] == pytest.approx([10, 4, 22, 20])


def test_a_stale_size_gives_way_to_the_file_or_is_named(tmp_path):
    def write(stem, xmax):
        save_image(tmp_path / f"train/{stem}.jpg", (128, 96))
        box = f"<bndbox><xmin>9</xmin><ymin>7</ymin><xmax>{xmax}</xmax><ymax>18</ymax></bndbox>"
        size = "<size><width>64</width><height>48</height></size>"
        text = f"<annotation>{size}<object><name>car</name>{box}</object></annotation>"
        (tmp_path / f"train/{stem}.xml").write_text(text)

    write("a", 70), write("b", 24)
    frames = load_dataset([tmp_path]).splits["train"]
    assert [(frame.size, frame.boxes[0, 2]) for frame in frames] == [((128, 96), 70), ((128, 96), 24)]
    assert load_dataset([tmp_path], reader_version=2).splits["train"][0].size == (64, 48)
    write("c", 24)
    assert "a.jpg is 128x96, and its declared size is 64x48, but its boxes fit only" in refusal(call, "data", tmp_path)
