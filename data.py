"""COCO -> frames -> pairs -> batches. As a command, say what training would see in a data set.

    python data.py MAVREC
    python data.py GROUND_DIR AERIAL_DIR --sheet pairs.png
    python data.py DIR --export OUT    # the same frames and splits as COCO, for other detectors

readers/ turns any format into COCO for each split and view, and each of its images into a checked
`Frame`. Here they are paired, held out and batched. curriculum.py decides which share a step.
"""

import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import digits
from typing import Any

import numpy as np
import torch
import tyro
from tyro.conf import Positional

import demo
from config import Config
from curriculum import Curriculum, pair_share
from decode import Vocabulary
from decode.loading import find_checkpoint
from model import Batch, to_tokens
from readers.augment import Augmentation, Variant
from readers.cache_filler import CacheFiller
from readers.checks import check_classes, check_leaks, check_pairs, check_splits, check_views
from readers.classes import choose_classes
from readers.export import write_dataset
from readers.fingerprint import fingerprint
from readers.folders import read_folders
from readers.frames import READER_VERSION, SPLITS, Dataset, Frame, by_view
from readers.holdout import hold_out, hold_out_again
from readers.images import FrameCache, save_image
from readers.seen import digests_in, with_resaved
from readers.tiling import with_tiles
from readers.words import MAVREC_NAME, clip_of, fold, without_view_words
from reporting import describe, pictures
from runtime.checkpoints import recorded_in
from runtime.cli import Problem, one_line_errors, say
from runtime.files import is_unused, refuse_to_overwrite
from runtime.parallel import LOCAL_RANK, LOCAL_WORLD_SIZE, RANK, WORLD_SIZE, prefetch
from runtime.run_folder import Run


def load_dataset(
    folders: Sequence[Path | str],
    limit: int | None = None,
    needed: Sequence[str] = SPLITS,
    reader_version: int = READER_VERSION,
    classes: Sequence[str] = (),
    strict: bool = True,
    model: str | None = None,
    held_out: dict[str, str] | None = None,
) -> Dataset:
    """One folder, or a ground and an aerial one. `limit` keeps that many frames of each split, and
    `strict` refuses `classes` that the data lacks. A split that it lacks is held out of train,
    but never from what `model` was trained on; or it is taken from a run's record, `held_out`."""
    dataset = read_folders([Path(folder) for folder in folders], needed, reader_version)
    for frames in dataset.splits.values():
        set_pair_keys(frames, reader_version)
    first_split = next(iter(dataset.splits.values()), [])
    pairs = find_pairs(first_split)  # train's, if there is one
    on_pairs = [] if dataset.label == "[demo]" else check_pairs(first_split, pairs)

    if reader_version > 2:
        choose_classes(dataset, classes, strict)
    if model:
        selected_on = digests_in(recorded_in(model).get("selected_on", ""))
        dataset.seen = with_resaved(trained_on(model, folders), dataset)
        dataset.selected_on = with_resaved(selected_on, dataset)
    if held_out is not None:
        hold_out_again(dataset, {split: digests_in(text) for split, text in held_out.items()})
    elif dataset.lacking and "train" in dataset.splits:
        hold_out(dataset, pairs)
    if reader_version <= 2:  # such a run held out its frames by all of their classes
        choose_classes(dataset, classes, strict)

    dataset.notes += check_classes(dataset) + check_leaks(dataset) + check_views(dataset) + on_pairs
    if limit:
        dataset.label = f"{dataset.label} [partial: {limit} images a split]".strip()
        for split, frames in dataset.splits.items():
            dataset.splits[split] = subset(frames, limit)
    return dataset


def load_training_data(config: Config, run: Run) -> Dataset:
    """Refuse data that the method cannot train on, and else say what it holds."""
    folders = config.data or [demo.scenes()]
    begun = run.begun()
    dataset = load_dataset(
        folders,
        config.limit,
        reader_version=begun.get("rules", READER_VERSION),
        classes=config.classes,
        strict="classes" in config.given,
        model=config.model,
        held_out=begun.get("held_out") or None,
    )
    check_splits(dataset)
    pairs = find_pairs(dataset.splits["train"])
    if config.uses_curriculum and not pairs:
        cause = "the curriculum needs ground-aerial pairs, and there are none"
        raise Problem(f"{dataset.source}: {cause}; use baseline or cpa")

    where = f"{dataset.label} {dataset.source}".strip()
    images = ", ".join(f"{len(frames):,} {split}" for split, frames in dataset.splits.items())
    paired = f", {len(pairs):,} training pairs" if len(by_view(dataset.frames())) > 1 else ""
    say(f"{where}: {images} images{paired}, {len(dataset.classes)} classes")
    for note in dataset.notes:
        say(f"note: {note}")
    return dataset


