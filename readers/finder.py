"""Finds the image that a path in an annotation file or a list refers to. The path may come from
another machine, so it is matched by its end."""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from readers.words import clip_of, differ_in_number, fold, is_split_name, split_of, stem_of

Parts = tuple[str, ...]  # a path below the data's root
Key = tuple[str, ...]  # the same path, normalized for comparing

MANY = 20  # images with one name, as when every clip counts its frames from 1


def split_path(written: str) -> Parts:
    pieces = written.replace("\\", "/").split("/")
    return tuple(piece for piece in pieces if piece not in ("", ".", ".."))


def shared_depth(first: Parts, second: Parts) -> int:
    return len(os.path.commonprefix([first, second]))


def nearest(paths: Sequence[Parts], closeness: Callable[[Parts], Any]) -> list[Parts]:
    """The closest paths. Several are a tie, which the caller must not break by guessing."""
    if len(paths) < 2:
        return list(paths)
    scores = [closeness(path) for path in paths]
    best = max(scores)
    return [path for path, score in zip(paths, scores, strict=True) if score == best]


def around(paths: list[Parts], folder: Parts) -> Iterator[list[Parts]]:
    """Of sorted `paths`, those below `folder`, then those below its parent, and so on."""
    for depth in range(len(folder), -1, -1):
        start, end = bisect(paths, folder[:depth]), bisect(paths, (*folder[:depth], "\U0010ffff"))
        if start < end:
            yield paths[start:end]


class Finder:
    def __init__(self, files: Iterable[tuple[Key, Parts]], reader_version: int) -> None:
        self.reader_version = reader_version
        self.by_tail: dict[Key, list[Parts]] = defaultdict(list)  # a/b.png is also under b.png
        self.by_clip: dict[Key, list[Parts]] = defaultdict(list)  # a/b/c.png is under (a, c.png)
        self.folders: set[str] = set()
        self.claimed: set[tuple[str, str]] = set()  # (clip, stem) of each written path
        for key, parts in sorted(files, key=lambda file: file[1]):
            self.folders.update(key[-2:-1])
            for start in range(len(key)):
                self.by_tail[key[start:]].append(parts)
            for clip in set(map(clip_of, key[:-1])):
                self.by_clip[clip, key[-1]].append(parts)

    def claim(self, paths: Iterable[Parts]) -> None:
        """Call this with all written paths first, so that none gets a file that another names."""
        for path in paths:
            self.claimed.update((clip_of(folder), stem_of(path[-1])) for folder in path[:-1])

    def find(
        self, written: Parts, key: Key, source: Parts, near: Parts, allowed: Callable[[Parts], bool]
    ) -> list[Parts]:
        """The files that match the longest end of a path `written` in the file `source`, and of
        those the ones whose folder is nearest to `near`."""

        def may_be_meant(file: Parts) -> bool:
            if len(key) > 1 and key[-2] in self.folders and key[-2] not in map(fold, file):
                return False  # its folder exists, so look only there
            return allowed(file) and not self.in_other_clip(file, written, source)

        for start in range(len(key)):
            for files in around(self.by_tail.get(key[start:], []), near):
                in_other_clips = (self.in_other_clip(file, written, source) for file in files[:3])
                if len(files) > MANY and all(in_other_clips):  # so only its own clip can hold it
                    files = self.by_clip.get((clip_of(*key[:start]), key[-1]), [])
                    return list(filter(may_be_meant, files))
                files = list(filter(may_be_meant, files))
                if files:
                    return files
        return []

    def in_other_clip(self, file: Parts, written: Parts, source: Parts) -> bool:
        """Whether `file` only has the same name. A folder on another machine can be ignored, but
        day2/1.jpg is never day1/1.jpg."""
        if self.reader_version < 3:
            return False
        shared = 1 + shared_depth(file[-2::-1], written[-2::-1])
        ours, theirs = file[:-shared], written[:-shared]  # without their common end
        clip, their_clip = clip_of(*ours[shared_depth(file, source) :]), clip_of(*theirs)
        if clip in ("", *map(clip_of, theirs)) or their_clip in ("", *map(clip_of, ours)):
            return False
        if is_split_name(clip) and split_of(clip) in (split_of(*source), split_of(their_clip)):
            return False
        is_sibling = len(theirs) > 1 and ours[-2:-1] == theirs[-2:-1]
        is_claimed = (clip, stem_of(file[-1])) in self.claimed
        return is_sibling or is_claimed or differ_in_number(clip, their_clip)
