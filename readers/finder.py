"""Which file a path in an annotation file or a list means. It may be another machine's path, so
an image is found by the end of it, wherever it lies."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from readers.words import clip_of, differ_in_number, fold, is_split_name, split_of, stem_of

Parts = tuple[str, ...]  # a path below the data's root
Key = tuple[str, ...]  # a path as it is compared


def pieces_of(written: str) -> Parts:
    pieces = written.replace("\\", "/").split("/")
    return tuple(piece for piece in pieces if piece not in ("", ".", ".."))


def shared_depth(first: Parts, second: Parts) -> int:
    return len(os.path.commonprefix([first, second]))


def nearest(paths: Sequence[Parts], closeness: Callable[[Parts], Any]) -> list[Parts]:
    """More than one is a tie, which the caller must not break by a guess."""
    best = max(map(closeness, paths), default=None)
    return [path for path in paths if closeness(path) == best]


class Finder:
    def __init__(self, files: Iterable[tuple[Key, Parts]], rules: int) -> None:
        self.rules = rules
        self.by_tail: dict[Key, list[Parts]] = defaultdict(list)  # a/b.png is under b.png too
        self.folders: set[str] = set()
        self.claimed: set[tuple[str, str]] = set()  # the written paths' folders and names
        for key, parts in files:
            self.folders.update(key[-2:-1])
            for start in range(len(key)):
                self.by_tail[key[start:]].append(parts)

    def claim(self, paths: Iterable[Parts]) -> None:
        """Tell it of all the written paths first, so that none gets a file that another names."""
        for path in paths:
            self.claimed.update((clip_of(folder), stem_of(path[-1])) for folder in path[:-1])

    def find(
        self, written: Parts, key: Key, source: Parts, allowed: Callable[[Parts], bool] = bool
    ) -> list[Parts]:
        """The files that share the longest end of their key with a path that `source` has."""
        for start in range(len(key)):
            files = list(filter(allowed, self.by_tail.get(key[start:], [])))
            if len(key) > 1 and key[-2] in self.folders:  # its folder is here, so it is meant
                files = [file for file in files if key[-2] in map(fold, file)]
            if self.rules > 2:
                files = [file for file in files if not self.is_stand_in(file, written, source)]
            if files:
                return files
        return []

    def is_stand_in(self, file: Parts, written: Parts, source: Parts) -> bool:
        """Whether it is another clip's frame of the same name. Another machine's folder means
        nothing, but day2/1.jpg is never day1/1.jpg."""
        shared = 1 + shared_depth(file[-2::-1], written[-2::-1])
        ours, theirs = file[:-shared], written[:-shared]  # up to where they differ last
        clip, their_clip = clip_of(*ours[shared_depth(file, source) :]), clip_of(*theirs)
        if clip in ("", *map(clip_of, theirs)) or their_clip in ("", *map(clip_of, ours)):
            return False
        if is_split_name(clip) and split_of(clip) in (split_of(*source), split_of(their_clip)):
            return False
        is_sibling = len(theirs) > 1 and ours[-2:-1] == theirs[-2:-1]
        is_claimed = (clip, stem_of(file[-1])) in self.claimed
        return is_sibling or is_claimed or differ_in_number(clip, their_clip)
