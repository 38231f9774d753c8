"""Our speed and memory beside plain transformers, side by side in one run. docs/speed.md has the method.

    python bench.py [--json]
    python bench.py --only train_768 --batch-size 8 --repeats 5

Each side of each case runs in a process of its own, which gives both its time and its peak memory, and the sides take
turns. Ours are the functions that train.py and evaluate.py call.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch.nn.attention import sdpa_kernel

import baseline
import checkpoints
import layers
import workload
from batches import Step
from cli import Problem, one_line_errors, parse, say, some, table
from config import Config
from cpa import CPA
from dataset import Frame
from decode import ATTENTION_KERNELS, Vocabulary, to_pixels
from evaluate import Predictor
from frames import Loader
from model import Batch, CrossVL
from parallel import Precision, autocast, processes
from train import make_optimizer, train_step

Work = Callable[[list[Image.Image], list[list[int]]], dict[str, float]]  # images and targets -> timings


@dataclass
class Options:
    """Time training, detection and frame loading against plain transformers."""

    json: bool = False  # print one JSON object
    only: tuple[str, ...] = ()  # the cases to run; by default all
    batch_size: int | None = None  # for training; by default 8 on a GPU, and on a CPU what the baseline fits in 24 GB
    repeats: int | None = None  # timed rounds; by default 3 on a GPU and 1 on a CPU
    device: str = "auto"
    precision: Precision = "auto"
    shape: Literal["base", "tiny"] = "base"


@dataclass(frozen=True)
class Case:
    task: Literal["train", "detect"]
    size: int
    batch: int  # on a CPU; a GPU trains on 8
    sparse: bool = False
    checkpointing: bool = False
    paper: bool = False  # the baseline follows the paper's recipe


CASES = {
    "train_384": Case("train", 384, 6),
    "train_768": Case("train", 768, 2),
    "train_384_sparse": Case("train", 384, 2, sparse=True),
    "train_768_checkpointing": Case("train", 768, 2, checkpointing=True),
    "train_384_paper_recipe": Case("train", 384, 2, paper=True),
    "detect": Case("detect", 768, 16),
    "detect_384": Case("detect", 384, 8),
    "detect_384_sparse": Case("detect", 384, 16, sparse=True),
    "detect_384_paper_recipe": Case("detect", 384, 2, paper=True),
}


def timed(work: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - start, result


def training(case: Case, ours: bool, options: Options, florence: Any, processor: Any) -> Work:
    device, config = florence.device, Config(precision=options.precision)
    prompt = Vocabulary(processor.tokenizer, None).prompt
    cpa = CPA(florence.config.text_config.d_model) if ours else None  # ours carries CPA, and the baseline does not
    net = CrossVL(florence, cpa, prompt, case.checkpointing).to(device).train()
    optimizer, cast = make_optimizer(net.parameters(), config), autocast(device, options.precision)
    scaler = torch.amp.GradScaler(device.type, enabled=ours or cast.fast_dtype == torch.float16)
    if case.checkpointing and not ours:
        with warnings.catch_warnings(action="ignore"):  # its newer name is missing from older releases
            florence.gradient_checkpointing_enable()

    def work(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        batch = Batch.of(torch.from_numpy(np.stack(list(map(np.asarray, images)))), targets)
        if not ours:
            ids = [florence.config.image_token_id] * processor.num_image_tokens + prompt
            step = partial(baseline.train_step, florence, batch, ids, optimizer, scaler, cast, 1024 * case.paper)
            return {"seconds": timed(step, device)[0]}
        whole = Step(0, [batch], ["aerial"] * len(targets), len(targets), sum(batch.lengths))
        seconds, _ = timed(partial(train_step, net, whole, optimizer, scaler, config), device)
        optimizer.zero_grad()
        return {"seconds": seconds, "cpa_seconds": cpa_seconds(net, batch.lengths, processor.num_image_tokens, config)}

    return work


def cpa_seconds(net: CrossVL, lengths: list[int], image_tokens: int, config: Config) -> float:
    """CPA's forward pass, backward pass and update, timed alone: a difference of two whole steps would be noise."""
    cpa, device, width = net.cpa, net.florence.device, net.florence.config.text_config.d_model
    assert cpa is not None
    optimizer = make_optimizer(cpa.parameters(), config)
    visual = torch.randn(len(lengths), image_tokens, width, device=device, requires_grad=True)
    text = torch.randn(sum(lengths), width, device=device, requires_grad=True)

    def step() -> None:
        with autocast(device, config.precision):
            out = cpa(visual, *net.padded(text, lengths))
        (out["align"] + out["entropy"]).mean().backward()
        optimizer.step()

    return [timed(step, device)[0] for _ in range(2)][-1]


