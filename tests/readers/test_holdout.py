import json
import shutil

import numpy as np
import pytest
from helpers import call, refusal, save_image, save_json, train, write_split

from data import find_pairs, load_dataset, load_run_data
from readers.fingerprint import fingerprint
from readers.frames import box_counts
from readers.seen import digests_in, images_seen, with_resaved
from reporting.experiments import stored_predictions
from runtime.cli import Problem
from runtime.run_folder import Run

NAMES = {
    "folders": lambda clip, number, view: f"clip{clip}/{number}.png",
    "folders that end alike": lambda clip, number, view: f"clip{clip}/JPEGImages/{number}.png",
    "folders that begin unalike": lambda clip, number, view: f"{view[0]}{(clip + number) % 2}/clip{clip}/{number}.png",
    "clips, by name": lambda clip, number, view: f"{view}_clip{clip}_{number}.png",
    "mavrec": lambda clip, number, view: f"scene_{clip}_x_{view}_{number:06}.PNG",
}


@pytest.mark.parametrize("kind", NAMES)
@pytest.mark.parametrize("folder, splits", [("train", ["train", "val"]), ("all", ["train", "val", "test"])])
def test_whole_clips_are_held_out_with_their_pairs_wherever_the_data_lies(tmp_path, kind, folder, splits):
    clip_of = {}
    for view in ("ground", "drone"):
        names = {NAMES[kind](clip, number, view): clip for clip in range(7) for number in range(3)}
        write_split(tmp_path / "a" / folder / view, list(names))
        clip_of |= names
    loaded = load_dataset([tmp_path / "a"])
    assert list(loaded.splits) == splits and len(loaded.frames()) == 42
    clips = [{clip_of[frame.name] for frame in frames} for frames in loaded.splits.values()]
    assert sum(map(len, clips)) == 7 and len(clips[0]) >= 3
    assert all(2 * len(find_pairs(frames)) == len(frames) for frames in loaded.splits.values())
    assert sum("held out of train" in note for note in loaded.notes) == len(splits) - 1
    assert fingerprint(load_dataset([shutil.move(tmp_path / "a", tmp_path / "b")])) == fingerprint(loaded)


