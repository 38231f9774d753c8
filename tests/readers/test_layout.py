"""We read what the user pointed at, and say which file came nearest when we cannot."""

import cProfile
import json
import pstats
import re

import pytest
from helpers import BOXES, call, coco_of, contents, refusal, save_image, save_json, write_split

from data import find_pairs, load_dataset

YOLO = "0 0.25 0.25 0.25 0.25\n1 0.375 0.25 0.25 0.25\n"
VOC = "".join(
    f"<object><name>{name}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
    f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
    for name, (x1, y1, x2, y2) in BOXES
)
LABELS = {"txt": YOLO, "xml": f"<annotation>{VOC}</annotation>"}


def write(root, images, labels, stems="ab", suffix="txt"):
    """Either folder may be None."""
    for stem in stems:
        if images is not None:
            save_image(root / images / f"{stem}.jpg", seed=list(f"{images}{stem}".encode()))
        if labels is not None:
            (root / labels).mkdir(parents=True, exist_ok=True)
            (root / labels / f"{stem}.{suffix}").write_text(LABELS[suffix])
    (root / "classes.txt").write_text("car\nperson")


@pytest.mark.parametrize("suffix", LABELS)
@pytest.mark.parametrize(
    "images, labels, same_stems",
    [
        ("{}/img", "{}/ann", True),
        ("fotos/{}", "etiketten/{}", True),
        ("{}_pictures", "{}_boxes", True),
        ("{}/images", "{}/labels/v2", True),
        ("{}", "gt/{}", True),
        ("pics/{}", "boxes", False),
        ("pics", "boxes/{}", False),
    ],
)
def test_folders_of_any_names_pair_up_by_stem(tmp_path, images, labels, same_stems, suffix):
    stems = {"train": "abc", "val": "ab" if same_stems else "de"}
    for split in stems:
        write(tmp_path, images.format(split), labels.format(split), stems[split], suffix)
    loaded = load_dataset([tmp_path])
    assert contents(loaded) == {(split, stem): BOXES for split in stems for stem in stems[split]}
    for split, frames in loaded.splits.items():
        assert {frame.path.parent for frame in frames} == {tmp_path / images.format(split)}


def test_an_empty_label_file_in_such_a_folder_is_background(tmp_path):
    write(tmp_path, "train/pics", "train/boxes", "abc")
    for stem in "bc":
        (tmp_path / f"train/boxes/{stem}.txt").write_text("")
    assert list(contents(load_dataset([tmp_path])).values()) == [BOXES, [], []]


@pytest.mark.parametrize(
    "images, labels, suffix",
    [
        (None, "labels_old/pier", "txt"),
        ("previews/pier", "labels_old/pier", "txt"),
        (None, "labels/lock", "txt"),
        (None, "xml", "xml"),
        ("images/day1", "labels/day2", "txt"),
        ("val/pics", "test/boxes", "txt"),
    ],
)
def test_a_folder_that_has_a_partner_or_is_another_clips_gets_no_stray_labels(tmp_path, images, labels, suffix):
    write(tmp_path, "images/pier", "labels/pier")
    (tmp_path / "labels/pier/a.txt").write_text("0 0.25 0.25 0.25 0.25")
    write(tmp_path, images, labels, suffix=suffix)
    frames = load_dataset([tmp_path]).frames()
    assert [(frame.name, len(frame.boxes)) for frame in frames] == [("images/pier/a.jpg", 1), ("images/pier/b.jpg", 2)]


@pytest.mark.parametrize("images, labels", [("masks", None), (None, "more")])
def test_two_folders_that_pair_equally_well_are_named(tmp_path, images, labels):
    write(tmp_path, "pics", "boxes")
    write(tmp_path, images, labels)
    message = refusal(call, "data", tmp_path)
    assert "pair equally well" in message and (images or labels) in message


@pytest.mark.parametrize("kind", ["list", "coco"])
@pytest.mark.parametrize(
    "here, absent, train_stems",
    [
        ("day1", "day2", "c"),
        ("pier", "lock", "abc"),
        ("images/pier", "images/lock", "c"),
        ("a1/images", "a2/images", "c"),
        ("day1/north", "day2/north", "c"),
        ("pier/north", "lock/north", "abc"),
    ],
)
def test_an_absent_clips_frames_have_no_stand_ins(tmp_path, kind, here, absent, train_stems):
    write(tmp_path, here, here if kind == "list" else None, "abc")
    for split, folder, stems in (("train", here, train_stems), ("val", absent, "ab")):
        names = [f"{folder}/{stem}.jpg" for stem in stems]
        if kind == "list":
            (tmp_path / f"{split}.txt").write_text("\n".join(names))
        else:
            save_json(tmp_path / f"{split}.json", coco_of(names))
    loaded = load_dataset([tmp_path])
    assert list(contents(loaded)) == [("train", stem) for stem in train_stems]
    assert any("val." in note for note in loaded.notes)
    if train_stems == "c":  # a stored run reads its data as it did
        assert "val" in load_dataset([tmp_path], reader_version=2).splits


