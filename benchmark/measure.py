"""Each side of a case runs in a process of its own, which gives its time and its peak memory."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch

from benchmark import workload
from benchmark.workload import Case, timed
from config import Config
from fast import compiling
from readers.frames import Frame
from readers.images import FrameCache
from runtime.cli import Problem
from runtime.parallel import use_device

Side = Callable[[str, Case, Config], dict[str, Any]]


def in_worker(work: Side, side: str, case: Case, config: Config) -> dict[str, Any]:
    with use_device(config.device) as device:
        figures = work(side, case, config)
    if compiling.failures:
        raise Problem("a compiled part was turned off, for the reason above; try --no-compile")
    if device.type == "cuda":
        figures["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return figures


def in_new_process(work: Side, side: str, case: Case, config: Config) -> dict[str, Any]:
    """Return the side's figures and its peak memory, on the GPU or else resident in RAM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(in_worker, work, side, case, config)
        resident = 0
        try:
            while not future.done():
                resident = max(resident, worker.memory_info().rss)
                wait([future], timeout=0.01)
            return {"peak_gb": resident / 1e9} | future.result()
        except (BrokenProcessPool, psutil.NoSuchProcess):
            cause = "a side's process was killed, most likely for memory"
            raise Problem(f"{cause}; try a smaller --batch-size") from None


def compare(
    work: Side, sides: list[str], case: Case, config: Config, repeats: int
) -> dict[str, Any]:
    """The sides take turns, and each figure is the median of the rounds."""
    rounds: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for side in sides * repeats:
        rounds[side].append(in_new_process(work, side, case, config))
    result = {}
    for side, measured in rounds.items():
        result[side] = {key: median(each[key] for each in measured) for key in measured[0]}
    return result


def frame_cache(folder: Path) -> dict[str, Any]:
    """Time loading a 4K PNG at 768 px, by decoding it and by reading the cache."""
    workload.make_image((3840, 2160)).save(folder / "frame.png", compress_level=1)
    none = np.empty(0)
    frame = Frame(1, "frame.png", (3840, 2160), none, none, none, none, folder / "frame.png")
    result = {}
    for side in ("baseline", "ours"):
        load = partial(FrameCache(768, enabled=side == "ours", folder=folder).batch, [frame])
        result[side] = {"seconds": median(timed(load, "cpu")[0] for _ in range(7))}
    return result


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"
