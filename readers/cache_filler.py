"""Fills the frame cache beside training, and so finds a damaged image long before it is needed.

One process does it, with many threads. Threads of the trainer's own would wait for Python's lock,
which the compiler holds, and a process for each core would import torch once for each.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

from readers.frames import Frame
from readers.images import FrameCache
from runtime.cli import Problem
from runtime.parallel import prefetch

FEW = 16  # frames for each worker, which take no longer than starting a process


def fill(cache: FrameCache, frames: Sequence[Frame], workers: int) -> None:
    for _ in prefetch(cache.load, frames, workers):
        pass


class CacheFiller:
    """Its process ends when the work is done, or with this object."""

    def __init__(self, cache: FrameCache, frames: Sequence[Frame], workers: int) -> None:
        missing = cache.missing(frames)[::-1]  # the held-out splits first: training reads its own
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
        """Raise what it has found so far. This does not wait."""
        if self.process and self.process.poll() is not None:
            fault, _ = self.process.communicate()
            self.process = None
            if fault:
                raise Problem(os.fsdecode(fault))


if __name__ == "__main__":
    try:
        fill(*pickle.load(sys.stdin.buffer))
    except Problem as problem:
        sys.stdout.buffer.write(os.fsencode(str(problem)))