@pytest.mark.parametrize("written", ["C:\\me\\shots\\", "/data/upload/1/", "images/", ""])
def test_another_machines_folder_is_no_clip(tmp_path, written):
    write(tmp_path, "photos_2", None)
    save_json(tmp_path / "train.json", coco_of([f"{written}{stem}.jpg" for stem in "ab"]))
    assert list(contents(load_dataset([tmp_path]))) == [("train", "a"), ("train", "b")]


def test_a_stray_file_of_another_format_replaces_nothing(tmp_path):
    write(tmp_path, "images", "labels", "abc")
    write_split(tmp_path / "sample")
    loaded = load_dataset([tmp_path])
    assert [frame.name for frame in loaded.frames()] == [f"images/{stem}.jpg" for stem in "abc"]
    assert any("_annotations.coco.json: its labels in a second" in note for note in loaded.notes)


def test_a_stored_run_still_reads_the_format_that_had_its_train_split(tmp_path):
    write(tmp_path, "images", "labels", "abc")
    write(tmp_path, None, "Annotations", "abc", "xml")
    (tmp_path / "data.yaml").write_text("train: one.txt\nval: two.txt")
    (tmp_path / "one.txt").write_text("a\nb")
    (tmp_path / "two.txt").write_text("c")
    save_json(tmp_path / "val.json", coco_of(["c.jpg"]))
    assert list(contents(load_dataset([tmp_path], reader_version=2))) == [("train", "a"), ("train", "b"), ("val", "c")]


@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.jsonl", json.dumps({"file_name": "a.jpg", "objects": {"bbox": [[1, 2, 3, 4]]}})),
        ("_annotations.csv", "filename,class,xmin\r\na.jpg,car,1\r\nb.jpg,car,2"),
        ("a.json", json.dumps({"shapes": [], "imagePath": "a.jpg"})),
        ("cvat.xml", '<annotations><image name="a.jpg"/></annotations>'),
        ("a.txt", "0 .5 .5 .1 .1"),
    ],
)
def test_a_refusal_names_the_nearest_file(tmp_path, name, text):
    save_image(tmp_path / "train/a.jpg")
    (tmp_path / "train" / name).write_text(text)
    (tmp_path / "README.txt").write_text("a.jpg and b.jpg are for training.")
    save_json(tmp_path / "camera.json", {"lens": 12, "remarks": "long " * 99})
    message = refusal(call, "data", tmp_path)
    assert f"the closest candidate is {tmp_path / 'train' / name}" in message or f"{name}: YOLO labels need" in message


@pytest.mark.parametrize(
    "name, text",
    [
        ("folds.csv", "a.jpg,0\nb.jpg,1"),
        ("meta/split.json", "[3, 4]"),
        ("eval_list.txt", "images/c.jpg"),
        ("folds.yaml", "held:\n- c.jpg"),
    ],
)
def test_a_hold_out_names_a_file_that_may_give_a_split(tmp_path, name, text):
    write(tmp_path, "images", "labels", "abcdefghijkl")
    assert not any("not read" in note for note in load_dataset([tmp_path]).notes)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    notes = load_dataset([tmp_path]).notes
    assert f"not read, but may define a split: {tmp_path / name}" in notes and "there is no" not in " ".join(notes)


@pytest.mark.parametrize("suffix", LABELS)
def test_one_label_folder_serves_images_in_a_folder_for_each_class(tmp_path, suffix):
    write(tmp_path, "train/images/cat", "train/annotations", "ab", suffix)
    write(tmp_path, "train/images/sea_lion", "train/annotations", "cd", suffix)
    assert contents(load_dataset([tmp_path])) == {("train", stem): BOXES for stem in "abcd"}
    (tmp_path / "train/images/cat/a.jpg").unlink()
    assert "no image file" in refusal(call, "data", tmp_path)


