"""Which frames pair up, and what `python data.py` says of them."""

import json
import shutil

import pytest
import torch
from helpers import call, save_image, write_mavrec, write_split
from PIL import Image

import demo
from config import Config
from data import TrainingLoader, find_pairs, load_dataset
from readers.fingerprint import fingerprint
from readers.words import MAVREC_NAME, view_of


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"frames": "{split}/{view}", "test_frames": "Test /frames"},
        {"frames": "scaled_dataset/{split}/{word}view", "test_frames": "scaled_dataset/test/{word}view"},
    ],
)
def test_mavrec_in_each_layout(tmp_path, layout):
    loaded = load_dataset([write_mavrec(tmp_path, **layout)])
    assert loaded.classes == ["car", "traffic_light"]
    for split, group in loaded.splits.items():
        pairs = [(group[ground], group[aerial]) for ground, aerial in find_pairs(group)]
        assert len(group) == 8 and len(pairs) == 4
        for ground, aerial in pairs:
            assert ground.path.name.replace("ground", "drone") == aerial.path.name
            assert (ground.labels.tolist(), aerial.labels.tolist()) == ([1, 0], [0, 1])  # by name, not by id
            assert aerial.size == ((600, 337) if split == "test" else (320, 180))
    assert sum("same 4 clips" in note for note in loaded.notes) == 3


def test_real_mavrec_names_pair_up(samples):
    moments = {"aerial": set(), "ground": set()}
    for name in (samples / "data/mavrec_val_frame_names.txt").read_text().split():
        scene, clip, frame = MAVREC_NAME.search(name).groups()
        moments[view_of(clip)].add((scene, frame))
    assert [len(moments["aerial"]), len(moments["ground"]), len(moments["aerial"] & moments["ground"])] == [
        305,
        192,
        155,
    ]


def test_real_photos(samples):
    summary = json.loads(call("data", samples / "data/ground-vehicles", samples / "data/aerial-thermal", "--json"))
    assert (summary["images"], summary["boxes"], summary["pairs"], len(summary["classes"])) == (700, 3422, 0, 9)


def test_own_pairs_share_a_name_and_a_clip(tmp_path):
    write_split(tmp_path / "street/train", ["one/1.png", "two/1.png", "7.png", "lone.png"])
    write_split(tmp_path / "sky/train", ["7.jpg", "two/1.png", "one/1.png"])
    group = load_dataset([tmp_path / "street", tmp_path / "sky"]).splits["train"]
    pairs = [(group[ground].name, group[aerial].name) for ground, aerial in find_pairs(group)]
    assert pairs == [("one/1.png", "one/1.png"), ("two/1.png", "two/1.png"), ("7.png", "7.jpg")]

    summary = json.loads(call("data", tmp_path / "street", tmp_path / "sky", "--json", "--sheet", tmp_path / "s.png"))
    assert (summary["images"], summary["boxes"], summary["pairs"], summary["classes"]) == (7, 14, 3, ["car", "person"])
    assert summary["splits"]["train"]["ground"]["no_partner"] == 1
    assert summary["splits"]["train"]["ground"]["mAP_ceiling"] == pytest.approx(100)
    assert Image.open(tmp_path / "s.png").width > 1000


def test_limit_keeps_pairs_and_the_fingerprint_follows_content(scenes, tmp_path):
    assert [len(find_pairs(group)) for group in load_dataset([scenes], limit=4).splits.values()] == [2, 2, 2]
    expected = fingerprint(load_dataset([scenes]))
    copy = shutil.copytree(scenes, tmp_path / "moved")
    assert fingerprint(load_dataset([copy])) == expected
    save_image(next((copy / "val/ground").glob("*.png")), (128, 128))
    assert [key for key, value in fingerprint(load_dataset([copy])).items() if value != expected[key]] == ["val ground"]


@pytest.mark.parametrize("name", ["{view}/c{clip}/frames/1.png", "c{clip}_{view}/1.png"])
def test_clips_pair_in_either_layout(tmp_path, name):
    write_split(
        tmp_path / "train", [name.format(view=view, clip=clip) for view in ("ground", "aerial") for clip in "12"]
    )
    assert len(find_pairs(load_dataset([tmp_path]).splits["train"])) == 2


@pytest.mark.parametrize(
    "ground, aerial", [("ground_{}", "drone_{}"), ("{}-GroundView", "{}_UAV"), ("a_ground{}", "a_aerial_view_{}")]
)
def test_a_views_word_in_a_name_is_no_part_of_its_moment(tmp_path, ground, aerial):
    write_split(tmp_path / "street/train", [f"{ground.format(n)}.png" for n in ("01", "02")])
    write_split(tmp_path / "sky/train", [f"{aerial.format(n)}.png" for n in ("02", "01")])
    loaded = load_dataset([tmp_path / "street", tmp_path / "sky"])
    assert find_pairs(loaded.splits["train"]) == [(2, 1), (3, 0)]
    assert f"train/{ground.format('01')}.png with train/{aerial.format('01')}.png" in loaded.notes[-1]


@pytest.mark.parametrize("counts, doubted", [((3, 5), True), ((3, 3), False)])
def test_names_that_only_count_are_not_quietly_called_synchronized(tmp_path, counts, doubted):
    for view, count in zip(("ground", "aerial"), counts, strict=True):
        write_split(tmp_path / view / "train", [f"{number}.png" for number in range(1, count + 1)])
    assert ("by chance" in call("data", tmp_path)) == doubted


def test_the_lines_of_classes_hide_none(tmp_path):
    path = write_split(tmp_path / "val", classes=[f"c{number}" for number in range(60)])
    coco = json.loads(path.read_bytes())
    path.write_text(json.dumps(coco | {"annotations": [box | {"bbox": [8, 8, 9, 9]} for box in coco["annotations"]]}))
    for printed in (call("data", tmp_path), call("evaluate", "--predictions", path, "--annotations", path)):
        assert all(f"c{number} " in printed for number in range(60))


def test_the_geometry_of_a_view(tmp_path):
    write_split(tmp_path / "val")  # two boxes of 16 x 12 that half overlap, on 64 x 48
    geometry = json.loads(call("data", tmp_path, "--json"))["geometry"]["main"]
    expected = {"objects": 2, "box_area": 6.25, "coverage": 9.375, "spread": 6.25, "nearest": 12.5}
    assert geometry == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("processes", [1, 2, 3, 4])
def test_a_pair_shares_a_micro_batch_on_any_number_of_processes(scenes, monkeypatch, processes):
    dataset = load_dataset([scenes])
    config = Config(batch_size=2, accumulation=4, image_size=16, max_length=32, cache=False)
    loader = TrainingLoader(config, dataset, demo.make_tokenizer(dataset.classes), torch.device("cpu"))
    images = [image for pair in loader.pairs[:4] for image in pair]
    monkeypatch.setattr("data.WORLD_SIZE", processes)
    targets = []
    for rank in range(processes):
        monkeypatch.setattr("data.RANK", rank)
        for batch in loader.step(0, images).batches:
            assert (batch.views, batch.partners) == (["ground", "aerial"], [1, 0])
            targets += [target.tolist() for target in batch.unpad(batch.targets).split(batch.lengths)]
    assert sorted(targets) == sorted(loader.targets[image].tolist() for image in images)
    assert next(loader.batches(images[1:4], 3)).partners == [-1, 2, 1]
