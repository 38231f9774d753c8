"""The training loop's log and progress bar, its check for divergence, and its saving."""

import math
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.cli import MAIN_PROCESS, Problem, progress, say, stop_requests, two_decimals
from runtime.files import write_text
from runtime.parallel import WORLD_SIZE, broadcast, copy_to_cpu, gather
from runtime.run_folder import Run

PATIENCE = 25  # skipped steps in a row; a GradScaler that is only finding its scale needs fewer
GPU_LAG = 2  # steps; by then a GPU has done a step, so reading its figures is no wait
LARGE_MODEL = 10**7  # parameters
ENCODINGS_IN_A_STEP = 4  # training on an image takes about as long as encoding it this many times


@dataclass
class Figures:
    """One step's figures, which may still be on their way from the GPU."""

    line: dict[str, Any]
    outputs: list[dict[str, Tensor]]  # of this process's micro-batches
    views: list[str]  # of their images
    seconds: float
    copied: torch.cuda.Event | None


class Monitor:
    def __init__(self, run: Run, done: int, steps: int, device: torch.device, wandb: Any) -> None:
        self.run = run
        self.on_gpu = device.type == "cuda"
        self.lag = GPU_LAG if self.on_gpu else 0
        self.unwritten: deque[Figures] = deque()
        self.skipped_in_a_row = 0
        self.last_time = time.perf_counter()
        self.wandb = wandb  # its run, or None
        self.bar = progress(
            None, "training", initial=done, total=steps, unit="step", smoothing=0.02
        )

    def log(self, line: dict[str, Any]) -> None:
        self.run.log(line)
        if self.wandb:
            self.wandb.log(line)

    def log_step(
        self, line: dict[str, Any], outputs: list[dict[str, Tensor]], views: list[str]
    ) -> None:
        """`line` may hold tensors. It is written a few steps later, so nothing waits for them."""
        line, outputs = copy_to_cpu([line, outputs], wait=False)
        copied = torch.cuda.current_stream().record_event() if self.on_gpu else None
        now = time.perf_counter()
        self.unwritten.append(Figures(line, outputs, views, now - self.last_time, copied))
        self.last_time = now
        while len(self.unwritten) > self.lag:
            self.write_step(self.unwritten.popleft())

    def flush(self) -> None:
        """This waits for the GPU, and for the other processes."""
        while self.unwritten:
            self.write_step(self.unwritten.popleft())

    def last_step_was_taken(self) -> bool:
        self.flush()
        return not self.skipped_in_a_row

    def write_step(self, figures: Figures) -> None:
        if figures.copied:
            figures.copied.synchronize()
        line: dict[str, Any] = {}
        for key, value in figures.line.items():
            line[key] = value.item() if isinstance(value, Tensor) else value
        arrays = []
        for out in figures.outputs:
            arrays.append({name: value.numpy() for name, value in out.items()})
        all_outputs, all_views = [], []
        for outputs, views in gather((arrays, figures.views if arrays else [])):
            all_outputs += outputs
            all_views += views

        line |= summarize(all_outputs, np.array(all_views))
        line["skipped"] = not math.isfinite(line["grad_norm"])
        line["images_per_second"] = round(len(all_views) / figures.seconds, 2)
        self.log(line)
        self.bar.set_postfix_str(f"epoch {line['epoch']}, loss {line['loss']:.3f}", refresh=False)
        self.bar.update()

        self.skipped_in_a_row = self.skipped_in_a_row + 1 if line["skipped"] else 0
        if self.skipped_in_a_row >= PATIENCE:
            raise diverged(line["step"])

    def log_watch(self, step: int, epoch: int, result: dict[str, Any]) -> None:
        self.flush()
        self.last_time = time.perf_counter()
        if not math.isfinite(result["val_loss"]):
            raise diverged(step)
        self.log({"watch": {"after_step": step, "epoch": epoch, **result}})
        text = f"epoch {epoch}, on {result['images']} validation images: "
        text += f"loss {result['val_loss']:.3f}"
        for view in result["mAP"]:
            mean_ap, at_50 = two_decimals(result["mAP"][view]), two_decimals(result["mAP50"][view])
            name = "mAP" if view == "main" else f"{view} mAP"
            text += f", {name} {mean_ap} (mAP50 {at_50})"
        say(text)

    def close(self) -> None:
        self.bar.clear()  # close() leaves a bar that only a message redrew
        self.bar.close()
        if self.wandb:
            self.wandb.finish()


