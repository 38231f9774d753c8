import numpy as np
import pytest
import supervision as sv
from helpers import coco_of, contents, save_image, save_json

from data import load_dataset
from evaluate import coco_map

ROWS = "30,20,15,28,0,0,0,0\r\n45,20,19,28,0,0,0,0\r\n8,6,16,12,1,4,0,0,\r\n2,30,10,10,0,11,0,0\r\n"


def test_the_download_is_read_as_it_unzips_and_ignored_regions_cost_nothing(tmp_path):
    for name in ("train", "val", "test-dev", "test-challenge"):
        folder = tmp_path / f"VisDrone2019-DET-{name}"
        save_image(folder / f"images/{name}.jpg", seed=len(name))
        if name != "test-challenge":
            (folder / "annotations").mkdir()
            (folder / f"annotations/{name}.txt").write_text(ROWS)
    loaded, car = load_dataset([tmp_path]), [("car", [8, 6, 24, 18])]
    assert contents(loaded) == {("train", "train"): car, ("val", "val"): car, ("test", "test-dev"): car}
    assert list(load_dataset([tmp_path / "VisDrone2019-DET-val"]).category_ids) == [("val", "aerial")]

    # The first stray box lies a third in each of two regions, and the second mostly outside them.
    for stray, expected in (([40, 15, 50, 30], 100), ([20, 20, 35, 40], 50)):
        found = sv.Detections(np.array([stray, [8, 6, 24, 18]], dtype=float), class_id=np.zeros(2, dtype=int))
        assert coco_map(loaded.splits["val"], [found], ["car"], "paper")["mAP"] == pytest.approx(expected)


@pytest.mark.parametrize("converted", ["yolo", "yolo with its yaml", "coco"])
def test_a_converter_loses_no_ignored_region(tmp_path, converted):
    for split in ("train", "val"):
        folder = tmp_path / f"VisDrone2019-DET-{split}"
        save_image(folder / f"images/{split}.jpg", seed=len(split))
        for kind, text in (("annotations", ROWS), ("labels", "0 .25 .25 .25 .25")):
            (folder / kind).mkdir()
            (folder / kind / f"{split}.txt").write_text(text)
        if converted == "coco":
            save_json(folder / f"{split}.json", coco_of([f"{split}.jpg"]))
    givens = {tmp_path: "car"}
    if converted == "yolo with its yaml":
        givens[tmp_path / "a.yaml"] = "vehicle"
        splits = "train: VisDrone2019-DET-train/images\nval: VisDrone2019-DET-val/images"
        (tmp_path / "a.yaml").write_text(f"{splits}\nnames: [vehicle]")
        assert load_dataset([tmp_path], reader_version=2).classes == ["vehicle"]  # as a stored run read it
    for given, name in givens.items():
        loaded = load_dataset([given])
        assert list(contents(loaded).values()) == [[(name, [8, 6, 24, 18])]] * 2
        assert loaded.splits["val"][0].ignored.tolist() == [[30, 20, 45, 48], [45, 20, 64, 48]]
