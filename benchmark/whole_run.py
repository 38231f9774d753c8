"""train.py from files to mAP, on a replica of MAVREC: 4K PNGs with its mix of boxes."""

import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmark import workload
from benchmark.workload import Setup
from runtime.cli import Problem
from runtime.files import write_json
from runtime.run_folder import Run

ROOT = Path(__file__).parents[1]
MAVREC_PAIRS = {"train": 8605, "val": 538, "test": 1614}
WIDTH, HEIGHT = 3840, 2160
LINKS = 1000  # frames that share one picture's bytes, which spares the disk


def write_view(folder: Path, counts: list[int], seed: int) -> None:
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True)
    images, boxes = [], []
    for number, count in enumerate(rng.permutation(counts).tolist()):
        name = f"scene_{seed // 2}_replica_{number:06}.PNG"
        if number % LINKS == 0:
            original = folder / name
            workload.make_image((WIDTH, HEIGHT), seed).save(original, compress_level=1)
        else:
            os.link(original, folder / name)
        images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for x, y in rng.integers((WIDTH - 40, HEIGHT - 40), size=(count, 2)).tolist():
            label = int(rng.choice(workload.COMMON_LABELS))
            boxes.append({"image_id": number, "category_id": label, "bbox": [x, y, 40, 40]})
    categories = [{"id": label, "name": name} for label, name in enumerate(workload.CLASSES)]
    coco = {"images": images, "annotations": boxes, "categories": categories}
    write_json(folder / "annotations.json", coco, indent=None)


def write_replica(folder: Path, training_pairs: int) -> None:
    for number, (split, share) in enumerate(MAVREC_PAIRS.items()):
        pairs = math.ceil(share * training_pairs / MAVREC_PAIRS["train"])
        counts = workload.box_counts(2 * pairs)
        write_view(folder / split / "aerial", counts[:pairs], seed=2 * number)
        write_view(folder / split / "ground", counts[pairs:], seed=2 * number + 1)


def time_run(setup: Setup, folder: Path, size: int, pairs: int, epochs: int) -> dict[str, Any]:
    """The frame cache starts empty. Random weights seldom stop, so outputs reach the limit."""
    write_replica(folder / "replica", pairs)
    command = [sys.executable, ROOT / "train.py", "--data", folder / "replica"]
    command += ["--model", setup.model, "--out", folder / "run", "--image-size", str(size)]
    command += ["--epochs", str(epochs), "--device", str(setup.device)]
    command += ["--precision", setup.precision]
    if setup.compile != (setup.device.type == "cuda"):  # else train.py's own default
        command.append("--compile" if setup.compile else "--no-compile")
    env = os.environ | {"CROSSVL_CACHE": str(folder / "cache")}

    start = time.perf_counter()
    ended = subprocess.run(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    if ended.returncode:
        raise Problem("train.py failed, for the reason above")

    steps = [line for line in Run(folder / "run").read_log() if "step" in line]
    return {
        "pairs": pairs,
        "epochs": epochs,
        "seconds": seconds,
        "train_images_per_second": statistics.median(step["images_per_second"] for step in steps),
    }