def test_a_stale_format_gives_way_and_images_that_only_it_labels_are_no_background(tmp_path):
    write(tmp_path, "train", "train", "abcde")
    write(tmp_path, "train", "train", "fg", "xml")
    save_json(tmp_path / "train/old.json", coco_of(["a.jpg"]))
    (tmp_path / "train/g.txt").write_text("")
    assert contents(load_dataset([tmp_path])) == {("train", stem): BOXES for stem in "abcde"} | {("train", "g"): []}


@pytest.mark.parametrize("folder, stems", [("sliced/train", "cdefghij"), ("train", "cde")])
def test_a_train_split_does_not_give_way_to_other_images_or_to_a_few_more(tmp_path, folder, stems):
    write_split(tmp_path / "train")
    write(tmp_path, folder, folder, stems)
    assert list(contents(load_dataset([tmp_path]))) == [("train", "a"), ("train", "b")]


@pytest.mark.parametrize("train", ["../train", "ROOT/v1/train"])
def test_a_validation_set_outside_the_data_is_read_though_train_has_moved(tmp_path, train):
    for root in ("v1", "v2"):
        write(tmp_path / root, "train", "train")
    write(tmp_path / "bench", "val", "val", "c")
    (tmp_path / "v2/data.yaml").write_text(f"train: {train}\nval: ROOT/bench/val".replace("ROOT", str(tmp_path)))
    assert [frame.path.parts[-3] for frame in load_dataset([tmp_path / "v2"]).frames()] == ["v2", "v2", "bench"]


def test_words_that_other_folders_share_do_not_part_labels_from_their_images(tmp_path):
    write(tmp_path, "one/photos", "one/photos_xml", "ab", "xml")
    write(tmp_path, "two/photos", "two/xml", "cd", "xml")
    save_image(tmp_path / "runs/xml/results.png")
    assert len(load_dataset([tmp_path]).frames()) == 4


def test_images_without_labels_are_counted_in_every_format(tmp_path):
    write_split(tmp_path / "coco")
    write(tmp_path, "coco", None, "xyz")
    assert any(note.startswith("3 images have no labels") for note in load_dataset([tmp_path / "coco"]).notes)
    write(tmp_path / "yolo", "images", "labels", "abc")
    write(tmp_path / "yolo", "images", None, "xy")
    assert any(note.startswith("2 images have no label file") for note in load_dataset([tmp_path / "yolo"]).notes)


@pytest.mark.parametrize("kind, folders", [("coco", ["train", "val"]), ("yolo", ["TrainImages", "ValImages"])])
def test_the_images_folders_give_the_splits_that_the_labels_do_not(tmp_path, kind, folders):
    for folder, stems in zip(folders, ("abc", "de"), strict=True):
        write(tmp_path, folder, folder if kind == "yolo" else None, stems)
    if kind == "coco":
        save_json(tmp_path / "all.json", coco_of([f"{path.parent.name}/{path.name}" for path in tmp_path.glob("*/*")]))
    splits = load_dataset([tmp_path]).splits
    assert {split: sorted(f.path.stem for f in splits[split]) for split in splits} == {
        "train": [*"abc"],
        "val": [*"de"],
    }


@pytest.mark.parametrize("there", ["train", "val"])
@pytest.mark.parametrize("keys", ["path: {0}\ntrain: train\nval: val", "train: {0}/train\nval: {0}/val"])
def test_what_a_half_finished_copy_lacks_is_not_read_from_the_original(tmp_path, keys, there):
    for root, splits in ((tmp_path / "v1", ["train", "val"]), (tmp_path / "v2", [there])):
        for split in splits:
            write(root, split, split)
        (root / "data.yaml").write_text(keys.format(tmp_path / "v1"))
    assert {frame.path.parent for frame in load_dataset([tmp_path / "v2"]).frames()} == {tmp_path / "v2" / there}


def test_another_data_set_beside_the_yaml_is_no_copy(tmp_path):
    write(tmp_path / "real", "train", "train")
    write(tmp_path / "project", "train", "train", "xy")
    (tmp_path / "project/boats.yaml").write_text(f"path: {tmp_path / 'real'}\ntrain: train\nnames: [car, person]")
    assert list(contents(load_dataset([tmp_path / "project/boats.yaml"]))) == [("train", "a"), ("train", "b")]