def test_one_clip_is_cut_into_stretches_and_trains(tmp_path):
    write_split(tmp_path / "data", [f"frame{number}.png" for number in range(60)])
    for frames in load_dataset([tmp_path / "data"]).splits.values():
        stretches = [int(frame.path.stem[5:]) // 3 for frame in frames]
        assert len(frames) in (9, 42) and all(stretches.count(stretch) == 3 for stretch in stretches)
    train(tmp_path / "data", tmp_path / "run", "--method", "cpa", "--epochs", 1)
    assert Run(tmp_path / "run").result()["test"]["main"]["images"] == 9


def test_folders_that_are_classes_are_no_clips(tmp_path):
    for label in range(3):
        for number in range(8):
            save_image(tmp_path / f"kind{label}/{'abc'[label]}{number}.png", seed=8 * label + number)
            (tmp_path / f"kind{label}/{'abc'[label]}{number}.txt").write_text(f"{label} .5 .5 .2 .2")
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    splits = load_dataset([tmp_path]).splits
    assert len(splits) == 3 and {frame.labels[0] for frame in splits["train"]} == {0, 1, 2}


def test_a_validation_split_that_is_not_downloaded_is_not_replaced(tmp_path):
    write_split(tmp_path / "data/train", [f"{number}.png" for number in range(20)])
    write_split(tmp_path / "data/val", ["a.png"])
    (tmp_path / "data/val/a.png").unlink()
    assert "no val split" in refusal(train, tmp_path / "data", tmp_path / "run", "--method", "cpa")


def test_the_note_gives_the_names_of_files(tmp_path):
    write_split(tmp_path / "train", ["1.png", "2.png", *(f"Road_{number}.png" for number in range(10, 20))])
    assert any(note.endswith("in groups of similar names: 1.png, 2.png") for note in load_dataset([tmp_path]).notes)


def write_photos(root, labels, seeds=None):
    """`labels` has each file's classes, a letter for each box."""
    for number, (name, classes) in enumerate(labels.items()):
        save_image(root / f"{name}.png", seed=seeds[name] if seeds else list(name.encode()))
        rows = [f"{'abcd'.index(letter)} .5 .5 .{2 + number % 5} .2\n" for letter in classes]
        (root / f"{name}.txt").write_text("".join(rows))
    (root / "classes.txt").write_text("a\nb\nc\nd")
    return root


@pytest.mark.parametrize("pattern", ["{kind}_{number}", "{kind}/{number}", "{number}{kind}", "{kind}{kind} ({number})"])
@pytest.mark.parametrize("seed", range(3))
def test_train_keeps_most_of_each_class_however_the_files_are_named(tmp_path, pattern, seed):
    rng, labels = np.random.default_rng(seed), {}
    for kind in "abcd":
        for number in range(rng.integers(15, 40)):
            labels[pattern.format(kind=kind, number=number)] = kind + ("abcd" if number == 7 else "")
    loaded = load_dataset([write_photos(tmp_path, labels)])
    assert list(loaded.splits) == ["train", "val", "test"] and len(loaded.frames()) == len(labels)
    assert (2 * box_counts(loaded.splits["train"], 4) > box_counts(loaded.frames(), 4)).all()


@pytest.mark.parametrize(
    "copies",
    [
        ["IMG_{}_jpg.rf.0a1b", "IMG_{}_jpg.rf.77ff", "IMG_{}_jpg.rf.c3d4"],
        ["IMG_{}", "IMG_{}_dark", "IMG_{} (1)"],
        ["IMG_{}_aug1", "IMG_{}_aug2", "IMG_{}-flipped"],
        ["IMG_{}_warm", "IMG_{}_cold"],
        ["IMG_{}", "aug_0_IMG_{}", "rot90_IMG_{}"],
        ["original/IMG_{}", "flipped/IMG_{}", "augmented/IMG_{}_2"],
        ["camera/IMG_{}", "more/IMG_{}_flipped"],
        ["raw/IMG_{}", "flip/IMG_{}"],
        ["cc161259-IMG_{}", "1ab8eee1-IMG_{}_flipped"],
        ["IMG_{}", "photos_original_IMG_{}.jpg_35547018"],
    ],
)
def test_a_photos_augmented_copies_stay_together(tmp_path, copies):
    photo_of = {pattern.format(number): number for pattern in copies for number in range(100, 127)}
    splits = load_dataset([write_photos(tmp_path, dict.fromkeys(photo_of, "a"))]).splits
    photos = [{photo_of[frame.name.removesuffix(".png")] for frame in frames} for frames in splits.values()]
    assert len(photos) == 3 and sum(map(len, photos)) == 27


@pytest.mark.parametrize("name", ["crop_{}", "image ({})", "bus_{}", "site2_orig_{}"])
def test_numbered_photos_are_no_copies_of_each_other(tmp_path, name):
    names = [name.format(number) for number in range(19)] + [name[:-3].strip(" (_")]
    splits = load_dataset([write_photos(tmp_path, dict.fromkeys(names, "a"))]).splits
    assert [len(frames) for frames in splits.values()] == [14, 3, 3]


def test_one_file_under_two_names_is_in_one_split(tmp_path):
    seeds = {f"{word}{number}": number * step % 23 for word, step in (("x", 1), ("y", 5)) for number in range(23)}
    splits = load_dataset([write_photos(tmp_path, dict.fromkeys(seeds, "a"), seeds)]).splits
    assert len(splits) == 3 and sum(len({frame.digest for frame in frames}) for frames in splits.values()) == 23


def test_the_classes_are_chosen_before_the_frames(tmp_path):
    labels = {f"{clip}_{number}": "ab" if clip in "pq" else "a" for clip in "pqrstuvwxyz" for number in range(20)}
    splits = load_dataset([write_photos(tmp_path, labels)], classes=["b"]).splits
    assert [box_counts(frames, 1)[0] for frames in splits.values()] == [28, 6, 6]


def digests(frames):
    return {frame.digest for frame in frames}


def test_no_model_of_a_chain_is_scored_on_what_one_before_it_was_trained_on(tmp_path):
    data, model, trained, validated = tmp_path / "data", "tiny", set(), set()
    for generation in range(3):  # the photos are renamed each time, and the runs before are deleted
        shutil.rmtree(data, ignore_errors=True)
        seeds = {f"shot{generation}_{n * 7 % 61}": n for n in range(20 * generation + 20)}
        write_photos(data, dict.fromkeys(seeds, "ab"), seeds)
        if generation:
            for split, used in (("val", trained), ("test", trained | validated)):
                scored = json.loads(call("evaluate", model, "--data", data, "--split", split, "--json"))
                assert scored["images"] == len(seeds) - len(used) and "trained_on" not in scored

        run = Run(tmp_path / f"run{generation}")
        train(data, run.folder, "--method", "cpa", "--epochs", 1, "--model", model)
        shutil.rmtree(model, ignore_errors=True)
        splits = load_run_data(run).splits
        assert len(splits["val"]) >= 3 and not trained & digests(splits["val"] + splits["test"])
        assert splits["test"] and not validated & digests(splits["test"])
        trained |= digests(splits["train"])
        validated |= digests(splits["val"])
        model = shutil.copytree(run.checkpoint(1), tmp_path / f"model{generation}")

    write_photos(data, {f"late_{number}": "ab" for number in range(9)})
    assert digests(load_run_data(run).splits["val"]) == digests(splits["val"])
    assert json.loads(call("evaluate", run.folder, "--json"))["paper"] == run.result()["val"]["main"]["paper"]
    shifted = {"image_id": load_run_data(run).splits["val"][0].id, "category_id": 1, "bbox": [1] * 4}
    save_json(run.checkpoint(1) / "scores/val-main.predictions.json", [shifted])
    with pytest.raises(Problem, match="other ids"):
        stored_predictions(run.checkpoint(1), load_run_data(run), "val", "main")


def test_a_declared_split_with_training_images_says_how_many(finished_run, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "data")
    for number in range(2):
        shutil.copy(data / f"train/aerial/train_0000{number}.png", data / f"val/aerial/val_0000{number}.png")
    assert json.loads(call("evaluate", finished_run, "--data", data, "--json"))["trained_on"] == 2
    said = "trained on 2 of its 3 images"
    assert said in capsys.readouterr().err and said in train(data, tmp_path / "runs/a", "--epochs", 1)
    assert said in call("select_checkpoint", tmp_path / "runs/a")
    call("report", tmp_path / "runs")
    assert all(said in (tmp_path / "runs" / name).read_text("utf-8") for name in ("report.md", "a/epoch-01/README.md"))


def test_a_folder_that_the_model_was_trained_on_whole_is_refused(finished_run, scenes, tmp_path):
    data = shutil.copytree(scenes / "train", tmp_path / "photos")
    assert "trained on all of its 18" in refusal(call, "evaluate", finished_run, "--data", data)
    assert "already trained on 18" in refusal(train, data, tmp_path / "run", "--model", finished_run)


def test_copies_of_photos_with_no_number_stay_together(tmp_path):
    photo_of = {f"{a}{b}{mark}": a + b for a in "pqrst" for b in "uvwxyz" for mark in ("", "_aug_0", "_rot90")}
    splits = load_dataset([write_photos(tmp_path, dict.fromkeys(photo_of, "a"))]).splits
    assert len(splits) == 3 and sum(len({photo_of[f.path.stem] for f in its}) for its in splits.values()) == 30


def test_a_new_clip_is_unseen_though_its_frames_have_old_names_and_a_new_class_leaves_the_run_whole(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_photos(data, {f"monday/JPEGImages/frame{number}": "ab" for number in range(20)})
    train(data, run, "--method", "cpa", "--epochs", 1)
    write_photos(data, {f"tuesday/JPEGImages/frame{number}": "ac" for number in range(20)})
    assert json.loads(call("evaluate", run, "--data", data, "--json"))["images"] == 26
    shutil.rmtree(data / "tuesday")
    write_photos(data, {"monday/JPEGImages/kayak": "c"})
    assert json.loads(call("evaluate", run, "--json"))["paper"] == Run(run).result()["val"]["main"]["paper"]


def write_labelled(root, numbers, kind, size, name="IMG_{}.png", site=0):
    """Each photo has its own boxes, and every fourth has none. COCO's are rounded to pixels."""
    coco = {"images": [], "annotations": [], "categories": [{"id": n, "name": "ab"[n]} for n in range(2)]}
    for number in numbers:
        rng, file = np.random.default_rng([site, number]), name.format(number)
        save_image(root / file, size, seed=[site, number])
        corners = rng.uniform(0, 0.7, (2 * bool(number % 4), 2))
        coco["images"].append({"id": number, "file_name": file})
        for label, corner in enumerate(corners):
            bbox = np.round([*corner, 0.2, 0.2] * np.tile(size, 2)).tolist()
            coco["annotations"].append({"image_id": number, "category_id": label, "bbox": bbox})
        if kind == "yolo":
            rows = [f"{label} {x + 0.1:.5f} {y + 0.1:.5f} .2 .2" for label, (x, y) in enumerate(corners)]
            (root / file).with_suffix(".txt").write_text("\n".join(rows[::-1]))
    (root / "classes.txt").write_text("a\nb") if kind == "yolo" else save_json(root / "all.json", coco)


@pytest.mark.parametrize(
    "before, after, size, name",
    [
        ("yolo", "yolo", (128, 96), "IMG_{}.png"),
        ("coco", "coco", (200, 150), "img_{}.jpg"),
        ("yolo", "coco", (160, 160), "IMG_{}_png.rf.0a1b.jpg"),
    ],
)
def test_photos_that_were_resized_or_converted_since_training_are_still_known(tmp_path, before, after, size, name):
    data, first, second = tmp_path / "data", Run(tmp_path / "first"), Run(tmp_path / "second")

    def numbers(run, *splits):
        frames = [frame for split in splits for frame in load_run_data(run).splits[split]]
        return {frame.path.stem.split("_")[1] for frame in frames}

    def scored():
        return json.loads(call("evaluate", first.folder, "--data", data, "--json"))["images"]

    write_labelled(data, range(20, 40), before, (256, 192))
    train(data, first.folder, "--method", "cpa", "--epochs", 1, "--classes", "a")
    trained, validated = numbers(first, "train"), numbers(first, "val")
    shutil.rmtree(data)
    write_labelled(data, range(40), after, size, name)
    assert scored() == 40 - len(trained)
    train(data, second.folder, "--method", "cpa", "--epochs", 1, "--model", first.folder)
    assert not trained & numbers(second, "val", "test") and not validated & numbers(second, "test")
    write_labelled(data, range(40), after, size, name, site=1)  # other photos, under the same names
    assert scored() == 40


def test_new_photos_that_are_named_like_copies_are_counted_in_a_note(tmp_path, capsys):
    write_photos(tmp_path / "data", {f"IMG_{number}": "ab" for number in range(20)})
    train(tmp_path / "data", tmp_path / "run", "--method", "cpa", "--epochs", 1)
    write_photos(tmp_path / "data", {f"IMG_{number} (2)": "ab" for number in range(20)})
    assert json.loads(call("evaluate", tmp_path / "run", "--data", tmp_path / "data", "--json"))["images"] == 12
    assert "14 more are left out" in capsys.readouterr().err


@pytest.mark.parametrize("cameras, every", [(1, 1), (1, 5), (1, 40), (5, 1)])
def test_a_fixed_cameras_next_day_is_new_though_its_names_and_boxes_are_not(tmp_path, cameras, every):
    names = [f"cam{number % cameras}_{number}" for number in range(40)]
    for day, folder in enumerate(("monday", "tuesday")):
        write_photos(tmp_path / folder, dict.fromkeys(names, ""), {name: [day, n] for n, name in enumerate(names)})
        for number in range(0, 40, every):
            (tmp_path / folder / f"{names[number]}.txt").write_text(f"0 .{2 + number % cameras} .5 .2 .2")
    recorded = digests_in(images_seen(load_dataset([tmp_path / "monday"], held_out={}), epochs=1)["trained_on"])
    assert len(recorded) == 80 and with_resaved(recorded, load_dataset([tmp_path / "tuesday"])) == recorded
