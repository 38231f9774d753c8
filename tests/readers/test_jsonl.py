import json

import numpy as np
import pytest
from helpers import call, refusal, save_image

from data import load_dataset
from model import to_bins


def write_rows(folder, rows, encoding="utf-8"):
    for row in rows:
        save_image(folder / row["image"], (640, 480))
    text = "".join(json.dumps({"prefix": "<OD>"} | row, ensure_ascii=False) + "\r\n\r\n" for row in rows)
    (folder / "annotations.jsonl").write_text(text, encoding, newline="")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("seed", range(2))
def test_the_boxes_give_the_same_tokens_again(tmp_path, seed, encoding):
    near = np.random.default_rng(seed).integers(500, size=(3, 2))
    bins = np.hstack([near, near + 499])
    first, second, third = ("".join(f"<loc_{value}>" for value in box) for box in bins)
    rows = [
        {"image": "a.jpg", "suffix": f"<s>9 of clubs{first}{second} Fußgänger{third}</s>"},
        {"image": "a.jpg", "prefix": "<CAPTION>", "suffix": "Two cards."},
        {"image": "b.jpg", "suffix": ""},
    ]
    for split in ("train", "valid"):
        write_rows(tmp_path / split, rows, encoding)
    loaded = load_dataset([tmp_path])
    assert list(loaded.splits) == ["train", "val"] and loaded.classes == ["9 of clubs", "Fußgänger"]
    for frame, empty in loaded.splits.values():
        assert to_bins(frame.boxes, frame.size).tolist() == bins.tolist() and frame.labels.tolist() == [0, 0, 1]
        assert frame.size == empty.size == (640, 480) and not len(empty.boxes)


@pytest.mark.parametrize(
    "suffix", ["car<loc_1><loc_2><loc_3>", "<loc_1><loc_2><loc_3><loc_4>", "car<loc_1><loc_2><loc_3><loc_1400>", None]
)
def test_a_line_that_is_no_boxes_is_named(tmp_path, suffix):
    good = {"image": "a.jpg", "suffix": "car<loc_0><loc_0><loc_1000><loc_999>"}
    write_rows(tmp_path / "train", [good, {"image": "b.jpg", "suffix": suffix}])
    assert "annotations.jsonl, line 3: " in refusal(call, "data", tmp_path)
