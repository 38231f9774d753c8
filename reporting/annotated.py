"""What detect.py writes: annotated images and videos, and a record of each one's boxes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, repeat
from pathlib import Path
from typing import Any

import av
import numpy as np
import supervision as sv
from PIL import Image

from readers.images import save_image
from readers.media import Media
from reporting import pictures
from reporting.export import Export
from runtime.cli import Problem
from runtime.files import atomic_write
from runtime.parallel import prefetch

Record = dict[str, Any]


def record_of(name: Path, size: tuple[int, int], found: sv.Detections) -> Record:
    corners = found.xyxy.round(2).tolist()
    names = found.data.get("class_name", [])
    boxes = []
    for box, its_name, score in zip(corners, names, np.asarray(found.confidence), strict=True):
        boxes.append({"box": box, "name": str(its_name), "score": float(f"{score:.4g}")})
    return {
        "file": name.as_posix(),
        "width": size[0],
        "height": size[1],
        "cut_off": bool(found.metadata.get("cut_off")),
        "looping": bool(found.metadata.get("looping")),
        "detections": boxes,
    }


def draw(image: Image.Image, found: sv.Detections, record: Record) -> Image.Image:
    labels = [f"{box['name']} {box['score']:.2f}" for box in record["detections"]]
    return pictures.annotate(image, pictures.boxes_of(found, labels))


@dataclass
class Writer:
    """Hundreds of images can be on their way through the model at once. So none is kept, and each
    is read again if it is to be drawn on or exported."""

    media: Media
    out: Path
    pictures: bool
    export: Export | None

    def images(self, detections: Iterable[sv.Detections], workers: int) -> Iterator[Record]:
        def save(item: tuple[int, sv.Detections]) -> Record:
            number, found = item
            name, size = self.media.readable[number]
            record = record_of(name, size, found)
            image = self.media.read_image(name) if self.pictures or self.export else None
            try:
                if image and self.export:
                    self.export.add(name, image, found, self.media.root / name)
                if image and self.pictures:
                    save_image(draw(image, found, record), self.out / name)
            except Problem as problem:
                self.media.failures.append(str(problem))
            return record

        return prefetch(save, enumerate(detections), workers)

    def video(
        self, name: Path, detections: Iterable[sv.Detections], info: sv.VideoInfo, workers: int
    ) -> Iterator[Record]:
        def save(item: tuple[int, sv.Detections, Any]) -> tuple[Record, Image.Image | None]:
            number, found, image = item
            record = record_of(name, info.resolution_wh, found) | {"frame": number}
            if self.export:
                self.export.add(Path(f"{name.with_suffix('')}_{number:06}.jpg"), image, found, None)
            return record, draw(image, found, record) if self.pictures else None

        images = self.media.frames_of(name) if self.pictures or self.export else repeat(None)
        numbers = count(step=self.media.stride)
        saved = prefetch(save, zip(numbers, detections, images, strict=False), workers)
        return self.with_copy(saved, name, info) if self.pictures else (each for each, _ in saved)

    def with_copy(self, frames: Iterator[Any], name: Path, info: sv.VideoInfo) -> Iterator[Record]:
        """Write the annotated video in H.264, which browsers play, and which needs even sides."""
        copy = name  # a.avi becomes a.avi.mp4, unless another video has that name
        while copy.suffix.lower() != ".mp4" or (copy != name and copy in self.media.videos):
            copy = Path(f"{copy}.mp4")
        target = self.out / copy
        rate = Fraction(max(1, info.fps / self.media.stride)).limit_denominator(1001)
        width, height = max(2, info.width // 2 * 2), max(2, info.height // 2 * 2)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with av.open(str(target.absolute()), "w", "mp4") as file:
                stream = file.add_stream("libx264", rate, {"preset": "ultrafast"})
                codec = stream.codec_context
                codec.width, codec.height, codec.pix_fmt = width, height, "yuv420p"
                for record, image in frames:
                    yield record
                    pixels = np.asarray(image.crop((0, 0, width, height)))
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                file.mux(stream.encode())
        except (av.FFmpegError, OSError) as error:
            self.media.failures.append(f"{target}: it could not be written ({error})")
            yield from (record for record, _ in frames)  # the boxes are still wanted


def write_records(path: Path, records: Iterable[Record]) -> Counter[str]:
    """Write each record as it comes, so that a long video needs no more memory than a short one.
    Return the totals."""
    counts: Counter[str] = Counter()
    with (
        atomic_write(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
    ):
        file.write("[")
        for record in records:
            file.write(",\n" if counts else "\n")
            file.write(json.dumps(record, ensure_ascii=False))
            counts.update(frames=1, boxes=len(record["detections"]))
            counts.update(cut_off=record["cut_off"], looping=record["looping"])
        file.write("\n]\n")
    return counts
