import json
import shutil

import pytest
from helpers import BOXES, call, coco_of, contents, refusal, save_image, save_json

from data import load_dataset
from readers import yolo_config

YOLO_LINES = "0 0.25 0.25 0.25 0.25\r\n\r\n1 0.375 0.25 0.25 0.25\r\n"


@pytest.mark.parametrize("layout", ["{split}/{kind}", "{kind}/{split}", "{split}"])
@pytest.mark.parametrize("names", [("data.yaml", "names: {0: car, 1: person}"), ("classes.txt", "car\nperson\n")])
def test_yolo(tmp_path, layout, names):
    for split in ("train", "valid"):
        for name in "ab":
            save_image(tmp_path / layout.format(split=split, kind="images") / f"{name}.jpg")
        (labels := tmp_path / layout.format(split=split, kind="labels")).mkdir(parents=True, exist_ok=True)
        (labels / "a.txt").write_text(YOLO_LINES, encoding="utf-8-sig")
    (tmp_path / names[0]).write_text(names[1])
    (tmp_path / "stray.xml").write_text("<project/>")
    expected = {(split, name): BOXES if name == "a" else [] for split in ("train", "val") for name in "ab"}
    assert contents(load_dataset([tmp_path])) == expected

    (labels / "gone.txt").write_text(YOLO_LINES)
    assert "gone.txt" in refusal(call, "data", tmp_path)
    for line, cause in (
        ("5 0.5 0.5 0.1 0.1", "class 5"),
        ("0 20 20 8 8", "fractions"),
        ("0 .5 .5 .1 .1 .9", "6 values"),
        ("0 .5 .5 .1 .1 .9 1", "7 values"),
    ):
        (labels / "a.txt").write_text(line)
        assert "a.txt" in (message := refusal(call, "data", tmp_path)) and cause in message


def test_yolo_labels_of_any_name_and_the_right_class_list(tmp_path):
    for name in ("license-plate-1", "notes", "test"):
        save_image(tmp_path / f"train/{name}.jpg")
        (tmp_path / f"train/{name}.txt").write_text(YOLO_LINES)
    for name, text in {
        "mine.yaml": "names: [car, person]",
        "args.yaml": "lr: 1",
        "empty.yaml": "",
        "meta.json": "",
    }.items():
        (tmp_path / name).write_text(text)
    assert list(contents(load_dataset([tmp_path])).values()) == [BOXES] * 3
    (tmp_path / "coco_data.yaml").write_text("names: [cat, dog]")
    assert "list different classes" in refusal(call, "data", tmp_path)
    (tmp_path / "mine.yaml").rename(tmp_path / "data.yaml")
    assert load_dataset([tmp_path]).classes == ["car", "person"]


