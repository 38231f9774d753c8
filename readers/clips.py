"""Groups the frames that are not independent: those of one clip, and the copies of one photo."""

import re
from collections import Counter
from collections.abc import Sequence

from scipy.cluster.hierarchy import DisjointSet

from readers.frames import Frame, by_view
from readers.words import WORD, clip_of, without_view_words

ROBOFLOW_SUFFIX = re.compile(r"(_[a-z]+)?\.rf\.\w+$")
# What Label Studio, Roboflow and Augmentor put before and after a name.
TOOLS_MARK = re.compile(
    r"^(?=\d*[a-f])[0-9a-f]{8}-|(_[a-z]+)?\.rf\..*|^.*_original_(?=.*\.)|\.(jpe?g|png)_.*"
)
# What an augmented copy adds to a name or a folder, as in IMG_7_flipped and aug_2_IMG_7.
COPY_WORDS = (
    "aug|augmented|copy|orig|originals?|raw|[hv]?flip|flipped|mirror|mirrored|rot|rotated?|crop|cropped"
    "|blur|blurred|noise|noisy|bright|brightness|contrast"
)
COPY_MARK = re.compile(rf"(?<![a-z])({COPY_WORDS})(?![a-z])([ _-]?\d{{1,3}}(?!\d))?")


def name_folders(frames: Sequence[Frame], reader_version: int) -> None:
    """The innermost folder names a frame's clip, unless all frames of a view have that name in
    their paths, as with JPEGImages. If two clips share it, the folders above it count too."""
    if reader_version < 3:
        for frame in frames:
            frame.folder = clip_of(*frame.parts[:-1])
        return
    names = {}  # of each folder and those above it
    for folder in {frame.parts[:-1] for frame in frames}:
        names[folder] = [clip_of(without_view_words(part)) for part in folder]
    telling: set[str] = set()
    for group in by_view(frames).values():
        paths = [set(names[frame.parts[:-1]]) for frame in group]
        telling |= set.union(*paths) - set.intersection(*paths) - {""}
    for folder in names:
        names[folder] = [name for name in names[folder] if name in telling]

    for frame in frames:
        frame.folder = clip_of(*names[frame.parts[:-1]])
    uses = Counter((frame.view, frame.folder, frame.parts[-1]) for frame in frames)
    shared = {name for (_, name, _), count in uses.items() if count > 1}
    for frame in frames:
        if frame.folder in shared:
            frame.folder = " ".join(names[frame.parts[:-1]])


def folder_name(frame: Frame) -> str:
    return "" if frame.scene else frame.folder


def plain_name(frame: Frame) -> str:
    return ROBOFLOW_SUFFIX.sub("", without_view_words(frame.path.stem))


def original_name(frame: Frame) -> str:
    return TOOLS_MARK.sub("", without_view_words(frame.path.stem))


def clip_name(frame: Frame) -> str:
    """MAVREC's scene, or else the file name without its last number."""
    return frame.scene or plain_name(frame).rstrip("0123456789")


def clips_of(frames: Sequence[Frame]) -> list[str]:
    """Each frame's group: its folder or, if all share one, its clip, or else the frame itself."""
    for name_of in (folder_name, clip_name):
        names = [name_of(frame) for frame in frames]
        if len(set(names)) > 1:
            return names
    return [str(number) for number in range(len(frames))]


def photo_names(frames: Sequence[Frame]) -> list[tuple[str, ...]]:
    """A name for each frame, which the augmented copies of one photo share."""
    given = list(map(original_name, frames))
    existing = set(map(words_of, given))
    names = []
    for name in given:
        words = words_of(COPY_MARK.sub("", name))
        has_lost_its_number = re.search(r"\d", name) and not re.search(r"\d", "".join(words))
        is_no_copy = has_lost_its_number and words not in existing  # as crop_12 is not
        names.append(words_of(name) if is_no_copy else words)

    # IMG_7_dark is a copy of IMG_7, if IMG_7 exists or if other photos end in `dark` too.
    endings = Counter(words[-1] for words in set(names) if len(words) > 1 and words[-1].isalpha())
    stems = {words[:-1] if len(words) > 1 and endings[words[-1]] > 2 else words for words in names}
    numbered = {words for words in stems if "".join(words)[-1:].isdigit()}  # bus_7 is not of bus
    originals = []
    for words in names:
        starts = (words[:end] for end in range(1, len(words)))
        originals.append(next((start for start in starts if start in numbered), words))

    # Where several clips use one file name, a copy must be in its original's clip.
    folders = [" ".join(words_of(COPY_MARK.sub("", folder_name(frame)))) for frame in frames]
    clips_with = Counter(name for name, _ in set(zip(given, folders, strict=True)))
    repeated = {each for each, name in zip(originals, given, strict=True) if clips_with[name] > 1}
    for place, folder in enumerate(folders):
        if originals[place] in repeated:
            originals[place] = (folder, *originals[place])

    counts = Counter(originals)
    for place, frame in enumerate(frames):
        if counts[originals[place]] > len(frames) / 4:  # too many to be copies of one photo
            originals[place] = frame.parts
    return originals


def words_of(name: str) -> tuple[str, ...]:
    return tuple(WORD.findall(name))


def with_copies(photos: Sequence[list[Frame]]) -> list[list[Frame]]:
    """Merge the photos that are identical or are copies of one original, which comes first."""
    photos = sorted(photos, key=lambda photo: len(str(photo[0].path)))
    frames = [frame for photo in photos for frame in photo]
    numbers = [number for number, photo in enumerate(photos) for _ in photo]
    joined = DisjointSet(numbers)
    first_with: dict[object, int] = {}
    for number, frame, name in zip(numbers, frames, photo_names(frames), strict=True):
        for shared in (frame.origin, name):
            joined.merge(number, first_with.setdefault(shared, number))

    groups = []
    for subset in joined.subsets():
        groups.append([frame for number in sorted(subset) for frame in photos[number]])
    return groups
