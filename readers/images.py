"""Image files -> pixels: checked at the start, and cached at the model's size."""

import hashlib
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from decode.pixels import stack, to_pixels, to_rgb
from decode.tiles import WHOLE, crop
from readers.frames import FRACTIONS, Frame
from runtime.cli import Problem
from runtime.files import CACHE, atomic_write, free_bytes

MAX_PIXELS = 200_000_000
Image.MAX_IMAGE_PIXELS = None  # open_image enforces the limit, with a clearer message
SPARE_BYTES = 15 * 10**9  # what the cache leaves free: room for a run of Florence-2-base
COPY_OF = "CrossVL copy of "
END_MARKS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9"}


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                limit = f"the limit of {MAX_PIXELS // 10**6} megapixels"
                raise ValueError(f"{image.width}x{image.height} is past {limit}")
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range; use 8 or 16 bits")
            yield image
    except (OSError, ValueError, SyntaxError) as error:
        raise Problem(f"{path}: {error}") from error


def identify(path: Path, image: ImageFile) -> tuple[int, int]:
    """The digest and origin (see Frame) of a newly opened image. For a JPEG or PNG, only the length
    and the last 4 kB are hashed, since any edit to compressed data changes those."""
    header = image.fp.tell() if image.fp else 0  # the origin skips it, since tags may change
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        file.seek(max(length - 4096, 0))
        tail = file.read()
    if not tail.endswith(END_MARKS.get(image.format or "", b"no mark")):
        image.load()  # only decoding tells a truncated file from one with bytes after its end
        tail, header = path.read_bytes(), 0
    digest = length << 32 | zlib.crc32(tail)
    origin = (length - header) << 32 | zlib.crc32(tail[header - length :])
    description = Image.Image.getexif(image).get(ExifTags.Base.ImageDescription)
    original = re.fullmatch(rf"{COPY_OF}([0-9a-f]+)", str(description))
    return digest, int(original[1], 16) if original else origin


def exif_of_copy(original: Path) -> Image.Exif:
    """A tag with the original's origin, so that an exported training image is recognized."""
    exif = Image.Exif()
    with open_image(original) as image:
        exif[ExifTags.Base.ImageDescription] = f"{COPY_OF}{identify(original, image)[1]:x}"
    return exif


def inspect(frame: Frame) -> None:
    """Check that a frame's file is whole, and fill in its digest, size and rotation."""
    with open_image(frame.path) as image:
        frame.digest, frame.origin = identify(frame.path, image)
        # The base class reads the header alone, where PNG's own getexif decodes the image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        width, height = image.size

    frame.apply_exif = orientation in range(2, 9)
    frame.sideways = orientation in range(5, 9)
    if frame.sideways:
        width, height = height, width

    declared_width, declared_height = frame.size
    if frame.size == FRACTIONS:
        frame.boxes = frame.boxes * [width, height, width, height]
        frame.areas = frame.areas * width * height
        frame.size = width, height
    elif not (0 < declared_width < np.inf and 0 < declared_height < np.inf):
        frame.size = width, height
    elif (declared_width - declared_height) * (width - height) < 0:  # portrait against landscape
        if not frame.sideways:
            raise Problem(
                f"{frame.path}: it is {width}x{height}, but its annotation says "
                f"{declared_width:g}x{declared_height:g}; was it rotated after it was labelled?"
            )
        frame.apply_exif = False  # the labelling tool ignored it
        width, height = height, width
    frame.file_size = width, height


def decode_frame(frame: Frame) -> Image.Image:
    with open_image(frame.path) as image:
        image.load()
        upright = ImageOps.exif_transpose(image) if frame.apply_exif else image
        return crop(to_rgb(upright), frame.crop)  # so a 16-bit frame's tiles share one stretch


def save_image(picture: Image.Image, path: Path, **options: Any) -> None:
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if image_format not in Image.SAVE:
        raise Problem(f"{path}: a picture's name must end in .png, .jpg or the like")
    with atomic_write(path) as scratch:
        picture.save(scratch, image_format, quality=92, **options)


@dataclass
class FrameCache:
    """Frames -> pixels at the model's size. A 4K PNG takes longer to decode than a GPU takes to
    train on it, so resized frames are kept on disk for all runs to share, while there is room."""

    size: int
    enabled: bool = True
    pin_memory: bool = False
    folder: Path = CACHE

    def batch(self, frames: Sequence[Frame]) -> torch.Tensor:  # uint8 [B, size, size, 3]
        return stack([self.load(frame) for frame in frames], self.pin_memory)

    def load(self, frame: Frame) -> np.ndarray:
        if not self.enabled:
            return to_pixels(decode_frame(frame), self.size)
        entry = self.entry_of(frame)
        with suppress(OSError, ValueError):  # if it is absent or truncated, decode the image
            return np.frombuffer(entry.read_bytes(), np.uint8).reshape(self.size, self.size, 3)

        pixels = to_pixels(decode_frame(frame), self.size)
        with suppress(OSError, Problem):
            if free_bytes(self.folder) > SPARE_BYTES:
                with atomic_write(entry, uuid.uuid4().hex) as scratch:
                    scratch.write_bytes(pixels.tobytes())
        return pixels

    def missing(self, frames: Sequence[Frame]) -> list[Frame]:
        """The frames that are not cached yet. Without a cache, each file is still decoded once."""
        if self.enabled and free_bytes(self.folder) > SPARE_BYTES:
            return [frame for frame in frames if not self.entry_of(frame).exists()]
        return [frame for frame in frames if frame.crop == WHOLE]

    def entry_of(self, frame: Frame) -> Path:
        stat = frame.path.stat()
        file = os.path.abspath(frame.path), stat.st_size, stat.st_mtime_ns, frame.digest
        key = ascii((*file, frame.apply_exif, frame.crop))
        kind = "frames" if frame.crop == WHOLE else "tiles"
        return self.folder / f"{kind}-{self.size}" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def notes(self, count: int) -> list[str]:
        """What the user should know before `count` frames go into the cache."""
        needed = count * 3 * self.size**2
        if not self.enabled or needed < 10**9:
            return []
        note = f"resized frames take up to {needed / 1e9:.0f} GB in {self.folder}"
        note += " (CROSSVL_CACHE moves it)"
        if free_bytes(self.folder) < needed + SPARE_BYTES:
            note += "; those that the disk can't hold are decoded each time"
        return [note]