@pytest.mark.parametrize("lists, line", [("data/splits", "images/{}.jpg"), ("config", "ROOT/data/images/{}.jpg")])
def test_the_images_of_a_given_yamls_lists_may_lie_elsewhere(tmp_path, lists, line):
    write(tmp_path / "data", "images", "labels", "abc")
    (tmp_path / lists).mkdir()
    for split, stems in (("train", "ab"), ("val", "c")):
        (tmp_path / lists / f"{split}.txt").write_text(
            "\n".join(map(line.format, stems)).replace("ROOT", str(tmp_path))
        )
    top, _, below = lists.partition("/")
    (tmp_path / top / "data.yaml").write_text(
        f"train: ./{below}/train.txt\nval: ./{below}/val.txt\nnames: [car, person]"
    )
    assert list(contents(load_dataset([tmp_path / top / "data.yaml"]))) == [
        ("train", "a"),
        ("train", "b"),
        ("val", "c"),
    ]


@pytest.mark.parametrize("labels, own_file", [("xml", None), ("img", "classes.txt"), ("img", "train.txt")])
def test_the_work_of_reading_grows_in_step_with_the_folders(tmp_path, labels, own_file):
    def calls(clips):
        for clip in range(clips):
            write(tmp_path / f"{clips}/clip{clip}", "img", labels, suffix="txt" if own_file else "xml")
            if own_file == "train.txt":
                (tmp_path / f"{clips}/clip{clip}/train.txt").write_text("data/img/a.jpg\ndata/img/b.jpg")
        with cProfile.Profile() as profile:
            assert len(load_dataset([tmp_path / str(clips)]).frames()) == 2 * clips
        return pstats.Stats(profile).total_calls

    calls(5)  # for the imports
    assert calls(120) < 4.4 * calls(30)


def test_previews_of_some_photos_do_not_take_their_labels(tmp_path):
    write(tmp_path, "photos", "xml", "abc", "xml")
    write(tmp_path, "xml_drawn", None, "a")
    assert "pair equally well" in refusal(call, "data", tmp_path)


def test_an_absolute_path_is_not_replaced_by_another_folder_of_its_name(tmp_path):
    write(tmp_path / "data", "train", "train")
    write(tmp_path / "data", "val", "val", "c")
    write(tmp_path / "bench", "val", "val", "d")
    (tmp_path / "data/data.yaml").write_text(f"train: train\nval: {tmp_path}/bench/val")
    assert list(contents(load_dataset([tmp_path / "data"])))[2:] == [("val", "d")]


def test_an_older_label_folder_never_supplies_some_of_the_labels(tmp_path):
    write(tmp_path, "photos", "xml", "ab", "xml")
    write(tmp_path, "photos", "an_old_xml", "bc", "xml")
    assert "pair equally well" in refusal(call, "data", tmp_path)


def test_a_copys_lists_do_not_lead_to_the_clips_that_only_the_original_has(tmp_path):
    for root, clips in (("v1", ["day1", "day2"]), ("v2", ["day1"])):
        for clip in clips:
            write(tmp_path / root, f"images/{clip}", f"labels/{clip}")
    (tmp_path / "v2/train.txt").write_text("\n".join(map(str, tmp_path.glob("v1/images/*/*.jpg"))))
    (tmp_path / "v2/data.yaml").write_text("train: train.txt\nnames: [car, person]")
    assert {f.path.parent for f in load_dataset([tmp_path / "v2/data.yaml"]).frames()} == {tmp_path / "v2/images/day1"}


@pytest.mark.parametrize("words, views", [(["ground", "drone"], {"ground", "aerial"}), (["bird", "drone"], {"main"})])
def test_file_names_give_the_views_if_they_name_both(tmp_path, words, views):
    write(tmp_path, "train", "train", [f"{word}_{number}" for word in words for number in range(2)])
    frames = load_dataset([tmp_path]).frames()
    assert {frame.view for frame in frames} == views and len(find_pairs(frames)) == 2 * (len(views) - 1)


