"""Reads the images and videos for detect.py. An unreadable file is recorded and skipped."""

import mimetypes
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import av
import supervision as sv
from PIL import Image, ImageOps

from decode.pixels import to_rgb
from readers.images import open_image
from readers.layout import IMAGE_SUFFIXES, walk
from runtime.cli import Problem, first_few, progress, say
from runtime.parallel import prefetch

TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")  # FFmpeg would play a text file
OUTPUTS = Path("detections")  # where detect.py writes by default
PIXELS_AT_ONCE = 64_000_000  # in all threads of one stage

T = TypeVar("T")


def workers_for(pixels: int, workers: int) -> int:
    return min(workers, max(1, PIXELS_AT_ONCE // max(1, pixels)))


class Media:
    """A file, or all that a folder holds. `images` and `videos` are names below `root`."""

    def __init__(self, source: Path, stride: int = 1) -> None:
        self.stride = stride  # of a video's frames
        self.root = source.parent if source.is_file() else source
        if source.is_file():
            name = Path(source.name)
            self.images, self.videos = ([], [name]) if is_video(source) else ([name], [])
        else:
            self.images, self.videos = media_in(source)
        self.readable: list[tuple[Path, tuple[int, int]]] = []  # the images so far
        self.failures: list[str] = []

    def read_image(self, name: Path) -> Image.Image | None:
        """Upright and in RGB."""
        try:
            with open_image(self.root / name) as image:
                ImageOps.exif_transpose(image, in_place=True)
                return to_rgb(image)
        except Problem as problem:
            self.failures.append(str(problem))
            return None

    def workers_for_images(self, workers: int) -> int:
        """Fewer workers for large images, to limit memory."""
        largest = 1
        for name in self.images:
            with suppress(Problem), open_image(self.root / name) as image:
                largest = max(largest, image.width * image.height)
        return workers_for(largest, workers)

    def read_images(self, shrink: Callable[[Image.Image], T], workers: int) -> Iterator[T]:
        """Yield `shrink` of each readable image. Workers call it, so no full image is queued."""

        def read(name: Path) -> tuple[T, tuple[int, int]] | None:
            image = self.read_image(name)
            return (shrink(image), image.size) if image else None

        results = prefetch(read, self.images, workers)
        names = progress(self.images, "images", unit="image")
        for name, result in zip(names, results, strict=True):
            if result is not None:
                shrunk, size = result
                self.readable.append((name, size))
                yield shrunk

    def video_info(self, name: Path) -> sv.VideoInfo | None:
        try:
            return sv.VideoInfo.from_video_path(str(self.root / name))
        except Exception as error:  # supervision raises the base class
            self.failures.append(f"{self.root / name}: not a readable video ({error})")
            return None

    def frames_of(self, name: Path) -> Iterator[Image.Image]:
        for frame in sv.get_video_frames_generator(str(self.root / name), self.stride):
            yield Image.frombytes("RGB", frame.shape[1::-1], frame.data, "raw", "BGR")

    def read_video(self, name: Path, expected: int | None) -> Iterator[Image.Image]:
        """Yield its frames up to the first error, which is added to `failures`."""
        path = self.root / name
        count = 0
        try:
            for frame in progress(self.frames_of(name), path.name, total=expected, unit="frame"):
                yield frame
                count += 1
        except Exception as error:  # supervision raises the base class
            self.failures.append(f"{path}: {error}")
            return
        if not count:
            self.failures.append(f"{path}: none of its frames could be read")
        elif expected and count < expected:
            say(f"note: {path} gave {count} of the {expected} frames that its header suggests")


def is_video(path: Path) -> bool:
    """Whether FFmpeg finds two frames in it. A damaged video is recognized by its suffix."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return False
    with suppress(av.FFmpegError), av.open(os.path.abspath(path)) as file:
        for stream in file.streams.video[:1]:
            if stream.codec_context and stream.codec_context.name not in TEXT_CODECS:
                packets = (packet for packet in file.demux(stream) if packet.size)
                if len(list(islice(packets, 2))) == 2:
                    return True
    return (mimetypes.guess_type(path.name)[0] or "").startswith("video/")


def media_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images and the videos below a folder."""
    images, videos, skipped = [], [], []
    outputs = OUTPUTS.resolve()
    given_an_output = folder.resolve().is_relative_to(outputs)
    for parts in walk(folder):
        name = Path(*parts)
        if not given_an_output and (folder / name).resolve().is_relative_to(outputs):
            skipped.append(name)
        elif name.suffix.lower() in IMAGE_SUFFIXES:
            images.append(name)
        elif (folder / name).is_file() and is_video(folder / name):
            videos.append(name)
        else:
            skipped.append(name)
    if not images and not videos:
        cause = "not an image, a video, or a folder that holds any"
        raise Problem(f"{folder}: {cause if folder.exists() else 'it does not exist'}")
    if skipped:
        say(f"note: skipping earlier outputs and files of other kinds: {first_few(skipped)}")
    return images, videos
