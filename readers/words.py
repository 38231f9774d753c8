"""Reads a file's split, view and clip from the words in its path."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

SPLIT_WORDS = {
    "train": "train", "training": "train", "trainset": "train",
    "val": "val", "valid": "val", "validation": "val", "valset": "val",
    "test": "test", "testing": "test", "testset": "test",
}  # fmt: skip
VIEW_WORDS = {
    "aerial": "aerial", "aerialview": "aerial",
    "drone": "aerial", "droneview": "aerial", "uav": "aerial",
    "ground": "ground", "groundview": "ground",
}  # fmt: skip
FILLER_WORDS = {"images", "frames", "img", "imgs", "rgb"}
# Other words that a split's conventional name may contain, as in instances_val2017.json.
PLAIN_WORDS = {"instances", "annotations", "labels", "coco", "set", "json", *FILLER_WORDS}
WORD = re.compile(r"[^\W_]+")  # letters and digits, in any script
# As in scene_5_Harbour_30Sec_droneView_5_000123.PNG
MAVREC_NAME = re.compile(r"scene_(?P<scene>\d+)_(?P<clip>.+)_(?P<frame>\d{6})\.\w+$", re.IGNORECASE)


def fold(name: str) -> str:
    """Copying between systems changes a name's case and how its accents are stored."""
    return unicodedata.normalize("NFC", name).lower()


def stem_of(name: str) -> str:
    return fold(os.path.splitext(name)[0])


def differ_in_number(first: str, second: str) -> bool:
    """Whether the same word has different numbers in the two, as in day1 and day2."""
    ours, theirs = (dict(re.findall(r"([^\W\d_]*)[ _-]?(\d+)", text)) for text in (first, second))
    return any(int(ours[word]) != int(theirs[word]) for word in ours.keys() & theirs.keys())


@cache
def words_in(name: str) -> frozenset[str]:
    name = re.sub(r"ground.?truth", "", name.lower())
    return frozenset(re.findall(r"[a-z]+", name))


def meaning(parts: Sequence[str], words: dict[str, str]) -> str | None:
    """Look up the first part that has one of `words`, and skip any as ambiguous as `train_val`."""
    for part in parts:
        meanings = {words[word] for word in words_in(part) if word in words}
        if len(meanings) == 1:
            return meanings.pop()
    return None


@cache
def is_split_name(part: str) -> bool:
    """True for `val2017`, and false for `test_site_3`, which only contains a split's word."""
    words = words_in(part) - PLAIN_WORDS - VIEW_WORDS.keys()
    return len(words) == 1 and words <= SPLIT_WORDS.keys()


@cache
def split_of(*parts: str) -> str | None:
    """The conventional layouts first: instances_val.json, then images/val or val/images, then a
    folder val. Last comes any name with a split's word. At each level, the outermost wins."""
    plain = [part for part in parts if is_split_name(part)]
    files = [part for part in plain if part.lower().endswith(".json")]
    beside_images: list[str] = []
    for pair in pairwise(parts):
        if {"images", "labels"} & set(map(fold, pair)):
            beside_images += filter(is_split_name, pair)
    return meaning([*files, *beside_images, *plain, *parts], SPLIT_WORDS)


@cache
def view_of(*parts: str) -> str | None:
    """The innermost view word wins, so drone_project/ground is the ground view."""
    return meaning(parts[::-1], VIEW_WORDS)


def without_view_words(name: str) -> str:
    """ground_000001 and DroneView-000001 are both 000001."""
    view_word = rf"[ _.-]*(?<![a-z])({'|'.join(VIEW_WORDS)})([ _-]view)?(?![a-z])[ _.-]*"
    return re.sub(view_word, "_", fold(name)).strip("_")


def split_of_root(root: Path) -> str | None:
    """The split, if `root` is one split's folder or a folder in it."""
    root = root.resolve()
    if is_split_name(root.name) or "visdrone" in root.name.lower():
        return split_of(root.name)
    return SPLIT_WORDS.get(root.parent.name.lower())


@cache
def clip_of(*folders: str) -> str:
    """The innermost folder name that is more than a view or `images`, without its view word."""
    for folder in reversed(folders):
        words = WORD.findall(fold(folder))
        words = [word for word in words if word not in VIEW_WORDS and word not in FILLER_WORDS]
        if words:
            return " ".join(words)
    return ""