def write_yolo(root, folder, names="ab", text=YOLO_LINES):
    (root / "labels" / folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        save_image(root / "images" / folder / f"{name}.jpg", seed=list(f"{folder}{name}".encode()))
        (root / "labels" / folder / f"{name}.txt").write_text(text, newline="")


def folders_of(root):
    loaded = load_dataset([root])
    assert all(boxes == BOXES for boxes in contents(loaded).values())
    return {split: " ".join(sorted({f.path.parent.name for f in frames})) for split, frames in loaded.splits.items()}


NAMES = "\nnames: [car, person]"
DECLARATIONS = {
    "folders": {"data.yaml": "train: [images/train, images/val]\nval: images/test\ntest:" + NAMES},
    "a path that is gone": {
        "data.yaml": "path: /content/x\ntrain: [images/train, images/val]\nval: images/test" + NAMES
    },
    "roboflow's dots": {"data.yaml": "train: [../images/train, ../images/val]\nval: ../images/test/" + NAMES},
    "another machine": {
        "my.yml": "train: [D:\\x\\images\\train, /x/images/val]\nval: /home/test/x/images/test" + NAMES
    },
    "in a folder": {"cfg/data.yaml": "path: ..\ntrain: images\nval: images/test" + NAMES},
    "no names": {"a.yaml": "train: [images/train, images/val]\nval: images/test\nnc: 2", "data.yaml": NAMES},
    "a test split that is not there": {"data.yaml": "train: images\nval: images/test\ntest: ../night/images" + NAMES},
    "among other programs' files": {
        "data.yaml": "train: [images/train, images/val]\nval: images/test" + NAMES,
        "pose.yaml": "train: elsewhere\nkpt_shape: [17, 3]\nnames: [person]",
        "cfg/hydra.yaml": "train:\n  names: [a]\n---\nb: 1",
        "README.txt": "Version 1.0",
        "runs_test/0.txt": "0 .5 .5 .1 .1 .9",
        "val_coco.json": json.dumps(coco_of(["images/test/a.jpg"], classes=["other"])),
    },
    "val as test too": {"data.yaml": "train: [images/train, images/val]\nval: images/test\ntest: images/test" + NAMES},
    "lists": {
        "data.yaml": "train: a.txt\nval: b.txt" + NAMES,
        "a.txt": "./images/train/a.jpg\n./images/val/a.jpg",
        "b.txt": "./images/test/a.jpg",
        "val.txt": "./images/train/a.jpg",
    },
    "darknet": {
        "obj.data": "classes = 2\r\ntrain = data/1.txt\r\nvalid = data/2.txt\r\nnames = data/obj.names\r\n",
        "obj.names": "car\r\nperson\r\n",
        "1.txt": '"C:\\data\\images\\train\\A.JPG"\r\ndata/images/val/a.jpg',
        "2.txt": "data/images/test/a.jpg",
    },
    "lists alone": {
        "data.yaml": NAMES,
        "autosplit_train.txt": "train/a.jpg\nval/a.jpg",
        "autosplit_val.txt": "test/a.jpg",
    },
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", DECLARATIONS)
def test_a_declaration_wins_over_folder_words_and_classes_txt(tmp_path, kind, encoding):
    for folder in ("train", "val", "test"):
        write_yolo(tmp_path, folder, "a")
        (tmp_path / "labels" / folder / "classes.txt").write_text("person\ncar")
    for name, text in DECLARATIONS[kind].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline="")
    assert folders_of(tmp_path) == {"train": "train val", "val": "test"}


def test_a_path_that_exists_is_followed_and_an_undeclared_split_is_found_by_its_folder(tmp_path):
    for folder in ("one", "two", "test"):
        write_yolo(tmp_path / "there", folder)
    (tmp_path / "here").mkdir()
    for place in ("here", "there"):
        (tmp_path / place / "data.yaml").write_text(
            f"path: {tmp_path}/there\ntrain: images/one\nval: images/two{NAMES}"
        )
    assert folders_of(tmp_path / "here") == {"train": "one", "val": "two"}
    assert folders_of(tmp_path / "there") == {"train": "one", "val": "two", "test": "test"}


@pytest.mark.parametrize(
    "text, what", [("train: images/two" + NAMES, "split"), ("val: images/two\nnames: [a, b]", "classes")]
)
def test_two_declarations_that_disagree_are_both_named(tmp_path, text, what):
    write_yolo(tmp_path, "one"), write_yolo(tmp_path, "two")
    (tmp_path / "data.yaml").write_text("train: images/one\nval: images/two" + NAMES)
    (tmp_path / "old.yaml").write_text(text)
    message = refusal(call, "data", tmp_path)
    assert "data.yaml and" in message and f"old.yaml disagree on the {what}" in message


@pytest.mark.parametrize(
    "text",
    [
        YOLO_LINES.replace(" ", "\t").replace("\r", "\t\r"),
        YOLO_LINES.replace(" ", ",") + ",,,,",
        YOLO_LINES.replace(" ", "\xa0"),
        '"0","0,25","0,25","0,25","0,25"\n"1","0,375","0,25","0,25","0,25"',
        YOLO_LINES.replace(" ", ", "),
        YOLO_LINES.replace(" ", ";").replace(".", ","),
        YOLO_LINES.replace("1 0.375", "1.0 3.75E-01"),
        "0 .125 .125 .375 .125 .375 .375 .2 .2\n1 .25 .125 .5 .125 .5 .375 .25 .375",
    ],
)
def test_rows_as_spreadsheets_and_segmenters_save_them(tmp_path, text):
    write_yolo(tmp_path, "train", text=text)
    (tmp_path / "images/train/a.txt").write_text("2 cars wait at a light.")
    (tmp_path / "labels/train/README.txt").write_bytes("Caf\xe9, version 2".encode("cp1252"))
    (tmp_path / "classes.txt").write_text("car\r\nperson\r\n", "utf-16")
    assert folders_of(tmp_path) == {"train": "train"}


def test_names_in_an_unknown_encoding_are_refused(tmp_path):
    write_yolo(tmp_path, "train")
    (tmp_path / "classes.txt").write_text("car\nFu\xdfg\xe4nger", "cp1252")
    assert "classes.txt: save it as UTF-8" in refusal(call, "data", tmp_path)


@pytest.mark.parametrize("unlabelled, images", [("cd", 4), ("cde", 2)])
def test_images_with_no_label_file_are_backgrounds_unless_most_are(tmp_path, unlabelled, images):
    write_yolo(tmp_path, "train")
    (tmp_path / "data.yaml").write_text(NAMES)
    for name in unlabelled:
        save_image(tmp_path / f"images/train/{name}.jpg")
    loaded = load_dataset([tmp_path])
    assert len(loaded.splits["train"]) == images and ("3 of its 5 images" in "".join(loaded.notes)) == (images == 2)


def test_each_folders_class_list_is_read_once(tmp_path, monkeypatch):
    for number in range(20):
        write_yolo(tmp_path, f"val/{number}")
        (tmp_path / f"labels/val/{number}/classes.txt").write_text(f"car\nperson{number}")
    reads, real = [], yolo_config.read_names
    monkeypatch.setattr(yolo_config, "read_names", lambda path: (reads.append(path), real(path))[1])
    assert len(load_dataset([tmp_path]).classes) == 21 and len(reads) <= 40


def test_no_output_replaces_a_label_or_a_declaration(tmp_path, finished_run):
    write_yolo(tmp_path, "val")
    (tmp_path / "data.yaml").write_text(NAMES)
    for out in ("data.yaml", "labels/val/a.txt"):
        assert "inputs" in refusal(call, "evaluate", finished_run, "--data", tmp_path, "--out", tmp_path / out)


@pytest.mark.parametrize("first", ["class,x,y,w,h", "sep=;", "# fixed", "2", "0 nan nan nan nan", "0 .5 .5 .1 .1 car"])
@pytest.mark.parametrize("folder", ["labels", "images"])
def test_a_label_file_with_an_odd_line_is_refused_and_never_background(tmp_path, first, folder):
    write_yolo(tmp_path, "train")
    (tmp_path / "data.yaml").write_text(NAMES)
    (tmp_path / "labels/train/a.txt").unlink()
    (tmp_path / folder / "train/a.txt").write_text(f"{first}\n{YOLO_LINES}")
    assert "a.txt" in refusal(call, "data", tmp_path)


def test_a_triangle_counts_among_polygons(tmp_path):
    write_yolo(tmp_path, "train", "bc", "1 .25 .125 .5 .125 .5 .375 .25 .375")
    write_yolo(tmp_path, "train", "a", "0 .125 .125 .375 .125 .375 .375")
    (tmp_path / "data.yaml").write_text(NAMES)
    assert contents(load_dataset([tmp_path]))["train", "a"] == BOXES[:1]


def test_roboflows_dots_never_reach_the_export_above(tmp_path):
    for root, folder in ((tmp_path, "old"), (tmp_path / "v2", "new")):
        write_yolo(root, f"train/{folder}")
        (root / "data.yaml").write_text("train: ../images/train" + NAMES)
    assert folders_of(tmp_path / "v2") == {"train": "new"}


def test_a_training_list_that_names_nothing_is_refused(tmp_path):
    write_yolo(tmp_path, "all", ["001", "002"])
    (tmp_path / "data.yaml").write_text(NAMES)
    (tmp_path / "train.txt").write_text("1\n2")  # a spreadsheet took its zeros
    assert "train.txt: none of its lines" in refusal(call, "data", tmp_path)


@pytest.mark.parametrize("kind", [kind for kind in DECLARATIONS if kind not in ("no names", "darknet")])
def test_a_yaml_is_given_as_the_data(tmp_path, kind):
    for folder in ("train", "val", "test"):
        write_yolo(tmp_path, folder, "a")
    for name, text in DECLARATIONS[kind].items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "old.yaml").write_text("train: images/test\nnames: [a, b]")
    save_json(tmp_path / "train.json", coco_of(["images/test/a.jpg"]))
    assert folders_of(tmp_path / next(iter(DECLARATIONS[kind]))) == {"train": "train val", "val": "test"}
    assert "or its data.yaml" in refusal(call, "data", tmp_path / "train.json")


