"""Compare our speed and memory with those of plain transformers, in one run.

    python bench.py [--json]
    python bench.py --only train_768 --batch-size 8 --repeats 5
    python bench.py --check > check.md    # test a GPU, and write a page for a bug report

The sides are `baseline` (plain transformers), `compiled` (with torch.compile) and `ours`.
"""

import json
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
import yaml

from benchmark import detection, gpu_check, launches, measure, training, whole_run, workload
from benchmark.workload import Case
from config import Config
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


def run_case(name: str, options: Options, config: Config, folder: Path) -> dict[str, Any]:
    on_gpu = config.device.startswith("cuda")
    case = CASES.get(name, CASES["train_768"])
    if options.shape == "tiny":
        case = replace(case, size=64)
    if case.task == "train":
        case = replace(case, batch=options.batch_size or (8 if on_gpu else case.batch))
    if case.best_batch and on_gpu:
        case = replace(case, batch=1024)
    sides = ["baseline", "ours"] + (["compiled"] if config.compile and case.task == "train" else [])

    if name == "files_to_map":
        pairs = options.pairs or (256 if on_gpu else 1)
        return whole_run.time_run(config, folder, case.size, pairs, options.epochs)
    if name == "launches":
        step = measure.compare(launches.of_a_step, sides, case, config, 1)
        token = measure.compare(launches.of_a_token, sides[:2], case, config, 1)
        return {"step": step, "token": token}
    if name == "frame_cache":
        result, case = measure.frame_cache(folder), replace(case, batch=1)
    else:
        work = training.time_side if case.task == "train" else detection.time_side
        result = measure.compare(work, sides, case, config, options.repeats or (3 if on_gpu else 1))
    for figures in result.values():
        figures["images_per_second"] = case.batch / figures["seconds"]
    return {"batch": case.batch} | result


def ratios_of(cases: dict[str, Any]) -> dict[str, float]:
    """Above 1, our side is the better."""
    ratios = {}
    for name, case in cases.items():
        plain, ours = case["baseline"], case["ours"]
        ratios[name] = plain["seconds"] / ours["seconds"]
        if "compiled" in case:
            ratios[f"{name}_compiled"] = case["compiled"]["seconds"] / ours["seconds"]
        if name == "train_768":
            ratios["train_memory"] = plain["peak_gb"] / ours["peak_gb"]
        if name == "detect":
            ratios["token_loop"] = plain["loop_seconds"] / ours["loop_seconds"]
    return ratios


def as_text(figures: dict[str, Any]) -> str:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.4g}"))
    return yaml.safe_dump(rounded, sort_keys=False, default_flow_style=None, width=200).rstrip()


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
        on_gpu = device.type == "cuda"
        compile = on_gpu if options.compile is None else options.compile
        config = Config("baseline", model=f"{folder}/model", device=str(device), compile=compile)
        config.precision = options.precision
        workload.save_model(options.shape, config.model)
        dtype = str(compute_dtype(options.precision, device)).removeprefix("torch.")
        about = {"device": measure.device_name(device), "precision": dtype, "shape": options.shape}
        result: dict[str, Any] = about | {"cases": {}}
        show = say if options.json else print
        show(as_text(about))
        for name in options.only or [name for name in NAMES if on_gpu or name not in FOR_A_GPU]:
            figures = run_case(name, options, config, Path(folder))
            if "ours" in figures:  # it compares sides
                result["cases"][name] = figures
            else:
                result[name] = figures
            show(as_text({name: figures}))

    result["ratios"] = ratios_of(result["cases"])
    for name, ratio in result["ratios"].items():
        show(f"{name} {ratio:.2f}x (above 1, ours is better than the plain baseline)")
    if options.json:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
