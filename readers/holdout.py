"""Holds out validation and test frames from data that has none, whatever the seed or method."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from readers.clips import clip_name, folder_name, photo_names, with_copies
from readers.frames import SPLITS, Dataset, Frame
from runtime.cli import Problem, first_few

FRACTION = 0.15  # of the frames, for each split
MIN_PHOTOS = 10  # with fewer images or pairs, none are held out
STRETCHES = 20  # runs of consecutive frames, into which a clip is cut

Groups = dict[str, list[Frame]]  # frames that stay in one split, by name


def hold_out(dataset: Dataset, pairs: Sequence[tuple[int, int]]) -> None:
    """Take the missing splits from train. `pairs` are indices into the train split."""
    frames = dataset.splits["train"]
    photos = [[frames[ground], frames[aerial]] for ground, aerial in pairs]
    paired = {index for pair in pairs for index in pair}
    photos += [[frame] for index, frame in enumerate(frames) if index not in paired]
    if len(photos) < MIN_PHOTOS:
        return
    if dataset.reader_version > 2:
        photos = with_copies(photos)

    for how, groups in groupings(photos, dataset.reader_version).items():
        chosen = choose(groups, dataset)
        for split, held in chosen.items():
            move(dataset, split, held)
            names = first_few([frame.name for frame in dataset.splits[split]], 3)
            count = f"{len(held):,} images are held out of train {how}"
            dataset.notes.append(f"no {split} split was read, so {count}: {names}")
        if chosen:
            return


def natural_order(photo: list[Frame]) -> str:
    text = f"{folder_name(photo[0])} {photo[0].pair_key}"
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text)


def groupings(photos: list[list[Frame]], reader_version: int) -> dict[str, Groups]:
    """The ways to group the frames. The one that leaks least between splits comes first."""
    ways: dict[str, Groups] = defaultdict(lambda: defaultdict(list))
    sequences = defaultdict(list)
    for photo in sorted(photos, key=natural_order):
        folder, clip = folder_name(photo[0]), clip_name(photo[0])
        ways["as whole folders"][folder] += photo
        ways["in groups of similar names"][clip] += photo
        sequences[(folder, clip) if reader_version > 2 else ()].append(photo)

    # A stretch takes the same part of every clip, so it has some of bus_* and some of car_*.
    for sequence in sequences.values():
        for number, photo in enumerate(sequence):
            stretch = f"stretch {number * STRETCHES // len(sequence) + 1}"
            ways["as runs of consecutive frames"][stretch] += photo
            ways["one by one"][natural_order(photo)] += photo
    return ways


def classes_in(frames: Sequence[Frame]) -> Counter[int]:
    return Counter(label for frame in frames for label in frame.labels[frame.is_target].tolist())


def choose(groups: Groups, dataset: Dataset) -> Groups:
    """The frames for each missing split, or {} if these groups cannot supply them. Train keeps most
    frames, most boxes of each class, and every group that the starting model has seen."""
    total = left = len(dataset.splits["train"])
    in_train = classes_in(dataset.splits["train"])
    seen = dataset.seen
    min_frames: float = total // 2 + 1
    min_boxes = {label: count // 2 + 1 for label, count in in_train.items()}
    if dataset.reader_version < 3:  # a stored run keeps the frames that it held out
        seen, min_frames, min_boxes = set(), total / 3, dict.fromkeys(in_train, 1)

    def small_first_then_scattered(name: str) -> tuple[float, int]:
        return max(len(groups[name]), FRACTION * total), zlib.crc32(ascii(name).encode())

    chosen: Groups = {split: [] for split in SPLITS if split in dataset.lacking}
    for name in sorted(groups, key=small_first_then_scattered):
        if min(map(len, chosen.values())) >= FRACTION * total:
            break
        group, boxes = groups[name], classes_in(groups[name])
        origins = {frame.origin for frame in group}
        split = min(chosen, key=lambda split: len(chosen[split]))
        if origins & dataset.selected_on:  # they chose the starting model, so they cannot test it
            split = "val"
        if origins & seen or split not in chosen or len(chosen[split]) >= FRACTION * total:
            continue
        if any(in_train[label] - boxes[label] < min_boxes[label] for label in boxes):
            continue
        if left - len(group) >= min_frames and (boxes or chosen[split]):  # a split needs a box
            chosen[split] += group
            left -= len(group)
            in_train.subtract(boxes)

    unseen = sum(frame.origin not in seen for frame in dataset.splits["train"])
    enough = max(min(FRACTION * total, unseen / len(chosen)) / 3, 1)
    return chosen if min(map(len, chosen.values())) >= enough else {}


def move(dataset: Dataset, split: str, held: Sequence[Frame]) -> None:
    frames, ids = dataset.splits["train"], set(map(id, held))
    dataset.splits["train"] = [frame for frame in frames if id(frame) not in ids]
    dataset.splits[split] = [frame for frame in frames if id(frame) in ids]
    dataset.splits = {name: dataset.splits[name] for name in SPLITS if dataset.splits.get(name)}
    if dataset.reader_version > 2:  # earlier versions could put identical files in different splits
        dataset.held_out[split] = {frame.origin for frame in held}
    for frame in held:
        dataset.category_ids[split, frame.view] = dataset.category_ids["train", frame.view]


def hold_out_again(dataset: Dataset, held_out: dict[str, set[int]]) -> None:
    """Hold out the images that a run recorded, even if others have been added since."""
    for split, digests in held_out.items():
        held = [frame for frame in dataset.splits.get("train", []) if frame.origin in digests]
        if held and split in dataset.lacking:
            move(dataset, split, held)


def hold_out_unseen(dataset: Dataset, split: str) -> None:
    """For scoring, hold out every photo that the model has not seen, even as a copy.
    A test also leaves out the validation images, which chose the model's epoch and threshold."""
    used, how = dataset.seen, "trained"
    frames = dataset.splits["train"]
    if split == "test" and any(frame.origin in dataset.selected_on for frame in frames):
        used, how = used | dataset.selected_on, "trained or validated"
    names = dict(zip(map(id, frames), photo_names(frames), strict=True))
    seen = {(frame.view, names[id(frame)]) for frame in frames if frame.origin in used}
    unseen = [frame for frame in frames if (frame.view, names[id(frame)]) not in seen]
    if not unseen:
        cause = f"the model was {how} on all of its {len(frames):,} images"
        raise Problem(f"{dataset.source}: {cause}; to score it on them anyway, give --split train")
    move(dataset, split, unseen)
    count = f"{len(unseen):,} of {len(frames):,} images that the model was not {how} on"
    dataset.notes.append(f"no {split} split was read, so the {count} are scored")
    copies = [frame.name for frame in dataset.splits.get("train", []) if frame.origin not in used]
    if copies:
        cause = f"{len(copies):,} more are left out, since they are named like copies of seen ones"
        dataset.notes.append(f"{cause}: {first_few(copies, 3)}")
