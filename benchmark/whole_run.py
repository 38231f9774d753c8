"""train.py from files to mAP, on a replica of MAVREC: 4K PNGs with its mix of boxes."""

import math
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmark import workload
from config import Config
from runtime.cli import Problem
from runtime.files import write_text
from runtime.run_folder import Run

ROOT = Path(__file__).parents[1]
MAVREC_PAIRS = {"train": 8605, "val": 538, "test": 1614}
SIZE = 3840, 2160
LINKS = 1000  # frames that share one picture's bytes, which spares the disk


def write_replica(folder: Path, training_pairs: int) -> None:
    rng = np.random.default_rng(0)
    write_text(folder / "classes.txt", "\n".join(workload.CLASSES))
    for split, share in MAVREC_PAIRS.items():
        pairs = math.ceil(share * training_pairs / MAVREC_PAIRS["train"])
        for number, count in enumerate(workload.box_counts(2 * pairs)):
            view = "aerial" if number < pairs else "ground"
            image = folder / split / view / f"{split}_{number % pairs:06}.png"
            rows = []
            for x, y in rng.uniform(0.01, 0.99, (count, 2)):
                rows.append(f"{rng.choice(workload.COMMON_LABELS)} {x:.4f} {y:.4f} 0.01 0.02")
            write_text(image.with_suffix(".txt"), "\n".join(rows))
            if number % LINKS == 0:
                original = image
                workload.make_image(SIZE, seed=share + number).save(image, compress_level=1)
            else:
                os.link(original, image)


def time_run(config: Config, folder: Path, size: int, pairs: int, epochs: int) -> dict[str, Any]:
    """The frame cache starts empty. Random weights seldom stop, so outputs reach the limit."""
    write_replica(folder / "replica", pairs)
    command = [sys.executable, ROOT / "train.py", "--data", folder / "replica"]
    command += ["--model", config.model, "--out", folder / "run", "--image-size", str(size)]
    command += ["--epochs", str(epochs), "--device", config.device]
    command += ["--precision", config.precision]
    if config.compile != config.device.startswith("cuda"):  # else train.py's own default
        command.append("--compile" if config.compile else "--no-compile")
    env = os.environ | {"CROSSVL_CACHE": str(folder / "cache")}

    train = partial(subprocess.run, list(map(str, command)), env=env, stdout=subprocess.DEVNULL)
    seconds, ended = workload.timed(train, config.device)
    if ended.returncode:
        raise Problem("train.py failed, for the reason above")
    log = Run(folder / "run").read_log()
    speed = statistics.median(line["images_per_second"] for line in log if "step" in line)
    return {"pairs": pairs, "epochs": epochs, "seconds": seconds, "train_images_per_second": speed}