@pytest.mark.parametrize("kind", ["list", "coco"])
@pytest.mark.parametrize(
    "folder, written",
    [
        ("day{}", "day{}"),
        ("day{}/img1", "/home/me/set2/day{}/img1"),
        ("day{}/images", "day{}"),
        ("day{}/img1", "day{}"),
        ("images/day{}", "/d/day{}.mp4"),
        ("images/day{}", "day{}/img1"),
    ],
)
def test_the_work_of_reading_grows_in_step_with_the_absent_clips(tmp_path, kind, folder, written):
    def calls(clips):
        root = tmp_path / str(clips)
        for clip in range(clips):
            write(root, folder.format(clip), folder.format(clip) if kind == "list" else None, "a")
        for split, numbers in (("train", range(clips)), ("val", range(clips, 2 * clips))):
            names = [f"{written.format(clip)}/a.jpg" for clip in numbers]
            if kind == "list":
                (root / f"{split}.txt").write_text("\n".join(names))
            else:
                save_json(root / f"{split}.json", coco_of(names))
        with cProfile.Profile() as profile:
            frames = load_dataset([root], held_out={}).splits["train"]
        assert sorted(frame.path.parent for frame in frames) == sorted(root / folder.format(n) for n in range(clips))
        assert all(
            re.findall(r"day\d+", frame.name) == re.findall(r"day\d+", "/".join(frame.parts)) for frame in frames
        )
        return pstats.Stats(profile).total_calls

    calls(5)  # for the imports
    assert calls(120) < 4.4 * calls(30)


@pytest.mark.parametrize("kind", ["list", "coco"])
@pytest.mark.parametrize("below", ["", "/img1"])
def test_an_absent_clips_labels_never_go_on_the_unlabelled_frames_of_another(tmp_path, kind, below):
    write(tmp_path, f"images/alley{below}", f"labels/alley{below}" if kind == "list" else None, "abcd")
    for split, names in (("train", ["alley/a", "alley/b"]), ("val", ["beach/c", "plaza/d"])):
        names = [name.replace("/", f"{below}/") + ".jpg" for name in names]
        if kind == "list":
            (tmp_path / f"{split}.txt").write_text("\n".join(names))
        else:
            save_json(tmp_path / f"{split}.json", coco_of(names))
    assert list(contents(load_dataset([tmp_path]))) == [("train", "a"), ("train", "b")]


@pytest.mark.parametrize(
    "ground, aerial, pairs",
    [
        ("one/1 one/2 two/1 two/2 two/3", "one/1 one/2 six/1 six/2 six/3", 2),
        ("d1/t1/1 d2/t1/1 d1/t2/1", "d1/t1/1 d2/t1/1 d2/t3/1", 2),
        ("ground1/1 ground2/1", "drone1/1 drone2/1", 2),
        ("ground_1 ground_2", "drone_1 drone_2", 2),
        ("gopro1/a_1 gopro2/b_1 gopro1/a_2", "dji1/a_1 dji2/b_1 dji1/a_2 dji2/a_2", 2),
        ("one/1 two/1", "paired/one/1 paired/two/1 park/seq/1 pier/seq/1", 2),
    ],
)
def test_frames_pair_within_their_clip_and_never_across(tmp_path, ground, aerial, pairs):
    ground = [f"drone_study/{name}" if "ground" in name else f"ground/{name}" for name in ground.split()]
    aerial = [f"drone_study/{name}" if "drone" in name else f"drone/{name}" for name in aerial.split()]
    for name in ground + aerial:
        folder, _, stem = name.rpartition("/")
        write(tmp_path, folder, folder, [stem])
    frames = load_dataset([tmp_path]).frames()
    found = {tuple(frames[index].name.removesuffix(".jpg") for index in pair) for pair in find_pairs(frames)}
    assert found == set(zip(ground[:pairs], aerial[:pairs], strict=True))


def test_clips_that_are_named_like_a_split_are_still_clips(tmp_path):
    write(tmp_path, "test1", None, "abc")
    save_json(tmp_path / "train.json", coco_of(["test1/a.jpg", "test2/b.jpg"]))
    assert "no image file for test2/b.jpg" in refusal(call, "data", tmp_path)


def test_paths_from_two_machines_lead_into_one_folder(tmp_path):
    write(tmp_path, "photos", None, "abc")
    save_json(tmp_path / "train.json", coco_of(["photos/a.jpg", "photos/b.jpg"]))
    save_json(tmp_path / "val.json", coco_of(["C:/Users/me/new/c.jpg"]))
    assert list(contents(load_dataset([tmp_path]))) == [("train", "a"), ("train", "b"), ("val", "c")]


def test_a_date_in_a_foreign_path_does_not_choose_the_clip(tmp_path):
    for clip in range(25):
        write(tmp_path, f"seq_{clip:02}/frames", None, "a")
    save_json(tmp_path / "train.json", coco_of([f"/d/2024-05-12/seq_{clip:02}/a.jpg" for clip in range(25)]))
    frames = load_dataset([tmp_path]).frames()
    assert len(frames) == 25 and all(frame.parts[0] in frame.name for frame in frames)
