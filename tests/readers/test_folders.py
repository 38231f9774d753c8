"""Which files, splits, views and classes a folder holds."""

import json
import shutil

import pytest
from helpers import QUICK, call, coco_of, refusal, save_json, train, write_mavrec, write_split

from config import read_config
from data import load_dataset
from readers import images
from readers.fingerprint import data_record, fingerprint
from readers.words import split_of
from runtime.run_folder import Run


def test_a_run_inside_the_data_folder_is_no_annotation(tmp_path, finished_run):
    write_split(tmp_path / "train")
    shutil.copytree(finished_run, tmp_path / "runs/both-42")
    assert list(load_dataset([tmp_path]).splits) == ["train"]


def test_limits_on_classes_pixels_and_bytes(tmp_path, monkeypatch):
    write_split(tmp_path / "many/train", classes=[f"c{n}" for n in range(2001)])
    assert "limit is 2,000" in refusal(call, "data", tmp_path / "many")
    path = write_split(tmp_path / "large/train")
    monkeypatch.setattr(images, "MAX_PIXELS", 3000)
    assert "megapixels" in refusal(call, "data", tmp_path / "large")
    with path.open("ab") as file:
        file.truncate(3 << 30)
    assert "limit of 2 GB" in refusal(call, "data", tmp_path / "large")


def test_a_class_spelt_two_ways_is_refused(tmp_path):
    write_split(tmp_path / "train", classes=["traffic_light"])
    write_split(tmp_path / "val", classes=["Traffic light"])
    assert "spell one class differently" in refusal(call, "data", tmp_path)


def test_ground_truth_is_no_view_and_shared_frames_are_noted(tmp_path):
    write_split(tmp_path / "train").rename(tmp_path / "train/ground_truth.json")
    shutil.copytree(tmp_path / "train", tmp_path / "test")
    loaded = load_dataset([tmp_path])
    assert {frame.view for frame in loaded.splits["train"]} == {"main"}
    assert "train and test share 2 frames" in loaded.notes[0]


def test_one_clips_frame_never_stands_in_for_anothers(tmp_path):
    write_split(tmp_path / "train", ["a/1.png", "a/2.png"])
    (tmp_path / "train/b").mkdir()
    (tmp_path / "train/a/2.png").rename(tmp_path / "train/b/2.png")
    assert "no image file for a/2.png" in refusal(call, "data", tmp_path)


def test_splits_and_views_are_never_guessed_in_silence(tmp_path):
    write_split(tmp_path / "train", ["drone/1.png", "bird/2.png"])
    write_split(tmp_path / "val/aerial")
    write_split(tmp_path / "holdout")
    loaded = load_dataset([tmp_path])
    assert {frame.view for frame in loaded.splits["train"]} == {"main"}
    assert "holdout" in loaded.notes[0] and "the aerial view of train, the main view of val" in loaded.notes[-1]
    assert list(load_dataset([tmp_path / "val/aerial"]).category_ids) == [("val", "aerial")]
    assert "two folders are read as two views" in refusal(call, "data", tmp_path / "train", tmp_path / "val")


@pytest.mark.parametrize(
    "path, split",
    [
        ("images/train/test_site_3", "train"),
        ("train/test", "train"),
        ("val_north/training_yard", "val"),
        ("training_data/valid/_annotations.coco.json", "val"),
        ("test/train/images", "train"),
        ("train/instances_val2017.json", "val"),
        ("VisDrone2019-DET-test-dev/images", "test"),
        ("train_val/clip", None),
    ],
)
def test_a_conventional_layout_and_then_the_outermost_word_names_the_split(path, split):
    assert split_of(*path.split("/")) == split


@pytest.mark.parametrize(
    "name", ["merged/train.json", "merged/aerial_train.json", "train_both.json", "merged/all.json"]
)
def test_a_merged_file_never_doubles_mavrec(tmp_path, name):
    expected = fingerprint(load_dataset([write_mavrec(tmp_path)]))
    save_json(tmp_path / name, coco_of([f"x/{path.name}" for path in tmp_path.glob("labelled/train/*/*")], (320, 180)))
    assert fingerprint(load_dataset([tmp_path])) == expected


def test_each_command_needs_only_its_own_part_of_mavrec(tmp_path):
    root, run = write_mavrec(tmp_path / "MAVREC"), tmp_path / "run"
    (root / "Test /Images").rename(tmp_path / "later")
    assert "no test split" in train(root, run, "--epochs", 1)
    assert "no test split" in refusal(call, "evaluate", run, "--split", "test")
    (tmp_path / "later").rename(root / "Test /Images")
    assert "selected epoch" in train(root, run, "--epochs", 1)
    next(root.glob("labelled/train/aerial/*")).unlink()
    assert json.loads(call("evaluate", run, "--split", "test", "--json"))["images"] == 4
    shutil.rmtree(root / "labelled/train")
    assert list(json.loads(call("data", root, "--json"))["splits"]) == ["val", "test"]
    call("report", tmp_path)
    assert "Left out" not in (tmp_path / "report.md").read_text("utf-8")
    assert "no train split" in refusal(train, root, tmp_path / "other")


def test_mavrecs_frames_with_no_box_are_left_out_except_by_a_run_that_began_with_them(tmp_path, capsys):
    root = write_mavrec(tmp_path / "MAVREC")
    for path in root.rglob("aerial_*.json"):
        coco = json.loads(path.read_bytes())
        save_json(path, coco | {"annotations": coco["annotations"][2:]})
    loaded = load_dataset([root])
    assert [len(frames) for frames in loaded.splits.values()] == [7, 7, 7]
    assert sum("1 of its 4 images are unlabelled" in note for note in loaded.notes) == 3

    path = root / "labelled/supervised_annotations/aerial/aerial_valid.json"
    boxes = json.loads(path.read_bytes())["annotations"]
    guesses = save_json(tmp_path / "guesses.json", [boxes[0] | {"image_id": 1}, *boxes])
    scored = json.loads(call("evaluate", "--predictions", guesses, "--annotations", path, "--json"))
    assert (scored["images"], round(scored["paper"]["mAP"])) == (3, 100)

    began = Run(tmp_path / "run")
    record = {"settings": read_config([*QUICK, "--data", str(root), "--epochs", "1"]).settings(), "weights": ""}
    record |= data_record(load_dataset([root], reader_version=1))
    save_json(began.config_file, record | {"format": 1, "code": {}, "code_changes": []})
    train(root, began.folder, "--epochs", 1)
    assert "8 train, 8 val, 8 test" in capsys.readouterr().err
    assert json.loads(call("evaluate", began.folder, "--json"))["images"] == 4