def detection(case: Case, ours: bool, options: Options, florence: Any, processor: Any) -> Work:
    device, detector = florence.device, workload.Scripted(florence, processor, workload.CLASSES, layers.encode)
    predict, generate, loops = (
        Predictor(detector, Loader(case.size), precision=options.precision),
        detector.generate,
        [],
    )

    def token_loop(loop: Callable[..., Any], *args: Any) -> Any:
        seconds, result = timed(partial(loop, *args), device)
        loops.append(seconds)
        return result

    def run_ours(images: list[Image.Image], targets: list[list[int]]) -> None:
        pixels, sizes = np.stack([to_pixels(image, case.size) for image in images]), [image.size for image in images]
        predict.merge(predict.detect(torch.from_numpy(pixels), sizes), sizes)

    def run_baseline(images: list[Image.Image], targets: list[list[int]]) -> None:
        at_once, beams = (1, 3) if case.paper else (len(images), 1)
        for start in range(0, len(images), at_once):
            part, lengths = images[start : start + at_once], list(map(len, targets[start : start + at_once]))
            with autocast(device, options.precision):
                outputs = token_loop(
                    baseline.generate, florence, baseline.read(florence, processor, part), lengths, beams
                )
            baseline.parse(processor, outputs, part)

    def work(images: list[Image.Image], targets: list[list[int]]) -> dict[str, float]:
        loops.clear()
        detector.follow(targets)
        seconds, _ = timed(partial(run_ours if ours else run_baseline, images, targets), device)
        return {"seconds": seconds, "loop_seconds": sum(loops)}

    detector.generate = partial(token_loop, generate)  # type: ignore[method-assign]
    return work


