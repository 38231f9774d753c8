"""Several runs of train.py at a time, each on its own share of the machine."""

import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch

from runtime.cli import STOP_FILE, say, stop_requests
from runtime.run_folder import Run

Slot = dict[str, str]  # the environment that gives a job its threads and its GPU


def slots(jobs: int | None) -> list[Slot]:
    """By default there is one job for each GPU, or there are two on the CPU."""
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[: len(gpus)]
    threads = torch.get_num_threads()
    jobs = jobs or len(gpus) or min(2, threads)

    result = []
    for job in range(jobs):
        slot = {"OMP_NUM_THREADS": str(max(1, threads // jobs))}
        if gpus:
            slot["CUDA_VISIBLE_DEVICES"] = gpus[job % len(gpus)]
        result.append(slot)
    return result


def run_all(commands: dict[Path, list[str]], slots: list[Slot]) -> list[Path]:
    """Run each folder's command, with its output in a file beside it. Returns those that failed."""
    to_train = {folder for folder in commands if not Run(folder).result()}
    free = list(slots)
    failed: list[Path] = []
    durations: list[float] = []

    def run(folder: Path) -> None:
        if stop_signal():
            return
        slot, start, log = free.pop(), time.monotonic(), Path(f"{folder}.log")
        say(f"starting {folder}")
        env = os.environ | slot | {STOP_FILE: str(stop_file)}
        with log.open("ab") as out:
            status = subprocess.call(commands[folder], stdout=out, stderr=out, env=env)
        free.append(slot)
        if stop_signal():
            return
        if status:
            failed.append(folder)
            say(f"{folder}: " + log.read_text("utf-8", "replace").rstrip().rpartition("\n")[2])
        elif folder in to_train:
            durations.append(time.monotonic() - start)
        to_train.discard(folder)
        left = time_left(durations, len(to_train), len(slots))
        say(f"{len(commands) - len(to_train)} of {len(commands)} runs done{left}")

    with stop_requests() as stop_signal, TemporaryDirectory() as scratch:
        stop_file = Path(scratch, "stop")
        with ThreadPoolExecutor(len(slots)) as pool:
            jobs = [pool.submit(run, folder) for folder in commands]
            while wait(jobs, timeout=0.1).not_done:
                if stop_signal():
                    stop_file.touch()  # each run saves its state and stops
    for job in jobs:
        job.result()
    if stop_signal():
        say("stopped; the same command resumes")
        sys.exit(128 + stop_signal())
    return failed


def time_left(durations: list[float], runs: int, slots: int) -> str:
    """Assume that each run takes the mean time so far."""
    if not durations or not runs:
        return ""
    return f"; about {timedelta(seconds=round(fmean(durations) * math.ceil(runs / slots)))} left"
