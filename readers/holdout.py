"""Validation and test frames for data that comes without. They depend on the files' names and
classes alone, so every seed and method gets the same ones."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from readers.clips import clip_name, folder_name
from readers.frames import SPLITS, Dataset, Frame
from runtime.cli import first_few

SHARE = 0.15  # of the frames, for each split
FEWEST = 10  # moments from which any are held out
STRETCHES = 20  # into which a single clip is cut

Groups = dict[str, list[Frame]]  # frames that stay together, by name


def natural_order(moment: list[Frame]) -> str:
    text = f"{folder_name(moment[0])} {moment[0].moment}"
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def groupings(moments: list[list[Frame]]) -> dict[str, Groups]:
    """The ways to part the frames, with the one that lets least leak first."""
    folders: Groups = defaultdict(list)
    clips: Groups = defaultdict(list)
    stretches: Groups = defaultdict(list)
    for number, moment in enumerate(sorted(moments, key=natural_order)):
        folders[folder_name(moment[0])] += moment
        clips[clip_name(moment[0])] += moment
        stretches[f"stretch {number * STRETCHES // len(moments) + 1}"] += moment
    return {"folders": folders, "clips, by name": clips, "stretches of neighbours": stretches}


def classes_in(frames: Sequence[Frame]) -> Counter[int]:
    return Counter(label for frame in frames for label in frame.labels[frame.wanted].tolist())


def choose(groups: Groups, splits: Sequence[str]) -> dict[str, list[str]]:
    """Each split's groups, or nothing. Train keeps a third of the frames, and every class."""
    total = left = sum(map(len, groups.values()))
    counts = {name: classes_in(frames) for name, frames in groups.items()}
    in_train = classes_in([frame for frames in groups.values() for frame in frames])

    def small_first_then_scattered(name: str) -> tuple[float, int]:
        return max(len(groups[name]), SHARE * total), zlib.crc32(ascii(name).encode())

    chosen: dict[str, list[str]] = {split: [] for split in splits}
    sizes = dict.fromkeys(splits, 0)
    for name in sorted(groups, key=small_first_then_scattered):
        split, size = min(splits, key=lambda split: sizes[split]), len(groups[name])
        if sizes[split] >= SHARE * total:
            break
        ends_a_class = any(in_train[label] == count for label, count in counts[name].items())
        if 3 * (left - size) >= total and not ends_a_class and (counts[name] or chosen[split]):
            chosen[split].append(name)
            sizes[split] += size
            left -= size
            in_train.subtract(counts[name])
    return chosen if min(sizes.values()) >= SHARE * total / 3 else {}


def hold_out(dataset: Dataset, pairs: Sequence[tuple[int, int]]) -> None:
    """Take the splits that it lacks from train, whose `pairs` these are."""
    frames = dataset.splits["train"]
    moments = [[frames[ground], frames[aerial]] for ground, aerial in pairs]
    paired = {index for pair in pairs for index in pair}
    moments += [[frame] for index, frame in enumerate(frames) if index not in paired]
    if len(moments) < FEWEST:
        return

    splits = [split for split in SPLITS if split in dataset.lacking]
    for how, groups in groupings(moments).items():
        chosen = choose(groups, splits)
        for split, names in chosen.items():
            held = {id(frame) for name in names for frame in groups[name]}
            dataset.splits[split] = [frame for frame in frames if id(frame) in held]
            frames = [frame for frame in frames if id(frame) not in held]
            for frame in dataset.splits[split]:
                dataset.category_ids[split, frame.view] = dataset.category_ids["train", frame.view]
            note = f"there is no {split} split, so {len(held):,} images are held out of train"
            shown = [name or "(unnamed)" for name in sorted(names)]
            dataset.notes.append(f"{note} as whole {how}: {first_few(shown, 3)}")
        if chosen:
            break
    dataset.splits["train"] = frames
    dataset.splits = {split: dataset.splits[split] for split in SPLITS if split in dataset.splits}
