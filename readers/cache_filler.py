"""Fills the frame cache in the background during training, which also finds damaged images early.

The work runs in one extra process with many threads. Threads in the trainer would wait for the GIL
while torch compiles, and one process for each core would import torch that many times.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import psutil

from readers.frames import Frame
from readers.images import FrameCache
from runtime.cli import Problem
from runtime.parallel import prefetch

FEW = 16  # frames for each worker; so few are decoded sooner than a process starts


def fill(cache: FrameCache, frames: Sequence[Frame], workers: int) -> None:
    for _ in prefetch(cache.load, frames, workers):
        pass


class CacheFiller:
    """The process ends when the cache is full, or when this object is deleted."""

    def __init__(self, cache: FrameCache, frames: Sequence[Frame], workers: int) -> None:
        missing = cache.missing(frames)[::-1]  # val and test first; training loads train anyway
        self.process: subprocess.Popen[bytes] | None = None
        if workers == 0 or len(missing) <= FEW * workers:
            fill(cache, missing, workers)
            return
        with tempfile.TemporaryFile() as job:
            pickle.dump((cache, missing, workers), job)
            job.seek(0)
            path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=job,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # if it crashes, training loads each frame itself
                env=os.environ | {"PYTHONPATH": path},
            )
        weakref.finalize(self, self.process.kill)

    def check(self) -> None:
        """Raise a Problem if the process has found a damaged image. This does not wait."""
        if self.process and self.process.poll() is not None:
            fault, _ = self.process.communicate()
            self.process = None
            if fault:
                raise Problem(os.fsdecode(fault))


if __name__ == "__main__":
    psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))  # training comes first
    try:
        fill(*pickle.load(sys.stdin.buffer))
    except Problem as problem:
        sys.stdout.buffer.write(os.fsencode(str(problem)))
