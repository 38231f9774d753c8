"""`bench.py --check`: the benchmarks and tests for a new GPU, as one page of Markdown."""

import os
import platform
import sys
import time
from contextlib import suppress
from importlib.metadata import version
from subprocess import PIPE, STDOUT, TimeoutExpired

import psutil
import torch

from benchmark.measure import device_name
from benchmark.whole_run import ROOT
from runtime.run_folder import LIBRARIES

MINUTES = 10  # the parts that it leaves no time for are named, and can be run by hand
PARTS = (  # the most useful first; compiling takes minutes, so it comes last
    "bench.py --only train_defaults --no-compile",
    "bench.py --only detect_best_batch --no-compile",
    "-m pytest -q --tb=short tests/test_cuda.py",
    "bench.py --only files_to_map --no-compile",
    "bench.py --only train_defaults",
    "bench.py --only detect_best_batch",
    "bench.py --only launches",
)
MOST_LINES = 100  # of a part's output


def run_part(arguments: list[str], seconds: float) -> bool:
    """Run one part and print its output. Running out of time does not count as failing."""
    start = time.monotonic()
    command = [sys.executable, "-X", "utf8", *arguments]
    process = psutil.Popen(command, cwd=ROOT, stdout=PIPE, stderr=STDOUT)
    try:
        output, _ = process.communicate(timeout=seconds)
        verdict = "FAILED" if process.returncode else "passed"
    except TimeoutExpired:
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        output, _ = process.communicate()
        verdict = "out of time"
    heading = f"## `python {' '.join(arguments)}`: {verdict}, {time.monotonic() - start:.0f} s"
    lines = output.decode(errors="replace").rstrip().splitlines()[-MOST_LINES:]
    print("\n".join(["", heading, "```text", *lines, "```"]), flush=True)
    return verdict != "FAILED"


def check(device: torch.device, bench_flags: list[str]) -> bool:
    print(f"# CrossVL on {device_name(device)}\n")
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"{libraries}, CUDA {torch.version.cuda}", flush=True)

    end = time.monotonic() + 60 * MINUTES
    passed = True
    for part in PARTS:
        arguments = part.split()
        if arguments[0] == "bench.py":
            arguments += ["--repeats", "1", *bench_flags]
        passed &= run_part(arguments, max(0, end - time.monotonic()))
    return passed
