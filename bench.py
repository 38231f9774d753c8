"""Compare our speed and memory with those of plain transformers, in one run.

    python bench.py [--json]
    python bench.py --only train_768 --batch-size 8 --repeats 5
    python bench.py --check > check.md    # test a GPU, and write a page for a bug report

Each implementation that is timed is called a side. docs/speed.md describes the method.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmark import gpu_check, measure, training, whole_run, workload
from benchmark.text import as_text
from benchmark.workload import Case, Setup
from runtime.cli import Problem, Switch, one_line_errors, say
from runtime.parallel import Precision, compute_dtype, use_device

CASES = {
    "train_384": Case("train", 384, 6),
    "train_768": Case("train", 768, 2),
    "train_384_sparse": Case("train", 384, 2, sparse=True),
    "train_768_checkpointing": Case("train", 768, 2, checkpointing=True),
    "train_384_paper_recipe": Case("train", 384, 2, paper=True),
    "train_defaults": Case("train", 768, 2, checkpointing=None, accumulation=2),
    "detect": Case("detect", 768, 16),
    "detect_384": Case("detect", 384, 8),
    "detect_384_sparse": Case("detect", 384, 16, sparse=True),
    "detect_384_paper_recipe": Case("detect", 384, 2, paper=True),
    "detect_best_batch": Case("detect", 768, 8, best_batch=True),
}
NAMES = [*CASES, "frame_cache", "launches", "files_to_map"]
FOR_A_GPU = ("train_defaults", "detect_best_batch")  # a CPU runs them only by name


@dataclass
class Options:
    """Time training, detection and frame loading against plain transformers."""

    json: bool = False  # print one JSON object
    only: tuple[str, ...] = ()  # the cases to run; by default all
    check: bool = False  # run the main cases and the CUDA tests on a GPU, in ten minutes at most
    batch_size: int | None = None  # for training; by default 8 on a GPU, or what fits 24 GB of RAM
    repeats: int | None = None  # timed rounds; by default 3 on a GPU and 1 on a CPU
    pairs: int | None = None  # training pairs in files_to_map; by default 256, or 1 on a CPU
    epochs: int = 1  # epochs in files_to_map; the paper's run is --pairs 8605 --epochs 10
    compile: Switch = None  # compile, and also time compiled transformers; by default on CUDA
    device: str = "auto"
    precision: Precision = "auto"  # auto is fp16 on CUDA and fp32 elsewhere
    shape: Literal["base", "tiny"] = "base"  # Florence-2-base's shape, or the demo's for a test


def sized(case: Case, options: Options, on_gpu: bool) -> Case:
    if options.shape == "tiny":
        case = replace(case, size=64)
    if case.task == "train":
        return replace(case, batch=options.batch_size or (8 if on_gpu else case.batch))
    if case.best_batch and on_gpu:
        return replace(case, batch=1024)
    return case


def run(options: Options, device: torch.device, folder: Path) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    compile = on_gpu if options.compile is None else options.compile
    setup = Setup(folder / "model", device, options.precision, compile)
    workload.save_model(options.shape, setup.model)
    peak = measure.matmul_peak(device, options.precision)
    torch.cuda.empty_cache()
    cases: dict[str, Any] = {}
    result = {
        "device": measure.device_name(device),
        "precision": str(compute_dtype(options.precision, device)).removeprefix("torch."),
        "shape": options.shape,
        "matmul_peak_gflops": peak / 1e9,
        "cases": cases,
    }

    at_768 = sized(CASES["train_768"], options, on_gpu)
    for name in options.only or [name for name in NAMES if on_gpu or name not in FOR_A_GPU]:
        say(f"timing {name}")
        if name == "launches":
            result[name] = measure.count_launches(at_768, setup)
        elif name == "files_to_map":
            pairs = options.pairs or (256 if on_gpu else 1)
            result[name] = whole_run.time_run(setup, folder, at_768.size, pairs, options.epochs)
        elif name == "frame_cache":
            cases[name] = measure.frame_cache(folder)
        else:
            case = sized(CASES[name], options, on_gpu)
            cases[name] = measure.compare(case, setup, options.repeats or (3 if on_gpu else 1))
            if case.task == "train":
                ours = cases[name]["ours"]
                operations = training.step_operations(options.shape, case)
                cases[name]["cpa_share"] = ours["cpa_seconds"] / ours["seconds"]
                cases[name]["peak_share"] = operations / ours["seconds"] / peak
    return result | {"ratios": ratios_of(cases)}


def ratios_of(cases: dict[str, Any]) -> dict[str, float]:
    """Above 1, our side is the better."""

    def ratio(name: str, key: str, side: str = "baseline") -> float:
        return cases[name][side][key] / cases[name]["ours"][key]

    ratios = {}
    for name, case in cases.items():
        ratios[name] = ratio(name, "seconds")
        if "compiled" in case:
            ratios[f"{name}_compiled"] = ratio(name, "seconds", "compiled")
    if "train_768" in cases:
        ratios["train_memory"] = ratio("train_768", "peak_gb")
    if "detect" in cases:
        ratios["token_loop"] = ratio("detect", "loop_seconds")
    return ratios


@one_line_errors()
def main() -> None:
    options = tyro.cli(Options)
    counts = options.batch_size, options.repeats, options.pairs, options.epochs
    if any(count is not None and count < 1 for count in counts):
        raise Problem("--batch-size, --repeats, --pairs and --epochs must be at least 1")
    for name in options.only:
        if name not in NAMES:
            raise Problem(f"no case is called {name}; there are {', '.join(NAMES)}")
    if options.check and (options.only or options.json):
        raise Problem("--check chooses its own cases and prints a page; drop --only and --json")
    if options.check and options.device == "auto" and not torch.cuda.is_available():
        raise Problem("--check is for a GPU, and torch finds none; --device cpu runs it anyway")

    with use_device(options.device) as device, tempfile.TemporaryDirectory() as folder:
        if options.check:
            flags = [flag for flag in sys.argv[1:] if flag != "--check"]
            sys.exit(0 if gpu_check.check(device, flags) else 1)
        result = run(options, device, Path(folder))
    if options.json:
        say(as_text(result))
    print(json.dumps(result) if options.json else as_text(result))


if __name__ == "__main__":
    main()