def load_run_data(
    run: Run, needed: Sequence[str] = ("val", "test"), folders: Sequence[Path | str] = ()
) -> Dataset:
    """Some splits of the data that a run was trained on, and of no other. It may have moved to
    `folders`."""
    config = run.config()
    settings = config["settings"]
    dataset = load_dataset(
        folders or settings["data"] or [demo.scenes()],
        settings["limit"],
        needed,
        config["rules"],
        settings.get("classes", ()),
        strict=False,
        held_out=config.get("held_out") or None,
    )
    if set(dataset.classes) > set(config["classes"]):  # photos of a new class were added
        choose_classes(dataset, config["classes"], strict=False)
    hashes = fingerprint(dataset)
    for part, stored in config["data"].items():
        if part.split()[0] in needed and hashes.get(part) != stored:
            fault = f"its {part.removesuffix(' main')} data has changed since training, or is gone"
            advice = "evaluate.py takes other data with --data"
            raise Problem(f"{run.folder}: {fault}; {advice}")
    return dataset


def trained_on(model: str, folders: Sequence[Path | str]) -> set[int]:
    """The digests of the images that a checkpoint, or any that it started from, was trained on."""
    recorded = recorded_in(model)
    if "trained_on" in recorded or not recorded:
        return digests_in(recorded.get("trained_on", ""))

    # An earlier release recorded none. Its run's data gives them, where it was or in `folders`.
    checkpoint = Path(find_checkpoint(model)).resolve()
    run = Run(checkpoint.parent)
    with suppress(Problem, OSError):
        settings = run.config()["settings"]
        seen = trained_on(settings["model"], folders)
        if not settings["epochs"]:
            return seen
        for place in ((), folders):
            with suppress(Problem):
                frames = load_run_data(run, ["train"], place).splits["train"]
                return seen | {frame.origin for frame in frames}
        frames = load_dataset(settings["data"], held_out={}).splits.get("train", [])
        saved = (checkpoint / "config.json").stat().st_mtime
        say(f"note: the data of {model} has changed, so its older images all count as trained on")
        return seen | {frame.origin for frame in frames if frame.path.stat().st_mtime <= saved}
    say(f"note: {model} does not record its training images, so some of them may be scored")
    return set()


# Pairing: a ground frame and an aerial one are a pair if they show the same moment.


def set_pair_keys(frames: Sequence[Frame], reader_version: int) -> None:
    """In MAVREC, the key is the scene and frame number in a file's name. Elsewhere it is the
    name without its view word, and its clip's folder too where other clips use such names."""
    plain = without_view_words if reader_version > 1 else fold
    others = []
    for frame in frames:
        mavrec = MAVREC_NAME.search(frame.path.name)  # scene_5_..._000123.PNG
        if mavrec:
            frame.pair_key = f"scene {int(mavrec['scene'])} frame {int(mavrec['frame'])}"
        elif not frame.pair_key:  # unless its COCO entry has a `scene` and a `frameID`
            frame.pair_key = plain(frame.path.stem)
            others.append(frame)

    uses = Counter((frame.view, frame.pair_key) for frame in others)
    repeated = {name for (_, name), count in uses.items() if count > 1}
    # If frame_1 and frame_2 repeat, so could frame_900, which only the longest clips reach.
    prefixes = Counter(name.rstrip(digits) for name in repeated)
    for frame in others:
        could_repeat = frame.view != "main" and prefixes[frame.pair_key.rstrip(digits)] > 1
        if frame.pair_key in repeated or (could_repeat and reader_version > 2):
            folder = frame.folder if reader_version > 2 else clip_of(*frame.path.parent.parts)
            frame.pair_key = f"{folder}/{frame.pair_key}"


def find_pairs(frames: Sequence[Frame]) -> list[tuple[int, int]]:
    """Each (ground, aerial) pair, as indices. A key that a view holds twice pairs with none."""
    indices: dict[tuple[str, str], list[int]] = {}
    for index, frame in enumerate(frames):
        indices.setdefault((frame.view, frame.pair_key), []).append(index)

    pairs = []
    for (view, pair_key), ground in indices.items():
        aerial = indices.get(("aerial", pair_key), [])
        if view == "ground" and len(ground) == len(aerial) == 1:
            pairs.append((ground[0], aerial[0]))
    return pairs