@pytest.mark.parametrize(
    "yaml, text",
    [
        ("data.yaml", "path: {v1}\ntrain: set/images/train\nval: set/images/val"),
        ("data.yaml", "path: ../v1/set\ntrain: images/train\nval: images/val"),
        ("set/data.yaml", "path: {v1}/set\ntrain: {v1}/set/images/train\nval: images/val"),
        ("set/data.yaml", "train: {v1}/set/images/train\nval: {v1}/set/images/val"),
        ("cfg/data.yaml", "path: {v1}/set\ntrain: images/train\nval: images/val"),
        ("data.yaml", "path: {v1}\ntrain: train.txt\nval: set/images/val"),
    ],
)
def test_a_copy_is_not_read_from_its_original(tmp_path, yaml, text):
    original = tmp_path / "v1"
    for split in ("train", "val"):
        write_yolo(original / "set", split)
    (original / "train.txt").write_text(f"{original}/set/images/train/a.jpg\n{original}/set/images/train/b.jpg")
    (original / yaml).parent.mkdir(exist_ok=True)
    (original / yaml).write_text(text.format(v1=original) + NAMES)
    copy = shutil.copytree(original, tmp_path / "v2")
    for given in (copy, copy / yaml):
        frames = load_dataset([given]).frames()
        assert len(frames) == 4 and all(frame.path.is_relative_to(copy) for frame in frames)
