"""Each side of a case runs in a process of its own, which gives its time and its peak memory."""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmark import detection, launches, training, workload
from benchmark.workload import Case, Setup, timed
from fast import compiling
from readers.frames import Frame
from readers.images import FrameCache
from runtime.cli import Problem, say
from runtime.parallel import Precision, autocast, use_device

Side = Callable[[str, Case, Setup], dict[str, Any]]
SAMPLE_SECONDS = 0.01  # between two looks at a process's memory


def in_worker(work: Side, side: str, case: Case, setup: Setup) -> dict[str, Any]:
    with use_device(str(setup.device)) as device:
        figures = work(side, case, setup)
    if compiling.failures:
        raise Problem("a compiled part was turned off, for the reason above; try --no-compile")
    if device.type == "cuda":
        figures["peak_gb"] = torch.cuda.max_memory_reserved() / 1e9
    return figures


def in_new_process(work: Side, side: str, case: Case, setup: Setup) -> dict[str, Any]:
    """Return the side's figures and its peak memory, on the GPU or else resident in RAM."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(in_worker, work, side, case, setup)
        resident = 0
        try:
            while not future.done():
                resident = max(resident, worker.memory_info().rss)
                wait([future], SAMPLE_SECONDS)
            return {"peak_gb": resident / 1e9} | future.result()
        except (BrokenProcessPool, psutil.NoSuchProcess):
            cause = "a side's process was killed, most likely for memory"
            raise Problem(f"{cause}; try a smaller --batch-size") from None


def compare(case: Case, setup: Setup, repeats: int) -> dict[str, Any]:
    """The sides take turns, and each figure is the median of the rounds."""
    time_side = training.time_side if case.task == "train" else detection.time_side
    rounds: dict[str, list[dict[str, float]]] = {"baseline": [], "ours": []}
    if case.task == "train" and setup.compile:
        rounds["compiled"] = []
    for _ in range(repeats):
        for side, measured in rounds.items():
            measured.append(in_new_process(time_side, side, case, setup))
            say(f"  {side}: {case.batch / measured[-1]['seconds']:.3g} images a second")

    result: dict[str, Any] = {"batch": case.batch}
    for side, measured in rounds.items():
        result[side] = {}
        for key in measured[0]:
            result[side][key] = statistics.median(figures[key] for figures in measured)
        result[side]["images_per_second"] = case.batch / result[side]["seconds"]
    return result


def count_launches(case: Case, setup: Setup) -> dict[str, Any]:
    result: dict[str, Any] = {"step": {}, "token": {}}
    for side in ("baseline", "ours"):
        result["step"][side] = in_new_process(launches.of_a_step, side, case, setup)
        result["token"][side] = in_new_process(launches.of_a_token, side, case, setup)
    if setup.compile:
        result["step"]["compiled"] = in_new_process(launches.of_a_step, "compiled", case, setup)
    return result


def frame_cache(folder: Path) -> dict[str, Any]:
    """Time loading a 4K PNG at 768 px, by decoding it and by reading the cache."""
    workload.make_image((3840, 2160)).save(folder / "frame.png", compress_level=1)
    none = np.empty(0)
    frame = Frame(1, "frame.png", (3840, 2160), none, none, none, none, folder / "frame.png")
    result: dict[str, Any] = {"batch": 1}
    for side in ("baseline", "ours"):
        load = partial(FrameCache(768, enabled=side == "ours", folder=folder).batch, [frame])
        seconds = statistics.median(timed(load, torch.device("cpu"))[0] for _ in range(7))
        result[side] = {"seconds": seconds, "images_per_second": 1 / seconds}
    return result


def matmul_peak(device: torch.device, precision: Precision) -> float:
    """Return the operations a second in the fastest of five large matrix products."""
    side = 8192 if device.type == "cuda" else 2048
    with autocast(device, precision):
        matrix = torch.eye(side, device=device) @ torch.randn(side, side, device=device)
        seconds = min(timed(lambda: matrix @ matrix, device)[0] for _ in range(5))
    return 2 * side**3 / seconds


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"
