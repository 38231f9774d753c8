"""data.py --export gives other detectors the frames that we train and score on."""

import json

import numpy as np
import pytest
from helpers import call, refusal, save_image, save_json, train, write_mavrec, write_split
from PIL import Image
from pycocotools.coco import COCO

from data import find_pairs, load_dataset
from readers import export
from readers.fingerprint import truth_of
from readers.images import decode_frame
from reporting.experiments import stored_predictions
from runtime.run_folder import Run


def write_visdrone(root):
    for split in ("train", "val"):
        save_image(root / f"{split}/images/{split}.jpg", seed=len(split))
        (root / split / "annotations").mkdir()
        rows = "30,20,15,28,0,0,0,0\n8,6,16,12,1,4,0,0\n2,30,10,10,0,5,0,0"
        (root / split / f"annotations/{split}.txt").write_text(rows)


def write_clips(root):
    for view in ("ground", "drone"):
        write_split(root / view, [f"clip{clip}/{number}.png" for clip in range(8) for number in range(2)])


def write_photos(root):
    exif = Image.Exif()
    exif[274] = 6
    for number in range(20):
        save_image(path := root / f"{number}.png", seed=number)
        if number % 2:
            Image.open(path).copy().save(path, exif=exif)
        path.with_suffix(".txt").write_text(f"{number % 2} .4 .5 .3 .2\n1 .9 .5 .22 .2")
    (root / "classes.txt").write_text("van\nbus")


@pytest.mark.parametrize("write", [write_mavrec, write_visdrone, write_clips, write_photos])
def test_an_export_reads_back_as_the_same_frames_and_is_not_taken_for_the_data(tmp_path, write):
    write(tmp_path)
    before, out = load_dataset([tmp_path]), tmp_path / "test"
    call("data", tmp_path, "--export", out)
    assert [frame.path for frame in load_dataset([tmp_path]).frames()] == [frame.path for frame in before.frames()]

    after = load_dataset([out])
    assert after.classes == before.classes and not after.held_out
    for split, frames in before.splits.items():
        assert find_pairs(after.splits[split]) == find_pairs(frames)
        for old, new in zip(frames, after.splits[split], strict=True):
            assert (old.origin, old.view, old.id) == (new.origin, new.view, new.id)
            assert new.fractions() == pytest.approx(old.fractions()) and new.size == Image.open(new.path).size
            for key in ("labels", "crowd", "difficult", "ignored"):
                assert np.array_equal(getattr(old, key), getattr(new, key))
            assert np.array_equal(decode_frame(old), decode_frame(new))

    cocos = {file: COCO(file) for file in out.rglob("*.json")}
    assert all((file.parent / image["file_name"]).is_file() for file in cocos for image in cocos[file].imgs.values())
    assert len({json.dumps(coco.cats) for coco in cocos.values()}) == 1


def test_an_export_is_whole_or_absent_and_replaces_nothing(scenes, tmp_path, monkeypatch):
    assert "new or empty" in refusal(call, "data", scenes, "--export", scenes / "val/new/..")

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(export, "copy", interrupt)
    with pytest.raises(SystemExit, match="130"):
        call("data", scenes, "--export", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_detector_that_is_scored_on_the_export_joins_the_report(tmp_path):
    write_photos(tmp_path / "data")
    train(tmp_path / "data", tmp_path / "runs/a", "--method", "cpa", "--epochs", 1, "--classes", "van=car", "bus")
    call("data", tmp_path / "data", "--model", tmp_path / "runs/a", "--export", tmp_path / "out")
    truth = tmp_path / "out/test/annotations.json"
    figures = Run(tmp_path / "runs/a").result()["test"]["main"]
    assert figures["category_ids"] == {each["name"]: each["id"] for each in COCO(truth).cats.values()}
    guesses = save_json(tmp_path / "guesses.json", json.loads(truth.read_bytes())["annotations"])
    call("evaluate", "--predictions", guesses, "--annotations", truth, "--out", tmp_path / "runs/detr-test.json")
    call("report", tmp_path / "runs")
    report = (tmp_path / "runs/report.md").read_text("utf-8")
    assert "| detr |" in report and "100.00" in report and "Left out" not in report


def test_predictions_keep_their_classes_when_a_stored_run_numbers_them_otherwise(tmp_path):
    write_visdrone(tmp_path / "data")
    old, new = (load_dataset([tmp_path / "data"], reader_version=reader_version) for reader_version in (2, 3))
    assert (old.category_ids["val", "aerial"]["van"], new.category_ids["val", "aerial"]["car"]) == (1, 1)
    figures = truth_of(new.splits["val"]) | {"category_ids": new.category_ids["val", "aerial"]}
    save_json(tmp_path / "scores/val-aerial.json", figures)
    save_json(tmp_path / "scores/val-aerial.predictions.json", [{"image_id": 1, "category_id": 1, "bbox": [1] * 4}])
    (found,) = stored_predictions(tmp_path, old, "val", "aerial")
    assert old.classes[found.class_id[0]] == "car"


def test_an_export_inside_an_export_is_not_read(tmp_path):
    write_photos(tmp_path / "photos")
    call("data", tmp_path / "photos", "--export", tmp_path / "first")
    call("data", tmp_path / "first", "--export", tmp_path / "first/second")
    assert not any("second" in frame.parts for frame in load_dataset([tmp_path / "first"]).frames())