def subset(frames: Sequence[Frame], count: int) -> list[Frame]:
    """A fixed, scattered choice of `count` frames, with the views balanced and pairs together."""
    paired = {frames[ground].pair_key for ground, _ in find_pairs(frames)}

    def pairs_first_then_scattered(frame: Frame) -> tuple[bool, int]:
        return frame.pair_key not in paired, zlib.crc32(ascii(frame.pair_key).encode())

    turns = []  # each view's first frame, then each view's second, and so on
    for view, group in by_view(frames).items():
        for turn, frame in enumerate(sorted(group, key=pairs_first_then_scattered)):
            turns.append((turn, view, id(frame)))
    chosen = {frame_id for _, _, frame_id in sorted(turns)[:count]}
    return [frame for frame in frames if id(frame) in chosen]


# Batches: an optimizer step's images -> this process's micro-batches of pixels and tokens.


@dataclass
class Step:
    number: int  # from 0
    batches: list[Batch]  # this process's share
    images: int  # in all processes
    tokens: int  # in all processes
    pair_share: float = 0.0
    is_idle: bool = False  # this process has no image, and runs one only to keep in step

    @property
    def views(self) -> list[str]:
        return [view for batch in self.batches for view in batch.views]


class BatchLoader:
    """Frames, with their pairs and their target tokens. Images are named by their indices."""

    def __init__(
        self, frames: Sequence[Frame], vocabulary: Vocabulary, config: Config, cache: FrameCache
    ) -> None:
        self.frames = frames
        self.to_tokens = partial(
            to_tokens, vocabulary=vocabulary, max_length=config.max_length, order=config.box_order
        )
        self.cache = cache
        self.pairs = find_pairs(frames)
        self.partner_of = dict(self.pairs) | {aerial: ground for ground, aerial in self.pairs}
        self.targets: list[np.ndarray] = []
        self.left_out: list[int] = []  # for each image, the boxes that did not fit
        for frame in frames:
            boxes, labels = frame.boxes[frame.is_target], frame.labels[frame.is_target]
            tokens, left_out = self.to_tokens(boxes, labels, frame.size)
            self.targets.append(np.array(tokens, dtype=np.int32))
            self.left_out.append(left_out)

    def batch(self, images: Sequence[int], targets: Sequence[np.ndarray]) -> Batch:
        frames = [self.frames[image] for image in images]
        place_of = {image: place for place, image in enumerate(images)}
        batch = Batch.of(self.cache.batch(frames), targets)
        batch.views = [frame.view for frame in frames]
        batch.partners = [place_of.get(self.partner_of.get(image, -1), -1) for image in images]
        return batch

    def batches(self, images: Sequence[int], batch_size: int) -> Iterator[Batch]:
        """As they are, with no augmentation."""
        for start in range(0, len(images), batch_size):
            group = images[start : start + batch_size]
            yield self.batch(group, [self.targets[image] for image in group])


def make_curriculum(config: Config, frames: Sequence[Frame]) -> Curriculum:
    """Without the curriculum there is no chance of a pair, and the order is a plain shuffle."""
    steps_of_a_pass = math.ceil(len(frames) / config.global_batch)
    return Curriculum(
        images=len(frames),
        pairs=find_pairs(frames),
        batch=config.global_batch,
        epochs=config.epochs,
        seed=config.seed,
        t1=config.t1,
        t2=config.t2,
        chances=config.pair_probability if config.uses_curriculum else (0.0, 0.0),
        shuffle_partners=config.random_partners,
        passes=math.ceil(max(1, config.min_steps) / max(1, config.epochs) / steps_of_a_pass),
    )


