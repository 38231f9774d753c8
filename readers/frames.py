"""A data set in memory: frames with their boxes, by split and view."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from decode.tiles import WHOLE, Window

SPLITS = ("train", "val", "test")
# A run records this as `rules`, and its data is always read as that version read it. So code for
# versions below 3 exists only for the runs that earlier releases stored.
READER_VERSION = 3
MAX_BOXES = 10_000  # in one image
FRACTIONS = (1, 1)  # the size of a frame whose boxes are fractions, until its file is opened
NONE = np.empty(0)

Categories = dict[str, int | str]  # each class's name, and its id in the annotation file


@dataclass(slots=True)
class Frame:
    id: int | str  # as the annotation file has it
    name: str
    size: tuple[float, float]  # the declared width and height, which the boxes are in
    boxes: np.ndarray  # [n, 4], x1 y1 x2 y2
    labels: np.ndarray  # [n], indices into the class list
    areas: np.ndarray  # [n], for COCO's small, medium and large
    crowd: np.ndarray  # [n]; a crowd region is ground truth but no target
    path: Path = Path()
    parts: tuple[str, ...] = ()  # of that path, below the data's root
    folder: str = ""  # the name in `parts` that tells its clip from others
    view: str = ""  # aerial, ground, or main where there is only one
    pair_key: str = ""  # the two frames of a pair share it
    apply_exif: bool = False  # whether to rotate the pixels as the file says
    sideways: bool = False  # whether that rotation swaps width and height
    file_size: tuple[float, float] = (0, 0)  # of the pixels that are used
    digest: int = 0  # of the image file
    origin: int = 0  # a digest that survives new tags and export; it identifies a training image
    crop: Window = WHOLE  # the part of the file that a tile shows
    difficult: np.ndarray = field(default_factory=lambda: NONE)  # [n]; neither a hit nor a miss
    ignored: np.ndarray = field(default_factory=lambda: NONE)  # [m, 4], unlabelled regions
    labelled: bool = True  # if false, the image may show objects although it has no box
    label_signature: int = 0  # of its boxes' class names and flags, as they were read
    signature: int = field(init=False)  # of the boxes as they were read, before any clipping

    def __post_init__(self) -> None:
        self.signature = zlib.crc32(self.boxes.tobytes())
        if self.difficult is NONE:
            self.difficult = np.zeros(len(self.boxes), dtype=bool)

    @property
    def scene(self) -> str:
        """`scene 5` for a MAVREC frame, which names the same clip in every split; else empty."""
        return self.pair_key.split(" frame ")[0] if self.pair_key.startswith("scene ") else ""

    @property
    def is_target(self) -> np.ndarray:
        """Which boxes are training targets and must be found."""
        return ~(self.crowd | self.difficult)

    def fractions(self) -> np.ndarray:
        """The target boxes, as fractions of the image."""
        return self.boxes[self.is_target] / (self.size * 2)

    def in_ignored_region(self, boxes: np.ndarray) -> np.ndarray:
        """Which of these boxes lie at least half in ignored regions, which is VisDrone's rule."""
        inside = np.zeros(len(boxes), dtype=bool)
        if len(self.ignored):
            mask = np.zeros((int(self.size[1]), int(self.size[0])), dtype=bool)
            for x1, y1, x2, y2 in self.ignored.round().clip(0).astype(int):
                mask[y1:y2, x1:x2] = True
            for index, (x1, y1, x2, y2) in enumerate(boxes.round().clip(0).astype(int)):
                covered = mask[y1:y2, x1:x2]
                inside[index] = 2 * covered.sum() >= covered.size > 0
        return inside

    def keep(self, mask: np.ndarray) -> None:
        self.boxes = self.boxes[mask]
        self.labels = self.labels[mask]
        self.areas = self.areas[mask]
        self.crowd = self.crowd[mask]
        self.difficult = self.difficult[mask]


@dataclass(eq=False)
class Annotations:
    """What a format's reader finds. The frames' labels are indices into `categories`."""

    path: Path
    frames: list[Frame]
    categories: Categories
    split: str | None = None
    demo: bool = False
    background: list[Frame] = field(default_factory=list)  # only because they have no label file

    def __post_init__(self) -> None:
        names = np.array([zlib.crc32(ascii(name).encode()) for name in self.categories], np.int64)
        for frame in self.frames:
            columns = np.column_stack([names[frame.labels], frame.crowd, frame.difficult])
            frame.label_signature = zlib.crc32(columns.tobytes() + frame.ignored.tobytes())


@dataclass
class Dataset:
    classes: list[str]  # in alphabetical order
    splits: dict[str, list[Frame]]
    category_ids: dict[tuple[str, str], Categories]  # by split and view, to write predictions
    source: str = ""  # the folders, for messages
    label: str = ""  # marks every result on the demo's data or on part of the data
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # the input files, never to be overwritten
    lacking: set[str] = field(default_factory=set)  # the splits that were not given at all
    unread: list[Path] = field(default_factory=list)  # unused files that may define a split
    held_out: dict[str, set[int]] = field(default_factory=dict)  # origins, by held-out split
    seen: set[int] = field(default_factory=set)  # digests of the starting model's training images
    selected_on: set[int] = field(default_factory=set)  # and of its validation images
    reader_version: int = READER_VERSION

    def frames(self) -> list[Frame]:
        return [frame for frames in self.splits.values() for frame in frames]

    def scored_views(self) -> dict[str, list[str]]:
        """The views of val and of test, aerial first."""
        return {name: list(by_view(self.splits[name])) for name in self.splits if name != "train"}


def in_alphabetical_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name.casefold(), name))


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def has_area(boxes: np.ndarray) -> np.ndarray:
    """Both sides are tested, since two negative ones would give a positive area."""
    return (boxes[:, 2:] - boxes[:, :2]).min(1) > 0


def box_counts(frames: Sequence[Frame], classes: int) -> np.ndarray:
    """The number of target boxes of each class."""
    labels = np.concatenate([frame.labels[frame.is_target] for frame in frames])
    return np.bincount(labels, minlength=classes)


def around_rotated(boxes: np.ndarray, degrees: Sequence[float]) -> np.ndarray:
    """The axis-aligned box around each of these after a rotation about its centre, as in CVAT."""
    angles = np.radians(degrees)[:, None]
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    halves = halves * abs(np.cos(angles)) + halves[:, ::-1] * abs(np.sin(angles))
    return np.where(angles == 0, boxes, np.hstack([centres - halves, centres + halves]))


def by_view(frames: Sequence[Frame]) -> dict[str, list[Frame]]:
    """Aerial sorts first, and the first view is the one that selects checkpoints."""
    views: dict[str, list[Frame]] = {}
    for frame in frames:
        views.setdefault(frame.view, []).append(frame)
    return dict(sorted(views.items()))
