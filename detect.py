"""Run a checkpoint on an image, a folder or a video, and write annotated copies and the boxes.

python detect.py runs/both-42 street.jpg
python detect.py runs/both-42 flight.mp4 --out flight --threshold 0.05
python detect.py florence-community/Florence-2-base photos/    # not fine-tuned, so it gives its own names
"""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import supervision as sv
import torch
from PIL import Image, ImageOps
from tyro.conf import Positional

import checkpoints
import pictures
import tiles
from cli import Problem, one_line_errors, parse, progress, say, some, stop_requests
from decode import to_pixels, to_rgb
from evaluate import Predictor, check_merging, find_checkpoint, predictor_flags
from files import appearing
from frames import crop, open_image, prefetch
from layout import IMAGE_SUFFIXES, walk
from parallel import Precision, processes

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts")


@dataclass
class Options:
    """Detect objects in an image, a folder or a video."""

    checkpoint: Positional[str]  # an epoch's folder, a run's folder or a hub name
    source: Positional[Path]  # an image, a video, or a folder of either
    out: Path | None = None  # a new or empty folder; by default detections/NAME
    threshold: float = 0.0  # leave out boxes that score less; scores are low, so look at some first
    tiles: int | None = None  # also look at n x n tiles; by default as the checkpoint was trained
    nms: float | None = None  # the IoU threshold; by default the run's
    batch_size: int = 16
    workers: int = 4
    device: str = "auto"
    precision: Precision = "auto"