class Saver:
    """Saves the state at the end, at intervals, and when any process is asked to stop. It waits
    after a skipped step, which may be the start of a divergence."""

    def __init__(self, monitor: Monitor, parts: dict[str, Any], stop: Callable[[], int]) -> None:
        self.monitor = monitor
        self.parts = parts
        self.stop_signal = stop
        self.saved_at = time.monotonic()

    def save_if_due(self, done: int) -> None:
        run = self.monitor.run
        stop = max(gather(self.stop_signal()))
        minutes = (time.monotonic() - self.saved_at) / 60
        due = broadcast(minutes >= run.record["settings"]["save_minutes"])
        if done == run.record["steps"] or ((stop or due) and self.monitor.last_step_was_taken()):
            run.save_state(done, self.parts)
            self.saved_at = time.monotonic()
            if stop:
                run.wait_for_save()
                say(f"stopped and saved at step {done:,}; the same command resumes")
                sys.exit(128 + stop)


@contextmanager
def supervising(
    run: Run, parts: dict[str, Any], done: int, device: torch.device, wandb: Any
) -> Iterator[tuple[Monitor, Saver]]:
    """Wrap the training loop. Ctrl-C and SIGTERM take effect only in `save_if_due`."""
    monitor = Monitor(run, done, run.record["steps"], device, wandb)
    with stop_requests() as stop_signal, closing(monitor):
        yield monitor, Saver(monitor, parts, stop_signal)
    run.wait_for_save()


def summarize(outputs: list[dict[str, np.ndarray]], views: np.ndarray) -> dict[str, Any]:
    """Reduce a step's micro-batches to its losses, and the two signs that CPA has collapsed."""
    summary: dict[str, Any] = {}
    for name, value in outputs[0].items():
        if value.ndim == 0:
            summary[name] = sum(float(out[name]) for out in outputs)
    if "aligned" in outputs[0]:  # near 0, the aligner gives every image the same vector
        aligned = np.concatenate([out["aligned"] for out in outputs])
        summary["aligned_spread"] = float(aligned.std(0).mean())
    if "weights" in outputs[0]:
        weights = np.concatenate([out["weights"] for out in outputs])
        summary["routing"] = {}
        for view in np.unique(views).tolist():
            summary["routing"][view] = weights[views == view].mean(0).tolist()
    return summary


def say_if_on_a_cpu(net: Any, images: int) -> None:
    """A pretrained model takes weeks on a CPU, and the usual cause is the wrong build of torch."""
    if net.florence.device.type != "cpu" or net.florence.num_parameters() < LARGE_MODEL:
        return
    side = net.config.image_size
    start = time.perf_counter()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        net.eval().encode(torch.zeros(1, side, side, 3, dtype=torch.uint8))
    net.train()
    hours = (time.perf_counter() - start) * ENCODINGS_IN_A_STEP * images / WORLD_SIZE / 3600
    duration = f"{hours / 24:.0f} days" if hours >= 48 else f"{hours:.2g} hours"
    say(
        f"note: this run is on the CPU, where its training will take roughly {duration}. An NVIDIA "
        "GPU needs the CUDA build of torch (see the README). On a Mac, try --device mps"
    )


def diverged(step: int) -> Problem:
    return Problem(
        f"the loss or its gradient is still not finite at step {step}. The last saved state is "
        "untouched; start a new run with a lower --lr, or with --precision bf16 (fp32 on a GPU "
        "that is older than Ampere, such as a T4)"
    )


def start_wandb(run: Run, resuming: bool) -> Any:
    if not run.record["settings"]["wandb"] or not MAIN_PROCESS:
        return None
    try:
        import wandb
    except ImportError:
        raise Problem("--wandb needs its package: pip install wandb") from None
    id_file = run.folder / "wandb" / "id.txt"  # so that a resumed run continues the same one
    if not resuming or not id_file.is_file():
        write_text(id_file, uuid.uuid4().hex)
    try:
        return wandb.init(
            project="crossvl",
            name=run.folder.name,
            dir=run.folder,
            config=run.config()["settings"],
            id=id_file.read_text(),
            resume="allow",
        )
    except wandb.Error as error:
        raise Problem(f"--wandb: {error}") from error