@sdpa_kernel(ATTENTION_KERNELS)
def measure(case: Case, ours: bool, options: Options, model: str) -> dict[str, float]:
    """One side of one case, in a fresh process."""
    device = torch.device(options.device)
    florence, processor = checkpoints.load(model)
    build = training if case.task == "train" else detection
    targets = workload.make_targets(
        workload.box_counts(case.batch, case.sparse), Vocabulary(processor.tokenizer, workload.CLASSES)
    )
    images = [workload.make_image((case.size, case.size), seed) for seed in range(case.batch)]
    checkpoints.configure(florence.to(device), processor, case.size, 1024)
    work = build(case, ours, options, florence, processor)

    # An untimed round makes Adam's moments, picks kernels and grows the heap. For detection on a CPU, one image with no
    # boxes does, and saves minutes.
    brief = case.task == "detect" and device.type == "cpu"
    work(*((images[:1], [[targets[0][0], targets[0][-1]]]) if brief else (images, targets)))
    result = work(images, targets)
    if device.type == "cuda":
        return result | {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return result | {"peak_gb": peak / 1e9}


def compare(case: Case, options: Options, model: str, repeats: int) -> dict[str, Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench"])
    rounds: dict[str, list[dict[str, float]]] = {"baseline": [], "ours": []}
    for side in [*rounds] * repeats:
        with ProcessPoolExecutor(1, context) as pool:
            try:
                rounds[side].append(pool.submit(measure, case, side == "ours", options, model).result())
            except BrokenProcessPool:
                raise Problem(
                    f"the {side} process was killed, most likely for memory; try a smaller --batch-size"
                ) from None
    medians = {side: {key: statistics.median(r[key] for r in each) for key in each[0]} for side, each in rounds.items()}
    return {"batch": case.batch} | {s: m | {"images_per_second": case.batch / m["seconds"]} for s, m in medians.items()}


def frame_cache(folder: Path) -> dict[str, Any]:
    """A 4K PNG to 768 px: decoded each time, and from the cache."""
    workload.make_image((3840, 2160)).save(folder / "frame.png", compress_level=1)
    frame = Frame(1, "frame.png", (3840, 2160), *[np.empty(0)] * 4, path=folder / "frame.png")  # type: ignore
    result: dict[str, Any] = {"batch": 1}
    for side, loader in (("baseline", Loader(768, cache=False)), ("ours", Loader(768, folder=folder))):
        seconds = statistics.median(timed(partial(loader, [frame]), torch.device("cpu"))[0] for _ in range(7))
        result[side] = {"seconds": seconds, "images_per_second": 1 / seconds}
    return result


def matmul_peak(device: torch.device, precision: Precision) -> float:
    """Operations a second in the best of five large products."""
    side = 8192 if device.type == "cuda" else 2048
    with autocast(device, precision):
        matrix = torch.eye(side, device=device) @ torch.randn(side, side, device=device)
        return 2 * side**3 / min(timed(lambda: matrix @ matrix, device)[0] for _ in range(5))


def run(options: Options, device: torch.device, folder: Path) -> dict[str, Any]:
    checkpoints.save(folder / "model", *workload.make_model(options.shape), None)
    on_gpu, peak = device.type == "cuda", matmul_peak(device, options.precision)
    name = torch.cuda.get_device_name(device) if on_gpu else f"{device.type}, {torch.get_num_threads()} threads"
    with autocast(device, options.precision):
        dtype = str((torch.eye(1, device=device) @ torch.eye(1, device=device)).dtype).removeprefix("torch.")
    cases = {}
    for key in options.only or [*CASES, "frame_cache"]:
        say(f"timing {key}")
        if key == "frame_cache":
            cases[key] = frame_cache(folder)
            continue
        case = replace(CASES[key], size=64) if options.shape == "tiny" else CASES[key]
        if case.task == "train":
            case = replace(case, batch=options.batch_size or (8 if on_gpu else case.batch))
        cases[key] = compare(case, options, str(folder / "model"), options.repeats or (3 if on_gpu else 1))
        if case.task == "train":
            ours, operations = (
                cases[key]["ours"],
                workload.step_operations(options.shape, case.size, case.batch, case.sparse),
            )
            cases[key] |= {
                "cpa_share": ours["cpa_seconds"] / ours["seconds"],
                "peak_share": operations / ours["seconds"] / peak,
            }

    def ratio(key: str, of: str) -> float:
        return cases[key]["baseline"][of] / cases[key]["ours"][of]

    wanted = {key: (key, "seconds") for key in cases}
    wanted |= {"train_memory": ("train_768", "peak_gb"), "token_loop": ("detect", "loop_seconds")}
    ratios = {name: ratio(*source) for name, source in wanted.items() if source[0] in cases}
    machine = {"device": name, "precision": dtype, "shape": options.shape, "matmul_peak_gflops": peak / 1e9}
    return machine | {"ratios": ratios, "cases": cases}


def as_text(result: dict[str, Any]) -> str:
    rows = [["", "batch", "baseline images/s", "ours", "ratio", "baseline GB", "ours", "ratio", "of peak", "CPA"]]
    for key, case in result["cases"].items():
        sides = case["baseline"], case["ours"]
        speed = [*(f"{side['images_per_second']:.3g}" for side in sides), f"{result['ratios'][key]:.2f}x"]
        sizes = [side["peak_gb"] for side in sides if "peak_gb" in side]
        memory = [f"{sizes[0]:.1f}", f"{sizes[1]:.1f}", f"{sizes[0] / sizes[1]:.2f}x"] if sizes else [""] * 3
        shares = [f"{case[share]:.1%}" if share in case else "" for share in ("peak_share", "cpa_share")]
        rows.append([key, str(case["batch"]), *speed, *memory, *shares])
        if key == "detect":
            speed = [f"{case['batch'] / side['loop_seconds']:.3g}" for side in sides]
            rows.append(["token_loop", str(case["batch"]), *speed, f"{result['ratios']['token_loop']:.2f}x", *[""] * 5])
    title = f"Every ratio is for {result['device']}, {result['precision']}, the {result['shape']} shape"
    return f"{title}; its matmul peak is {result['matmul_peak_gflops']:,.0f} GFLOP/s\n{table(rows)}"


@one_line_errors()
def main() -> None:
    options = parse(Options)
    if unknown := [key for key in options.only if key not in (*CASES, "frame_cache")]:
        raise Problem(f"no case is called {some(unknown)}; there are {', '.join(CASES)} and frame_cache")
    with processes(options.device) as device, tempfile.TemporaryDirectory() as folder:
        result = run(replace(options, device=str(device)), device, Path(folder))
    if options.json:
        say(as_text(result))
    print(json.dumps(result) if options.json else as_text(result))


if __name__ == "__main__":
    main()
