"""Several runs of train.py at a time, each on its own share of the machine."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch

from runtime.cli import STOP_FILE, say, stop_requests
from runtime.run_folder import Run

Slot = dict[str, str]  # the environment that gives a job its threads and its GPU


@dataclass
class Job:
    folder: Path
    slot: Slot
    process: subprocess.Popen[bytes]
    started: float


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


def log_of(folder: Path) -> Path:
    return Path(f"{folder}.log")


def time_left(durations: list[float], spent: list[float], to_start: int, slots: int) -> str:
    """Assume that each run takes the mean time so far. `spent` is for the runs in progress."""
    if not durations or not (spent or to_start):
        return ""
    usual = statistics.fmean(durations)
    ends = [max(0, usual - seconds) for seconds in spent] + [0.0] * (slots - len(spent))
    for _ in range(to_start):
        ends[ends.index(min(ends))] += usual
    return f"; about {timedelta(seconds=round(max(ends)))} left"


def run_all(commands: dict[Path, list[str]], free: list[Slot]) -> list[Path]:
    """Run each folder's command, with its output in a file beside it. Returns those that failed."""
    waiting = list(commands)
    running: list[Job] = []
    failed = []
    finished_before = {folder for folder in commands if Run(folder).result()}
    durations: list[float] = []  # of the runs that trained
    with stop_requests() as stop_signal, tempfile.TemporaryDirectory() as scratch:
        stop_file = Path(scratch, "stop")
        while (waiting or running) and not stop_signal():
            if waiting and free:
                folder, slot = waiting.pop(0), free.pop()
                say(f"starting {folder}")
                env = os.environ | slot | {STOP_FILE: str(stop_file)}
                with log_of(folder).open("ab") as log:
                    process = subprocess.Popen(commands[folder], stdout=log, stderr=log, env=env)
                running.append(Job(folder, slot, process, time.monotonic()))

            for job in list(running):
                if job.process.poll() is None:
                    continue
                running.remove(job)
                free.append(job.slot)
                if job.process.returncode:
                    failed.append(job.folder)
                    output = log_of(job.folder).read_text("utf-8", "replace").rstrip()
                    last_line = output.rpartition("\n")[2]
                    say(f"{job.folder}: {last_line}")
                elif job.folder not in finished_before:
                    durations.append(time.monotonic() - job.started)
                done = len(commands) - len(waiting) - len(running)
                spent = [time.monotonic() - other.started for other in running]
                to_start = len(set(waiting) - finished_before)
                left = time_left(durations, spent, to_start, len(free) + len(running))
                say(f"{done} of {len(commands)} runs done{left}")
            time.sleep(0.1)

        stop_file.touch()  # each job saves its state and stops
        for job in running:
            job.process.wait()
    if stop_signal():
        say("stopped; the same command resumes")
        sys.exit(128 + stop_signal())
    return failed
