"""Run a checkpoint on an image, a folder or a video, and write annotated copies and the boxes.

python detect.py runs/both-42 street.jpg
python detect.py runs/both-42 flight.mp4 --out flight --threshold best
python detect.py runs/both-42 flight.mp4 --stride 30 --no-pictures --export yolo  # pre-label it
python detect.py florence-community/Florence-2-base photos/    # untuned: it gives its own names
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
import supervision as sv
import tyro
from PIL import Image
from tyro.conf import OmitArgPrefixes, Positional

from decode.detector import Detector, Size, threshold_of
from decode.tiles import resized
from evaluate import PredictOptions, Threshold, check_threshold, make_detector, mark_looping
from model import CrossVL
from readers.media import OUTPUTS, Media, workers_for
from reporting.annotated import Writer, write_records
from reporting.experiments import cut_off_causes
from reporting.export import Export
from runtime.cli import Problem, one_line_errors, say, stop_requests
from runtime.files import is_unused
from runtime.parallel import prefetch, use_device

Parts = list[tuple[np.ndarray, Size]]  # an image and its tiles, as the model takes them


@dataclass
class Options:
    """Detect objects in an image, a folder or a video."""

    checkpoint: Positional[str]  # an epoch's folder, a run's folder or a hub name
    source: Positional[Path]  # an image, a video, or a folder of either
    out: Path | None = None  # a new or empty folder; by default detections/NAME
    threshold: Threshold = 0.0  # leave out boxes that score less; `best` has validation's best F1
    stride: int = 1  # take every n-th frame of a video
    pictures: bool = True  # write annotated copies
    export: Literal["coco", "yolo"] | None = None  # also write the images and boxes as a data set
    device: str = "auto"
    prediction: OmitArgPrefixes[PredictOptions] = PredictOptions()


def detect_in_media(
    detector: Detector, media: Media, writer: Writer, options: Options, stopped: Callable[[], int]
) -> Iterator[dict[str, Any]]:
    """Yield a record for each image or frame, once `writer` has saved it. After Ctrl-C, only those
    that it has begun to save."""

    def shrink(image: Image.Image) -> Parts:
        return resized(image, detector.tiles, detector.image_size)

    def boxes_in(images: Iterable[Parts], count: int | None) -> Iterator[sv.Detections]:
        for found in detector.stream(chain.from_iterable(images), count):
            mark_looping(found, detector)
            yield found.select(np.asarray(found.confidence) >= float(options.threshold))
            if stopped():
                return

    workers = media.workers_for_images(options.prediction.workers)
    detections = boxes_in(media.read_images(shrink, workers), len(media.images))
    yield from writer.images(detections, workers)
    for name in media.videos:
        info = None if stopped() else media.video_info(name)
        if info:
            workers = workers_for(info.width * info.height, options.prediction.workers)
            count = math.ceil(max(0, info.total_frames or 0) / media.stride) or None
            detections = boxes_in(prefetch(shrink, media.read_video(name, count), workers), count)
            yield from writer.video(name, detections, info, workers)


def output_folder(out: Path | None, source: Path) -> Path:
    """Always a new or empty folder, so that nothing is ever overwritten."""
    if out:
        if not is_unused(out):
            raise Problem(f"{out}: give --out a new or empty folder, so nothing is overwritten")
        return out
    name = source.resolve().stem
    folder = OUTPUTS / name
    number = 1
    while not is_unused(folder):
        number += 1
        folder = OUTPUTS / f"{name}-{number}"
    return folder


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    check_threshold(options.threshold)
    if options.stride < 1:
        raise Problem("--stride must be at least 1")
    media = Media(options.source, options.stride)
    out = output_folder(options.out, options.source)
    records_file = out / "detections.json"
    with use_device(options.device) as device:
        net = CrossVL.load(options.checkpoint, device)
        options.threshold = threshold_of(net.florence, options.threshold)
        detector = make_detector(net, options.prediction)
        export = Export(out / "dataset", options.export) if options.export else None
        writer = Writer(media, out, options.pictures, export)
        with stop_requests() as stopped:  # so that Ctrl-C leaves the boxes so far, and whole files
            records = detect_in_media(detector, media, writer, options, stopped)
            counts = write_records(records_file, records)
            if stopped():
                media.failures.append("stopped before the end")
            if export:
                export.finish(net.vocabulary.classes)

    print(f"{counts['boxes']:,} boxes in {counts['frames']:,} image(s): {records_file}")
    if options.pictures:
        print(f"annotated copies: {out}")
    if export:
        print(f"model-labelled {options.export} data, to be checked before use: {export.folder}")
    for cause in cut_off_causes(counts["cut_off"], counts["looping"]):
        say(f"note: of the outputs, {cause}")
    for failure in media.failures:
        say(f"error: {failure}")
    sys.exit(1 if media.failures else 0)


if __name__ == "__main__":
    main()
