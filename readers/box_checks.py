"""Checks boxes against the sizes of their images. Every repair is reported in a note."""

import math

import numpy as np

from readers.frames import Annotations, Frame, box_areas, has_area
from readers.words import MAVREC_NAME
from runtime.cli import Problem


def check_sizes(annotations: Annotations, reader_version: int) -> list[str]:
    """Boxes are in the declared size, and the file may be a scaled copy, as in MAVREC's test split.
    If most scaled images have boxes that fit only the file, the declared sizes are stale and the
    files' are used. A doubtful case is refused."""
    scaled = []
    for frame in annotations.frames:
        if frame.size != frame.file_size and not MAVREC_NAME.search(frame.name):
            scaled.append(frame)
    if not scaled:
        return []

    def sizes(frame: Frame) -> str:
        file, declared = ("{:g}x{:g}".format(*size) for size in (frame.file_size, frame.size))
        return f"{annotations.path}: {frame.name} is {file}, and its declared size is {declared}"

    advice = "declare the size that its boxes are in, or 0 if that is the file's"
    fitting = [frame for frame in scaled if fits(frame.boxes, frame.file_size)]
    stale = [frame for frame in fitting if not fits(frame.boxes, frame.size)]
    if stale and reader_version > 2:
        cause = f"{sizes(stale[0])}, but its boxes fit only the file"
        if 2 * len(stale) < len(scaled) or len(fitting) < len(scaled):
            raise Problem(f"{cause}; {advice}")
        for frame in scaled:
            frame.size = frame.file_size
        return [f"{cause}; in {len(scaled):,} such images, the file's size is used"]

    shrunk = []
    for frame in scaled:
        across, down = np.divide(frame.file_size, frame.size)
        if not math.isclose(across, down, rel_tol=0.02):
            raise Problem(f"{sizes(frame)}, which is another aspect ratio; {advice}")
        if across < 0.9 and len(frame.boxes):
            shrunk.append(frame)
    if shrunk and all(fits(frame.boxes, frame.file_size) for frame in shrunk):
        raise Problem(f"{sizes(shrunk[0])}, but every box fits the file; {advice}")
    return [f"{sizes(scaled[0])}; in {len(scaled):,} such images, the declared size is used"]


def fits(boxes: np.ndarray, size: tuple[float, float]) -> bool:
    return bool((boxes[:, 2:] <= 1.02 * np.array(size)).all())


def check_boxes(annotations: Annotations) -> None:
    """Many boxes outside their images mean a wrong box format, size or rotation."""
    total = leaving = empty = 0
    for frame in annotations.frames:
        width, height = frame.size
        overhangs = frame.sideways and not fits(frame.boxes, (width, height))
        if overhangs and fits(frame.boxes, (height, width)):
            cause = f"it has an EXIF rotation, and its boxes do not fit {width:g}x{height:g}"
            raise Problem(f"{frame.path}: {cause}; declare its size as {height:g}x{width:g}")
        inside = frame.boxes.clip(0, frame.size * 2)
        leaving += (box_areas(inside) < 0.9 * box_areas(frame.boxes)).sum()
        empty += (~has_area(inside)).sum()
        total += len(frame.boxes)
    if leaving > total / 3 or empty > total / 4:
        raise Problem(
            f"{annotations.path}: {max(leaving, empty):,} of {total:,} boxes are empty or reach "
            "well outside their image. Are they corners (x1, y1, x2, y2) instead of "
            "x, y, width and height, or is the declared image size wrong?"
        )
    if all(frame.boxes.max(initial=0) <= 1.5 for frame in annotations.frames):
        cause = "its boxes look like fractions of the image, but must be in pixels"
        raise Problem(f"{annotations.path}: {cause}")


def clip_boxes(annotations: Annotations) -> list[str]:
    count = 0
    for frame in annotations.frames:
        clipped = frame.boxes.clip(0, frame.size * 2)
        moved = abs(clipped - frame.boxes).max(1, initial=0)
        frame.areas = np.where(moved > 0, np.minimum(frame.areas, box_areas(clipped)), frame.areas)
        frame.boxes = clipped
        frame.difficult |= frame.in_ignored_region(clipped)
        count += (has_area(clipped) & (moved > 1)).sum()
    return [f"{annotations.path}: clipped {count:,} boxes to their image"] if count else []


def drop_empty_boxes(annotations: Annotations) -> list[str]:
    count = 0
    for frame in annotations.frames:
        is_box = has_area(frame.boxes)
        count += (~is_box).sum()
        frame.keep(is_box)
    note = f"{annotations.path}: left out {count:,} boxes that are empty or outside their image"
    return [note] if count else []