def detect_all(
    predict: Predictor, images: Iterable[tuple[Any, Image.Image]], threshold: float
) -> Iterator[tuple[Any, Image.Image, Any]]:
    """(key, image) -> (key, image, detections), in order, holding one batch at a time."""
    windows, images = tiles.windows(predict.tiles), iter(images)
    while batch := list(islice(images, max(1, predict.batch_size // len(windows)))):
        parts = [(image, window) for _, image in batch for window in windows]
        pixels = prefetch(lambda part: to_pixels(crop(*part), predict.loader.size), parts, predict.workers)
        sizes = [((x2 - x1) * image.width, (y2 - y1) * image.height) for image, (x1, y1, x2, y2) in parts]
        found = predict.detect(torch.from_numpy(np.stack(list(pixels))), sizes)
        for (key, image), each in zip(batch, predict.merge(found, [image.size for _, image in batch]), strict=True):
            yield key, image, each[np.asarray(each.confidence) >= threshold]


def draw(image: Image.Image, found: sv.Detections) -> Image.Image:
    names = found.data.get("class_name", [])
    labels = [f"{name} {score:.2f}" for name, score in zip(names, np.asarray(found.confidence), strict=True)]
    return pictures.annotate(image, found, labels)


def record(name: Path, image: Image.Image, found: sv.Detections) -> dict[str, Any]:
    rows = zip(
        found.xyxy.round(2).tolist(), found.data.get("class_name", []), np.asarray(found.confidence), strict=True
    )
    boxes = [{"box": box, "name": str(label), "score": float(f"{score:.4g}")} for box, label, score in rows]
    cut_off = bool(found.metadata.get("cut_off"))
    return {
        "file": name.as_posix(),
        "width": image.width,
        "height": image.height,
        "cut_off": cut_off,
        "detections": boxes,
    }


class Job:
    """Files below `root` -> annotated files of the same names below `out`, and a record for each image or frame."""

    def __init__(self, predict: Predictor, root: Path, out: Path, threshold: float) -> None:
        self.predict, self.root, self.out, self.threshold = predict, root, out, threshold
        self.failures: list[str] = []

    def read_images(self, names: list[Path]) -> Iterator[tuple[Path, Image.Image]]:
        def read(name: Path) -> Image.Image | None:
            try:
                with open_image(self.root / name) as image:
                    return to_rgb(ImageOps.exif_transpose(image))
            except Problem as problem:
                self.failures.append(str(problem))
                return None

        images = zip(progress(names, "images", unit="image"), prefetch(read, names, self.predict.workers), strict=True)
        return ((name, image) for name, image in images if image)

    def images(self, names: list[Path]) -> Iterator[dict[str, Any]]:
        def write(item: tuple[Path, Image.Image, sv.Detections]) -> dict[str, Any]:
            try:
                pictures.save(draw(*item[1:]), self.out / item[0])
            except Problem as problem:
                self.failures.append(str(problem))
            return record(*item)

        return prefetch(write, detect_all(self.predict, self.read_images(names), self.threshold), self.predict.workers)

    def read_video(self, path: Path, expected: int | None) -> Iterator[tuple[int, Image.Image]]:
        number = -1
        try:
            for number, frame in enumerate(
                progress(sv.get_video_frames_generator(str(path)), path.name, total=expected)
            ):
                yield number, sv.cv2_to_pillow(frame)
        except Exception as error:  # supervision raises the base class
            self.failures.append(f"{path}: {error}")
        else:
            if number + 1 < 0.95 * (expected or 1):  # a container's count is an estimate
                self.failures.append(f"{path}: only {number + 1} of its {expected} frames could be read")

    def video(self, name: Path, target: Path) -> Iterator[dict[str, Any]]:
        try:
            info = sv.VideoInfo.from_video_path(str(self.root / name))
        except Exception as error:  # supervision raises the base class
            self.failures.append(f"{self.root / name}: not a readable video ({error})")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with sv.VideoSink(str(target), info) as sink:
            frames = self.read_video(self.root / name, info.total_frames)
            for number, image, found in detect_all(self.predict, frames, self.threshold):
                sink.write_frame(sv.pillow_to_cv2(draw(image, found)))
                yield record(name, image, found) | {"frame": number}

    def all(self, names: list[Path]) -> Iterator[dict[str, Any]]:
        videos = [name for name in names if name.suffix.lower() in VIDEO_SUFFIXES]
        yield from self.images([name for name in names if name.suffix.lower() not in VIDEO_SUFFIXES])
        for name in videos:
            # a.avi becomes a.avi.mp4, and so leaves a.mp4 its own name.
            targets = (self.out / f"{name}{'.mp4' * n}" for n in count(name.suffix.lower() != ".mp4"))
            yield from self.video(name, next(target for target in targets if not target.exists()))


def find_inputs(source: Path) -> tuple[Path, list[Path]]:
    if source.is_file():
        return source.parent, [Path(source.name)]
    files = [Path(*parts) for parts in walk(source)]
    outputs = [name.parent for name in files if name.parent.name and is_our_json(source / name)]  # of earlier jobs
    names = [name for name in files if name.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES]
    if not (names := [name for name in names if not any(map(name.is_relative_to, outputs))]):
        raise Problem(f"{source}: not an image, a video, or a folder that holds any")
    if skipped := sorted(set(files) - set(names)):
        say(f"note: skipping earlier outputs and files of other kinds: {some(skipped)}")
    return source, names


def is_our_json(path: Path) -> bool:
    if path.name != "detections.json":
        return False
    with path.open("rb") as file:
        return file.read(16).split()[:2] == [b"[", b'{"file":']


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> Counter[str]:
    """Write each as it comes, so that a long video needs no more memory than a short one. Ctrl-C keeps those so far."""
    counts: Counter[str] = Counter()
    with (
        stop_requests() as signals,
        appearing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write("[")
        for each in records:
            file.write(("," if counts else "") + "\n" + json.dumps(each, ensure_ascii=False))
            counts.update(frames=1, boxes=len(each["detections"]), cut_off=each["cut_off"], stopped=len(signals))
            if signals:
                break
        file.write("\n]\n")
    return counts


def output_folder(out: Path | None, source: Path) -> Path:
    """Always a new or empty folder, so that nothing is ever overwritten."""
    stem = source.resolve().stem
    choices = [out] if out else (Path("detections", f"{stem}-{n}" if n > 1 else stem) for n in count(1))
    for folder in choices:
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return folder
    raise Problem(f"{out}: give --out a new or empty folder, so that nothing is overwritten")


@one_line_errors()
def main() -> None:
    options = parse(Options)
    check_merging(options.tiles, options.nms, options.batch_size)
    if not 0 <= options.threshold <= 1:
        raise Problem("--threshold is a score, from 0 to 1")
    root, names = find_inputs(options.source)
    out = output_folder(options.out, options.source)
    with processes(options.device) as device:
        florence, processor = checkpoints.load(find_checkpoint(options.checkpoint))
        job = Job(
            Predictor.of(florence.to(device), processor, None, False, **predictor_flags(options)),
            root,
            out,
            options.threshold,
        )
        counts = write_records(out / "detections.json", job.all(names))

    print(f"{counts['boxes']:,} boxes in {counts['frames']:,} images or frames: {out / 'detections.json'}")
    if counts["cut_off"]:
        say(f"note: {counts['cut_off']:,} outputs were cut off at the length limit")
    job.failures += ["stopped before the end"] * bool(counts["stopped"])
    for failure in job.failures:
        say(f"error: {failure}")
    sys.exit(1 if job.failures else 0)


if __name__ == "__main__":
    main()
