"""Finds the image that a path in an annotation file or a list refers to. The path may come from
another machine, so it is matched by its end."""

import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any

from readers.words import (
    FILLER_WORDS,
    WORD,
    clip_of,
    differ_in_number,
    fold,
    is_split_name,
    split_of,
    stem_of,
)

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


def folder_words(key: Key) -> frozenset[str]:
    return frozenset(WORD.findall(" ".join(key[:-1]))) - FILLER_WORDS


class Namesakes:
    """Files by their name and a word of their folders, since many clips may use one name."""

    def __init__(self, files: Iterable[tuple[Key, Parts]]) -> None:
        self.files: dict[tuple[str, str], list[Parts]] = defaultdict(list)
        for key, parts in files:
            for word in ["", *folder_words(key)]:
                self.files[key[-1], word].append(parts)

    def all(self, key: Key) -> list[Parts]:
        return self.files[key[-1], ""]

    def with_rare_words(self, key: Key) -> list[Parts]:
        """Those that share a word with the key that few others have, or else its rarest word."""
        by_word = [self.files[key[-1], word] for word in sorted(folder_words(key))]
        few = {file for files in by_word if len(files) <= MANY for file in files}
        return sorted(few) or min(filter(None, by_word), key=len, default=self.all(key))


class Finder:
    def __init__(self, files: Iterable[tuple[Key, Parts]], reader_version: int) -> None:
        self.files = sorted(files, key=lambda file: file[1])
        self.reader_version = reader_version
        self.by_tail: dict[Key, list[Parts]] = defaultdict(list)  # a/b.png is also under b.png
        self.folders: set[str] = set()
        self.claimed: set[tuple[str, str]] = set()  # (clip, stem) of each written path
        self.written_folders: set[Parts] = set()
        for key, parts in self.files:
            self.folders.update(key[-2:-1])
            for start in range(len(key)):
                self.by_tail[key[start:]].append(parts)

    @cached_property
    def namesakes(self) -> Namesakes:
        """Few data sets need it."""
        return Namesakes(self.files)

    def claim(self, paths: Iterable[Parts]) -> None:
        """Call this with all written paths first, so that none gets a file that another names."""
        for path in paths:
            self.claimed.update((clip_of(folder), stem_of(path[-1])) for folder in path[:-1])
            self.written_folders.add(path[:-1])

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
                if len(files) > MANY and all(in_other_clips):  # so look only for its own clip
                    own = self.namesakes.with_rare_words(key)
                    return list(filter(may_be_meant, own)) if 2 * len(own) < len(files) else []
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
        below_source = ours[shared_depth(file, source) :]
        clip, their_clip = clip_of(*below_source), clip_of(*theirs)
        if clip in ("", *map(clip_of, theirs)) or their_clip in ("", *map(clip_of, ours)):
            return False
        for place, folder in product(range(len(written) - 1), below_source):
            swapped = (*written[:place], folder, *written[place + 1 : -1])
            if folder not in written and clip_of(folder) and swapped in self.written_folders:
                return True  # other paths are written alike, but with the file's folder
        if is_split_name(clip) and split_of(clip) in (split_of(*source), split_of(their_clip)):
            return False
        is_sibling = len(theirs) > 1 and ours[-2:-1] == theirs[-2:-1]
        is_claimed = (clip, stem_of(file[-1])) in self.claimed
        return is_sibling or is_claimed or differ_in_number(clip, their_clip)
