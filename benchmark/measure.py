"""Each side of a case runs in a process of its own, which gives its time and its peak memory."""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from PIL import Image
from torch.nn.attention import sdpa_kernel

from benchmark import ours, plain, workload
from benchmark.workload import Case, Setup, timed
from decode.grammar import greedy_settings
from decode.loading import load_florence
from decode.token_loop import ATTENTION_KERNELS
from decode.vocabulary import Vocabulary
from fast import compiling
from readers.frames import Frame
from readers.images import FrameCache
from runtime.cli import Problem
from runtime.parallel import Precision, autocast
from runtime.pretrained import fit_processor

T = TypeVar("T")

# In the results, `baseline` is plain transformers, and `compiled` the same under torch.compile.
TRAINING: dict[str, Callable[..., Callable[[], object]]] = {
    "baseline": plain.training,
    "compiled": partial(plain.training, compile=True),
    "ours": ours.training,
}
DETECTION = {"baseline": plain.detection, "ours": ours.detection}
SAMPLE_SECONDS = 0.01  # between two looks at a process's memory
STEPS_ON_A_GPU = 5  # timed together, so that the host runs ahead as it does in training


def sides_of(case: Case, setup: Setup) -> list[str]:
    if case.task == "train" and setup.compile:
        return ["baseline", "compiled", "ours"]
    return ["baseline", "ours"]


def prepare(case: Case, setup: Setup) -> tuple[Any, Any, list[Image.Image], list[list[int]]]:
    """The model and its processor, and the case's images and targets."""
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    florence, processor = load_florence(str(setup.model))
    fit_processor(florence.to(setup.device), processor, case.size, 1024)
    florence.generation_config = greedy_settings(florence, 1024)
    florence.config.crossvl = {"classes": workload.CLASSES}
    counts = workload.box_counts(case.batch, case.sparse)
    if case.best_batch:  # a whole job, which comes in no order
        counts = np.random.default_rng(0).permutation(counts).tolist()
    targets = workload.make_targets(counts, Vocabulary(processor.tokenizer, workload.CLASSES))
    images = [workload.make_image((case.size, case.size), seed) for seed in range(case.batch)]
    return florence, processor, images, targets


def time_training(side: str, case: Case, setup: Setup) -> dict[str, float]:
    """The seconds are for each micro-batch, with its share of the optimizer."""
    florence, processor, images, targets = prepare(case, setup)
    batch = workload.as_batch(images, targets)
    step = TRAINING[side](case, setup, florence, processor, batch)
    step()  # untimed: it compiles, makes Adam's moments, picks kernels and grows the heap
    steps = STEPS_ON_A_GPU if setup.device.type == "cuda" else 1
    seconds, _ = timed(lambda: [step() for _ in range(steps)], setup.device)
    result = {"seconds": seconds / steps / case.accumulation}
    florence.zero_grad()
    if side == "ours":
        result["cpa_seconds"] = ours.cpa_seconds(setup, florence, processor, batch.lengths)
    return result


def time_detection(side: str, case: Case, setup: Setup) -> dict[str, float]:
    florence, processor, images, targets = prepare(case, setup)
    work = DETECTION[side](case, setup, florence, processor)
    if setup.device.type == "cpu" and not setup.compile:  # one image with no boxes warms it up
        work(images[:1], [[targets[0][0], targets[0][-1]]])
    else:
        work(images, targets)
    return work(images, targets)


@sdpa_kernel(ATTENTION_KERNELS)
def in_worker(work: Callable[[], T]) -> tuple[T, int | None]:
    result = work()
    if compiling.failures:
        raise Problem(f"our side did not compile ({compiling.failures[0]}); try --no-compile")
    on_gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
    return result, on_gpu or None


def in_new_process(work: Callable[[], T]) -> tuple[T, float]:
    """What `work` returns, and its peak GB: on the GPU if it used one, and else resident."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        future = pool.submit(in_worker, work)
        resident = 0
        try:
            while not future.done():
                resident = max(resident, worker.memory_info().rss)
                wait([future], SAMPLE_SECONDS)
            result, on_gpu = future.result()
        except (BrokenProcessPool, psutil.NoSuchProcess):
            cause = "a side's process was killed, most likely for memory"
            raise Problem(f"{cause}; try a smaller --batch-size") from None
    return result, (on_gpu or resident) / 1e9


def compare(case: Case, setup: Setup, repeats: int) -> dict[str, Any]:
    """The sides take turns, and each figure is the median of the rounds."""
    time_side = time_training if case.task == "train" else time_detection
    rounds: dict[str, list[dict[str, float]]] = {side: [] for side in sides_of(case, setup)}
    for _ in range(repeats):
        for side in rounds:
            figures, peak_gb = in_new_process(partial(time_side, side, case, setup))
            rounds[side].append(figures | {"peak_gb": peak_gb})

    result: dict[str, Any] = {"batch": case.batch}
    for side, measured in rounds.items():
        result[side] = {}
        for key in measured[0]:
            result[side][key] = statistics.median(figures[key] for figures in measured)
        result[side]["images_per_second"] = case.batch / result[side]["seconds"]
    return result


def frame_cache(folder: Path) -> dict[str, Any]:
    """A 4K PNG to 768 px: decoded each time, and from the cache."""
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
    """Operations a second in the best of five large products."""
    side = 8192 if device.type == "cuda" else 2048
    with autocast(device, precision):
        matrix = torch.eye(side, device=device) @ torch.randn(side, side, device=device)
        seconds = min(timed(lambda: matrix @ matrix, device)[0] for _ in range(5))
    return 2 * side**3 / seconds


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.get_num_threads()} threads"