class TrainingLoader(BatchLoader):
    """The training split, in the curriculum's order."""

    def __init__(
        self, config: Config, dataset: Dataset, tokenizer: Any, device: torch.device
    ) -> None:
        frames = with_tiles(dataset.splits["train"], config.tiles)
        cache = FrameCache(config.image_size, config.cache, pin_memory=device.type == "cuda")
        super().__init__(frames, Vocabulary(tokenizer, dataset.classes), config, cache)
        self.config = config
        self.all_frames = with_tiles(dataset.frames(), config.tiles)  # of every split
        self.filler: CacheFiller | None = None
        self.pair_set = set(self.pairs)
        self.augmentation = Augmentation(
            frames, cache, config.mosaic, config.flip, config.zoom, config.max_length
        )
        self.curriculum = make_curriculum(config, frames)

    def steps(self, start: int) -> Iterator[Step]:
        """From step `start` on, loaded a few ahead."""
        planned = self.curriculum.steps(start)
        for step in prefetch(lambda each: self.step(*each), planned, self.config.workers):
            if self.filler:
                self.filler.check()
            yield step

    def step(self, number: int, images: list[int]) -> Step:
        targets, variants = self.draw(images, self.config.seed, number)
        step = Step(number, [], images=len(images), tokens=sum(map(len, targets)))
        step.pair_share = pair_share(images, self.pair_set)

        # The processes take turns at two neighbours, where they can, so that a pair stays together.
        batch_size = self.config.batch_size
        turn = 2 if batch_size > 1 and self.config.global_batch >= 2 * WORLD_SIZE else 1
        mine = [place for place in range(len(images)) if place // turn % WORLD_SIZE == RANK]
        step.is_idle = not mine
        for start in range(0, len(mine) or 1, batch_size):
            places = mine[start : start + batch_size] or [0]
            batch = self.batch([images[p] for p in places], [targets[p] for p in places])
            if variants:
                batch.changes = self.augmentation.apply([variants[p] for p in places], batch.pixels)
            step.batches.append(batch)
        return step

    def draw(self, images: Sequence[int], *seed: int) -> tuple[list[np.ndarray], list[Variant]]:
        """Their targets. Beyond the paper, those may be of augmented variants."""
        if not (self.config.mosaic or self.config.flip or self.config.zoom):
            return [self.targets[image] for image in images], []
        variants = self.augmentation.draw(seed, [self.frames[image] for image in images])
        targets = []
        for variant in variants:
            tokens, _ = self.to_tokens(variant.boxes, variant.labels, (1, 1))
            targets.append(np.array(tokens))
        return targets, variants

    def first_batch(self) -> Batch:
        return self.step(*next(self.curriculum.steps())).batches[0]

    def target_lengths(self) -> list[int]:
        targets, _ = self.draw(range(len(self.frames)), self.config.seed)
        return [len(target) for target in targets]

    def fill_cache(self) -> None:
        """Begin to, in the background. `steps` then raises for any damaged image that it meets."""
        mine = self.all_frames[LOCAL_RANK::LOCAL_WORLD_SIZE]
        self.filler = CacheFiller(self.cache, mine, self.config.workers)

    def notes(self) -> list[str]:
        notes = self.cache.notes(len(self.all_frames))
        if any(self.left_out):
            crowded = f"{np.count_nonzero(self.left_out):,} images have too many boxes for a target"
            notes.append(f"{crowded}; their {sum(self.left_out):,} smallest are left out")
        return notes


# The command.


def draw_sample(dataset: Dataset, split: str, boxes_in: Callable[[Frame], Any], path: Path) -> None:
    """Draw a few pairs of a split, each frame with the `sv.Detections` that `boxes_in` gives."""
    frames = dataset.splits[split]
    shown = subset(frames, pictures.COLUMNS * len(by_view(frames)))
    save_image(pictures.sheet(shown, boxes_in, dataset), path)


@dataclass
class Options:
    """Say what training would see in a data set."""

    folder: Positional[Path]  # a folder or a data.yaml; the ground view if a second one follows
    aerial: Positional[Path | None] = None  # the aerial view's folder
    classes: tuple[str, ...] = ()  # as in train.py
    model: str | None = None  # split the data as train.py would with this --model
    export: Path | None = None  # write the images and COCO files of each split into a new folder
    json: bool = False  # print one JSON object
    sheet: Path | None = None  # draw some pairs with their boxes into this picture


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    folders = [options.folder, options.aerial] if options.aerial else [options.folder]
    if options.export and not is_unused(options.export):
        raise Problem(f"{options.export}: give --export a new or empty folder")
    classes = options.classes
    if options.model:
        recorded = recorded_in(options.model)
        if not recorded:
            raise Problem(f"{options.model}: not a run or a checkpoint from train.py")
        classes = classes or recorded.get("chosen_classes", ())
    strict = bool(options.classes)
    dataset = load_dataset(folders, classes=classes, strict=strict, model=options.model)
    pairs = {split: len(find_pairs(frames)) for split, frames in dataset.splits.items()}
    summary = describe.summarize(dataset, pairs)
    if options.sheet:
        refuse_to_overwrite(options.sheet, dataset.files)
        draw_sample(dataset, next(iter(dataset.splits)), pictures.true_boxes, options.sheet)
    if options.export:
        write_dataset(dataset, options.export)
        say(f"exported to {options.export}")
    print(json.dumps(summary) if options.json else describe.as_text(summary))


if __name__ == "__main__":
    main()
