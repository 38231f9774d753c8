import shutil

import pytest
from helpers import refusal, save_image, train, write_split

from data import find_pairs, load_dataset
from readers.fingerprint import fingerprint
from runtime.run_folder import Run

NAMES = {
    "folders": lambda clip, number, view: f"clip{clip}/{number}.png",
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


def test_a_clip_whose_frames_are_only_numbered_shows_in_the_note(tmp_path):
    write_split(tmp_path / "train", ["1.png", "2.png", *(f"road_{number}.png" for number in range(10))])
    assert any(note.endswith("by name: (unnamed)") for note in load_dataset([tmp_path]).notes)
